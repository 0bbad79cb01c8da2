"""The border between the trace and the model's reference. Tensors are in fp32, with one row for each place."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from moecheck.auditor.model import StoredLayer
from moecheck.auditor.protocol import LayerSpec
from moecheck.auditor.settling import Readers


@dataclass(frozen=True)
class TracedLayer:
    """A MoE layer as its checkpoint states it, and the formats that its kernel was built for."""

    spec: LayerSpec
    stored: StoredLayer
    readers: Readers
    site: int  # the server's own number for it


class Term(NamedTuple):
    """What one part of one layer adds to the residual stream."""

    site: int
    part: Literal["routed", "shared", "attention", "mlp"]


@dataclass(frozen=True)
class Link:
    """All that lies between one tap and the next."""

    terms: dict[Term, Tensor]  # [M, H] each: all that was added to the stream on the way
    stream: Tensor  # [M, H], as it enters the norm before the tap
    normed: Tensor  # [M, H]: what the tap should hold
    norm_weight: Tensor  # [H]: `normed` is this times the stream over its root mean square


class Reference(Protocol):
    """The model without its experts, on the places of all sequences, one after the other.

    Any method raises Unsupported for a layer that it cannot follow.
    """

    def follow(self, site: int, inputs: Tensor) -> Link:
        """On to the next site, which is a MoE layer or HEAD. `inputs` are the server's rows there."""

    def simulate(self) -> Tensor:
        """The last link's `normed`, as some correct server would round it. Each call is of another such server."""

    def go_on(self, stream: Tensor, routed: Tensor, shared: Tensor | None = None) -> None:
        """Past the last link's block: from the stream as the server had it, and with the server's outputs."""

    def logits(self, normed: Tensor) -> Tensor:
        """[n, vocabulary], of any rows after the final norm."""
