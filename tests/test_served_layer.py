"""Kinds of layer that only real servers have, played by transformers' DeepSeek-V3 block in bf16."""

from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from moecheck.auditor.audit import audit
from moecheck.auditor.report import AuditOptions
from moecheck.auditor.stored import CheckpointLayer
from moecheck.causes import Cause
from moecheck.engines.model_files import ModelFiles
from moecheck.engines.server.agent.description import LayerFacts
from moecheck.engines.server.agent.layer import ServedLayer
from moecheck.engines.server.agent.ranks import Refusal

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
WITH_CHOICE = FACTS.model_copy(update={"shows_choice": True})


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

    def route(self, router_logits):
        config, scores = self._config, router_logits.float().sigmoid()
        biased = (scores + self._block.gate.e_score_correction_bias).unflatten(1, (config.n_group, -1))
        dropped = biased.topk(2).values.sum(dim=2).topk(config.n_group - config.topk_group, largest=False).indices
        biased[torch.arange(len(scores))[:, None], dropped] = -torch.inf
        ids = biased.flatten(1).topk(config.num_experts_per_tok).indices
        return ids, config.routed_scaling_factor * F.normalize(scores.gather(1, ids), p=1, dim=1)

    def experts(self, hidden_states, router_logits):
        return {"output": self._block.experts(hidden_states.float(), *self.route(router_logits)).bfloat16()}

    def block(self, hidden_states):
        routed = self.experts(hidden_states, **self.router(hidden_states))["output"]
        return {"output": (routed + self._block.shared_experts(hidden_states.float())).bfloat16()}


class WithSharedSlot(OneRank):
    """As SGLang fuses it: the shared expert is one more routed expert, in each token's last slot."""

    def __init__(self, folder, shared_weight):
        super().__init__(folder, exact_tokens=300)
        self._shared_weight = shared_weight

    def router(self, hidden_states):
        ids, weights = self.route(**super().router(hidden_states))
        return {
            "topk_ids": F.pad(ids, (0, 1), value=self._config.n_routed_experts),
            "topk_weights": F.pad(weights, (0, 1), value=self._shared_weight),
        }

    def experts(self, hidden_states, topk_ids, topk_weights):
        assert (topk_ids[:, -1] == self._config.n_routed_experts).all()
        rows = hidden_states.float()
        routed = self._block.experts(rows, topk_ids[:, :-1], topk_weights[:, :-1])
        return {"output": (routed + topk_weights[:, -1:] * self._block.shared_experts(rows)).bfloat16()}

    def block(self, hidden_states):
        return self.experts(hidden_states, **self.router(hidden_states))


class ShowingChoice(OneRank):
    """Two ranks whose kernel writes out its experts. `change` is made to the ids of the second."""

    def __init__(self, folder, exact_tokens=300, change=lambda ids: ids):
        super().__init__(folder, exact_tokens)
        self._change, self.asked = change, Counter()

    def of_layer(self, number):
        return 2 * super().of_layer(number)

    def ask(self, ranks, operation, *others, **named):
        assert len(ranks) == 2
        self.asked[operation] += 1
        (reply,) = super().ask(ranks, operation, *others, **named)
        return [reply, ({}, {"topk_ids": self._change(reply[1]["topk_ids"])}) if operation == "choice" else reply]

    def choice(self, hidden_states, router_logits):
        return {"topk_ids": self.route(router_logits)[0].sort().values.short()}


class WideningItsLogits(ShowingChoice):
    def router(self, hidden_states):
        return {"router_logits": super().router(hidden_states)["router_logits"].float()}


class WithNoisyLogits(ShowingChoice):
    """Too little for the block's output to show."""

    def router(self, hidden_states):
        logits = super().router(hidden_states)["router_logits"]
        return {"router_logits": logits * (1 + 0.002 * torch.arange(logits.shape[1]).cos())}


class WritingNothing(ShowingChoice):
    def choice(self, hidden_states, router_logits):
        return {"topk_ids": torch.full((len(hidden_states), 8), -1, dtype=torch.int16)}


class RaisingOnASink(ShowingChoice):
    def choice(self, hidden_states, router_logits):
        raise Refusal("ValueError: capture is not supported", "engine")


@pytest.fixture
def folder(model):
    return model("deepseek_v3", n_routed_experts=128, num_experts_per_tok=8)


def audited(folder, rank, facts):
    (experts,) = (each for each in ModelFiles(str(folder), None).checkpoint()[1] if each.number == LAYER)
    layer = ServedLayer(rank, facts, CheckpointLayer(experts, torch.bfloat16, CPU), 2**29)
    return audit([layer], AuditOptions(), lambda _: None)


@pytest.mark.slow
@pytest.mark.parametrize("exact_tokens", [0, 16, 300])
def test_logits_that_are_fp32_only_in_small_calls_are_judged_as_bf16(folder, exact_tokens):
    report = audited(folder, OneRank(folder, exact_tokens), FACTS)
    assert not report.deviations and "shared expert" in report.coverage.parts
    assert any("logits in bf16" in note for note in report.notes) == (exact_tokens < 300)


@pytest.mark.slow
@pytest.mark.parametrize(("shared_weight", "causes"), [(1.0, []), (0.4, [Cause.SHARED_EXPERT])])
def test_a_shared_expert_in_a_slot_of_its_own_is_judged_as_the_blocks(folder, shared_weight, causes):
    report = audited(folder, WithSharedSlot(folder, shared_weight), FACTS.model_copy(update={"takes_logits": False}))
    assert [deviation.cause for deviation in report.deviations] == causes
    assert "shared expert" in report.coverage.parts


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "exact_tokens"), [(ShowingChoice, 300), (ShowingChoice, 16), (WideningItsLogits, 0)])
def test_a_kernel_that_shows_the_right_experts_passes_in_a_few_calls(folder, kind, exact_tokens):
    ranks = kind(folder, exact_tokens)
    report = audited(folder, ranks, WITH_CHOICE)
    assert not report.deviations and ranks.asked["choice"] == 6
    assert any("logits in bf16" in note for note in report.notes) == (exact_tokens < 300)


@pytest.mark.slow
def test_logits_that_are_slightly_off_show_in_the_kernels_choice(folder):
    (deviation,) = audited(folder, WithNoisyLogits(folder), WITH_CHOICE).deviations
    assert deviation.source == "router" and "go to other experts" in deviation.detail


@pytest.mark.slow
def test_every_ranks_choice_is_judged(folder):
    (deviation,) = audited(folder, ShowingChoice(folder, change=lambda ids: ids ^ 1), WITH_CHOICE).deviations
    assert (deviation.source, deviation.cause) == ("router", Cause.WRONG_ROUTING)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [WritingNothing, RaisingOnASink])
def test_a_kernel_that_keeps_its_choice_to_itself_is_judged_by_its_outputs(folder, kind):
    report = audited(folder, kind(folder), WITH_CHOICE)
    assert not report.deviations and any("did not write out" in note for note in report.notes)
