"""The tensors that an engine would look for and not find. Some engines then run on uninitialised memory."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from moecheck.architectures import MoeSpec
from moecheck.auditor.report import NO_LAYER, Deviation
from moecheck.auditor.scan.inventory import EMBEDDINGS, HEAD, Inventory, deviation_in
from moecheck.auditor.scan.others import UNCHANGED
from moecheck.causes import Cause
from moecheck.formats.config import Config, stated

ATTENTION = re.compile(r"(self_attn|linear_attn|attention|attn|mamba|conv)\.")
MLP = re.compile(r"(mlps?|ffn|moe|shared_mlp)\.")
ROUTER = re.compile(r"(^|(?<!attn)\.)(gate|router)\.(.+\.)?weight$|gate_kernel")
ROUTER_BIAS = re.compile(r"(correction|expert|router)_bias|gate\.bias")
OF_A_DRAFTER = re.compile(r"eh_proj|[eh]norm|shared_head")
USUAL_TENSOR = re.compile(r"(\.weight|bias|\.sinks|\.A_log|\.D|\.tid2eid)$")
DRAFTER_COUNT = ("num_nextn_predict_layers", "num_mtp_modules", "mtp_num_hidden_layers")
# A setting that states shared experts, and the names that they have in the models that use it.
SHARED_EXPERTS = {
    "n_shared_experts": ("shared_experts",),
    "shared_expert_intermediate_size": ("shared_expert", "shared_experts"),
    "num_shared_experts": ("shared_experts", "shared_expert", "shared_mlp", "shared_up_proj"),
    "moe_num_shared_experts": ("shared_experts",),
    "shared_intermediate_size": ("shared_mlp", "shared_experts"),
    "share_expert_dim": ("share_expert",),
}
# A module with the first matrix needs each of the others, under one of its names.
OUTPUT = "o_proj|out_proj|dense"
COMPANIONS = {
    "q_proj": ("k_proj|kv_a_proj_with_mqa",),
    "k_proj": ("q_proj", "v_proj|v_proj_current"),
    "v_proj": ("q_proj", "k_proj", OUTPUT),
    "o_proj": ("q_proj|q_b_proj|qkv_proj|wq",),
    "q_a_proj": ("q_a_layernorm|q_a_norm", "q_b_proj"),
    "q_b_proj": ("q_a_proj", "kv_a_proj_with_mqa|kv_proj"),
    "kv_a_proj_with_mqa": ("kv_a_layernorm", "kv_b_proj", OUTPUT),
    "up_proj": ("down_proj",),
    "down_proj": ("up_proj|gate_up_proj|router_mlp",),
    "w1": ("w2",),
    "w2": ("w1", "w3"),
    "input_linear": ("output_linear",),
    "output_linear": ("input_linear",),
}


def missing_tensors(model: Inventory, original: Inventory | None) -> Iterator[Deviation]:
    """With an original, that decides what a layer holds."""
    yield from _outside_layers(model)
    if original is None and _has_an_unused_head(model):
        detail = "it ties the head to the embeddings, and another head is stored"
        yield Deviation(NO_LAYER, "checkpoint", Cause.CONFIG_DIFFERS, detail)
    yield from _past_the_last_layer(model)
    with_experts = {layer.number for layer in model.layers}
    lacking = _against(model, original) if original else _by_config(model)
    for number in range(NO_LAYER, model.depth or 0):
        names = model.tensors[number]
        if number != NO_LAYER and not names and number not in with_experts:
            yield _missing(number, "the whole layer")
            continue
        if number not in with_experts and _should_have_experts(model, original, number):
            yield Deviation(number, "checkpoint", Cause.EXPERT_MISSING, "none of its experts is stored")
        if number in with_experts and number < _dense_layers(model.config):
            yield Deviation(
                number, "checkpoint", Cause.CONFIG_DIFFERS, "it states a dense layer, and experts are stored"
            )
        for name in dict.fromkeys(lacking[number]):
            yield _missing(number, name.removesuffix(".weight"))


def left_unquantized(model: Inventory) -> Iterator[Deviation]:
    """A matrix without the scales that its config asks for, and that the same matrix of another layer has."""
    checkpoint = model.checkpoint
    if checkpoint.family is None or "qweight" in checkpoint.family.parts:  # engines see for themselves which those are
        return
    tensors = [(name, key) for number in range(model.depth or 0) for name, key in model.tensors[number].items()]
    quantized = {name for name, key in tensors if checkpoint.is_quantized(key)}
    for name, key in tensors:
        if name in quantized and not checkpoint.is_quantized(key) and (scheme := checkpoint.scheme(key)):
            yield deviation_in(key, Cause.LEFT_UNQUANTIZED, f"its configuration says {scheme.name}")


def peers(model: Inventory) -> list[dict[int, dict[str, str]]]:
    """Sets of layers whose attention, or whose other tensors, the config describes alike."""
    lists = list(_lists_by_layer(model.config, model.depth or 0))
    with_experts = {layer.number for layer in model.layers}
    groups: dict[Any, dict[int, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for number in range(model.depth or 0):
        kind = str([values[number] for values in lists])
        for name, key in model.tensors[number].items():
            part = "attention" if ATTENTION.match(name) else number in with_experts
            groups[kind, part][number][name] = key
    return list(groups.values())


def _outside_layers(model: Inventory) -> Iterator[Deviation]:
    names = model.tensors[NO_LAYER]
    if EMBEDDINGS not in names:
        yield _missing(NO_LAYER, "the embeddings")
    if HEAD not in names and not model.is_tied:
        yield _missing(NO_LAYER, "lm_head, which the config does not tie to the embeddings")


def _has_an_unused_head(model: Inventory) -> bool:
    keys = [model.tensors[NO_LAYER].get(name, "") for name in (HEAD, EMBEDDINGS)]
    if not model.config.get("tie_word_embeddings") or not all(keys) or any(map(model.checkpoint.is_quantized, keys)):
        return False
    head, embeddings = (next(model.checkpoint.pieces(key)).float() for key in keys)
    return head.shape != embeddings.shape or not head.allclose(embeddings, rtol=UNCHANGED, atol=1e-6)


def _past_the_last_layer(model: Inventory) -> Iterator[Deviation]:
    drafters = stated(model.config, DRAFTER_COUNT)
    first_unused = (model.depth or 0) + (drafters if isinstance(drafters, int) else 0)
    for number, names in model.tensors.items():
        if number >= first_unused and names and not any(map(OF_A_DRAFTER.search, names)):
            detail = f"it states {model.depth} layers, so no engine would run this one"
            yield Deviation(number, "checkpoint", Cause.CONFIG_DIFFERS, detail)


def _dense_layers(config: Config) -> int:
    """How many come first. A list by layer overrides the count."""
    count = config.get("first_k_dense_replace")
    return count if isinstance(count, int) and not config.get("mlp_layer_types") else 0


def _should_have_experts(model: Inventory, original: Inventory | None, number: int) -> bool:
    if original and any(layer.number == number for layer in original.layers):
        return True
    return number != NO_LAYER and any(map(ROUTER.search, model.tensors[number]))


def _against(model: Inventory, original: Inventory) -> dict[int, list[str]]:
    lacking = defaultdict(list)
    for number, names in original.tensors.items():
        needed = [name for name in names if name not in (HEAD, EMBEDDINGS)]
        lacking[number] = [name for name in needed if name not in model.tensors[number]]
    return lacking


def _by_config(model: Inventory) -> dict[int, list[str]]:
    lacking = defaultdict(list)
    with_experts = {layer.number for layer in model.layers}
    if not any("norm" in name for name in model.tensors[NO_LAYER]):
        lacking[NO_LAYER].append("the final norm")
    for number, name in _unlike_their_peers(model):
        lacking[number].append(name)
    for number in range(model.depth or 0):
        names = list(model.tensors[number])
        parts = [*_parts_of_a_layer(model.spec, names, number in with_experts), *_companions(model.config, names)]
        if number in with_experts:
            parts += _parts_of_a_block(model.spec, model.config, names)
        lacking[number] = parts or lacking[number]
    return lacking


def _unlike_their_peers(model: Inventory) -> Iterator[tuple[int, str]]:
    """A layer that has nothing of its own, and only some of another's tensors, has lost the rest."""
    for group in peers(model):
        usual = {number: {name for name in names if _is_usual(model, name)} for number, names in group.items()}
        layouts = {frozenset(names) for names in usual.values()}
        for number, names in usual.items():
            if fuller := [layout for layout in layouts if names < layout]:
                yield from ((number, name) for name in sorted(min(fuller, key=len) - names))


