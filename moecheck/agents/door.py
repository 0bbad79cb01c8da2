"""The agent's side of the protocol, for any engine: a thread that answers on a socket, between the engine's steps.

The socket lies in the folder that this package was copied to, which only its owner may enter.
"""

import functools
import os
import socket
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import faults
from .dither import dithered
from .model import Layer, Model, Unsupported
from .tap import Tap
from .wire import PROTOCOL, Channel, Tensors, dtype_name

FOLDER = Path(__file__).parents[1]
STATUS_FILE = "status"  # empty once the agent has loaded, or else why it has not
SECONDS_TO_PAUSE = 1.0
MAX_ROWS_RECORDED = 2048  # in each layer

Reply = tuple[dict[str, Any], Tensors]


@contextmanager
def loading() -> Iterator[None]:
    """An agent that cannot load says why, and leaves the server as it is."""
    try:
        yield
    except Exception as error:
        (FOLDER / STATUS_FILE).write_text(_describe(error), encoding="utf-8")


def guard_steps(owner: type, step: str, find_model: Callable[[Any], Model | None]) -> "Door":
    """Wraps the method that runs one step of the model. `find_model` gives None for a drafter."""
    status = FOLDER.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError("its folder is not private to the server's user")
    door = Door(find_model)
    door.guard_step(owner, step)
    (FOLDER / STATUS_FILE).write_bytes(b"")
    return door


def call_after(owner: type, method: str, then: Callable[[Any], None]) -> None:
    """`then` is given the instance, and is a part of loading the agent."""
    run_method = getattr(owner, method)

    @functools.wraps(run_method)
    def extended(instance: Any, *arguments: Any, **named: Any) -> Any:
        result = run_method(instance, *arguments, **named)
        with loading():
            then(instance)
        return result

    setattr(owner, method, extended)


class Door:
    """Opens at the first step, when the model is loaded. It serves one run at a time."""

    def __init__(self, find_model: Callable[[Any], Model | None]) -> None:
        self.turn, self.steps = threading.RLock(), 0
        self._find_model = find_model
        self._workers: list[Any] = []
        self.cleared_before_steps: list[Tensor] = []  # an injected fault

    def guard_step(self, owner: type, step: str) -> None:
        run_step = getattr(owner, step)

        @functools.wraps(run_step)
        def guarded(worker: Any, *arguments: Any, **named: Any) -> Any:
            with self.turn:
                self._note_step(worker)
                faults.clear(self.cleared_before_steps)
                return run_step(worker, *arguments, **named)

        setattr(owner, step, guarded)

    def _note_step(self, worker: Any) -> None:
        self.steps += 1
        if worker in self._workers:
            return
        self._workers.append(worker)
        if len(self._workers) == 1:
            with loading():
                path, listener = FOLDER / f"{os.getpid()}.sock", socket.socket(socket.AF_UNIX)
                path.unlink(missing_ok=True)
                listener.bind(str(path))
                listener.listen()
                threading.Thread(target=self._serve, args=(listener,), daemon=True).start()

    def guard_other_work(self, owner: type, method: str) -> None:
        """Keeps a pause apart from GPU work that lies outside the step, such as a drafter's."""
        run_method = getattr(owner, method)

        @functools.wraps(run_method)
        def guarded(*arguments: Any, **named: Any) -> Any:
            with self.turn:
                self.steps += 1
                return run_method(*arguments, **named)

        setattr(owner, method, guarded)

    def guard_polling(self, owner: type, poll: str) -> None:
        """Stops an idle engine's busy loop during a pause, or each of the agent's steps would wait for the GIL."""
        run_poll = getattr(owner, poll)

        @functools.wraps(run_poll)
        def guarded(*arguments: Any, **named: Any) -> Any:
            with self.turn:
                pass
            return run_poll(*arguments, **named)

        setattr(owner, poll, guarded)

    def model(self) -> Model:
        return next(filter(None, map(self._find_model, self._workers)))

    def _serve(self, listener: socket.socket) -> None:
        while True:
            channel, visit = Channel(listener.accept()[0]), Visit(self)
            with suppress(Exception):  # whatever ends a visit, the server goes on as it was
                while True:
                    channel.send(*visit.answer(*channel.receive(visit.device)))
            with suppress(Exception):
                visit.end()
            channel.close()


