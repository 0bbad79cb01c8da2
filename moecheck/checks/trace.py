"""trace: is every layer of the server's own steps computed correctly? If not: where, and when?"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from statistics import median
from typing import Literal

from pydantic import Field, TypeAdapter

from moecheck.auditor.coverage import Gap, joined
from moecheck.auditor.report import describe_gap, short_ranges
from moecheck.checks import corpus
from moecheck.checks.audit import StoredGap
from moecheck.checks.comparability import how_to_leave_out
from moecheck.checks.deviations import DeviationRecord, findings_of, max_error
from moecheck.checks.protocol import JudgeContext
from moecheck.compare.verdict import CheckResult, named, percent
from moecheck.config.recipe import Recipe
from moecheck.config.requests import LoggedRequest, is_text_only
from moecheck.engines.auditing import Traceable, TraceRequest
from moecheck.engines.protocol import Engine, Tokenizer, Tokens
from moecheck.errors import Unsupported, UsageError
from moecheck.progress import progress
from moecheck.store.snapshot import CheckHeader, Measurement
from moecheck.store.validation import Stored
from moecheck.tracer.report import ErrorMap, TraceClaim, TraceCoverage, TraceReport

COVERAGE = TypeAdapter(TraceCoverage)
ERROR_MAP = TypeAdapter(ErrorMap)
MAX_LOGGED_PROMPTS = 32
SUBJECTS = {
    "block": ("The MoE blocks", "A block"),
    "attention": ("Between them", "Attention"),
    "drafter": ("The drafter's MoE blocks", "A block"),
}


class TraceAbout(Stored):
    gaps: list[StoredGap]
    logged: dict[Literal["traced", "all"], int] = Field({}, min_length=2)


class TracePlan:
    def __init__(self, recipe: Recipe, engine: Engine, layers: Sequence[int] | None = None) -> None:
        if not isinstance(engine, Traceable):
            raise Unsupported("only the steps of vLLM and SGLang can be traced")
        requests = corpus.logged_requests(recipe)
        if layers:
            engine.keep_only(layers)
        engine.prepare_trace()
        tokenizer, settings = engine.tokenizer, recipe.trace
        text = tokenizer.encode(corpus.text(), add_special_tokens=False)
        self._engine = engine
        logged = _logged_prompts(requests, tokenizer, settings.max_position)
        self._request = TraceRequest(text, tokenizer.encode("")[:1], settings.max_position, settings.seed, logged)
        about = {"logged": {"traced": len(logged), "all": len(requests)}} if requests else {}
        self.header = CheckHeader(kind="trace", about=about)

    def measure(self, into: Measurement) -> Iterator[None]:
        with self._engine.traced(self._request) as tracer, progress("trace", tracer.site_count) as advance:
            for _ in tracer.run():
                advance(1)
                store(tracer.report, into)
                if into.records:  # so that they outlive whatever ends the trace
                    yield
        into.header.complete = True
        yield

    def measure_noise(self, measured: Measurement) -> None:
        """The trace needs no baseline."""


def plan(name: str, recipe: Recipe, engine: Engine) -> TracePlan:
    return TracePlan(recipe, engine)


def store(report: TraceReport, into: Measurement) -> None:
    into.records = [asdict(deviation) for deviation in report.deviations]
    gaps = [asdict(gap) for gap in joined(report.gaps)]
    into.header.about |= {"coverage": asdict(report.coverage), "gaps": gaps, "error_map": asdict(report.error_map)}


def validate(measurement: Measurement) -> None:
    about = measurement.header.about
    TraceAbout.model_validate(about)
    COVERAGE.validate_python(about["coverage"])
    ERROR_MAP.validate_python(about["error_map"])
    for record in measurement.records:
        DeviationRecord.model_validate(record)


def error_map(measured: Measurement | None) -> ErrorMap | None:
    if measured is None or "error_map" not in measured.header.about:
        return None
    return ERROR_MAP.validate_python(measured.header.about["error_map"])


def judge(name: str, measured: Measurement, context: JudgeContext) -> CheckResult:
    coverage = COVERAGE.validate_python(measured.header.about["coverage"])
    findings = findings_of(measured.records)
    gaps = [Gap(**gap) for gap in measured.header.about["gaps"]]
    unexpected = [gap for gap in gaps if not gap.is_known]
    scope = f"{coverage.rows:,} rows of {coverage.steps:,} steps"
    notes = []
    if findings:
        wrong = sorted({layer for finding in findings for layer in finding.layers or []})
        summary = f"{named('layer', wrong) if wrong else 'the end of the model'} wrong; {scope} traced"
    elif unexpected:
        summary = f"{describe_gap(unexpected[0], coverage.layers)} {how_to_leave_out(name)}"
    else:
        summary = f"{scope} are right in {coverage.layers} MoE {'layer' if coverage.layers == 1 else 'layers'}"
        if "head" in coverage.claims:
            summary += ", between them and in the head"
        notes = [_reach(coverage), *(_claim(part, claim) for part, claim in coverage.claims.items())]
    if logged := measured.header.about.get("logged"):
        notes.append(f"{logged['traced']} of the {logged['all']} logged requests were traced, from the first on.")
    notes += [describe_gap(gap, coverage.layers) for gap in gaps]
    passing = [claim.worst_error for part, claim in coverage.claims.items() if part != "head"]
    metrics = asdict(coverage) | {"max_error": max_error(max(passing, default=0.0), findings)}
    return CheckResult(name, summary, metrics, findings, notes, gaps=gaps)


def _logged_prompts(requests: Sequence[LoggedRequest], tokenizer: Tokenizer, longest: int) -> list[Tokens]:
    """From the first on, and as many as the taps have room for."""
    prompts: list[Tokens] = []
    for request in requests:
        with suppress(UsageError):  # the template does not take it
            if is_text_only(request.body) and (prompt := corpus.prompt_tokens(request.body, tokenizer)[-longest:]):
                prompts.append(prompt)
        if len(prompts) == MAX_LOGGED_PROMPTS or sum(map(len, prompts)) >= longest:
            break
    return prompts


def _reach(coverage: TraceCoverage) -> str:
    parts = [
        ", ".join(coverage.paths),
        f"positions to {coverage.max_position:,}",
        f"decode steps of {short_ranges(coverage.decode_sizes)} requests",
        f"{len(coverage.graph_sizes)} sizes of graph" if coverage.graph_sizes else "no graphs",
    ]
    return f"Reached: {'; '.join(parts)}."


def _claim(part: str, claim: TraceClaim) -> str:
    if part == "head":
        return f"The head: a logprob off by {median(claim.row_limits):.2g} nats would have shown, in a typical row."
    subject, scaled = SUBJECTS[part]
    shown = [f"a few rows off by {_in_layers(claim.row_limits)}"]
    if claim.smallest_factors:
        shown.append(f"{scaled.lower()}'s output off by a factor of {_in_layers(claim.smallest_factors)}")
    return f"{subject}: this would have shown: {'; '.join(shown)}."


def _in_layers(limits: list[float]) -> str:
    usual, widest = percent(median(limits)), percent(max(limits))
    return usual if usual == widest else f"{usual} in the median layer, and {widest} in the worst"
