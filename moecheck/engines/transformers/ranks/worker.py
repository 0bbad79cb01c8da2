"""A rank's process: the leader takes commands from the proxy and announces them, and every rank carries them out."""

import os
import threading
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

from moecheck.config.target import Target
from moecheck.engines.transformers.devices import choose_devices
from moecheck.engines.transformers.ranks import group
from moecheck.engines.transformers.ranks.engine import RankEngine
from moecheck.engines.transformers.source import ModelSource
from moecheck.errors import KernelError, NoVerdict, UsageError, describe, report_bug
from moecheck.store.loaded_code import LoadedCode


@dataclass(frozen=True)
class Command:
    method: str  # of the engine
    arguments: tuple
    stream: int | None  # if so, asks for that stream's next item
    ended: list[int]  # streams to close first


def serve(target: Target, proxy: Connection) -> None:
    device = choose_devices(target.device)[0]
    if device.type != "cpu":
        device = torch.device(device.type, int(os.environ["LOCAL_RANK"]))
    group.join(device)
    target = target.model_copy(update={"device": str(device)})
    loaded = LoadedCode()
    engine, leads = RankEngine(target, ModelSource(target)), proxy if group.is_leader() else None
    streams: dict[int, Generator] = {}
    while command := group.announce(leads and leads.recv()):
        try:
            answer = _carry_out(command, engine, streams)
        except group.SharedKernelError as error:
            answer = error
        if leads:
            leads.send((answer, loaded.new_files()))
    dist.destroy_process_group()


def explain(error: Exception) -> Exception:
    if isinstance(error, UsageError | NoVerdict | KernelError):
        return error
    rank = f"Rank {os.environ['RANK']}"
    if isinstance(error, dist.DistError) or "gloo" in str(error):
        return group.LostRank(f"{rank} lost the others ({describe(error).splitlines()[0]}).")
    return NoVerdict(f"{rank} failed. {report_bug(error)}")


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


def main(target: Target, proxy: Connection) -> None:
    try:
        serve(target, proxy)
        proxy.send((None, set()))  # so that its exit is no crash
    except Exception as error:
        with suppress(OSError):
            proxy.send((explain(error), set()))
        threading.Event().wait()  # to leave now would make the other ranks report errors of their own
