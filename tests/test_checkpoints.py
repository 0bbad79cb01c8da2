"""Quantized checkpoints, and incident 1: one backend of a format breaks while another stays correct."""

import json
import shutil
from functools import cache
from pathlib import Path

import checkpoints
import pytest
import torch
from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from marks import slow_cases
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from moecheck.config.target import Target
from moecheck.engines import open_engine
from moecheck.engines.transformers.kernels import reference
from moecheck.formats.names import StoredFormat, stored_format

KERNELS = Path(__file__).with_name("quantized_kernels.py")
PRESETS = {
    "W8A8": "int8",
    "W8A16": "int8",
    "W4A16": "int4",
    "W4A16_ASYM": "int4",
    "FP8": "fp8",
    "FP8_DYNAMIC": "fp8",
    "FP8_BLOCK": "fp8-block",
    "NVFP4A16": "nvfp4",
    "MXFP4A16": "mxfp4",
}


@pytest.fixture(scope="module")
def written(model, tmp_path_factory):
    @cache
    def write(preset, **options):
        folder = tmp_path_factory.mktemp("checkpoint") / preset
        return folder, checkpoints.quantize(model("qwen3_moe", **checkpoints.SHAPE), folder, preset, **options)

    return write


@pytest.fixture
def audit(moecheck, written, small_calls):
    return lambda preset, *flags, **options: moecheck(
        "audit", small_calls, "--model", written(preset, **options)[0], "--json", *flags
    )


@pytest.fixture
def stock_loader(monkeypatch):
    """Makes transformers' loader read `redirect(folder)`, so that no test needs one of its bugs to stay."""
    load = PreTrainedModel.from_pretrained.__func__

    def change(redirect):
        def redirected(cls, folder, **options):
            return load(cls, folder and redirect(folder), **options)

        monkeypatch.setattr(PreTrainedModel, "from_pretrained", classmethod(redirected))

    return change


@pytest.fixture
def loader_drops_global_scales(stock_loader, tmp_path):
    def without_them(folder):
        copy = shutil.copytree(folder, tmp_path / "as-loaded", dirs_exist_ok=True)
        tensors = load_file(copy / "model.safetensors")
        dropped = [key for key in tensors if ".experts." in key and key.endswith("weight_global_scale")]
        save_file(tensors | {key: torch.ones_like(tensors[key]) for key in dropped}, copy / "model.safetensors")
        return copy

    stock_loader(without_them)


@pytest.mark.parametrize("preset", PRESETS)
def test_the_reference_backend_loads_what_compressed_tensors_decompresses(written, preset):
    folder, expected = written(preset)
    local = open_engine(Target(model=str(folder), backend="reference"))
    assert (local.ran().quant, local.ran().activations) == (PRESETS[preset], None)
    layer = local.model.model.layers[1]
    loaded = {
        "mlp.experts.3.up_proj": layer.mlp.experts.gate_up_proj[3, 128:],
        "self_attn.k_proj": layer.self_attn.k_proj.weight,
    }
    for name, weight in loaded.items():
        assert weight.cpu().allclose(expected[f"model.layers.1.{name}.weight"].float(), rtol=2**-7, atol=0)


@pytest.mark.parametrize("preset", ["W4A16", *slow_cases("W8A8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP4A16")])
def test_transformers_backends_pass_and_the_verdict_says_who_loaded(audit, preset):
    result = audit(preset, "--backend", "grouped_mm")
    ran = result.json["target"]["ran"]
    assert (result.code, ran["quant"], ran["quantization"]) == (0, PRESETS[preset], "simulated"), result.out
    assert ran["loader"] == "transformers" or preset in ("W8A8", "FP8_BLOCK")  # on which some releases raise
    assert ("transformers' loader raises" in result.out) == (ran["loader"] == "moecheck")
    assert ("activations, which this backend does not use" in result.out) == ("A16" not in preset)


@pytest.mark.slow
def test_a_loader_that_raises_gives_way_to_moechecks(audit, stock_loader):
    stock_loader(lambda folder: 1 / 0)
    result = audit("W4A16", "--backend", "grouped_mm")
    assert (result.code, result.json["target"]["ran"]["loader"]) == (0, "moecheck"), result.out
    assert "transformers' loader raises" in result.out


