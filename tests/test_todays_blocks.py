"""The blocks that go beyond a router, experts and a shared expert: each in transformers, as it is and with a fault."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from marks import slow_cases

CLAMPS = {"expert_swiglu_limit_list": (1, 1, 1, 1), "share_expert_swiglu_limit_list": (9, 9, 9, 9)}
SETTINGS = {
    "nemotron_h": {"moe_latent_size": 32, "routed_scaling_factor": 5.0},
    "laguna": {"moe_router_logit_softcapping": 2.0, "moe_routed_scaling_factor": 2.5},
    "phimoe": {"num_local_experts": 16, "router_jitter_noise": 0.05},
    "bailing_hybrid": CLAMPS,
}
LAYERS = {"nemotron_h": 1}


@pytest.fixture
def audit(moecheck, small_calls, tmp_path_factory):
    import tiny

    def run(kind, *flags, layer=None):
        settings = {key: list(v) if isinstance(v, tuple) else v for key, v in SETTINGS.get(kind, {}).items()}
        folder = tiny.save(kind, tmp_path_factory.mktemp("model"), **settings)
        layer = LAYERS.get(kind, 3) if layer is None else layer
        return moecheck("audit", small_calls, "--model", folder, "--layers", layer, "--json", *flags).check("audit")

    return run


@pytest.fixture
def spoil(monkeypatch):
    """Puts `fault(module, forward, *inputs)` in the place of a class's forward."""

    def around(path, fault):
        package, name = path.split(".")
        module = __import__(f"{transformers.__name__}.models.{package}.modeling_{package}", fromlist=[name])
        forward = getattr(module, name).forward
        monkeypatch.setattr(getattr(module, name), "forward", lambda self, *rows: fault(self, forward, *rows))

    return around


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("kind", "layer"),
    [
        ("deepseek_v4", 0),
        ("gemma4_text", 3),
        ("nemotron_h", 1),
        ("phimoe", 3),
        *slow_cases(*((kind, 3) for kind in ("deepseek_v4", "kolibri1", "laguna", "bailing_hybrid", "inkling2_text"))),
        *slow_cases(("minimax_m3_vl_text", 3)),
    ],
)
def test_a_healthy_block_passes_whole(audit, kind, layer, dtype):
    check = audit(kind, "--dtype", dtype, layer=layer)
    assert (check["status"], set(check["metrics"]["claims"])) == ("pass", {"experts", "router", "block"})


def misrouted(router, forward, rows):
    logits, weights, ids = forward(router, rows)
    return logits, weights, (ids + 1) % logits.shape[1]


def as_mixtral(router, forward, rows):
    logits, _, ids = forward(router, rows)
    return logits, logits.gather(1, ids).softmax(dim=1), ids


def by_scores(router, forward, rows, token_ids):
    scores = F.softplus(logits := forward(router, rows, token_ids)[0]).sqrt()
    top, ids = scores.topk(router.top_k)
    return logits, router.routed_scaling_factor * top / top.sum(dim=1, keepdim=True), ids


def of_the_next_token(router, forward, rows, token_ids):
    return forward(router, rows, (token_ids + 1) % len(router.tid2eid))


def by_sigmoid(router, forward, rows):
    router.score_fn = torch.nn.Sigmoid()
    return forward(router, rows)


def without_expert_scales(router, forward, rows):
    scores, weights, ids = forward(router, rows)
    return scores, weights / router.per_expert_scale[ids], ids


def without_router_scale(router, forward, rows):
    router.scale.data = torch.full_like(router.scale, router.scale.mean().item())
    return forward(router, rows)


def with_bias_on_scores(router, forward, rows):
    logits = forward(router, rows)[0]
    ids = (logits.sigmoid() + router.e_score_correction_bias).topk(router.top_k).indices
    return logits, logits.gather(1, ids).sigmoid(), ids


def three_percent_heavy(router, forward, rows):
    logits, weights, ids = forward(router, rows)
    return logits, 1.03 * weights, ids


def without_cap(router, forward, rows):
    router.router_logit_softcapping = 0.0
    return forward(router, rows)


