"""Where baselines and runs lie when the command line does not say."""

import re
import uuid
from datetime import UTC, datetime
from pathlib import Path

from moecheck.config.files import SHIPPED
from moecheck.errors import UsageError
from moecheck.store.first_baseline import FIRST_SUFFIX
from moecheck.store.folder import is_snapshot, read_manifest
from moecheck.store.ran import Ran
from moecheck.store.snapshot import digest

BASELINES = Path("baselines")
RUNS = Path("runs")
IN_THE_PACKAGE = " (in the package)"
MAX_NAME_BYTES = 120
DTYPES_FROM_FINEST = ("float32", "float16", "bfloat16")


def safe_name(name: str) -> str:
    """One step of a path, whatever a server or a config.json has said. Names that differ stay apart."""
    safe = re.sub(r"[^\w .+-]|^[. ]|[. ]$", "_", name).encode()[:MAX_NAME_BYTES].decode(errors="ignore")
    return safe if safe and safe == name else f"{safe}-{digest(name)[:6]}"


def baseline_folder(recipe: str, ran: Ran) -> Path:
    """Backend, engine and device are left out: they are what may vary against a baseline."""
    extras = (f"{label}-{name}" for label, name in (("act", ran.activations), ("kv", ran.kv_cache)) if name)
    precision = "-".join([f"{ran.dtype}-{ran.quant}", *extras])
    return BASELINES.joinpath(*map(safe_name, (ran.model.replace("/", "--"), recipe, precision)))


def for_backend(baseline: Path, ran: Ran) -> Path:
    """The baseline that `accept --backend-only` makes."""
    if baseline.name.endswith(_backend_suffix(ran)):
        return baseline
    return baseline.parent / f"{baseline.name}{_backend_suffix(ran)}"


def look_for_baseline(recipe: str, ran: Ran) -> Path | None:
    """Of exactly this precision."""
    local = baseline_folder(recipe, ran)
    return next(filter(is_snapshot, (for_backend(local, ran), local, SHIPPED / local)), None)


def find_baseline(recipe: str, ran: Ran) -> Path:
    """Of this precision, or else the nearest one whose weights have this format or are unquantized."""
    if found := look_for_baseline(recipe, ran):
        return found
    others = {folder: read_manifest(folder).ran for folder in _other_precisions(recipe, ran)}
    if usable := [folder for folder, other in others.items() if other.quant in (ran.quant, "none")]:
        return min(usable, key=lambda folder: _remoteness(others[folder], ran))
    message = (
        f"No baseline for {ran.model} in {ran.dtype} with quantization {ran.quant} and recipe '{recipe}': "
        f"looked in {baseline_folder(recipe, ran)} and in the package. Make one with `moecheck record` on a backend "
        "that you trust, name one with --baseline, or pass --no-baseline."
    )
    if others:
        message += f" These have weights of another format: {', '.join(map(shown, others))}."
    raise UsageError(message)


def new_run_folder() -> Path:
    return RUNS / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"


def shown(folder: Path) -> str:
    is_shipped = folder.is_relative_to(SHIPPED / BASELINES)
    return f"{folder.relative_to(SHIPPED)}{IN_THE_PACKAGE}" if is_shipped else str(folder)


def _other_precisions(recipe: str, ran: Ran) -> list[Path]:
    """The baselines of this model and recipe, in the order that `look_for_baseline` prefers."""
    parent = baseline_folder(recipe, ran).parent
    folders = [*sorted(parent.glob("[!.]*")), *sorted((SHIPPED / parent).glob("[!.]*"))]
    of_this_backend = [folder for folder in folders if folder.name.endswith(_backend_suffix(ran))]
    shared = [folder for folder in folders if "@" not in folder.name and folder.suffix != FIRST_SUFFIX]
    return list(filter(is_snapshot, [*of_this_backend, *shared]))


def _remoteness(baseline: Ran, ran: Ran) -> tuple[int, ...]:
    """Sorts first what widens the limits least: the same weights, and then no rounding that the run lacks."""
    pairs = ((baseline.activations, ran.activations), (baseline.kv_cache, ran.kv_cache))
    differing = [stored for stored, used in pairs if stored != used]
    dtype = baseline.dtype
    return (
        baseline.quant != ran.quant,
        any(differing),
        len(differing),
        dtype != ran.dtype,
        DTYPES_FROM_FINEST.index(dtype) if dtype in DTYPES_FROM_FINEST else len(DTYPES_FROM_FINEST),
    )


def _backend_suffix(ran: Ran) -> str:
    return "@" + safe_name(f"{ran.engine}-{Path(str(ran.backend)).name}")
