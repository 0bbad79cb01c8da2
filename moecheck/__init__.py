"""An accuracy gate for Mixture-of-Experts kernels and quantizers."""

from typing import TYPE_CHECKING, Any

from moecheck.errors import NoVerdict, UsageError

if TYPE_CHECKING:
    from moecheck.api import Result, Shape, audit, diff, run, scan, trace

__all__ = ["NoVerdict", "Result", "Shape", "UsageError", "audit", "diff", "run", "scan", "trace"]


def __getattr__(name: str) -> Any:
    """On demand, so that --help stays quick."""
    if name not in __all__:
        raise AttributeError(f"module 'moecheck' has no attribute '{name}'")
    from moecheck import api

    return getattr(api, name)
