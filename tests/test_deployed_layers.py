"""The audit of one layer under each layout of a server's ranks, through their agents' sockets."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from marks import slow_except
from threaded_ranks import FACTOR, FAULTY_EXPERT

from moecheck.agent_client import transport
from moecheck.agent_client.layer import placement_of
from moecheck.agent_client.model import LiveModel
from moecheck.agent_client.topology import SPLITS, joined_chunks, one_busy_rank, uneven_shares
from moecheck.agent_client.transport import Incomplete, Ranks, Refusal
from moecheck.agents.placement import physical_ids_of, to_logical, to_physical
from moecheck.auditor.audit import audit
from moecheck.auditor.protocol import DeviceCrashed
from moecheck.auditor.report import AuditOptions
from moecheck.causes import Cause
from moecheck.engines.model_files import ModelFiles
from moecheck.errors import AgentError

LAYER, REAL_ROWS = 1, 21
UNEVEN, IDLE = SPLITS
LAYOUTS = {
    "dp": {"data_ranks": 2},
    "dp 4": {"data_ranks": 4},
    "dp, shards": {"data_ranks": 2, "has_shards": True},
    "dp, tp": {"data_ranks": 2, "tp": 2},
    "dp, tp, sp": {"data_ranks": 2, "tp": 2, "is_sequence_parallel": True},
    "dp, padding": {"data_ranks": 2, "marks_padding": True},
    "dp, balanced": {"data_ranks": 2, "redundant": (2, 3)},
    "sp": {"tp": 2, "is_sequence_parallel": True},
    "ep": {"tp": 2},
    "ep 4": {"tp": 4},
    "shards": {"tp": 2, "has_shards": True},
    "shards 4": {"tp": 4, "has_shards": True},
    "balanced": {"tp": 2, "redundant": (2, 2, 3, 7)},
}


@pytest.fixture
def audited(deploy, model):
    """Of a replica with this layout and these fields, beside any that the test has started."""

    def run(layout, **fields):
        replica, ranks = deploy(**LAYOUTS[layout] | fields), deploy.connect()
        facts = {layer.number: layer for layer in ranks.all[0].description.layers}
        files = ModelFiles(str(model()), None)
        live = LiveModel(ranks, facts, (files.checkpoint()[1], files.spec), [LAYER])
        live.try_out()
        rows = torch.randn(REAL_ROWS, 64, generator=torch.Generator().manual_seed(0))
        with live.audited([LAYER], lambda: replica.step(LAYER, rows)) as layers:
            return audit(layers, AuditOptions(max_tokens=33))

    return run


@pytest.mark.parametrize("layout", slow_except(["dp, tp, sp", "dp, balanced", "dp, padding"], list(LAYOUTS)))
def test_a_healthy_layout_passes_in_every_part(audited, layout):
    report = audited(layout)
    assert not report.deviations and all(gap.is_known for gap in report.gaps)
    assert {"experts", "router", "routed scale"} <= set(report.coverage.parts) and report.coverage.experts == 8


@pytest.mark.slow
def test_an_idle_ranks_dummy_row_is_not_taken_for_a_real_one(audited):
    assert audited("dp").coverage.real_rows == REAL_ROWS


@pytest.mark.parametrize(
    ("layout", "rank"),
    slow_except(
        [("dp", 1), ("shards", 1)],
        [("ep", 1), ("ep 4", 2), ("sp", 1), ("dp, tp, sp", 2), ("dp, shards", 1), ("shards", 0), ("shards 4", 2)],
    ),
)
def test_an_expert_that_is_off_on_one_rank_is_placed_on_that_rank(audited, layout, rank):
    (deviation,) = audited(layout, fault="expert", faulty_rank=rank).deviations
    assert (deviation.experts, deviation.ranks, deviation.cause) == ([FAULTY_EXPERT], [rank], Cause.SCALED)
    assert deviation.factor == pytest.approx(FACTOR, abs=0.002) and not deviation.occasion


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "rank"), [("ep", 1), ("ep 4", 2), ("dp", 0), ("shards", 1), ("shards 4", 3), ("dp, balanced", 1)]
)
def test_a_rank_whose_experts_are_all_off_is_named(audited, layout, rank):
    deviations = audited(layout, fault="every expert", faulty_rank=rank).deviations
    assert {tuple(deviation.ranks) for deviation in deviations} == {(rank,)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "fault"), [("shards", "expert"), ("ep", "every expert"), ("dp", "router"), ("dp", "block")]
)
def test_a_fault_of_all_ranks_names_no_rank_and_no_split(audited, layout, fault):
    (deviation,) = audited(layout, fault=fault, faulty_rank=None).deviations
    assert (deviation.ranks, deviation.occasion) == ([], "") and "shard" not in deviation.detail


@pytest.mark.parametrize(
    ("fault", "layout", "rank"),
    slow_except(
        [("router", "dp", 1), ("block", "dp", 1)],
        [(fault, *place) for fault in ("router", "block") for place in [("dp", 0), ("dp 4", 2), ("dp, tp", 2)]],
    ),
)
def test_a_fault_of_one_data_ranks_router_or_block_names_the_rank(audited, fault, layout, rank):
    (deviation,) = audited(layout, fault=fault, faulty_rank=rank).deviations
    assert (deviation.source, deviation.ranks, deviation.occasion) == (fault, [rank], "")


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "rank"), [("sp", 1), ("dp, tp, sp", 3)])
def test_the_router_of_a_later_chunk_is_judged_and_its_rank_is_among_those_named(audited, layout, rank):
    (deviation,) = audited(layout, fault="router", faulty_rank=rank).deviations
    assert deviation.source == "router" and deviation.ranks in ([], [rank], [rank - 1, rank])


@pytest.mark.parametrize(("fault", "occasion"), [("uneven rows", UNEVEN), ("idle rank", IDLE)])
def test_a_fault_that_takes_some_split_of_the_rows_names_that_and_no_rank(audited, fault, occasion):
    (deviation,) = audited("dp, padding", fault=fault).deviations
    assert (deviation.occasion, deviation.ranks) == (occasion, [])


@pytest.mark.parametrize(("layout", "rank"), slow_except([("ep", 1)], [("dp", 1), ("ep 4", 2), ("dp, tp, sp", 3)]))
def test_a_wrong_expert_map_is_named_as_such(audited, layout, rank):
    (deviation,) = audited(layout, fault="expert map", faulty_rank=rank).deviations
    assert (deviation.cause, deviation.ranks) == (Cause.WRONG_EXPERT_MAP, [rank])


@pytest.mark.parametrize(
    ("redundant", "replica"), slow_except([((3, 2), "2 of its 2")], [((3, 7, 2, 2), "3 of its 3")])
)
def test_a_fault_in_a_replica_that_no_real_row_reached_is_found(audited, redundant, replica):
    (deviation,) = audited("balanced", redundant=redundant, fault="last replica").deviations
    assert (deviation.experts, deviation.ranks) == ([2], [1]) and f"in replica {replica}" in deviation.detail


@pytest.mark.slow
def test_a_fault_of_an_expert_with_one_replica_is_told_once(audited):
    (deviation,) = audited("dp, balanced", fault="expert").deviations
    assert (deviation.experts, deviation.ranks) == ([FAULTY_EXPERT], [1]) and "replica" not in deviation.detail


@pytest.mark.slow
@pytest.mark.parametrize(("redundant", "expert"), [((3, 2), 2), ((), 7)])
def test_a_slot_with_the_weights_of_another_ranks_expert_is_placed_on_its_own_rank(audited, redundant, expert):
    """As after a rebalancing that left out one move, or a loader that forgot the rank's offset."""
    (deviation,) = audited("ep", redundant=redundant, fault="stale slot").deviations
    assert deviation.experts == [expert] and deviation.ranks == [1]


