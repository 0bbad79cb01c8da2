"""Kinds of layer that only real servers have, played by transformers' DeepSeek-V3 block in bf16."""

import shutil
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from moecheck.agent_client.description import Description, LayerFacts
from moecheck.agent_client.layer import ServedLayer
from moecheck.agent_client.transport import Rank, Refusal
from moecheck.auditor.audit import audit
from moecheck.auditor.report import AuditOptions
from moecheck.auditor.stored import CheckpointLayer
from moecheck.causes import Cause
from moecheck.engines.model_files import ModelFiles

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
WITH_IDS = FACTS.model_copy(update={"takes_logits": False})
WITH_CHOICE = FACTS.model_copy(update={"shows_choice": True})


def rank_of(number):
    description = Description(dtype="bfloat16", gpu=None, ranks=1, max_tokens=300, has_graphs=False, layers=[FACTS])
    return Rank(None, description, number)


class OneRank:
    """In the place of `Ranks`. The logits are fp32 in calls of up to `exact_tokens`, and bf16 beyond."""

    paused = nullcontext

    def __init__(self, folder, exact_tokens):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).float()
        self._config, self._block, self._exact_tokens = model.config, model.model.layers[LAYER].mlp, exact_tokens

    def of_layer(self, _):
        return [rank_of(0)]

    def ask(self, ranks, operation, layer):
        return [({"held": list(range(self._config.n_routed_experts)), "physical_ids": None}, {})] * len(ranks)

    def ask_each(self, calls, operation, *_):
        return [({}, getattr(self, operation)(**next(iter(calls.values()))))]

    def router(self, hidden_states):
        logits = F.linear(hidden_states.float(), self._block.gate.weight)
        return {"router_logits": logits if len(logits) <= self._exact_tokens else logits.bfloat16()}

    def route(self, router_logits):
        config, scores = self._config, router_logits.float().sigmoid()
        biased = (scores + self._block.gate.e_score_correction_bias).unflatten(1, (config.n_group, -1))
        dropped = biased.topk(2).values.sum(dim=2).topk(config.n_group - config.topk_group, largest=False).indices
        biased[torch.arange(len(scores))[:, None], dropped] = -torch.inf
        ids = biased.flatten(1).topk(config.num_experts_per_tok).indices
        weights = F.normalize(scores.gather(1, ids), p=1, dim=1) if config.norm_topk_prob else scores.gather(1, ids)
        return ids, config.routed_scaling_factor * weights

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
        return [rank_of(0), rank_of(1)]

    def ask_each(self, calls, operation, *others):
        assert len(calls) == 2
        self.asked[operation] += 1
        (reply,) = super().ask_each(calls, operation, *others)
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


class Mistaken(OneRank):
    """`bias` and `logits` change what the routing reads, and `changes` its settings."""

    def __init__(self, folder, exact_tokens=300, bias=lambda bias: bias, logits=lambda logits: logits, **changes):
        super().__init__(folder, exact_tokens)
        self._block.gate.e_score_correction_bias = bias(self._block.gate.e_score_correction_bias).float()
        self._config.update(changes)
        self._logits = logits

    def route(self, router_logits):
        return super().route(self._logits(router_logits))

    choice = ShowingChoice.choice


class WithOwnRouter(Mistaken):
    """The kernel takes ids and weights."""

    def router(self, hidden_states):
        return dict(zip(("topk_ids", "topk_weights"), self.route(**super().router(hidden_states)), strict=True))

    def experts(self, hidden_states, topk_ids, topk_weights):
        return {"output": self._block.experts(hidden_states.float(), topk_ids.long(), topk_weights).bfloat16()}

    def block(self, hidden_states):
        routed = self.experts(hidden_states, **self.router(hidden_states))["output"]
        return {"output": (routed + self._block.shared_experts(hidden_states.float())).bfloat16()}


@pytest.fixture
def with_bias(folder, tmp_path):
    """GLM-5's is near 7, where bf16 has steps of 0.03."""

    def save(mean, dtype=torch.float32):
        copy = shutil.copytree(folder, tmp_path / "model")
        tensors = load_file(copy / "model.safetensors")
        tensors |= {name: (mean + bias).to(dtype) for name, bias in tensors.items() if "correction_bias" in name}
        save_file(tensors, copy / "model.safetensors", {"format": "pt"})
        return copy

    return save


