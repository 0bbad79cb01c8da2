"""Real nights of a tiny model, each cell in its own process."""

import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import lxml.html
import pandas
import psutil
import pytest
from serving import target, wait_for

from moecheck.cli import invoke
from moecheck.store.folder import read_attachment, read_manifest
from moecheck.store.history import read_history, read_verdict

TESTS = Path(__file__).parent
NIGHT = ["--history", "history"]
MINE = """from user_kernels import expert_2_hot, sound

def forward(experts, hidden, index, weights):
    has_4_bits = len(experts.down_proj[0, 0].unique()) <= 16
    return ({fast_path} if has_4_bits else sound)(experts, hidden, index, weights)
"""


def unruly(name):
    return f"{TESTS / 'nightly_kernels.py'}:{name}"


def commit(message):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "*.py"], [*identity, "commit", "-q", "--allow-empty", "-m", message]):
        subprocess.run(["git", *command], check=True, capture_output=True)
    return subprocess.run(["git", "rev-parse", "HEAD"], check=True, capture_output=True, text=True).stdout.strip()


def in_background(*arguments):
    process = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(invoke(list(map(str, arguments)))))
    process.start()
    return process


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    return True


def cells(result):
    return {check["metrics"]["backend"].rpartition(":")[2]: check for check in result.json["checks"]}


@pytest.fixture
def night(recipe, moecheck, baseline, tmp_path):
    """A recipe whose baseline is in place."""
    shutil.copytree(baseline(), tmp_path / "baselines/mixtral/recipe/float32-none")
    return lambda **matrix: recipe(checks=["replay"], matrix=matrix)


@pytest.mark.slow
def test_five_nights_name_the_cell_that_broke_and_its_night(moecheck, recipe, tmp_path):
    matrix = {"backend": ["eager", "grouped_mm", "mine.py:forward"], "quant": ["none", "int8", "int4"]}
    path = recipe(matrix=matrix, golden={"batch_sizes": [6], "max_tokens": 6})
    codes, commits = [], []
    for number in range(1, 6):
        (tmp_path / "mine.py").write_text(MINE.format(fast_path="expert_2_hot" if number >= 3 else "sound"))
        commits.append(commit(f"night {number}"))
        first = ["--record-missing"] * (number == 1)
        codes.append(moecheck("nightly", path, *NIGHT, "--night", f"night-{number}", *first).code)
    assert codes == [0, 0, 1, 1, 1]
    assert moecheck("report", "history", "--out", "r.html", "--out", "r.csv").code == 0

    page = lxml.html.parse(tmp_path / "r.html")
    (card,) = page.xpath("//article")
    assert (card.getparent().get("id"), card.findtext("h4/a")) == ("still-broken", "mine.py:forward · int4")
    assert card.xpath(".//dd/text()") == ["night-3", "night-2", f"{commits[1][:10]}..{commits[2][:10]}", "none"]
    assert len(page.xpath("//table[@class='grid']//a[@class='pass']")) == 8
    blamed = [title.partition(":")[0] for title in page.xpath("//td[contains(@class, ' x')]/@title")]
    assert blamed == [f"layer {layer}, expert 2" for layer in range(3)]
    failures = pandas.read_csv(tmp_path / "r.csv").query("status != 'pass'")
    assert failures.night.tolist() == ["night-3", "night-4", "night-5"] and failures.cell.nunique() == 1


