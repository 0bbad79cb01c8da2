"""A MoE layer as its checkpoint and config state it, in one layout whatever theirs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch.nn.functional as F
from torch import Tensor

from moecheck.auditor.coverage import Gap
from moecheck.auditor.functions import rms_normed, soft_capped
from moecheck.auditor.matmul import full_precision
from moecheck.auditor.routers import Router
from moecheck.formats.activations import ActivationFormat
from moecheck.formats.weights import WeightFormat

Function = Callable[[Tensor], Tensor]

ACTIVATIONS: dict[str, Function] = {
    "SiLU": lambda x: x * x.sigmoid(),
    "GELU": lambda x: x * (1 + (x / math.sqrt(2)).erf()) / 2,
    "tanh GELU": lambda x: x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2,
    "ReLU": lambda x: x.clamp(min=0),
    "squared ReLU": lambda x: x.clamp(min=0) ** 2,
    "sigmoid": lambda x: x.sigmoid(),
    "no activation": lambda x: x,
}


@dataclass(frozen=True)
class Activation:
    """What lies between an expert's two matrices."""

    function: Function
    gated: bool = True
    up_offset: float = 0.0
    limit: float | None = None
    limits_function: bool = False  # the limit is on the function's result, and not on the gate itself
    up_cap: float | None = None

    @property
    def saturates(self) -> bool:
        return self.limit is not None or self.up_cap is not None

    def __call__(self, projected: Tensor) -> Tensor:
        """[n, 2I] -> [n, I]. Without a gate, `function` has the rows as they are."""
        if not self.gated:
            return self.function(projected)
        gate, up = projected.chunk(2, dim=1)
        up = soft_capped(up, self.up_cap)
        if self.limit is None:
            return self.function(gate) * (up + self.up_offset)
        up = up.clamp(-self.limit, self.limit) + self.up_offset
        if self.limits_function:
            return self.function(gate).clamp(max=self.limit) * up
        return self.function(gate.clamp(max=self.limit)) * up


@dataclass(frozen=True)
class Matrix:
    weight: Tensor  # [out, in], dequantized
    bias: Tensor | None = None
    global_scale: Tensor | None = None  # [out]: NVFP4's, which `weight` has been divided by

    def float(self) -> "Matrix":
        return replace(self, weight=self.weight.float(), bias=None if self.bias is None else self.bias.float())


Expert = tuple[Matrix, Matrix]  # gate's rows and then up's, or up alone; and down


@dataclass(frozen=True)
class SharedExpert:
    expert: Expert
    activation: Activation
    gate: Tensor | None = None  # [1, H]: the output is times the sigmoid of its product with the input
    quantized_to: ActivationFormat | None = None  # the engine may round its inputs so, and in 8 bits its weights


@dataclass(frozen=True)
class Transform:
    """An RMS norm, and then a projection. Either may be left out."""

    norm_weight: Tensor | None = None
    norm_eps: float = 0.0
    projection: Matrix | None = None
    quantized_to: ActivationFormat | None = None  # as a shared expert's

    def __call__(self, rows: Tensor) -> Tensor:
        return self.projected(self.normed(rows))

    def normed(self, rows: Tensor) -> Tensor:
        return rows.float() if self.norm_weight is None else rms_normed(rows, self.norm_eps) * self.norm_weight

    @full_precision()
    def projected(self, rows: Tensor) -> Tensor:
        if self.projection is None:
            return rows
        matrix = self.projection.float()
        return F.linear(rows, matrix.weight, matrix.bias)

    @full_precision()
    def squares(self, rows: Tensor, squares: Tensor) -> Tensor:
        """What becomes of the squares of these rows' parts."""
        if self.norm_weight is not None:
            squares = squares * self.norm_weight.float().square() / (rows.square().mean(1, True) + self.norm_eps)
        return squares if self.projection is None else squares @ self.projection.weight.float().square().T


@dataclass(frozen=True)
class Block:
    """output = after(routed_scale * routed experts(before(x))) + shared expert(x)"""

    routed_scale: float = 1.0  # beside the one in the router's weights
    shared: SharedExpert | None = None
    before: Transform | None = None
    after: Transform | None = None

    @property
    def has_transforms(self) -> bool:
        return bool(self.before or self.after)

    @property
    def dense_formats(self) -> list[ActivationFormat]:
        """That its dense kernels may round their inputs to."""
        return [part.quantized_to for part in (self.shared, self.before, self.after) if part and part.quantized_to]

    def experts_input(self, hidden_states: Tensor) -> Tensor:
        return self.before(hidden_states).to(hidden_states.dtype) if self.before else hidden_states

    def routed_term(self, experts_output: Tensor) -> Tensor:
        scaled = self.routed_scale * experts_output
        return self.after(scaled) if self.after else scaled


@dataclass(frozen=True)
class StoredLayer:
    read_expert: Callable[[int], Expert]  # as the kernel should have it: quantized, if that is done at load
    activation: Activation
    router: Router | None = None  # None: not one that the oracle knows
    block: Block | None = None
    is_cast: bool = False  # the checkpoint is in fp32, and the run in 16 bits
    weight_format: WeightFormat | None = None
    read_unquantized: Callable[[int], Expert] | None = None  # where the weights are quantized at load
    input_peaks: Tensor | None = None  # [E, 2]: what each matrix's static input scale maps to the format's largest
    post_norm: Callable[[Tensor, Tensor], Tensor] | None = None  # on the experts' outputs, given each row's expert
    weight_on_input: bool = False  # the router's weight multiplies an expert's input, and not its output
    notes: tuple[str, ...] = ()  # for the verdict, on how the engine works
    gaps: tuple[Gap, ...] = ()  # that only the engine knows of
    bytes_held: int = 2**29  # of experts in fp32, by the oracle; one is held whatever its size

    @property
    def gated(self) -> bool:
        return self.activation.gated

    @property
    def routed_scale(self) -> float:
        """The model's, wherever the engine applies it."""
        return (self.router.scale if self.router else 1.0) * (self.block.routed_scale if self.block else 1.0)

    def projections(self, expert: Expert) -> dict[str, Tensor]:
        """Views of the gate (if any), up and down matrices."""
        first, down = (matrix.weight for matrix in expert)
        names = ("gate", "up") if self.gated else ("up",)
        return {**dict(zip(names, first.chunk(len(names)), strict=True)), "down": down}
