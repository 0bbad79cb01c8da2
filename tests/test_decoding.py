"""The packed decoder must write what transformers' own `generate` writes."""

import random

import pytest
from marks import slow_cases, slow_except

from moecheck.config.recipe import Sampling
from moecheck.engines.protocol import GenerateRequest
from moecheck.engines.transformers.decoding import cache
from moecheck.engines.transformers.decoding import continuous as packed
from moecheck.engines.transformers.decoding.state import DecodeState


def requests(count, shared=30, **fields):
    draw = random.Random(0)
    prefix = [draw.randrange(1, 2048) for _ in range(shared)]
    prompts = [prefix + [draw.randrange(1, 2048) for _ in range(draw.randint(1, 25))] for _ in range(count)]
    return [GenerateRequest(prompt, draw.randint(1, 30), **fields) for prompt in prompts]


def by_generate(engine, request):
    import torch

    ids = torch.tensor([request.prompt])
    output = engine.model.generate(ids, max_new_tokens=request.max_tokens, do_sample=False, eos_token_id=0)
    return output[0, len(request.prompt) :].tolist()


@pytest.mark.parametrize(
    "architecture", slow_except(["mixtral", "deepseek_v3", "gpt_oss", "lfm2_moe"], packed.PACKABLE)
)
@pytest.mark.parametrize("shared", [30, *slow_cases(0)])
def test_replies_equal_generates(engine, monkeypatch, architecture, shared):
    monkeypatch.setitem(packed.MAX_SLOTS, "cpu", 4)  # so that slots are refilled
    monkeypatch.setitem(packed.PREFILL_TOKENS, "cpu", 20)  # and prompts are fed in pieces
    monkeypatch.setattr(cache, "ROWS_AT_ONCE", 3)
    local, batch = engine(architecture), requests(10, shared)
    steps = []
    replies = dict(local.generate(batch, steps.append))
    assert sum(steps) == sum(request.max_tokens for request in batch)
    assert [replies[index].tokens for index in range(10)] == [by_generate(local, request) for request in batch]


def test_attentions_matrices_keep_their_bias_their_hooks_and_a_forward_of_their_own(engine):
    import torch

    local, batch = engine("qwen2_moe"), requests(3)
    attention = local.model.model.layers[0].self_attn
    torch.nn.init.normal_(attention.v_proj.bias, generator=torch.Generator().manual_seed(0))
    attention.v_proj.register_forward_hook(lambda _, __, output: output.flip(-1))
    attention.o_proj.forward = lambda rows: -rows @ attention.o_proj.weight.T
    replies = dict(local.generate(batch))
    assert [module for module in attention.children() if "forward" in vars(module)] == [attention.o_proj]
    assert [replies[index].tokens for index in range(3)] == [by_generate(local, request) for request in batch]


def test_a_shared_prefix_goes_through_the_experts_once(engine):
    local, rows = engine(), []
    local.model.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, call: rows.append(len(call[0])))
    batch = [GenerateRequest([*range(1, 101), 200 + n], 1) for n in range(20)]
    assert len(list(local.generate(batch))) == 20
    assert sum(rows) == 100 + 20


def test_the_last_prompts_do_not_wait_if_they_fit(engine, monkeypatch):
    monkeypatch.setitem(packed.PREFILL_TOKENS, "cpu", 10)
    local, rows = engine(), []
    local.model.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, call: rows.append(len(call[0])))
    assert len(list(local.generate([GenerateRequest([1, 200 + n], 3) for n in range(32)]))) == 32
    assert rows == [1, 10, 10, 10, 2, 32, 32]


def test_a_fixed_batch_keeps_its_size_when_a_row_ends(engine):
    local, rows = engine(), []
    local.model.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, call: rows.append(len(call[0])))
    replies = local.decode_batch([GenerateRequest([3, 4], length) for length in (1, 5, 2)], top_k=3)
    assert [len(reply.logprobs) for reply in replies] == [1, 5, 2]
    assert rows == [6, 3, 3, 3, 3]


def test_sampling_depends_on_the_seed_and_not_on_the_batch(engine):
    local = engine()
    first, second = (requests(4, sampling=Sampling(temperature=1.0, top_p=0.9, seed=seed)) for seed in (1, 2))
    together = dict(local.generate(first))
    assert all(together[n].tokens == next(local.generate([first[n]]))[1].tokens for n in range(4))
    assert [together[n].tokens for n in range(4)] != [dict(local.generate(second))[n].tokens for n in range(4)]


@pytest.mark.parametrize(
    ("settings", "drawn"),
    [({"top_k": 3}, {0, 1, 2}), ({"top_k": 3, "top_p": 0.7}, {0, 1}), ({"top_k": 99}, {0, 1, 2, 3, 4})],
)
def test_top_k_comes_before_top_p(settings, drawn):
    import torch

    logits = torch.tensor([0.3, 0.25, 0.2, 0.15, 0.1]).log()

    def draw(seed):
        request = GenerateRequest([1], 1, sampling=Sampling(temperature=1, seed=seed, **settings))
        return DecodeState(request, None, frozenset()).advance(logits, 0, True)

    assert set(map(draw, range(200))) == drawn


def test_a_stop_string_counts_only_after_the_reasoning(engine):
    local = engine()

    def reply(**fields):
        return next(local.generate([GenerateRequest([5, 6, 7], 40, **fields)]))[1]

    whole = reply()
    pieces = [local.tokenizer.decode([token]) for token in whole.tokens]
    early, middle, late = [p for p in pieces if p.isascii() and len(p) > 2 and whole.text.count(p) == 1][:3]
    assert reply(stop=(early, late)).text.endswith(early)
    assert reply(stop=(early, late), stop_after=middle).text.endswith(late)


@pytest.mark.parametrize("dtype", ["bfloat16", *slow_cases("float16")])
def test_a_shared_prefix_in_16_bits_changes_few_replies(engine, dtype):
    local, batch = engine(dtype=dtype), [GenerateRequest(request.prompt, 3) for request in requests(20)]
    replies = dict(local.generate(batch))
    assert sum(replies[n].tokens == reply.tokens for n, reply in enumerate(local.decode_batch(batch, 1))) >= 16
