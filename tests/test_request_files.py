"""Reading OpenAI-style requests in the forms in which people log them."""

import csv
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from serving import RECORDINGS

from moecheck.config.requests import MAX_REQUESTS, read_requests
from moecheck.errors import UsageError

CHAT = {"messages": [{"role": "user", "content": 'Grüße,\n"Welt"'}], "temperature": 0.7, "max_tokens": 9}
CHOICE = {"message": {"role": "assistant", "content": "Hallo."}}
RESPONSE = {"id": "chatcmpl-1", "choices": [CHOICE]}


def batch_request(id, body):
    return {"custom_id": id, "method": "POST", "url": "/v1/chat/completions", "body": body}


def batch_result(id, body):
    return {"id": "batch_req_1", "custom_id": id, "response": {"status_code": 200, "body": body}, "error": None}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("logs") / "log.jsonl"


@pytest.fixture(scope="module")
def read(path):
    def call(*rows):
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return read_requests(path)

    return call


@pytest.mark.parametrize(
    ("rows", "response"),
    [
        ([CHAT], None),
        ([CHAT | {"model": "gpt", "user": "ann", "id": 7, "n": 3, "logprobs": True, "stop": None}], None),
        ([{"messages": CHAT["messages"], "temperature": 0.7, "max_completion_tokens": 9}], None),
        ([CHAT | {"response": RESPONSE}], CHOICE),
        ([{"request": CHAT, "response": RESPONSE, "latency": 0.3}], CHOICE),
        ([{"Request": CHAT, "Response": RESPONSE}], CHOICE),
        ([{"request_body": json.dumps(CHAT), "response_body": json.dumps(RESPONSE)}], CHOICE),
        ([{"request": {"headers": {}, "body": json.dumps(CHAT)}, "response": {"body": RESPONSE}}], CHOICE),
        ([{"request": CHAT, "response": "Hallo."}], {"text": "Hallo."}),
        ([{"request": CHAT, "response": {"error": {"message": "busy"}}}], None),
        ([batch_request("a", CHAT)], None),
        ([batch_request("a", CHAT), batch_result("a", RESPONSE)], CHOICE),
        ([batch_request("a", CHAT), batch_result("a", RESPONSE) | {"response": None, "error": {"code": 1}}], None),
    ],
)
def test_each_form_gives_the_same_request(read, rows, response):
    (request,) = read(*rows)
    assert (request.name, request.body, request.response) == ("line 1", CHAT, response)


def test_a_lone_chat_with_no_settings_is_one_request(read):
    chat = {"messages": CHAT["messages"]}
    assert [each.body for each in read(chat)] == [chat]


def test_a_batchs_results_are_matched_by_their_ids(read):
    requests = [batch_request(id, {"prompt": id}) for id in "abc"]
    results = [batch_result(id, {"choices": [{"text": id.upper()}]}) for id in "ca"]
    found = [(each.body["prompt"], each.response) for each in read(results[0], *requests, results[1])]
    assert found == [("a", {"text": "A"}), ("b", None), ("c", {"text": "C"})]
    with pytest.raises(UsageError, match="Join both files"):
        read(*results)


def test_each_prompt_of_a_list_is_a_request_but_token_ids_are_one(read):
    texts = {"prompt": ["a", "b"], "response": {"choices": [{"text": "A"}, {"text": "B"}]}}
    found = [(each.name, each.body["prompt"], each.response) for each in read(texts, {"prompt": [5, 6]})]
    assert found == [
        ("line 1, prompt 1", "a", {"text": "A"}),
        ("line 1, prompt 2", "b", {"text": "B"}),
        ("line 2", [5, 6], None),
    ]


def test_a_log_from_windows_reads_the_same(tmp_path):
    source = RECORDINGS / "request_log.jsonl"
    (tmp_path / "log.jsonl").write_bytes(b"\xef\xbb\xbf" + source.read_bytes().replace(b"\n", b"\r\n"))
    requests = read_requests(source)
    assert read_requests(tmp_path / "log.jsonl") == requests
    assert [len(each.body["messages"]) for each in requests] == [4, 1, 1]
    assert requests[1].response["message"]["content"].startswith("A hash table")


def test_a_json_list_and_a_table_with_json_in_its_cells(tmp_path):
    (tmp_path / "log.json").write_text(json.dumps([{"request": CHAT, "response": RESPONSE}], indent=2))
    with (tmp_path / "log.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["request", "response"], [json.dumps(CHAT), json.dumps(RESPONSE)]])
    for name in ("log.json", "log.csv"):
        assert [(each.body, each.response) for each in read_requests(tmp_path / name)] == [(CHAT, CHOICE)]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"question": "?"}, "needs either 'messages' or a 'prompt'"),
        (CHAT | {"prompt": "a"}, "needs either"),
        ({"request": "GET /health"}, "needs either"),
        ([CHAT], "is not a JSON object"),
        ({"messages": []}, "bad 'messages'"),
        ({"messages": "Hello"}, "bad 'messages'"),
        ({"messages": [{"content": "no role"}]}, "bad 'messages'"),
        ({"prompt": ""}, "bad 'prompt'"),
        ({"prompt": [5, -1]}, "bad 'prompt'"),
        (CHAT | {"temperature": "0.7"}, "bad 'temperature'"),
        (CHAT | {"temperature": float("nan")}, "bad 'temperature'"),
        (CHAT | {"top_p": 0}, "bad 'top_p'"),
        (CHAT | {"max_tokens": 0}, "bad 'max_tokens'"),
        (CHAT | {"tools": ["search"]}, "bad 'tools'"),
        (CHAT | {"seed": float("inf")}, "holds NaN"),
        (CHAT | {"stop": ["\ud83d"]}, "half of a character"),
    ],
)
def test_a_bad_row_is_named_with_its_fault(read, row, words):
    with pytest.raises(UsageError, match=f"log.jsonl, line 2, .*{words}"):
        read(CHAT, row)


KEYS = [
    "messages",
    "prompt",
    "request",
    "body",
    "response",
    "choices",
    "custom_id",
    "role",
    "content",
    "tools",
    "top_k",
]
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 3, -1.5, "", "a", "{}", json.dumps(CHAT), CHAT, RESPONSE, CHAT["messages"]]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=200)
@given(st.lists(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=3), max_size=2))
def test_any_rows_are_refused_or_give_requests_that_can_be_sent(read, rows):
    with suppress(UsageError):
        for request in read(*rows):
            assert bool(request.body.get("messages")) != bool(request.body.get("prompt"))
            assert isinstance(request.response, dict | None)


def test_one_request_past_the_limit_is_refused_and_none_is_dropped(read):
    batch = [batch_request(str(number), CHAT) for number in range(MAX_REQUESTS)]
    results = [batch_result(str(number), RESPONSE) for number in range(MAX_REQUESTS)]
    assert [each.response for each in read(*batch, *results)] == [CHOICE] * MAX_REQUESTS
    for rows in ([*batch, CHAT], [*results, *batch, CHAT], [{"prompt": ["a"] * (MAX_REQUESTS + 1)}]):
        with pytest.raises(UsageError, match="over 1,024 requests"):
            read(*rows)
