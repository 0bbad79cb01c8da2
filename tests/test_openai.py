"""--engine openai: on a stand-in, on a real `transformers serve` and on a real llama-server."""

import json
import shutil
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
import tiny_gguf
from marks import slow_except
from safetensors.numpy import load_file, save_file
from serving import RECORDINGS, TASK, WITHOUT_SERVING, statuses, wait_for
from stand_in_openai import STANDARD, OpenAIStandIn
from tenacity import wait_none
from tokenizers import Tokenizer

from moecheck.checks.golden.text_judging import Divergences, rate_limit, smallest_failing_rate
from moecheck.config.target import Target
from moecheck.engines import open_engine
from moecheck.engines.protocol import GenerateRequest
from moecheck.engines.server.client import Client
from moecheck.engines.server.openai_replies import read_completion
from moecheck.engines.server.process import free_port
from moecheck.store.history import read_history

CHAT = "/v1/chat/completions"
ONE_SIZE = {"batch_sizes": [6], "max_tokens": 4, "repeat_tokens": 3}
OWN_PROMPT = {"builtin_prompts": False, "prompts": [{"prompt": "The ferry"}], "batch_sizes": [1], "max_tokens": 4}
KEY = "sk-a-key-for-this-test"


@pytest.fixture
def server(model):
    with OpenAIStandIn(model()) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.001])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def call(moecheck, recipe, server):
    def call(command, *flags, url=None, path="", target=None, golden=ONE_SIZE, checks=(), **fields):
        """With `checks=None`, the recipe names none."""
        target = {"engine": "openai", "url": (url or server.url) + path, **(target or {})}
        checks = [*WITHOUT_SERVING, *fields.get("tasks", ())] if checks == () else checks
        fields |= {"checks": checks} if checks else {}
        return moecheck(command, recipe(target=target, golden=golden, **fields), "--json", *flags)

    return call


@pytest.fixture
def alone(call):
    """The least that talks to the server."""
    return lambda *flags, **fields: call("record", "--force", *flags, golden=OWN_PROMPT, **fields)


def generate(server, requests):
    with closing(open_engine(Target(engine="openai", url=server.url, model=""))) as engine:
        return [generation for _, generation in sorted(engine.generate(requests))]


@pytest.mark.slow
def test_texts_alone_pass_near_ties_and_fail_a_damaged_model(call, server, moecheck):
    recorded = call("record", "--baseline", "b")
    assert statuses(recorded) == {"audit": "skipped", "replay": "skipped", "golden": "pass"}
    assert {"dtype", "backend", "quantization", "logprobs"} <= set(recorded.json["target"]["ran"]["unverified"])
    assert all(body["temperature"] == 0 for body in server.bodies)

    server.flips, server.trims = 0.06, True
    healthy = call("run", "--baseline", "b")
    rate = healthy.check("golden")["metrics"]["divergence_rate"]
    assert healthy.code == 0 and 0.03 < rate["value"] < rate["smallest_failing"] < 0.35
    assert "logprobs skipped" in healthy.check("golden")["summary"]
    assert not any("--server-log" in note for note in healthy.json["notes"])

    server.flips, server.scale = 0, 2.0
    damaged = call("run", "--baseline", "b", "--out", "r")
    assert damaged.code == 1 and "differs from baseline" in damaged.causes("golden")
    assert moecheck("diff", "b", "r").code == 1
    assert moecheck("accept", "r", "--baseline", "b").code == 2
    assert moecheck("accept", "r", "--baseline", "b", "--force", "--reason", "meant").code == 0
    assert moecheck("diff", "b", "r").code == 0


@pytest.mark.parametrize(("path", "top_k"), slow_except([("", 5)], [(CHAT, 10)]))
def test_logprobs_show_a_fault_that_texts_do_not(call, server, path, top_k):
    server.top_k, flags = top_k, ["--dtype", "fp32", "--baseline", "b"]
    golden = OWN_PROMPT | {"prompts": [{"prompt": f"{number} ferries"} for number in range(8)]}
    assert call("record", *flags, path=path, golden=golden).code == 0
    assert call("run", *flags, path=path, golden=golden).code == 0
    server.scale = 1.03
    damaged = call("run", *flags, path=path, golden=golden)
    assert damaged.code == 1 and "KL" in damaged.check("golden")["findings"][0]["message"]
    assert damaged.causes("golden").count("differs from baseline") == 1
    server.scale = np.nan
    assert call("run", *flags, path=path, golden=golden).causes("golden") == ["non-finite"]
    server.scale, server.top_k = 1.0, 0
    without = call("run", *flags, path=path, golden=golden)
    assert without.code == 125 and "though the baseline has them" in without.check("golden")["summary"]
    server.scale = 3.0
    assert call("run", *flags, path=path, golden=golden).code == 1


