"""The names and layouts that checkpoints have, and the packing of their values."""

import json
import re
import shutil

import checkpoints
import pytest
import tiny
import torch
import transformers
from checkpoints import edited
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from hypothesis import given
from hypothesis import strategies as st
from marks import slow_cases
from safetensors.torch import load_file, save_file

from moecheck.config.target import Target
from moecheck.engines import open_engine
from moecheck.engines.model_files import ModelFiles
from moecheck.formats.gptq import Gptq
from moecheck.formats.matrix import FP8_DTYPES, Scheme, unpacked_or_fp4

SEEDS = st.integers(0, 2**31).map(lambda seed: torch.Generator().manual_seed(seed))


@given(SEEDS, st.integers(1, 9), st.integers(1, 5))
def test_any_bytes_decode_as_fp4_as_compressed_tensors_has_them(random, rows, groups):
    codes = torch.randint(256, (rows, 8 * groups), generator=random, dtype=torch.uint8)
    scale = torch.rand(rows, groups, generator=random)
    expected = unpack_fp4_from_uint8(codes, rows, 16 * groups, torch.float32) * scale.repeat_interleave(16, 1)
    assert torch.equal(unpacked_or_fp4(Scheme("nvfp4", 16), codes, scale)[::2].decoded(), expected[::2])


@pytest.mark.parametrize("dtype", FP8_DTYPES)
def test_every_fp8_value_decodes_as_torch_has_it(dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype).view(8, 32).T
    decoded = unpacked_or_fp4(Scheme("fp8"), codes, torch.ones(1)).decoded()
    torch.testing.assert_close(decoded, codes.float(), rtol=0, atol=0, equal_nan=True)


@given(SEEDS, st.sampled_from([4, 8]), st.sampled_from(["gptq", "gptq_v2"]))
def test_gptq_with_reordered_groups_and_any_zero_points(random, bits, layout):
    half = 2 ** (bits - 1)
    values, zeros = (torch.randint(-half, half, shape, generator=random) for shape in ((16, 64), (16, 4)))
    scales, groups = torch.rand(16, 4, generator=random), torch.randperm(64, generator=random) // 16
    stored_zeros = (zeros + half - int(layout == "gptq")) % (2 * half) - half
    parts = {
        "qweight": pack_to_int32(values.to(torch.int8), bits).T,
        "qzeros": pack_to_int32(stored_zeros.T.to(torch.int8), bits),
        "scales": scales.T,
        "g_idx": groups.int(),
    }
    family = Gptq({"bits": bits, "group_size": 16, "checkpoint_format": layout})
    assert torch.equal(
        family.matrix(family.scheme("any"), parts).decoded(), (values - zeros[:, groups]) * scales[:, groups]
    )


@pytest.mark.parametrize("scale_fmt", ["float", *slow_cases("ue8m0")])
def test_block_fp8_is_what_transformers_decodes_and_passes(moecheck, model, tmp_path, scale_fmt):
    expected = checkpoints.block_fp8(model("mixtral"), tmp_path / "fp8", scale_fmt=scale_fmt)
    checkpoint, _ = ModelFiles(str(tmp_path / "fp8"), None).checkpoint()
    assert expected and all(
        checkpoint.tensor(key).allclose(right.float(), rtol=2**-7) for key, right in expected.items()
    )
    result = moecheck("audit", "--model", "fp8", "--original", model("mixtral"), "--layers", "2", "--json")
    assert (result.code, result.json["target"]["ran"]["quant"]) == (0, "fp8-block"), result.out


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["deepseek_v3", "deepseek_v32", "glm_moe_dsa", "minimax_m2"])
def test_block_fp8_in_the_architectures_that_ship_in_it(moecheck, model, tmp_path, architecture):
    checkpoints.block_fp8(model(architecture), tmp_path / "fp8")
    flags = ["--only", "audit,golden", "--no-baseline", "--allow-garbled", "--json"]
    result = moecheck("run", "--model", "fp8", "--original", model(architecture), *flags)
    assert (result.code, result.json["target"]["ran"]["activations"]) == (0, "fp8"), result.out


