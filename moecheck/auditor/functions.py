"""Two functions that routers, experts and blocks share."""

from torch import Tensor


def rms_normed(rows: Tensor, eps: float) -> Tensor:
    rows = rows.float()
    return rows * (rows.square().mean(dim=1, keepdim=True) + eps).rsqrt()


def soft_capped(values: Tensor, cap: float | None) -> Tensor:
    return cap * (values / cap).tanh() if cap else values
