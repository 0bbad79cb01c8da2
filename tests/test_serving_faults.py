"""`serving` on a vLLM with one fault: its cause, what triggers it, and the file that brings it back."""

import json
import re
import shutil
from pathlib import Path

import pytest
from marks import slow_cases, slow_except
from serving import CHAT_TEMPLATE, WITH_TOOLS, records
from stand_in_traffic import LONG, MANY

TRIGGER = Path("r/serving-trigger.jsonl")


def only_finding(result):
    (finding,) = result.check("serving")["findings"]
    assert result.code == 1
    return finding


def trigger():
    return list(map(json.loads, TRIGGER.read_text().splitlines()))


def numbers(text):
    return list(map(int, re.findall(r"\d+", text)))


def is_wrong(record):
    margins, loss = record.get("likelihood", {}).get("margins", []), record.get("context", {}).get("mean", 0)
    return bool(record.get("problems")) or max(margins, default=0) > 2 or loss > 2


@pytest.fixture
def fails_again(serve):
    """Whether a request of the trigger file itself is wrong: the built-in traffic would fail the run anyway."""

    def run(fault, **settings):
        result = serve(fault, "--requests", shutil.copy(TRIGGER, "trigger.jsonl"), **settings)
        return result.code == 1 and any(is_wrong(record) for record in records() if record["is_logged"])

    return run


def test_stray_tokens_are_shown_and_need_sampling(serve, fails_again):
    result = serve("stray tokens")
    finding, (table,) = only_finding(result), result.check("serving")["tables"]
    assert finding["cause"] == "unlikely tokens" and finding["conditions"][0].startswith("when sampling")
    assert {int(row[1]) % 4 for row in table["rows"]} == {1}
    (request,) = trigger()
    assert request["temperature"] > 0 and fails_again("stray tokens")


@pytest.mark.parametrize(
    ("fault", "load", "least", "most"), [("cold", "light", 0.4, 0.9), *slow_cases(("hot", None, 1.3, 3))]
)
def test_a_wrong_temperature_is_estimated(serve, fault, load, least, most):
    findings = serve(fault, load=load).check("serving")["findings"]
    (finding,) = (each for each in findings if each["cause"] == "wrong temperature")
    assert least < float(re.search(r"about (\S+) times", finding["message"])[1]) < most
    assert trigger() and all(request["temperature"] > 0 for request in trigger())


@pytest.mark.slow
def test_a_dropped_system_message_fails_whatever_template_is_allowed(serve, fails_again):
    result = serve("drops system")
    finding, (texts,) = only_finding(result), result.check("serving")["texts"]
    assert (finding["cause"], finding["conditions"]) == ("wrong chat prompt", ["with a system message"])
    assert "lacks the system message" in finding["message"]
    assert "<|system|>" in texts["other"] and "<|system|>" not in texts["text"]
    assert fails_again("drops system", chat_template="any")


@pytest.fixture
def other_template(tmp_path):
    (tmp_path / "other.jinja").write_text(CHAT_TEMPLATE.replace("{{ m.content }}", " {{ m.content }}"))
    return tmp_path / "other.jinja"


def test_another_chat_template_fails(serve, other_template):
    result = serve("healthy", args=["--chat-template", other_template])
    finding, (texts,) = only_finding(result), result.check("serving")["texts"]
    assert finding["cause"] == "wrong chat prompt" and "serving.chat_template" in finding["message"]
    assert texts["text"].startswith("<|user|> Say") and texts["other"].startswith("<|user|>Say")
    assert "conditions" not in finding


@pytest.mark.slow
def test_the_trigger_of_another_chat_template_fails_again(serve, other_template, fails_again):
    args = ["--chat-template", other_template]
    assert serve("healthy", args=args).code == 1 and fails_again("healthy", args=args)


@pytest.mark.slow
def test_the_recipe_can_state_another_chat_template(serve, other_template):
    args, stated = ["--chat-template", other_template], str(other_template)
    assert serve("healthy", args=args, chat_template=stated).code == 0
    assert serve("healthy", chat_template=stated).causes("serving") == ["wrong chat prompt"]
    unbound = serve("healthy", args=args, chat_template="any")
    assert unbound.code == 0 and "not compared with a template" in unbound.out


@pytest.mark.slow
def test_a_fault_of_long_sequences_is_given_its_length(serve, fails_again):
    finding = only_finding(serve("long decode", max_position=640))
    (condition,) = finding["conditions"]
    right, wrong = numbers(condition)
    assert finding["cause"] == "unlikely tokens" and condition.startswith("in long sequences")
    assert 0.85 * LONG < right < 1.06 * LONG and LONG < wrong < 1.15 * LONG
    assert fails_again("long decode")


@pytest.mark.slow
def test_a_fault_that_scoring_shares_shows_as_harm_from_the_context(serve, fails_again):
    result = serve("long context", max_position=640)
    finding = only_finding(result)
    right, wrong = numbers(finding["conditions"][0])
    assert (finding["cause"], result.check("serving")["metrics"]["largest_margin"]) == ("long context harms", 0)
    assert 0.9 * LONG < right < wrong < 1.2 * LONG and len(trigger()[0]["prompt"]) >= wrong > LONG
    assert fails_again("long context")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_fault_after_a_prefix_hit_needs_two_requests(serve, fails_again, seed):
    """The seed decides in which order the traffic arrives."""
    finding = only_finding(serve("prefix hit", seed=seed))
    assert (finding["cause"], finding["conditions"]) == ("unlikely tokens", ["when its prefix is cached"])
    first, second = trigger()
    assert first == second | {"max_tokens": 1} and fails_again("prefix hit", seed=seed)


@pytest.mark.slow
def test_a_fault_of_large_batches_is_given_their_size(serve, fails_again):
    result = serve("crowded", load=None)
    finding = only_finding(result)
    # A crowd comes as two requests, one greedy and one sampled, and this server gives each its own steps.
    condition = f"with many requests at once: right with {2 * MANY}, and wrong with {2 * MANY + 1}"
    assert (finding["cause"], finding["conditions"]) == ("unlikely tokens", [condition])
    assert result.check("serving")["metrics"]["load"] == "cpu" and len(trigger()) == 2 * MANY + 1
    assert fails_again("crowded", load=None)


@pytest.mark.parametrize(
    ("fault", "words"),
    slow_except(
        [("stream loses", "A stream does not add up")],
        [("stream leaks", "the control token <|end|>"), ("stream ends", "no finish_reason")],
    ),
)
def test_a_stream_that_is_not_its_reply(serve, fails_again, fault, words):
    finding = only_finding(serve(fault))
    assert (finding["cause"], finding["conditions"]) == ("text differs from its tokens", ["in streams"])
    assert words in finding["message"] and trigger()[0]["stream"] and fails_again(fault)


@pytest.mark.parametrize(
    ("fault", "words"), slow_except([("misses its schema", "do not fit its schema")], [("no JSON", "are no JSON")])
)
def test_a_bad_forced_tool_call(serve, fails_again, fault, words):
    result = serve(fault, args=WITH_TOOLS)
    finding = only_finding(result)
    assert finding["cause"] == "bad tool call" and words in finding["message"]
    assert result.check("serving")["texts"][0]["text"].startswith('book_ferry({"island"')
    assert fails_again(fault, args=WITH_TOOLS)


def test_nan_fails(serve):
    assert only_finding(serve("nan"))["cause"] == "non-finite"
