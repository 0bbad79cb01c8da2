"""The table of `moecheck compare`: on a terminal, as Markdown and as JSON."""

from dataclasses import asdict
from typing import Any

from moecheck.checks.losses import AGREEMENT, KL, PERPLEXITY, Losses, Place, Side
from moecheck.compare.precision import precision
from moecheck.compare.ranking import LEVEL, Estimate, Measure
from moecheck.compare.verdict import Table
from moecheck.reports import markdown
from moecheck.reports.terminal import printing, render_table
from moecheck.reports.text import plain
from moecheck.reports.wording import FINDINGS_SHOWN

FORMATS = {KL: ".3g", AGREEMENT: ".1%", PERPLEXITY: ".3f"}
LEGEND = (
    "A task has its score and its change. In brackets are 95% intervals. A change is marked significant, and a "
    f"best is named, at {LEVEL:.0%} for the whole table."
)


def print_losses(losses: Losses) -> None:
    with printing() as out:
        out.print(render_table(_table(losses)))
        out.print()
        for note in (LEGEND, *losses.notes):
            out.print(plain(note, "dim"), soft_wrap=True)
        for line in _findings(losses):
            out.print(plain(line, "red"), soft_wrap=True)


def losses_markdown(losses: Losses) -> str:
    notes = markdown.bullets(map(markdown.escape, (*_findings(losses), LEGEND, *losses.notes)))
    return markdown.document([markdown.figures(_table(losses)), notes])


def losses_json(losses: Losses) -> dict[str, Any]:
    def of_side(side: Side) -> dict[str, Any]:
        return asdict(side) | {"ran": side.ran.model_dump()}

    return {
        "verdict": losses.outcome,
        "original": of_side(losses.original),
        "candidates": list(map(of_side, losses.candidates)),
        "measures": list(map(asdict, losses.measures)),
        "notes": losses.notes,
    }


def _table(losses: Losses) -> Table:
    sides = losses.candidates
    rows = [["precision", *(precision(side.ran) for side in (losses.original, *sides)), ""]]
    for measure in losses.measures:
        original = "" if measure.original is None else f"{measure.original:.3f}"
        cells = [_cell(measure, estimate) for estimate in measure.candidates]
        rows.append([measure.name, original, *cells, _best(measure, sides)])
    if any(side.worst_by for side in sides):
        rows.append(["worst layers", "", *(_places(side, side.worst_layers) for side in sides), ""])
        rows.append(["worst experts", "", *(_places(side, side.worst_experts) for side in sides), ""])
    columns = ["measure", losses.original.name, *(side.name for side in sides), "best"]
    if len(sides) == 1:
        return Table("", columns[:-1], [row[:-1] for row in rows])
    return Table("", columns, rows)


def _cell(measure: Measure, estimate: Estimate) -> str:
    spec = FORMATS.get(measure.name, ".3f")
    text = format(estimate.value, spec)
    if estimate.difference is not None:
        text += f", {estimate.difference:+{spec}}"
    if estimate.interval:
        low, high = (format(bound, spec if estimate.difference is None else f"+{spec}") for bound in estimate.interval)
        text += f" ({low} to {high})"
    return f"{text}, significant" if estimate.is_significant else text


def _best(measure: Measure, sides: list[Side]) -> str:
    if not measure.contests:
        return ""
    best = measure.contests[0].better
    level = [sides[each.worse].name for each in measure.contests if each.better == best and not each.is_significant]
    if len(level) == len(sides) - 1:
        return "no significant lead"
    return " or ".join([sides[best].name, *level])


def _places(side: Side, places: list[Place]) -> str:
    def named(place: Place) -> str:
        return str(place.layer) if place.expert is None else f"{place.expert} of layer {place.layer}"

    listed = ", ".join(f"{named(place)} ({place.error:.1%})" for place in places)
    return f"{listed}, by {side.worst_by}" if places else ""


def _findings(losses: Losses) -> list[str]:
    sides = (losses.original, *losses.candidates)
    return [f"FAIL {side.name}: {finding.message}" for side in sides for finding in side.findings[:FINDINGS_SHOWN]]
