"""How often moecheck's judge fails simulated tasks: when nothing is wrong, and when a score has fallen.

python benchmarks/power.py [--runs N]
"""

import argparse
import json
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

import numpy as np

from moecheck.checks import tasks
from moecheck.checks.judging import judge
from moecheck.checks.protocol import JudgeContext
from moecheck.checks.tasks.gated_metrics import choose_metrics
from moecheck.store.snapshot import CheckHeader, CheckProtocol, Manifest, Measurement, Snapshot

RECORDED = Path(__file__).parents[1] / "tests/recordings/granite_gsm8k.jsonl"
ITEMS, DROP = 1319, 0.04
ODD_REPLIES = 0.03  # empty, cut off or garbled
REWORDED, REWORDING_NOISE, MEAN_ROUGE = 0.3, 0.08, 0.35  # of summaries, and what that does to their scores
SHARED = 0.9  # how often correlated metrics meet the same fate on an item
ALPHA = 0.01 / 2  # of one of two tasks


def recorded_pairs() -> list[tuple[np.ndarray, np.ndarray]]:
    """gsm8k's two scores, [items, 2], of each two healthy bf16 runs on servers that were set up differently."""
    runs = [json.loads(line) for line in RECORDED.read_text().splitlines()]
    healthy = [run for run in runs if not run["server"].startswith(("bad-", "fp8-"))]
    for run in healthy:
        run["scores"] = np.array([list(run["strict-match"]), list(run["flexible-extract"])], float).T
    return [
        (one["scores"], other["scores"]) for one, other in permutations(healthy, 2) if one["server"] != other["server"]
    ]


PAIRS = recorded_pairs()
FLIPS = float(np.mean([one != other for one, other in PAIRS]))  # of right-or-wrong answers, half of them each way


@dataclass(frozen=True)
class Task:
    metrics: int
    is_correlated: bool = False
    is_rouge: bool = False
    score: float = 0.7
    items: int = ITEMS

    def scores(self, generator: np.random.Generator, drops: list[float]) -> tuple[np.ndarray, np.ndarray]:
        """The baseline's and the candidate's, each [items, metrics].

        Items on which nothing changed are left out, for speed: with no allowed drop, no test of a score sees them.
        """
        baseline, candidate = self._all_scores(generator, drops)
        kept = (baseline != candidate).any(axis=1)
        kept[0] = True  # a task has at least one
        return baseline[kept], candidate[kept]

    def _all_scores(self, generator: np.random.Generator, drops: list[float]) -> tuple[np.ndarray, np.ndarray]:
        fate, drop = self._uniform(generator), np.array(drops)
        if self.is_rouge:  # a fault ruins whole summaries
            quality = MEAN_ROUGE * (0.5 + self._uniform(generator))
            noise = REWORDING_NOISE * np.sqrt(12) * (self._uniform(generator) - 0.5)
            reworded = quality + noise * (self._uniform(generator) < REWORDED)
            return quality, np.where(fate < drop / MEAN_ROUGE, 0.0, reworded)
        is_lost, is_gained = fate < FLIPS / 2 + drop, fate > 1 - FLIPS / 2
        was_right = fate < self.score
        return was_right.astype(float), (was_right & ~is_lost | is_gained).astype(float)

    def _uniform(self, generator: np.random.Generator) -> np.ndarray:
        own = generator.random((self.items, self.metrics))
        if not self.is_correlated:
            return own
        return np.where(generator.random(own.shape) < SHARED, generator.random((self.items, 1)), own)


class Gsm8k(Task):
    """Two recorded runs. Each item's two answers change sides at random, so that every draw is a new healthy pair."""

    def _all_scores(self, generator: np.random.Generator, drops: list[float]) -> tuple[np.ndarray, np.ndarray]:
        one, other = PAIRS[generator.integers(len(PAIRS))]
        is_swapped = generator.random((self.items, 1)) < 0.5
        baseline, candidate = np.where(is_swapped, other, one), np.where(is_swapped, one, other)
        is_ruined = generator.random((self.items, 1)) < np.array(drops) / candidate.mean(axis=0)
        return baseline, np.where(is_ruined, 0.0, candidate)


