"""What ran, by TensorRT-LLM's log."""

import re

from moecheck.engines.server.facts import Facts
from moecheck.engines.server.log import first_value, last_value

FIRST_LINE = "TensorRT LLM version:"
KEYWORDS = ("LLM Args:", "tensor_parallel_size=", "MoE")
BUILT = re.compile(r"MoE layers run (?P<kernel>\w+).*?\(moe_backend (?:(?P<backend>[A-Z0-9_]+)|no backend family)\)")
FALLBACK = re.compile(
    r"MoE backend \S+ cannot serve this layer(?: \[layer_idx=(?P<layer>\d+)\])?"
    r".*; running (?P<kernel>\w+) instead"
)
OLDER_FALLBACK = re.compile(r"^.*(?:Using (\w+)FusedMoE instead|[Ff]alling back to (\w+)FusedMoE).*", re.MULTILINE)


def read(log: str, facts: Facts, layer_count: int | None) -> None:
    _read_arguments(last_value(r"LLM Args:\n(.*)", log) or "", facts)
    built = list(BUILT.finditer(log))
    # A drafter is built after the main model, and may have a backend of its own.
    for line in built[:1] if facts.speculative else built:
        if line["backend"]:
            facts.backends.append(line["backend"])
        else:
            facts.backend_doubt = f"MoE layers ran {line['kernel']}, which TensorRT-LLM counts under no backend."
        facts.lines.append(line[0])
    backend_of = {line["kernel"]: line["backend"] for line in built if line["backend"]}
    for line in FALLBACK.finditer(log):
        if not _is_drafters(line, facts, layer_count):
            facts.backends.append(backend_of.get(line["kernel"], "CUTLASS"))  # the only family that it falls back to
            facts.lines.append(line[0])
    for line in OLDER_FALLBACK.finditer(log):
        facts.backends.append((line[1] or line[2]).upper())
        facts.lines.append(line[0])


def _read_arguments(arguments: str, facts: Facts) -> None:
    facts.backend_setting = last_value(r"moe_config=MoeConfig\(backend='(\w+)'", arguments)
    facts.dtype = last_value(r"(?<![,(])(?:^| )dtype='(b?float\d+)'", arguments)
    facts.kv_cache = first_value(r"KvCacheConfig\(.*?\bdtype='(\w+)'", arguments) or facts.kv_cache
    facts.speculative = last_value(r"speculative_config=(\w+)DecodingConfig", arguments) or facts.speculative
    if ranks := last_value(r"\btensor_parallel_size=(\d+)", arguments):
        facts.tp = int(ranks)
    if ranks := last_value(r"\bmoe_expert_parallel_size=(\d+)", arguments):
        facts.ep = int(ranks)


def _is_drafters(fallback: re.Match[str], facts: Facts, layer_count: int | None) -> bool:
    """MTP layers are numbered on from the main model's."""
    if not (facts.speculative and layer_count and fallback["layer"]):
        return False
    return int(fallback["layer"]) >= layer_count
