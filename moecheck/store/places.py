"""Where baselines and runs lie when the command line does not say."""

import re
import uuid
from datetime import UTC, datetime
from pathlib import Path

from moecheck.config.files import SHIPPED
from moecheck.store.folder import is_snapshot
from moecheck.store.ran import Ran
from moecheck.store.snapshot import digest

BASELINES = Path("baselines")
RUNS = Path("runs")
IN_THE_PACKAGE = " (in the package)"
MAX_NAME_BYTES = 120
FIRST_SUFFIX = ".first"


def safe_name(name: str) -> str:
    """One step of a path, whatever a server or a config.json has said. Names that differ stay apart."""
    safe = re.sub(r"[^\w .+-]|^[. ]|[. ]$", "_", name).encode()[:MAX_NAME_BYTES].decode(errors="ignore")
    return safe if safe and safe == name else f"{safe}-{digest(name)[:6]}"


def baseline_folder(recipe: str, ran: Ran) -> Path:
    """Backend, engine and device are left out: they are what may vary against a baseline.

    A server that is sent text cannot share one with an engine that is given token ids.
    """
    extras = (f"{label}-{name}" for label, name in (("act", ran.activations), ("kv", ran.kv_cache)) if name)
    endpoint = [path.strip("/").partition("/")[0] for path in ran.endpoints[:1]]
    precision = "-".join([f"{ran.dtype}-{ran.quant}", *extras, *endpoint])
    return BASELINES.joinpath(*map(safe_name, (ran.model.replace("/", "--"), recipe, precision)))


def for_backend(baseline: Path, ran: Ran) -> Path:
    """The baseline that `accept --backend-only` makes."""
    if baseline.name.endswith(backend_suffix(ran)):
        return baseline
    return baseline.parent / f"{baseline.name}{backend_suffix(ran)}"


def first_folder(baseline: Path) -> Path:
    if baseline.name in ("", ".."):
        baseline = baseline.resolve()
    return baseline.with_name(f"{baseline.name}{FIRST_SUFFIX}")


def look_for_baseline(recipe: str, ran: Ran) -> Path | None:
    """Of exactly this precision."""
    local = baseline_folder(recipe, ran)
    return next(filter(is_snapshot, (for_backend(local, ran), local, SHIPPED / local)), None)


def new_run_folder(runs: Path = RUNS) -> Path:
    return runs / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"


def shown(folder: Path) -> str:
    is_shipped = folder.is_relative_to(SHIPPED / BASELINES)
    return f"{folder.relative_to(SHIPPED)}{IN_THE_PACKAGE}" if is_shipped else str(folder)


def backend_suffix(ran: Ran) -> str:
    return "@" + safe_name(f"{ran.engine}-{Path(str(ran.backend)).name}")
