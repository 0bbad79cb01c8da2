"""Whether a baseline can judge a run at all."""

from collections.abc import Mapping

import numpy as np

from moecheck.checks.probes import TOKENS_IN_A_BATCH
from moecheck.checks.protocol import LONG_PROBE, SENT_AS, TEXT_WINDOW
from moecheck.checks.registry import NEED_NO_BASELINE
from moecheck.compare.precision import differ_in_dense_layers, gap_between, has_tf32, is_finer, precision
from moecheck.errors import UsageError
from moecheck.store.ran import Ran
from moecheck.store.snapshot import CheckHeader, Manifest, Snapshot
from moecheck.store.versions import is_server, own_versions, server_versions

MODEL_SHAPE = ("architecture", "moe_layers", "experts", "hidden_size")
STACK = ("engine", "engine_version", "backend", "device", "tp", "ep")
WAY_OUT = "Undo the change, record a new baseline, or leave the check out with `moecheck run --only`."


def how_to_leave_out(check: str) -> str:
    return f"To go without {check} on purpose, leave it out of `moecheck run --only` or of the recipe's `checks`."


def finished_checks(snapshot: Snapshot) -> list[str]:
    """Without those that repeat another check of the same run."""
    headers = {name: measurement.header for name, measurement in snapshot.measurements.items()}
    return [name for name, header in headers.items() if header.complete and not (header.interruption or header.repeats)]


def require_comparable(baseline: Snapshot, ran: Ran, headers: Mapping[str, CheckHeader]) -> None:
    _require_same_model(baseline.manifest.ran, ran)
    for name in sorted(headers.keys() & baseline.measurements.keys()):
        _require_sent_alike(name, baseline.measurements[name].header, headers[name])
    for name, header in headers.items():
        earlier = baseline.measurements.get(name)
        # A baseline that did not draft can still judge one that does.
        is_new_drafter = header.kind == "speculation" and not earlier
        if header.kind in NEED_NO_BASELINE or header.repeats or is_new_drafter or header.interruption:
            continue
        if earlier is None or not earlier.header.complete or earlier.header.interruption:
            raise UsageError(
                f"The baseline has no finished '{name}'. Record it again with that check, "
                "or leave the check out with `moecheck run --only`."
            )
        if any(np.isnan(array).any() for array in earlier.arrays.values()):
            raise UsageError(f"The baseline's '{name}' holds NaN, so it can judge nothing. Use a healthy run.")
        if changes := _changes(earlier.header, header):
            raise UsageError(f"'{name}' cannot be compared with the baseline: {'; '.join(changes)}. {WAY_OUT}")


def require_known_precision(baseline: Snapshot, run: Manifest) -> None:
    """Across precisions the limits are wider, so a mere guess at a server's dtype must not lead there."""
    dtype, is_guess = baseline.manifest.ran.dtype, "dtype" in run.ran.unverified
    if is_guess and not run.requested.get("dtype") and dtype != run.ran.dtype:
        raise UsageError(
            f"The baseline is in {dtype}, and the server does not say its dtype. State it with `moecheck run --dtype`."
        )


def require_reference(
    reference: Snapshot, baseline: Snapshot | None, ran: Ran, headers: Mapping[str, CheckHeader]
) -> None:
    if baseline is None:
        raise UsageError("--reference measures a run against its baseline, and there is none. Name one.")
    finer = reference.manifest.ran
    if not (is_finer(finer, baseline.manifest.ran) and is_finer(finer, ran)):
        raise UsageError(
            f"The reference ({precision(finer)}) must be of higher precision than the baseline "
            f"({precision(baseline.manifest.ran)}) and this run ({precision(ran)})."
        )
    logprob_checks = {name: header for name, header in headers.items() if header.kind in ("replay", "golden")}
    try:
        require_comparable(reference, ran, logprob_checks)
    except UsageError as error:
        raise UsageError(str(error).replace("baseline", "reference")) from error


def differences_to_note(baseline: Manifest, run: Manifest, has_reference: bool) -> list[str]:
    names = {"model": (baseline.ran.model, run.ran.model), "revision": (baseline.ran.revision, run.ran.revision)}
    notes = [
        f"The baseline's {key} is {before}, and this run's {after}."
        for key, (before, after) in names.items()
        if before and after and before != after
    ]
    if has_reference or gap_between(baseline, run) is None:
        return notes
    is_alike = precision(baseline.ran) == precision(run.ran)
    if is_alike and has_tf32(baseline.ran) != has_tf32(run.ran):
        lead = "Only one side multiplies in TF32, which has fp16's precision"
        way_out = "Record the baseline on this target for tighter ones."
    elif is_alike and differ_in_dense_layers(baseline.ran, run.ran):
        lead = "Only one side has the dense layers' activations simulated"
        way_out = "Record the baseline again for tighter ones."
    elif is_alike:
        lead = f"The weights were quantized at load, and each engine's {run.ran.quant} has other scales"
        way_out = "Record the baseline on this engine for tighter ones."
    else:
        lead = f"Across precisions ({precision(run.ran)} against {precision(baseline.ran)}) some loss is expected"
        way_out = (
            "A run with no baseline of its own precision takes the nearest one; `moecheck record` makes its own, "
            "with tighter limits."
        )
    limits = "replay and golden have wider limits, which replay.max_mean_kl in the recipe changes"
    return [*notes, f"{lead}: tasks may fall by the recipe's allowed drop, and {limits}. {way_out}"]