def test_logprobs_from_after_sampling_are_not_used(alone, server):
    server.top_k, server.logprobs_after_sampling = 10, True
    assert "logprobs" in alone().json["target"]["ran"]["unverified"]


def test_no_pass_where_nothing_could_have_failed(call, alone, server):
    assert alone().code == 0
    assert call("run", golden=OWN_PROMPT).code == 2
    assert call("run", "--no-baseline", golden=OWN_PROMPT | {"batch_sizes": [1, 2]}).code == 2
    assert call("run", "--no-baseline", "--only", "gsm8k", tasks=TASK).code == 2
    server.broken = lambda body: (200, {"choices": [{"text": "", "finish_reason": "stop"}]})
    empty = {"path": "/v1/completions", "golden": OWN_PROMPT | {"prompts": [{"prompt": str(n)} for n in range(12)]}}
    assert [call(*command, **empty).code for command in (["record", "--force"], ["run"])] == [0, 2]


def test_garbling_and_expectations_need_no_baseline(call):
    golden = OWN_PROMPT | {"prompts": [{"prompt": "2 + 2 =", "contains": "four"}], "max_tokens": 30}
    result = call("run", "--no-baseline", golden=golden, allow_garbled=False)
    assert result.code == 1 and result.causes("golden") == ["garbled", "expectation not met"]


@pytest.mark.slow
@pytest.mark.parametrize(("sizes", "code"), [([6], 125), ([3, 6], 1)])
def test_a_server_that_samples_gives_no_baseline(call, server, sizes, code):
    server.samples = True
    assert call("record", golden={"batch_sizes": sizes, "max_tokens": 4}).code == code
    assert not Path("baselines").exists()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "8-bit activations"])
def test_the_rate_test_keeps_its_word(dtype):
    limit, random = rate_limit(dtype, {"divergence_rate": 0.0}), np.random.default_rng(0)
    lengths = [20] * 6 + [6] * 64

    def share_failed(rate):
        first = random.geometric(rate, (2000, len(lengths)))
        outcomes = zip((first <= lengths).sum(1), np.minimum(first, lengths).sum(1), strict=True)
        return np.mean([Divergences(len(lengths), *outcome).exceed(limit) for outcome in outcomes])

    visible = smallest_failing_rate(lengths, limit)
    assert share_failed(limit.value) < 0.005 and 0.35 < share_failed(visible) < 0.8 and share_failed(2 * visible) > 0.99


def test_a_baseline_judges_only_prompts_that_were_sent_alike(call, alone, server, baseline, moecheck):
    assert alone("--baseline", "b").code == 0
    server.endpoints = ["/chat/completions"]
    by_chat = call("run", "--baseline", "b", golden=OWN_PROMPT)
    assert by_chat.code == 2 and "sent as text to /completions" in by_chat.err and "a user's message" in by_chat.err
    on_tokens = call("run", "--baseline", baseline(), "--dtype", "fp32")
    assert on_tokens.code == 2 and "sent as token ids" in on_tokens.err
    assert "this run's as token ids" in moecheck("diff", "b", baseline()).err


def test_each_way_of_sending_has_a_folder_of_its_own(alone):
    folders = [Path(alone(path=path).json["snapshot"]).name for path in ("", CHAT)]
    assert folders == ["bfloat16-none-completions", "bfloat16-none-chat"]


@pytest.mark.slow
def test_a_divergence_rate_can_be_accepted_as_noise(call, server, moecheck):
    assert call("record", "--dtype", "fp16").code == 0
    server.flips = 0.17
    assert call("run", "--dtype", "fp16", "--out", "r").code == 1
    assert moecheck("accept", "r", "--as-noise").code == 0
    assert call("run", "--dtype", "fp16").code == 0


