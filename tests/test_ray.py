"""A night on a real Ray, on loopback, whose workers are given nothing but what is sent to them."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from moecheck.checks.registry import read_snapshot
from moecheck.store.history import read_history

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("ray"), reason="the ray extra is not installed")]

ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
# Not `ray start`, which reports to Ray's makers that statistics are off. The GPU is only a number to the scheduler.
CLUSTER = """import ray, sys
started = ray.init("local", num_cpus=1, num_gpus=1, include_dashboard=False, object_store_memory=10**8)
print("address", started.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""
KERNEL = """import os
from user_kernels import expert_2_hot

def forward(experts, *call):
    if "RAY_JOB_ID" in os.environ:
        paths = (__file__, expert_2_hot.__code__.co_filename, experts.config.name_or_path, os.getcwd())
        assert not {{os.path.abspath(path) for path in paths}} & {originals}, "not sent"
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "0", "no GPU was reserved"
        print("ran on a worker")
    return expert_2_hot(experts, *call)
"""


@pytest.fixture
def cluster(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("node")
    # Without this file, Ray asks the clouds' metadata services where it runs, even with statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    env = os.environ | ON_LOOPBACK | {"HOME": str(home)}
    del env["CUDA_VISIBLE_DEVICES"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], cwd=home, env=env, **pipes) as head:
        monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(home / ".ray/auth_token"))  # which this cluster makes
        yield next(line.split()[1] for line in head.stdout if line.startswith("address"))


def test_ray_gives_the_results_of_this_machine(moecheck, recipe, model, baseline, cluster, tmp_path):
    originals = {str(path) for path in (tmp_path, tmp_path / "mine.py", tmp_path / "user_kernels.py", model())}
    (tmp_path / "mine.py").write_text(KERNEL.format(originals=originals))
    shutil.copy(Path(__file__).with_name("user_kernels.py"), tmp_path)
    shutil.copytree(baseline(), tmp_path / "baselines/mixtral/recipe/float32-none")
    overrides = [{"where": {"backend": "reference"}, "gpus": 2}, {"where": {"backend": "mine.py:forward"}, "gpus": 1}]
    matrix = {"backend": ["eager", "mine.py:forward", "reference"], "overrides": overrides}
    night = ["nightly", recipe(checks=["replay"], matrix=matrix), "--history", "history", "--device", "cpu"]

    command = [sys.executable, "-m", "moecheck", *night, "--job", "ray", "--ray", cluster, "--json"]
    on_ray = subprocess.run(command, env=os.environ | ON_LOOPBACK, capture_output=True, text=True)
    assert (on_ray.returncode, moecheck(*night, "--job", "here").code) == (1, 1), on_ray.stderr
    (*there, too_large), (*here, _) = (read_history(tmp_path / "history", job) for job in ("ray", "here"))
    same = {"cell", "status", "kind", "reason", "figures", "versions", "commit"}
    assert [each.model_dump(include=same) for each in there] == [each.model_dump(include=same) for each in here]
    assert [each.status for each in there] == ["pass", "fail"] and "ran on a worker" in on_ray.stderr
    assert too_large.kind == "cannot run" and "2 GPUs" in too_large.reason
    snapshot = json.loads(on_ray.stdout)["checks"][1]["metrics"]["snapshot"]
    assert read_snapshot(Path(snapshot)).measurements["replay"].header.complete
