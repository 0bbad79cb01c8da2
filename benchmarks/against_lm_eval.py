"""moecheck and lm-eval side by side on Granite in fp32: whole processes, one at a time, from start to exit."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from moecheck.config.files import read_records
from moecheck.config.target import DEFAULT_MODEL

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


def compare(task: str, shots: str, data: Path, limit: int, batch_sizes: list[int], scratch: Path) -> float:
    """Returns lm-eval's best seconds an item."""
    settings = {"shots": 5, "fixed_shots": shots == "fixed"} if task == "gsm8k" else {}
    recipe = scratch / "recipe.yaml"
    recipe.write_text(json.dumps({"checks": [task], "tasks": {task: settings}}))
    flags = ["--data", f"{task}={data}", "--limit", limit, "--device", "cpu", "--out", scratch / "run"]
    candidate = cost_of([*MOECHECK, "run", recipe, "--no-baseline", *flags])
    records = read_records(scratch / f"run/{task}.jsonl")
    title = f"{task}, {shots} shots" if settings else task
    print(f"{title}, {limit} items, {sum(record['tokens'] for record in records)} tokens written")
    print(f"  moecheck: {candidate}")
    times = []
    for size in batch_sizes:
        flags = ["--task", task, "--shots", shots, "--data", data, "--limit", limit, "--batch-size", size]
        arm = [sys.executable, Path(__file__).with_name("lm_eval_arm.py"), "--model", DEFAULT_MODEL]
        baseline = cost_of([*arm, *flags, "--out", scratch / "replies.json"])
        replies = json.loads((scratch / "replies.json").read_text())
        same = sum(record["reply"] == replies[record["id"]] for record in records)
        ratio = baseline.seconds / candidate.seconds
        print(f"  lm-eval, batch {size}: {baseline}; {ratio:.1f} times as long; {same} same replies")
        times.append(baseline.seconds)
    return min(times) / limit


def time_verdicts(question: float, scratch: Path) -> None:
    for flags in ([], ["--inject", "double-allreduce"]):
        command = ["run", "--only", "audit,replay,golden", *flags]
        cost = cost_of([*MOECHECK, *command, "--device", "cpu", "--out", scratch / "run"])
        print(f"{' '.join(command)}: exit {cost.code}, {cost}; {cost.seconds / question:.1f} of lm-eval's questions")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="with gsm8k/ and scitldr/test.jsonl")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 16, 32])
    parser.add_argument("--other-items", type=int, default=16, help="for sampled shots and ROUGE")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder:
        scratch, gsm8k = Path(folder), args.data / "gsm8k"
        time_verdicts(compare("gsm8k", "fixed", gsm8k, 32, args.batch_sizes, scratch), scratch)
        sizes = [size for size in args.batch_sizes if size <= args.other_items]
        compare("gsm8k", "sampled", gsm8k, args.other_items, sizes, scratch)
        compare("rouge", "fixed", args.data / "scitldr/test.jsonl", args.other_items, sizes, scratch)


if __name__ == "__main__":
    main()
