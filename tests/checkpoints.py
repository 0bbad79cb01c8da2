"""Quantized checkpoints, written and read back by compressed-tensors or transformers, and ways to damage them."""

import json
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

# Large enough for groups of 128 and for several blocks.
SHAPE = {"hidden_size": 256, "moe_intermediate_size": 128, "num_hidden_layers": 2, "num_experts": 4, "head_dim": 32}
IGNORED = ["lm_head", r"re:.*\.gate$"]
MATRICES = ("_proj.weight", "w1.weight", "w2.weight", "w3.weight")
INPUT_PEAK = 22.4  # in the place of calibration


def _extremes(weight, arguments):
    rows, columns = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
    if arguments.strategy == "tensor":
        return weight.aminmax()
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    return blocks.amin(dim=(1, 3)), blocks.amax(dim=(1, 3))


def _compress(weight, scheme, compressor):
    state = {"weight": weight.bfloat16()}
    if scheme.weights.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    extremes = _extremes(state["weight"], scheme.weights)
    scale, zero = calculate_qparams(*extremes, scheme.weights, state.get("weight_global_scale"))
    parts = compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero}, scheme)
    inputs = scheme.input_activations
    if inputs and inputs.dynamic == "local":
        parts["input_global_scale"] = torch.tensor([448 * 6 / INPUT_PEAK])
    elif inputs and not inputs.dynamic:
        parts["input_scale"] = torch.tensor([INPUT_PEAK / 448])
    return parts


@torch.compiler.set_stance("force_eager")
def quantize(source, folder, preset, skip="nothing", ignore=()):
    """Returns each matrix as compressed-tensors decompresses it. Those with `skip` in their name stay as they are."""
    shutil.copytree(source, folder)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    form = infer_module_format(torch.nn.Linear, scheme).value
    compressor = BaseCompressor.get_value_from_registry(form)
    tensors, decompressed = {}, {}
    for key, tensor in load_file(source / "model.safetensors").items():
        if key.endswith(MATRICES) and skip not in key:
            parts = _compress(tensor, scheme, compressor)
            tensors |= {f"{key.removesuffix('weight')}{name}": part.contiguous() for name, part in parts.items()}
            decompressed[key] = compressor.decompress(parts, scheme)["weight"]
        else:
            tensors[key] = tensor
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": form,
        "config_groups": {"group_0": scheme.model_dump(mode="json")},
        "ignore": [*IGNORED, *ignore],
    }
    edit_config(folder, quantization_config=settings)
    return decompressed


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def block_fp8(source, folder, **settings):
    """As `quantize`, with transformers' quantizer for DeepSeek's format."""
    config = FineGrainedFP8Config(weight_block_size=(32, 32), modules_to_not_convert=["lm_head"], **settings)
    quantizer, decompressed = SimpleNamespace(quantization_config=config), {}
    with edited(source, folder) as tensors:
        for key in [key for key in tensors if key.endswith(MATRICES)]:
            tensors |= Fp8Quantize(quantizer).convert({key: tensors[key]})
            if f"{key}_scale_inv" not in tensors:  # it is no whole number of blocks
                config.modules_to_not_convert.append(key.removesuffix(".weight"))
                continue
            decompressed[key] = Fp8Dequantize(quantizer)._dequantize_one(tensors[key], tensors[f"{key}_scale_inv"])
    edit_config(folder, quantization_config=config.to_dict())
    return decompressed


@contextmanager
def edited(source, folder):
    """Yields the tensors of a copy, and saves them."""
    if source != folder:
        shutil.copytree(source, folder)
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    yield tensors
    save_file(
        {key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
