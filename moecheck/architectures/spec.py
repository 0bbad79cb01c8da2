"""A model's MoE block, as plain values:

    block(x) = after(routed_scale * sum of weight_k * expert_k(before(x))) + shared(x)

`before` and `after` are a norm and a projection, which most models lack.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from moecheck.architectures.cutting import cut_config
from moecheck.errors import Unsupported
from moecheck.formats.config import TOP_K, Config, ExpertStorage, stated

Shapes = dict[str, tuple[int, ...]]
Names = tuple[str, ...]
Size = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Limit = Size | list[Size | None] | None  # a list goes by layer. Zero is none
Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]
Activation = Literal["silu", "swish", "gelu", "gelu_pytorch_tanh", "gelu_new", "relu", "relu2"]
BESIDE = "../"


class ModelConfig:
    """The text model's settings. `config["a", "b"]` is the first that is stated, or else transformers' default."""

    def __init__(self, config: Config, defaults: Callable[[], Config | None] = dict) -> None:
        self._config, self._defaults = config, cache(defaults)
        self.read: set[str] = set()

    def __getitem__(self, key: str | Names) -> Any:
        names = (key,) if isinstance(key, str) else key
        if any(name in self._config for name in names):
            return self.get(names)
        if not any(name in (self._defaults() or {}) for name in names):
            raise Unsupported(f"config.json has no {names[0]}. Add it, or give another spec in target.architecture")
        return stated(self._defaults() or {}, names)

    def get(self, key: str | Names, default: Any = None) -> Any:
        """From the file alone."""
        names = (key,) if isinstance(key, str) else key
        self.read.update(name for name in names if name in self._config)
        value = stated(self._config, names)
        return default if value is None else value

    @property
    def top_k(self) -> Any:
        return self[TOP_K]

    @property
    def activation(self) -> Any:
        return self.get("hidden_act", "silu")


class _Frozen(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    def but(self, **changes: Any) -> Self:
        return type(self)(**dict(self) | changes)


class TensorNames(_Frozen):
    """Inside the block, as the checkpoint or transformers has them. The first that is there counts.

    `*` is a wildcard, and `../` leads to the layer. A part with none of its names there is one that the model lacks.
    """

    router: Names = ("gate.weight", "router.weight", "gate.wg.weight", "router.gate.weight", "router.layer.weight")
    transposed_router: Names = ()  # [H, E]
    bias: Names = ("*e_score_correction_bias", "*expert_bias")  # [E], for the choice alone
    logit_bias: Names = ("router.bias",)
    token_table: Names = ()  # [vocabulary, K]: each token's experts, in place of the top k
    router_norm: Names = ()  # [H]: the router sees rms(x) * this / sqrt(H)
    expert_scales: Names = ()  # [E], on the router's weights
    expert_norm: Names = ()  # [E, H]: an RMS norm on each expert's output
    input_norm: Names = ()
    output_norm: Names = ()
    # These are modules, and not tensors.
    input_projection: Names = ()
    output_projection: Names = ()
    shared: Names = ("shared_experts", "shared_expert", "shared_mlp")
    shared_gate: Names = ("shared_expert_gate",)  # the shared expert counts by the sigmoid of this

    @property
    def beside_the_block(self) -> list[str]:
        return [name.removeprefix(BESIDE) for _, names in self for name in names if name.startswith(BESIDE)]


class MoeSpec(_Frozen):
    # The router.
    top_k: PositiveInt | list[PositiveInt]  # a list goes by layer
    scoring: Scoring = "softmax"
    renormalize: bool = True
    groups: PositiveInt = 1
    top_groups: PositiveInt = 1
    group_top_k: PositiveInt = 2  # a group's score is the sum of its best so many
    chooses_by_logits: bool = False  # the bias is added to them, and not to the scores
    logit_cap: Size | None = None
    jitter: Size | None = None  # Phi's sparse mixer
    fp32_logits: bool = False
    fp32_router: bool = False  # its weight is kept so
    hash_layers: NonNegativeInt = 0  # the first so many have a token table
    # Where its weights and the routed scale go. A server may put the scale elsewhere, and the audit finds out.
    weight_on_input: bool = False
    routed_scale: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1.0
    scale_on_output: bool = False
    # An expert: activation(gate) * (up + up_offset), or activation(up) if it has no gate.
    activation: Activation = "silu"
    alpha: Size | None = None  # the gate is g * sigmoid(alpha * g)
    gate_cap: Size | None = None  # it is cap * tanh(g / cap) * sigmoid(g)
    up_cap: Size | None = None
    up_offset: float = 0.0
    limit: Limit = None  # gate is at most this, and up within it
    shared_limit: Limit = None
    limit_after_activation: bool = False
    norm_eps: Size = 1e-6
    # The checkpoint.
    names: TensorNames = TensorNames()
    storage: ExpertStorage = ExpertStorage()
    block_is_layer: bool = False  # the block has no module of its own
    # What the oracle does not follow, in words. Each is a known gap.
    unknown_router: str | None = None
    unknown_block: str | None = None
    # What the scan expects.
    has_router_bias: bool = False
    has_expert_bias: bool = False
    has_qk_norm: bool = False
    norms_in_layer: NonNegativeInt = 2
    has_zero_centered_norms: bool = False  # they multiply by 1 + weight
    # For --layers and --random-weights.
    cut: Callable[[Config, Sequence[int]], dict[str, Any]] = cut_config
    settings: Mapping[str, Any] = {}  # that make the text model's config one that transformers and servers load
    as_published: Callable[[Shapes], Shapes] = dict  # from the tensors that transformers would save
    as_served: Callable[[Config], dict[str, Any]] = dict  # the config that a server gets with random weights
    has_transposed_stacks: bool = False  # [E, in, out], unless they are quantized

    def top_k_of(self, layer: int) -> int:
        return of_layer(self.top_k, layer) or of_layer(self.top_k, -1)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.weight_on_input and self.top_k != 1:
            raise ValueError("weight_on_input needs a top_k of 1")
        if self.top_groups > self.groups:
            raise ValueError("top_groups is more than groups")
        return self


def of_layer(value: Any, layer: int) -> Any:
    """Of a field that may go by layer. An MTP layer may lie past the list's end."""
    if not isinstance(value, list):
        return value
    return value[layer] if layer < len(value) else None
