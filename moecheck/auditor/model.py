"""A MoE layer as its checkpoint and config state it, in one layout whatever theirs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from moecheck.auditor.coverage import Gap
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

    def __call__(self, projected: Tensor) -> Tensor:
        """[n, 2I] -> [n, I]. Without a gate, `function` has the rows as they are."""
        if not self.gated:
            return self.function(projected)
        gate, up = projected.chunk(2, dim=1)
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return self.function(gate) * (up + self.up_offset)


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
class Block:
    """output = routed_scale * routed experts + shared expert"""

    routed_scale: float = 1.0  # beside the one in the router's weights
    shared: SharedExpert | None = None


@dataclass(frozen=True)
class StoredLayer:
    read_expert: Callable[[int], Expert]  # as the kernel should have it: quantized, if that is done at load
    activation: Activation
    gated: bool = True
    router: Router | None = None  # None: not one that the oracle knows
    block: Block | None = None
    is_cast: bool = False  # the checkpoint is in fp32, and the run in 16 bits
    weight_format: WeightFormat | None = None
    read_unquantized: Callable[[int], Expert] | None = None  # where the weights are quantized at load
    input_peaks: Tensor | None = None  # [E, 2]: what each matrix's static input scale maps to the format's largest
    post_norm: Callable[[Tensor, Tensor], Tensor] | None = None  # on the experts' outputs, given each row's expert
    notes: tuple[str, ...] = ()  # for the verdict, on how the engine works
    gaps: tuple[Gap, ...] = ()  # that only the engine knows of
    bytes_held: int = 2**29  # of experts in fp32, by the oracle; one is held whatever its size

    @property
    def routed_scale(self) -> float:
        """The model's, wherever the engine applies it."""
        return (self.router.scale if self.router else 1.0) * (self.block.routed_scale if self.block else 1.0)

    def projections(self, expert: Expert) -> dict[str, Tensor]:
        """Views of the gate (if any), up and down matrices."""
        first, down = (matrix.weight for matrix in expert)
        names = ("gate", "up") if self.gated else ("up",)
        return {**dict(zip(names, first.chunk(len(names)), strict=True)), "down": down}
