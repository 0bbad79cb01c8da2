"""run --resume on the transformers engine."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from serving import TASK, target, wait_for

from moecheck.checks.registry import read_snapshot
from moecheck.store.folder import is_snapshot, write_snapshot

GOLDEN = {"batch_sizes": [6], "max_tokens": 2}
KERNEL = "from transformers.integrations.moe import grouped_mm_experts_forward as forward\n"


@pytest.fixture
def recipe(recipe):
    """With a short golden too: these tasks have no baseline, and alone could not fail."""
    return lambda checks, **fields: recipe(checks=["golden", *checks], golden=GOLDEN, **fields)


def items(folder):
    return read_snapshot(Path(folder)).measurements["gsm8k"].records


def test_an_edited_kernel_does_not_inherit_the_old_ones_items(moecheck, recipe):
    flags = ["run", recipe(checks=["gsm8k"], tasks=TASK), "--backend", "mine.py:forward", "--no-baseline", "--out", "r"]
    Path("mine.py").write_text(KERNEL)
    assert moecheck(*flags).code == moecheck(*flags, "--resume").code == 0
    Path("mine.py").write_text(f"{KERNEL}# faster now\n")
    refused = moecheck(*flags, "--resume")
    assert refused.code == 2 and "the kernel's checksum" in refused.err and len(items("r")) == 12


@pytest.mark.slow
def test_a_run_that_was_killed_is_resumed(moecheck, recipe, kernel):
    tasks = {"gsm8k": {"data": "builtin", "limit": 300, "shots": 0, "max_tokens": 8}}
    backend = kernel("stalls_once_saved")
    flags = ["run", recipe(checks=["gsm8k"], tasks=tasks), "--backend", backend, "--no-baseline", "--out"]
    Path("hold").touch()
    process = subprocess.Popen([sys.executable, "-m", "moecheck", *flags, "r"])
    wait_for(lambda: is_snapshot(Path("r")) or process.poll() is not None)
    process.kill()
    assert process.wait() == -signal.SIGKILL and 0 < len(items("r")) < 300
    Path("hold").unlink()
    assert moecheck(*flags, "r", "--resume").code == moecheck(*flags, "whole").code == 0
    assert items("r") == items("whole")


@pytest.fixture
def task(recipe):
    return ["run", recipe(checks=["gsm8k"], tasks=TASK), "--no-baseline", "--out", "r"]


def assert_refused(result, words):
    assert result.code == 2 and words in result.err and len(items("r")) == 12


def test_a_run_that_could_not_have_failed_keeps_its_items(moecheck, recipe):
    always_met = recipe(checks=["gsm8k"], tasks={"gsm8k": TASK["gsm8k"] | {"expect": {"score": 0.0}}})
    result = moecheck("run", always_met, "--no-baseline", "--out", "r", "--only", "gsm8k")
    assert_refused(result, "No check could be judged")


def test_other_weights_under_the_same_name(moecheck, task, model):
    shutil.copytree(model(), "mine")
    assert moecheck(*task, "--model", "mine").code == moecheck(*task, "--model", "mine", "--resume").code == 0
    weights = next(Path("mine").glob("*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert_refused(moecheck(*task, "--model", "mine", "--resume"), "the weights")


def test_large_files_are_told_apart_even_with_the_same_size_and_time(tmp_path):
    from moecheck.store.loaded_code import MAX_HASHED, file_checksum

    checksums = set()
    for byte in (b"a", b"a", b"b"):
        (tmp_path / "shard").write_bytes(bytes(MAX_HASHED) + byte * MAX_HASHED)
        os.utime(tmp_path / "shard", (0, 0))
        checksums.add(file_checksum(tmp_path / "shard"))
    assert len(checksums) == 2


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["elsewhere", "venv/site-packages"])
def test_a_module_that_the_kernel_imports_at_its_first_call(shell, moecheck, task, folder):
    assert moecheck(*task).code == 0  # and lm-eval is imported, for the forks to share
    Path(folder).mkdir(parents=True)
    Path(folder, "fast_path.py").write_text(KERNEL)
    Path("mine.py").write_text(
        f"import sys\nsys.path.append({folder!r})\n"
        "def forward(*call):\n    import fast_path\n    return fast_path.forward(*call)\n"
    )
    flags = [*task, "--backend", "mine.py:forward"]
    assert shell(*flags).code == 0
    Path("unrelated.py").touch()
    assert shell(*flags, "--resume").code == 0
    Path(folder, "fast_path.py").write_text(f"{KERNEL}# faster now\n")
    assert_refused(shell(*flags, "--resume"), "fast_path.py")
    Path(folder, "fast_path.py").unlink()
    assert_refused(shell(*flags, "--resume"), "fast_path.py")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's libraries")
def test_a_compiled_library_that_the_kernel_loads(shell, moecheck, task):
    assert moecheck(*task).code == 0
    Path("build").mkdir()
    shutil.copy(psutil._psplatform.cext.__file__, "build/libfast.so")
    Path("mine.py").write_text(f"import ctypes\nctypes.CDLL('build/libfast.so')\n{KERNEL}")
    flags = [*task, "--backend", "mine.py:forward"]
    assert shell(*flags).code == shell(*flags, "--resume").code == 0
    with Path("build/libfast.so").open("ab") as library:
        library.write(b"rebuilt")
    assert_refused(shell(*flags, "--resume"), "libfast.so")


@pytest.mark.slow
def test_a_servers_settings_count_and_are_not_stored(moecheck, recipe, model):
    def run(key, *flags, **pace):
        server = target("vllm", model(), {"SECRET": key}, pace)
        path = recipe(target=server, checks=["gsm8k"], tasks=TASK)
        return moecheck("run", path, "--no-baseline", "--out", "r", *flags)

    assert run("hunter2-hunter2").code == run("hunter2-hunter2", "--resume", request_timeout=900).code == 0
    assert not any(b"hunter2" in path.read_bytes() for path in Path("r").iterdir())
    assert_refused(run("another-secret", "--resume"), "the server's settings")


def test_only_one_task_keeps_the_others_items(moecheck, recipe):
    tasks = TASK | {"rouge": {"data": "builtin", "limit": 2, "max_tokens": 2}}
    flags = ["run", recipe(checks=["gsm8k", "rouge"], tasks=tasks), "--no-baseline", "--out", "r", "--json"]
    assert moecheck(*flags).code == 0
    resumed = moecheck(*flags, "--resume", "--only", "golden,rouge")
    assert [check["name"] for check in resumed.json["checks"]] == ["golden", "rouge"] and len(items("r")) == 12
    assert moecheck(*flags, "--resume").json["target"]["ran"]["calls"] == resumed.json["target"]["ran"]["calls"]


def test_a_run_with_no_fingerprint_is_left_as_it_is(moecheck, task):
    assert moecheck(*task).code == 0
    stored = read_snapshot(Path("r"))
    del stored.manifest.environment["fingerprint"]
    write_snapshot(stored, Path("r"))
    assert_refused(moecheck(*task, "--resume"), "earlier release")
