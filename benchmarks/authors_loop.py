"""What a kernel's author waits for after each edit: whole processes, beside one that only imports torch."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import transformers
from processes import MOECHECK, cost_of

ROUNDS = 5
TINY = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
KERNELS = """
import torch


def forward(experts, hidden_states, ids, weights, lost=None):
    output = torch.zeros_like(hidden_states)
    for expert in set(ids.unique().tolist()) - {lost}:
        rows, slots = torch.where(ids == expert)
        part = experts._apply_gate(hidden_states[rows] @ experts.gate_up_proj[expert].T) @ experts.down_proj[expert].T
        output.index_add_(0, rows, part * weights[rows, slots, None])
    return output


def broken(*arguments):
    return forward(*arguments, lost=5)
"""


def time_layers(scratch: Path) -> None:
    config = transformers.MixtralConfig(vocab_size=256, num_hidden_layers=1, **TINY)
    transformers.MixtralForCausalLM(config).save_pretrained(scratch / "tiny")
    (scratch / "kernels.py").write_text(KERNELS)
    audit, own = [*MOECHECK, "audit", "--device", "cpu"], ["--backend", f"{scratch}/kernels.py:forward"]
    tiny, broken = [*audit, "--model", scratch / "tiny"], f"{scratch}/kernels.py:broken"
    commands = {
        "import torch": (0, [sys.executable, "-c", "import torch"]),
        "a tiny layer, a user's kernel": (0, [*tiny, "--layers", 0, *own]),
        "the same with random weights": (0, [*tiny, "--random-weights", *own]),
        "the same with a dead expert": (1, [*tiny, "--layers", 0, "--backend", broken, "--out", scratch / "failed"]),
        "its reproduce.py": (1, [sys.executable, scratch / "failed/reproduce.py", broken]),
        "a tiny layer, transformers' grouped_mm": (0, [*tiny, "--layers", 0]),
        "importing that kernel": (0, [sys.executable, "-c", "import transformers.integrations.moe"]),
        "a layer of Granite, a user's kernel": (0, [*audit, "--layers", 12, *own]),
    }
    rounds = [{name: cost_of(command) for name, (_, command) in commands.items()} for _ in range(ROUNDS)]
    for name, (code, _) in commands.items():
        assert all(costs[name].code == code for costs in rounds), name
        seconds = statistics.median(costs[name].seconds for costs in rounds)
        ratio = statistics.median(costs[name].seconds / costs["import torch"].seconds for costs in rounds)
        print(f"{name}: {seconds:.1f} s, {ratio:.2f} times torch's import, {rounds[0][name].resident / 1e9:.2f} GB")


def time_failure(scratch: Path) -> None:
    flags = [
        "--only",
        "audit,replay,golden",
        "--inject",
        "double-allreduce",
        "--device",
        "cpu",
        "--out",
        scratch / "run",
    ]
    started = time.perf_counter()
    with subprocess.Popen([*MOECHECK, "run", *flags], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        told = [time.perf_counter() - started for line in process.stderr if line.startswith(b"audit: FAIL")]
    seconds = time.perf_counter() - started
    print(
        f"Granite, a fault in every layer: FAIL after {told[0]:.1f} s; exit {process.returncode} after {seconds:.1f} s"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        time_layers(Path(folder))
        time_failure(Path(folder))
