"""The scan, on checkpoints that are damaged in one place each."""

import json
from functools import cache

import checkpoints
import pytest
import torch
from checkpoints import edited

import moecheck as api

EXPERT = "model.layers.1.mlp.experts.5"


@pytest.fixture(scope="module")
def original(model):
    return model("qwen3_moe", **checkpoints.SHAPE | {"num_experts": 8})


@pytest.fixture(scope="module")
def written(original, tmp_path_factory):
    @cache
    def write(preset):
        folder = tmp_path_factory.mktemp("checkpoint") / preset
        checkpoints.block_fp8(original, folder) if preset == "fp8" else checkpoints.quantize(original, folder, preset)
        return folder

    return write


@pytest.fixture
def scan(written, tmp_path, original):
    def call(preset, damage, against=None):
        with edited(written(preset), tmp_path / "damaged") as tensors:
            damage(tensors)
        return api.scan(tmp_path / "damaged", original=original if against is True else against)

    return call


def places(result):
    return [
        (finding["cause"].partition(" x")[0], finding.get("layers"), finding.get("experts"))
        for finding in result.findings
    ]


def times(name, factor, where=...):
    def damage(tensors):
        key = f"{EXPERT}.{name}"
        scaled = tensors[key].float()
        scaled[where] *= factor
        tensors[key] = scaled.to(tensors[key].dtype)

    return damage


def without(prefix):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if key.startswith(prefix)]


def copy_expert(tensors, source="experts.2."):
    tensors |= {key: tensors[key.replace("experts.5.", source)].clone() for key in tensors if key.startswith(EXPERT)}


@pytest.mark.parametrize("preset", ["fp8", "FP8", "W8A8", "W4A16", "W4A16_ASYM", "NVFP4", "MXFP4A16"])
def test_a_correct_checkpoint_passes_and_its_experts_are_ranked(moecheck, written, original, preset):
    assert moecheck("scan", written(preset)).code == 0
    result = moecheck("scan", written(preset), "--original", original, "--json")
    figures = result.check("scan")["metrics"]
    errors = [each["error"] for each in figures["worst_experts"]]
    assert (result.code, figures["experts"], figures["other_matrices"]) == (0, 16, 8), result.out
    assert len(errors) == 16 and errors == sorted(errors, reverse=True) and 0.005 < errors[0] < 0.13
    assert "on purpose" not in result.out


@pytest.mark.parametrize(
    ("preset", "damage", "cause"),
    [
        ("fp8", times("down_proj.weight_scale_inv", 0, (1, 2)), "bad weight scale"),
        ("fp8", times("down_proj.weight_scale_inv", -1, (1, 2)), "bad weight scale"),
        ("fp8", times("up_proj.weight_scale_inv", torch.nan, (0, 0)), "bad weight scale"),
        ("fp8", times("up_proj.weight_scale_inv", 1e5, (3, 7)), "bad weight scale"),
        ("fp8", times("gate_proj.weight", torch.nan, (77, 3)), "non-finite"),
        ("fp8", times("gate_proj.weight", 0), "expert dead"),
        ("fp8", without(f"{EXPERT}.up_proj.weight_scale_inv"), "bad weight scale"),
        ("fp8", without(f"{EXPERT}."), "expert missing"),
        ("FP8", times("down_proj.weight_scale", 1 / 448), "bad weight scale"),
        ("FP8", times("down_proj.input_scale", -1), "bad input scale"),
        ("FP8", times("down_proj.input_scale", 1e30), "bad input scale"),
        ("FP8", times("gate_proj.input_scale", 100), "bad input scale"),
        ("FP8", without(f"{EXPERT}.up_proj.input_scale"), "bad input scale"),
        ("W4A16", times("down_proj.weight_scale", -1, 3), "bad weight scale"),
        ("W4A16_ASYM", without(f"{EXPERT}.up_proj.weight_zero_point"), "bad weight scale"),
        ("NVFP4", times("up_proj.weight_global_scale", 0), "bad weight scale"),
        ("NVFP4", times("up_proj.weight_global_scale", 1e-3), "bad weight scale"),
        ("MXFP4A16", times("up_proj.weight_scale", 0), "bad weight scale"),
    ],
)
@pytest.mark.parametrize("against", [None, True])
def test_damage_is_placed(scan, preset, damage, cause, against):
    ((found, *place),) = places(scan(preset, damage, against))
    assert place == [[1], [5]] and (against or found == cause)


