"""What a model's small files say of it. A server's weights are never needed."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from moecheck.config.files import read_text
from moecheck.engines.model_files import model_file
from moecheck.errors import UsageError
from moecheck.formats.names import StoredFormat, stored_format


class ModelFiles:
    def __init__(self, name: str, revision: str | None) -> None:
        self.name = name
        config = model_file(name, "config.json", revision)
        # Pinned to the commit, so that every later read is of the same model.
        self.revision = config.parent.name if config and not Path(name).is_dir() else revision

    def path(self, name: str) -> Path | None:
        return model_file(self.name, name, self.revision)

    def json(self, name: str) -> dict[str, Any]:
        path = self.path(name)
        try:
            return dict(json.loads(read_text(path))) if path else {}
        except (ValueError, TypeError) as error:
            raise UsageError(f"{name} of {self.name} is not a JSON object. Fetch or save it again.") from error

    @cached_property
    def config(self) -> dict[str, Any]:
        config = self.json("config.json")
        return (config.get("text_config") or {}) | config

    @cached_property
    def stored(self) -> StoredFormat:
        # ModelOpt's older exports have a file of their own.
        return stored_format(
            self.config.get("quantization_config") or self.json("hf_quant_config.json").get("quantization")
        )

    @property
    def end_tokens(self) -> set[int]:
        stated = (self.json("generation_config.json") or self.config).get("eos_token_id")
        return {token for token in (stated if isinstance(stated, list) else [stated]) if token is not None}
