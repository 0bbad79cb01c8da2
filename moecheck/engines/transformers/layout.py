"""The names and shapes that a model's checkpoint would have, from transformers' skeleton of it."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from moecheck.engines.transformers.layers import MoeLayer, find_moe_layers
from moecheck.formats.experts import ONE_EXPERT, STACK, layer_number
from moecheck.formats.matrix import Family
from moecheck.formats.mxfp4 import Mxfp4
from moecheck.formats.seeded import Layout

# What quantizers take: not routers, convolutions, embeddings or the head.
PROJECTION = re.compile(r"\.\w*_proj\w*\.weight$")
EMBEDDING = re.compile(r"\.(embed_tokens|embeddings?)\.weight$")
# About that of attention's output. If either were the whole stream, the next norm would hide a factor on attention.
EMBEDDING_STD = 0.5


def of_blocks(skeleton: Any) -> Layout:
    """The MoE blocks alone, under the modules' own names."""
    layers = find_moe_layers(skeleton)
    matrices, others = _one_matrix_each(layers), dict[str, Any]()
    for layer in layers:
        block = layer.block.state_dict(prefix=f"{layer.path.rpartition('.')[0]}.")
        stacks = [f"{layer.path}.{name}" for name in layer.matrix_names]
        others |= {key: tensor.shape for key, tensor in block.items() if key not in stacks}
    return Layout(matrices | others, matrices.keys())


def as_published(skeleton: Any, numbers: Collection[int], family: Family | None) -> Layout:
    """These layers, and all that lies outside any layer, under the names that servers load."""
    layers = [layer for layer in find_moe_layers(skeleton) if layer.number in numbers]
    state = {key: tensor for key, tensor in skeleton.state_dict().items() if layer_number(key) in (None, *numbers)}
    if getattr(skeleton.config, "tie_word_embeddings", False):
        state.pop("lm_head.weight", None)
    tensors: dict[str, Tensor] = revert_weight_conversion(skeleton, state)
    stacks = [key for key, tensor in tensors.items() if tensor.ndim == 3 and STACK.fullmatch(key)]
    is_transposed = layers[0].experts.is_transposed
    shapes = {key: (tensor.mT if is_transposed and key in stacks else tensor).shape for key, tensor in tensors.items()}
    if stacks and family and not isinstance(family, Mxfp4):  # the other quantizers take a stack apart
        shapes = {key: shape for key, shape in shapes.items() if key not in stacks} | _one_matrix_each(layers)
    of_experts = {key for key in shapes if key in stacks or ONE_EXPERT.fullmatch(key)}
    dense = {key for key, shape in shapes.items() if len(shape) == 2 and PROJECTION.search(key)} - of_experts
    embeddings = {key: _embedding_std(skeleton) for key in shapes if EMBEDDING.search(key)}
    return Layout(shapes, of_experts, dense, is_transposed, embeddings)


def _embedding_std(skeleton: Any) -> float:
    """Gemma and Granite multiply their embeddings."""
    multiplier = getattr(skeleton.config, "embedding_multiplier", 1)
    return EMBEDDING_STD / getattr(skeleton.get_input_embeddings(), "scalar_embed_scale", multiplier)


def _one_matrix_each(layers: Iterable[MoeLayer]) -> dict[str, Any]:
    return {
        f"{layer.path}.{expert}.{name}_proj.weight": stack.shape[1:]
        for layer in layers
        for name, stack in layer.projections().items()
        for expert in range(len(stack))
    }
