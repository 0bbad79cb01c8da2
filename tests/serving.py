"""Recipes that start a stand-in server, and what the server noted."""

import json
import sys
import time
from pathlib import Path

import psutil

STAND_IN = Path(__file__).with_name("stand_in_server.py")
RECORDINGS = Path(__file__).with_name("recordings")
LOGS = RECORDINGS / "logs"
TASK = {"gsm8k": {"data": "builtin", "limit": 12, "shots": 0, "max_tokens": 6}}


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


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
