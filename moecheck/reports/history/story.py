"""What to tell of a cell: each problem with the night on which it began, and what changed on that night."""

import shlex
from collections import defaultdict
from dataclasses import dataclass

from moecheck.config.matrix import AXES
from moecheck.reports.environment import COMMIT_SHOWN
from moecheck.reports.history.episodes import Episode
from moecheck.reports.history.kinds import LOCATING_CHECKS, gravity
from moecheck.reports.history.standing import FIXED, PASSING, UNAVAILABLE, Standing
from moecheck.reports.history.versions import changed_versions
from moecheck.reports.run_report import RunReport
from moecheck.store.history import Problem, Result

REASONS_SHOWN = 3
Facts = list[tuple[str, str]]


@dataclass
class Chapter:
    """Problems that share their nights."""

    heading: str  # empty for the first
    reasons: list[str]
    facts: Facts


def story(cell: Standing) -> list[Chapter]:
    """Tonight's gravest problem comes first. Each is dated by itself, since a broken cell can break again."""
    if cell.state in (PASSING, UNAVAILABLE):
        return []
    if cell.state == FIXED:
        return [_fixed(cell)]
    told = list(cell.unresolved)
    if told and not any(each.first is cell.first_bad for each in told):
        told += [each for each in cell.episodes if each.first is cell.first_bad]
    groups: dict[tuple[str, ...], list[Episode]] = defaultdict(list)
    for each in sorted(told, key=lambda each: (-each.last.started.timestamp(), gravity(each.problem.kind))):
        before = each.last_without(cell.results)
        groups[each.first.night, each.last.night, before.night if before else ""].append(each)
    chapters = [_chapter(cell, group) for group in groups.values()]
    if chapters:
        chapters[0].heading = ""
    return chapters


def command_of(result: Result) -> str:
    """A night of release 1 kept the cell's axes alone."""
    if result.command:
        return result.command
    values = {axis: getattr(result, axis) for axis in AXES}
    flags = (word for axis, value in values.items() if value not in (None, "", 1) for word in (f"--{axis}", str(value)))
    return shlex.join(["moecheck", "run", "RECIPE", *flags, "--keep-going"])


def command_to_recheck(cell: Standing, report: RunReport | None) -> str:
    """That of the last broken night, since a later one may have left the failing check out."""
    night = max((each.last for each in cell.unresolved), key=lambda night: night.started)
    return report.command if night is cell.latest and report and report.command else command_of(night)


def commit_of(result: Result) -> str:
    commit = (result.commit or "")[:COMMIT_SHOWN]
    return f"{commit}, with uncommitted changes" if result.uncommitted else commit


def _chapter(cell: Standing, episodes: list[Episode]) -> Chapter:
    episode = episodes[0]
    facts = [("first bad night", episode.first.night)]
    if episode.last is not cell.latest or cell.absence:
        facts.append(("last seen", episode.last.night))
    if before := episode.last_without(cell.results):
        name = "last good night" if before.status == "pass" else "last night without it"
        facts += [(name, before.night), *_changes(before, episode.first)]
    elif any(night.status == "pass" and night.started < episode.first.started for night in cell.results):
        facts.append(("last good night", "unknown: the nights that passed tested less"))
    else:
        facts.append(("last good night", "none in this history"))
    if episode.last is cell.latest:
        heading = "Also"
    else:
        heading = "Before that" if all(each.gone for each in episodes) else "Before that, and not rechecked"
    return Chapter(heading, _reasons([each.problem for each in episodes]), facts)


def _fixed(cell: Standing) -> Chapter:
    episodes = sorted(cell.resolved_tonight, key=lambda each: gravity(each.problem.kind))
    last = max((each.last for each in episodes), key=lambda night: night.started)
    span = " to ".join(dict.fromkeys([(cell.first_bad or last).night, last.night]))
    facts = [("was broken", f"{span} ({episodes[0].problem.kind})"), *_changes(last, cell.latest)]
    return Chapter("", [f"Gone: {episodes[0].problem.reason}"], facts)


def _reasons(problems: list[Problem]) -> list[str]:
    """The gravest, then those that name a cause. Of the others it is enough to say which check failed."""
    gravest, *others = problems
    shown = [gravest, *(problem for problem in others if problem.check in LOCATING_CHECKS)][:REASONS_SHOWN]
    reasons = [f"{problem.check}: {problem.reason}" if problem.signature else problem.reason for problem in shown]
    if rest := dict.fromkeys(problem.check or problem.kind for problem in others if problem not in shown):
        reasons.append(f"More findings in {', '.join(rest)}.")
    return reasons


def _changes(before: Result, after: Result) -> Facts:
    facts = [*_commits(before, after), ("versions changed", "; ".join(changed_versions(before, after)) or "none")]
    if before.command and after.command and before.command != after.command:
        facts.append(("command changed", f"{before.command} → {after.command}"))
    return facts


def _commits(before: Result, after: Result) -> Facts:
    if not (before.commit and after.commit):
        return []
    short = before.commit[:COMMIT_SHOWN], after.commit[:COMMIT_SHOWN]
    commits = f"none: both nights ran {short[0]}" if before.commit == after.commit else "..".join(short)
    if nights := [result.night for result in (before, after) if result.uncommitted]:
        commits += f", with uncommitted changes on {' and '.join(nights)}"
    return [("commits", commits)]
