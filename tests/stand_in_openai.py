"""An OpenAI-compatible server in a thread, on a tiny Mixtral. Its attributes give it the quirks of real ones."""

import json
import threading
import time
import zlib
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from numpy_mixtral import Mixtral
from stand_in_dialects import top
from tokenizers import Tokenizer

STANDARD = {"model", "prompt", "messages", "max_tokens", "temperature", "top_p", "seed", "stop", "logprobs"}
STANDARD |= {"top_logprobs", "presence_penalty", "frequency_penalty"}


@cache
def _load(folder):
    return Mixtral(folder), Tokenizer.from_file(f"{folder}/tokenizer.json")


@cache
def _decode(folder, prompt, max_tokens, scale, flips, salt):
    """With the rate `flips` it takes the second token, as rounding does at a near-tie."""
    (network, tokenizer), state = _load(folder), {}
    random = np.random.default_rng(zlib.crc32(f"{prompt}{salt}".encode()))
    tokens, steps = tokenizer.encode(prompt).ids[-8:], []
    for _ in range(max_tokens):
        ranked = top(network.logprobs(tokens, state, scale)[-1], 10)
        steps.append((ranked[int(random.random() < flips)], ranked))
        tokens = [steps[-1][0][0]]
    return steps


class OpenAIStandIn(ThreadingHTTPServer):
    request_queue_size = 128

    prefix, endpoints, models = "/v1", ("/completions", "/chat/completions"), ("tiny",)
    key = None
    fields = STANDARD  # any other is a 422
    max_stops, ignores_stops = 4, False
    top_k = 0  # the most that it gives; 0 ignores the field
    logprobs_after_sampling = False
    one_at_a_time = False
    reasoning = None
    trims = False
    scale, flips, samples = 1.0, 0.0, False
    broken = staticmethod(lambda body: None)  # may return a status and a reply

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = str(folder), f"http://127.0.0.1:{self.server_port}"
        self.bodies, self.keys, self.turn = [], set(), threading.Lock()

    def handle_error(self, request, client_address):
        """A client that gave up has closed its socket."""

    def answer(self, path, body):
        name = path.removeprefix(self.prefix) if path.startswith(self.prefix) else None
        if name == "/models" and self.models is not None:
            return 200, {"data": [{"id": model} for model in self.models]}
        if name not in self.endpoints or body["model"] not in (self.models or ["tiny"]):
            return 404, {"detail": "Not Found"}
        if unknown := body.keys() - self.fields:
            return 422, {"detail": f"Unexpected fields: {unknown}"}
        k = body.get("top_logprobs") or body.get("logprobs") or 0
        if len(body.get("stop", [])) > self.max_stops or 0 < self.top_k < k:
            return 400, {"error": {"message": "too many"}}
        self.bodies.append(body)
        return self.broken(body) or (200, self._reply(body, k if self.top_k else 0))

    def _reply(self, body, k):
        prompt = body.get("prompt") or "".join(f"{turn['content']}\n>" for turn in body["messages"])
        flips, salt = (0.5, len(self.bodies)) if self.samples else (self.flips, 0)
        steps = _decode(self.folder, prompt, body["max_tokens"], self.scale, flips, salt)
        text, finish = self._text(*(token for (token, _), _ in steps)), "length"
        for stop in [] if self.ignores_stops else body.get("stop", []):
            if stop in text:
                text, finish = text.partition(stop)[0], "stop"
        text = text.strip() if self.trims else text
        choice = {"finish_reason": finish, "logprobs": self._logprobs(steps, k, "messages" in body) if k else None}
        choice |= {"text": text} if "prompt" in body else {"message": {"content": text, "reasoning": self.reasoning}}
        return {"choices": [choice], "usage": {"completion_tokens": len(steps)}}

    def _logprobs(self, steps, k, is_chat):
        def entry(token, value):
            return {"token": self._text(token), "logprob": None if np.isnan(value) else value}

        if self.logprobs_after_sampling:
            steps = [
                ((chosen[0], 0.0), [(t, -9999.0 * (t != chosen[0])) for t, _ in ranked]) for chosen, ranked in steps
            ]
        rows = [entry(*chosen) | {"top_logprobs": [entry(*each) for each in ranked[:k]]} for chosen, ranked in steps]
        if is_chat:
            return {"content": rows}
        return {
            "tokens": [row["token"] for row in rows],
            "token_logprobs": [row["logprob"] for row in rows],
            "top_logprobs": [{each["token"]: each["logprob"] for each in row["top_logprobs"]} for row in rows],
        }

    def _text(self, *tokens):
        return _load(self.folder)[1].decode(tokens)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, length = self.server, int(self.headers["Content-Length"] or 0)
        body, key = json.loads(self.rfile.read(length) or "{}"), self.headers["Authorization"]
        server.keys.add(key)
        if server.key and key != f"Bearer {server.key}":
            return self._send(401, {"error": "Unauthorized"})
        if not server.turn.acquire(blocking=not server.one_at_a_time):
            return self._send(429, {"error": "busy"})
        try:
            time.sleep(0.02 if server.one_at_a_time else 0)
            status, reply = server.answer(self.path, body)
        finally:
            server.turn.release()
        return self._send(status, reply)

    do_POST = do_GET

    def _send(self, status, reply):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *arguments):
        pass
