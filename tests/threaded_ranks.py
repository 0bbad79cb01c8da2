"""A tiny Mixtral's MoE blocks, laid out as in a deployed server. Each rank is a thread, with moecheck's own agent.

They run in a test's process, or else in the stand-in server, which has the fields of a `Deployment` in DEPLOYMENT.
"""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.nn.functional as F

if "DEPLOYMENT" in os.environ:
    from moecheck_agent import environment, model, placement, server
else:
    from moecheck.agents import environment, model, placement, server

FACTOR, FAULTY_EXPERT, MAX_TOKENS = 1.03, 5, 600
RAISING_SIZE = 3
SECONDS_FOR_A_COLLECTIVE = 60


@dataclass(frozen=True)
class Deployment:
    name: str = "first"  # replicas are counted in the order of these
    data_ranks: int = 1
    tp: int = 1  # the ranks of one data rank
    has_shards: bool = False  # or else each rank has whole experts
    is_sequence_parallel: bool = False
    marks_padding: bool = False
    redundant: tuple[int, ...] = ()  # the experts that have a further replica, on the last rank
    rebalance_interval: int | None = None
    drafter: str | None = None  # its block's name in the checkpoint
    fault: str = ""
    faulty_rank: int | None = 1  # None: all
    faulty_layer: int = 1

    @property
    def ranks(self):
        return self.data_ranks * self.tp


class Group:
    def __init__(self, size):
        self._barrier, self._parts = threading.Barrier(size, timeout=SECONDS_FOR_A_COLLECTIVE), [None] * size

    def gather(self, rank, part):
        self._parts[rank] = part
        self._barrier.wait()
        parts = list(self._parts)
        self._barrier.wait()
        return parts


