"""Quantized checkpoints, written and read back by compressed-tensors itself."""

import json
import shutil

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

# Large enough for groups of 128 and for several blocks.
SHAPE = {"hidden_size": 256, "moe_intermediate_size": 128, "num_hidden_layers": 2, "num_experts": 4, "head_dim": 32}
IGNORED = ["lm_head", r"re:.*\.gate$"]
MATRICES = ("_proj.weight", "w1.weight", "w2.weight", "w3.weight")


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
    return compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero}, scheme)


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


def add_input_scales(folder, name, value):
    """As calibration would, for every expert's matrices."""
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    modules = [
        key.removesuffix("weight_scale") for key in tensors if ".experts." in key and key.endswith("weight_scale")
    ]
    scales = {f"{module}{name}": torch.tensor([value]) for module in modules}
    save_file(tensors | scales, folder / "model.safetensors", {"format": "pt"})
