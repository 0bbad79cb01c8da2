"""Making one call to the backend, and holding each row of its output against the oracle's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moecheck.engines.transformers.audit.calls import Call
from moecheck.engines.transformers.audit.noise import QUANTIZED_FLOOR, ROW_FLOOR, judge_rows, relative_errors
from moecheck.engines.transformers.audit.oracle import Oracle
from moecheck.engines.transformers.dispatch import LayerCall
from moecheck.errors import KernelError


@dataclass(frozen=True)
class Trial:
    oracle: Oracle
    call: Call
    output: Tensor  # fp32
    errors: Tensor  # [T], relative
    bad: Tensor  # [T]
    limit: float
    earlier: tuple[Tensor, ...]  # what a stale buffer could hold
    misconduct: tuple[str, str] | None = None  # cause and detail, for what is wrong whatever the output
    call_size: int | None = None  # if the rows were gathered from several calls, the size of each

    @property
    def failed(self) -> bool:
        return self.misconduct is not None or bool(self.bad.any())

    def agrees_with(self, repeat: "Trial") -> bool:
        ours, theirs = (trial.output.nan_to_num(0, 0, 0) for trial in (self, repeat))
        size = torch.maximum(self.call.size.nan_to_num(), ours.norm(dim=1))
        return bool((relative_errors(theirs, ours, size) <= self.limit).all())


class Bench:
    def __init__(self, backend: LayerCall, tolerance: float | None, quantizes_activations: bool) -> None:
        self._backend, self._tolerance = backend, tolerance
        self._least = QUANTIZED_FLOOR if quantizes_activations else 0.0
        self._last: tuple[Tensor, ...] = ()
        self._last_in_layer: dict[int, Tensor] = {}
        self.calls = self.rows = 0
        self.worst_error = 0.0  # of the rows that passed

    def limit(self, dtype: torch.dtype) -> float:
        return self._tolerance or max(ROW_FLOOR[dtype], self._least)

    def run(self, oracle: Oracle, call: Call) -> Trial:
        output, misconduct = self._call_backend(oracle, call)
        limit = self.limit(call.hidden.dtype)
        errors = relative_errors(output, call.expected, call.size)
        bad = judge_rows(oracle, call, output, limit)
        number = oracle.layer.number
        earlier = (*self._last, self._last_in_layer.get(number, output[:0]))
        self._last, self._last_in_layer[number] = (output, call.expected), call.expected[:64].clone()
        self.calls, self.rows = self.calls + 1, self.rows + len(call)
        self.worst_error = max(self.worst_error, float(errors.masked_fill(bad | errors.isinf(), 0).max()))
        return Trial(oracle, call, output, errors, bad, limit, earlier, misconduct)

    def _call_backend(self, oracle: Oracle, call: Call) -> tuple[Tensor, tuple[str, str] | None]:
        inputs = [part.clone() for part in call.inputs]
        try:
            output = self._backend(oracle.layer, *inputs)
        except KernelError as error:
            return call.expected, ("kernel raises", f"it {error}")
        finally:
            _await_device(oracle.layer.number, call)
        output = output.to(torch.float32, copy=True)
        for name, before, after in zip(
            ("hidden_states", "top_k_index", "top_k_weights"), call.inputs, inputs, strict=True
        ):
            if before.shape != after.shape or not torch.allclose(before, after, rtol=0, atol=0, equal_nan=True):
                return output, ("inputs changed", f"it writes to {name}")
        return output, None


def _await_device(layer: int, call: Call) -> None:
    """A GPU reports a kernel's bad access only later, and is unusable from then on: this ends the audit."""
    try:
        if call.hidden.is_cuda:
            torch.cuda.synchronize(call.hidden.device)
    except RuntimeError as error:
        raise KernelError(f"crashed the device ({str(error).splitlines()[0]})", layer, len(call)) from error
