"""The audit from a config.json alone."""

import json
import shutil

import architectures
import checkpoints
import pytest
import serving
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from marks import slow_except
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from moecheck.config.target import Target
from moecheck.engines.model_files import ModelFiles
from moecheck.engines.server.agent.seeding import SeededModel
from moecheck.formats.families import family_of
from moecheck.formats.seeded import Layout, SeededCheckpoint

KEY = "model.layers.0.mlp.experts.0.down_proj.weight"
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}


def compressed(preset, **weights):
    scheme = preset_name_to_scheme(preset, ["Linear"]).model_dump(mode="json")
    scheme["weights"] |= weights
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": scheme}, "ignore": checkpoints.IGNORED}


@pytest.fixture
def audit(moecheck, model, tmp_path, small_calls):
    def run(*flags, on="qwen3_moe", recipe=small_calls, **settings):
        (tmp_path / "bare").mkdir(exist_ok=True)
        shutil.copy(model(on) / "config.json", tmp_path / "bare")
        checkpoints.edit_config(tmp_path / "bare", **settings)
        return moecheck("audit", recipe, "--model", "bare/config.json", "--random-weights", "--json", *flags)

    return run


def places(result):
    return [(found["layers"], found["experts"], found["cause"]) for found in result.check("audit")["findings"]]


@pytest.mark.parametrize("kind", slow_except(["deepseek_v3", "gpt_oss"], architectures.model_types()))
def test_one_layer_of_an_architecture_passes_and_shows_a_fault(audit, kind):
    healthy = audit(on=kind)
    assert healthy.code == 0, healthy.out
    hash_layers = 3 if kind == "deepseek_v4" else 0  # which are not routed as most are
    layer = healthy.json["target"]["ran"]["moe_layers"][hash_layers]
    assert places(audit("--inject", "scale:expert=3", on=kind)) == [([layer], [3], "scaled x1.03")]


@pytest.mark.parametrize(
    ("stated", "quant", "activations"),
    [
        (BLOCK_FP8, "fp8-block", "fp8"),
        (compressed("W4A16_ASYM", group_size=32), "int4", None),
        pytest.param(compressed("FP8"), "fp8", "fp8", marks=pytest.mark.slow),
        pytest.param(compressed("NVFP4"), "nvfp4", "nvfp4", marks=pytest.mark.slow),
        pytest.param({"quant_method": "mxfp4"}, "mxfp4", None, marks=pytest.mark.slow),
    ],
)
def test_the_weights_are_in_the_configs_format(audit, stated, quant, activations):
    healthy = audit(quantization_config=stated)
    ran = healthy.json["target"]["ran"]
    assert (healthy.code, ran["quant"], ran["activations"]) == (0, quant, activations), healthy.out
    faulty = audit("--layers", "2", "--inject", "dead-expert:expert=5", quantization_config=stated)
    assert places(faulty) == [([2], [5], "expert dead")]


@pytest.mark.parametrize("flags", [["--quant", "int8"], []])
def test_a_kernel_gets_them_packed(audit, flags):
    stated = {} if flags else {"quantization_config": compressed("W8A8")}
    result = audit("--backend", "int8_mm", *flags, **stated)
    assert (result.code, result.json["target"]["ran"]["quantization"]) == (0, "real"), result.out


@pytest.mark.parametrize(
    ("stated", "most_lost"),
    [
        (BLOCK_FP8, 0.04),
        (compressed("W8A16"), 0.01),
        (compressed("W4A16_ASYM", group_size=32), 0.2),
        (compressed("NVFP4"), 0.12),
        ({"quant_method": "mxfp4"}, 0.15),
        (compressed("MXFP4A16"), 0.15),
        (compressed("W4A16", group_size=32, actorder="group"), 0.2),
        ({"quant_method": "fp8", "activation_scheme": "static"}, 0.04),
        (BLOCK_FP8 | {"scale_fmt": "ue8m0"}, 0.04),
        ({"quant_method": "awq", "group_size": 32}, 0.2),
        ({"quant_method": "gptq", "group_size": 32, "sym": False}, 0.2),
        ({"quant_method": "gptq", "bits": 8, "checkpoint_format": "gptq_v2"}, 0.01),
        ({"quant_algo": "NVFP4"}, 0.12),
        ({"quant_algo": "FP8_PB_WO"}, 0.04),
        ({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, 0.04),
    ],
)
def test_a_matrix_is_its_unquantized_twin_rounded_and_has_outliers(stated, most_lost):
    def read(family):
        layout = Layout({KEY: (96, 128)}, [KEY])
        return SeededCheckpoint("m", family, layout, torch.bfloat16, torch.device("cpu")).tensor(KEY)

    dense, rounded = read(None).float(), read(family_of("m", json.loads(json.dumps(stated))))
    assert most_lost / 4 < (rounded - dense).norm() / dense.norm() < most_lost
    assert (dense.norm(dim=1) > 50 * dense.norm(dim=1).median()).sum() == 3


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--engine", "trtllm"], "vLLM and SGLang only"),
        (["--engine", "vllm", "--url", "http://127.0.0.1:9"], "Drop --url"),
        (["--engine", "vllm", "--layers", "7"], "no routed experts"),
        (["--tp", "2"], "--expert-tp"),
        (["--original", "x"], "no original"),
    ],
)
def test_what_needs_a_checkpoint_is_refused(audit, flags, words):
    result = audit(*flags)
    assert result.code == 2 and words in result.err


