"""The checks on vLLM, SGLang and TensorRT-LLM, against stand-ins that compute real logprobs."""

import json
import shlex
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import httpx
import pytest
import yaml
from marks import slow_except
from serving import LIGHT, LOGS, STAND_IN, TASK, WITHOUT_SERVING, journal, statuses, target, wait_for

from moecheck.config.loading import load_recipe
from moecheck.config.recipe import Sampling
from moecheck.config.target import Target
from moecheck.engines import open_engine
from moecheck.engines.protocol import GenerateRequest
from moecheck.engines.server.process import free_port

ENGINES = ["vllm", "sglang", "trtllm"]


@pytest.fixture
def served(moecheck, recipe, model, baseline):
    """A run on a server that moecheck starts, against transformers' baseline unless the flags name another."""

    def run(engine, *flags, env=None, server=None, command="run", **fields):
        path = recipe(target=target(engine, model(), env, server), **{"checks": WITHOUT_SERVING} | fields)
        own = {"--baseline", "--no-baseline", "--dry-run"} & set(flags)
        return moecheck(command, path, "--json", *flags, *[] if own else ["--baseline", baseline()])

    return run


@pytest.fixture
def running(model, tmp_path):
    """A vLLM that somebody else started: its URL and its log."""
    port, log = free_port(), tmp_path / "theirs.log"
    flags = ["--dtype", "float32", "--moe-backend", "humming", "--api-key", "sesame-opens", "--port", str(port)]
    with log.open("w") as output:
        command = [sys.executable, "-u", STAND_IN, "vllm", model(), "--host", "127.0.0.1", *flags]
        process = subprocess.Popen(command, stdout=output, env={"OMP_NUM_THREADS": "1"})

    def is_up():
        try:
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    try:
        wait_for(is_up)
        yield f"http://127.0.0.1:{port}", log
        assert process.poll() is None
    finally:
        process.kill()
        process.wait()


@pytest.mark.parametrize("engine", slow_except(["vllm"], ENGINES))
def test_a_transformers_baseline_judges_a_server(served, model, engine):
    healthy, faulty = served(engine), served(engine, env={"FAULT": "scaled"})
    replay = {"replay": "error"} if engine == "trtllm" else {}  # the baseline has it, and this engine does not
    assert (healthy.code, faulty.code) == (125 if replay else 0, 1)
    assert statuses(healthy) == {"audit": "skipped", "replay": "pass", "golden": "pass"} | replay
    assert statuses(faulty) == {"audit": "skipped", "replay": "fail", "golden": "fail"} | replay
    log = Path(healthy.json["snapshot"], "server.log").read_text()
    assert "float32" in log and str(model()) not in log


def test_a_fault_at_three_requests_is_placed(served):
    result = served("vllm", "--only", "golden", env={"FAULT": "batch of 3"})
    assert {tuple(finding["token_counts"]) for finding in result.check("golden")["findings"][:1]} == {(3,)}
    assert all(request["ignore_eos"] for request in journal("request") if request.get("logprobs"))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_tasks_give_the_replies_that_transformers_gives(moecheck, recipe, served, engine):
    assert moecheck("record", recipe(tasks=TASK), "--only", "gsm8k", "--baseline", "b").code == 0
    assert served(engine, "--only", "gsm8k", "--baseline", "b", "--out", "r", tasks=TASK).code == 0
    served_items, own_items = (
        list(map(json.loads, Path(f"{name}/gsm8k.jsonl").read_bytes().splitlines())) for name in "rb"
    )
    margins = [item.pop("likelihood", {}).get("margins") for item in served_items]
    assert served_items == own_items and margins == [None if engine == "trtllm" else []] * len(own_items)


@pytest.mark.slow
def test_a_fault_that_comes_with_traffic_is_seen_after_the_tasks(served):
    flags = ["--only", "replay,gsm8k", "--baseline", "b"]
    assert served("vllm", *flags, command="record", tasks=TASK).code == 0
    result = served("vllm", *flags, env={"FAULT": "scaled", "FAULT_FROM": "14"}, tasks=TASK)
    assert statuses(result) == {"replay": "pass", "gsm8k": "pass", "replay-after-load": "fail"}


@pytest.mark.parametrize("engine", ENGINES)
def test_a_reply_without_its_logprobs_is_no_evidence(served, engine):
    result = served(engine, env={"FAULT": "no logprobs"})
    assert result.code == 125 and "no evidence" in result.out


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_nan_fails_however_the_server_words_it(served, engine):
    result = served(engine, "--only", "replay", env={"FAULT": "nan"})
    assert (result.code, result.causes("replay")) == (1, ["non-finite"])


