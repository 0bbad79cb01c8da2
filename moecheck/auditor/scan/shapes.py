"""Tensors whose shapes do not fit the config, the matrices beside them, or the same tensor of other layers."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from statistics import mode

from moecheck.auditor.report import NO_LAYER, Deviation
from moecheck.auditor.scan.alone import Problem, Summary
from moecheck.auditor.scan.inventory import EMBEDDINGS, HEAD, Inventory, deviation_in
from moecheck.auditor.scan.missing import peers
from moecheck.causes import Cause
from moecheck.formats.checkpoint import DamagedMatrix
from moecheck.formats.config import EXPERT_WIDTH, Config, stated_size
from moecheck.formats.experts import StoredExperts

Shape = tuple[int, ...]
Expected = tuple[int | None, ...]  # None: any size

EXPERT_INPUT = ("moe_latent_size", "routed_expert_hidden_size", "hidden_size")
ANOTHER_EXPERT_WIDTH = re.compile(r"^(?!.*share).*(moe|expert).*(size|dim)")
LAYER_NORM = re.compile(r"((input|post_attention)_layernorm|norm)\.weight")
OUTPUT_MATRIX = re.compile(r"(self_attn\.o_proj|mlp\.(shared_experts?\.)?down_proj)\.weight")
# With any of these, some layers have other heads than num_attention_heads and head_dim say.
OTHER_HEADS = re.compile(
    r"^(?!index|mamba|linear_(key|value|num_(key|value))).+_(head_dim|heads)"
    r"|linear_attn_config|per_layer_config|attention_other_setting"
)
USUAL_HEADS = ("num_attention_heads", "num_key_value_heads")


def misshapen_experts(
    model: Inventory, layer: StoredExperts, summaries: Mapping[str, Mapping[int, Summary]]
) -> Iterator[tuple[int, str, Problem]]:
    """Each with its expert and projection."""
    # As [width, inputs], which is down's the other way round.
    shapes = {
        (expert, name): summary.shape[::-1] if name == "down" else summary.shape
        for name, by_expert in summaries.items()
        for expert, summary in by_expert.items()
    }
    if not shapes:
        return
    usual_width, usual_inputs = mode(shapes.values())
    width = _expert_width(model.config, layer.number) or usual_width
    inputs = stated_size(model.config, EXPERT_INPUT, layer.number) or usual_inputs
    for (expert, name), shape in shapes.items():
        if shape != (width, inputs):
            expected = [inputs, width] if name == "down" else [width, inputs]
            yield expert, name, (Cause.WRONG_SHAPE, f"it is {list(summaries[name][expert].shape)}, and not {expected}")


def wrong_bias(layer: StoredExperts, expert: int, name: str, rows: int, is_needed: bool) -> Problem | None:
    try:
        bias = layer.bias(expert, name)
    except DamagedMatrix as damage:
        return Cause.WRONG_SHAPE, damage.problem
    if bias is None:
        return (Cause.BIAS_DROPPED, "its bias is gone") if is_needed else None
    if len(bias) != rows:
        return Cause.WRONG_SHAPE, f"its bias has {len(bias)} values, and not {rows}"
    return None


def misshapen_tensors(model: Inventory, shapes: Mapping[str, Shape]) -> dict[str, Deviation]:
    """By key. `shapes` has each readable tensor's, as it is when decoded."""
    wrong = {}
    for key, expected in (*_by_config(model, shapes), *_by_peers(model, shapes)):
        if key in shapes and key not in wrong and not _fits(shapes[key], expected):
            sizes = ", ".join(str(size or "any") for size in expected)
            wrong[key] = deviation_in(key, Cause.WRONG_SHAPE, f"it is {list(shapes[key])}, and not [{sizes}]")
    return wrong


def _expert_width(config: Config, layer: int) -> int | None:
    if width := stated_size(config, EXPERT_WIDTH, layer):
        return width
    if any(map(ANOTHER_EXPERT_WIDTH.search, config)):
        return None
    return stated_size(config, ["intermediate_size"], layer)


