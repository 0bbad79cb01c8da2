"""Keeping the oracle's products in fp32, whatever a kernel has set for its process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch


@contextmanager
def full_precision() -> Iterator[None]:
    """Turns off TF32, bf16 products and autocast, and gives the kernel its own settings back afterwards."""
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    settings, overall = [backend.fp32_precision for backend in backends], "highest"
    with suppress(RuntimeError):  # torch will not say once a single backend's setting has been changed
        overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with _without_autocast():
            yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, setting in zip(backends, settings, strict=True):
            backend.fp32_precision = setting


@contextmanager
def _without_autocast() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.autocast("cpu", enabled=False))
        accelerator = torch.accelerator.current_accelerator()
        # A plugin's device need not support autocast, and then refuses even to turn it off.
        if accelerator and torch.is_autocast_enabled(accelerator.type):
            stack.enter_context(torch.autocast(accelerator.type, enabled=False))
        yield
