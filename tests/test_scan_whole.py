"""The scan of all that an engine loads beside the experts' weights: configs, other tensors and static scales."""

import json
import shutil
from functools import cache

import checkpoints
import pytest
import torch
from checkpoints import edited

import moecheck as api

LAYER = "model.layers.2"
ROTATED = {"transform_config": {"config_groups": {"R1": {"apply": [{"location": "weight_input"}]}}}}


@pytest.fixture(scope="module")
def original(model):
    """It has a dense layer, shared experts, a router's bias, and heads that share their values."""
    return model("glm4_moe", routed_scaling_factor=2.5, attention_bias=True)


@pytest.fixture(scope="module")
def written(original, tmp_path_factory):
    @cache
    def write(preset):
        folder = tmp_path_factory.mktemp("checkpoint") / preset
        checkpoints.quantize(original, folder, preset)
        return folder

    return write


@pytest.fixture
def changed(written, tmp_path):
    def write(*changes, source=None, name="changed", **settings):
        with edited(source or written("FP8"), tmp_path / name) as tensors:
            for change in changes:
                change(tensors)
        config = json.loads((tmp_path / name / "config.json").read_text()) | settings
        stated = {key: value for key, value in config.items() if value is not ...}
        (tmp_path / name / "config.json").write_text(json.dumps(stated))
        return tmp_path / name

    return write


@pytest.fixture
def moved(changed, original, tmp_path):
    """Quantizes a changed original."""

    def write(*changes, skip="nothing"):
        source = changed(*changes, source=original, name="moved")
        checkpoints.quantize(source, tmp_path / "quantized", "W8A8", skip=skip, ignore=[f"re:.*{skip}.*"])
        return tmp_path / "quantized"

    return write


def each(part, change):
    def apply(tensors):
        keys = [key for key in tensors if part in key]
        assert keys
        tensors |= {key: change(tensors[key].float()).to(tensors[key].dtype) for key in keys}

    return apply


def without(part):
    def apply(tensors):
        assert [tensors.pop(key) for key in list(tensors) if part in key]

    return apply


def renamed(old, new):
    return lambda tensors: tensors.update({key.replace(old, new): tensors.pop(key) for key in list(tensors)})


def places(result):
    return [(finding["cause"].partition(" x")[0], finding.get("layers")) for finding in result.findings]


def assert_passes(result):
    assert result, str(result)


def factors(size):
    return torch.rand(size, generator=torch.Generator().manual_seed(size)) * 3 + 0.3


def smooth_attention(tensors, takers="qkv"):
    """The norm into q, k and v, and v into o."""
    attention, inputs, values = "model.layers.0.self_attn", factors(64), factors(32)
    tensors["model.layers.0.input_layernorm.weight"] /= inputs
    for letter in takers:
        tensors[f"{attention}.{letter}_proj.weight"] *= inputs
    tensors[f"{attention}.v_proj.weight"] /= values[:, None]
    tensors[f"{attention}.v_proj.bias"] /= values
    tensors[f"{attention}.o_proj.weight"] *= values.view(2, 16).repeat_interleave(2, dim=0).flatten()


def smooth_block(tensors, left_out="nothing"):
    block, inputs, inner = "model.layers.1.mlp.", factors(64), factors(32)
    tensors["model.layers.1.post_attention_layernorm.weight"] /= inputs
    for key in [key for key in tensors if key.startswith(block) and key.endswith("weight") and left_out not in key]:
        tensors[key] *= inner if "down_proj" in key else inputs
        if "up_proj" in key:
            tensors[key] /= inner[:, None]


@pytest.mark.parametrize("skip", ["nothing", "self_attn", "shared_experts"])
def test_smoothed_layers_pass_with_every_tensor_compared(moved, original, skip):
    result = api.scan(moved(smooth_attention, smooth_block, skip=skip), original=original)
    assert_passes(result)
    assert result.json["checks"][0]["metrics"]["uncompared"] == 0 and "are smoothed" in str(result)


