"""Histories that no model made, for what takes more nights than a test can run."""

from datetime import UTC, datetime, timedelta

from moecheck.store.history import Figure, Result, write_night

FIRST_NIGHT = datetime(2030, 1, 1, 2, tzinfo=UTC)


def result(night, backend="eager", quant="none", **fields):
    started = FIRST_NIGHT + timedelta(days=night)
    place = {"job": "job", "night": f"{started:%Y-%m-%d}", "started": started, "commit": f"{night:010d}{'c' * 30}"}
    cell = {"cell": f"made-up {backend} {quant}", "model": "made-up", "engine": "transformers"}
    return Result(**place | cell | {"backend": backend, "quant": quant, "status": "pass"} | fields)


def broken(kind="numerics changed", reason="Layer 1, expert 5: scaled x1.03."):
    return {"status": "error" if kind in ("cannot run", "timed out") else "fail", "kind": kind, "reason": reason}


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
