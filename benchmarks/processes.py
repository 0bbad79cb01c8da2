"""What a whole process costs, from start to exit."""

import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

GB = 1e9
MOECHECK = [sys.executable, "-m", "moecheck"]


@dataclass
class Cost:
    seconds: float
    resident: float  # at its peak, with the pages of the mapped checkpoint
    private: float  # without them
    code: int

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, peak {self.resident / GB:.2f} GB ({self.private / GB:.2f} GB private)"


def cost_of(command: list) -> Cost:
    started, resident, private = time.perf_counter(), 0, 0
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            tree = [each.memory_info() for each in (process, *process.children(recursive=True))]
            resident = max(resident, sum(memory.rss for memory in tree))
            private = max(private, sum(memory.rss - memory.shared for memory in tree))
        time.sleep(0.05)
    if process.returncode not in (0, 1):
        sys.exit(f"Exit {process.returncode} from: {' '.join(map(str, command))}")
    return Cost(time.perf_counter() - started, resident, private, process.returncode)
