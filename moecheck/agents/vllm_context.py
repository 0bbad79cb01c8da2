"""What vLLM needs around a call of a MoE layer: a forward context, which may be a plugin's own."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .environment import distribution_of
from .model import Result, Unsupported, patched

ENGINE = "vllm"


@dataclass(frozen=True)
class Site:
    number: int
    runner: Any
    block: Any
    is_drafter: bool

    @property
    def is_latent(self) -> bool:
        """Its experts work between two projections."""
        return getattr(self.runner, "routed_output_transform", None) is not None


def is_stock(code: Any) -> bool:
    return distribution_of(code, ENGINE) == ENGINE


class ForwardContext:
    def __init__(self, worker: Any, sites: Sequence[Site]) -> None:
        self.worker, self._sites = worker, sites
        self._needs_own_step: bool | None = None  # the first call tells

    def run(self, row_counts: Sequence[int], work: Callable[[], Result]) -> Result:
        if self._needs_own_step:
            return self._in_own_step(row_counts, work)
        may_be_plugins_context = self._needs_own_step is None and self._has_plugin()
        self._needs_own_step = False
        try:
            with self._stock_context(row_counts):
                return work()
        except Exception:
            if not may_be_plugins_context:
                raise
        self._needs_own_step = True
        return self._in_own_step(row_counts, work)

    def _has_plugin(self) -> bool:
        runner = self._sites[0].runner
        parts = (self.worker.model_runner, runner, runner.routed_experts.quant_method)
        return not all(map(is_stock, (*map(type, parts), type(runner)._forward_impl)))

    def _tokens(self, row_counts: Sequence[int]) -> int:
        return row_counts[self.worker.vllm_config.parallel_config.data_parallel_rank]

    @contextmanager
    def _stock_context(self, row_counts: Sequence[int]) -> Iterator[None]:
        from vllm.forward_context import set_forward_context

        across = torch.tensor(row_counts, dtype=torch.int32, device="cpu") if len(row_counts) > 1 else None
        sizes = {"num_tokens": self._tokens(row_counts), "num_tokens_across_dp": across}
        with torch.inference_mode(), set_forward_context(None, self.worker.vllm_config, **sizes), _for_any_layer():
            yield

    def _in_own_step(self, row_counts: Sequence[int], work: Callable[[], Result]) -> Result:
        """In the first MoE layer of a dummy step of that size. The step runs to its end, with no other experts."""
        done: Future[Result] = Future()
        skipping = ExitStack()

        def skip_all() -> None:
            for site in self._sites:
                skipping.enter_context(patched(site.runner, "_forward_impl", partial(instead, site.runner)))

        def instead(runner: Any, hidden_states: Tensor, _: Tensor, shared_input: Tensor, *others: Any) -> Any:
            if not done.done():
                skipping.close()
                _settle(done, work)
                skip_all()
            routed = torch.zeros_like(hidden_states)
            return routed if runner.shared_experts is None else (torch.zeros_like(shared_input), routed)

        with skipping:
            skip_all()
            _dummy_step(self.worker.model_runner, self._tokens(row_counts))
        if not done.done():
            raise Unsupported("has no --enforce-eager, and so compiles the MoE layers of its plugin")
        return done.result()


def _settle(done: Future[Result], work: Callable[[], Result]) -> None:
    """An error must not break off the step, which would leave the engine's state half changed."""
    try:
        with _for_any_layer():
            done.set_result(work())
    except Exception as error:
        done.set_exception(error)


@contextmanager
def _for_any_layer() -> Iterator[None]:
    """Or each call would be taken for the step's next layer, and its rows for the step's padding."""
    from vllm.forward_context import get_forward_context

    context = get_forward_context()
    with patched_fields(context, all_moe_layers=None, is_padding=None):
        yield


@contextmanager
def patched_fields(owner: Any, **fields: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in fields if hasattr(owner, name)}
    try:
        for name in before:
            setattr(owner, name, fields[name])
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


def _dummy_step(model_runner: Any, tokens: int) -> None:
    """With no graph. The first model runner is told so, and the second replays none while it profiles."""
    from vllm.config import CUDAGraphMode

    takes = inspect.signature(model_runner._dummy_run).parameters
    settings: dict[str, Any] = {"skip_eplb": True, "remove_lora": False, "allow_microbatching": False}
    if "cudagraph_runtime_mode" in takes:
        settings["cudagraph_runtime_mode"] = CUDAGraphMode.NONE
    else:
        settings |= {"is_profile": True, "skip_attn": True}
    model_runner._dummy_run(tokens, **{name: value for name, value in settings.items() if name in takes})
