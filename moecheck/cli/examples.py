"""The examples at the end of each command's --help."""

EXAMPLES = {
    "run": [
        "--backend my_kernel.py:forward",
        "gsm8k --engine vllm --model Qwen/Qwen3-30B-A3B --quant fp8",
        "--engine vllm --server-arg '--max-model-len 4096' --server-env VLLM_USE_DEEP_GEMM=1",
        "--engine openai --url http://127.0.0.1:8000/v1",
    ],
    "record": ["--model Qwen/Qwen3-30B-A3B --dtype bf16", "my_recipe.yaml --baseline baselines/main"],
    "diff": ["baselines/main runs/today", "before/samples_gsm8k.jsonl after/samples_gsm8k.jsonl"],
    "accept": ["runs/today --dry-run", 'runs/today --force --reason "a new tokenizer"'],
    "audit": [
        "--backend my_kernel.py:forward --layers 0",
        "--engine vllm --model Qwen/Qwen3-30B-A3B --quant fp8 --random-weights",
    ],
    "trace": ["--engine vllm --model Qwen/Qwen3-30B-A3B", "my_server.yaml --max-position 32768"],
    "scan": ["./my-nvfp4", "./my-nvfp4 --original Qwen/Qwen3-30B-A3B"],
    "compare": ["Qwen/Qwen3-30B-A3B ./my-fp8 ./my-int4 --markdown"],
    "garble": ["replies.jsonl"],
    "selftest": ["--faults double-allreduce --only audit"],
    "agent": ["--engine vllm --url http://127.0.0.1:8000", "--test ~/.cache/moecheck/agent-8000"],
    "backends": ["--json"],
    "nightly": ["matrix.yaml --history history --record-missing"],
    "report": ["history --out nights.html --out nights.md", "runs/today"],
    "init": ["--model Qwen/Qwen3-30B-A3B --backend my_kernel.py:forward"],
    "schema": ["> moecheck.schema.json"],
}
FIRST_STEPS = [
    "moecheck audit --backend my_kernel.py:forward   # needs no baseline",
    "moecheck record --model MODEL                   # once, as you trust it",
    "moecheck run --model MODEL --quant fp8          # after each change",
]


def examples_of(command: str) -> str:
    return block([f"moecheck {command} {arguments}" for arguments in EXAMPLES[command]])


def block(lines: list[str]) -> str:
    """After a backspace character, typer leaves a paragraph's lines as they are."""
    return "\n  ".join(["\b\nExamples:", *lines])
