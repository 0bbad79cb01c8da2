"""Over faults, gaps, NaN, ranks and sizes: exit 0 means that every claim in the audit's verdict is true."""

from dataclasses import replace

import faulty_engine
import pytest
import torch
from faulty_engine import Mishap, SetUp
from hypothesis import event, example, given, settings
from hypothesis import strategies as st
from marks import slow_cases

from moecheck.engines import ENGINES

TENSORS = ("router", "gate_up", "down", "shared_gate_up", "shared_down")
NEVER_RIGHT = ("raises", "out of memory", "hangs", "nan", "misroutes")
KINDS = {
    "experts": ("last row", "one expert", "raises", "out of memory", "hangs", "nan"),
    "block": ("last row", "routed scale", "raises", "out of memory", "hangs", "nan"),
    "router": ("misroutes",),
}
ALWAYS = Mishap("", "").tokens
HEADROOM = 1.5  # a claim is of a typical row, and the spoiled one may be less


def only(tokens):
    return range(tokens, tokens + 1)


def above(tokens):
    return range(tokens + 1, ALWAYS.stop)


@st.composite
def set_ups(draw):
    max_tokens = draw(st.sampled_from([12, 24, 70]))
    set_up = SetUp(
        layers=draw(st.sampled_from([1, 2, 5])),
        ranks=draw(st.integers(1, 3)),
        dtype=draw(st.sampled_from([torch.float32, torch.bfloat16])),
        max_tokens=max_tokens,
        handover=draw(st.none() | st.integers(2, max_tokens)),
    )
    part = draw(st.sampled_from([None, *KINDS, "experts", "block", "checkpoint"]))
    if part is None:
        return set_up
    layer = draw(st.integers(0, set_up.layers - 1))
    if part == "checkpoint":
        return replace(set_up, mishaps=(Mishap(draw(st.sampled_from(TENSORS)), "stored", layer=layer),))
    tokens = st.integers(1, max_tokens)
    mishap = Mishap(
        part,
        draw(st.sampled_from(KINDS[part])),
        size=draw(st.sampled_from([1e-5, 3e-4, 0.004, 0.012, 0.06, -1.0])),
        layer=layer,
        rank=draw(st.none() | st.integers(0, set_up.ranks - 1)),
        tokens=draw(st.just(ALWAYS) | tokens.map(only) | tokens.map(above)),
    )
    return replace(set_up, mishaps=(mishap,))


@pytest.fixture
def audit(moecheck, monkeypatch):
    monkeypatch.setitem(ENGINES, "faulty", "faulty_engine")

    def call(set_up, *flags):
        monkeypatch.setattr(faulty_engine, "set_up", set_up)
        return moecheck("audit", "--engine", "faulty", "--json", "--out", "run", *flags)

    return call


def belies(claim, mishap):
    if not any(tokens in mishap.tokens for tokens in claim["token_counts"]):
        return False
    if mishap.kind in NEVER_RIGHT:
        return True
    if mishap.kind == "last row":
        return abs(mishap.size) > HEADROOM * claim["row_limit"]
    return mishap.tokens == ALWAYS and abs(mishap.size) > claim["smallest_gain"]


@pytest.mark.parametrize("examples", [20, *slow_cases(150)])
def test_exit_0_means_that_every_claim_is_true(audit, examples):
    @settings(max_examples=examples)
    @given(set_ups(), st.integers(1, 12))
    @example(SetUp(dtype=torch.bfloat16, mishaps=(Mishap("experts", "one expert", 0.012),)), 1)  # under the row floor
    def check(set_up, asked_for):
        result = audit(set_up, "--tokens", asked_for)
        event(f"exit {result.code}")
        verdict = result.check("audit")
        assert result.code == 0 or set_up.mishaps, result.out
        for finding in verdict["findings"]:
            assert finding["layers"] == [set_up.mishaps[0].layer]
            assert finding.get("ranks") in (None, [set_up.mishaps[0].rank])
        if result.code != 0:
            return
        claims = verdict["metrics"]["claims"]
        assert all(gap["is_known"] for gap in verdict["gaps"])
        due = {1, 2, 3, 4, asked_for} if set_up.layers > 4 else set(range(1, min(set_up.max_tokens, 64) + 1))
        assert all(due <= set(claims[part]["token_counts"]) for part in KINDS)
        for mishap in set_up.mishaps:
            assert mishap.kind != "stored" and not belies(claims[mishap.part], mishap), result.out

    check()


