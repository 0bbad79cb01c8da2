"""The findings of `serving`, and what its pass claims."""

import math
from collections import Counter
from collections.abc import Sequence

from moecheck.causes import Cause
from moecheck.checks import rescoring
from moecheck.checks.collapses import judge_collapses
from moecheck.checks.comparability import how_to_leave_out
from moecheck.checks.protocol import JudgeContext
from moecheck.checks.serving import faults
from moecheck.checks.serving.records import Record, texts_of
from moecheck.compare.likelihood import ALLOWANCES, Allowance, excess, fewest_to_fail
from moecheck.compare.verdict import CheckResult, Finding, SideBySide, percent
from moecheck.store.snapshot import Measurement

PROBLEMS = (Cause.WRONG_PROMPT, Cause.WRONG_TEXT, Cause.BAD_TOOL_CALL)
CONDITIONS = {
    "system": "with a system message",
    "turns": "in chats of several turns",
    "tools": "with tools",
    "stream": "in streams",
}
OWN_LOGPROBS = (
    "This server cannot score a reply again, so its own logprobs were used. A fault that changes those too is unseen, "
    "unless a reply collapses: a wrong KV cache or batch, or a temperature that is applied before them."
)
ANOTHER_TEMPLATE = (
    "If the server is meant to differ, state how in the recipe: under chat_template_args, or as serving.chat_template."
)
MAX_NAMED = 8


def judge(name: str, measured: Measurement, context: JudgeContext) -> CheckResult:
    records, about, allowance = measured.records, measured.header.about, ALLOWANCES[context.dtype]
    likelihoods = faults.likelihoods(records)
    tokens = sum(each["tokens"] for each in likelihoods.values())
    result = CheckResult(name, "", _metrics(records, about, tokens))
    _judge_context(result, records)
    worst = {record["id"]: texts_of(record).get("tokens", []) for record in records}
    rescoring.judge_tokens(result, likelihoods, worst, allowance, faults.TOKENS_SHARE * context.rescoring_alpha)
    _judge_temperature(result, faults.temperatures(records, allowance, context.rescoring_alpha))
    for cause in PROBLEMS:
        _judge_problems(result, records, cause)
    stuck = [SideBySide(each["id"], "", texts_of(each).get("stuck") or "", None) for each in faults.collapsed(records)]
    judge_collapses(result, stuck, context.allow_garbled, Cause.GARBLED)
    if trigger := about.get("trigger"):
        _add_trigger(result, trigger)

    answered = [record for record in records if not record.get("is_refused")]
    scope = f"{len(answered):,} replies" + (f" of {tokens:,} tokens" if tokens else "")
    if result.findings:
        result.summary = f"{', '.join(dict.fromkeys(str(each.cause) for each in result.findings))}; {scope}"
    elif lack := _lack(records, about) or _lost_rescoring(about, context.baseline):
        result.summary, result.otherwise = f"{lack} {how_to_leave_out(name)}", "error"
    elif tokens:
        result.summary = f"{scope} are what the model would write"
        bound = result.metrics.get("logit_factor_bound") if about["is_rescored"] else None
        result.notes += [_reach(records, about), _claim(tokens, bound, allowance, context.rescoring_alpha)]
    else:
        result.summary = f"{scope} are well formed; with no logprobs, their likelihood is not judged"
        result.notes.append(_reach(records, about))
    # It compares a server with itself, so a wrong kernel or checkpoint passes it.
    result.could_fail = bool(result.findings or tokens)
    result.notes += _gaps(records, about, has_tokens=bool(tokens))
    _tell_of_logged_responses(result, records, allowance, context.rescoring_alpha)
    return result


def _metrics(records: Sequence[Record], about: Record, tokens: int) -> Record:
    margins = [margin for each in faults.likelihoods(records).values() for margin in each["margins"]]
    return {
        "load": about["load"],
        "requests": len(records),
        "tokens": tokens,
        "max_position": max((record["positions"] for record in records), default=0),
        "most_in_flight": about["most_in_flight"],
        "largest_margin": max(margins, default=0.0),
        "kv_cache_uses": about.get("kv_cache_uses"),
    }


