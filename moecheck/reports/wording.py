"""What every report says in the same words."""

from collections.abc import Mapping
from dataclasses import dataclass
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

from moecheck.compare.verdict import INCONCLUSIVE, SideBySide, Verdict
from moecheck.reports.command import PLACEHOLDER
from moecheck.reports.environment import kernel_title
from moecheck.store.ran import Kernel, Ran

if TYPE_CHECKING:
    from moecheck.reports.run_report import RunReport

STATUS_WORDS = {"pass": "pass", "fail": "fail", "error": "no verdict", "skipped": "skipped", "pending": "not run"}
FINDINGS_SHOWN, TEXTS_SHOWN, CHARACTERS_SHOWN = 8, 12, 400
DIVERGENCE_MARK = "»"


@dataclass(frozen=True)
class Excerpt:
    label: str
    shared: str
    diverged: str | None = None  # None: there is no other text to diverge from


def headline(verdict: Verdict) -> str:
    failing = [check.name for check in verdict.checks if check.status == verdict.outcome != "pass"]
    listed = ", ".join(failing[:FINDINGS_SHOWN])
    if len(failing) > FINDINGS_SHOWN:
        listed += ", ..."
    left_out = {"not checked": _not_checked(verdict), "unverified": verdict.ran.unverified}
    labels = [f" ({label}: {', '.join(names)})" for label, names in left_out.items() if names]
    word = INCONCLUSIVE if verdict.is_inconclusive else STATUS_WORDS[verdict.outcome]
    return word.upper() + (f": {listed}" if failing else "") + "".join(labels)


def _not_checked(verdict: Verdict) -> list[str]:
    """What a bare PASS would seem to cover."""
    if verdict.outcome != "pass":
        return []
    skipped = [check.name for check in verdict.checks if check.status == "skipped"]
    parts = [f"the {gap.part}" for check in verdict.checks for gap in check.gaps if gap.is_whole]
    return list(dict.fromkeys(skipped + parts))


def facts(verdict: Verdict) -> list[tuple[str, str]]:
    """What ran, and against what."""
    ran = verdict.ran
    found = [
        ("model", _model(ran)),
        ("engine", _engine(ran)),
        ("backend", _backend(ran, verdict.requested) if ran.engine or ran.backend else ""),
        ("file", ran.backend_file),
        *(("kernel", _kernel(kernel, ran)) for kernel in ran.kernels),
        *(("evidence", line) for line in ran.evidence),
        ("unverified", f"no evidence of {', '.join(ran.unverified)}" if ran.unverified else ""),
        ("baseline", verdict.baseline),
        ("changed", _changed_libraries(verdict)),
        ("reference", verdict.reference),
        ("snapshot", verdict.snapshot),
    ]
    return [(name, fact) for name, fact in found if fact]


def placeholder_note(report: "RunReport") -> str:
    places = report.command, report.verdict.baseline, report.verdict.reference, report.verdict.snapshot
    if any(place and f"{PLACEHOLDER}/" in place for place in places):
        return f"{PLACEHOLDER} stands for a folder that this report leaves out."
    return ""


def excerpts(pair: SideBySide) -> list[Excerpt]:
    """The texts, cut to the place where they diverge. The one under test comes last."""
    if pair.other is None:
        return [Excerpt("reply", shortened(pair.text, CHARACTERS_SHOWN))]
    length = len(commonprefix([pair.other, pair.text]))
    start = max(0, length - CHARACTERS_SHOWN // 2)
    shared = f"...{pair.text[start:length]}" if start else pair.text[:length]
    return [
        Excerpt(label, shared, shortened(text[length:], CHARACTERS_SHOWN - (length - start)))
        for label, text in zip(pair.labels, (pair.other, pair.text), strict=True)
    ]


def prompt_end(pair: SideBySide) -> str:
    return f"...{pair.prompt[-CHARACTERS_SHOWN:]}" if len(pair.prompt) > CHARACTERS_SHOWN else pair.prompt


def shortened(text: str, length: int) -> str:
    return f"{text[:length]}..." if len(text) > length else text


def _changed_libraries(verdict: Verdict) -> str:
    return ", ".join(
        f"{name} {after or 'absent'} (baseline: {before or 'absent'})"
        for name, (before, after) in verdict.changed_libraries.items()
    )


def _model(ran: Ran) -> str:
    how = f" ({ran.quantization})" if ran.quantization else ""
    parts = [
        ran.model,
        ran.dtype,
        "TF32 products" if ran.tf32 else None,
        None if ran.quant == "none" else f"{ran.quant} weights{how}",
        ran.activations and f"{ran.activations} activations",
        ran.kv_cache and f"{ran.kv_cache} KV cache",
        ran.device and f"on {ran.device}",
    ]
    return ", ".join(filter(None, parts))


def _engine(ran: Ran) -> str:
    parts = [
        " ".join(filter(None, (ran.engine, ran.engine_version))),
        *(f"{name} {ranks}" for name, ranks in (("tp", ran.tp), ("ep", ran.ep)) if ranks != 1),
        ran.speculative and f"drafter {ran.speculative}",
    ]
    return ", ".join(filter(None, parts))


def _kernel(kernel: Kernel, ran: Ran) -> str:
    formats = f"{kernel.weights or 'unquantized'} weights, {kernel.activations or 'unquantized'} activations"
    return f"{kernel_title(kernel, ran)}: {formats}"


def _backend(ran: Ran, requested: Mapping[str, Any]) -> str:
    if not ran.backend:
        return "unknown" + (f"; {requested['backend']} was asked for" if requested.get("backend") else "")
    words = ran.backend
    if ran.calls is not None:
        words += f": {ran.calls} calls in {ran.layers_reached} of {len(ran.moe_layers)} MoE layers"
    return words + (f", delegates to {', '.join(ran.delegates_to)}" if ran.delegates_to else "")
