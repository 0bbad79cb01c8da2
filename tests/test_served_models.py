"""What a server is given of the newest models. The names that are expected are those that vLLM 0.36 loads."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import threaded_ranks
import torch
from safetensors.torch import load_file, save_file

from moecheck.agent_client import conformance
from moecheck.agents.vllm_context import Site
from moecheck.agents.vllm_layer import OperatorLayer, VllmLayer
from moecheck.auditor.stored import CheckpointLayer
from moecheck.config.target import Target
from moecheck.engines.model_files import ModelFiles
from moecheck.engines.server.agent.seeding import SeededModel
from moecheck.engines.server.connection import Connection
from moecheck.engines.server.vllm import Vllm
from moecheck.formats.cutting import write_layers

H, LATENT, WIDTH, EXPERTS = 64, 32, 96, 8
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
SIZES = HEADS | {"hidden_size": H, "num_hidden_layers": 5, "intermediate_size": WIDTH, "moe_intermediate_size": WIDTH}
MLA = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
ROUTED = SIZES | {"num_experts_per_tok": 2, "head_dim": 32}
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
MXFP4 = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "config_groups": {"all": {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "float", "group_size": 32}}},
    "ignore": ["re:.*self_attn.*", "re:.*shared_experts.*"],
}
V4 = ROUTED | {"model_type": "deepseek_v4", "n_routed_experts": EXPERTS, "compress_ratios": [0, 0, 4, 128, 4]}
V4 |= {"q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2, "qk_rope_head_dim": 16, "index_n_heads": 2}
M3 = ROUTED | {"model_type": "minimax_m3", "num_local_experts": EXPERTS, "shared_intermediate_size": WIDTH}
STEP = ROUTED | {"model_type": "step3p7", "num_experts": EXPERTS, "share_expert_dim": WIDTH}
K3 = SIZES | MLA | {"model_type": "kimi_linear", "num_experts": EXPERTS, "num_experts_per_token": 2}
K3 |= {"hidden_act": "situ", "routed_expert_hidden_size": LATENT, "latent_moe_use_norm": True}
K3 |= {"quantization_config": MXFP4}
NEMOTRON = ROUTED | {"model_type": "nemotron_h", "n_routed_experts": EXPERTS, "hybrid_override_pattern": "*E*EE"}
NEMOTRON |= {"moe_latent_size": LATENT, "moe_shared_expert_intermediate_size": WIDTH}
NEMOTRON |= {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}}
LARGE_3 = MLA | {"dim": H, "n_layers": 5, "hidden_dim": WIDTH, "n_heads": 2, "n_kv_heads": 2, "rope_theta": 1e4}
LARGE_3["yarn"] = {"alpha": 1, "beta": 32, "factor": 36, "original_max_position_embeddings": 8192}
LARGE_3["moe"] = {"num_experts": EXPERTS, "num_experts_per_tok": 2, "num_shared_experts": 1, "expert_hidden_dim": WIDTH}
LARGE_3["moe"] |= {"first_k_dense_replace": 1, "routed_scale": 1.0}
LARGE_3["moe"] |= {"num_expert_groups": 1, "num_expert_groups_per_tok": 1}
FIRST, DOWN = (WIDTH, H), (H, WIDTH)
BLOCK = "model.layers.0.block_sparse_moe"
PUBLISHED = {
    "v4": (V4, {"embed.weight": (512, H), "layers.0.attn.kv_norm.weight": (32,), "layers.0.ffn.gate.bias": (EXPERTS,)}),
    "m3": (
        M3,
        {
            f"{BLOCK}.experts.7.w3.weight": FIRST,
            f"{BLOCK}.e_score_correction_bias": (EXPERTS,),
            f"{BLOCK}.shared_experts.gate_proj.weight": FIRST,
        },
    ),
    "step": (
        STEP,
        {"model.layers.0.moe.up_proj.weight": (EXPERTS, *FIRST), "model.layers.0.share_expert.down_proj.weight": DOWN},
    ),
    "step in fp8": (
        STEP | {"quantization_config": BLOCK_FP8},
        {"model.layers.0.moe.experts.7.up_proj.weight_scale_inv": (3, 2), "model.layers.0.moe.router_bias": (EXPERTS,)},
    ),
    "k3": (
        K3,
        {
            f"{BLOCK}.experts.7.w1.weight_packed": (WIDTH, LATENT // 2),
            f"{BLOCK}.routed_expert_up_proj.weight": (H, LATENT),
            f"{BLOCK}.routed_expert_norm.weight": (LATENT,),
        },
    ),
    "nemotron": (NEMOTRON, {"backbone.layers.0.mixer.fc1_latent_proj.weight": (LATENT, H)}),
    "large 3": (LARGE_3, {"layers.0.experts.7.w1.weight": FIRST, "layers.0.shared_experts.w2.weight": DOWN}),
}


@pytest.fixture
def seed(tmp_path):
    """Gives the model, its experts and the folder that a server starts on."""

    def write(config, layers=(3,)):
        bare, source, written = (tmp_path / name for name in ("bare", "source", "written"))
        for folder in (bare, source, written):
            folder.mkdir()
        (bare / ("params.json" if "moe" in config else "config.json")).write_text(json.dumps(config))
        model = SeededModel(Target(model=str(bare)), source)
        return model, model.write(layers, written), written

    return write


def tensors_in(folder):
    return {key: tensor for path in folder.glob("*.safetensors") for key, tensor in load_file(path).items()}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def cut(folder, layers):
    files, target = ModelFiles(str(folder), None), folder.with_name("cut")
    target.mkdir()
    write_layers(*files.checkpoint(), layers, files.path, target, files.spec.cut)
    return target


@pytest.mark.parametrize("name", PUBLISHED)
def test_random_weights_have_the_published_names_and_the_oracle_finds_the_whole_block(seed, name):
    config, expected = PUBLISHED[name]
    model, (experts,), folder = seed(config)
    shapes = {key: tuple(tensor.shape) for key, tensor in tensors_in(folder).items()}
    assert {key: shapes.get(key) for key in expected} == expected
    stored = CheckpointLayer(experts, model.spec, torch.bfloat16, torch.device("cpu")).described(None)
    assert stored.router and stored.block.shared and not stored.gaps


@pytest.mark.parametrize("name", ["v4", "m3", "step", "step in fp8", "nemotron", "large 3"])
def test_a_checkpoint_under_those_names_is_cut_to_its_second_layer(seed, name):
    *_, folder = seed(PUBLISHED[name][0], layers=(3, 4))
    whole, part = tensors_in(folder), tensors_in(cut(folder, [1]))
    kept = {key.replace("layers.1.", "layers.0."): key for key in whole if "layers.0." not in key}
    assert part.keys() == kept.keys()
    assert all(torch.equal(part[key].float(), whole[before].float()) for key, before in kept.items())


def test_mistrals_own_checkpoint_is_cut_without_its_vision_encoder_and_keeps_its_names(seed):
    *_, folder = seed(LARGE_3, layers=(3, 4))
    params = json.loads((folder / "params.json").read_text())
    (folder / "params.json").write_text(json.dumps(params | {"vision_encoder": {"hidden_size": 8}}))
    more = ["vision_encoder.transformer.layers.1.attention.wo.weight", "patch_merger.merging_layer.weight"]
    tensors = tensors_in(folder) | {key: torch.ones(1) for key in more}
    for path in folder.glob("consolidated*"):
        path.unlink()
    save_file(tensors, folder / "consolidated.safetensors")
    part = cut(folder, [1])
    assert "vision_encoder" not in json.loads((part / "params.json").read_text())
    assert {key.partition(".")[0] for key in tensors_in(part)} == {"layers", "norm", "output", "tok_embeddings"}


def test_k3s_server_gets_its_activation_and_the_method_of_the_multimodal_model(seed):
    config = config_in(seed(K3)[2])
    assert (config["hidden_act"], config["quantization_config"]["quant_method"]) == ("situ", "mxfp4")


def test_modelopt_names_the_text_models_modules_and_leaves_the_head_out(seed):
    stated = {"quant_algo": "FP8", "ignore": ["language_model.model.layers.3.self_attn*"]}
    *_, folder = seed({"model_type": "minimax_m3_vl", "text_config": M3, "quantization_config": stated})
    assert config_in(folder)["quantization_config"]["ignore"] == ["model.layers.0.self_attn*", "lm_head"]


def test_a_static_scale_has_room_for_the_latent_experts_output(seed):
    model, (experts,), folder = seed(NEMOTRON)
    stored = CheckpointLayer(experts, model.spec, torch.bfloat16, torch.device("cpu")).described(None)
    up, down = (matrix.weight.float() for matrix in stored.read_expert(0))
    rows = torch.randn(256, LATENT, generator=torch.Generator().manual_seed(0))
    output = stored.activation(rows @ up.T) @ down.T
    scale = tensors_in(folder)["backbone.layers.0.mixer.fc2_latent_proj.input_scale"]
    assert 100 < output.abs().max() < scale * torch.finfo(torch.float8_e4m3fn).max


@pytest.mark.parametrize("is_traced", [False, True])
def test_only_a_traced_server_of_a_few_layers_has_a_prefix_cache(tmp_path, is_traced):
    connection = Connection(Target(engine="vllm", model="any"), Vllm)
    connection.start_on(tmp_path, with_its_tokenizer=False, memory_share=None, is_traced=is_traced)
    assert ("--no-enable-prefix-caching" in connection.launch.command) != is_traced


def latent_layer(kind, forward_impl=None):
    runner = SimpleNamespace(
        routed_experts=SimpleNamespace(quant_method=SimpleNamespace(skip_forward_padding=False)),
        moe_config=SimpleNamespace(hidden_dim=LATENT),
        routed_output_transform=object(),
        shared_experts=object(),
        _forward_impl=forward_impl,
    )
    config = SimpleNamespace(model_config=SimpleNamespace(get_hidden_size=lambda: H))
    return kind(Site(0, runner, None, False), SimpleNamespace(worker=SimpleNamespace(vllm_config=config)))


def test_rows_that_are_too_wide_for_the_experts_are_refused():
    with pytest.raises(ValueError, match=f"rows of {LATENT} values"):
        latent_layer(VllmLayer).run_experts({"hidden_states": torch.ones(3, H)})


def test_a_plugins_operator_gives_the_shared_expert_rows_of_the_blocks_width():
    layer = latent_layer(OperatorLayer, lambda rows, logits, shared_input, token_ids: shared_input)
    assert layer._run_kernel({"hidden_states": torch.ones(3, LATENT), "router_logits": None}).shape == (3, H)


class WeighingItsInput(threaded_ranks.Layer):
    def _exchanging(self, call):
        rows, weights = call["hidden_states"] * call["topk_weights"][:, :1], torch.ones_like(call["topk_weights"])
        return super()._exchanging(call | {"hidden_states": rows, "topk_weights": weights})


class SayingSo(WeighingItsInput):
    facts = property(lambda self: replace(self._facts, weight_on_input=True))


class OnlySayingSo(threaded_ranks.Layer):
    facts = SayingSo.facts


class Latent(threaded_ranks.Layer):
    facts = property(lambda self: replace(self._facts, latent_size=LATENT))

    def run_experts(self, call):
        rows = call["hidden_states"]
        return super().run_experts(call | {"hidden_states": torch.cat([rows, rows], dim=1)})[:, :LATENT]


@pytest.mark.parametrize(
    ("layer_class", "broken"), [(SayingSo, 0), (Latent, 0), (WeighingItsInput, 1), (OnlySayingSo, 1)]
)
def test_an_agent_is_held_to_what_it_says_of_its_experts(moecheck, deploy, monkeypatch, layer_class, broken):
    monkeypatch.setattr(conformance, "SECONDS_PAUSED", 0)
    deploy(layer_class=layer_class)
    result = moecheck("agent", "--test", deploy.folder)
    assert (result.code, result.out.count("FAIL")) == (broken, broken), result.out