@pytest.mark.parametrize(
    ("damage", "layer"),
    [
        (each(f"{LAYER}.self_attn.o_proj.weight", torch.zeros_like), 2),
        (each(f"{LAYER}.self_attn.k_proj.weight", lambda weight: weight.roll(1, 0)), 2),
        (each(f"{LAYER}.mlp.shared_experts.down_proj", torch.zeros_like), 2),
        (each(f"{LAYER}.mlp.gate.e_score_correction_bias", torch.zeros_like), 2),
        # More than rounding loses, and less than a smoothed matrix may.
        (each(f"{LAYER}.mlp.experts.3.gate_proj", lambda weight: weight + 0.012 * weight.flip(1)), 2),
        (each("layers.0.self_attn.v_proj.weight", lambda weight: weight * 1.2), 0),
        (each("layers.0.self_attn.v_proj.bias", torch.zeros_like), 0),
        (each("layers.0.self_attn.o_proj.weight", lambda weight: weight.roll(16, 1)), 0),
        (each("layers.0.mlp.down_proj", torch.zeros_like), 0),
        (each("layers.1.mlp.gate.e_score_correction_bias", torch.zeros_like), 1),
    ],
)
def test_smoothing_excuses_nothing_else(moved, original, damage, layer):
    folder = moved(smooth_attention, smooth_block, damage)
    assert {tuple(layers) for _, layers in places(api.scan(folder, original=original))} == {(layer,)}


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda tensors: smooth_attention(tensors, takers="qv"), "k_proj"),
        (lambda tensors: smooth_block(tensors, left_out="shared_experts"), "shared_experts"),
    ],
)
@pytest.mark.parametrize("is_quantized", [True, False])
def test_every_matrix_after_a_smoothed_norm_must_follow_it(moved, original, change, name, is_quantized):
    result = api.scan(moved(change, skip="nothing" if is_quantized else name), original=original)
    assert not result and all(name in finding["message"] for finding in result.findings)


def test_a_rotation_claims_norms_only_and_still_sees_a_lost_bias(changed, written, original):
    stated = json.loads((written("FP8") / "config.json").read_text())["quantization_config"] | ROTATED
    result = api.scan(changed(quantization_config=stated), original=original)
    assert result and "rotated values were not compared" in result.json["checks"][0]["summary"]
    for number, part in enumerate((f"{LAYER}.mlp.gate.e_score", f"{LAYER}.self_attn.o_proj.weight_scale", "lm_head")):
        folder = changed(each(part, lambda tensor: tensor * 2), name=str(number), quantization_config=stated)
        assert not api.scan(folder, original=original)


def test_the_headline_counts_what_was_not_compared(changed, original):
    folder = changed(lambda tensors: tensors.update({"model.visual.proj.weight": torch.ones(4, 4)}))
    result = api.scan(folder, original=original)
    assert result and "1 more not compared" in result.json["checks"][0]["summary"]


def test_a_vision_tower_may_be_dropped_but_not_changed(changed, written, original):
    def tower(value):
        return lambda tensors: tensors.update({"model.visual.blocks.0.proj.weight": torch.full((4, 4), value)})

    multimodal = changed(tower(1.0), source=original, name="multimodal")
    assert_passes(api.scan(written("FP8"), original=multimodal))
    assert_passes(api.scan(changed(tower(1.0), name="kept"), original=multimodal))
    assert places(api.scan(changed(tower(0.0)), original=multimodal)) == [("weights differ", None)]


def test_a_bias_that_the_original_lacks_must_be_zero(changed, original):
    def add(value):
        return lambda tensors: tensors.update({f"{LAYER}.self_attn.o_proj.bias": torch.full((64,), value)})

    assert_passes(api.scan(changed(add(0.0), name="zero"), original=original))
    assert places(api.scan(changed(add(0.5)), original=original)) == [("weights differ", [2])]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_experts_per_tok", 3),
        ("routed_scaling_factor", 1.0),
        ("routed_scaling_factor", ...),
        ("norm_topk_prob", False),
        ("rope_parameters", {"rope_type": "default", "rope_theta": 5e5, "partial_rotary_factor": 0.5}),
        ("rope_scaling", {"type": "linear", "factor": 2.0}),
        ("hidden_act", "gelu"),
        ("tie_word_embeddings", True),
        ("num_hidden_layers", 2),
        ("num_hidden_layers", 4),
        ("n_routed_experts", 16),
        ("rms_norm_eps", 1e-2),
        ("model_type", "qwen3_moe"),
    ],
)
def test_a_config_that_is_not_the_originals_fails(changed, original, name, value):
    result = api.scan(changed(**{name: value}), original=original)
    assert result.findings[0]["cause"] == "config differs"


def test_a_config_that_another_version_wrote_passes(changed, original):
    older = {"rope_parameters": ..., "rope_theta": 10000, "rope_scaling": None, "dtype": ..., "torch_dtype": "float32"}
    harmless = {"transformers_version": "4.55.0", "use_cache": False, "attention_dropout": 0.1, "pad_token_id": 3}
    defaults = {"hidden_act": ..., "norm_topk_prob": ..., "tie_word_embeddings": ..., "mlp_bias": False}
    result = api.scan(changed(**older, **harmless, **defaults, max_position_embeddings=2048), original=original)
    assert_passes(result)
    assert "max_position_embeddings" in result.json["checks"][0]["metrics"]["warnings"][0]


