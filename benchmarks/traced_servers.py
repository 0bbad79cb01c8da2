"""The trace on real servers. It prints the tables of docs/trace.md.

Each set-up starts one server, and traces it as it is, and then with each fault made in it. An engine whose program is
not on PATH is listed as not run.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from shared_gpu import Turns, engine_of, find_installed, server_settings

from moecheck.auditor.report import Change
from moecheck.checks.judging import judge
from moecheck.checks.trace import TracePlan
from moecheck.config.recipe import MIN_TRACED_POSITIONS, Recipe, TraceSettings
from moecheck.config.target import DEFAULT_MODEL, ServerSettings, Target
from moecheck.engines import open_engine
from moecheck.engines.protocol import GenerateRequest
from moecheck.pipeline import runner
from moecheck.pipeline.seeding import with_random_weights

LATE_POSITION, EXPERT = 2560, 5
IN_GRAPHS = "in replayed graphs"
MAX_IDLE_COST = 1.05
EAGER, ON_CPU = "--enforce-eager", "--max-model-len 8192 --max-num-seqs 8 --max-num-batched-tokens 2048"
CHUNKS = {"vllm": "--max-model-len 8192 --max-num-batched-tokens 2048", "sglang": "--chunked-prefill-size 2048"}
MAX_REQUESTS = {"vllm": "--max-num-seqs", "sglang": "--max-running-requests"}
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"]}
MXFP4["modules_to_not_convert"] += ["model.embed_tokens", "lm_head"]
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096}
DEEPSEEK = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "max_position_embeddings": 163_840}
DEEPSEEK["rope_parameters"] = YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
# With those, transformers' defaults are the published models. With fewer experts, they share a GPU.
CONFIGS = {
    "deepseek_v3": {"n_routed_experts": 16, "quantization_config": BLOCK_FP8, **DEEPSEEK},
    "gpt_oss": {"num_local_experts": 16, "quantization_config": MXFP4},
    "qwen3_next": {"num_experts": 32},
}


@dataclass(frozen=True)
class SetUp:
    program: str
    args: str = ""  # the server's
    target: dict = field(default_factory=dict)
    factors: tuple[float, ...] = ()  # of the faults. The first must show, and the rest find the smallest that does
    config: str | None = None  # for random weights; or else Granite
    layers: tuple[int, ...] = ()
    max_requests: int | None = 16  # fewer need fewer graphs and steps. None: the server's default


IN_BF16, IN_FP8 = (1.05, 1.03, 1.02), (1.25, 1.15, 1.1)
WITH_RANDOM_WEIGHTS = (1.25, 1.05)  # where attention is a small part of the stream
SET_UPS = {
    "vllm": SetUp("vllm36", factors=IN_BF16),
    "vllm-fp8": SetUp("vllm36", target={"quant": "fp8"}, factors=IN_FP8),
    "sglang": SetUp("sglang1", "--cuda-graph-max-bs-prefill 64", factors=IN_BF16[:1]),
    "vllm-all-graphs": SetUp("vllm36", "--kv-cache-memory-bytes 4000000000", max_requests=None),
    "vllm-tp2": SetUp("vllm36", "", {"tp": 2}, max_requests=4),
    "vllm-dp2": SetUp("vllm36", "--data-parallel-size 2", max_requests=4),
    "sglang-tp2": SetUp("sglang1", "--disable-prefill-cuda-graph", {"tp": 2}, max_requests=4),
    "sglang-fp8": SetUp("sglang1", "--disable-prefill-cuda-graph", {"quant": "fp8"}),
    "vllm-eager": SetUp("vllm36", EAGER, {"backend": "triton"}),
    "vllm-fp8-kv": SetUp("vllm36", f"{EAGER} --kv-cache-dtype fp8", {"backend": "triton"}),
    # The default kernels for its dense matrices compile for minutes.
    "deepseek-v3": SetUp(
        "vllm36", "--linear-backend cutlass", config="deepseek_v3", layers=(3,), factors=WITH_RANDOM_WEIGHTS
    ),
    "gpt-oss": SetUp("vllm36", config="gpt_oss", layers=(0, 1), factors=WITH_RANDOM_WEIGHTS),
    "qwen3-next": SetUp("vllm36", config="qwen3_next", layers=(2, 3), factors=WITH_RANDOM_WEIGHTS),
    "cpu": SetUp("vllm", EAGER, factors=IN_BF16),
}


@dataclass(frozen=True)
class Fault:
    text: str
    layer: int | None
    source: str
    condition: str = ""
    must_show: bool = True

    def is_placed_by(self, findings: list[dict]) -> bool:
        """Every finding must be of it."""
        return bool(findings) and all(
            finding["source"] == self.source
            and (self.layer is None or finding.get("layers") == [self.layer])
            and self.condition in ", ".join(finding.get("conditions", []))
            for finding in findings
        )


def faults_of(set_up: SetUp) -> Iterator[Fault]:
    """Those that must show come first."""
    if not set_up.factors:
        return
    first, *smaller = set_up.factors
    yield from scalings(set_up, first, must_show=True)
    if not set_up.config:
        name, condition = ("dead-expert", "") if EAGER in set_up.args else ("graph-dead-expert", IN_GRAPHS)
        yield Fault(f"{name}:layer=12,expert={EXPERT}", 12, "kernel", condition)
        yield Fault(f"rope-shift:position={LATE_POSITION}", None, "attention", f"from position {LATE_POSITION:,}")
        yield Fault("attention-scale:layer=9,factor=2", 9, "attention")
        yield Fault(f"norm-scale:layer=4,factor={first}", 4, "norm")
        yield Fault("kv-cache-lost:layer=17", 17, "attention")
    for factor in smaller:
        yield from scalings(set_up, factor, must_show=False)


def scalings(set_up: SetUp, factor: float, must_show: bool) -> Iterator[Fault]:
    for layer in set_up.layers or [9]:
        yield Fault(f"attention-scale:layer={layer},factor={factor}", layer, "attention", "", must_show)
    if not set_up.config:
        name, condition = ("scale", "") if EAGER in set_up.args else ("graph-scale", IN_GRAPHS)
        yield Fault(f"{name}:layer=12,factor={factor}", 12, "kernel", condition, must_show)


def recipe_of(set_up: SetUp, folder: Path) -> Recipe:
    engine, model = engine_of(set_up.program), DEFAULT_MODEL
    batch = f"{MAX_REQUESTS[engine]} {set_up.max_requests}" if set_up.max_requests else ""
    server = server_settings(set_up.program, f"{CHUNKS[engine]} {batch} {set_up.args}")
    if set_up.program == "vllm":
        server = ServerSettings(args=f"{ON_CPU} {set_up.args}".split())
    if set_up.config:
        from transformers import AutoConfig

        model = str(folder / set_up.config)
        AutoConfig.for_model(set_up.config, **CONFIGS[set_up.config]).save_pretrained(model)
    recipe = Recipe(target=Target(engine=engine, model=model, dtype="bf16", server=server, **set_up.target))
    return with_random_weights(recipe) if set_up.config else recipe


def try_out(name: str, out: Path, turns: Turns) -> dict:
    set_up, found = SET_UPS[name], {}
    recipe = recipe_of(set_up, out).model_copy(update={"checks": ["trace"]})
    take_turn = turns.before_others if name.endswith(("tp2", "dp2")) else turns.beside_others
    with closing(open_engine(recipe.target)) as engine:

        def trace(fault: str, max_position: int, layers: tuple[int, ...] = ()) -> None:
            settings = recipe.model_copy(update={"trace": TraceSettings(max_position=max_position)})
            plans = {"trace": TracePlan(settings, engine, layers)}
            with take_turn(), engine.changed(Change(fault, "", harmless=False)) if fault else nullcontext():
                started = time.perf_counter()
                found[fault] = judge(None, runner.measure(settings, engine, plans, None)).as_json()
            found[fault]["seconds"] = seconds = time.perf_counter() - started
            (out / f"{name}.json").write_text(json.dumps(found, indent=1))
            print(f"{name}, {fault or 'healthy'}: {found[fault]['verdict']} in {seconds:.0f} s", file=sys.stderr)

        try:
            engine.add_tap()
            trace("", recipe.trace.max_position, set_up.layers)
            for fault in faults_of(set_up):
                is_late = fault.layer is None  # it needs the long sequences of the default traffic
                trace(fault.text, recipe.trace.max_position if is_late else MIN_TRACED_POSITIONS)
        except Exception:
            found["error"] = traceback.format_exc()
            print(f"{name}: {found['error']}", file=sys.stderr)
    (out / f"{name}.log").write_bytes(engine.logs().get("server.log", b""))
    return found


def rows_of(name: str, found: dict) -> Iterator[tuple[bool, str]]:
    """Each with whether it is as it should be."""
    for fault in (None, *faults_of(SET_UPS[name])):
        text = fault.text if fault else ""
        if text not in found:
            reason = found["error"].strip().splitlines()[-1][:200]
            yield "not on PATH" in reason, f"| {name} | | not run: {reason} | |"
            return
        verdict = found[text]
        findings = [finding for check in verdict["checks"] for finding in check["findings"]]
        said = " ".join(finding["message"] for finding in findings) or verdict["checks"][0]["summary"]
        if fault is None:
            is_right = verdict["verdict"] == "pass" and "head" in verdict["checks"][0]["metrics"]["claims"]
        else:
            is_right = fault.is_placed_by(findings) or not (fault.must_show or findings)
        cells = [
            name,
            text,
            f"{'' if is_right else 'WRONG: '}{verdict['verdict']}: {said}",
            f"{verdict['seconds']:.0f}",
        ]
        yield is_right, f"| {' | '.join(cells)} |"


def cost_of_idle_tap(name: str, out: Path, turns: Turns) -> tuple[bool, str]:
    """Two servers take turns, each decoding one request: the tap's copies weigh most in the shortest steps."""
    recipe, request = recipe_of(SET_UPS[name], out), GenerateRequest(list(range(100, 120)), 256)
    with ExitStack() as servers:
        plain, tapped = (servers.enter_context(closing(open_engine(recipe.target))) for _ in range(2))
        tapped.add_tap()
        for engine in (plain, tapped):
            engine.start()
        logprobs = [engine.decode_batch([request], 5)[0].logprobs.top for engine in (plain, tapped)]
        tapped.prepare_trace()  # which raises if it has no tap
        seconds = {plain: [], tapped: []}
        with turns.alone():
            for engine in [plain, tapped, tapped, plain] * 4:
                started = time.perf_counter()
                engine.decode_batch([request], 1)
                seconds[engine].append((time.perf_counter() - started) / request.max_tokens)
    without, with_tap = (1000 * statistics.median(seconds[engine]) for engine in (plain, tapped))
    is_same = np.array_equal(*logprobs)
    line = f"{name}, idle tap: {'the same' if is_same else 'OTHER'} logprobs; "
    line += f"{with_tap:.3f} ms a token, against {without:.3f} ms: x{with_tap / without:.3f}"
    print(line, file=sys.stderr)
    return is_same and with_tap < MAX_IDLE_COST * without, line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    on_gpu = [name for name in SET_UPS if name != "cpu"]
    parser.add_argument("names", nargs="*", default=on_gpu, help=f"of {', '.join(SET_UPS)}; default: all but cpu")
    parser.add_argument("--jobs", type=int, default=8, help="set-ups at a time, of about 9 GB each")
    parser.add_argument("--idle", metavar="NAME", help="also time this set-up with and without an idle tap")
    parser.add_argument("--out", type=Path, help="keeps each verdict and server's log here")
    args = parser.parse_args()
    installed, results = find_installed({name: SET_UPS[name].program for name in args.names})
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        context.Manager() as manager,
        ProcessPoolExecutor(args.jobs, context, max_tasks_per_child=1) as pool,
    ):
        (out := args.out or Path(scratch)).mkdir(exist_ok=True)
        turns = Turns(manager, args.jobs)
        traces = {name: pool.submit(try_out, name, out, turns) for name in installed}
        rows = [pool.submit(cost_of_idle_tap, args.idle, out, turns).result()] if args.idle else []
        results |= {name: trace.result() for name, trace in traces.items()}
    rows += [(True, "| set-up | fault | verdict | seconds |\n|---|---|---|---|")]
    rows += [row for name, found in results.items() for row in rows_of(name, found)]
    print(*(line for _, line in rows), sep="\n")
    sys.exit(not all(is_right for is_right, _ in rows))


if __name__ == "__main__":
    main()