@pytest.mark.slow
@pytest.mark.usefixtures("loader_drops_global_scales")
def test_incident_1_only_the_broken_backend_fails_on_nvfp4_and_the_cause_is_named(moecheck, written):
    target = ["--model", written("NVFP4A16")[0], "--only", "audit,replay", "--baseline", "sound", "--json"]
    assert moecheck("record", *target, "--backend", "reference").code == 0
    real = moecheck("run", *target, "--backend", f"{KERNELS}:w4a16")
    assert (real.code, real.json["target"]["ran"]["quantization"]) == (0, "real"), real.out

    broken = moecheck("run", *target, "--backend", "grouped_mm")
    assert (broken.code, broken.causes("audit")) == (1, ["global scale dropped"]), broken.out
    assert broken.check("audit")["findings"][0]["layers"] == [0, 1]
    assert broken.check("replay")["status"] == "fail"


@pytest.mark.usefixtures("loader_drops_global_scales")
def test_a_loader_that_is_wrong_is_not_the_default_and_records_nothing(moecheck, written, tmp_path):
    target = ["record", "--model", written("NVFP4A16")[0], "--only", "replay", "--json", "--baseline"]
    named = moecheck(*target, "named", "--backend", "grouped_mm")
    assert (named.code, named.causes("ran")) == (1, ["checkpoint misloaded"]) and not (tmp_path / "named").exists()
    assert "Drop --backend" in named.check("ran")["findings"][0]["message"]

    assert moecheck(*target, "default").json["target"]["ran"]["backend"] == "grouped_mm"
    assert moecheck(*target, "reference", "--backend", "reference").code == 0
    assert moecheck("diff", "reference", "default").code == 0


@pytest.mark.parametrize(("preset", "name"), [("FP8", "fp8"), ("FP8_DYNAMIC", "fp8"), ("NVFP4", "nvfp4")])
def test_activations_are_simulated_as_compressed_tensors_rounds_them(written, preset, name):
    folder, weights = written(preset)
    local, stored = open_engine(Target(model=str(folder))), load_file(folder / "model.safetensors")
    assert (local.ran().activations, local.ran().dense_activations) == (name, name)
    assert "simulated in the experts and in the dense layers" in local.ran().notes[0]
    arguments = preset_name_to_scheme(preset, ["Linear"]).input_activations

    def linear(module, rows):
        module = f"model.layers.1.{module}"
        scale, global_scale = (stored.get(f"{module}.{part}") for part in ("input_scale", "input_global_scale"))
        if scale is None:
            scale, _ = compute_dynamic_scales_and_zp(rows[None], arguments, None, global_scale)
        with torch.compiler.set_stance("force_eager"):
            return (
                fake_quantize(rows[None], scale, None, arguments, global_scale)[0]
                @ weights[f"{module}.weight"].float().T
            )

    rows, layer = torch.randn(9, 256, generator=torch.Generator().manual_seed(0)), local.model.model.layers[1]
    rows[:, 0] = 60  # past the static scales
    got, right = layer.self_attn.k_proj(rows), linear("self_attn.k_proj", rows)
    unrounded = rows @ layer.self_attn.k_proj.weight.T
    assert (got - right).norm() < min(0.01 * right.norm(), 0.5 * (unrounded - right).norm())

    inner = torch.nn.functional.silu(linear("mlp.experts.2.gate_proj", rows)) * linear("mlp.experts.2.up_proj", rows)
    arguments_of_call = rows, torch.full((9, 1), 2), torch.ones(9, 1)
    got, unrounded = layer.mlp.experts(*arguments_of_call), reference(layer.mlp.experts, *arguments_of_call)
    assert (got - linear("mlp.experts.2.down_proj", inner)).norm() < 0.5 * (got - unrounded).norm()


def test_a_baseline_without_simulated_activations_still_judges_a_run_with_them(moecheck, written):
    target = ["--model", written("FP8_DYNAMIC")[0], "--only", "replay", "--json"]
    assert moecheck("record", *target, "--backend", "grouped_mm").code == 0
    result = moecheck("run", *target)
    assert result.json["baseline"].endswith("float32-fp8") and "Across precisions" in result.out
    assert result.check("replay")["metrics"]["mean_kl"] > 1e-3


@pytest.mark.slow
def test_a_shared_experts_simulated_inputs_are_no_alarm(moecheck, model, tmp_path):
    checkpoints.quantize(model("qwen2_moe", num_hidden_layers=1), tmp_path / "fp8", "FP8_DYNAMIC")
    result = moecheck("audit", "--model", "fp8", "--json")
    assert result.code == 0 and "shared expert" in result.check("audit")["metrics"]["parts"], result.out


@pytest.mark.parametrize(
    ("preset", "backend"),
    [
        ("FP8", ":fp8_in_groups"),
        ("W4A16", ":int4"),
        *slow_cases(("W8A8", ":w8a8"), ("MXFP4A16", ":w4a16"), ("W8A8", "int8_mm")),
    ],
)
def test_a_kernel_gets_the_checkpoints_own_packed_weights(audit, preset, backend):
    result = audit(preset, "--backend", backend.replace(":", f"{KERNELS}:"), "--layers", "1")
    assert (result.code, result.json["target"]["ran"]["quantization"]) == (0, "real"), result.out


