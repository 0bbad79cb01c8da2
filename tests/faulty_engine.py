"""A small engine with ranks, a limit and a change of kernel, and one mishap in it. None of it is the oracle's."""

from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from toy_engine import ToyTokenizer

from moecheck.auditor.model import ACTIVATIONS, Activation, Block, Matrix, SharedExpert, StoredLayer
from moecheck.auditor.protocol import LayerSpec, OutOfMemory
from moecheck.auditor.routers import Router
from moecheck.errors import KernelError, NoVerdict
from moecheck.store.ran import Ran

EXPERTS, TOP_K, HIDDEN, WIDTH, ROUTED_SCALE = 8, 2, 48, 32, 2.5
WRONG_EXPERT = 5


@dataclass(frozen=True)
class Mishap:
    part: str  # experts, router, block; or for NaN in the checkpoint, a tensor's name
    kind: str
    size: float = 0.0  # of the error, for the kinds that have one
    layer: int = 0
    rank: int | None = None
    tokens: range = range(1, 10**6)


@dataclass(frozen=True)
class SetUp:
    layers: int = 1
    ranks: int = 1
    dtype: torch.dtype = torch.float32
    max_tokens: int | None = 24
    handover: int | None = None  # in the last layer alone
    mishaps: tuple[Mishap, ...] = ()


class Layer:
    def __init__(self, number, set_up):
        handovers = (set_up.handover,) if set_up.handover and number == set_up.layers - 1 else ()
        self.spec = LayerSpec(
            *(number, EXPERTS, TOP_K, HIDDEN, set_up.dtype, torch.device("cpu")),
            max_tokens=set_up.max_tokens,
            handovers=handovers,
        )
        self._ranks, self._mishaps = set_up.ranks, [each for each in set_up.mishaps if each.layer == number]
        generator = torch.Generator().manual_seed(number)
        shapes = {
            "router": (EXPERTS, HIDDEN),
            "gate_up": (EXPERTS, 2 * WIDTH, HIDDEN),
            "down": (EXPERTS, HIDDEN, WIDTH),
        }
        shapes |= {"shared_gate_up": (2 * WIDTH, HIDDEN), "shared_down": (HIDDEN, WIDTH)}
        self._weights = {
            name: (torch.randn(shape, generator=generator) / shape[-1] ** 0.5).to(set_up.dtype).float()
            for name, shape in shapes.items()
        }
        for mishap in self._mishaps:
            if mishap.kind == "stored":
                self._weights[mishap.part][..., 1, 2] = torch.nan

    @contextmanager
    def opened(self):
        weights, silu = self._weights, Activation(ACTIVATIONS["SiLU"])
        shared = SharedExpert((Matrix(weights["shared_gate_up"]), Matrix(weights["shared_down"])), silu)
        yield StoredLayer(
            lambda expert: (Matrix(weights["gate_up"][expert]), Matrix(weights["down"][expert])),
            silu,
            router=Router(weights["router"], TOP_K),
            block=Block(ROUTED_SCALE, shared),
        )

    def run_experts(self, call):
        copies = [self._experts(call.hidden_states, call.topk_ids, call.topk_weights, rank) for rank in self._all]
        return torch.stack(copies).to(self.spec.dtype)

    def run_router(self, hidden_states):
        return tuple(map(torch.stack, zip(*(self._route(hidden_states, rank) for rank in self._all), strict=True)))

    def run_block(self, hidden_states):
        return torch.stack([self._block(hidden_states, rank) for rank in self._all]).to(self.spec.dtype)

    def real_calls(self):
        return []

    def placement(self):
        return None

    def loaded_experts(self):
        return None

    def kernels(self):
        return ["faulty"]

    def reproduction(self, failing):
        return {}

    @property
    def _all(self):
        return range(self._ranks)

    def _mlp(self, rows, gate_up, down):
        gate, up = (rows.float() @ gate_up.mT).to(self.spec.dtype).chunk(2, dim=-1)
        return (F.silu(gate) * up).float() @ down.mT

    def _experts(self, rows, ids, weights, rank):
        each = self._mlp(rows, self._weights["gate_up"], self._weights["down"])  # [E, T, H]
        for mishap in self._due("experts", rank, len(rows)):
            if mishap.kind == "one expert":
                each[WRONG_EXPERT] *= 1 + mishap.size
        output = (each[ids.long(), torch.arange(len(rows))[:, None]] * weights.float()[:, :, None]).sum(dim=1)
        return self._spoiled("experts", rank, output)

    def _route(self, rows, rank):
        logits, ids = (rows.float() @ self._weights["router"].T).topk(TOP_K + 1)
        if any(each.kind == "misroutes" for each in self._due("router", rank, len(rows))):
            ids[-1, 0] = ids[-1, TOP_K]
        return ids[:, :TOP_K], logits[:, :TOP_K].softmax(dim=1)

    def _block(self, rows, rank):
        routed = ROUTED_SCALE * self._experts(rows, *self._route(rows, rank), rank)
        for mishap in self._due("block", rank, len(rows)):
            if mishap.kind == "routed scale":
                routed *= 1 + mishap.size
        shared = self._mlp(rows, self._weights["shared_gate_up"], self._weights["shared_down"])
        return self._spoiled("block", rank, routed + shared)

    def _due(self, part, rank, tokens):
        return [
            each for each in self._mishaps if each.part == part and each.rank in (None, rank) and tokens in each.tokens
        ]

    def _spoiled(self, part, rank, output):
        for mishap in self._due(part, rank, len(output)):
            if mishap.kind == "raises":
                raise KernelError("raised an error", self.spec.number, len(output))
            if mishap.kind == "out of memory":
                raise OutOfMemory("No memory is left.")
            if mishap.kind == "hangs":
                raise NoVerdict("The engine did not answer.")
            if mishap.kind == "nan":
                output[-1, 3] = torch.nan
            if mishap.kind == "last row":
                output[-1] *= 1 + mishap.size
        return output


class Engine:
    tokenizer, context_length = ToyTokenizer(), 64

    def __init__(self, set_up):
        self._set_up = set_up

    @contextmanager
    def audited_layers(self, request):
        yield [Layer(number, self._set_up) for number in range(self._set_up.layers)]

    def ran(self):
        dtype = str(self._set_up.dtype).removeprefix("torch.")
        return Ran(engine="faulty", model="faulty", dtype=dtype, moe_layers=list(range(self._set_up.layers)))

    def close(self):
        pass


set_up = SetUp()


def open_engine(target):
    return Engine(set_up)
