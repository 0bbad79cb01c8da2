"""Ranks on other nodes. The first rank opens a socket for each, and carries its bytes through the ranks' own store.

That is torch.distributed's, which every rank is connected to already. So no port is opened, and a node that lacks
the agent holds up no other.
"""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any

import torch.distributed as dist

from .wire import connect, listen

CHUNK_BYTES = 2**22  # the store refuses a value of 8 MiB
PATIENCE = timedelta(days=7)  # of one wait. The store logs each that runs out
SECONDS_FOR_THE_FIRST_RANK = 10
OPEN, DATA, END = b"o", b"d", b"e"


class Relay:
    def __init__(self, path: Path) -> None:
        """`path` is this rank's socket."""
        self._path, self._first_socket = path, ""
        self._is_known = threading.Event()
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        if self.rank > 0:
            _in_background(self._be_relayed)
            return
        self._first_socket = path.name
        self._is_known.set()
        for rank in range(1, ranks):
            _in_background(self._relay, rank)

    def replica_id(self) -> str:
        """The same on all ranks that work together, and on no others."""
        self._is_known.wait(SECONDS_FOR_THE_FIRST_RANK)
        return self._first_socket

    def _relay(self, rank: int) -> None:
        store = _store(rank)
        store.set("first socket", self._path.name)
        name = _take(store, "socket").decode()
        if local := connect(self._path.with_name(name)):
            local.close()
            store.set("is relayed", b"no")
            return
        store.set("is relayed", b"yes")
        listener = listen(self._path.with_name(f"{self._path.stem}-{rank}.sock"))
        requests, replies = Pipe(rank, "request"), Pipe(rank, "reply")
        while True:
            connection = listener.accept()[0]
            requests.put(OPEN)
            _carry(connection, requests, replies)

    def _be_relayed(self) -> None:
        store = _store(self.rank)
        store.set("socket", self._path.name)
        self._first_socket = _take(store, "first socket").decode()
        self._is_known.set()
        if _take(store, "is relayed") == b"no":
            return
        requests, replies = Pipe(self.rank, "request"), Pipe(self.rank, "reply")
        while requests.get() == OPEN and (connection := connect(self._path)):
            _carry(connection, replies, requests)


class Pipe:
    """Values in one direction, in order."""

    def __init__(self, rank: int, name: str) -> None:
        self._store = _store(rank)
        self._keys = (f"{name} {number}" for number in count())

    def put(self, value: bytes) -> None:
        self._store.set(next(self._keys), value)

    def get(self) -> bytes:
        return _take(self._store, next(self._keys))


def _carry(connection: socket.socket, outgoing: Pipe, incoming: Pipe) -> None:
    """Until both sides have closed."""
    sender = _in_background(_send, connection, outgoing)
    try:
        while (value := incoming.get()) != END:
            with suppress(OSError):
                connection.sendall(memoryview(value)[len(DATA) :])
    finally:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        sender.join()
        connection.close()


def _send(connection: socket.socket, outgoing: Pipe) -> None:
    with suppress(OSError):
        while data := connection.recv(CHUNK_BYTES):
            outgoing.put(DATA + data)
    outgoing.put(END)


def _store(rank: int) -> Any:
    """A connection of its own, since one that waits is of no use to the engine."""
    default: Any = dist.distributed_c10d._get_default_store()
    store = default.clone()
    store.set_timeout(PATIENCE)
    return dist.PrefixStore(f"moecheck/{rank}", store)


def _take(store: Any, key: str) -> bytes:
    while not store.check([key]):
        with suppress(dist.DistStoreError):
            store.wait([key], PATIENCE)
    value = store.get(key)
    store.delete_key(key)
    return value


def _in_background(work: Callable[..., None], *arguments: Any) -> threading.Thread:
    def quietly() -> None:
        with suppress(dist.DistError):  # the store goes when the server stops
            work(*arguments)

    thread = threading.Thread(target=quietly, daemon=True)
    thread.start()
    return thread
