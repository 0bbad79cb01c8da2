"""A checkpoint's activation format, simulated: each matrix's inputs are rounded as the checkpoint says."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from moecheck.engines.transformers.checkpoint import Checkpoint
from moecheck.engines.transformers.kernels import loop_over_experts, multiply_in_fp32
from moecheck.formats.activations import ACTIVATION_FORMATS
from moecheck.formats.matrix import Inputs


def can_simulate(inputs: Inputs | None) -> bool:
    return inputs is not None and inputs.name in ACTIVATION_FORMATS and inputs.scaling is not None


def simulated_experts(experts: Any, hidden_states: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    """The `reference` loop, with `experts.inputs` and `experts.input_peaks`."""
    return loop_over_experts(experts, hidden_states.float(), topk_ids, topk_weights, _multiply).to(hidden_states.dtype)


class DenseInputs:
    """Of attention, dense layers and shared experts."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._is_paused = checkpoint, False
        self._modules = {name: found for name, found in checkpoint.dense_inputs().items() if can_simulate(found[0])}
        formats = [ACTIVATION_FORMATS[inputs.name] for inputs, _ in self._modules.values()]
        self.coarsest = min(formats, key=lambda found: found.bits).name if formats else None

    def attach(self, model: nn.Module) -> None:
        for name, (inputs, key) in self._modules.items():
            module = model.get_submodule(name)
            if isinstance(module, nn.Linear):
                hook = partial(self._round, inputs, self._checkpoint.input_peak(key).to(module.weight.device))
                module.register_forward_pre_hook(hook, prepend=True)  # before ranks wrap the rows

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def _round(self, inputs: Inputs, peak: Tensor, _: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        (rows,) = arguments
        if self._is_paused:
            return rows
        return round_inputs(inputs, rows.reshape(-1, rows.shape[-1]).float(), peak).reshape(rows.shape).to(rows.dtype)


def _multiply(experts: Any, name: str, expert: int, rows: Tensor) -> Tensor:
    if can_simulate(experts.inputs):
        peak = None if experts.input_peaks is None else experts.input_peaks[expert, int(name == "down_proj")]
        rows = round_inputs(experts.inputs, rows, peak)
    return multiply_in_fp32(experts, name, expert, rows)


def round_inputs(inputs: Inputs, rows: Tensor, static_peak: Tensor | None) -> Tensor:
    assert inputs.scaling is not None
    peak = static_peak if inputs.is_static else None
    if inputs.scaling.depends_on_call:
        peak = rows.abs().amax()
    return ACTIVATION_FORMATS[inputs.name].round_trip(rows, inputs.scaling, peak)
