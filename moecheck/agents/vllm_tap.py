"""Where the tap sits in vLLM: inside its MoE operator, which torch.compile does not look into and graphs capture."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from .tap import HEAD, Batch, Tap, TapFacts
from .wire import Tensors


def install(worker: Any, runners: Mapping[int, Any]) -> Tap:
    """`runners` are the model's MoE runners, by layer."""
    tap = _tap_in(worker, runners)
    worker.execute_model = _tapped_step(tap, worker.model_runner, worker.execute_model)
    return tap


def install_in_drafter(worker: Any, runners: Mapping[int, Any]) -> Tap:
    """A drafter runs in `sample_tokens`, for the requests of the `execute_model` before."""
    tap, execute_model, sample_tokens = _tap_in(worker, runners), worker.execute_model, worker.sample_tokens
    requests: list[str] = []

    def note_requests(_: Any, scheduler_output: Any, *others: Any, **named: Any) -> Any:
        requests[:] = scheduler_output.num_scheduled_tokens
        return execute_model(scheduler_output, *others, **named)

    def tapped(_: Any, *arguments: Any, **named: Any) -> Any:
        with tap.step(partial(Batch.of_drafter, requests, worker.model_runner.device)):
            return sample_tokens(*arguments, **named)

    worker.execute_model, worker.sample_tokens = MethodType(note_requests, worker), MethodType(tapped, worker)
    return tap


def _tap_in(worker: Any, runners: Mapping[int, Any]) -> Tap:
    config = worker.vllm_config
    parts = ["input", "output"]
    if any(runner.shared_experts is not None for runner in runners.values()):
        parts.append("shared")
    device = next(worker.get_model().parameters()).device
    blank_row = torch.zeros(config.model_config.get_hidden_size(), dtype=config.model_config.dtype, device=device)
    facts = TapFacts([], config.scheduler_config.max_num_seqs, config.cache_config.cache_dtype)
    tap = Tap(list(runners), parts, blank_row, config.compilation_config.max_cudagraph_capture_size or 0, facts)
    for number, runner in runners.items():
        runner._forward_impl = _tapped_operator(tap, number, runner._forward_impl)
    return tap


def _tapped_operator(tap: Tap, number: int, run: Callable[..., Any]) -> Callable[..., Any]:
    def tapped(hidden_states: Tensor, *others: Any, **named: Any) -> Any:
        return tap.around(number, hidden_states, lambda: run(hidden_states, *others, **named), _outputs)

    return tapped


def _outputs(result: Any) -> Tensors:
    """The routed scale, the sum of the two and the all-reduce come after the operator."""
    if isinstance(result, tuple):
        return {"shared": result[0], "output": result[1]}
    return {"output": result}


def _tapped_step(tap: Tap, model_runner: Any, run: Callable[..., Any]) -> Callable[..., Any]:
    read_batch = _batch_reader(model_runner)

    def tapped(scheduler_output: Any, *others: Any, **named: Any) -> Any:
        if not scheduler_output.total_num_scheduled_tokens:
            return run(scheduler_output, *others, **named)
        with tap.step(partial(read_batch, scheduler_output)):
            result = run(scheduler_output, *others, **named)
            if (normed := getattr(model_runner.execute_model_state, "hidden_states", None)) is not None:
                tap.after(HEAD, normed)
        return result

    return tapped


def _batch_reader(model_runner: Any) -> Callable[[Any], Batch]:
    """The first model runner keeps its batch. The second only passes it around."""
    if not hasattr(model_runner, "prepare_inputs"):
        return partial(_first_runners_batch, model_runner)
    prepare = model_runner.prepare_inputs
    prepared: list[Any] = []

    def keeping(*arguments: Any, **named: Any) -> Any:
        prepared[:] = [prepare(*arguments, **named)]
        return prepared[0]

    model_runner.prepare_inputs = keeping
    return lambda _: _second_runners_batch(prepared[0])


def _first_runners_batch(model_runner: Any, scheduler_output: Any) -> Batch:
    requests = [(name, scheduler_output.num_scheduled_tokens[name]) for name in model_runner.input_batch.req_ids]
    return Batch(requests, model_runner.input_ids.gpu, model_runner.positions)


def _second_runners_batch(batch: Any) -> Batch:
    counts = batch.query_start_loc[: len(batch.req_ids) + 1].diff().tolist()
    return Batch(list(zip(batch.req_ids, counts, strict=True)), batch.input_ids, batch.positions)
