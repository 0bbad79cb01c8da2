"""The names and shapes that a model's checkpoint would have, from transformers' skeleton of it."""

import re
from collections.abc import Collection
from typing import Any

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from moecheck.architectures.spec import MoeSpec, Shapes
from moecheck.engines.transformers.layers import find_moe_layers
from moecheck.formats.experts import FUSED, NOT_THE_TEXT_MODEL, layer_number, place_of
from moecheck.formats.matrix import Family
from moecheck.formats.mxfp4 import Mxfp4
from moecheck.formats.seeded import Layout

# What quantizers take: not routers, convolutions, embeddings or the head.
PROJECTION = re.compile(r"\.(\w*_proj\w*|w[123]|wkv|w[qo]_[ab])\.weight$")
EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embed|embeddings?)\.weight$")
# About that of attention's output. If either were the whole stream, the next norm would hide a factor on attention.
EMBEDDING_STD = 0.5


def of_blocks(skeleton: Any, spec: MoeSpec) -> Layout:
    """The MoE blocks alone, under the modules' own names."""
    matrices: Shapes = {}
    others: Shapes = {}
    for layer in find_moe_layers(skeleton):
        for name, stack in layer.projections().items():
            matrices |= {f"{layer.path}.{expert}.{name}_proj.weight": stack.shape[1:] for expert in range(len(stack))}
        block = layer.block.state_dict(prefix=f"{layer.path.rpartition('.')[0]}.")
        stacks = [f"{layer.path}.{name}" for name in layer.matrix_names]
        others |= {key: tensor.shape for key, tensor in block.items() if key not in stacks}
    stds, tables, after_experts = _router_stds(others, spec), _tables(others, spec), _after_experts(others, spec)
    return Layout(matrices | others, matrices.keys(), stds=stds, tables=tables, after_experts=after_experts)


def as_published(skeleton: Any, spec: MoeSpec, numbers: Collection[int], family: Family | None) -> Layout:
    """These layers, and all that lies outside any layer, under the names that servers load."""
    state = {key: tensor for key, tensor in _text_model(skeleton).items() if layer_number(key) in (None, *numbers)}
    if getattr(skeleton.config, "tie_word_embeddings", False):
        state.pop("lm_head.weight", None)
    saved = {key: tuple(tensor.shape) for key, tensor in revert_weight_conversion(skeleton, state).items()}
    for key in _stacks(saved, spec) if spec.has_transposed_stacks else ():
        count, inputs, outputs = saved[key]
        saved[key] = count, outputs, inputs
    shapes = spec.as_published(saved)
    if family and not isinstance(family, Mxfp4):  # the other quantizers take a stack apart
        shapes = _one_matrix_each(shapes, spec)
    of_experts = {key for key in shapes if place_of(key, spec.storage)}
    dense = {key for key, shape in shapes.items() if len(shape) == 2 and PROJECTION.search(key)} - of_experts
    stds = {key: _embedding_std(skeleton) for key in shapes if EMBEDDING.search(key)} | _router_stds(shapes, spec)
    after_experts = _after_experts(shapes, spec)
    return Layout(shapes, of_experts, dense, spec.has_transposed_stacks, stds, _tables(shapes, spec), after_experts)


def moe_layer_numbers(skeleton: Any, spec: MoeSpec) -> list[int]:
    numbers = {layer_number(key) for key in _text_model(skeleton) if place_of(key, spec.storage)}
    return sorted(number for number in numbers if number is not None)


def _text_model(skeleton: Any) -> dict[str, Tensor]:
    return {key: tensor for key, tensor in skeleton.state_dict().items() if not NOT_THE_TEXT_MODEL.search(key)}


def _stacks(shapes: Shapes, spec: MoeSpec) -> dict[str, tuple[str, str]]:
    """Each with its block and its projection."""
    places = {key: place_of(key, spec.storage) for key, shape in shapes.items() if len(shape) == 3}
    return {key: (place[0], place[2]) for key, place in places.items() if place}


def _one_matrix_each(shapes: Shapes, spec: MoeSpec) -> Shapes:
    stacks = _stacks(shapes, spec)
    apart = {key: shape for key, shape in shapes.items() if key not in stacks}
    for key, (block, projection) in stacks.items():
        count, outputs, inputs = shapes[key]
        names = ("gate", "up") if projection == FUSED else (projection,)
        for name in names:
            apart |= {f"{block}.experts.{e}.{name}_proj.weight": (outputs // len(names), inputs) for e in range(count)}
    return apart


def _embedding_std(skeleton: Any) -> float:
    """Gemma and Granite multiply their embeddings."""
    multiplier = getattr(skeleton.config, "embedding_multiplier", 1)
    return EMBEDDING_STD / getattr(skeleton.get_input_embeddings(), "scalar_embed_scale", multiplier)


def _router_stds(shapes: Shapes, spec: MoeSpec) -> dict[str, float]:
    """A router's own norm is divided by this, and its logits would be too small to tell one scoring from another."""
    return {key: shape[0] ** 0.5 for key, shape in shapes.items() if key.endswith(spec.names.router_norm)}


def _after_experts(shapes: Shapes, spec: MoeSpec) -> set[str]:
    return {key for key in shapes if key.removesuffix(".weight").endswith(spec.names.output_projection)}


def _tables(shapes: Shapes, spec: MoeSpec) -> dict[str, int]:
    """The token tables, each with its router's number of experts."""
    tables = [key for key in shapes if key.endswith(spec.names.token_table)]
    return {key: shapes[f"{key.rpartition('.')[0]}.weight"][0] for key in tables}
