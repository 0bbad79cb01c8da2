"""Cells spread over a Ray cluster."""

import os
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import chdir, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from moecheck.errors import NoVerdict, UsageError, describe
from moecheck.nightly.cells import Cell
from moecheck.nightly.isolation import Work, run_isolated, with_commit
from moecheck.nightly.parcels import Parcel, pack, ready_to_send, under, unpack
from moecheck.nightly.summary import without_verdict
from moecheck.nightly.work import Outcome
from moecheck.reports.history.kinds import CANNOT_RUN, CRASHED
from moecheck.store.environment import COMMIT_VARIABLE, describe_environment
from moecheck.supervision.scratch import scratch_folder

try:
    import ray
except ImportError as error:
    raise NoVerdict("--ray needs Ray. Install moecheck with its `ray` extra, here and on the cluster.") from error


@contextmanager
def connected(address: str) -> Iterator[None]:
    if address == "local":  # Ray would start a cluster that listens on the network, which is for its owner to decide
        raise UsageError("--ray joins a running cluster. Start one with `ray start --head`, and pass --ray auto.")
    try:
        ray.init(address, logging_level="warning")
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise NoVerdict(f"Cannot reach the Ray cluster ({describe(error).splitlines()[0]}). Check --ray.") from error
    try:
        yield
    finally:
        ray.shutdown()  # which also ends the cells that are still running


def run_on_ray(work: Work, cells: Sequence[Cell]) -> Generator[tuple[Cell, Outcome]]:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    parcel = cache(lambda path: ray.put(pack(path)))
    environment = describe_environment()
    running, too_large = {}, []
    for cell in cells:
        gpus, cpus = needs(cell, any(node.get("GPU") for node in nodes))
        if any(node.get("GPU", 0) >= gpus and node.get("CPU", 0) >= cpus for node in nodes):
            task = ray.remote(num_gpus=gpus, num_cpus=cpus, max_retries=0, max_calls=1)(_on_worker)
            sent, paths = ready_to_send(cell)
            running[task.remote(work, sent, Path.cwd(), environment["git_commit"], *map(parcel, paths))] = cell
        else:  # Ray would wait for ever
            too_large.append((cell, f"It needs {gpus} GPUs and {cpus} CPUs on one node, and no node has them."))
    for cell, reason in too_large:
        yield cell, with_commit(Outcome(without_verdict(125, CANNOT_RUN, reason)), environment)
    while running:
        (done,), _ = ray.wait(list(running))
        yield running.pop(done), with_commit(_outcome(done), environment)


def needs(cell: Cell, cluster_has_gpus: bool) -> tuple[int, int]:
    """GPUs and CPUs."""
    target, allowance = cell.recipe.target, cell.allowance
    ranks = 1 if target.url else max(target.tp, target.ep)
    on_gpu = not target.url and (cluster_has_gpus if target.device in (None, "auto") else target.device != "cpu")
    gpus = ranks if on_gpu else 0
    return gpus if allowance.gpus is None else allowance.gpus, allowance.cpus or ranks


def _on_worker(work: Work, cell: Cell, folder: Path, commit: str | None, *parcels: Parcel) -> Outcome:
    if commit:
        os.environ[COMMIT_VARIABLE] = commit
    with scratch_folder("parcels") as root:
        start = under(root, folder)
        start.mkdir(parents=True, exist_ok=True)
        cell = unpack(cell, list(parcels), root)
        sys.path.insert(0, str(start))  # ahead of a stale copy that the node may have at the sender's own path
        with chdir(start):
            return run_isolated(work, cell, fork=False)  # a worker is full of threads


def _outcome(done: Any) -> Outcome:
    try:
        return ray.get(done)
    except ray.exceptions.RayError as error:
        cause = describe(getattr(error, "cause", None) or error).splitlines()[0]
        return Outcome(without_verdict(125, CRASHED, f"Its Ray worker gave no result ({cause})."))
