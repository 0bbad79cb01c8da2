"""A model's files, from its folder or the hub, and what the small ones say of it. This needs no torch."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

from moecheck.config.files import read_text
from moecheck.errors import NoVerdict, Unsupported, UsageError, describe
from moecheck.formats import mistral
from moecheck.formats.config import USUAL_STORAGE, ExpertStorage, read_weight_map, require_loadable
from moecheck.formats.names import StoredFormat, stored_format, with_expert_dtype

if TYPE_CHECKING:
    from moecheck.architectures import MoeSpec
    from moecheck.formats.checkpoint import StoredCheckpoint
    from moecheck.formats.experts import StoredExperts

INDEXES = ("model.safetensors.index.json", f"{mistral.WEIGHTS_FILE}.index.json")


class ModelFiles:
    def __init__(self, name: str, revision: str | None, architecture: Mapping[str, Any] | None = None) -> None:
        """`architecture` is the target's."""
        self.name, self.architecture = name, architecture
        path = model_file(name, "config.json", revision) or model_file(name, "params.json", revision)
        # Pinned to the commit, so that every later read is of the same model.
        self.revision = path.parent.name if path and not Path(name).is_dir() else revision
        self.config = self._read_config()
        try:
            self.quantization = self._read_quantization()
            self.stored: StoredFormat = stored_format(self.quantization)
        except (AttributeError, TypeError, ValueError) as error:
            raise UsageError(f"The quantization's configuration of {self.name} is malformed. Save it again.") from error
        require_loadable(name, self.config, self.quantization)
        require_loadable(name, self.config.get("text_config") or {}, None)
        # A server would take minutes to find this out. Nothing is fetched for it.
        if path and (index := next((file for file in map(path.with_name, INDEXES) if file.is_file()), None)):
            read_weight_map(name, index)

    @property
    def portable_name(self) -> str:
        return Path(self.name).resolve().name if Path(self.name).is_dir() else self.name

    @cached_property
    def spec(self) -> "MoeSpec":
        """Raises Unsupported, with the way out, if there is none."""
        from moecheck.architectures import find_spec

        return find_spec(self.config, self._defaults, self.architecture)

    @cached_property
    def known_spec(self) -> "MoeSpec | None":
        """For work that can do without one."""
        with suppress(Unsupported):
            return self.spec
        return None

    @property
    def storage(self) -> ExpertStorage:
        return self.known_spec.storage if self.known_spec else USUAL_STORAGE

    def checkpoint(self) -> tuple["StoredCheckpoint", list["StoredExperts"]]:
        """Its tensors, and the routed experts among them. This much needs torch."""
        from moecheck.formats.checkpoint import StoredCheckpoint
        from moecheck.formats.experts import find_experts
        from moecheck.formats.families import family_of

        if not self.config:
            raise UsageError(f"{self.name} has no config.json or params.json. Give a model's folder or hub id.")
        checkpoint = StoredCheckpoint(self.name, self.path, family_of(self.name, self.quantization))
        if layers := find_experts(checkpoint, self.config, self.storage):
            return checkpoint, layers
        if example := next((key for key in checkpoint.keys if "expert" in key), None):
            raise Unsupported(f"{self.name} stores its experts under names that are not known here, such as {example}.")
        raise Unsupported(f"{self.name} has no routed experts under any known name. Give a Mixture-of-Experts model.")

    def path(self, name: str) -> Path | None:
        return model_file(self.name, name, self.revision)

    def json(self, name: str) -> dict[str, Any]:
        path = self.path(name)
        if path is None:
            return {}
        with suppress(RecursionError, ValueError):
            if isinstance(content := json.loads(read_text(path)), dict):
                return content
        raise UsageError(f"{name} of {self.name} is not a JSON object. Fetch or save it again.")

    @property
    def end_tokens(self) -> set[int]:
        stated = (self.json("generation_config.json") or self.config).get("eos_token_id")
        return {token for token in (stated if isinstance(stated, list) else [stated]) if token is not None}

    def _defaults(self) -> dict[str, Any] | None:
        from moecheck.engines.transformers.config_defaults import with_defaults

        return with_defaults(
            {"model_type": self.config.get("model_type"), **(self.config.get("text_config") or self.config)}
        )

    def _read_config(self) -> dict[str, Any]:
        if config := self.json("config.json"):
            return self._section(config, "text_config") | config
        if params := self.json("params.json"):
            # Mistral's own format. It seldom states a dtype, and its models are in bfloat16.
            shape = {"hidden_size": params.get("dim"), "num_hidden_layers": params.get("n_layers")}
            shape["tie_word_embeddings"] = params.get("tied_embeddings", False)
            return {"dtype": "bfloat16"} | shape | self._section(params, "moe") | params
        return {}

    def _section(self, config: dict[str, Any], name: str) -> dict[str, Any]:
        section = config.get(name) or {}
        if not isinstance(section, dict):
            raise UsageError(f"{name} in the configuration of {self.name} is not a JSON object. Save it again.")
        return section

    def _read_quantization(self) -> dict[str, Any] | None:
        stated = self.config.get("quantization_config") or self.config.get("compression_config")
        if not self.path("config.json"):
            stated = mistral.usual_quantization(self.config)
        # Older exports have a file of their own.
        stated = stated or self.json("hf_quant_config.json").get("quantization")
        if not stated and (gptq := self.json("quantize_config.json")):
            stated = {"quant_method": "gptq"} | gptq
        if not stated:
            return None
        return with_expert_dtype(stated, self.config)


def local_folder(model: str, revision: str | None) -> Path | None:
    """The model's own, or its folder in the hub's cache. Nothing is fetched."""
    if Path(model).is_dir():
        return Path(model) if model else None
    with suppress(errors.HFValidationError):
        for name in ("config.json", "params.json"):
            if isinstance(path := try_to_load_from_cache(model, name, revision=revision), str):
                return Path(path).parent
    return None


def model_file(model: str, name: str, revision: str | None = None) -> Path | None:
    """None if the model has no such file. On the hub, the file's folder is named after the commit."""
    if Path(model).is_dir():
        return Path(model, name) if Path(model, name).is_file() else None
    if Path(model).is_absolute() or model.startswith("."):
        raise UsageError(f"There is no folder {model}. A model is a hub id, or a folder with config.json.")
    try:
        return Path(hf_hub_download(model, name, revision=revision))
    except errors.GatedRepoError as error:
        raise UsageError(f"{model} is gated. Accept its terms on the hub, and run `hf auth login`.") from error
    except errors.RevisionNotFoundError as error:
        raise UsageError(f"{model} has no revision '{revision}'. Check the revision.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UsageError(
            f"{model} is no folder, and the hub has no such model that you may read. "
            "Check its name, or run `hf auth login`."
        ) from error
    except errors.LocalEntryNotFoundError as error:
        # The model is in the cache, and this file is not part of it. Mistral's have params.json for config.json.
        if name != "config.json" or isinstance(try_to_load_from_cache(model, "params.json", revision=revision), str):
            return None
        if constants.HF_HUB_OFFLINE:
            raise UsageError(f"{model} is no folder and is not in the cache, and HF_HUB_OFFLINE is set.") from error
        raise NoVerdict(f"{model} is not in the cache, and the hub cannot be reached. Check the network.") from error
    except errors.EntryNotFoundError:
        return None
    except (errors.HfHubHTTPError, OSError) as error:
        raise NoVerdict(f"Cannot fetch {name} of {model} ({describe(error).splitlines()[0]}).") from error