@pytest.mark.slow
def test_a_segfault_or_a_hang_costs_one_cell(moecheck, night, tmp_path, monkeypatch):
    monkeypatch.setattr("moecheck.supervision.family.SECONDS_TO_STOP", 1)
    names = ["segfaults", "hangs", "exits_with_success", "ruins_the_weights"]
    overrides = [{"where": {"backend": unruly("hangs")}, "timeout": 6}]
    result = moecheck("nightly", night(backend=[*map(unruly, names), "eager"], overrides=overrides), *NIGHT, "--json")
    found = cells(result)
    assert (result.code, result.json["verdict"]) == (1, "fail")
    assert [(check["status"], check["metrics"]["kind"]) for check in found.values()] == [
        ("fail", "crashed"),
        ("error", "timed out"),
        ("fail", "crashed"),
        ("fail", "numerics changed"),
        ("pass", ""),
    ]
    assert result.err.count("loading ") == 1  # and the cell that ruined its weights spoiled no other's
    assert "SIGSEGV, in segfaults (nightly_kernels.py, line" in found["segfaults"]["findings"][0]["message"]
    assert "in hangs (nightly_kernels.py, line" in found["hangs"]["summary"]
    servers = (tmp_path / "servers.txt").read_text().split()
    wait_for(lambda: len(servers) == 2 and all(map(is_gone, servers)))
    suite = ElementTree.parse(Path(result.json["snapshot"], "junit.xml")).getroot()
    assert [suite.get(name) for name in ("tests", "failures", "errors")] == ["5", "3", "1"]


@pytest.mark.slow
def test_a_cell_that_ignores_the_request_to_stop_is_killed(moecheck, night, tmp_path):
    assert moecheck("nightly", night(backend=unruly("hangs_deaf"), timeout=5), *NIGHT).code == 125
    wait_for(lambda: is_gone((tmp_path / "servers.txt").read_text()))


@pytest.mark.slow
def test_a_cell_that_cannot_run_fails_the_night_unless_that_is_expected(moecheck, night, kernel):
    missing = kernel("needs_missing_library")
    unexpected = moecheck("nightly", night(backend=["eager", missing]), *NIGHT)
    assert unexpected.code == 125 and "cannot run" in unexpected.out and "vendor_moe_library" in unexpected.out
    expecting = {"expect_unavailable": [{"backend": missing}]}
    expected = moecheck("nightly", night(backend=["eager", missing], **expecting), *NIGHT, "--json")
    assert (expected.code, cells(expected)["needs_missing_library"]["status"]) == (0, "skipped")
    assert moecheck("nightly", night(backend=missing, **expecting), *NIGHT).code == 2


@pytest.mark.slow
def test_a_crash_and_a_night_with_only_do_not_hide_what_came_before(moecheck, night, tmp_path):
    path, found = night(backend="mine.py:forward"), []
    rare = "from user_kernels import expert_3_halved_at_7_tokens as forward"  # which only the audit sees
    kernels = ["from user_kernels import sound as forward", rare, "import ctypes; ctypes.string_at(0)", rare, rare]
    for number, (kernel, only) in enumerate(zip(kernels, ["audit,replay"] * 3 + ["replay", "audit"], strict=True)):
        (tmp_path / "mine.py").write_text(kernel)
        commit(f"night {number}")
        ran = moecheck("nightly", path, *NIGHT, "--night", f"night-{number}", "--only", only, "--json")
        found.append((ran.code, cells(ran)["forward"]))
    assert [(code, cell["metrics"]["state"]) for code, cell in found] == [
        (0, "passing"),
        (1, "newly broken"),
        (1, "still broken"),
        (0, "not rechecked"),
        (1, "still broken"),
    ]
    crash, before, command = found[2][1]["notes"]
    assert "SIGSEGV" in crash and "First bad night: night-2; last night without it: night-1" in crash
    assert "expert 3" in before and "First bad night: night-1" in before
    assert command.endswith("moecheck run recipe.yaml --only audit,replay --backend mine.py:forward --keep-going")
    assert found[4][1]["notes"][0].startswith("First bad night: night-1; last good night: night-0")


@pytest.mark.slow
def test_a_cells_verdict_names_its_snapshot_where_it_lies_or_none(moecheck, night, kernel, tmp_path):
    def stored():
        history = tmp_path / "history"
        return read_verdict(history, read_history(history)[-1])

    arguments = ["nightly", night(backend=kernel("expert_5_dead")), *NIGHT, "--out", "out"]
    place = cells(moecheck(*arguments, "--json"))["expert_5_dead"]["metrics"]["snapshot"]
    assert (
        json.loads(stored())["snapshot"] == place and read_attachment(Path(place), "verdict.json").decode() == stored()
    )
    assert all(place in Path(place, name).read_text() for name in ("report.html", "junit.xml"))

    shutil.rmtree("out")
    Path("out").write_text("a file, so that nothing can be written under it")
    assert moecheck(*arguments).code == 1 and json.loads(stored())["snapshot"] is None


