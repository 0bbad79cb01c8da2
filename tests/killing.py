"""Real processes that end by SIGKILL. They are forked, so that none has to import torch again."""

import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress

FORK = multiprocessing.get_context("fork")
CHANGES = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "shutil.rmtree")


def start(work):
    process = FORK.Process(target=lambda: sys.exit(work()))
    process.start()
    return process


def finish(process):
    process.join(300)
    assert process.exitcode is not None
    return process.exitcode


def run_killed(work, under, step=None, delay=0.0):
    """Kills `work` and its children `delay` seconds after it comes to its `step`th change of a file under a folder.

    Step 0 is its start. Returns whether it was killed, and how many changes it had come to.
    """
    steps = FORK.RawValue("i", 0)

    def kill():
        os.killpg(0, signal.SIGKILL)

    def arrive():
        if steps.value == step:
            threading.Timer(delay, kill).start() if delay else kill()

    def watch(event, arguments):
        is_change = event in CHANGES or event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_change and os.path.abspath(str(arguments[0])).startswith(str(under)):  # noqa: PTH100
            steps.value += 1
            arrive()

    def watched():
        os.setsid()
        sys.addaudithook(watch)
        arrive()
        code = work()
        os._exit(code or 0)  # without waiting for the timer

    process = start(watched)
    code = finish(process)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    assert code in (0, -signal.SIGKILL)
    return code != 0, steps.value
