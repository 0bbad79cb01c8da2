"""Where a snapshot was made: library versions, hardware and the commit of the working directory."""

import os
import platform
import subprocess
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

COMMIT_VARIABLE = "MOECHECK_COMMIT"  # for code under test that lies in another repository, or on another machine
SOURCE_SUFFIXES = (".py", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".hip")
LIBRARIES = (
    *("moecheck", "torch", "transformers", "tokenizers", "compressed-tensors", "lm-eval", "rouge-score", "numpy"),
    *("triton", "kernels", "deep-gemm", "flashinfer-python", "sgl-kernel", "vllm", "sglang", "tensorrt-llm"),
)


def describe_environment() -> dict[str, Any]:
    installed = {name: found for name in LIBRARIES if (found := _version(name))}
    stated = os.environ.get(COMMIT_VARIABLE)
    commit = stated or _git("rev-parse", "HEAD").strip() or None
    return {
        "libraries": {"python": platform.python_version(), **installed},
        "hardware": {"system": platform.system(), "machine": platform.machine(), "cores": os.cpu_count()},
        "git_commit": commit,
        "git_uncommitted": bool(commit and not stated and _has_uncommitted_changes()),
    }


@cache
def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None


def _has_uncommitted_changes() -> bool:
    """Of untracked files only source counts, since runs and reports land in the working folder too."""
    changes = _git("--no-optional-locks", "status", "--porcelain", "-z", "--no-renames").split("\0")
    return any(change.endswith(SOURCE_SUFFIXES) or not change.startswith("??") for change in changes if change)


def _git(*arguments: str) -> str:
    try:
        return subprocess.run(["git", *arguments], capture_output=True, errors="replace", check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""
