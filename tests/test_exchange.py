"""What healthy servers do with a chat's prompt, a reply's text and a tool call, beside the like that is a fault."""

from datetime import date, timedelta

import pytest

from moecheck.checks.serving.exchange import Template, prompt_problem, text_problem, tool_problem
from moecheck.engines.model_files import ModelFiles
from moecheck.engines.server.tokenizer import FileTokenizer
from moecheck.engines.traffic import Reply, Request, ToolCall

USER = {"role": "user", "content": "Hello there."}
END = "<|end|>"


@pytest.fixture(scope="module")
def tokenizer(model):
    """Its template begins with the date."""
    return FileTokenizer(ModelFiles(str(model()), None))


def problem_of_prompt(tokenizer, tokens, **body):
    request, template = Request("chat", {"messages": [USER], **body}), Template(tokenizer, None, is_binding=True)
    problem = prompt_problem(request, Reply(prompt_tokens=tokens), template, is_logged=True)
    return problem.message if problem else ""


@pytest.mark.parametrize(("days", "is_wrong"), [(1, False), (-3, True)])
def test_a_server_may_be_in_another_time_zone(tokenizer, days, is_wrong):
    prompt = f"{date.today() + timedelta(days)}\n<|user|>Hello there.\n<|assistant|>"
    assert bool(problem_of_prompt(tokenizer, tokenizer.encode(prompt))) == is_wrong


def test_the_right_text_in_other_tokens_is_told_apart(tokenizer):
    prompt = tokenizer.render_chat_on(date.today(), [USER], {}, None)
    spelled = [token for character in prompt for token in tokenizer.encode(character)]
    assert "other tokens than the tokenizer gives" in problem_of_prompt(tokenizer, spelled)


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [USER | {"content": [{"type": "text", "text": USER["content"]}]}]},
        {"messages": [USER | {"name": "ann"}]},
        {"add_generation_prompt": False},
    ],
)
def test_a_chat_that_servers_frame_in_their_own_way_need_only_hold_its_messages(tokenizer, body):
    assert not problem_of_prompt(tokenizer, tokenizer.encode("USER: Hello there."), **body)
    assert "lacks message 1" in problem_of_prompt(tokenizer, tokenizer.encode("USER: Hello"), **body)


@pytest.mark.parametrize(
    ("written", "reply", "body", "is_wrong"),
    [
        (f" The ferry left.{END}", Reply("The ferry left."), {}, False),
        (f" The ferry left.{END}", Reply("The left."), {}, True),
        (f" The ferry left.{END}", Reply("The ferry ferry left."), {}, True),
        ("The ferry left.", Reply("The ferry"), {"stop": [" left"]}, False),
        ("The ferry left.", Reply("The ferry"), {}, True),
        ("<think>It is late.</think>It left.", Reply("It left.", "It is late."), {}, False),
        ("<think>It is late.</think>It left.", Reply("It", "It is late."), {}, True),
        (f"It left.{END}", Reply(f"It left.{END}"), {"skip_special_tokens": False}, False),
        (f"It left.{END}", Reply(f"It left.{END}"), {}, True),
    ],
)
def test_the_text_of_a_reply(tokenizer, written, reply, body, is_wrong):
    reply.tokens = tokenizer.encode(written)
    assert bool(text_problem(Request("chat", body), reply, tokenizer, is_logged=False)) == is_wrong


@pytest.mark.parametrize(
    ("choice", "finish", "calls", "words"),
    [
        ("required", "tool_calls", [("add", '{"n": 1}')], None),
        ("required", "length", [("add", '{"n"')], None),
        ("auto", "tool_calls", [("add", '{"n"')], None),
        ("required", "stop", [], "has none"),
        ("required", "tool_calls", [("sub", '{"n": 1}')], "names no tool"),
        ({"type": "function", "function": {"name": "add"}}, "stop", [("add", '{"n": 1}'), ("add", "")], "its schema"),
    ],
)
def test_only_a_forced_call_that_came_whole_is_the_servers_doing(choice, finish, calls, words):
    tool = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "required": ["n"]}}}
    reply = Reply(tool_calls=[ToolCall(*call) for call in calls], finish=finish)
    problem = tool_problem(Request("chat", {"tools": [tool], "tool_choice": choice}), reply, must_call=True)
    assert words in problem.message if words else problem is None
