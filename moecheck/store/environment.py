"""Where a snapshot was made: library versions, hardware and the commit of the working directory."""

import os
import platform
import subprocess
from importlib.metadata import PackageNotFoundError, version
from typing import Any

LIBRARIES = ("moecheck", "torch", "transformers", "compressed-tensors", "lm-eval", "rouge-score")


def describe_environment() -> dict[str, Any]:
    return {
        "libraries": {"python": platform.python_version(), **{name: _version(name) for name in LIBRARIES}},
        "hardware": {"system": platform.system(), "machine": platform.machine(), "cores": os.cpu_count()},
        "git_commit": _commit(),
    }


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None


def _commit() -> str | None:
    try:
        return subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
