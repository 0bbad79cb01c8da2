"""Judging golden replies: their logprobs against the baseline, prefill and other batch sizes; then their text."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import regex

from moecheck.checks.garble import LOOPS, detect, is_broad
from moecheck.checks.golden.replies import GATED, Reply, between, decode_against_prefill, key, parting, read_replies
from moecheck.checks.protocol import JudgeContext
from moecheck.compare.divergence import is_finite
from moecheck.compare.limits import LABELS, REFERENCE_SLACK, Limit, limit_for, limit_from_reference
from moecheck.compare.verdict import CheckResult, Finding, SideBySide, named
from moecheck.errors import UsageError
from moecheck.store.snapshot import Measurement

# Over a few dozen tokens, one flipped near-tie in a router moves the median and the mean much more than over replay's.
FEW_TOKENS_MULTIPLE = {"median_kl": 5, "mean_kl": 5}
SECONDS_FOR_A_REGEX = 2
COMPARISONS = {
    "baseline": ("differs from baseline", "Decoding differs from the baseline"),
    "reference": ("farther from reference", "Decoding is farther from the reference than the baseline's"),
    "prefill": ("decode differs from prefill", "Decoding differs from prefill on the same tokens"),
    "batch": ("depends on batch size", "Decoding differs from the largest batch's"),
}

Baseline = dict[tuple[str, int], Reply]


def judge(name: str, measured: Measurement, context: JudgeContext) -> CheckResult:
    replies = read_replies(measured)
    sizes = sorted({reply.batch_size for reply in replies})
    whole = [reply for reply in replies if reply.batch_size == sizes[-1]]
    baseline = _by_place(context.baseline)
    result = CheckResult(name, f"{len(whole)} prompts at {named('batch size', sizes)}", {"batch_sizes": sizes})
    if broken := sorted({r.batch_size for r in replies if not _is_finite(r)}):
        result.findings.append(Finding(f"NaN or infinite logprobs at {named('batch size', broken)}.", "non-finite"))
    else:
        _judge_logprobs(result, replies, baseline, context)
    _judge_garbling(result, _distinct(replies, whole), baseline, context)
    _judge_expectations(result, whole, baseline, measured.header.gate["expectations"], context)
    _show(result, replies, baseline)
    if replies[0].prefill is None:
        result.notes.append("Decoding is not held against prefill, which this engine cannot score.")
    return result


def _by_place(measurement: Measurement | None) -> Baseline:
    return {(reply.id, reply.batch_size): reply for reply in read_replies(measurement)} if measurement else {}


def _is_finite(reply: Reply) -> bool:
    return all(is_finite(path).all() for path in (reply.decode, reply.prefill) if path is not None)


def _limits(baseline: Baseline, reference: Baseline, context: JudgeContext) -> dict[str, Limit]:
    noise = (context.baseline.header.noise or None) if context.baseline and not context.across_precisions else None
    limits = {name: limit_for(name, context.dtype, noise, FEW_TOKENS_MULTIPLE.get(name, 1)) for name in GATED}
    if not reference:
        return limits
    # Over so few tokens, every statistic is as unsure as replay's largest KL.
    distance = between((reference[place], reply) for place, reply in baseline.items())
    return {name: limit_from_reference(distance[name], REFERENCE_SLACK["max_kl"], limits[name]) for name in GATED}


def _judge_logprobs(result: CheckResult, replies: list[Reply], baseline: Baseline, context: JudgeContext) -> None:
    reference = _by_place(context.reference)
    limits = _limits(baseline, reference, context)
    others = {"reference": reference} if reference else {} if context.across_precisions else {"baseline": baseline}
    result.metrics["limits"] = {name: vars(limit) for name, limit in limits.items()}
    distances: dict[str, dict[int, dict[str, float]]] = defaultdict(dict)
    for comparison, size, distance in _distances(replies, others):
        distances[comparison][size] = distance
    for comparison, by_size in distances.items():
        worst = {name: max(distance[name] for distance in by_size.values()) for name in GATED}
        result.metrics[f"against_{comparison}"] = worst
        failing = [size for size, distance in by_size.items() if _excesses(distance, limits)]
        if failing:
            cause, lead = COMPARISONS[comparison]
            message = f"{lead} at {named('batch size', failing)}: {_excesses(worst, limits)[0]}."
            only_some = sorted(failing) if len(failing) < len(by_size) else None
            result.findings.append(Finding(message, cause, token_counts=only_some))
    against = (name for name in ("baseline", "reference", "prefill") if name in distances)
    figures = ", ".join(f"{result.metrics[f'against_{name}']['mean_kl']:.2g} against {name}" for name in against)
    result.summary += f"; mean KL {figures}" if figures else ""
    if not result.findings:
        result.notes.append(f"Limits: mean KL {limits['mean_kl']}; a near-tie is within {limits['tie']}.")


def _distances(replies: list[Reply], others: dict[str, Baseline]) -> Iterator[tuple[str, int, dict[str, float]]]:
    by_size: dict[int, list[Reply]] = defaultdict(list)
    for reply in replies:
        by_size[reply.batch_size].append(reply)
    whole = {reply.id: reply for reply in by_size[max(by_size)]}
    for size, group in by_size.items():
        for name, other in others.items():
            if other:
                yield name, size, between((other[reply.id, size], reply) for reply in group)
        if group[0].prefill is not None:
            yield "prefill", size, decode_against_prefill(group)
        if size != max(by_size):
            yield "batch", size, between((whole[reply.id], reply) for reply in group)


def _excesses(distance: dict[str, float], limits: dict[str, Limit]) -> list[str]:
    labels = LABELS | {"tie": "the top token changes where there is no near-tie: a margin of"}
    over = (name for name in ("mean_kl", "tie", "max_kl", "median_kl") if distance[name] > limits[name].value)
    return [f"{labels[name]} {distance[name]:.2g} is over {limits[name]}" for name in over]


def _distinct(replies: list[Reply], whole: list[Reply]) -> dict[str, Reply]:
    """By name, the whole replies, and the short ones that are not just the start of those."""
    by_id = {reply.id: reply for reply in whole}
    return by_id | {key(r.id, r.batch_size): r for r in replies if parting(by_id[r.id], r) is not None}


def _judge_garbling(result: CheckResult, replies: dict[str, Reply], baseline: Baseline, context: JudgeContext) -> None:
    garbled = {name: _garbling(reply, baseline.get((reply.id, reply.batch_size))) for name, reply in replies.items()}
    garbled = {id: reasons for id, reasons in garbled.items() if reasons}
    result.metrics["garbled"] = garbled
    if not garbled:
        return
    listing = "; ".join(f"{id} ({', '.join(reasons)})" for id, reasons in garbled.items())
    message = f"{len(garbled)} of {len(replies)} replies are {'newly ' * bool(baseline)}garbled: {listing}."
    # A healthy model may loop, and may start to after a near-tie. A few of anything may go into a baseline.
    counts = is_broad(len(garbled), len(replies)) or (
        not context.recording and any(set(r) - LOOPS for r in garbled.values())
    )
    # Garbling that is allowed cannot be told from new garbling; the logprobs carry the comparison.
    if counts and not (context.allow_garbled and (not baseline or not result.findings)):
        result.findings.append(Finding(message, "garbled"))
    else:
        result.notes.append(message)


def _garbling(reply: Reply, earlier: Reply | None) -> list[str]:
    if earlier is not None and detect(earlier.text, earlier.prompt):
        return []
    return detect(reply.text, reply.prompt, earlier.text if earlier else None)


def _judge_expectations(
    result: CheckResult, whole: list[Reply], baseline: Baseline, expectations: dict[str, Any], context: JudgeContext
) -> None:
    """A user's expectation always holds. A built-in one holds for a model that is known, or presumed, to meet it."""
    for reply in whole:
        expectation = expectations.get(reply.id)
        if not expectation or not (missing := _unmet(reply.text, expectation)):
            continue
        earlier = baseline.get((reply.id, reply.batch_size))
        presumed = (
            not (context.recording or context.allow_garbled)
            if earlier is None
            else not _unmet(earlier.text, expectation)
        )
        message = f"The reply to '{reply.id}' {missing}: {reply.text!r}."
        if presumed or not expectation["builtin"]:
            result.findings.append(Finding(message, "expectation not met"))
        elif earlier is None:
            result.notes.append(message)


