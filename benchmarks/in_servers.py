"""The audit inside real servers on one large GPU. It prints the table of docs/agents.md.

Each set-up starts one server, and audits it as it is, and then with each fault made in its live weights. An engine
whose program is not on PATH is listed as not run.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from shared_gpu import engine_of, find_installed, server_settings

from moecheck.auditor.report import Change
from moecheck.checks.audit import AuditPlan
from moecheck.checks.judging import judge
from moecheck.config.recipe import Recipe
from moecheck.config.target import DEFAULT_MODEL, Target
from moecheck.engines import open_engine
from moecheck.engines.protocol import ScoreRequest
from moecheck.pipeline import runner
from moecheck.pipeline.seeding import with_random_weights

LAYER, EXPERT, ROUTED_SCALE = 1, 17, 2.5


@dataclass(frozen=True)
class SetUp:
    program: str
    checkpoint: str  # a shape, and after a colon how it is quantized
    backend: str | None = None
    tp: int = 1
    ep: int = 1
    step: float = 1.03  # the smallest factor that the format's scales can hold
    layers: list[int] = field(default_factory=list)
    is_seeded: bool = False  # --random-weights, from the checkpoint's config.json
    is_timed: bool = False  # alone on the GPU, with the server's own defaults for memory and graphs


SET_UPS = {
    "sglang-tp": SetUp("sglang1", "qwen3", tp=2),
    "sglang-shared-tp": SetUp("sglang1", "glm", tp=2),
    "sglang-ep": SetUp("sglang1", "qwen3", ep=2),
    "tp": SetUp("vllm36", "glm", tp=2),
    "ep": SetUp("vllm36", "qwen3", ep=2),
    "sglang-bf16": SetUp("sglang1", "qwen3"),
    "sglang-block": SetUp("sglang1", "qwen3:block"),
    "sglang-shared-fp8": SetUp("sglang1", "glm:FP8_DYNAMIC"),
    "gpt-oss": SetUp("vllm36", "gpt-oss:gpt-oss", step=2.0),
    "block": SetUp("vllm36", "qwen3:block"),
    "int4": SetUp("vllm36", "qwen3:W4A16"),
    "nvfp4-seeded": SetUp("vllm36", "qwen3:NVFP4", layers=[LAYER], is_seeded=True),
    "w4a8": SetUp("vllm36", "qwen3:W4AFP8"),
    "shared-fp8-one-layer": SetUp("vllm36", "glm:FP8_DYNAMIC", layers=[LAYER]),
    "bf16": SetUp("vllm36", "qwen3"),
    "0.5.17-shared-tp": SetUp("sglang", "glm", tp=2),
    "0.26-block-deep-gemm": SetUp("vllm26", "qwen3:block", "deep_gemm"),
    "0.26-fp8-cutlass": SetUp("vllm26", "qwen3:FP8_DYNAMIC", "cutlass"),
    "0.26-int4-marlin": SetUp("vllm26", "qwen3:W4A16", "marlin"),
    "timed": SetUp("vllm26", "qwen3-30b", "triton", is_timed=True),
}


def write_checkpoint(name: str, tokenizer: str, parent: Path) -> None:
    import server_checkpoints

    (shape, _, preset), folder = name.partition(":"), parent / name.replace(":", "-")
    if folder.exists():
        return
    if preset:
        server_checkpoints.write_quantized(preset, parent / shape, folder)
    else:
        server_checkpoints.write_random(shape, tokenizer, folder)


def recipe_of(set_up: SetUp, parent: Path) -> Recipe:
    engine = engine_of(set_up.program)
    without_graphs = "--disable-prefill-cuda-graph" if engine == "sglang" else "--max-num-seqs 64 --enforce-eager"
    server = server_settings(set_up.program, "" if set_up.is_timed else without_graphs, is_alone=set_up.is_timed)
    model = str(parent / set_up.checkpoint.replace(":", "-"))
    target = Target(engine=engine, model=model, backend=set_up.backend, tp=set_up.tp, ep=set_up.ep, server=server)
    recipe = Recipe(target=target, checks=["audit"])
    return with_random_weights(recipe) if set_up.is_seeded else recipe


def faults_of(set_up: SetUp) -> dict[str, str]:
    place = f"layer={LAYER},expert={EXPERT}"
    faults = {"dead": f"dead-expert:{place}", "scaled": f"scale:{place},factor={set_up.step}"}
    if set_up.checkpoint.startswith("glm"):
        faults["twice"] = f"routed-scale:layer={LAYER},factor={ROUTED_SCALE}"
    return {} if set_up.is_timed else faults


def try_out(name: str, parent: Path, out: Path) -> dict:
    set_up = SET_UPS[name]
    times = 4 if set_up.is_timed else 1
    found = audit_with_faults(name, recipe_of(set_up, parent), set_up.layers, faults_of(set_up), out, times)
    print(f"{name}: {row(name, found)[1]}", file=sys.stderr)
    return found


def audit_with_faults(
    name: str,
    recipe: Recipe,
    layers: list[int],
    faults: dict[str, str],
    out: Path,
    healthy_audits: int = 1,
    turn: AbstractContextManager | None = None,
) -> dict:
    """On one server. Each audit waits for `turn`."""
    found = {"seconds": []}
    with closing(open_engine(recipe.target)) as engine:

        def audit() -> dict:
            with turn or nullcontext():
                started = time.perf_counter()
                verdict = judge(None, runner.measure(recipe, engine, plans, None))
            found["seconds"].append(time.perf_counter() - started)
            print(f"{name}: {verdict.outcome} in {found['seconds'][-1]:.1f} s", file=sys.stderr)
            return verdict.as_json()

        def answers() -> np.ndarray:
            return engine.score([ScoreRequest(list(range(100, 200)))], 1)[0].logprobs.chosen

        try:
            plans = {"audit": AuditPlan(recipe, engine, layers)}
            before, again = answers(), answers()
            for _ in range(healthy_audits):
                found["healthy"] = audit()
            for kind, fault in faults.items():
                with engine.changed(Change(fault, "", harmless=False)):
                    found[kind] = audit()
            found["drift"] = {"before": float(abs(again - before).max()), "after": float(abs(answers() - before).max())}
        except Exception:
            found["error"] = traceback.format_exc()
    (out / f"{name}.log").write_bytes(engine.logs().get("server.log", b""))
    (out / f"{name}.json").write_text(json.dumps(found, indent=1))
    return found


def named(verdict: dict, is_right, layer: int = LAYER) -> str:
    findings = [finding for check in verdict["checks"] for finding in check["findings"]]
    is_alone = len(findings) == 1 and findings[0].get("layers") == [layer] and is_right(findings[0])
    return findings[0]["cause"] if is_alone else f"WRONG: {[finding['message'] for finding in findings]}"


def row(name: str, found: dict) -> tuple[bool, str]:
    """And whether all is as it should be."""
    set_up = SET_UPS[name]
    checkpoint = set_up.checkpoint.replace(":gpt-oss", ":MXFP4").replace(":", ", ")
    for flag, ranks in (("--tp", set_up.tp), ("--ep", set_up.ep)):
        if ranks > 1:
            checkpoint += f", `{flag} {ranks}`"
    if set_up.backend:
        checkpoint += f", `--backend {set_up.backend}`"
    if set_up.layers:
        checkpoint += ", `--random-weights`" if set_up.is_seeded else ", `--layers`"
    if "drift" not in found:
        reason = found["error"].strip().splitlines()[-1][:200]
        return "not on PATH" in reason, f"| {set_up.program} | {checkpoint} | not run: {reason} | | | |"
    ran, healthy = found["healthy"]["target"]["ran"], found["healthy"]
    figures = healthy["checks"][0].get("metrics") or {}
    state = f"WRONG: {healthy['verdict']}"
    if healthy["verdict"] == "pass":
        state = f"pass; worst row {figures['worst_error']:.1%}"
    if found["drift"]["after"] > 4 * found["drift"]["before"]:
        state += "; WRONG: it answers otherwise afterwards"
    cells = [
        named(found[kind], lambda f: f.get("experts") == [EXPERT]) if kind in found else ""
        for kind in ("dead", "scaled")
    ]
    if "twice" in found:
        cells[1] += "; " + named(found["twice"], lambda finding: "applied twice" in finding["message"])
    if set_up.is_timed:
        state += f"; {statistics.median(found['seconds'][1:]) / figures.get('layers', 1):.2f} s a layer"
    kernels = ", ".join(dict.fromkeys(kernel["name"] for kernel in ran["kernels"]))
    line = f"| {ran['engine']} {ran['engine_version']} | {checkpoint} | {kernels} | {state} | {' | '.join(cells)} |"
    return "WRONG" not in line, line


def in_processes(jobs: int, work, items: list[str], *arguments) -> list:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, context, max_tasks_per_child=1) as pool:
        return [future.result() for future in [pool.submit(work, item, *arguments) for item in items]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SET_UPS), help=f"of {', '.join(SET_UPS)}; default: all")
    parser.add_argument("--tokenizer", default=DEFAULT_MODEL, help="for the random models")
    parser.add_argument("--jobs", type=int, default=9, help="servers at a time, of about 5 GB each")
    parser.add_argument("--models", type=Path, help="keeps the checkpoints here")
    parser.add_argument("--out", type=Path, help="keeps each verdict and server's log here")
    args = parser.parse_args()
    installed, results = find_installed({name: SET_UPS[name].program for name in args.names})

    with tempfile.TemporaryDirectory() as scratch:
        parent, out = args.models or Path(scratch), args.out or Path(scratch)
        for folder in (parent, out):
            folder.mkdir(exist_ok=True)
        checkpoints = {SET_UPS[name].checkpoint for name in installed}
        for stage in ({name.partition(":")[0] for name in checkpoints}, {name for name in checkpoints if ":" in name}):
            in_processes(args.jobs, write_checkpoint, sorted(stage), args.tokenizer, parent)
        for is_timed in (False, True):
            names = [name for name in installed if SET_UPS[name].is_timed == is_timed]
            results |= zip(names, in_processes(args.jobs, try_out, names, parent, out), strict=True)
    rows = sorted((row(name, found) for name, found in results.items()), key=lambda each: each[1].split("|")[1])
    print("| engine | checkpoint | kernel | healthy | one expert zeroed | one expert scaled; routed scale twice |")
    print("|---|---|---|---|---|---|", *(line for _, line in rows), sep="\n")
    sys.exit(not all(is_right for is_right, _ in rows))


if __name__ == "__main__":
    main()