@pytest.fixture
def folder(model):
    return model("deepseek_v3", n_routed_experts=128, num_experts_per_tok=8)


def audited(folder, rank, facts):
    files = ModelFiles(str(folder), None)
    (experts,) = (each for each in files.checkpoint()[1] if each.number == LAYER)
    layer = ServedLayer(rank, facts, LAYER, CheckpointLayer(experts, files.spec, torch.bfloat16, CPU), 2**29)
    return audit([layer], AuditOptions())


@pytest.mark.slow
@pytest.mark.parametrize("exact_tokens", [0, 16, 300])
def test_logits_that_are_fp32_only_in_small_calls_are_judged_as_bf16(folder, exact_tokens):
    report = audited(folder, OneRank(folder, exact_tokens), FACTS)
    assert not report.deviations and "shared expert" in report.coverage.parts
    assert any("logits in bf16" in note for note in report.notes) == (exact_tokens < 300)


@pytest.mark.slow
@pytest.mark.parametrize(("shared_weight", "causes"), [(1.0, []), (0.4, [Cause.SHARED_EXPERT])])
def test_a_shared_expert_in_a_slot_of_its_own_is_judged_as_the_blocks(folder, shared_weight, causes):
    report = audited(folder, WithSharedSlot(folder, shared_weight), WITH_IDS)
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
    assert not report.deviations and any("did not write out" in gap.reason for gap in report.gaps)


EACH_WAY_TO_ROUTE = pytest.mark.parametrize(
    ("kind", "facts"),
    [(Mistaken, FACTS), (Mistaken, WITH_CHOICE), (WithOwnRouter, WITH_IDS)],
    ids=["unseen", "seen", "own"],
)


@pytest.mark.slow
@EACH_WAY_TO_ROUTE
@pytest.mark.parametrize(("mean", "exact_tokens"), [(0, 300), (7, 300), (7, 0)])
def test_a_bias_in_bf16_is_named_and_the_logits_are_not_blamed(with_bias, kind, facts, mean, exact_tokens):
    folder = with_bias(mean)
    assert not audited(folder, kind(folder, exact_tokens), facts).deviations
    report = audited(folder, kind(folder, exact_tokens, bias=torch.Tensor.bfloat16), facts)
    (deviation,) = report.deviations
    assert deviation.cause == Cause.ROUTER_LOW_PRECISION and "bias is rounded to bf16" in deviation.detail
    assert any("logits in bf16" in note for note in report.notes) == (exact_tokens < 300)


@pytest.mark.slow
def test_a_small_bias_in_bf16_shows_in_a_kernel_whose_logits_are_bf16_too(folder):
    (deviation,) = audited(folder, Mistaken(folder, exact_tokens=0, bias=torch.Tensor.bfloat16), FACTS).deviations
    assert "bias is rounded to bf16" in deviation.detail


@pytest.mark.slow
@EACH_WAY_TO_ROUTE
def test_a_bias_that_is_stored_in_bf16_may_stay_so(with_bias, kind, facts):
    folder = with_bias(7, torch.bfloat16)
    assert not audited(folder, kind(folder, exact_tokens=0, bias=torch.Tensor.bfloat16), facts).deviations


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "cause", "words"),
    [
        ({"logits": torch.Tensor.bfloat16}, Cause.ROUTER_LOW_PRECISION, "logits are rounded to bf16"),
        ({"bias": torch.zeros_like}, Cause.WRONG_ROUTING, "bias is not added"),
        ({"topk_group": 2}, Cause.WRONG_ROUTING, "from all groups"),
        ({"norm_topk_prob": False}, Cause.WRONG_ROUTING, "not renormalised"),
    ],
)
def test_a_mistake_in_a_kernels_own_routing_is_named_from_its_outputs(with_bias, mistake, cause, words):
    folder = with_bias(7)
    (deviation,) = audited(folder, Mistaken(folder, **mistake), FACTS).deviations
    assert deviation.cause == cause and words in deviation.detail


@pytest.mark.slow
def test_a_factor_is_not_taken_for_weights_that_are_not_renormalised(folder):
    (deviation,) = audited(folder, Mistaken(folder, routed_scaling_factor=2.5 * 0.96), FACTS).deviations
    assert deviation.cause == Cause.SCALED
