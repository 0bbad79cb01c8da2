"""A drafter's MoE blocks, in the server's own steps. What lies between them is not followed."""

from dataclasses import replace

from moecheck.auditor.coverage import Gap
from moecheck.auditor.judge import is_blind
from moecheck.tracer import conditions, figures
from moecheck.tracer.blocks import BlockTrace
from moecheck.tracer.faults import Fault, deviations_of
from moecheck.tracer.protocol import TracedLayer
from moecheck.tracer.recording import Recording
from moecheck.tracer.report import TraceClaim, TraceReport


def trace_drafter(layer: TracedLayer, recording: Recording | None, report: TraceReport, seed: int) -> None:
    number = layer.spec.number

    def note_gap(reason: str, is_known: bool = False) -> None:
        report.gaps.append(Gap("drafter", reason, is_known, layers=[number]))

    if recording is None or not (tapped := recording.read(layer.site)).is_present.any():
        note_gap("the tap got none of its rows. It takes them only in steps that have no one else's requests")
        return
    block = BlockTrace(layer, tapped, recording, seed)
    judged = block.judge(conditions.population(recording.facts))
    if not judged.is_judged.any() or is_blind(judged.typical_limit):
        note_gap("none of its rows could be judged")
        return
    if judged.wrong.any():
        explained = block.explain(judged, recording.facts)
        faults = [Fault.of(replace(deviation, is_drafter=True), rows) for deviation, rows in explained]
        report.deviations = report.deviations + deviations_of(faults, recording.facts, layer_count=1)
    claim = report.coverage.claims.setdefault("drafter", TraceClaim())
    figures.add_to_claim(claim, judged, block.smallest_factor(judged))
    figures.map_experts(report.error_map, number, judged, block.topk_ids, layer.spec.expert_count)
    note_gap("only its MoE blocks are traced, on a few rows of each step", is_known=True)
