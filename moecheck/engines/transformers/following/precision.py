"""A server's precision, simulated in fp32: its dtype, its quantized dense layers and its KV cache.

Only the size of the noise counts, so no server's values are matched.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moecheck.auditor.rounding import FULL_HEADROOM, RMS_OF_EPS, TF32, Random
from moecheck.engines.transformers.checkpoint import Checkpoint
from moecheck.engines.transformers.following.attention import ROUNDING, Rounding
from moecheck.engines.transformers.simulation import round_inputs
from moecheck.errors import Unsupported
from moecheck.formats.activations import ACTIVATION_FORMATS, ActivationFormat
from moecheck.formats.matrix import Inputs
from moecheck.tracer.judge import epsilon

ANGLE_ERROR = 2**-25  # of a rotary angle in fp32, for each position
MIN_DOMINANCE = 0.5  # which allows for kernels that truncate, and so shrink every term alike


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    kv_cache: str | None = None
    at_load: str | None = None  # the format that the server has quantized the weights to
    truncates_kv_cache: bool = False


class Simulation:
    def __init__(self, precision: Precision, checkpoint: Checkpoint, random: Random) -> None:
        self._dtype, self._checkpoint, self._random = precision.dtype, checkpoint, random
        self._at_load = _known_format(precision.at_load, "the dense layers are quantized at load to")
        self._kv_cache, self._truncates = precision.kv_cache, precision.truncates_kv_cache
        self._kv_format = _known_format(precision.kv_cache, "the KV cache is in")
        self._dense_inputs = checkpoint.dense_inputs()

    def round(self, values: Tensor) -> Tensor:
        """fp32 may be TF32, whose steps are fp16's."""
        return values.bfloat16().float() if self._dtype == torch.bfloat16 else TF32[0].rows(values)

    def dithered(self, values: Tensor, roundings: float) -> Tensor:
        """As after so many roundings of values that differ a little from these."""
        size = RMS_OF_EPS * epsilon(self._dtype) * roundings**0.5
        return values * (1 + size * self._random.normal(*values.shape))

    def resized(self, stream: Tensor, additions: int) -> Tensor:
        """No tap shows a stream's size, so the roundings of its largest columns add up from layer to layer.

        They do so at random, but a huge column also swallows whatever small is added to it.
        """
        squares = stream.square()
        dominance = (squares.norm(dim=1, keepdim=True) / squares.sum(dim=1, keepdim=True)).nan_to_num(0)
        roundings = additions**0.5 * dominance.clamp(min=MIN_DOMINANCE) + additions * dominance**4 / 2
        signs = self._random.normal(len(stream), 1).sign()
        return stream * (1 + RMS_OF_EPS * epsilon(self._dtype) * roundings * signs)

    def rotary(self, table: Any) -> Any:
        """Sines and cosines, [B, T, width] each."""
        if isinstance(table, tuple):
            return tuple(map(self.rotary, table))
        if not (isinstance(table, Tensor) and table.is_floating_point()):
            return table
        positions = torch.arange(table.shape[-2], device=table.device)[:, None]
        return self.round(table + ANGLE_ERROR * positions * self._random.normal(*table.shape))

    @contextmanager
    def applied(self, path: str, layer: nn.Module) -> Iterator[None]:
        """To a module that is loaded for this run alone, since its weights are changed."""
        with ExitStack() as undo:
            undo.callback(ROUNDING.reset, ROUNDING.set(self._attention_rounding()))
            for name, module in layer.named_modules(prefix=path):
                if next(module.parameters(recurse=False), None) is None:
                    continue
                for parameter in module.parameters(recurse=False):
                    parameter.data = self.round(parameter.data)
                if next(module.children(), None) is None:
                    undo.enter_context(module.register_forward_pre_hook(self._round_inputs))
                    undo.enter_context(module.register_forward_hook(self._round_output))
                if isinstance(module, nn.Linear):
                    self._quantize(name, module, undo)
            yield

    def _quantize(self, name: str, linear: nn.Linear, undo: ExitStack) -> None:
        stored, key = self._dense_inputs.get(name, (None, ""))
        if stored and stored.scaling and stored.name in ACTIVATION_FORMATS:
            inputs, peak = stored, self._checkpoint.input_peak(key).to(linear.weight.device)
        elif quant_format := (_known_format(stored.name, "dense inputs are in") if stored else self._at_load):
            inputs, peak = Inputs(quant_format.name, quant_format.scalings[0]), None
        else:
            return
        undo.enter_context(linear.register_forward_pre_hook(partial(_quantize_inputs, inputs, peak)))
        quant_format = ACTIVATION_FORMATS[inputs.name]
        # A server may quantize stored fp8 again: to one scale for fused matrices, or to powers of two.
        if not stored or quant_format.name == "fp8":
            linear.weight.data = quant_format.round_trip(linear.weight.data, headroom=self._headroom())

    def _attention_rounding(self) -> Rounding:
        """With a cache in fp8, some GPU kernels have the queries and the softmax in fp8 too."""
        if self._kv_format is None:
            return Rounding(self.round, self.round)
        as_in_cache = partial(self._as_in_cache, self._kv_format, self._headroom())
        return Rounding(as_in_cache, self.round if self._truncates else as_in_cache)

    def _as_in_cache(self, kv_format: ActivationFormat, headroom: float, values: Tensor) -> Tensor:
        if kv_format.name != "fp8":
            return kv_format.round_trip(values.flatten(0, -2), headroom=headroom).view(values.shape)
        dtype = torch.float8_e5m2 if "e5m2" in (self._kv_cache or "") else torch.float8_e4m3fn
        scaled = (values * headroom).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
        stored = scaled.to(dtype)
        if self._truncates:  # the code before a value's is the next one towards zero
            is_rounded_up = stored.float().abs() > scaled.abs()
            stored = (stored.view(torch.uint8) - is_rounded_up.byte()).view(dtype)
        return stored.float() / headroom

    def _headroom(self) -> float:
        """So that each draw rounds to other values."""
        return 1 + FULL_HEADROOM * (1 + float(self._random.uniform(1)))

    def _round_inputs(self, _: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(self._round_output(_, (), argument) for argument in arguments)

    def _round_output(self, _: nn.Module, arguments: tuple[Any, ...], output: Any) -> Any:
        return self.round(output) if isinstance(output, Tensor) and output.dtype == torch.float32 else output


def _quantize_inputs(inputs: Inputs, peak: Tensor | None, _: nn.Module, arguments: tuple[Tensor]) -> Tensor:
    (rows,) = arguments
    return round_inputs(inputs, rows.reshape(-1, rows.shape[-1]), peak).reshape(rows.shape)


def _known_format(name: str | None, subject: str) -> ActivationFormat | None:
    """A name may go on with the kind of its scales, as fp8-block and fp8_per_channel do."""
    if name is None:
        return None
    for known, quant_format in ACTIVATION_FORMATS.items():
        if name.removeprefix("w8a8_").replace("mxfp8", "fp8").startswith(known):
            return quant_format
    raise Unsupported(f"{subject} {name}, whose rounding is not known here")
