"""From a trial to its deviations: which experts are at fault, each with a cause."""

import torch

from moecheck.engines.auditing import Deviation
from moecheck.engines.transformers.audit.explain import BadRows
from moecheck.engines.transformers.audit.noise import relative_errors
from moecheck.engines.transformers.audit.trial import Trial

MAX_EXPERTS_APART = 4
MIN_SHARE_OF_LOSS = 0.45


def diagnose(trial: Trial) -> list[Deviation]:
    number = trial.oracle.layer.number
    if trial.misconduct:
        return [Deviation(number, "kernel", *trial.misconduct)]
    experts = _suspect_experts(trial)
    groups = [[expert] for expert in experts] if 0 < len(experts) <= MAX_EXPERTS_APART else [experts]
    deviations = []
    for group in groups:
        rows = (
            trial.bad & torch.isin(trial.call.lead_experts, trial.call.index.new_tensor(group)) if group else trial.bad
        )
        found = BadRows(trial, rows.nonzero()[:, 0], named_experts=bool(group)).explanation()
        error = float(trial.errors[rows].max())
        deviations.append(
            Deviation(number, "kernel", found.cause, found.detail, error, trial.limit, found.factor, group)
        )
    return deviations


def unquantized_activations(trial: Trial) -> list[Deviation]:
    """For a trial that passed: an output can also be too good for what the kernel declares."""
    if not (form := trial.oracle.activations):
        return []
    exact, size = trial.oracle.but(activations=None)(*trial.call.inputs)
    ratios = relative_errors(trial.output, exact, size) / relative_errors(trial.call.expected, exact, size)
    if not ratios.nanmedian() < MIN_SHARE_OF_LOSS:
        return []
    detail = f"the kernel declares {form.name} activations, and its output shows no such rounding"
    return [Deviation(trial.oracle.layer.number, "kernel", "activations left unquantized", detail)]


def _suspect_experts(trial: Trial) -> list[int]:
    """Experts are named only if the bad rows follow them, and not some place in the call."""
    if not trial.call.is_isolated:
        return []
    lead = trial.call.lead_experts
    suspects = lead[trial.bad].unique()
    follows = trial.bad[torch.isin(lead, suspects)].float().mean() > 0.75
    return suspects.tolist() if follows and len(suspects) < trial.oracle.layer.expert_count else []
