"""A model on the hub or in a folder: its configuration, tokenizer, empty skeleton and weights."""

import codecs
import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from moecheck.config.target import SeededTarget, Target
from moecheck.engines.import_scope import hub_kernels_scope
from moecheck.engines.model_files import ModelFiles
from moecheck.engines.transformers.devices import choose_devices, place_weights
from moecheck.engines.transformers.layout import of_blocks
from moecheck.engines.transformers.mistral import config_from_params
from moecheck.engines.transformers.tokenizer import LocalTokenizer
from moecheck.errors import NoVerdict, UsageError, describe
from moecheck.formats.checkpoint import StoredCheckpoint
from moecheck.formats.compressed import CompressedTensors
from moecheck.formats.families import family_of
from moecheck.formats.seeded import SeededCheckpoint
from moecheck.progress import progress


class ModelSource:
    def __init__(self, target: Target) -> None:
        self.name, self._trusted = target.model, target.trust_remote_code
        self.is_seeded = isinstance(target, SeededTarget)
        self.devices = choose_devices(target.device)
        self.device = self.devices[0]
        self.files = ModelFiles(self.name, target.revision, target.architecture)
        self._has_config = self.files.path("config.json") is not None
        path = self.files.path("config.json" if self._has_config else "params.json")
        if path is None:
            raise UsageError(f"{self.name} has no config.json. Give a model in transformers' format.")
        self.folder = path.parent
        self.revision = None if target.is_local else self.files.revision
        self.family = family_of(self.name, self.files.quantization)
        self.is_quantized = self.family is not None
        with self.reading("configuration"):
            self.config = self._read_config()
        stored = self.config.dtype if self.device.type != "cpu" else None
        self.dtype: torch.dtype = getattr(torch, target.dtype) if target.dtype else stored or torch.float32
        self.skeleton = self._build_skeleton()

    @cached_property
    def stored(self) -> StoredCheckpoint:
        if self.is_seeded:
            return SeededCheckpoint(
                self.name, self.family, of_blocks(self.skeleton, self.files.spec), self.dtype, self.device
            )
        return StoredCheckpoint(self.name, self.file, self.family)

    @property
    def has_transformers_loader(self) -> bool:
        """For the other families, transformers needs a GPU or another library, or drops the scales."""
        return self._has_config and (self.family is None or isinstance(self.family, CompressedTensors))

    @cached_property
    def tokenizer(self) -> LocalTokenizer:
        with self.reading("tokenizer"):
            config = {"config": self.config} if self._is_handed_config else {}
            tokenizer = LocalTokenizer(transformers.AutoTokenizer.from_pretrained(self.name, **config, **self._origin))
        if not tokenizer.encode("a test", add_special_tokens=False):
            raise UsageError(f"{self.name} has no tokenizer. Put tokenizer.json beside the weights.")
        return tokenizer

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        stated = getattr(self.config.get_text_config(), "eos_token_id", None)
        if path := self.file("generation_config.json"):
            with self.reading("generation settings"):
                stated = transformers.GenerationConfig.from_pretrained(path.parent).eos_token_id
        ends = [*(stated if isinstance(stated, list) else [stated]), self.tokenizer.end_token]
        return frozenset(token for token in ends if token is not None)

    def load(self, read: Callable[[], dict[str, torch.Tensor]] | None = None, **placement: Any) -> Any:
        """With transformers' own loader, unless `read` gives the weights."""
        # cuDNN's attention plans anew for each sequence length, which is each step of a generation.
        torch.backends.cuda.enable_cudnn_sdp(False)
        placement = placement or place_weights(self.skeleton, self.dtype, self.devices)
        with self.reading("weights"), progress(f"loading {self.name}"):
            keys = self.stored.keys  # which refuses scales that nothing would read
            origin = {"state_dict": read(), "config": self.skeleton.config} if read else self._stored_weights
            model, report = type(self.skeleton).from_pretrained(
                None if read else self.name,
                dtype=self.dtype,
                output_loading_info=True,
                experts_implementation="eager",
                **origin,
                **placement,
            )
            model.eval()
        if missing := sorted(report["missing_keys"]):
            # transformers fills the gaps with random numbers.
            if unknown := sorted(set(report["unexpected_keys"]) & set(keys)):
                raise unknown_names(self.name, unknown[0], missing[0])
            raise UsageError(f"{self.name} lacks {len(missing)} tensors, such as {missing[0]}. Fetch or save it again.")
        if self.is_quantized and not read:
            _make_plain(model, self.dtype)
        # The checkpoint's own settings would add penalties and sampling.
        model.generation_config = transformers.GenerationConfig()
        return model.requires_grad_(False)

    def file(self, name: str) -> Path | None:
        with self.reading("weights"):
            path = cached_file(self.name, name, revision=self.revision, _raise_exceptions_for_missing_entries=False)
        return Path(path) if path else None

    @property
    def _origin(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self._trusted}

    @property
    def _stored_weights(self) -> dict[str, Any]:
        origin: dict[str, Any] = {**self._origin, "use_safetensors": True}
        if self.is_quantized or self._is_handed_config:
            origin["config"] = copy.deepcopy(self.skeleton.config)
        if self.is_quantized:
            origin["config"].quantization_config = {**(self.files.quantization or {}), "run_compressed": False}
        return origin

    @cached_property
    def _is_handed_config(self) -> bool:
        """Wherever transformers would read config.json: it takes no byte-order mark, and knows some types by others."""
        if not self._has_config:
            return False
        return bool(self._respelled) or (self.folder / "config.json").read_bytes().startswith(codecs.BOM_UTF8)

    @cached_property
    def _respelled(self) -> dict[str, Any]:
        """A multimodal model's config is left to its own class."""
        spec, config = self.files.known_spec, self.files.config
        if spec is None or "text_config" in config:
            return {}
        is_same_type = spec.settings.get("model_type") in (None, config.get("model_type"))
        return {} if is_same_type else dict(spec.settings)

    def _read_config(self) -> Any:
        """Without its quantization, so that the skeleton is the dense model that the checkpoint decompresses to."""
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        if not self._has_config:
            return config_from_params(self.name, self.files.config)
        if self._is_handed_config:
            config = transformers.AutoConfig.for_model(**self.files.json("config.json") | self._respelled)
        else:
            self._require_class()
            config = transformers.AutoConfig.from_pretrained(self.name, **self._origin)
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
        return _in_its_multimodal_config(config)

    def _require_class(self) -> None:
        model_type = self.files.config.get("model_type")
        if not isinstance(model_type, str) or model_type in transformers.CONFIG_MAPPING or self._trusted:
            return
        if self.files.known_spec:
            raise UsageError(f"transformers has no class for {self.name} ({model_type}). Use --engine vllm or sglang.")
        if "auto_map" not in self.files.config:
            raise UsageError(
                f"{self.name} has the model_type '{model_type}', which neither transformers {transformers.__version__} "
                "nor moecheck knows. Use --engine vllm or sglang, where the audit names the nearest spec to try."
            )

    def _build_skeleton(self) -> Any:
        """The model without weights: enough to refuse it before any are fetched."""
        options = {"dtype": self.dtype, "experts_implementation": "eager"}
        automatic = transformers.AutoModelForCausalLM.from_config
        with self.reading("configuration"), torch.device("meta"):
            if type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                return automatic(self.config, trust_remote_code=False, **options)
            is_multimodal = type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            has_own_code = "AutoModelForCausalLM" in (getattr(self.config, "auto_map", None) or {})
            if has_own_code and not (is_multimodal or self._respelled):
                return automatic(self.config, trust_remote_code=self._trusted, code_revision=self.revision, **options)
            # Some, such as Mistral 4's, exist but are missing from the table of the Auto classes.
            unlisted = getattr(transformers, type(self.config).__name__.replace("Config", "ForCausalLM"), None)
            if unlisted and not hasattr(self.config, "text_config"):
                return unlisted._from_config(self.config, **options)
            # A multimodal model that is given only text runs its text model.
            if is_multimodal:
                return transformers.AutoModelForImageTextToText.from_config(
                    self.config, trust_remote_code=False, **options
                )
        raise UsageError(f"{self.name} ({self.config.model_type}) is not a causal language model to transformers.")

    @contextmanager
    def reading(self, part: str) -> Iterator[None]:
        try:
            with hub_kernels_scope().active():
                yield
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise NoVerdict(f"Out of memory while loading {self.name}. Try a smaller --dtype.") from error
        except ImportError as error:
            raise NoVerdict(f"{self.name} needs a library that is not installed ({error}).") from error
        except (UsageError, NoVerdict, torch.distributed.DistError):
            raise
        except Exception as error:  # a damaged file can make a loader raise anything
            if "trust_remote_code" in str(error):
                raise UsageError(
                    f"{self.name} runs code of its own. Read it, then pass --trust-remote-code."
                ) from error
            reason = " ".join(describe(error).split())[:300]
            raise UsageError(
                f"Cannot read the {part} of {self.name} ({reason}). "
                "Give a hub id that you can reach, or a folder with config.json and safetensors weights."
            ) from error


def _in_its_multimodal_config(config: Any) -> Any:
    """If that is the only way in which transformers builds this text model."""
    name = type(config).__name__
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or not name.endswith("TextConfig"):
        return config
    outer = getattr(transformers, name.replace("TextConfig", "Config"), None)
    return outer(text_config=config, dtype=config.dtype) if outer else config


def unknown_names(model: str, stored: str, wanted: str) -> UsageError:
    return UsageError(
        f"{model} stores tensors under names that no loader knows, such as {stored}, and has nothing for {wanted}. "
        "Save it under its architecture's names, or with one matrix for each expert and projection."
    )


def _make_plain(model: Any, dtype: torch.dtype) -> None:
    """transformers 5.17 leaves decompressed weights in bf16, and quantizes activations outside the experts."""
    from compressed_tensors.quantization import disable_quantization

    model.apply(disable_quantization)
    for parameter in model.parameters():
        if parameter.dtype in (torch.bfloat16, torch.float16) and parameter.dtype != dtype:
            parameter.data = parameter.data.to(dtype)
