"""`make test` has four minutes on two cores. It takes a sample of the costly cases, and `make test-slow` the rest."""

import pytest


def slow_cases(*cases):
    """For `parametrize`. Each is a value, or a tuple of them."""
    return [pytest.param(*case if isinstance(case, tuple) else [case], marks=pytest.mark.slow) for case in cases]


def slow_except(sample, cases):
    return [*sample, *slow_cases(*(case for case in cases if case not in sample))]
