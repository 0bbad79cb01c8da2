"""MXFP8, DeepSeek V4's FP4 experts and Quark. test_makers.py has ModelOpt's and Quark's own files."""

import json

import checkpoints
import pytest
import torch
from marks import slow_cases
from safetensors.torch import save_file
from test_random_weights import compressed
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from moecheck.engines.model_files import ModelFiles
from moecheck.errors import Unsupported, UsageError
from moecheck.formats.checkpoint import StoredCheckpoint
from moecheck.formats.families import family_of
from moecheck.formats.names import StoredFormat, stored_format, with_expert_dtype
from moecheck.formats.seeded import Layout, SeededCheckpoint

FP8, E8M0, UINT8, FP32, BF16 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.uint8, torch.float32, torch.bfloat16
EXPERT, DENSE = "layers.0.ffn.experts.0.w1", "layers.0.attn.wq_a"

BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
V4 = BLOCK_FP8 | {"scale_fmt": "ue8m0", "expert_dtype": "fp4"}
V4_FP8 = V4 | {"expert_dtype": "fp8"}
V4_NVFP4 = V4 | {
    "quant_algo": "MIXED_PRECISION",
    "moe_quant_algo": "NVFP4",
    "quantized_layers": {"layers.0.ffn.experts": {"quant_algo": "NVFP4"}},
    "ignore": ["*.attn.*", "mtp.*"],
}
MINIMAX = {"quant_method": "mxfp8", "weight_block_size": [1, 32], "ignored_layers": ["lm_head", "gate"]}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "MXFP8", "ignore": ["lm_head", "*.gate"]}
MIXED = {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {EXPERT: {"quant_algo": "NVFP4"}, DENSE: {"quant_algo": "MXFP8"}},
}

QUARK_MXFP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0", "is_dynamic": True}
QUARK_MXFP8 = QUARK_MXFP4 | {"dtype": "fp8_e4m3"}
QUARK_STATIC = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
QUARK_ROWS = {"dtype": "fp8_e4m3", "qscheme": "per_channel", "is_dynamic": True}
QUARK_BLOCKS = {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [128, 128]}
QUARK_GROUPS = {"dtype": "fp8_e4m3", "qscheme": "per_group", "group_size": 128, "is_dynamic": True}


def quark(weights, inputs=None, **settings):
    usual = {"weight": weights, "input_tensors": inputs}
    return {"quant_method": "quark", "global_quant_config": usual, "exclude": ["lm_head", "*.gate"], **settings}


def seeded(stated):
    layout = Layout(
        {f"{EXPERT}.weight": (256, 128), f"{DENSE}.weight": (256, 128)}, [f"{EXPERT}.weight"], [f"{DENSE}.weight"]
    )
    return SeededCheckpoint("m", family_of("m", stated), layout, BF16, torch.device("cpu"))


def stored(tensors, stated, folder):
    path = folder / "model.safetensors"
    save_file(tensors, path)
    return StoredCheckpoint("m", {path.name: path}.get, family_of("m", stated))


def written(stated):
    (tensors,) = seeded(stated).shard_tensors(bool)
    return tensors


BYTES, NIBBLES, GROUPS = (256, 128), (256, 64), (256, 4)
NVFP4_PARTS = {"weight": (UINT8, NIBBLES), "weight_scale": (FP8, (256, 8))}
NVFP4_PARTS |= {"weight_scale_2": (FP32, ()), "input_scale": (FP32, ())}
MXFP8_PARTS = {"weight": (FP8, BYTES), "weight_scale": (UINT8, GROUPS)}
MXFP4_PARTS = {"weight": (UINT8, NIBBLES), "weight_scale": (UINT8, GROUPS)}


@pytest.mark.parametrize(
    ("stated", "module", "parts"),
    [
        (V4, EXPERT, {"weight": (torch.int8, NIBBLES), "scale": (E8M0, GROUPS)}),
        (V4, DENSE, {"weight": (FP8, BYTES), "scale": (E8M0, (2, 1))}),
        (V4_FP8, EXPERT, {"weight": (FP8, BYTES), "scale": (FP32, (2, 1))}),
        (V4_NVFP4, EXPERT, NVFP4_PARTS),
        (V4_NVFP4, DENSE, {"weight": (FP8, BYTES), "scale": (E8M0, (2, 1))}),
        (MINIMAX, EXPERT, {"weight": (FP8, BYTES), "weight_scale_inv": (UINT8, GROUPS)}),
        (MODELOPT, EXPERT, MXFP8_PARTS),
        (MIXED, EXPERT, NVFP4_PARTS),
        (MIXED, DENSE, MXFP8_PARTS),
        (compressed("MXFP8"), EXPERT, MXFP8_PARTS),
        (quark(QUARK_MXFP4, QUARK_MXFP4), EXPERT, MXFP4_PARTS),
        (quark(QUARK_MXFP4, QUARK_STATIC), EXPERT, MXFP4_PARTS | {"input_scale": (BF16, ())}),
        (quark(QUARK_MXFP8, QUARK_MXFP8), EXPERT, MXFP8_PARTS),
        (quark(QUARK_ROWS, QUARK_ROWS), EXPERT, {"weight": (FP8, BYTES), "weight_scale": (BF16, (256,))}),
        (quark(QUARK_BLOCKS, QUARK_GROUPS), EXPERT, {"weight": (FP8, BYTES), "weight_scale": (FP32, (2, 1))}),
    ],
)
def test_random_weights_are_stored_as_published_and_read_back(tmp_path, stated, module, parts):
    tensors, key = written(stated), f"{module}.weight"
    found = {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items() if name.startswith(module)}
    assert found == {f"{module}.{name}": kind for name, kind in parts.items()}
    read, original = stored(tensors, stated, tmp_path).tensor(key), seeded(None).tensor(key).float()
    assert torch.equal(read, seeded(stated).tensor(key))
    most_lost = 0.04 if parts["weight"][0] == FP8 else 0.15
    assert most_lost / 4 < (read - original).norm() / original.norm() < most_lost


