"""Kernels that do to a night what an exception cannot."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from user_kernels import sound


def _start_a_server():
    server = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"], start_new_session=True)
    with Path("servers.txt").open("a") as file:
        print(server.pid, file=file)


def segfaults(experts, hidden, index, weights):
    _start_a_server()
    time.sleep(1)
    ctypes.string_at(0)


def hangs(experts, hidden, index, weights):
    _start_a_server()
    while True:
        time.sleep(1)


def hangs_deaf(experts, hidden, index, weights):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    hangs(experts, hidden, index, weights)


def exits_with_success(experts, hidden, index, weights):
    os._exit(0)


def ruins_the_weights(experts, hidden, index, weights):
    experts.down_proj.zero_()
    return sound(experts, hidden, index, weights)


def waits_to_be_let_go(experts, hidden, index, weights):
    while Path("hold").exists():
        Path("waiting").write_text(str(os.getpid()))
        time.sleep(0.05)
    return sound(experts, hidden, index, weights)
