"""Margins and the temperature's score, on tokens that transformers' own sampler draws."""

import random

import numpy as np
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from moecheck.compare.draws import Draw, margins, temperature_score
from moecheck.compare.likelihood import ALLOWANCES, temperature_bound
from moecheck.engines.protocol import Logprobs

VOCABULARY = 256
TIE = ALLOWANCES["float32"].tie


def random_logits(positions, seed):
    """From flat to peaked, with a few tokens that are likely everywhere, so that penalties have work to do."""
    generator = torch.manual_seed(seed)
    shape = 0.6 * torch.randn(VOCABULARY, generator=generator) + torch.randn(positions, VOCABULARY, generator=generator)
    return shape * (0.5 + 4 * torch.rand(positions, 1, generator=generator))


def chances(logits, draw):
    warpers = [TemperatureLogitsWarper(draw.temperature), TopKLogitsWarper(draw.top_k or VOCABULARY)]
    for warper in [*warpers, TopPLogitsWarper(draw.top_p), MinPLogitsWarper(draw.min_p)]:
        logits = warper(None, logits)
    return logits.softmax(dim=1)


def sampled(logits, draw):
    if not draw.is_penalized:
        return torch.multinomial(chances(logits, draw), 1)[:, 0]
    tokens = torch.zeros(1, 0, dtype=torch.long)
    for row in logits[:, None]:
        counts = tokens[0].bincount(minlength=VOCABULARY)
        row = RepetitionPenaltyLogitsProcessor(draw.repetition_penalty)(tokens, row)
        row = row - draw.frequency_penalty * counts - draw.presence_penalty * (counts > 0)
        token = torch.multinomial(chances(row, draw), 1) if draw.temperature else row.argmax(dim=1, keepdim=True)
        tokens = torch.cat([tokens, token], dim=1)
    return tokens[0]


def scored(logits, tokens, draw):
    """As a server lists them."""
    logprobs = logits.log_softmax(dim=1)
    top = logprobs.topk(draw.list_length)
    return Logprobs(top.indices.numpy(), top.values.numpy(), logprobs.gather(1, tokens[:, None])[:, 0].numpy())


def margins_of(logits, tokens, draw):
    return margins(scored(logits, tokens, draw), draw, VOCABULARY, tokens.tolist())


def random_settings(chance):
    settings = {
        "top_p": chance.uniform(0.1, 1),
        "top_k": chance.choice([1, 2, 10, 15, 20, 50]),
        "min_p": chance.uniform(0, 0.3),
    }
    return {name: value for name, value in settings.items() if chance.random() < 0.5}


def test_tokens_that_a_sampler_draws_have_no_margin_beyond_a_tie():
    """But for the very rare ones, which stay within what a healthy server is allowed."""
    beyond = 0
    for seed in range(60):
        chance, logits = random.Random(seed), random_logits(400, seed)
        draw = Draw(chance.uniform(0.1, 2), **random_settings(chance))
        beyond += (margins_of(logits, sampled(logits, draw), draw) > TIE).sum()
    assert beyond <= ALLOWANCES["float32"].steps[0].rate * 60 * 400 / 4


def test_no_token_that_top_k_top_p_or_min_p_keeps_has_a_margin():
    for seed in range(60):
        chance, logits = random.Random(seed), random_logits(100, seed)
        draw = Draw(chance.uniform(0.1, 2), **random_settings(chance) | {"top_p": chance.uniform(0.1, 0.99)})
        kept = chances(logits, draw)
        last = kept.masked_fill(kept == 0, 2).argmin(dim=1)
        assert margins_of(logits, last, draw).max() < 1e-3, draw


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_penalties_move_no_token_beyond_a_tie(name):
    unexcused = 0
    for seed in range(12):
        chance, logits = random.Random(seed), random_logits(60, seed)
        penalty = chance.uniform(0.8, 1.5) if name == "repetition_penalty" else chance.uniform(-2, 2)
        settings = {"temperature": seed % 2 * chance.uniform(0.3, 1.2), "top_k": 5} | random_settings(chance)
        tokens = sampled(logits, draw := Draw(**settings, **{name: penalty}))
        assert margins_of(logits, tokens, draw).max() <= TIE, draw
        unexcused += (margins_of(logits, tokens, Draw(**settings)) > TIE).sum()
    assert unexcused > 10