def test_chat_tasks_go_as_messages_whatever_else_the_server_has(call, server):
    chat = {"tasks": {"gsm8k": TASK["gsm8k"] | {"chat": True, "shots": 1}}, "checks": ["gsm8k"]}
    chat["chat_template_args"], server.fields = {"thinking": False}, STANDARD | {"chat_template_kwargs"}
    assert call("record", **chat).code == 0
    assert [turn["role"] for turn in server.bodies[-1]["messages"]] == ["user", "assistant", "user"]
    assert server.bodies[-1]["chat_template_kwargs"] == {"thinking": False}
    assert call("run", path=CHAT, **chat).code == 0
    server.endpoints = ["/completions"]
    assert "Set 'chat: false'" in call("run", **chat).err


def test_a_task_that_needs_logprobs_of_given_texts_is_skipped(call):
    Path("choices.jsonl").write_text(json.dumps({"question": "2 + 2 =", "choices": ["4", "5"], "answer": 0}))
    task = {"task": "choices", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "choices.jsonl"}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "doc_to_text": "question"}
    Path("choices.yaml").write_text(json.dumps(task | {"doc_to_choice": "choices", "doc_to_target": "answer"}))
    result = call("record", checks=["golden", "choices.yaml"], golden=OWN_PROMPT)
    assert statuses(result) == {"golden": "pass", "choices.yaml": "skipped"}


def test_a_task_fails_when_its_answers_are_lost_and_resumes_after_an_error(call, server):
    Path("sums").mkdir()
    rows = [json.dumps({"question": f"Say {n}.", "answer": f"#### {n}"}) for n in range(24)]
    for split in ("train", "test"):
        Path(f"sums/{split}.jsonl").write_text("\n".join(rows))
    task = {"tasks": {"gsm8k": {"data": "sums", "shots": 0, "max_tokens": 6}}, "checks": ["gsm8k"]}
    task["target"] = {"server": {"concurrency": 1}}

    def right(body):
        number = body.get("prompt", "").rpartition("Say ")[2].partition(".")[0]
        return 200, {"choices": [{"text": f" #### {number}\n\nQuestion: #### 99", "finish_reason": "length"}]}

    server.broken = right
    assert call("record", **task).check("gsm8k")["metrics"]["score"] == 1
    server.broken = lambda body: (500, "out of memory") if "Say 20." in body.get("prompt", "") else right(body)
    stopped = call("run", "--out", "r", **task)
    assert stopped.code == 125 and "500" in stopped.check("gsm8k")["summary"]
    server.broken, server.bodies = right, []
    assert call("run", "--out", "r", "--resume", **task).code == 0
    assert sum("Say" in body.get("prompt", "") for body in server.bodies) == 4
    server.broken = lambda body: None
    assert call("run", **task).code == 1


@pytest.mark.parametrize("quirk", [{}, {"ignores_stops": True}, {"max_stops": 1}, {"fields": STANDARD - {"stop"}}])
def test_stop_strings_hold_whatever_the_server_does_with_them(server, quirk):
    (whole,) = generate(server, [GenerateRequest([], 12, text="2 + 2 =")])
    vars(server).update(quirk)
    stop = ("never", "nor this", whole.text[9:13])
    (cut,) = generate(server, [GenerateRequest([], 12, stop, text="2 + 2 =")])
    assert (whole.finish, cut.finish) == ("length", "stop") and cut.text.split(stop[2])[0] == whole.text[:9]


def test_a_server_that_takes_only_the_barest_request(alone, server):
    server.fields = {"model", "prompt", "max_tokens", "temperature"}
    result = alone(checks=None)
    assert (result.code, statuses(result)["serving"]) == (0, "pass")


def test_a_server_that_takes_one_request_at_a_time(server, monkeypatch, capfd):
    monkeypatch.setattr(Client._attempt.retry, "wait", wait_none())
    requests = [GenerateRequest([], 2, text=f"{number} ferries") for number in range(12)]
    together = [each.text for each in generate(server, requests)]
    server.one_at_a_time = True
    assert [each.text for each in generate(server, requests)] == together
    assert "one request at a time" in capfd.readouterr().err


def test_reasoning_that_is_set_apart_comes_before_the_answer(server):
    server.endpoints, server.reasoning = ["/chat/completions"], "Let me see"
    (reply,) = generate(server, [GenerateRequest([], 2, stop_after="</think>", text="The ferry")])
    assert reply.text.startswith("Let me see</think>") and not reply.text.endswith("</think>")


