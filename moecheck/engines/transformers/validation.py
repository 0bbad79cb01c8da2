"""Whether a target, its model and its backend fit together."""

from moecheck.config.target import ServerSettings, Target
from moecheck.engines.transformers.backends import Backend
from moecheck.engines.transformers.checkpoint import Checkpoint
from moecheck.engines.transformers.layers import MoeLayer, find_moe_layers
from moecheck.engines.transformers.quant import FORMATS, Format, find_format
from moecheck.engines.transformers.source import ModelSource
from moecheck.errors import UsageError


def refuse_server_settings(target: Target) -> None:
    given = {"--url": target.url, "--server-log": target.server_log, "target.server": target.server != ServerSettings()}
    for name in (name for name, value in given.items() if value):
        raise UsageError(f"{name} is for a server, and transformers runs in this process. Drop it, or add --engine.")


def require_moe_layers(source: ModelSource) -> list[MoeLayer]:
    model, layers = f"{source.name} ({source.config.model_type})", find_moe_layers(source.skeleton)
    if not layers:
        raise UsageError(
            f"{model} has no MoE layer that uses transformers' experts interface: "
            "it is dense, or its architecture is unsupported. Give a Mixture-of-Experts model."
        )
    if len({layer.number for layer in layers}) < len(layers):
        raise UsageError(f"{model} has several sets of experts in one layer, which is unsupported.")
    return layers


def choose_format(quant: str, source: ModelSource) -> Format | None:
    asked = find_format(quant)
    if not source.compression:
        return asked
    stored = FORMATS[source.compression.format.quant]
    if asked not in (None, stored):
        raise UsageError(f"{source.name} is stored in {stored.name}, and is not quantized again. Drop --quant.")
    return stored


def require_format(backend: Backend, form: Format | None, source: ModelSource) -> None:
    if backend.quant and (form is None or form.name not in backend.quant):
        formats = " or ".join(backend.quant)
        way_out = "Choose another --backend." if source.compression else f"Pass --quant {formats}."
        raise UsageError(
            f"Backend '{backend.name}' takes {formats} weights, and these are {form.name if form else 'unquantized'}. "
            + way_out
        )


def require_packable(backend: Backend, form: Format, checkpoint: Checkpoint, layer: MoeLayer) -> None:
    """A checkpoint can differ from the format of its name in ways that `experts.packed` does not tell a kernel."""
    for key in checkpoint.expert_keys(layer):
        stored, usual = checkpoint.stored.arguments(key), form.arguments
        if not stored or not checkpoint.stored.is_quantized(key):
            obstacle = "is not quantized"
        elif (stored.type, stored.num_bits) != (usual.type, usual.num_bits):
            obstacle = "is in another format"
        elif not stored.symmetric:
            obstacle = "has zero points"
        elif usual.strategy == "channel" and stored.strategy not in ("channel", "tensor"):
            obstacle = "has several scales in a row"
        else:
            continue
        raise UsageError(f"Backend '{backend.name}' takes packed {form.name}, but {key} {obstacle}. Choose another.")
