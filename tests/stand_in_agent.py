"""An agent for the stand-in server, as a vendor would write one for its own engine: on the server that moecheck brings.

AGENT in the environment says how it behaves. With several ranks, each is a process with its share of the experts.
"""

import multiprocessing
import os
import signal
import socket
import sys
import time
from importlib.metadata import entry_points

import torch
import torch.distributed as dist
import torch.nn.functional as F
from moecheck_agent import model, server, session

AGENT = os.environ["AGENT"]
MAX_TOKENS, HANDOVER = 600, 77


class Experts:
    def __init__(self, weights, prefix, owned):
        names = ("w1", "w3", "w2")
        self.matrices = {e: [torch.tensor(weights[f"{prefix}.{e}.{name}.weight"]) for name in names] for e in owned}

    def __call__(self, call):
        rows, output = call["hidden_states"], torch.zeros_like(call["hidden_states"])
        for expert, (gate, up, down) in self.matrices.items():
            tokens, slots = (call["topk_ids"] == expert).nonzero(as_tuple=True)
            part = (F.silu(rows[tokens] @ gate.T) * (rows[tokens] @ up.T)) @ down.T
            output.index_add_(0, tokens, part * call["topk_weights"][tokens, slots, None])
        return output


class Layer(model.Layer):
    def __init__(self, network, number, rank, ranks):
        block, self._ranks = f"model.layers.{number}.block_sparse_moe", ranks
        self._gate = torch.tensor(network.weights[f"{block}.gate.weight"])
        self._experts = Experts(network.weights, f"{block}.experts", range(rank, len(self._gate), ranks))
        self._top_k = network.config["num_experts_per_tok"]
        self._device_kernel = "plain_gemm" if AGENT == "falls back on a rank" and rank else "tiled_moe_gemm"
        has_plugin = AGENT == "of a plugin" or (AGENT == "has a plugin on a rank" and rank)
        self._facts = model.LayerFacts(
            number=number,
            kernels=[(1, "TritonExperts"), (HANDOVER, "CutlassExpertsFp8")],
            distribution="vendors-plugin" if has_plugin else None,
            weights={"quantizes at load": "int3"}.get(AGENT),
            activations=None,
            takes_logits=False,
            shards=1,
            experts_are_reduced=False,
            block_is_reduced=True,
        )

    @property
    def facts(self):
        return self._facts

    def held_experts(self):
        return list(self._experts.matrices)

    def run_experts(self, call):
        with torch.profiler.record_function(self._device_kernel):
            output, tokens = self._experts(call), len(call["hidden_states"])
        if self.facts.number == 1 and tokens == HANDOVER:
            return self._at_handover(output)
        return output

    def _at_handover(self, output):
        if AGENT == "dies":
            os._exit(1)
        if AGENT == "is killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if AGENT == "hangs":
            time.sleep(600)
        if AGENT == "raises":
            raise RuntimeError("no such tile")
        return {"wrong at the handover": output * 1.01, "loses a row": output[1:]}.get(AGENT, output)

    def kernel(self, call):
        return self.run_experts(call)

    def run_block(self, hidden_states):
        top_logits, topk_ids = (hidden_states @ self._gate.T).topk(self._top_k)
        call = {"hidden_states": hidden_states, "topk_ids": topk_ids.int(), "topk_weights": top_logits.softmax(dim=1)}
        output = self.kernel(call)
        if self._ranks > 1:
            for _ in range(2 if AGENT == "reduces twice" else 1):
                dist.all_reduce(output)
        return output

    def intercepted(self, interceptor):
        return model.patched(self, "kernel", lambda call: interceptor(call, lambda: self.run_experts(call)))

    def output_factors(self, expert):
        down = [matrices[2] for owned, matrices in self._experts.matrices.items() if owned == expert]
        return [matrix.clone() for matrix in down] if AGENT == "has copies of its weights" else down


class Worker:
    def __init__(self, network, rank, ranks, meeting_place):
        if AGENT == "on two nodes":  # with the store that real servers have, and its limit on a value's size
            listener = None if rank else os.dup(meeting_place.fileno())
            store = dist.TCPStore(*meeting_place.getsockname(), ranks, rank == 0, master_listen_fd=listener)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
        elif ranks > 1:
            dist.init_process_group("gloo", f"file://{meeting_place}", rank=rank, world_size=ranks)
        self._ranks, self._width = ranks, network.config["hidden_size"]
        self.layers = [Layer(network, number, rank, ranks) for number in range(network.config["num_hidden_layers"])]

    def step(self, number, rows):
        parts = torch.tensor(rows).split(MAX_TOKENS)
        return torch.cat([self.layers[number].run_block(part) for part in parts]).numpy()

    def model(self):
        if AGENT == "unsupported":
            raise model.Unsupported("has --moe-dp-size")
        layers = {"finds no layers": [], "misses a layer": self.layers[:-1]}.get(AGENT, self.layers)
        ranks = self._ranks + (AGENT == "has a rank elsewhere")
        return model.Model(
            layers, torch.device("cpu"), torch.float32, self._width, model.Layout(ranks), MAX_TOKENS, True, "vllm"
        )


def load(network, ranks):
    """Takes the place of the network's MoE blocks."""
    (plugin,) = entry_points(group="vllm.general_plugins")
    if AGENT == "moecheck's own":
        plugin.load()()
        return
    session.PROTOCOL += AGENT == "of a later protocol"
    meeting_place = socket.create_server(("127.0.0.1", 0)) if AGENT == "on two nodes" else server.FOLDER / "ranks"

    def start(rank):
        with server.loading():
            server.start(Worker.model).guard_step(Worker, "step")
        return Worker(network, rank, ranks, meeting_place)

    def follow(rank, pipe):
        if AGENT == "on two nodes":
            server.FOLDER /= "node"
            server.FOLDER.mkdir(mode=0o700)
        worker = start(rank)
        while True:
            worker.step(*pipe.recv())

    pipes = [multiprocessing.Pipe() for _ in range(1, ranks)]
    for rank, (_, pipe) in enumerate(pipes, 1):
        multiprocessing.get_context("fork").Process(target=follow, args=(rank, pipe), daemon=True).start()
    leader = start(0)

    def moe(rows, layer):
        step = int(layer.rpartition(".")[2]), rows
        for pipe, _ in pipes:
            pipe.send(step)
        return leader.step(*step)

    network.moe = moe
    assert "moecheck" not in sys.modules
