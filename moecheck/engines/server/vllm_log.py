"""What ran, by vLLM's log: from a table of layers since 0.35, and from single lines before."""

import re
from dataclasses import dataclass

from moecheck.engines.server.facts import Facts
from moecheck.engines.server.log import first_value, last_value
from moecheck.engines.server.vllm_backends import backend_of_class
from moecheck.errors import UsageError
from moecheck.formats.names import format_name

FIRST_LINE = "non-default args"
KEYWORDS = (FIRST_LINE, "Initializing a V1", "[EP Rank", "Backends selected", " | ", " MoE", "Weight-only FP4")
TABLE_LINE = re.compile(
    r"Backends selected for (?P<model>.+):$"
    r"|\b(?P<kind>attention|linear|moe) +\| +\d+ \| (?P<kernel>\w+)(?: \[(?P<details>.*?)\])? +\| .*",
    re.MULTILINE,
)
FORMATS = "Unquantized|Fp8|NvFp4|Mxfp4|Mxfp8|W4A8 Int8|W4A8|Int8|WNA16"
BACKEND_LINE = re.compile(rf"Using '?([\w ]+?)'? ({FORMATS}|Humming) MoE (?:LoRA )?backend.*", re.IGNORECASE)
MXFP4_LINE = re.compile(r"Using (\w+) (?:\(.*\) )?for (?:AutoRound )?(MXFP4) MoE.*")
# The table gives no formats for unquantized experts, but also none for some kernels that take only quantized ones.
TAKES_UNQUANTIZED = re.compile(r"(Batched)?TritonExperts$|FlashInfer(CuteDSLSm90)?Experts$|TrtLlmBf16|XPUExperts$")
WEIGHT_ONLY_LINEAR = re.compile(r"unquantized|marlin|machete|exllama|conch|w[\dn]a16", re.IGNORECASE)


@dataclass(frozen=True)
class Row:
    kind: str
    kernel: str
    details: dict[str, str]  # w and a: the formats of weights and activations; or kv_cache
    line: str


@dataclass(frozen=True)
class Experts:
    """Some MoE layers, with the backend that they chose."""

    backend: str
    weights: str | None  # None: not stated
    line: str


def read(log: str, facts: Facts) -> None:
    _read_settings(log, facts)
    if rows := _table(log):
        _read_table(rows, facts)
    else:
        _read_lines(log, facts)


def _read_settings(log: str, facts: Facts) -> None:
    config = last_value(r"Initializing a V1 LLM engine.*", log) or ""
    version = first_value(r"engine \(v(\S+)\)", config)
    if version and version != facts.version:
        raise UsageError(f"The log is of vLLM {version}, and the server is {facts.version}. Check --server-log.")
    settings = dict(re.findall(r" (\w+)=(?:torch\.)?([\w.-]+),", config)[::-1])
    facts.dtype = settings.get("dtype") or last_value(rf"{FIRST_LINE}.*'dtype': '(b?float\d+)'", log)
    facts.speculative = last_value(r"SpeculativeConfig\(method='(\w+)'", config) or facts.speculative
    facts.quant, facts.kv_cache = settings.get("quantization"), settings.get("kv_cache_dtype")
    facts.device = settings.get("device_config")
    if slots := last_value(rf"{FIRST_LINE}.*'max_num_seqs': (\d+)", log):
        facts.slots = int(slots)
    if ranks := settings.get("tensor_parallel_size"):
        facts.tp = int(ranks)
    if ranks := last_value(r"\[EP Rank \d+/(\d+)\]", log):
        facts.ep = int(ranks)
    elif config and FIRST_LINE in log and "'enable_expert_parallel': True" not in log:
        facts.ep = 1


def _table(log: str) -> list[Row]:
    """The main model's rows, from every rank. A drafter's table comes later, under another heading."""
    rows, headings = [], []
    for line in TABLE_LINE.finditer(log):
        if line["model"]:
            headings.append(line["model"])
        elif headings and headings[-1] == headings[0]:
            details = dict(re.findall(r"(\w+)=(\w+)", line["details"] or ""))
            rows.append(Row(line["kind"], line["kernel"], details, " ".join(line[0].split())))
    return rows


def _read_table(rows: list[Row], facts: Facts) -> None:
    moe = [row for row in rows if row.kind == "moe"]
    _read_experts([Experts(backend_of_class(row.kernel) or row.kernel, _weights(row), row.line) for row in moe], facts)
    if unknown := [name for name in facts.backends if name in {row.kernel for row in moe}]:
        facts.backends = [name for name in facts.backends if name not in unknown]
        facts.backend_doubt = f"The experts ran on {', '.join(unknown)}, whose backend moecheck does not know."
    facts.activations = _activations(rows)
    if caches := [row.details["kv_cache"] for row in rows if "kv_cache" in row.details]:
        facts.kv_cache = caches[0]


def _read_lines(log: str, facts: Facts) -> None:
    experts = []
    for line in [*BACKEND_LINE.finditer(log), *MXFP4_LINE.finditer(log)]:
        name, weights = line[1], line[2].lower()
        backend = backend_of_class(name) if "Experts" in name else name
        if weights == "humming":
            experts.append(Experts("humming", None, line[0]))
        else:
            experts.append(Experts(backend or name, weights.replace("unquantized", "none"), line[0]))
    _read_experts(experts, facts)
    # Marlin prints this also where it was asked for, and the other layers may then run in FP4.
    if "Weight-only FP4" in log and "'moe_backend': 'marlin'" not in log:
        facts.presumed_activations = "none"


def _read_experts(experts: list[Experts], facts: Facts) -> None:
    """Layers that a checkpoint leaves unquantized, such as an MTP head, choose a backend of their own."""
    facts.lines += [some.line for some in experts]
    facts.expert_formats = [some.weights or "unstated" for some in experts]
    is_quantized = format_name(facts.quant) or any(format_name(some.weights) for some in experts)
    quantized = [some for some in experts if is_quantized and some.weights != "none"]
    facts.backends = [some.backend for some in quantized or experts]
    if quantized and (others := sorted({some.backend for some in experts if some.weights == "none"})):
        facts.notes.append(f"Some MoE layers are not quantized, and ran on {', '.join(others)}.")


def _weights(row: Row) -> str | None:
    if row.details:
        return row.details.get("w")
    return "none" if TAKES_UNQUANTIZED.match(row.kernel) or "unquantized" in row.kernel.lower() else None


def _activations(rows: list[Row]) -> str | None:
    """The experts' format. Where they keep 16 bits, the other layers' rounding still sets the run's noise."""
    moe = [row for row in rows if row.kind == "moe"]
    if quantized := [row.details["a"] for row in moe if row.details.get("a", "none") != "none"]:
        return quantized[0]
    if not moe or any(_weights(row) is None for row in moe):
        return None
    linear = [row.kernel for row in rows if row.kind == "linear" and not WEIGHT_ONLY_LINEAR.search(row.kernel)]
    if not linear:
        return "none"
    return first_value(r"(nvfp4|mxfp\d|fp8|int8)", " ".join(linear).lower())