class Layer(model.Layer):
    def __init__(self, network, block, number, rank, plan, group):
        self._weights, self._block, self._rank, self._plan, self._group = network.weights, block, rank, plan, group
        self._gate = torch.tensor(network.weights[f"{block}.gate.weight"])
        self._top_k, self._row_counts = network.config["num_experts_per_tok"], []
        self._layers_fault = plan.fault if number == plan.faulty_layer else ""
        self._fault = self._layers_fault if plan.faulty_rank in (rank, None) else ""
        self._exchanges_rows = plan.data_ranks > 1 or plan.is_sequence_parallel
        self._place([*range(len(self._gate)), *plan.redundant])
        if self._fault == "expert":
            self._scale(FAULTY_EXPERT)
        if self._fault == "every expert":
            for physical_id in self._matrices:
                self._scale(physical_id)
        if self._fault == "last replica":
            self._scale(len(self._experts) - 1)
        if self._fault == "stale slot":
            self._matrices[max(self._matrices)] = self._read(0)
        if self._fault == "router":
            self._gate = self._gate.roll(1, dims=0)
        is_drafter = number >= network.config["num_hidden_layers"]
        self._facts = model.LayerFacts(
            number=number,
            kernels=[(1, "CPUUnquantizedExperts" if is_drafter else "TritonExperts")],
            weights=None,
            activations=None,
            takes_logits=False,
            shards=plan.ranks if plan.has_shards else 1,
            shard=rank if plan.has_shards else 0,
            experts_are_reduced=self._exchanges_rows,
            block_is_reduced=True,
            is_sequence_parallel=plan.is_sequence_parallel,
            marks_padding=plan.marks_padding,
            is_drafter=is_drafter,
        )

    @property
    def facts(self):
        return self._facts

    def in_context(self, row_counts, work):
        self._row_counts = row_counts
        return super().in_context(row_counts, work)

    def held_experts(self):
        return list(self._matrices)

    def physical_ids(self):
        return placement.physical_ids_of(torch.tensor(self._experts)) if self._plan.redundant else None

    def output_factors(self, physical_id):
        return [self._matrices[physical_id][2]] if physical_id in self._matrices else []

    def intercepted(self, interceptor):
        return model.patched(self, "kernel", lambda call: interceptor(call, lambda: self._exchanging(call)))

    def run_experts(self, call):
        tokens = self._checked_count(call["hidden_states"])
        return self._all_chunks(self._exchanging({name: self._own_chunk(part) for name, part in call.items()}), tokens)

    def run_block(self, hidden_states):
        tokens, rows = self._checked_count(hidden_states), self._own_chunk(hidden_states)
        top_logits, topk_ids = (rows @ self._gate.T).topk(self._top_k)
        if (table := self.physical_ids()) is not None:
            topk_ids = placement.to_physical(topk_ids, table, replica=0)
        call = {"hidden_states": rows, "topk_ids": topk_ids.int(), "topk_weights": top_logits.softmax(dim=1)}
        output = self._all_chunks(self.kernel(call), tokens)
        if not self._exchanges_rows:
            output = sum(self._group.gather(self._rank, output))
        return output * FACTOR if self._fault == "block" else output

    def kernel(self, call):
        return self._exchanging(call)

    def rebalance(self):
        if self._plan.fault == "never rebalances":
            return
        self._place(self._experts[::-1])
        if self._fault == "moved expert":
            self._scale(max(self._matrices))

    def _place(self, experts):
        """`experts` has the one that each physical expert is."""
        self._experts, self._matrices, ranks = experts, {}, self._plan.ranks
        for physical_id, expert in enumerate(experts):
            gate, up, down = self._read(expert)
            if self._plan.has_shards:
                gate, up, down = (part.chunk(ranks, dim)[self._rank] for part, dim in ((gate, 0), (up, 0), (down, 1)))
            if self._plan.has_shards or physical_id * ranks // len(experts) == self._rank:
                self._matrices[physical_id] = gate, up, down

    def _read(self, expert):
        names = (f"{self._block}.experts.{expert}.{name}.weight" for name in ("w1", "w3", "w2"))
        return [torch.tensor(self._weights[name]) for name in names]

    def _scale(self, physical_id):
        self._matrices[physical_id][2].mul_(FACTOR)

    def _checked_count(self, rows):
        assert len(self._row_counts) == self._plan.data_ranks
        assert self._row_counts[self._rank // self._plan.tp] == len(rows)
        return len(rows)

    def _own_chunk(self, rows):
        if not self._plan.is_sequence_parallel:
            return rows
        size = -(-len(rows) // self._plan.tp)
        return rows[(torch.arange(size) + size * (self._rank % self._plan.tp)).clamp(max=len(rows) - 1)]

    def _all_chunks(self, chunk, tokens):
        if not self._plan.is_sequence_parallel:
            return chunk
        first = self._rank - self._rank % self._plan.tp
        return torch.cat(self._group.gather(self._rank, chunk)[first : first + self._plan.tp])[:tokens]

    def _exchanging(self, call):
        if not self._exchanges_rows:
            return self._own_part(call)
        if self._fault == "raises" and len(call["hidden_states"]) == RAISING_SIZE:
            raise RuntimeError("no such tile")
        calls = self._group.gather(self._rank, call)
        parts = self._group.gather(self._rank, [self._own_part(each) for each in calls])
        output = sum(of_rank[self._rank] for of_rank in parts)
        has_idle_rank = any((each["topk_ids"] < 0).all() for each in calls)
        is_uneven = 1 < min(self._row_counts) < max(self._row_counts)
        is_wrong = {"idle rank": has_idle_rank, "uneven rows": is_uneven}.get(self._layers_fault)
        return output * FACTOR if is_wrong else output

    def _own_part(self, call):
        rows, topk_ids, output = call["hidden_states"], call["topk_ids"], torch.zeros_like(call["hidden_states"])
        assert rows.isfinite().all()  # not even in padding, which such an engine fills with earlier rows
        for slot, (physical_id, (gate, up, down)) in enumerate(self._matrices.items()):
            tokens, slots = (topk_ids == (slot if self._fault == "expert map" else physical_id)).nonzero(as_tuple=True)
            part = (F.silu(rows[tokens] @ gate.T) * (rows[tokens] @ up.T)) @ down.T
            output.index_add_(0, tokens, part * call["topk_weights"][tokens, slots, None])
        if self._fault == "padding" and (topk_ids < 0).any():
            output[0] = 0
        return output


class Replica:
    def __init__(self, network, plan, folder, layer_class=Layer):
        self.plan, self.group, self._turns = plan, Group(plan.ranks), count()
        self._width = network.config["hidden_size"]
        blocks = [f"model.layers.{number}.block_sparse_moe" for number in range(network.config["num_hidden_layers"])]
        blocks += filter(None, [plan.drafter])
        self.layers = [
            [layer_class(network, block, number, rank, plan, self.group) for number, block in enumerate(blocks)]
            for rank in range(plan.ranks)
        ]
        self.agents = [server.AgentServer(self._model) for _ in range(plan.ranks)]
        self.engines = [ThreadPoolExecutor(1) for _ in range(plan.ranks)]
        for rank, agent in enumerate(self.agents):
            relay = SimpleNamespace(rank=rank, replica_id=lambda: plan.name)
            with patch.multiple(server, FOLDER=folder, Relay=lambda _, relay=relay: relay):
                agent.open(rank)

    def step(self, number, rows):
        """The data ranks take turns, and the others are idle."""
        turn = next(self._turns)
        busy = turn % self.plan.data_ranks
        shares = [rows if data_rank == busy else rows[:1] for data_rank in range(self.plan.data_ranks)]

        def on_rank(rank):
            layer, data_rank = self.layers[rank][number], rank // self.plan.tp
            with self.agents[rank].step(rank, is_dummy=data_rank != busy):
                output = layer.in_context(list(map(len, shares)), lambda: layer.run_block(shares[data_rank]))
                if turn == self.plan.rebalance_interval:
                    for each in self.layers[rank]:
                        each.rebalance()
                return output

        started = [engine.submit(on_rank, rank) for rank, engine in enumerate(self.engines)]
        return [future.result() for future in started][busy * self.plan.tp]

    def _model(self, rank):
        layout = model.Layout(self.plan.ranks, rank // self.plan.tp, rebalance_interval=self.plan.rebalance_interval)
        return model.Model(
            self.layers[rank], torch.device("cpu"), torch.float32, self._width, layout, MAX_TOKENS, False
        )


def load(network):
    """Takes the place of the network's MoE blocks."""
    server.start(None)
    environment.profiled = lambda *_: nullcontext()  # a process can have only one profiler
    replica = Replica(network, Deployment(**json.loads(os.environ["DEPLOYMENT"])), server.FOLDER)

    def moe(rows, layer):
        parts = torch.tensor(rows).split(MAX_TOKENS)
        return torch.cat([replica.step(int(layer.rpartition(".")[2]), part) for part in parts]).numpy()

    network.moe = moe