@pytest.mark.parametrize("part", ["experts", "block"])
@pytest.mark.parametrize(("kind", "size", "tokens"), [("nan", 0, only(1)), ("last row", 0.12, only(1))])
def test_the_rank_whose_copy_is_wrong_is_named(audit, part, kind, size, tokens):
    mishap = Mishap(part, kind, size, rank=1, tokens=tokens)
    (finding,) = audit(SetUp(ranks=2, dtype=torch.bfloat16, mishaps=(mishap,))).check("audit")["findings"]
    assert (finding["ranks"], finding["token_counts"]) == ([1], [1]) and "on rank 1" in finding["message"]


def test_the_block_is_tried_at_the_experts_sizes(audit):
    mishap = Mishap("block", "routed scale", 1.0, tokens=above(512))
    (finding,) = audit(SetUp(max_tokens=600, mishaps=(mishap,))).check("audit")["findings"]
    assert (finding["source"], finding["token_counts"]) == ("block", [513, 600])


@pytest.mark.parametrize("tensor", TENSORS)
def test_nan_in_the_checkpoint_is_no_row_without_an_answer(audit, tensor):
    mishap = Mishap(tensor, "stored", layer=1)
    (finding,) = audit(SetUp(layers=2, mishaps=(mishap,))).check("audit")["findings"]
    assert (finding["layers"], finding["cause"], finding["source"]) == ([1], "non-finite", "checkpoint")


def test_a_finding_outlives_a_later_layer_with_no_verdict(audit, moecheck):
    hang = Mishap("experts", "hangs", layer=1)
    assert audit(SetUp(layers=2, mishaps=(hang,))).code == 125
    result = audit(SetUp(layers=2, mishaps=(Mishap("experts", "one expert", -1.0), hang)))
    assert (result.code, result.causes("audit")) == (1, ["expert dead"]) and "did not answer" in result.out


def test_each_layer_is_tried_where_its_own_kernel_changes(audit):
    mishap = Mishap("experts", "last row", -1.0, layer=4, tokens=only(77))
    result = audit(SetUp(layers=5, max_tokens=100, handover=77, mishaps=(mishap,)))
    assert result.check("audit")["findings"][0]["token_counts"] == [77]


@pytest.mark.parametrize(
    ("kind", "max_tokens", "flags", "code"),
    [
        ("out of memory", 600, [], 125),
        *slow_cases(
            ("out of memory", None, [], 0),
            ("out of memory", None, ["--tokens", "700"], 125),
            ("raises", None, [], 1),
        ),
    ],
)
def test_a_size_that_the_user_or_the_engine_allows_is_never_excused(audit, kind, max_tokens, flags, code):
    mishap = Mishap("experts", kind, tokens=above(20_000 if kind == "raises" else 513))
    result = audit(SetUp(max_tokens=max_tokens, mishaps=(mishap,)), *flags)
    assert result.code == code, result.out
    if kind == "out of memory":
        gaps = [gap for gap in result.check("audit")["gaps"] if gap["token_counts"]]
        assert min(min(gap["token_counts"]) for gap in gaps) > 513
        assert result.check("audit")["metrics"]["largest_call"] == 513


@pytest.mark.slow
def test_an_offset_that_would_wrap_in_the_widest_model_is_found(audit):
    mishap = Mishap("experts", "last row", -1.0, tokens=above(2**31 // 7168 // faulty_engine.TOP_K))
    assert audit(SetUp(max_tokens=None, mishaps=(mishap,))).causes("audit") == ["rows dropped"]
