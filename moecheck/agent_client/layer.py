"""One live layer of a server, behind the auditor's protocol."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import Tensor

from moecheck.agent_client.description import LayerFacts
from moecheck.agent_client.topology import Topology, joined_chunks
from moecheck.agent_client.transport import Lost, Ranks, Refusal, unnumbered
from moecheck.agents.wire import Tensors
from moecheck.auditor.conversions import conversions
from moecheck.auditor.coverage import Gap
from moecheck.auditor.model import StoredLayer
from moecheck.auditor.placement import Placement
from moecheck.auditor.protocol import (
    PADDING_ID,
    Call,
    DeviceCrashed,
    FailingCall,
    LayerSpec,
    OutOfMemory,
    RealCall,
    stack_if_unequal,
)
from moecheck.auditor.rounding import dtype_name
from moecheck.auditor.routers import Router
from moecheck.auditor.settling import ROUTER_ROWS, Readers, settle
from moecheck.auditor.stored import CheckpointLayer
from moecheck.errors import AgentError, KernelError, Unsupported
from moecheck.formats.activations import ACTIVATION_FORMATS
from moecheck.formats.weights import WEIGHT_FORMATS
from moecheck.tracer.protocol import TracedLayer

SAME_ROUNDING = {"mxfp8": "fp8"}
MIN_COSINE_IF_REDUCED = 0.99  # between the ranks' outputs. Their parts of a sum have nothing in common


class ServedLayer:
    def __init__(self, ranks: Ranks, facts: LayerFacts, number: int, source: CheckpointLayer, bytes_held: int) -> None:
        """`number` is the layer's in the verdict. `facts` has the server's, which is another under --layers."""
        self._all, self._facts, self._number, self._source = ranks, facts, number, source
        self._topology = Topology(ranks, facts, source.device)
        self._ranks = self._topology.ranks
        self._placement: Placement | None = None
        self._bytes_held = bytes_held
        self._routing: Tensors = {}  # one row as the block hands it to the kernel, for its dtypes and widths
        self._router: Router | None = None
        self._block_problem: str | None = None
        self._kernel_scale = 1.0
        self._real: list[RealCall] = []

    @cached_property
    def spec(self) -> LayerSpec:
        facts, source = self._facts, self._source
        activations = SAME_ROUNDING.get(facts.activations or "", facts.activations)
        if activations and activations not in ACTIVATION_FORMATS:
            raise Unsupported(f"the kernel quantizes activations to {activations}, which the oracle cannot follow")
        return LayerSpec(
            number=self._number,
            expert_count=source.experts.count,
            top_k=source.top_k,
            hidden_size=source.example.columns,
            dtype=source.dtype,
            device=source.device,
            activations=ACTIVATION_FORMATS.get(activations or ""),
            packed=bool(facts.weights),
            shards=facts.shards,
            takes_logits=facts.takes_logits,
            inplace=True,
            distinct_ids=True,
            max_tokens=self._ranks[0].description.max_tokens,
            handovers=tuple(tokens for tokens, _ in facts.kernels[1:]),
            shows_choice=facts.shows_choice,
            padding=facts.marks_padding,
            marks_padding=facts.marks_padding,
            copies=self._topology.copies,
            is_drafter=facts.is_drafter,
        )

    @contextmanager
    def opened(self) -> Iterator[StoredLayer]:
        with self._all.paused():
            try:
                self._placement = self.read_placement()
                yield self._settled()
            finally:
                self._real = []

    def for_trace(self) -> TracedLayer:
        """It takes no call of the layer."""
        return TracedLayer(self.spec, *self._described(), site=self._facts.number)

    def try_out(self) -> None:
        """Refuses a layer that the oracle cannot follow, or that the agent cannot call."""
        self._described()
        with self._all.paused():
            self._try_block()
            ids = torch.arange(self.spec.top_k)[None]
            logits = torch.zeros(1, self.spec.expert_count).scatter(1, ids, 1.0) if self.spec.takes_logits else None
            try:
                self.run_experts(
                    Call(self._one_row(self.spec.hidden_size), ids, torch.ones_like(ids) / self.spec.top_k, logits)
                )
            except DeviceCrashed as error:
                raise AgentError(f"the first call {error}") from error
            except KernelError as error:  # the engine itself has just made such a call
                raise AgentError(f"its call of the experts {error}") from error

    def run_experts(self, call: Call) -> Tensor:
        replica = self._placement.replica if self._placement else 0
        output = self._output("experts", self._as_given(call), self._facts.experts_are_reduced, replica=replica)
        return output / self._kernel_scale

    def run_router(self, hidden_states: Tensor) -> tuple[Tensor, Tensor] | None:
        if "topk_ids" not in self._routing:
            return None
        routings = map(self._own_slots, self._routings(hidden_states))
        topk_ids, topk_weights = map(stack_if_unequal, zip(*routings, strict=True))
        return topk_ids, topk_weights

    def run_choice(self, hidden_states: Tensor) -> Tensor | None:
        if "router_logits" not in self._routing:
            return None
        call = {"hidden_states": self._experts_input(hidden_states)}
        call["router_logits"] = self._routings(hidden_states)[0]["router_logits"]
        try:
            topk_ids = stack_if_unequal([reply["topk_ids"].long() for reply in self._replies("choice", call)])
        except DeviceCrashed:
            raise
        except (KernelError, Refusal):  # writing them out may take a path that the server never does
            return None
        return None if (topk_ids == PADDING_ID).all() else topk_ids

    def run_block(self, hidden_states: Tensor) -> Tensor:
        return self._output("block", self._block_inputs(hidden_states), self._block_is_reduced)

    def placement(self) -> Placement | None:
        return self._placement

    def read_placement(self) -> Placement:
        """As it is now. The ranks must be paused."""
        replies = self._all.ask(self._ranks, "placement", layer=self._facts.number)
        on_ranks = {rank.number: reply for rank, (reply, _) in zip(self._ranks, replies, strict=True)}
        shards = {rank.number: facts.shard for rank in self._ranks if (facts := rank.facts(self._facts.number))}
        return placement_of(on_ranks, shards, self.spec.expert_count)

    def real_calls(self) -> Sequence[RealCall]:
        return self._real

    def loaded_experts(self) -> None:
        """Servers repack them."""

    def kernels(self) -> Sequence[str]:
        return [name for _, name in self._facts.kernels]

    def reproduction(self, failing: FailingCall) -> dict[str, bytes]:
        tensors = self._as_given(failing.call) | {name: part for name, part in vars(failing).items() if name != "call"}
        stored = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        return {"failing_call.safetensors": save(stored, {"layer": str(self.spec.number)})}

    def forget_real_calls(self) -> None:
        vars(self).pop("_recorded", None)

    def scale(self, experts: Sequence[int], factor: float) -> None:
        """The live weights, until the agents restore them. The ranks must be paused."""
        self._all.ask(self._ranks, "scale", layer=self._facts.number, experts=list(experts), factor=factor)

    def _described(self) -> tuple[StoredLayer, Readers]:
        facts, source = self._facts, self._source
        ways = conversions(source.example, facts.weights, facts.activations, facts.shards)
        at_load = None if source.example.scheme else SAME_ROUNDING.get(facts.weights or "", facts.weights)
        stored = source.described(self.spec.activations or ACTIVATION_FORMATS.get(at_load or ""))
        self._router = stored.router
        if facts.takes_logits and stored.router is None:
            raise Unsupported("the kernel routes by itself, and the oracle does not know this model's router")
        if facts.takes_logits and stored.router and stored.router.token_table is not None:
            raise Unsupported(
                f"the kernel of layer {self._number} routes by token id itself. "
                "Give the other layers to `moecheck audit --layers`"
            )
        stored = replace(
            stored, bytes_held=self._bytes_held, weight_format=stored.weight_format or WEIGHT_FORMATS.get(at_load or "")
        )
        return stored, {way.words: source.readers(way) for way in ways}

    def _settled(self) -> StoredLayer:
        (stored, readers), config = self._described(), self._source.experts.config
        self._try_block()
        self._kernel_scale, self._real = 1.0, self._real_calls()
        if "router_logits" in self._routing:
            self._routing["router_logits"] = self._logits_in_a_large_call()[:1]
        logits = self._routing.get("router_logits")
        # vLLM has DeepSeek-V3's logits in bf16, where the model's own code has them in fp32. It may widen them again.
        may_round_logits = (
            stored.router is not None
            and stored.router.dtype != self.spec.dtype
            and config.get("moe_router_dtype") != "float32"
            and (logits is None or torch.equal(logits.to(self.spec.dtype).to(logits.dtype), logits))
        )
        settled = settle(self, stored, readers, self._source.spec.routed_scale, may_round_logits)
        self._kernel_scale, stored = settled.kernel_scale, settled.stored
        self._real = self._real_calls()
        if self._block_problem:
            stored = replace(stored, block=None)
        return replace(
            stored, notes=tuple(self._notes(stored, settled.conversion)), gaps=(*stored.gaps, *self._gaps(stored))
        )

    def _notes(self, stored: StoredLayer, conversion: str) -> Iterator[str]:
        if conversion:
            yield f"Of the known conversions at load, this is the nearest to the engine's: {conversion}."
        if stored.router and (dtype := stored.router.coarser_logits):
            yield f"The engine has the router's logits in {dtype_name(dtype)}, where the model's own code has fp32."
        if self._kernel_scale != 1 and stored.block is None:
            yield f"The kernel applies the routed scale, x{self._kernel_scale:g}. The block may do so again, unseen."
        if not self._real:
            yield "The engine gave no real rows, so the audit seeded its own."

    def _gaps(self, stored: StoredLayer) -> Iterator[Gap]:
        if self._block_problem:
            yield Gap("block", f"the agent cannot call it ({self._block_problem})", is_known=False, is_whole=True)
        elif len(self._topology.groups[0]) > 1 and stored.block and not self._block_is_reduced:
            yield Gap("block", "the reduction over the ranks happens outside it", is_known=True)
        if self.spec.takes_logits and self._placement and self._placement.replicas > 1:
            yield Gap("experts", "the kernel chooses among an expert's replicas by itself", is_known=True)
        if self._ranks[0].description.has_graphs:
            yield Gap("experts", "the audit calls each kernel directly, and replays no captured graphs", is_known=True)

    def _try_block(self) -> None:
        """Some blocks need more than rows, such as the state of a batch."""
        try:
            self._routing = self._routings(self._one_row(self._block_width))[0]
        except DeviceCrashed:
            raise
        except (KernelError, Refusal) as error:
            self._block_problem = str(error)

    @cached_property
    def _block_is_reduced(self) -> bool:
        """Where the engine does not say, it is if all ranks give the same output."""
        if self._facts.block_is_reduced is not None:
            return self._facts.block_is_reduced
        if (size := len(self._topology.groups[0])) == 1:
            return True
        replies = self._replies("block", self._block_inputs(self._one_row(self._block_width)))[:size]
        first, *others = (reply["output"].float() for reply in replies)
        return not any(F.cosine_similarity(other, first) < MIN_COSINE_IF_REDUCED for other in others)

    def _logits_in_a_large_call(self) -> Tensor:
        """vLLM 0.26 has a router for up to 16 tokens of DeepSeek-V3's shape, which gives fp32 where others get bf16."""
        rows = self._one_row(self._block_width).repeat(min(ROUTER_ROWS, self.spec.max_tokens or ROUTER_ROWS), 1)
        return self._routings(rows)[0]["router_logits"]

    def _one_row(self, width: int) -> Tensor:
        return torch.ones(1, width, dtype=self.spec.dtype)

    @property
    def _block_width(self) -> int:
        """Latent experts have narrower rows."""
        return self._router.weight.shape[1] if self._router else self.spec.hidden_size

    def _experts_input(self, hidden_states: Tensor) -> Tensor:
        """Any rows do for a kernel's choice, which is by its logits."""
        return hidden_states[:, : self.spec.hidden_size].contiguous()

    def _block_inputs(self, hidden_states: Tensor) -> Tensors:
        token_ids = self._router.token_ids(hidden_states) if self._router else None
        if token_ids is None:
            return {"hidden_states": hidden_states}
        return {"hidden_states": hidden_states, "token_ids": token_ids}

    @cached_property
    def _recorded(self) -> list[list[Tensors]]:
        """For each call of a forward pass, the tensors of each rank that had its rows."""
        calls: list[list[Tensors]] = []
        for group in self._topology.groups:
            by_rank = [unnumbered(tensors) for _, tensors in self._all.ask(group, "recorded", layer=self._facts.number)]
            if self._facts.is_sequence_parallel:
                calls += [[call] for own in by_rank for call in own.values()]
            else:
                calls += [
                    [own[index] for own in by_rank] for index in by_rank[0] if all(index in own for own in by_rank)
                ]
        return calls

    def _real_calls(self) -> list[RealCall]:
        calls = []
        for by_rank in self._recorded:
            tensors = {name: tensor.to(self.spec.device) for name, tensor in by_rank[0].items()}
            hidden_states = tensors["hidden_states"][:, : self.spec.hidden_size]
            copies = self._whole(self.spec.hidden_size, self._facts.experts_are_reduced, by_rank, len(hidden_states))
            output = stack_if_unequal([copy["output"] for copy in copies]).to(self.spec.device) / self._kernel_scale
            if self.spec.takes_logits:
                logits = tensors["router_logits"]
                call = Call(hidden_states, logits.topk(self.spec.top_k).indices, logits[:, : self.spec.top_k], logits)
            else:
                call = Call(hidden_states, *self._own_slots(tensors))
            is_token = (call.topk_ids >= 0).all(dim=1)  # and not padding
            if is_token.any():
                call = call[is_token]
                calls.append(RealCall(call, self.run_experts(call) if self._shared_slots else output[..., is_token, :]))
        return calls

    @property
    def _shared_slots(self) -> int:
        """SGLang can run shared experts as further routed ones, in slots of their own."""
        ids = self._routing.get("topk_ids")
        return 0 if ids is None else int((ids[0, self.spec.top_k :].long() >= self.spec.expert_count).sum())

    def _own_slots(self, routing: Tensors) -> tuple[Tensor, Tensor]:
        width = routing["topk_ids"].shape[1] - self._shared_slots
        return routing["topk_ids"][:, :width].long(), routing["topk_weights"][:, :width]

    def _as_given(self, call: Call) -> Tensors:
        """In the dtypes that the block's own router gives."""
        tensors = {"hidden_states": call.hidden_states.to(self.spec.dtype)}
        if call.router_logits is not None:
            like = self._routing.get("router_logits", tensors["hidden_states"])
            return tensors | {"router_logits": call.router_logits.to(like.dtype)}
        ids, weights = call.topk_ids, call.topk_weights
        if slots := self._shared_slots:
            shared = self._routing["topk_ids"][:, -slots:].to(ids).expand(len(call), -1)
            ids, weights = torch.cat([ids, shared], dim=1), F.pad(weights, (0, slots))
        dtypes = {"topk_ids": torch.int32, "topk_weights": torch.float32}
        dtypes |= {name: tensor.dtype for name, tensor in self._routing.items()}
        return tensors | {"topk_ids": ids.to(dtypes["topk_ids"]), "topk_weights": weights.to(dtypes["topk_weights"])}

    def _output(self, operation: str, call: Tensors, is_reduced: bool, **fields: Any) -> Tensor:
        whole = partial(self._whole, call["hidden_states"].shape[1], is_reduced)
        with self._as_kernels_errors(call):
            copies = self._topology.in_every_way(operation, call, whole, **fields)
        return stack_if_unequal([copy["output"] for copy in copies])

    def _routings(self, hidden_states: Tensor) -> list[Tensors]:
        call = self._block_inputs(hidden_states)
        if not self._facts.is_sequence_parallel:
            return self._replies("router", call)
        with self._as_kernels_errors(call):
            return self._topology.on_every_rank("router", call, joined_chunks)

    def _replies(self, operation: str, call: Tensors) -> list[Tensors]:
        with self._as_kernels_errors(call):
            return self._topology.on_every_rank(operation, call, lambda replies, _: replies)

    def _whole(self, width: int, is_reduced: bool, replies: list[Tensors], tokens: int) -> list[Tensors]:
        """Each rank's output in fp32, and without the columns that a kernel pads its rows with."""
        outputs = [reply["output"] for reply in replies]
        for output in outputs:
            if output.ndim != 2 or len(output) != tokens or output.shape[1] < width:
                message = f"returned the shape {list(output.shape)}, and not {[tokens, width]}"
                raise KernelError(message, self.spec.number, tokens)
        outputs = [output[:, :width].float() for output in outputs]
        if not is_reduced:
            outputs = [sum(outputs[1:], start=outputs[0])] * len(outputs)
        return [{"output": output} for output in outputs]

    @contextmanager
    def _as_kernels_errors(self, call: Tensors) -> Iterator[None]:
        number, tokens = self.spec.number, len(call["hidden_states"])
        try:
            yield
        except Lost as error:
            raise DeviceCrashed("killed its worker", number, tokens) from error
        except Refusal as refusal:
            if refusal.kind == "engine":
                raise KernelError(f"raised {refusal}", number, tokens) from refusal
            if refusal.kind == "stranded":
                raise DeviceCrashed(f"raised {refusal}", number, tokens) from refusal
            if refusal.kind == "device crashed":
                raise DeviceCrashed(f"crashed the device ({refusal})", number, tokens) from refusal
            if refusal.kind == "out of memory":
                raise OutOfMemory(f"The server ran out of memory in layer {number}, on {tokens} tokens.") from refusal
            raise


def placement_of(replies: Mapping[int, Mapping[str, Any]], shards: dict[int, int], expert_count: int) -> Placement:
    """From each rank's reply to `placement`."""
    tables = {rank: reply["physical_ids"] or [[e] for e in range(expert_count)] for rank, reply in replies.items()}
    held = {rank: set(reply["held"]) for rank, reply in replies.items()}
    for table in tables.values():
        if len(table) != expert_count or not all(table):
            raise AgentError(f"its table of physical experts does not have each of the {expert_count} experts")

    def holders(expert: int, replica: int) -> tuple[int, ...]:
        ids = {rank: table[expert][replica % len(table[expert])] for rank, table in tables.items()}
        return tuple(rank for rank, physical_id in ids.items() if physical_id in held[rank])

    counts = [max(len(table[expert]) for table in tables.values()) for expert in range(expert_count)]
    by_expert = [[holders(expert, replica) for replica in range(count)] for expert, count in enumerate(counts)]
    is_balanced = any(reply["physical_ids"] for reply in replies.values())
    return Placement(by_expert, shards, next(iter(tables.values())) if is_balanced else None)
