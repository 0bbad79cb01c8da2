"""Recipes that start a stand-in server, and what the server noted."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil

from moecheck.engines.server.process import free_port

STAND_IN = Path(__file__).with_name("stand_in_server.py")
RECORDINGS = Path(__file__).with_name("recordings")
LOGS = RECORDINGS / "logs"
TASK = {"gsm8k": {"data": "builtin", "limit": 12, "shots": 0, "max_tokens": 6}}
WITHOUT_SERVING = ["audit", "replay", "golden"]  # the default checks, for a test that needs no traffic
LIGHT = {"load": "light", "max_position": 160}
WITH_TOOLS = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
CHAT_TEMPLATE = (
    "{% for tool in tools or [] %}<|tool|>{{ tool.function.name }}\n{% endfor %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{{ '<think>' if thinking }}{% endif %}"
)


def target(engine, folder, env=None, server=None, **fields):
    env = {"JOURNAL": str(Path.cwd() / "journal.jsonl"), **(env or {})}
    server = {"command": [sys.executable, str(STAND_IN), engine], "env": env, **(server or {})}
    if engine in ("vllm", "sglang"):
        server.setdefault("agent", "AGENT" in env)
    return {"engine": engine, "model": str(folder), "dtype": "fp32", "server": server, **fields}


def journal(key):
    path = Path("journal.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [entry[key] for entry in map(json.loads, lines) if key in entry]


def survivors():
    pids = [pid for started in journal("pids") for pid in started]
    assert pids
    return [
        p.pid for p in psutil.process_iter(["status"]) if p.pid in pids and p.info["status"] != psutil.STATUS_ZOMBIE
    ]


def statuses(result):
    return {check["name"]: check["status"] for check in result.json["checks"]}


def notes(result):
    """Those of `serving`."""
    return " ".join(result.check("serving")["notes"])


def records(folder="r"):
    """Those of `serving`."""
    return list(map(json.loads, Path(folder, "serving.jsonl").read_bytes().splitlines()))


def write_log(*rows, name="log.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


@contextmanager
def started(folder, fault):
    """The URL of a vLLM of `stand_in_traffic.py` that somebody else started."""
    port = free_port()
    url, flags = f"http://127.0.0.1:{port}", ["--dtype", "float32", "--host", "127.0.0.1", "--port", str(port)]

    def is_up():
        assert process.poll() is None
        try:
            return httpx.get(f"{url}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    command, env = [sys.executable, STAND_IN, "vllm", folder, *flags], {"OMP_NUM_THREADS": "1", "TRAFFIC": fault}
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for(is_up)
            yield url
        finally:
            process.kill()


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
