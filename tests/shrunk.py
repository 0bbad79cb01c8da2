"""Settings that make any architecture tiny: whichever of these sizes its configuration has."""

import dataclasses

from transformers import CONFIG_MAPPING

SIZES = {
    1: "num_dense_layers first_k_dense_replace n_shared_experts num_shared_experts topk_group n_groups mamba_n_groups",
    2: """num_experts_per_tok num_experts_per_token top_k_experts moe_topk moe_k n_group index_n_heads index_num_heads
        o_groups swa_num_key_value_heads linear_num_key_heads hc_mult hc_count global_attn_every_n_layers
        global_attention_every_n_layers layer_group_size indexer_n_heads""",
    4: "num_hidden_layers swa_num_attention_heads linear_num_heads linear_num_value_heads zero_expert_num",
    8: """num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim rotary_dim mamba_n_heads
        mamba_num_heads mamba_d_state ssm_state_size hidden_size_per_layer_input""",
    16: """head_dim swa_head_dim global_head_dim qk_nope_head_dim v_head_dim kv_lora_rank index_head_dim o_lora_rank
        linear_head_dim linear_key_head_dim linear_value_head_dim mamba_head_dim mamba_chunk_size chunk_size
        router_hidden_size hc_lowrank loop_gate_rank indexer_head_dim""",
    32: """moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size dense_intermediate_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size first_dense_intermediate_size
        mlp_only_intermediate_size ffn_hidden_size expert_ffn_hidden_size q_lora_rank""",
    2048: "vocab_size_per_layer_input unpadded_vocab_size",
}
PECULIAR = {
    "gemma4_text": {"enable_moe_block": True},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "qwen4_exp_text": {"indexer_kv_heads": 1, "indexer_budget": 64, "indexer_compress_ratio": 4},
    "llama4_text": {"num_experts_per_tok": 1},
    "step3p5": {"pad_token_id": 0},
    "zaya": {"num_experts_per_tok": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 0},
    "longcat_flash": {"num_layers": 2, "head_dim": 8},
    "inkling2_loop_text": {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "n_layers_per_attn_res_block": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
}


def shrunk_settings(architecture, common):
    known = {field.name for field in dataclasses.fields(CONFIG_MAPPING[architecture])}
    sizes = {name: size for size, names in SIZES.items() for name in names.split()}
    settings = {name: value for name, value in (common | sizes).items() if name in known}
    if "kv_lora_rank" in known:  # latent attention has no grouped queries, and derives its head's width
        settings["num_key_value_heads"] = settings["num_attention_heads"]
        settings.pop("head_dim", None)
    return settings | PECULIAR.get(architecture, {})
