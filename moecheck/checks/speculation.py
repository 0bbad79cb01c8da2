"""speculation: does drafting leave the greedy output alone, and is as much of the draft accepted as before?"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from pydantic import PositiveInt

from moecheck.causes import Cause
from moecheck.checks.collapses import judge_collapses
from moecheck.checks.garble import is_stuck
from moecheck.checks.protocol import JudgeContext
from moecheck.compare import paired
from moecheck.compare.divergence import is_finite, shortfall
from moecheck.compare.limits import Scale
from moecheck.compare.verdict import CheckResult, Finding, SideBySide
from moecheck.config.files import PACKAGE, read_records
from moecheck.config.recipe import Recipe
from moecheck.engines.protocol import (
    Engine,
    GenerateRequest,
    ScoreRequest,
    Served,
    Speculating,
    TakesText,
    Tokens,
    scoring_unsupported_reason,
)
from moecheck.errors import Unsupported
from moecheck.progress import track
from moecheck.store.snapshot import CheckHeader, CheckProtocol, Measurement, digest
from moecheck.store.validation import Stored, require, require_each_once

PROMPT_TOKENS, REPEATED_TOKENS, TOP_K = 40, 8, 10
MAX_TEXTS_SHOWN = 2


class DraftRecord(Stored):
    id: str
    text: str
    tokens: PositiveInt
    steps: PositiveInt
    margin: float = 0.0


class SpeculationPlan:
    def __init__(self, recipe: Recipe, engine: Engine) -> None:
        if isinstance(engine, TakesText):
            raise Unsupported("the OpenAI API does not count accepted drafts")
        # A server may draft without saying so. If it does not, nothing is accepted, and that fails.
        if not isinstance(engine, Speculating) or not (isinstance(engine, Served) or engine.speculates):
            raise Unsupported("nothing is drafted without --speculative")
        self._engine, self._drafter, self._max_tokens = engine, engine, recipe.speculation.max_tokens
        self._prompts = _prompts(engine)
        protocol = CheckProtocol(
            settings={"tokenizer": engine.tokenizer.fingerprint, "max_tokens": self._max_tokens},
            items={id: digest(tokens) for id, tokens in self._prompts.items()},
        )
        gate = {"allowed_drop": recipe.speculation.allowed_drop}
        self.header = CheckHeader(kind="speculation", protocol=protocol, gate=gate)

    def measure(self, into: Measurement) -> Iterator[None]:
        for id, prompt in track("speculation", list(self._prompts.items())):
            speculated = self._drafter.speculate(GenerateRequest(prompt, self._max_tokens))
            generation = speculated.generation
            counts = {"tokens": len(generation.tokens), "steps": speculated.steps}
            into.records.append(
                {"id": id, "text": generation.text, **counts, **self._verify(prompt, generation.tokens)}
            )
        into.header.complete = True
        yield

    def measure_noise(self, measured: Measurement) -> None:
        """A paired test takes its noise from the prompts."""

    def _verify(self, prompt: Tokens, tokens: Tokens) -> dict[str, Any]:
        """By how much, at worst, a token that was let through lies under the greedy one."""
        if scoring_unsupported_reason(self._engine):
            return {}
        (scores,) = self._engine.score([ScoreRequest(prompt + tokens, len(prompt))], TOP_K)
        if not is_finite(scores.logprobs).all():
            return {"finite": False}
        return {"margin": max(shortfall(scores.logprobs, index, token) for index, token in enumerate(tokens))}


def plan(name: str, recipe: Recipe, engine: Engine) -> SpeculationPlan:
    return SpeculationPlan(recipe, engine)


def validate(measurement: Measurement) -> None:
    require(0 <= measurement.header.gate["allowed_drop"] < 1, "its allowed drop is out of range")
    ids = [DraftRecord.model_validate(record).id for record in measurement.records]
    require_each_once(ids, measurement.header.protocol.items)


def judge(name: str, measured: Measurement, context: JudgeContext) -> CheckResult:
    records = measured.records
    length = _acceptance_length(records)
    summary = f"acceptance length {length:.2f} tokens a step on {len(records)} prompts"
    result = CheckResult(name, summary, {"acceptance_length": length, "prompts": len(records)})
    _judge_output(result, records, context)
    _judge_texts(result, measured, context)
    if context.baseline:
        _judge_acceptance(result, measured, context.baseline, context.alpha)
    elif not context.recording:
        result.notes.append("The acceptance length is not gated: no baseline has one.")
    if length <= 1 and not result.findings:
        result.findings.append(
            Finding("No drafted token was accepted: the drafter is off or broken.", Cause.NOTHING_ACCEPTED)
        )
    return result


def _judge_output(result: CheckResult, records: list[dict[str, Any]], context: JudgeContext) -> None:
    if not all(record.get("finite", True) for record in records):
        result.findings.append(Finding("NaN or infinite logprobs in the replies.", Cause.NON_FINITE))
    elif "margin" not in records[0]:
        result.notes.append("This engine cannot score its replies, so it is for golden to say that they are unchanged.")
    else:
        tie, worst = Scale(context.dtype).floor("tie"), max(record["margin"] for record in records)
        result.metrics["margin"] = worst
        if wrong := [record for record in records if record["margin"] > tie.value]:
            excess = f"a margin of {worst:.2g} nats is over {tie.shown('tie')}"
            message = f"In {len(wrong)} replies a token is not the greedy one: {excess}."
            result.findings.append(Finding(message, Cause.SPECULATION_CHANGES_OUTPUT))
            result.texts = [SideBySide(record["id"], "", record["text"], None) for record in wrong[:MAX_TEXTS_SHOWN]]


def _judge_texts(result: CheckResult, measured: Measurement, context: JudgeContext) -> None:
    """A stuck model is easy to draft for, and prefill may agree with it."""
    earlier = {record["id"]: record["text"] for record in context.baseline.records} if context.baseline else {}
    excused = _stuck(context.baseline) if context.baseline else {}
    stuck = [SideBySide(id, "", text, earlier.get(id)) for id, text in _stuck(measured).items() if id not in excused]
    judge_collapses(result, stuck, context.allow_garbled, Cause.GARBLED)


def _stuck(measured: Measurement) -> dict[str, str]:
    budget = measured.header.protocol.settings.get("max_tokens")
    return {r["id"]: r["text"] for r in measured.records if is_stuck(r["text"], is_cut_off=r["tokens"] == budget)}


def _judge_acceptance(result: CheckResult, measured: Measurement, baseline: Measurement, alpha: float) -> None:
    """Tested on the share of tokens that cost no step, which lies in [0, 1], so that no one prompt decides."""
    earlier = {record["id"]: record for record in baseline.records}
    before = np.array([_drafted_share(earlier[record["id"]]) for record in measured.records])
    after = np.array([_drafted_share(record) for record in measured.records])
    p = paired.p_value(before - after, measured.header.gate["allowed_drop"] * float(before.mean()))
    baseline_length, length = _acceptance_length(baseline.records), result.metrics["acceptance_length"]
    result.metrics |= {"baseline_acceptance_length": baseline_length, "p_value": p}
    result.summary += f", against {baseline_length:.2f} in the baseline"
    if p <= alpha or length <= 1 < baseline_length:
        fall = f"The acceptance length fell from {baseline_length:.2f} to {length:.2f} tokens a step"
        result.findings.append(Finding(f"{fall}: p = {p:.2g}, limit {alpha:.2g}.", Cause.ACCEPTANCE_LENGTH_FELL))


def _acceptance_length(records: list[dict[str, Any]]) -> float:
    return sum(record["tokens"] for record in records) / sum(record["steps"] for record in records)


def _drafted_share(record: dict[str, Any]) -> float:
    return max(1 - record["steps"] / record["tokens"], 0.0)


def _prompts(engine: Engine) -> dict[str, Tokens]:
    """Every other one starts again from its beginning, so that prompt lookup has something to copy."""
    prompts = {}
    for number, record in enumerate(read_records(PACKAGE / "data/articles.jsonl")):
        tokens = engine.tokenizer.encode(record["article"])[:PROMPT_TOKENS]
        if number % 2:
            tokens += engine.tokenizer.encode(f"\n\n{record['article']}", add_special_tokens=False)[:REPEATED_TOKENS]
        prompts[f"article-{number}"] = tokens
    return prompts
