"""How a task's prompts reach a server. This one answers each prompt with its own first token."""

import json
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from moecheck.config.recipe import Sampling
from moecheck.config.target import ServerSettings, Target
from moecheck.engines import open_engine
from moecheck.engines.protocol import GenerateRequest
from moecheck.errors import NoVerdict

ABOUT = {"data": [{"id": "m", "root": "m", "max_model_len": 99}], "version": "0.35.0"}


class Echo(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(200, ABOUT)

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.changed:
            server.bodies.append(body)
            server.held += len(body["prompt"])
            server.changed.notify_all()
        status = server.work(body)
        with server.changed:
            server.held -= len(body["prompt"])
        choices = [{"index": n, "token_ids": p[:1], "finish_reason": "stop"} for n, p in enumerate(body["prompt"])]
        self._send(status or 200, {"choices": choices})

    def _send(self, status, reply):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 512


@pytest.fixture
def server():
    with Server(("127.0.0.1", 0), Echo) as running:
        running.bodies, running.held, running.changed, running.work = [], 0, threading.Condition(), lambda _: None
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture
def connected(server, model):
    def connect(**settings):
        url = f"http://127.0.0.1:{server.server_port}"
        return closing(
            open_engine(Target(engine="vllm", model=str(model()), url=url, server=ServerSettings(**settings)))
        )

    return connect


def requests(count, **fields):
    return [GenerateRequest([1 + n], 1, **fields) for n in range(count)]


def is_each_answered_once(replies, count):
    return sorted((index, reply.tokens) for index, reply in replies) == [(n, [1 + n]) for n in range(count)]


def test_a_server_gets_all_of_gsm8k_at_once(server, connected):
    everything = threading.Event()

    def work(_):
        if server.held == 1319:
            everything.set()
        return None if everything.wait(30) else 500

    server.work = work
    with connected() as engine:
        assert is_each_answered_once(engine.generate(requests(1319)), 1319)
    assert len(server.bodies) <= 256


def test_it_is_refilled_while_the_caller_is_busy_and_never_past_the_limit(server, connected):
    held = []
    server.work = lambda _: held.append(server.held)
    with connected(concurrency=3) as engine:
        replies = engine.generate(requests(40))
        first = next(replies)
        with server.changed:
            assert server.changed.wait_for(lambda: len(server.bodies) == 40, 60)
        assert is_each_answered_once([first, *replies], 40) and max(held) <= 3


def test_only_prompts_with_the_same_settings_share_a_request(server, connected):
    def settings(n):
        return {"max_tokens": 1 + n // 7, "sampling": Sampling(temperature=1, seed=n) if n >= 250 else None}

    with connected() as engine:
        list(engine.generate([GenerateRequest([n], **settings(n)) for n in range(300)]))
    sent = {prompt[0]: (body["max_tokens"], body.get("seed")) for body in server.bodies for prompt in body["prompt"]}
    assert sent == {n: (1 + n // 7, n if n >= 250 else None) for n in range(300)} and len(server.bodies) < 300


@pytest.mark.slow
def test_waiting_in_a_queue_that_moves_is_no_time_out(server, connected):
    turn = threading.Lock()

    def work(_):
        with turn:
            time.sleep(0.1)

    server.work = work
    with connected(request_timeout=1.5) as engine:
        assert is_each_answered_once(engine.generate(requests(25)), 25)


@pytest.mark.slow
def test_an_overloaded_server_gets_fewer(server, connected, capfd):
    server.work = lambda body: 429 if len(body["prompt"]) > 1 and body["prompt"][0][0] > 100 else None
    with connected() as engine:
        assert is_each_answered_once(engine.generate(requests(260)), 260)
    assert "so it gets 64" in capfd.readouterr().err


def test_a_server_that_breaks_under_load_is_not_tried_again(server, connected):
    server.work = lambda body: 500 if len(body["prompt"]) > 1 else None
    with connected() as engine, pytest.raises(NoVerdict, match="500"):
        list(engine.generate(requests(260)))