@pytest.mark.parametrize(("stated", "scale"), [(V4, "scale"), (V4_FP8, "scale"), (MINIMAX, "weight_scale_inv")])
@pytest.mark.parametrize("module", [EXPERT, DENSE])
def test_transformers_decodes_them_alike(tmp_path, stated, scale, module):
    tensors = written(stated)
    right = Fp8Dequantize(None)._dequantize_one(tensors[f"{module}.weight"], tensors[f"{module}.{scale}"], FP32)
    assert torch.equal(stored(tensors, stated, tmp_path).tensor(f"{module}.weight"), right)


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        (V4, StoredFormat("mxfp4", "fp8")),
        (V4_FP8, StoredFormat("fp8-block", "fp8")),
        (V4_NVFP4, StoredFormat("nvfp4", "nvfp4")),
        (BLOCK_FP8 | {"moe_quant_algo": "NVFP4"}, StoredFormat("nvfp4", "nvfp4")),
        (with_expert_dtype(BLOCK_FP8, {"model_type": "deepseek_v4"}), StoredFormat("mxfp4", "fp8")),
        (with_expert_dtype(BLOCK_FP8, {"model_type": "deepseek_ref"}), StoredFormat("fp8-block", "fp8")),
        (with_expert_dtype(MODELOPT, {"expert_dtype": "fp4"}), StoredFormat("mxfp8", "mxfp8")),
        (MINIMAX, StoredFormat("mxfp8", "mxfp8")),
        (compressed("MXFP8"), StoredFormat("mxfp8", "mxfp8")),
        (quark(QUARK_MXFP4, export={"kv_cache_group": ["*k_proj"]}), StoredFormat("mxfp4", None, "fp8")),
        (quark(QUARK_BLOCKS, QUARK_GROUPS), StoredFormat("fp8-block", "fp8")),
        (quark(QUARK_MXFP4, layer_quant_config={"*attn*": {"weight": QUARK_ROWS}}), StoredFormat("mxfp4")),
        (quark(QUARK_ROWS, layer_quant_config={"*.experts.*": {"weight": QUARK_MXFP4}}), StoredFormat("mxfp4")),
    ],
)
def test_the_verdict_names_the_experts_format(stated, expected):
    scheme = family_of("m", stated).scheme(EXPERT)
    assert stored_format(stated) == expected
    assert (scheme.name, scheme.inputs and scheme.inputs.name) == (expected.quant, expected.activations)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("mtp.0.ffn.experts.0.w1", "mxfp4"),
        ("model.layers.0.mlp.experts.0.up_proj", "nvfp4"),
        ("layers.0.ffn.shared_experts.w1", "fp8-block"),
        ("layers.2.attn.indexer.wq_b", "fp8-block"),
        ("model.layers.2.self_attn.compressor.indexer.q_b_proj", "fp8-block"),
        ("layers.2.attn.compressor.wkv", None),
        ("layers.2.attn.indexer.weights_proj", None),
        ("layers.0.ffn.gate", None),
        ("head", None),
    ],
)
def test_what_nvidia_left_of_deepseek_v4_is_as_deepseek_stored_it(module, name):
    scheme = family_of("m", V4_NVFP4).scheme(module)
    assert (scheme and scheme.name) == name


def in_deepseek_v4s_layout(source, folder):
    """compressed-tensors rounds and packs the experts. Only their names and dtypes are changed."""
    expected = checkpoints.quantize(source, folder, "MXFP4A16", skip="attn")
    with checkpoints.edited(folder, folder) as tensors:
        for key in expected:
            tensors[key] = tensors.pop(f"{key}_packed").view(torch.int8)
            tensors[key.replace("weight", "scale")] = tensors.pop(f"{key}_scale").view(E8M0)
    checkpoints.edit_config(
        folder, quantization_config=BLOCK_FP8 | {"ignored_layers": ["self_attn"]}, expert_dtype="fp4"
    )
    return expected