def logits_of(folder, **target):
    local = open_engine(Target(model=str(folder), **target))
    return local.model(input_ids=torch.arange(5, 45)[None]).logits


def assert_near(folder, original):
    """With fp8 weights, a tensor in the wrong place would be far more than their loss."""
    quantized, right = logits_of(folder, backend="reference"), logits_of(original)
    assert 0 < ((quantized - right).norm(dim=2) / right.norm(dim=2)).median() < 0.25


def in_fp8(tensors, key, scale_key):
    scale = tensors[key].abs().amax(dim=(-2, -1), keepdim=True) / 448
    tensors[key], tensors[scale_key] = (tensors[key] / scale).to(torch.float8_e4m3fn), scale


def test_a_stack_that_was_split_into_experts(moecheck, model, tmp_path):
    """As llm-compressor leaves Granite. transformers has no table for these names."""
    with edited(model("granitemoe"), tmp_path / "split") as tensors:
        for key in [key for key in tensors if key.endswith("input_linear.weight")]:
            first, down = tensors.pop(key), tensors.pop(key.replace("input_", "output_"))
            for number, matrices in enumerate(zip(*first.chunk(2, dim=1), down, strict=True)):
                for name, matrix in zip(("gate", "up", "down"), matrices, strict=True):
                    tensors[key.replace("input_linear", f"experts.{number}.{name}_proj")] = matrix.clone()
    checkpoints.quantize(tmp_path / "split", tmp_path / "fp8", "FP8_DYNAMIC")
    assert moecheck("scan", "fp8", "--original", model("granitemoe")).code == 0
    assert_near(tmp_path / "fp8", model("granitemoe"))


@pytest.mark.slow
@pytest.mark.parametrize("is_transposed", [False, True])
def test_stacked_experts_of_the_text_model_inside_a_multimodal_one(moecheck, tmp_path, is_transposed):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    text = tiny.COMMON | tiny.ARCHITECTURES["qwen3_moe"] | {"moe_intermediate_size": 48, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision | {"deepstack_visual_indexes": []})
    tiny.save_with_large_weights(transformers.AutoModelForImageTextToText.from_config(config), tmp_path / "original")
    with edited(tmp_path / "original", tmp_path / "fp8") as tensors:
        for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            if (tensors[key].shape[2 if "down" in key else 1] == 64) != is_transposed:
                tensors[key] = tensors[key].mT
            in_fp8(tensors, key, f"{key}_scale_inv")
    checkpoints.edit_config(tmp_path / "fp8", quantization_config={"quant_method": "fp8"})
    assert_near(tmp_path / "fp8", tmp_path / "original")
    flags = ["--only", "audit,golden", "--no-baseline", "--allow-garbled", "--json"]
    result = moecheck("run", "--model", "fp8", "--original", "original", "--backend", "eager", *flags)
    assert result.code == 0 and "router" in result.check("audit")["metrics"]["parts"], result.out


