"""--server-arg and --server-env, and the `server` block of `moecheck init`."""

import json
import shlex
from pathlib import Path

import pytest
from serving import TASK, target

import moecheck as api
from moecheck.config.loading import load_recipe
from moecheck.config.server_flags import split_argument
from moecheck.reports.command import portable_arguments

JSON = '{"method": "mtp", "extra": {"it\'s": [1, 2]}}'
SECRET = "s3cr3t-value"


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("--enforce-eager", ["--enforce-eager"]),
        ("--max-model-len=4096", ["--max-model-len=4096"]),
        (" --max-model-len  4096 -O3 ", ["--max-model-len", "4096", "-O3"]),
        ("--name 'two words' --empty ''", ["--name", "two words", "--empty", ""]),
        (f"--speculative-config {JSON} --enforce-eager", ["--speculative-config", JSON, "--enforce-eager"]),
        (f"--speculative-config={JSON}", [f"--speculative-config={JSON}"]),
        (f"--speculative-config {shlex.quote(JSON)}", ["--speculative-config", JSON]),
        ('--origins ["a", "b"]', ["--origins", '["a", "b"]']),
        ("-cc.cudagraph_capture_sizes=[1,2]", ["-cc.cudagraph_capture_sizes=[1,2]"]),
        (JSON, [JSON]),
        ("two words", ["two words"]),
    ],
)
def test_an_argument_is_split_as_its_writer_means(argument, words):
    assert split_argument(argument) == words


@pytest.mark.parametrize("command", ["run", "record"])
def test_they_add_to_the_recipes_own(moecheck, recipe, model, command):
    server = {"args": ["--max-num-seqs", "4"], "env": {"KEPT": "1", "REPLACED": "old"}}
    path = recipe(target={"engine": "vllm", "model": str(model()), "server": server})
    flags = ["--server-arg", "--enforce-eager", "--server-arg=--max-model-len=4096", "--server-arg", f"-sc {JSON}"]
    words = shlex.split(moecheck(command, path, *flags, "--server-env", "REPLACED=a=b c", "--dry-run").out, True)
    assert words[-10:-4] == ["--max-num-seqs", "4", "--enforce-eager", "--max-model-len=4096", "-sc", JSON]
    assert {"KEPT=1", "REPLACED=a=b c"} <= set(words) and "REPLACED=old" not in words


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--server-arg", "-x"], "transformers runs in this process"),
        (["--engine", "vllm", "--url", "http://127.0.0.1:1", "--server-env", "A=1"], "drop the URL"),
        (["--engine", "openai", "--server-arg", "-x"], "starts none"),
        (["--engine", "vllm", "--server-env", SECRET], "takes NAME=VALUE"),
        (["--engine", "vllm", "--server-env", f"={SECRET}"], "takes NAME=VALUE"),
        (["--engine", "vllm", "--server-arg", f"--api-key '{SECRET}"], "not closed"),
        (["--engine", "vllm", "--server-arg", "-sc {method: mtp}"], "starts like JSON"),
        (["--engine", "vllm", "--server-arg", "--max-model-len", "4096"], "quote the two together"),
        (["--engine", "vllm", "--server-env", "HF_TOKEN=***"], "real value"),
    ],
)
def test_a_wrong_one_is_refused(moecheck, monkeypatch, flags, phrase):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    result = moecheck("run", *flags, "--dry-run")
    assert result.code == 2 and phrase in result.err and SECRET not in result.err + Path("summary.md").read_text()


@pytest.mark.parametrize("command", ["audit", "trace", "selftest", "compare"])
def test_each_command_hands_them_to_its_server(moecheck, recipe, model, command):
    path = recipe(target=target("vllm", model(), {"AGENT": "1"}))
    arguments = [model(), model("qwen3_moe"), "--recipe", path] if command == "compare" else [path]
    result = moecheck(command, *arguments, "--server-arg", "--no-such-flag 7")
    assert result.code == 2 and "unrecognized arguments: --no-such-flag 7" in result.err


