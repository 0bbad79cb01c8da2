"""Speed with a real vLLM on one 80 GB GPU, on random weights: all of gsm8k, and the audit of a DeepSeek-V3 layer."""

import argparse
import json
import multiprocessing
import shlex
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import httpx
from processes import MOECHECK, cost_of

from moecheck.config.files import read_records
from moecheck.config.loading import parse_recipe
from moecheck.config.target import DEFAULT_MODEL
from moecheck.engines import open_engine
from moecheck.engines.server.process import LOOPBACK, ServerProcess, free_port

# transformers' defaults give the rest of Qwen3-30B-A3B and of DeepSeek-V3.
QWEN3 = {"num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True, "architectures": ["Qwen3MoeForCausalLM"]}
DEEPSEEK = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "max_position_embeddings": 8192}
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
SMALL = {"hidden_size": 256, "moe_intermediate_size": 128, "num_hidden_layers": 4}
# Requests in flight, and prompts in each.
LM_EVAL_SETTINGS = ["256x1", "64x32"]
WARM_UP_PROMPTS = 128


def write_config(model_type: str, settings: dict, folder: Path) -> Path:
    from transformers import AutoConfig

    AutoConfig.for_model(model_type, dtype="bfloat16", **settings).save_pretrained(folder)
    return folder


def time_tasks(args: argparse.Namespace, scratch: Path) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    settings = QWEN3 | {"vocab_size": len(tokenizer)} | (SMALL if args.small else {})
    model, port = write_config("qwen3_moe", settings, scratch / "qwen3"), free_port()
    tokenizer.save_pretrained(model)
    flags = ["--load-format", "dummy", "--max-model-len", "4096", "--host", LOOPBACK, "--port", str(port)]
    command = [args.vllm, "serve", str(model), *flags, *shlex.split(args.server_args)]
    # To empty the prefix cache between clients, and to take more than 1,024 prompts in one request.
    env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_MAX_COMPLETION_PROMPTS": "2048"}
    server = ServerProcess(command, env, scratch / "server.log")
    try:
        with httpx.Client(base_url=f"http://{LOOPBACK}:{port}", timeout=None, trust_env=False) as client:
            while not is_healthy(client):
                if server.has_exited():
                    sys.exit((scratch / "server.log").read_text()[-4000:])
                time.sleep(0.5)
            compare_clients(args, client, model, scratch)
    finally:
        server.stop()


