"""The audit of Granite in fp32: its time and memory after loading."""

import os
import threading
import time

import psutil
from processes import GB

from moecheck.checks.judging import judge
from moecheck.config.recipe import Recipe
from moecheck.config.target import Target
from moecheck.engines import open_engine
from moecheck.pipeline import runner
from moecheck.pipeline.planning import plan_checks


def sample_memory(samples: list[int]) -> None:
    while True:
        samples.append(psutil.Process().memory_info().rss)
        time.sleep(0.05)


def main() -> None:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the command line does
    recipe = Recipe(target=Target(device="cpu"), checks=["audit"])
    engine = open_engine(recipe.target)
    plans = plan_checks(recipe, engine)
    assert engine.model
    samples = [psutil.Process().memory_info().rss]
    threading.Thread(target=sample_memory, args=[samples], daemon=True).start()
    for _ in range(3):
        started = time.perf_counter()
        verdict = judge(None, runner.measure(recipe, engine, plans, None))
        seconds, extra = time.perf_counter() - started, (max(samples) - samples[0]) / GB
        print(f"whole audit after loading: {verdict.outcome}, {seconds:.1f} s, {extra:.2f} GB beyond the model")


if __name__ == "__main__":
    main()