@pytest.mark.parametrize(
    ("kind", "layer", "path", "fault", "words"),
    [
        ("phimoe", 3, "phimoe.PhimoeTopKRouter", misrouted, "% of tokens go to other experts"),
        ("phimoe", 3, "phimoe.PhimoeTopKRouter", as_mixtral, "as Mixtral does"),
        ("deepseek_v4", 0, "deepseek_v4.DeepseekV4HashRouter", by_scores, "not the token's experts"),
        ("deepseek_v4", 0, "deepseek_v4.DeepseekV4HashRouter", of_the_next_token, "go to other experts"),
        ("deepseek_v4", 3, "deepseek_v4.DeepseekV4TopKRouter", by_sigmoid, "sigmoid, not sqrtsoftplus"),
        ("gemma4_text", 3, "gemma4.Gemma4TextRouter", without_expert_scales, "own scales are dropped"),
        ("gemma4_text", 3, "gemma4.Gemma4TextRouter", without_router_scale, "go to other experts"),
        ("gemma4_text", 3, "gemma4.Gemma4TextRouter", three_percent_heavy, "its weights count x1.03"),
        ("mistral4", 3, "mistral4.Mistral4TopkRouter", three_percent_heavy, "its weights count x1.03"),
        ("kolibri1", 3, "kolibri1.Kolibri1TopKRouter", with_bias_on_scores, "go to other experts"),
        ("laguna", 3, "laguna.LagunaTopKRouter", without_cap, "of tokens"),
    ],
)
def test_a_wrong_router_is_named(audit, spoil, kind, layer, path, fault, words):
    spoil(path, fault)
    (finding,) = audit(kind, "--dtype", "bf16", layer=layer)["findings"]
    assert (finding["source"], finding["layers"]) == ("router", [layer]) and words in finding["message"]


def without_clamp(mlp, forward, rows):
    mlp.limit = 1e9
    return forward(mlp, rows)


def with_a_factor_on(name):
    def fault(block, forward, rows):
        hook = getattr(block, name).register_forward_hook(lambda _, inputs, output: 1.03 * output)
        try:
            return forward(block, rows)
        finally:
            hook.remove()

    return fault


def with_columns_shifted(block, forward, rows):
    hook = block.fc2_latent_proj.register_forward_hook(lambda _, inputs, output: output.roll(1, dims=-1))
    try:
        return forward(block, rows)
    finally:
        hook.remove()


def with_a_column_lost(block, forward, rows):
    block.fc1_latent_proj.weight.data[:, -1] = 0
    return forward(block, rows)


@pytest.mark.parametrize(
    ("kind", "path", "fault", "words"),
    [
        ("deepseek_v4", "deepseek_v4.DeepseekV4MLP", without_clamp, "reach its clamp"),
        ("nemotron_h", "nemotron_h.NemotronHMoE", with_a_factor_on("fc2_latent_proj"), "routed experts count x1.03"),
        ("nemotron_h", "nemotron_h.NemotronHMoE", with_a_factor_on("fc1_latent_proj"), "routed experts count x1.06"),
        ("nemotron_h", "nemotron_h.NemotronHMoE", with_columns_shifted, "a norm or projection"),
        ("nemotron_h", "nemotron_h.NemotronHMoE", with_a_column_lost, "a norm or projection"),
        ("nemotron_h", "nemotron_h.NemotronHMoE", with_a_factor_on("shared_experts"), "it counts x1.03"),
    ],
)
def test_a_fault_around_the_experts_is_the_blocks(audit, spoil, kind, path, fault, words):
    spoil(path, fault)
    (finding,) = audit(kind, "--dtype", "bf16")["findings"]
    assert finding["source"] == "block" and words in finding["message"]


def test_a_clamp_on_the_wrong_side_of_the_activation_is_named(audit, monkeypatch):
    from transformers.models.bailing_hybrid.modeling_bailing_hybrid import BailingHybridExperts

    def clamped_first(experts, gate_up):
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate.clamp(max=experts.limit)) * up.clamp(-experts.limit, experts.limit)

    monkeypatch.setattr(BailingHybridExperts, "_apply_gate", clamped_first)
    (finding,) = audit("bailing_hybrid")["findings"]
    assert "it clamps before the activation" in finding["message"]


@pytest.mark.parametrize(("kind", "layer"), [("deepseek_v4", 0), ("gemma4_text", 3), ("nemotron_h", 1)])
def test_a_faulty_expert_is_placed(audit, kind, layer):
    (finding,) = audit(kind, "--inject", f"scale:layer={layer},expert=3", layer=layer)["findings"]
    assert (finding["layers"], finding["experts"], finding["cause"]) == ([layer], [3], "scaled x1.03")
