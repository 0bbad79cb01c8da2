"""A model with random weights for a server to start on, from a config.json alone."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from moecheck.architectures.cutting import without
from moecheck.config.target import Target
from moecheck.engines.model_files import ModelFiles
from moecheck.engines.transformers.layout import as_published, moe_layer_numbers
from moecheck.engines.transformers.source import ModelSource
from moecheck.errors import UsageError
from moecheck.formats.cutting import require_moe_numbers, write_layers
from moecheck.formats.experts import StoredExperts, find_experts
from moecheck.formats.seeded import SeededCheckpoint

# The audit gives the experts its own rows, so a real vocabulary would be gigabytes for nothing.
VOCABULARY, END = 512, "<|end|>"
TOKEN_SETTINGS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
IN_WRAPPER = re.compile(r'(?:(?<=")|(?<="model\.))language_model\.')  # in a module's name, in JSON


class SeededModel:
    def __init__(self, target: Target, folder: Path) -> None:
        """`folder` gets all but the weights."""
        self._name, files = target.model, ModelFiles(target.model, target.revision, target.architecture)
        if not files.config:
            raise UsageError(f"{target.model} has no config.json, which random weights are made from.")
        self.spec, dtype = files.spec, _dtype_of(files.config)
        name = "config.json" if files.path("config.json") else "params.json"
        config = _text_config(files) if name == "config.json" else _params(files)
        _write_tokenizer(folder)
        # No shape depends on the activation, and transformers lacks some.
        (folder / name).write_text(json.dumps(config | {"hidden_act": "silu"}), encoding="utf-8")
        try:
            self._source = source = ModelSource(Target(model=str(folder), dtype=dtype))
        except UsageError as error:
            reason = str(error).replace(str(folder), target.model)
            raise UsageError(f"Random weights take their shapes from transformers. {reason}") from error
        self.moe_layers = moe_layer_numbers(source.skeleton, self.spec)
        if not self.moe_layers:
            raise UsageError(f"{target.model} has no MoE layer. Give a Mixture-of-Experts model.")
        if name == "config.json":
            config["architectures"] = self.spec.settings.get("architectures") or [type(source.skeleton).__name__]
        (folder / name).write_text(json.dumps(config), encoding="utf-8")

    @property
    def usual_layers(self) -> list[int]:
        """Those that are routed as most are."""
        return self.moe_layers[self.spec.hash_layers :] or self.moe_layers

    @cached_property
    def first_quantized_layer(self) -> int | None:
        """Quantizers often leave the first layers out."""
        if self._source.family is None:
            return None
        return next((number for number in self.usual_layers if self._layers([number])[0].has_scheme), None)

    def write(self, numbers: Sequence[int], folder: Path) -> list[StoredExperts]:
        """Gives the same experts for the oracle, which draws them again: on a GPU that is quicker than reading."""
        require_moe_numbers(numbers, self.moe_layers)
        layers = self._layers(numbers)
        write_layers(layers[0].checkpoint, layers, numbers, self._source.files.path, folder, self.spec.cut)
        if (path := folder / "config.json").exists():
            path.write_text(json.dumps(self.spec.as_served(json.loads(path.read_bytes()))), encoding="utf-8")
        if self._source.device.type != "cpu":
            torch.accelerator.empty_cache()  # a server takes its share of what is free
        return layers

    def _layers(self, numbers: Sequence[int]) -> list[StoredExperts]:
        source = self._source
        layout = as_published(source.skeleton, self.spec, numbers, source.family)
        checkpoint = SeededCheckpoint(self._name, source.family, layout, source.dtype, source.device)
        layers = find_experts(checkpoint, source.files.config, self.spec.storage)
        if [layer.number for layer in layers] != list(numbers):
            raise UsageError(f"{self._name} names its experts in a way that is not known here. Give another model.")
        return layers


def _text_config(files: ModelFiles) -> dict[str, Any]:
    stated = files.json("config.json")
    config = without(stated.get("text_config") or stated, "auto_map", "torch_dtype")
    if quantization := _quantization_of(files):
        config["quantization_config"] = quantization
    return config | {**TOKEN_SETTINGS, "dtype": _dtype_of(files.config), **files.spec.settings}


def _params(files: ModelFiles) -> dict[str, Any]:
    """Mistral's own format."""
    return files.json("params.json") | {"vocab_size": VOCABULARY, "dtype": _dtype_of(files.config)}


def _dtype_of(config: dict[str, Any]) -> str:
    return config.get("dtype") or config.get("torch_dtype") or "bfloat16"


def _quantization_of(files: ModelFiles) -> dict[str, Any] | None:
    """For the text model alone, whose head is written unquantized."""
    if not files.quantization:
        return None
    stated = json.loads(IN_WRAPPER.sub("", json.dumps(files.quantization)))
    if "quant_algo" not in stated:
        return stated
    key = "ignore" if "ignore" in stated else "exclude_modules"
    # ModelOpt's own file does not name the method.
    return {"quant_method": "modelopt"} | stated | {key: [*(stated.get(key) or ()), "lm_head"]}


def _write_tokenizer(folder: Path) -> None:
    vocabulary = {token: id for id, token in enumerate([END, *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    vocabulary |= {f"<|{id}|>": id for id in range(len(vocabulary), VOCABULARY)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")
