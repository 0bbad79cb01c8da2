"""A rank's process: the leader takes commands from the proxy and announces them, and every rank carries them out."""

import os
import sys
import threading
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

from moecheck.config.target import Target
from moecheck.engines.transformers.devices import choose_devices
from moecheck.engines.transformers.ranks import group
from moecheck.engines.transformers.ranks.engine import RankEngine
from moecheck.engines.transformers.ranks.processes import Command
from moecheck.engines.transformers.source import ModelSource
from moecheck.errors import KernelError, NoVerdict, UsageError, describe, report_bug


def serve(target: Target, proxy: Connection | None) -> None:
    device = choose_devices(target.device)[0]
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if device.type == "cuda" else device
    group.join(device)
    target = target.model_copy(update={"device": str(device)})
    engine, leads = RankEngine(target, ModelSource(target)), proxy if group.is_leader() else None
    streams: dict[int, Generator] = {}
    while command := group.announce(leads and leads.recv()):
        try:
            answer = _carry_out(command, engine, streams)
        except group.SharedKernelError as error:
            answer = error
        if leads:
            leads.send(answer)
    dist.destroy_process_group()


def explain(error: Exception) -> Exception:
    if isinstance(error, UsageError | NoVerdict | KernelError):
        return error
    is_lost = isinstance(error, dist.DistError) or "gloo" in str(error)
    reason = f"lost the others ({describe(error).splitlines()[0]})." if is_lost else f"failed. {report_bug(error)}"
    return NoVerdict(f"Rank {os.environ['RANK']} {reason}")


def _carry_out(command: Command, engine: RankEngine, streams: dict[int, Generator]) -> Any:
    for handle in command.ended:
        if handle in streams:
            streams.pop(handle).close()
    if command.stream is None:
        return getattr(engine, command.method)(*command.arguments)
    if command.stream not in streams:
        streams[command.stream] = _stream(getattr(engine, command.method)(*command.arguments))
    return next(streams[command.stream], [])


def _stream(result: Iterator | AbstractContextManager) -> Generator:
    """Each item comes in a list, and an empty list is the end. A context is a stream of one item."""
    if isinstance(result, AbstractContextManager):
        with result as value:
            yield [value]
    else:
        yield from ([item] for item in result)


def _end_with_proxy() -> None:
    """Standard input closes when the proxy's process ends, even by SIGKILL."""
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    watcher = threading.Thread(target=_end_with_proxy, daemon=True)
    watcher.start()
    proxy = Connection(int(sys.argv[1]))
    try:
        serve(proxy.recv(), proxy)
    except Exception as error:
        with suppress(OSError):
            proxy.send(explain(error))
        watcher.join()  # to leave now would make the other ranks report errors of their own


if __name__ == "__main__":
    main()
