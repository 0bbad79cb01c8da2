"""One reply while it is being written: which token comes next, and when it ends."""

import torch
from torch import Tensor

from moecheck.engines.protocol import Finish, GenerateRequest, Generation, Logprobs, Tokenizer, Tokens


class DecodeState:
    def __init__(self, request: GenerateRequest, tokenizer: Tokenizer, end_tokens: frozenset[int]) -> None:
        self.request = request
        self.tokens: Tokens = []
        self.finish: Finish | None = None
        self._finite = True
        self._tokenizer, self._end_tokens = tokenizer, end_tokens
        self._stops_from = None if request.stop_after else 0
        # A token is at least one byte, so this many tokens hold any stop string that has just ended.
        self._window = 1 + max((len(text.encode()) for text in (*request.stop, request.stop_after or "")), default=0)
        # A generator for each reply keeps its draws apart from the batch that it happens to share.
        self._generator = torch.Generator().manual_seed(request.sampling.seed) if request.sampling else None

    def advance(self, logits: Tensor, likeliest: int, finite: bool) -> int:
        return self.append(self._sample(logits) if finite and self.request.sampling else likeliest, finite)

    def append(self, token: int, finite: bool) -> int:
        self._finite &= finite
        self.tokens.append(token)
        if not finite or token in self._end_tokens or self._reached_stop():
            self.finish = "stop"
        elif len(self.tokens) >= self.request.max_tokens:
            self.finish = "length"
        return token

    def generation(self, logprobs: Logprobs | None = None) -> Generation:
        shown = self.tokens[:-1] if self.tokens[-1] in self._end_tokens else self.tokens
        return Generation(self.tokens, self._tokenizer.decode(shown), self.finish or "length", self._finite, logprobs)

    def _sample(self, logits: Tensor) -> int:
        sampling = self.request.sampling
        assert sampling is not None
        logits = logits.float() / sampling.temperature
        if sampling.top_k and sampling.top_k < len(logits):
            # As in vLLM: ties with the last token stay, and top_p is a share of what is left.
            last = logits.topk(sampling.top_k).values[-1]
            logits = logits.masked_fill(logits < last, -torch.inf)
        probabilities = logits.softmax(dim=0)
        if sampling.top_p < 1:
            ordered, order = probabilities.sort(descending=True)
            probabilities[order[ordered.cumsum(0) - ordered >= sampling.top_p]] = 0
        # An exponential race: unlike an inverted CDF, it lets rounding noise change a draw only at a near-tie.
        race = torch.empty(len(probabilities)).exponential_(generator=self._generator)
        return int((probabilities.cpu() / race).argmax())

    def _reached_stop(self) -> bool:
        if not self.request.stop:
            return False
        tail = self._tokenizer.decode(self.tokens[max(self._stops_from or 0, len(self.tokens) - self._window) :])
        if self._stops_from is not None:
            return any(stop in tail for stop in self.request.stop)
        if str(self.request.stop_after) in tail:
            self._stops_from = len(self.tokens)
        return False


def likeliest_tokens(logits: Tensor) -> list[tuple[int, bool]]:
    """Each row's top token, and whether the row is usable. `max` passes NaN on; -inf elsewhere is legitimate."""
    values, tokens = logits.max(dim=-1)
    return list(zip(tokens.tolist(), values.isfinite().tolist(), strict=True))
