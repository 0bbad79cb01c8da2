"""A tiny Mixtral checkpoint as a GGUF file, for llama.cpp."""

import json

import gguf
import numpy as np
from safetensors.numpy import load_file


def write(folder, path, damage=None, context=None):
    """`damage(name, array)` may change a tensor in place on its way into the file."""
    config = json.loads((folder / "config.json").read_text())
    config["max_position_embeddings"] = context or config["max_position_embeddings"]
    writer = gguf.GGUFWriter(path, "llama")
    _describe_model(writer, config)
    _describe_tokenizer(writer, folder)
    for name, array in _tensors(load_file(folder / "model.safetensors"), config).items():
        array = np.array(array)
        if damage:
            damage(name, array)
        writer.add_tensor(f"{name}.weight", array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _describe_model(writer, config):
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    writer.add_expert_count(config["num_local_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])


def _describe_tokenizer(writer, folder):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL, *[gguf.TokenType.NORMAL] * (len(tokens) - 1)])
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)
    writer.add_add_bos_token(False)
    writer.add_chat_template((folder / "chat_template.jinja").read_text())


def _tensors(weights, config):
    tensors = {
        "token_embd": weights["model.embed_tokens.weight"],
        "output_norm": weights["model.norm.weight"],
        "output": weights["lm_head.weight"],
    }
    for number in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{number}."
        layer = {name.removeprefix(prefix).removesuffix(".weight"): array for name, array in weights.items()}
        tensors |= {f"blk.{number}.{name}": array for name, array in _layer(layer, config).items()}
    return tensors


def _layer(weights, config):
    def stacked(part):
        return np.stack([weights[f"block_sparse_moe.experts.{e}.{part}"] for e in range(config["num_local_experts"])])

    return {
        "attn_norm": weights["input_layernorm"],
        "attn_q": _paired(weights["self_attn.q_proj"], config["num_attention_heads"]),
        "attn_k": _paired(weights["self_attn.k_proj"], config["num_key_value_heads"]),
        "attn_v": weights["self_attn.v_proj"],
        "attn_output": weights["self_attn.o_proj"],
        "ffn_norm": weights["post_attention_layernorm"],
        "ffn_gate_inp": weights["block_sparse_moe.gate"],
        "ffn_gate_exps": stacked("w1"),
        "ffn_down_exps": stacked("w2"),
        "ffn_up_exps": stacked("w3"),
    }


def _paired(weight, heads):
    """llama.cpp rotates neighbouring dimensions of a head, and transformers its two halves."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
