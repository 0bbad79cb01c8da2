"""An engine with nothing of transformers, as a vendor might write one: it takes logits, repacks, and works in place.

It shares no code with the oracle. Its "checkpoint" is a dict of seeded tensors with a few outlier channels.
"""

from contextlib import contextmanager

import torch
import torch.nn.functional as F

from moecheck.auditor.model import ACTIVATIONS, Activation, Block, Matrix, SharedExpert, StoredLayer
from moecheck.auditor.protocol import LayerSpec
from moecheck.auditor.routers import Router
from moecheck.store.ran import Ran

EXPERTS, GROUPS, TOP_GROUPS, TOP_K, HIDDEN, WIDTH, SCALE = 128, 4, 2, 4, 64, 32, 2.5
LAYERS = (1, 2)


def checkpoint(seed):
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator) / shape[-1] ** 0.5

    tensors = {
        "router": normal(EXPERTS, HIDDEN),
        "bias": normal(EXPERTS) / 2,
        "gate_up": normal(EXPERTS + 1, 2 * WIDTH, HIDDEN),  # the last is the shared expert
        "down": normal(EXPERTS + 1, HIDDEN, WIDTH),
    }
    tensors["down"][:, [3, 40]] *= 100
    return tensors


class ToyLayer:
    def __init__(self, number):
        self.spec = LayerSpec(
            number, EXPERTS, TOP_K, HIDDEN, torch.float32, torch.device("cpu"), takes_logits=True, inplace=True
        )
        self._stored, loaded = checkpoint(number), checkpoint(number)
        gate, up = loaded["gate_up"].chunk(2, dim=1)
        self._first, self._second = torch.cat([up, gate], dim=1).mT.contiguous(), loaded["down"].mT.contiguous()
        self._router, self._bias = loaded["router"], loaded["bias"]

    @contextmanager
    def opened(self):
        stored, silu = self._stored, Activation(ACTIVATIONS["SiLU"])

        def read(expert):
            return Matrix(stored["gate_up"][expert]), Matrix(stored["down"][expert])

        groups = {"groups": GROUPS, "top_groups": TOP_GROUPS}
        router = Router(stored["router"], TOP_K, "sigmoid", bias=stored["bias"], scale=SCALE, **groups)
        yield StoredLayer(read, silu, router=router, block=Block(shared=SharedExpert(read(EXPERTS), silu)))

    def run_experts(self, call):
        return self._fused(call.hidden_states, call.router_logits)

    def run_router(self, hidden_states):
        return None

    def run_block(self, hidden_states):
        shared = self._expert(EXPERTS, hidden_states)
        return self._fused(hidden_states, hidden_states @ self._router.T) + shared

    def real_calls(self):
        return []

    def placement(self):
        return None

    def loaded_experts(self):
        return None

    def kernels(self):
        return ["toy"]

    def reproduction(self, failing):
        return {}

    def _fused(self, hidden_states, logits):
        scores = logits.sigmoid()
        biased = (scores + self._bias).view(len(logits), GROUPS, -1)
        dropped = biased.topk(2).values.sum(dim=2).topk(GROUPS - TOP_GROUPS, largest=False).indices
        biased[torch.arange(len(logits))[:, None], dropped] = -torch.inf
        ids = biased.flatten(1).topk(TOP_K).indices
        weights = SCALE * F.normalize(scores.gather(1, ids), p=1, dim=1)
        output = torch.zeros_like(hidden_states)
        for expert in ids.unique().tolist():
            rows, slots = torch.where(ids == expert)
            output[rows] += self._expert(expert, hidden_states[rows]) * weights[rows, slots, None]
        return hidden_states.copy_(output)

    def _expert(self, expert, rows):
        up, gate = (rows @ self._first[expert]).chunk(2, dim=1)
        return (F.silu(gate) * up) @ self._second[expert]


class ToyTokenizer:
    has_chat_template = False

    def encode(self, text, add_special_tokens=True):
        return list(text.encode())


class ToyEngine:
    tokenizer, context_length = ToyTokenizer(), 64

    @contextmanager
    def audited_layers(self, request):
        yield [ToyLayer(number) for number in request.layers or LAYERS]

    def ran(self):
        return Ran(engine="toy", model="toy", dtype="float32", moe_layers=list(LAYERS), experts=EXPERTS)

    def close(self):
        pass


def open_engine(target):
    return ToyEngine()
