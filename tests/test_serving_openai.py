"""`serving` with --engine openai, which has nothing but the server's own logprobs and its count of tokens."""

import threading

import pytest
from marks import slow_except
from serving import notes, records, started, write_log
from stand_in_openai import STANDARD, OpenAIStandIn

from moecheck.checks.serving.faults import collapsed

# Enough to tell a temperature.
PROMPTS = [{"prompt": f"Ferry {number}", "max_tokens": 128} for number in range(12)]
SAMPLED = [{"messages": [{"role": "user", "content": each["prompt"]}], "max_tokens": 128} for each in PROMPTS]


@pytest.fixture
def at(moecheck, recipe):
    def run(url, *flags, checks=("serving",), **fields):
        target, fields = {"engine": "openai", "url": url}, fields | ({"checks": list(checks)} if checks else {})
        path = recipe(target=target, serving={"max_position": 160}, allow_garbled=False, **fields)
        return moecheck("run", path, "--dtype", "fp32", "--json", "--out", "r", *flags)

    return run


@pytest.fixture
def served(at, chat_model):
    def run(fault, *flags, **fields):
        with started(chat_model, fault) as url:
            return at(url, *flags, **fields)

    return run


def test_a_pass_says_what_it_leaves_unseen_and_claims_no_temperature(served):
    golden = {"batch_sizes": [2], "max_tokens": 2}
    result = served("healthy", "--no-baseline", "--requests", write_log(*SAMPLED), checks=None, golden=golden)
    check = result.check("serving")
    assert (check["status"], check["metrics"]["load"]) == ("pass", "light") and check["metrics"]["tokens"] > 500
    assert "its own logprobs were used" in notes(result) and "is unseen" in notes(result)
    assert "not compared with a template" in notes(result)
    assert check["metrics"]["logit_factor_bound"] < 1  # which a server that can score would claim
    assert "This would have shown" in notes(result) and "temperature off by" not in notes(result)
    assert {record["draw"] for record in records()} == {"greedy", "temperature 1"}


@pytest.mark.slow
def test_a_completions_list_that_holds_the_drawn_token_raises_no_alarm(served):
    """It has that token as one more entry, if it is not among the likeliest."""
    result = served("healthy", "--requests", write_log(*PROMPTS))
    assert (result.code, result.check("serving")["findings"]) == (0, [])


@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    slow_except(
        [("never greedy", "unlikely tokens", "would not have written")],
        [
            ("collapses", "garbled", "collapsed into what no healthy model writes"),
            ("drops system", "wrong chat prompt", "lacks the system message: it counts"),
            ("stream leaks", "text differs from its tokens", "the control token <|end|>"),
            ("cold", "wrong temperature", "times the temperature"),
        ],
    ),
)
def test_what_it_can_still_see(served, fault, cause, words):
    result = served(fault, *["--requests", write_log(*SAMPLED)] * (fault == "cold"))
    messages = {finding["cause"]: finding["message"] for finding in result.check("serving")["findings"]}
    assert result.code == 1 and words in messages[cause]


@pytest.mark.parametrize(
    ("stuck", "is_forgiven"),
    [
        ({"crowd 1": "no no no"}, True),
        ({"crowd 1": "!!!!!!"}, False),
        ({"chat 1": "no no no"}, False),
        ({"crowd 1": "no no no", "crowd 2": "so so so"}, False),
    ],
)
def test_one_reply_of_a_crowd_may_loop_but_not_on_token_0(stuck, is_forgiven):
    found = [{"id": id, "is_stuck": True, "texts": {"stuck": text}} for id, text in stuck.items()]
    assert collapsed([{"id": "crowd 0"}, *found]) == ([] if is_forgiven else found)


def test_a_server_that_refuses_most_requests_gets_no_verdict(served):
    result = served("refuses long replies")
    assert result.code == 125 and "requests were refused" in result.check("serving")["summary"]


@pytest.mark.slow
def test_a_logged_response_is_not_guessed_at(served):
    log = write_log({"request": {"prompt": "The ferry", "max_tokens": 4}, "response": " was late."})
    result = served("healthy", "--requests", log)
    assert result.check("serving")["metrics"]["logged_responses"] == {"logged line 1": None}
    assert result.code == 0 and "could not be scored" in notes(result)


def test_with_no_logprobs_it_is_nothing_that_a_pass_can_rest_on(at, chat_model):
    with OpenAIStandIn(chat_model) as server:
        server.fields = STANDARD | {"stream", "stream_options"}
        thread = threading.Thread(target=server.serve_forever, args=[0.001])
        thread.start()
        try:
            result = at(server.url)
        finally:
            server.shutdown()
            thread.join()
    assert result.code == 2 and not any("likelihood" in record for record in records())
    assert sum(not record.get("is_refused") for record in records()) > 12
