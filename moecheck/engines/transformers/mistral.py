"""transformers' configuration for a model that has only Mistral's params.json, as vLLM reads that file."""

from collections.abc import Mapping
from typing import Any

from transformers import Mistral4Config

from moecheck.errors import UsageError

SAME_NAMES = ("vocab_size", "q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
NAMES = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
    "tied_embeddings": "tie_word_embeddings",
    "max_position_embeddings": "max_position_embeddings",
    "first_k_dense_replace": "first_k_dense_replace",
    "num_experts": "n_routed_experts",
    "num_experts_per_tok": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
    "expert_hidden_dim": "moe_intermediate_size",
    "routed_scale": "routed_scaling_factor",
    "num_expert_groups": "n_group",
    "num_expert_groups_per_tok": "topk_group",
    **{name: name for name in SAME_NAMES},
}


def config_from_params(model: str, params: Mapping[str, Any]) -> Any:
    """`params` has the keys under `moe` at its top too."""
    if not all(params.get(key) for key in ("qk_nope_head_dim", "num_shared_experts", "yarn")) or params.get("dsa"):
        raise UsageError(
            f"{model} has only params.json, and is not built as Mistral Large 3 is, so transformers cannot run it. "
            "Give a copy that has a config.json, or use --engine vllm. `moecheck scan` reads it as it is."
        )
    yarn = params["yarn"]
    rope = {
        "rope_type": "yarn",
        "rope_theta": params["rope_theta"],
        "factor": float(yarn["factor"]),
        "original_max_position_embeddings": yarn["original_max_position_embeddings"],
        "beta_fast": float(yarn["beta"]),
        "beta_slow": float(yarn["alpha"]),
        "llama_4_scaling_beta": (params.get("llama_4_scaling") or {}).get("beta", 0.0),
        **({"mscale": 1.0, "mscale_all_dim": 1.0} if yarn.get("apply_scale", True) else {"attention_factor": 1.0}),
    }
    settings = {name: params[key] for key, name in NAMES.items() if key in params}
    return Mistral4Config(**settings, rope_parameters=rope, dtype=params["dtype"])
