"""Naming a cause: each explanation predicts the bad rows, and counts only if its prediction fits them."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from moecheck.engines.transformers.audit.noise import gains, relative_errors
from moecheck.engines.transformers.audit.oracle import ACTIVATIONS, Oracle
from moecheck.engines.transformers.audit.trial import Trial

MAX_ROWS = 32
SHARE_TO_FIT = 0.8


@dataclass(frozen=True)
class Explanation:
    cause: str
    detail: str
    prediction: Tensor
    factor: float | None = None


class BadRows:
    def __init__(self, trial: Trial, rows: Tensor, named_experts: bool) -> None:
        self.trial, self.oracle, self.named_experts = trial, trial.oracle, named_experts
        self.all_rows = rows
        self.rows = rows[torch.linspace(0, len(rows) - 1, min(len(rows), MAX_ROWS)).long()]
        self.call, self.output = trial.call[self.rows], trial.output[self.rows]

    def explanation(self) -> Explanation:
        if not self.trial.output[self.all_rows].isfinite().all():
            return Explanation("non-finite", "the output holds NaN or infinity", self.output)
        fitting = (candidate for candidate in self._candidates() if self._fits(candidate.prediction))
        unexplained = Explanation("unexplained", "no known kind of mistake fits the error", self.output)
        if self.oracle.activations:  # the noise lets several fit
            return min(
                fitting, key=lambda found: self._residuals(found.prediction).median().item(), default=unexplained
            )
        return next(fitting, None) or self._low_precision() or unexplained

    def _low_precision(self) -> Explanation | None:
        """Rounding cannot be predicted value by value, only in size: every row is off, and by about this much."""
        if self.call.hidden.dtype != torch.float32 or self.trial.bad.float().mean() < SHARE_TO_FIT:
            return None
        for name, dtype in (("fp16 or TF32", torch.float16), ("bf16", torch.bfloat16)):
            rounded, _ = self.oracle.but(round_to=dtype)(*self.call.inputs)
            ratios = self.trial.errors[self.rows] / relative_errors(rounded, self.call.expected, self.call.size)
            if ((ratios > 1 / 4) & (ratios < 2.5)).float().mean() >= SHARE_TO_FIT:
                return Explanation("low precision", f"the error has the size of rounding to {name}", rounded)
        return None

    def _residuals(self, prediction: Tensor) -> Tensor:
        return relative_errors(self.output, prediction, torch.maximum(self.call.size, prediction.norm(dim=1)))

    def _fits(self, prediction: Tensor) -> bool:
        residuals, form = self._residuals(prediction), self.oracle.activations
        limit, share_left = (max(self.trial.limit, form.noise), 0.8) if form else (self.trial.limit, 0.5)
        fitting = (residuals <= limit) & (residuals < self.trial.errors[self.rows] * share_left)
        return bool(fitting.float().mean() >= SHARE_TO_FIT)

    def _candidates(self) -> Iterator[Explanation]:
        """Cheapest first."""
        yield self._zero()
        yield from self._scaled()
        yield from self._stale()
        yield from self._router_weights()
        yield from self._other_formulas()
        yield self._other_experts() if self.call.is_isolated else self._dropped_slots()

    def _zero(self) -> Explanation:
        zero = torch.zeros_like(self.output)
        if self.named_experts:
            return Explanation("expert dead", "its output is zero", zero)
        rows, count = self.all_rows, len(self.trial.call)
        slots = self.trial.call.weights[rows].abs().argmax(dim=1).unique()
        if len(rows) == count:
            place = "every row is zero"
        elif len(rows) == count - int(rows[0]):
            place = f"rows from {int(rows[0])} on are zero"
        elif self.call.is_isolated and len(slots) == 1 < len(rows):
            place = f"top-k slot {int(slots[0])} adds nothing"
        else:
            place = "some rows are zero"
        return Explanation("rows dropped", place, zero)

    def _scaled(self) -> Iterator[Explanation]:
        factor = float(gains(self.output, self.call.expected).median())
        hint = ""
        if round(factor) in (2, 4, 8, 16) and abs(factor / round(factor) - 1) < 0.01:
            hint = f"as after one all-reduce too many over {round(factor)} ranks"
        yield Explanation("scaled", hint, self.call.expected * factor, factor)

    def _stale(self) -> Iterator[Explanation]:
        for earlier in (rows.to(self.output.device) for rows in self.trial.earlier):
            if len(earlier) and earlier.shape[1] == self.output.shape[1]:
                for kept, detail in ((0, "rows of an earlier call come back"), (1, "an earlier call's rows are added")):
                    own = kept * self.call.expected
                    nearest = torch.cdist(self.output - own, earlier.nan_to_num()).argmin(dim=1)
                    yield Explanation("stale rows", detail, own + earlier[nearest])

    def _router_weights(self) -> Iterator[Explanation]:
        hidden, index, weights = self.call.inputs
        weights = weights.float()
        variants = {
            "ignored or renormalised" if self.call.is_isolated else "renormalised": weights / weights.sum(1, True),
            "ignored": torch.ones_like(weights),
            "applied twice": weights.square(),
        }
        for how, changed in variants.items():
            yield Explanation("router weight misplaced", f"it is {how}", self.oracle(hidden, index, changed)[0])
        on_input, _ = self.oracle.but(weight_on_input=True)(hidden, index, weights)
        yield Explanation("router weight misplaced", "it multiplies the expert's input, not its output", on_input)

    def _other_formulas(self) -> Iterator[Explanation]:
        for cause, detail, oracle in _mistaken_oracles(self.oracle):
            yield Explanation(cause, detail, oracle(*self.call.inputs)[0])

    def _other_experts(self) -> Explanation:
        hidden, shares = self.call.hidden.float(), self.call.weights.float().sum(dim=1, keepdim=True)
        experts = range(self.oracle.layer.expert_count)
        outputs = torch.stack([self.oracle.expert_output(expert, hidden) * shares for expert in experts])
        used = (outputs - self.output).norm(dim=2).nan_to_num(nan=torch.inf).argmin(dim=0)
        pairs = sorted(set(zip(self.call.lead_experts.tolist(), used.tolist(), strict=True)))
        shown = ", ".join(f"{asked} runs as {ran}" for asked, ran in pairs[:3]) + (", ..." if len(pairs) > 3 else "")
        return Explanation("experts swapped", f"expert {shown}", outputs[used, torch.arange(len(used))])

    def _dropped_slots(self) -> Explanation:
        hidden, index, weights = self.call.inputs
        slots = range(index.shape[1])
        parts = torch.stack([self.oracle(hidden, index[:, [slot]], weights[:, [slot]])[0] for slot in slots], dim=2)
        kept = (torch.linalg.pinv(parts) @ self.output[:, :, None]).clamp(0, 1).round()  # [rows, K, 1]
        return Explanation("rows dropped", "some experts' rows are missing from the sum", (parts @ kept)[:, :, 0])


def _mistaken_oracles(oracle: Oracle) -> Iterator[tuple[str, str, Oracle]]:
    experts = oracle.layer.experts
    if experts.has_gate:
        yield "gate and up swapped", "the activation is applied to up", oracle.but(swap_gate_and_up=True)
        yield "wrong weight layout", "interleaved and concatenated are confused", oracle.but(other_layout=True)
    if oracle.limit is not None:
        yield "wrong activation", f"the clamp at {oracle.limit:g} is missing", oracle.but(limit=None)
    if experts.has_bias:
        yield "bias dropped", "the experts' biases are not added", oracle.but(drop_bias=True)
    for name, activation in ACTIVATIONS.items():
        yield "wrong activation", f"it computes {name}", oracle.but(activation=activation)
        if oracle.up_offset or oracle.limit:
            plain = oracle.but(activation=activation, up_offset=0.0, limit=None)
            yield "wrong activation", f"it computes a plain {name} gate", plain
