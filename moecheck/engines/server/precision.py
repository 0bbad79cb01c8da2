"""The formats of a server's weights, activations and KV cache: what it says, or else what its checkpoint does."""

from dataclasses import dataclass

from moecheck.engines.server.facts import Facts
from moecheck.formats.names import StoredFormat, format_name

# What vLLM calls a quantization that it was given by a table of its own, and not by name.
UNNAMED = "online"
# A server that quantizes weights to these formats as it loads them quantizes activations too.
ONLINE_ACTIVATIONS = {"fp8": "fp8", "fp8-block": "fp8", "fp8_per_channel": "fp8", "w8a8_fp8": "fp8", "mxfp8": "mxfp8"}


@dataclass(frozen=True)
class Formats:
    """None: not quantized."""

    weights: str | None
    activations: str | None
    kv_cache: str | None


def formats_that_ran(asked: str, facts: Facts, stored: StoredFormat) -> Formats:
    weights = _weights(asked, facts, stored)
    activations = facts.activations or facts.presumed_activations or stored.activations
    if not activations and stored.quant == "none":
        activations = ONLINE_ACTIVATIONS.get(weights or "none")
    kv_cache = stored.kv_cache if facts.kv_cache in (None, "auto") else facts.kv_cache
    return Formats(weights, format_name(activations), format_name(kv_cache))


def is_quant(asked: str, facts: Facts, stored: StoredFormat) -> bool:
    """Whether `asked` names what ran. A server may refine a method's name, as fp8 to fp8_per_tensor."""
    names = [name for name in (stored.quant, stored.method, facts.quant) if name and format_name(name)]
    if asked == "none":
        return not names
    names += facts.expert_formats
    names += [format_name(name) or name for name in names]
    return any(_method(name).startswith(_method(asked)) for name in names)


def _weights(asked: str, facts: Facts, stored: StoredFormat) -> str | None:
    """A checkpoint's format has the same name on every engine, unless the server was told to convert it."""
    seen = [name for name in map(format_name, facts.expert_formats) if name not in (None, "unstated")]
    if stored.quant != "none":
        is_converted = set(seen) == {asked} and not stored.quant.startswith(asked)
        return asked if is_converted else stored.quant
    if facts.quant == UNNAMED and seen:
        return seen[0]
    return format_name(facts.quant or asked)


def _method(name: str) -> str:
    """awq, auto_awq and awq_marlin are one method. With the closing _, a prefix is whole words."""
    return name.lower().replace("-", "_").removeprefix("auto_").removesuffix("_marlin") + "_"
