"""A server's layer whose kernel routes by itself, played by transformers' DeepSeek-V3 block in bf16."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from moecheck.auditor.audit import audit
from moecheck.auditor.report import AuditOptions
from moecheck.auditor.stored import CheckpointLayer
from moecheck.engines.model_files import ModelFiles
from moecheck.engines.server.agent.description import LayerFacts
from moecheck.engines.server.agent.layer import ServedLayer

LAYER, CPU = 2, torch.device("cpu")
FACTS = LayerFacts(
    number=LAYER,
    kernels=[(1, "Monolithic")],
    weights=None,
    activations=None,
    takes_logits=True,
    shards=1,
    experts_are_reduced=True,
    block_is_reduced=True,
)


class OneRank:
    """In the place of `Ranks`. The logits are fp32 in calls of up to `exact_tokens`, and bf16 beyond."""

    paused = nullcontext

    def __init__(self, folder, exact_tokens):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).float()
        self._config, self._block, self._exact_tokens = model.config, model.model.layers[LAYER].mlp, exact_tokens

    def of_layer(self, _):
        return [SimpleNamespace(description=SimpleNamespace(max_tokens=300, has_graphs=False))]

    def ask(self, _, operation, tensors=None, device=None, layer=None):
        return [({}, getattr(self, operation)(**tensors or {}))]

    def recorded(self):
        return {}

    def router(self, hidden_states):
        logits = F.linear(hidden_states.float(), self._block.gate.weight)
        return {"router_logits": logits if len(logits) <= self._exact_tokens else logits.bfloat16()}

    def experts(self, hidden_states, router_logits):
        config, scores = self._config, router_logits.float().sigmoid()
        biased = (scores + self._block.gate.e_score_correction_bias).unflatten(1, (config.n_group, -1))
        dropped = biased.topk(2).values.sum(dim=2).topk(config.n_group - config.topk_group, largest=False).indices
        biased[torch.arange(len(scores))[:, None], dropped] = -torch.inf
        ids = biased.flatten(1).topk(config.num_experts_per_tok).indices
        weights = config.routed_scaling_factor * F.normalize(scores.gather(1, ids), p=1, dim=1)
        return {"output": self._block.experts(hidden_states.float(), ids, weights).bfloat16()}

    def block(self, hidden_states):
        routed = self.experts(hidden_states, **self.router(hidden_states))["output"]
        return {"output": (routed + self._block.shared_experts(hidden_states.float())).bfloat16()}


@pytest.mark.slow
@pytest.mark.parametrize("exact_tokens", [0, 16, 300])
def test_logits_that_are_fp32_only_in_small_calls_are_judged_as_bf16(model, exact_tokens):
    folder = model("deepseek_v3", n_routed_experts=128, num_experts_per_tok=8)
    (experts,) = (each for each in ModelFiles(str(folder), None).checkpoint()[1] if each.number == LAYER)
    layer = ServedLayer(OneRank(folder, exact_tokens), FACTS, CheckpointLayer(experts, torch.bfloat16, CPU), 2**29)
    report = audit([layer], AuditOptions(), lambda _: None)
    assert not report.deviations and "shared expert" in report.coverage.parts
    assert any("logits in bf16" in note for note in report.notes) == (exact_tokens < 300)
