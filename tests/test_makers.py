"""Checkpoints that the real llm-compressor, ModelOpt and auto-round have written."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import checkpoints
import pytest
import tiny
import torch
from filelock import FileLock
from safetensors.torch import load_file

from moecheck.config.target import Target
from moecheck.engines.model_files import ModelFiles
from moecheck.engines.server.agent.seeding import SeededModel

PYTHON = Path(__file__).parents[1] / ".venv/makers/bin/python"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON.exists(), reason="`make test-slow` installs the makers")]

# The names of their weights' and their activations' formats.
CORRECT = {
    "llmc-FP8": ("fp8", "fp8"),
    "llmc-FP8_BLOCK": ("fp8-block", "fp8"),
    "llmc-NVFP4": ("nvfp4", "nvfp4"),
    "llmc-MXFP8": ("mxfp8", "mxfp8"),
    "llmc-gptq": ("int4", None),
    "llmc-awq": ("int4", None),
    "llmc-smoothquant": ("int8", "int8"),
    "llmc-smoothquant-default": ("int8", "int8"),
    "modelopt-NVFP4": ("nvfp4", "nvfp4"),
    "modelopt-FP8": ("fp8", "fp8"),
    "modelopt-MXFP8": ("mxfp8", "mxfp8"),
    "modelopt-W8A16": ("int8", None),
    "modelopt-mixed": ("nvfp4", None),
    "quark-mxfp4": ("mxfp4", "mxfp4"),
    "quark-fp8": ("fp8", "fp8"),
    "quark-ptpc_fp8": ("fp8", "fp8"),
    "autoround-gptq": ("int4", None),
    "autoround-awq": ("int4", None),
    "gpt-oss-MXFP4": ("mxfp4", None),
    "gpt-oss-modelopt-NVFP4": ("nvfp4", "nvfp4"),
    "gpt-oss-llmc-FP8_DYNAMIC": ("fp8", "fp8"),
}
TOO_NOISY = ["quark-mxfp4"]  # MXFP4 activations move this random model's logprobs past the ceiling for noise
RUINED = ["llmc-FP8-undercalibrated", "llmc-NVFP4-undercalibrated", "llmc-spinquant"]
SHAPES = {"qwen3_moe": checkpoints.SHAPE | {"num_experts": 32}, "gpt_oss": {"num_hidden_layers": 2}}


def architecture_of(name):
    return "gpt_oss" if name.startswith("gpt-oss") else "qwen3_moe"


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """Gives a checkpoint and its original. All are written once, for every worker."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "made"
    with FileLock(f"{folder}.lock"):
        for architecture, shape in () if folder.exists() else SHAPES.items():
            original = tiny.save(architecture, folder / architecture, **shape)
            with checkpoints.edited(original, original) as tensors:
                tensors |= {key: tensor.bfloat16() for key, tensor in tensors.items()}
            checkpoints.edit_config(original, dtype="bfloat16")
            texts = [each["text"] for each in tiny.read_records(tiny.PACKAGE / "data/probes.jsonl") if "text" in each]
            (folder / "texts.json").write_text(json.dumps(texts[:4]))
            names = [name for name in (*CORRECT, *RUINED) if architecture_of(name) == architecture]
            command = [PYTHON, Path(__file__).with_name("makers") / "write.py", original, "texts.json", folder, *names]
            subprocess.run(command, cwd=folder, check=True, env=os.environ | {"PYTHONPATH": ""})
    return lambda name: (folder / name, folder / architecture_of(name))


@pytest.mark.parametrize("name", [name for name in CORRECT if name != "gpt-oss-modelopt-NVFP4"])
def test_it_decodes_to_what_its_maker_decodes(made, name):
    folder, _ = made(name)
    expected, (_, layers) = load_file(f"{folder}.safetensors"), ModelFiles(str(folder), None).checkpoint()
    assert len(layers) == 2
    for layer in layers:
        for expert in range(layer.count):
            for projection in layer.projections:
                right = expected[layer.key(expert, projection).removesuffix(".weight")]
                if right.ndim == 3:
                    right = right[expert] if projection == "down" else right[expert, int(projection == "up") :: 2]
                precision = torch.finfo(right.dtype).eps * 2
                assert layer.read(expert, projection).decoded().allclose(right.float(), rtol=precision, atol=0)


@pytest.mark.parametrize("name", CORRECT)
def test_it_passes_the_scan_against_its_original_and_every_check(moecheck, made, name):
    folder, original = made(name)
    target = ["--model", folder, "--allow-garbled", "--json", "--baseline", "baseline"]
    if name in TOO_NOISY:
        result = moecheck("audit", "--model", folder, "--json", "--original", original)
    else:
        recorded = moecheck("record", *target, "--only", "replay,golden")
        assert recorded.code == 0, recorded.out
        result = moecheck("run", *target, "--only", "audit,replay,golden", "--original", original)
    assert (result.code, result.check("scan")["metrics"]["original"]) == (0, original.name), result.out
    assert (result.json["target"]["ran"]["quant"], result.json["target"]["ran"]["activations"]) == CORRECT[name]


def layer_tensors(folder):
    tensors = {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}
    return {key: (each.dtype, each.shape) for key, each in tensors.items() if ".layers." in key}


