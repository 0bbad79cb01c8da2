"""A server that fails gives no verdict unless it crashed, loses no finished item, and leaves no process."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
from marks import slow_cases
from serving import LOGS, TASK, journal, survivors, target, wait_for

from moecheck.checks.registry import read_snapshot
from moecheck.engines.server.crashes import cause_of_death

FLAGS = ["--no-baseline", "--out", "r", "--json"]


@pytest.fixture
def task_recipe(recipe, model):
    """Garbling is allowed, so a run's first request is the one that looks for NaN."""

    def write(env=None, server=None, **fields):
        server = {"concurrency": 1, **(server or {})}
        return recipe(target=target("vllm", model(), env, server, **fields), checks=["gsm8k"], tasks=TASK)

    return write


def items(folder):
    return read_snapshot(Path(folder)).measurements["gsm8k"].records


@pytest.mark.parametrize(
    ("fault", "words", "requests"),
    [
        ("cuts", "cut off", 7),
        ("refuses", "500", 7),
        *slow_cases(("hangs", "within 3 s", 7), ("busy", "Busy", 10)),
    ],
)
def test_in_mid_run(moecheck, task_recipe, fault, words, requests):
    server = {"request_timeout": 3} if fault == "hangs" else {}
    result = moecheck("run", task_recipe({"FAULT": fault, "FAULT_FROM": "6"}, server), *FLAGS)
    assert result.code == 125 and words in result.check("gsm8k")["summary"]
    assert (len(items("r")), len(journal("request")), survivors()) == (5, requests, [])


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("worker's SIGABRT", "Aborted"),
        *slow_cases(("dies", "illegal memory access"), ("SIGSEGV", "Segmentation fault")),
    ],
)
def test_a_crash_in_mid_run_is_a_failure(moecheck, task_recipe, fault, words):
    result = moecheck("run", task_recipe({"FAULT": fault, "FAULT_FROM": "6"}), *FLAGS)
    assert (result.code, result.causes("gsm8k")) == (1, ["crash"]) and words in result.out
    assert (len(items("r")), survivors()) == (5, []) and words in Path("r/server.log").read_text()


@pytest.mark.parametrize("fault", ["worker's SIGKILL", *slow_cases("SIGKILL")])
def test_a_kill_from_outside_is_no_verdict(moecheck, task_recipe, fault):
    assert moecheck("run", task_recipe({"FAULT": fault, "FAULT_FROM": "6"}), *FLAGS).code == 125


@pytest.mark.parametrize(
    ("script", "code"),
    [
        ("echo Loading weights took 1 s; kill -SEGV $$", 1),
        ("echo Loading weights took 1 s; exit 134", 1),
        ("echo Load weight end; echo RuntimeError: CUDA error: an illegal memory access was encountered; exit 1", 1),
        ("kill -SEGV $$", 125),
        ("echo Loading weights took 1 s; kill -KILL $$", 125),
        ("echo Loading weights took 1 s; echo 'what(): std::bad_alloc'; kill -ABRT $$", 125),
        ("echo Loading weights took 1 s; echo INFO prompt: Segmentation fault; exit 1", 125),
    ],
)
def test_a_crash_at_the_start_is_a_failure_only_once_the_model_could_run(moecheck, task_recipe, script, code):
    result = moecheck("run", task_recipe(server={"command": ["sh", "-c", script]}), *FLAGS)
    assert result.code == code and Path("r/server.log").exists()
    assert code == 125 or result.causes("process") == ["crash"]


@pytest.mark.parametrize("name", sorted(path.name for path in LOGS.glob("*.log") if "failures" not in path.name))
def test_no_recorded_log_of_a_server_that_did_not_crash_reads_as_a_crash(name):
    for line in (LOGS / name).read_text().splitlines():
        death = cause_of_death(line, None)
        assert death is None or not death.is_crash


@pytest.mark.slow
def test_a_busy_server_is_asked_again(moecheck, task_recipe):
    assert moecheck("run", task_recipe({"FAULT": "busy at times"}), *FLAGS).code == 0
    assert len(items("r")) == 12


def test_a_failed_start_shows_the_real_cause_and_keeps_the_log(moecheck, task_recipe):
    result = moecheck("run", task_recipe({"ONE_GROUP": "1"}, backend="flashinfer_cutlass"), *FLAGS)
    assert result.code == 125 and "says: ValueError: this kernel does not support" in result.err
    assert "root cause above" in Path("r/server.log").read_text()
    wait_for(lambda: not survivors())


