"""The protocol's operations, for one connection."""

import os
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import environment, faults
from .dither import dithered
from .environment import synchronize
from .model import Layer, Model, Result, Unsupported
from .placement import to_logical, to_physical
from .relay import Relay
from .step_lock import StepLock
from .tap import Tap
from .wire import PROTOCOL, Tensors, dtype_name

SECONDS_TO_PAUSE = 0.25
PLAIN_FACTS = ("hidden_size", "max_tokens", "has_graphs", "drafter", "untraceable")
MAX_ROWS_RECORDED = 2048  # in each layer

Reply = tuple[dict[str, Any], Tensors]


@dataclass
class Engine:
    """What a session shares with the engine's own thread."""

    find_model: Callable[[], Model]
    step_lock: StepLock = field(default_factory=StepLock)
    is_in_dummy_step: bool = False
    cleared_before_steps: list[Tensor] = field(default_factory=list)  # an injected fault


class Session:
    """Each public method but `answer` and `end` is an operation of the protocol."""

    OPERATIONS = (
        *("describe", "pause", "resume", "placement", "record", "recorded", "tap", "tapped"),
        *("experts", "router", "choice", "block", "profile", "scale", "disturb", "restore", "dither"),
    )

    def __init__(self, engine: Engine, relay: Relay) -> None:
        self._engine, self._lock, self._relay = engine, engine.step_lock, relay
        self.device = torch.device("cpu")
        self._pause, self._recording = ExitStack(), ExitStack()
        self._scaling, self._dithering = ExitStack(), ExitStack()
        self._is_pausing = False
        self._taps: list[tuple[Tap, bool]] = []  # each with whether it is a drafter's
        self._recorded: dict[int, list[Tensors]] = defaultdict(list)

    def answer(self, fields: dict[str, Any], tensors: Tensors) -> Reply:
        try:
            operation = fields.pop("operation")
            if operation not in self.OPERATIONS:
                raise ValueError(f"no operation '{operation}'")
            reply = getattr(self, operation)(**fields, **tensors)
            if operation != "pause":  # the step that this rank has launched may wait for a rank that stopped before it
                synchronize(self.device)
            return reply or ({}, {})
        except Exception as error:
            return {"error": describe_error(error), "kind": self._kind_of(error)}, {}

    def end(self) -> None:
        self.tap(None)  # first, since a step may be waiting for its rows to be taken
        with self._pause, self._lock.stopped(), self._recording, self._scaling, self._dithering:
            self._recorded.clear()

    def describe(self) -> Reply:
        with self._lock.stopped():  # a layer's facts may take a call
            self._model = model = self._engine.find_model()
            self.device = model.device
            if model.device.type != "cpu":
                torch.accelerator.set_device_index(model.device)
            self._layers = {layer.facts.number: layer for layer in model.layers}
        self._taps = [(model.tap, False), *((tap, True) for tap in model.drafter_taps)] if model.tap else []
        return {
            "protocol": PROTOCOL,
            "rank": self._relay.rank,
            "process": os.getpid(),
            "replica_id": self._relay.replica_id(),
            **asdict(model.layout),
            **{name: getattr(model, name) for name in PLAIN_FACTS},
            "dtype": dtype_name(model.dtype),
            "gpu": environment.accelerator(model.device),
            "environment": environment.describe(model.engine, model.device),
            "can_dither": bool(model.norm_weights),
            "tap": asdict(model.tap.facts) if model.tap else None,
            "layers": [asdict(layer.facts) for layer in model.layers],
        }, {}

    def pause(self, one_more: bool = False) -> Reply:
        if not self._is_pausing:
            self._is_pausing = True
            self._pause.enter_context(self._lock.held())
        is_stopped = self._lock.wait_until_stopped(SECONDS_TO_PAUSE, one_more)
        return {"steps": self._lock.steps if is_stopped else None}, {}

    def resume(self) -> None:
        self._is_pausing = False
        self._pause.close()

    def placement(self, layer: int) -> Reply:
        live = self._layers[layer]
        table = live.physical_ids()
        physical_ids = None if table is None else [[id for id in row if id >= 0] for row in table.tolist()]
        return {"held": live.held_experts(), "physical_ids": physical_ids}, {}

    def record(self, layers: list[int]) -> None:
        """In the place of the layers that were recorded until now."""
        self._recording.close()
        for number in layers:
            self._recorded[number] = []
            self._recording.enter_context(self._layers[number].intercepted(partial(self._keep, number)))

    def recorded(self, layer: int) -> Reply:
        return {}, _numbered(self._recorded.pop(layer, []))

    def tap(self, pattern: str | None, edge: int | None = None, drafters_pattern: str | None = None) -> None:
        for tap, is_drafter in self._taps:
            tap.select(drafters_pattern if is_drafter else pattern, edge)

    def tapped(self) -> Reply:
        taken = [(message, is_drafter) for tap, is_drafter in self._taps for message in tap.take()]
        messages = [fields | {"is_drafter": is_drafter} for (fields, _), is_drafter in taken]
        return {"messages": messages}, _numbered([tensors for (_, tensors), _ in taken])

    def experts(self, layer: int, row_counts: list[int], replica: int = 0, **call: Tensor) -> Reply:
        live, started = self._layers[layer], time.perf_counter()
        if "topk_ids" in call and (table := live.physical_ids()) is not None:
            call["topk_ids"] = to_physical(call["topk_ids"], table, replica)
        output = self._call(live, row_counts, partial(live.run_experts, call))
        return {"seconds": time.perf_counter() - started}, {"output": output}

    def router(self, layer: int, row_counts: list[int], **inputs: Tensor) -> Reply:
        """The block runs to its end, since it may hold state, but with no kernel."""
        live = self._layers[layer]
        routing: Tensors = {}

        def skip_kernel(call: Tensors, _: Callable[[], Tensor]) -> Tensor:
            routing.update({name: tensor.clone() for name, tensor in call.items() if name != "hidden_states"})
            return torch.zeros_like(call["hidden_states"])

        self._call(live, row_counts, partial(_run_intercepted, live, skip_kernel, inputs))
        return {}, _with_logical_ids(live, routing)

    def choice(self, layer: int, row_counts: list[int], **call: Tensor) -> Reply:
        live = self._layers[layer]
        return {}, {"topk_ids": self._call(live, row_counts, partial(live.run_choice, call))}

    def block(self, layer: int, row_counts: list[int], **inputs: Tensor) -> Reply:
        live = self._layers[layer]
        return {}, {"output": self._call(live, row_counts, partial(live.run_block, **inputs))}

    def profile(self, layer: int, row_counts: list[int], **inputs: Tensor) -> Reply:
        live = self._layers[layer]
        names: list[str] = []

        def profile_kernel(_: Tensors, run: Callable[[], Tensor]) -> Tensor:
            with environment.profiled(self.device, names):
                return run()

        self._call(live, row_counts, partial(_run_intercepted, live, profile_kernel, inputs))
        return {"kernels": list(dict.fromkeys(names))}, {}

    def scale(self, layer: int, experts: list[int], factor: float) -> None:
        self._scaling.enter_context(faults.scaled(self._output_factors(layer, experts), factor))

    def disturb(self, part: str, layers: list[int], experts: list[int], factor: float, position: int) -> Reply:
        """Until `restore`. A rank may have none of the layers."""
        if (model := self._model.module) is None:
            raise Unsupported("has an agent that cannot reach outside the MoE blocks")
        with self._lock.stopped():
            if part == "rope":
                self._scaling.enter_context(faults.shifted_rope(model, position))
                return {"is_made": True}, {}
            own = [number for number in layers if number in self._layers]
            is_made = [self._disturb_layer(model, part, number, experts, factor) for number in own]
        return {"is_made": any(is_made)}, {}

    def restore(self) -> None:
        with self._lock.stopped():
            self._scaling.close()

    def dither(self, seed: int | None) -> None:
        """In the place of any earlier dither. None: the weights as they were."""
        self._dithering.close()
        if seed is not None:
            self._dithering.enter_context(dithered(self._model.norm_weights, self._model.dtype, seed))

    def _disturb_layer(self, model: torch.nn.Module, part: str, number: int, experts: list[int], factor: float) -> bool:
        if part in faults.LAST_MODULES:
            modules = faults.in_layer(model, number, faults.LAST_MODULES[part])
            for module in modules:
                self._scaling.enter_context(faults.scaled_output(module, factor))
            return bool(modules)
        if part == "kv cache":
            tensors = list(self._model.kv_cache(number))
            self._engine.cleared_before_steps += tensors
            self._scaling.callback(self._engine.cleared_before_steps.clear)
        else:
            tensors = self._output_factors(number, experts)
            self._scaling.enter_context(faults.scaled_in_graphs(self._layers[number], tensors, factor))
        return bool(tensors)

    @torch.inference_mode()
    def _output_factors(self, layer: int, experts: list[int]) -> list[Tensor]:
        live = self._layers[layer]
        if live.physical_ids() is not None:
            raise Unsupported("moves its experts, so that a change of their weights could not be undone")
        return [tensor for expert in experts for tensor in live.output_factors(expert)]

    def _keep(self, layer: int, call: Tensors, run: Callable[[], Tensor]) -> Tensor:
        calls = self._recorded[layer]
        rows = sum(len(kept["output"]) for kept in calls) + len(call["hidden_states"])
        if rows > MAX_ROWS_RECORDED or self._engine.is_in_dummy_step:
            return run()
        call = _with_logical_ids(self._layers[layer], call)
        kept = {name: tensor.to("cpu", copy=True) for name, tensor in call.items()}
        output = run()
        if isinstance(output, Tensor):
            calls.append({**kept, "output": output.to("cpu", copy=True)})
        return output

    def _call(self, layer: Layer, row_counts: list[int], work: Callable[[], Result]) -> Result:
        synchronize(self.device)  # the engine may choose another stream than the one that brought the tensors
        result = layer.in_context(row_counts, work)
        synchronize(self.device)
        return result

    def _kind_of(self, error: Exception) -> str:
        if isinstance(error, Unsupported):
            return "unsupported"
        try:
            synchronize(self.device)
        except RuntimeError:
            return "device crashed"
        if isinstance(error, MemoryError | torch.OutOfMemoryError):
            return "out of memory"
        is_own = Path(traceback.extract_tb(error.__traceback__)[-1].filename).parent == Path(__file__).parent
        return "agent" if is_own else "engine"


def describe_error(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    message = str(error).strip().partition("\n")[0]
    if isinstance(error, Unsupported):
        return message
    return f"{type(error).__name__}: {message} ({Path(place.filename).name}:{place.lineno})"


def _run_intercepted(layer: Layer, interceptor: Callable[..., Tensor], inputs: Tensors) -> None:
    with layer.intercepted(interceptor):
        layer.run_block(**inputs)


def _with_logical_ids(layer: Layer, call: Tensors) -> Tensors:
    if "topk_ids" not in call or (table := layer.physical_ids()) is None:
        return call
    return call | {"topk_ids": to_logical(call["topk_ids"], table)}


def _numbered(parts: Sequence[Tensors]) -> Tensors:
    return {f"{index}.{name}": tensor for index, tensors in enumerate(parts) for name, tensor in tensors.items()}
