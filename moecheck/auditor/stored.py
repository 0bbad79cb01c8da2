"""A layer in the oracle's terms, from a checkpoint's files and its config.json alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from moecheck.auditor import architectures
from moecheck.auditor.conversions import AS_STORED, Conversion, Weights
from moecheck.auditor.model import Activation, Block, Expert, Matrix, StoredLayer
from moecheck.auditor.routers import Router
from moecheck.errors import Unsupported
from moecheck.formats.activations import ACTIVATION_FORMATS, ActivationFormat
from moecheck.formats.config import TOP_K
from moecheck.formats.experts import StoredExperts
from moecheck.formats.matrix import StoredMatrix
from moecheck.formats.weights import WEIGHT_FORMATS

SAME_AS = {"kimi_k2": "deepseek_v3"}
OTHER_SPELLINGS = {"norm_topk_prob": "moe_renormalize", "n_group": "num_expert_group"}
WITH_NORM_AFTER = ("axk1",)  # stored outside the block, and run in it by some engines


@dataclass
class CheckpointLayer:
    experts: StoredExperts
    dtype: torch.dtype  # that the engine runs in
    device: torch.device  # the oracle's

    @cached_property
    def config(self) -> dict[str, Any]:
        """The text model's."""
        stated = self.experts.config
        model_type = (stated.get("text_config") or {}).get("model_type") or stated.get("model_type")
        respelled = {key: stated[other] for key, other in OTHER_SPELLINGS.items() if other in stated}
        return {**respelled, **stated, "model_type": SAME_AS.get(str(model_type), model_type)}

    @cached_property
    def example(self) -> StoredMatrix:
        return self.experts.read(0, "up")

    @property
    def top_k(self) -> int:
        stated = (self.config.get(key) for key in TOP_K)
        top_k = next((value[self.experts.number] if isinstance(value, list) else value for value in stated if value), 0)
        if not top_k:
            raise Unsupported(f"config.json has no {TOP_K[0]}, or any other known name for top-k")
        return int(top_k)

    @cached_property
    def activation(self) -> Activation:
        if activation := architectures.activation_in(self.config, gated="gate" in self.experts.projections):
            return activation
        raise Unsupported(
            f"the oracle does not know what the experts of model_type '{self.config['model_type']}' compute"
        )

    def described(self, activations: ActivationFormat | None) -> StoredLayer:
        """With the weights as they are stored. `activations` is what the routed experts' kernel rounds to."""
        scheme, around = self.example.scheme, self._around_experts()
        router, block = self._router_and_block(around, activations)
        is_static = bool(scheme and scheme.inputs and scheme.inputs.is_static)
        return StoredLayer(
            read_expert=self.readers(AS_STORED)[0],
            activation=self.activation,
            gated=self.activation.gated,
            router=router,
            block=block,
            is_cast=any(tensor.dtype == torch.float32 != self.dtype for tensor in around.values()),
            weight_format=WEIGHT_FORMATS.get(scheme.name) if scheme else None,
            input_peaks=self._input_peaks() if is_static else None,
        )

    def readers(self, conversion: Conversion) -> list[Callable[[int], Expert]]:
        """One for each of its variants."""
        return [partial(self._expert, weights) for weights in conversion.variants]

    def _expert(self, weights: Weights, expert: int) -> Expert:
        *first, down = self.experts.projections
        return self._matrix(weights, expert, first), self._matrix(weights, expert, [down])

    def _matrix(self, weights: Weights, expert: int, projections: list[str]) -> Matrix:
        parts = [self._in_dtype(self.experts.read(expert, name, self.device)) for name in projections]
        biases = [bias for name in projections if (bias := self.experts.bias(expert, name)) is not None]
        scales = [part.global_scale.expand(len(part.rows)) for part in parts if part.global_scale is not None]
        return Matrix(
            weights(parts, projections == ["down"]),
            torch.cat(biases).to(self.device, self.dtype) if biases else None,
            torch.cat(scales) if len(scales) == len(parts) else None,
        )

    def _in_dtype(self, matrix: StoredMatrix) -> StoredMatrix:
        if matrix.scheme or matrix.codes.dtype == self.dtype:
            return matrix
        return StoredMatrix.plain(matrix.decoded().to(self.dtype))

    def _input_peaks(self) -> Tensor:
        """[E, 2]. Gate and up share their input, and so the larger scale. NaN: a scale is missing."""
        peaks = torch.full((self.experts.count, len(self.experts.projections)), torch.nan)
        for expert in range(self.experts.count):
            for index, name in enumerate(self.experts.projections):
                if (peak := self.experts.read(expert, name).input_peak) is not None:
                    peaks[expert, index] = peak
        return torch.stack([peaks[:, :-1].amax(dim=1), peaks[:, -1]], dim=1).to(self.device)

    def _around_experts(self) -> dict[str, Tensor]:
        """The block's other tensors, by their names in it."""
        checkpoint, prefix, of_experts = (
            self.experts.checkpoint,
            f"{self.experts.block}.",
            set(self.experts.keys.values()),
        )
        keys = [key for key in checkpoint.keys if key.startswith(prefix) and key not in of_experts]
        keys = [key for key in keys if not (key.startswith(f"{prefix}experts.") and key.endswith("bias"))]
        return {key.removeprefix(prefix): checkpoint.tensor(key).to(self.device) for key in keys}

    def _router_and_block(
        self, around: Mapping[str, Tensor], activations: ActivationFormat | None
    ) -> tuple[Router | None, Block | None]:
        config = SimpleNamespace(**self.config)
        shapes = [tuple(around[name].shape) for name in architectures.ROUTER_WEIGHTS if name in around]
        if config.model_type not in architectures.ROUTERS or shapes != [(self.experts.count, self.example.columns)]:
            return None, None
        try:
            unused = architectures.as_held(config, around, self.dtype)
            router = architectures.take_router(config, unused, self.top_k, self.dtype)
        except AttributeError:  # config.json leaves a setting to the default of some library
            return None, None
        if self.config.get("scoring_func", router.scoring) != router.scoring:
            return None, None
        shared = None
        may_clamp = self.activation.limit is not None or any(self.config.get("share_expert_swiglu_limit_list") or ())
        if (name := architectures.shared_expert_name(unused)) and not may_clamp:
            shared = architectures.take_shared_expert(name, unused, self.activation.function)
            shared = replace(shared, quantized_to=self._inputs_format(f"{name}.up_proj.weight") or activations)
        return router, None if unused or config.model_type in WITH_NORM_AFTER else Block(shared=shared)

    def _inputs_format(self, name: str) -> ActivationFormat | None:
        """Of a dense matrix in the block, whose kernel may quantize them where the experts' kernel does not."""
        checkpoint, key = self.experts.checkpoint, f"{self.experts.block}.{name}"
        scheme = checkpoint.scheme(key) if checkpoint.is_quantized(key) else None
        return ACTIVATION_FORMATS.get(scheme.inputs.name) if scheme and scheme.inputs else None
