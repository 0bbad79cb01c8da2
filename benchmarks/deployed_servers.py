"""The audit on servers as they are deployed, with all ranks on one GPU. It prints the table of docs/layouts.md.

Each set-up starts one server and audits it. A plugin then scales one expert's weights on the second rank alone, and the
next audit must name the layer, the expert and the rank. With a drafter the fault is in that, and it is also traced.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from in_servers import write_checkpoint
from shared_gpu import engine_of, find_installed, server_settings

from moecheck.agent_client.conformance import test_agent
from moecheck.agent_client.folder import PLUGINS, AgentFolder
from moecheck.agent_client.transport import Ranks
from moecheck.auditor.report import Change
from moecheck.checks.judging import judge
from moecheck.config.recipe import Recipe, TraceSettings
from moecheck.config.target import DEFAULT_MODEL, Target
from moecheck.engines import open_engine
from moecheck.engines.server.launch import plan_launch
from moecheck.engines.server.process import ServerProcess, free_port
from moecheck.engines.server.sglang import Sglang
from moecheck.engines.server.vllm import Vllm
from moecheck.pipeline import runner
from moecheck.pipeline.planning import plan_checks

LAYER, DRAFTERS_LAYER, FACTOR, SLOT = 0, 2, 1.03, 3
BACKEND = "triton"  # which compiles in seconds
EAGER, NO_PREFILL_GRAPHS = "--max-num-seqs 16 --enforce-eager", "--disable-prefill-cuda-graph"
DP, EP = "--data-parallel-size 2", "--enable-expert-parallel"
EPLB = '--enable-eplb --eplb-config {"communicator":"torch_gloo","use_async":false,"num_redundant_experts":4,'
EPLB += '"window_size":50,"step_interval":400}'
SGLANG_EPLB = "--enable-eplb --ep-num-redundant-experts 4 --eplb-rebalance-num-iterations 400"
MTP = '--max-num-seqs 16 --speculative-config {"method":"mtp","num_speculative_tokens":2}'
NEXTN = "--speculative-algorithm NEXTN --speculative-num-steps 2 --speculative-eagle-topk 1"
NEXTN += " --speculative-num-draft-tokens 3 --max-running-requests 16"
SMALL = {
    "vllm": "--max-num-batched-tokens 2048 --kv-cache-memory-bytes 200000000",
    "sglang": "--chunked-prefill-size 2048",
}
NODE = {
    "vllm": "--nnodes 2 --node-rank {rank} --master-addr 127.0.0.1 --master-port {port}",
    "sglang": "--nnodes 2 --node-rank {rank} --dist-init-addr 127.0.0.1:{port}",
}


@dataclass(frozen=True)
class SetUp:
    program: str
    checkpoint: str
    args: str
    target: dict = field(default_factory=dict)
    has_nodes: bool = False

    @property
    def has_drafter(self) -> bool:
        return self.checkpoint.endswith("mtp")


SET_UPS = {
    "dp-ep": SetUp("vllm36", "glm-1", f"{DP} {EP} --max-num-seqs 16"),
    "dp-ep-balanced": SetUp("vllm36", "glm-1", f"{DP} {EP} {EPLB} {EAGER}"),
    "dp-tp": SetUp("vllm36", "glm-1", f"{DP} {EAGER}", {"tp": 2}),
    "dp-tp-ep": SetUp("vllm36", "qwen3-1", f"{DP} {EP} {EAGER}", {"tp": 2}),  # with sequence parallelism
    "nodes": SetUp("vllm36", "glm-1", EAGER, {"tp": 2}, has_nodes=True),
    "mtp": SetUp("vllm36", "glm-mtp", MTP),
    "sglang-dp-attention": SetUp("sglang1", "glm-1", f"--attn-dp-size 2 {NO_PREFILL_GRAPHS}", {"tp": 2}),
    "sglang-replicas": SetUp("sglang1", "glm-1", f"--dp-size 2 {NO_PREFILL_GRAPHS}"),
    "sglang-balanced": SetUp("sglang1", "qwen3-1", f"{SGLANG_EPLB} {NO_PREFILL_GRAPHS}", {"ep": 2}),
    "sglang-nodes": SetUp("sglang1", "glm-1", NO_PREFILL_GRAPHS, {"tp": 2}, has_nodes=True),
    "sglang-mtp": SetUp("sglang1", "glm-mtp", f"{NEXTN} {NO_PREFILL_GRAPHS}"),
}


def target_of(set_up: SetUp, parent: Path, fault_file: Path, node: str) -> Target:
    server = server_settings(set_up.program, f"{SMALL[engine_of(set_up.program)]} {set_up.args} {node}")
    path = os.pathsep.join([str(Path(__file__).resolve().with_name("rank_fault")), os.environ.get("PYTHONPATH", "")])
    server = server.model_copy(update={"env": {"FAULT_FILE": str(fault_file), "PYTHONPATH": path}})
    model = str(parent / set_up.checkpoint)
    return Target(engine=engine_of(set_up.program), model=model, backend=BACKEND, server=server, **set_up.target)


def start_second_node(target: Target, folder: Path, log: Path) -> ServerProcess:
    """With a folder of its own, as on another machine."""
    dialect = Vllm if target.engine == "vllm" else Sglang
    (agent := AgentFolder(folder, PLUGINS[target.engine])).install()
    launch = plan_launch(target, dialect)
    command = launch.command + (["--headless"] if target.engine == "vllm" else [])
    return ServerProcess(command, launch.env | agent.settings(launch.env), log)


def fault_for(engine, set_up: SetUp) -> tuple[dict, dict]:
    """For the plugin, and what the finding must then have. Under load balancing it is in one of several replicas."""
    if set_up.has_drafter:
        fault = {"rank": 0, "replica": 0, "layer": DRAFTERS_LAYER, "slot": SLOT, "factor": FACTOR}
        return fault, {"layers": [DRAFTERS_LAYER], "experts": [SLOT], "model": "drafter"}
    ranks = engine.agent.ranks
    rank = ranks.all[1]
    with ranks.paused():
        ((placement, _),) = ranks.ask([rank], "placement", layer=LAYER)
    held, slot = placement["held"], SLOT
    expert = held[slot]
    if table := placement["physical_ids"]:
        replicas = [(replica, e, id) for e, ids in enumerate(table) for replica, id in enumerate(ids) if id in held]
        _, expert, physical_id = max(replicas, key=lambda each: (each[0], len(table[each[1]])))
        slot = held.index(physical_id)
    fault = {"rank": rank.description.rank, "replica": rank.replica, "layer": LAYER, "slot": slot, "factor": FACTOR}
    return fault, {"layers": [LAYER], "experts": [expert], "ranks": [1]}


def try_out(name: str, parent: Path, out: Path) -> dict:
    set_up, found, fault_file, port = SET_UPS[name], {}, out / f"{name}.fault", free_port()
    fault_file.unlink(missing_ok=True)
    node = NODE[engine_of(set_up.program)] if set_up.has_nodes else ""
    first, second = (target_of(set_up, parent, fault_file, node.format(rank=rank, port=port)) for rank in (0, 1))
    checks = ["audit", "trace", "speculation"] if set_up.has_drafter else ["audit"]
    recipe = Recipe(target=first, checks=checks, allow_garbled=True, trace=TraceSettings(max_position=1100))
    with ExitStack() as running:
        engine = running.enter_context(closing(open_engine(first)))

        def run(stage: str, names: list[str]) -> None:
            started = time.perf_counter()
            verdict = judge(None, runner.measure(recipe, engine, {each: plans[each] for each in names}, None))
            found[stage] = verdict.as_json() | {"seconds": time.perf_counter() - started}
            (out / f"{name}.json").write_text(json.dumps(found, indent=1))
            said = "; ".join(f.message for check in verdict.checks for f in check.findings)
            said = said or "; ".join(check.summary for check in verdict.checks)
            print(f"{name}, {stage}: {verdict.outcome} in {found[stage]['seconds']:.0f} s: {said}", file=sys.stderr)

        try:
            if set_up.has_nodes:
                folder = Path(running.enter_context(tempfile.TemporaryDirectory()), "agent")
                running.callback(start_second_node(second, folder, out / f"{name}.node.log").stop)
            plans = plan_checks(recipe, engine, by_name=True)
            run("healthy", checks)
            fault, found["due"] = fault_for(engine, set_up)
            fault_file.with_suffix(".new").write_text(json.dumps(fault))
            fault_file.with_suffix(".new").rename(fault_file)
            run("faulty", ["audit"])
            if set_up.has_drafter:  # a trace sees only a larger fault of one expert than the audit does
                with engine.changed(
                    Change(f"dead-expert:layer={DRAFTERS_LAYER},expert={SLOT + 1}", "", harmless=False)
                ):
                    run("dead", ["trace"])
            found["broken"] = broken_rules(engine)
        except Exception:
            found["error"] = traceback.format_exc()
            print(f"{name}: {found['error']}", file=sys.stderr)
    (out / f"{name}.log").write_bytes(engine.logs().get("server.log", b""))
    return found


def broken_rules(engine) -> list[str]:
    """An agent serves one at a time, so this comes last."""
    engine.agent.ranks.close()
    rules = test_agent(lambda: Ranks(engine._connection.agent_folder.sockets(), timeout=60))
    return [f"{rule}: {problem}" for rule, problem in rules if problem]


def named(verdict: dict, due: dict) -> str:
    findings = [finding for check in verdict["checks"] for finding in check["findings"]]
    if len(findings) != 1 or not due.items() <= findings[0].items():
        return f"WRONG: {[finding['message'] for finding in findings] or verdict['verdict']}"
    return findings[0]["message"].partition(" Error ")[0]


def row(name: str, found: dict) -> tuple[bool, str]:
    """And whether all is as it should be."""
    if "error" in found:
        reason = found["error"].strip().splitlines()[-1][:200]
        return "not on PATH" in reason, f"| {name} | | not run: {reason} | |"
    healthy, ran = found["healthy"], found["healthy"]["target"]["ran"]
    state = "pass" if healthy["verdict"] == "pass" else f"WRONG: {healthy['verdict']}"
    state += "".join(f"; WRONG: {rule}" for rule in found["broken"])
    faulty = named(found["faulty"], found["due"])
    if "dead" in found:
        faulty += " Traced, with a dead one: " + named(found["dead"], found["due"] | {"experts": [SLOT + 1]})
    line = f"| {name} | {ran['engine']} {ran['engine_version']} | {state} | {faulty} |"
    return "WRONG" not in line, line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SET_UPS), help=f"of {', '.join(SET_UPS)}; default: all")
    parser.add_argument("--tokenizer", default=DEFAULT_MODEL, help="for the random models")
    parser.add_argument("--jobs", type=int, default=6, help="set-ups at a time, of about 3 GB a rank")
    parser.add_argument("--models", type=Path, help="keeps the checkpoints here")
    parser.add_argument("--out", type=Path, help="keeps each verdict and server's log here")
    args = parser.parse_args()
    installed, results = find_installed({name: SET_UPS[name].program for name in args.names})
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(args.jobs, context, max_tasks_per_child=1) as pool,
    ):
        parent, out = args.models or Path(scratch), (args.out or Path(scratch)).resolve()
        for folder in (parent, out):
            folder.mkdir(exist_ok=True)
        checkpoints = {SET_UPS[name].checkpoint for name in installed}
        for written in [pool.submit(write_checkpoint, name, args.tokenizer, parent) for name in checkpoints]:
            written.result()
        tried = {name: pool.submit(try_out, name, parent, out) for name in installed}
        results |= {name: future.result() for name, future in tried.items()}
    rows = [row(name, found) for name, found in results.items()]
    print("| set-up | engine | healthy | with the fault |", "|---|---|---|---|", *(line for _, line in rows), sep="\n")
    sys.exit(not all(is_right for is_right, _ in rows))


if __name__ == "__main__":
    main()
