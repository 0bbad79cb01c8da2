"""All that the reports of one run are made from. It is stored as verdict.json, in the run's folder and in history."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from moecheck.compare.verdict import Verdict
from moecheck.errors import UsageError
from moecheck.reports.command import portable_arguments, shown_command
from moecheck.reports.heat_map import HeatMap, PositionMap

FORMAT_VERSION = 1


@dataclass
class RunReport:
    verdict: Verdict
    command: str = ""
    created: str = ""
    commit: str | None = None
    libraries: dict[str, str | None] = field(default_factory=dict)
    heat_map: HeatMap | None = None
    baseline_from_here: str | None = None  # the way from the run's folder, if the baseline was named by a full path
    uncommitted: bool = False  # the code differed from `commit`
    position_map: PositionMap | None = None

    def encode(self) -> bytes:
        extras = {name: value for name, value in asdict(self).items() if name != "verdict"}
        document = {"format_version": FORMAT_VERSION, **self.verdict.as_json(), **extras}
        return (json.dumps(document, indent=1, default=str) + "\n").encode()


def for_sharing(verdict: Verdict) -> RunReport:
    """With this command, and with no path that tells where files lie."""
    places = verdict.baseline, verdict.reference, verdict.snapshot
    baseline, reference, snapshot = (place or None for place in portable_arguments([place or "" for place in places]))
    shared = replace(verdict, baseline=baseline, reference=reference, snapshot=snapshot)
    return RunReport(shared, shown_command())


def decode(content: str | bytes, path: Path) -> RunReport:
    try:
        document: dict[str, Any] = json.loads(content)
        if (version := document["format_version"]) > FORMAT_VERSION:
            raise UsageError(f"{path} has format version {version}; this moecheck reads {FORMAT_VERSION}. Upgrade it.")
        checks = [check | {"otherwise": check["status"]} for check in document["checks"]]
        verdict = document | document["target"] | {"checks": checks}
        return TypeAdapter(RunReport).validate_python(document | {"verdict": verdict})
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged, or is not moecheck's. Restore it, or remove it.") from error
