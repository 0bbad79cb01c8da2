"""How time and memory grow with the number of items, on a tiny model; and the commands that need no model."""

import json
import sys
import tempfile
from pathlib import Path

from against_lm_eval import MOECHECK, cost_of

from moecheck.config.files import PACKAGE
from moecheck.store.folder import read_snapshot, write_snapshot

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import tiny


def time_items(scratch: Path) -> None:
    model, recipe = tiny.save("qwen3_moe", scratch / "model"), scratch / "recipe.yaml"
    task = {"data": "builtin", "shots": 2, "fixed_shots": True, "max_tokens": 64}
    recipe.write_text(json.dumps({"checks": ["gsm8k"], "allow_garbled": True, "tasks": {"gsm8k": task}}))
    flags = [recipe, "--model", model, "--no-baseline", "--out", scratch / "run"]
    start, small, large = (cost_of([*MOECHECK, "run", *flags, "--limit", items]) for items in (1, 200, 2000))
    print(f"1 item: {start}\n200 items: {small}\n2000 items: {large}")
    print(f"  less the start-up, {(large.seconds - start.seconds) / (small.seconds - start.seconds):.1f} times as long")


def time_diff(scratch: Path, times: int) -> None:
    """A shipped baseline, with its items repeated to the `full` recipe's numbers."""
    snapshot = read_snapshot(next(PACKAGE.glob("baselines/*/quick/float32-none")))
    for name, count in (("gsm8k", 1319 * times), ("rouge", 512 * times)):
        task = snapshot.measurements[name]
        task.records = [task.records[n % len(task.records)] | {"id": str(n)} for n in range(count)]
        task.header.protocol.items = {str(n): f"{n:016x}" for n in range(count)}
    write_snapshot(snapshot, scratch / "full")
    cost = cost_of([*MOECHECK, "diff", scratch / "full", scratch / "full"])
    print(f"diff, {1319 * times} + {512 * times} items: {cost}")


def main() -> None:
    print(f"--help: {min(cost_of([*MOECHECK, '--help']).seconds for _ in range(3)):.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        time_diff(Path(folder), 1)
        time_diff(Path(folder), 10)
        time_items(Path(folder))


if __name__ == "__main__":
    main()