@pytest.mark.parametrize(
    ("preset", "damage", "cause"),
    [
        ("fp8", times("down_proj.weight_scale_inv", 1.3), "scaled"),
        ("fp8", times("gate_proj.weight_scale_inv", 1.3, (2, 5)), "wrong scales"),
        ("FP8", times("up_proj.weight_scale", 1.03), "scaled"),
        ("W8A8", times("up_proj.weight_scale", 1.05, 17), "wrong scales"),
        ("W4A16", times("up_proj.weight_scale", 1.3), "scaled"),
        ("W4A16", times("up_proj.weight_scale", 1.3, (9, 1)), "wrong scales"),
        ("W4A16_ASYM", times("down_proj.weight_zero_point", 0), "weights differ"),
        ("NVFP4", times("gate_proj.weight_global_scale", 1.1), "scaled"),
    ],
)
def test_a_small_fault_needs_the_original(scan, moecheck, preset, damage, cause):
    assert places(scan(preset, damage, against=True)) == [(cause, [1], [5])]
    alone = moecheck("scan", "damaged")
    assert alone.code == 0 and "only in `moecheck scan --original" in alone.out


def test_a_duplicate_is_named_unless_the_original_has_it_too(scan, original, tmp_path):
    assert places(scan("fp8", copy_expert)) == [("experts duplicated", [1], [2, 5])]
    assert "expert 5 holds the weights of 2" in str(api.scan(tmp_path / "damaged", original=original))
    with edited(original, tmp_path / "upcycled") as tensors:
        copy_expert(tensors)
    assert api.scan(tmp_path / "damaged", original=tmp_path / "upcycled")


def test_the_last_expert_missing_and_one_left_unquantized(scan, original):
    def damage(tensors):
        without("model.layers.0.mlp.experts.7.")(tensors)
        without(f"{EXPERT}.down_proj.")(tensors)
        tensors[f"{EXPERT}.down_proj.weight"] = torch.randn(256, 128) * 0.12

    assert places(scan("W4A16", damage)) == [("expert missing", [0], [7]), ("left unquantized", [1], [5])]


def test_a_matrix_outside_the_experts_is_scanned_too(scan, tmp_path):
    result = scan("FP8", lambda tensors: tensors["model.layers.0.self_attn.o_proj.weight_scale"].mul_(2), against=True)
    assert places(result) == [("scaled", [0], None)] and "self_attn.o_proj" in str(result)


def filled(key, value, where=0):
    return lambda tensors: tensors[key][where].fill_(value)


@pytest.mark.parametrize(
    ("damage", "against", "cause", "layers"),
    [
        (without("model.layers.1."), None, "tensor missing", [1]),
        (without("model.layers.1.mlp.experts."), None, "expert missing", [1]),
        (without("model.layers.1.mlp.gate."), None, "tensor missing", [1]),
        (filled("model.layers.1.input_layernorm.weight", torch.inf), None, "non-finite", [1]),
        (filled("model.embed_tokens.weight", torch.nan, -1), None, "non-finite", None),
        (without("model.layers.1.self_attn.q_proj."), True, "tensor missing", [1]),
        (without(("model.layers.0.mlp.gate.", "model.layers.1.mlp.gate.")), True, "tensor missing", [0, 1]),
        (without("lm_head."), True, "tensor missing", None),
        (filled("lm_head.weight", 0, -1), True, "weights differ", None),
        (filled("model.layers.1.input_layernorm.weight", 2, ...), True, "weights differ", [1]),
        (filled("model.norm.weight", 2, ...), True, "weights differ", None),
    ],
)
def test_a_lost_or_damaged_tensor_outside_the_experts_fails(scan, monkeypatch, damage, against, cause, layers):
    monkeypatch.setattr("moecheck.formats.checkpoint.PIECE_VALUES", 5000)
    assert places(scan("FP8", damage, against)) == [(cause, layers, None)]


