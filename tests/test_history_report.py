"""What `moecheck report` makes of a history. The histories are made up; test_nightly.py has real ones."""

import json
from datetime import timedelta

import lxml.html
import numpy as np
import pandas
import pytest
from made_up_history import (
    CHECKS,
    CRASH,
    DEAD,
    FELL,
    FIRST_NIGHT,
    HOT,
    broken,
    healthy_figures,
    judged,
    report_of_a_dead_expert,
    result,
    write,
)

from moecheck.compare.verdict import CheckResult, Finding, Verdict
from moecheck.nightly.summary import figures_of, summarize
from moecheck.reports.history.overview import Overview
from moecheck.reports.history.story import story
from moecheck.reports.history.tables import history_markdown
from moecheck.store.history import Figure, Problem, read_history, verdict_file
from moecheck.store.ran import Ran

SMALL, LARGE = Figure(value=1e-6, high=1e-4), Figure(value=0.03, high=1e-4)
FIELDS = {
    # As release 1 wrote them.
    ".": {},
    "n": broken(),
    "q": broken("quality fell", "gsm8k went from 0.8 to 0.5."),
    "e": broken("cannot run", "Out of memory."),
    "u": {"status": "skipped", "kind": "cannot run"},
    "-": {"status": "pending"},
    "c": broken("crashed"),
    "p": {"figures": {"audit: worst error": SMALL, "replay: mean KL": SMALL}},
    "h": broken() | {"figures": {"audit: worst error": LARGE, "replay: mean KL": SMALL}},
    "r": {"figures": {"replay: mean KL": SMALL}},
    "a": {"figures": {"audit: worst error": SMALL}},
    # With their checks and problems.
    "P": judged(),
    "H": judged(HOT),
    "D": judged(DEAD),
    "B": judged(HOT, DEAD),
    "F": judged(FELL),
    "C": judged(CRASH, checks={}),
    "T": judged(Problem(check="gsm8k", kind="timed out", reason="Stopped."), checks={"audit": 0, "replay": 0}),
    "R": judged(checks={"replay": 0}),
    "A": judged(checks={"audit": 0}),
    "L": judged(checks=CHECKS | {"gsm8k": 8}),
    "O": judged(Problem(check="ran", kind="something else ran", signature="ran", reason="It fell back.")),
    "G": summarize(Verdict({}, Ran(), [CheckResult("golden", "", findings=[Finding("Garbled.", "garbled")])])),
    "X": judged() | {"command": "moecheck run --allow-garbled"},
    "U": judged() | {"unverified": ["backend"]},
}


def nights(pattern, backend="eager"):
    return [result(night, backend, **FIELDS[letter]) for night, letter in enumerate(pattern)]


def overview(*cells):
    return Overview(sorted((each for cell in cells for each in cell), key=lambda each: each.started))


@pytest.mark.parametrize(
    ("pattern", "state", "first_bad", "last_good"),
    [
        ("...", "passing", None, None),
        ("..n", "newly broken", 3, 2),
        (".nnn", "still broken", 2, 1),
        (".n.n", "newly broken", 4, 3),
        (".en", "newly broken", 3, 1),
        (".nen", "still broken", 2, 1),
        (".n-n", "still broken", 2, 1),
        (".n-", "not run", 2, 1),
        ("..e", "newly broken", 3, 2),
        ("nn", "still broken", 1, None),
        (".nn.", "fixed", None, None),
        (".n..", "passing", None, None),
        ("uu", "unavailable, as expected", None, None),
    ],
)
def test_where_a_cell_stands(pattern, state, first_bad, last_good):
    (cell,) = overview(nights(pattern)).cells
    facts = dict(story(cell)[0].facts) if story(cell) else {}
    assert cell.state == state
    assert facts.get("first bad night") == (first_bad and f"2030-01-0{first_bad}")
    if last_good:
        assert facts["last good night"] == f"2030-01-0{last_good}"
        assert facts["commits"] == f"{last_good - 1:010d}..{first_bad - 1:010d}"


@pytest.mark.parametrize(
    ("pattern", "state"),
    [
        ("PHR", "not rechecked"),
        ("PHRR", "not rechecked"),
        ("PHRH", "still broken"),
        ("PHRP", "fixed"),
        ("PHA", "fixed"),
        ("PFL", "not rechecked"),
        ("PHL", "fixed"),
        ("PCR", "not rechecked"),
        ("PTA", "not rechecked"),
        ("PHCA", "fixed"),
        ("PFCA", "not rechecked"),
        ("POU", "not rechecked"),
        ("POP", "fixed"),
        ("PGX", "not rechecked"),
        ("PGP", "fixed"),
        ("PHX", "fixed"),
        ("PHu", "not rechecked"),
        ("Peu", "unavailable, as expected"),
        ("PPR", "passing"),
        ("phr", "not rechecked"),
        ("pha", "fixed"),
        ("phR", "not rechecked"),
        ("phP", "fixed"),
        ("phH", "still broken"),
    ],
)
def test_only_a_night_that_could_have_shown_a_problem_clears_it(pattern, state):
    report = overview(nights(pattern), nights("P" * len(pattern), "other"))
    assert report.cells[0].state == state
    assert (report.outcome == "pass") == (state not in ("not rechecked", "still broken"))