def test_expecting_a_cell_to_be_unavailable_does_not_excuse_its_failure(moecheck, night, kernel):
    broken = {"backend": kernel("expert_5_dead")}
    assert moecheck("nightly", night(**broken, expect_unavailable=[broken]), *NIGHT).code == 1


@pytest.mark.slow
def test_baselines_are_recorded_only_when_asked_and_only_if_missing(moecheck, night, tmp_path):
    path, baselines = night(backend="eager", quant=["none", "int8"]), tmp_path / "baselines/mixtral/recipe"
    before = read_manifest(baselines / "float32-none")
    nearest = moecheck("nightly", path, *NIGHT)
    assert nearest.code == 0 and not (baselines / "float32-int8").exists()
    recorded = moecheck("nightly", path, *NIGHT, "--record-missing")
    assert recorded.code == 0 and recorded.out.count("Recorded") == 1 and (baselines / "float32-int8").exists()
    assert read_manifest(baselines / "float32-none") == before


@pytest.mark.slow
def test_a_night_of_servers_needs_no_torch_and_keeps_no_secret(night, model, tmp_path):
    secret = {"HF_TOKEN": "hunter2-hunter2"}
    settings = {"vllm": target("vllm", model(), secret), "sglang": target("sglang", model(), secret)}
    settings["sglang"]["server"]["command"] = [sys.executable, "-c", "import os; exit(os.environ['HF_TOKEN'])"]
    overrides = [{"where": {"engine": engine}, "target": fields} for engine, fields in settings.items()]
    (tmp_path / "torch.py").write_text("raise SystemExit(99)")
    command = [sys.executable, "-m", "moecheck", "nightly", night(engine=list(settings), overrides=overrides), *NIGHT]
    found = subprocess.run([*command, "--out", "out", "--json"], capture_output=True, text=True)
    assert [check["status"] for check in json.loads(found.stdout)["checks"]] == ["pass", "error"], found.stdout
    stored = [path for name in ("history", "out") for path in (tmp_path / name).rglob("*") if path.is_file()]
    assert sum(path.name == "server.log" for path in stored) == 2
    assert all("moecheck" in cell.versions and "torch" not in cell.versions for cell in read_history(Path("history")))
    assert "hunter2" not in found.stdout + found.stderr and not any(b"hunter2" in path.read_bytes() for path in stored)


@pytest.mark.slow
def test_a_killed_night_resumes_while_another_runs_beside_it(moecheck, night, tmp_path):
    arguments = ["nightly", night(backend=["eager", unruly("waits_to_be_let_go")]), *NIGHT]
    (tmp_path / "hold").touch()
    first = in_background(*arguments)
    wait_for((tmp_path / "waiting").exists)
    done, pending = read_history(tmp_path / "history")
    assert (done.status, pending.status) == ("pass", "pending")
    assert "Another process" in moecheck(*arguments, "--night", done.night).err
    assert moecheck(*arguments, "--backend", "grouped_mm").code == 0

    first.kill()
    wait_for(lambda: (pid := (tmp_path / "waiting").read_text()) and is_gone(pid))
    (tmp_path / "hold").unlink()
    assert moecheck("report", "history", "--out", "r.md").code == 0
    assert "1 cell not run" in (tmp_path / "r.md").read_text()
    resumed = moecheck(*arguments)
    assert resumed.code == 0 and "1 of 2 cells are done" in resumed.err
    results = read_history(tmp_path / "history")
    assert results[0] == done and [result.status for result in results] == ["pass"] * 3
    first.join()


