"""The trace's walk through the layers: each link, each block, and then the head."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from moecheck.agents.tap import HEAD
from moecheck.auditor.coverage import Gap, Part
from moecheck.auditor.judge import is_blind
from moecheck.auditor.matmul import full_precision
from moecheck.auditor.mistakes import misapplied_routed_scale, repeated_reduction
from moecheck.auditor.report import NO_LAYER, Deviation, add_once
from moecheck.causes import Cause
from moecheck.errors import Unsupported
from moecheck.tracer import conditions, judge, reach
from moecheck.tracer.blocks import BlockTrace
from moecheck.tracer.faults import Fault, deviations_of
from moecheck.tracer.head import HeadTrace
from moecheck.tracer.judge import Judged
from moecheck.tracer.links import Blame, LinkTrace
from moecheck.tracer.protocol import Reference, TracedLayer
from moecheck.tracer.recording import Recording, Tapped, TappedSequence
from moecheck.tracer.report import ErrorMap, TraceClaim, TraceReport

FIRST_COLUMN = 16  # of the map's positions. Each further one is twice as wide
NOT_TAPPED = "the tap got none of some steps' rows, as when the engine compiles it or splits the step"


class Tracer:
    def __init__(
        self,
        layers: Sequence[TracedLayer],
        recording: Recording,
        open_reference: Callable[[Sequence[TappedSequence]], Reference],
        seed: int = 0,
    ) -> None:
        self._layers, self._recording, self._open_reference, self._seed = layers, recording, open_reference, seed
        self._facts, self._dtype, self._device = recording.facts, layers[0].spec.dtype, layers[0].spec.device
        self._by_site = {layer.site: layer for layer in layers}
        self._places = Places(recording.sequences, len(recording.facts))
        self._groups = conditions.groups(recording.facts)
        self._place_groups = [self._places.among(group) for group in self._groups]
        self._faults: list[Fault] = []
        self._reference: Reference | None = None
        coverage = reach.coverage_of(recording)
        doublings = max(0, int(self._facts.position.max()) // FIRST_COLUMN).bit_length()
        error_map = ErrorMap([0, *(FIRST_COLUMN * 2**power for power in range(doublings))])
        self.report = TraceReport(coverage, [], list(reach.gaps_of(recording, coverage)), error_map)

    @property
    def site_count(self) -> int:
        return len(self._layers) + 1

    def run(self) -> Iterator[None]:
        """Yields after each layer, and after the head. The report can be judged at each of them."""
        self._follow(self._open)
        for layer in self._layers:
            self._at_site(partial(self._trace_layer, layer))
            yield
        self._at_site(self._trace_head)
        yield

    def _at_site(self, trace: Callable[[], None]) -> None:
        known = len(self._faults)
        with torch.no_grad(), full_precision():
            trace()
        if len(self._faults) > known:
            self.report.deviations = deviations_of(self._faults, self._facts, len(self._layers))

    def _open(self) -> None:
        if not self._recording.sequences:
            raise Unsupported("no request was tapped from its first token on")
        self._reference = self._open_reference(self._recording.sequences)

    def _trace_layer(self, layer: TracedLayer) -> None:
        number, tapped = layer.spec.number, self._recording.read(layer.site)
        self.report.coverage.layers += 1
        if not tapped.is_present.all():
            self._gap("block", NOT_TAPPED, [number], is_known=False)
        if not tapped.is_present.any():
            self._reference = None
            return
        self._compare_ranks(number, tapped)
        stream = self._follow(partial(self._trace_link, layer.site, tapped))
        block = BlockTrace(layer, tapped, self._seed)
        judged = block.judge(self._groups)
        if judged.wrong.any():
            self._faults += [Fault.of(*explained) for explained in block.explain(judged, self._facts)]
        self._note("block", number, judged, block.typical_limit, block.smallest_factor)
        self._map_experts(layer, block.topk_ids, judged)
        add_once(self.report.coverage.rounding, block.rounding)
        if self._reference and stream is not None:
            routed, shared = (
                None if part is None else self._places.rows_of(part) for part in (block.routed, block.shared)
            )
            assert routed is not None
            self._places.lose(~(routed if shared is None else routed + shared).isfinite().all(dim=1).cpu())
            shared = None if shared is None else shared.nan_to_num(0, 0, 0)
            self._reference.go_on(stream, routed.nan_to_num(0, 0, 0), shared)

    def _trace_head(self) -> None:
        tapped, written = self._recording.read(HEAD), self._recording.written
        if not tapped.is_present.all():
            self._gap("head", NOT_TAPPED, [], is_known=False)
        if tapped.is_present.any():
            self._compare_ranks(NO_LAYER, tapped)
            self._follow(partial(self._trace_link, HEAD, tapped))
        if self._reference and tapped.is_present.any() and len(written.rows):
            head = HeadTrace(self._reference.logits, tapped, written)
            self._faults += [Fault.of(*fault) for fault in head.faults()]
            judged = head.logprobs
            self._note("head", NO_LAYER, judged, _typical_limit(judged), 0.0)
        elif not any(gap.part == "head" for gap in self.report.gaps):
            self._gap("head", "no row of a reply was followed to it", [], is_known=False)
        if self._recording.has_nan_reply and not self._faults:
            every_row = torch.ones(len(self._facts), dtype=torch.bool)
            deviation = Deviation(NO_LAYER, "head", Cause.NON_FINITE, "the server could not send some logprobs")
            self._faults.append(Fault(deviation, every_row, every_row))

    def _follow(self, work: Callable[[], Tensor | None]) -> Tensor | None:
        """Where the reference cannot go on, only the blocks are judged."""
        if self._reference is None and work != self._open:
            return None
        try:
            return work()
        except Unsupported as error:
            self._reference = None
            reason = str(error).removesuffix(".")
            left = [layer.spec.number for layer in self._layers[max(0, self.report.coverage.layers - 1) :]]
            self._gap("attention", reason, left, is_whole=True)
            self._gap("head", reason, [], is_whole=True)
            return None

    def _trace_link(self, site: int, tapped: Tapped) -> Tensor:
        """Returns the stream as the server had it."""
        assert self._reference
        places, number = self._places, self._number(site)
        observed = places.rows_of(tapped.input).to(self._device, torch.float32)
        places.lose(~tapped.is_present[places.rows])
        is_broken = ~observed.isfinite().all(dim=1).cpu()
        places.lose(places.after(is_broken))  # NaN stays in the KV cache, so only its first row tells
        link = self._reference.follow(site, observed.nan_to_num(0, 0, 0))
        is_judged = places.is_own & ~places.is_lost
        if not is_judged.any():
            return link.stream
        traced = LinkTrace(link, observed, self._dtype)
        by_place = traced.judge(self._reference.simulate, is_judged, places.inherited, self._place_groups)
        judged = Judged(*map(places.by_row, vars(by_place).values()))
        factors = [factor for term, factor in traced.smallest_factors.items() if term.part == "attention"]
        self._note("attention", number, judged, _typical_limit(judged), max(factors, default=0.0))
        places.lose(is_broken)
        if not by_place.wrong.any():
            return traced.servers_stream(by_place.wrong)
        offset = traced.common_offset(by_place.wrong)
        if offset is not None and judge.is_inherited(offset, places.inherited[by_place.wrong]):
            return traced.servers_stream(by_place.wrong, offset)
        blame = traced.blame(by_place.wrong)
        self._faults.append(Fault.of(self._deviation(blame, number), judged))
        wrong = judged.wrong[places.rows]  # with the copies of a cached prefix
        places.inherit(judge.INHERITED_SHARE * judged.errors[places.rows].nan_to_num(0, 0) * wrong)
        # A wrong norm has changed the tap, and not the stream.
        return link.stream if blame.source == "norm" else traced.servers_stream(wrong)

    def _deviation(self, blame: Blame, number: int) -> Deviation:
        detail = blame.detail
        if blame.source == "norm":
            detail = f"{'the final norm' if number == NO_LAYER else 'the one before the MoE block'}: {detail}"
        elif blame.factor is not None and (layer := self._by_site.get(-1 if blame.site is None else blame.site)):
            of_block = misapplied_routed_scale(layer.stored, blame.factor) if blame.source == "block" else None
            detail = ", ".join(filter(None, [detail, of_block or repeated_reduction(blame.factor)]))
        layer_number = number if blame.site is None else self._number(blame.site)
        return Deviation(layer_number, blame.source, blame.cause, detail, factor=blame.factor)

    def _compare_ranks(self, number: int, tapped: Tapped) -> None:
        """Each rank goes on with a copy of its own."""
        if tapped.rank_errors is None:
            return
        is_judged = tapped.is_present & tapped.input.isfinite().all(dim=1)
        is_off = tapped.rank_errors > judge.rank_limit(self._dtype)
        errors = tapped.rank_errors.amax(dim=1)
        limits = torch.full_like(errors, judge.rank_limit(self._dtype))
        wrong = judge.past_limits(errors, limits, is_judged & is_off.any(dim=1))
        if wrong.any() and not any(fault.deviation.cause == Cause.RANKS_DISAGREE for fault in self._faults):
            ranks = is_off[wrong].any(dim=0).nonzero()[:, 0].tolist()
            detail = "its input is not rank 0's, so a reduction before it has left them different rows"
            deviation = Deviation(number, "inputs", Cause.RANKS_DISAGREE, detail, ranks=ranks)
            self._faults.append(Fault.of(deviation, Judged(errors, limits, is_judged, wrong)))

    def _note(self, part: Part, number: int, judged: Judged, row_limit: float, smallest_factor: float) -> None:
        """Adds one layer to the claim of its part, and to the map."""
        layers = [] if number == NO_LAYER else [number]
        if not judged.is_judged.any():
            self._gap(part, "none of its rows could be judged", layers, is_known=False)
            return
        if part != "head" and is_blind(row_limit):
            self._gap(part, "rounding alone may change a typical row wholly", layers, is_known=False)
        claim = self.report.coverage.claims.setdefault(part, TraceClaim())
        claim.rows += int(judged.is_judged.sum())
        claim.worst_error = max(
            claim.worst_error, float(judged.errors.where(judged.is_judged & ~judged.wrong, 0).max())
        )
        claim.row_limits.append(row_limit)
        if smallest_factor:
            claim.smallest_factors.append(smallest_factor)

        error_map = self.report.error_map
        columns = torch.bucketize(self._facts.position, torch.tensor(error_map.first_positions), right=True) - 1
        in_limits = (judged.errors / judged.limits).nan_to_num(0).clamp(max=1e6)
        in_limits = in_limits.where(~judged.wrong, in_limits.clamp(min=1))
        by_column = (
            in_limits[judged.is_judged & (columns == index)] for index in range(len(error_map.first_positions))
        )
        error_map.by_position[_site_name(part, number)] = [
            float(each.max()) if len(each) else None for each in by_column
        ]

    def _map_experts(self, layer: TracedLayer, topk_ids: Tensor, judged: Judged) -> None:
        """A broken expert spoils the rows of its path alone, so those are taken if there are any."""
        medians: list[float | None] = []
        for expert in range(layer.spec.expert_count):
            own = judged.is_judged & (topk_ids == expert).any(dim=1)
            medians.append(float(judged.errors[own].median().clamp(max=1e6)) if own.any() else None)
        self.report.error_map.by_expert[str(layer.spec.number)] = medians

    def _number(self, site: int) -> int:
        """The checkpoint's, which differs from the server's if that was started on some layers alone."""
        if site == HEAD:
            return NO_LAYER
        return self._by_site[site].spec.number if site in self._by_site else site

    def _gap(self, part: Part, reason: str, layers: list[int], is_known: bool = True, is_whole: bool = False) -> None:
        self.report.gaps.append(Gap(part, reason, is_known, is_whole, layers))


class Places:
    """The positions of all sequences, one after the other, and what earlier layers have left of each."""

    def __init__(self, sequences: Sequence[TappedSequence], row_count: int) -> None:
        self._lengths, self._row_count = [len(sequence.rows) for sequence in sequences], row_count
        self.rows = torch.tensor([row for sequence in sequences for row in sequence.rows], dtype=torch.long)
        is_own = [place >= sequence.cached for sequence in sequences for place in range(len(sequence.rows))]
        self.is_own = torch.tensor(is_own, dtype=torch.bool)
        self.is_lost = torch.zeros_like(self.is_own)  # the stream there is not known
        self.inherited = torch.zeros(len(self.rows))

    def rows_of(self, rows: Tensor) -> Tensor:
        return rows[self.rows.to(rows.device)]

    def among(self, rows: Tensor) -> Tensor:
        return torch.isin(self.rows, rows).nonzero()[:, 0]

    def by_row(self, values: Tensor) -> Tensor:
        return values.new_zeros(self._row_count).index_copy(0, self.rows[self.is_own], values[self.is_own])

    def after(self, places: Tensor) -> Tensor:
        return torch.cat([F.pad(part[:-1], (1, 0)) for part in places.split(self._lengths)])

    def lose(self, places: Tensor) -> None:
        if places.any():
            self.is_lost |= self._onward(places.float()).bool()

    def inherit(self, errors: Tensor) -> None:
        self.inherited = torch.maximum(self.inherited, self._onward(errors))

    def _onward(self, values: Tensor) -> Tensor:
        """Attention carries a place's error to those after it."""
        return torch.cat([part.cummax(dim=0).values for part in values.split(self._lengths)])


def _typical_limit(judged: Judged) -> float:
    return float(judged.limits[judged.is_judged].median()) if judged.is_judged.any() else 0.0


def _site_name(part: Part, number: int) -> str:
    if number == NO_LAYER:
        return "head" if part == "head" else "final norm"
    return f"layer {number}, {'MoE block' if part == 'block' else 'up to the block'}"
