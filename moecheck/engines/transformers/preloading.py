"""Weights that are loaded once and taken by forked children, whose changes copy-on-write keeps apart."""

import os
from typing import Any

import torch

from moecheck.config.target import Target
from moecheck.engines.transformers.devices import choose_devices
from moecheck.engines.transformers.source import ModelSource

_held: dict[tuple, tuple[int, Any]] = {}  # at most one model, with the process that loaded it


def preload(target: Target) -> None:
    """Does nothing on a GPU, with ranks, or for a quantized checkpoint, whose loading is part of what is checked."""
    if target.tp > 1 or target.ep > 1 or choose_devices(target.device)[0].type != "cpu":
        return
    source = ModelSource(target)
    if source.is_quantized or not source.has_transformers_loader or _key(source) in _held:
        return
    _held.clear()
    # A child hangs on the OpenMP pool of its parent, whose threads it does not inherit. One thread starts no pool.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        _held[_key(source)] = os.getpid(), source.load()
    finally:
        torch.set_num_threads(threads)


def take_preloaded(source: ModelSource) -> Any:
    """None in the process that loaded it: its later children must find it unchanged."""
    owner, model = _held.get(_key(source), (os.getpid(), None))
    if owner == os.getpid():
        return None
    _held.clear()
    return model


def _key(source: ModelSource) -> tuple:
    return source.folder.resolve(), source.dtype, source.device.type
