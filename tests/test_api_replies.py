"""Reading an OpenAI-style response, whole or streamed. The fields are vLLM 0.32's."""

import json
from itertools import pairwise, zip_longest

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moecheck.engines.server.api_replies import read_replies
from moecheck.engines.server.client import Rejected
from moecheck.engines.traffic import Reply, ToolCall
from moecheck.errors import NonFiniteReply, NoVerdict

TEXTS = st.lists(
    st.sampled_from(["a", " ", "é", "😀", "\n", "\r", "\u2028", "\x85", "data: ", "[DONE]", '"', "{"])
).map("".join)
TOKENS = st.lists(st.integers(0, 99), min_size=1)


def stream(*chunks, line_end="\n", prefix="data: "):
    events = [*(json.dumps(chunk, ensure_ascii=False) for chunk in chunks), "[DONE]"]
    return "".join([f": ping{line_end * 2}", *(f"{prefix}{event}{line_end * 2}" for event in events)]).encode()


def of_choice(**fields):
    return {"choices": [{"index": 0, **fields}]}


def cut(whole, random):
    places = sorted(random.randint(0, len(whole)) for _ in range(random.randint(0, 4)))
    return [whole[start:end] for start, end in pairwise([0, *places, len(whole)])]


@given(TEXTS, TEXTS, st.lists(TEXTS, max_size=3), TOKENS, TOKENS, st.randoms(use_true_random=True))
def test_a_chat_that_is_cut_anywhere_reads_as_the_whole(reasoning, text, arguments, prompt, tokens, random):
    calls = [ToolCall(f"tool{number}", each) for number, each in enumerate(arguments)]
    expected = Reply(text, reasoning, calls, "stop", prompt, tokens, len(prompt))
    message = {"reasoning": reasoning, "content": text, "tool_calls": [{"function": vars(call)} for call in calls]}
    whole = of_choice(message=message, finish_reason="stop", token_ids=tokens) | {"prompt_token_ids": prompt}

    deltas = [{"reasoning": piece} for piece in cut(reasoning, random)]
    deltas += [{"content": piece} for piece in cut(text, random)]
    for index, call in enumerate(calls):
        functions = [{"name": call.name}, *({"arguments": piece} for piece in cut(call.arguments, random))]
        deltas += [{"tool_calls": [{"index": index, "function": function}]} for function in functions]
    streamed = stream(
        of_choice(delta={"role": "assistant", "content": ""}) | {"prompt_token_ids": prompt},
        *(of_choice(delta=delta or {}, token_ids=ids) for delta, ids in zip_longest(deltas, cut(tokens, random))),
        of_choice(delta={}, finish_reason="stop"),
        {"choices": [], "usage": {"prompt_tokens": len(prompt)}},
        line_end=random.choice(["\n", "\r\n"]),
        prefix=random.choice(["data: ", "data:"]),
    )
    assert read_replies(json.dumps(whole).encode(), 1) == read_replies(streamed, 1) == [expected]


@given(st.lists(st.tuples(TEXTS, TOKENS), min_size=1, max_size=4), st.randoms(use_true_random=True))
def test_the_completions_of_several_prompts_may_be_interleaved(written, random):
    queues = [
        [{"index": index, "text": piece or "", "token_ids": ids} for piece, ids in pieces]
        for index, (text, tokens) in enumerate(written)
        for pieces in [zip_longest(cut(text, random), cut(tokens, random))]
    ]
    turns = [queue for queue in queues for _ in queue]
    random.shuffle(turns)
    replies = read_replies(stream(*({"choices": [queue.pop(0)]} for queue in turns)), len(written))
    assert [(reply.text, reply.tokens) for reply in replies] == written
    assert all(reply.finish is None for reply in replies)


def test_a_servers_own_logprobs_are_joined_and_ranked():
    def step(token, value, *others):
        listed = [{"token": str(other), "logprob": other} for other in others]
        return of_choice(delta={}, logprobs={"content": [{"token": token, "logprob": value, "top_logprobs": listed}]})

    (reply,) = read_replies(stream(step("a", -2, -2, -1), step("\ufffd", -3), step("b", None, -4, -5)), 1)
    assert reply.pieces == ["a", "\ufffd", "b"] and reply.logprobs.top.tolist() == [[-1, -2], [-3, -np.inf], [-4, -5]]
    np.testing.assert_equal(reply.logprobs.chosen, [-2, -3, np.nan])


@pytest.mark.parametrize(
    ("content", "kind", "words"),
    [
        (stream({"error": {"message": "too long"}}), Rejected, "too long"),
        (stream(of_choice(delta={"content": "a"}), {"error": "engine dead"}), NoVerdict, "broke off a reply"),
        (stream({"error": "Out of range float values are not JSON compliant"}), NonFiniteReply, "NaN"),
        (stream(of_choice(delta={}, finish_reason="abort")), NoVerdict, "gave up"),
        (b"<html>Bad gateway</html>", NoVerdict, "neither JSON nor a stream"),
    ],
    ids=["refusal", "error", "nan", "abort", "html"],
)
def test_only_an_error_before_the_first_token_is_a_refusal(content, kind, words):
    with pytest.raises(kind, match=words) as raised:
        read_replies(content, 1)
    assert raised.type is kind
