"""One MoE layer in vLLM."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import groupby
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import faults
from .environment import distribution_of
from .model import Interceptor, Layer, LayerFacts, Result, Unsupported, patched
from .vllm_context import ENGINE, ForwardContext, Site, is_stock, patched_fields
from .wire import Tensors, dtype_name

ROUTING: tuple[str, ...] = ("topk_ids", "topk_weights", "router_logits")
SIZES_ASKED = (*range(1, 1025), *(2**power for power in range(11, 18)))


def layer_of(site: Site, context: ForwardContext) -> "VllmLayer":
    runner = site.runner
    exchanges_rows_first = getattr(runner, "do_naive_dispatch_combine", False)
    if exchanges_rows_first or not is_stock(type(runner)._forward_impl):
        return OperatorLayer(site, context)
    return VllmLayer(site, context)


class VllmLayer(Layer):
    def __init__(self, site: Site, context: ForwardContext) -> None:
        self._site, self._context, self._runner = site, context, site.runner
        self._experts, self._config = site.runner.routed_experts, site.runner.moe_config
        self._method = self._experts.quant_method

    @cached_property
    def facts(self) -> LayerFacts:
        return self._facts()

    def in_context(self, row_counts: Sequence[int], work: Callable[[], Result]) -> Result:
        model_runner = self._context.worker.model_runner
        with ExitStack() as around:
            if self._site.is_drafter and hasattr(model_runner, "draft_context"):
                around.enter_context(model_runner.draft_context())
            if self._balancing:  # the audit's rows are no load to balance
                around.enter_context(faults.changed([self._balancing.should_record_tensor], torch.zeros_like))
            return self._context.run(row_counts, partial(self._leaving_no_state, work))

    def run_experts(self, call: Tensors) -> Tensor:
        tokens = len(call["hidden_states"])
        padding = self._config.hidden_dim - call["hidden_states"].shape[1]
        if padding < 0:  # F.pad would crop them
            raise ValueError(f"these experts take rows of {self._config.hidden_dim} values, and no wider ones")
        if padding and not self._method.skip_forward_padding:
            call = call | {"hidden_states": F.pad(call["hidden_states"], (0, padding))}
        output = self._run_kernel({name: self._own_chunk(tensor) for name, tensor in call.items()})
        if not isinstance(output, Tensor):
            raise Unsupported("leaves the sum over a token's experts to a later kernel")
        return self._all_chunks(output, tokens)

    def run_choice(self, call: Tensors) -> Tensor:
        shape = (len(call["hidden_states"]), self._config.experts_per_token)
        topk_ids = call["hidden_states"].new_full(shape, -1, dtype=torch.int16)
        with patched_fields(self._experts, routing_sink=SimpleNamespace(buffer=topk_ids, capture_fn=lambda _: None)):
            self.run_experts(call)
        return topk_ids

    def run_block(self, hidden_states: Tensor, token_ids: Tensor | None = None) -> Tensor:
        block = self._site.block
        if norm := getattr(block, "pre_feedforward_layernorm_2", None):  # Gemma 4's layer has no block
            return self._runner(norm(hidden_states), block.router(hidden_states))
        if getattr(getattr(block, "gate", None), "tid2eid", None) is not None:  # DeepSeek V4's first layers
            table = block.gate.tid2eid
            if token_ids is None:
                token_ids = torch.arange(len(hidden_states), device=table.device) % len(table)
            return block(hidden_states, token_ids.to(table.dtype))
        if type(block).__module__.startswith("transformers."):  # a model that vLLM runs with transformers' code
            return block(hidden_states[None])[0].reshape(hidden_states.shape)
        output = block(hidden_states)
        if output.dtype == torch.float16 and self._divides_by_routed_scale():
            return output * self._runner.routed_scaling_factor
        return output

    def intercepted(self, interceptor: Interceptor) -> AbstractContextManager[None]:
        entry = "forward_monolithic" if self.facts.takes_logits else "forward_modular"
        run = getattr(self._experts, entry)

        def replacement(x: Tensor, **others: Any) -> Tensor:
            run_once = cache(partial(run, x=x, **others))
            routing = {name: others[name] for name in ROUTING if name in others}
            output = interceptor({"hidden_states": x, **routing}, run_once)
            if getattr(self._method, "mk_can_overlap_shared_experts", False):  # the kernel runs the shared expert too
                run_once()
            return output

        return patched(self._experts, entry, replacement)

    def held_experts(self) -> list[int]:
        to_local = self._experts._map_global_expert_id_to_local_expert_id
        return [physical_id for physical_id in range(self._config.num_experts) if to_local(physical_id) >= 0]

    def physical_ids(self) -> Tensor | None:
        if not (state := self._balancing):
            return None
        counts = state.logical_replica_count[:, None]
        table = state.logical_to_physical_map[:, : int(counts.max())]
        return table.where(torch.arange(table.shape[1], device=table.device) < counts, -1)

    def output_factors(self, physical_id: int) -> list[Tensor]:
        if (local := self._experts._map_global_expert_id_to_local_expert_id(physical_id)) < 0:
            return []
        down = self._method.moe_quant_config._w2
        scale = down.scale
        if hasattr(scale, "weight_scale"):  # of the triton_kernels library
            scale = scale.weight_scale.storage.data
        factors = (down.alpha_or_gscale, scale, getattr(self._experts, "w2_weight", None))
        factor = next(part for part in factors if part is not None)
        return [part[local] for part in (factor, down.bias) if part is not None]

    @property
    def _balancing(self) -> Any:
        state = getattr(self._runner.router, "eplb_state", None)
        return state if getattr(state, "logical_to_physical_map", None) is not None else None

    def _facts(self) -> LayerFacts:
        config, formats, kernel = self._config, self._method.moe_quant_config, self._kernel()
        weights = getattr(formats, "weight_quant_dtype", None)
        # Marlin quantizes its own inputs, if at all.
        activations = getattr(formats, "quant_dtype", None) or getattr(kernel, "input_dtype", None)
        takes_logits, is_split = self._method.is_monolithic, config.is_sequence_parallel
        can_capture = takes_logits and config.dp_size == 1 and hasattr(self._experts, "routing_sink")
        return LayerFacts(
            number=self._site.number,
            kernels=self._kernels(kernel),
            weights=weights and dtype_name(weights),
            activations=activations and dtype_name(activations),
            takes_logits=takes_logits,
            shards=config.tp_size,
            experts_are_reduced=is_split or self._runner._fused_output_is_reduced,
            block_is_reduced=is_split or not config.skip_final_all_reduce,
            shows_choice=can_capture and getattr(kernel, "supports_routing_replay_capture", bool)(),
            distribution=distribution_of(type(kernel), ENGINE),
            shard=config.tp_rank,
            is_sequence_parallel=is_split,
            marks_padding=not takes_logits and self._marks_padding(),
            is_drafter=self._site.is_drafter,
            latent_size=getattr(config, "hidden_dim_unpadded", config.hidden_dim) if self._site.is_latent else None,
            weight_on_input=getattr(self._experts, "apply_router_weight_on_input", False),
        )

    def _kernel(self) -> Any:
        """A plugin's method may keep the stock kernel, and never call it."""
        kernel = getattr(self._method.moe_kernel, "fused_experts", self._method)
        apply = type(self._method).apply_monolithic if self._method.is_monolithic else type(self._method).apply
        return self._method if is_stock(type(kernel)) and not is_stock(apply) else kernel

    def _marks_padding(self) -> bool:
        from vllm import envs

        is_on_cpu = next(self._experts.parameters()).device.type == "cpu"  # where no step is padded
        is_asked = getattr(envs, "VLLM_MOE_SKIP_PADDING", False) and not is_on_cpu
        return is_asked and getattr(self._runner.router, "masks_padding", False)

    def _run_kernel(self, call: Tensors) -> Any:
        hidden_states = call.pop("hidden_states")
        with self._runner._sequence_parallel_context() if self._config.dp_size > 1 else nullcontext():
            if self.facts.takes_logits:
                return self._experts.forward_monolithic(x=hidden_states, **call)
            return self._experts.forward_modular(x=hidden_states, **call)

    def _own_chunk(self, rows: Tensor) -> Tensor:
        """Under sequence parallelism. The last chunk is filled up with the last row."""
        from vllm.distributed import get_tp_group

        if not self._config.is_sequence_parallel:
            return rows
        group = get_tp_group()
        size = -(-len(rows) // group.world_size)
        places = torch.arange(size, device=rows.device) + size * group.rank_in_group
        return rows[places.clamp(max=len(rows) - 1)]

    def _all_chunks(self, chunk: Tensor, tokens: int) -> Tensor:
        from vllm.distributed import get_tp_group

        if not self._config.is_sequence_parallel:
            return chunk
        return get_tp_group().all_gather(chunk.contiguous(), dim=0)[:tokens]

    def _leaving_no_state(self, work: Callable[[], Result]) -> Result:
        try:
            return work()
        except Exception:
            # The shared expert's output is still in its slot, and the server's next step would assert on that.
            if (shared := self._runner.shared_experts) is not None:
                shared._output = [None, None]
            raise

    def _divides_by_routed_scale(self) -> bool:
        """Against overflow in fp16, some models divide their whole residual stream by it."""
        if self._runner.shared_experts is None:
            return False
        if mode := getattr(self._runner, "routed_scale_mode", None):
            return mode.name == "OUTPUT_FP16_GUARD"
        return type(self._site.block).__name__ == "DeepseekV2MoE"  # before vLLM had that setting

    def _kernels(self, kernel: Any) -> list[tuple[int, str]]:
        if not hasattr(kernel, "_select_experts_impl"):
            return [(1, type(kernel).__name__)]
        first, second = self._experts.w13_weight, self._experts.w2_weight
        max_tokens = self._context.worker.vllm_config.scheduler_config.max_num_batched_tokens
        rows = first.new_empty(max_tokens, self._config.hidden_dim)

        def chosen(tokens: int) -> str:
            return type(kernel._select_experts_impl(rows[:tokens], first, second)).__name__

        sizes = [tokens for tokens in SIZES_ASKED if tokens <= max_tokens]
        return [(next(tokens), name) for name, tokens in groupby(sizes, chosen)]


class OperatorLayer(VllmLayer):
    """Its kernel is not called as vLLM's own are. So the call is that of the whole MoE operator, with logits."""

    def _facts(self) -> LayerFacts:
        return replace(super()._facts(), takes_logits=True, shows_choice=False, marks_padding=False)

    def _run_kernel(self, call: Tensors) -> Any:
        rows, runner = call["hidden_states"], self._runner
        shared_input = None if runner.shared_experts is None else self._shared_input(rows)
        with patched(runner, "gate", None):  # or it would compute the logits itself
            return _routed(runner._forward_impl(rows, call["router_logits"], shared_input, None))

    def _shared_input(self, rows: Tensor) -> Tensor:
        """The shared expert's output is dropped. Beside latent experts it takes the block's rows."""
        if not self._site.is_latent:
            return rows.clone()
        return rows.new_zeros(len(rows), self._context.worker.vllm_config.model_config.get_hidden_size())

    @contextmanager
    def intercepted(self, interceptor: Interceptor) -> Iterator[None]:
        runner, run = self._runner, self._runner._forward_impl

        def replacement(hidden_states: Tensor, router_logits: Tensor, *others: Any) -> Any:
            run_once = cache(partial(run, hidden_states, router_logits, *others))
            if runner.gate is not None:
                router_logits, _ = runner.gate(hidden_states)
            interceptor({"hidden_states": hidden_states, "router_logits": router_logits}, lambda: _routed(run_once()))
            return run_once()

        with patched(runner, "_forward_impl", replacement):
            yield


def _routed(result: Any) -> Tensor:
    """The shared expert's output comes first, if there is one."""
    return result[1] if isinstance(result, tuple) else result
