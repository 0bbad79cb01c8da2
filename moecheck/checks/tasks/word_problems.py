"""Seeded word problems in gsm8k's format, for runs with no data set. They are easier than gsm8k and are not it."""

import random
from collections.abc import Callable

Problem = dict[str, str]
Pick = Callable[[int, int], int]

PLACES = ["bakery", "library", "farm", "workshop", "school", "market stall", "museum", "garden centre"]
GOODS = ["apples", "candles", "notebooks", "tickets", "mugs", "bricks", "stamps", "baskets"]


def word_problems(count: int, seed: int) -> list[Problem]:
    # Only random() is promised to give the same numbers in every Python version, and baselines depend on these.
    draw = random.Random(seed).random

    def pick(low: int, high: int) -> int:
        return low + int(draw() * (high - low + 1))

    return [FORMS[n % len(FORMS)](pick, PLACES[pick(0, 7)], GOODS[pick(0, 7)]) for n in range(count)]


def _problem(question: str, *steps: tuple[str, str, int]) -> Problem:
    lines = [sentence.format(f"{sum_} = <<{sum_.replace(' ', '')}={value}>>{value}") for sentence, sum_, value in steps]
    return {"question": question, "answer": "\n".join([*lines, f"#### {steps[-1][2]}"])}


def _left_over(pick: Pick, place: str, goods: str) -> Problem:
    boxes, each, sold = pick(3, 9), pick(6, 15), pick(4, 17)
    return _problem(
        f"A {place} has {boxes} boxes of {each} {goods}. It sells {sold} {goods}. How many {goods} are left?",
        (f"It has {{}} {goods}.", f"{boxes} * {each}", boxes * each),
        (f"That leaves {{}} {goods}.", f"{boxes * each} - {sold}", boxes * each - sold),
    )


def _takings(pick: Pick, place: str, goods: str) -> Problem:
    early, late, price = pick(5, 30), pick(5, 30), pick(2, 9)
    return _problem(
        f"A {place} sells {early} {goods} in the morning and {late} in the afternoon, for ${price} each. "
        "How many dollars does it take in?",
        (f"It sells {{}} {goods}.", f"{early} + {late}", early + late),
        ("It takes in {} dollars.", f"{early + late} * {price}", (early + late) * price),
    )


def _shelves(pick: Pick, place: str, goods: str) -> Problem:
    shelves, each, broken = pick(3, 8), pick(4, 12), pick(2, 9)
    return _problem(
        f"A {place} gets {shelves * each + broken} {goods} and throws away {broken}. "
        f"It shares the rest equally among {shelves} shelves. How many {goods} are on each shelf?",
        (f"It keeps {{}} {goods}.", f"{shelves * each + broken} - {broken}", shelves * each),
        (f"Each shelf has {{}} {goods}.", f"{shelves * each} / {shelves}", each),
    )


def _two_days(pick: Pick, place: str, goods: str) -> Problem:
    first, times = pick(6, 25), pick(2, 5)
    return _problem(
        f"On Monday a {place} orders {first} {goods}. On Tuesday it orders {times} times as many. "
        f"How many {goods} does it order in all?",
        (f"On Tuesday it orders {{}} {goods}.", f"{first} * {times}", first * times),
        (f"In all it orders {{}} {goods}.", f"{first} + {first * times}", first + first * times),
    )


def _change(pick: Pick, place: str, goods: str) -> Problem:
    count, price, note = pick(2, 7), pick(2, 7), 10 * pick(5, 10)
    return _problem(
        f"A customer buys {count} {goods} at a {place} for ${price} each and pays with ${note}. "
        "How many dollars does the customer get back?",
        (f"The {goods} cost {{}} dollars.", f"{count} * {price}", count * price),
        ("The customer gets back {} dollars.", f"{note} - {count * price}", note - count * price),
    )


FORMS = [_left_over, _takings, _shelves, _two_days, _change]
