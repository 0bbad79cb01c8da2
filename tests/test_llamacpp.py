"""A real llama-server, on a tiny MoE model."""

import json
import shutil
from pathlib import Path

import pytest
import tiny_gguf
from safetensors.numpy import load_file, save_file
from serving import TASK, WITHOUT_SERVING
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
    def call(command, *flags, damage=None, context=None, **fields):
        path = tiny_gguf.write(checkpoint, Path("tiny.gguf").resolve(), damage, context)
        target = {"engine": "llamacpp", "model": str(path), "dtype": "fp32", "server": {"args": ["--threads", "1"]}}
        return moecheck(command, recipe(target=target, checks=WITHOUT_SERVING, **fields), "--json", *flags)

    return call


@pytest.mark.slow
def test_record_pass_and_fail_on_a_damaged_expert(run):
    def damage(name, array):
        if name == "blk.1.ffn_down_exps":
            array[5] *= 0.5

    short = {"context": 80, "golden": {"max_tokens": 8}}  # which cuts the probes: each token is a request
    assert run("record", **short).code == 0
    healthy, damaged = run("run", "--backend", "cpu", **short), run("run", damage=damage, **short)
    assert healthy.code == 0
    assert {"backend": "CPU", "dtype": "float32", "unverified": []}.items() <= healthy.json["target"]["ran"].items()
    assert damaged.code == 1 and damaged.check("replay")["status"] == damaged.check("golden")["status"] == "fail"


@pytest.mark.slow
def test_a_transformers_baseline_judges_it(moecheck, recipe, checkpoint, run):
    flags = ["--only", "replay,golden,gsm8k", "--baseline", "b"]
    assert moecheck("record", recipe(tasks=TASK), "--model", checkpoint, *flags).code == 0
    result = run("run", *flags, "--quant", "q4_k_m", "--keep-going", tasks=TASK)
    assert [check["status"] for check in result.json["checks"]] == ["pass"] * 4 + ["fail"]
    assert result.causes("ran") == ["another quantization"]


@pytest.mark.slow
def test_nan_fails_a_task_whose_garbling_is_allowed(run, checkpoint):
    def damage(name, array):
        if name == "blk.1.ffn_down_exps":
            array[:] = float("nan")

    # On NaN it writes the vocabulary's last token, which must then be whole characters too.
    tokenizer = json.loads((checkpoint / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["zzz"] = tokenizer["model"]["vocab"].pop("".join(tokenizer["model"]["merges"].pop()))
    (checkpoint / "tokenizer.json").write_text(json.dumps(tokenizer))

    flags = ["--only", "gsm8k", "--no-baseline"]
    healthy, damaged = run("run", *flags, tasks=TASK), run("run", *flags, damage=damage, tasks=TASK)
    assert (healthy.code, damaged.code, damaged.causes("gsm8k")) == (0, 1, ["non-finite"])


def test_a_value_that_it_refuses_is_the_callers_mistake(moecheck, recipe):
    Path("any.gguf").touch()
    target = {"engine": "llamacpp", "model": "any.gguf", "server": {"args": ["--cache-type-k", "q9"]}}
    result = moecheck("run", recipe(target=target), "--no-baseline")
    assert result.code == 2 and "cache type: q9" in result.err


def test_a_file_that_is_no_model(moecheck):
    Path("notes.gguf").write_text("not a model")
    result = moecheck("run", "--engine", "llamacpp", "--model", "notes.gguf", "--no-baseline")
    assert result.code == 125 and "invalid magic" in result.err
