"""The commands as functions, for a kernel's own test suite. docs/python.md describes them."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moecheck.compare.verdict import EXIT_CODES, Verdict
from moecheck.config.loading import with_settings
from moecheck.config.recipe import Recipe
from moecheck.config.server_flags import SERVER_FLAGS
from moecheck.config.target import Target
from moecheck.engines import given_kernels
from moecheck.errors import UsageError, unknown_name
from moecheck.pipeline import diffing, gate, scanning
from moecheck.pipeline.planning import recipe_from
from moecheck.pipeline.seeding import Shape, with_random_weights
from moecheck.reports.terminal import verdict_text

Place = str | os.PathLike[str]
TARGET_KEYWORDS = {*Target.model_fields, *SERVER_FLAGS, "cell"}


@dataclass(frozen=True)
class Result:
    """True only for a pass, so that a bare `assert` is a real test."""

    json: dict[str, Any]  # what --json prints
    text: str = field(repr=False)

    @property
    def verdict(self) -> str:
        return self.json["verdict"]

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]

    @property
    def findings(self) -> list[dict[str, Any]]:
        return [finding for check in self.json["checks"] for finding in check["findings"]]

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        if self.findings:
            return f"<moecheck {self.verdict}: {self.findings[0]['message']}>"
        return f"<moecheck {self.verdict}>"


def run(
    recipe: Place | Mapping[str, Any] | None = None,
    *,
    baseline: Place | None = None,
    reference: Place | None = None,
    out: Place | None = None,
    original: Place | None = None,
    only: Sequence[str] | None = None,
    limit: int | None = None,
    data: Mapping[str, Place] | None = None,
    requests: Place | None = None,
    no_baseline: bool = False,
    keep_going: bool = False,
    allow_garbled: bool = False,
    confirm_run_unsafe_code: bool = False,
    **target: Any,
) -> Result:
    gate.remove_reports(_path(out), _path(baseline), _path(reference))
    if limit is not None and limit < 1:
        raise UsageError("limit must be 1 or more.")
    flags = {
        "only": only if only is None or isinstance(only, str) else ",".join(only),
        "limit": limit,
        "original": _name(original),
        "data": [f"{task}={os.fspath(path)}" for task, path in (data or {}).items()],
        "requests": requests,
        "allow_garbled": allow_garbled,
        "confirm_run_unsafe_code": confirm_run_unsafe_code,
    }
    if isinstance(target.get("model"), Shape):
        raise UsageError("A Shape is one layer with random weights, which only the audit can run. Call audit.")
    with _recipe(recipe, target, flags) as settings:
        verdict = gate.run(
            settings,
            baseline=_path(baseline),
            reference=_path(reference),
            out=_path(out),
            no_baseline=no_baseline,
            keep_going=keep_going,
            by_name=only is not None,
        )
    return _result(verdict)


def diff(baseline: Place, run: Place, *, reference: Place | None = None, metric: str | None = None) -> Result:
    return _result(diffing.diff(Path(baseline), Path(run), _path(reference), metric))


def audit(
    recipe: Place | Mapping[str, Any] | None = None,
    *,
    layers: Sequence[int] | None = None,
    tokens: Sequence[int] | None = None,
    tolerance: float | None = None,
    expert_tp: int | None = None,
    seed: int | None = None,
    random_weights: bool = False,
    original: Place | None = None,
    out: Place | None = None,
    **target: Any,
) -> Result:
    gate.remove_reports(_path(out))
    flags = {"seed": seed, "tolerance": tolerance, "tokens": tokens and list(tokens), "expert_tp": expert_tp}
    with _recipe(recipe, target, {"original": _name(original)}) as settings, _temporary_runs() as runs:
        if random_weights or isinstance(target.get("model"), Shape):
            settings = with_random_weights(settings)
        return _result(gate.inspect("audit", with_settings(settings, "audit", flags), layers, _path(out), runs=runs))


def trace(
    recipe: Place | Mapping[str, Any] | None = None,
    *,
    layers: Sequence[int] | None = None,
    max_position: int | None = None,
    seed: int | None = None,
    requests: Place | None = None,
    random_weights: bool = False,
    out: Place | None = None,
    **target: Any,
) -> Result:
    gate.remove_reports(_path(out))
    with _recipe(recipe, target, {"requests": requests}) as settings, _temporary_runs() as runs:
        settings = with_settings(settings, "trace", {"seed": seed, "max_position": max_position})
        if random_weights:
            settings = with_random_weights(settings)
        return _result(gate.inspect("trace", settings, layers, _path(out), runs=runs))


def scan(checkpoint: Place, *, original: Place | None = None, revision: str | None = None) -> Result:
    return _result(scanning.scan(os.fspath(checkpoint), _name(original), revision))


@contextmanager
def _recipe(
    source: Place | Mapping[str, Any] | None, target: dict[str, Any], flags: dict[str, Any]
) -> Iterator[Recipe]:
    """With a name in the place of each object."""
    if unknown := sorted(target.keys() - TARGET_KEYWORDS):
        raise unknown_name("argument", unknown[0], TARGET_KEYWORDS)
    with ExitStack() as lifetime:

        def plain(name: str, value: Any) -> Any:
            if isinstance(value, Shape):
                value = lifetime.enter_context(value.as_folder())
            if name == "backend" and callable(value):
                return lifetime.enter_context(given_kernels.named(value))
            if name in ("dtype", "device") and value is not None:
                return str(value).removeprefix("torch.")
            return os.fspath(value) if isinstance(value, os.PathLike) else value

        given = {name: plain(name, value) for name, value in target.items()}
        given |= _server_flags(target.get("server_args") or [], target.get("server_env") or {})
        yield recipe_from(os.fspath(source) if isinstance(source, os.PathLike) else source, given | flags)


def _server_flags(args: Any, env: Any) -> dict[str, list[str]]:
    """As the command line has them."""
    if not isinstance(args, list | tuple):
        raise UsageError("server_args takes a list, with an item for each of the server's flags.")
    if not isinstance(env, Mapping):
        raise UsageError('server_env takes a dict, such as {"VLLM_USE_DEEP_GEMM": "1"}.')
    return {"server_args": list(map(str, args)), "server_env": [f"{name}={value}" for name, value in env.items()]}


@contextmanager
def _temporary_runs() -> Iterator[Path]:
    """It stays only if a failure was stored in it."""
    folder = Path(tempfile.mkdtemp(prefix="moecheck-runs-"))
    try:
        yield folder
    finally:
        with suppress(OSError):
            folder.rmdir()


def _name(model: Place | None) -> str | None:
    return None if model is None else os.fspath(model)


def _path(place: Place | None) -> Path | None:
    return None if place is None else Path(place)


def _result(verdict: Verdict) -> Result:
    verdict.require_evidence()  # a diff does not pass through the gate
    return Result(verdict.as_json(), verdict_text(verdict))
