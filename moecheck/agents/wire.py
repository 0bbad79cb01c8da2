"""A message is one line of JSON, and then the raw bytes of each tensor that the line lists."""

import json
import math
import socket
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

PROTOCOL = 1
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
            staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
            self.socket.sendall(_bytes_of(staged.copy_(tensor)))

    def receive(self, device: torch.device) -> tuple[dict[str, Any], Tensors]:
        """Raises EOFError if the other side has gone."""
        if not (line := self._reader.readline(MAX_LINE_BYTES)):
            raise EOFError
        fields, tensors = json.loads(line), {}
        for name, (dtype, shape) in fields.pop("tensors").items():
            staged = torch.empty(shape, dtype=DTYPES[dtype], device="cpu", pin_memory=device.type == "cuda")
            if self._reader.readinto(_bytes_of(staged)) != math.prod(shape) * staged.itemsize:
                raise EOFError
            tensors[name] = staged.to(device)
        return fields, tensors

    def close(self) -> None:
        self._reader.close()
        self.socket.close()


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
