"""Making one call to the backend, and holding each row of its output against the oracle's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moecheck.engines.local.audit.calls import Call
from moecheck.engines.local.audit.oracle import Oracle
from moecheck.engines.local.dispatch import Dispatcher
from moecheck.errors import KernelError

# The least relative error of a row that counts. docs/audit.md has the healthy errors measured beside them.
ROW_FLOOR = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 2.5e-2}
# Rounding has no direction, so a steady factor shows at half of that.
GAIN_SHARE = 0.5
NOISE_MULTIPLE = 4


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
    def __init__(self, dispatcher: Dispatcher, tolerance: float | None) -> None:
        self._dispatcher, self._tolerance = dispatcher, tolerance
        self._last: tuple[Tensor, ...] = ()
        self._last_in_layer: dict[int, Tensor] = {}
        self.calls = self.rows = 0
        self.worst_error = 0.0  # of the rows that passed

    def limit(self, dtype: torch.dtype) -> float:
        return self._tolerance or ROW_FLOOR[dtype]

    def run(self, oracle: Oracle, call: Call) -> Trial:
        output, misconduct = self._call_backend(oracle, call)
        limit = self.limit(call.hidden.dtype)
        errors = relative_errors(output, call.expected, call.size)
        bad = _past_limit(oracle, call, errors, limit) | _steadily_scaled(call, output, limit * GAIN_SHARE)
        number = oracle.layer.number
        earlier = (*self._last, self._last_in_layer.get(number, output[:0]))
        self._last, self._last_in_layer[number] = (output, call.expected), call.expected[:64].clone()
        self.calls, self.rows = self.calls + 1, self.rows + len(call)
        self.worst_error = max(self.worst_error, float(errors.masked_fill(bad | errors.isinf(), 0).max()))
        return Trial(oracle, call, output, errors, bad, limit, earlier, misconduct)

    def _call_backend(self, oracle: Oracle, call: Call) -> tuple[Tensor, tuple[str, str] | None]:
        inputs = [part.clone() for part in call.inputs]
        try:
            output = self._dispatcher.call(oracle.layer, *inputs)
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


def relative_errors(output: Tensor, expected: Tensor, size: Tensor) -> Tensor:
    errors = (output - expected).norm(dim=1) / size.clamp(min=torch.finfo(torch.float32).tiny)
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf)


def gains(output: Tensor, expected: Tensor) -> Tensor:
    """[T], the factor that best maps each expected row to the output's."""
    return (output * expected).sum(dim=1) / expected.square().sum(dim=1)


def _past_limit(oracle: Oracle, call: Call, errors: Tensor, limit: float) -> Tensor:
    # Where the oracle has no finite answer, the inputs or the weights are at fault and are reported as such.
    bad = (errors > limit) & call.size.isfinite()
    if bad.any() and call.hidden.dtype != torch.float32:
        # Some rows are ill-conditioned. Measure what honest rounding does to these, and allow a multiple of that.
        suspects = call[bad]
        rounded, _ = oracle.but(round_to=call.hidden.dtype)(*suspects.inputs)
        noise = relative_errors(rounded, suspects.expected, suspects.size)
        bad[bad.clone()] = noise.isfinite() & (errors[bad] > NOISE_MULTIPLE * noise)
    return bad


def _steadily_scaled(call: Call, output: Tensor, limit: float) -> Tensor:
    """Rows that share one expert, or else all rows, of which the lower and upper medians are both off one way."""
    groups = call.lead_experts if call.is_isolated else torch.zeros_like(call.lead_experts)
    members = groups == groups.unique()[:, None]  # [groups, T]
    row_offsets = gains(output, call.expected) - 1
    offsets = torch.where(members, row_offsets, torch.nan)
    off = (offsets.nanmedian(dim=1).values > limit) | ((-offsets).nanmedian(dim=1).values > limit)
    # One row alone can be dominated by one value, whose rounding looks like a factor.
    return members[off & (members.sum(dim=1) >= 2)].any(dim=0) & (row_offsets.abs() > limit / 2)
