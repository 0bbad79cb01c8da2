"""Nothing is lost to a kill, a full disk or a second writer."""

import resource
from itertools import count

import numpy as np
import pytest
from killing import FORK, finish, run_killed, start

from moecheck.checks.registry import read_snapshot
from moecheck.cli.exits import guarded
from moecheck.errors import UsageError
from moecheck.store.atomic import write_atomically
from moecheck.store.folder import is_snapshot, locked, read_attachment, write_baseline, write_snapshot
from moecheck.store.snapshot import CheckHeader, Manifest, Measurement, Snapshot


def edition(number, size=1000):
    """Every file says which edition it is of, and one file is this edition's alone."""
    measurements = {
        name: Measurement(CheckHeader(kind="task"), [{"edition": number}], {"a": np.full(size, number)})
        for name in ("first", "last", f"only-{number}")
    }
    return Snapshot(Manifest(role="baseline", recipe=str(number)), measurements, {"log.txt": str(number).encode()})


def edition_in(folder):
    stored = read_snapshot(folder)
    number = int(stored.manifest.recipe)
    assert list(stored.measurements) == ["first", "last", f"only-{number}"]
    assert all(m.records == [{"edition": number}] and m.arrays["a"][-1] == number for m in stored.measurements.values())
    return number


def assert_tidy(folder):
    assert {path.name for path in folder.iterdir()} == {"manifest.json", *read_snapshot(folder).manifest.files}
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.slow
@pytest.mark.parametrize("is_first", [False, True], ids=["replacing", "first"])
def test_a_kill_at_each_step_of_a_write(tmp_path, is_first):
    found = []
    for step in count(1):
        folder = tmp_path / str(step) / "baseline"
        if not is_first:
            write_snapshot(edition(1), folder)
        killed, _ = run_killed(lambda: write_snapshot(edition(2), folder), tmp_path, step)  # noqa: B023
        found.append(edition_in(folder) if is_snapshot(folder) else 0)
        if found[-1]:
            assert read_attachment(folder, "log.txt") == str(found[-1]).encode()
        write_baseline(edition(3), folder, replace=True)
        assert edition_in(folder) == 3
        assert_tidy(folder)
        if not killed:
            break
    assert found == sorted(found) and set(found) == {0 if is_first else 1, 2} and found.count(2) > 8


@pytest.mark.slow
def test_kills_in_a_row_with_no_write_that_finishes(tmp_path):
    folder = tmp_path / "baseline"
    write_snapshot(edition(0), folder)
    found = [0]
    for number, step in enumerate(np.random.default_rng(0).integers(8, 28, 25).tolist(), start=1):
        run_killed(lambda: write_snapshot(edition(number), folder), tmp_path, step)  # noqa: B023
        assert edition_in(folder) in (found[-1], number)
        found.append(edition_in(folder))
    write_baseline(edition(99), folder, replace=True)
    assert_tidy(folder)
    assert 2 < len(set(found)) < len(found)


def test_a_kill_at_each_step_of_writing_one_file(tmp_path):
    path = tmp_path / "page [1].html"
    for step in range(1, 5):
        write_atomically(path, b"old")
        assert list(tmp_path.iterdir()) == [path]
        assert run_killed(lambda: write_atomically(path, b"new"), tmp_path, step)[0]
        assert path.read_bytes() == (b"new" if step == 4 else b"old")


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: write_snapshot(edition(2, size=10**6), folder),
        lambda folder: write_atomically(folder / "log.txt", bytes(10**7)),
    ],
)
def test_a_write_that_runs_out_of_room_is_no_verdict_and_changes_nothing(tmp_path, capfd, write):
    folder = tmp_path / "baseline"
    write_snapshot(edition(1), folder)

    def cramped():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
        return guarded(lambda: write(folder), as_json=False)

    assert finish(start(cramped)) == 125
    assert "Free some space" in capfd.readouterr().err
    assert edition_in(folder) == 1 and read_attachment(folder, "log.txt") == b"1"
    assert_tidy(folder)


def test_a_reader_beside_two_writers_never_sees_a_mix(tmp_path):
    folder = tmp_path / "baseline"
    write_snapshot(edition(0), folder)

    def write(first):
        for number in range(first, first + 25):
            write_snapshot(edition(number), folder)

    writers, seen = [start(lambda first=first: write(first)) for first in (100, 200)], set()
    while any(writer.is_alive() for writer in writers):
        seen.add(edition_in(folder))
    assert [finish(writer) for writer in writers] == [0, 0]
    assert len(seen) > 2 and edition_in(folder) in (124, 224)
    assert_tidy(folder)


def test_of_several_who_record_at_once_one_wins_and_the_others_are_told(tmp_path):
    folder, together = tmp_path / "baseline", FORK.Barrier(4)

    def record(number):
        together.wait()
        try:
            write_baseline(edition(number), folder, replace=False)
        except UsageError as error:
            return 2 if "holds a baseline" in str(error) else 1

    codes = [finish(writer) for writer in [start(lambda number=number: record(number)) for number in range(4)]]
    assert sorted(codes) == [0, 2, 2, 2] and edition_in(folder) == codes.index(0)


def test_the_lock_loses_no_update_and_leaves_no_file(tmp_path):
    counter = tmp_path / "counter"
    counter.write_text("0")

    def add():
        for _ in range(50):
            with locked(tmp_path), locked(tmp_path):
                write_atomically(counter, str(int(counter.read_text()) + 1).encode())

    assert [finish(writer) for writer in [start(add) for _ in range(3)]] == [0, 0, 0]
    assert counter.read_text() == "150" and list(tmp_path.iterdir()) == [counter]
