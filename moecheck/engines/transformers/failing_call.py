"""A failing call as two files, with which a kernel's author needs neither the model nor moecheck."""

import inspect
import json
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from moecheck.architectures import MoeSpec
from moecheck.auditor.from_spec import activation_of
from moecheck.auditor.model import ACTIVATIONS, Activation
from moecheck.auditor.protocol import FailingCall
from moecheck.engines import import_scope
from moecheck.engines.transformers import low_precision
from moecheck.engines.transformers.backends import LOW_PRECISION
from moecheck.engines.transformers.deployment import Deployment
from moecheck.engines.transformers.layers import MoeLayer
from moecheck.formats.packing import PackedWeights


def files(deployment: Deployment, empty: MoeLayer, failing: FailingCall) -> dict[str, bytes]:
    """`empty` is the skeleton's layer. The weights are saved as they were before the kernel could repack them."""
    backend = _portable(deployment.backend.name)
    call, layer = failing.call, deployment.pristine(deployment.live(empty.number))
    used = call.topk_ids[(call.topk_weights != 0) & (call.topk_ids >= 0)].unique()
    tensors = {
        "hidden_states": call.hidden_states,
        "top_k_index": call.topk_ids,
        "top_k_weights": call.topk_weights,
        **{name: tensor for name, tensor in vars(failing).items() if name != "call"},
        "used_experts": used,
    }
    for name, tensor in layer.experts.state_dict().items():
        tensors[f"weights.{name}"] = tensor[used] if name in layer.stacked_names else tensor
    for name, packed in getattr(layer.experts, "packed", PackedWeights()).data.items():
        tensors |= {f"packed.{name}.{field}": part[used] for field, part in vars(packed).items()}
    router = {}
    if call.router_logits is not None:
        fields = vars(layer.experts.router)
        tensors["router_logits"] = call.router_logits
        tensors |= {f"router.{name}": value for name, value in fields.items() if isinstance(value, Tensor)}
        router = {name: value for name, value in fields.items() if not isinstance(value, Tensor | torch.dtype)}
    config = layer.experts.config
    metadata = {
        "backend": f"{low_precision.__name__}:{backend}" if backend in LOW_PRECISION else backend,
        "experts_class": _class_of(layer.experts),
        "config_class": _class_of(config),
        "config": config.to_json_string(),
        "router": json.dumps(router),
        "layer": str(layer.number),
        "experts": str(layer.expert_count),
    }
    if _is_plain_swiglu(deployment.source.files.spec, layer):
        fields = vars(empty.experts).items()
        metadata["attributes"] = json.dumps({key: value for key, value in fields if isinstance(value, int | float)})
    stored = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    return {
        "failing_call.safetensors": save(stored, metadata),
        "reproduce.py": _script().encode(),
    }


def _is_plain_swiglu(spec: MoeSpec, layer: MoeLayer) -> bool:
    is_plain = activation_of(spec, layer.number, layer.experts.has_gate) == Activation(ACTIVATIONS["SiLU"])
    return is_plain and not spec.names.expert_norm


def _script() -> str:
    """With the source of `import_scope` in the place of its import, so that both find the same kernel."""
    script = Path(__file__).with_name("reproduce_script.py").read_text(encoding="utf-8")
    line = next(line for line in script.splitlines() if line.startswith(f"from {import_scope.__name__} import "))
    return script.replace(line, inspect.getsource(import_scope))


def _portable(backend: str) -> str:
    """A snapshot holds no absolute path."""
    path = Path(backend)
    if not path.is_absolute():
        return backend
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else path.name


def _class_of(instance: object) -> str:
    return f"{type(instance).__module__}:{type(instance).__name__}"
