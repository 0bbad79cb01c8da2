"""Whether a target, its model and its backend fit together."""

from moecheck.config.target import ServerSettings, Target
from moecheck.engines.transformers.backends import LOW_PRECISION, Backend
from moecheck.engines.transformers.checkpoint import Checkpoint
from moecheck.engines.transformers.layers import MoeLayer, find_moe_layers
from moecheck.engines.transformers.quant import QUANTIZERS, Quantizer, find_quantizer
from moecheck.engines.transformers.source import ModelSource
from moecheck.errors import UsageError
from moecheck.formats.families import WAY_OUT


def refuse_server_settings(target: Target) -> None:
    given = {"--url": target.url, "--server-log": target.server_log, "target.server": target.server != ServerSettings()}
    if names := [name for name, value in given.items() if value]:
        raise UsageError(
            f"{names[0]} is for a server, and transformers runs in this process. Drop it, or add --engine."
        )


def require_moe_layers(source: ModelSource) -> list[MoeLayer]:
    model, layers = f"{source.name} ({source.config.model_type})", find_moe_layers(source.skeleton)
    if not layers:
        way_out = "Audit it with --engine vllm." if source.files.known_spec else "Give a Mixture-of-Experts model."
        raise UsageError(
            f"{model} has no MoE layer that uses transformers' experts interface: "
            f"it is dense, or its architecture is unsupported. {way_out}"
        )
    if len({layer.number for layer in layers}) < len(layers):
        raise UsageError(f"{model} has several sets of experts in one layer, which is unsupported.")
    return layers


def choose_format(quant: str, source: ModelSource) -> Quantizer | None:
    asked = find_quantizer(quant)
    if not source.is_quantized:
        return asked
    if (stored := QUANTIZERS.get(source.files.stored.quant)) is None:
        name = source.files.stored.quant
        raise UsageError(f"{source.name} has {name} weights, which are unsupported. {WAY_OUT}")
    if asked not in (None, stored):
        raise UsageError(f"{source.name} is stored in {stored.name}, and is not quantized again. Drop --quant.")
    return stored


def require_format(backend: Backend, quantizer: Quantizer | None, source: ModelSource) -> None:
    if backend.quant and (quantizer is None or quantizer.name not in backend.quant):
        formats, held = " or ".join(backend.quant), quantizer.name if quantizer else "unquantized"
        way_out = "Choose another --backend." if source.is_quantized else f"Pass --quant {formats}."
        raise UsageError(f"Backend '{backend.name}' takes {formats} weights, and these are {held}. {way_out}")


def require_routable(backend: Backend, target: Target, source: ModelSource, layers: list[MoeLayer]) -> None:
    """A kernel that takes logits must be told the routing function, and must see every token of a call."""
    if not backend.takes_logits:
        return
    way_out = "Give it ids and weights: remove `takes`."
    routers = [layer.described(source.files.spec, layer.around_experts(), source.dtype).router for layer in layers]
    if not all(layer.router for layer in layers) or not all(router and router.is_common for router in routers):
        raise UsageError(
            f"Backend '{backend.name}' takes logits, and this model's router is not a common one. {way_out}"
        )
    if max(target.tp, target.ep) > 1:
        raise UsageError(f"Backend '{backend.name}' takes logits, and ranks route before the experts. {way_out}")


def require_packable(backend: Backend, quantizer: Quantizer, checkpoint: Checkpoint, layer: MoeLayer) -> None:
    """A checkpoint can differ from the format of its name in ways that `experts.packed` does not tell a kernel."""
    for key, scheme in checkpoint.schemes(layer).items():
        if scheme is None:
            reason = "is not quantized"
        elif scheme.name != quantizer.name:
            reason = "is in another format"
        elif not scheme.symmetric and backend.name in LOW_PRECISION:
            reason = "has zero points"
        elif scheme.group and not quantizer.weight_format.block_columns:
            reason = "has several scales in a row"
        elif checkpoint.has_reordered_groups(key):
            reason = "has reordered groups"
        else:
            continue
        raise UsageError(f"Backend '{backend.name}' takes packed {quantizer.name}, but {key} {reason}. Choose another.")
