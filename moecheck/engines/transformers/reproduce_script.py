"""Repeat the call that failed moecheck's audit. Exits 1 while it still fails.

    python reproduce.py [BACKEND [DEVICE]]

BACKEND is file.py:function, package.module:function, or a name that transformers has registered.
"""

import json
import pkgutil
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors import safe_open
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

ROUTING = ["top_k_index", "top_k_weights"]


def find_kernel(name: str, experts: Any) -> Any:
    place, _, function = name.rpartition(":")
    sys.path += [str(Path.cwd()), str(Path(place).parent)]
    if place:
        return runpy.run_path(place)[function] if place.endswith(".py") else pkgutil.resolve_name(name)
    return ALL_EXPERTS_FUNCTIONS.get(name) or type(experts).forward


def build_experts(about: dict[str, str], saved: dict[str, torch.Tensor]) -> Any:
    """Only the experts that the call uses were saved. The others are zero."""
    config = pkgutil.resolve_name(about["config_class"]).from_dict(json.loads(about["config"]))
    config._experts_implementation = "eager"
    experts = pkgutil.resolve_name(about["experts_class"])(config).to(saved["hidden_states"])
    for name, tensor in experts.state_dict().items():
        rows = saved["used_experts"] if name.endswith(("_proj", "_proj_bias")) else ...
        tensor.zero_()[rows] = saved[f"weights.{name}"]
    experts.packed = {}
    for key, rows in saved.items():
        if key.startswith("packed."):
            _, name, field = key.split(".")
            whole = rows.new_zeros(len(experts.down_proj), *rows.shape[1:])
            whole.view(torch.uint8)[saved["used_experts"]] = rows.view(torch.uint8)  # fp8 cannot be indexed
            setattr(experts.packed.setdefault(name, SimpleNamespace()), field, whole)
    router = {key.removeprefix("router."): tensor for key, tensor in saved.items() if key.startswith("router.")}
    if router:
        experts.router = SimpleNamespace(**json.loads(about["router"]), **router)
    return experts


@torch.no_grad()
def main(backend: str | None = None, device: str = "cuda" if torch.cuda.is_available() else "cpu") -> int:
    with safe_open(Path(__file__).with_name("failing_call.safetensors"), "pt", device) as file:
        about, names = file.metadata(), file.keys()
        saved = {name: file.get_tensor(name) for name in names}
    experts = build_experts(about, saved)
    kernel = find_kernel(backend or about["backend"], experts)
    if hasattr(kernel, "prepare"):
        kernel.prepare(experts)
    takes_logits = getattr(kernel, "takes", None) == "logits"
    inputs = [saved[name] for name in ("hidden_states", *(["router_logits"] if takes_logits else ROUTING))]
    kernel(experts, -inputs[0], *map(torch.clone, inputs[1:]))  # so that a stale buffer has something to hold
    copies = [tensor.clone() for tensor in inputs]
    output = kernel(experts, *copies)[: len(saved["expected"])]  # any others are padding

    errors = ((output.float() - saved["expected"]) * saved["column_weights"]).norm(dim=1) / saved["size"]
    errors = errors.nan_to_num(torch.inf).where(saved["limits"].isfinite(), 0)
    worst = (errors / saved["limits"]).argmax()
    error, limit = errors[worst].item(), saved["limits"][worst].item()
    pairs = list(zip(inputs, copies, strict=True))[1 if getattr(kernel, "inplace", False) else 0 :]
    untouched = all(torch.allclose(before, after, 0, 0, equal_nan=True) for before, after in pairs)
    print(f"layer {about['layer']}, {len(output)} tokens: worst row is off by {error:.3g}, limit {limit:.3g}")
    print("inputs unchanged" if untouched else "the kernel changed its inputs")
    return 0 if untouched and error <= limit else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