def _by_config(model: Inventory, shapes: Mapping[str, Shape]) -> Iterator[tuple[str, Expected]]:
    config, hidden = model.config, model.config.get("hidden_size")
    for number in range(NO_LAYER, model.depth or 0):
        tensors = model.tensors[number]
        for name, key in tensors.items():
            if name in (EMBEDDINGS, HEAD):
                yield key, (config.get("vocab_size"), hidden)
            elif LAYER_NORM.fullmatch(name):
                yield key, (hidden,)
            elif name == "self_attn.sinks" and not _has_other_heads(config):
                yield key, (stated_size(config, ["num_attention_heads"], number),)
            elif OUTPUT_MATRIX.fullmatch(name):
                yield key, (hidden, None)
            elif name == "self_attn.kv_b_proj.weight":
                yield key, (None, *shapes.get(tensors.get("self_attn.kv_a_layernorm.weight", ""), (None,)))
            elif LAYER_NORM.fullmatch(model.input_norm(number, name) or ""):
                yield key, (None, hidden)
            elif name.endswith("_proj.weight"):
                yield key, (None, None)
        known = {name: shapes[key] for name, key in tensors.items() if len(shapes.get(key, ())) == 2}
        for name, expected in (*_attention(config, number, known), *_mlps(known), *_biases(known)):
            if name in tensors:
                yield tensors[name], expected
    for layer in model.layers:
        yield from _router(model, layer, shapes)


def _router(model: Inventory, layer: StoredExperts, shapes: Mapping[str, Shape]) -> Iterator[tuple[str, Expected]]:
    """A few routers also score experts that have no weights, or the shared ones."""
    extra = [stated_size(model.config, [name], layer.number) or 0 for name in ("zero_expert_num", "n_shared_experts")]
    counts = [(layer.count + more,) for more in (0, *extra)]
    router = model.router(layer)
    for key in model.tensors[layer.number].values():
        shape = shapes.get(key, ())
        scores = shape[0] if shape[:1] in counts else layer.count
        if key == router:
            yield key, (scores, model.config.get("hidden_size"))
        elif key.endswith(("gate.e_score_correction_bias", "router.bias")):
            yield key, (scores,)


def _attention(config: Config, layer: int, known: Mapping[str, Shape]) -> Iterator[tuple[str, Expected]]:
    heads, kv_heads = (stated_size(config, [name], layer) for name in USUAL_HEADS)
    q, k, v, o = (f"self_attn.{letter}_proj.weight" for letter in "qkvo")
    if _has_other_heads(config) or not (heads and kv_heads and {q, k, v, o} <= known.keys()):
        return
    head_dim = stated_size(config, ["head_dim"], layer) or known[o][1] // heads
    has_output_gate = known[q][0] == 2 * heads * head_dim
    if not has_output_gate:
        yield q, (heads * head_dim, None)
    yield k, (kv_heads * head_dim, None)
    yield v, (kv_heads * head_dim, None)
    yield o, (None, heads * head_dim)


def _has_other_heads(config: Config) -> bool:
    return any(OTHER_HEADS.search(name) and name not in USUAL_HEADS for name in config)


def _mlps(known: Mapping[str, Shape]) -> Iterator[tuple[str, Expected]]:
    for name, shape in known.items():
        if name.endswith(".down_proj.weight"):
            yield name.replace("down_proj", "gate_proj"), (shape[1], None)
            yield name.replace("down_proj", "up_proj"), (shape[1], None)


def _biases(known: Mapping[str, Shape]) -> Iterator[tuple[str, Expected]]:
    for name, shape in known.items():
        if name.endswith("_proj.weight"):
            yield name.removesuffix("weight") + "bias", (shape[0],)


def _by_peers(model: Inventory, shapes: Mapping[str, Shape]) -> Iterator[tuple[str, Expected]]:
    """Only a lone exception counts: a config may give a kind of layer other sizes in ways that are not known here."""
    for group in peers(model):
        keys = defaultdict(list)
        for tensors in group.values():
            for name, key in tensors.items():
                if key in shapes:
                    keys[frozenset(tensors), name].append(key)
        for alike in keys.values():
            usual, count = Counter(shapes[key] for key in alike).most_common(1)[0]
            if count == len(alike) - 1 and count > 1:
                yield from ((key, usual) for key in alike)


def _fits(shape: Shape, expected: Expected) -> bool:
    return len(shape) == len(expected) and all(
        right in (None, size) for size, right in zip(shape, expected, strict=True)
    )