@pytest.mark.parametrize("name", [name for name in CORRECT if not name.startswith("gpt-oss-") or "MX" in name])
def test_random_weights_from_its_config_are_stored_as_its_own_are(made, tmp_path, name):
    folder, written = made(name)[0], tmp_path / "written"
    written.mkdir()
    SeededModel(Target(model=str(folder)), tmp_path).write([0, 1], written)
    expected = layer_tensors(folder)
    if name.startswith("autoround"):
        # Its config says fp16, but it leaves norms and routers in bf16, or in fp32 on a CPU that has no bf16.
        expected |= {key: (torch.float16, shape) for key, (_, shape) in expected.items() if key.endswith(".weight")}
    assert layer_tensors(written) == expected


@pytest.mark.parametrize("name", RUINED[:2])
def test_too_little_calibration_fails_with_the_experts_listed(moecheck, made, name):
    """Their scales are memory that nothing wrote, so any of them can be plausible by chance."""
    folder, _ = made(name)
    scales = {
        key: float(scale)
        for key, scale in load_file(folder / "model.safetensors").items()
        if ".input_" in key and "scale" in key
    }
    unusable = {
        (int(key.split(".")[2]), int(key.split(".")[5])) for key, scale in scales.items() if not 0 < scale < 1e30
    }
    for command in (["scan", folder], ["audit", "--model", folder]):
        result = moecheck(*command, "--json")
        findings = result.check("scan")["findings"]
        listed = {(layer, expert) for each in findings for layer in each["layers"] for expert in each["experts"]}
        assert result.code == 1 and unusable and unusable <= listed and len(listed) < 64


def test_a_rotation_that_misses_the_router_fails(moecheck, made):
    folder, original = made("llmc-spinquant")
    (finding,) = moecheck("scan", folder, "--original", original, "--json").check("scan")["findings"]
    assert (finding["cause"], finding["layers"]) == ("wrong routing", [0, 1])


def multiply_scale(tensors, factor):
    """Of the down matrix of expert 5 in layer 1. Returns the factor that the format could hold."""
    prefix = "model.layers.1.mlp.experts."
    if (exponents := tensors.get(f"{prefix}down_proj_scales")) is not None:  # powers of two alone
        exponents[5] = (exponents[5] + 1) * bool(factor)
        return 2
    if (exponents := tensors.get(f"{prefix}5.down_proj.weight_scale")) is not None and exponents.dtype == torch.uint8:
        exponents.copy_((exponents + 1) * bool(factor))
        return 2
    for key in (f"{prefix}5.down_proj.weight_scale", f"{prefix}5.down_proj.scales", f"{prefix}down_proj_weight_scale"):
        if key in tensors:
            scale = tensors[key].float()
            scale[5 if key.endswith("_weight_scale") else ...] *= factor
            if (
                tensors[key].dtype == torch.float8_e4m3fn and factor and ".5." in key
            ):  # it is full: the global one moves
                name, power = ("weight_scale_2", 1) if f"{key}_2" in tensors else ("weight_global_scale", -1)
                tensors[key.replace("weight_scale", name)] *= factor**power
            else:
                tensors[key] = scale.clamp(max=448).to(tensors[key].dtype)
    return factor


@pytest.mark.parametrize("factor", [0, 1.3])
@pytest.mark.parametrize("name", CORRECT)
def test_one_experts_wrong_scale_is_placed(moecheck, made, tmp_path, name, factor):
    folder, original = made(name)
    with checkpoints.edited(folder, tmp_path / "damaged") as tensors:
        held = multiply_scale(tensors, factor)
    for flags in [["--original", original], *([] if factor else [[]])]:
        (finding,) = moecheck("scan", "damaged", *flags, "--json").check("scan")["findings"]
        assert (finding["layers"], finding["experts"]) == ([1], [5])
    if factor:
        assert finding["factor"] == pytest.approx(held, rel=0.05)


@pytest.mark.parametrize("name", [name for name in CORRECT if name.startswith("gpt-oss")])
def test_an_experts_lost_bias_is_placed(moecheck, made, tmp_path, name):
    folder, original = made(name)
    with checkpoints.edited(folder, tmp_path / "damaged") as tensors:
        prefix = "model.layers.1.mlp.experts."
        if tensors.pop(f"{prefix}5.up_proj.bias", None) is None:
            tensors[f"{prefix}gate_up_proj_bias"][5, 1::2] = 0
    (finding,) = moecheck("scan", "damaged", "--original", original, "--json").check("scan")["findings"]
    assert (finding["cause"], finding["layers"], finding["experts"]) == ("bias dropped", [1], [5])


def test_an_older_export_states_its_format_in_a_file_of_its_own(moecheck, made, tmp_path):
    older = shutil.copytree(made("modelopt-FP8")[0], tmp_path / "older")
    checkpoints.edit_config(older, quantization_config=None)
    result = moecheck("audit", "--model", older, "--layers", "1", "--original", made("modelopt-FP8")[1], "--json")
    assert (result.code, result.json["target"]["ran"]["quant"]) == (0, "fp8")

    (older / "hf_quant_config.json").unlink()
    for command in (["audit", "--model", older], ["scan", older], ["record", "--model", older, "--only", "replay"]):
        result = moecheck(*command)
        assert result.code == 2 and "nothing would read its scales" in result.err


@pytest.mark.parametrize(("name", "kernel"), [("autoround-awq", "int4_asymmetric"), ("modelopt-mixed", "w4a16")])
def test_a_kernel_gets_packed_weights_in_one_layout_from_any_family(moecheck, made, name, kernel):
    backend = f"{Path(__file__).with_name('quantized_kernels.py')}:{kernel}"
    result = moecheck("audit", "--model", made(name)[0], "--backend", backend, "--layers", "1", "--json")
    assert (result.code, result.json["target"]["ran"]["quantization"]) == (0, "real"), result.out
