"""The trace's verdicts on tiny real architectures, which run in transformers behind the real tap."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import recorded_taps
import torch
import torch.nn.functional as F
from marks import slow_except
from tapped_model import TappedModel

from moecheck.agent_client.model import LiveModel
from moecheck.engines.model_files import ModelFiles
from moecheck.tracer.drafter import trace_drafter
from moecheck.tracer.links import LinkTrace
from moecheck.tracer.protocol import Link, Term
from moecheck.tracer.report import TraceReport

ARCHITECTURES = [
    *("mixtral", "granitemoe", "qwen2_moe", "qwen3_moe", "olmoe", "glm4_moe", "lfm2_moe"),
    *("deepseek_v3", "gpt_oss", "qwen3_next"),
]
LAYER = 1
ATTENTION, BLOCK = f"model.layers.{LAYER}.self_attn", f"model.layers.{LAYER}.mlp"


@pytest.fixture
def tapped(model):
    return lambda architecture="qwen3_moe", **options: TappedModel(model(architecture), **options)


def only_finding(result):
    assert result.status == "fail" and len(result.findings) == 1, [finding.message for finding in result.findings]
    return result.findings[0]


def times(factor, when=lambda step: True):
    return lambda rows, step: rows.where(~torch.as_tensor(when(step)), rows * factor)


@pytest.mark.parametrize("architecture", slow_except(["glm4_moe"], ARCHITECTURES))
@pytest.mark.parametrize("dtype", slow_except([torch.bfloat16], [torch.bfloat16, torch.float32]), ids=str)
def test_a_healthy_model_passes_in_every_part(tapped, architecture, dtype):
    result = tapped(architecture, dtype=dtype).traced()
    assert result.status == "pass", [finding.message for finding in result.findings]
    assert set(result.metrics["claims"]) == {"attention", "block", "head"}
    assert {gap.part for gap in result.gaps} == {"steps"}  # it has no prefix cache, and mixes no steps


@pytest.mark.parametrize("architecture", slow_except(["qwen3_moe"], ["deepseek_v3", "gpt_oss", "qwen3_next"]))
def test_a_factor_on_attention_is_placed_and_blames_no_later_layer(tapped, architecture):
    server = tapped(architecture)
    layer = server.network.model.layers[LAYER]
    server.spoil(getattr(layer, "self_attn", None) or layer.linear_attn, times(1.1))
    finding = only_finding(server.traced())
    assert (finding.layers, finding.source, finding.conditions) == ([LAYER], "attention", [])
    assert finding.factor == pytest.approx(1.1, abs=0.02)


def test_a_factor_that_shows_only_in_the_next_link_is_still_attentions(tapped, tmp_path):
    network = tapped().network
    last = len(network.model.layers) - 1
    network.model.layers[last].self_attn.o_proj.weight.data *= 3  # so that attention sets the stream's size
    network.save_pretrained(tmp_path)
    server = TappedModel(tmp_path)
    server.spoil(f"model.layers.{last}.self_attn", times(1.06))
    finding = only_finding(server.traced(kv_cache="int4"))  # whose noise hides the factor in its own link
    assert (finding.layers, finding.source) == ([last], "attention")
    assert finding.factor == pytest.approx(1.06, abs=0.02)


def test_a_stream_whose_size_was_hidden_by_rounding_gets_it_back():
    earlier, routed, attention = torch.randn(3, 2, 256, generator=torch.manual_seed(0))
    stream, servers = earlier + routed + attention, 1.2 * earlier + routed + attention
    terms = {Term(0, "routed"): routed, Term(1, "attention"): attention}
    link = Link(terms, stream, F.rms_norm(stream, [256]), torch.ones(256))
    traced = LinkTrace(link, F.rms_norm(servers, [256]), torch.bfloat16)
    size_offsets = traced.size_offsets(carried=torch.tensor([0.1, 0.001]))
    after_noisy, after_exact = traced.servers_stream(torch.tensor([False, False]), size_offsets)
    assert torch.allclose(after_noisy, servers[0], atol=1e-3)
    assert torch.isclose(after_exact.norm(), stream[1].norm())


def test_a_position_that_is_wrong_in_the_few_sequences_that_reach_it_is_a_fault(tapped):
    server = tapped()
    server.spoil(ATTENTION, times(1.2, lambda step: step.positions == 300))
    finding = only_finding(server.traced())
    assert (finding.layers, finding.source) == ([LAYER], "attention") and "300" in finding.message


def test_a_fault_of_late_positions_is_given_its_first(tapped):
    server = tapped()
    server.spoil(ATTENTION, lambda rows, step: rows.where(step.positions < 280, rows.flip(-1)))
    finding = only_finding(server.traced())
    assert (finding.layers, finding.source, finding.conditions) == ([LAYER], "attention", ["from position 280"])


def test_a_fault_of_some_decode_steps_is_given_their_size(tapped):
    server = tapped()
    server.spoil(BLOCK, times(1.05, lambda step: step.is_decode and step.tokens == 2))
    finding = only_finding(server.traced())
    assert (finding.layers, finding.token_counts, finding.source) == ([LAYER], [2], "kernel")
    assert finding.factor == pytest.approx(1.05, abs=0.01)


def test_an_expert_that_is_dead_only_while_decoding_is_named(tapped):
    server = tapped()

    def without_expert(_, given):
        rows, ids, weights = given
        return rows, ids, weights.masked_fill((ids == 5) & server.step.is_decode, 0)

    server.network.get_submodule(f"{BLOCK}.experts").register_forward_pre_hook(without_expert)
    finding = only_finding(server.traced())
    assert (finding.layers, finding.experts, finding.cause) == ([LAYER], [5], "expert dead")
    assert finding.conditions == ["in decode steps"]


def test_a_factor_that_comes_after_the_tap_is_still_the_blocks(tapped):
    server = tapped()
    server.spoil(BLOCK, times(2), is_after_tap=True)
    finding = only_finding(server.traced())
    assert (finding.layers, finding.source) == ([LAYER], "block") and finding.factor == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize(
    ("module", "source", "layers"),
    slow_except(
        [("lm_head", "head", [])],
        [("model.norm", "norm", []), (f"model.layers.{LAYER}.post_attention_layernorm", "norm", [LAYER])],
    ),
)
def test_a_factor_on_a_norm_or_the_head_is_placed(tapped, module, source, layers):
    server = tapped()
    server.spoil(module, times(1.1))
    finding = only_finding(server.traced())
    assert (finding.source, finding.layers or []) == (source, layers)
    assert finding.factor == pytest.approx(1.1, abs=0.02)


@pytest.mark.slow
def test_a_dense_layer_is_told_from_attention(tapped):
    server = tapped("glm4_moe")
    server.spoil("model.layers.0.mlp", times(1.2))
    finding = only_finding(server.traced())
    assert (finding.layers, finding.source) == ([0], "dense")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_garbage_that_drowns_the_stream_is_not_pinned_on_a_dense_layer_by_chance(tapped, seed):
    server, generator = tapped("glm4_moe"), torch.Generator().manual_seed(seed)

    def garbage(rows, step):
        return rows.where(step.positions < 314, 100 * torch.randn(rows.shape, generator=generator).to(rows.dtype))

    server.spoil("model.layers.0.self_attn", garbage)
    assert {finding.source for finding in server.traced().findings} == {"attention"}


@pytest.mark.slow
def test_a_sampler_that_is_not_greedy_fails(tapped):
    server = tapped()
    server.sample = lambda logprobs: logprobs.topk(3).indices[:, -1]
    assert only_finding(server.traced()).source == "head"


def test_nan_is_placed_where_it_begins(tapped):
    server = tapped()
    server.spoil(ATTENTION, times(torch.nan, lambda step: step.is_decode and step.tokens == 3))
    finding = only_finding(server.traced())
    assert (finding.layers, finding.source, finding.cause) == ([LAYER], "attention", "non-finite")


@pytest.mark.slow
def test_the_parts_of_two_ranks_are_added(tapped):
    assert tapped(ranks=2).traced().status == "pass"


def test_a_rank_whose_rows_differ_is_named(tapped):
    server = tapped(ranks=2)
    server.on_last_rank = lambda site, rows: rows * 1.1 if site == LAYER else rows
    finding = only_finding(server.traced())
    assert (finding.layers, finding.ranks, finding.cause) == ([LAYER], [1], "ranks disagree")


def test_rows_that_the_tap_missed_give_no_verdict(tapped):
    server = tapped()
    with server.recorded() as recording:
        lacking = recorded_taps.changed(recording, LAYER, lambda rows: {"is_present": recording.facts.is_decode})
        assert server.judged(lacking).status == "error"
        assert server.judged(replace(recording, sequences=[])).status == "error"


@pytest.mark.slow
def test_a_model_that_cannot_be_followed_has_its_blocks_judged_and_a_gap(tapped):
    server = tapped("flex_olmo")
    result = server.traced()
    assert result.status == "pass" and set(result.metrics["claims"]) == {"block"}
    assert {"attention", "head"} <= {gap.part for gap in result.gaps}
    server.spoil(BLOCK, times(1.05))
    assert only_finding(server.traced()).layers == [LAYER]


@pytest.mark.parametrize("factor", slow_except([1.2], [1.0]))
def test_a_drafters_block_is_judged_on_its_own_rows(tapped, factor):
    """A layer of the model plays the drafter's."""
    server, report = tapped(), TraceReport()
    server.spoil(BLOCK, times(factor))
    facts = {layer.number: layer for layer in server.all[0].description.layers}
    ranks = SimpleNamespace(all=server.all, of_layer=lambda _: server.all)
    files = ModelFiles(str(server.folder), None)
    live = LiveModel(ranks, facts, (files.checkpoint()[1], files.spec), [LAYER])
    with server.recorded() as recording:
        trace_drafter(live.layers[LAYER].for_trace(), recording, report, seed=0)
    found = [(deviation.layer, deviation.is_drafter) for deviation in report.deviations]
    assert found == ([] if factor == 1 else [(LAYER, True)])
    assert "drafter" in report.coverage.claims and all(gap.is_known for gap in report.gaps)