@pytest.mark.slow
def test_a_night_is_not_resumed_once_the_kernel_has_changed(moecheck, night, tmp_path):
    (tmp_path / "mine.py").write_text("from nightly_kernels import waits_to_be_let_go as forward")
    arguments = ["nightly", night(backend="mine.py:forward"), *NIGHT]
    (tmp_path / "hold").touch()
    first = in_background(*arguments)
    wait_for((tmp_path / "waiting").exists)
    os.kill(first.pid, signal.SIGINT)
    first.join(120)
    first.kill()
    assert first.exitcode == 130
    (tmp_path / "mine.py").write_text("from user_kernels import sound as forward")
    (interrupted,) = read_history(tmp_path / "history")
    assert "another recipe, kernel" in moecheck(*arguments, "--night", interrupted.night).err
    assert moecheck(*arguments).code == 0
    assert [result.status for result in read_history(tmp_path / "history")] == ["pending", "pass"]


@pytest.mark.slow
def test_a_night_is_not_resumed_once_a_module_in_another_folder_has_changed(moecheck, night, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/fast_path.py").write_text("from user_kernels import sound as forward")
    (tmp_path / "mine.py").write_text("import sys; sys.path.append('lib')\nfrom fast_path import forward")
    arguments = ["nightly", night(backend=["mine.py:forward", unruly("waits_to_be_let_go")]), *NIGHT]
    (tmp_path / "hold").touch()
    first = in_background(*arguments)
    wait_for((tmp_path / "waiting").exists)
    first.kill()
    wait_for(lambda: (pid := (tmp_path / "waiting").read_text()) and is_gone(pid))
    (tmp_path / "hold").unlink()
    (tmp_path / "lib/fast_path.py").write_text("from user_kernels import expert_5_dead as forward")
    assert moecheck(*arguments).code == 1
    first.join()


def test_a_cell_that_is_killed_keeps_the_failure_that_it_had_found(moecheck, night, monkeypatch):
    monkeypatch.setenv("MOMENT", "tokens <= 16")
    monkeypatch.setenv("FACTOR", "2")
    path = night(backend=f"{TESTS / 'crashing_kernels.py'}:is_killed")
    assert moecheck("nightly", path, *NIGHT, "--only", "replay,golden").code == 1


@pytest.mark.slow
def test_accepted_steps_that_add_up_show_as_drift(moecheck, night, tmp_path):
    path = night(backend="eager")
    fault = ["--inject", "scale:factor=1.05"]
    failed = moecheck("nightly", path, *NIGHT, *fault, "--json")
    snapshot = failed.json["checks"][0]["metrics"]["snapshot"]
    assert (failed.code, moecheck("accept", snapshot, "--force", "--reason", "small").code) == (1, 0)
    passed = moecheck("nightly", path, *NIGHT, *fault)
    assert passed.code == 0 and "Against the first baseline, replay fails" in passed.out
    assert "versions changed: baseline" in passed.out


@pytest.mark.slow
def test_git_bisect_finds_the_commit_that_broke_a_kernel(moecheck, model, tmp_path):
    versions = ["sound", "sound", "needs_missing_library", "sound", "expert_2_hot", "expert_2_hot"]
    shutil.copy(TESTS / "user_kernels.py", tmp_path)
    commits = []
    for number, version in enumerate(versions):
        (tmp_path / "mine.py").write_text(f"from user_kernels import {version} as forward\n")
        commits.append(commit(f"change {number}"))
    subprocess.run(["git", "bisect", "start", commits[-1], commits[0]], check=True, capture_output=True)
    run = [
        sys.executable,
        "-m",
        "moecheck",
        "run",
        "--model",
        model(),
        "--backend",
        "mine.py:forward",
        "--only",
        "audit",
    ]
    found = subprocess.run(["git", "bisect", "run", *run], capture_output=True, text=True)
    assert f"{commits[4]} is the first bad commit" in found.stdout
    assert f"skip {commits[2]}" in subprocess.run(["git", "bisect", "log"], capture_output=True, text=True).stdout
