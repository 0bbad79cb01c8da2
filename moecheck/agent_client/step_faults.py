"""Faults that lie outside the audit's reach: in a server's graphs alone, in attention, in a norm or in the KV cache."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from moecheck.agent_client.description import LayerFacts
from moecheck.agent_client.transport import Ranks, Refusal
from moecheck.auditor.faults.trigger import Trigger
from moecheck.auditor.report import Change
from moecheck.errors import NoVerdict, UsageError


@dataclass(frozen=True)
class Kind:
    description: str
    part: str  # as the agent's `disturb` takes it
    options: tuple[str, ...]
    defaults: str = ""


STEP_FAULTS = {
    "graph-dead-expert": Kind("graphs alone", "experts in graphs", ("layer", "expert"), "expert=0,factor=0"),
    "graph-scale": Kind("graphs alone", "experts in graphs", ("layer", "expert", "factor"), "factor=1.05"),
    "attention-scale": Kind("attention", "attention", ("layer", "factor"), "factor=1.05"),
    "norm-scale": Kind("norm", "norm", ("layer", "factor"), "factor=1.05"),
    "rope-shift": Kind("late positions", "rope", ("position",), "position=2560"),
    "kv-cache-lost": Kind("KV cache", "kv cache", ("layer",)),
}
IN_EVERY_REPLY = ("attention", "norm", "kv cache")
SELFTEST_FACTOR_IN_8_BITS = 1.25
SELFTEST_POSITION = 200  # that every trace passes


def is_step_fault(text: str) -> bool:
    return text.partition(":")[0] in STEP_FAULTS


class StepFault:
    def __init__(self, text: str, ranks: Ranks, layers: Mapping[int, LayerFacts], expert_count: int) -> None:
        """`layers` are by the checkpoint's numbers. Refuses a fault that could not show."""
        name, _, options = text.partition(":")
        self._text, self._kind, self._ranks = text, STEP_FAULTS[name], ranks
        self.trigger = trigger = Trigger.parse(
            f"{self._kind.defaults},{options}", allowed=(*self._kind.options, "factor")
        )
        self._sites = [facts.number for number, facts in layers.items() if trigger.covers(number)]
        self._experts = list(range(expert_count)) if trigger.expert is None else [trigger.expert]
        if not self._sites:
            raise UsageError(f"Cannot inject '{text}': the MoE layers are {min(layers)} to {max(layers)}.")
        if self._experts[-1] >= expert_count:
            raise UsageError(f"Cannot inject '{text}': the experts are 0 to {expert_count - 1}.")
        if reason := _unsupported_reason(self._kind, ranks):
            raise UsageError(f"Cannot inject '{text}': {reason}.")

    @contextmanager
    def applied(self, reply: Callable[[], object]) -> Iterator[None]:
        """`reply` is the server's to one short request. A kernel may have its own copy of what is changed."""
        trigger, ranks, before = self.trigger, self._ranks, reply()
        fields = {
            "layers": self._sites,
            "experts": self._experts,
            "factor": trigger.factor,
            "position": trigger.position,
        }
        try:
            try:
                replies = ranks.ask(ranks.all, "disturb", part=self._kind.part, **fields)  # type: ignore[arg-type]
            except Refusal as refusal:
                raise UsageError(f"Cannot inject '{self._text}': the server {refusal}.") from refusal
            if not any(answer["is_made"] for answer, _ in replies):
                raise UsageError(f"Cannot inject '{self._text}': the agent finds no such part in this model.")
            if self._kind.part in IN_EVERY_REPLY and reply() == before:
                raise UsageError(f"Cannot inject '{self._text}': it changes none of the server's logprobs.")
            yield
        finally:
            with suppress(NoVerdict):  # an agent restores its weights by itself when its socket closes
                ranks.ask(ranks.all, "restore")


def list_step_faults(ranks: Ranks, layer: int, expert: int, is_quantized: bool) -> list[Change]:
    """For the selftest, each in this layer and expert."""
    changes = []
    for name, kind in STEP_FAULTS.items():
        is_of_expert = name == "graph-dead-expert"
        options = [f"layer={layer}"] if "layer" in kind.options else [f"position={SELFTEST_POSITION}"]
        options += [f"expert={expert}"] if is_of_expert else []
        options += [f"factor={SELFTEST_FACTOR_IN_8_BITS}"] if is_quantized and "factor" in kind.options else []
        changes.append(
            Change(
                name=f"{name}:{','.join(options)}",
                kind=kind.description,
                harmless=False,
                unsupported_reason=_unsupported_reason(kind, ranks),
                layer=layer if "layer" in kind.options else None,
                experts=(expert,) if is_of_expert else (),
            )
        )
    return changes


def _unsupported_reason(kind: Kind, ranks: Ranks) -> str | None:
    if kind.part == "experts in graphs" and not ranks.all[0].description.has_graphs:
        return "the server replays no graphs"
    if kind.part == "experts in graphs" and ranks.all[0].description.rebalance_interval:
        return "the server moves its experts, so that a change of their weights could not be undone"
    return None
