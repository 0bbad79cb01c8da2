"""The tap by itself, the trace's traffic, and the search for a fault's conditions."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from moecheck.agents import tap as tap_module
from moecheck.agents.tap import Batch, Tap, TapFacts
from moecheck.tracer import conditions, judge
from moecheck.tracer.drafter import trace_drafter
from moecheck.tracer.recording import RowFacts
from moecheck.tracer.report import TraceReport
from moecheck.tracer.traffic import ServerLimits, Traffic, Windows

WIDTH, SITE = 8, 3


@pytest.fixture
def tap():
    return Tap([SITE], ["input", "output"], torch.zeros(WIDTH), 4, TapFacts([], 4, None))


def block(tap, rows):
    """It overwrites its input, as some kernels do."""
    return tap.around(SITE, rows, lambda: rows.mul_(2), lambda output: {"output": output})


def captured(tap, size):
    """Like a CUDA graph, this replays the operations on tensors and none of the Python around them."""
    with patch.object(tap_module, "is_capturing", lambda _: True):
        return make_fx(lambda rows: block(tap, rows))(torch.zeros(size, WIDTH))


@contextmanager
def step(tap, **rows_by_request):
    count = sum(rows_by_request.values())
    with tap.step(lambda: Batch(list(rows_by_request.items()), torch.arange(count), torch.arange(count))):
        yield


def test_only_the_rows_of_the_chosen_requests_leave_the_engine(tap):
    rows = torch.randn(5, WIDTH)
    with step(tap, ours=5):
        block(tap, rows.clone())
    tap.select("ours", None)
    with step(tap, theirs=2, ours=3):
        block(tap, rows.clone())
    with step(tap, theirs=5):
        block(tap, rows.clone())
    (_, parts), (summary, fed) = tap.take()
    assert torch.equal(parts["input"], rows[2:]) and torch.equal(parts["output"], 2 * rows[2:])
    assert summary["requests"] == [("ours", 3)] and fed["tokens"].tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    ("requests", "kept"), [(["ours 1", "ours 2"], 2), (["ours 1", "theirs"], 0), (["theirs", "ours 1"], 0)]
)
def test_a_drafters_rows_leave_only_from_steps_that_have_no_one_elses_request(tap, requests, kept):
    rows = torch.randn(6, WIDTH)
    tap.select(r"ours \d", None)
    with tap.step(lambda: Batch.of_drafter(requests, rows.device)):
        block(tap, rows.clone())
        block(tap, -rows)  # its pass for the next draft token
    taken = tap.take()
    assert len(taken) == (2 if kept else 0)
    assert not kept or torch.equal(taken[0][1]["output"], 2 * rows[:kept])


def test_a_drafter_that_gave_the_trace_no_rows_is_an_unexpected_gap():
    report = TraceReport()
    trace_drafter(SimpleNamespace(spec=SimpleNamespace(number=SITE)), None, report, seed=0)
    assert [(gap.part, gap.is_known, gap.layers) for gap in report.gaps] == [("drafter", False, [SITE])]


def test_a_replayed_graph_gives_its_own_rows_and_its_size(tap):
    graphs = {size: captured(tap, size) for size in (4, 2)}
    assert tap.facts.graph_sizes == [2, 4]
    tap.select("ours", None)
    for size, count in ((4, 3), (2, 2), (0, 3)):
        rows = torch.randn(size or count, WIDTH)
        with step(tap, ours=count):
            graphs[size](rows.clone()) if size else block(tap, rows.clone())
        (_, parts), (summary, _) = tap.take()
        assert summary["graph_size"] == size and torch.equal(parts["output"], 2 * rows[:count])


def test_a_graph_without_the_tap_gives_no_rows_of_an_earlier_step(tap):
    graph = captured(tap, 2)
    tap.select("ours", None)
    with step(tap, ours=2):
        graph(torch.randn(2, WIDTH))
    tap.take()
    with step(tap, ours=2):
        pass
    assert ["site" in fields for fields, _ in tap.take()] == [False]


def test_a_tap_that_fails_leaves_the_step_whole(tap):
    tap.select("ours", None)
    with tap.step(lambda: {}["req_ids"]):
        output = block(tap, torch.ones(2, WIDTH))
    assert output.eq(2).all() and "KeyError" in tap.take()[0][0]["problem"]


def test_an_engine_that_waits_for_its_rows_to_be_taken_goes_on_when_the_trace_ends(tap):
    def steps():
        for _ in range(3):
            with step(tap, ours=2):
                block(tap, torch.ones(2, WIDTH))

    tap.select("ours", None)
    with patch.object(tap_module, "MAX_BYTES_WAITING", 1):
        (engine := threading.Thread(target=steps, daemon=True)).start()
        engine.join(0.2)
        assert engine.is_alive()
        tap.select(None, None)
        engine.join(60)
    assert not engine.is_alive()


@settings(max_examples=25)
@given(st.integers(320, 9000), st.integers(1, 80), st.lists(st.integers(1, 128), max_size=6), st.integers(1, 2))
def test_the_traffic_keeps_within_the_servers_limits_and_tries_every_graph(positions, requests, graphs, replicas):
    limits = ServerLimits(positions, requests, graphs, replicas)
    waves = Traffic(Windows(range(1, 500), [0], seed=0), limits).waves(lambda size: 0)
    batches = [batch for wave in waves for batch in wave.batches]
    assert max(len(prompt) + batch.max_tokens for batch in batches for prompt in batch.prompts) == positions
    assert all(batch.followed and set(batch.followed) <= set(range(len(batch.prompts))) for batch in batches)
    sizes = {size for graph in graphs for size in (graph, graph - 1) if size}
    assert sizes <= {len(batch.prompts[0]) for batch in batches if batch.max_tokens == 1}
    decoded = {len(batch.prompts) // replicas for batch in batches if batch.max_tokens > 1}
    assert {min(size, requests) for size in (*sizes, requests)} <= decoded


def random_facts(generator, count=3000):
    def integers(end):
        return torch.randint(end, [count], generator=generator)

    tokens, flags = 1 + integers(16), ("is_decode", "is_cached", "is_later_chunk", "is_mixed")
    return RowFacts(
        position=integers(4000),
        step=integers(500),
        step_tokens=tokens,
        step_requests=1 + integers(4),
        graph_size=integers(2) * (tokens + tokens % 2),
        replica=integers(2),
        **{name: integers(2).bool() for name in flags},
    )


FAULTS = {
    (): lambda facts: facts.position >= 0,
    ("in replayed graphs",): lambda facts: facts.graph_size > 0,
    ("when the step is padded",): lambda facts: facts.graph_size > facts.step_tokens,
    ("after a cached prefix", "on data-parallel rank 1"): lambda facts: facts.is_cached & (facts.replica == 1),
    ("in prefill", "at 3, 6 tokens a step"): lambda facts: (
        ~facts.is_decode & ((facts.step_tokens == 3) | (facts.step_tokens == 6))
    ),
}


@settings(max_examples=30)
@given(st.sampled_from(list(FAULTS)), st.floats(0.5, 1), st.integers(0, 2**32))
def test_the_conditions_are_the_faults_own_though_it_misses_some_rows(expected, rate, seed):
    generator = torch.Generator().manual_seed(seed)
    facts = random_facts(generator)
    wrong = FAULTS[expected](facts) & (torch.rand(len(facts), generator=generator) < rate)
    found = conditions.separating(facts, wrong, torch.ones_like(wrong))
    assert tuple(condition.description for condition in found) == expected


@settings(max_examples=30)
@given(st.integers(0, 60), st.integers(0, 2**32))
def test_stray_rows_fail_a_position_only_where_chance_does_not_bring_them_together(count, seed):
    positions = torch.cat([torch.arange(length) for length in (300, 2052, 4100, 8192)])
    every_place, strays = torch.ones_like(positions, dtype=torch.bool), torch.zeros_like(positions, dtype=torch.bool)
    first, second = (positions == 2560).nonzero()[:, 0]
    strays[first] = True
    assert not judge.wrong_positions(strays, every_place, positions).any()
    strays[second + 1] = True
    assert positions[judge.wrong_positions(strays, every_place, positions)].unique().tolist() == [2560, 2561]
    strays[torch.randperm(len(strays), generator=torch.Generator().manual_seed(seed))[: 20 + count]] = True
    assert not judge.wrong_positions(strays, every_place, positions)[positions > 2052].any()