def test_a_head_that_was_untied_is_compared_with_the_embeddings(changed, original):
    tied = changed(without("lm_head"), source=original, name="tied", tie_word_embeddings=True)
    untied = changed(lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}))
    assert_passes(api.scan(tied))
    assert_passes(api.scan(untied, original=tied))
    assert places(api.scan(original, original=tied)) == [("weights differ", None)]


def test_configs_that_are_silent_on_tying_do_not_excuse_a_missing_head(changed, original):
    silent = changed(source=original, name="silent", tie_word_embeddings=...)
    headless = changed(without("lm_head"), tie_word_embeddings=...)
    assert places(api.scan(headless, original=silent)) == places(api.scan(headless)) == [("tensor missing", None)]


@pytest.mark.parametrize("has_original", [False, True])
@pytest.mark.parametrize(
    ("damage", "cause", "layers"),
    [
        (without("lm_head"), "tensor missing", None),
        (without("embed_tokens"), "tensor missing", None),
        (without("model.norm"), "tensor missing", None),
        (without("self_attn"), "tensor missing", [0, 1, 2]),
        (without("v_proj"), "tensor missing", [0, 1, 2]),
        (without(f"{LAYER}.self_attn.q_proj.bias"), "tensor missing", [2]),
        (without("post_attention_layernorm"), "tensor missing", [0, 1, 2]),
        (without("layers.0.mlp"), "tensor missing", [0]),
        (without("e_score_correction_bias"), "tensor missing", [1, 2]),
        (without("shared_experts.gate_proj"), "tensor missing", [1, 2]),
        (renamed("shared_experts", "shared_expert"), "tensor missing", [1, 2]),
        (without(f"{LAYER}.mlp."), None, [2]),
        (each(f"{LAYER}.mlp.gate.weight", torch.zeros_like), None, [2]),
        (each(f"{LAYER}.input_layernorm", torch.zeros_like), None, [2]),
        (each("weight_scale", torch.reciprocal), None, ...),
        (each(f"{LAYER}.mlp.experts.3.up_proj.weight", lambda t: t[:16] if t.ndim == 2 else t), "wrong shape", [2]),
        (each(f"{LAYER}.self_attn.k_proj.weight", lambda t: t[:16] if t.ndim == 2 else t), "wrong shape", [2]),
        (each(f"{LAYER}.mlp.gate.weight", lambda weight: weight[:4]), "wrong shape", [2]),
        (each(f"{LAYER}.mlp.gate.e_score", lambda bias: bias[:4]), "wrong shape", [2]),
        (each(f"{LAYER}.post_attention_layernorm", lambda weight: weight[:32]), "wrong shape", [2]),
        (each("embed_tokens", lambda weight: weight[:1000]), "wrong shape", None),
    ],
)
def test_a_tensor_that_is_missing_zero_or_misshapen_fails(changed, original, damage, cause, layers, has_original):
    found = places(api.scan(changed(damage), original=original if has_original else None))
    assert found and all(cause in (None, each[0]) and layers in (..., each[1]) for each in found), found


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"n_routed_experts": 4}, "config differs"),
        ({"num_hidden_layers": 2, "num_nextn_predict_layers": 0}, "config differs"),
        ({"moe_intermediate_size": 64}, "wrong shape"),
        ({"num_key_value_heads": 4}, "wrong shape"),
        ({"tie_word_embeddings": True}, "config differs"),
        ({"first_k_dense_replace": 2}, "config differs"),
    ],
)
def test_a_config_that_does_not_describe_the_tensors_fails(changed, settings, cause):
    assert {found for found, _ in places(api.scan(changed(**settings)))} == {cause}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (without("2.mlp.experts.down_proj_bias"), "bias dropped"),
        (each("2.mlp.experts.gate_up_proj_bias", lambda bias: bias[:4]), "wrong shape"),
        (each("2.self_attn.sinks", lambda sinks: sinks[:2]), "wrong shape"),
        (each("2.self_attn.o_proj.weight", lambda weight: weight[None]), "wrong shape"),
    ],
)
def test_damage_beside_stacked_experts_fails(changed, model, damage, cause):
    folder = changed(damage, source=model("gpt_oss"))
    assert places(api.scan(folder)) == places(api.scan(folder, original=model("gpt_oss"))) == [(cause, [2])]


