"""What ran on a server: its own words, held against what was asked for."""

import re
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from moecheck.config.target import DTYPES, SERVED_MODEL
from moecheck.engines.server.dialect import Dialect, Facts
from moecheck.formats.names import StoredFormat

HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
LINES_KEPT, LINE_LENGTH = 8, 300
AUTOMATIC = (None, "auto")


class Evidence:
    def __init__(self, dialect: Dialect, log: str | None) -> None:
        self._dialect, self._target, self._log = dialect, dialect.target, log
        self._facts = replace(dialect.facts, lines=[])
        if log:
            dialect.read_log(log[max(log.rfind(dialect.log_start), 0) :], self._facts)
        self._config = dialect.files.config if dialect.files else {}
        self._stored = dialect.files.stored if dialect.files else StoredFormat()
        self._mismatches: list[dict[str, str]] = []
        self._unverified: list[str] = []

    def ran(self, widest_batch: int) -> dict[str, Any]:
        facts = self._facts
        shape = {"architecture": self._config.get("model_type"), "hidden_size": self._config.get("hidden_size")}
        ran = {
            "engine": self._target.engine,
            "engine_version": facts.version,
            **self._model(),
            **{key: value for key, value in shape.items() if value},
            "dtype": self._dtype(),
            "device": facts.device,
            "backend": self._backend(),
            **self._quantization(),
            **{name: self._ranks(name) for name in ("tp", "ep")},
            "speculative": facts.speculative,
        }
        self._look_for_phrases()
        if facts.slots and widest_batch > facts.slots:
            self._unverified.append(f"batch sizes over {facts.slots}")
        lines = [line[-LINE_LENGTH:] for line in dict.fromkeys(facts.lines)][:LINES_KEPT]
        return ran | {"evidence": lines, "unverified": self._unverified, "mismatches": self._mismatches}

    def _model(self) -> dict[str, Any]:
        target, served, files = self._target, str(self._facts.model), self._dialect.files
        if target.model == SERVED_MODEL:
            return {"model": served if _is_hub_id(served) else PurePath(served).name, "revision": None}
        if target.url and PurePath(served).name.lower() != PurePath(target.model).name.lower():
            if _is_hub_id(served) and _is_hub_id(target.model):
                self._mismatch("model", target.model, served, "another model")
            else:
                self._unverified.append("model")
        return {"model": target.portable()["model"], "revision": files.revision if files and not target.url else None}

    def _dtype(self) -> str:
        asked, seen = self._target.dtype, self._facts.dtype
        if asked and seen and asked != seen:
            self._mismatch("dtype", asked, seen, "another dtype")
        if seen in DTYPES.values():
            return str(seen)
        if self._target.url:
            self._unverified.append("dtype")
        # Left to themselves, servers run a float32 checkpoint in 16 bits.
        stored = self._config.get("dtype") or self._config.get("torch_dtype")
        return asked or ("bfloat16" if stored == "bfloat16" else "float16")

    def _backend(self) -> str | None:
        asked, facts = self._target.backend, self._facts
        seen = list(dict.fromkeys(facts.backends))
        setting = [facts.backend_setting] if facts.backend_setting and not _is_automatic(facts.backend_setting) else []
        if asked and not _is_automatic(asked):
            others = [name for name in seen or setting if not self._dialect.is_backend(asked, name)]
            if others:
                self._mismatch("backend", asked, ", ".join(others), "backend fell back")
                return ", ".join(others)
        if not seen:
            self._unverified.append("backend")
        return ", ".join(seen) or None

    def _quantization(self) -> dict[str, Any]:
        asked, facts, stored = self._target.quant, self._facts, self._stored
        names = [name for name in (stored.quant, facts.quant) if name and name != "none"]
        is_known = bool(names or facts.quant)
        quant = names[0] if names else "none" if is_known else asked
        if facts.expert_formats and set(facts.expert_formats) == {"Unquantized"} and {quant, asked} != {"none"}:
            self._mismatch(
                "quantization", asked if quant == "none" else quant, "unquantized experts", "left unquantized"
            )
        elif is_known and "quant" in self._target.model_fields_set and not _is_quant(asked, names, facts):
            self._mismatch("quantization", asked, quant, "another quantization")
        elif not is_known and (asked != "none" or facts.activations):
            self._unverified.append("quantization")
        activations = facts.activations or stored.activations or ("fp8" if quant.startswith("fp8") else None)
        if quant != "none" or activations:
            self._unverified.append("activation precision")
        kv_cache = stored.kv_cache if facts.kv_cache in AUTOMATIC else facts.kv_cache
        return {
            "quant": quant,
            "quantization": None if quant == "none" else "real",
            "activations": activations,
            "kv_cache": None if kv_cache in (*DTYPES, *DTYPES.values()) else kv_cache,
        }

    def _ranks(self, name: str) -> int:
        asked, seen = getattr(self._target, name), getattr(self._facts, name)
        if asked > 1 and seen is None:
            self._unverified.append(name)
        elif asked > 1 and seen != asked:
            self._mismatch(name, asked, seen, "another parallel layout")
        return seen or asked

    def _look_for_phrases(self) -> None:
        server, log = self._target.server, (self._log or "").lower()
        if self._log is None:
            self._unverified += ["log_has and log_lacks"] * bool(server.log_has or server.log_lacks)
            return
        problems = [f"lacks '{phrase}'" for phrase in server.log_has if phrase.lower() not in log]
        problems += [f"has '{phrase}'" for phrase in server.log_lacks if phrase.lower() in log]
        self._mismatches += [{"message": f"The server's log {text}.", "cause": "log differs"} for text in problems]

    def _mismatch(self, subject: str, asked: object, seen: object, cause: str) -> None:
        self._mismatches.append({"message": f"Asked for {subject} {asked}, but the server ran {seen}.", "cause": cause})


def _is_automatic(backend: str) -> bool:
    return backend.lower() in AUTOMATIC


def _is_hub_id(name: str) -> bool:
    return bool(HUB_ID.fullmatch(name)) and not Path(name).exists() and not name.endswith(".gguf")


def _is_quant(asked: str, names: list[str], facts: Facts) -> bool:
    """A server may refine a method's name, as awq to awq_marlin."""
    if asked == "none":
        return not names
    wanted = asked.lower().replace("-", "_")
    seen = (name.lower().replace("-", "_") for name in (*names, *facts.expert_formats))
    return any(f"{name}_".startswith(f"{wanted}_") for name in seen)
