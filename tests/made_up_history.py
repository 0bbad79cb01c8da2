"""Histories that no model made, for what takes more nights than a test can run."""

from datetime import UTC, datetime, timedelta

import numpy as np

from moecheck.compare.verdict import CheckResult, Finding, Verdict
from moecheck.reports.heat_map import HeatMap
from moecheck.reports.run_report import RunReport
from moecheck.store.history import Figure, Problem, Result, verdict_file, write_night
from moecheck.store.ran import Ran

FIRST_NIGHT = datetime(2030, 1, 1, 2, tzinfo=UTC)
CHECKS = {"audit": 0, "replay": 0, "golden": 0, "gsm8k": 256, "rouge": 64}

HOT = Problem(check="audit", kind="numerics changed", signature="hot", reason="Layer 1, expert 5: scaled x1.03.")
DEAD = Problem(check="audit", kind="numerics changed", signature="dead", reason="Layer 9, expert 250: expert dead.")
FELL = Problem(check="gsm8k", kind="quality fell", signature="gsm8k", reason="exact_match went from 0.8 to 0.5.")
CRASH = Problem(
    check="audit", kind="crashed", reason="Crash in layer 0: the process died of SIGSEGV (mine.py, line 3)."
)


def result(night, backend="eager", quant="none", **fields):
    started = FIRST_NIGHT + timedelta(days=night)
    place = {"job": "job", "night": f"{started:%Y-%m-%d}", "started": started, "commit": f"{night:010d}{'c' * 30}"}
    cell = {"cell": f"made-up {backend} {quant}", "model": "made-up", "engine": "transformers"}
    return Result(**place | cell | {"backend": backend, "quant": quant, "status": "pass"} | fields)


def broken(kind="numerics changed", reason="Layer 1, expert 5: scaled x1.03."):
    return {"status": "error" if kind in ("cannot run", "timed out") else "fail", "kind": kind, "reason": reason}


def judged(*problems, checks=CHECKS):
    """The fields of a night that ran these checks and found these problems. `broken` gives those of release 1."""
    fields = {"judged": checks, "problems": list(problems)}
    return fields | (broken(problems[0].kind, problems[0].reason) if problems else {})


def healthy_figures(random):
    return {
        "audit: worst error": Figure(value=3e-6 * random.lognormal(sigma=0.2), high=1e-4),
        "replay: mean KL": Figure(value=3e-5 * random.lognormal(sigma=0.5), high=2e-4),
        "golden: mean KL": Figure(value=1e-4 * random.lognormal(sigma=0.5), high=1e-3),
        "gsm8k: exact_match": Figure(value=random.normal(0.8, 0.005), low=0.79, high=0.81),
        "rouge: rouge1": Figure(value=random.normal(0.3, 0.002), low=0.296, high=0.304),
    }


def write(history, results):
    nights = {}
    for each in results:
        nights.setdefault(history / each.job / each.night, []).append(each)
    for folder, lines in nights.items():
        write_night(folder, lines)
    return history


def report_of_a_dead_expert(experts=256, layers=24):
    """Layer 9's sixth expert from the end is blamed, and the layers below it have moved."""
    random, dead = np.random.default_rng(0), experts - 6
    levels = ["".join(map(str, random.integers(3, 8, experts))) if n > 9 else "0" * experts for n in range(layers)]
    finding = Finding(f"Layer 9, expert {dead}: expert dead.", "expert dead", [9], [dead])
    checks = [CheckResult("audit", "layer 9 wrong", findings=[finding])]
    heat_map = HeatMap(list(range(layers)), levels, [[dead] if layer == 9 else [] for layer in range(layers)])
    verdict = Verdict({}, Ran(model="made-up", engine="transformers", backend="dead-expert"), checks)
    return RunReport(verdict, "moecheck run nightly.yaml --backend dead-expert --quant mxfp4", heat_map=heat_map)


def write_eventful(history, nights=60):
    """All that a page must not mislead about. Each backend is named for what happens to it in the last nights."""
    random, results = np.random.default_rng(0), []

    def add(night, backend, *problems, quant="none", checks=CHECKS, figures=None, flags="", **fields):
        measured = {name: each for name, each in healthy_figures(random).items() if name.split(":")[0] in checks}
        command = f"moecheck run nightly.yaml --backend {backend} --quant {quant}{flags} --keep-going"
        fields |= {"figures": measured | (figures or {}), "command": command, "uncommitted": night == 57}
        results.append(result(night, backend, quant, **judged(*problems, checks=checks) | fields))

    hot = {"audit: worst error": Figure(value=0.03, high=1e-4)}
    dead = {
        "audit: worst error": Figure(value=1, high=1e-4),
        "gsm8k: exact_match": Figure(value=0.5, low=0.79, high=0.81),
    }
    for night in range(nights):
        for quant in ("none", "int8", "int4", "fp8", "nvfp4", "mxfp4"):
            add(night, "healthy", quant=quant)
        if night < 59:
            add(night, "dead-expert", quant="mxfp4")
        else:
            add(night, "dead-expert", FELL, DEAD, quant="mxfp4", figures=dead)
        if night < 56:
            add(night, "hot-then-crash")
        elif night < 58:
            add(night, "hot-then-crash", HOT, figures=hot)
        else:
            add(night, "hot-then-crash", CRASH, checks={})
        if night < 57:
            add(night, "only-replay")
        elif night < 59:
            add(night, "only-replay", HOT, figures=hot)
        else:
            add(night, "only-replay", checks={"replay": 0}, flags=" --only replay")
        add(night, "mended", *[CRASH] * (night in (57, 58)), checks={} if night in (57, 58) else CHECKS)
        add(night, "drifting", figures={"replay: mean KL": Figure(value=1e-6 * 1.08**night, high=2e-4)})
        add(night, "unavailable", checks={}, status="skipped", kind="cannot run", reason="No module named 'deep_gemm'.")
        for backend, last in (("dropped-broken", 50), ("long-gone-broken", 20)):
            if night <= last:
                add(night, backend, *[HOT] * (night == last), figures=hot if night == last else None)
        if night < 40:
            add(night, "retired")
        if night < 5:
            add(night, "stopped-job", job="old-machine")
    write(history, results)
    for each in results:
        if DEAD in each.problems:
            verdict_file(history, each).write_bytes(report_of_a_dead_expert().encode())
    return history
