"""Finding out how a kernel rounds, from its output on one small call.

The fit sets the noise that is allowed and never a verdict. A fault that passes for noise here is still systematic,
which `systematic.py` tests, and `judge.py` holds the fit to what its format can lose.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moecheck.auditor.model import StoredLayer
from moecheck.auditor.oracle import Batch, Linear, Oracle
from moecheck.auditor.protocol import Call, LayerSpec
from moecheck.auditor.rounding import (
    ALL_TRUNCATED,
    BF16_WEIGHTS,
    FULL_HEADROOM,
    REQUANTIZED,
    TF32,
    TRUNCATED,
    Random,
    Rounding,
    Spread,
)
from moecheck.formats.activations import ACTIVATION_FORMATS, FP8_MAX, ActivationFormat, Scaling

# A rounding matches if it leaves less than this share of the error that it predicts. An unrelated one leaves 1.4.
MATCH_SHARE, CLOSE_MATCH_SHARE = 0.75, 0.45
CLEARLY_CLOSER = 0.5
MIN_HEADROOM = 0.02  # covers scales that a kernel holds in bf16
MAX_NOISE_MULTIPLE = 4  # an unknown rounding may be this much coarser than the format's usual one
SUM_TILES = (256, 128, 64, 32, 16)
PRODUCT_GROUPS = (128, 32)  # TRT-LLM's block fp8 kernel leaves its first product in fp8, with a scale for so many
SIZE_SLACK = 1.25
TYPICAL_QUANTILE = 0.35  # of the rows' errors. It is below the median, since a faulty expert may spoil many rows
MAX_GAIN_IF_TRUNCATED = 0.996  # each truncation to bf16 takes 0.28% off
MAX_LEFT_IF_TRUNCATED = 0.9  # of what a mere factor leaves


@dataclass(frozen=True)
class Fit:
    rounding: Rounding
    noise: float  # a typical row's error, for a correct kernel
    share_left: float | None = None  # of the rounding's own error, if it matches
    undeclared: Rounding | None = None  # quantized activations that match, and that it does not declare
    # With declared activations, a typical row's distance from the exact output.
    loss: float = 0.0  # the kernel's
    usual_loss: float = 0.0  # with the format's usual scales
    finest_loss: float = 0.0  # with the best of the known ones
    common_gain: float = 0.0  # less 1, of all experts alike, where a margin in unknown scales explains it

    @property
    def is_modelled(self) -> bool:
        """Whether the expected output has this rounding. A scale for each tensor differs from call to call."""
        return self.share_left is not None and not self.rounding.depends_on_call

    @property
    def is_close(self) -> bool:
        """Whether it has the kernel's quantized activations almost value for value."""
        return self.is_modelled and self.rounding.activations is not None and (self.share_left or 0) < CLOSE_MATCH_SHARE

    @property
    def is_unknown(self) -> bool:
        return self.rounding.activations is not None and self.share_left is None

    @property
    def linear(self) -> Linear:
        return self.rounding.modelled if self.is_modelled else Batch.multiply

    @property
    def first_headroom(self) -> float:
        """The closer the match, the less the kernel's first scales can differ from the model's."""
        if self.share_left is None or not self.is_modelled:
            return FULL_HEADROOM
        return max(MIN_HEADROOM, FULL_HEADROOM * self.share_left**2)

    def __str__(self) -> str:
        if self.rounding.activations and self.is_unknown:
            return f"{self.rounding.activations.name} activations with scales of no known kind"
        return str(self.undeclared or self.rounding)