def _judge_context(result: CheckResult, records: Sequence[Record]) -> None:
    if harmed := faults.harmed_by_context(records):
        loss, positions = harmed[0]["context"]["mean"], harmed[0]["positions"]
        message = (
            f"The end of a text of {positions:,} tokens is {loss:.1f} nats a token less likely after all of it than "
            "after a few lines. A healthy model does as well or better with more of a text."
        )
        result.findings.append(Finding(message, Cause.CONTEXT_HARMS))


def _judge_temperature(result: CheckResult, estimates: Sequence[faults.Temperature]) -> None:
    if not estimates:
        return
    if math.isfinite(estimates[0].bound):
        result.metrics |= {"logit_factor": estimates[0].factor, "logit_factor_bound": estimates[0].bound}
    if wrong := next((each for each in estimates if each.is_wrong), None):
        replies = wrong.replies if wrong.replies == faults.ALL_SAMPLED else f"the replies with {wrong.replies}"
        # The estimate is one Newton step from 1, so it is rough.
        how = f"about {1 / wrong.factor:.1f} times" if wrong.factor > 0.2 else "many times"
        message = f"The tokens of {replies} were drawn at {how} the temperature that was sent."
        result.findings.append(Finding(f"{message} Chance explains {percent(wrong.bound)}.", Cause.WRONG_TEMPERATURE))


def _judge_problems(result: CheckResult, records: Sequence[Record], cause: Cause) -> None:
    if not (wrong := faults.with_problem(records, cause)):
        return
    first = wrong[0]
    others = f", and {len(wrong) - 1} more" if len(wrong) > 1 else ""
    message = f"{first['problems'][cause]} ({first['id']}{others})."
    if cause == Cause.WRONG_PROMPT:
        message += f" {ANOTHER_TEMPLATE}"
    result.findings.append(Finding(message, cause, conditions=_shared_features(wrong, records)))
    found, expected = texts_of(first).get("found", {}).get(cause, ("", ""))
    if found:
        result.texts.append(SideBySide(first["id"], "", found, expected or None, ("expected", "the server's")))


def _shared_features(wrong: Sequence[Record], records: Sequence[Record]) -> list[str]:
    """Those that all the wrong requests have, and that another of their kind lacks."""
    kind = {"chat", "forced"} & set(wrong[0]["features"])
    alike = [record for record in records if kind <= set(record["features"]) and not record.get("is_refused")]
    return [
        condition
        for feature, condition in CONDITIONS.items()
        if all(feature in record["features"] for record in wrong)
        and any(feature not in record["features"] for record in alike)
    ]


def _add_trigger(result: CheckResult, trigger: Record) -> None:
    finding = next((each for each in result.findings if each.cause == trigger["cause"]), None)
    if finding is None:  # it is judged by other limits than it was measured with
        return
    finding.conditions = finding.conditions or trigger["conditions"]
    when = f"It shows {', '.join(finding.conditions)}." if finding.conditions else ""
    finding.message = " ".join(filter(None, [finding.message, when, trigger["note"]]))
    result.metrics["trigger_file"] = trigger["file"]


def _lack(records: Sequence[Record], about: Record) -> str | None:
    """Why too little was answered for a verdict."""
    own = [record for record in records if not record["is_logged"] and "tools" not in record["features"]]
    logged = [record for record in records if record["is_logged"]]
    refused = [record for record in own if record.get("is_refused")]
    # Token ids that fit the context are never too much, while a template may refuse a system message.
    is_unexpected = about["is_rescored"] and any("chat" not in record["features"] for record in refused)
    if is_unexpected or 2 * len(refused) > len(own):
        return f"{len(refused)} of {len(own)} requests were refused. {texts_of(refused[-1]).get('refusal', '')}"
    if about.get("logged", 0) and all(record.get("is_refused") for record in logged):
        reason = texts_of(logged[0]).get("refusal", "") if logged else "Each has an image, or other content than text."
        return f"none of the logged requests was answered. {reason}"
    return None


def _lost_rescoring(about: Record, baseline: Measurement | None) -> str | None:
    was_rescored = baseline is not None and baseline.header.about.get("is_rescored")
    if was_rescored and about.get("may_rescore") and not about["is_rescored"]:
        return rescoring.NO_LONGER_SCORED
    return None


