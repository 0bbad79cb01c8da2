"""vLLM has three names for a backend: the flag's, its log's, and the kernel's class."""

import re

# The start of a class's name, and the log's name for its backend. The first that matches holds.
BACKEND_OF_CLASS = {
    r"\w*Emulation": "EMULATION",
    r"\w*Flydsl": "FLYDSL",
    "TritonOrDeepGemm|DeepGemm": "DEEPGEMM",
    "BatchedDeepGemm": "BATCHED_DEEPGEMM",
    "TritonOrCutlass|Cutlass": "VLLM_CUTLASS",
    "Triton|OAITriton|Mxfp8NativeTriton": "TRITON",
    "BatchedTriton": "BATCHED_TRITON",
    "UnfusedOAITriton": "TRITON_UNFUSED",
    "TrtLlm": "FLASHINFER_TRTLLM",
    "FlashInferExperts": "FLASHINFER_CUTLASS",
    "FlashInferCuteDSL": "FLASHINFER_CUTEDSL",
    "FlashInferB12x": "FLASHINFER_B12X",
    "FlashInferMoeEp": "FLASHINFER_MOE_EP",
    "B12x": "B12X",
    "(Batched|Deferring)?Marlin": "MARLIN",
    "(Batched)?Humming": "HUMMING",
    "AiterW4A16": "AITER_TRITON_MXFP4_BF16",
    "AiterW4A4": "AITER_TRITON_MXFP4_MXFP4",
    "AiterTritonMxfp8": "AITER_TRITON_MXFP8_MXFP8",
    "Aiter": "AITER",
    "Rdna3Int4Int8": "RDNA3_INT4_INT8",
    "Rdna3": "RDNA3",
    "HPC": "HPC",
    "MoonEP": "MOONEP",
    "XPU": "XPU",
    "(X86|Arm|Power|Zen)?CPU|Zentorch": "CPU",
}
# Words that the log adds to a backend's name for one of its variants.
VARIANTS = {"vllm", "rocm", "batched", "mxfp4", "mxfp8", "bf16", "fp8", "int4", "w8a8"}


def backend_of_class(name: str) -> str | None:
    """None for a class of a plugin, of one model, or of a newer vLLM."""
    return next((backend for pattern, backend in BACKEND_OF_CLASS.items() if re.match(pattern, name)), None)


def is_backend(asked: str, seen: str) -> bool:
    wanted = [word for word in re.split("[_-]", asked.lower()) if word not in ("mega", "afp8")]
    if seen == "FLASHINFER_MOE_EP":  # one class serves all of these
        return wanted[:3] == ["flashinfer", "moe", "ep"]
    ignored = VARIANTS - set(wanted)
    if wanted == ["aiter"]:
        ignored.add("triton")
    return "".join(wanted) == "".join(word for word in re.split("[ _]", seen.lower()) if word not in ignored)
