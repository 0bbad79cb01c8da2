"""`audit --random-weights` of the newest models inside real servers, which share one 80 GB GPU.

Each model has its published widths, and fewer experts. Its server is audited as it is, and then with one expert zeroed
and scaled in its live weights. An engine whose program is not on PATH is listed as not run.
"""

import argparse
import json
import multiprocessing
import shutil
import sys
import tempfile
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from in_servers import audit_with_faults, in_processes, named
from shared_gpu import engine_of, find_installed, server_settings

from moecheck.config.recipe import Recipe
from moecheck.config.target import Target
from moecheck.formats.config import EXPERTS
from moecheck.pipeline.seeding import with_random_weights

EXPERT = 5
AUDITS_AT_A_TIME = 3  # an oracle takes up to 11 GB at these widths, and a server about 4
ARGS = {
    "vllm": "--enforce-eager --max-num-seqs 16 --max-num-batched-tokens 4096 --kv-cache-memory-bytes 500000000",
    "sglang": "--disable-decode-cuda-graph --disable-prefill-cuda-graph --chunked-prefill-size 4096",
}
LARGE_3 = {
    "dim": 7168,
    "n_layers": 61,
    "head_dim": 192,
    "hidden_dim": 16384,
    "n_heads": 128,
    "n_kv_heads": 128,
    "norm_eps": 1e-5,
    "vocab_size": 131072,
    "rope_theta": 10000.0,
    "tied_embeddings": False,
    "max_position_embeddings": 294912,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "llama_4_scaling": {"beta": 0.1, "original_max_position_embeddings": 8192},
    "yarn": {"alpha": 1, "beta": 32, "factor": 36, "apply_scale": False, "original_max_position_embeddings": 8192},
    "moe": {
        "num_experts": 128,
        "num_experts_per_tok": 4,
        "num_shared_experts": 1,
        "expert_hidden_dim": 4096,
        "first_k_dense_replace": 3,
        "route_every_n": 1,
        "routed_scale": 1.0,
        "num_expert_groups": 1,
        "num_expert_groups_per_tok": 1,
    },
}
FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "symmetric": True}
NVFP4 = {
    "quant_method": "compressed-tensors",
    "format": "nvfp4-pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {
        "NVFP4": {
            "targets": ["Linear"],
            "weights": FP4 | {"dynamic": False},
            "input_activations": FP4 | {"dynamic": "local"},
        }
    },
    "ignore": ["model.embed_tokens", "re:.*gate$", "re:.*self_attn.*", "re:.*attention.*", "lm_head"],
}
PARAMS = {"Mistral-Large-3": LARGE_3, "Mistral-Large-3-NVFP4": LARGE_3 | {"quantization_config": NVFP4}}


@dataclass(frozen=True)
class SetUp:
    model: str  # one of PARAMS, or a folder among the published configs
    experts: int
    layers: tuple[int, ...]
    backend: str | None = None  # where the default is one of FlashInfer's, which take minutes to compile
    step: float = 1.03  # the smallest factor that the format's scales can hold
    engine: str = "vllm"


SET_UPS = {
    "deepseek-v4": SetUp("deepseek-ai--DeepSeek-V4-Flash", 16, (0, 3), step=2.0),
    "kimi-k3": SetUp("moonshotai--Kimi-K3", 32, (1,), step=2.0),
    "minimax-m3": SetUp("nvidia--MiniMax-M3-NVFP4", 16, (3,)),
    "large-3": SetUp("Mistral-Large-3-NVFP4", 8, (3,)),
    "sglang-large-3": SetUp("Mistral-Large-3", 8, (3,), engine="sglang"),
    "kimi-k2.5": SetUp("moonshotai--Kimi-K2.5", 16, (1,)),
    "nemotron-3": SetUp("nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8", 64, (1,), "triton"),
    "llama-4": SetUp("meta-llama--Llama-4-Scout-17B-16E-Instruct", 8, (0,), "triton"),
    "gemma-4": SetUp("google--gemma-4-26B-A4B", 32, (0,), "triton"),
    "step-3.7": SetUp("stepfun-ai--Step-3.7-Flash-FP8", 32, (3,)),
    "qwen3-vl": SetUp("Qwen--Qwen3-VL-30B-A3B-Instruct", 32, (0,), "triton"),
    "sglang-large-3-nvfp4": SetUp("Mistral-Large-3-NVFP4", 8, (3,), engine="sglang"),
}


def write_config(set_up: SetUp, configs: Path, folder: Path) -> None:
    if set_up.model in PARAMS:
        folder.mkdir()
        path, config = folder / "params.json", PARAMS[set_up.model]
    else:
        path = shutil.copytree(configs / set_up.model, folder) / "config.json"
        config = json.loads(path.read_bytes())
    path.write_text(json.dumps(with_experts(config, set_up.experts)))