def test_attention_that_is_left_unquantized_needs_the_configs_leave(original, tmp_path):
    checkpoints.quantize(original, tmp_path / "unstated", "FP8", skip="2.self_attn")
    assert places(api.scan(tmp_path / "unstated")) == [("left unquantized", [2])]
    checkpoints.quantize(original, tmp_path / "stated", "FP8", skip="2.self_attn", ignore=["re:.*2.self_attn"])
    assert_passes(api.scan(tmp_path / "stated"))


@pytest.mark.parametrize(("offset", "passes"), [(1, True), (0, False)])
def test_a_zero_centered_norm_must_be_smoothed_as_one(changed, model, offset, passes):
    def smooth(tensors):
        norm = "model.layers.0.input_layernorm.weight"
        tensors[norm] = (tensors[norm] + offset) / factors(64) - offset
        each("layers.0.linear_attn.in_proj", lambda weight: weight * factors(64))(tensors)

    trained = changed(each("input_layernorm", lambda weight: weight + 0.4), source=model("qwen3_next"), name="trained")
    assert bool(api.scan(changed(smooth, source=trained), original=trained)) == passes


def kv_scales(k, v):
    def add(tensors):
        for layer in range(3):
            scales = {"k": k, "v": v} if layer == 2 else {"k": 0.02, "v": 0.02}
            for letter, scale in scales.items():
                if scale is not None:
                    tensors[f"model.layers.{layer}.self_attn.{letter}_scale"] = torch.tensor([scale])

    return add


@pytest.mark.parametrize("scale", [0.0, -1.0, torch.inf, torch.nan, 0.02 / 448, 1 / 0.002, None])
def test_a_wrong_kv_scale_fails(changed, scale):
    assert places(api.scan(changed(kv_scales(0.02, scale)))) == [("bad KV scale", [2])]


def test_calibrated_kv_scales_and_scales_of_one_pass(changed, original):
    assert_passes(api.scan(changed(kv_scales(0.03, 1.0), each("input_scale", torch.ones_like)), original=original))


@pytest.mark.parametrize(
    ("preset", "part", "change"),
    [
        ("FP8", "input_scale", lambda scale: scale / 448),
        ("FP8", "input_scale", torch.reciprocal),
        ("FP8", "down_proj.input_scale", lambda scale: scale / 448),
        ("FP8", "down_proj.input_scale", torch.reciprocal),
        ("FP8", f"{LAYER}.self_attn.q_proj.input_scale", lambda scale: scale / 448),
        ("NVFP4", "input_global_scale", lambda scale: scale * 448),
        ("NVFP4", "input_global_scale", torch.reciprocal),
    ],
)
def test_input_scales_that_are_all_wrong_alike_fail(changed, written, preset, part, change):
    assert_passes(api.scan(written(preset)))
    result = api.scan(changed(each(part, change), source=written(preset)))
    assert {cause for cause, _ in places(result)} == {"bad input scale"}


@pytest.mark.parametrize("kind", ["gemma4_text", "nemotron_h", "qwen3_next", "longcat_flash", "flex_olmo", "gpt_oss"])
def test_models_with_unusual_layers_pass(model, kind):
    assert_passes(api.scan(model(kind)))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"num_experts_per_tok": 0}, "between 1 and 8 experts"),
        ({"num_experts_per_tok": 99}, "between 1 and 8 experts"),
        ({"num_hidden_layers": "4"}, 'num_hidden_layers is "4"'),
        ({"n_routed_experts": 10**9}, "n_routed_experts is 1000000000"),
        ({"n_group": 3}, "3 equal groups"),
        ({"routed_scaling_factor": float("nan")}, "routed_scaling_factor is NaN"),
        ({"text_config": "glm"}, "text_config"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [0, 0]}}, "weight_block_size"),
        ({"quantization_config": {"quant_method": "gptq", "group_size": 0}}, "group_size is 0"),
        ({}, "the shard of lm_head.weight is null"),
    ],
)
def test_an_absurd_config_is_refused_by_every_command(moecheck, original, tmp_path, settings, words):
    folder = shutil.copytree(original, tmp_path / "absurd")
    checkpoints.edit_config(folder, **settings)
    if not settings:
        (folder / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": null}}')
    for command in (["scan"], ["audit", "--model"], ["run", "--no-baseline", "--model"]):
        result = moecheck(*command, folder)
        assert result.code == 2 and words in result.err, result.err


def test_a_byte_order_mark_is_read(original, tmp_path):
    folder = shutil.copytree(original, tmp_path / "marked")
    (folder / "config.json").write_text((original / "config.json").read_text(), encoding="utf-8-sig")
    assert_passes(api.scan(folder, original=original))