def in_mxfp8(source, folder):
    return checkpoints.quantize(source, folder, "MXFP8")


@pytest.mark.parametrize(
    ("quantize", "formats"), [(in_mxfp8, ("mxfp8", "mxfp8")), (in_deepseek_v4s_layout, ("mxfp4", "fp8"))]
)
def test_a_checkpoint_passes_the_scan_and_the_audit_and_shows_a_fault(
    moecheck, model, tmp_path, small_calls, quantize, formats
):
    expected = quantize(model("mixtral"), tmp_path / "mx")
    checkpoint, _ = ModelFiles(str(tmp_path / "mx"), None).checkpoint()
    assert expected and all(torch.equal(checkpoint.tensor(key), right.float()) for key, right in expected.items())
    audit = ["audit", small_calls, "--model", "mx", "--layers", "2", "--json"]
    result = moecheck(*audit, "--original", model("mixtral"))
    ran = result.json["target"]["ran"]
    assert (result.code, (ran["quant"], ran["activations"])) == (0, formats), result.out
    (finding,) = moecheck(*audit, "--inject", "dead-expert:expert=5").check("audit")["findings"]
    assert (finding["experts"], finding["cause"]) == ([5], "expert dead")


@pytest.mark.parametrize("stated", slow_cases(V4, MINIMAX, quark(QUARK_MXFP4, QUARK_MXFP4)))
def test_random_weights_pass_the_audit(moecheck, model, tmp_path, small_calls, stated):
    config = json.loads((model("qwen3_moe") / "config.json").read_text())
    config |= {"hidden_size": 256, "moe_intermediate_size": 128, "quantization_config": stated}
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = moecheck("audit", small_calls, "--model", "config.json", "--random-weights", "--json")
    assert (result.code, result.json["target"]["ran"]["quant"]) == (0, stored_format(stated).quant), result.out


def test_the_rule_for_an_mx_scale_is_found_in_rows_so_narrow_that_most_fit_any(moecheck, model, tmp_path, small_calls):
    config = json.loads((model("qwen3_moe") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": quark(QUARK_MXFP4, QUARK_MXFP4)}))
    result = moecheck("audit", small_calls, "--model", "config.json", "--random-weights")
    assert result.code == 0, result.out


def test_modelopt_takes_minimaxs_name_for_an_mxfp8_scale(tmp_path):
    key = f"{DENSE}.weight"
    assert torch.equal(stored(written(MINIMAX), MODELOPT, tmp_path).tensor(key), seeded(MINIMAX).tensor(key))


def test_a_parameter_that_is_called_scale_is_no_part_of_a_matrix(tmp_path):
    checkpoint = stored({"layers.0.router.scale": torch.ones(4)}, BLOCK_FP8, tmp_path)
    assert torch.equal(checkpoint.tensor("layers.0.router.scale"), torch.ones(4))


def test_fp8_experts_under_a_config_for_fp4_ones_say_what_to_state(tmp_path):
    with pytest.raises(UsageError, match='"expert_dtype": "fp8"'):
        stored(written(V4_FP8), V4, tmp_path).tensor(f"{EXPERT}.weight")


@pytest.mark.parametrize(
    ("stated", "words"),
    [
        (V4 | {"expert_dtype": "int3"}, "int3 experts"),
        (V4 | {"moe_quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (MINIMAX | {"moe_quant_algo": "NVFP4"}, "NVFP4 experts"),
        (quark(QUARK_MXFP4 | {"dtype": "fp6_e3m2"}), "mxfp6_e3m2"),
        (quark([{"dtype": "fp4", "group_size": 16}, QUARK_STATIC]), "nvfp4"),
        (quark(QUARK_MXFP4, algo_config=[{"name": "rotation"}]), "rotations"),
        (quark(QUARK_MXFP4, export={"weight_format": "fake_quantized"}), "uncompressed"),
    ],
)
def test_a_variant_that_is_not_read_is_refused_by_name(stated, words):
    with pytest.raises(Unsupported, match=words):
        family_of("m", stated)


@pytest.mark.parametrize(
    "stated",
    [
        {"quant_method": "quark"},
        quark("fp4"),
        quark([[]]),
        quark(QUARK_MXFP4, exclude=["re:("]),
        V4 | {"quantized_layers": {"a": {}}},
    ],
)
def test_a_malformed_config_is_exit_2(moecheck, model, tmp_path, stated):
    with checkpoints.edited(model("mixtral"), tmp_path / "odd"):
        checkpoints.edit_config(tmp_path / "odd", quantization_config=stated)
    result = moecheck("scan", "odd")
    assert result.code == 2 and "quantization" in result.err