@pytest.mark.parametrize(
    ("path", "prefix", "endpoints"),
    [
        ("", "/v1", 2),
        ("/v1/", "/v1", 2),
        ("/proxy", "/proxy/v1", 2),
        ("/v1beta/openai/", "/v1beta/openai", 2),
        ("/v1/completions", "/v1", 1),
        ("/chat/completions", "", 1),
    ],
)
def test_urls(alone, server, path, prefix, endpoints):
    server.prefix = prefix
    assert len(alone(path=path).json["target"]["ran"]["endpoints"]) == endpoints


def test_the_models_name(alone, server):
    server.models = ["org/first", "/weights/second"]
    assert "org/first, /weights/second" in alone().err
    assert alone("--model", "second").code == 0 and server.bodies[-1]["model"] == "/weights/second"
    unknown = alone("--model", "third")
    assert unknown.code == 2 and "It lists org/first" in unknown.err
    server.models = None
    assert "--model" in alone().err
    assert "model" in alone("--model", "tiny").json["target"]["ran"]["unverified"]
    server.answer = lambda path, body: (200, {"model": "org/first", "choices": [{"text": "a"}]})
    assert alone("--model", "org/other").causes("ran") == ["another model"]


def test_openais_key_goes_only_where_its_own_client_would_send_it(alone, server, monkeypatch):
    server.key = KEY
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    refused = alone()
    assert refused.code == 2 and "MOECHECK_API_KEY" in refused.err and server.keys == {None}
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    assert alone().code == 0


def test_the_key_is_neither_shown_nor_stored(call, server, monkeypatch):
    server.key = KEY
    monkeypatch.setenv("MOECHECK_API_KEY", KEY)
    server.broken = lambda body: (500, f"no quota for {KEY}") if body.get("prompt") == "The ferry" else None
    result = call("run", "--no-baseline", "--out", "r", golden=OWN_PROMPT)
    assert result.code == 125 and "no quota for ***" in result.out and KEY not in result.out + result.err
    assert not any(KEY.encode() in file.read_bytes() for file in Path("r").iterdir())


@pytest.mark.parametrize(
    ("status", "reply", "words"),
    [
        (400, {"error": {"message": "the context is 4 tokens"}}, "400: "),
        (200, {"error": "no model is loaded"}, "no model is loaded"),
        (200, {"choices": [{"text": None}]}, "not as openai's should be"),
        (200, {"choices": [{"text": "a", "finish_reason": "abort"}]}, "gave up"),
        (200, [], "not as openai's should be"),
    ],
)
def test_an_error_is_no_verdict(call, server, status, reply, words):
    server.broken = lambda body: (status, reply) if body.get("prompt") == "The ferry" else None
    result = call("run", "--no-baseline", golden=OWN_PROMPT)
    assert result.code == 125 and words in result.check("golden")["summary"] and "--engine" not in result.out


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm", "llamacpp"])
@pytest.mark.parametrize("named", [[], ["--model", "served-name"]])
def test_other_engines_suggest_it(moecheck, server, engine, named):
    result = moecheck("run", "--engine", engine, "--url", server.url, "--only", "golden", *named)
    assert result.code in (2, 125) and result.err.count("--engine openai") == 1


def test_what_it_cannot_do_is_refused(call, server, moecheck):
    assert "--url" in moecheck("run", "--engine", "openai").err
    assert "nothing is started" in call("run", "--dry-run").json["commands"] and not server.keys
    for arguments, words in [
        (["selftest"], "cannot inject faults"),
        (["audit"], "cannot reach inside"),
        (["run", "--only", "replay"], "no logprobs of a given text"),
        (["run", "--only", "speculation"], "does not count accepted drafts"),
        (["run", "--inject", "double-allreduce"], "does not apply to openai"),
        (["run", "--url", f"{server.url}?key=1"], "MOECHECK_API_KEY"),
    ]:
        result = call(*arguments)
        assert result.code == 2 and words in result.err


def test_logprobs_in_a_recorded_reply_of_llamacpp():
    recorded = json.loads((RECORDINGS / "replies/llamacpp_v1_logprobs.json").read_bytes())["response"]
    completion = read_completion(recorded, GenerateRequest([], 1), 2)
    # Its second entry is the end of text, which has no name.
    assert completion.text == "\n" and completion.logprobs.top.tolist() == [[pytest.approx(-0.87033), -np.inf]]


