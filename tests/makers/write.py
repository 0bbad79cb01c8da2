"""write.py MODEL TEXTS.json FOLDER RECIPE...: quantizes a model with the makers' own tools, in their venv.

FOLDER/RECIPE is the checkpoint. FOLDER/RECIPE.safetensors has its experts as the maker's own decoder gives them.
"""

import copy
import json
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

IGNORED = ["lm_head", r"re:.*mlp\.gate$", "re:.*router.*"]


def load(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype="auto").eval()


def experts_of(folder):
    """Each expert's module, with its tensors by the last part of their names."""
    modules = defaultdict(dict)
    for file in folder.glob("*.safetensors"):
        for key, tensor in load_file(file).items():
            module, _, part = key.rpartition(".")
            if ".experts." in key:
                modules[module][part] = tensor
    return modules


def llm_compressor(modifiers, model, rows, folder, all_experts=True):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from datasets import Dataset
    from llmcompressor import oneshot

    rows = rows if all_experts else [rows[0][:8]]
    data = Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]})
    loaded = load(model)
    settings = {"num_calibration_samples": len(rows), "moe_calibrate_all_experts": all_experts}
    oneshot(model=loaded, processor=AutoTokenizer.from_pretrained(model), recipe=modifiers(), dataset=data, **settings)
    loaded.save_pretrained(folder, save_compressed=True)
    stated = json.loads((folder / "config.json").read_text())["quantization_config"]
    scheme = QuantizationScheme.model_validate(stated["config_groups"]["group_0"])
    compressor = BaseCompressor.get_value_from_registry(stated["format"])
    return {module: compressor.decompress(parts, scheme)["weight"] for module, parts in experts_of(folder).items()}


def rounding(scheme):
    from llmcompressor.modifiers.quantization import QuantizationModifier

    return [QuantizationModifier(targets="Linear", scheme=scheme, ignore=IGNORED)]


def gptq():
    from llmcompressor.modifiers.gptq import GPTQModifier

    return [GPTQModifier(targets="Linear", scheme="W4A16", ignore=IGNORED)]


def awq():
    from llmcompressor.modifiers.transform.awq import AWQModifier

    return [AWQModifier(n_grid=4), *rounding("W4A16_ASYM")]


def smoothing(of_experts=True):
    """By default llm-compressor smooths only attention in a MoE model."""
    from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

    smoothed = [["re:.*mlp.gate$", "re:.*gate_proj", "re:.*up_proj"], "re:.*post_attention_layernorm"]
    mappings = [smoothed] if of_experts else None
    return [SmoothQuantModifier(smoothing_strength=0.8, mappings=mappings), *rounding("W8A8")]


def rotation():
    from llmcompressor.modifiers.transform import SpinQuantModifier

    return [SpinQuantModifier(rotations=["R1"], transform_type="hadamard"), *rounding("W4A16")]


def modelopt(preset, model, rows, folder, experts_preset=None):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    settings, loaded = copy.deepcopy(getattr(mtq, preset)), load(model)
    if experts_preset:
        weights = getattr(mtq, experts_preset)["quant_cfg"][1]["cfg"]
        settings["quant_cfg"] += [
            {"quantizer_name": "*experts*weight_quantizer*", "cfg": weights},
            {"quantizer_name": "*experts*input_quantizer*", "enable": False},
        ]
    mtq.quantize(loaded, settings, lambda each: [each(torch.tensor([row])) for row in rows])
    export_hf_checkpoint(loaded, export_dir=folder)
    return {module: decode_modelopt(parts) for module, parts in experts_of(folder).items() if "weight" in parts}


def decode_modelopt(parts):
    from modelopt.torch.export import quant_utils
    from modelopt.torch.quantization.qtensor import MXFP8QTensor, NVFP4QTensor

    weight, scale = parts["weight"], parts["weight_scale"]
    if scale.dtype == torch.uint8:
        return MXFP8QTensor(weight.shape, torch.float32, weight).dequantize(scale=scale)
    if weight.dtype == torch.uint8:
        packed = NVFP4QTensor(torch.Size([len(weight), 2 * weight.shape[1]]), torch.float32, weight)
        return packed.dequantize(scale=scale, double_scale=parts["weight_scale_2"], block_sizes={-1: 16})
    kind = quant_utils.QUANTIZATION_INT8_WO if weight.dtype == torch.int8 else quant_utils.QUANTIZATION_FP8
    return quant_utils.from_quantized_weight(weight, scale, kind, torch.float32)