@pytest.mark.parametrize("engine", slow_except(["sglang"], ["vllm", "sglang"]))
def test_nan_fails_a_task_whose_garbling_is_allowed(served, engine):
    result = served(engine, "--only", "gsm8k", "--no-baseline", env={"FAULT": "nan"}, tasks=TASK)
    assert (result.code, result.causes("gsm8k")) == (1, ["non-finite"])


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "code"), [("", 0), ("no logprobs", 2)])
def test_a_task_that_only_nan_could_fail_needs_logprobs_to_pass(served, fault, code):
    flags, setup = ["--only", "gsm8k"], {"env": {"FAULT": fault}, "tasks": TASK}
    assert served("vllm", *flags, "--no-baseline", **setup).code == code
    assert served("vllm", *flags, "--baseline", "b", command="record", **setup).code == 0


def test_a_check_that_the_engine_cannot_do(moecheck, served):
    assert served("trtllm", "--only", "replay,golden").code == 2
    assert served("trtllm", fail_on_skipped=True).causes("replay") == ["skipped"]
    assert moecheck("audit", "--engine", "trtllm").code == 2
    assert "vLLM and SGLang only" in served("trtllm", "--inject", "dead-expert").err


@pytest.mark.parametrize(
    ("engine", "flags", "ran", "causes"),
    [
        ("vllm", "--backend flashinfer_trtllm --tp 2 --ep 2", {"backend": "FlashInfer TRTLLM", "ep": 2}, []),
        ("vllm", "--backend humming", {"backend": "CPU"}, ["backend fell back"]),
        ("vllm", "--quant fp8", {"quant": "fp8", "unverified": ["activation precision"]}, []),
        ("vllm", "--quant experts_int8", {}, ["left unquantized"]),
        ("sglang", "--backend triton --tp 4 --ep 2", {"backend": "triton", "tp": 4, "ep": 2}, []),
        ("sglang", "--backend cutlass", {"backend": "triton"}, ["backend fell back"]),
        ("sglang", "--backend deep_gemm", {"backend": None, "unverified": ["backend"]}, []),
        ("trtllm", "--backend TRTLLM --tp 2", {"backend": "CUTLASS", "tp": 2}, ["backend fell back"]),
    ],
)
def test_what_ran_comes_from_the_log(served, engine, flags, ran, causes):
    golden = {"batch_sizes": [6], "max_tokens": 2}
    result = served(engine, *flags.split(), "--only", "golden", "--no-baseline", golden=golden)
    assert ran.items() <= result.json["target"]["ran"].items()
    assert (result.causes("ran") if result.code else []) == causes


@pytest.mark.parametrize(("backend", "code"), [("triton", 0), ("humming", 1)])
def test_the_exit_code_on_a_real_log_of_the_newest_vllm(served, backend, code):
    flags = ["--backend", backend, "--dtype", "bf16", "--only", "golden", "--no-baseline"]
    env, golden = {"RECORDED_LOG": str(LOGS / "vllm-0.35-bf16-triton.log")}, {"batch_sizes": [6], "max_tokens": 2}
    result = served("vllm", *flags, env=env, golden=golden, fail_on_unverified=True)
    assert (result.code, result.json["target"]["ran"]["backend"]) == (code, "TRITON")


@pytest.mark.parametrize("engine", ["vllm", "trtllm"])
def test_the_models_own_penalties_are_switched_off(served, engine):
    result = served(engine, "--only", "golden", env={"PENALTY": "2"})
    assert (result.code, result.check("golden")["metrics"]["parted"]) == (0, 0)


def test_tensorrt_llm_samples_as_the_recipe_says_and_no_narrower(moecheck, model):
    request = GenerateRequest([5, 6], max_tokens=2, sampling=Sampling(temperature=0.7, top_p=0.9))
    with closing(open_engine(Target(**target("trtllm", model())))) as engine:
        list(engine.generate([request]))
    (body,) = journal("request")
    assert {"temperature": 0.7, "top_p": 0.9, "top_k": 0, "min_p": 0}.items() <= body.items()


