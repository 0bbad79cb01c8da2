"""The agent for SGLang, loaded as a plugin.

Settings come from the runtime context, since `server_args` holds them before their defaults are resolved.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

from . import server, sglang_tap, tap
from .dither import norm_weights
from .model import Layout, Model, Unsupported
from .sglang_layer import ENGINE, SglangLayer, has_all_to_all, has_dp_attention, in_scope


@cache
def load() -> None:
    with server.loading():
        from sglang.srt.managers.scheduler import Scheduler
        from sglang.srt.model_executor.model_runner import ModelRunner

        runners: list[Any] = []  # the model's, and then its drafter's
        agent = server.start(lambda _: find_model(runners))
        server.call_after(ModelRunner, "load_model", partial(_note_runner, runners))
        server.call_after(Scheduler, "__init__", partial(_tap_drafters_steps, runners))
        server.wrap(Scheduler, "process_input_requests", partial(_between_steps, agent))
        agent.guard_step(Scheduler, "run_batch")


def _between_steps(
    agent: server.AgentServer, run: Callable[..., Any], scheduler: Any, *others: Any, **named: Any
) -> Any:
    """The scheduler never rests, and its ranks talk even when idle. So it has the lock but here, once in each round."""
    agent.open(scheduler)
    agent.step_lock.release()
    agent.step_lock.acquire()
    return run(scheduler, *others, **named)


def _note_runner(runners: list[Any], runner: Any) -> None:
    if runner in runners:
        return
    runners.append(runner)
    if not tap.is_asked_for() or _why_untraceable():
        return
    blocks = {number: block for number, owner, _, block in _sites(runners) if owner is runner}
    if not runner.is_draft_worker:
        runner.moecheck_tap = sglang_tap.install(runner, blocks)
    elif blocks:
        runner.moecheck_tap = sglang_tap.tap_in(runner, blocks)


def _tap_drafters_steps(runners: Sequence[Any], scheduler: Any) -> None:
    if taps := _drafter_taps(runners):
        sglang_tap.tap_drafters_steps(scheduler.draft_worker, taps, next(runners[0].model.parameters()).device)


def _drafter_taps(runners: Sequence[Any]) -> list[tap.Tap]:
    return [runner.moecheck_tap for runner in runners[1:] if hasattr(runner, "moecheck_tap")]


def _sites(runners: Sequence[Any]) -> Iterator[tuple[int, Any, Any, Any]]:
    """Each MoE layer's number, model runner, experts and block."""
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

    next_of_drafter = runners[0].model_config.hf_text_config.num_hidden_layers
    for runner in runners:
        for name, experts in runner.model.named_modules():
            if not isinstance(experts, FusedMoE):
                continue
            number = next_of_drafter if runner.is_draft_worker else experts.layer_id
            next_of_drafter += runner.is_draft_worker
            yield number, runner, experts, runner.model.get_submodule(name.rpartition(".")[0])


def find_model(runners: Sequence[Any]) -> Model:
    from sglang.srt.runtime_context import get_exec

    runner, *drafters = runners
    with in_scope(runner):
        _require_known_layout()
    device = next(runner.model.parameters()).device
    graphs = get_exec().graph.cuda_graph_config
    checkpoints = [each.model_config.model_path for each in drafters]
    return Model(
        layers=[SglangLayer(*site) for site in _sites(runners)],
        device=device,
        dtype=runner.dtype,
        hidden_size=runner.model_config.hidden_size,
        layout=_layout(),
        max_tokens=_max_tokens(),
        has_graphs={graphs.decode.backend, graphs.prefill.backend} != {"disabled"},
        engine=ENGINE,
        drafter=next((path for path in checkpoints if path != runner.model_config.model_path), None),
        norm_weights=norm_weights(runner.model),
        tap=getattr(runner, "moecheck_tap", None),
        drafter_taps=_drafter_taps(runners),
        untraceable=_why_untraceable(),
        module=runner.model,
        kv_cache=lambda layer: [runner.token_to_kv_pool.get_key_buffer(layer)],
    )


def _layout() -> Layout:
    """With DP attention alone, the rows are gathered before the block. With all-to-all, each rank has its own."""
    from sglang.srt.runtime_context import get_exec, get_parallel

    parallel, moe = get_parallel(), get_exec().moe
    replicas = getattr(parallel, "dp_size", 1)
    if has_dp_attention() and not hasattr(parallel, "num_dp_ranks"):  # before 1.0, dp_size counted attention's groups
        replicas = 1
    return Layout(
        ranks=parallel.tp_size * parallel.pp_size,
        data_rank=parallel.tp_rank if has_all_to_all() else 0,
        replica=(getattr(parallel, "dp_rank", None) or 0) if replicas > 1 else 0,
        replicas=replicas,
        rebalance_interval=moe.eplb_rebalance_num_iterations if moe.enable_eplb else None,
    )


def _max_tokens() -> int:
    from sglang.srt.runtime_context import get_parallel, get_schedule

    chunk, parallel = get_schedule().chunked_prefill_size, get_parallel()
    of_attention_group = chunk if chunk and chunk > 0 else get_schedule().max_prefill_tokens
    if has_all_to_all():
        return of_attention_group // parallel.attn_tp_size
    return of_attention_group * getattr(parallel, "attn_dp_size", 1)


def _why_untraceable() -> str | None:
    if has_dp_attention() or has_all_to_all():
        return "has DP attention or all-to-all, and so a block's rows are not those of its rank's requests"
    return None


def _require_known_layout() -> None:
    from sglang.srt.layers.moe import utils
    from sglang.srt.runtime_context import get_parallel

    for size in ("moe_dp_size", "dwdp_size"):
        if getattr(get_parallel(), size, 1) > 1:
            raise Unsupported(f"has --{size.replace('_', '-')}")
    if utils.should_use_flashinfer_cutlass_moe_fp4_allgather():
        raise Unsupported("gathers its rows in fp4, inside the experts' call")
