"""Sends every experts call to the backend under test, and keeps the evidence that it got there."""

import sysconfig
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from moecheck.auditor.protocol import Call, OutOfMemory
from moecheck.config.files import PACKAGE
from moecheck.engines.transformers.delegation import watch_builtins
from moecheck.engines.transformers.layers import LayerCall, MoeLayer
from moecheck.engines.transformers.memory import is_out_of_memory
from moecheck.engines.transformers.user_kernel import lacks_library, not_installed
from moecheck.errors import KernelError, describe
from moecheck.supervision.calls import kernel_call


@dataclass
class CallLog:
    made: Counter[int] = field(default_factory=Counter)  # by layer
    reached: Counter[int] = field(default_factory=Counter)
    builtins: set[str] = field(default_factory=set)
    watched: set[tuple[int, int]] = field(default_factory=set)


class Dispatcher:
    """model -> `entry` -> `route` -> `kernel` -> `backend`.

    The audit takes over `entry`, an injected fault `route` or `kernel`, and --expert-tp `backend`.
    """

    def __init__(self, name: str, backend: LayerCall) -> None:
        self.name = name
        self.entry: LayerCall = self.call
        self.route: LayerCall = self._reach_kernel
        self.kernel: LayerCall = lambda layer, call: self.backend(layer, call)
        self.backend = backend
        self.log = CallLog()
        self._router_logits: Tensor | None = None
        self._inside = False

    def attach(self, layer: MoeLayer) -> None:
        def forward(*arguments: Tensor, **named: Tensor) -> Tensor:
            if self._inside:  # a kernel that hands the work back to the module
                return type(layer.experts).forward(layer.experts, *arguments, **named)
            hidden_states, topk_ids, topk_weights = *arguments, *named.values()
            return self.entry(layer, Call(hidden_states, topk_ids, topk_weights, self._router_logits))

        layer.experts.forward = forward

    def pass_on_logits(self, layer: MoeLayer) -> None:
        """For a kernel that routes by itself. Every router of transformers gives its logits first."""
        assert layer.router is not None
        layer.router.register_forward_hook(lambda _module, _inputs, output: vars(self).update(_router_logits=output[0]))

    def call(self, layer: MoeLayer, call: Call) -> Tensor:
        self.log.made[layer.number] += 1
        self._inside, wanted = True, _describe_tensor(call.hidden_states)
        try:
            with kernel_call(layer.number, len(call)):
                output = self.route(layer, call)
        except (Exception, SystemExit) as error:
            if lacks_library(error):
                raise not_installed(self.name, error) from error
            if is_out_of_memory(error):
                raise OutOfMemory(f"Backend '{self.name}' ran out of memory on {len(call)} tokens.") from error
            raise KernelError(f"raised {describe(error)}{_place_of(error)}", layer.number, len(call)) from error
        finally:
            self._inside = False
        if _describe_tensor(output) != wanted:
            raise KernelError(f"returned {_describe_tensor(output)} for {wanted}", layer.number, len(call))
        return output

    def _reach_kernel(self, layer: MoeLayer, call: Call) -> Tensor:
        self.log.reached[layer.number] += 1
        # Watching is slow, and a kernel picks its path by layer and size: watch each pair once.
        shape = (layer.number, len(call) if len(call) <= 16 else 1 << len(call).bit_length())
        is_new = shape not in self.log.watched
        self.log.watched.add(shape)
        with watch_builtins(layer.experts, self.log.builtins) if is_new else nullcontext():
            return self.kernel(layer, call)

    @contextmanager
    def swapped(self, **parts: Any) -> Iterator[None]:
        previous = {name: getattr(self, name) for name in parts}
        vars(self).update(parts)
        try:
            yield
        finally:
            vars(self).update(previous)


def _describe_tensor(value: Any) -> str:
    if not isinstance(value, Tensor):
        return type(value).__name__
    return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)} on {value.device}"


def _place_of(error: BaseException) -> str:
    """The innermost line of the user's own code, or else of any code but moecheck's."""
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if PACKAGE not in Path(frame.filename).parents
    ]
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    frames = [frame for frame in frames if not frame.filename.startswith(libraries)] or frames
    return f", at {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
