"""The last link: from the server's own rows after the final norm to the logprobs and the tokens that it sent."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from moecheck.auditor.report import NO_LAYER, Deviation
from moecheck.causes import Cause
from moecheck.tracer import judge
from moecheck.tracer.judge import Judged
from moecheck.tracer.recording import Tapped, Written

ROWS_AT_ONCE = 256
MAX_LEFT_BY_FACTOR = 0.3


class HeadTrace:
    def __init__(self, logits_of: Callable[[Tensor], Tensor], tapped: Tapped, written: Written) -> None:
        self._row_count, self._written = len(tapped.is_present), written
        self._is_usable = (tapped.is_present & tapped.input.isfinite().all(dim=1))[written.rows]
        expected, margins, limits = [], [], []
        for places in torch.arange(len(written.rows)).split(ROWS_AT_ONCE):
            logits = logits_of(tapped.input[written.rows[places]].float().nan_to_num(0, 0, 0))
            logprobs = logits.log_softmax(dim=1)
            ids = torch.cat([written.top_ids[places], written.tokens[places, None]], dim=1).to(logits.device)
            # A token outside the vocabulary, as from its padding, has no chance at all.
            of_ids = logprobs.gather(1, ids.clamp(0, logits.shape[1] - 1)).where(ids < logits.shape[1], -torch.inf)
            expected.append(of_ids[:, :-1].cpu())
            margins.append((logprobs.amax(dim=1) - of_ids[:, -1]).cpu())
            limits.append(judge.logprob_limits(logits, tapped.input.dtype).cpu())
        self._expected, self._margins, self._limits = map(torch.cat, (expected, margins, limits))
        errors = (written.top_logprobs - self._expected).abs().amax(dim=1)
        self.logprobs = self._judged(errors.nan_to_num(torch.inf, torch.inf))

    def faults(self) -> Iterator[tuple[Deviation, Judged]]:
        if self.logprobs.wrong.any():
            yield self._explain_logprobs(), self.logprobs
            return
        choices = self._judged(self._margins)
        if choices.wrong.any():
            detail = f"a greedy token is up to {choices.errors[choices.wrong].max():.2g} nats behind the likeliest"
            yield Deviation(NO_LAYER, "head", Cause.NOT_GREEDY, detail), choices

    def _explain_logprobs(self) -> Deviation:
        wrong = self.logprobs.wrong[self._written.rows]
        observed, expected = self._written.top_logprobs[wrong], self._expected[wrong]
        if not observed.isfinite().all():
            return Deviation(NO_LAYER, "head", Cause.NON_FINITE, "the logprobs hold NaN or infinity")
        # The distances between logprobs are those between logits.
        observed, expected = (part - part.mean(dim=1, keepdim=True) for part in (observed, expected))
        factor = float((observed * expected).sum() / expected.square().sum())
        if (observed - factor * expected).norm() < MAX_LEFT_BY_FACTOR * (observed - expected).norm():
            return Deviation(NO_LAYER, "head", Cause.SCALED, "the logits", factor=factor)
        worst = self.logprobs.errors[self.logprobs.wrong].max()
        return Deviation(NO_LAYER, "head", Cause.UNEXPLAINED, f"logprobs are off by up to {worst:.2g} nats")

    def _judged(self, errors: Tensor) -> Judged:
        wrong = judge.past_limits(errors, self._limits, self._is_usable & (errors > self._limits))
        return Judged(*map(self._by_row, (errors, self._limits, self._is_usable, wrong)))

    def _by_row(self, values: Tensor) -> Tensor:
        return values.new_zeros(self._row_count).index_copy(0, self._written.rows, values)