def _unmet(text: str, expectation: dict[str, Any]) -> str | None:
    if expectation["contains"] and expectation["contains"] not in text:
        return f"does not contain {expectation['contains']!r}"
    if expectation["regex"] and not _matches(expectation["regex"], text):
        return f"does not match /{expectation['regex']}/"
    return None


def _matches(pattern: str, text: str) -> bool:
    try:
        return bool(regex.search(pattern, text, timeout=SECONDS_FOR_A_REGEX))
    except (TimeoutError, regex.error) as error:
        raise UsageError(f"The golden regex /{pattern}/ cannot be used ({error}). Write a simpler one.") from error


def _show(result: CheckResult, replies: list[Reply], baseline: Baseline) -> None:
    """For each prompt, the first reply that parts from its counterpart."""
    whole: dict[str, Reply] = {}
    shown: dict[str, SideBySide] = {}
    for reply in replies:
        largest = whole.setdefault(reply.id, reply)
        other = baseline.get((reply.id, reply.batch_size), largest)
        if reply.id not in shown and (token := parting(other, reply)) is not None:
            title = f"{reply.id}, batch size {reply.batch_size}: parts at token {token}"
            labels = (
                ("baseline", "candidate") if baseline else (f"batch {other.batch_size}", f"batch {reply.batch_size}")
            )
            shown[reply.id] = SideBySide(title, reply.prompt, reply.text, other.text, labels)
    if baseline:
        result.metrics["parted"] = len(shown)
        result.summary += f"; {len(shown)} part from the baseline" if shown else "; same text"
    else:
        shown = {id: SideBySide(id, reply.prompt, reply.text, None) for id, reply in whole.items()} | shown
    result.texts = list(shown.values())
