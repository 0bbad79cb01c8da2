"""A failing call as two files, with which a kernel's author needs neither the model nor moecheck."""

from pathlib import Path

import torch
from safetensors.torch import save

from moecheck.engines.local.audit.trial import Trial


def files(trial: Trial, backend: str) -> dict[str, bytes]:
    call, layer = trial.call, trial.oracle.layer
    used = call.index[call.weights != 0].unique()
    tensors = {
        "hidden_states": call.hidden,
        "top_k_index": call.index,
        "top_k_weights": call.weights,
        "expected": call.expected,
        "size": call.size,
        "observed": trial.output,
        "used_experts": used,
    }
    for name, tensor in layer.experts.state_dict().items():
        tensors[f"weights.{name}"] = tensor[used] if name.endswith(("_proj", "_proj_bias")) else tensor
    config = layer.experts.config
    metadata = {
        "backend": backend,
        "experts_class": f"{type(layer.experts).__module__}:{type(layer.experts).__name__}",
        "config_class": f"{type(config).__module__}:{type(config).__name__}",
        "config": config.to_json_string(),
        "layer": str(layer.number),
        "limit": str(trial.limit),
    }
    stored = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    return {
        "failing_call.safetensors": save(stored, metadata),
        "reproduce.py": Path(__file__).with_name("reproduce.py").read_bytes(),
    }
