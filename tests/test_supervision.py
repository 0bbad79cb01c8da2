"""A kernel cannot take the verdict with it."""

import faulthandler
import json
import os
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from killing import finish, start
from marks import slow_cases
from serving import wait_for
from test_nightly import commit, is_gone

import moecheck as api
from moecheck.checks.registry import read_snapshot
from moecheck.engines.transformers.decoding.continuous import MAX_SLOTS
from moecheck.errors import UsageError
from moecheck.store.folder import is_snapshot, read_manifest

slow = pytest.mark.slow

TESTS = Path(__file__).parent
REPORTS = {"verdict.json", "verdict.md", "junit.xml", "report.html"}
MOECHECK = [sys.executable, "-m", "moecheck"]
IN_DECODING = "tokens <= 16"  # which comes after replay's prefill


def unruly(name):
    return f"{TESTS / 'crashing_kernels.py'}:{name}"


def reports_in(folder):
    return REPORTS & {path.name for path in Path(folder).iterdir()}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("moecheck.supervision.family.SECONDS_TO_STOP", 1)


@pytest.fixture
def replay(model, baseline):
    return ["run", "--model", model(), "--baseline", baseline(), "--only", "replay"]


@pytest.mark.parametrize(
    "name",
    [
        "c_exit",
        "aborts",
        "segfaults",
        *slow_cases("c_raw_exit", "os_exit", "segfaults_in_a_thread", "segfaults_beside_a_fork"),
    ],
)
def test_a_crash_is_a_failure_with_its_layer_and_token_count(shell, replay, name):
    result = shell(*replay, "--backend", unruly(name), "--out", "r", "--json")
    (finding,) = result.check("replay")["findings"]
    tokens = int(re.search(r"tokens=(\d+)", result.err)[1])
    assert (result.code, finding["cause"], finding["layers"], finding["token_counts"]) == (1, "crash", [1], [tokens])
    assert reports_in("r") == REPORTS and json.loads(Path("r/verdict.json").read_text())["verdict"] == "fail"


def test_the_heat_map_shows_a_crash_and_blames_no_expert(shell, model):
    assert shell("audit", "--model", model(), "--backend", unruly("segfaults"), "--out", "r").code == 1
    page = Path("r/report.html").read_text()
    assert "A crash, in or after the kernel's call in layer 1." in page and "every expert" not in page


def test_the_healthy_twin_passes_and_a_crash_replaces_its_reports(shell, moecheck, replay, baseline):
    assert shell(*replay, "--backend", unruly("prints"), "--out", "r", "--json").json["verdict"] == "pass"
    crashed = shell(*replay, "--backend", unruly("segfaults"), "--out", "r")
    assert crashed.code == 1 and "SIGSEGV, in _segfault (crashing_kernels.py, line" in crashed.out
    assert "<failure" in Path("r/junit.xml").read_text() and moecheck("diff", baseline(), "r").code == 1


@pytest.mark.parametrize("command", ["audit", *slow_cases("record", "selftest")])
def test_the_other_commands_are_supervised_too(shell, model, baseline, command):
    baseline()
    result = shell(command, "--model", model(), "--backend", unruly("c_exit"), "--json")
    assert (result.code, result.check("audit")["findings"][0]["layers"]) == (1, [1])
    assert not Path("baselines").exists()


@pytest.mark.parametrize("line", ["os._exit(0)", "ctypes.string_at(0)"])
def test_a_crash_at_import(shell, replay, line):
    Path("mine.py").write_text(f"import ctypes, os\n{line}\n")
    result = shell(*replay, "--backend", "mine.py:forward", "--out", "r", "--json")
    assert result.code == 1 and "during the kernel's import" in result.out and reports_in("r") == REPORTS
    assert shell(*replay, "--backend", "mine.py:forward", "--dry-run").code == 1