def _reach(records: Sequence[Record], about: Record) -> str:
    counts = Counter(feature for record in records if not record.get("is_refused") for feature in record["features"])
    parts = [
        f"{counts['chat']} chats, {counts['stream']} streams and {counts['called']} tool calls",
        f"positions to {max(record['positions'] for record in records):,}",
        f"up to {about['most_in_flight']:,} requests at once",
    ]
    if uses := about.get("kv_cache_uses"):
        parts.append(f"{percent(uses)} of the KV cache's size")
    light = " That is the light load; `serving.load: full` sends more." if about["load"] == "light" else ""
    return f"Reached: {'; '.join(parts)}.{light}"


def _claim(tokens: int, temperature_bound: float | None, allowance: Allowance, alpha: float) -> str:
    counts = [(fewest_to_fail(step, tokens, allowance, faults.TOKENS_SHARE * alpha), step) for step in allowance.steps]
    shown = [
        f"{count} {'token' if count == 1 else 'tokens'} too unlikely by {step.margin:g} nats" for count, step in counts
    ]
    if temperature_bound and temperature_bound < 1:
        shown.append(f"a temperature off by {percent(temperature_bound)}")
    return f"This would have shown: {'; '.join(shown)}."


def _gaps(records: Sequence[Record], about: Record, has_tokens: bool) -> list[str]:
    notes = [OWN_LOGPROBS] if has_tokens and not about["is_rescored"] else []
    if about.get("chat_refusal"):
        notes.append(f"No chat was sent. {about['chat_refusal']}")
    elif not about.get("is_template_compared"):
        seen = "holds each message" if about["is_rescored"] else "is long enough for its system message"
        notes.append(f"A chat's prompt was not compared with a template, but only seen to be one that {seen}.")
    if refused := [record for record in records if record.get("is_refused")]:
        notes.append(f"Refused: {_some(refused)}. {texts_of(refused[0]).get('refusal', '')}".strip())
    if left_out := about.get("logged_with_images"):
        notes.append(f"{left_out} logged requests were not sent, since they have other content than text.")
    forced = [record for record in records if "forced" in record["features"] and not record.get("is_refused")]
    if forced and not any("called" in record["features"] for record in forced):
        notes.append("No forced tool call came whole, so none was checked.")
    for reason in {record["unjudged"] for record in records if record["is_logged"] and "unjudged" in record}:
        unjudged = [record for record in records if record["is_logged"] and record.get("unjudged") == reason]
        notes.append(f"Not judged by their likelihood, since {reason}: {_some(unjudged)}.")
    return notes


def _tell_of_logged_responses(
    result: CheckResult, records: Sequence[Record], allowance: Allowance, alpha: float
) -> None:
    """Another server wrote them, or this one on another day, so they are no finding."""
    records = sorted(records, key=lambda record: (len(record["id"]), record["id"]))  # as in the file
    scored = [record for record in records if "logged_response" in record]
    unscored = [record for record in records if record.get("has_response") and "logged_response" not in record]
    impossible = [record for record in scored if _is_impossible(record["logged_response"], allowance, alpha)]
    if scored or unscored:
        could = {record["id"]: record not in impossible for record in scored}
        result.metrics["logged_responses"] = could | dict.fromkeys(record["id"] for record in unscored)
    if impossible:
        result.notes.append(f"This model could not have written the response of {_some(impossible)}.")
        worst = {record["id"]: texts_of(record).get("logged_tokens", []) for record in impossible}
        result.tables += rescoring.token_table("Logged tokens that this model would not write", worst)
    if possible := [record for record in scored if record not in impossible]:
        result.notes.append(f"This model could have written the response of {_some(possible)}.")
    if unscored:
        result.notes.append(f"The response of {_some(unscored)} could not be scored: docs/serving.md says which can.")


def _is_impossible(likelihood: Record, allowance: Allowance, alpha: float) -> bool:
    reply = rescoring.written(likelihood)
    return bool(reply.beyond(allowance.steps[1].margin) or excess([reply], allowance, alpha))


def _some(records: Sequence[Record]) -> str:
    names = "; ".join(record["id"] for record in records[:MAX_NAMED])
    return f"{names} and {len(records) - MAX_NAMED} more" if len(records) > MAX_NAMED else names