def _is_usual(model: Inventory, name: str) -> bool:
    config, family = model.config, model.checkpoint.family
    if name.endswith("_proj.bias") and family and "qweight" in family.parts:  # zeros, beside the quantized ones alone
        return False
    if "index" in name or "compressor" in name:  # sparse attention may reuse an earlier layer's choice
        return not any(config.get(key) for key in ("index_topk_freq", "index_topk_pattern", "compress_ratios"))
    if config.get("num_kv_shared_layers") and re.search(r"\.[kv]_", name):
        return False
    return bool(USUAL_TENSOR.search(name))


def _parts_of_a_layer(spec: MoeSpec, names: list[str], has_experts: bool) -> Iterator[str]:
    norms = [name for name in names if "norm" in name and not ATTENTION.match(name)]
    if any(name.startswith("mixer.") for name in names):  # each of Nemotron-H's layers is one block
        yield from () if norms else ["its norm"]
        return
    if not any(ATTENTION.match(name) and "norm" not in name for name in names):
        yield "attention"
    if not has_experts and not any(map(MLP.match, names)):
        yield "its MLP"
    if len(norms) < spec.norms_in_layer:
        yield "a norm before attention or the MLP"
    if spec.has_qk_norm and "self_attn.q_proj.weight" in names:
        yield from (name for name in ("self_attn.q_norm.weight", "self_attn.k_norm.weight") if name not in names)


