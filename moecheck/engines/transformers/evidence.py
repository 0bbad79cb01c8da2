"""What ran, as the manifest and the verdict report it."""

from typing import Any

from moecheck.causes import Cause
from moecheck.engines.auditing import NONE_QUANTIZED, RANDOM_WEIGHTS
from moecheck.engines.transformers.delegation import GROUPED_MM_LOOP
from moecheck.engines.transformers.deployment import Deployment
from moecheck.engines.transformers.devices import device_name
from moecheck.store.ran import Mismatch, Ran


def describe(deployment: Deployment) -> Ran:
    target, notes = deployment.target.portable(), _caveats(deployment) if deployment.source.is_quantized else []
    if deployment.source.is_seeded:
        notes.append(RANDOM_WEIGHTS)
    return Ran(
        engine=target["engine"],
        model=target["model"],
        **_describe_model(deployment),
        **_describe_calls(deployment),
        **_describe_file(deployment),
        **_describe_precision(deployment),
        tp=1,
        ep=1,
        speculative=target["speculative"],
        mismatches=_unread_packed_weights(deployment) + _misloaded(deployment),
        notes=notes,
    )


def _caveats(deployment: Deployment) -> list[str]:
    """What a quantized checkpoint asks for, and this run simulates or does otherwise."""
    notes, stored, used = [], deployment.source.files.stored, deployment.backend.activations
    if deployment.loader == "moecheck" and deployment.target.backend and deployment.backend.is_transformers:
        why = "raises on this checkpoint" if deployment.has_loader_raised else "is not tried here"
        notes.append(f"transformers' loader {why}, so moecheck's own was used and transformers' is not checked.")
    audited = [layer for layer in deployment.skeleton if layer.number in deployment.due]
    if 0 < len(audited) < len(deployment.skeleton) and not any(map(deployment.checkpoint.is_quantized, audited)):
        notes.append(NONE_QUANTIZED)
    places = ["in the experts"] if deployment.simulates_experts else []
    if deployment.dense_inputs and deployment.dense_inputs.coarsest:
        places.append("in the dense layers")
    if places:
        notes.append(f"The checkpoint's quantized activations are simulated {' and '.join(places)}.")
    if stored.activations and stored.activations != (used and used.name):
        note = f"The checkpoint asks for {stored.activations} activations, which this backend does not use."
        notes.append(f"{note} Drop --backend to simulate them." if deployment.target.backend else note)
    if stored.kv_cache:
        notes.append(f"The checkpoint asks for a KV cache in {stored.kv_cache}, which this engine does not quantize.")
    return notes


def _describe_model(deployment: Deployment) -> dict[str, Any]:
    source, layers = deployment.source, deployment.skeleton
    used = {layer.device for layer in deployment.layers}
    name = device_name(source.device)
    return {
        "revision": source.revision,
        "architecture": source.config.model_type,
        "moe_layers": [layer.number for layer in layers],
        "experts": layers[0].expert_count,
        "hidden_size": layers[0].hidden_size,
        "dtype": str(source.dtype).removeprefix("torch."),
        "device": f"{len(used)} x {name}" if len(used) > 1 else name,
        "loader": deployment.loader,
    }


def _describe_calls(deployment: Deployment) -> dict[str, Any]:
    name, log = deployment.dispatcher.name, deployment.dispatcher.log
    return {
        "backend": name,
        "calls": log.reached.total(),
        "layers_reached": len(log.reached),
        "layers_bypassed": [number for number in deployment.due if not 0 < log.reached[number] == log.made[number]],
        "delegates_to": sorted(log.builtins - {name, GROUPED_MM_LOOP}),
        "fell_back_to": GROUPED_MM_LOOP if GROUPED_MM_LOOP in log.builtins else None,
    }


def _describe_file(deployment: Deployment) -> dict[str, Any]:
    imported = deployment.backend.imported
    return {"backend_file": imported.file} if imported else {}


def _describe_precision(deployment: Deployment) -> dict[str, Any]:
    quantizer, backend = deployment.quantizer, deployment.backend
    quantization = None
    if backend.quant and not _unread_packed_weights(deployment):
        quantization = "real"
    elif quantizer or backend.activations:
        quantization = "simulated"
    dense = deployment.dense_inputs.coarsest if deployment.dense_inputs else None
    return {
        "dense_activations": dense,
        "quant": quantizer.name if quantizer else "none",
        "activations": backend.activations.name if backend.activations else None,
        "kv_cache": None,
        "quantization": quantization,
        "layers_unquantized": sorted(deployment.unquantized),
    }


def _unread_packed_weights(deployment: Deployment) -> list[Mismatch]:
    dispatcher = deployment.dispatcher
    if all(packed.was_read or not dispatcher.log.reached[number] for number, packed in deployment.packed.items()):
        return []
    message = f"Backend '{dispatcher.name}' declares packed weights, but in some layers never read experts.packed."
    return [Mismatch(message=message, cause=Cause.PACKED_WEIGHTS_UNUSED)]


def _misloaded(deployment: Deployment) -> list[Mismatch]:
    if not deployment.misloaded:
        return []
    message = (
        f"transformers' loader, which backend '{deployment.dispatcher.name}' comes with, does not give the "
        f"checkpoint's experts in {len(deployment.misloaded)} layers. The kernel is not to blame. "
        "Drop --backend, or use --backend reference, and moecheck loads them itself."
    )
    return [Mismatch(message=message, cause=Cause.MISLOADED)]
