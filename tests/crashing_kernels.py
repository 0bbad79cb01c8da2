"""Kernels that end or stall their own process. MOMENT, a Python expression, says in which call."""

import atexit
import ctypes
import os
import signal
import subprocess
import sys
import threading
from itertools import count
from pathlib import Path

from transformers.integrations.moe import grouped_mm_experts_forward as healthy

LIBC = ctypes.PyDLL(None)  # which keeps the GIL, as most extensions do


def _segfault():
    ctypes.string_at(0)


def _in_a_thread():
    thread = threading.Thread(target=_segfault)
    thread.start()
    thread.join()


def _deadlock():
    server = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"], start_new_session=True)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    Path("pids.part").write_text(f"{os.getpid()} {server.pid}")
    LIBC.sleep(2)
    Path("pids.part").rename("pids")
    mutex = ctypes.create_string_buffer(64)
    LIBC.pthread_mutex_lock(mutex)
    LIBC.pthread_mutex_lock(mutex)


def _leave_a_fork_behind():
    if not os.fork():
        LIBC.sleep(300)
    _segfault()


def _doing(action):
    calls = count()

    def forward(experts, hidden_states, topk_ids, topk_weights):
        facts = {"call": next(calls), "tokens": len(hidden_states), "rank": int(os.environ.get("RANK", 0))}
        if eval(os.environ.get("MOMENT", "call == 1"), facts):
            print(f"tokens={len(hidden_states)}.", file=sys.stderr, flush=True)
            action()
        return float(os.environ.get("FACTOR", 1)) * healthy(experts, hidden_states, topk_ids, topk_weights)

    return forward


c_exit = _doing(lambda: LIBC.exit(0))
c_quick_exit = _doing(lambda: LIBC.quick_exit(0))
c_raw_exit = _doing(lambda: LIBC._exit(0))
os_exit = _doing(lambda: os._exit(0))
aborts = _doing(os.abort)
segfaults = _doing(_segfault)
segfaults_in_a_thread = _doing(_in_a_thread)
segfaults_beside_a_fork = _doing(_leave_a_fork_behind)
segfaults_at_shutdown = _doing(lambda: atexit.register(_segfault))
exits_at_shutdown = _doing(lambda: atexit.register(os._exit, 0))
is_killed = _doing(lambda: os.kill(os.getpid(), signal.SIGKILL))
is_terminated = _doing(lambda: os.kill(os.getpid(), signal.SIGTERM))
deadlocks = _doing(_deadlock)
dawdles = _doing(lambda: LIBC.usleep(100_000))
prints = _doing(lambda: print("tuning"))