def test_a_kernel_that_is_wrong_beside_marked_padding_fails(audited):
    (deviation,) = audited("ep", marks_padding=True, fault="padding").deviations
    assert deviation.occasion == "with padding rows"


@pytest.mark.parametrize(
    ("layout", "fault"), slow_except([("ep", "expert")], [("dp", "expert"), ("dp", "block"), ("shards", "expert")])
)
def test_a_fault_of_one_of_two_replicas_is_placed_on_its_own_rank(deploy, audited, layout, fault):
    deploy(**LAYOUTS[layout])
    (deviation,) = audited(layout, name="second", fault=fault).deviations
    assert deviation.ranks == [3]


@pytest.mark.slow
def test_a_wrong_expert_map_of_the_second_replica_is_placed_on_its_rank(deploy, audited):
    deploy(**LAYOUTS["ep"])
    (deviation,) = audited("ep", name="second", fault="expert map").deviations
    assert (deviation.cause, deviation.ranks) == (Cause.WRONG_EXPERT_MAP, [3])


@pytest.mark.slow
def test_a_replica_of_an_expert_is_called_in_a_server_that_alone_has_it(deploy, audited):
    deploy(tp=2, redundant=(0, 1))
    (deviation,) = audited("balanced", name="second", redundant=(3, 2), fault="last replica").deviations
    assert (deviation.experts, deviation.ranks) == ([2], [3])