MISTRAL_NAMES = {
    r"^model\.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    r"self_attn\.(q_a|q_b|kv_b|o)_proj": r"attention.w\1",
    r"self_attn\.kv_a_proj_with_mqa": "attention.wkv_a_with_mqa",
    r"self_attn\.(q_a|kv_a)_layernorm": r"attention.\1_norm",
    r"mlp\.(?=\w+_proj)": "feed_forward.",
    r"mlp\.": "",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


@pytest.mark.slow
def test_mistrals_own_names_and_params(moecheck, model, tmp_path):
    original = model("mistral4")
    config, native = json.loads((original / "config.json").read_text()), tmp_path / "native"
    shutil.copytree(original, native, ignore=shutil.ignore_patterns("config.json", "*.safetensors"))
    tensors = {}
    for key, tensor in load_file(original / "model.safetensors").items():
        parts = {key: tensor}
        if key.endswith("experts.gate_up_proj"):
            halves = zip(("gate", "up"), tensor.chunk(2, dim=1), strict=True)
            parts = {
                key.replace("gate_up_proj", f"{n}.{name}_proj.weight"): w
                for name, half in halves
                for n, w in enumerate(half)
            }
        elif key.endswith("experts.down_proj"):
            parts = {key.replace("down_proj", f"{n}.down_proj.weight"): w for n, w in enumerate(tensor)}
        for name, part in parts.items():
            for pattern, replacement in MISTRAL_NAMES.items():
                name = re.sub(pattern, replacement, name)
            tensors[name] = part.clone()
            if re.search(r"\.w[123]\.", name):
                in_fp8(tensors, name, name.replace(".weight", ".qscale_weight"))
    save_file(tensors, native / "consolidated.safetensors")
    same = ("vocab_size", "q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
    params = {key: config[key] for key in same} | {
        **{"dim": 64, "hidden_dim": 32, "n_layers": 4, "n_heads": 4, "n_kv_heads": 4, "norm_eps": 1e-6},
        "rope_theta": 1e4,
        "yarn": {"factor": 128, "original_max_position_embeddings": 8192, "beta": 32, "alpha": 1},
        "llama_4_scaling": {"beta": 0.1},
        "moe": {"num_experts": 8, "num_experts_per_tok": 2, "num_shared_experts": 1, "expert_hidden_dim": 32}
        | {"first_k_dense_replace": 1, "num_expert_groups": 2, "num_expert_groups_per_tok": 1},
        "quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "NO_SCALES"},
    }
    (native / "params.json").write_text(json.dumps(params))
    assert_near(native, original)
    flags = ["--only", "audit,golden", "--no-baseline", "--allow-garbled", "--backend", "eager"]
    result = moecheck("run", "--model", native, "--original", original, *flags)
    assert result.code == 0, result.out + result.err

    # These models' heads are not tied unless params.json says so.
    save_file(
        {key: part for key, part in tensors.items() if key != "output.weight"}, native / "consolidated.safetensors"
    )
    checkpoints.edit_config(shutil.copytree(original, tmp_path / "tied"), tie_word_embeddings=True)
    assert moecheck("scan", native, "--original", tmp_path / "tied", "--json").causes("scan") == ["tensor missing"]


@pytest.mark.parametrize("flags", [["--layers", "1"], [], ["--backend", "reference"]])
def test_stacked_parts_that_no_loader_knows_are_called_that(moecheck, model, tmp_path, flags):
    checkpoints.quantize(model("qwen3_moe"), tmp_path / "fp8", "FP8_DYNAMIC")
    with edited(tmp_path / "fp8", tmp_path / "stacked") as tensors:
        tensors |= {"model.layers.1.mlp.experts.down_proj_scale": torch.ones(8, 64, 1)}
    result = moecheck("audit", "--model", "stacked", *flags)
    assert result.code == 2 and "no loader knows" in result.err and "Fetch" not in result.err


def test_renamed_experts_are_called_that_by_transformers_loader_too(moecheck, model, tmp_path):
    with edited(model("qwen3_moe"), tmp_path / "renamed") as tensors:
        for key in [key for key in tensors if ".down_proj." in key]:
            tensors[key.replace("down_proj", "w_out")] = tensors.pop(key)
    result = moecheck("audit", "--model", "renamed")
    assert result.code == 2 and "no loader knows" in result.err and "w_out" in result.err


def test_shards_give_what_one_file_gives(moecheck, model, tmp_path):
    checkpoints.quantize(model("mixtral"), tmp_path / "whole", "NVFP4")
    folder = shutil.copytree(tmp_path / "whole", tmp_path / "shards", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(tmp_path / "whole/model.safetensors")
    shard_of = {key: f"part-{number % 11}.safetensors" for number, key in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({key: tensor for key, tensor in tensors.items() if shard_of[key] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    whole, shards = (moecheck("scan", name, "--original", model("mixtral"), "--json") for name in ("whole", "shards"))
    assert whole.code == 0 and whole.check("scan") == shards.check("scan")

    (folder / "part-3.safetensors").unlink()
    result = moecheck("scan", "shards")
    assert result.code == 2 and "part-3.safetensors" in result.err
