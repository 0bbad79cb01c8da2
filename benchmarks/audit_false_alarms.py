"""Audits of correct kernels, over roundings, architectures with 128 or 256 experts, outlier channels and seeds.

    python benchmarks/audit_false_alarms.py [--audits N] [--start N] [--device D] [KERNEL...]

A KERNEL is file.py:function. By default they are those of tests/rounding_kernels.py.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import random
import sys
import tempfile
from collections import Counter
from functools import partial
from itertools import product
from pathlib import Path

TESTS = Path(__file__).parents[1] / "tests"
os.environ.setdefault("OMP_NUM_THREADS", "1")
sys.path.insert(0, str(TESTS))

import outliers  # noqa: E402
import rounding_kernels  # noqa: E402

import moecheck  # noqa: E402

DTYPES = ("bf16", "bf16", "bf16", "fp16", "fp32")


def audit_one(device: str, job: tuple[int, Path, str]) -> str:
    seed, model, kernel = job
    dtype = random.Random(seed).choice(DTYPES)
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stderr(io.StringIO()):
        result = moecheck.audit(model=model, backend=kernel, dtype=dtype, device=device, seed=seed, out=out)
    check = result.json["checks"][0]
    said = result.findings[0]["message"] if result.findings else check["metrics"].get("rounding", check["summary"])
    gain = check["metrics"].get("smallest_gain", 0)
    print(result.verdict, seed, model.name, Path(kernel).name, dtype, f"{gain:.2g}", said, flush=True)
    return result.verdict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*")
    parser.add_argument("--audits", type=int, default=500)
    parser.add_argument("--start", type=int, default=0, help="the first audit's seed")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    kernels = arguments.kernels or [f"{rounding_kernels.__file__}:{name}" for name in rounding_kernels.NAMES]
    with tempfile.TemporaryDirectory() as folder:
        shapes = product(outliers.MANY_EXPERTS, outliers.KINDS)
        models = [outliers.save(name, Path(folder, f"{name}-{kind}"), kind) for name, kind in shapes]
        pairs = list(product(models, kernels))
        random.Random(0).shuffle(pairs)
        seeds = range(arguments.start, arguments.start + arguments.audits)
        jobs = [(seed, *pairs[seed % len(pairs)]) for seed in seeds]
        with multiprocessing.get_context("spawn").Pool(arguments.processes) as pool:
            verdicts = Counter(pool.imap_unordered(partial(audit_one, arguments.device), jobs))
    print(f"{len(jobs)} audits: {verdicts['fail']} false alarms, {verdicts['error']} with no verdict")


if __name__ == "__main__":
    main()
