"""Where a snapshot was made: library versions, hardware and the commit of the working directory."""

import os
import platform
import subprocess
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

COMMIT_VARIABLE = "MOECHECK_COMMIT"  # for code under test that lies in another repository, or on another machine
LIBRARIES = (
    *("moecheck", "torch", "transformers", "tokenizers", "compressed-tensors", "lm-eval", "rouge-score", "numpy"),
    *("triton", "kernels", "deep-gemm", "flashinfer-python", "sgl-kernel", "vllm", "sglang", "tensorrt-llm"),
)


def describe_environment() -> dict[str, Any]:
    installed = {name: found for name in LIBRARIES if (found := _version(name))}
    return {
        "libraries": {"python": platform.python_version(), **installed},
        "hardware": {"system": platform.system(), "machine": platform.machine(), "cores": os.cpu_count()},
        "git_commit": os.environ.get(COMMIT_VARIABLE) or _commit(),
    }


@cache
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
