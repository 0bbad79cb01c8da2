"""Does an agent keep the protocol? This needs no checkpoint and no HTTP, so it serves for any engine's."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

import torch
from torch import Tensor

from moecheck.agent_client.topology import Topology, joined_chunks
from moecheck.agent_client.transport import CPU, Ranks, Refusal
from moecheck.agents.wire import Tensors
from moecheck.errors import NoVerdict

ROWS = 19
MAX_DISTANCE = 0.25  # between two outputs that should be the same. Rounding in 4 bits stays under it
SECONDS_PAUSED = 0.5


class Broken(Exception):
    """The message says what the agent did."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Broken(otherwise)


class Conformance:
    """On the first layer of the first rank. Each rule's docstring is its line in the report."""

    def __init__(self, ranks: Ranks) -> None:
        description = ranks.all[0].description
        require(description.layers and description.hidden_size, "it describes no layers, or no hidden_size")
        self._ranks, self._facts = ranks, description.layers[0]
        self._topology = Topology(ranks, self._facts, CPU)
        shape, generator = (ROWS, description.hidden_size or 0), torch.Generator().manual_seed(0)
        self._rows = torch.randn(shape, generator=generator).to(getattr(torch, description.dtype))

    def pause(self) -> None:
        """A paused engine makes no step"""
        before = self._ranks.ask(self._ranks.all, "pause")
        time.sleep(SECONDS_PAUSED)
        require(self._ranks.ask(self._ranks.all, "pause") == before, "its count of steps went on")

    def errors(self) -> None:
        """A request that fails gets an error, and the next is answered"""
        for operation, fields in (("no such operation", {}), ("placement", {"layer": -2})):
            try:
                self._ranks.ask(self._ranks.all, operation, **fields)  # type: ignore[arg-type]
            except Refusal:
                continue
            raise Broken(f"'{operation}' with {fields} got no error")
        self._experts(self._call())

    def router(self) -> None:
        """`router` gives the routing that the experts take"""
        call = self._call()
        names = {"router_logits"} if self._facts.takes_logits else {"topk_ids", "topk_weights"}
        require(set(call) == {"hidden_states", *names}, f"it gave {sorted(set(call) - {'hidden_states'})}")
        require(all(len(tensor) == ROWS for tensor in call.values()), "it has another number of rows")

    def rows(self) -> None:
        """`experts` computes each row by itself"""
        call = self._call()
        backwards = self._experts({name: tensor.flip(0) for name, tensor in call.items()})
        require(_is_near(backwards.flip(1), self._experts(call)), "a row's output changed with its place")

    def weights(self) -> None:
        """`experts` takes the given weights, and leaves out the shared expert"""
        if self._facts.takes_logits:
            return
        call = self._call()
        halved = self._experts(call | {"topk_weights": call["topk_weights"] / 2})
        if self._facts.weight_on_input:
            of_half_rows = self._experts(call | {"hidden_states": call["hidden_states"] / 2})
            require(_is_near(halved, of_half_rows), "half the weights did not give what half the rows do")
        else:
            require(_is_near(2 * halved, self._experts(call)), "half the weights did not give half the output")

    def reduction(self) -> None:
        """An output that is said to be reduced is the same on every rank, and any other is not"""
        size, facts = len(self._topology.groups[0]), self._facts
        of_block = self._outputs("block", {"hidden_states": self._rows})
        for name, is_reduced, outputs in (
            ("experts", facts.experts_are_reduced, self._experts(self._call())),
            ("block", facts.block_is_reduced, of_block),
        ):
            if size > 1 and is_reduced is not None:
                require(_is_near(outputs[size - 1], outputs[0]) == is_reduced, f"that of `{name}` is not as described")

    def placement(self) -> None:
        """`placement` has every expert on some rank"""
        replies = self._ranks.ask(self._topology.ranks, "placement", layer=self._facts.number)
        held, table = {id for reply, _ in replies for id in reply["held"]}, replies[0][0]["physical_ids"]
        due = {id for ids in table for id in ids} if table else set(range(self._largest_id() + 1))
        require(due <= held, f"no rank holds physical expert {min(due - held, default=0)}")

    def closing(self, connect: Callable[[], Ranks]) -> None:
        """`scale` changes the experts' output, until the socket closes"""
        ranks, layer, call = self._topology.ranks, self._facts.number, self._call()
        if "topk_ids" in call:
            call["topk_weights"] = call["topk_weights"] * _is_routed(call["topk_ids"])
        replies = self._ranks.ask(ranks, "placement", layer=layer)
        if replies[0][0]["physical_ids"]:  # it is refused under load balancing
            return
        before, experts = self._experts(call), sorted({id for reply, _ in replies for id in reply["held"]})
        self._ranks.ask(ranks, "scale", layer=layer, experts=experts, factor=2.0)
        require(_is_near(self._experts(call), 2 * before), "a factor of 2 did not double it")
        self._ranks.close()
        with closing(connect()) as again, again.paused():
            require(_is_near(Conformance(again)._experts(call), before), "it stayed scaled")

    def _largest_id(self) -> int:
        call = self._call()
        if "router_logits" in call:
            return call["router_logits"].shape[1] - 1
        return int((call["topk_ids"].long() * _is_routed(call["topk_ids"])).max())

    def _call(self) -> Tensors:
        join = joined_chunks if self._facts.is_sequence_parallel else lambda replies, _: replies
        routing = self._topology.on_every_rank("router", {"hidden_states": self._rows}, join)[0]
        return {"hidden_states": self._rows[:, : self._facts.latent_size].contiguous()} | routing

    def _experts(self, call: Tensors) -> Tensor:
        return self._outputs("experts", call)

    def _outputs(self, operation: str, call: Tensors) -> Tensor:
        """[ranks, T, H]"""
        replies = self._topology.on_every_rank(operation, call, lambda replies, _: replies)
        shape = call["hidden_states"].shape
        outputs = torch.stack([reply["output"][:, : shape[1]].float() for reply in replies])
        require(outputs.shape[1:] == shape, f"`{operation}` gave the shape {list(outputs.shape[1:])}")
        require(outputs.isfinite().all() and outputs.any(), f"`{operation}` gave zeros or NaN")
        return outputs


def test_agent(connect: Callable[[], Ranks]) -> Iterator[tuple[str, str | None]]:
    """Yields each rule, and how the agent broke it, if it did."""
    with closing(connect()) as ranks, ranks.paused():
        try:
            test = Conformance(ranks)
        except Broken as broken:
            yield "`describe` gives the layers", str(broken)
            return
        for rule in (test.pause, test.errors, test.router, test.rows, test.weights, test.reduction, test.placement):
            yield str(rule.__doc__), _problem(rule)
        yield str(test.closing.__doc__), _problem(partial(test.closing, connect))


def _problem(rule: Callable[[], None]) -> str | None:
    try:
        rule()
    except (Broken, NoVerdict) as error:
        return str(error)
    except (KeyError, IndexError, TypeError, RuntimeError) as error:
        return f"its reply is not in the protocol's form ({type(error).__name__}: {error})"
    return None


def _is_routed(topk_ids: Tensor) -> Tensor:
    """By slot. SGLang can run a shared expert as a routed one, in a slot that is the same for every token."""
    return (topk_ids != topk_ids[0]).any(dim=0)


def _is_near(output: Tensor, expected: Tensor) -> bool:
    return bool((output - expected).norm() <= MAX_DISTANCE * expected.norm())
