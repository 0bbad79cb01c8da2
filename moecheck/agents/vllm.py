"""The agent for vLLM, loaded as a general plugin."""

import inspect
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from . import faults, server, tap, vllm_tap
from .dither import norm_weights
from .model import Layout, Model
from .vllm_context import ENGINE, ForwardContext, Site
from .vllm_layer import layer_of


@cache  # vLLM loads its plugins several times in one process
def load() -> None:
    with server.loading():
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        agent = server.start(find_model)
        server.wrap(WorkerWrapperBase, "execute_model", partial(_execute_model, agent))
        server.wrap(WorkerWrapperBase, "__getattr__", partial(_method_of_worker, agent))


def _execute_model(
    agent: server.AgentServer, run: Callable[..., Any], wrapper: Any, scheduler_output: Any, *others: Any, **named: Any
) -> Any:
    if not scheduler_output.total_num_scheduled_tokens:  # no forward pass, and other data ranks may not have this call
        with agent.step_lock.working():
            return run(wrapper, scheduler_output, *others, **named)
    with agent.step(wrapper.worker):
        output = run(wrapper, scheduler_output, *others, **named)
        agent.step_lock.is_mid_step = output is None  # sample_tokens comes next, with the drafter and the balancing
        return output


def _method_of_worker(agent: server.AgentServer, find: Callable[[Any, str], Any], wrapper: Any, name: str) -> Any:
    """The wrapper hands all other work on to its worker."""
    method = find(wrapper, name)
    if not inspect.ismethod(method):
        return method

    def guarded(*arguments: Any, **named: Any) -> Any:
        is_dummy = name == "execute_dummy_batch"  # the step of an idle data rank
        with agent.step(wrapper.worker, is_dummy) if is_dummy else agent.step_lock.working():
            if name == "sample_tokens":
                agent.step_lock.is_mid_step = False
            result = method(*arguments, **named)
            if name == "load_model" and tap.is_asked_for():
                with server.loading():
                    _install_taps(wrapper.worker)
            if name == "compile_or_warm_up_model":  # or a replica that has had no request would go unseen
                agent.open(wrapper.worker)
            return result

    return guarded


def _install_taps(worker: Any) -> None:
    sites = list(_sites(worker))
    if _why_untraceable(sites):
        return
    worker.moecheck_tap = vllm_tap.install(worker, {site.number: site.runner for site in sites if not site.is_drafter})
    if drafters := {site.number: site.runner for site in sites if site.is_drafter}:
        worker.moecheck_drafter_taps = [vllm_tap.install_in_drafter(worker, drafters)]


def _why_untraceable(sites: list[Site]) -> str | None:
    if any(site.runner.moe_config.is_sequence_parallel for site in sites):
        return "has sequence parallelism, and so each rank has only a part of a step's rows"
    if any(site.is_latent for site in sites):
        return "runs a model with latent experts. The tap holds only their rows, so no such model can be traced"
    return None


def _sites(worker: Any) -> Iterator[Site]:
    for name, runner, block in _runners(worker.get_model()):
        yield Site(int(re.findall(r"\.(\d+)\.", name)[0]), runner, block, is_drafter=False)
    drafter = worker.get_draft_model() if hasattr(worker.model_runner, "get_draft_model") else None
    depth = worker.vllm_config.model_config.hf_text_config.num_hidden_layers
    for number, (_, runner, block) in enumerate(() if drafter is None else _runners(drafter), start=depth):
        yield Site(number, runner, block, is_drafter=True)


def _runners(model: torch.nn.Module) -> Iterator[tuple[str, Any, Any]]:
    for name, module in model.named_modules():
        if all(hasattr(module, part) for part in ("routed_experts", "router", "moe_config")):
            yield name, module, model.get_submodule(name.rpartition(".")[0])


def find_model(worker: Any) -> Model:
    config, model, sites = worker.vllm_config, worker.get_model(), list(_sites(worker))
    context = ForwardContext(worker, sites)
    device, graphs = next(model.parameters()).device, config.compilation_config.cudagraph_mode
    return Model(
        layers=[layer_of(site, context) for site in sites],
        device=device,
        dtype=config.model_config.dtype,
        hidden_size=config.model_config.get_hidden_size(),
        layout=_layout(config.parallel_config),
        max_tokens=config.scheduler_config.max_num_batched_tokens,
        has_graphs=device.type != "cpu" and graphs.name != "NONE",
        engine=ENGINE,
        drafter=_drafters_checkpoint(config),
        norm_weights=norm_weights(model),
        tap=getattr(worker, "moecheck_tap", None),
        drafter_taps=getattr(worker, "moecheck_drafter_taps", ()),
        untraceable=_why_untraceable(sites),
        module=model,
        kv_cache=partial(_kv_cache, model),
    )


def _layout(parallel: Any) -> Layout:
    rebalances = parallel.enable_eplb and getattr(parallel.eplb_config, "rebalance", True)
    return Layout(
        ranks=parallel.world_size * parallel.data_parallel_size,
        data_rank=parallel.data_parallel_rank,
        rebalance_interval=parallel.eplb_config.step_interval if rebalances else None,
    )


def _drafters_checkpoint(config: Any) -> str | None:
    drafter = getattr(config.speculative_config, "draft_model_config", None)
    if drafter is None or drafter.model == config.model_config.model:
        return None
    return drafter.model


def _kv_cache(model: torch.nn.Module, layer: int) -> list[Tensor]:
    caches = (getattr(module, "kv_cache", None) for module in faults.in_layer(model, layer, ""))
    return [cache for cache in caches if isinstance(cache, Tensor)]
