"""One MoE layer in SGLang."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from .environment import distribution_of
from .model import Interceptor, Layer, LayerFacts, Result, Unsupported, patched
from .placement import physical_ids_of
from .sglang_formats import formats_of
from .wire import Tensors

ENGINE = "sglang"
OUTPUT_FACTORS = ("g2_alphas", "w2_weight_scale_2", "w2_weight_scale_inv", "w2_weight_scale", "w2_scales", "w2_weight")


def has_all_to_all() -> bool:
    from sglang.srt.layers.moe.utils import get_moe_a2a_backend

    return not get_moe_a2a_backend().is_none()


def has_dp_attention() -> bool:
    from sglang.srt.layers.dp_attention import is_dp_attention_enabled

    return is_dp_attention_enabled()


@contextmanager
def in_scope(runner: Any) -> Iterator[None]:
    """From 1.0, a layer reads its backend from the scope of its model."""
    from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder

    with torch.no_grad(), ExitStack() as scopes:
        if hasattr(runner, "model_context"):
            scopes.enter_context(runner.model_context())
        # The audit's rows are no load to balance.
        scopes.enter_context(get_global_expert_distribution_recorder().disable_this_region())
        yield


def _every_block_reduces() -> bool:
    """From 0.5.23, most models leave the reduction to the decoder layer."""
    from sglang.version import __version__

    release = tuple(map(int, re.findall(r"\d+", __version__)[:3]))
    return (0, 5, 0) <= release < (0, 5, 23)


class SglangLayer(Layer):
    def __init__(self, number: int, runner: Any, experts: Any, block: Any) -> None:
        self._number, self._runner, self._experts, self._block = number, runner, experts, block

    @cached_property
    def facts(self) -> LayerFacts:
        experts = self._experts
        method = getattr(experts, "scheme", None) or experts.quant_method
        backend = getattr(getattr(method, "runner", None) or experts, "runner_backend", None)
        kernel = type(method).__name__ + (f" on {backend.value}" if backend else "")
        weights, activations = formats_of(kernel, method, experts)
        is_reduced = experts.reduce_results or self._exchanges_rows()
        return LayerFacts(
            number=self._number,
            kernels=[(1, kernel)],
            weights=weights,
            activations=activations,
            takes_logits=self._takes_logits(),
            shards=experts.moe_tp_size,
            experts_are_reduced=is_reduced,
            block_is_reduced=True if is_reduced or _every_block_reduces() else None,
            distribution=distribution_of(type(method), ENGINE),
            shard=experts.moe_tp_rank,
            is_drafter=self._runner.is_draft_worker,
        )

    def in_context(self, row_counts: Sequence[int], work: Callable[[], Result]) -> Result:
        """Each forward pass sets these anew, and those of the last must not count."""
        from sglang.srt.layers import dp_attention

        with in_scope(self._runner):
            if has_dp_attention():
                dp_attention.set_dp_buffer_len(sum(row_counts), max(row_counts), False)
            if has_all_to_all():
                dp_attention.set_is_extend_in_batch(True)  # decode's dispatcher takes only a few rows
            return work()

    def run_experts(self, call: Tensors) -> Tensor:
        from sglang.srt.layers.moe.topk import StandardTopKOutput

        hidden_states = call["hidden_states"]
        if self.facts.takes_logits:
            return self._experts(hidden_states, self._block.topk(hidden_states, call["router_logits"]))
        # Some kernels check the shape of the logits, and none reads them.
        logits = hidden_states.new_zeros(len(hidden_states), self._experts.num_experts)
        return self._experts(hidden_states, StandardTopKOutput(call["topk_weights"], call["topk_ids"], logits))

    def run_block(self, hidden_states: Tensor, token_ids: Tensor | None = None) -> Tensor:
        if token_ids is None:
            return self._block(hidden_states)
        return self._block(hidden_states, input_ids=token_ids)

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

    def held_experts(self) -> list[int]:
        to_local = self._experts._map_global_expert_id_to_local_expert_id
        return [physical_id for physical_id in range(self._routed_count) if to_local(physical_id) >= 0]

    def physical_ids(self) -> Tensor | None:
        from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
        from sglang.srt.runtime_context import get_exec

        moe = get_exec().moe
        is_placed = moe.enable_eplb or moe.ep_num_redundant_experts or moe.init_expert_location != "trivial"
        if self._runner.is_draft_worker or not is_placed:
            return None
        # Its own map in this direction may keep only the replica that is nearest to this rank.
        return physical_ids_of(get_global_expert_location_metadata().physical_to_logical_map[self._experts.layer_id])

    def output_factors(self, physical_id: int) -> list[Tensor]:
        if (local := self._experts._map_global_expert_id_to_local_expert_id(physical_id)) < 0:
            return []
        factors = [tensor for name in OUTPUT_FACTORS if (tensor := getattr(self._experts, name, None)) is not None]
        bias = getattr(self._experts, "w2_weight_bias", None)
        return [part[local] for part in (*factors[:1], bias) if part is not None]

    @property
    def _routed_count(self) -> int:
        return self._experts.num_experts - self._experts.num_fused_shared_experts

    def _exchanges_rows(self) -> bool:
        with in_scope(self._runner):
            exchanges = has_all_to_all()
        if exchanges and self._experts.num_fused_shared_experts:
            raise Unsupported("runs its shared expert as a routed one under all-to-all")
        return exchanges

    def _takes_logits(self) -> bool:
        table = self.physical_ids()
        rows = next(self._experts.parameters()).new_zeros(
            1, self._experts.hidden_size, dtype=self._experts.params_dtype
        )
        logits = rows.new_zeros(1, self._routed_count if table is None else len(table))
        return not hasattr(self.in_context([1], partial(self._block.topk, rows, logits)), "topk_ids")