def is_same_stack(baseline: Manifest, run: Manifest) -> bool:
    if gap_between(baseline, run) or not run.ran.backend:
        return False
    return all(getattr(baseline.ran, key) == getattr(run.ran, key) for key in STACK)


def changed_libraries(baseline: Manifest, run: Manifest) -> dict[str, list[str | None]]:
    before, after = _versions(baseline), _versions(run)
    if baseline.ran.server and run.ran.server:
        names = list(before | after)
    elif after and not (is_server(baseline.ran.engine) or is_server(run.ran.engine)):
        names = list(before)  # an older baseline lists fewer, and lm-eval's samples none
    else:
        names = [name for name in before if name in after]  # what one side does not list, it may still have
    return {name: [before.get(name), after.get(name)] for name in names if before.get(name) != after.get(name)}


def _versions(manifest: Manifest) -> dict[str, str]:
    ran, installed = manifest.ran, manifest.environment.get("libraries")
    versions = own_versions(ran.engine, installed) if isinstance(installed, dict) else {}
    if ran.server:
        versions = server_versions(ran.server) | versions
    if ran.engine and ran.engine_version:
        versions[ran.engine] = ran.engine_version
    return {name: str(version) for name, version in versions.items() if version}


def _require_same_model(baseline: Ran, candidate: Ran) -> None:
    """A folder's name says nothing of its model, so only hub ids, which have a revision, must be the same."""
    keys = ("model", *MODEL_SHAPE) if baseline.revision and candidate.revision else MODEL_SHAPE
    stated_by_both = baseline.model_fields_set & candidate.model_fields_set
    for key in keys:
        before, after = getattr(baseline, key), getattr(candidate, key)
        if key in stated_by_both and before != after:
            raise UsageError(
                f"The baseline is of another model: its {key} is {before}, and this run's {after}. "
                "Record one for this model."
            )


def _require_sent_alike(name: str, baseline: CheckHeader, candidate: CheckHeader) -> None:
    """A server that is sent text tokenizes it, and applies its chat template, out of sight."""
    before, after = (side.protocol.settings.get(SENT_AS, "token ids") for side in (baseline, candidate))
    if before != after and not (baseline.interruption or candidate.interruption):
        raise UsageError(
            f"'{name}' cannot be compared with the baseline: its prompts were sent as {before}, and this run's as "
            f"{after}, so the model may have been given other tokens. Record a baseline for this run's target."
        )


def _changes(baseline: CheckHeader, candidate: CheckHeader) -> list[str]:
    before, after = baseline.protocol, candidate.protocol
    keys = [key for key in before.settings | after.settings if before.settings.get(key) != after.settings.get(key)]
    if None in (before.settings.get("tokenizer"), after.settings.get("tokenizer")):  # the items' hashes still tell
        keys = [key for key in keys if key != "tokenizer"]
    if keys:
        return [f"{key} was {before.settings.get(key)} and is now {after.settings.get(key)}" for key in keys]
    common = [id for id in after.items if id in before.items]
    # Only a task's items may differ in number: that is what --limit does.
    new = [] if candidate.kind == "task" and common else [id for id in after.items if id not in before.items]
    if candidate.kind == "replay":  # its judge compares the other probes, and says so
        new = [id for id in new if id != LONG_PROBE]
    changed = [id for id in common if before.items[id] != after.items[id]]
    if _are_cut_otherwise(baseline, candidate):
        return [
            f"the recipe's texts were cut {_cut(baseline)}, and are now cut {_cut(candidate)} "
            "(a run cuts them as its baseline does, if its context is long enough)"
        ]
    if new:
        return [f"the baseline lacks the prompt of {_some(new)}"]
    return [f"the prompt changed (its text, its data or the chat template) for {_some(changed)}"] if changed else []


def _are_cut_otherwise(baseline: CheckHeader, candidate: CheckHeader) -> bool:
    """Whether the side with the narrower window had to cut a text that the other has too, and so begins otherwise."""
    before, after = baseline.protocol.items, candidate.protocol.items
    if candidate.kind != "replay" or _cut(baseline) == _cut(candidate):
        return False
    first_parts = [id.removesuffix(".2") + ".1" for id in before | after if id.endswith(".2")]
    return any(before[id] != after[id] for id in first_parts if id in before and id in after)


def _cut(header: CheckHeader) -> str:
    return f"at {header.about.get(TEXT_WINDOW, TOKENS_IN_A_BATCH - 1):,} tokens"


def _some(ids: list[str]) -> str:
    listed = ", ".join(f"'{id}'" for id in ids[:3])
    return f"{listed} and {len(ids) - 3} more" if len(ids) > 3 else listed