def test_what_a_quantizer_may_drop_is_not_missed(written, original, tmp_path):
    with edited(original, tmp_path / "larger") as tensors:
        last = {key: tensor for key, tensor in tensors.items() if ".layers.1." in key}
        tensors |= {key.replace(".layers.1.", ".layers.2."): tensor.clone() for key, tensor in last.items()}
        for key in ("model.layers.0.self_attn.rotary_emb.inv_freq", "model.visual.norm.weight"):
            tensors[key] = torch.ones(4)
    with edited(written("FP8"), tmp_path / "tied") as tensors:
        del tensors["lm_head.weight"]
    checkpoints.edit_config(tmp_path / "tied", tie_word_embeddings=True)
    assert places(api.scan(tmp_path / "tied", original=tmp_path / "larger")) == [("config differs", None, None)]
    checkpoints.edit_config(tmp_path / "larger", tie_word_embeddings=True)
    result = api.scan(tmp_path / "tied", original=tmp_path / "larger")
    assert result, str(result)


def test_a_dense_layer_that_is_named_like_a_moe_block_has_no_experts(model):
    result = api.scan(model("kimi_linear"), original=model("kimi_linear"))
    assert result and result.json["checks"][0]["metrics"]["layers"] == 3


def test_gate_and_up_that_cannot_be_fused_are_a_warning(written):
    result = api.scan(written("NVFP4"))
    assert result and "gate and up have different global" in result.json["checks"][0]["metrics"]["warnings"][0]


def test_a_quantizer_that_rounds_down_is_not_taken_for_gptq(original, tmp_path):
    checkpoints.quantize(original, tmp_path / "floor", "W8A8")
    with edited(tmp_path / "floor", tmp_path / "floor") as tensors, edited(original, tmp_path / "copy") as right:
        for key in [key for key in tensors if ".experts." in key and key.endswith(".weight")]:
            tensors[key] = (right[key] / tensors[f"{key}_scale"]).floor().clamp(-128, 127).to(torch.int8)
    result = api.scan(tmp_path / "floor", original=original)
    assert not result and "all off one way" in str(result)


@pytest.mark.parametrize("preset", ["fp8", "FP8_DYNAMIC", "W4A16", "NVFP4", "MXFP4A16"])
def test_scales_in_another_order_in_every_expert_are_not_taken_for_gptq(scan, preset):
    def damage(tensors):
        for key in [key for key in tensors if ".experts." in key and "weight_scale" in key]:
            tensors[key] = tensors[key].float().roll(1, 0).to(tensors[key].dtype)

    assert ("wrong scales", [0, 1], list(range(8))) in places(scan(preset, damage, against=True))


def test_a_loss_that_all_experts_share_and_nothing_explains_is_a_warning(moved, original):
    def shake(tensors):
        random = torch.Generator().manual_seed(0)
        for key in [key for key in tensors if ".experts." in key]:
            tensors[key] += 0.15 * tensors[key].std() * torch.randn(tensors[key].shape, generator=random)

    result = api.scan(moved(shake), original=original)
    assert result and "does not say why" in result.json["checks"][0]["metrics"]["warnings"][0]


def smooth(tensors, router=True):
    random, layer = torch.Generator().manual_seed(0), "model.layers.1"
    factors = torch.rand(256, generator=random) * 3 + 0.3
    tensors[f"{layer}.post_attention_layernorm.weight"] /= factors
    tensors[f"{layer}.mlp.gate.weight"] *= factors if router else 1
    for expert in (f"{layer}.mlp.experts.{number}" for number in range(8)):
        inner = torch.rand(128, generator=random) * 3 + 0.3
        tensors[f"{expert}.gate_proj.weight"] *= factors
        tensors[f"{expert}.up_proj.weight"] *= factors / inner[:, None]
        tensors[f"{expert}.down_proj.weight"] *= inner


