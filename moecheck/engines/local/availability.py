"""Which of transformers' backends run on this machine, found by running each on a toy layer."""

import torch
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from moecheck.engines.local.backends import builtin_kernels
from moecheck.errors import describe


def backend_obstacles() -> dict[str, str | None]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = MixtralConfig(hidden_size=256, intermediate_size=256, num_local_experts=4)
    experts = MixtralExperts(config).to(device, torch.bfloat16).requires_grad_(False)
    for parameter in experts.parameters():
        parameter.normal_(std=0.1)
    hidden = torch.randn(2, 256).to(device, torch.bfloat16)
    index = torch.tensor([[0, 1], [2, 3]], device=device)
    obstacles: dict[str, str | None] = {}
    for name, kernel in sorted(builtin_kernels().items()):
        try:
            kernel(experts, hidden, index, torch.full_like(index, 0.5, dtype=torch.bfloat16))
            obstacles[name] = None
        except Exception as error:  # whatever it is, it is the answer
            obstacles[name] = str(error) if isinstance(error, ImportError) else describe(error)
    return obstacles
