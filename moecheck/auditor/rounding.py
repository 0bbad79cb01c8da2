"""The ways in which a correct kernel rounds, as changes to the oracle's two products."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from moecheck.auditor.matmul import full_precision
from moecheck.auditor.model import Matrix, Transform
from moecheck.auditor.oracle import FIRST, SECOND, Batch, Oracle
from moecheck.auditor.protocol import Call
from moecheck.formats.activations import FP8_MAX, ActivationFormat, Scaling, nearest_fp8
from moecheck.formats.weights import WEIGHT_FORMATS

RMS_OF_EPS = 0.21  # the root mean square of a rounding's relative error, as a share of the dtype's epsilon
SPLIT_K = 4  # any kernel may add this many partial sums in its own dtype
FULL_HEADROOM = 0.25  # scales that are up to this much larger round independently of the modelled ones
SMALLER_CALL = 0.25  # the least share of its rows' peak that a simulated call's peak is
MAX_DRAWN_ON_CPU = 2**16
TRUNCATION_GAIN = 0.9972  # of one truncation to bf16, on average


class Random:
    """Seeded numbers that are the same on every device, but for large draws of noise."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._generator, self._device = torch.Generator().manual_seed(seed), device
        self._on_device = torch.Generator(device).manual_seed(seed) if device.type != "cpu" else None

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, dtype=torch.float32, device="cpu").to(self._device)

    def normal(self, *shape: int) -> Tensor:
        if self._on_device and math.prod(shape) > MAX_DRAWN_ON_CPU:
            return torch.randn(shape, generator=self._on_device, dtype=torch.float32, device=self._device)
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu").to(self._device)

    def picks(self, choices: int, count: int) -> Tensor:
        """Each choice once before any comes again, and in no order that repeats."""
        return self.uniform(-(-count // choices), choices).argsort(dim=1).flatten()[:count]


@dataclass(frozen=True)
class Operands:
    """A rounding of the weights, and perhaps of the rows, that is the same in every call."""

    words: str
    weights: Callable[[Tensor], Tensor]
    rows: Callable[[Tensor], Tensor] = lambda rows: rows
    product: Callable[[Tensor, int], Tensor] = lambda product, stage: product


def _dropping(bits: int, half_step: int = 0) -> Callable[[Tensor], Tensor]:
    """Clears fp32's lowest bits: 13 for TF32, and 16 for bf16. Without a `half_step`, that truncates."""
    return lambda values: ((values.contiguous().view(torch.int32) + half_step) >> bits << bits).view(torch.float32)


def _truncated_product(product: Tensor, stage: int) -> Tensor:
    """The second is truncated one to three times on its way to the sum. Only the mean of that can be predicted."""
    return _dropping(16)(product) if stage == FIRST else product * TRUNCATION_GAIN**2


def fp8_with_power_of_two_scales(weight: Tensor) -> Tensor:
    blocks = WEIGHT_FORMATS["fp8-block"]
    scale = blocks.spread((blocks.block_peaks(weight).clamp(min=1e-30) / FP8_MAX).log2().ceil().exp2(), weight.shape)
    return nearest_fp8(weight / scale) * scale


TF32 = (
    Operands("TF32", _dropping(13, 0x1000), _dropping(13, 0x1000)),
    Operands("TF32, truncated", _dropping(13), _dropping(13)),
)
BF16_WEIGHTS = Operands("weights dequantized in bf16", lambda weight: weight.bfloat16().float())
TRUNCATED = Operands("bf16, truncated", lambda weight: weight, _dropping(16))
ALL_TRUNCATED = Operands("bf16, truncated at every cast", lambda weight: weight, _dropping(16), _truncated_product)
REQUANTIZED = Operands("weights quantized again with power-of-two scales", fp8_with_power_of_two_scales)


@dataclass(frozen=True)
class Spread:
    """How far simulated kernels differ from the modelled one, in their first product."""

    headroom: float = FULL_HEADROOM
    error_factor: float = 1.0


USUAL_SPREAD = Spread()


@dataclass(frozen=True)
class Rounding:
    dtype: torch.dtype  # of each product
    activations: ActivationFormat | None = None
    scaling: Scaling | None = None
    operands: Operands | None = None
    sum_tile: int | None = None  # the sum is rounded to `dtype` after each so many terms
    shards: int = 1  # of the second product's inputs, each with scales of its own
    peaks: Tensor | None = None  # [E, 2], for a scale that is wider than a token
    quantizes_product: bool = False  # the first one, like its inputs, for an activation kernel to read
    ignores_calibration: bool = False  # `peaks` stand for a scale of 1, where the checkpoint has static ones

    def __str__(self) -> str:
        parts = []
        if self.activations and self.ignores_calibration:
            parts.append(f"{self.activations.name} activations with a static scale of 1")
        elif self.activations:
            parts.append(f"{self.activations.name} activations with {self.scaling}")
        if self.quantizes_product:
            parts.append("the first product quantized likewise")
        if self.operands:
            parts.append(self.operands.words)
        if self.sum_tile:
            parts.append(f"partial sums in {dtype_name(self.dtype)}, of about {self.sum_tile} terms each")
        return ", and ".join(parts) or f"plain {dtype_name(self.dtype)}"

    @property
    def depends_on_call(self) -> bool:
        return bool(self.scaling and self.scaling.depends_on_call)

    def for_call(self, oracle: Oracle, call: Call, every_slot: bool = True) -> "Rounding":
        """With the scales that this call's rows set. `every_slot`: those of weight zero count too."""
        if not (self.scaling and self.scaling.depends_on_call):
            return self
        call = oracle.as_multiplied(call)
        peaks = call.hidden_states.new_zeros(int(call.topk_ids.max()) + 1, 2, dtype=torch.float32)
        bound = replace(self, peaks=peaks)
        if every_slot:
            call = replace(call, topk_weights=torch.ones_like(call.topk_weights))
        is_for_all = self.scaling.scope == "call"

        def raise_peaks(stage: int, owners: Tensor, row_peaks: Tensor) -> None:
            peaks[:, stage].scatter_reduce_(0, owners, row_peaks.nan_to_num(0, 0), "amax")
            if is_for_all:
                peaks[:, stage] = peaks[:, stage].max()

        hidden_states, (tokens, slots) = call.hidden_states.float(), call.topk_weights.nonzero(as_tuple=True)
        raise_peaks(FIRST, call.topk_ids[tokens, slots], hidden_states.abs().amax(dim=1)[tokens])
        for batch, tokens, _ in oracle.batches(call):
            with full_precision():
                rows = oracle.activation(bound.modelled(batch, FIRST, hidden_states[tokens]))
            raise_peaks(SECOND, batch.owners, rows.abs().amax(dim=1))
        return bound

    def modelled(self, batch: Batch, stage: int, rows: Tensor, headroom: Tensor | float = 1.0) -> Tensor:
        """A product with the rounding that can be predicted value by value."""
        if self.activations:
            peak = None if self.peaks is None else self.peaks[batch.owners, stage, None, None]
            pieces = rows.chunk(self.shards if stage == SECOND else 1, dim=1)
            rows = torch.cat([self.activations.round_trip(piece, self.scaling, peak, headroom) for piece in pieces], 1)
        if operands := self.operands:
            rows = operands.rows(rows)
            product = batch.multiply(
                stage, rows, lambda matrix: replace(matrix, weight=operands.weights(matrix.weight))
            )
            return operands.product(product, stage)
        product = batch.multiply(stage, rows)
        if self.activations and self.quantizes_product and stage == FIRST:
            return self.activations.round_trip(product, self.scaling, headroom=headroom)
        return product

    def simulate(self, oracle: Oracle, call: Call, random: Random, spread: Spread = USUAL_SPREAD) -> Tensor:
        """The output of some correct kernel that rounds like this. Each row is of another such kernel."""
        output, squares = oracle(call, partial(self._simulated_product, random, spread))
        additions = call.topk_ids.shape[1] / 2 + 1
        return self._rounded(output, additions * squares, random)

    @full_precision()
    def simulate_transform(self, transform: Transform, rows: Tensor, random: Random) -> Tensor:
        rows = transform.normed(rows)
        if transform.norm_weight is not None:  # before its weight, and after
            rows = self._rounded(rows, rows.square(), random)
        if transform.projection is None:
            return rows
        matrix = transform.projection.float()
        batch = Batch([(matrix, matrix)], [len(rows)], rows.new_zeros(len(rows), dtype=torch.long))
        return self._simulated_product(random, USUAL_SPREAD, batch, FIRST, rows)

    def _simulated_product(self, random: Random, spread: Spread, batch: Batch, stage: int, rows: Tensor) -> Tensor:
        if stage == SECOND:
            rows = self._rounded(rows, rows.square(), random)
        headroom = self._headroom(batch, stage, rows, random, spread.headroom)
        terms = batch.multiply(stage, rows.square(), lambda matrix: Matrix(matrix.weight.square()))
        sums = max(SPLIT_K, self.shards, rows.shape[1] / (self.sum_tile or torch.inf))
        product = self.modelled(batch, stage, rows, headroom)
        if stage == FIRST and spread.error_factor != 1:
            product = batch.multiply(stage, rows).lerp(product, spread.error_factor)
        # The running sum is a random walk that ends at the product, and is rounded at each step.
        return self._rounded(product, terms + sums * (product.square() / 3 + terms / 6), random)

    def _headroom(self, batch: Batch, stage: int, rows: Tensor, random: Random, first_headroom: float) -> Tensor:
        """[n, 1, 1]: by how much each row's scales differ from the modelled ones."""
        draw = random.uniform(len(rows), 1, 1)
        # The first are a little smaller now and then, so that ties fall either way.
        below = min(first_headroom, FULL_HEADROOM) / 5
        headroom = 1 - below + (first_headroom + below) * draw if stage == FIRST else 1 + FULL_HEADROOM * draw
        if self.peaks is None or not self.depends_on_call:
            return headroom
        # A call may hold only some of the rows that set the peak, but it holds the row itself.
        own_share = rows.abs().amax(dim=1) / self.peaks[batch.owners, stage].clamp(min=1e-30)
        smaller = SMALLER_CALL ** random.uniform(len(rows)).square()
        return headroom * torch.maximum(smaller, own_share.nan_to_num(1, 1))[:, None, None]

    def _rounded(self, values: Tensor, other_squares: Tensor, random: Random) -> Tensor:
        """With the error of rounding these values, and others on the way to them whose squares sum to those given."""
        limits = torch.finfo(self.dtype)
        size = (values.square() + other_squares + limits.tiny**2).sqrt()
        noisy = values + RMS_OF_EPS * limits.eps * size * random.normal(*values.shape)
        return noisy.masked_fill(size > limits.max, torch.inf)


def dtype_name(dtype: torch.dtype) -> str:
    return {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}[dtype]
