"""How the transformers engine finds and loads a model, and what it will not do."""

import shutil
import subprocess
import sys

import checkpoints
import pytest

from moecheck.errors import UsageError

FORKS = """
import os, sys, torch
from moecheck.config.target import Target
from moecheck.engines import open_engine
from moecheck.engines.transformers.preloading import preload
from moecheck.engines.protocol import ScoreRequest

torch.set_num_threads(2)
preload(Target(model=sys.argv[1]))
for quant in ("none", "int4", "none"):
    if os.fork() == 0:
        (scores,) = open_engine(Target(model=sys.argv[1], quant=quant)).score([ScoreRequest([*range(1, 400)])], 1)
        print(scores.logprobs.chosen.sum(), flush=True)
        os._exit(0)
    os.wait()
"""
REMOTE = """
from pathlib import Path
from transformers import MixtralConfig

Path("ran").touch()

class OwnConfig(MixtralConfig):
    model_type = "own"
"""


@pytest.mark.slow
def test_forked_children_take_preloaded_weights_and_keep_their_changes(model):
    done = subprocess.run([sys.executable, "-c", FORKS, model()], capture_output=True, text=True, timeout=120)
    first, quantized, again = done.stdout.split()
    assert first == again != quantized and done.stderr.count("loading") == 1


def test_a_models_own_code_runs_only_when_trusted(moecheck, model, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(model(), tmp_path / "own")
    (folder / "own.py").write_text(REMOTE)
    checkpoints.edit_config(folder, model_type="own", auto_map={"AutoConfig": "own.OwnConfig"})
    refused = moecheck("audit", "--model", folder)
    assert refused.code == 2 and "--trust-remote-code" in refused.err and not (tmp_path / "ran").exists()
    moecheck("audit", "--model", folder, "--trust-remote-code")
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "setting", [{"url": "http://127.0.0.1:1"}, {"server_log": "log"}, {"server": {"args": ["-v"]}}]
)
def test_a_servers_settings_are_not_ignored(engine, setting):
    with pytest.raises(UsageError, match="is for a server"):
        engine(**setting)


@pytest.mark.slow
def test_device_auto_runs_wherever_it_can(moecheck, model):
    assert moecheck("audit", "--model", model(), "--device", "auto").code == 0


def test_a_config_with_a_bom_is_read(moecheck, model, tmp_path):
    config = shutil.copytree(model(), tmp_path / "copy") / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig")
    assert moecheck("record", "--model", "copy", "--only", "replay", "--baseline", "b").code == 0
    result = moecheck("run", "--model", model(), "--only", "replay", "--baseline", "b", "--json")
    assert result.check("replay")["metrics"]["identical"]
