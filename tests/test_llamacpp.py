"""A real llama-server, on a tiny MoE model."""

import shutil
from pathlib import Path

import pytest
import tiny_gguf
from safetensors.numpy import load_file, save_file
from serving import TASK
from tokenizers import Tokenizer

pytestmark = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on PATH")


@pytest.fixture
def checkpoint(model, tmp_path):
    """It writes only whole characters, as a trained model does: llama-server answers anything else with a 500."""
    folder = shutil.copytree(model(sliding_window=None), tmp_path / "mixtral")
    weights, tokenizer = load_file(folder / "model.safetensors"), Tokenizer.from_file(str(folder / "tokenizer.json"))
    weights["lm_head.weight"][["\ufffd" in tokenizer.decode([id]) for id in range(len(weights["lm_head.weight"]))]] = 0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture
def run(moecheck, recipe, checkpoint):
    def call(command, *flags, damage=None, **fields):
        path = tiny_gguf.write(checkpoint, Path("tiny.gguf").resolve(), damage)
        target = {"engine": "llamacpp", "model": str(path), "dtype": "fp32", "server": {"args": ["--threads", "1"]}}
        return moecheck(command, recipe(target=target, **fields), "--json", *flags)

    return call


def test_record_pass_and_fail_on_a_damaged_expert(run):
    def damage(name, array):
        if name == "blk.1.ffn_down_exps":
            array[5] *= 0.5

    assert run("record", tasks=TASK).code == 0
    healthy, damaged = run("run", "--backend", "cpu", tasks=TASK), run("run", damage=damage, tasks=TASK)
    assert healthy.code == 0 and healthy.check("replay-after-load")["status"] == "pass"
    assert {"backend": "CPU", "dtype": "float32", "unverified": []}.items() <= healthy.json["target"]["ran"].items()
    assert damaged.code == 1 and damaged.check("replay")["status"] == damaged.check("golden")["status"] == "fail"


@pytest.mark.slow
def test_a_transformers_baseline_judges_it(moecheck, recipe, checkpoint, run):
    flags = ["--only", "replay,golden", "--baseline", "b"]
    assert moecheck("record", recipe(), "--model", checkpoint, *flags).code == 0
    result = run("run", *flags, "--quant", "q4_k_m")
    assert result.check("replay")["status"] == result.check("golden")["status"] == "pass"
    assert result.causes("ran") == ["another quantization"]


def test_a_file_that_is_no_model(moecheck):
    Path("notes.gguf").write_text("not a model")
    result = moecheck("run", "--engine", "llamacpp", "--model", "notes.gguf", "--no-baseline")
    assert result.code == 125 and "invalid magic" in result.err
