"""Scoring a task's replies again, on a server that can. A reply can collapse after its answer, and still be right."""

from collections.abc import Mapping, Sequence
from typing import Any

from moecheck.checks import rescoring
from moecheck.checks.protocol import JudgeContext
from moecheck.checks.rescoring import Rescorer, Writing
from moecheck.compare.draws import Draw
from moecheck.compare.likelihood import ALLOWANCES
from moecheck.compare.precision import arithmetic
from moecheck.compare.verdict import CheckResult, SideBySide
from moecheck.engines.protocol import Engine, GenerateRequest, Tokens
from moecheck.engines.traffic import TakesTraffic
from moecheck.progress import progress
from moecheck.store.snapshot import Measurement

Record = dict[str, Any]

MAX_TOKENS = 2**16  # of prompts and replies together. A prompt is scored whole, which costs more than writing did
MAX_REPLIES_SHOWN = 2
TO_RESCORE = "to_rescore"  # a record's key for its reply's tokens, so that a resumed run scores them too


def rescore(engine: Engine, records: Mapping[str, Record], requests: Mapping[str, GenerateRequest]) -> None:
    """Adds to the records. Both mappings are by the items' ids."""
    assert isinstance(engine, TakesTraffic)
    written = {id: record[TO_RESCORE] for id, record in records.items() if record.get(TO_RESCORE)}
    writings = {id: _writing(requests[id], tokens) for id, tokens in written.items() if requests[id].prompt}
    chosen = _within_budget(records, writings) if writings and engine.scores_prompts() else []
    rescorer = Rescorer(engine, ALLOWANCES[arithmetic(engine.ran())].tie)
    with progress("scoring the replies again", len(chosen)) as advance:
        found = rescorer([writings[id] for id in chosen], advance)
    for id, rescored in zip(chosen, found, strict=True):
        records[id]["likelihood"] = rescoring.as_record(rescored.logprobs, rescored.margins, writings[id].draw)
        if worst := rescoring.worst_tokens(writings[id], rescored, rescorer.tie, engine.tokenizer):
            records[id]["unlikely_tokens"] = worst
    for record in records.values():
        record.pop(TO_RESCORE, None)


def judge_likelihood(result: CheckResult, records: Sequence[Record], context: JudgeContext) -> None:
    by_name = {f"item {record['id']}": record for record in records if "likelihood" in record}
    if not by_name:
        return
    likelihoods = {name: record["likelihood"] for name, record in by_name.items()}
    worst = {name: record.get("unlikely_tokens", []) for name, record in by_name.items()}
    wrong = rescoring.judge_tokens(result, likelihoods, worst, ALLOWANCES[context.dtype], context.rescoring_alpha)
    result.metrics |= {"rescored": len(by_name), "unlikely": [by_name[name]["id"] for name in wrong]}
    shown = {text.title for text in result.texts}
    result.texts += [
        SideBySide(name, "", by_name[name]["reply"], None) for name in wrong[:MAX_REPLIES_SHOWN] if name not in shown
    ]
    if not wrong:
        result.notes.append(
            f"{len(by_name)} of {len(records)} replies were scored again, and the model would write them."
        )


def note_if_not_rescored(result: CheckResult, measured: Measurement, baseline: Measurement | None) -> None:
    """Of a finished task on an engine that should be able to."""
    header = measured.header
    if not (header.complete and header.about.get("is_rescored")) or _has_likelihoods(measured):
        return
    if baseline and _has_likelihoods(baseline) and result.status == "pass":
        result.summary, result.otherwise = f"{rescoring.NO_LONGER_SCORED} Measured: {result.summary}", "error"
    else:
        result.notes.append("No reply was scored again, so a collapse that looks like text would not show.")


def _has_likelihoods(measured: Measurement) -> bool:
    return any("likelihood" in record for record in measured.records)


def _writing(request: GenerateRequest, tokens: Tokens) -> Writing:
    settings = request.sampling
    draw = Draw(settings.temperature, settings.top_p, settings.top_k) if settings else Draw()
    return Writing(request.prompt, tokens, draw)


def _within_budget(records: Mapping[str, Record], writings: Mapping[str, Writing]) -> list[str]:
    """Those that look wrong come first, and then the longest, which have run the most steps."""

    def priority(id: str) -> tuple[bool, int, str]:
        record = records[id]
        return bool(record["garbled"] or record["stuck"]), len(writings[id].reply), id

    chosen, tokens = [], 0
    for id in sorted(writings, key=priority, reverse=True):
        if tokens >= MAX_TOKENS:
            break
        chosen.append(id)
        tokens += len(writings[id].prompt) + len(writings[id].reply)
    return chosen
