"""Servers that share one GPU, each started by a program whose name has its release, as `vllm36` or `sglang1`."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.managers import SyncManager

from moecheck.config.target import ServerSettings

VLLM_ARGS = "--max-model-len 4096 --max-num-batched-tokens 8192"
VLLM_SHARING = "--kv-cache-memory-bytes 1000000000 --gpu-memory-utilization 0.04"
# Kernels that need no library beyond Triton, for all but the experts.
SGLANG_ARGS = "--attention-backend triton --sampling-backend pytorch --grammar-backend none"
SGLANG_SHARING = "--max-total-tokens 16384 --cuda-graph-max-bs-decode 8 --mem-fraction-static 0.9"
BY_PROGRAM = {
    "vllm36": "--no-enable-flashinfer-autotune",  # it takes most of a minute, and times kernels beside other servers
    "sglang": "--disable-prefill-cuda-graph",  # 0.5.17 cannot capture them with Triton's attention
}


def engine_of(program: str) -> str:
    return "sglang" if program.startswith("sglang") else "vllm"


def find_installed(programs: Mapping[str, str]) -> tuple[list[str], dict[str, dict]]:
    """From each set-up's program: the set-ups that can run here, and for each a result that stands until it has run."""
    installed = [name for name, program in programs.items() if shutil.which(program)]
    return installed, {name: {"error": f"{program} is not on PATH"} for name, program in programs.items()}


def server_settings(program: str, more_args: str = "", is_alone: bool = False) -> ServerSettings:
    always, sharing = (SGLANG_ARGS, SGLANG_SHARING) if engine_of(program) == "sglang" else (VLLM_ARGS, VLLM_SHARING)
    args = f"{always} {'' if is_alone else sharing} {BY_PROGRAM.get(program, '')} {more_args}"
    return ServerSettings(command=[program, "serve"], args=args.split(), start_timeout=600)


class Turns:
    """For work in several processes. Ranks that share a GPU spin while they wait, which slows all other work."""

    def __init__(self, manager: SyncManager, processes: int) -> None:
        self._gate, self._places, self._processes = manager.Lock(), manager.Semaphore(processes), processes

    @contextmanager
    def beside_others(self) -> Iterator[None]:
        with self._gate:
            self._places.acquire()
        try:
            yield
        finally:
            self._places.release()

    @contextmanager
    def before_others(self) -> Iterator[None]:
        """What has begun goes on, and nothing else begins."""
        with self._gate:
            yield

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._gate:
            for _ in range(self._processes):
                self._places.acquire()
            try:
                yield
            finally:
                for _ in range(self._processes):
                    self._places.release()
