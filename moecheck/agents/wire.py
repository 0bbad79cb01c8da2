"""A message is one line of JSON, and then the raw bytes of each tensor that the line lists."""

import json
import math
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

PROTOCOL = 2
DTYPES = {
    name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "int64", "int32", "uint32", "int16")
}
MAX_LINE_BYTES = 2**24

Tensors = dict[str, Tensor]


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket, self._reader = connection, connection.makefile("rb")

    def send(self, fields: Mapping[str, Any], tensors: Tensors) -> None:
        listed = {name: [dtype_name(tensor.dtype), list(tensor.shape)] for name, tensor in tensors.items()}
        self.socket.sendall(json.dumps({**fields, "tensors": listed}).encode() + b"\n")
        for tensor in tensors.values():
            staged = _staging(tensor.shape, tensor.dtype, tensor.device)
            self.socket.sendall(_bytes_of(staged.copy_(tensor)))

    def receive(self, device: torch.device) -> tuple[dict[str, Any], Tensors]:
        """Raises EOFError if the other side has gone."""
        if not (line := self._reader.readline(MAX_LINE_BYTES)):
            raise EOFError
        fields, tensors = json.loads(line), {}
        for name, (dtype, shape) in fields.pop("tensors").items():
            staged = _staging(shape, DTYPES[dtype], device)
            if self._reader.readinto(_bytes_of(staged)) != math.prod(shape) * staged.itemsize:
                raise EOFError
            tensors[name] = staged.to(device)
        return fields, tensors

    def close(self) -> None:
        self._reader.close()
        self.socket.close()


def listen(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen()
    return listener


def connect(path: Path, timeout: float | None = None) -> socket.socket | None:
    """None: no one listens there, as when it is left from an earlier server."""
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(timeout)
    try:
        connection.connect(str(path))
    except OSError:
        connection.close()
        return None
    return connection


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


def _staging(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type != "cpu")


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
