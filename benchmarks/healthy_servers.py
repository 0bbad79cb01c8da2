"""False alarms on a GPU: record Granite once, and run it on other healthy servers. It prints a table of docs/checks.md.

Every step is the `moecheck` command itself, with the `quick` recipe, in bf16 unless a set-up says otherwise.
A set-up whose program is not on PATH is not run.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import yaml
from shared_gpu import engine_of, server_settings

from moecheck.config.files import SHIPPED

# Room for replay's long probe.
LONG = {"vllm": "--max-model-len 8192 --max-num-seqs 64", "sglang": "--context-length 8192 --max-running-requests 64"}
EAGER = "--enforce-eager"
DRAFTER = '--speculative-config {"method":"ngram","num_speculative_tokens":3,"prompt_lookup_max":3}'
# Ranks that share a GPU wait for each other at every step, which is too slow for the tasks and 24 layers' audit.
LOGPROBS_ONLY = "--only replay,golden"


@dataclass(frozen=True)
class SetUp:
    program: str
    flags: str = ""  # moecheck's
    args: str = ""  # the server's


BASELINE = SetUp("vllm36")
SET_UPS = {
    "sglang-tp2": SetUp("sglang1", f"--tp 2 {LOGPROBS_ONLY}", "--disable-prefill-cuda-graph"),
    "vllm-tp2": SetUp("vllm36", f"--tp 2 {LOGPROBS_ONLY}", EAGER),
    "sglang": SetUp("sglang1"),
    "sglang-fp16": SetUp("sglang1", "--dtype fp16", "--disable-prefill-cuda-graph"),
    "sglang-fp8": SetUp("sglang1", "--quant fp8", "--disable-prefill-cuda-graph"),
    "vllm-again": BASELINE,
    "vllm-fp8": SetUp("vllm36", "--quant fp8"),
    "vllm-fp16": SetUp("vllm36", "--dtype fp16 --backend triton", EAGER),
    "vllm-fp32": SetUp("vllm36", "--dtype fp32 --backend triton", EAGER),
    "vllm-triton": SetUp("vllm36", "--backend triton", EAGER),
    "vllm-fp8-kv": SetUp("vllm36", "--quant fp8 --backend triton", f"{EAGER} --kv-cache-dtype fp8"),
    "vllm-drafter": SetUp("vllm36", "--backend triton", f"{EAGER} {DRAFTER}"),
}


def moecheck(command: str, name: str, set_up: SetUp, out: Path, *more: str) -> dict:
    recipe = yaml.safe_load((SHIPPED / "recipes/quick.yaml").read_text())
    server = server_settings(set_up.program, f"{LONG[engine_of(set_up.program)]} {set_up.args}").model_dump(
        exclude_defaults=True
    )
    recipe["target"] = {"engine": engine_of(set_up.program), "dtype": "bf16", "server": server}
    recipe["checks"] = ["audit", "replay", "golden", "serving", *recipe["tasks"]]  # traced_servers.py has the trace
    (out / f"{name}.yaml").write_text(yaml.safe_dump(recipe))
    words = [command, f"{name}.yaml", *set_up.flags.split(), "--baseline", "baseline", "--json", *more]
    with (out / f"{name}.err").open("w") as errors:
        done = subprocess.run(["moecheck", *words], cwd=out, stdout=subprocess.PIPE, stderr=errors, text=True)
    (out / f"{name}.json").write_text(done.stdout)
    print(f"{name}: exit {done.returncode}", file=sys.stderr)
    return json.loads(done.stdout)


def run(out: Path, name: str) -> dict:
    if not shutil.which(program := SET_UPS[name].program):
        return {"verdict": "not run", "error": f"{program} is not on PATH"}
    return moecheck("run", name, SET_UPS[name], out, "--keep-going", "--out", name)


def row(name: str, verdict: dict) -> str:
    set_up = SET_UPS[name]
    flags = f"{set_up.flags.removesuffix(LOGPROBS_ONLY)} {set_up.args}".replace(DRAFTER, "ngram").split()
    checks = {check["name"]: check for check in verdict.get("checks", [])}
    if "limits" not in (replay := checks.get("replay", {}).get("metrics", {})):
        return f"| {set_up.program} | {' '.join(flags)} | | | | {verdict['verdict']}: {verdict.get('error')} |"
    ran = verdict["target"]["ran"]
    used = max(replay[statistic] / limit["value"] for statistic, limit in replay["limits"].items())
    not_passed = [f"{check['name']}: {check['status']}" for check in checks.values() if check["status"] != "pass"]
    cells = [
        f"{ran['engine']} {ran['engine_version']}",
        f"`{' '.join(flags)}`" if flags else "",
        ran["backend"] or "",
        "identical" if replay["identical"] else f"{replay['median_kl']:.2g}",
        f"{used:.0%}",
        "; ".join([verdict["verdict"], *not_passed]),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SET_UPS), help=f"of {', '.join(SET_UPS)}; default: all")
    parser.add_argument("--jobs", type=int, default=8, help="servers at a time, of about 7 GB each")
    parser.add_argument("--out", type=Path, help="keeps the baseline and the runs in this new folder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as pool:
        out = args.out or Path(scratch)
        out.mkdir(exist_ok=True)
        recorded = moecheck("record", "baseline", BASELINE, out)
        if recorded["verdict"] != "pass":
            sys.exit(f"No baseline was recorded: {json.dumps(recorded, indent=1)}")
        verdicts = dict(zip(args.names, pool.map(partial(run, out), args.names), strict=True))
    print("| engine | flags | MoE backend | median KL | most of a limit that `replay` used | verdict |")
    print("|---|---|---|---|---|---|", *sorted(row(*each) for each in verdicts.items()), sep="\n")
    sys.exit(any(verdict["verdict"] != "pass" for verdict in verdicts.values()))


if __name__ == "__main__":
    main()
