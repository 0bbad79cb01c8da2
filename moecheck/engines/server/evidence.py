"""What ran on a server: its own words, compared with what was asked for."""

import re
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path, PurePath
from typing import Any

from moecheck.agent_client.description import LayerFacts
from moecheck.causes import Cause
from moecheck.config.target import DTYPES, SERVED_MODEL
from moecheck.engines.server.agent.kernels import kernels_that_ran, read_kernels
from moecheck.engines.server.dialect import Dialect
from moecheck.engines.server.log import Start
from moecheck.engines.server.precision import formats_that_ran, is_quant
from moecheck.engines.server.redaction import Redactor
from moecheck.formats.config import EXPERTS
from moecheck.store.ran import Mismatch, Ran

HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
MAX_LINES, MAX_LINE_LENGTH = 8, 300


class Evidence:
    def __init__(
        self, dialect: Dialect, log: Start | None, kernels: Sequence[tuple[int, LayerFacts]], redactor: Redactor
    ) -> None:
        self._dialect, self._target, self._log, self._redactor = dialect, dialect.target, log, redactor
        self._facts = deepcopy(dialect.facts)
        if log:
            dialect.read_log("\n".join(log.lines), self._facts)
        if kernels:
            read_kernels([layer for _, layer in kernels], dialect, self._facts)
        self._kernels = kernels
        self._mismatches: list[Mismatch] = []
        self._unverified: list[str] = []
        self._notes = self._facts.notes

    def ran(self, widest_batch: int) -> Ran:
        facts, config = self._facts, self._dialect.config
        shape = {"architecture": config.get("model_type"), "hidden_size": config.get("hidden_size")}
        stated: dict[str, Any] = {
            "engine": self._target.engine,
            "engine_version": self._version(),
            **self._model(),
            **{key: value for key, value in shape.items() if value},
            "dtype": self._dtype(),
            "device": facts.device,
            "backend": self._backend(),
            **self._quantization(),
            **{name: self._ranks(name) for name in ("tp", "ep")},
            "speculative": facts.speculative,
        }
        if self._kernels:
            numbers = sorted({number for number, layer in self._kernels if not layer.is_drafter})
            stated |= {"moe_layers": numbers, "kernels": kernels_that_ran(self._kernels)}
            if counts := [config[key] for key in EXPERTS if isinstance(config.get(key), int)]:
                stated["experts"] = counts[0]
        self._look_for_phrases()
        if facts.slots and widest_batch > facts.slots:
            self._unverified.append(f"batch sizes over {facts.slots}")
        lines = list(dict.fromkeys(facts.lines))[:MAX_LINES]
        return Ran(
            **stated,
            evidence=[self._redactor.portable(line)[:MAX_LINE_LENGTH] for line in lines],
            unverified=self._unverified,
            mismatches=self._mismatches,
            notes=self._notes,
        )

    def _version(self) -> str | None:
        engine, version, checked = self._target.engine, self._facts.version, self._dialect.checked_version
        risk = "If its log has changed, a fallback can go unseen."
        if checked is None:
            self._notes.append(f"moecheck was checked against the source of {engine}, and against no release. {risk}")
        elif _release(version) > _release(checked):
            self._notes.append(f"{engine} {version} is newer than {checked}, the last one that was checked. {risk}")
        return version

    def _model(self) -> dict[str, Any]:
        target, served, files = self._target, str(self._facts.model), self._dialect.files
        if target.model == SERVED_MODEL:
            return {"model": served if _is_hub_id(served) else PurePath(served).name, "revision": None}
        if target.url and PurePath(served).name.lower() != PurePath(target.model).name.lower():
            if _is_hub_id(served) and _is_hub_id(target.model):
                self._mismatch("model", target.model, served, Cause.ANOTHER_MODEL)
            else:
                self._unverified.append("model")
        return {"model": target.portable()["model"], "revision": files.revision if files and not target.url else None}

    def _dtype(self) -> str:
        asked, seen, config = self._target.dtype, self._facts.dtype, self._dialect.config
        if asked and seen and asked != seen:
            self._mismatch("dtype", asked, seen, Cause.ANOTHER_DTYPE)
        if seen in DTYPES.values():
            return str(seen)
        stored = config.get("dtype") or config.get("torch_dtype")
        # Left to themselves, servers run a float32 checkpoint in 16 bits, of either kind.
        presumed = asked or (stored if stored in ("bfloat16", "float16") else None)
        if self._target.url or not presumed:
            self._unverified.append("dtype")
        return presumed or "float16"

    def _backend(self) -> str | None:
        asked, facts = self._target.backend, self._facts
        seen = list(dict.fromkeys(facts.backends))
        if facts.backend_doubt:
            self._notes.append(facts.backend_doubt)
        if asked and not _is_automatic(asked):
            suspects = seen or [facts.backend_setting or "auto"]
            others = [name for name in suspects if not (_is_automatic(name) or self._dialect.is_backend(asked, name))]
            if others:
                self._mismatch("backend", asked, ", ".join(others), Cause.BACKEND_FELL_BACK)
                return ", ".join(others)
        if facts.backend_doubt or not seen:
            self._unverified.append("backend")
        return ", ".join(seen) or None

    def _quantization(self) -> dict[str, Any]:
        asked, facts, stored = self._target.quant, self._facts, self._dialect.stored
        formats = formats_that_ran(asked, facts, stored)
        quant = formats.weights or "none"
        is_known = bool(facts.quant) or stored.quant != "none"
        if set(facts.expert_formats) == {"none"} and {quant, asked} != {"none"}:
            self._mismatch("quantization", formats.weights or asked, "unquantized experts", Cause.LEFT_UNQUANTIZED)
        elif is_known and "quant" in self._target.model_fields_set and not is_quant(asked, facts, stored):
            self._mismatch("quantization", asked, quant, Cause.ANOTHER_QUANTIZATION)
        elif not is_known and (asked != "none" or formats.activations):
            self._unverified.append("quantization")
        if (formats.weights or formats.activations) and not facts.activations:
            self._unverified.append("activation precision")
        if not facts.kv_cache:
            self._unverified.append("KV cache precision")
        return {
            "quant": quant,
            "quantization": "real" if formats.weights else None,
            **({"quantized_at_load": stored.quant != quant} if formats.weights else {}),
            "activations": formats.activations,
            "kv_cache": formats.kv_cache,
        }

    def _ranks(self, name: str) -> int:
        asked, seen = getattr(self._target, name), getattr(self._facts, name)
        if asked > 1 and seen is None:
            self._unverified.append(name)
        elif asked > 1 and seen != asked:
            self._mismatch(name, asked, seen, Cause.ANOTHER_PARALLEL_LAYOUT)
        return seen or asked

    def _look_for_phrases(self) -> None:
        server, log = self._target.server, self._log
        if log is None:
            if server.log_has or server.log_lacks:
                self._unverified.append("log_has and log_lacks")
            return
        problems = [f"lacks '{phrase}'" for phrase in server.log_has if phrase not in log.phrases]
        problems += [f"has '{phrase}'" for phrase in server.log_lacks if phrase in log.phrases]
        self._mismatches += [
            Mismatch(message=f"The server's log {text}.", cause=Cause.LOG_DIFFERS) for text in problems
        ]
        # Where one start ends and the next one's imports begin cannot be told.
        if earlier := [phrase for phrase in server.log_lacks if phrase in log.earlier_phrases - log.phrases]:
            self._unverified.append("log_lacks")
            self._notes.append(f"The log has '{earlier[0]}' before its last start. Give each start a log of its own.")

    def _mismatch(self, subject: str, asked: object, seen: object, cause: Cause) -> None:
        message = f"Asked for {subject} {asked}, but the server ran {seen}."
        self._mismatches.append(Mismatch(message=message, cause=cause))


def _is_automatic(backend: str) -> bool:
    return backend.lower() == "auto"


def _is_hub_id(name: str) -> bool:
    return bool(HUB_ID.fullmatch(name)) and not Path(name).exists() and not name.endswith(".gguf")


def _release(version: str | None) -> list[int]:
    """0.35.0rc1+cpu is [0, 35, 0], and llama.cpp's b9222-3c585b3 is [9222]."""
    numbers = re.match(r"[bv]?(\d+(?:\.\d+){0,2})", str(version))
    return [int(number) for number in numbers[1].split(".")] if numbers else []
