"""A wrong call or input is exit 2, with its cause, and JSON if that was asked for."""

import shutil

import pytest


def refused(result, *phrases):
    assert (result.code, result.json["verdict"]) == (2, "error"), result.err
    assert "Traceback" not in result.err
    for phrase in phrases:
        assert phrase in result.err


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--bakend", "eager"], "--bakend"),
        (["--backend", "groupedmm"], "Did you mean 'grouped_mm'?"),
        (["--backend", "nowhere.py:forward"], "does not exist"),
        (["--quant", "nvfp"], "Did you mean 'nvfp4'?"),
        (["--dtype", "fp64"], "Unknown dtype"),
        (["--device", "gpu"], "cuda"),
        (["--engine", "vlm"], "transformers"),
        (["--limit", "0"], "--limit"),
        (["--only", ","], "names no check"),
        (["--data", "gsm8k"], "TASK=PATH"),
        (["--data", "mmlu=x"], "not among the tasks"),
        (["--data", "gsm8k=nowhere"], "does not exist"),
        (["--inject", "double-all-reduce"], "Did you mean 'double-allreduce'?"),
        (["--inject", "scale:layer=9"], "layers are 0 to 2"),
        (["--inject", "scale:expert=8"], "experts are 0 to 7"),
        (["--inject", "scale:p=2"], "p=2"),
        (["--inject", "no-clamp"], "no clamp"),
        (["--baseline", "b"], "contradict"),
    ],
)
def test_flags(moecheck, model, flags, phrase):
    refused(moecheck("run", "--model", model(), "--no-baseline", "--json", *flags), phrase)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("", "should hold a recipe"),
        ("checks: [audit", "not valid YAML"),
        ("golden: {max_token: 3}", "Did you mean 'max_tokens'?"),
        ("tasks: {gsm8k: {expect: {scor: 1}}}", "Did you mean 'score'?"),
        ("golden: {prompts: [{prompt: a, contain: b}]}", "Did you mean 'contains'?"),
        ("golden: {prompts: [{prompt: a, regex: '('}]}", "not a regular expression"),
        ("false_alarm_budget: 5", "false_alarm_budget"),
    ],
)
def test_recipes(moecheck, tmp_path, text, phrase):
    (tmp_path / "r.yaml").write_text(text)
    refused(moecheck("run", "r.yaml", "--json"), "r.yaml", phrase)


def test_a_prompt_that_does_not_fit(moecheck, recipe):
    refused(moecheck("run", recipe(golden={"max_tokens": 5000}), "--no-baseline", "--json"), "context of 4096")


def test_a_dense_or_missing_model(moecheck, model):
    refused(moecheck("audit", "--model", model("llama"), "--json"), "dense")
    refused(moecheck("audit", "--model", "no/such-model", "--json"), "no/such-model")


@pytest.mark.parametrize("flags", [[], ["--layers", "1"]])
def test_a_checkpoint_that_is_cut_or_lacks_an_expert(moecheck, model, tmp_path, flags):
    from safetensors.torch import load, save

    weights = shutil.copytree(model(), tmp_path / "copy") / "model.safetensors"
    whole = weights.read_bytes()
    without = save({key: value for key, value in load(whole).items() if "layers.1." not in key or ".w2." not in key})
    for content in (whole[:-100], without):
        weights.write_bytes(content)
        refused(moecheck("audit", "--model", "copy", "--json", *flags), "copy")


def test_out_never_replaces_other_files_or_a_baseline(moecheck, recipe, baseline, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/mine.txt").write_text("keep")
    refused(moecheck("run", recipe(), "--no-baseline", "--out", "notes", "--json"), "not a snapshot")
    refused(moecheck("record", recipe(), "--force", "--baseline", "notes", "--json"), "not a snapshot")
    refused(moecheck("run", recipe(), "--no-baseline", "--out", baseline(), "--json"), "holds a baseline")
    assert (tmp_path / "notes/mine.txt").read_text() == "keep"


@pytest.mark.parametrize(
    ("name", "damage", "phrase"),
    [
        ("replay.safetensors", lambda content: content[:-8], "cut or edited"),
        ("golden.jsonl", lambda content: content.replace(b"Soyer", b"Sayer"), "cut or edited"),
        ("replay.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("manifest.json", lambda content: content[:50], "damaged"),
        ("manifest.json", lambda content: content.replace(b'"format_version": 1', b'"format_version": 7'), "version 7"),
    ],
)
def test_a_damaged_baseline(moecheck, baseline, tmp_path, name, damage, phrase):
    path = shutil.copytree(baseline(), tmp_path / "copy") / name
    path.write_bytes(damage(path.read_bytes()))
    refused(moecheck("diff", "copy", baseline(), "--json"), phrase)
