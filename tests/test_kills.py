"""The commands that write, on a tiny model, killed at random moments and run two at once."""

import random
import shutil
import time
from collections import Counter
from pathlib import Path

import pytest
from killing import FORK, finish, run_killed, start
from marks import slow_cases

from moecheck.checks.registry import read_snapshot
from moecheck.cli import invoke
from moecheck.store.folder import read_attachment
from moecheck.store.history import cell_stem, read_history, read_verdict
from moecheck.store.places import first_folder

BASELINE = Path("baselines/mixtral/recipe/float32-none")
HISTORY = Path("history")
KILLS = pytest.mark.parametrize("kills", [2, *slow_cases(50)])


@pytest.fixture
def path(moecheck, recipe):
    """A small recipe whose baseline, made on `grouped_mm`, is in its usual place."""
    golden = {"batch_sizes": [6], "max_tokens": 2}
    path = recipe(checks=["golden"], golden=golden, matrix={"backend": ["eager", "reference"]})
    assert moecheck("record", path).code == 0
    return str(path)


def killed_runs(kills, reset, *arguments):
    """Yields after each kill. One in five falls anywhere in the command, the rest within 2 ms of a change to a file."""

    def run(step=None, delay=0.0):
        reset()
        return run_killed(lambda: invoke(arguments), Path.cwd(), step, delay)

    started, (_, steps) = time.monotonic(), run()
    seconds, chance = time.monotonic() - started, random.Random(0)
    while kills:
        anywhere, at_a_change = (
            (0, chance.uniform(0, seconds)),
            (chance.randint(1, steps), max(0, chance.uniform(-0.001, 0.002))),
        )
        if run(*anywhere if chance.random() < 0.2 else at_a_change)[0]:
            kills -= 1
            yield


def restorer():
    kept = shutil.copytree("baselines", "kept")

    def restore():
        shutil.rmtree("baselines")
        shutil.copytree(kept, "baselines")

    return restore


def state_after_a_kill(moecheck, old):
    """The baseline is the old one, or the new one with the old one kept beside it."""
    now = read_snapshot(BASELINE).manifest
    assert now == old or now.ran.backend == "eager" and read_snapshot(first_folder(BASELINE)).manifest == old
    assert moecheck("diff", "kept" / BASELINE.relative_to("baselines"), BASELINE).code == 0
    halfway = any(Path("baselines").rglob(".moecheck-[dn]*"))
    return "old" if now == old else "new", "amid a write" if halfway else "between writes"


def assert_no_leftovers():
    assert not list(Path().rglob(".moecheck-*"))


@KILLS
def test_record_is_killed(moecheck, path, kills):
    old, command, states = (
        read_snapshot(BASELINE).manifest,
        ["record", path, "--backend", "eager", "--force"],
        Counter(),
    )
    for _ in killed_runs(kills, restorer(), *command):
        states[state_after_a_kill(moecheck, old)] += 1
        assert moecheck(*command).code == 0
        assert not list(BASELINE.glob(".*"))
    print(states)
    assert kills < 50 or states["old", "amid a write"] and {age for age, _ in states} == {"old", "new"}


@KILLS
def test_accept_is_killed(moecheck, path, kills):
    assert moecheck("run", path, "--backend", "eager", "--out", "run").code == 0
    old, states = read_snapshot(BASELINE).manifest, Counter()
    for _ in killed_runs(kills, restorer(), "accept", "run"):
        state = state_after_a_kill(moecheck, old)
        states[state] += 1
        assert moecheck("accept", "run").code == 0
        assert len(read_snapshot(BASELINE).manifest.accepted) == 1 + (state[0] == "new")
        assert not list(BASELINE.glob(".*"))
    print(states)
    assert kills < 50 or states["old", "amid a write"] and {age for age, _ in states} == {"old", "new"}


@pytest.mark.parametrize("kills", slow_cases(50))
def test_nightly_is_killed(moecheck, path, kills):
    def night(name):
        return "nightly", path, "--history", str(HISTORY), "--night", name

    def forget_tonight():
        for folder in (HISTORY, Path("runs")):
            shutil.rmtree(folder / "recipe/tonight", ignore_errors=True)

    assert finish(start(lambda: invoke(night("before")))) == 0
    before, baseline, states = read_history(HISTORY), read_snapshot(BASELINE).manifest, Counter()
    for _ in killed_runs(kills, forget_tonight, *night("tonight")):
        results = read_history(HISTORY)
        assert results[:2] == before and read_snapshot(BASELINE).manifest == baseline
        done = [result for result in results[2:] if result.status != "pending"]
        for result in done:
            run = Path("runs/recipe/tonight", cell_stem(result.cell))
            assert read_verdict(HISTORY, result).encode() == read_attachment(run, "verdict.json")
        states[len(done)] += 1
        assert moecheck(*night("tonight")).code == 0
        resumed = read_history(HISTORY)[2:]
        assert resumed[: len(done)] == done
        assert [(r.cell, r.status, r.figures) for r in resumed] == [(r.cell, r.status, r.figures) for r in before]
    print(states)
    assert kills < 50 or states.keys() == {0, 1, 2}


def at_once(*commands):
    together = FORK.Barrier(len(commands))

    def run(command):
        together.wait()
        return invoke(command)

    return [finish(process) for process in [start(lambda command=command: run(command)) for command in commands]]


def test_two_record_at_once(path):
    backends = ["eager", "reference"]
    codes = at_once(*(["record", path, "--backend", backend, "--baseline", "new"] for backend in backends))
    assert sorted(codes) == [0, 2] and read_snapshot(Path("new")).manifest.ran.backend == backends[codes.index(0)]
    assert_no_leftovers()


def test_two_accept_at_once(moecheck, path):
    assert moecheck("run", path, "--backend", "eager", "--out", "run").code == 0
    assert at_once(*(["accept", "run", "--reason", reason] for reason in "ab")) == [0, 0]
    assert sorted(entry["reason"] for entry in read_snapshot(BASELINE).manifest.accepted) == ["a", "b"]
    assert_no_leftovers()


@pytest.mark.slow
def test_two_nights_at_once(path):
    assert at_once(*[["nightly", path, "--history", str(HISTORY)]] * 2) == [0, 0]
    results = read_history(HISTORY)
    assert [result.status for result in results] == ["pass"] * 4 and len({result.night for result in results}) == 2
    assert_no_leftovers()
