"""The global random generators, as lm-eval sets them. Tasks draw from them: GPQA shuffles its choices."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

PYTHON_SEED, NUMPY_SEED = 0, 1234  # lm-eval's defaults


@contextmanager
def lm_eval_seeds() -> Iterator[None]:
    """Seeds Python's and numpy's generators, and afterwards gives the caller's state back."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(PYTHON_SEED)
    np.random.seed(NUMPY_SEED)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
