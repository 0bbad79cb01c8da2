"""A model as its target asks for it: loaded, quantized, and with every experts call sent to the backend."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any

from torch import Tensor

from moecheck.config.target import Target
from moecheck.engines.transformers import backends, validation
from moecheck.engines.transformers.checkpoint import Checkpoint
from moecheck.engines.transformers.dispatch import Dispatcher
from moecheck.engines.transformers.layers import MoeLayer, find_moe_layers
from moecheck.engines.transformers.memory import free_bytes, require_memory
from moecheck.engines.transformers.packing import PackedWeights
from moecheck.engines.transformers.preloading import take_preloaded
from moecheck.engines.transformers.quant import looks_quantized, quantize, quantize_and_pack
from moecheck.engines.transformers.source import ModelSource
from moecheck.errors import UsageError
from moecheck.progress import track

Tamper = Callable[[Any, Sequence[MoeLayer]], AbstractContextManager[None]]


class Deployment:
    dispatcher_class: type[Dispatcher] = Dispatcher

    def __init__(self, target: Target, source: ModelSource) -> None:
        """Refuses what it can before any weights are read."""
        self.target, self.source = target, source
        self.skeleton = validation.require_moe_layers(source)
        self.form = validation.choose_format(target.quant, source)
        self.backend = backends.find_backend(target.backend or backends.DEFAULT_BACKEND)
        backends.require_runnable(self.backend, self.skeleton[0], source.device)
        validation.require_format(self.backend, self.form, source)
        self.dispatcher = self.dispatcher_class(target.portable()["backend"] or self.backend.name, self.backend.kernel)
        # transformers' backends come with its loader, faults and all. The others are not to blame for those.
        self.loader = "moecheck" if source.compression and not self.backend.is_transformers else "transformers"
        self.tamper: Tamper = lambda _model, _layers: nullcontext()
        self.lifetime = ExitStack()
        self.layers: list[MoeLayer] = []
        self.due: list[int] = []
        self.unquantized: set[int] = set()
        self.packed: dict[int, PackedWeights] = {}

    @cached_property
    def model(self) -> Any:
        model = take_preloaded(self.source) or self._load()
        self.layers = self._find_layers(model)
        self._prepare(model, self.layers, self.lifetime)
        return model

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.source)

    def read(self, layer: MoeLayer) -> dict[str, Tensor]:
        stored, held = self.checkpoint.read(self.whole(layer)), layer.experts.state_dict()
        return {name: part if part.shape == held[name].shape else part[layer.span] for name, part in stored.items()}

    def whole(self, layer: MoeLayer) -> MoeLayer:
        """The skeleton's layer of the same number."""
        return next(empty for empty in self.skeleton if empty.number == layer.number)

    def free_bytes(self) -> int:
        return free_bytes(self.source.device)

    def inspect_formats(self, layers: Sequence[MoeLayer]) -> None:
        self.unquantized -= {layer.number for layer in layers}
        self.unquantized |= {layer.number for layer in layers if self._is_left_unquantized(layer)}

    @contextmanager
    def alone_in_memory(self, layer: MoeLayer) -> Iterator[None]:
        experts, device = layer.experts.requires_grad_(False), self.source.device
        require_memory(2 * sum(parameter.nbytes for parameter in experts.parameters()), device)
        self.loader = "moecheck"
        experts.to_empty(device=device).load_state_dict(self.read(layer))
        with ExitStack() as lifetime:
            lifetime.callback(experts.to_empty, device="meta")
            self._prepare(self.source.skeleton, [layer], lifetime)
            yield

    def _load(self, **placement: Any) -> Any:
        if self.loader == "transformers":
            try:
                return self.source.load(**placement)
            except UsageError:
                if not self.source.compression:
                    raise
            self.loader = "moecheck"  # transformers' loader raises on some formats; the verdict says who loaded
        return self.source.load(lambda: self.checkpoint.read_all(self.skeleton), **placement)

    def _find_layers(self, model: Any) -> list[MoeLayer]:
        return find_moe_layers(model)

    def _prepare(self, model: Any, layers: Sequence[MoeLayer], lifetime: ExitStack) -> None:
        for layer in layers:
            self.dispatcher.attach(layer)
        if self.form and self.backend.quant:
            for layer in track(f"packing as {self.form.name}", layers):
                layer.experts.packed = self.packed[layer.number] = self._pack(layer)
                lifetime.callback(layer.experts.packed.data.clear)
        elif self.form and not self.source.compression:
            for layer in track(f"quantizing to {self.form.name} (simulated)", layers):
                quantize(layer, self.form)
        lifetime.enter_context(self.tamper(model, layers))
        self.due += [layer.number for layer in layers]
        self.inspect_formats(layers)

    def _pack(self, layer: MoeLayer) -> PackedWeights:
        assert self.form is not None
        if not self.source.compression:
            return quantize_and_pack(layer, self.form)
        validation.require_packable(self.backend, self.form, self.checkpoint, layer)
        return self.checkpoint.packed(self.whole(layer)).part(layer.span, layer.experts.down_proj.device)

    def _is_left_unquantized(self, layer: MoeLayer) -> bool:
        if not self.source.compression:
            return self.form is not None and not looks_quantized(layer, self.form)
        stored = self.checkpoint.stored
        return any(not stored.is_quantized(key) and stored.arguments(key) for key in self.checkpoint.expert_keys(layer))
