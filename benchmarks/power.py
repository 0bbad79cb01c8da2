"""How often the paired tests fail a task, on simulated items of which 3% flip harmlessly."""

import numpy as np

from moecheck.compare import paired

RUNS, FLIPS = 20000, 0.03
BUDGET = paired.Budget(0.01 / 2)


def failure_rate(items: int, drop: float, to_the_end: bool) -> float:
    generator, failures = np.random.default_rng(0), 0
    for _ in range(RUNS):
        losses = generator.choice([1.0, -1.0, 0.0], items, p=[FLIPS / 2 + drop, FLIPS / 2, 1 - FLIPS - drop])
        early = paired.first_certain_loss(losses, 0.0, BUDGET.early)
        failures += early is not None or (to_the_end and paired.p_value(losses) <= BUDGET.final)
    return failures / RUNS


def main() -> None:
    for drop in (0.0, 0.015, 0.025):
        print(f"1,319 items, a drop of {100 * drop:.1f} points: failed {failure_rate(1319, drop, True):.2%}")
    for score in (0.9, 0.7, 0.5, 0.3):
        print(f"half of a score of {score} lost: stopped within 64 items {failure_rate(64, score / 2, False):.1%}")


if __name__ == "__main__":
    main()
