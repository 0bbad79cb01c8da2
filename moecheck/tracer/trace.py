"""The trace's walk through the layers: each link, each block, and then the head."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from moecheck.agents.tap import HEAD
from moecheck.auditor.coverage import Gap, Part
from moecheck.auditor.judge import is_blind
from moecheck.auditor.matmul import full_precision
from moecheck.auditor.mistakes import misapplied_routed_scale, repeated_reduction
from moecheck.auditor.report import NO_LAYER, Deviation, add_once
from moecheck.causes import Cause
from moecheck.errors import Unsupported
from moecheck.tracer import conditions, figures, judge, reach
from moecheck.tracer.blocks import BlockTrace
from moecheck.tracer.drafter import trace_drafter
from moecheck.tracer.faults import Fault, deviations_of
from moecheck.tracer.head import HeadTrace
from moecheck.tracer.judge import Judged
from moecheck.tracer.links import Blame, LinkTrace, UnprovenFactor
from moecheck.tracer.places import Places
from moecheck.tracer.protocol import Reference, TracedLayer
from moecheck.tracer.recording import Recording, Tapped, TappedSequence
from moecheck.tracer.report import TraceClaim, TraceReport

NOT_TAPPED = "the tap got none of some steps' rows, as when the engine compiles it or splits the step"


class Tracer:
    def __init__(
        self,
        layers: Sequence[TracedLayer],
        recording: Recording,
        open_reference: Callable[[Sequence[TappedSequence]], Reference],
        seed: int = 0,
    ) -> None:
        self._layers = {layer.site: layer for layer in layers if not layer.spec.is_drafter}
        self._drafters_layers = [layer for layer in layers if layer.spec.is_drafter]
        self._recording, self._facts, self._seed = recording, recording.facts, seed
        self._dtype, self._device = layers[0].spec.dtype, layers[0].spec.device
        self._population = conditions.population(recording.facts)
        self._places = Places(recording.sequences, self._population)
        self._faults: list[Fault] = []
        self._conversion: str | None = None  # of the weights at load, in the last block that passed
        self._unproven_factor: UnprovenFactor | None = None  # of the last link, if that passed
        coverage = reach.coverage_of(recording)
        gaps = list(reach.gaps_of(recording, coverage))
        self.report = TraceReport(coverage, [], gaps, figures.empty_map(self._facts.position))
        self._reference: Reference | None = None  # where it cannot go on, only the blocks are judged
        if recording.sequences:
            with self._following(layers[0].site):
                self._reference = open_reference(recording.sequences)

    @property
    def site_count(self) -> int:
        return len(self._layers) + 1 + len(self._drafters_layers)

    def run(self) -> Iterator[None]:
        """Yields after each layer, and after the head. The report can be judged at each of them."""
        for site in (*self._layers, HEAD):
            known = len(self._faults)
            with torch.no_grad(), full_precision():
                self._trace_site(site, self._recording.read(site))
            if len(self._faults) > known:
                self.report.deviations = deviations_of(self._faults, self._facts, len(self._layers))
            yield
        for layer in self._drafters_layers:
            with torch.no_grad(), full_precision():
                trace_drafter(layer, self._recording.drafter, self.report, self._seed)
            yield

    def _trace_site(self, site: int, tapped: Tapped) -> None:
        self.report.coverage.layers += site != HEAD
        if not tapped.is_present.all():
            self._gap("head" if site == HEAD else "block", NOT_TAPPED, site, is_known=False)
        stream = None
        if not tapped.is_present.any():
            self._reference = None
        else:
            self._compare_ranks(site, tapped)
        if self._reference:
            with self._following(site):
                stream = self._trace_link(self._reference, site, tapped)
        if site == HEAD:
            self._trace_head(tapped)
        elif tapped.is_present.any():
            self._trace_block(self._layers[site], tapped, stream)

    def _trace_link(self, reference: Reference, site: int, tapped: Tapped) -> Tensor:
        """Returns the stream as the server had it."""
        places = self._places
        observed = places.of(tapped.input).to(self._device, torch.float32)
        is_broken = ~observed.isfinite().all(dim=1).cpu()
        places.lose(~places.of(tapped.is_present))
        places.lose_after(is_broken)  # NaN stays in the KV cache, so only its first row tells
        link = reference.follow(site, observed.nan_to_num(0, 0, 0))
        if not places.is_judged.any():
            return link.stream
        traced = LinkTrace(link, observed, self._dtype)
        by_place = traced.judge(reference.simulate, places)
        judged, wrong = places.by_row(by_place), by_place.wrong
        self._note("attention", site, judged, traced.smallest_factor_on_attention)
        places.lose(is_broken)
        size_offsets = traced.size_offsets(places.carried).where(~wrong, 0)
        is_right = by_place.is_judged & ~wrong
        places.carried = judge.CARRIED_SHARE * traced.unmended_errors(size_offsets).where(is_right, 0)
        last_factor, self._unproven_factor = self._unproven_factor, None
        if not wrong.any():
            self._unproven_factor = traced.likeliest_factor(is_right) if link.terms else None
            return traced.servers_stream(wrong, size_offsets)
        with_copies = places.of(judged.wrong)  # those in cached prefixes
        offset = traced.common_offset(wrong)
        if offset is not None:
            resized = size_offsets.masked_fill(with_copies, offset)
            if judge.is_inherited(offset, places.inherited[wrong]):
                return traced.servers_stream(with_copies, resized)
            if last_factor and last_factor.explains(offset):
                self._faults.append(Fault.of(self._deviation(last_factor.blame, site), judged))
                return traced.servers_stream(with_copies, resized)
        blame = traced.blame(wrong)
        self._faults.append(Fault.of(self._deviation(blame, site), judged))
        places.inherit(judge.INHERITED_SHARE * traced.unexplained_by(blame) * with_copies)
        # A wrong norm has changed the tap, and not the stream.
        return link.stream if blame.source == "norm" else traced.servers_stream(with_copies, size_offsets)

    def _trace_block(self, layer: TracedLayer, tapped: Tapped, stream: Tensor | None) -> None:
        (block, judged), spec = self._judged_block(layer, tapped), layer.spec
        if judged.wrong.any():
            self._faults += [Fault.of(*explained) for explained in block.explain(judged, self._facts)]
        self._note("block", layer.site, judged, block.smallest_factor(judged))
        figures.map_experts(self.report.error_map, spec.number, judged, block.topk_ids, spec.expert_count)
        add_once(self.report.coverage.rounding, block.rounding)
        if self._reference is None or stream is None:
            return
        terms = [self._places.of(term) for term in (block.routed, block.shared) if term is not None]
        for term in terms:
            self._places.lose(~term.isfinite().all(dim=1).cpu())
        self._reference.go_on(stream, *(term.nan_to_num(0, 0, 0) for term in terms))

    def _judged_block(self, layer: TracedLayer, tapped: Tapped) -> tuple[BlockTrace, Judged]:
        """A server most likely converts these weights as it did the last layer's."""
        block = BlockTrace(layer, tapped, self._recording, self._seed, self._conversion)
        judged = block.judge(self._population)
        if not judged.wrong.any():
            self._conversion = block.conversion
        elif block.conversion == self._conversion and len(layer.readers) > 1:
            self._conversion = None
            return self._judged_block(layer, tapped)
        return block, judged

    def _trace_head(self, tapped: Tapped) -> None:
        written = self._recording.written
        if self._reference and len(written.rows):
            with self._following(HEAD):
                head = HeadTrace(self._reference.logits, tapped, written)
                self._faults += [Fault.of(*fault) for fault in head.faults()]
                self._note("head", HEAD, head.logprobs)
        elif not any(gap.part == "head" for gap in self.report.gaps):
            self._gap("head", "no row of a reply was followed to it", HEAD, is_known=False)
        if self._recording.has_nan_reply and not self._faults:
            every_row = torch.ones(len(self._facts), dtype=torch.bool)
            deviation = Deviation(NO_LAYER, "head", Cause.NON_FINITE, "the server could not send some logprobs")
            self._faults.append(Fault(deviation, every_row, every_row))

    def _compare_ranks(self, site: int, tapped: Tapped) -> None:
        """Each rank goes on with a copy of its own, so after the first that differs, all later ones do."""
        if tapped.rank_errors is None or any(fault.deviation.ranks for fault in self._faults):
            return
        is_judged = tapped.is_present & tapped.input.isfinite().all(dim=1)
        judged, ranks = judge.judge_copies(tapped.rank_errors, is_judged, self._dtype)
        if ranks:
            detail = "its rows are not rank 0's, though a reduction should have left them the same"
            deviation = Deviation(self._number(site), "inputs", Cause.RANKS_DISAGREE, detail, ranks=ranks)
            self._faults.append(Fault.of(deviation, judged))

    def _deviation(self, blame: Blame, site: int) -> Deviation:
        details = [blame.detail]
        if blame.site is None:
            details.insert(0, "the final one" if site == HEAD else "the one before the MoE block")
        elif blame.factor is not None:
            of_block = blame.source == "block" and misapplied_routed_scale(
                self._layers[blame.site].stored, blame.factor
            )
            details.append(of_block or repeated_reduction(blame.factor) or "")
        number = self._number(site if blame.site is None else blame.site)
        return Deviation(number, blame.source, blame.cause, ", ".join(filter(None, details)), factor=blame.factor)

    def _note(self, part: Part, site: int, judged: Judged, smallest_factor: float | None = None) -> None:
        if not judged.is_judged.any():
            self._gap(part, "none of its rows could be judged", site, is_known=False)
            return
        if part != "head" and is_blind(judged.typical_limit):
            self._gap(part, "rounding alone may change a typical row wholly", site, is_known=False)
        figures.add_to_claim(self.report.coverage.claims.setdefault(part, TraceClaim()), judged, smallest_factor)
        figures.map_positions(self.report.error_map, part, self._number(site), judged, self._facts.position)

    @contextmanager
    def _following(self, site: int) -> Iterator[None]:
        try:
            yield
        except Unsupported as error:
            self._reference, reason = None, str(error).removesuffix(".")
            left = [self._number(later) for later in self._layers if site != HEAD and later >= site]
            self.report.gaps += [Gap("attention", reason, True, True, left), Gap("head", reason, True, True)]

    def _number(self, site: int) -> int:
        """The checkpoint's, which differs from the server's if that was started on some layers alone."""
        if site == HEAD:
            return NO_LAYER
        return self._layers[site].spec.number if site in self._layers else site

    def _gap(self, part: Part, reason: str, site: int, is_known: bool) -> None:
        self.report.gaps.append(Gap(part, reason, is_known, layers=[] if site == HEAD else [self._number(site)]))
