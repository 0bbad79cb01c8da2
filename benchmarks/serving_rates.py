"""False alarms and misses of `serving`, with Granite on one GPU. It prints a table for docs/serving.md.

Each server is started once. It gets the traffic of many seeds as it is, and then with each fault of its sampler.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from itertools import chain
from pathlib import Path

from shared_gpu import engine_of, server_settings

from moecheck.checks.judging import judge
from moecheck.checks.serving import ServingPlan
from moecheck.compare.likelihood import ALLOWANCES
from moecheck.compare.precision import arithmetic
from moecheck.config.loading import with_settings
from moecheck.config.recipe import Recipe
from moecheck.config.target import Target
from moecheck.engines import open_engine
from moecheck.pipeline import runner

# With room for a prompt of 32,768 tokens beside the others, and for several servers.
ARGS = {
    "vllm36": "--max-model-len 32800 --kv-cache-memory-bytes 4000000000 --max-num-seqs 256 "
    "--enable-auto-tool-choice --tool-call-parser granite",
    "sglang1": "--context-length 32800 --max-total-tokens 81920 --max-running-requests 256 "
    "--cuda-graph-max-bs-decode 64 --disable-prefill-cuda-graph",
}
SET_UPS = {
    "vllm-bf16": ("vllm36", "none"),
    "vllm-fp8": ("vllm36", "fp8"),
    "sglang-bf16": ("sglang1", "none"),
    "sglang-fp8": ("sglang1", "fp8"),
}
CAUSES = {"stray_token": "unlikely tokens", "hot": "wrong temperature", "cold": "wrong temperature"}


def recipe_of(name: str, fault_file: Path) -> Recipe:
    program, quant = SET_UPS[name]
    env = {"FAULT_FILE": str(fault_file), "PYTHONPATH": str(Path(__file__).resolve().with_name("server_faults"))}
    server = server_settings(program, ARGS[program]).model_copy(update={"env": env, "agent": False})
    return Recipe(
        target=Target(engine=engine_of(program), dtype="bf16", quant=quant, server=server), checks=["serving"]
    )


def try_out(name: str, runs: list[tuple[str, int]], out: Path) -> list[dict]:
    """On one server. Each run is a fault, or "none", and a seed."""
    stem = f"{name}-{runs[0][1]}"
    (fault_file := out / f"{stem}.fault").write_text("none")
    recipe, found = recipe_of(name, fault_file), []
    with closing(open_engine(recipe.target)) as engine:
        try:
            engine.start()
            for fault, seed in runs:
                fault_file.write_text(fault)
                found.append({"set_up": name, "fault": fault, "seed": seed, **run_once(recipe, engine, seed)})
                with (out / f"{stem}.jsonl").open("a") as file:
                    print(json.dumps(found[-1]), file=file)
                check = found[-1]["check"]
                print(
                    name,
                    fault,
                    seed,
                    check["status"],
                    f"{found[-1]['seconds']:.0f} s",
                    check["summary"],
                    file=sys.stderr,
                )
        finally:
            (out / f"{stem}.log").write_bytes(engine.logs().get("server.log", b""))
    return found


def run_once(recipe: Recipe, engine, seed: int) -> dict:
    recipe = with_settings(recipe, "serving", {"seed": seed})
    dtype, started = arithmetic(engine.ran()), time.perf_counter()
    snapshot = runner.measure(recipe, engine, {"serving": ServingPlan(recipe, engine)}, None)
    seconds, check = time.perf_counter() - started, judge(None, snapshot).checks[0].as_json()
    return {"dtype": dtype, "seconds": seconds, "check": check, "records": snapshot.measurements["serving"].records}


def row(name: str, runs: list[dict]) -> tuple[str, bool]:
    """And whether no healthy run raised an alarm."""
    healthy = [run for run in runs if run["fault"] == "none"]
    alarms = sum(run["check"]["status"] != "pass" for run in healthy)
    likelihoods = [record["likelihood"] for run in healthy for record in run["records"] if "likelihood" in record]
    tokens, margins = sum(each["tokens"] for each in likelihoods), [m for each in likelihoods for m in each["margins"]]
    beyond = [sum(margin > step.margin for margin in margins) for step in ALLOWANCES[runs[0]["dtype"]].steps]
    largest = f"{max(margins, default=0):.1f}"
    cells = [name, f"{alarms} of {len(healthy)}", f"{tokens:,}", " / ".join(map(str, beyond)), largest]
    for fault, cause in CAUSES.items():
        findings = [run["check"]["findings"] for run in runs if run["fault"] == fault]
        cells.append(f"{sum(any(f['cause'] == cause for f in each) for each in findings)} of {len(findings)}")
    return f"| {' | '.join(cells)} | {statistics.median(run['seconds'] for run in healthy):.0f} s |", not alarms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SET_UPS), help=f"of {', '.join(SET_UPS)}; default: all")
    parser.add_argument("--healthy", type=int, default=25, help="seeds for each set-up")
    parser.add_argument("--faulty", type=int, default=5, help="seeds for each set-up and fault")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--copies", type=int, default=2, help="servers for each set-up, of about 10 GB each")
    parser.add_argument("--out", type=Path, help="keeps each run's verdict and records here")
    args = parser.parse_args()
    faults = ["none"] * args.healthy + [fault for _ in range(args.faulty) for fault in CAUSES]
    jobs = []
    for number, name in enumerate(args.names):
        runs = [(fault, args.first_seed + number * len(faults) + index) for index, fault in enumerate(faults)]
        jobs += [(name, runs[copy :: args.copies]) for copy in range(args.copies)]
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(len(jobs), context) as pool:
        (out := args.out or Path(scratch)).mkdir(exist_ok=True)
        futures = [pool.submit(try_out, *job, out) for job in jobs]
        found = list(chain.from_iterable(future.result() for future in futures))
    rows = [row(name, [run for run in found if run["set_up"] == name]) for name in args.names]
    print("| set-up | false alarms | tokens | beyond each margin | largest | stray token | x1.2 | x0.8 | a run |")
    print("|---|---|---|---|---|---|---|---|---|", *(line for line, _ in rows), sep="\n")
    sys.exit(not all(is_quiet for _, is_quiet in rows))


if __name__ == "__main__":
    main()
