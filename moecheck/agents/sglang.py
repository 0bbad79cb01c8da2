"""The agent for SGLang, loaded as a plugin."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from . import door, sglang_tap, tap
from .dither import norm_weights
from .model import Interceptor, LayerFacts, Model, Unsupported, patched
from .sglang_formats import formats_of
from .wire import Tensors

OUTPUT_FACTORS = ("g2_alphas", "w2_weight_scale_2", "w2_weight_scale_inv", "w2_weight_scale", "w2_scales", "w2_weight")
DATA_PARALLEL_SIZES = ("dp_size", "attn_dp_size", "moe_dp_size", "dwdp_size")


def load() -> None:
    with door.loading():
        from sglang.srt.managers.scheduler import Scheduler
        from sglang.srt.model_executor.model_runner import ModelRunner

        agent = door.guard_steps(ModelRunner, "forward", find_model)
        agent.guard_other_work(Scheduler, "run_batch")  # a drafter's graphs are replayed outside `forward`
        agent.guard_polling(Scheduler, "process_input_requests")
        if tap.is_asked_for():
            door.call_after(ModelRunner, "load_model", _install_tap)


def _install_tap(runner: Any) -> None:
    if not runner.is_draft_worker:
        blocks = {experts.layer_id: block for experts, block in _experts_and_blocks(runner.model)}
        runner.moecheck_tap = sglang_tap.install(runner, blocks)


def _experts_and_blocks(model: torch.nn.Module) -> list[tuple[Any, Any]]:
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

    found = [(name, module) for name, module in model.named_modules() if isinstance(module, FusedMoE)]
    return [(experts, model.get_submodule(name.rpartition(".")[0])) for name, experts in found]


def find_model(runner: Any) -> Model | None:
    """Settings come from the runtime context, since `server_args` holds them before their defaults are resolved."""
    from sglang.srt.runtime_context import get_exec, get_parallel, get_schedule

    if runner.is_draft_worker:
        return None
    with _calling(runner, tokens=1):
        _require_known_layout()
    model = runner.model
    device = next(model.parameters()).device
    layers = [SglangLayer(runner, experts, block, device) for experts, block in _experts_and_blocks(model)]
    chunk = get_schedule().chunked_prefill_size
    graphs = get_exec().graph.cuda_graph_config
    return Model(
        layers=layers,
        device=device,
        dtype=runner.dtype,
        ranks=get_parallel().tp_size * get_parallel().pp_size,
        max_tokens=chunk if chunk and chunk > 0 else get_schedule().max_prefill_tokens,
        has_graphs={graphs.decode.backend, graphs.prefill.backend} != {"disabled"},
        calling=partial(_calling, runner),
        norm_weights=norm_weights(model),
        tap=getattr(runner, "moecheck_tap", None),
        module=model,
        kv_cache=lambda layer: [runner.token_to_kv_pool.get_key_buffer(layer)],
    )


def _require_known_layout() -> None:
    from sglang.srt.layers.moe.utils import get_moe_a2a_backend
    from sglang.srt.runtime_context import get_exec, get_parallel

    if any(getattr(get_parallel(), name, 1) > 1 for name in DATA_PARALLEL_SIZES):
        raise Unsupported("has data parallelism")
    if not (backend := get_moe_a2a_backend()).is_none():
        raise Unsupported(f"has the all-to-all backend {backend.value}")
    settings = get_exec().moe
    if settings.enable_eplb or settings.ep_num_redundant_experts or settings.init_expert_location != "trivial":
        raise Unsupported("balances its experts' load, or places them by a table")


@contextmanager
def _calling(runner: Any, tokens: int) -> Iterator[None]:
    """From 1.0, a layer reads its backend from the scope of its model."""
    with torch.no_grad(), getattr(runner, "model_context", nullcontext)():
        yield


def _every_block_reduces() -> bool:
    """From 0.5.23, most models leave the reduction to the decoder layer."""
    from sglang.version import __version__

    release = tuple(map(int, re.findall(r"\d+", __version__)[:3]))
    return (0, 5, 0) <= release < (0, 5, 23)


class SglangLayer:
    def __init__(self, runner: Any, experts: Any, block: Any, device: torch.device) -> None:
        self._runner, self._experts, self._block, self._device = runner, experts, block, device

    @cached_property
    def facts(self) -> LayerFacts:
        experts = self._experts
        method = getattr(experts, "scheme", None) or experts.quant_method
        backend = getattr(getattr(method, "runner", None) or experts, "runner_backend", None)
        kernel = type(method).__name__ + (f" on {backend.value}" if backend else "")
        weights, activations = formats_of(kernel, method, experts)
        rows = torch.zeros(1, experts.hidden_size, dtype=experts.params_dtype, device=self._device)
        logits = rows.new_zeros(1, experts.num_experts - experts.num_fused_shared_experts)
        with _calling(self._runner, tokens=1):
            routing = self._block.topk(rows, logits)
        return LayerFacts(
            number=experts.layer_id,
            kernels=[(1, kernel)],
            weights=weights,
            activations=activations,
            takes_logits=not hasattr(routing, "topk_ids"),
            shards=experts.moe_tp_size,
            experts_are_reduced=experts.reduce_results,
            block_is_reduced=True if experts.reduce_results or _every_block_reduces() else None,
        )

    def run_experts(self, call: Tensors) -> Tensor:
        from sglang.srt.layers.moe.topk import StandardTopKOutput

        hidden_states = call["hidden_states"]
        if self.facts.takes_logits:
            return self._experts(hidden_states, self._block.topk(hidden_states, call["router_logits"]))
        # Some kernels check the shape of the logits, and none reads them.
        logits = hidden_states.new_zeros(len(hidden_states), self._experts.num_experts)
        return self._experts(hidden_states, StandardTopKOutput(call["topk_weights"], call["topk_ids"], logits))

    def run_choice(self, call: Tensors) -> Tensor:
        raise Unsupported("does not show the experts that its kernel chooses")

    def run_block(self, hidden_states: Tensor) -> Tensor:
        return self._block(hidden_states)

    @contextmanager
    def intercepted(self, interceptor: Interceptor) -> Iterator[None]:
        route, run = self._block.topk.forward, self._experts.forward
        logits: Tensors = {}

        def keep_logits(hidden_states: Tensor, router_logits: Tensor, **others: Any) -> Any:
            logits["router_logits"] = router_logits
            return route(hidden_states, router_logits, **others)

        def replacement(hidden_states: Tensor, topk_output: Any, **others: Any) -> Tensor:
            routing = logits
            if not self.facts.takes_logits:
                routing = {"topk_ids": topk_output.topk_ids, "topk_weights": topk_output.topk_weights}
            call = {"hidden_states": hidden_states, **routing}
            return interceptor(call, partial(run, hidden_states, topk_output, **others))

        with patched(self._block.topk, "forward", keep_logits), patched(self._experts, "forward", replacement):
            yield

    def output_factors(self, expert: int) -> list[Tensor]:
        if (local := self._experts._map_global_expert_id_to_local_expert_id(expert)) < 0:
            return []
        factors = [tensor for name in OUTPUT_FACTORS if (tensor := getattr(self._experts, name, None)) is not None]
        bias = getattr(self._experts, "w2_weight_bias", None)
        return [part[local] for part in (*factors[:1], bias) if part is not None]
