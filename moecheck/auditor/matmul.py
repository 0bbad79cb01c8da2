"""Keeping the oracle's products in fp32, whatever a kernel has set for its process."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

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
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, setting in zip(backends, settings, strict=True):
            backend.fp32_precision = setting