def _parts_of_a_block(spec: MoeSpec, config: Config, names: list[str]) -> Iterator[str]:
    if not any(map(ROUTER.search, names)):
        yield "the router"
    has_bias = config.get("topk_method") == "noaux_tc" or spec.has_router_bias
    if has_bias and not spec.hash_layers and not any(map(ROUTER_BIAS.search, names)):
        yield "the router's bias"
    settings = [setting for setting in SHARED_EXPERTS if config.get(setting)]
    expected = {name for setting in settings for name in SHARED_EXPERTS[setting]}
    if str(config.get("model_type")).startswith("qwen"):
        expected = {"shared_expert"}
    if settings and not any(expected.intersection(name.split(".")) for name in names):
        yield f"{SHARED_EXPERTS[settings[0]][0]}, which {settings[0]} states"


def _companions(config: Config, names: list[str]) -> Iterator[str]:
    modules = defaultdict(set)
    for name in names:
        *steps, leaf = name.split(".")
        if leaf != "weight" or "indexer" in steps:  # an indexer has some of attention's names, and not all
            continue
        for depth in range(1, len(steps)):
            modules[".".join(steps[:depth])].add(steps[depth])
    shares_kv = config.get("attention_k_eq_v") or config.get("num_kv_shared_layers")
    for module, matrices in modules.items():
        needed = [choices for matrix in sorted(matrices) for choices in COMPANIONS.get(matrix, ())]
        if "up_proj" in matrices and not module.startswith("mixer"):  # only Nemotron-H's MLP has no gate
            needed.append("gate_proj|linear_gate")
        for choices in needed:
            is_shared = shares_kv and choices.startswith(("k_proj", "v_proj"))
            if not is_shared and matrices.isdisjoint(choices.split("|")):
                yield f"{module}.{choices.partition('|')[0]}"


def _lists_by_layer(config: Config, depth: int) -> Iterator[list[Any]]:
    for value in config.values():
        if isinstance(value, Mapping):
            yield from _lists_by_layer(value, depth)
        elif isinstance(value, list) and len(value) >= depth:  # some go on for the drafter's layers
            yield value


def _missing(layer: int, what: str) -> Deviation:
    return Deviation(layer, "checkpoint", Cause.TENSOR_MISSING, what)
