"""Where the tap sits in SGLang: around each MoE block, since nothing is compiled by default, and before the head."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from .tap import HEAD, Batch, Tap, TapFacts


def install(runner: Any, blocks: Mapping[int, Any]) -> Tap:
    """After the model is loaded and before the KV cache is sized, which then leaves room for the buffers."""
    tap = tap_in(runner, blocks, HEAD)
    for module in runner.model.modules():
        if type(module).__name__ == "LogitsProcessor":
            module.forward = _tapped_head(tap, module.forward)
    runner._forward_raw = _tapped_step(tap, runner._forward_raw)
    return tap


def tap_in(runner: Any, blocks: Mapping[int, Any], *later_sites: int) -> Tap:
    device = next(runner.model.parameters()).device
    blank_row = torch.zeros(runner.model_config.hidden_size, dtype=runner.dtype, device=device)
    # moecheck reads the KV cache's format and the number of slots from /server_info.
    tap = Tap([*blocks, *later_sites], ["input", "output"], blank_row, _largest_graph(runner), TapFacts([], 0, None))
    for number, block in blocks.items():
        block.forward = _tapped_block(tap, number, block.forward)
    return tap


def tap_drafters_steps(worker: Any, taps: Sequence[Tap], device: torch.device) -> None:
    """A drafter's graphs are replayed outside its runner, but inside this method and on its stream."""
    run = worker.forward_batch_generation

    def tapped(batch: Any, *others: Any, **named: Any) -> Any:
        requests = [request.rid for request in batch.reqs]
        with ExitStack() as steps:
            for tap in taps:
                steps.enter_context(tap.step(lambda: Batch.of_drafter(requests, device)))
            return run(batch, *others, **named)

    worker.forward_batch_generation = tapped


def _largest_graph(runner: Any) -> int:
    """In tokens. A prefill graph's sizes are tokens already, and a decode graph's are requests."""
    from sglang.srt.runtime_context import get_exec, get_spec

    graphs = get_exec().graph.cuda_graph_config
    tokens_a_request = get_spec().speculative_num_draft_tokens or 1
    sizes = [0]
    for phase, factor in ((graphs.decode, tokens_a_request), (graphs.prefill, 1)):
        if phase.backend != "disabled":
            sizes += [size * factor for size in phase.bs or ()]
    return max(sizes)


def _tapped_block(tap: Tap, number: int, run: Callable[..., Any]) -> Callable[..., Any]:
    def tapped(hidden_states: Tensor, *others: Any, **named: Any) -> Any:
        return tap.around(number, hidden_states, lambda: run(hidden_states, *others, **named), lambda y: {"output": y})

    return tapped


def _tapped_head(tap: Tap, run: Callable[..., Any]) -> Callable[..., Any]:
    def tapped(input_ids: Tensor, hidden_states: Tensor, *others: Any, **named: Any) -> Any:
        return tap.around(HEAD, hidden_states, lambda: run(input_ids, hidden_states, *others, **named), lambda _: {})

    return tapped


def _tapped_step(tap: Tap, run: Callable[..., Any]) -> Callable[..., Any]:
    def tapped(forward_batch: Any, *others: Any, **named: Any) -> Any:
        if not forward_batch.rids:
            return run(forward_batch, *others, **named)
        with tap.step(lambda: _batch(forward_batch)):
            return run(forward_batch, *others, **named)

    return tapped


def _batch(forward_batch: Any) -> Batch:
    names, mode = forward_batch.rids, forward_batch.forward_mode
    if mode.is_decode():
        counts = [1] * len(names)
    elif mode.is_target_verify():
        counts = [forward_batch.spec_info.draft_token_num] * len(names)
    else:
        counts = forward_batch.extend_seq_lens_cpu
    return Batch(list(zip(names, counts, strict=False)), forward_batch.input_ids, forward_batch.positions)
