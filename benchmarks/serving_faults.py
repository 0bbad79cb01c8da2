"""Faults that only traffic triggers, in vLLM's CPU build: does a run fail, and say what each one needs?

    python benchmarks/serving_faults.py MODEL [--dtype D] [--only serving] [FAULT...]

It records a baseline, and then starts a server for each fault of `server_faults/`. `vllm` must be on PATH.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import moecheck

TELL_WHEN = ("trace", "serving")
ARGS = "--max-model-len 4608 --max-num-seqs 32 --max-num-batched-tokens 2048 --enforce-eager"
# What a finding has to say, of `serving` or of the trace.
EXPECTED = {
    "none": None,
    "many_strays": "would not have written.*when sampling",
    "drops_system_message": "lacks the system message",
    "rope_wraps": "in long (prompts|sequences)|from position 4,096",
    "bad_block_past_256": "in long (prompts|sequences)|from position 256",
    "bad_block_in_decode": "in long sequences|from position 256",
    "over_16_sequences": "right with 16, and wrong with 17|several requests",
    "wrong_block_after_prefix_hit": "when its prefix is cached|after a cached prefix",
    "row_in_mixed_steps": "mix prefill and decode|mixed",
}


def try_fault(fault: str, recipe: Path, only: str | None, folder: Path) -> bool:
    (folder / "fault").write_text(fault)
    started = time.perf_counter()
    result = moecheck.run(recipe, baseline=folder / "baseline", out=folder / fault, only=only, keep_going=True)
    failed = {check["name"]: check for check in result.json["checks"] if check["status"] == "fail"}
    said = " ".join(f"{name}: {failed[name]['findings'][0]['message']}" for name in TELL_WHEN if name in failed)
    expected = EXPECTED[fault]
    is_right = bool(re.search(expected, said)) if expected else result.verdict == "pass"
    cells = [fault, "right" if is_right else "WRONG", ", ".join(failed), f"{time.perf_counter() - started:.0f} s", said]
    print(f"| {' | '.join(cells)} |", flush=True)
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("faults", nargs="*", default=list(EXPECTED), help=f"of {', '.join(EXPECTED)}; default: all")
    parser.add_argument("--dtype", default="fp32")
    parser.add_argument("--only", help="checks, with commas; default: a server's default ones")
    parser.add_argument("--random", action="store_true", help="the model is untrained, so its replies are garbled")
    parser.add_argument("--out", type=Path, help="keeps the baseline and the runs here")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (args.out or Path(scratch)).resolve()).mkdir(exist_ok=True)
        plugin = Path(__file__).resolve().with_name("server_faults")
        server = {"args": ARGS.split(), "env": {"FAULT_FILE": str(folder / "fault"), "PYTHONPATH": str(plugin)}}
        target = {"engine": "vllm", "model": args.model, "dtype": args.dtype, "server": server}
        (recipe := folder / "faults.yaml").write_text(json.dumps({"target": target, "allow_garbled": args.random}))
        (folder / "fault").write_text("none")
        if not (folder / "baseline").exists():
            only = ["--only", args.only] if args.only else []
            record = [sys.executable, "-m", "moecheck", "record", recipe, "--baseline", folder / "baseline", *only]
            subprocess.run(record, check=True, stdout=sys.stderr)
        print("| fault | verdict | checks that fail | a run | findings |\n|---|---|---|---|---|")
        are_right = [try_fault(fault, recipe, args.only, folder) for fault in args.faults]
    sys.exit(not all(are_right))


if __name__ == "__main__":
    main()