@pytest.mark.parametrize(
    ("flags", "args", "complaint"),
    [
        ("--backend TRTLLM", ["--set", "moe_config.backend=CUTLASS"], "undo --backend TRTLLM"),
        ("--backend TRTLLM", ["--set=moe_config={max_num_tokens: 8}"], "undo --backend TRTLLM"),
        ("--dtype bf16", ["--set", "dtype=bfloat16", "--set", "dtype=float16"], "undo --dtype bfloat16"),
        ("--tp 2", ["--set", "tensor_parallel_size=4"], "undo --tp 2"),
        ("--ep 2", ["--set", "moe_expert_parallel_size=1"], "undo --ep 2"),
        ("--revision v1", ["--set", "revision=v2"], "undo --revision v1"),
        ("--dtype bf16", ["--set", "dtype=["], "not valid YAML"),
        ("--backend trtllm", ["--set", "moe_config={backend: TRTLLM}"], None),
        ("--backend TRTLLM", ["--set", "moe_config.max_num_tokens=8"], None),
        ("--dtype bf16", ["--set", "kv_cache_config.dtype=fp8"], None),
        ("--ep 2", ["--set", "moe_config.backend=CUTLASS", "--set", "tensor_parallel_size=4"], None),
    ],
)
def test_a_set_may_not_undo_what_was_asked_for(moecheck, recipe, flags, args, complaint):
    path = recipe(target={"engine": "trtllm", "model": "m", "server": {"args": args}})
    result = moecheck("run", path, *flags.split(), "--dry-run")
    if complaint:
        assert result.code == 2 and complaint in result.err
    else:
        assert result.code == 0 and shlex.join(args) in result.out


@pytest.mark.parametrize(
    ("assignments", "expected"),
    [
        (["kv_cache_config.dtype=nvfp4", "speculative_config.decoding_type=NGram"], ("nvfp4", "NGram")),
        (["kv_cache_config={dtype: auto}", "speculative_config=null"], (None, None)),
        (["kv_cache_config.enable_block_reuse=false"], ("fp8", "MTP")),
    ],
)
def test_a_set_changes_what_is_known_of_a_server_with_a_quiet_log(moecheck, model, assignments, expected):
    options = {"kv_cache_config": {"dtype": "fp8"}, "speculative_config": {"decoding_type": "MTP"}}
    args = ["--log_level", "warning", *(f"--set={assignment}" for assignment in assignments)]
    with closing(open_engine(Target(**target("trtllm", model(), server={"options": options, "args": args})))) as engine:
        ran = engine.ran()
    assert (ran.kv_cache, ran.speculative) == expected


@pytest.mark.parametrize(
    ("env", "args", "sends"), [({}, [], False), ({"TRTLLM_NO_USAGE_STATS": "0"}, [], True), ({}, ["--telemetry"], True)]
)
def test_tensorrt_llm_sends_telemetry_only_if_the_recipe_says_so(moecheck, model, monkeypatch, env, args, sends):
    monkeypatch.delenv("TRTLLM_NO_USAGE_STATS", raising=False)
    with closing(open_engine(Target(**target("trtllm", model(), env, {"args": args})))) as engine:
        engine.ran()
        assert (b"Usage data is collected" in engine.logs()["server.log"]) == sends


def test_a_tensorrt_llm_that_drafts_cannot_do_golden(served):
    result = served("trtllm", "--only", "golden", env={"DRAFTER": "good"})
    assert result.code == 125 and "Leave golden out" in result.check("golden")["summary"]


def test_a_recipe_can_watch_the_log(served):
    result = served("vllm", "--only", "replay", server={"log_has": ["vendor kernel"], "log_lacks": ["falling back"]})
    assert result.causes("ran") == ["log differs"] * 2


def test_attached(moecheck, recipe, baseline, running, monkeypatch):
    url, log = running
    flags = ["--engine", "vllm", "--url", f"{url}/v1", "--dtype", "fp32", "--baseline", baseline(), "--only", "replay"]
    assert "MOECHECK_API_KEY" in moecheck("run", *flags).err
    monkeypatch.setenv("MOECHECK_API_KEY", "sesame-opens")
    assert "State it with `moecheck run --dtype`" in moecheck("run", *flags[:4], *flags[6:]).err
    blind = moecheck("run", *flags, "--backend", "humming")
    assert blind.code == 0 and "unverified" in blind.out
    assert moecheck("run", recipe(fail_on_unverified=True), *flags, "--json").causes("ran") == ["unverified"]
    seen = moecheck("run", *flags, "--backend", "humming", "--server-log", log, "--out", "r", "--json")
    assert seen.causes("ran") == ["backend fell back"]
    stored = b"".join(path.read_bytes() for path in Path("r").iterdir())
    assert b"sesame-opens" in log.read_bytes() and b"sesame-opens" not in stored and b"api_key" in stored
    assert "Check --engine" in moecheck("run", *flags, "--engine", "sglang").err


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_acceptance_is_stored_and_tested(served, engine):
    def run(drafter, command="run"):
        flags = ["--only", "speculation", "--baseline", "b"]
        return served(engine, *flags, env={"DRAFTER": drafter}, command=command, speculation={"max_tokens": 6})

    assert run("good", "record").check("speculation")["metrics"]["acceptance_length"] == pytest.approx(3, abs=0.2)
    assert run("poor").causes("speculation") == ["acceptance length fell"]
    if engine == "vllm":
        assert run("good").code == 0
        assert run("").causes("speculation") == ["acceptance length fell"]
        assert run("cheating").causes("speculation") == ["speculation changes the output"]


