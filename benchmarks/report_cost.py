"""How the time and the size of `moecheck report` grow with a made-up history."""

import sys
import tempfile
from copy import deepcopy
from itertools import product
from pathlib import Path

import numpy as np
from processes import MOECHECK, cost_of

from moecheck.checks.judging import judge
from moecheck.checks.registry import read_snapshot
from moecheck.config.files import SHIPPED
from moecheck.reports.files import VERDICT, report_files
from moecheck.store.environment import describe_environment
from moecheck.store.history import verdict_file

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from made_up_history import broken, healthy_figures, result, write

QUANTS = ("none", "int8", "int4", "fp8", "nvfp4")


def large_verdict() -> bytes:
    """Granite's nvfp4 passed off as unquantized: it fails, with a full heat map, tables and replies."""
    folder = next(SHIPPED.glob("baselines/*/quick"))
    baseline, run = (read_snapshot(folder / f"float32-{quant}") for quant in ("none", "nvfp4"))
    run.manifest.ran = deepcopy(baseline.manifest.ran)
    return report_files(judge(baseline, run), run, baseline)[VERDICT]


def measure(nights: int, cells: int, verdict: bytes) -> tuple[float, int]:
    random, versions = np.random.default_rng(0), describe_environment()["libraries"]
    results = [
        result(night, f"backend{cell // 5}", QUANTS[cell % 5], versions=versions, figures=healthy_figures(random))
        for night, cell in product(range(nights), range(cells))
    ]
    results = [each.model_copy(update=broken()) if random.random() < 0.1 else each for each in results]
    with tempfile.TemporaryDirectory() as name:
        history, page = write(Path(name, "history"), results), Path(name, "report.html")
        for each in results[-cells:]:  # no earlier night's is opened
            verdict_file(history, each).write_bytes(verdict)
        cost = cost_of([*MOECHECK, "report", history, "--out", page])
        print(f"{nights} nights of {cells} cells: {cost}, {page.stat().st_size / 1e6:.1f} MB")
        return cost.seconds, page.stat().st_size


def main() -> None:
    verdict = large_verdict()
    seconds, size = measure(365, 50, verdict)
    for tenth in ((37, 50), (365, 5)):
        less_time, less_size = measure(*tenth, verdict)
        print(
            f"  ten times this takes {seconds / less_time:.1f} times as long, at {size / less_size:.1f} times the size"
        )


if __name__ == "__main__":
    main()