def rotate(tensors):
    rotation = torch.linalg.qr(torch.randn(256, 256, generator=torch.Generator().manual_seed(0))).Q
    for key in [key for key in tensors if ".mlp." in key]:
        tensors[key] = rotation.T @ tensors[key] if "down_proj" in key else tensors[key] @ rotation


@pytest.fixture
def moved(original, tmp_path):
    def write(move, **stated):
        with edited(original, tmp_path / "moved") as tensors:
            move(tensors)
        checkpoints.quantize(tmp_path / "moved", tmp_path / "quantized", "W4A16")
        usual = json.loads((tmp_path / "quantized/config.json").read_text())["quantization_config"]
        checkpoints.edit_config(tmp_path / "quantized", quantization_config=usual | stated)
        return tmp_path / "quantized"

    return write


@pytest.mark.parametrize(("move", "words"), [(smooth, "are smoothed"), (rotate, "no fair test of its values")])
def test_weights_that_were_moved_on_purpose_pass_and_a_wrong_scale_in_them_does_not(moved, original, move, words):
    transform = {"config_groups": {"R1": {"apply": [{"location": "weight_input"}]}}}
    folder = moved(move, **({"transform_config": transform} if move is rotate else {}))
    result = api.scan(folder, original=original)
    assert result and words in str(result), str(result)
    with edited(folder, folder) as tensors:
        times("up_proj.weight_scale", 1.3)(tensors)
    assert places(api.scan(folder, original=original)) == [("scaled", [1], [5])]


def test_smoothing_that_leaves_out_the_router_fails(moved, original):
    result = api.scan(moved(lambda tensors: smooth(tensors, router=False)), original=original)
    assert [place[1:] for place in places(result)] == [([1], None)] and "router" in result.findings[0]["message"]


def test_a_norm_that_was_smoothed_alone_fails(moved, original):
    folder = moved(lambda tensors: tensors["model.layers.1.post_attention_layernorm.weight"][::2].mul_(3))
    assert [1] in [layers for _, layers, experts in places(api.scan(folder, original=original)) if experts]


@pytest.mark.slow
def test_audit_and_run_include_it_but_no_pass_rests_on_it(moecheck, written, original, recipe, tmp_path):
    with edited(written("W4A16"), tmp_path / "damaged") as tensors:
        times("up_proj.weight_scale", 1.3)(tensors)
    audit = ["audit", "--model", "damaged", "--layers", "1", "--json"]
    assert [check["status"] for check in moecheck(*audit).json["checks"]] == ["pass", "pass"]
    assert moecheck(*audit, "--original", original).causes("scan") == ["scaled x1.3"]

    run = ["--model", "damaged", "--no-baseline", "--json", "--out", "out"]
    assert moecheck("run", recipe(checks=["replay"]), *run).code == 2
    assert moecheck("run", recipe(checks=["replay"], scan={"original": str(original)}), *run).code == 1
    assert moecheck("diff", "out", "out", "--json").causes("scan") == ["scaled x1.3"]


def test_bad_input_is_refused(moecheck, written, model, tmp_path):
    with edited(written("fp8"), tmp_path / "cut"):
        pass
    (tmp_path / "cut/model.safetensors").write_bytes((written("fp8") / "model.safetensors").read_bytes()[:-9])
    with edited(written("fp8"), tmp_path / "unread") as tensors:
        tensors[f"{EXPERT}.up_proj.pre_quant_scale"] = torch.ones(256)
    for arguments, words in (
        (["cut"], "is damaged"),
        (["unread"], "nothing would read them"),
        ([model("llama")], "no routed experts"),
        ([tmp_path], "has no config.json"),
        ([written("fp8"), "--original", model("qwen3_moe")], "is not the original of"),
    ):
        result = moecheck("scan", *arguments)
        assert result.code == 2 and words in result.err, result.err