class Visit:
    """One connection. Each public method but `answer` and `end` is an operation of the protocol."""

    OPERATIONS = (
        *("describe", "pause", "resume", "record", "recorded", "tap", "tapped"),
        *("experts", "router", "choice", "block", "scale", "disturb", "restore", "dither"),
    )

    def __init__(self, door: Door) -> None:
        self._door, self.device = door, torch.device("cpu")
        self._pause, self._recording = ExitStack(), ExitStack()
        self._scaling, self._dithering = ExitStack(), ExitStack()
        self._tap: Tap | None = None
        self._recorded: dict[int, list[Tensors]] = defaultdict(list)

    def answer(self, fields: dict[str, Any], tensors: Tensors) -> Reply:
        try:
            operation = fields.pop("operation")
            if operation not in self.OPERATIONS:
                raise ValueError(f"no operation '{operation}'")
            reply = getattr(self, operation)(**fields, **tensors)
            self._synchronize()
            return reply or ({}, {})
        except Exception as error:
            return {"error": _describe(error), "kind": self._kind_of(error)}, {}

    def end(self) -> None:
        self.tap(None)  # first, since a step may be waiting for its rows to be taken
        with self._pause, self._door.turn, self._recording, self._scaling, self._dithering:
            self._recorded.clear()

    def describe(self) -> Reply:
        with self._door.turn:  # a layer's facts may take a call
            return self._described()

    def _described(self) -> Reply:
        self._model = model = self._door.model()
        self._tap = model.tap
        self._layers, self.device = {layer.facts.number: layer for layer in model.layers}, model.device
        gpu = None
        if model.device.type == "cuda":
            torch.cuda.set_device(model.device)
            uuid = str(torch.cuda.get_device_properties(model.device).uuid)
            gpu = {"uuid": uuid, "free_bytes": torch.cuda.mem_get_info()[0]}
        facts = {name: getattr(model, name) for name in ("ranks", "max_tokens", "has_graphs", "uncallable")}
        facts["tap"] = asdict(model.tap.facts) if model.tap else None
        facts["can_dither"] = bool(model.norm_weights)
        facts["rank"] = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        layers = [asdict(layer.facts) for layer in model.layers]
        return {"protocol": PROTOCOL, "dtype": dtype_name(model.dtype), "gpu": gpu, "layers": layers, **facts}, {}

    def pause(self) -> Reply:
        if not self._door.turn.acquire(timeout=SECONDS_TO_PAUSE):
            return {"steps": None}, {}
        self._pause.callback(self._door.turn.release)
        return {"steps": self._door.steps}, {}

    def resume(self) -> None:
        self._pause.close()

    def record(self, layers: list[int]) -> None:
        """In the place of the layers that were recorded until now."""
        self._recording.close()
        for number in layers:
            self._recorded[number] = []
            keep = functools.partial(_keep, self._recorded[number])
            self._recording.enter_context(self._layers[number].intercepted(keep))

    def recorded(self, layer: int) -> Reply:
        calls = self._recorded.pop(layer, [])
        return {}, {f"{index}.{name}": tensor for index, call in enumerate(calls) for name, tensor in call.items()}

    def tap(self, pattern: str | None, edge: int | None = None) -> None:
        if self._tap:
            self._tap.select(pattern, edge)

    def tapped(self) -> Reply:
        messages = self._tap.take() if self._tap else []
        tensors = {f"{index}.{name}": part for index, (_, parts) in enumerate(messages) for name, part in parts.items()}
        return {"messages": [fields for fields, _ in messages]}, tensors

    def experts(self, layer: int, **call: Tensor) -> Reply:
        started = time.perf_counter()
        with self._calling(layer, call["hidden_states"]) as live:
            output = live.run_experts(call)
        return {"seconds": time.perf_counter() - started}, {"output": output}

    def router(self, layer: int, hidden_states: Tensor) -> Reply:
        """The block runs to its end, since it may hold state, but with no kernel."""
        routing: Tensors = {}

        def skip_kernel(call: Tensors, _: Callable[[], Tensor]) -> Tensor:
            routing.update({name: tensor.clone() for name, tensor in call.items() if name != "hidden_states"})
            return torch.zeros_like(call["hidden_states"])

        with self._calling(layer, hidden_states) as live, live.intercepted(skip_kernel):
            live.run_block(hidden_states)
        return {}, routing

    def choice(self, layer: int, **call: Tensor) -> Reply:
        with self._calling(layer, call["hidden_states"]) as live:
            return {}, {"topk_ids": live.run_choice(call)}

    def block(self, layer: int, hidden_states: Tensor) -> Reply:
        with self._calling(layer, hidden_states) as live:
            return {}, {"output": live.run_block(hidden_states)}

    def scale(self, layer: int, experts: list[int], factor: float) -> None:
        self._scaling.enter_context(faults.scaled(self._output_factors(layer, experts), factor))

    def disturb(self, part: str, layers: list[int], experts: list[int], factor: float, position: int) -> Reply:
        """Until `restore`. A rank may have none of the layers."""
        if (model := self._model.module) is None:
            raise Unsupported("has an agent that cannot reach outside the MoE blocks")
        with self._door.turn:
            if part == "rope":
                self._scaling.enter_context(faults.shifted_rope(model, position))
                return {"is_made": True}, {}
            own = [number for number in layers if number in self._layers]
            is_made = [self._disturb_layer(model, part, number, experts, factor) for number in own]
        return {"is_made": any(is_made)}, {}

    def _disturb_layer(self, model: torch.nn.Module, part: str, number: int, experts: list[int], factor: float) -> bool:
        if part in faults.LAST_MODULES:
            modules = faults.in_layer(model, number, faults.LAST_MODULES[part])
            for module in modules:
                self._scaling.enter_context(faults.scaled_output(module, factor))
            return bool(modules)
        if part == "kv cache":
            tensors = list(self._model.kv_cache(number))
            self._door.cleared_before_steps += tensors
            self._scaling.callback(self._door.cleared_before_steps.clear)
        else:
            tensors = self._output_factors(number, experts)
            self._scaling.enter_context(faults.scaled_in_graphs(self._layers[number], tensors, factor))
        return bool(tensors)

    @torch.inference_mode()
    def _output_factors(self, layer: int, experts: list[int]) -> list[Tensor]:
        return [tensor for expert in experts for tensor in self._layers[layer].output_factors(expert)]

    def restore(self) -> None:
        with self._door.turn:
            self._scaling.close()

    def dither(self, seed: int | None) -> None:
        """In the place of any earlier dither. None: the weights as they were."""
        self._dithering.close()
        if seed is not None:
            self._dithering.enter_context(dithered(self._model.norm_weights, self._model.dtype, seed))

    @contextmanager
    def _calling(self, layer: int, hidden_states: Tensor) -> Iterator[Layer]:
        self._synchronize()  # the engine may choose another stream than the one that brought the tensors
        with self._model.calling(len(hidden_states)):
            yield self._layers[layer]
        self._synchronize()

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _kind_of(self, error: Exception) -> str:
        if isinstance(error, Unsupported):
            return "unsupported"
        try:
            self._synchronize()
        except RuntimeError:
            return "device crashed"
        if isinstance(error, MemoryError | torch.OutOfMemoryError):
            return "out of memory"
        is_own = Path(traceback.extract_tb(error.__traceback__)[-1].filename).parent == Path(__file__).parent
        return "agent" if is_own else "engine"


def _keep(calls: list[Tensors], call: Tensors, run: Callable[[], Tensor]) -> Tensor:
    if sum(len(kept["output"]) for kept in calls) + len(call["hidden_states"]) > MAX_ROWS_RECORDED:
        return run()
    kept = {name: tensor.to("cpu", copy=True) for name, tensor in call.items()}
    output = run()
    if isinstance(output, Tensor):
        calls.append({**kept, "output": output.to("cpu", copy=True)})
    return output


def _describe(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    message = str(error).strip().partition("\n")[0]
    if isinstance(error, Unsupported):
        return message
    return f"{type(error).__name__}: {message} ({Path(place.filename).name}:{place.lineno})"