@slow
@pytest.mark.parametrize(("name", "factor", "code"), [("segfaults_at_shutdown", 1, 0), ("exits_at_shutdown", 2, 1)])
def test_nothing_at_shutdown_changes_the_verdict(replay, tmp_path, monkeypatch, name, factor, code):
    monkeypatch.setenv("FACTOR", str(factor))
    command = [*MOECHECK, *replay, "--backend", unruly(name), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (code, "fail" if code else "pass")
    assert ("crashed at its exit" in done.stderr) == (name == "segfaults_at_shutdown")


@pytest.mark.parametrize("name", ["is_killed", "is_terminated"])
def test_a_kill_from_outside_is_no_verdict(shell, replay, name):
    result = shell(*replay, "--backend", unruly(name), "--json")
    assert result.code == 125 and "from outside" in result.check("replay")["summary"]


@pytest.mark.parametrize("name", ["segfaults", "is_killed"])
def test_a_failure_that_was_found_earlier_is_not_lost(shell, replay, monkeypatch, name):
    monkeypatch.setenv("MOMENT", IN_DECODING)
    monkeypatch.setenv("FACTOR", "2")
    result = shell(*replay[:-1], "replay,golden", "--backend", unruly(name), "--json")
    assert (result.code, result.check("replay")["status"]) == (1, "fail")
    assert result.check("golden")["status"] == ("fail" if name == "segfaults" else "error")


@slow
def test_finished_items_outlast_a_crash(shell, recipe, monkeypatch):
    items = 3 * MAX_SLOTS["cpu"]  # or all would finish in one step
    tasks = {"gsm8k": {"data": "builtin", "limit": items, "shots": 0, "max_tokens": 4}}
    flags = [
        "run",
        recipe(checks=["golden", "gsm8k"], golden={"batch_sizes": [6], "max_tokens": 2}, tasks=tasks),
        "--backend",
        unruly("segfaults"),
        "--no-baseline",
    ]
    monkeypatch.setenv("MOMENT", "False")
    calls = shell(*flags, "--out", "whole", "--json").json["target"]["ran"]["calls"]
    monkeypatch.setenv("MOMENT", f"call == {calls * 3 // 4}")
    assert shell(*flags, "--out", "r").code == 1
    assert 0 < len(read_snapshot(Path("r")).measurements["gsm8k"].records) < items
    monkeypatch.setenv("MOMENT", "False")
    assert shell(*flags, "--out", "r", "--resume", "--json").json["target"]["ran"]["calls"] < calls
    whole, resumed = (read_snapshot(Path(name)).measurements["gsm8k"].records for name in ("whole", "r"))
    assert resumed == whole


@slow
def test_a_deadlock_that_ignores_sigterm_times_out(shell, replay):
    result = shell(*replay, "--backend", unruly("deadlocks"), "--timeout", "4", "--json")
    assert result.code == 125 and "No progress for 4 s in layer 1" in result.check("replay")["summary"]
    assert all(map(is_gone, Path("pids").read_text().split()))


@slow
def test_the_timeout_is_for_one_call_and_not_for_the_run(shell, model, baseline, monkeypatch):
    baseline()
    monkeypatch.setenv("MOMENT", "True")
    result = shell("audit", "--model", model(), "--backend", unruly("dawdles"), "--timeout", "4", "--json")
    assert result.code == 0 and result.json["target"]["ran"]["calls"] > 50


@pytest.mark.parametrize("seconds", ["0", "-1", "nan"])
def test_a_timeout_that_cannot_be_is_refused(moecheck, seconds):
    result = moecheck("audit", "--timeout", seconds)
    assert result.code == 2 and "above 0" in result.err


@pytest.mark.parametrize(
    ("sent", "code"), [(signal.SIGKILL, -9), *slow_cases((signal.SIGTERM, 143), (signal.SIGINT, 130))]
)
def test_a_signal_ends_even_a_deadlock_and_leaves_no_process(shell, replay, sent, code):
    process = shell.start(*replay, "--backend", unruly("deadlocks"))
    try:
        wait_for(Path("pids").exists)
        os.kill(process.pid, sent)
        wait_for(lambda: all(map(is_gone, Path("pids").read_text().split())), 30)
        assert finish(process) == code
    finally:
        process.kill()


@slow
def test_git_bisect_goes_on_past_a_crash(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commits = []
    for number, name in enumerate(["healthy", "healthy", "c_exit", "segfaults", "segfaults"]):
        source = f"import sys\nsys.path.append({str(TESTS)!r})\nfrom crashing_kernels import {name} as forward\n"
        Path("mine.py").write_text(source)
        commits.append(commit(f"change {number}"))
    subprocess.run(["git", "bisect", "start", commits[-1], commits[0]], check=True, capture_output=True)
    run = [*MOECHECK, "audit", "--model", model(), "--layers", "0", "--backend", "mine.py:forward"]
    found = subprocess.run(["git", "bisect", "run", *run], capture_output=True, text=True)
    assert f"{commits[2]} is the first bad commit" in found.stdout


@pytest.mark.parametrize(
    ("flags", "code"),
    [(["no-such-recipe.yaml"], 2), (["--backend", "no_such"], 2), (["--backend", "no_such_library:forward"], 125)],
)
def test_old_reports_go_before_anything_else_and_the_measurements_stay(moecheck, replay, baseline, flags, code):
    assert moecheck(*replay, "--out", "r").code == 0 and reports_in("r") == REPORTS
    assert moecheck(*replay, "--out", "r", *flags).code == code
    assert not reports_in("r") and not REPORTS & set(read_manifest(Path("r")).files)
    assert moecheck("diff", baseline(), "r").code == 0


def test_old_reports_go_even_from_a_folder_that_is_refused(moecheck, replay):
    assert moecheck(*replay, "--out", "r").code == 0
    Path("r/notes.txt").write_text("mine")
    assert moecheck(*replay, "--out", "r").code == 2 and not reports_in("r") and Path("r/notes.txt").exists()


def test_a_baseline_and_a_folder_of_strangers_keep_every_file(moecheck, replay, baseline):
    assert moecheck(*replay, "--out", "r").code == 0
    Path("other").mkdir()
    Path("other/junit.xml").write_text("<testsuites/>")
    for folder, flags in [("r", ["--baseline", "r"]), ("r", ["--reference", "r"]), (baseline(), []), ("other", [])]:
        before = {path: path.read_bytes() for path in Path(folder).iterdir()}
        assert moecheck(*replay, "--out", folder, *flags).code == 2
        assert {path: path.read_bytes() for path in Path(folder).iterdir()} == before


@pytest.fixture(params=[pytest.param(2, id="failing"), pytest.param(1, id="healthy")])
def fails(request, monkeypatch):
    monkeypatch.setenv("FACTOR", str(request.param))
    return request.param != 1


def test_a_folder_that_cannot_be_written_hides_no_failure(shell, replay, fails):
    Path("file").touch()
    result = shell(*replay, "--backend", unruly("prints"), "--out", "file/r", "--json")
    assert (result.code, result.json["verdict"]) == ((1, "fail") if fails else (125, "error"))
    assert "Cannot write" in result.out


def test_a_full_disk_hides_no_failure(shell, replay, fails):
    def cramp():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))

    result = shell(*replay, "--backend", unruly("prints"), "--out", "r", before=cramp)
    assert (result.code, "FAIL" in result.out) == ((1, True) if fails else (125, False))
    assert not is_snapshot(Path("r"))


