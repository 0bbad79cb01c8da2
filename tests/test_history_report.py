"""What `moecheck report` makes of a history. The histories are made up; test_nightly.py has real ones."""

import json

import lxml.html
import numpy as np
import pandas
import pytest
from made_up_history import broken, healthy_figures, result, write

from moecheck.reports.history.overview import Overview
from moecheck.store.history import Figure

FIELDS = {
    ".": {},
    "n": broken(),
    "q": broken("quality fell", "gsm8k went from 0.8 to 0.5."),
    "e": broken("cannot run", "Out of memory."),
    "u": {"status": "skipped", "kind": "cannot run"},
    "-": {"status": "pending"},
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
        (".nnq", "still broken", 2, 1),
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
    story = dict(cell.story())
    assert cell.state == state
    assert story.get("first bad night") == (first_bad and f"2030-01-0{first_bad}")
    if last_good:
        assert story["last good night"] == f"2030-01-0{last_good}"
        assert story["commits"] == f"{last_good - 1:010d}..{first_bad - 1:010d}"


@pytest.mark.parametrize(("pattern", "outcome"), [(".", "pass"), ("-", "error"), ("e", "error"), ("n", "fail")])
def test_a_cell_that_did_not_pass_is_never_covered_by_one_that_did(pattern, outcome):
    assert overview(nights("."), nights(pattern, "other")).outcome == outcome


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


def test_a_cell_that_left_the_matrix_leaves_the_report_but_another_jobs_stays():
    weekly = [result(0, "weekly", job="weekly", **broken())]
    cells = overview(nights("." * 9), nights("n", "dropped"), nights("." * 7 + "n", "left out once"), weekly).cells
    assert {cell.latest.backend for cell in cells} == {"eager", "left out once", "weekly"}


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
