"""`serving` on a healthy vLLM: what it sends, when it runs, and what its pass claims."""

import shutil
from pathlib import Path

import pytest
from marks import slow_except
from serving import LIGHT, WITH_TOOLS, journal, notes, records, started, statuses, survivors, target

import moecheck as api
from moecheck.checks.registry import read_snapshot

QUICK = {"golden": {"batch_sizes": [2], "max_tokens": 2}, "serving": LIGHT}


def test_a_healthy_server_passes_traffic_like_its_users(serve):
    result = serve("healthy", args=WITH_TOOLS)
    metrics = result.check("serving")["metrics"]
    assert (result.code, metrics["largest_margin"]) == (0, 0) and metrics["tokens"] > 1000
    assert abs(metrics["logit_factor"] - 1) < metrics["logit_factor_bound"] < 0.4
    assert "1 token too unlikely by 8 nats; a temperature off by" in notes(result) and "Refused" not in notes(result)
    assert not Path("r/serving-trigger.jsonl").exists()

    judged = [record for record in records() if "likelihood" in record]
    draws = {"greedy", "temperature 1", "temperature 0.6", "temperature 1, top_k 10", "temperature 0.7, top_p 0.9"}
    assert {record["draw"] for record in judged} == draws
    for feature in ("system", "turns", "stream"):
        assert {"sampled" in record["features"] for record in judged if feature in record["features"]} == {True, False}
    assert {"stream" in record["features"] for record in records() if "called" in record["features"]} == {True, False}

    scoring = [body for body in journal("request") if body.get("prompt_logprobs")]
    assert len({body["cache_salt"] for body in scoring}) == len(scoring) > 1


@pytest.mark.slow
def test_the_seed_decides_the_traffic(serve):
    def sent(seed):
        Path("journal.jsonl").unlink(missing_ok=True)
        assert serve("healthy", seed=seed).code == 0
        bodies = [body for body in journal("request") if not body.get("prompt_logprobs")]
        return sorted(str(body | {"cache_salt": None}) for body in bodies)

    assert sent(1) == sent(1) != sent(2)


def test_it_is_a_default_check_and_the_audit_and_replay_follow_it(moecheck, recipe, chat_model):
    env = {"TRAFFIC": "healthy", "AGENT": "healthy", "GLOO_SOCKET_IFNAME": "lo"}
    path = recipe(target=target("vllm", chat_model, env), audit={"max_tokens": 65}, **QUICK)
    result = moecheck("record", path, "--json")
    # The stand-in's agent has no tap.
    checks = ["audit", "trace", "replay", "golden", "serving", "audit-after-load", "replay-after-load"]
    assert list(statuses(result).items()) == list((dict.fromkeys(checks, "pass") | {"trace": "skipped"}).items())
    assert len(journal("pids")) == 1 and not survivors()


@pytest.mark.parametrize(
    ("engine", "flags", "fields", "is_sent"),
    [
        *((engine, (), {}, True) for engine in ("vllm", "sglang", "trtllm")),
        ("vllm", (), {"tasks": {"gsm8k": None}}, True),
        ("vllm", (), {"checks": ["audit", "replay", "golden"]}, False),
        ("vllm", ("--only", "golden"), {}, False),
        ("transformers", (), {}, False),
    ],
)
def test_a_server_gets_traffic_unless_its_checks_are_named(moecheck, recipe, engine, flags, fields, is_sent):
    result = moecheck("run", recipe(**fields), "--engine", engine, "--dry-run", *flags)
    assert result.code == 0 and ("serving" in result.out.splitlines()[-1]) == is_sent


def test_it_is_for_servers(moecheck, recipe):
    result = moecheck("run", recipe(), "--only", "serving")
    assert result.code == 2 and "it is for servers" in result.err


