"""From a failed call to its deviations: which experts, which cause, at which sizes, and the smallest call to keep."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from moecheck.auditor.calls import CallMaker
from moecheck.auditor.explanations import WrongRows
from moecheck.auditor.judge import loses_too_little
from moecheck.auditor.limits import TWIN_FLOOR_FACTOR, loss_ceiling
from moecheck.auditor.protocol import Call, FailingCall, OutOfMemory
from moecheck.auditor.ranks import with_its_ranks, wrong_expert_map
from moecheck.auditor.report import AuditReport, Deviation
from moecheck.auditor.tolerance import Case
from moecheck.auditor.trial import Bench, Trial
from moecheck.causes import Cause

MAX_EXPERTS_APART = 4  # more are explained together
MAX_TIMINGS = 4
REPEATS = 8
# A fault that shows at all of these is taken to show at every count.
SAMPLE_COUNTS = (1, 2, 3, 4, 7, 16, 23, 32, 64, 65, 128, 257, 512, 1031)
ROWS_TO_SHARPEN, MAX_TO_SHARPEN = 4, 1024
ORDINARY_ROWS, FAR_WORSE = 64, 4  # the second is a ratio of median errors
INT16_ROWS = 2**15
ALWAYS_REPEATABLE = (Cause.STALE_ROWS, Cause.KERNEL_RAISES, Cause.INPUTS_CHANGED)


@dataclass(frozen=True)
class Timing:
    """When a fault shows."""

    token_counts: list[int]  # empty: at all of them, or it cannot be said
    is_repeatable: bool = True


@dataclass
class Diagnosis:
    """One serves all layers, since those that fail alike share the search for sizes."""

    report: AuditReport
    token_counts: list[int]  # to search
    timings: dict[tuple, Timing] = field(default_factory=dict)

    def explain(self, bench: Bench, maker: CallMaker, trial: Trial) -> list[Deviation]:
        trial = _sharpened(bench, maker, _with_ordinary_logits(bench, maker, trial))
        if wrong_map := wrong_expert_map(bench, maker, trial):
            return [wrong_map]
        deviations = [self.timed(bench, maker, trial, deviation) for deviation in _deviations(bench, maker, trial)]
        return [with_its_ranks(bench, trial, deviation) for deviation in deviations]

    def timed(self, bench: Bench, maker: CallMaker, trial: Trial, deviation: Deviation) -> Deviation:
        """With the sizes and the ranks at which it shows."""
        deviation = replace(deviation, ranks=list(trial.ranks))
        key = (bench.part, deviation.cause, tuple(deviation.experts), trial.case.occasion, bench.layer.spec.handovers)
        if key not in self.timings and len(self.timings) < MAX_TIMINGS and not trial.is_systematic:
            self.timings[key] = self._find_timing(bench, maker, trial, deviation.experts)
        timing = self.timings.get(key, Timing([]))
        if not timing.is_repeatable and deviation.cause not in ALWAYS_REPEATABLE and not trial.case.padding:
            detail = "the same call gives different outputs"
            return replace(deviation, cause=Cause.NOT_REPEATABLE, detail=detail, factor=None, experts=[])
        occasion, top_k = trial.case.occasion, bench.layer.spec.top_k
        overflowing = [count for count in self.token_counts if count * top_k > INT16_ROWS]
        if overflowing and timing.token_counts == overflowing:
            occasion = f"above {INT16_ROWS:,} rows of tokens times top-k"
        occasion = ", ".join(filter(None, [occasion, trial.split]))
        return replace(deviation, token_counts=timing.token_counts, occasion=occasion)

    def _find_timing(self, bench: Bench, maker: CallMaker, trial: Trial, experts: list[int]) -> Timing:
        is_suspect = trial.wrong | (trial.contract_violation is not None)
        if experts:
            is_suspect &= _is_of(trial.case, experts)
        suspects = is_suspect.nonzero()[:, 0]

        def attempt(positions: Tensor) -> tuple[Trial, bool]:
            again = bench.run(trial.case[positions])
            return again, again.failed or _has_same_error(bench, trial, positions, again)

        def draw(count: int) -> Tensor:
            return suspects[maker.random.picks(len(suspects), count)]

        size = trial.call_size or len(trial.case)
        original = (torch.arange(size, device=suspects.device) + suspects[0] // size * size) % len(trial.case)
        repeats = []
        for _ in range(REPEATS if size <= max(SAMPLE_COUNTS) else 2):
            bench.run(maker.draw(min(size, 16)))
            repeats.append(attempt(original))
        if not all(shows and _agree(bench, repeats[0][0], again) for again, shows in repeats):
            self._keep_reproduction(bench, trial)
            return Timing([], is_repeatable=False)

        shows_at = {size: True}
        for stage in ([count for count in SAMPLE_COUNTS if count in self.token_counts], self.token_counts):
            for count in (count for count in stage if count not in shows_at):
                try:
                    again, shows_at[count] = attempt(draw(count))
                except OutOfMemory:
                    break
                self._keep_reproduction(bench, again)
            if all(shows_at.values()):
                break
        self._keep_reproduction(bench, repeats[-1][0])
        return Timing([] if all(shows_at.values()) else sorted(count for count, shows in shows_at.items() if shows))

    def _keep_reproduction(self, bench: Bench, trial: Trial) -> None:
        """The first one kept is about the smallest, since counts are tried in rising order."""
        if self.report.reproduction or not trial.failed or bench.part == "block":
            return
        case, tolerance = trial.case, bench.tolerance
        known = case.rows.row_limit[case.picks].nan_to_num(0, torch.inf)
        limits = known.clamp(min=tolerance.row_limit).where(case.rows.is_judged[case.picks], torch.inf)
        if trial.contract_violation or (trial.errors > limits).any():  # a script sees only rows past their limit
            call = Call.join([case.call, case.padding]) if case.padding else case.call
            failing = FailingCall(call, trial.output, case.expected, tolerance.metric.column_weights, case.size, limits)
            self.report.reproduction = bench.layer.reproduction(failing)


def explain_loss(bench: Bench) -> Deviation:
    """For a kernel whose quantized activations have the wrong scales, or lose more or less than they should."""
    number, fit = bench.layer.spec.number, bench.tolerance.fit
    activations, scaling = fit.rounding.activations, fit.rounding.scaling
    assert activations and scaling
    ceiling = loss_ceiling(activations)
    if fit.rounding.ignores_calibration:
        detail = f"the checkpoint's calibrated input scales are ignored for 1, and a typical row loses {fit.loss:.0%}"
        return Deviation(number, "kernel", Cause.WRONG_SCALES, detail)
    if loses_too_little(fit):
        detail = f"the kernel declares {activations.name} activations, and shows no such rounding"
        return Deviation(number, "kernel", Cause.ACTIVATIONS_UNQUANTIZED, detail)
    loss = f"a typical row loses more than {activations.name} can"
    if scaling.is_static:
        detail = f"the static scales clip or flush the activations: {loss}"
        return Deviation(number, "checkpoint", Cause.BAD_INPUT_SCALE, detail, fit.loss, ceiling)
    return Deviation(number, "kernel", Cause.LOW_PRECISION, f"with {fit}, {loss}", fit.loss, ceiling)


def _deviations(bench: Bench, maker: CallMaker, trial: Trial) -> list[Deviation]:
    number, limit = bench.layer.spec.number, bench.tolerance.row_limit
    if trial.contract_violation:
        return [Deviation(number, "kernel", *trial.contract_violation)]
    experts = _suspect_experts(trial, bench.layer.spec.expert_count)
    groups = [[expert] for expert in experts] if 0 < len(experts) <= MAX_EXPERTS_APART else [experts]
    deviations = []
    for group in groups:
        rows = _is_of(trial.case, group) & trial.case.rows.is_judged[trial.case.picks] if group else trial.wrong
        found = WrongRows(bench.tolerance, maker.stored, trial, rows, by_expert=bool(group)).explanation()
        error = float(trial.errors[rows].max())
        if trial.is_systematic and found.factor is not None:
            error, limit = abs(found.factor - 1), bench.tolerance.floors.gain
        elif trial.is_systematic:
            limit = TWIN_FLOOR_FACTOR * bench.tolerance.floors.gain
        named = [] if found.cause == Cause.STALE_ROWS and len(group) > 1 else group  # there each call had one expert
        deviations.append(Deviation(number, "kernel", found.cause, found.detail, error, limit, found.factor, named))
    return deviations


def _suspect_experts(trial: Trial, expert_count: int) -> list[int]:
    """Experts are named only if the wrong rows follow them, and not some place in the call."""
    case = trial.case
    if not case.is_isolated:
        return []
    present, owners = case.lead_experts.unique(return_inverse=True)
    shares = owners.bincount(trial.wrong.float()) / owners.bincount()
    suspects, explained = present[shares > 0.75], trial.wrong[shares[owners] > 0.75]
    is_broken = ~trial.output.isfinite().all(dim=1)
    names = case.call.topk_ids[:, :, None] == suspects
    is_always_broken = (names.any(dim=1) <= is_broken[:, None]).all(dim=0)
    if is_always_broken.any():  # NaN times a weight of zero spoils every row that so much as names the expert
        suspects = suspects[is_always_broken | ~torch.isin(suspects, case.lead_experts[is_broken])]
        explained = trial.wrong & torch.isin(case.call.topk_ids, suspects).any(dim=1)
    follow = explained.sum() >= 0.75 * trial.wrong.sum()
    return suspects.tolist() if follow and len(suspects) < expert_count else []


def _with_ordinary_logits(bench: Bench, maker: CallMaker, trial: Trial) -> Trial:
    """Logits that single out one expert leave only a trace of a router's mistake, too little to name it."""
    spec = bench.layer.spec
    if not (spec.takes_logits and trial.case.is_isolated) or trial.contract_violation:
        return trial
    ordinary = bench.run(maker.draw(min(ORDINARY_ROWS, bench.max_tokens or ORDINARY_ROWS)))
    is_far_worse = ordinary.errors.median() > FAR_WORSE * trial.errors[trial.wrong].median()
    return ordinary if ordinary.failed and is_far_worse else trial