@pytest.mark.parametrize(
    ("pattern", "ranges"),
    [
        ("PHHCC", [(2, 3), (0, 1)]),
        (".nncc", [(2, 3), (0, 1)]),
        (".nnq", [(2, 3), (0, 1)]),
        ("PHHB", [(0, 1), (2, 3)]),
        ("PHHD", [(2, 3), (0, 1)]),
        ("PHCH", [(0, 1)]),
        ("PHHT", [(2, 3), (0, 1)]),
        ("PRRH", [(0, 3)]),
        ("PLF", [(0, 2)]),
        ("PCH", [(0, 2), (0, 1)]),
        ("phH", [(0, 1)]),
    ],
)
def test_each_problem_is_dated_to_the_commits_that_may_have_brought_it(pattern, ranges):
    chapters = story(overview(nights(pattern)).cells[0])
    assert [dict(each.facts)["commits"] for each in chapters] == [f"{good:010d}..{bad:010d}" for good, bad in ranges]


def test_uncommitted_changes_and_another_command_are_not_called_no_change():
    good = result(0, commit="abc1234", command="moecheck run r.yaml")
    bad = result(1, commit="abc1234", command="moecheck run r.yaml --limit 9", uncommitted=True, **broken())
    report = overview([good, bad])
    facts = dict(story(report.cells[0])[0].facts)
    assert report.scope.endswith("commit abc1234, with uncommitted changes")
    assert "uncommitted changes on 2030-01-02" in facts["commits"] and "--limit 9" in facts["command changed"]


@pytest.mark.parametrize(("pattern", "outcome"), [(".", "pass"), ("-", "error"), ("e", "error"), ("n", "fail")])
def test_a_cell_that_did_not_pass_is_never_covered_by_one_that_did(pattern, outcome):
    assert overview(nights("."), nights(pattern, "other")).outcome == outcome


@pytest.mark.slow
def test_the_report_keeps_numerics_apart_from_quality_and_names_what_changed(moecheck, tmp_path):
    cells = {"a": "..n", "b": "..q", "c": ".nn", "d": ".n.", "e": "..."}
    results = [each for backend, pattern in cells.items() for each in nights(pattern, backend)]
    for each in results:
        each.versions = {"torch": "2.13" if each.night < "2030-01-03" else "2.14", "numpy": "2.0"}
    write(tmp_path / "history", results)
    assert moecheck("report", "history", "--out", "r.html", "--out", "r.md", "--out", "r.csv").code == 0

    page = lxml.html.parse(tmp_path / "r.html")
    assert page.findtext(".//h1") == "2 cells newly broken, 1 still broken"
    newly = [node.text.strip() for node in page.xpath("//*[@id='newly-broken']//*[self::h3 or self::a]")]
    assert newly == ["Quality fell", "b · unquantized", "Numerics changed", "a · unquantized"]
    assert page.xpath("//*[@id='still-broken' or @id='fixed']//a/text()") == ["c · unquantized", "d · unquantized"]
    sections = {part.partition("\n")[0]: part for part in (tmp_path / "r.md").read_text().split("### ")}
    assert "versions changed: torch 2.13 → 2.14\n" in sections["Newly broken: numerics changed"]
    assert "versions changed: none" in sections["Still broken: numerics changed"]
    table = pandas.read_csv(tmp_path / "r.csv")
    assert table[table.status == "fail"].backend.value_counts().to_dict() == {"c": 2, "a": 1, "b": 1, "d": 1}


@pytest.mark.parametrize(
    ("job", "days", "state"),
    [
        ("job", [57, 58], "not run"),
        ("job", [58, 58.6], "passing"),
        ("other", [3, 4], "not run"),
        ("other", [4], "not run"),
        ("other", [56, 57], "not run"),
        ("other", [57.1, 58.1], "passing"),
        ("other", [46, 53], "passing"),
        ("other", [39, 46], "not run"),
    ],
)
def test_a_result_counts_until_the_next_is_overdue(job, days, state):
    own = [result(int(day), "mine", job=job, started=FIRST_NIGHT + timedelta(days=day)) for day in days]
    own[-1].night += ".2"
    report = overview(nights("." * 60), own)
    states = {cell.latest.backend: cell.state for cell in report.cells}
    assert states["mine"] == state and (report.outcome == "pass") == (state == states["eager"] == "passing")