def test_the_load_is_light_at_a_url(moecheck, chat_model):
    with started(chat_model, "healthy") as url:
        result = api.run(
            {"serving": {"max_position": 160}}, engine="vllm", url=url, dtype="fp32", only=["serving"], out="r"
        )
    about = read_snapshot(Path("r")).measurements["serving"].header.about
    assert result and (about["load"], about["most_in_flight"]) == ("light", 4)


@pytest.mark.slow
@pytest.mark.parametrize(("device", "load"), [("cuda", None), ("cpu", "full")])
def test_the_full_load_fills_the_batch_and_has_seeds_except_on_a_cpu(serve, chat_model, device, load):
    server = target("vllm", chat_model, {"TRAFFIC": "healthy", "DEVICE": device}, {"args": ["--max-num-seqs", "9"]})
    result = serve("healthy", load=load, fields={"target": server})
    assert (result.code, result.check("serving")["metrics"]["load"]) == (0, "full")
    assert any("seed" in body for body in journal("request")) == (device == "cuda")
    crowd = ["sampled" in record["features"] for record in records() if record["id"].startswith("crowd")]
    assert crowd == [True] * 4 + [False] * 5


@pytest.mark.slow
def test_compare_sends_no_traffic(moecheck, recipe, chat_model):
    other = shutil.copytree(chat_model, "other")
    path = recipe(target=target("vllm", chat_model, {"TRAFFIC": "healthy"}), **QUICK)
    assert moecheck("compare", chat_model, other, "--recipe", path).code == 0
    assert journal("request") and not any("messages" in body for body in journal("request"))


@pytest.mark.slow
def test_seconds_go_on_until_the_kv_cache_has_been_used_through(serve):
    """So few that only the cache's size decides."""
    once = serve("used cache")
    assert once.code == 0 and once.check("serving")["metrics"]["kv_cache_uses"] < 1
    assert not any("round" in record["id"] for record in records())

    longer = serve("used cache", seconds=1e-9)
    (finding,) = longer.check("serving")["findings"]
    assert (finding["cause"], finding["conditions"]) == ("unlikely tokens", ["once the server has been under load"])
    assert longer.check("serving")["metrics"]["kv_cache_uses"] > 1
    assert {record["id"].partition(" of round ")[2] for record in records()} == {"", "2"}


@pytest.mark.parametrize("fault", slow_except(["refuses long replies"], ["refuses long prompts"]))
def test_a_server_that_refuses_most_requests_or_any_tokens_that_fit_gets_no_verdict(serve, fault):
    result = serve(fault)
    summary = result.check("serving")["summary"]
    assert result.code == 125 and "requests were refused" in summary and "limit of your plan" in summary


@pytest.mark.slow
def test_a_server_that_scores_no_prompt_is_judged_by_its_own_logprobs_unless_the_baseline_had_more(serve):
    alone = serve("no prompt logprobs")
    assert alone.code == 0 and "its own logprobs were used" in notes(alone)
    assert serve("healthy", "--baseline", "b", command="record").code == 0
    against = serve("no prompt logprobs", "--baseline", "b")
    assert against.code == 125 and "the baseline's replies were scored again" in against.out


@pytest.mark.slow
def test_a_model_with_no_chat_template_is_judged_by_its_completions(serve):
    result = serve("no chat template")
    assert result.code == 0 and "No chat was sent" in notes(result) and "no longer allowed" in notes(result)
    assert not any("chat" in record["features"] for record in records())


@pytest.mark.slow
def test_a_server_with_no_tool_parser_passes_and_is_said_to_refuse_tools(serve):
    result = serve("healthy")
    assert result.code == 0 and "--tool-call-parser" in notes(result) and "0 tool calls" in notes(result)


@pytest.mark.slow
def test_the_recipes_template_arguments_go_with_each_chat(serve):
    assert serve("healthy", fields={"chat_template_args": {"thinking": True}}).code == 0
    _trial, *chats = (body for body in journal("request") if "messages" in body)
    assert chats and all(body["chat_template_kwargs"] == {"thinking": True} for body in chats)