@pytest.mark.slow
def test_a_server_that_drafts_is_checked_for_it_unasked(served):
    result = served("sglang", env={"DRAFTER": "good"}, checks=["replay"], speculation={"max_tokens": 4})
    assert statuses(result) == {"replay": "pass", "speculation": "pass"}


@pytest.mark.slow
def test_a_new_low_precision_backend_may_be_as_far_from_the_reference_as_the_baseline(moecheck, served, baseline):
    def run(scale, *flags, command="run"):
        flags = ("--quant", "fp8", "--only", "replay,golden", "--baseline", "b", *flags)
        return served("vllm", *flags, env={"ROUTED_SCALE": scale}, command=command)

    assert run("1.02", command="record").code == 0
    assert run("0.98", "--reference", baseline()).code == 0
    assert run("1.04", "--reference", baseline(), "--out", "far", "--keep-going").check("replay")["status"] == "fail"
    assert moecheck("diff", "b", "far").code == 0  # the floor for 8-bit activations hides it
    assert moecheck("diff", "b", "far", "--reference", baseline()).code == 1
    assert "higher precision" in moecheck("diff", "b", "far", "--reference", "b").err


@pytest.mark.slow
def test_this_path_imports_no_torch(moecheck, recipe, chat_model):
    path = recipe(target=target("vllm", chat_model, {"TRAFFIC": "healthy"}), tasks=TASK, serving=LIGHT)
    script = (
        f"import sys, moecheck; assert moecheck.run({str(path)!r}, no_baseline=True); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    ("number", "expected"),
    [
        (1, "sglang serve --model-path mistralai/Mistral-Large-3-675B-Instruct-2512-NVFP4 --moe-runner-backend"),
        (2, "DeepSeek-V2.5-W8A16 --tp_size 8"),
        (3, "MACA_VLLM_ENABLE_MCTLASS_PYTHON_API=1 vllm serve Qwen/Qwen3-30B-A3B"),
        (4, "--tp_size 8 --ep_size 8 --config options.yaml --host 127.0.0.1"),
    ],
)
def test_the_incidents_recipes_print_their_commands(moecheck, number, expected):
    result = moecheck("run", f"incident-{number}", "--dry-run")
    assert result.code == 0 and expected in result.out and not list(Path().iterdir())


def test_the_incidents_recipes_ask_only_for_what_their_engines_do():
    assert "golden" not in load_recipe("incident-4").checks
    assert load_recipe("incident-3").target.server.log_lacks == ["is not imported correctly"]


@pytest.mark.parametrize(
    ("flags", "is_fp32"),
    [("vllm", True), ("vllm --quant fp8", False), ("sglang", False), ("sglang --dtype fp32", True)],
)
def test_the_default_model_is_in_fp32_only_where_the_server_takes_that(moecheck, flags, is_fp32):
    script = moecheck("run", "--engine", *flags.split(), "--dry-run").out
    assert "granite" in script and ("--dtype float32" in script) == is_fp32


def test_a_dry_run_is_a_script_without_secrets(moecheck, recipe):
    server = {"env": {"HF_TOKEN": "hf_abcdefgh"}, "args": ["a b; c"], "options": {"note": "it's $(x)"}}
    path = recipe(target={"engine": "trtllm", "model": "m", "server": server | {"command": ["printf", "%s,"]}})
    script = moecheck("run", path, "--dry-run").out
    assert "hf_abcdefgh" not in script and shlex.quote("a b; c") in script
    assert ",a b; c," in subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout
    assert yaml.safe_load(Path("options.yaml").read_text()) == server["options"]