@dataclass
class Sample:
    """A call, with the kernel's output and the exact one."""

    oracle: Oracle
    call: Call
    output: Tensor
    exact: Tensor
    errors: Callable[[Tensor], Tensor]  # a difference [T, H] -> each row's relative error

    def __post_init__(self) -> None:
        self.gain = self.gain_over(self.exact)
        self.observed = self.left_by(self.exact)

    def typical(self, difference: Tensor) -> float:
        return float(self.errors(difference).clamp(max=1e30).quantile(TYPICAL_QUANTILE))

    def gain_over(self, prediction: Tensor) -> Tensor:
        return ((self.output * prediction).sum(dim=1) / prediction.square().sum(dim=1)).nanmedian()

    def left_by(self, prediction: Tensor) -> float:
        """A wrong factor is for the audit to find, and must not spoil the fit. Truncation is a factor of its own."""
        outputs = (self.output, self.output / self.gain_over(prediction))
        return min(self.typical(output - prediction) for output in outputs)

    def predict(self, roundings: Sequence[Rounding]) -> list["Prediction"]:
        """Each expert is read once for all of them: in a large layer, reading costs more than the products."""
        linears = [rounding.for_call(self.oracle, self.call).modelled for rounding in roundings]
        outputs = [torch.zeros_like(self.exact) for _ in roundings]
        for part in self.oracle.split(self.call):
            for output, linear in zip(outputs, linears, strict=True):
                output += self.oracle(part, linear)[0]
        return [
            Prediction(rounding, self.typical(output - self.exact), self.left_by(output), self._mean_left(output))
            for rounding, output in zip(roundings, outputs, strict=True)
        ]

    def _mean_left(self, prediction: Tensor) -> float:
        return float(self.errors(self.output - prediction).clamp(max=1).mean())

    def with_noise(self, fit: Fit) -> Fit:
        rounding, random = fit.rounding.for_call(self.oracle, self.call), Random(0, self.exact.device)
        simulated = rounding.simulate(self.oracle, self.call, random, Spread(fit.first_headroom))
        expected = self.oracle(self.call, fit.linear)[0] if fit.is_modelled else self.exact
        return replace(fit, noise=self.typical(simulated - expected))


@dataclass(frozen=True)
class Prediction:
    rounding: Rounding
    loss: float  # its distance from the exact output
    left: float  # its distance from the kernel's
    mean_left: float = 0.0  # over all rows, and not of a typical one

    @property
    def share_left(self) -> float:
        return self.left / self.loss if self.loss else torch.inf


def fit_rounding(
    spec: LayerSpec, stored: StoredLayer, sample: Sample, floor: float, repeat: Callable[[], Tensor], likely: Fit | None
) -> Fit:
    """`repeat` runs the sample's call again. `likely` is the last layer's fit, which is tried first."""
    if spec.activations:
        return _fit_activations(spec, spec.activations, stored, sample, likely)
    plain = Fit(Rounding(spec.dtype, shards=spec.shards), noise=sample.observed)
    if spec.dtype == torch.bfloat16 and (truncating := _fit_truncation(plain.rounding, sample)):
        return truncating
    if sample.observed < floor / 3:
        return plain
    plain = sample.with_noise(plain)
    if spec.dtype == torch.float32:
        return _fit_fp32(stored, sample) or plain
    if sample.observed < SIZE_SLACK * plain.noise:
        return plain
    for activation_format in (ACTIVATION_FORMATS["fp8"], ACTIVATION_FORMATS["int8"]):
        best = _best(sample.predict(list(_candidates(spec, activation_format, stored))))
        if best.share_left < MATCH_SHARE:
            return replace(plain, undeclared=best.rounding)
    # Long sums in 16 bits are made in a fixed order. Noise that changes from call to call is something else.
    if sample.typical(repeat() - sample.output) > 2 * plain.noise:
        return plain
    fits = (sample.with_noise(replace(plain, rounding=replace(plain.rounding, sum_tile=tile))) for tile in SUM_TILES)
    return next((fit for fit in fits if sample.observed < SIZE_SLACK * fit.noise), plain)


def _fit_truncation(plain: Rounding, sample: Sample) -> Fit | None:
    """Truncation looks like a factor near the gain floor. Unlike one, it can be predicted value by value."""
    if not sample.gain < MAX_GAIN_IF_TRUNCATED:
        return None
    (at_every_cast,) = sample.predict([replace(plain, operands=ALL_TRUNCATED)])
    # vLLM's CPU kernel truncates only the second product's inputs and its output.
    rounding = replace(plain, operands=TRUNCATED)
    output = TRUNCATED.rows(sample.oracle(sample.call, rounding.modelled)[0])
    found = Prediction(rounding, sample.typical(output - sample.exact), sample.typical(output - sample.output))
    if at_every_cast.left < min(found.left, MAX_LEFT_IF_TRUNCATED * sample.observed):
        found = at_every_cast
    return _close_fit(sample, found)


