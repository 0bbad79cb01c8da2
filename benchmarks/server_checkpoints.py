"""Checkpoints with random weights for `in_servers.py`, quantized by compressed-tensors and transformers."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COMMON = {"vocab_size": 49280, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 128}
COMMON |= {"num_hidden_layers": 2, "max_position_embeddings": 8192, "bos_token_id": 0, "eos_token_id": 0}
# DeepGEMM leaves experts of 512 or fewer neurons to Triton.
EXPERTS = {"hidden_size": 1024, "moe_intermediate_size": 768, "num_experts_per_tok": 8, "norm_topk_prob": True}
SHARED = {"n_routed_experts": 64, "n_shared_experts": 1, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
SHAPES = {
    "qwen3": ("qwen3_moe", EXPERTS | {"num_experts": 128}),
    "qwen3-30b": ("qwen3_moe", EXPERTS | {"num_experts": 128, "hidden_size": 2048, "num_hidden_layers": 4}),
    "glm": ("glm4_moe", EXPERTS | SHARED | {"first_k_dense_replace": 0, "intermediate_size": 1024}),
    # The real one's widths on two ranks, which are no multiple of the kernels' tiles.
    "gpt-oss": ("gpt_oss", {"hidden_size": 2880, "intermediate_size": 1440, "num_local_experts": 32, "head_dim": 64}),
}
SHAPES |= {f"{name}-1": (SHAPES[name][0], SHAPES[name][1] | {"num_hidden_layers": 1}) for name in ("qwen3", "glm")}
SHAPES["glm-mtp"] = SHAPES["glm"]
WEAK = 1 / 64  # a layer's outputs, if a drafter is to do without it
OUTLIERS_IN, OUTLIERS_OUT = [5, 6, 500], [3, 20, 410]
GPT_OSS_IGNORED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


@torch.no_grad()
def write_random(shape: str, tokenizer: Path, folder: Path) -> None:
    """With biases, and a few channels 100 times the rest, as trained models have."""
    torch.manual_seed(0)
    model_type, settings = SHAPES[shape]
    with torch.device(DEVICE):
        config = transformers.AutoConfig.for_model(model_type, **COMMON | settings)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, tensor in model.state_dict().items():
        tensor = tensor.mT if model_type == "gpt_oss" and name.endswith("_proj") else tensor
        if "embed_tokens" in name:
            tensor.normal_()
        elif "bias" in name:
            tensor.normal_(std=0.05)
        elif "post_attention_layernorm" in name:
            tensor[OUTLIERS_IN] *= 100
        elif ".mlp." in name and "down_proj" in name:
            tensor[..., OUTLIERS_OUT, :] *= 100
        elif ".mlp." in name:
            tensor.normal_(std=0.03)[..., OUTLIERS_IN] /= 30
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    if shape.endswith("mtp"):
        add_drafter(folder)


def add_drafter(folder: Path) -> None:
    """To a GLM of two layers. Its MTP layer is the first, with the experts in reverse order, so its drafts are good."""
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    last, norm = config["n_routed_experts"] - 1, tensors["model.norm.weight"]
    drafter = {
        "embed_tokens.weight": tensors["model.embed_tokens.weight"],
        "enorm.weight": torch.ones_like(norm),
        "hnorm.weight": torch.ones_like(norm),
        "eh_proj.weight": torch.eye(len(norm), 2 * len(norm), dtype=norm.dtype),  # it takes the embedding alone
        "shared_head.norm.weight": norm,
        "shared_head.head.weight": tensors["lm_head.weight"],
    }
    for key in (key for key in tensors if key.startswith("model.layers.0.")):
        name = re.sub(r"(?<=\.experts\.)\d+", lambda expert: str(last - int(expert[0])), key.split(".", 3)[3])
        drafter[name] = tensors[key].flip(0) if name.startswith("mlp.gate.") else tensors[key]
    for key in (key for key in tensors if re.match(r"model\.layers\.1\..*(o|down)_proj", key)):
        tensors[key] *= WEAK
    tensors |= {f"model.layers.2.{name}": tensor.clone() for name, tensor in drafter.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))


@torch.compiler.set_stance("force_eager")
def write_quantized(preset: str, source: Path, folder: Path) -> None:
    """Only the MoE blocks' matrices. `preset` is compressed-tensors' name, "block", or "gpt-oss"."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(source / "model.safetensors", DEVICE)
    quantize = {"block": _block_fp8, "gpt-oss": _gpt_oss_mxfp4}.get(preset)
    settings = quantize(tensors) if quantize else _compressed_tensors(preset, tensors)
    save_file({key: part.contiguous() for key, part in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def _matrices(tensors: dict) -> list[str]:
    return [key for key in tensors if ".mlp." in key and key.endswith("_proj.weight")]


def _compressed_tensors(preset: str, tensors: dict) -> dict:
    scheme = preset_name_to_scheme(preset, ["Linear"])
    originals = {key: tensors.pop(key) for key in _matrices(tensors)}
    for key, weight in originals.items():
        # As llm-compressor does, gate and up share a global scale.
        pair = torch.cat([originals[key.replace(*names)] for names in (("gate_", "up_"), ("up_", "gate_"))])
        parts = _compress(weight, scheme, pair)
        if preset == "NVFP4":
            parts["input_global_scale"] = torch.tensor([4.0])
        if preset == "FP8":
            parts["input_scale"] = torch.tensor([1.0])
        tensors |= {key.removesuffix("weight") + name: part for name, part in parts.items()}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": _format_of(scheme),
        "config_groups": {"group_0": scheme.model_dump(mode="json")},
        "ignore": ["lm_head", r"re:.*\.gate$", r"re:.*self_attn.*"],
    }


def _format_of(scheme) -> str:
    """vLLM loads int4 only when it is packed."""
    is_int4 = (scheme.weights.type, scheme.weights.num_bits) == ("int", 4)
    return "pack-quantized" if is_int4 else infer_module_format(torch.nn.Linear, scheme).value


def _compress(weight: torch.Tensor, scheme, sharing_global_scale: torch.Tensor) -> dict:
    arguments, state = scheme.weights, {"weight": weight}
    if arguments.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(*sharing_global_scale.float().aminmax())
    extremes = weight.unflatten(1, (-1, arguments.group_size or weight.shape[1])).aminmax(dim=2)
    if arguments.strategy == "tensor":
        extremes = weight.aminmax()
    scale, zero = calculate_qparams(*extremes, arguments, state.get("weight_global_scale"))
    compressor = BaseCompressor.get_value_from_registry(_format_of(scheme))
    return compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero}, scheme)


def _block_fp8(tensors: dict) -> dict:
    quantizer = SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config())
    for key in _matrices(tensors):
        tensors |= Fp8Quantize(quantizer).convert({key: tensors[key]})
    ignored = [key.removesuffix(".weight") for key in tensors if re.search(r"(self_attn\..*_proj|gate)\.weight$", key)]
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return settings | {"modules_to_not_convert": ["lm_head", *ignored]}


def _gpt_oss_mxfp4(tensors: dict) -> dict:
    scheme = preset_name_to_scheme("MXFP4A16", ["Linear"])
    for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
        parts = [_compress(matrix.T.contiguous(), scheme, matrix) for matrix in tensors.pop(key)]
        tensors[f"{key}_blocks"] = torch.stack([part["weight_packed"] for part in parts]).unflatten(2, (-1, 16))
        tensors[f"{key}_scales"] = torch.stack([part["weight_scale"] for part in parts])
    return {"quant_method": "mxfp4", "modules_to_not_convert": GPT_OSS_IGNORED}
