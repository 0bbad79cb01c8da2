"""Tiny models of real MoE architectures.

Default random weights hide faults: biases are zero, clamps are never reached, and the experts barely move the logits.
These have larger weights and random biases.
"""

import json
from functools import cache

import torch
import transformers
from safetensors.torch import load_file, save_file
from shrunk import shrunk_settings
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from moecheck.config.files import PACKAGE, read_records

VOCABULARY = 2048
CHAT_TEMPLATE = (
    "{{ strftime_now('%Y-%m-%d') }}{{ ' /think' if thinking }}\n"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
TOP_2 = {"num_experts_per_tok": 2}
GROUPED = {**TOP_2, "n_routed_experts": 8, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 32}
ARCHITECTURES = {
    "mixtral": {**TOP_2, "num_local_experts": 8, "sliding_window": 48},
    "granitemoe": {**TOP_2, "num_local_experts": 8, "attention_multiplier": 0.25, "logits_scaling": 2.0},
    "qwen2_moe": {**TOP_2, "num_experts": 8, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    "qwen3_moe": {**TOP_2, "num_experts": 8, "moe_intermediate_size": 32, "head_dim": 16},
    "olmoe": {**TOP_2, "num_experts": 8},
    "glm4_moe": {**GROUPED, "head_dim": 16, "first_k_dense_replace": 1},
    "gpt_oss": {**TOP_2, "num_local_experts": 8, "head_dim": 16, "sliding_window": 24},
    "deepseek_v3": {
        **GROUPED,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
    # Convolutions between the attention layers: its cache cannot be packed.
    "lfm2_moe": {
        **TOP_2,
        "num_experts": 8,
        "moe_intermediate_size": 32,
        "num_dense_layers": 1,
        "layer_types": ["conv", "full_attention", "conv"],
    },
    "llama": {},
}


@cache
def tokenizer():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = [json.dumps(record, ensure_ascii=False) for record in read_records(PACKAGE / "data/probes.jsonl")]
    core.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", chat_template=CHAT_TEMPLATE)


def save(architecture, folder, **overrides):
    torch.manual_seed(0)
    settings = (
        COMMON | ARCHITECTURES[architecture] if architecture in ARCHITECTURES else shrunk_settings(architecture, COMMON)
    )
    config = AutoConfig.for_model(architecture, **settings | overrides)
    is_listed = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    unlisted = type(config).__name__.replace("Config", "ForCausalLM")
    model = AutoModelForCausalLM.from_config(config) if is_listed else getattr(transformers, unlisted)(config)
    return save_with_large_weights(model, folder)


def save_with_large_weights(model, folder):
    buffers = dict(model.named_buffers())
    for name, tensor in model.state_dict().items():
        if "bias" in name or "sinks" in name:
            tensor.normal_(std=0.05 if "correction" in name else 0.3)
        elif name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), model.config.n_routed_experts).topk(tensor.shape[1]).indices)
        elif name.endswith(("per_expert_scale", "layernorm_2.weight", "router.scale")):  # Gemma 4's
            tensor.uniform_(0.5, 1.5).mul_(8 if name.endswith("router.scale") else 1)
        elif name in buffers:
            continue
        elif "embed" in name:
            tensor.normal_()
        elif tensor.ndim > 1:
            tensor.normal_(std=0.3 if "lm_head" in name else 0.12)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def save_with_mtp_head(folder):
    """A DeepSeek-V3 whose next token follows mostly from the last one, so that a head without training can guess it."""
    save("deepseek_v3", folder)
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"] *= 4
    last = {key: tensor for key, tensor in tensors.items() if ".layers.2." in key}
    head = {key.removeprefix("model.layers.2."): tensor.clone() for key, tensor in last.items()}
    head |= {f"{name}.weight": torch.ones(64) for name in ("enorm", "hnorm", "shared_head.norm")}
    head["eh_proj.weight"] = 4 * torch.eye(64, 128)
    tensors |= {f"model.layers.3.{key}": tensor for key, tensor in head.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