@pytest.mark.parametrize(
    ("draw", "expected"),
    [
        (Draw(), [0, 1, 2, 4]),
        (Draw(1.0, top_k=1), [0, 1, 2, 4]),
        (Draw(1.0, top_k=2), [0, 0, 1, 3]),
        (Draw(1.0, min_p=np.exp(-1.5)), [0, 0, 0.5, 2.5]),
        (Draw(0.5, min_p=np.exp(-1.5)), [0, 0.25, 1.25, 3.25]),
        (Draw(1.0), [0, 0, 0, 0]),
    ],
    ids=str,
)
def test_a_margin_is_the_distance_to_the_last_token_in_reach(draw, expected):
    logits = -torch.arange(VOCABULARY).float().expand(4, -1)
    assert margins_of(logits, torch.tensor([0, 1, 2, 4]), draw) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("draw", [Draw(0.7, top_p=0.9), Draw(1.0, top_k=10), Draw(1.0, min_p=0.05), Draw(0.6)], ids=str)
def test_most_tokens_that_are_drawn_blindly_stand_out(draw):
    logits = 4 * torch.randn(500, VOCABULARY, generator=torch.manual_seed(0))
    assert (margins_of(logits, torch.randint(VOCABULARY, [500]), draw) > TIE).mean() > 0.7


def test_a_token_just_past_top_p_stands_out():
    logits = torch.tensor([[0.97, 0.02, *[0.01 / (VOCABULARY - 2)] * (VOCABULARY - 2)]]).log()
    assert margins_of(logits, torch.tensor([1]), Draw(1.0, top_p=0.8))[0] == pytest.approx(np.log(97 / 3 / 4), abs=0.01)


SETTINGS = [Draw(1.0), Draw(0.6), Draw(1.5), Draw(1.0, top_k=10), Draw(0.7, top_p=0.9), Draw(0.9, 0.95, 20, 0.02)]


@pytest.mark.parametrize("draw", SETTINGS, ids=str)
def test_the_temperatures_score_is_centred_and_has_its_stated_variance(draw):
    runs, logits = 200, random_logits(200, seed=0)
    columns = torch.multinomial(chances(logits, draw), runs, replacement=True).T
    scores, variances = np.array([temperature_score(scored(logits, tokens, draw), draw) for tokens in columns]).T
    assert abs(scores.sum()) < 4 * np.sqrt(variances.sum())
    assert 0.6 < scores.var() / variances.mean() < 1.5


@pytest.mark.parametrize("draw", SETTINGS, ids=str)
@pytest.mark.parametrize("factor", [0.8, 1.2])
def test_a_temperature_that_is_off_by_a_fifth_is_found_and_in_its_direction(draw, factor):
    logits = random_logits(1000, seed=1)
    columns = torch.multinomial(chances(factor * logits, draw), 16, replacement=True).T
    score, variance = np.sum([temperature_score(scored(logits, tokens, draw), draw) for tokens in columns], axis=0)
    assert 1 + score / variance == pytest.approx(factor, abs=0.1)
    assert abs(score / variance) > temperature_bound(variance, ALLOWANCES["float32"], alpha=1e-3)


@pytest.mark.parametrize("draw", [Draw(), Draw(1.0, top_k=1), Draw(1.0, presence_penalty=0.5)], ids=repr)
def test_no_temperature_is_estimated_from_greedy_or_penalized_tokens(draw):
    logits = random_logits(20, seed=0)
    assert temperature_score(scored(logits, logits.argmax(dim=1), draw), draw) == (0, 0)


def test_a_request_that_states_nothing_is_sampled_as_the_api_says():
    assert Draw.of({"top_k": -1, "top_p": None, "max_tokens": 4}) == Draw.of({"top_k": 0}) == Draw(temperature=1.0)
