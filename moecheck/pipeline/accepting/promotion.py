"""A run's measurements in the place of the baseline's."""

from moecheck.checks.judging import judge
from moecheck.compare.verdict import Verdict
from moecheck.errors import UsageError
from moecheck.pipeline.accepting.proposal import Proposal, comparable_part, failures, objections_to
from moecheck.store.snapshot import Measurement, Snapshot


def promote(old: Snapshot | None, run: Snapshot, at_the_time: Verdict | None) -> Proposal:
    judged = comparable_part(old, run) if old else run
    earlier = old.measurements if old else {}
    garbled = run.manifest.allow_garbled or bool(old and old.manifest.allow_garbled)
    manifest = run.manifest.model_copy(update={"role": "baseline", "allow_garbled": garbled})
    proposal = Proposal(
        "baseline", Snapshot(manifest, dict(earlier)), judge(old, judged), objections=objections_to(run)
    )
    proposal.changes = dict.fromkeys(earlier, "kept: the run does not have it")
    finished = [
        name for name, each in run.measurements.items() if each.header.complete and not each.header.interruption
    ]
    if not finished:
        raise UsageError("The run finished no check, so there is nothing to accept. Run it again with --keep-going.")
    for name, measured in run.measurements.items():
        if name not in finished:
            proposal.changes[name] = f"{'kept' if name in earlier else 'left out'}: the run did not finish it"
            continue
        is_comparable = name in judged.measurements
        proposal.baseline.measurements[name], proposal.changes[name] = _merge(
            earlier.get(name), measured, is_comparable
        )
        if name in earlier and not is_comparable:
            proposal.objections.append(f"{name} was measured another way than the baseline's, so nothing has judged it")
    if failed := dict.fromkeys([*failures(proposal.verdict), *(failures(at_the_time) if at_the_time else [])]):
        proposal.objections.insert(0, f"it fails {', '.join(failed)}")
    return proposal


def _merge(old: Measurement | None, new: Measurement, is_comparable: bool) -> tuple[Measurement, str]:
    merged = Measurement(new.header.model_copy(deep=True), list(new.records), new.arrays)
    needs_noise = new.header.kind in ("replay", "golden") and not (new.header.noise or new.header.repeats)
    if old is None:
        return merged, "added" + ", with no measured noise: `record` measures that" * needs_noise
    merged.header.noise = new.header.noise or old.header.noise
    if new.header.kind == "task" and is_comparable:
        # A run with --limit must not shrink the baseline.
        kept = [record for record in old.records if record["id"] not in new.header.protocol.items]
        merged.records += kept
        merged.header.protocol.items = old.header.protocol.items | new.header.protocol.items
        return merged, f"{len(new.records)} items replaced" + f", {len(kept)} others kept" * bool(kept)
    return merged, "replaced" + "; the baseline's noise is kept" * bool(needs_noise and old.header.noise)
