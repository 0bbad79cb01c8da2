"""Which backends run on this machine, found by running each on a toy layer."""

from typing import Any

import torch
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from moecheck.engines.transformers.backends import Backend, builtin_kernels, find_backend, require_runnable
from moecheck.engines.transformers.devices import choose_devices
from moecheck.engines.transformers.layers import MoeLayer
from moecheck.engines.transformers.quant import QUANTIZERS, quantize_and_pack
from moecheck.errors import NoVerdict, describe


def survey_backends() -> list[dict[str, Any]]:
    device = torch.device(choose_devices(None)[0].type)
    backends = [find_backend(name) for name in sorted(builtin_kernels())]
    reasons = [_unsupported_reason(backend, device) for backend in backends]
    return [
        {"name": backend.name, "runs": not reason, "reason": reason, "quant": list(backend.quant)}
        for backend, reason in zip(backends, reasons, strict=True)
    ]


def _unsupported_reason(backend: Backend, device: torch.device) -> str | None:
    config = MixtralConfig(hidden_size=256, intermediate_size=256, num_local_experts=4)
    experts = MixtralExperts(config).to(device, torch.bfloat16).requires_grad_(False)
    for parameter in experts.parameters():
        parameter.normal_(std=0.1)
    layer = MoeLayer(0, "experts", experts, experts)
    hidden = torch.randn(2, 256).to(device, torch.bfloat16)
    index = torch.tensor([[0, 1], [2, 3]], device=device)
    try:
        require_runnable(backend, layer, device)
        if backend.quant:
            experts.packed = quantize_and_pack(layer, QUANTIZERS[backend.quant[0]])
        backend.kernel(experts, hidden, index, torch.full_like(index, 0.5, dtype=torch.bfloat16))
    except Exception as error:  # whatever it is, it is the answer
        return str(error) if isinstance(error, NoVerdict) else describe(error)
    return None