def with_experts(config: dict, count: int) -> dict:
    sections = {key: with_experts(config[key], count) for key in ("text_config", "moe") if key in config}
    return config | sections | {key: count for key in EXPERTS if key in config}


def recipe_of(set_up: SetUp, folder: Path, args: argparse.Namespace) -> Recipe:
    program = getattr(args, set_up.engine)
    server = server_settings(program, ARGS[set_up.engine]).model_copy(update={"start_timeout": args.start_timeout})
    backend = args.backend or set_up.backend
    target = Target(
        engine=engine_of(program), model=str(folder), backend=None if backend == "auto" else backend, server=server
    )
    return with_random_weights(Recipe(target=target, checks=["audit"], audit={"max_tokens": args.max_tokens}))


def faults_of(set_up: SetUp) -> dict[str, str]:
    faults = {}
    for layer in set_up.layers:
        faults[f"dead {layer}"] = f"dead-expert:layer={layer},expert={EXPERT}"
        faults[f"scaled {layer}"] = f"scale:layer={layer},expert={EXPERT},factor={set_up.step}"
    return faults


def try_out(name: str, args: argparse.Namespace, parent: Path, turn: AbstractContextManager) -> dict:
    set_up, folder = SET_UPS[name], parent / name
    write_config(set_up, args.configs, folder)
    recipe = recipe_of(set_up, folder, args)
    found = audit_with_faults(name, recipe, list(set_up.layers), faults_of(set_up), args.out or parent, turn=turn)
    print(row(name, found)[1], file=sys.stderr)
    return found


def row(name: str, found: dict) -> tuple[bool, str]:
    """And whether all is as it should be."""
    set_up = SET_UPS[name]
    model = set_up.model.rpartition("--")[2]
    if "drift" not in found:
        reason = found["error"].strip().splitlines()[-1][:400].replace("|", ";")
        return "not on PATH" in reason, f"| {model} | {set_up.engine} | | | not run: {reason} | |"
    ran = found["healthy"]["target"]["ran"]
    formats = "/".join(dict.fromkeys(part for part in (ran["quant"], ran["activations"]) if part))
    kernels = ", ".join(dict.fromkeys(kernel["name"] for kernel in ran["kernels"]))
    placed = [
        named(found[f"{kind} {layer}"], lambda finding: finding.get("experts") == [EXPERT], layer)
        for layer in set_up.layers
        for kind in ("dead", "scaled")
    ]
    cells = (model, f"{ran['engine']} {ran['engine_version']}", formats, kernels, health(found), "; ".join(placed))
    line = f"| {' | '.join(cells)} |"
    return "WRONG" not in line, line


def health(found: dict) -> str:
    verdict = found["healthy"]
    check = verdict["checks"][0]
    if verdict["verdict"] != "pass":
        return f"WRONG: {[finding['message'] for finding in check['findings']] or check['summary']}"
    if "block" not in check["metrics"]["claims"]:
        return "WRONG: it passes without the whole block"
    if found["drift"]["after"] > 4 * found["drift"]["before"]:
        return "WRONG: it answers otherwise afterwards"
    return f"pass; worst row {check['metrics']['worst_error']:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, help="has a folder OWNER--NAME with each model's config.json")
    parser.add_argument("names", nargs="*", default=list(SET_UPS), help=f"of {', '.join(SET_UPS)}; default: all")
    parser.add_argument("--vllm", default="vllm36", help="its program")
    parser.add_argument("--sglang", default="sglang1", help="its program")
    parser.add_argument("--backend", help="in the place of each set-up's own; auto is the engine's default")
    parser.add_argument("--jobs", type=int, default=10, help="servers at a time")
    parser.add_argument("--start-timeout", type=float, default=300, help="seconds")
    parser.add_argument("--max-tokens", type=int, help="of a call; default: the audit's own sizes")
    parser.add_argument("--out", type=Path, help="keeps each verdict and server's log here")
    args = parser.parse_args()
    if unknown := sorted(set(args.names) - set(SET_UPS)):
        parser.error(f"there is no set-up {unknown[0]}")
    installed, results = find_installed({name: getattr(args, SET_UPS[name].engine) for name in args.names})
    if args.out:
        args.out.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, multiprocessing.get_context("spawn").Manager() as manager:
        turn = manager.Semaphore(AUDITS_AT_A_TIME)
        results |= zip(installed, in_processes(args.jobs, try_out, installed, args, Path(scratch), turn), strict=True)
    rows = [row(name, found) for name, found in results.items()]
    print("| model | engine | weights/activations | kernel | healthy | one expert zeroed; scaled |")
    print("|---|---|---|---|---|---|", *(line for _, line in rows), sep="\n")
    sys.exit(not all(is_right for is_right, _ in rows))


if __name__ == "__main__":
    main()
