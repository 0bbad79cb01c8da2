"""moecheck and lm-eval side by side on Granite in fp32, one process at a time.

moecheck is timed from start to exit. lm-eval's time for an item does not fall with more items, and all of them would
take it hours, so it gets the first few, and only its generation is timed.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from os.path import commonprefix
from pathlib import Path

from processes import MOECHECK, cost_of

from moecheck.config.files import read_records
from moecheck.config.loading import parse_recipe
from moecheck.config.target import DEFAULT_MODEL

PASS_PROMPTS, PASS_TOKENS = 16, 64


def compare(task: str, shots: str, data: Path, items: int, sample: int, batch_sizes: list[int], scratch: Path) -> None:
    settings = {"shots": 5, "fixed_shots": shots == "fixed"} if task == "gsm8k" else {}
    settings |= {"data": str(data.resolve()), "limit": items}
    recipe = {"target": {"device": "cpu"}, "checks": [task], "tasks": {task: settings}}
    (scratch / "recipe.yaml").write_text(json.dumps(recipe))
    cost = cost_of([*MOECHECK, "run", scratch / "recipe.yaml", "--no-baseline", "--out", scratch / "run"])
    records, each = read_records(scratch / f"run/{task}.jsonl"), cost.seconds / items
    written = sum(record["tokens"] for record in records)
    print(f"{task}{f', {shots} shots' if task == 'gsm8k' else ''}: {items} items, {written} tokens written")
    print(f"  moecheck: {cost}; {each:.2f} s an item")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # which gives its memory back
        read, rate = pool.submit(prompt_tokens_and_rate, recipe, task).result()
    print(f"  floor: {read} tokens read, at {rate:.0f} a second; {(read + written) / rate / items:.2f} s an item")
    for size in batch_sizes:
        flags = ["--task", task, "--shots", shots, "--data", data, "--limit", sample, "--batch-size", size]
        arm = [sys.executable, Path(__file__).with_name("lm_eval_arm.py"), "--model", DEFAULT_MODEL]
        cost = cost_of([*arm, *flags, "--out", scratch / "arm.json"])
        result = json.loads((scratch / "arm.json").read_text())
        same = sum(record["reply"] == result["replies"][record["id"]] for record in records[:sample])
        baseline = result["generation_seconds"] / sample
        print(f"  lm-eval, batch {size}, {sample} items: {cost}; {baseline:.1f} s an item")
        print(f"    {baseline / each:.1f} times as long; {same} of {sample} replies are the same")


def prompt_tokens_and_rate(recipe: dict, task: str) -> tuple[int, float]:
    """With a shared prefix counted once. The rate is the model's best: full passes over short prompts."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the command line does
    from moecheck.checks.tasks.measuring import TaskPlan
    from moecheck.engines import open_engine
    from moecheck.engines.protocol import GenerateRequest

    settings = parse_recipe(recipe)
    engine = open_engine(settings.target)
    prompts = [request.prompt for request in TaskPlan(task, settings, engine).requests]
    one_pass = [GenerateRequest(prompt[-PASS_TOKENS:], 1) for prompt in prompts[:PASS_PROMPTS]]
    times = []
    for _ in range(3):
        started = time.perf_counter()
        list(engine.generate(one_pass))
        times.append(time.perf_counter() - started)
    read = sum(map(len, prompts)) - (len(prompts) - 1) * len(commonprefix(prompts))
    return read, sum(len(request.prompt) for request in one_pass) / min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="with gsm8k/ and scitldr/test.jsonl")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8], help="lm-eval's; 8 is its best on a CPU")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder:
        scratch, gsm8k, sizes = Path(folder), args.data / "gsm8k", args.batch_sizes
        compare("gsm8k", "fixed", gsm8k, 256, max(16, *sizes), sizes, scratch)
        compare("gsm8k", "sampled", gsm8k, 64, max(sizes), sizes, scratch)
        compare("rouge", "fixed", args.data / "scitldr/test.jsonl", 64, max(sizes), sizes, scratch)


if __name__ == "__main__":
    main()
