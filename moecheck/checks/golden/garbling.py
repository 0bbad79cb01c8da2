"""Judging whether golden's replies are readable: every row of every batch, and every opening."""

from collections.abc import Callable

import numpy as np

from moecheck.causes import Cause
from moecheck.checks.collapses import MAX_SHOWN, judge_collapses
from moecheck.checks.garble import LOOPS, around_collapse, detect, is_broad, is_soup, is_stuck
from moecheck.checks.golden.replies import Replies, Reply, diverges_at
from moecheck.checks.protocol import JudgeContext
from moecheck.compare import paired
from moecheck.compare.verdict import CheckResult, Finding, SideBySide
from moecheck.errors import NoVerdict

CHANCE = 1e-3  # that a paired test of the openings fails, were both sides garbled as often


def judge_garbling(result: CheckResult, replies: list[Reply], baseline: Replies, context: JudgeContext) -> None:
    collapsed = [_beside(reply, baseline) for reply in replies if _is_newly_collapsed(reply, baseline)]
    judge_collapses(result, collapsed, context.allow_garbled, Cause.GARBLED)
    _judge_prompts(result, [reply for reply in replies if not reply.is_opening], baseline, context)
    openings = [reply for reply in replies if reply.is_opening and reply.filler_row is None]
    if baseline:
        _compare_openings(result, openings, baseline, _is_collapsed, "collapsed")
        _compare_openings(result, openings, baseline, _is_garbled, "empty or garbled")
    elif not context.allow_garbled:
        _judge_openings_alone(result, openings)


def require_no_collapse(replies: list[Reply], allow_garbled: bool) -> None:
    """For the replies that `record` writes again to measure noise. They are not stored, so no judge sees them."""
    collapsed = [reply for reply in replies if _is_collapsed(reply)]
    if collapsed and not allow_garbled:
        raise NoVerdict(
            f"Written again, the reply to '{collapsed[0].id}' collapsed: {around_collapse(collapsed[0].text)[:400]!r}. "
            "No healthy model writes that, so no baseline was recorded."
        )


def _is_garbled(reply: Reply) -> bool:
    return bool(detect(reply.text, reply.prompt))


def _is_collapsed(reply: Reply) -> bool:
    return is_stuck(reply.text, reply.prompt, reply.is_cut_off) or is_soup(reply.text, detect(reply.text, reply.prompt))


def _is_newly_collapsed(reply: Reply, baseline: Replies) -> bool:
    earlier = baseline.get(reply.place)
    return _is_collapsed(reply) and not (earlier and _is_collapsed(earlier))


def _judge_prompts(result: CheckResult, replies: list[Reply], baseline: Replies, context: JudgeContext) -> None:
    distinct = _distinct(replies)
    garbled = {name: _garbling(reply, baseline.get(reply.place)) for name, reply in distinct.items()}
    garbled = {name: reasons for name, reasons in garbled.items() if reasons}
    result.metrics["garbled"] = garbled
    if not garbled:
        return
    listing = "; ".join(f"{name} ({', '.join(reasons)})" for name, reasons in garbled.items())
    how = "newly garbled" if baseline else "garbled"
    message = f"{len(garbled)} of {len(distinct)} replies are {how}: {listing}."
    # A healthy model may loop, and may start to after a near-tie. A few of anything may go into a baseline.
    counts = is_broad(len(garbled), len(distinct)) or (
        not context.recording and any(set(r) - LOOPS for r in garbled.values())
    )
    # Garbling that is allowed cannot be told from new garbling; the logprobs carry the comparison.
    if counts and not (context.allow_garbled and (not baseline or not result.findings)):
        _fail(result, message, [_beside(distinct[name], baseline) for name in garbled])
    else:
        result.notes.append(message)


def _distinct(replies: list[Reply]) -> dict[str, Reply]:
    """By name, the whole replies, and each other text that is not just the start of those."""
    largest = max(reply.batch_size for reply in replies)
    whole = {reply.id: reply for reply in replies if reply.batch_size == largest and reply.filler_row is None}
    distinct, seen = dict(whole), set()
    for reply in replies:
        if diverges_at(whole[reply.id], reply) is not None and (reply.place, reply.text) not in seen:
            distinct[reply.name] = reply
            seen.add((reply.place, reply.text))
    return distinct


def _garbling(reply: Reply, earlier: Reply | None) -> list[str]:
    if earlier is not None and _is_garbled(earlier):
        return []
    return detect(reply.text, reply.prompt, earlier.text if earlier else None)


def _compare_openings(
    result: CheckResult, openings: list[Reply], baseline: Replies, is_bad: Callable[[Reply], bool], adjective: str
) -> None:
    """So few tokens look garbled now and then, so these are tested in pairs. An opening counts once for all sizes."""
    after = {reply.id: reply for reply in openings if is_bad(reply)}
    before = {reply.id for reply in openings if is_bad(baseline[reply.place])}
    losses = np.array([(id in after) - (id in before) for id in sorted(after.keys() | before)], float)
    if (p := paired.p_value(losses)) <= CHANCE:
        counts = f"The replies to {len(after)} openings are {adjective}, against {len(before)} in the baseline"
        new = [_beside(reply, baseline) for id, reply in after.items() if id not in before]
        _fail(result, f"{counts}: p = {p:.2g}, limit {CHANCE:.2g}.", new)


def _judge_openings_alone(result: CheckResult, openings: list[Reply]) -> None:
    garbled = [reply for reply in openings if _is_garbled(reply)]
    if is_broad(len(garbled), len(openings)):
        message = f"{len(garbled)} of {len(openings)} replies to openings are empty or garbled."
        _fail(result, message, [_beside(reply, {}) for reply in garbled])


def _fail(result: CheckResult, message: str, shown: list[SideBySide]) -> None:
    """The rules overlap, so only the first that fails is a finding."""
    if any(finding.cause == Cause.GARBLED for finding in result.findings):
        result.notes.append(message)
    else:
        result.findings.append(Finding(message, Cause.GARBLED))
        result.texts[:0] = shown[:MAX_SHOWN]


def _beside(reply: Reply, baseline: Replies) -> SideBySide:
    earlier = baseline.get(reply.place)
    return SideBySide(reply.title, reply.prompt, reply.text, earlier.text if earlier else None)
