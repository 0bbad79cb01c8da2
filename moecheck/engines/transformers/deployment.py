"""A model as its target asks for it: loaded, quantized, and with every experts call sent to the backend."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from moecheck.config.target import Target
from moecheck.engines.transformers import backends, validation
from moecheck.engines.transformers.checkpoint import Checkpoint
from moecheck.engines.transformers.dispatch import Dispatcher
from moecheck.engines.transformers.layers import MoeLayer, as_held, find_moe_layers
from moecheck.engines.transformers.memory import free_bytes, require_memory
from moecheck.engines.transformers.preloading import take_preloaded
from moecheck.engines.transformers.quant import looks_quantized, quantize, quantize_and_pack
from moecheck.engines.transformers.simulation import DenseInputs, can_simulate, simulated_experts
from moecheck.engines.transformers.source import ModelSource
from moecheck.errors import UsageError
from moecheck.formats.activations import ACTIVATION_FORMATS, ActivationFormat
from moecheck.formats.packing import PackedWeights
from moecheck.progress import track

Tamper = Callable[[Any, Sequence[MoeLayer]], AbstractContextManager[None]]
SAMPLED_WEIGHTS = 4096
MAX_LOADING_ERROR = 0.01  # a loader may dequantize in bf16


class Deployment:
    dispatcher_class: type[Dispatcher] = Dispatcher

    def __init__(self, target: Target, source: ModelSource) -> None:
        """Refuses what it can before any weights are read."""
        self.target, self.source = target, source
        self.skeleton = validation.require_moe_layers(source)
        self.quantizer = validation.choose_format(target.quant, source)
        self.backend = self._choose_backend()
        backends.require_runnable(self.backend, self.skeleton[0], source.device)
        validation.require_format(self.backend, self.quantizer, source)
        validation.require_routable(self.backend, target, source, self.skeleton)
        self.dispatcher = self.dispatcher_class(target.portable()["backend"] or self.backend.name, self.backend)
        # A backend of transformers that is named comes with its loader, faults and all.
        takes_stock_loader = not source.is_quantized or (bool(target.backend) and self.backend.is_transformers)
        self.loader = "transformers" if takes_stock_loader and source.has_transformers_loader else "moecheck"
        self.has_loader_raised = False
        self.misloaded: list[int] = []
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
        if self.loader == "transformers" and self.source.is_quantized:
            self.misloaded = self._misloaded_layers()
        if self.dense_inputs:
            self.dense_inputs.attach(model)
        self._prepare(model, self.layers, self.lifetime)
        return model

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.source)

    @cached_property
    def dense_inputs(self) -> DenseInputs | None:
        """Simulated if the experts' inputs are in the checkpoint's format too. Else nothing would be as it says."""
        used = self.backend.activations.name if self.backend.activations else None
        if not self.source.is_quantized or used != self.source.files.stored.activations:
            return None
        return DenseInputs(self.checkpoint)

    @property
    def simulates_experts(self) -> bool:
        return self.backend.kernel is simulated_experts

    def activations(self, layer: MoeLayer) -> ActivationFormat | None:
        """Of one layer's experts: a checkpoint may mix formats."""
        if not self.simulates_experts:
            return self.backend.activations
        inputs = self.checkpoint.inputs(self.whole(layer))
        return ACTIVATION_FORMATS[inputs.name] if inputs and can_simulate(inputs) else None

    def read(self, layer: MoeLayer) -> dict[str, Tensor]:
        """The checkpoint's tensors of the experts that this layer holds."""
        stored = self.checkpoint.read(self.whole(layer))
        return {name: part[layer.span] if name in layer.stacked_names else part for name, part in stored.items()}

    def read_around_experts(self, layer: MoeLayer) -> dict[str, Tensor]:
        """Nothing, for a block that the audit does not know."""
        return {} if self.source.files.spec.unknown_router else self.checkpoint.read_around_experts(self.whole(layer))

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
        held = as_held(self.source.files.spec, around, self.source.dtype)
        _assign(block, {name: tensor.to(device) for name, tensor in held.items()})
        with ExitStack() as lifetime:
            lifetime.callback(layer.experts.to_empty, device="meta")
            lifetime.callback(self._pristine.clear)
            lifetime.callback(self._alone.clear)
            self._alone.append(layer)
            self._prepare(self.source.skeleton, [layer], lifetime)
            yield

    def _choose_backend(self) -> backends.Backend:
        if self.target.backend or not self.source.is_quantized:
            return backends.find_backend(self.target.backend or backends.DEFAULT_BACKEND)
        activations = ACTIVATION_FORMATS.get(self.source.files.stored.activations or "")
        if activations and any(can_simulate(self.checkpoint.inputs(layer)) for layer in self.skeleton):
            return backends.Backend("reference", simulated_experts, (), activations)
        return backends.find_backend(backends.DEFAULT_BACKEND)

    def _load(self, **placement: Any) -> Any:
        if self.loader == "transformers":
            try:
                return self.source.load(**placement)
            except UsageError:
                if not self.source.is_quantized:
                    raise
            self.loader, self.has_loader_raised = "moecheck", True
        return self.source.load(lambda: self.checkpoint.read_all(self.skeleton), **placement)

    def _misloaded_layers(self) -> list[int]:
        """A loader goes wrong by format, so one layer of each is compared with the checkpoint."""
        by_format: dict[frozenset, list[MoeLayer]] = defaultdict(list)
        for layer in self.layers:
            by_format[frozenset(self.checkpoint.schemes(layer).values())].append(layer)
        wrong = []
        for first, *others in by_format.values():
            stored, loaded = self.read(first)["down_proj"].float(), first.experts.down_proj.float().cpu()
            if stored.isfinite().all() and not (loaded - stored).norm() <= MAX_LOADING_ERROR * stored.norm():
                wrong += [layer.number for layer in (first, *others)]
        return sorted(wrong)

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
        if self.quantizer and not self.source.is_quantized:
            return f"quantizing to {self.quantizer.name} (simulated)"
        return None

    def _equip(self, layer: MoeLayer) -> None:
        """Gives the experts' module all that its kernel reads."""
        if self.quantizer and self.backend.quant:
            layer.experts.packed = self._pack(layer)
        elif self.quantizer and not self.source.is_quantized:
            quantize(layer, self.quantizer)
        if self.source.is_quantized:
            peaks = self.checkpoint.input_peaks(self.whole(layer))
            layer.experts.input_peaks = None if peaks is None else peaks[layer.span].to(layer.experts.down_proj.device)
            layer.experts.inputs = self.checkpoint.inputs(layer)
        if self.backend.takes_logits:
            around = {name: tensor.to(layer.device) for name, tensor in self.read_around_experts(layer).items()}
            layer.experts.router = self.whole(layer).described(self.source.files.spec, around, self.source.dtype).router

    def _pack(self, layer: MoeLayer) -> PackedWeights:
        assert self.quantizer is not None
        if not self.source.is_quantized:
            return quantize_and_pack(layer, self.quantizer)
        validation.require_packable(self.backend, self.quantizer, self.checkpoint, layer)
        return self.checkpoint.packed(self.whole(layer)).part(layer.span, layer.experts.down_proj.device)

    def _is_left_unquantized(self, layer: MoeLayer) -> bool:
        if not self.source.is_quantized:
            return self.quantizer is not None and not looks_quantized(layer, self.quantizer.weight_format)
        schemes = self.checkpoint.schemes(layer)
        return any(scheme is None and self.checkpoint.stored.scheme(key) for key, scheme in schemes.items())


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
