"""The agent for vLLM, loaded as a general plugin."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from itertools import groupby
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import door, faults, tap, vllm_tap
from .dither import norm_weights
from .model import Interceptor, LayerFacts, Model, Unsupported, patched
from .wire import Tensors, dtype_name

ROUTING: tuple[str, ...] = ("topk_ids", "topk_weights", "router_logits")
SIZES_ASKED = (*range(1, 1025), *(2**power for power in range(11, 18)))


def load() -> None:
    with door.loading():
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        agent = door.guard_steps(WorkerWrapperBase, "execute_model", find_model)
        for method in ("sample_tokens", "execute_dummy_batch", "load_model"):
            if not hasattr(WorkerWrapperBase, method):
                setattr(WorkerWrapperBase, method, _handed_on(method))
        agent.guard_other_work(WorkerWrapperBase, "sample_tokens")  # drafters run there
        agent.guard_step(WorkerWrapperBase, "execute_dummy_batch")  # the only step of an idle data-parallel rank
        if tap.is_asked_for():
            door.call_after(WorkerWrapperBase, "load_model", _install_tap)


def _handed_on(method: str) -> Callable[..., Any]:
    """The wrapper has no such method of its own, and hands it on to its worker."""
    return lambda wrapper, *arguments, **named: getattr(wrapper.worker, method)(*arguments, **named)


def _install_tap(wrapper: Any) -> None:
    # Under sequence parallelism a rank has only its share of a step's rows.
    if not wrapper.vllm_config.parallel_config.use_sequence_parallel_moe:
        runners = {_layer_number(name): runner for name, runner in _runners(wrapper.get_model()).items()}
        wrapper.moecheck_tap = vllm_tap.install(wrapper.worker, runners)


def _runners(model: torch.nn.Module) -> dict[str, Any]:
    parts = ("routed_experts", "router", "moe_config")
    return {name: module for name, module in model.named_modules() if all(hasattr(module, part) for part in parts)}


def _layer_number(name: str) -> int:
    return int(re.findall(r"\.(\d+)\.", name)[0])


def find_model(worker: Any) -> Model:
    config, model = worker.vllm_config, worker.get_model()
    parallel, max_tokens = config.parallel_config, config.scheduler_config.max_num_batched_tokens
    if parallel.use_sequence_parallel_moe:
        raise Unsupported("has data and sequence parallelism")
    uncallable = None
    if parallel.data_parallel_size > 1 or parallel.enable_eplb:
        uncallable = "has data parallelism, or balances its experts' load"
    layers = [
        VllmLayer(name, runner, model.get_submodule(name.rpartition(".")[0]), max_tokens)
        for name, runner in _runners(model).items()
    ]
    device, graphs = next(model.parameters()).device, config.compilation_config.cudagraph_mode
    return Model(
        layers=layers,
        device=device,
        dtype=config.model_config.dtype,
        ranks=parallel.world_size * parallel.data_parallel_size,
        max_tokens=max_tokens,
        has_graphs=device.type == "cuda" and graphs.name != "NONE",
        calling=partial(_calling, config),
        norm_weights=norm_weights(model),
        tap=getattr(worker, "moecheck_tap", None),
        uncallable=uncallable,
        module=model,
        kv_cache=partial(_kv_cache, model),
    )


def _kv_cache(model: torch.nn.Module, layer: int) -> list[Tensor]:
    caches = (getattr(module, "kv_cache", None) for module in faults.in_layer(model, layer, ""))
    return [cache for cache in caches if isinstance(cache, Tensor)]


@contextmanager
def _calling(config: Any, tokens: int) -> Iterator[None]:
    from vllm.forward_context import get_forward_context, set_forward_context

    with torch.inference_mode(), set_forward_context(None, config, num_tokens=tokens):
        get_forward_context().all_moe_layers = None  # or each call would be taken for the model's first layer
        yield


class VllmLayer:
    def __init__(self, name: str, runner: Any, block: Any, max_tokens: int) -> None:
        self._name, self._runner, self._block, self._max_tokens = name, runner, block, max_tokens
        self._experts, self._method = runner.routed_experts, runner.routed_experts.quant_method

    @cached_property
    def facts(self) -> LayerFacts:
        config, formats = self._runner.moe_config, self._method.moe_quant_config
        kernel = getattr(self._method.moe_kernel, "fused_experts", self._method)
        weights = getattr(formats, "weight_quant_dtype", None)
        # Marlin quantizes its own inputs, if at all.
        activations = getattr(formats, "quant_dtype", None) or getattr(kernel, "input_dtype", None)
        can_capture = self._method.is_monolithic and hasattr(self._experts, "routing_sink")
        return LayerFacts(
            number=_layer_number(self._name),
            kernels=self._kernels(kernel),
            weights=weights and dtype_name(weights),
            activations=activations and dtype_name(activations),
            takes_logits=self._method.is_monolithic,
            shards=config.tp_size,
            experts_are_reduced=self._runner._fused_output_is_reduced,
            block_is_reduced=not config.skip_final_all_reduce,
            shows_choice=can_capture and getattr(kernel, "supports_routing_replay_capture", bool)(),
        )

    def run_experts(self, call: Tensors) -> Tensor:
        hidden_states = call["hidden_states"]
        padding = self._runner.moe_config.hidden_dim - hidden_states.shape[1]
        if padding and not self._method.skip_forward_padding:
            hidden_states = F.pad(hidden_states, (0, padding))
        if self.facts.takes_logits:
            output = self._experts.forward_monolithic(x=hidden_states, router_logits=call["router_logits"])
        else:
            routing = {name: call[name] for name in ("topk_weights", "topk_ids")}
            output = self._experts.forward_modular(x=hidden_states, **routing)
        if not isinstance(output, Tensor):
            raise Unsupported("leaves the sum over a token's experts to a later kernel")
        return output

    def run_choice(self, call: Tensors) -> Tensor:
        shape = (len(call["hidden_states"]), self._runner.moe_config.experts_per_token)
        topk_ids = call["hidden_states"].new_full(shape, -1, dtype=torch.int16)
        sink = SimpleNamespace(buffer=topk_ids, capture_fn=lambda _: None)
        before, self._experts.routing_sink = self._experts.routing_sink, sink
        try:
            self.run_experts(call)
        finally:
            self._experts.routing_sink = before
        return topk_ids

    def run_block(self, hidden_states: Tensor) -> Tensor:
        try:
            output = self._block(hidden_states)
        except Exception:
            # The shared expert's output is still in its slot, and the server's next step would assert on that.
            if (shared := self._runner.shared_experts) is not None:
                shared._output = [None, None]
            raise
        if output.dtype == torch.float16 and self._divides_by_routed_scale():
            return output * self._runner.routed_scaling_factor
        return output

    def intercepted(self, interceptor: Interceptor) -> AbstractContextManager[None]:
        entry = "forward_monolithic" if self.facts.takes_logits else "forward_modular"
        run = getattr(self._experts, entry)

        def replacement(x: Tensor, **others: Any) -> Tensor:
            routing = {name: others[name] for name in ROUTING if name in others}
            return interceptor({"hidden_states": x, **routing}, partial(run, x=x, **others))

        return patched(self._experts, entry, replacement)

    def output_factors(self, expert: int) -> list[Tensor]:
        if (local := self._experts._map_global_expert_id_to_local_expert_id(expert)) < 0:
            return []
        down = self._method.moe_quant_config._w2
        scale = down.scale
        if hasattr(scale, "weight_scale"):  # of the triton_kernels library
            scale = scale.weight_scale.storage.data
        factors = (down.alpha_or_gscale, scale, getattr(self._experts, "w2_weight", None))
        factor = next(part for part in factors if part is not None)
        return [part[local] for part in (factor, down.bias) if part is not None]

    def _divides_by_routed_scale(self) -> bool:
        """Against overflow in fp16, some models divide their whole residual stream by it."""
        if self._runner.shared_experts is None:
            return False
        if mode := getattr(self._runner, "routed_scale_mode", None):
            return mode.name == "OUTPUT_FP16_GUARD"
        return type(self._block).__name__ == "DeepseekV2MoE"  # before vLLM had that setting

    def _kernels(self, kernel: Any) -> list[tuple[int, str]]:
        if not hasattr(kernel, "_select_experts_impl"):
            return [(1, type(kernel).__name__)]
        first, second = self._experts.w13_weight, self._experts.w2_weight
        rows = first.new_empty(self._max_tokens, self._runner.moe_config.hidden_dim)

        def chosen(tokens: int) -> str:
            return type(kernel._select_experts_impl(rows[:tokens], first, second)).__name__

        sizes = [tokens for tokens in SIZES_ASKED if tokens <= self._max_tokens]
        return [(next(tokens), name) for name, tokens in groupby(sizes, chosen)]
