"""A failing call as two files, with which a kernel's author needs neither the model nor moecheck."""

from pathlib import Path

import torch
from safetensors.torch import save

from moecheck.engines.transformers import low_precision
from moecheck.engines.transformers.audit.noise import NOISE_MULTIPLE, honest_noise
from moecheck.engines.transformers.audit.trial import Trial
from moecheck.engines.transformers.backends import LOW_PRECISION
from moecheck.engines.transformers.packing import FIELDS, PackedWeights


def files(trial: Trial, backend: str) -> dict[str, bytes]:
    backend = Path(backend).name if Path(backend).is_absolute() else backend  # a snapshot holds no absolute path
    call, layer = trial.call, trial.oracle.layer
    limits = (NOISE_MULTIPLE * honest_noise(trial.oracle, call)[0]).clamp(min=trial.limit)
    if not (trial.misconduct or (trial.errors > limits).any()):  # a small steady factor, which the script cannot see
        return {}
    used = call.index[call.weights != 0].unique()
    tensors = {
        "hidden_states": call.hidden,
        "top_k_index": call.index,
        "top_k_weights": call.weights,
        "expected": call.expected,
        "size": call.size,
        "limits": limits,
        "observed": trial.output,
        "used_experts": used,
    }
    for name, tensor in layer.experts.state_dict().items():
        tensors[f"weights.{name}"] = tensor[used] if name.endswith(("_proj", "_proj_bias")) else tensor
    for name, packed in getattr(layer.experts, "packed", PackedWeights()).data.items():
        tensors |= {f"packed.{name}.{field}": getattr(packed, field)[used] for field in FIELDS}
    config = layer.experts.config
    metadata = {
        "backend": f"{low_precision.__name__}:{backend}" if backend in LOW_PRECISION else backend,
        "experts_class": f"{type(layer.experts).__module__}:{type(layer.experts).__name__}",
        "config_class": f"{type(config).__module__}:{type(config).__name__}",
        "config": config.to_json_string(),
        "layer": str(layer.number),
    }
    stored = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    return {
        "failing_call.safetensors": save(stored, metadata),
        "reproduce.py": Path(__file__).with_name("reproduce.py").read_bytes(),
    }