def _sharpened(bench: Bench, maker: CallMaker, trial: Trial) -> Trial:
    """Tries each expert alone, at the size that failed: the fault may be of one expert at one size."""
    if trial.case.is_isolated or trial.case.occasion or trial.contract_violation or len(trial.case) > MAX_TO_SHARPEN:
        return trial
    experts = torch.arange(bench.layer.spec.expert_count, device=trial.wrong.device)
    isolated = bench.run_in_calls(maker.isolated(experts, ROWS_TO_SHARPEN), trial.call_size or len(trial.case))
    return isolated if not isolated.contract_violation and _suspect_experts(isolated, len(experts)) else trial


def _is_of(case: Case, experts: list[int]) -> Tensor:
    return torch.isin(case.lead_experts, case.picks.new_tensor(experts))


def _has_same_error(bench: Bench, trial: Trial, positions: Tensor, again: Trial) -> bool:
    """A small fault may not fail a call of a few rows, though it is there."""
    before, after = trial.output[positions] - again.case.expected, again.output - again.case.expected
    return bool(bench.tolerance.metric.gains(after, before)[trial.wrong[positions]].nanmedian() > 0.5)


def _agree(bench: Bench, first: Trial, second: Trial) -> bool:
    metric, (before, after) = bench.tolerance.metric, (trial.output.nan_to_num(0, 0, 0) for trial in (first, second))
    errors = metric.errors(after - before, torch.maximum(first.case.size.nan_to_num(), metric.norm(before)))
    limits = first.case.rows.row_limit[first.case.picks].nan_to_num(0).clamp(min=bench.tolerance.row_limit)
    return bool((errors <= 1.5 * limits).all())