@pytest.mark.slow
def test_a_kernel_is_given_the_zero_points_and_fails_without_them(audit):
    codes = [
        audit("W4A16_ASYM", "--backend", f"{KERNELS}:{name}", "--layers", "1").code
        for name in ("int4_asymmetric", "int4")
    ]
    assert codes == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["mixtral", "deepseek_v3", "nemotron_h"])
@pytest.mark.usefixtures("loader_drops_global_scales")
def test_other_stored_layouts(moecheck, model, tmp_path, architecture):
    checkpoints.quantize(model(architecture), tmp_path / "nvfp4", "NVFP4", skip="attn", ignore=["re:.*attn"])
    audit = ["audit", "--model", "nvfp4", "--json"]
    assert moecheck(*audit, "--backend", "reference").code == 0
    assert moecheck(*audit, "--backend", "eager").causes("audit") == ["global scale dropped"]


@pytest.mark.parametrize(
    ("fault", "cause"), [("shifted-scales", "wrong scales"), *slow_cases(("zero-scale", "expert dead"))]
)
def test_loaded_weights_are_held_to_the_checkpoint_with_no_allowance_for_its_format(audit, fault, cause):
    (finding,) = audit("W4A16", "--layers", "1", "--inject", f"{fault}:layer=1,expert=2").check("audit")["findings"]
    assert (finding["cause"], finding["layers"], finding["experts"]) == (cause, [1], [2])


@pytest.mark.slow
def test_experts_that_the_quantizer_skipped_fail_unless_it_was_told_to(audit):
    skipped = audit("W4A16", "--layers", "1", skip="layers.1.mlp")
    assert (skipped.code, skipped.check("ran")["findings"][0]["layers"]) == (1, [1])
    assert audit("W4A16", "--layers", "1", skip="layers.1.mlp", ignore=("re:.*layers.1.mlp",)).code == 0


@pytest.mark.parametrize(
    ("preset", "flags", "reason"),
    [
        ("W4A16", ["--quant", "int8"], "is stored in int4"),
        ("W4A16", ["--backend", "int8_mm"], "takes int8 weights"),
        ("W8A16", ["--backend", "int8_mm"], "several scales in a row"),
    ],
)
def test_what_does_not_fit_the_checkpoint_is_refused(audit, preset, flags, reason):
    result = audit(preset, *flags)
    assert result.code == 2 and reason in result.err


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"quant_method": "hqq"}, "quantized with 'hqq'"),
        ({"format": "dense"}, "saved uncompressed"),
        ({"config_groups": {"group_0": {"targets": 3}}}, "quantization_config of"),
        ({"transform_config": {"config_groups": {"u": {}}}}, "transformed weights"),
    ],
)
def test_other_quantized_checkpoints_are_refused_before_loading(moecheck, written, tmp_path, change, reason):
    folder = shutil.copytree(written("W4A16")[0], tmp_path / "copy")
    stated = json.loads((folder / "config.json").read_text())["quantization_config"]
    checkpoints.edit_config(folder, quantization_config=stated | change)
    result = moecheck("audit", "--model", folder)
    assert result.code == 2 and reason in result.err and "loading" not in result.err


@pytest.mark.parametrize("part", ["weight_global_scale", "weight_scale", "weight_packed"])
def test_a_checkpoint_that_lacks_a_part_is_refused(moecheck, written, tmp_path, part):
    weights = shutil.copytree(written("NVFP4A16")[0], tmp_path / "copy") / "model.safetensors"
    lost = f"model.layers.1.mlp.experts.2.down_proj.{part}"
    save_file({key: tensor.clone() for key, tensor in load_file(weights).items() if key != lost}, weights)
    result = moecheck("audit", "--model", "copy", "--backend", "reference")
    assert result.code == 2 and "layers.1.mlp.experts" in result.err


def test_a_mixed_checkpoint_is_named_after_its_experts():
    fp8, int4 = {"num_bits": 8, "type": "float", "strategy": "block"}, {"num_bits": 4, "type": "int"}
    groups = {
        "attention": {
            "targets": ["re:.*self_attn.*", "re:.*shared_experts.*"],
            "weights": fp8,
            "input_activations": fp8,
        },
        "rest": {"targets": ["Linear"], "weights": int4},
    }
    assert stored_format({"config_groups": groups, "kv_cache_scheme": fp8}) == StoredFormat("int4", None, "fp8")
