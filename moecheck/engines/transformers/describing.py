"""What a checkpoint and its config say of one MoE layer, in the auditor's terms.

The layers here are the skeleton's, which is built from the config and holds no weights.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from moecheck.auditor.from_spec import activation_of
from moecheck.auditor.model import Expert, Matrix, StoredLayer
from moecheck.auditor.protocol import LayerSpec
from moecheck.engines.transformers.deployment import Deployment
from moecheck.engines.transformers.layers import MoeLayer
from moecheck.engines.transformers.quant import Quantizer


def layer_spec(deployment: Deployment, layer: MoeLayer, device: torch.device) -> LayerSpec:
    backend = deployment.backend
    return LayerSpec(
        number=layer.number,
        expert_count=layer.expert_count,
        top_k=deployment.source.files.spec.top_k_of(layer.number),
        hidden_size=layer.hidden_size,
        dtype=deployment.source.dtype,
        device=device,
        activations=deployment.activations(layer),
        packed=bool(backend.quant),
        takes_logits=backend.takes_logits,
        inplace=backend.inplace,
        padding=backend.padding,
    )


def stored_layer(deployment: Deployment, layer: MoeLayer, device: torch.device) -> StoredLayer:
    checkpoint, dtype, quantizer = deployment.checkpoint, deployment.source.dtype, deployment.quantizer
    tensors, is_compressed = checkpoint.read(layer), deployment.source.is_quantized
    global_scales, input_peaks = checkpoint.global_scales(layer), checkpoint.input_peaks(layer)
    # A kernel on dense weights has them rounded to its dtype.
    held_as = torch.float32 if deployment.backend.quant else dtype

    def read_stored(expert: int) -> Expert:
        first, second = layer.expert(tensors, expert, global_scales)
        loaded_as = held_as if is_compressed else dtype
        return _cast(first, device, loaded_as), _cast(second, device, loaded_as)

    def read_quantized(expert: int) -> Expert:
        assert quantizer is not None
        first, second = read_stored(expert)
        gate_up = _quantized(first, 2 if layer.experts.has_gate else 1, quantizer)
        return _cast(gate_up, device, held_as), _cast(_quantized(second, 1, quantizer), device, held_as)

    spec, around = deployment.source.files.spec, deployment.read_around_experts(layer)
    around |= {f"experts.{name}": tensor for name, tensor in tensors.items() if name not in layer.stacked_names}
    described = layer.described(spec, _on(device, around), dtype)
    at_load = quantizer is not None and not is_compressed
    return StoredLayer(
        read_expert=read_quantized if at_load else read_stored,
        activation=activation_of(spec, layer.number, layer.experts.has_gate),
        router=described.router,
        block=described.block,
        is_cast=not is_compressed and tensors[layer.matrix_names[0]].dtype == torch.float32 != dtype,
        weight_format=quantizer.weight_format if quantizer else None,
        read_unquantized=read_stored if at_load else None,
        input_peaks=None if input_peaks is None else input_peaks.to(device),
        post_norm=described.expert_norm,
        gaps=described.gaps,
    )


def _on(device: torch.device, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def _cast(matrix: Matrix, device: torch.device, dtype: torch.dtype) -> Matrix:
    bias, scale = matrix.bias, matrix.global_scale
    # A cast to fp32 loses nothing, and is left to whoever needs it.
    weight = matrix.weight.to(device) if dtype == torch.float32 else matrix.weight.to(device, dtype)
    return Matrix(weight, None if bias is None else bias.to(device, dtype), None if scale is None else scale.to(device))


def _quantized(matrix: Matrix, parts: int, quantizer: Quantizer) -> Matrix:
    """Gate and up each have scales of their own."""
    weights, scales = zip(*map(quantizer.dequantized, matrix.weight.chunk(parts)), strict=True)
    global_scale = torch.cat([scale.expand(len(weights[0])) for scale in scales]) if scales[0] is not None else None
    return replace(matrix, weight=torch.cat(weights), global_scale=global_scale)
