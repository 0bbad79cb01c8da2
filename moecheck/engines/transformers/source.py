"""A model on the hub or in a folder: its configuration, tokenizer, empty skeleton and weights."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from moecheck.config.target import Target
from moecheck.engines.model_files import model_file
from moecheck.engines.transformers.compressed import Compression
from moecheck.engines.transformers.devices import choose_devices, place_weights
from moecheck.engines.transformers.tokenizer import LocalTokenizer
from moecheck.errors import NoVerdict, UsageError, describe
from moecheck.progress import progress


class ModelSource:
    def __init__(self, target: Target) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.name, self._trusted = target.model, target.trust_remote_code
        self.devices = choose_devices(target.device)
        self.device = self.devices[0]
        path = model_file(self.name, "config.json", target.revision)
        if path is None:
            raise UsageError(f"{self.name} has no config.json. --model takes a model in transformers' format.")
        self.folder = path.parent
        # Pinned to the commit, so that every later read is of the same model.
        self.revision = None if target.is_local else self.folder.name
        with self.reading("configuration"):
            self.config = transformers.AutoConfig.from_pretrained(self.name, **self._origin)
        stored = self.config.dtype if self.device.type != "cpu" else None
        self.dtype: torch.dtype = getattr(torch, target.dtype) if target.dtype else stored or torch.float32
        # Taken out, so that the skeleton is the dense model that the checkpoint decompresses to.
        stated = [vars(part).pop("quantization_config", None) for part in (self.config, self.config.get_text_config())]
        self.compression = Compression(self.name, stated[0] or stated[1]) if any(stated) else None
        self.skeleton = self._build_skeleton()

    @cached_property
    def tokenizer(self) -> LocalTokenizer:
        with self.reading("tokenizer"):
            tokenizer = LocalTokenizer(transformers.AutoTokenizer.from_pretrained(self.name, **self._origin))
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
            origin = {"state_dict": read(), "config": self.skeleton.config} if read else self._stored_weights
            model, report = type(self.skeleton).from_pretrained(
                None if read else self.name,
                dtype=self.dtype,
                output_loading_info=True,
                experts_implementation="eager",
                **origin,
                **placement,
            )
        if missing := sorted(report["missing_keys"]):
            # transformers fills the gaps with random numbers.
            raise UsageError(f"{self.name} lacks {len(missing)} tensors, such as {missing[0]}. Fetch or save it again.")
        if self.compression and not read:
            _make_plain(model, self.dtype)
        # The checkpoint's own settings would add penalties and sampling.
        model.generation_config = transformers.GenerationConfig()
        return model.eval().requires_grad_(False)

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
        if self.compression:
            origin["config"] = config = copy.deepcopy(self.skeleton.config)
            config.quantization_config = {**self.compression.stated, "run_compressed": False}
        return origin

    def _build_skeleton(self) -> Any:
        """The model without weights: enough to refuse it before any are fetched."""
        options = {"dtype": self.dtype, "experts_implementation": "eager"}
        automatic = transformers.AutoModelForCausalLM.from_config
        with self.reading("configuration"), torch.device("meta"):
            if type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                return automatic(self.config, trust_remote_code=False, **options)
            if "AutoModelForCausalLM" in getattr(self.config, "auto_map", {}):
                return automatic(self.config, trust_remote_code=self._trusted, code_revision=self.revision, **options)
            # Some, such as Mistral 4's, exist but are missing from the table of the Auto classes.
            if unlisted := getattr(transformers, type(self.config).__name__.replace("Config", "ForCausalLM"), None):
                return unlisted._from_config(self.config, **options)
        raise UsageError(f"{self.name} ({self.config.model_type}) is not a causal language model to transformers.")

    @contextmanager
    def reading(self, part: str) -> Iterator[None]:
        try:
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
                "--model takes a hub id that you can reach, or a folder with config.json and safetensors weights."
            ) from error


def _make_plain(model: Any, dtype: torch.dtype) -> None:
    """transformers 5.17 leaves decompressed weights in bf16, and quantizes activations outside the experts."""
    from compressed_tensors.quantization import disable_quantization

    model.apply(disable_quantization)
    for parameter in model.parameters():
        if parameter.dtype in (torch.bfloat16, torch.float16) and parameter.dtype != dtype:
            parameter.data = parameter.data.to(dtype)
