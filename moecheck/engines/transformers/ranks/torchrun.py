"""Under torchrun the other ranks are no children of rank 0, so word of a crash comes through torchrun's store."""

import json
import os
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from moecheck.errors import Crashed

PATIENCE = timedelta(seconds=5)


def post_crash(crash: Crashed) -> None:
    with suppress(RuntimeError):  # rank 0 then says only that it lost the others
        _store().set(_key(), json.dumps([str(crash), crash.layer, crash.tokens]))


def posted_crash() -> Crashed | None:
    try:
        store = _store()
        posted = store.get(_key())
        store.delete_key(_key())
    except RuntimeError:
        return None
    return Crashed(*json.loads(posted))


def _store() -> dist.TCPStore:
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=PATIENCE)


def _key() -> str:
    return f"moecheck/crash/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
