"""A loopback server that computes real logprobs from a tiny Mixtral: `stand_in_server.py ENGINE ARGUMENTS...`

FAULT in the environment breaks it, from generation request number FAULT_FROM on. JOURNAL names a file for its process
ids and requests. With AGENT, it loads that of `stand_in_agent.py`, and with DEPLOYMENT those of `threaded_ranks.py`.
With TRAFFIC, it is `stand_in_traffic.py`'s vLLM.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from numpy_mixtral import Mixtral
from stand_in_dialects import DIALECTS, Refused
from tokenizers import Tokenizer

END = 0
TOKENS_A_STEP = {"good": 3, "cheating": 3, "poor": 1.2}


@dataclass
class Reply:
    prompt: list
    prompt_rows: np.ndarray
    tokens: list
    rows: list
    finish: str = "length"
    steps: int = 0


class Model:
    def __init__(self, folder):
        self.network, self._tokenizer = Mixtral(folder), Tokenizer.from_file(f"{folder}/tokenizer.json")
        self._drafter, self.accepted, self.requests = os.environ.get("DRAFTER"), 0, 0
        self.drafts = bool(self._drafter)

    @property
    def fault(self):
        return os.environ.get("FAULT") if self.requests > int(os.environ.get("FAULT_FROM", 0)) else None

    @property
    def sends_logprobs(self):
        return self.fault != "no logprobs"

    def text(self, *tokens):
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

    def generate(self, prompts, max_tokens, stops, ignore_end, penalty=0.0):
        if any(not 0 <= token < self.network.config["vocab_size"] for prompt in prompts for token in prompt):
            raise Refused("Token id is out of vocabulary")
        scale = {"scaled": 1.05, "nan": np.nan}.get(self.fault, 1.0) * float(os.environ.get("ROUTED_SCALE", 1))
        in_decode = 1.5 if self.fault == "batch of 3" and len(prompts) == 3 else scale
        return [
            self._reply(prompt, max_tokens, stops or [], ignore_end, scale, in_decode, penalty) for prompt in prompts
        ]

    def _reply(self, prompt, max_tokens, stops, ignore_end, scale, in_decode, penalty):
        cache = {}
        reply = Reply(prompt, self.network.logprobs(prompt, cache, scale), [], [])
        row = reply.prompt_rows[-1]
        for step in range(max_tokens):
            cheats = self._drafter == "cheating" and step == 2
            penalized = row - penalty * np.isin(np.arange(len(row)), reply.tokens)
            reply.tokens.append(int(row.argmin() if cheats else penalized.argmax()))
            reply.rows.append(row)
            if (reply.tokens[-1] == END and not ignore_end) or any(stop in self.text(*reply.tokens) for stop in stops):
                reply.finish = "stop"
                break
            row = self.network.logprobs(reply.tokens[-1:], cache, in_decode)[0]
        reply.steps = int(np.ceil(len(reply.tokens) / TOKENS_A_STEP.get(self._drafter, 1)))
        self.accepted += len(reply.tokens) - reply.steps
        return reply


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(lambda: "" if self.path == "/health" else dialect.get(self.path, model))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with turn:
            model.requests += 1
            note({"request": body})
            if model.fault == "dies":
                print("ERROR [core.py:1512] RuntimeError: an illegal memory access in the MoE kernel", flush=True)
                os._exit(1)
            if model.fault in ("SIGSEGV", "SIGKILL"):
                os.kill(os.getpid(), signal.Signals[model.fault])
            if model.fault in ("worker's SIGABRT", "worker's SIGKILL"):
                lose_a_worker(model.fault.split()[1])
                return self._send(500, "the engine is dead")
            if model.fault == "echoes the key":
                print(f"ValueError: {'x' * 560} {self.headers['Authorization'].split()[1]}", flush=True)
                return self._send(500, f"{'x' * 370} {self.headers['Authorization'].split()[1]}")
            time.sleep(600 if model.fault == "hangs" else 0)
            if model.fault == "busy" or (model.fault == "busy at times" and model.requests % 4 == 1):
                return self._send(503 if model.requests % 8 == 1 else 429, "busy")
            if model.fault == "refuses":
                return self._send(500, "no")
            return self._answer(lambda: dialect.post(self.path, body, model), cut=model.fault == "cuts")

    def _answer(self, make, cut=False):
        key = getattr(dialect.args, "api_key", None)
        if key and self.path != "/health" and self.headers["Authorization"] != f"Bearer {key}":
            return self._send(401, "Unauthorized")
        try:
            reply = make()
            text = reply if isinstance(reply, str) else json.dumps(reply, allow_nan=ENGINE == "sglang")
        except KeyError:
            return self._send(404, "Not Found")
        except (Refused, ValueError) as error:
            return self._send(400, str(error))
        text = text.replace("NaN", "null") if ENGINE == "sglang" else text
        return self._send(200, text[: len(text) // 2] if cut else text)

    def _send(self, status, text):
        content = text.encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


def lose_a_worker(signal_name):
    """As in vLLM, the log gets no exit code, and a second worker crashes on its way out."""
    worker = [sys.executable, "-c", "import signal, sys; signal.raise_signal(signal.Signals[sys.argv[1]])"]
    subprocess.run([*worker, signal_name])
    print("ERROR [executor.py:315] Worker proc 1 died unexpectedly (exit code: None)", flush=True)
    subprocess.run([*worker, "SIGSEGV"])


def note(entry):
    with Path(os.environ.get("JOURNAL", os.devnull)).open("a") as journal:
        journal.write(json.dumps(entry) + "\n")


if __name__ == "__main__":
    ENGINE, turn = sys.argv[1], threading.Lock()
    if "JOURNAL" in os.environ:  # workers, of which one leaves the process group
        sessions = [False, not os.environ.get("ONE_GROUP")]
        workers = [subprocess.Popen(["sleep", "600"], start_new_session=own) for own in sessions]
        note({"pids": [os.getpid(), *(worker.pid for worker in workers)]})
    if "TRAFFIC" in os.environ:
        from stand_in_traffic import VllmWithTraffic

        DIALECTS["vllm"] = VllmWithTraffic
    dialect = DIALECTS[ENGINE](sys.argv[2:])
    model = Model(dialect.model)
    if "AGENT" in os.environ:
        import stand_in_agent

        stand_in_agent.load(model.network, int(dialect.args.tensor_parallel_size or 1))
    if "DEPLOYMENT" in os.environ:
        import threaded_ranks

        threaded_ranks.load(model.network)
    time.sleep(600 if os.environ.get("FAULT") == "never ready" else 0)
    assert dialect.args.host == "127.0.0.1"
    Server((dialect.args.host, int(dialect.args.port)), Handler).serve_forever()