def test_an_output_in_cp1252(shell, replay, fails):
    result = shell(*replay, "--backend", unruly("prints"), before=lambda: sys.stdout.reconfigure(encoding="cp1252"))
    assert (result.code, "FAIL" in result.out, "PASS" in result.out) == (fails, fails, not fails)


def test_a_pipe_that_closes(shell, replay, fails):
    def close_the_pipe():
        reading, writing = os.pipe()
        os.close(reading)
        os.dup2(writing, 1)
        os.dup2(writing, 2)

    assert shell(*replay, "--backend", unruly("prints"), "--out", "r", before=close_the_pipe).code == fails
    assert read_snapshot(Path("r")).measurements["replay"].records


def test_an_output_that_is_full(shell, replay, fails):
    if not Path("/dev/full").exists():
        pytest.skip("needs /dev/full")
    result = shell(*replay, "--backend", unruly("prints"), before=lambda: os.dup2(os.open("/dev/full", os.O_WRONLY), 1))
    assert result.code == (1 if fails else 125) and "Cannot print the verdict" in result.err


def test_wrong_input_in_mid_run_does_not_hide_an_earlier_failure(moecheck, replay, monkeypatch, fails):
    def refuse(*_):
        raise UsageError("The prompt is too long.")

    monkeypatch.setattr("moecheck.engines.transformers.engine.decode_plainly", refuse)
    result = moecheck(*replay[:-1], "replay,golden", "--backend", unruly("prints"), "--json")
    assert result.code == (1 if fails else 2) and "too long" in result.out


@pytest.mark.parametrize("name", ["c_exit", "c_quick_exit", "os_exit"])
def test_from_python_an_exit_is_no_success(model, baseline, capfd, name):
    def audit():
        faulthandler.disable()
        api.audit(model=model(), backend=unruly(name), layers=[1])

    baseline()
    assert finish(start(audit)) == 1 and "Crash in layer 1" in capfd.readouterr().err


@slow
@pytest.mark.parametrize("name", ["c_exit", "prints"])
def test_an_exit_cannot_turn_pytest_green(model, tmp_path, name):
    call = f"moecheck.audit(model={str(model())!r}, backend={unruly(name)!r}, layers=[1])"
    (tmp_path / "test_mine.py").write_text(f"import moecheck\n\ndef test_kernel():\n    assert {call}\n")
    done = subprocess.run([sys.executable, "-m", "pytest"], capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode != 0) == ("crashing_kernels.py" in done.stderr) == (name == "c_exit"), done.stderr
