"""Repeat the call that failed moecheck's audit. Exits 1 while it still fails.

    python reproduce.py [BACKEND [DEVICE]]

BACKEND is file.py:function, package.module:function, or a name that transformers has registered.
"""

import json
import pkgutil
import runpy
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors import safe_open

from moecheck.engines.import_scope import HUB_KERNELS, ImportScope, import_hub_kernels, own_modules, scope_for

ROUTING = ["top_k_index", "top_k_weights"]
MAX_LISTED, MAX_VALUES = 16, 5
Saved = dict[str, torch.Tensor]


class SwigluExperts(torch.nn.Module):
    """Stands in for the model's own class, since transformers takes seconds to import."""

    def __init__(self, about: dict[str, str], saved: Saved) -> None:
        super().__init__()
        vars(self).update(json.loads(about["attributes"]))
        self.config, self.act_fn = SimpleNamespace(**json.loads(about["config"])), torch.nn.SiLU()
        for key, rows in saved.items():
            if key.startswith("weights."):
                whole = rows.new_empty(int(about["experts"]), *rows.shape[1:])
                setattr(self, key.removeprefix("weights."), torch.nn.Parameter(whole))

    def _apply_gate(self, projected: torch.Tensor) -> torch.Tensor:
        gate, up = projected.chunk(2, dim=-1)
        return self.act_fn(gate) * up


def find_scope(name: str) -> ImportScope:
    place = name.rpartition(":")[0]
    if not place:
        return ImportScope({})
    if HUB_KERNELS in own_modules(place):
        with suppress(ModuleNotFoundError):  # the kernel may need no transformers
            import_hub_kernels()
    scope = scope_for(place)
    sys.path.append(str(Path.cwd()))  # as under `python -m moecheck`
    return scope


def find_kernel(name: str, about: dict[str, str]) -> Any:
    place, _, function = name.rpartition(":")
    if place == "<python>":
        print(f"The kernel was given as an object, {function}. Name it: reproduce.py file.py:function", file=sys.stderr)
        sys.exit(2)
    if place.endswith(".py") and not Path(place).is_file():
        print(f"There is no {place} here. Give its path: reproduce.py path/to/{name}", file=sys.stderr)
        sys.exit(2)
    if place:
        return runpy.run_path(place)[function] if place.endswith(".py") else pkgutil.resolve_name(name)
    registered = pkgutil.resolve_name("transformers.integrations.moe:ALL_EXPERTS_FUNCTIONS")
    return registered.get(name) or pkgutil.resolve_name(about["experts_class"]).forward


def models_own_experts(about: dict[str, str], saved: Saved) -> Any:
    config = pkgutil.resolve_name(about["config_class"]).from_dict(json.loads(about["config"]))
    config._experts_implementation = "eager"
    return pkgutil.resolve_name(about["experts_class"])(config).to(saved["hidden_states"])


def filled(experts: Any, about: dict[str, str], saved: Saved) -> Any:
    """Only the experts that the call uses were saved. The others are zero."""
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


def run(kernel: Any, experts: Any, saved: Saved) -> tuple[torch.Tensor, bool]:
    """Gives the output, and whether the inputs are unchanged."""
    if hasattr(kernel, "prepare"):
        kernel.prepare(experts)
    takes_logits = getattr(kernel, "takes", None) == "logits"
    inputs = [saved[name] for name in ("hidden_states", *(["router_logits"] if takes_logits else ROUTING))]
    kernel(experts, -inputs[0], *map(torch.clone, inputs[1:]))  # so that a stale buffer has something to hold
    copies = [tensor.clone() for tensor in inputs]
    output = kernel(experts, *copies)[: len(saved["expected"])]  # any others are padding
    pairs = list(zip(inputs, copies, strict=True))[1 if getattr(kernel, "inplace", False) else 0 :]
    return output.float(), all(torch.allclose(before, after, 0, 0, equal_nan=True) for before, after in pairs)


def show_wrong(output: torch.Tensor, is_wrong: torch.Tensor, saved: Saved) -> None:
    rows = is_wrong.nonzero()[:, 0]
    ids, weights = (saved[name][: len(output)] for name in ROUTING)
    uses = [{e for e, w in zip(*row, strict=True) if w} for row in zip(ids.tolist(), weights.tolist(), strict=True)]
    common = set.intersection(*(uses[row] for row in rows.tolist()))
    difference = (output - saved["expected"])[rows] * saved["column_weights"] / saved["size"][rows, None]
    difference = difference.abs().nan_to_num(1e15, 1e15).double()
    by_column = difference.square().sum(dim=0)
    columns = (by_column > by_column.mean() / 100).nonzero()[:, 0]
    print(f"wrong rows ({len(rows)} of {len(output)}): {listed(rows.tolist())}")
    print(f"experts in every wrong row: {listed(sorted(common))}")
    is_confined = len(columns) <= len(by_column) / 2
    print(f"wrong columns: {listed(columns.tolist()) if is_confined else 'all over the row'}")
    print(f"{'row':>6}{'column':>8}{'output':>14}{'expected':>14}  experts")
    for place in difference.flatten().topk(min(MAX_VALUES, difference.numel())).indices.tolist():
        row, column = int(rows[place // len(by_column)]), place % len(by_column)
        values = f"{output[row, column]:>14.6g}{saved['expected'][row, column]:>14.6g}"
        print(f"{row:>6}{column:>8}{values}  {listed(sorted(uses[row]))}")


def listed(numbers: list[int]) -> str:
    more = f", ... {numbers[-1]}" if len(numbers) > MAX_LISTED else ""
    return ", ".join(map(str, numbers[:MAX_LISTED])) + more or "none"


def default_device() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":  # which has no float64
        return "cpu"
    return accelerator.type


@torch.no_grad()
def main(backend: str | None = None, device: str | None = None) -> int:
    device = device or default_device()
    with safe_open(Path(__file__).with_name("failing_call.safetensors"), "pt", device) as file:
        about, names = file.metadata(), file.keys()
        saved = {name: file.get_tensor(name) for name in names}
    backend, result = backend or about["backend"], None
    scope = find_scope(backend)
    with scope.active():
        kernel = find_kernel(backend, about)
    if isinstance(kernel, partial):  # it has what its function declares
        vars(kernel).update(getattr(kernel.func, "__dict__", {}) | vars(kernel))
    if "attributes" in about and "transformers" not in sys.modules:
        with scope.active(), suppress(AttributeError, NotImplementedError):  # it needs more than the stand-in has
            result = run(kernel, filled(SwigluExperts(about, saved), about, saved), saved)
    if result is None:
        experts = filled(models_own_experts(about, saved), about, saved)
        with scope.active():
            result = run(kernel, experts, saved)
    output, untouched = result

    errors = ((output - saved["expected"]) * saved["column_weights"]).norm(dim=1) / saved["size"]
    errors = errors.nan_to_num(torch.inf).where(saved["limits"].isfinite(), 0)
    worst, is_wrong = (errors / saved["limits"]).argmax(), errors > saved["limits"]
    error, limit = errors[worst].item(), saved["limits"][worst].item()
    print(f"layer {about['layer']}, {len(output)} tokens: worst row is off by {error:.3g}, limit {limit:.3g}")
    if is_wrong.any():
        show_wrong(output, is_wrong, saved)
    elif untouched:
        print("it passes: the fault is fixed, was injected, or depends on earlier calls")
    print("inputs unchanged" if untouched else "the kernel changed its inputs")
    return 0 if untouched and not is_wrong.any() else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