@pytest.mark.parametrize("rank", [0, 1])
def test_a_kernel_that_raises_and_leaves_another_rank_in_a_collective_is_a_crash(audited, monkeypatch, rank):
    monkeypatch.setattr(transport, "SECONDS_AFTER_AN_ERROR", 0.1)
    with pytest.raises(DeviceCrashed, match="no such tile") as raised:
        audited("dp", fault="raises", faulty_rank=rank)
    assert f"rank {rank}" in str(raised.value)


def test_a_replica_with_a_rank_that_does_not_answer_is_refused(deploy):
    deploy(tp=2)
    with pytest.raises(Incomplete, match="only 1 of its 2 ranks"):
        Ranks(list(deploy.folder.glob("*.sock"))[:1], timeout=60)


def test_weights_that_a_rebalancing_may_move_are_never_changed(deploy):
    deploy(**LAYOUTS["balanced"])
    ranks = deploy.connect()
    with ranks.paused(), pytest.raises(Refusal, match="moves its experts"):
        ranks.ask(ranks.all, "scale", layer=LAYER, experts=[0], factor=2.0)


@pytest.mark.parametrize("table", [[[0]], [[0], []]])
def test_a_table_of_replicas_that_lacks_an_expert_is_refused(table):
    with pytest.raises(AgentError, match="each of the 2 experts"):
        placement_of({0: {"held": [0, 1], "physical_ids": table}}, {0: 0}, expert_count=2)


@st.composite
def physical_experts(draw):
    """The expert that each is."""
    experts = list(range(draw(st.integers(1, 12))))
    return torch.tensor(draw(st.permutations(experts + draw(st.lists(st.sampled_from(experts), max_size=8)))))


@given(physical_experts(), st.sampled_from([torch.int32, torch.int64, torch.uint32]))
def test_the_replicas_in_turn_reach_every_physical_expert_and_lead_back(experts, dtype):
    table, reached = physical_ids_of(experts), set()
    ids = torch.arange(len(table))[None].to(dtype)
    for replica in range(table.shape[1]):
        physical = to_physical(ids, table, replica)
        assert physical.dtype == dtype and experts[physical.long()].tolist() == ids.tolist()
        assert to_logical(physical, table).tolist() == ids.tolist()
        reached |= set(physical[0].tolist())
    assert reached == set(range(len(experts)))


@given(physical_experts(), st.integers(0, 20))
def test_the_ids_of_padding_and_of_shared_experts_stay_as_they_are(experts, replica):
    table, ids = physical_ids_of(experts), torch.tensor([[-1, len(experts), len(experts) + 1]])
    assert torch.equal(to_physical(ids, table, replica), ids) and torch.equal(to_logical(ids, table), ids)


@given(st.sampled_from(list(SPLITS.values())), st.integers(1, 300), st.integers(2, 9))
def test_a_split_has_each_row_once_in_order_and_can_be_repeated(split, rows, groups):
    shares = split(torch.arange(rows), groups)
    assert len(shares) == groups and torch.cat(shares).tolist() == list(range(rows))
    assert list(map(len, shares)) == list(map(len, split(torch.arange(rows), groups)))


@given(st.integers(2, 9))
def test_each_data_rank_is_at_some_size_the_only_busy_one_and_at_some_has_the_most_rows(groups):
    def busiest(split, rows):
        counts = list(map(len, split(torch.arange(rows), groups)))
        assert sum(map(bool, counts)) == (1 if split is one_busy_rank else min(rows, groups))
        return counts.index(max(counts))

    assert {busiest(one_busy_rank, rows) for rows in range(1, groups + 1)} == set(range(groups))
    assert {busiest(uneven_shares, rows) for rows in range(1, 100)} == set(range(groups))


@given(st.integers(1, 50), st.integers(1, 8))
def test_the_chunks_of_a_sequence_are_joined_without_their_filling(tokens, ranks):
    chunks = torch.arange(-(-tokens // ranks) * ranks).chunk(ranks)
    copies = joined_chunks([{"topk_ids": chunk} for chunk in chunks], tokens)
    assert [copy["topk_ids"].tolist() for copy in copies] == [list(range(tokens))] * ranks
