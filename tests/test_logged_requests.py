"""`--requests` in `serving`: they join the traffic, their responses are judged, and their text stays private."""

from pathlib import Path

import httpx
import pytest
from marks import slow_except
from serving import RECORDINGS, journal, notes, records, started, write_log
from tokenizers import Tokenizer

from moecheck.config.loading import load_recipe
from moecheck.nightly.inputs import with_paths

SECRET = "Quillfeather"
QUESTION = {"messages": [{"role": "user", "content": f"Is {SECRET} well?"}], "temperature": 0, "max_tokens": 8}
# One for each way in which a record quotes a log: a response's tokens, a refusal, and a reply that went wrong.
PRIVATE_LOG = [
    {"request": QUESTION, "response": {"choices": [{"message": {"content": f"{SECRET} is. " * 4}}]}},
    QUESTION | {"messages": [{"role": "narrator", "content": SECRET}]},
    QUESTION | {"messages": [{"role": "system", "content": f"You are {SECRET}."}, *QUESTION["messages"]]},
]
FORCE = ["--force", "--reason", "it is known"]


def holding_the_secret(folder):
    assert Path(folder, "serving.jsonl").exists()
    return {path.name for path in Path(folder).rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()}


def quoted_tokens(folder):
    """Those of a response come in pieces, so a search for a word may miss them."""
    return b'"logged_tokens"' in Path(folder, "serving.jsonl").read_bytes()


@pytest.fixture(scope="module")
def honest(chat_model):
    """A request, and the tokens of its reply. Random weights often write tokens that their text does not give back."""
    tokenizer = Tokenizer.from_file(str(chat_model / "tokenizer.json"))
    with started(chat_model, "healthy") as url:
        for number in range(200):
            request = {"model": "served", "prompt": f"Ferry {number}", "temperature": 0, "max_tokens": 4}
            reply = httpx.post(f"{url}/v1/completions", json=request | {"return_token_ids": True}, trust_env=False)
            (choice,) = reply.json()["choices"]
            if tokenizer.encode(choice["text"]).ids == choice["token_ids"] and len(choice["token_ids"]) == 4:
                return request, choice["text"]
    raise AssertionError("no reply's text gives its tokens back")


def test_a_response_is_one_that_the_model_could_or_could_not_have_written(serve, honest):
    request, text = honest
    log = write_log(
        {"request": request, "response": {"choices": [{"text": text}]}},
        {"request": request, "response": {"choices": [{"text": f"{text} the ferry"}]}},
        {"request": request | {"logit_bias": {"5": 100}}, "response": {"choices": [{"text": "$$$$"}]}},
        request,
    )
    result = serve("healthy", "--requests", log)
    check = result.check("serving")
    assert result.code == 0  # another server may have written them
    assert check["metrics"]["logged_responses"] == {
        "logged line 1": True,
        "logged line 2": False,
        "logged line 3": None,
    }
    assert "could have written the response of logged line 1." in notes(result)
    assert "could not have written the response of logged line 2." in notes(result)
    assert "since logit_bias constrains them: logged line 3" in notes(result)
    (table,) = check["tables"]
    name, place, after, written, *_ = table["rows"][0]
    assert (name, place, written) == ("logged line 2", "4", "' the'") and after.endswith(repr(text)[1:])


@pytest.mark.slow
def test_a_log_of_chats_is_sent_as_it_was_logged(serve):
    result = serve("healthy", "--requests", RECORDINGS / "request_log.jsonl")
    assert result.code == 0 and len(result.check("serving")["metrics"]["logged_responses"]) == 3
    body, again = (body for body in journal("request") if "Acme" in str(body.get("messages")))
    assert body == again  # the second finds its prefix in the cache
    assert (len(body["messages"]), body["temperature"], body["top_p"], body["max_tokens"]) == (4, 0.7, 0.9, 200)


@pytest.mark.slow
def test_a_request_with_an_image_is_not_sent(serve):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with_image = QUESTION | {"messages": [{"role": "user", "content": [image]}]}
    some = serve("healthy", "--requests", write_log(with_image, QUESTION))
    assert some.code == 0 and "1 logged requests were not sent" in notes(some)
    none = serve("healthy", "--requests", write_log(with_image))
    assert none.code == 125 and "none of the logged requests was answered" in none.out
    assert "image_url" not in str(journal("request"))


def test_a_bad_file_is_refused_before_a_server_is_started(serve):
    result = serve("healthy", "--requests", write_log(QUESTION, {"question": "?"}))
    assert result.code == 2 and "log.jsonl, line 2" in result.err and not journal("pids")


def test_a_run_that_would_not_send_them_is_refused(serve):
    result = serve("healthy", "--requests", write_log(QUESTION), "--only", "golden", "--no-baseline")
    assert result.code == 2 and "this run has neither" in result.err


def test_only_leaves_out_a_recipes_requests_with_the_checks_that_send_them(serve):
    result = serve("healthy", "--only", "golden", "--dry-run", requests=write_log(QUESTION))
    assert result.code == 0 and "golden" in result.out


def test_a_night_takes_the_files_of_serving_to_its_cells(moecheck, recipe):
    Path("mine.jinja").write_text("{{ messages }}")
    path = recipe(serving={"requests": write_log(QUESTION), "chat_template": "mine.jinja"})
    moved = with_paths(load_recipe(str(path)), lambda name: f"there/{Path(name).name}").serving
    assert (moved.requests, moved.chat_template) == ("there/log.jsonl", "there/mine.jinja")


@pytest.mark.parametrize("is_asked", slow_except([False], [True]))
def test_record_stores_their_text_only_if_asked(serve, is_asked):
    log, args = write_log(*PRIVATE_LOG), ["--enable-log-requests"]
    result = serve(
        "healthy", "--requests", log, "--baseline", "b", command="record", args=args, store_requests=is_asked
    )
    assert result.code == 0 and sum(record["is_logged"] for record in records("b")) == 2 * len(PRIVATE_LOG)
    assert ("serving.jsonl" in holding_the_secret("b"), quoted_tokens("b")) == (is_asked, is_asked)
    assert is_asked or not holding_the_secret("b")


@pytest.mark.parametrize(("fault", "flags"), slow_except([("healthy", ())], [("drops system", tuple(FORCE))]))
def test_a_run_keeps_their_text_and_accept_leaves_it_out(serve, moecheck, fault, flags):
    serve(fault, "--requests", write_log(*PRIVATE_LOG), args=["--enable-log-requests"])
    assert {"serving.jsonl", "server.log"} <= holding_the_secret("r") and quoted_tokens("r")
    assert moecheck("accept", "r", "--baseline", "b", *flags).code == 0
    assert not holding_the_secret("b") and not quoted_tokens("b")
    assert moecheck("diff", "b", "r").code == moecheck("diff", "r", "b").code == (fault != "healthy")