def test_a_report_repeats_them_without_their_secrets(moecheck, recipe, model):
    server = {"api_key_env": "DOOR"}
    path = recipe(target=target("vllm", model(), server=server), checks=["gsm8k"], tasks=TASK)
    flags = ["--server-arg", "--max-num-seqs 4", "--server-arg", "--api-key", "--server-arg", SECRET]
    variables = ["--server-env", f"DOOR={SECRET}", "--server-env", "FAULT=nan", "--server-env", "NOTE=$(a) b"]
    result = moecheck("run", path.name, *flags, *variables, "--no-baseline", "--out", "r")
    assert result.code == 1 and "'max_num_seqs': 4" in Path("r/server.log").read_text()
    assert SECRET not in result.out + result.err
    assert not [file for file in Path("r").iterdir() if SECRET.encode() in file.read_bytes()]
    shown = shlex.split(json.loads(Path("r/verdict.json").read_text())["command"])
    assert shown[3:-3] == [word.replace(SECRET, "***") for word in flags + variables]


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("--server-arg=--api-key=abc", "--server-arg=--api-key=***"),
        ("--server-arg=--api-key one two --seed 1", "--server-arg=--api-key *** *** --seed 1"),
        ('--server-arg=-x {"hf_token": "abcdefgh"}', """--server-arg=-x '{"hf_token": "***"}'"""),
        ("--server-env=HF_TOKEN=abc", "--server-env=HF_TOKEN=***"),
        ("--server-env=PROXY=http://me:pw@host/a", "--server-env=PROXY=http://***@host/a"),
        ("--server-env=PER_TOKEN_QUANT=1", "--server-env=PER_TOKEN_QUANT=1"),
        ("--server-env=LD_PRELOAD=HERE/a.so:/usr/lib/b.so", "--server-env=LD_PRELOAD=./a.so:PATH_TO/b.so"),
        ("--server-arg=--template /usr/t.j2 --root /v1", "--server-arg=--template PATH_TO/t.j2 --root /v1"),
    ],
)
def test_a_shown_value_has_no_secret_and_no_local_path(tmp_path, monkeypatch, given, shown):
    monkeypatch.chdir(tmp_path)
    assert portable_arguments([given.replace("HERE", str(tmp_path))]) == [shown] == portable_arguments([shown])


def test_from_python(recipe, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = recipe(target=target("vllm", model()), checks=["gsm8k"], tasks=TASK)
    result = api.run(path, no_baseline=True, out="r", server_args=["--max-num-seqs", 4], server_env={"FAULT": "nan"})
    assert result.verdict == "fail" and "'max_num_seqs': 4" in Path("r/server.log").read_text()
    with pytest.raises(api.UsageError, match="takes a list"):
        api.run(path, server_args="--enforce-eager")


def test_init_writes_them_without_their_secrets(moecheck):
    flags = ["--server-arg", f"--api-key {SECRET} -sc {JSON}", "--server-env", "A=010"]
    result = moecheck("init", "--engine", "vllm", *flags, "--server-env", f"HF_TOKEN={SECRET}")
    server = load_recipe("moecheck.yaml").target.server
    assert (server.args, server.env) == (["-sc", JSON], {"A": "010"})
    assert "--api-key, HF_TOKEN" in result.out and SECRET not in result.out + Path("moecheck.yaml").read_text()


@pytest.mark.parametrize(
    ("flags", "key"),
    [(["--engine", "sglang"], "command"), (["--engine", "openai", "--url", "http://h"], "api_key_env")],
)
def test_init_writes_a_server_block_whose_examples_are_valid(moecheck, flags, key):
    assert moecheck("init", *flags).code == 0
    path = Path("moecheck.yaml")
    path.write_text(path.read_text().replace(f"# {key}:", f"{key}:"))
    assert getattr(load_recipe("moecheck.yaml").target.server, key)
