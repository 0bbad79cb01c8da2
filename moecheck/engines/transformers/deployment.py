"""A model as its target asks for it: loaded, quantized, and with every experts call sent to the backend."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from moecheck.config.target import Target
from moecheck.engines.transformers import architectures, backends, validation
from moecheck.engines.transformers.checkpoint import Checkpoint
from moecheck.engines.transformers.dispatch import Dispatcher
from moecheck.engines.transformers.layers import MoeLayer, find_moe_layers
from moecheck.engines.transformers.memory import free_bytes, require_memory
from moecheck.engines.transformers.preloading import take_preloaded
from moecheck.engines.transformers.quant import looks_quantized, quantize, quantize_and_pack
from moecheck.engines.transformers.source import ModelSource
from moecheck.errors import UsageError
from moecheck.formats.packing import PackedWeights
from moecheck.progress import track

Tamper = Callable[[Any, Sequence[MoeLayer]], AbstractContextManager[None]]
SAMPLED_WEIGHTS = 4096


class Deployment:
    dispatcher_class: type[Dispatcher] = Dispatcher

    def __init__(self, target: Target, source: ModelSource) -> None:
        """Refuses what it can before any weights are read."""
        self.target, self.source = target, source
        self.skeleton = validation.require_moe_layers(source)
        self.quantizer = validation.choose_format(target.quant, source)
        self.backend = backends.find_backend(target.backend or backends.DEFAULT_BACKEND)
        backends.require_runnable(self.backend, self.skeleton[0], source.device)
        validation.require_format(self.backend, self.quantizer, source)
        validation.require_routable(self.backend, target, self.skeleton)
        self.dispatcher = self.dispatcher_class(target.portable()["backend"] or self.backend.name, self.backend)
        # transformers' backends come with its loader, faults and all. The others are not to blame for those.
        self.loader = "moecheck" if source.compression and not self.backend.is_transformers else "transformers"
        self.tamper: Tamper = lambda _model, _layers: nullcontext()
        self.lifetime = ExitStack()
        self.layers: list[MoeLayer] = []
        self.due: list[int] = []
        self.unquantized: set[int] = set()
        self.packed: dict[int, PackedWeights] = {}
        self._alone: list[MoeLayer] = []
        self._samples: dict[int, list[Tensor]] = {}  # of each layer's weights, before any kernel ran on them
        self._pristine: dict[int, MoeLayer] = {}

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
        """The checkpoint's tensors of the experts that this layer holds."""
        stored = self.checkpoint.read(self.whole(layer))
        return {name: part[layer.span] if name in layer.stacked_names else part for name, part in stored.items()}

    def read_around_experts(self, layer: MoeLayer) -> dict[str, Tensor]:
        """Nothing, for a block that the audit does not know."""
        empty = self.whole(layer)
        return self.checkpoint.read_around_experts(empty) if architectures.knows_router(empty) else {}

    def live(self, number: int) -> MoeLayer:
        return next(layer for layer in self._alone or self.layers if layer.number == number)

    def whole(self, layer: MoeLayer) -> MoeLayer:
        """The skeleton's layer of the same number."""
        return next(empty for empty in self.skeleton if empty.number == layer.number)

    def free_bytes(self) -> int:
        return free_bytes(self.source.device)

    def inspect_weights(self, layer: MoeLayer) -> None:
        """After anything but a kernel has written them."""
        self._samples[layer.number] = _sample(layer)
        self.unquantized.discard(layer.number)
        if self._is_left_unquantized(layer):
            self.unquantized.add(layer.number)

    def is_repacked(self, layer: MoeLayer) -> bool:
        before, now = self._samples[layer.number], _sample(layer)
        return len(before) != len(now) or not all(map(torch.equal, before, now))

    def loaded_tensors(self, layer: MoeLayer) -> dict[str, Tensor] | None:
        """Of the whole layer. None if the kernel has repacked them."""
        return None if self.is_repacked(layer) else layer.experts.state_dict()

    def pristine(self, layer: MoeLayer) -> MoeLayer:
        """The layer with its weights as they were loaded: itself, or a copy if the kernel has repacked them."""
        if layer.number not in self._pristine and self.is_repacked(layer):
            experts = copy.deepcopy(self.whole(layer).experts).requires_grad_(False)
            tensors = {name: part.to(layer.device, self.source.dtype) for name, part in self.read(layer).items()}
            _assign(experts, tensors)
            self._pristine[layer.number] = replace(layer, experts=experts)
            self._equip(self._pristine[layer.number])
        return self._pristine.get(layer.number, layer)

    @contextmanager
    def alone_in_memory(self, empty: MoeLayer) -> Iterator[None]:
        """Loads a copy of a skeleton's layer, and no more of its block than the audit knows."""
        device, around = self.source.device, self.read_around_experts(empty)
        require_memory(3 * sum(parameter.nbytes for parameter in empty.experts.parameters()), device)
        self.loader = "moecheck"
        block = copy.deepcopy(empty.block).eval().requires_grad_(False)
        layer = replace(empty, block=block, experts=getattr(block, empty.path.rpartition(".")[2]))
        layer.experts.to_empty(device=device).load_state_dict(self.read(layer))
        held = architectures.as_held(empty, around, self.source.dtype)
        _assign(block, {name: tensor.to(device) for name, tensor in held.items()})
        with ExitStack() as lifetime:
            lifetime.callback(layer.experts.to_empty, device="meta")
            lifetime.callback(self._pristine.clear)
            lifetime.callback(self._alone.clear)
            self._alone.append(layer)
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
        if ":" in self.backend.name:
            lifetime.enter_context(backends.staying_compiled())
        label = self._quantizing_label()
        for layer in track(label, layers) if label else layers:
            self.dispatcher.attach(layer)
            self._equip(layer)
            if self.backend.takes_logits:
                self.dispatcher.pass_on_logits(layer)
            if self.backend.quant:
                self.packed[layer.number] = layer.experts.packed
                lifetime.callback(layer.experts.packed.data.clear)
            self.inspect_weights(layer)
        lifetime.enter_context(self.tamper(model, layers))
        self.due += [layer.number for layer in layers]

    def _quantizing_label(self) -> str | None:
        if self.quantizer and self.backend.quant:
            return f"packing as {self.quantizer.name}"
        if self.quantizer and not self.source.compression:
            return f"quantizing to {self.quantizer.name} (simulated)"
        return None

    def _equip(self, layer: MoeLayer) -> None:
        """Gives the experts' module all that its kernel reads."""
        if self.quantizer and self.backend.quant:
            layer.experts.packed = self._pack(layer)
        elif self.quantizer and not self.source.compression:
            quantize(layer, self.quantizer)
        if self.backend.takes_logits:
            around = {name: tensor.to(layer.device) for name, tensor in self.read_around_experts(layer).items()}
            layer.experts.router = architectures.router_and_block(self.whole(layer), around, self.source.dtype)[0]

    def _pack(self, layer: MoeLayer) -> PackedWeights:
        assert self.quantizer is not None
        if not self.source.compression:
            return quantize_and_pack(layer, self.quantizer)
        validation.require_packable(self.backend, self.quantizer, self.checkpoint, layer)
        return self.checkpoint.packed(self.whole(layer)).part(layer.span, layer.experts.down_proj.device)

    def _is_left_unquantized(self, layer: MoeLayer) -> bool:
        if not self.source.compression:
            return self.quantizer is not None and not looks_quantized(layer, self.quantizer.weight_format)
        stored = self.checkpoint.stored
        return any(not stored.is_quantized(key) and stored.arguments(key) for key in self.checkpoint.expert_keys(layer))


def _sample(layer: MoeLayer) -> list[Tensor]:
    """The shapes of the experts' tensors, and bytes from all over them."""
    tensors = [tensor.detach() for tensor in layer.experts.parameters()]
    shapes = [torch.tensor([*tensor.shape, *tensor.stride()]) for tensor in tensors]
    values = [tensor.reshape(-1)[:: tensor.numel() // SAMPLED_WEIGHTS | 1].clone() for tensor in tensors]
    return shapes + [sampled.contiguous().view(torch.uint8).cpu() for sampled in values]


def _assign(module: torch.nn.Module, tensors: dict[str, Tensor]) -> None:
    """Unlike load_state_dict, whatever shape and dtype the module had for them."""
    for name, tensor in tensors.items():
        path, _, leaf = name.rpartition(".")
        owner = module.get_submodule(path)
        setattr(owner, leaf, torch.nn.Parameter(tensor, False) if leaf in owner._parameters else tensor)
