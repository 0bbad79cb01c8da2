"""Which tensors a text model has outside its routed experts, and which norm feeds each matrix."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from moecheck.architectures import MoeSpec
from moecheck.auditor.report import NO_LAYER, Deviation
from moecheck.causes import Cause
from moecheck.formats.checkpoint import StoredCheckpoint
from moecheck.formats.config import DEPTH, Config, stated
from moecheck.formats.experts import NOT_THE_TEXT_MODEL, StoredExperts, layer_number

HEAD, EMBEDDINGS, FINAL_NORM = "lm_head.weight", "embed_tokens.weight", "norm.weight"
KV_SCALE = re.compile(r"(?:^|\.)(q|k|v|kv|prob)_scale$")
NOT_A_WEIGHT = re.compile(rf"inv_freq$|\.[qkv]_zero_point$|{KV_SCALE.pattern}")
OF_AN_EXPERT = re.compile(r"\.experts\.(\d+\.|\w+_proj)")
OUTSIDE_THE_PREFIX = re.compile(r"(?:^|\.)((?:lm_)?head\.(?:weight|bias))$")
# Spellings that transformers versions and quantizers change, and that engines take either way.
RESPELLED = (
    (re.compile(r"^(head|output|unembed)\."), "lm_head."),
    (re.compile(r"^(embed|embeddings?|tok_embeddings|word_embeddings|wte)\."), "embed_tokens."),
    (re.compile(r"^(block_sparse_moe|feed_forward)\."), "mlp."),
    (re.compile(r"\.router\.layer\."), ".router."),
)

# Of each, the first that a layer has.
ATTENTION_NORMS = ("input_layernorm", "attn_norm", "attention_norm", "operator_norm", "norm")
MLP_NORMS = (
    *("pre_feedforward_layernorm", "pre_mlp_layernorm", "pre_ff_layernorm", "ffn_norm"),
    *("post_attention_layernorm", "norm"),
)
EXPERT_NORMS = ("pre_feedforward_layernorm_2", *MLP_NORMS)
AFTER_ATTENTION_NORM = re.compile(
    r"(self_attn|linear_attn|attention|attn|mamba|conv|mixer)\."
    r"([qkv]_proj|qkv_proj|query_key_value|q_a_proj|kv_a_proj_with_mqa|in_proj\w*|indexer\.(wk|weights_proj))\.weight"
)
AFTER_MLP_NORM = re.compile(
    r"(mlp|mixer|shared_mlp)\.(shared_\w+\.)?(gate_proj|up_proj|gate_up_proj|w1|w3|input_linear|shared_expert_gate)\.weight"
)
LATENT_NORMS = {
    "self_attn.q_b_proj.weight": "self_attn.q_a_layernorm.weight",
    "self_attn.indexer.wq_b.weight": "self_attn.q_a_layernorm.weight",
    "self_attn.kv_b_proj.weight": "self_attn.kv_a_layernorm.weight",
}


WithDefaults = Callable[[Config], dict[str, Any] | None]


class Inventory:
    """`tensors` has the keys by layer, and by a name that is the same inside a multimodal model."""

    def __init__(
        self,
        checkpoint: StoredCheckpoint,
        layers: Sequence[StoredExperts],
        with_defaults: WithDefaults,
        spec: MoeSpec | None,
    ) -> None:
        """A model with no spec is expected to have only what all have."""
        self.spec = spec or MoeSpec(top_k=1)
        self.checkpoint, self.layers, self._with_defaults = checkpoint, layers, with_defaults
        self.config = _of_text_model(layers[0].config)
        self.depth: int | None = stated(self.config, DEPTH)
        if self.depth is None and self.config["model_type"]:
            self.depth = stated(self.completed_config or {}, DEPTH)
        self.expert_keys = {key for layer in layers for key in layer.keys.values()}
        self._stack = layers[0].stack
        self.tensors: dict[int, dict[str, str]] = defaultdict(dict)
        for key in checkpoint.keys:
            if key in self.expert_keys or OF_AN_EXPERT.search(key) or NOT_A_WEIGHT.search(key):
                continue
            if found := self.locate(key):
                number, name = found
                self.tensors[number][name] = key

    @cached_property
    def completed_config(self) -> Config | None:
        return self._with_defaults(self.config) or self._with_defaults({**self.config, **self.spec.settings})

    @property
    def model_type(self) -> str:
        """As transformers knows it."""
        return str(self.spec.settings.get("model_type") or self.config.get("model_type") or "")

    @property
    def is_tied(self) -> bool:
        if "tie_word_embeddings" in self.config:
            return bool(self.config["tie_word_embeddings"])
        return bool((self.completed_config or {}).get("tie_word_embeddings"))

    @cached_property
    def has_plain_norms(self) -> bool:
        """Whether a norm that is all zero gives zeros. In an untrained model with zero-centered norms, all are."""
        keys = [tensors[name] for number, tensors in self.tensors.items() if (name := self.expert_norm(number))]
        means = [float(self.checkpoint.tensor(key).float().mean()) for key in keys]
        return not self.spec.has_zero_centered_norms and any(means)

    def router(self, layer: StoredExperts) -> str | None:
        """Its key."""
        keys = (f"{layer.block}.{name}" for name in self.spec.names.router)
        return next((key for key in keys if key in self.checkpoint.keys), None)

    def locate(self, key: str) -> tuple[int, str] | None:
        """Its layer and its name in `tensors`. None: it is no part of the text model."""
        prefix = self._stack.rpartition(".")[0]
        if NOT_THE_TEXT_MODEL.search(key):
            return None
        if key.startswith(f"{self._stack}.") and (number := layer_number(key)) is not None:
            return number, _respelled(key.partition(f".{number}.")[2])
        if head := OUTSIDE_THE_PREFIX.search(key):
            return NO_LAYER, _respelled(head[1])
        if key.startswith(prefix):
            return NO_LAYER, _respelled(key.removeprefix(f"{prefix}."))
        return None

    def input_norm(self, layer: int, name: str) -> str | None:
        """The name of the norm whose output goes straight into this matrix, if that is known."""
        if AFTER_ATTENTION_NORM.fullmatch(name):
            return self._first_norm(layer, ATTENTION_NORMS)
        if AFTER_MLP_NORM.fullmatch(name):
            return self._first_norm(layer, MLP_NORMS)
        norm = FINAL_NORM if name == HEAD else LATENT_NORMS.get(name)
        return norm if norm in self.tensors[layer] else None

    def expert_norm(self, layer: int) -> str | None:
        return self._first_norm(layer, EXPERT_NORMS)

    def _first_norm(self, layer: int, names: Sequence[str]) -> str | None:
        tensors = self.tensors[layer]
        if not any(f"{name}.weight" in tensors for name in ATTENTION_NORMS):
            return None  # its norms come after attention and the MLP, as OLMo 2's do
        return next((f"{name}.weight" for name in names if f"{name}.weight" in tensors), None)


def place(key: str) -> tuple[int, str]:
    """A tensor's layer, and its name there as a finding shows it."""
    number = layer_number(key)
    if number is None or NOT_THE_TEXT_MODEL.search(key):
        return NO_LAYER, key.removesuffix(".weight")
    return number, key.partition(f".{number}.")[2].removesuffix(".weight")


def deviation_in(key: str, cause: Cause, detail: str) -> Deviation:
    number, name = place(key)
    return Deviation(number, "checkpoint", cause, f"{name}: {detail}")


def _respelled(name: str) -> str:
    for pattern, usual in RESPELLED:
        name = pattern.sub(usual, name)
    return name


def _of_text_model(config: Config) -> Config:
    """Engines build the text model from text_config, but tie its head as the outer config says."""
    text = config.get("text_config") or config
    settings = {"model_type": config.get("model_type"), **text}
    if config.get("tie_word_embeddings") is not None:
        settings["tie_word_embeddings"] = config["tie_word_embeddings"]
    if isinstance(blocks := text.get("layers_block_type"), list):  # transformers 5 states Nemotron-H's depth so
        settings.setdefault("num_hidden_layers", len(blocks))
    return settings
