"""The agent for SGLang, loaded as a plugin."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from . import door
from .model import Interceptor, LayerFacts, Model, Unsupported, patched
from .wire import Tensors

# SGLang states no formats, so they go by the classes of a layer's method, scheme and runner. The first match holds.
FORMATS = {
    "Unquantized": (None, None),
    "W4AFP8": ("int4", "fp8"),
    "NvFp4.*marlin|W4A16NvFp4": ("nvfp4", None),
    "NvFp4": ("nvfp4", "nvfp4"),
    "Mxfp4.*(marlin|triton)": ("mxfp4", None),
    "WNA16|AWQ|GPTQ": ("int4 or int8", None),
    "Fp8.*marlin": ("fp8", None),
    "^(ModelOpt|W8A8)?Fp8MoE|W8A8Fp8": ("fp8", "fp8"),
    "(W8A8|Block)Int8": ("int8", "int8"),
}
OUTPUT_FACTORS = ("g2_alphas", "w2_weight_scale_2", "w2_weight_scale_inv", "w2_weight_scale", "w2_scales", "w2_weight")


def load() -> None:
    with door.loading():
        from sglang.srt.managers.scheduler import Scheduler
        from sglang.srt.model_executor.model_runner import ModelRunner

        door.guard_steps(ModelRunner, "forward", find_model).guard_polling(Scheduler, "process_input_requests")


def find_model(runner: Any) -> Model | None:
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

    if runner.is_draft_worker:
        return None
    settings, model = runner.server_args, runner.model
    has_moved_experts = settings.enable_eplb or settings.ep_num_redundant_experts
    if settings.dp_size > 1 or settings.moe_a2a_backend != "none" or has_moved_experts:
        raise Unsupported("has data parallelism or an all-to-all backend, or balances its experts' load")
    device = next(model.parameters()).device
    layers = [
        SglangLayer(experts, model.get_submodule(name.rpartition(".")[0]), device)
        for name, experts in model.named_modules()
        if isinstance(experts, FusedMoE)
    ]
    chunk = settings.chunked_prefill_size
    max_tokens = chunk if chunk and chunk > 0 else settings.max_prefill_tokens
    ranks, has_graphs = settings.tp_size * settings.pp_size, not settings.disable_cuda_graph
    return Model(layers, device, runner.dtype, ranks, max_tokens, has_graphs, _calling)


@contextmanager
def _calling(tokens: int) -> Iterator[None]:
    with torch.no_grad():
        yield


class SglangLayer:
    def __init__(self, experts: Any, block: Any, device: torch.device) -> None:
        self._experts, self._block, self._device = experts, block, device

    @cached_property
    def facts(self) -> LayerFacts:
        experts = self._experts
        method = getattr(experts, "scheme", None) or experts.quant_method
        runner = getattr(method, "runner", None)
        kernel = type(method).__name__ + (f" on {runner.runner_backend.value}" if runner else "")
        formats = next((found for names, found in FORMATS.items() if re.search(names, kernel, re.IGNORECASE)), None)
        if formats is None:
            raise Unsupported(f"runs its experts with {kernel}, whose formats are not known here")
        rows = torch.zeros(1, experts.hidden_size, dtype=experts.params_dtype, device=self._device)
        routing = self._block.topk(rows, rows.new_zeros(1, experts.num_experts - experts.num_fused_shared_experts))
        return LayerFacts(
            number=experts.layer_id,
            kernels=[(1, kernel)],
            weights=formats[0],
            activations=formats[1],
            takes_logits=not hasattr(routing, "topk_ids"),
            shards=experts.moe_tp_size,
            experts_are_reduced=experts.reduce_results,
            block_is_reduced=True,
        )

    def run_experts(self, call: Tensors) -> Tensor:
        from sglang.srt.layers.moe.topk import StandardTopKOutput

        hidden_states = call["hidden_states"]
        if self.facts.takes_logits:
            return self._experts(hidden_states, self._block.topk(hidden_states, call["router_logits"]))
        # Some kernels check the shape of the logits, and none reads them.
        logits = hidden_states.new_zeros(len(hidden_states), self._experts.num_experts)
        return self._experts(hidden_states, StandardTopKOutput(call["topk_weights"], call["topk_ids"], logits))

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
