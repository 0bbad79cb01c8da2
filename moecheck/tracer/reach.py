"""Which of a server's paths the traffic has reached, and the gaps that the others leave."""

from collections.abc import Iterator

import torch

from moecheck.auditor.coverage import Gap
from moecheck.tracer.recording import Recording
from moecheck.tracer.report import TraceCoverage

# A reply's last token is never fed, and a server that drafts may stop a few before it.
POSITIONS_SHORT = 4


def coverage_of(recording: Recording) -> TraceCoverage:
    facts = recording.facts
    return TraceCoverage(
        rows=len(facts),
        steps=len(torch.stack([facts.replica, facts.step]).unique(dim=1).T),
        max_position=max((len(sequence.rows) - 1 for sequence in recording.sequences), default=0),
        max_step_tokens=int(facts.step_tokens.max()),
        decode_sizes=facts.step_requests[facts.is_decode & ~facts.is_mixed].unique().tolist(),
        graph_sizes=facts.graph_size[facts.graph_size > 0].unique().tolist(),
        paths=[path for path, is_reached in _paths(recording).items() if is_reached],
    )


def gaps_of(recording: Recording, coverage: TraceCoverage) -> Iterator[Gap]:
    """The server decides how it batches, so most are known. What any server must do is not."""
    if "decode" not in coverage.paths or coverage.max_position < recording.max_position - 1 - POSITIONS_SHORT:
        reason = "the tapped tokens and positions are not those of the requests and their replies"
        yield Gap("steps", reason, is_known=False)
    if missed := [path for path, is_reached in _paths(recording).items() if not is_reached]:
        yield Gap("steps", f"the server made none with {', or '.join(missed)}", is_known=True)
    facts = recording.facts
    exact = facts.graph_size[facts.graph_size == facts.step_tokens].unique().tolist()
    padded = facts.graph_size[facts.graph_size > facts.step_tokens].unique().tolist()
    can_be_padded = [size for size in recording.graph_sizes if size > 1 and size - 1 not in recording.graph_sizes]
    if sizes := sorted(set(recording.graph_sizes) - set(exact) | set(can_be_padded) - set(padded)):
        reason = "those graphs were not replayed both full and padded"
        yield Gap("steps", reason, is_known=True, token_counts=sizes)


def _paths(recording: Recording) -> dict[str, bool]:
    """As far as they can be followed."""
    facts = recording.facts
    rows = torch.tensor([row for each in recording.sequences for row in each.rows[each.cached :]], dtype=torch.long)
    paths = {
        "prefill": ~facts.is_decode,
        "decode": facts.is_decode,
        "prefill and decode mixed": facts.is_mixed,
        "a chunked prefill": facts.is_later_chunk,
        "a cached prefix": facts.is_cached,
        "a full batch": facts.step_requests >= recording.max_requests,
    }
    return {path: bool(holds[rows].any()) for path, holds in paths.items()}