@pytest.mark.parametrize(
    ("output", "code", "words"),
    [
        ((LOGS / "vllm-0.26-mistyped-backend.log").read_bytes(), 2, "invalid choice: 'tritton' (choose from 'aiter'"),
        (b"  Value error, Unknown moe_backend='tritton'. Expected one of ['auto'].", 2, "Expected one of ['auto']"),
        (b"  Value error, Unknown quantization method: fp9. Must be one of ['awq'].", 2, "method: fp9"),
        (b"sglang serve: error: unrecognized arguments: --tp-sise 2", 2, "--tp-sise"),
        (b"Error: No such option: --tp-size", 2, "--tp-size"),
        (b"1 validation error for TorchLlmArgs\nmoe_config.backend\n  Input should be 'AUTO' or", 2, "be 'AUTO'"),
        (b'error while handling argument "--cache-type-k": Unsupported cache type: q9', 2, "cache type: q9"),
        (b'error while handling argument "--device": invalid device: CUDA0', 125, "invalid device: CUDA0"),
        (b"RuntimeError: CUDA error: invalid argument", 125, "CUDA error"),
        (b"RuntimeError: CUDA error: invalid argument: in a kernel", 125, "CUDA error"),
        ((LOGS / "vllm-0.35-bf16-triton.log").read_bytes() + b"ValueError: no memory", 125, "says: ValueError: no m"),
    ],
    ids=range(11),
)
def test_a_refused_argument_is_the_callers_mistake(moecheck, task_recipe, output, code, words):
    Path("output").write_bytes(output)
    result = moecheck("run", task_recipe(server={"command": ["sh", "-c", "cat output; exit 2"]}), *FLAGS)
    assert result.code == code and words in result.err


@pytest.mark.slow
def test_a_server_that_never_gets_ready(moecheck, task_recipe):
    result = moecheck("run", task_recipe({"FAULT": "never ready"}, {"start_timeout": 3}), *FLAGS)
    assert result.code == 125 and "not ready within 3 s" in result.err and not survivors()


def test_a_server_that_is_not_installed(moecheck, task_recipe):
    result = moecheck("run", task_recipe(server={"command": ["no-such-vllm"]}), *FLAGS)
    assert result.code == 125 and "no-such-vllm is not installed" in result.err


@pytest.mark.slow
@pytest.mark.parametrize(("sent", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_signal_stops_the_server_too(moecheck, task_recipe, sent, code):
    env = {"FAULT": "hangs", "FAULT_FROM": "6", **({"ONE_GROUP": "1"} if sent == signal.SIGKILL else {})}
    command = [sys.executable, "-m", "moecheck", "run", task_recipe(env), *FLAGS]
    process = subprocess.Popen(command)
    wait_for(lambda: len(journal("request")) == 7 or process.poll() is not None)
    process.send_signal(sent)
    assert process.wait() == code
    wait_for(lambda: not survivors())
    if sent != signal.SIGKILL:
        assert len(items("r")) == 5


@pytest.mark.slow
def test_a_resumed_run_equals_an_uninterrupted_one(moecheck, task_recipe, monkeypatch):
    assert moecheck("run", task_recipe(), "--no-baseline", "--out", "whole").code == 0
    with monkeypatch.context() as inherited:  # in server.env, the fault would be a change of settings
        inherited.setenv("FAULT", "cuts")
        inherited.setenv("FAULT_FROM", "8")
        broken = moecheck("run", task_recipe(), "--no-baseline", "--json")
    assert moecheck("diff", "whole", broken.json["snapshot"]).code == 125
    assert "no unfinished run" in moecheck("run", task_recipe(backend="triton"), "--no-baseline", "--resume").err
    refused = moecheck("run", task_recipe(), "--no-baseline", "--resume", "--limit", 11)
    assert refused.code == 2 and "have changed" in refused.err
    before = len(journal("request"))
    resumed = moecheck("run", task_recipe(), "--no-baseline", "--resume", "--json")
    writing = [body for body in journal("request")[before:] if "prompt_logprobs" not in body]
    assert (resumed.code, len(writing)) == (0, 6)
    assert resumed.json["snapshot"] == broken.json["snapshot"] and items(resumed.json["snapshot"]) == items("whole")
