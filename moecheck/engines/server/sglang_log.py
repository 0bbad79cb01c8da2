"""What ran, by SGLang's log. It names no backend, so that is read from each format's own lines."""

import re

from moecheck.engines.server.facts import Facts
from moecheck.engines.server.log import first_value
from moecheck.formats.names import StoredFormat, format_name

FIRST_LINE = "server_args="
LOADED = "Load weight end."
KEYWORDS = (LOADED, "KV Cache", "MoE", "triton", "Activation quantization")
# Lines from the loading of quantized experts, which run there whatever --moe-runner-backend says.
QUANTIZED_RUN_ON = {
    "marlin": "Using CompressedTensors(?:WNA16Marlin|W4A16Nvfp4)MoE|MoE .*weight-only via FP4 Marlin",
    "triton": r"Using CompressedTensorsWNA16TritonMoE|has no \w+ path; using triton|using the triton runner",
    "deep_gemm": "Using CompressedTensorsWNA16DeepGemmMoE",
    "cutlass": "Using CompressedTensorsW4AFP8MoE",
}
NVFP4_W4A4 = "Using CompressedTensorsW4A4Nvfp4MoE"
UNQUANTIZED_FALL_BACK = "using (?:the )?triton MoE runner"
# Only the Triton kernel looks for such a file, whose name has the format of quantized experts.
TRITON_RAN = "[Uu]sing (?:default )?MoE kernel config|use MoE kernel config from"
QUANTIZED_CONFIG = re.compile(r"dtype=(?:fp|int)\d")


def read(log: str, facts: Facts, stored: StoredFormat) -> None:
    _read_precision(log, facts)
    # A draft model loads second, and may use another backend than the main model does.
    has_draft_model = facts.speculative not in (None, "NGRAM")
    loading = log.partition(LOADED)[0] if has_draft_model else log
    _read_quantized_experts(loading, facts, stored)
    triton = _lines(UNQUANTIZED_FALL_BACK, loading)
    if not has_draft_model:
        triton += _lines(TRITON_RAN, log)
    if stored.quant != "none" or format_name(facts.quant):
        triton = _of_quantized_experts(triton, facts)
    _record("triton", triton, facts)


def is_backend(asked: str, seen: str) -> bool:
    """LoRA's and the experimental runners wrap a backend."""
    return seen.lower() in (asked.lower(), re.sub("^(?:lora|experimental_sgl)_", "", asked.lower()))


def _read_precision(log: str, facts: Facts) -> None:
    if loaded := first_value(r"Load weight end\. (elapsed=.*)", log):
        facts.quant = facts.quant or first_value(r"\bquant=([\w-]+)", loaded) or "none"
    cache = first_value(r"KV Cache (?:is allocated|VA upper bound)\. dtype: torch\.(\w+)", log)
    if cache and facts.kv_cache == "auto":
        facts.kv_cache = cache
        if format_name(cache) is None:
            facts.dtype = facts.dtype or cache
    if "Activation quantization is ignored" in log:
        facts.presumed_activations = "none"


def _read_quantized_experts(log: str, facts: Facts, stored: StoredFormat) -> None:
    for backend, pattern in QUANTIZED_RUN_ON.items():
        _record(backend, _lines(pattern, log), facts)
    for line in re.finditer(r"ModelOpt NVFP4 MoE: auto uses (\w+)", log):
        _record(line[1], [line[0]], facts)
    setting = facts.backend_setting or "auto"
    if setting != "auto":
        is_trtllm = setting in ("flashinfer_trtllm", "experimental_sgl_trtllm")
        _record(setting if is_trtllm else "flashinfer_cutlass", _lines(NVFP4_W4A4, log), facts)
    if _is_silently_on_marlin(log, facts, stored):
        facts.backend_setting = "marlin"
        facts.notes.append("SGLang 1.0 gives compressed-tensors MXFP4 experts to Marlin, and does not log it.")


def _is_silently_on_marlin(log: str, facts: Facts, stored: StoredFormat) -> bool:
    """No line says so, and so it is taken to hold only for the release whose source shows it."""
    if (stored.method, stored.quant, facts.device) != ("compressed-tensors", "mxfp4", "cuda"):
        return False
    return bool(facts.quant) and str(facts.version).startswith("1.0.") and "Using Mxfp4MoEMethod" not in log


def _of_quantized_experts(lines: list[str], facts: Facts) -> list[str]:
    """A layer that the checkpoint leaves unquantized takes Triton under most backends, and that is no fallback."""
    if any("Deterministic" in line for line in lines):
        if facts.backend_setting == "triton":
            return lines
        facts.backend_doubt = "Some MoE layers ran on Triton, and in deterministic mode the log does not say which."
    elif not all(map(QUANTIZED_CONFIG.search, lines)):
        facts.notes.append("Some MoE layers are not quantized, and ran on triton.")
    return list(filter(QUANTIZED_CONFIG.search, lines))


def _lines(pattern: str, log: str) -> list[str]:
    """Without their time and rank."""
    return [re.sub(r"^\[.*?\] ", "", line) for line in log.splitlines() if re.search(pattern, line)]


def _record(backend: str, lines: list[str], facts: Facts) -> None:
    if lines:
        facts.backends.append(backend)
        facts.lines += lines