def test_widths_that_a_format_cannot_pack_are_refused(audit):
    result = audit(moe_intermediate_size=20, quantization_config={"quant_method": "mxfp4"})
    assert result.code == 2 and "cannot pack" in result.err


@pytest.mark.parametrize(
    ("kind", "stated"),
    [("deepseek_v3", BLOCK_FP8), ("gpt_oss", None), ("gpt_oss", {"quant_method": "mxfp4"}), ("granitemoe", None)],
)
def test_a_server_is_given_the_weights_that_the_oracle_draws(model, tmp_path, kind, stated):
    bare, source, written = (tmp_path / name for name in ("bare", "source", "written"))
    for folder in (bare, source, written):
        folder.mkdir()
    shutil.copy(model(kind) / "config.json", bare)
    checkpoints.edit_config(bare, quantization_config=stated)
    (drawn,) = SeededModel(Target(model=str(bare)), source).write([2], written)
    _, (stored,) = ModelFiles(str(written), None).checkpoint()
    assert (drawn.number, stored.number, stored.is_quantized) == (2, 0, bool(stated))
    matrices = [drawn.read(expert, name).decoded() for expert in (0, 7) for name in drawn.projections]
    assert all(
        map(torch.equal, matrices, (stored.read(e, name).decoded() for e in (0, 7) for name in stored.projections))
    )
    assert len({float(matrix.sum()) for matrix in matrices}) == 6
    if not stated:
        _, report = AutoModelForCausalLM.from_pretrained(written, output_loading_info=True)
        assert not any(report.values())


@pytest.mark.slow
def test_the_default_layer_is_the_first_that_is_quantized(audit, tmp_path):
    stated = compressed("FP8_DYNAMIC") | {"ignore": [*checkpoints.IGNORED, r"re:.*layers\.0\..*"]}
    result = audit("--inject", "dead-expert:expert=5", quantization_config=stated)
    assert places(result) == [([1], [5], "expert dead")]
    assert "no quantized kernel" not in result.out
    assert "no quantized kernel was audited" in audit("--layers", "0", quantization_config=stated).out
    (tmp_path / "source").mkdir()
    assert SeededModel(Target(model=str(tmp_path / "bare")), tmp_path / "source").first_quantized_layer == 1


@pytest.mark.slow
def test_a_server_may_run_a_layer_unquantized_that_the_config_leaves_out(audit, recipe, model):
    path = recipe(target=serving.target("vllm", "bare", {"AGENT": "healthy", "GLOO_SOCKET_IFNAME": "lo"}))
    modules = [key.removesuffix(".weight") for key in load_file(model() / "model.safetensors") if "layers.2." in key]
    stated = compressed("FP8_DYNAMIC") | {"ignore": [*checkpoints.IGNORED, *modules]}
    result = audit("--layers", "2", on="mixtral", recipe=path, quantization_config=stated)
    assert result.code == 0 and "no quantized kernel was audited" in result.out, result.out


@pytest.mark.slow
def test_a_server_starts_on_them(audit, recipe, model):
    path = recipe(target=serving.target("vllm", "bare", {"AGENT": "healthy", "GLOO_SOCKET_IFNAME": "lo"}))
    healthy = audit(on="mixtral", recipe=path)
    assert healthy.code == 0 and "weights are random" in healthy.out, healthy.err
    faulty = audit("--layers", "2", "--inject", "scale:expert=3", on="mixtral", recipe=path)
    assert places(faulty) == [([2], [3], "scaled x1.03")]