def _fit_fp32(stored: StoredLayer, sample: Sample) -> Fit | None:
    # TF32 has fp16's precision, and a difference in the last bit of the first product can flip a step of it.
    candidates = [Rounding(torch.float16, operands=operands) for operands in TF32]
    if stored.weight_format:
        candidates.append(Rounding(torch.float32, operands=BF16_WEIGHTS))
    return _close_fit(sample, _best(sample.predict(candidates)))


def _close_fit(sample: Sample, found: Prediction) -> Fit | None:
    return sample.with_noise(Fit(found.rounding, 0, found.share_left)) if found.share_left < CLOSE_MATCH_SHARE else None


def _fit_activations(
    spec: LayerSpec, activation_format: ActivationFormat, stored: StoredLayer, sample: Sample, likely: Fit | None
) -> Fit:
    candidates = list(_candidates(spec, activation_format, stored))
    if likely and likely.share_left is not None:
        same = sample.predict([rounding for rounding in candidates if str(rounding) == str(likely.rounding)])
        if same and same[0].share_left < min(CLOSE_MATCH_SHARE, SIZE_SLACK * likely.share_left):
            fit = replace(likely, rounding=same[0].rounding, share_left=same[0].share_left, loss=same[0].loss)
            return sample.with_noise(fit)
    predictions = sample.predict(candidates)
    best, usual = _best(predictions), predictions[0]
    if best.share_left < MATCH_SHARE:
        return sample.with_noise(Fit(best.rounding, 0, best.share_left, loss=best.loss, usual_loss=usual.loss))

    # Only the size of the noise is known: take the finest rounding that loses as much.
    plausible = [found for found in predictions if found.loss <= MAX_NOISE_MULTIPLE * usual.loss]
    plausible = [found for found in plausible if not found.rounding.operands and found.rounding.peaks is None]
    plausible = [found for found in plausible if not found.rounding.quantizes_product]
    plausible.sort(key=lambda found: found.loss)
    coarse_enough = (found for found in plausible if found.loss >= max(sample.observed / SIZE_SLACK, usual.loss))
    fit = sample.with_noise(Fit(next(coarse_enough, plausible[-1]).rounding, 0))
    return replace(fit, loss=sample.observed, usual_loss=usual.loss, finest_loss=plausible[0].loss)


def _candidates(spec: LayerSpec, activation_format: ActivationFormat, stored: StoredLayer) -> Iterator[Rounding]:
    # Such kernels give their products in 16 bits, whatever the model's dtype.
    dtype = torch.float16 if spec.dtype == torch.float16 else torch.bfloat16
    for scaling in activation_format.scalings:
        rounding = Rounding(dtype, activation_format, scaling, shards=spec.shards)
        if not scaling.is_static:
            yield rounding
        elif (peaks := stored.input_peaks) is not None:
            yield replace(rounding, peaks=peaks if scaling.scope == "static" else peaks.amax(dim=0).expand_as(peaks))
        if activation_format.name == "fp8" and scaling.stored == "ceil" and stored.weight_format:
            yield replace(rounding, operands=REQUANTIZED)
    if activation_format.name == "fp8":
        for group in PRODUCT_GROUPS:
            yield Rounding(dtype, activation_format, Scaling(group=group), shards=spec.shards, quantizes_product=True)
    static = next((scaling for scaling in activation_format.scalings if scaling.is_static), None)
    if static and stored.input_peaks is not None:
        peak = activation_format.largest * (FP8_MAX if static.stored == "fp8" else 1)
        peaks = torch.full_like(stored.input_peaks, peak)
        yield Rounding(dtype, activation_format, static, shards=spec.shards, peaks=peaks, ignores_calibration=True)


def _best(predictions: list[Prediction]) -> Prediction:
    """Of those that fit alike, the first: it is the simplest.

    In narrow rows, two rules for a power-of-two scale agree on a typical row, and only the others tell them apart.
    """
    least = min(found.left for found in predictions)
    first = next(found for found in predictions if found.left <= 1.02 * least)
    closest = min(predictions, key=lambda found: found.mean_left)
    return closest if closest.mean_left < CLEARLY_CLOSER * first.mean_left else first
