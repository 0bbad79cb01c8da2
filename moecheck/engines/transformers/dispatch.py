"""Sends every experts call to the backend under test, and keeps the evidence that it got there."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from moecheck.engines.transformers.delegation import watch_builtins
from moecheck.engines.transformers.layers import Kernel, MoeLayer
from moecheck.engines.transformers.memory import is_out_of_memory
from moecheck.engines.transformers.user_kernel import lacks_library, not_installed
from moecheck.errors import KernelError, NoVerdict, describe
from moecheck.supervision.calls import kernel_call

LayerCall = Callable[[MoeLayer, Tensor, Tensor, Tensor], Tensor]


@dataclass
class CallLog:
    made: Counter[int] = field(default_factory=Counter)  # by layer
    reached: Counter[int] = field(default_factory=Counter)
    builtins: set[str] = field(default_factory=set)
    watched: set[tuple[int, int]] = field(default_factory=set)


class Dispatcher:
    """model -> `entry` -> `route` -> `kernel`. The audit takes over `entry`; an injected fault, the other two."""

    def __init__(self, name: str, kernel: Kernel) -> None:
        self.name = name
        self.kernel = kernel
        self.entry: LayerCall = self.call
        self.route: LayerCall = self._reach_kernel
        self.log = CallLog()
        self._inside = False

    def attach(self, layer: MoeLayer) -> None:
        def forward(*arguments: Tensor, **named: Tensor) -> Tensor:
            if self._inside:  # a kernel that hands the work back to the module
                return type(layer.experts).forward(layer.experts, *arguments, **named)
            return self.entry(layer, *arguments, *named.values())

        layer.experts.forward = forward

    def call(self, layer: MoeLayer, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        self.log.made[layer.number] += 1
        self._inside = True
        try:
            with kernel_call(layer.number, len(hidden)):
                output = self.route(layer, hidden, index, weights)
        except (Exception, SystemExit) as error:
            if lacks_library(error):
                raise not_installed(self.name, error) from error
            if is_out_of_memory(error):
                raise NoVerdict(f"Backend '{self.name}' ran out of memory on {len(hidden)} tokens.") from error
            raise KernelError(f"raised {describe(error)}", layer.number, len(hidden)) from error
        finally:
            self._inside = False
        if not isinstance(output, Tensor) or _form(output) != _form(hidden):
            raise KernelError(f"returned {_form(output)} for {_form(hidden)}", layer.number, len(hidden))
        return output

    def _reach_kernel(self, layer: MoeLayer, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        self.log.reached[layer.number] += 1
        # Watching is slow, and a kernel picks its path by layer and size: watch each pair once.
        shape = (layer.number, len(hidden) if len(hidden) <= 16 else 1 << len(hidden).bit_length())
        is_new = shape not in self.log.watched
        self.log.watched.add(shape)
        with watch_builtins(layer.experts, self.log.builtins) if is_new else nullcontext():
            return self.kernel(layer.experts, hidden, index, weights)

    @contextmanager
    def swapped(self, **parts: Any) -> Iterator[None]:
        previous = {name: getattr(self, name) for name in parts}
        vars(self).update(parts)
        try:
            yield
        finally:
            vars(self).update(previous)


def _form(value: Any) -> str:
    if not isinstance(value, Tensor):
        return type(value).__name__
    return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)} on {value.device}"
