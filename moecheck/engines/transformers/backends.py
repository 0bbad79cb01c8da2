"""From a backend's name to its kernel."""

import copy
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch._dynamo
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from moecheck.auditor.protocol import Call
from moecheck.engines.transformers.kernels import eager, reference
from moecheck.engines.transformers.layers import Kernel, MoeLayer
from moecheck.engines.transformers.low_precision import WIDTH_MULTIPLE, fp8_grouped_mm, int8_mm
from moecheck.engines.transformers.memory import GIB, free_bytes
from moecheck.engines.transformers.quant import QUANTIZERS
from moecheck.engines.transformers.user_kernel import (
    UserKernel,
    import_kernel,
    lacks_library,
    not_installed,
    running_in,
)
from moecheck.errors import NoVerdict, UsageError, unknown_name
from moecheck.formats.activations import ACTIVATION_FORMATS, ActivationFormat

DEFAULT_BACKEND = "grouped_mm"
PURE_TORCH = ("auto", "batched_mm", "eager", "grouped_mm", "reference")
LOW_PRECISION: dict[str, Kernel] = {"int8_mm": int8_mm, "fp8_grouped_mm": fp8_grouped_mm}
OWN: dict[str, Kernel] = {"reference": reference, **LOW_PRECISION}
# Under this name, ranks register the way back to moecheck from inside transformers' exchange of tokens.
ON_THIS_RANK = "moecheck"
PREPARED = "_moecheck_prepared"
MAX_COMPILATIONS = 100_000
PARAMETERS = {
    None: "experts, hidden_states, top_k_index, top_k_weights",
    "logits": "experts, hidden_states, router_logits",
}


@dataclass(frozen=True)
class Backend:
    name: str
    kernel: Callable[..., Tensor]
    quant: tuple[str, ...]  # the formats whose packed weights it takes. Empty: it takes dense ones
    activations: ActivationFormat | None
    takes_logits: bool = False
    prepare: Callable[[Any], object] | None = None
    inplace: bool = False
    padding: bool = False
    imported: UserKernel | None = None

    def __call__(self, layer: MoeLayer, call: Call) -> Tensor:
        if self.imported is None:
            return self._run(layer, call)
        with running_in(self.imported.scope):
            return self._run(layer, call)

    def _run(self, layer: MoeLayer, call: Call) -> Tensor:
        experts = layer.experts
        if self.prepare and not getattr(experts, PREPARED, False):
            setattr(experts, PREPARED, True)
            self.prepare(experts)
        # The block may need its input again, for a shared expert or a residual.
        hidden_states = call.hidden_states.clone() if self.inplace else call.hidden_states
        routing = [call.router_logits] if self.takes_logits else [call.topk_ids, call.topk_weights]
        try:
            return self.kernel(experts, hidden_states, *routing)
        except (AttributeError, TypeError) as error:
            if hint := _signature_hint(self.kernel, self.takes_logits):
                raise TypeError(f"{error}. {hint}").with_traceback(error.__traceback__) from error
            raise

    @property
    def is_transformers(self) -> bool:
        return is_transformers(self.name)


def is_transformers(name: str) -> bool:
    return ":" not in name and name not in OWN


def builtin_kernels() -> dict[str, Kernel]:
    registered = {name: kernel for name, kernel in ALL_EXPERTS_FUNCTIONS.items() if name != ON_THIS_RANK}
    return {"eager": eager, **OWN, **registered}


def find_backend(name: str) -> Backend:
    if is_transformers(name) and name not in builtin_kernels():
        raise UsageError(f"{unknown_name('backend', name, builtin_kernels())} Or give file.py:function.")
    imported = import_kernel(name) if ":" in name else None
    kernel = imported.function if imported else builtin_kernels()[name]
    quant, activations = _declared(kernel, "quant") or (), _declared(kernel, "activations")
    formats = tuple(map(str, quant if isinstance(quant, list | tuple | set) else [quant]))
    if unknown := sorted(set(formats) - set(QUANTIZERS)):
        raise unknown_name(f"`quant` of {name}:", unknown[0], QUANTIZERS)
    if activations is not None and str(activations) not in ACTIVATION_FORMATS:
        raise unknown_name(f"`activations` of {name}:", str(activations), ACTIVATION_FORMATS)
    takes, prepare = _declared(kernel, "takes"), _declared(kernel, "prepare")
    if takes not in (None, "logits"):
        raise UsageError(f"`takes` of {name} is {takes!r}. Set it to 'logits', or remove it for ids and weights.")
    if not (prepare is None or callable(prepare)):
        raise UsageError(f"`prepare` of {name} is {prepare!r}. Set it to a function that takes `experts`.")
    return Backend(
        name=name,
        kernel=_batched_mm_in_chunks if name == "batched_mm" else kernel,
        quant=formats,
        activations=ACTIVATION_FORMATS.get(str(activations)),
        takes_logits=takes == "logits",
        prepare=prepare,
        inplace=bool(_declared(kernel, "inplace")),
        padding=bool(_declared(kernel, "padding")),
        imported=imported,
    )


