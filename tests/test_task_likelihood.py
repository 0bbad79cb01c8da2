"""A task's replies are scored again on a server that can. Garbling is allowed, so nothing else can fail these."""

import json
from pathlib import Path

import pytest
from marks import slow_except
from serving import journal

TASK = {"data": "builtin", "limit": 12, "shots": 0, "max_tokens": 16}
SAMPLED = {"sampling": {"temperature": 0.8, "top_p": 0.9, "top_k": 15}}


@pytest.fixture
def task(serve):
    def run(fault, *flags, command="run", **settings):
        return serve(fault, *flags, command=command, fields={"checks": ["gsm8k"], "tasks": {"gsm8k": TASK | settings}})

    return run


def test_replies_that_go_wrong_only_in_decode_fail_and_are_shown(task):
    result = task("rambles", "--no-baseline")
    check = result.check("gsm8k")
    assert (result.code, result.causes("gsm8k")) == (1, ["unlikely tokens"])
    replies = {each["id"]: each["reply"] for each in map(json.loads, Path("r/gsm8k.jsonl").read_bytes().splitlines())}
    rambling = {id for id, reply in replies.items() if "and then the ferry" in reply}
    assert set(check["metrics"]["unlikely"]) == rambling < set(replies)
    assert check["texts"] and all("and then the ferry" in text["text"] for text in check["texts"])
    (table,) = (table for table in check["tables"] if "would not write" in table["title"])
    assert min(int(row[1]) for row in table["rows"]) == 3


@pytest.mark.parametrize("settings", slow_except([SAMPLED], [{}]), ids=["sampled", "greedy"])
def test_healthy_replies_pass_under_their_own_sampling(task, settings):
    result = task("healthy", "--baseline", "b", command="record", **settings)
    assert result.code == 0 and "12 of 12 replies were scored again" in result.out
    _trial, *lengths = (body["prompt_logprobs"] for body in journal("request") if "prompt_logprobs" in body)
    assert set(lengths) == {15 if settings else 1}


@pytest.mark.slow
def test_no_baseline_is_recorded_from_stray_tokens(task):
    result = task("stray tokens", "--baseline", "b", command="record", **SAMPLED)
    assert (result.code, result.causes("gsm8k")) == (1, ["unlikely tokens"]) and not Path("b").exists()


@pytest.mark.slow
def test_a_server_that_scores_no_prompt_gets_a_note_unless_the_baseline_had_more(task):
    recorded = task("no prompt logprobs", "--baseline", "without", command="record")
    assert recorded.code == 0 and "No reply was scored again" in recorded.out
    assert task("healthy", "--baseline", "with", command="record").code == 0
    assert [task("no prompt logprobs", "--baseline", name).code for name in ("without", "with")] == [0, 125]
