"""Which baseline judges a run, and what is kept of one that is replaced."""

from contextlib import suppress
from pathlib import Path

from moecheck.checks.registry import read_snapshot
from moecheck.compare.precision import formats
from moecheck.config.files import SHIPPED
from moecheck.errors import UsageError
from moecheck.formats.names import format_name
from moecheck.store import places
from moecheck.store.folder import is_snapshot, read_manifest, write_baseline
from moecheck.store.ran import Ran

DTYPES_FROM_FINEST = ("float32", "float16", "bfloat16")


def find_baseline(recipe: str, ran: Ran) -> Path:
    """Of this precision, or else the nearest one whose weights have this format or are unquantized."""
    if found := places.look_for_baseline(recipe, ran):
        return found
    others = {folder: read_manifest(folder).ran for folder in _other_precisions(recipe, ran)}
    weights = (format_name(ran.quant), None)
    if usable := [folder for folder, other in others.items() if format_name(other.quant) in weights]:
        return min(usable, key=lambda folder: _remoteness(others[folder], ran))
    message = (
        f"No baseline for {ran.model} in {ran.dtype} with quantization {ran.quant} and recipe '{recipe}': "
        f"looked in {places.baseline_folder(recipe, ran)} and in the package. Make one with `moecheck record` "
        "on a backend that you trust, name one with `moecheck run --baseline`, "
        "or judge the model alone with `moecheck run --no-baseline`."
    )
    if others:
        message += f" These have weights of another format: {', '.join(map(places.shown, others))}."
    raise UsageError(message)


def keep_first(baseline: Path, succeeds: Path | None = None) -> None:
    """Keep a baseline's first version beside it, so that small changes cannot add up unseen.

    Call it under the baseline's lock, before replacing it. `succeeds` is the old one, if that lies elsewhere.
    """
    old = succeeds or baseline
    if is_snapshot(places.first_folder(baseline)):
        return
    with suppress(UsageError):  # there is none, or it is damaged and is being replaced for that reason
        first = read_snapshot(places.first_folder(old) if is_snapshot(places.first_folder(old)) else old)
        write_baseline(first, places.first_folder(baseline), replace=False)


def _other_precisions(recipe: str, ran: Ran) -> list[Path]:
    """The baselines of this model and recipe, in the order that `look_for_baseline` prefers."""
    parent = places.baseline_folder(recipe, ran).parent
    folders = [*sorted(parent.glob("[!.]*")), *sorted((SHIPPED / parent).glob("[!.]*"))]
    of_this_backend = [folder for folder in folders if folder.name.endswith(places.backend_suffix(ran))]
    shared = [folder for folder in folders if "@" not in folder.name and folder.suffix != places.FIRST_SUFFIX]
    return list(filter(is_snapshot, [*of_this_backend, *shared]))


def _remoteness(baseline: Ran, ran: Ran) -> tuple[int, ...]:
    """Sorts first what widens the limits least: the same weights, and then no rounding that the run lacks.

    One whose prompts were sent another way comes last, since it will be refused.
    """
    (stored_weights, *stored_rounding), (weights, *rounding) = formats(baseline), formats(ran)
    differing = [stored for stored, used in zip(stored_rounding, rounding, strict=True) if stored != used]
    dtype = baseline.dtype
    return (
        bool(baseline.endpoints) != bool(ran.endpoints),
        baseline.endpoints[:1] != ran.endpoints[:1],
        stored_weights != weights,
        any(differing),
        len(differing),
        dtype != ran.dtype,
        DTYPES_FROM_FINEST.index(dtype) if dtype in DTYPES_FROM_FINEST else len(DTYPES_FROM_FINEST),
    )
