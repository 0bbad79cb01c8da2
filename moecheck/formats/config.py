"""A model's config.json: the names that its sizes go by, and the values that no engine could load."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from moecheck.errors import UsageError

Config = Mapping[str, Any]

DEPTH = ("num_layers", "num_hidden_layers")
EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
TOP_K = ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts", "moe_topk", "moe_k")
EXPERT_WIDTH = ("moe_intermediate_size", "expert_hidden_dim", "expert_ffn_hidden_size")
ROUTED_SCALE = ("routed_scaling_factor", "routed_scale", "route_scale", "moe_router_scaling_factor")
NORM_EPS = ("rms_norm_eps", "norm_eps", "layer_norm_eps", "layer_norm_epsilon")
GROUPS = ("n_group", "num_expert_group", "num_expert_groups")
TOP_GROUPS = ("topk_group", "num_expert_groups_per_tok")

# The least and the most of each. The most is far past any published model, and keeps a loop over it short.
RANGES = {
    **dict.fromkeys(DEPTH, (1, 2**12)),
    **dict.fromkeys((*EXPERTS, *TOP_K, *GROUPS, *TOP_GROUPS, "n_shared_experts", "zero_expert_num"), (0, 2**14)),
    **dict.fromkeys((*EXPERT_WIDTH, "intermediate_size", "head_dim"), (0, 2**20)),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), (1, 2**14)),
    "hidden_size": (1, 2**20),
    "vocab_size": (1, 2**24),
}
ONE_FOR_THE_MODEL = (*DEPTH, "hidden_size", "vocab_size", "zero_expert_num")  # the others may be lists, by layer


@dataclass(frozen=True)
class ExpertStorage:
    """How a model stores its routed experts, where their names and shapes do not tell."""

    # By a stack's name in its block: gate_up, gate, up or down. The usual names need no entry.
    stacks: Mapping[str, Literal["gate_up", "gate", "up", "down"]] = field(default_factory=dict)
    is_interleaved: bool = False  # the rows of gate and up alternate


USUAL_STORAGE = ExpertStorage()


def stated(config: Config, names: Sequence[str]) -> Any:
    """The value under the first of these names that has one, or None."""
    return next((config[name] for name in names if config.get(name) is not None), None)


def stated_size(config: Config, names: Sequence[str], layer: int) -> int | None:
    """None also for a list that does not go by layer."""
    value = stated(config, names)
    if not isinstance(value, list):
        return value
    if len(value) == stated(config, DEPTH) and layer < len(value):
        return value[layer]
    return None


def require_loadable(model: str, config: Config, quantization: Config | None) -> None:
    problem = next(_wrong_numbers(config), None) or _wrong_routing(config) or next(_wrong_blocks(quantization), None)
    if problem:
        raise UsageError(f"The configuration of {model} cannot be right: {problem}. Correct it, or fetch it again.")


def read_weight_map(model: str, index: Path) -> dict[str, str]:
    """By each tensor's name, its shard."""
    name = index.name
    try:
        shards = dict(json.loads(index.read_bytes())["weight_map"])
    except (KeyError, OSError, RecursionError, TypeError, ValueError) as error:
        raise UsageError(f"{name} of {model} is damaged. Fetch it again.") from error
    for tensor, shard in shards.items():
        if not isinstance(shard, str) or not shard or "\0" in shard:
            raise UsageError(f"{name} of {model} is damaged: the shard of {tensor} is {_shown(shard)}. Fetch it again.")
    return shards


def _wrong_numbers(config: Config) -> Iterator[str]:
    for name, (least, most) in RANGES.items():
        values = [config.get(name)] if name in ONE_FOR_THE_MODEL else _listed(config.get(name))
        for value in values:
            if value is not None and not (type(value) is int and least <= value <= most):
                yield f"{name} is {_shown(value)}, and must be a whole number from {least} to {most:,}"
    for name in (*ROUTED_SCALE, *NORM_EPS, "rope_theta"):
        for value in _listed(config.get(name)):
            if value is not None and not (type(value) in (int, float) and 0 <= value < math.inf):
                yield f"{name} is {_shown(value)}, and must be a finite number that is not negative"


def _wrong_routing(config: Config) -> str | None:
    experts = max(_listed(stated(config, EXPERTS)), key=lambda count: count or 0, default=None)
    if not experts or experts == 1:  # a dense model, of a family that also has sparse ones
        return None
    choices = experts + (config.get("zero_expert_num") or 0)
    for name in TOP_K:
        top_k = max(_listed(config.get(name)), key=lambda count: count or 0, default=None)
        if top_k is not None and not 1 <= top_k <= choices:
            return f"{name} is {top_k}, and a token must go to between 1 and {choices} experts"
    groups, top_groups = stated(config, GROUPS), stated(config, TOP_GROUPS)
    if not isinstance(groups, int) or groups <= 1:
        return None
    if experts % groups:
        return f"its {experts} experts cannot be put into {groups} equal groups"
    if isinstance(top_groups, int) and not 1 <= top_groups <= groups:
        return f"a token cannot go to {top_groups} of its {groups} groups of experts"
    return None


def _wrong_blocks(settings: Any) -> Iterator[str]:
    """Of a quantization_config, at any depth."""
    if not isinstance(settings, Mapping):
        return
    for name, value in settings.items():
        if value is None:
            continue
        if name in ("weight_block_size", "block_structure"):
            if not (isinstance(value, list) and len(value) == 2 and all(map(_is_count, value))):
                yield f"{name} is {_shown(value)}, and must be two whole numbers from 1"
        elif name == "group_size":
            if not (_is_count(value) or value == -1):
                yield f"{name} is {_shown(value)}, and must be a whole number from 1, or -1 for whole rows"
        else:
            yield from _wrong_blocks(value)


def _is_count(value: Any) -> bool:
    return type(value) is int and 1 <= value <= 2**20


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _shown(value: Any) -> str:
    return json.dumps(value)[:40]
