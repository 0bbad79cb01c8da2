"""Making one call to a layer, and comparing each row of its output with the oracle's."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from moecheck.auditor.protocol import Call, DeviceCrashed, EngineLayer
from moecheck.auditor.report import Coverage
from moecheck.auditor.tolerance import Case, Tolerance
from moecheck.causes import Cause
from moecheck.errors import KernelError

Violation = tuple[Cause, str]  # what is wrong whatever the output, and a detail
INPUT_NAMES = {"topk_ids": "top_k_index", "topk_weights": "top_k_weights"}  # as a user's kernel knows them


class Earlier(NamedTuple):
    """Rows that a stale buffer could hold."""

    hidden_states: Tensor
    output: Tensor


@dataclass(frozen=True)
class Trial:
    case: Case
    output: Tensor  # fp32
    errors: Tensor  # [T], relative
    wrong: Tensor  # [T]
    earlier: tuple[Earlier, ...] = ()
    contract_violation: Violation | None = None
    call_size: int | None = None  # if the rows were gathered from several calls, the size of each
    is_systematic: bool = False  # the fault shows only over many rows

    @property
    def failed(self) -> bool:
        return self.contract_violation is not None or bool(self.wrong.any())


@dataclass
class Caller:
    """Calls the kernel on copies, and counts. One serves all layers, as a kernel's buffers may."""

    coverage: Coverage
    last_outputs: list[Earlier] = field(default_factory=list)
    last_real: dict[int, tuple[Earlier, ...]] = field(default_factory=dict)  # by size: the layer before, in a forward

    def call(self, layer: EngineLayer, call: Call) -> tuple[Tensor, Violation | None]:
        given = call.map(torch.clone)
        try:
            output = layer.run_experts(given).to(torch.float32, copy=True)
        except DeviceCrashed:
            raise
        except KernelError as error:
            return torch.zeros_like(call.hidden_states, dtype=torch.float32), (Cause.KERNEL_RAISES, f"it {error}")
        self.count(call, output)
        for name, before in vars(call).items():
            may_change = before is None or (name == "hidden_states" and layer.spec.inplace)
            if not (may_change or _is_same(before, getattr(given, name))):
                hint = "; if that is meant, set `inplace = True` on it" if name == "hidden_states" else ""
                return output, (Cause.INPUTS_CHANGED, f"it writes to {INPUT_NAMES.get(name, name)}{hint}")
        return output, None

    def count(self, call: Call, output: Tensor) -> None:
        self.last_outputs = [*self.last_outputs[-1:], Earlier(call.hidden_states, output)]
        self.coverage.calls += 1
        self.coverage.rows += len(call)
        self.coverage.largest_call = max(self.coverage.largest_call, len(call))


@dataclass
class Bench:
    layer: EngineLayer
    tolerance: Tolerance
    caller: Caller
    max_tokens: int | None = None
    last_expected: tuple[Earlier, ...] = ()

    def run(self, case: Case) -> Trial:
        earlier = (*self.caller.last_outputs, *self.last_expected)
        call = Call.join([case.call, case.padding]) if case.padding else case.call
        output, violation = self.caller.call(self.layer, call)
        self.last_expected = (Earlier(case.call.hidden_states[:64], case.rows.expected[case.picks[:64]]),)
        return replace(self.judge(case, output[: len(case)], violation), earlier=earlier)

    def judge(self, case: Case, output: Tensor, violation: Violation | None, call_size: int | None = None) -> Trial:
        if violation and violation[0] == Cause.KERNEL_RAISES:
            output = case.expected
        case = self.tolerance.with_own_scales(case, output, call_size or len(case))
        errors, wrong = self.tolerance.judge(case, output)
        worst = float(errors.masked_fill(wrong | errors.isinf(), 0).max())
        self.caller.coverage.worst_error = max(self.caller.coverage.worst_error, worst)
        return Trial(case, output, errors, wrong, contract_violation=violation, call_size=call_size)

    def run_in_calls(self, case: Case, size: int) -> Trial:
        """In calls of exactly this size. The last one is filled up with the first rows."""
        positions = torch.arange(-(-len(case) // size) * size, device=case.picks.device) % len(case)
        earlier, outputs = tuple(self.caller.last_outputs), []
        for part in positions.split(size):
            output, violation = self.caller.call(self.layer, case[part].call)
            if violation:
                return self.judge(case[part], output, violation)
            outputs.append(self.caller.last_outputs[-1])
        output = torch.cat([part.output for part in outputs])[: len(case)]
        before_last = case[positions[:-size][:64]]
        right = [Earlier(before_last.call.hidden_states, before_last.expected)] if len(before_last) else []
        return replace(self.judge(case, output, None, size), earlier=(*earlier, *outputs[:-1][:8], *right))


def _is_same(before: Tensor, after: Tensor) -> bool:
    if before.shape != after.shape:
        return False
    return torch.equal(before, after) or torch.allclose(before, after, rtol=0, atol=0, equal_nan=True)
