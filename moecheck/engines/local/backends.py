"""From a backend's name to its kernel."""

import copy
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from moecheck.engines.local.kernels import eager, reference
from moecheck.engines.local.layers import Kernel, MoeLayer
from moecheck.engines.local.memory import GIB, free_bytes
from moecheck.errors import NoVerdict, UsageError, describe, unknown_name

DEFAULT_BACKEND = "grouped_mm"
PURE_TORCH = ("auto", "batched_mm", "eager", "grouped_mm", "reference")


def builtin_kernels() -> dict[str, Kernel]:
    return {"eager": eager, "reference": reference, **ALL_EXPERTS_FUNCTIONS}


def find_kernel(name: str) -> Kernel:
    if ":" in name:
        return _import_kernel(name)
    if name not in builtin_kernels():
        raise UsageError(f"{unknown_name('backend', name, builtin_kernels())} Or give file.py:function.")
    return _batched_mm_in_chunks if name == "batched_mm" else builtin_kernels()[name]


def not_installed(name: str, error: ImportError) -> NoVerdict:
    remedy = f"Install '{error.name.partition('.')[0]}'" if error.name else "Install what it asks for"
    return NoVerdict(f"Backend '{name}' cannot run here ({error}). {remedy}, or choose another --backend.")


def require_installed(name: str, layer: MoeLayer, device: torch.device) -> None:
    """Registered backends import their library at the first call. Make that call now, on a skeleton's layer."""
    if name in PURE_TORCH or ":" in name:
        return
    # In bf16, since some refuse any other dtype before they look for their library.
    experts = copy.deepcopy(layer.experts).to(torch.bfloat16).to_empty(device=device)
    hidden = torch.zeros(1, layer.hidden_size, dtype=torch.bfloat16, device=device)
    index = torch.arange(layer.top_k, device=device)[None]
    try:
        with torch.no_grad():
            find_kernel(name)(experts, hidden, index, torch.ones_like(index, dtype=torch.bfloat16))
    except ImportError as error:
        raise not_installed(name, error) from error
    except Exception:  # any other failure is for the checks to find and report, on real weights
        return


def _batched_mm_in_chunks(experts: Any, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """batched_mm copies one expert for each token and slot: tens of GB for a long prompt."""
    per_token = index.shape[1] * sum(parameter[0].nbytes for parameter in experts.parameters(recurse=False))
    budget = min(free_bytes(hidden.device) // 4, GIB if hidden.is_cpu else 8 * GIB)
    size = max(1, budget // per_token)
    chunks = zip(hidden.split(size), index.split(size), weights.split(size), strict=True)
    return torch.cat([ALL_EXPERTS_FUNCTIONS["batched_mm"](experts, *chunk) for chunk in chunks])


def _import_kernel(name: str) -> Kernel:
    place, _, function = name.rpartition(":")
    try:
        module = _import_file(Path(place)) if place.endswith(".py") else _import_module(place)
    except ImportError as error:
        raise not_installed(name, error) from error
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"Importing {place} failed ({describe(error)}). Mend it and run again.") from error
    kernel = getattr(module, function, None)
    if not callable(kernel):
        functions = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise unknown_name(f"function in {place}:", function, functions)
    return kernel


def _import_module(name: str) -> ModuleType:
    sys.path.append(str(Path.cwd()))  # as under `python -m`, which a console script is not
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"moecheck_kernel_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UsageError(f"The kernel file {path} does not exist. Check the path in --backend.")
    sys.path.append(str(path.resolve().parent))  # for its neighbours
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # From source, never from cached bytecode: an edit within the same second and of the same size would not show.
    exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    return module
