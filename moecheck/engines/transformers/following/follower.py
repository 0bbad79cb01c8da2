"""Following a server's sequences from one tap to the next, with each MoE block's output taken from the server."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from moecheck.agents.model import patched
from moecheck.agents.tap import HEAD
from moecheck.auditor.rounding import Random
from moecheck.config.target import Target
from moecheck.engines.transformers.following.model import Arguments, HollowModel, norms_of
from moecheck.engines.transformers.following.precision import Precision, Simulation
from moecheck.engines.transformers.source import ModelSource
from moecheck.errors import NoVerdict, Unsupported, UsageError, describe
from moecheck.supervision.calls import heartbeat
from moecheck.tracer.protocol import Link, Term
from moecheck.tracer.recording import TappedSequence

TOKENS_IN_A_BATCH = 4096
MAX_SHARE_OF_PADDING = 0.25
PROBE_ROWS, PROBE_ERROR = 4, 1e-3
LARGE = 1e3  # beside which a norm's epsilon is nothing
# That a stream has been through when it is read off a tap: in the sum, and twice in the norm.
ROUNDINGS_OF_A_TAP = 3
ROUNDINGS_OF_A_LAYER = 2


@dataclass(frozen=True)
class Padded:
    """Sequences of like lengths. The padding is at their ends, where no causal layer sees it."""

    places: Tensor  # [B, T]
    unpadded: Tensor  # indices into the flattened `places`. A mask would wait for the device at each use
    arguments: list[Arguments]  # by layer

    def store(self, rows: Tensor, by_place: Tensor) -> None:
        """[B, T, H] into [M, H]."""
        by_place[self.places.flatten()[self.unpadded]] = rows.flatten(0, 1)[self.unpadded]


@dataclass(frozen=True)
class Wiring:
    """How a MoE layer ends: output = stream + multiplier * block(norm(stream)), and perhaps an MLP beside the block."""

    norm: nn.Module
    norm_weight: Tensor
    multiplier: float


class Follower:
    """The trace's Reference."""

    def __init__(
        self, target: Target, precision: Precision, device: torch.device, sequences: Sequence[TappedSequence]
    ) -> None:
        self._device, self._random = device, Random(0, device)
        with _explaining(), torch.no_grad():
            self._model = HollowModel(ModelSource(target), device)
            self._simulation = Simulation(precision, self._model.checkpoint, self._random)
            self._batches, self._stream = self._embed(sequences)
        self._terms: dict[Term, Tensor] = {}  # that the last block has added to `_stream`
        self._numbers, self._site = range(0), HEAD  # the last link's layers, and where it ends
        self._wiring: Wiring | None = None
        self._beside_block: Tensor | None = None
        self._head = ExitStack()

    def follow(self, site: int, inputs: Tensor) -> Link:
        end = len(self._model.layers) if site == HEAD else site + 1
        self._numbers, self._site, self._inputs = range(self._numbers.stop, end), site, inputs
        if [number for number in self._numbers if number in self._model.stubs] != ([] if site == HEAD else [site]):
            raise Unsupported("transformers has its MoE blocks in other layers than the server")
        with _explaining():
            self._wiring = self._probe_final_norm() if site == HEAD else self._probe(site)
            passes, normed = self._run(self._stream, is_simulated=False)
            if site == HEAD:
                self._head.enter_context(self._model.with_head())
        terms, stream = dict(self._terms), self._stream
        for number, (middle, output) in zip(self._numbers, passes, strict=True):
            has_attention = not torch.equal(middle, stream)
            if has_attention:
                terms[Term(number, "attention")] = middle - stream
            if number == site:
                self._beside_block = None if torch.equal(output, middle) else output - middle
                return Link(terms, middle, normed, self._wiring.norm_weight)
            # A layer with one norm has one mixer, such as Mamba.
            terms[Term(number, "mlp" if has_attention else "attention")] = output - middle
            stream = output
        return Link(terms, stream, normed, self._wiring.norm_weight)

    def simulate(self) -> Tensor:
        simulation, added = self._simulation, sum(self._terms.values(), torch.zeros_like(self._stream))
        earlier = simulation.resized(self._stream - added, ROUNDINGS_OF_A_LAYER * self._numbers.start)
        stream = simulation.dithered(earlier, ROUNDINGS_OF_A_TAP) + simulation.dithered(added, ROUNDINGS_OF_A_LAYER)
        with _explaining():
            return self._run(simulation.round(stream), is_simulated=True)[1]

    def go_on(self, stream: Tensor, routed: Tensor, shared: Tensor | None = None) -> None:
        assert self._wiring
        multiplier, site = self._wiring.multiplier, self._site
        self._terms = {Term(site, "routed"): multiplier * routed}
        parts = [
            part for part in (None if shared is None else multiplier * shared, self._beside_block) if part is not None
        ]
        if parts:
            self._terms[Term(site, "shared")] = sum(parts[1:], parts[0])
        self._stream = sum(self._terms.values(), stream)

    def logits(self, normed: Tensor) -> Tensor:
        with _explaining():
            return self._model.logits(normed)

    def _embed(self, sequences: Sequence[TappedSequence]) -> tuple[list[Padded], Tensor]:
        lengths = [len(sequence.tokens) for sequence in sequences]
        starts = [0, *accumulate(lengths)]
        tokens = torch.tensor([token for sequence in sequences for token in sequence.tokens], device=self._device)
        layouts = []
        for members in _alike_in_length(lengths):
            offsets = torch.arange(lengths[members[0]], device=self._device)
            first, length = (offsets.new_tensor([of[index] for index in members])[:, None] for of in (starts, lengths))
            layouts.append((first + torch.minimum(offsets, length - 1), offsets < length))
        embedded = self._model.embed([tokens[places] for places, _ in layouts])
        if embedded[0][0].ndim != 3:
            raise Unsupported("the model has several residual streams")
        stream = embedded[0][0].new_empty(len(tokens), embedded[0][0].shape[2])
        batches = []
        for (places, is_token), (rows, arguments) in zip(layouts, embedded, strict=True):
            batches.append(Padded(places, is_token.flatten().nonzero()[:, 0], arguments))
            batches[-1].store(rows, stream)
        return batches, stream

    def _run(self, stream: Tensor, is_simulated: bool) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
        """Through the last link. Gives each layer's stream at its last norm and at its end, and then the tap's rows."""
        assert self._wiring
        passes = []
        for number in self._numbers:
            layer = self._model.layers[number]
            norms = [self._wiring.norm] if number == self._site else norms_of(layer)
            with self._loaded(layer, is_simulated):
                middle, normed, stream = self._through_layer(number, stream, norms, is_simulated)
            passes.append((middle, stream))
        if self._site == HEAD:
            with self._loaded(self._wiring.norm, is_simulated):
                normed = self._wiring.norm(stream)
        return passes, normed

    @contextmanager
    def _loaded(self, module: nn.Module, is_simulated: bool) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(self._model.loaded(module))
            if is_simulated:
                undo.enter_context(self._simulation.applied(self._model.path_of(module), module))
            yield

    def _through_layer(
        self, number: int, stream: Tensor, norms: list[nn.Module], is_simulated: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """What enters and leaves the last of these norms, and the layer's output with zeros from any MoE block."""
        results = [torch.empty_like(stream) for _ in range(3)]
        for batch in self._batches:
            others, named = batch.arguments[number]
            if is_simulated and "position_embeddings" in named:
                named = named | {"position_embeddings": self._simulation.rotary(named["position_embeddings"])}
            # An MLP beside the block gets the server's rows, as the block did.
            servers = self._inputs[batch.places] if number == self._site else None
            with _watching(norms, servers) as calls:
                output = self._model.layers[number](stream[batch.places], *others, **named)
            for result, rows in zip(results, (*calls[-1][1:], output), strict=True):
                batch.store(rows, result)
            heartbeat()
        return results[0], results[1], results[2]

    def _probe(self, number: int) -> Wiring:
        """Models add their blocks in many ways, and one that is followed wrongly would look like a fault."""
        layer, stub, batch = self._model.layers[number], self._model.stubs[number], self._batches[-1]
        others, named = batch.arguments[number]
        rows, output = (self._random.normal(*batch.places.shape, self._stream.shape[1]) for _ in range(2))
        with self._model.loaded(layer):
            with _watching(norms_of(layer)) as calls:
                layer(rows, *others, **named)
            norm = next((norm for norm, _, normed in calls if stub.was_given(normed)), None)
            if norm is None:
                raise Unsupported("its MoE block does not follow a norm")
            with patched(stub, "output", output), _watching([norm], torch.zeros_like(rows)) as calls:
                added = layer(rows, *others, **named) - calls[0][1]
            multiplier = float((added * output).sum() / output.square().sum())
            if not (added - multiplier * output).norm() < PROBE_ERROR * added.norm():
                raise Unsupported("its layers do more to a MoE block's output than add it to the residual stream")
            return Wiring(norm, self._weight_of(norm), multiplier)

    def _probe_final_norm(self) -> Wiring:
        with self._model.loaded(norm := self._model.final_norm):
            return Wiring(norm, self._weight_of(norm), multiplier=0.0)

    def _weight_of(self, norm: nn.Module) -> Tensor:
        """From its output, since some store it less 1."""
        weight = norm(torch.full_like(self._stream[:1], LARGE))[0]
        rows = LARGE * (1 + self._random.normal(PROBE_ROWS, len(weight)))
        expected = weight * rows / rows.square().mean(dim=1, keepdim=True).sqrt()
        if not (norm(rows) - expected).norm() < PROBE_ERROR * expected.norm():
            raise Unsupported("its norms are not RMS norms")
        return weight


@contextmanager
def _watching(
    norms: list[nn.Module], replacement: Tensor | None = None
) -> Iterator[list[tuple[nn.Module, Tensor, Tensor]]]:
    """Yields the calls of these norms, each with its input and output. The layer goes on with any `replacement`."""
    calls = []

    def watch(norm: nn.Module, arguments: tuple[Any, ...], output: Tensor) -> Tensor | None:
        calls.append((norm, arguments[0], output))
        return replacement

    with ExitStack() as undo:
        for norm in norms:
            undo.enter_context(norm.register_forward_hook(watch))
        yield calls


def _alike_in_length(lengths: list[int]) -> list[list[int]]:
    """Their indices in batches, the longest first."""
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        width = lengths[batches[-1][0]] if batches else 0
        has_room = batches and width * (len(batches[-1]) + 1) <= TOKENS_IN_A_BATCH
        if has_room and lengths[index] >= (1 - MAX_SHARE_OF_PADDING) * width:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches


@contextmanager
def _explaining() -> Iterator[None]:
    """A model's own code may need more than rows and masks, and can then raise anything."""
    try:
        yield
    except (Unsupported, NoVerdict, MemoryError, torch.OutOfMemoryError):
        raise
    except UsageError as error:
        raise Unsupported("transformers cannot read this model") from error
    except (AttributeError, IndexError, KeyError, NotImplementedError, TypeError, ValueError) as error:
        raise Unsupported(f"transformers cannot follow this model one layer at a time ({describe(error)})") from error
