"""What a model's small files say of it. A server's weights are never needed."""

import json
from pathlib import Path
from typing import Any

from moecheck.config.files import read_text
from moecheck.engines.model_files import model_file
from moecheck.errors import UsageError
from moecheck.formats.names import StoredFormat, stored_format


class ModelFiles:
    def __init__(self, name: str, revision: str | None) -> None:
        self.name = name
        path = model_file(name, "config.json", revision) or model_file(name, "params.json", revision)
        # Pinned to the commit, so that every later read is of the same model.
        self.revision = path.parent.name if path and not Path(name).is_dir() else revision
        self.config = self._read_config()
        self.stored = self._read_format()

    def path(self, name: str) -> Path | None:
        return model_file(self.name, name, self.revision)

    def json(self, name: str) -> dict[str, Any]:
        path = self.path(name)
        try:
            return dict(json.loads(read_text(path))) if path else {}
        except (ValueError, TypeError) as error:
            raise UsageError(f"{name} of {self.name} is not a JSON object. Fetch or save it again.") from error

    @property
    def end_tokens(self) -> set[int]:
        stated = (self.json("generation_config.json") or self.config).get("eos_token_id")
        return {token for token in (stated if isinstance(stated, list) else [stated]) if token is not None}

    def _read_config(self) -> dict[str, Any]:
        if config := self.json("config.json"):
            return (config.get("text_config") or {}) | config
        if params := self.json("params.json"):
            # Mistral's own format. It seldom states a dtype, and its models are in bfloat16.
            shape = {"hidden_size": params.get("dim"), "num_hidden_layers": params.get("n_layers")}
            return {"dtype": "bfloat16", "quantization_config": params.get("quantization")} | shape | params
        return {}

    def _read_format(self) -> StoredFormat:
        stated = self.config.get("quantization_config")
        try:
            # ModelOpt's older exports have a file of their own.
            return stored_format(stated or self.json("hf_quant_config.json").get("quantization"))
        except (AttributeError, TypeError) as error:
            raise UsageError(f"The quantization's configuration of {self.name} is malformed. Save it again.") from error