@pytest.mark.slow
def test_a_night(call, server):
    matrix = {"dtype": ["fp32", "bf16"]}
    assert call("nightly", "--history", "h", "--record-missing", matrix=matrix).code == 0
    server.scale = 2.0
    assert call("nightly", "--history", "h", matrix=matrix).code == 1
    assert any(result.figures["golden: divergence rate"].is_beyond_limits for result in read_history(Path("h")))


@contextmanager
def running(*command):
    port = free_port()
    url = f"http://127.0.0.1:{port}"

    def is_ready():
        assert process.poll() is None, Path("server.log").read_text()
        try:
            return httpx.get(f"{url}/health", trust_env=False).status_code == 200
        except httpx.TransportError:
            return False

    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with Path("server.log").open("a") as log, subprocess.Popen(words, stdout=log, stderr=log) as process:
        try:
            wait_for(is_ready, 240)
            yield url
        finally:
            process.terminate()


def transformers_serve(folder, dtype):
    serve = [sys.executable, "-m", "transformers.cli.transformers", "serve"]
    return running(*serve, folder, "--device", "cpu", "--dtype", dtype, "--log-level", "error")


def changed(folder, copy, change):
    """With no date in its chat template, so that a test may cross midnight."""
    template = shutil.copytree(folder, copy) / "chat_template.jinja"
    template.write_text(template.read_text().replace("strftime_now('%Y-%m-%d')", "'2025-01-15'"))
    weights = load_file(copy / "model.safetensors")
    change(weights)
    save_file(weights, copy / "model.safetensors", {"format": "pt"})
    return copy


@pytest.mark.slow
def test_transformers_serve(call, moecheck, model, tmp_path):
    def swap_gate_and_up(weights):
        for gate in [name for name in weights if ".layers.1." in name and ".w1." in name]:
            up = gate.replace(".w1.", ".w3.")
            weights[gate], weights[up] = weights[up], weights[gate]

    healthy = changed(model(sliding_window=None), tmp_path / "mixtral", lambda weights: None)
    damaged = changed(healthy, tmp_path / "damaged" / healthy.name, swap_gate_and_up)

    def both(command, url, *flags):
        ways = [("", "by-completions"), (CHAT, "by-chat")]
        return [call(command, "--baseline", name, *flags, url=url, path=path, tasks=TASK) for path, name in ways]

    with transformers_serve(healthy, "float32") as url:
        assert [result.code for result in both("record", url) + both("run", url)] == [0] * 4
        assert "--engine openai" in moecheck("run", "--engine", "vllm", "--url", url).err
    with transformers_serve(healthy, "bfloat16") as url:
        for result in both("run", url):
            assert result.code == 0 and result.check("golden")["metrics"]["divergence_rate"]["value"] > 0
    with transformers_serve(damaged, "float32") as url:
        for result in both("run", url):
            assert result.code == 1 and "differs from baseline" in result.causes("golden")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on PATH")
def test_llama_server(call, model, tmp_path):
    source = model(sliding_window=None)
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))

    def whole_characters_only(weights):  # llama-server answers anything else with a 500
        head = weights["lm_head.weight"]
        head[["\ufffd" in tokenizer.decode([id]) for id in range(len(head))]] = 0

    def weaken_one_expert(name, array):
        if name == "blk.1.ffn_down_exps":
            array[5] *= 0.5

    checkpoint = changed(source, tmp_path / "mixtral", whole_characters_only)

    def llama_server(damage=None):
        flags = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--threads", 1, "--offline"]
        return running("llama-server", "--model", tiny_gguf.write(checkpoint, tmp_path / "tiny.gguf", damage), *flags)

    def both(command, url):
        fields = {"url": url, "tasks": TASK, "golden": {"batch_sizes": [1, 3]}}
        ways = [("", "by-completions"), (CHAT, "by-chat")]
        return [call(command, "--baseline", name, "--dtype", "fp32", path=path, **fields) for path, name in ways]

    with llama_server() as url:
        for result in both("record", url) + both("run", url):
            assert result.code == 0 and "logprobs" not in result.json["target"]["ran"]["unverified"]
    with llama_server(weaken_one_expert) as url:
        for result in both("run", url):
            assert result.code == 1 and "KL" in result.check("golden")["findings"][0]["message"]