def _declared(kernel: Callable[..., Tensor], name: str) -> Any:
    """A partial has what its function declares."""
    if isinstance(kernel, partial) and not hasattr(kernel, name):
        return _declared(kernel.func, name)
    return getattr(kernel, name, None)


def _signature_hint(kernel: Callable[..., Tensor], takes_logits: bool) -> str | None:
    """For a kernel that has raised, if its parameters are not those that it was called with."""
    wanted = PARAMETERS["logits" if takes_logits else None]
    hint = f"A kernel is called as forward({wanted}); docs/kernels.md shows how to wrap another signature"
    try:
        given = inspect.signature(kernel).bind(*wanted.split(", ")).arguments
    except TypeError:
        return hint
    except ValueError:  # it is compiled, and states none
        return None
    return hint if next(iter(given)) in ("hidden_states", "x") else None


def staying_compiled() -> AbstractContextManager[Any]:
    """After a few sizes torch.compile would give up and run a kernel eagerly, and other code would be tested."""
    return torch._dynamo.config.patch(recompile_limit=MAX_COMPILATIONS, accumulated_recompile_limit=MAX_COMPILATIONS)


def require_runnable(backend: Backend, layer: MoeLayer, device: torch.device) -> None:
    """`layer` is a skeleton's, so that this is known before any weights are read."""
    if backend.name in LOW_PRECISION:
        _require_operator(backend.name, layer, device)
    elif backend.name not in PURE_TORCH and ":" not in backend.name:
        _require_library(backend, layer, device)


def _require_operator(name: str, layer: MoeLayer, device: torch.device) -> None:
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    if name == "fp8_grouped_mm" and not is_hopper:
        raise NoVerdict(f"Backend '{name}' needs a Hopper GPU, and {device} is none. Choose another backend.")
    if odd := [size for size in layer.projections()["down"].shape[1:] if size % WIDTH_MULTIPLE]:
        raise UsageError(
            f"Backend '{name}' needs widths that {WIDTH_MULTIPLE} divides, and these experts have {odd[0]}."
        )


def _require_library(backend: Backend, layer: MoeLayer, device: torch.device) -> None:
    """Registered backends import their library at the first call. Make that call now."""
    # In bf16, since some refuse any other dtype before they look for their library.
    experts = copy.deepcopy(layer.experts).to(torch.bfloat16).to_empty(device=device)
    hidden_states = torch.zeros(1, layer.hidden_size, dtype=torch.bfloat16, device=device)
    topk_ids = torch.arange(min(2, layer.expert_count), device=device)[None]
    try:
        with torch.no_grad():
            backend.kernel(experts, hidden_states, topk_ids, torch.ones_like(topk_ids, dtype=torch.bfloat16))
    except Exception as error:
        if lacks_library(error):  # any other failure is for the checks to find and report, on real weights
            raise not_installed(backend.name, error) from error


def _batched_mm_in_chunks(experts: Any, hidden_states: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    """batched_mm copies one expert for each token and slot: tens of GB for a long prompt."""
    per_token = topk_ids.shape[1] * sum(parameter[0].nbytes for parameter in experts.parameters(recurse=False))
    budget = min(free_bytes(hidden_states.device) // 4, GIB if hidden_states.is_cpu else 8 * GIB)
    size = max(1, budget // per_token)
    chunks = zip(hidden_states.split(size), topk_ids.split(size), topk_weights.split(size), strict=True)
    return torch.cat([builtin_kernels()["batched_mm"](experts, *chunk) for chunk in chunks])