def measurement(scores: np.ndarray, replies: list[dict] | None = None) -> Measurement:
    keys = [f"metric{number},none" for number in range(scores.shape[1])]
    records = [{"id": str(id), "scores": dict(zip(keys, row, strict=True))} for id, row in enumerate(scores.tolist())]
    for record, reply in zip(records, replies or [], strict=False):
        record |= reply
    gate = choose_metrics("task", dict.fromkeys(keys, True), []) | {"allowed_drop": 0.0, "expect": None}
    protocol = CheckProtocol(items={record["id"]: "" for record in records})
    header = CheckHeader(kind="task", protocol=protocol, gate=gate, about={"label": "task"}, complete=True)
    return Measurement(header, records)


def noisy_replies(generator: np.random.Generator, items: int) -> list[dict]:
    """Of which some are empty, cut off or garbled by chance, so that those tests spend their share too."""
    flags, lengths = (generator.random((items, 3)) < ODD_REPLIES).tolist(), generator.integers(20, 200, items).tolist()
    return [
        {"empty": empty, "cut_off": cut_off, "garbled": garbled, "tokens": tokens}
        for (empty, cut_off, garbled), tokens in zip(flags, lengths, strict=True)
    ]


def failure_rate(task: Task, drops: list[float], runs: int, is_complete: bool = True) -> float:
    """Of one of two tasks. Judging takes a look after every item, whenever it is called."""
    generator, failures = np.random.default_rng(0), 0
    for _ in range(runs):
        baseline, candidate = map(measurement, task.scores(generator, drops))
        candidate.header.complete = is_complete
        failures += bool(tasks.judge("task", candidate, JudgeContext(baseline, "float32", ALPHA)).findings)
    return failures / runs


def false_alarm_rate(of_run: list[Task], runs: int) -> float:
    """Of a whole healthy run, with the default budget."""
    generator, failures = np.random.default_rng(0), 0
    for _ in range(runs):
        baseline, candidate = Snapshot(Manifest()), Snapshot(Manifest())
        for number, task in enumerate(of_run):
            for snapshot, scores in zip((baseline, candidate), task.scores(generator, [0.0]), strict=True):
                snapshot.measurements[f"task{number}"] = measurement(scores, noisy_replies(generator, len(scores)))
        failures += judge(baseline, candidate).outcome == "fail"
    return failures / runs


def report(case: str, rate: float, runs: int) -> None:
    print(f"{case}: failed {rate:.2%} ± {1.96 * np.sqrt(rate * (1 - rate) / runs):.2%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000, help="for each case; a tenth of that for ROUGE-like drops")
    runs = parser.parse_args().runs
    print(f"{FLIPS:.1%} of answers flip, in {len(PAIRS)} ordered pairs of recorded runs")
    report("a healthy run of recorded gsm8k", false_alarm_rate([Gsm8k(2)], runs), runs)
    for drop in (0.015, 0.025, 0.03, DROP, 0.05):
        report(f"recorded gsm8k, {100 * drop:g} points down", failure_rate(Gsm8k(2), [drop], runs), runs)
    report(f"1 metric, {100 * DROP:g} points down", failure_rate(Task(1), [DROP], runs), runs)
    for is_correlated, relation in ((False, "independent"), (True, "correlated")):
        shapes = {
            "2 right-or-wrong": Task(2, is_correlated),
            "4 right-or-wrong": Task(4, is_correlated),
            "4 ROUGE-like": Task(4, is_correlated, is_rouge=True),
        }
        healthy = [Task(2, is_correlated), Task(4, is_correlated, is_rouge=True, items=512)]  # as the `full` recipe
        report(f"a healthy run of 2 and 4 {relation} metrics", false_alarm_rate(healthy, runs), runs)
        for name, task in shapes.items():
            count = max(runs // 10, 1) if task.is_rouge else runs
            for fallen, drops in (("one", [0.0] * (task.metrics - 1) + [DROP]), ("all", [DROP])):
                case = f"{name} {relation} metrics, {fallen} {100 * DROP:g} points down"
                report(case, failure_rate(task, drops, count), count)
    for metrics in (1, 2):
        for score in (0.9, 0.7, 0.5, 0.3):
            rate = failure_rate(Task(metrics, True, score=score, items=64), [score / 2], runs, is_complete=False)
            report(f"{metrics} correlated metrics, half of {score} lost, within 64 items", rate, runs)


if __name__ == "__main__":
    main()