def gpt_oss_mxfp4(model, rows, folder):
    """As ModelOpt's example for gpt-oss does it. The decoder is transformers'."""
    from modelopt.torch.quantization.qtensor import MXFP4QTensor
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, decoded = load_file(model / "model.safetensors"), {}
    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        weight = tensors.pop(key).mT.contiguous()
        packed, scales = MXFP4QTensor.quantize(weight, block_size=32)
        blocks = tensors[f"{key}_blocks"] = packed._quantized_data.view(*weight.shape[:2], -1, 16)
        scales = tensors[f"{key}_scales"] = scales.view(blocks.shape[:3])
        decoded[key] = convert_moe_packed_tensors(blocks, scales).mT
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    stated = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    config = json.loads((model / "config.json").read_text()) | {"quantization_config": stated}
    (folder / "config.json").write_text(json.dumps(config))
    return decoded


def quark(scheme, model, rows, folder):
    """Its decoder runs in the modules that its exporter leaves in the model."""
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors
    from quark.torch.utils.llm.model_preparation import preprocess_for_quantization

    loaded = load(model)
    preprocess_for_quantization(loaded)
    quantizer = ModelQuantizer(LLMTemplate.get(loaded.config.model_type).get_config(scheme))
    data = torch.utils.data.DataLoader([torch.tensor(row) for row in rows])
    frozen = quantizer.freeze(quantizer.quantize_model(loaded, data))
    export_safetensors(frozen, folder)
    modules = {name: frozen.get_submodule(name) for name in experts_of(folder)}
    return {name: module._get_qweight(module.weight).detach() for name, module in modules.items()}


def auto_round(form, model, rows, folder, **settings):
    from auto_round import AutoRound

    rounder = AutoRound(str(model), bits=4, group_size=32, iters=0, disable_opt_rtn=True, **settings)
    _, written = rounder.quantize_and_save(str(folder.with_suffix(".draft")), format=form)
    Path(written if isinstance(written, str) else written[0]).rename(folder)
    decode = decode_awq if form == "auto_awq" else decode_gptq
    return {module: decode(parts).T for module, parts in experts_of(folder).items()}


def decode_awq(parts):
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    return dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, 32)


def decode_gptq(parts):
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    inputs, outputs = 8 * len(parts["qweight"]), parts["qweight"].shape[1]
    linear = QuantLinear(4, 32, inputs, outputs, bias=False)
    linear.load_state_dict(parts, strict=False)
    return linear(torch.eye(inputs))


RECIPES = {
    **{
        f"llmc-{scheme}": partial(llm_compressor, partial(rounding, scheme))
        for scheme in ("FP8", "FP8_BLOCK", "NVFP4", "MXFP8")
    },
    **{
        f"llmc-{scheme}-undercalibrated": partial(llm_compressor, partial(rounding, scheme), all_experts=False)
        for scheme in ("FP8", "NVFP4")
    },
    "llmc-gptq": partial(llm_compressor, gptq),
    "llmc-awq": partial(llm_compressor, awq),
    "llmc-smoothquant": partial(llm_compressor, smoothing),
    "llmc-smoothquant-default": partial(llm_compressor, partial(smoothing, of_experts=False)),
    "llmc-spinquant": partial(llm_compressor, rotation),
    "modelopt-NVFP4": partial(modelopt, "NVFP4_DEFAULT_CFG"),
    "modelopt-FP8": partial(modelopt, "FP8_DEFAULT_CFG"),
    "modelopt-MXFP8": partial(modelopt, "MXFP8_DEFAULT_CFG"),
    "modelopt-W8A16": partial(modelopt, "INT8_WEIGHT_ONLY_CFG"),
    "modelopt-mixed": partial(modelopt, "FP8_DEFAULT_CFG", experts_preset="W4A16_NVFP4_CFG"),
    "gpt-oss-MXFP4": gpt_oss_mxfp4,
    "gpt-oss-modelopt-NVFP4": partial(modelopt, "NVFP4_DEFAULT_CFG"),
    "gpt-oss-llmc-FP8_DYNAMIC": partial(llm_compressor, partial(rounding, "FP8_DYNAMIC")),
    **{f"quark-{scheme}": partial(quark, scheme) for scheme in ("mxfp4", "fp8", "ptpc_fp8")},
    "autoround-gptq": partial(auto_round, "auto_gptq"),
    "autoround-awq": partial(auto_round, "auto_awq", sym=False),
}


@torch.compiler.set_stance("force_eager")
@patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor)  # AWQ asks for it, and it needs a GPU
def main(model, texts, parent, *names):
    model, tokenizer = Path(model), AutoTokenizer.from_pretrained(model)
    rows = [tokenizer.encode(text)[:512] for text in json.loads(Path(texts).read_text())]
    for name in names:
        torch.manual_seed(0)
        folder = Path(parent, name)
        decoded = RECIPES[name](model, rows, folder)
        tokenizer.save_pretrained(folder)
        save_file({key: weight.contiguous() for key, weight in decoded.items()}, f"{folder}.safetensors")


if __name__ == "__main__":
    main(*sys.argv[1:])
