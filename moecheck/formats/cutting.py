"""A checkpoint of only some MoE layers, numbered from 0, so that one GPU can load them in their real kernels."""

import json
import os
import re
import shutil
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file

from moecheck.config.files import read_text
from moecheck.errors import NoVerdict, UsageError, describe
from moecheck.formats import mistral
from moecheck.formats.checkpoint import WEIGHTS_FILE, StoredCheckpoint
from moecheck.formats.config import Config
from moecheck.formats.experts import DRAFTING_HEAD, StoredExperts
from moecheck.formats.families import family_of
from moecheck.formats.names import with_expert_dtype

Cut = Callable[[Config, Sequence[int]], dict[str, Any]]

SMALL_FILES = (
    *("generation_config.json", "preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tiktoken.model", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "chat_template.jinja", "tekken.json"),
)
QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json")
WRITERS = min(8, os.cpu_count() or 1)
WAY_OUT = "Drop --layers, or start the server yourself and give --url."


def write_layers(
    checkpoint: StoredCheckpoint,
    layers: Sequence[StoredExperts],
    numbers: Sequence[int],
    file: Callable[[str], Path | None],
    folder: Path,
    cut: Cut,
) -> None:
    """`cut` is the spec's, for the text model's config."""
    require_moe_numbers(numbers, [layer.number for layer in layers])
    names = _Renumbering(layers[0].stack, numbers)
    if config_file := file("config.json"):
        config = _cut_config(json.loads(read_text(config_file)), names, cut)
        weights_file, rename = WEIGHTS_FILE, names.tensor
    else:
        config_file = file("params.json")
        assert config_file
        config = names.in_quantization(mistral.cut_params(json.loads(read_text(config_file)), len(numbers)))
        weights_file, rename = mistral.WEIGHTS_FILE, names.mistrals_tensor
    quantization = config.get("quantization_config")
    try:
        (folder / config_file.name).write_text(json.dumps(config), encoding="utf-8")
        for name in QUANTIZATION_FILES:
            if path := file(name):
                settings = names.in_settings(json.loads(read_text(path)))
                (folder / name).write_text(json.dumps(settings), encoding="utf-8")
        if quantization:
            _require_same_schemes(checkpoint, with_expert_dtype(quantization, config), names)
        _copy_small_files(config_file.parent, file, folder)
        _write_tensors(checkpoint, rename, folder / weights_file)
    except (OSError, SafetensorError) as error:
        raise NoVerdict(f"Cannot write these layers out ({describe(error)}). Set TMPDIR to a larger disk.") from error


def require_moe_numbers(numbers: Sequence[int], known: Sequence[int]) -> None:
    if unknown := sorted(set(numbers) - set(known)):
        raise UsageError(f"Layer {unknown[0]} has no routed experts. The MoE layers are {known[0]} to {known[-1]}.")


class _Renumbering:
    def __init__(self, prefix: str, numbers: Sequence[int]) -> None:
        """`prefix` is what comes before a layer's number, such as model.layers."""
        self.numbers = list(numbers)
        self._tensor = re.compile(rf"^({re.escape(prefix)}\.)(\d+)(?=\.)")
        # Settings may name a module by the end of its path.
        self._module = re.compile(rf"(?<![\w])(?<!mtp\.)({re.escape(prefix.rpartition('.')[2])}\.)(\d+)(?![\d])")

    def tensor(self, name: str) -> str | None:
        """None: it is left out."""
        return None if DRAFTING_HEAD.search(name) else self._renamed(self._tensor, name)

    def mistrals_tensor(self, name: str) -> str | None:
        """Of the text model alone. Random weights come under transformers' names."""
        own = mistral.own_name(name)
        return self._renamed(mistral.LAYER, own) if mistral.is_of_text_model(own) else None

    def in_quantization(self, config: Config) -> dict[str, Any]:
        return {
            key: self.in_settings(value) if key == "quantization_config" else value for key, value in config.items()
        }

    def in_settings(self, value: Any) -> Any:
        """With the entries for other layers left out."""
        if isinstance(value, Mapping):
            renamed = {self._renamed(self._module, key): entry for key, entry in value.items()}
            return {key: self.in_settings(entry) for key, entry in renamed.items() if key is not None}
        if isinstance(value, list):
            entries = [self._renamed(self._module, entry) if isinstance(entry, str) else entry for entry in value]
            return [entry for entry in entries if entry is not None]
        return value

    def _renamed(self, pattern: re.Pattern[str], name: str) -> str | None:
        if not (match := pattern.search(name)):
            return name
        if int(match[2]) not in self.numbers:
            return None
        return f"{name[: match.end(1)]}{self.numbers.index(int(match[2]))}{name[match.end() :]}"


def _cut_config(config: dict[str, Any], names: _Renumbering, cut: Cut) -> dict[str, Any]:
    config = names.in_quantization(config)
    if isinstance(config.get("text_config"), dict):
        return config | {"text_config": _cut_config(config["text_config"], names, cut)}
    return cut(config, names.numbers)


def _require_same_schemes(checkpoint: StoredCheckpoint, quantization: Mapping[str, Any], names: _Renumbering) -> None:
    """A regular expression may pick layers by their numbers, and cannot be rewritten."""
    family = family_of(checkpoint.name, quantization)
    for key in checkpoint.keys:
        if (
            family
            and (renamed := names.tensor(key))
            and family.scheme(renamed.removesuffix(".weight")) != checkpoint.scheme(key)
        ):
            raise UsageError(
                f"The quantization_config picks {key} by its layer's number, which would change. {WAY_OUT}"
            )


def _copy_small_files(source: Path, file: Callable[[str], Path | None], folder: Path) -> None:
    """With the model's own code, as far as it has been fetched."""
    for path in [*filter(None, map(file, SMALL_FILES)), *source.glob("*.py")]:
        shutil.copyfile(path, folder / path.name)


def _write_tensors(checkpoint: StoredCheckpoint, rename: Callable[[str], str | None], weights_file: Path) -> None:
    folder = weights_file.parent
    places: dict[str, str] = {}
    writing: deque[Future[None]] = deque()
    with ThreadPoolExecutor(WRITERS) as pool:
        for index, stored in enumerate(checkpoint.shard_tensors(rename)):
            if tensors := {renamed: tensor for name, tensor in stored.items() if (renamed := rename(name))}:
                shard = f"{weights_file.stem}-{index:05}.safetensors"
                writing.append(pool.submit(save_file, tensors, folder / shard, {"format": "pt"}))
                places |= dict.fromkeys(tensors, shard)
            if len(writing) == WRITERS:  # or the whole checkpoint would wait in memory
                writing.popleft().result()
        for write in writing:
            write.result()
    (folder / f"{weights_file.name}.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": places}), encoding="utf-8"
    )
