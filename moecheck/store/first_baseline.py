"""A replaced baseline's first edition stays beside it, so that small changes cannot add up unseen."""

from contextlib import suppress
from pathlib import Path

from moecheck.errors import UsageError
from moecheck.store.folder import is_snapshot, read_snapshot, write_baseline

FIRST_SUFFIX = ".first"


def first_folder(baseline: Path) -> Path:
    if baseline.name in ("", ".."):
        baseline = baseline.resolve()
    return baseline.with_name(f"{baseline.name}{FIRST_SUFFIX}")


def keep_first(baseline: Path, succeeds: Path | None = None) -> None:
    """Call it under the baseline's lock, before replacing it. `succeeds` is the old one, if that lies elsewhere."""
    old = succeeds or baseline
    if is_snapshot(first_folder(baseline)):
        return
    with suppress(UsageError):  # there is none, or it is damaged and is being replaced for that reason
        first = read_snapshot(first_folder(old) if is_snapshot(first_folder(old)) else old)
        write_baseline(first, first_folder(baseline), replace=False)
