"""The formats of an SGLang layer's weights and activations. SGLang does not state them, so they go by its classes."""

import re
from typing import Any

import torch

from .model import Unsupported

Formats = tuple[str | None, str | None]  # None: not quantized

# By a layer's method or scheme, and its runner. The first match holds.
BY_KERNEL: dict[str, Formats] = {
    "Unquantized": (None, None),
    "W4AFP8": ("int4", "fp8"),
    "NvFp4.*marlin|W4A16NvFp4": ("nvfp4", None),
    "NvFp4": ("nvfp4", "nvfp4"),
    "Mxfp4.*(marlin|triton)": ("mxfp4", None),
    "Mxfp4.*deep_gemm": ("mxfp4", "fp8"),
    "MxInt4": ("int4", None),
    "WNA16|AWQ|GPTQ": ("int4 or int8", None),
    "Fp8.*marlin": ("fp8", None),
    "^(ModelOpt|W8A8)?Fp8MoE|W8A8Fp8": ("fp8", "fp8"),
    "(W8A8|Block)Int8": ("int8", "int8"),
}
# The others are called as Humming calls them.
HUMMING_DTYPES = {"float8e4m3": "fp8", "float4e2m1": "fp4", "uint4": "int4", "uint8": "int8"}
HOPPER, BLACKWELL_RTX = 9, 12  # compute capabilities


def formats_of(kernel: str, method: Any, experts: Any) -> Formats:
    if kernel.endswith(" on humming"):
        return _of_humming(experts.humming_metas["w13"])
    if kernel.endswith(" on flashinfer_mxfp4") and "Mxfp4" in kernel:
        return "mxfp4", _flashinfer_mxfp4_activations()
    if getattr(method, "use_mxfp8", False):
        return "mxfp8", None if "marlin" in kernel else "mxfp8"
    for pattern, formats in BY_KERNEL.items():
        if re.search(pattern, kernel, re.IGNORECASE):
            return formats
    raise Unsupported(f"runs its experts with {kernel}, whose formats are not known here")


def _of_humming(meta: Any) -> Formats:
    def name(dtype: Any) -> str | None:
        return None if dtype.num_bits >= 16 else HUMMING_DTYPES.get(dtype.to_str(), dtype.to_str())

    weights = name(meta.b_dtype)
    if weights == "fp4":
        weights = "mxfp4" if meta.bs_dtype.to_str() == "float8e8m0" else "nvfp4"
    return weights, name(meta.a_dtype)


def _flashinfer_mxfp4_activations() -> str | None:
    """Each generation of GPUs has a kernel of its own."""
    from sglang.srt.runtime_context import get_exec

    precision = get_exec().moe.flashinfer_mxfp4_moe_precision
    generation = torch.cuda.get_device_capability()[0]
    if generation == HOPPER:
        return "fp8" if precision == "fp8" else None
    if generation != BLACKWELL_RTX and precision == "bf16":
        return None
    return "mxfp8"
