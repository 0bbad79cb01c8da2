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

from moecheck.errors import NoVerdict, UsageError, describe
from moecheck.formats.checkpoint import WEIGHTS_FILE, StoredCheckpoint
from moecheck.formats.experts import StoredExperts
from moecheck.formats.families import family_of
from moecheck.formats.names import with_expert_dtype

SMALL_FILES = (
    *("generation_config.json", "preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tiktoken.model", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "chat_template.jinja"),
)
QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json")
# Every layer that is kept has experts, and none only drafts tokens.
EVERY_LAYER_SPARSE = {
    **dict.fromkeys(("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"), 0),
    **dict.fromkeys(("num_nextn_predict_layers", "mtp_num_hidden_layers"), 0),
    **dict.fromkeys(("decoder_sparse_step", "moe_layer_freq", "moe_layer_interval"), 1),
}
NOT_BY_LAYER = ("architectures", "mlp_only_layers")
DRAFTING_HEAD = re.compile(r"(^|\.)mtp[._]")
WRITERS = min(8, os.cpu_count() or 1)
WAY_OUT = "Drop --layers, or start the server yourself and give --url."


def write_layers(
    checkpoint: StoredCheckpoint,
    layers: Sequence[StoredExperts],
    numbers: Sequence[int],
    file: Callable[[str], Path | None],
    folder: Path,
) -> None:
    require_moe_numbers(numbers, [layer.number for layer in layers])
    if (config_file := file("config.json")) is None:
        raise UsageError(f"{checkpoint.name} has no config.json, so its layers cannot be taken out. {WAY_OUT}")
    names = _Renumbering(layers[0].stack, numbers)
    config = _cut_config(json.loads(config_file.read_bytes()), names)
    quantization = config.get("quantization_config")
    try:
        (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
        for name in QUANTIZATION_FILES:
            if path := file(name):
                (folder / name).write_text(
                    json.dumps(names.in_settings(json.loads(path.read_bytes()))), encoding="utf-8"
                )
        if quantization:
            _require_same_schemes(checkpoint, with_expert_dtype(quantization, config), names)
        _copy_small_files(config_file.parent, file, folder)
        _write_tensors(checkpoint, names, folder)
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


def _cut_config(config: dict[str, Any], names: _Renumbering) -> dict[str, Any]:
    config = {key: names.in_settings(value) if key == "quantization_config" else value for key, value in config.items()}
    if isinstance(config.get("text_config"), dict):
        return config | {"text_config": _cut_config(config["text_config"], names)}
    depth = config.get("num_hidden_layers")
    if (interval := config.get("full_attention_interval")) and depth and "layer_types" not in config:
        config["layer_types"] = ["linear_attention" if (n + 1) % interval else "full_attention" for n in range(depth)]
    for key, value in config.items():
        if key == "hybrid_override_pattern":
            config[key] = "".join(value[number] for number in names.numbers)
        elif isinstance(value, list) and len(value) == depth and key not in NOT_BY_LAYER and "token" not in key:
            config[key] = [value[number] for number in names.numbers]
        elif key in EVERY_LAYER_SPARSE and isinstance(value, int):
            config[key] = EVERY_LAYER_SPARSE[key]
    last = {"mlp_only_layers": [], "moe_layer_end_index": len(names.numbers) - 1}
    return (
        config
        | {key: value for key, value in last.items() if key in config}
        | {"num_hidden_layers": len(names.numbers)}
    )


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


def _write_tensors(checkpoint: StoredCheckpoint, names: _Renumbering, folder: Path) -> None:
    places: dict[str, str] = {}
    writing: deque[Future[None]] = deque()
    with ThreadPoolExecutor(WRITERS) as pool:
        for index, stored in enumerate(checkpoint.shard_tensors(names.tensor)):
            if tensors := {renamed: tensor for name, tensor in stored.items() if (renamed := names.tensor(name))}:
                shard = f"model-{index:05}.safetensors"
                writing.append(pool.submit(save_file, tensors, folder / shard, {"format": "pt"}))
                places |= dict.fromkeys(tensors, shard)
            if len(writing) == WRITERS:  # or the whole checkpoint would wait in memory
                writing.popleft().result()
        for write in writing:
            write.result()
    (folder / f"{WEIGHTS_FILE}.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": places}), encoding="utf-8"
    )
