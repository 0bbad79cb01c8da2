"""Making one call to a layer, and comparing each row of its output with the oracle's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from moecheck.auditor.coverage import Coverage
from moecheck.auditor.judge import judge_call
from moecheck.auditor.protocol import Call, DeviceCrashed, EngineLayer, by_rank, join_by_rank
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
    output: Tensor  # fp32, of the rank that is farthest off
    errors: Tensor  # [T], relative
    wrong: Tensor  # [T]
    earlier: tuple[Earlier, ...] = ()
    contract_violation: Violation | None = None
    call_size: int | None = None  # if the rows were gathered from several calls, the size of each
    is_systematic: bool = False  # the fault shows only over many rows
    ranks: tuple[int, ...] = ()  # whose copies are wrong, if not all are
    split: str = ""  # of the rows among data ranks, if it takes that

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
        """The output is [ranks, T, H]."""
        given = call.map(torch.clone)
        output, violation = self._run(call, lambda: layer.run_experts(given))
        if violation:
            return output, violation
        for name, before in vars(call).items():
            may_change = before is None or (name == "hidden_states" and layer.spec.inplace)
            if not (may_change or _is_same(before, getattr(given, name))):
                hint = "; if that is meant, set `inplace = True` on it" if name == "hidden_states" else ""
                return output, (Cause.INPUTS_CHANGED, f"it writes to {INPUT_NAMES.get(name, name)}{hint}")
        return output, None

    def call_block(self, layer: EngineLayer, call: Call) -> tuple[Tensor, Violation | None]:
        return self._run(call, lambda: layer.run_block(call.hidden_states.clone()))

    def count(self, call: Call, output: Tensor) -> None:
        self.last_outputs = [*self.last_outputs[-1:], Earlier(call.hidden_states, output[0])]
        self.coverage.calls += 1
        self.coverage.rows += len(call)
        self.coverage.largest_call = max(self.coverage.largest_call, len(call))

    def _run(self, call: Call, run: Callable[[], Tensor]) -> tuple[Tensor, Violation | None]:
        try:
            output = by_rank(run()).to(torch.float32, copy=True)
        except DeviceCrashed:
            raise
        except KernelError as error:
            return torch.zeros_like(call.hidden_states[None], dtype=torch.float32), (Cause.KERNEL_RAISES, f"it {error}")
        self.count(call, output)
        return output, None


@dataclass
class Bench:
    layer: EngineLayer
    tolerance: Tolerance
    caller: Caller
    max_tokens: int | None = None
    part: Literal["experts", "block"] = "experts"
    last_expected: tuple[Earlier, ...] = ()
    judged_sizes: set[int] = field(default_factory=set)  # of ordinary calls

    def run(self, case: Case) -> Trial:
        earlier = (*self.caller.last_outputs, *self.last_expected)
        output, violation = self._call(Call.join([case.call, case.padding]) if case.padding else case.call)
        self.last_expected = (Earlier(case.call.hidden_states[:64], case.rows.expected[case.picks[:64]]),)
        return replace(self.judge(case, output[:, : len(case)], violation), earlier=earlier)

    def judge(self, case: Case, output: Tensor, violation: Violation | None, call_size: int | None = None) -> Trial:
        """Every rank goes on with its own copy of the output [ranks, T, H], so each is judged."""
        if violation and violation[0] == Cause.KERNEL_RAISES:
            output = case.expected[None]
        trials = [self._judge_copy(case, copy, call_size) for copy in output]
        failing = [rank for rank, trial in enumerate(trials) if trial.failed]
        candidates = [trials[rank] for rank in failing] or trials
        trial = candidates[0] if len(candidates) == 1 else max(candidates, key=_total_error)
        copies = self.layer.spec.copies or range(len(trials))
        if 0 < len(failing) < len(trials) == len(copies):
            trial = _with_place(trial, [copies[index] for index in failing], copies)
        if not case.occasion:
            self.judged_sizes.add(call_size or len(case))
        return replace(trial, contract_violation=violation)

    def run_in_calls(self, case: Case, size: int) -> Trial:
        """In calls of exactly this size. The last one is filled up with the first rows."""
        positions = torch.arange(-(-len(case) // size) * size, device=case.picks.device) % len(case)
        earlier, outputs, calls = tuple(self.caller.last_outputs), [], []
        for part in positions.split(size):
            output, violation = self._call(case[part].call)
            if violation:
                return self.judge(case[part], output, violation)
            outputs.append(output)
            calls.append(self.caller.last_outputs[-1])
        trial = self.judge(case, join_by_rank(outputs)[:, : len(case)], None, size)
        before_last = case[positions[:-size][:64]]
        right = [Earlier(before_last.call.hidden_states, before_last.expected)] if len(before_last) else []
        return replace(trial, earlier=(*earlier, *calls[:-1][:8], *right))

    def _call(self, call: Call) -> tuple[Tensor, Violation | None]:
        if self.part == "block":
            return self.caller.call_block(self.layer, call)
        return self.caller.call(self.layer, call)

    def _judge_copy(self, case: Case, output: Tensor, call_size: int | None) -> Trial:
        if self.part == "experts":
            case = self.tolerance.with_own_scales(case, output, call_size or len(case))
        errors, wrong = judge_call(self.tolerance, case, output)
        worst = float(errors.masked_fill(wrong | errors.isinf(), 0).max())
        self.caller.coverage.worst_error = max(self.caller.coverage.worst_error, worst)
        return Trial(case, output, errors, wrong, call_size=call_size)


def _with_place(trial: Trial, failing: Sequence[int | str], copies: Sequence[int | str]) -> Trial:
    """A rank's fault also spoils its share of each split, so a split is named only if every rank's copy is right."""
    ranks = [copy for copy in failing if isinstance(copy, int)]
    if not ranks:
        return replace(trial, split=" and ".join(dict.fromkeys(map(str, failing))))
    if len(ranks) < sum(isinstance(copy, int) for copy in copies):
        return replace(trial, ranks=tuple(ranks))
    return trial


def _total_error(trial: Trial) -> float:
    return float(trial.errors.square().sum())


def _is_same(before: Tensor, after: Tensor) -> bool:
    if before.shape != after.shape:
        return False
    return torch.equal(before, after) or torch.allclose(before, after, rtol=0, atol=0, equal_nan=True)
