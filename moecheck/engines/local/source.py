"""A model on the hub or in a folder: its configuration, tokenizer, empty skeleton and weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers.utils import cached_file

from moecheck.config.target import Target
from moecheck.engines.local.layers import find_moe_layers
from moecheck.engines.local.memory import require_memory
from moecheck.engines.local.tokenizer import LocalTokenizer
from moecheck.errors import NoVerdict, UsageError, describe
from moecheck.progress import progress


class ModelSource:
    def __init__(self, target: Target) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.name = target.model
        self.device = _device(target.device)
        with self._reading("configuration"):
            folder = Path(cached_file(self.name, "config.json", revision=target.revision)).parent
            # Pinned to the commit, so that every later read is of the same model.
            self.revision = None if target.is_local else folder.name
            self.config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        stored = self.config.dtype if self.device.type != "cpu" else None
        self.dtype: torch.dtype = getattr(torch, target.dtype) if target.dtype else stored or torch.float32
        self._refuse_quantized()
        self.skeleton = self._build_skeleton()

    @cached_property
    def tokenizer(self) -> LocalTokenizer:
        with self._reading("tokenizer"):
            load = transformers.AutoTokenizer.from_pretrained
            tokenizer = LocalTokenizer(load(self.name, revision=self.revision, trust_remote_code=False))
        if not tokenizer.encode("a test", add_special_tokens=False):
            raise UsageError(f"{self.name} has no tokenizer. Put tokenizer.json beside the weights.")
        return tokenizer

    def load(self) -> Any:
        # cuDNN's attention plans anew for each sequence length, which is each step of a generation.
        torch.backends.cuda.enable_cudnn_sdp(False)
        require_memory(sum(p.numel() for p in self.skeleton.parameters()) * self.dtype.itemsize, self.device)
        with self._reading("weights"), progress(f"loading {self.name}"):
            model, report = type(self.skeleton).from_pretrained(
                self.name,
                revision=self.revision,
                dtype=self.dtype,
                device_map=self.device,
                use_safetensors=True,
                output_loading_info=True,
                experts_implementation="eager",
            )
        if missing := sorted(report["missing_keys"]):
            # transformers fills the gaps with random numbers.
            raise UsageError(f"{self.name} lacks {len(missing)} tensors, such as {missing[0]}. Fetch or save it again.")
        return model.eval().requires_grad_(False)

    def file(self, name: str) -> Path | None:
        with self._reading("weights"):
            path = cached_file(self.name, name, revision=self.revision, _raise_exceptions_for_missing_entries=False)
        return Path(path) if path else None

    def _refuse_quantized(self) -> None:
        if getattr(self.config, "quantization_config", None):
            raise UsageError(
                f"{self.name} is a quantized checkpoint, which moecheck cannot read. "
                "Give the unquantized model, and choose a format with --quant."
            )

    def _build_skeleton(self) -> Any:
        """The model without weights: enough to refuse it before any are fetched."""
        kind = self.config.model_type
        try:
            with torch.device("meta"):
                skeleton = transformers.AutoModelForCausalLM.from_config(
                    self.config, dtype=self.dtype, experts_implementation="eager", trust_remote_code=False
                )
        except ValueError as error:
            raise UsageError(f"{self.name} ({kind}) is not a causal language model to transformers.") from error
        numbers = [layer.number for layer in find_moe_layers(skeleton)]
        if not numbers:
            raise UsageError(
                f"{self.name} ({kind}) has no MoE layer that uses transformers' experts interface: "
                "it is dense, or its architecture is unsupported. Give a Mixture-of-Experts model."
            )
        if len(set(numbers)) < len(numbers):
            raise UsageError(f"{self.name} ({kind}) has several sets of experts in one layer, which is unsupported.")
        return skeleton

    @contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        try:
            yield
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise NoVerdict(f"Out of memory while loading {self.name}. Try a smaller --dtype.") from error
        except (OSError, ValueError, TypeError, KeyError, RuntimeError, SafetensorError) as error:
            reason = describe(error).splitlines()[0]
            raise UsageError(
                f"Cannot read the {part} of {self.name} ({reason}). "
                "--model takes a hub id that you can reach, or a folder with config.json and safetensors weights."
            ) from error


def _device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise UsageError(f"Unknown device '{name}'. Use cpu, cuda or cuda:N.") from error
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"Device '{name}' is unsupported. Use cpu, cuda or cuda:N.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise NoVerdict(f"torch {torch.__version__} sees no device '{name}' here. Use --device cpu.")
    return device
