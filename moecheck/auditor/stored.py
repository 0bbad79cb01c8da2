"""A layer in the oracle's terms, from a checkpoint's files and its config.json alone."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from moecheck.architectures.spec import BESIDE, MoeSpec
from moecheck.auditor.conversions import AS_STORED, Conversion, Weights
from moecheck.auditor.from_spec import BlockTensors, activation_of, describe, held_dtype
from moecheck.auditor.model import Expert, Matrix, StoredLayer
from moecheck.formats.activations import ACTIVATION_FORMATS, ActivationFormat
from moecheck.formats.experts import StoredExperts
from moecheck.formats.matrix import StoredMatrix
from moecheck.formats.weights import WEIGHT_FORMATS

EXPERTS_BIAS = re.compile(r"experts\..*(\.|_proj_)bias")


@dataclass
class CheckpointLayer:
    experts: StoredExperts
    spec: MoeSpec
    dtype: torch.dtype  # that the engine runs in
    device: torch.device  # the oracle's
    _has_fp32_tensors: bool = False

    @cached_property
    def example(self) -> StoredMatrix:
        return self.experts.read(0, "up")

    @property
    def top_k(self) -> int:
        return self.spec.top_k_of(self.experts.number)

    def described(self, activations: ActivationFormat | None) -> StoredLayer:
        """With the weights as they are stored. `activations` is what the routed experts' kernel rounds to."""
        scheme, number, is_gated = self.example.scheme, self.experts.number, "gate" in self.experts.projections
        shape = self.experts.count, self.example.columns
        around = describe(self.spec, number, shape, self._block_tensors(activations), self.dtype)
        is_static = bool(scheme and scheme.inputs and scheme.inputs.is_static)
        return StoredLayer(
            read_expert=self.readers(AS_STORED)[0],
            activation=activation_of(self.spec, number, is_gated),
            router=around.router,
            block=around.block,
            is_cast=self._has_fp32_tensors and self.dtype != torch.float32,
            weight_format=WEIGHT_FORMATS.get(scheme.name) if scheme else None,
            input_peaks=self._input_peaks() if is_static else None,
            post_norm=around.expert_norm,
            weight_on_input=self.spec.weight_on_input,
            gaps=around.gaps,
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

    def _around_experts(self) -> dict[str, str]:
        """The keys of the block's other tensors, by their names in it."""
        block, of_experts = f"{self.experts.block}.", set(self.experts.keys.values())
        keys = [key for key in self.experts.checkpoint.keys if key not in of_experts]
        around = {key.removeprefix(block): key for key in keys if key.startswith(block)}
        layer = f"{self.experts.block.rpartition('.')[0]}."
        beside = tuple(layer + name for name in self.spec.names.beside_the_block)
        around |= {BESIDE + key.removeprefix(layer): key for key in keys if key.startswith(beside)}
        return {name: key for name, key in around.items() if not EXPERTS_BIAS.fullmatch(name)}

    def _block_tensors(self, activations: ActivationFormat | None) -> BlockTensors:
        checkpoint, keys = self.experts.checkpoint, self._around_experts()

        def read(name: str) -> Tensor:
            tensor = checkpoint.tensor(keys[name])
            self._has_fp32_tensors |= tensor.dtype == torch.float32
            return tensor.to(self.device, held_dtype(self.spec, name, tensor, self.dtype))

        def inputs_format(name: str) -> ActivationFormat | None:
            """A dense matrix's kernel may quantize them where the experts' kernel does not."""
            scheme = checkpoint.scheme(keys[name]) if checkpoint.is_quantized(keys[name]) else None
            return (ACTIVATION_FORMATS.get(scheme.inputs.name) if scheme and scheme.inputs else None) or activations

        return BlockTensors(keys, read, inputs_format)
