"""What a kernel's author waits for when a run fails: its first FAIL, and its whole verdict."""

import subprocess
import tempfile
import time
from pathlib import Path

from processes import MOECHECK


def time_failure(scratch: Path) -> None:
    flags = [
        "--only",
        "audit,replay,golden",
        "--inject",
        "double-allreduce",
        "--device",
        "cpu",
        "--out",
        scratch / "run",
    ]
    started = time.perf_counter()
    with subprocess.Popen([*MOECHECK, "run", *flags], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        told = [time.perf_counter() - started for line in process.stderr if line.startswith(b"audit: FAIL")]
    seconds = time.perf_counter() - started
    print(
        f"Granite, a fault in every layer: FAIL after {told[0]:.1f} s; exit {process.returncode} after {seconds:.1f} s"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        time_failure(Path(folder))
