"""One fault of the catalogue, with its options: whether it can apply, when it triggers, and whether it has."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from moecheck.auditor.faults import in_kernel
from moecheck.auditor.faults.catalogue import FAULTS, Subject
from moecheck.auditor.faults.in_kernel import Kernel, KernelFault
from moecheck.auditor.faults.trigger import Trigger
from moecheck.auditor.protocol import Call
from moecheck.auditor.report import Change
from moecheck.errors import UsageError, unknown_name


class Injection:
    def __init__(self, text: str, layers: Sequence[int], subject_of: Callable[[int], Subject]) -> None:
        """Refuses a fault that could not trigger: it would look like one that the checks missed."""
        self.name, _, options = text.partition(":")
        if self.name not in FAULTS:
            raise unknown_name("fault", self.name, FAULTS)
        self.fault = FAULTS[self.name]
        self.trigger = Trigger.parse(f"{self.fault.defaults},{options}")
        self.has_triggered = False
        self._memory: list[Tensor] = []
        covered = [number for number in layers if self.trigger.covers(number)]
        if not covered:
            raise UsageError(f"Cannot inject '{text}': the MoE layers are {layers[0]} to {layers[-1]}.")
        if reason := self._unsupported_reason(subject_of(covered[0])):
            raise UsageError(f"Cannot inject '{text}': {reason}.")

    def triggers(self, layer: int, tokens: int) -> bool:
        triggers = self.trigger.triggers(layer, tokens)
        self.has_triggered |= triggers
        return triggers

    def run_kernel(
        self, layer: int, kernel: Kernel, call: Call, first_expert: int = 0, action: KernelFault | None = None
    ) -> Tensor:
        """`first_expert` is the number in the whole layer of the kernel's expert 0. `action` replaces the fault's."""
        if not self.trigger.triggers(layer, len(call)):
            return kernel.run(call)
        kernel = replace(kernel, factor=self.trigger.factor, memory=self._memory)
        fault = partial(self._watched, action or self.fault.action)
        if self.trigger.expert is None:
            return fault(kernel, call)
        return in_kernel.in_one_expert(fault, self.trigger.expert - first_expert, kernel, call)

    def _watched(self, fault: KernelFault, kernel: Kernel, call: Call) -> Tensor:
        """A fault has triggered once it does anything but pass a call on, and the output back."""
        # The weights are all zero if the fault is of one expert, and no token was routed to it.
        if self.has_triggered or not call.topk_weights.any():
            return fault(kernel, call)
        passed_on = []

        def spy(given: Call) -> Tensor:
            output = kernel.run(given)
            if all(map(torch.equal, _inputs(given), _inputs(call))):
                passed_on.append(output.clone())
            return output

        output = fault(replace(kernel, run=spy), call)
        self.has_triggered = not any(torch.equal(output, untouched) for untouched in passed_on)
        return output

    def _unsupported_reason(self, subject: Subject) -> str | None:
        trigger, site = self.trigger, self.fault.site
        if trigger.expert is not None and trigger.expert >= subject.spec.expert_count:
            return f"the experts are 0 to {subject.spec.expert_count - 1}"
        if trigger.expert is not None and site not in ("kernel", "packed weights", "weights"):
            return "it is not a fault of one expert"
        if site == "weights" and (trigger.tokens or trigger.after or trigger.p < 1):
            return "a fault in the weights takes only layer and expert"
        if site == "shared expert" and trigger.factor == 1:
            return "a factor of 1 changes nothing"
        return self.fault.unsupported_reason(subject)


def list_changes(subject: Subject, expert: int) -> list[Change]:
    """The harmless changes to a kernel, and each fault where it is hard to see: in this layer and expert."""
    changes = [Change(name, "harmless", harmless=True) for name in in_kernel.HARMLESS]
    for name, fault in FAULTS.items():
        options = fault.selftest.format(layer=subject.spec.number, expert=expert)
        trigger = Trigger.parse(f"{fault.defaults},{options}")
        experts = [] if trigger.expert is None else [trigger.expert]
        if name == "swapped-experts":
            experts.append((expert + 1) % subject.spec.expert_count)
        changes.append(
            Change(
                name=f"{name}:{options}" if options else name,
                kind=fault.kind,
                harmless=False,
                unsupported_reason=fault.unsupported_reason(subject),
                layer=subject.spec.number if trigger.layer else None,
                experts=tuple(sorted(experts)),
                token_counts=tuple(count for span in trigger.tokens or () for count in span),
            )
        )
    return changes


def _inputs(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    return call.hidden_states, call.topk_ids, call.topk_weights