def is_healthy(client: httpx.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


def compare_clients(args: argparse.Namespace, client: httpx.Client, model: Path, scratch: Path) -> None:
    from moecheck.checks.tasks.measuring import TaskPlan

    url, data, items = str(client.base_url), args.data.resolve() / "gsm8k", 16 if args.small else 1319
    target = {"engine": "vllm", "model": str(model), "url": url, "server": {"agent": False}}
    task = {"shots": 5, "data": str(data), "limit": items}
    recipe = {"target": target, "checks": ["gsm8k"], "tasks": {"gsm8k": task}, "allow_garbled": True}
    (scratch / "recipe.yaml").write_text(json.dumps(recipe))
    with closing(open_engine(parse_recipe(recipe).target)) as engine:
        requests = TaskPlan("gsm8k", parse_recipe(recipe), engine).requests

    def forget() -> None:
        client.post("/reset_prefix_cache").raise_for_status()

    body = {"model": str(model), "temperature": 0, "max_tokens": requests[0].max_tokens, "stop": requests[0].stop}
    # vLLM compiles at its first request for logprobs, and moecheck makes one, to look for NaN.
    client.post("/v1/completions", json=body | {"prompt": requests[0].prompt, "logprobs": 1}).raise_for_status()
    for batch in (requests[:WARM_UP_PROMPTS], requests):  # the second counts
        forget()
        started = time.perf_counter()
        reply = client.post("/v1/completions", json=body | {"prompt": [request.prompt for request in batch]})
        floor = time.perf_counter() - started
    print(f"{items} questions, handed over at once: {floor:.1f} s; {reply.raise_for_status().json()['usage']}")

    forget()
    started = time.perf_counter()
    command = [*MOECHECK, "run", scratch / "recipe.yaml", "--no-baseline", "--keep-going", "--out", scratch / "run"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        began = [time.perf_counter() - started for line in process.stderr if line.startswith(b"gsm8k ...")]
    seconds, records = time.perf_counter() - started, read_records(scratch / "run/gsm8k.jsonl")
    print(f"  moecheck: exit {process.returncode}; {sum(record['tokens'] for record in records)} tokens written")
    print(f"    the whole process: {seconds:.1f} s, {seconds / floor:.2f} times the server's")
    print(f"    from its first request: {seconds - began[0]:.1f} s, {(seconds - began[0]) / floor:.2f} times")

    for setting in args.lm_eval:
        forget()
        concurrency, size = setting.split("x")
        flags = ["--concurrency", concurrency, "--batch-size", size, "--shots", "sampled", "--limit", items]
        arm = [sys.executable, Path(__file__).with_name("lm_eval_arm.py"), "--model", model, "--url", url]
        cost = cost_of([*arm, *flags, "--data", data, "--out", scratch / "arm.json"])
        generation = json.loads((scratch / "arm.json").read_text())["generation_seconds"]
        print(f"  lm-eval, {setting}: {cost.seconds:.1f} s, {cost.seconds / seconds:.2f} times moecheck's", end="")
        print(f"; {generation:.1f} s of it in generation")


def time_audit(args: argparse.Namespace, scratch: Path) -> None:
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8}
    settings = SMALL | heads if args.small else {"quantization_config": BLOCK_FP8}
    # The audit replays no graph, and capturing them takes minutes until DeepGEMM has compiled each size.
    flags = ["--max-model-len", "8192", "--enforce-eager", *shlex.split(args.server_args)]
    server = {"command": [args.vllm, "serve"], "args": flags}
    model = write_config("deepseek_v3", DEEPSEEK | settings, scratch / "deepseek")
    for occasion in ("first", "again, with the kernels compiled"):
        started = time.perf_counter()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            verdict, spent = pool.submit(audit, {"engine": "vllm", "model": str(model), "server": server}).result()
        beyond = time.perf_counter() - started - spent["start"]
        print(f"A DeepSeek-V3 layer, {occasion}:\n{verdict}")
        print(f"  the server's start: {spent['start']:.1f} s; beyond it: {beyond:.1f} s")
        print("  of that:", "; ".join(f"{part} {spent[part]:.1f} s" for part in ("writing", "audit", "stopping")))
        print(f"  the kernel's calls alone: {spent['kernel']:.2f} s")


def audit(target: dict) -> tuple[str, Counter]:
    import moecheck
    from moecheck.agent_client.transport import Ranks
    from moecheck.auditor.audit import Auditor
    from moecheck.engines.server.agent.seeding import SeededModel
    from moecheck.engines.server.connection import Connection

    spent = Counter()

    def count(name: str, owner: type, method: str, seconds=lambda _, elapsed: elapsed) -> None:
        run = getattr(owner, method)

        def counted(*arguments, **named):
            started = time.perf_counter()
            result = run(*arguments, **named)
            spent[name] += seconds(result, time.perf_counter() - started)
            return result

        setattr(owner, method, counted)

    count("start", Connection, "_when_ready")
    count("writing", SeededModel, "write")
    count("audit", Auditor, "audit_layer")
    count("stopping", ServerProcess, "stop")
    count("kernel", Ranks, "ask_each", lambda replies, _: replies[0][0].get("seconds", 0))
    return str(moecheck.audit({"target": target}, random_weights=True)), spent


def main() -> None:
    parts = {"tasks": time_tasks, "audit": time_audit}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(parts))
    parser.add_argument("--data", type=Path, required=True, help="with gsm8k/")
    parser.add_argument("--vllm", default="vllm", help="its program")
    parser.add_argument("--server-args", default="")
    parser.add_argument("--tokenizer", default=DEFAULT_MODEL)
    parser.add_argument("--lm-eval", nargs="*", default=LM_EVAL_SETTINGS, metavar="REQUESTSxPROMPTS")
    parser.add_argument("--small", action="store_true", help="small models and 16 questions, to try it on a CPU")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for name in [args.only] if args.only else parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](args, Path(scratch))


if __name__ == "__main__":
    main()