def test_nothing_leaves_the_report_without_a_word():
    cells = {"eager": "P" * 40, "healthy": "P" * 30, "broken lately": "P" * 30 + "H", "broken long ago": "PH"}
    report = overview(*(nights(pattern, name) for name, pattern in cells.items()), nights("PH" + "R" * 38, "no audit"))
    states = {cell.latest.backend: cell.state for cell in report.cells}
    assert states == {"eager": "passing", "broken lately": "not run", "no audit": "passing"}
    left = {cell.latest.backend: HOT.reason in line for cell, line in report.no_longer_run}
    assert left == {"no audit": True, "broken long ago": True, "healthy": False}
    assert history_markdown(report).count(HOT.reason) == 3


def test_the_markdown_has_the_audits_cause_and_each_broken_cells_command(tmp_path):
    new = result(0, "new", command="moecheck run r.yaml --backend new", **judged(FELL, HOT))
    old, lost = result(0, "old", **broken("quality fell", "It fell.")), result(0, "lost", **broken("crashed"))
    history = write(tmp_path, [new, old, lost])
    verdict_file(history, old).write_bytes(report_of_a_dead_expert().encode())
    markdown = history_markdown(Overview(read_history(history)), history)
    assert f"audit: {HOT.reason}" in markdown and f"audit: {DEAD.reason}" in markdown
    assert all(f"--backend {name}" in markdown for name in ("new", "dead-expert", "lost"))


@pytest.mark.parametrize(
    ("finding", "metrics", "shown"),
    [
        (None, {}, [5e-7]),
        (Finding("Dead.", "expert dead", error=1.0), {}, [1.0]),
        (Finding("Dead.", "expert dead", error=1.0), {"max_error": None}, []),
        (Finding("NaN.", "non-finite"), {}, []),
        (Finding("It wrote to its input.", "inputs changed"), {"max_error": 5e-7}, []),
    ],
)
def test_a_failed_audit_never_shows_the_error_of_the_rows_that_passed(finding, metrics, shown):
    audit = CheckResult("audit", "", {"worst_error": 5e-7, "limit": 1e-4} | metrics, [finding] if finding else [])
    assert [figure.value for figure in figures_of([audit]).values()] == shown


def drift_of(values, **band):
    figures = ({"figure": Figure(value=value, **band)} for value in values)
    return overview([result(night, figures=each) for night, each in enumerate(figures)]).cells[0].drift


def test_slow_drift_is_seen_within_the_band():
    noise = np.random.default_rng(0).normal(size=60)
    (score,) = drift_of(0.805 - 0.0002 * np.arange(60) + 0.002 * noise, low=0.79, high=0.81)
    (distance,) = drift_of(1e-6 * 1.08 ** np.arange(60) * np.exp(0.3 * noise), high=2e-4)
    assert "fell from" in score and "rose from" in distance


def test_a_fresh_slope_is_seen_after_a_long_flat_past():
    assert (
        "over 20 passing nights" in drift_of([0.8] * 300 + list(0.8 - 0.0005 * np.arange(20)), low=0.79, high=0.81)[0]
    )


def test_one_step_or_a_slope_far_under_the_limit_is_no_drift():
    assert not drift_of([0.8] * 30 + [0.794] * 30, low=0.79, high=0.81)
    assert not drift_of(1e-9 * np.arange(60), high=2e-4)


def test_noise_is_no_drift():
    random = np.random.default_rng(0)
    cells = [[result(night, str(n), figures=healthy_figures(random)) for night in range(40)] for n in range(100)]
    assert not overview(*cells).drifting


@pytest.mark.parametrize(
    ("damage", "phrase"),
    [
        (lambda text: text[:40], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: "[1]\n", "damaged"),
        (lambda text: text.replace('"pass"', '"fine"'), "damaged"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "format version 2"),
    ],
)
def test_a_damaged_night_is_named(moecheck, tmp_path, damage, phrase):
    path = write(tmp_path / "history", nights("..")) / "job/2030-01-01/results.jsonl"
    path.write_text(damage(path.read_text()))
    refused = moecheck("report", "history", "--out", "r.md")
    assert refused.code == 2 and phrase in refused.err and "2030-01-01" in refused.err


def test_what_a_history_says_is_never_made_into_a_path(moecheck, tmp_path):
    path = write(tmp_path / "history", nights("n")) / "job/2030-01-01/results.jsonl"
    line = json.loads(path.read_text()) | {"job": "..", "night": ".", "cell": "../../../outside"}
    path.write_bytes(json.dumps(line).encode("utf-8-sig") + b"\r\n")
    (tmp_path / "outside.json").write_text("not a verdict")
    before = set(tmp_path.rglob("*"))
    assert moecheck("report", "history").code == 0
    assert set(tmp_path.rglob("*")) - before == {tmp_path / "report.html"}


@pytest.mark.parametrize(
    ("arguments", "phrase"), [(["nowhere"], "no folder"), (["."], "holds no"), (["history", "--out", "r.pdf"], ".html")]
)
def test_a_wrong_call_is_refused(moecheck, tmp_path, arguments, phrase):
    write(tmp_path / "history", nights("."))
    refused = moecheck("report", *arguments)
    assert refused.code == 2 and phrase in refused.err
