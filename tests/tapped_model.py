"""transformers' whole model behind moecheck's tap, in its real dtype and with a real KV cache.

It takes the trace's own traffic. Prompts of one length share their steps.
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import recorded_taps
import torch
from transformers import AutoModelForCausalLM

from moecheck.agent_client.description import Description, LayerFacts
from moecheck.agent_client.transport import Rank
from moecheck.agents.tap import HEAD, Batch, Tap, TapFacts
from moecheck.agents.wire import dtype_name
from moecheck.engines.protocol import Logprobs
from moecheck.engines.server.agent.tapping import Recorder
from moecheck.engines.server.replies import Completion
from moecheck.engines.transformers.following.model import norms_of
from moecheck.engines.transformers.layers import find_moe_layers
from moecheck.errors import NonFiniteReply
from moecheck.tracer.traffic import ServerLimits, Traffic, Windows

LIMITS = ServerLimits(max_position=320, max_requests=3)
CHUNK = 200


@dataclass(frozen=True)
class Step:
    positions: torch.Tensor  # [B, T, 1]
    is_decode: bool

    @property
    def tokens(self):
        return self.positions.numel()


class TappedModel:
    def __init__(self, folder, dtype=torch.bfloat16, ranks=1, network=None, **formats):
        self.folder, self._dtype = folder, dtype
        self.network = network or AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()
        self.layers = {layer.number: layer for layer in find_moe_layers(self.network)}
        blank_row = torch.zeros(self.network.config.hidden_size, dtype=dtype)
        self._taps = [Tap([], [], blank_row, 0, TapFacts([], LIMITS.max_requests, None)) for _ in range(ranks)]
        self.all = [Rank(None, self._description(rank, ranks, formats), rank) for rank in range(ranks)]
        self.on_last_rank = lambda number, rows: rows  # what that rank takes for a block's input
        self.sample = lambda logprobs: logprobs.argmax(dim=1)
        self.step, self.cache_salt = None, None
        for number, layer in self.layers.items():
            layer.block.register_forward_hook(lambda _, given, output, n=number: self._tap(n, given[0], output))
        norms_of(self.network.base_model)[-1].register_forward_hook(lambda _, given, output: self._tap(HEAD, output))

    def spoil(self, module, change, is_after_tap=False):
        """`change` takes the output of that module or path, and the step."""
        module = self.network.get_submodule(module) if isinstance(module, str) else module

        def hook(_, given, output):
            if isinstance(output, tuple):
                return change(output[0], self.step), *output[1:]
            return change(output, self.step)

        module.register_forward_hook(hook, prepend=not is_after_tap)

    @contextmanager
    def recorded(self, text=None, limits=LIMITS):
        text = text or torch.randint(1, self.network.config.vocab_size, [999], generator=torch.manual_seed(0)).tolist()
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as self.client:
            yield Recorder(self, self, Path(folder)).record(Traffic(Windows(text, [], seed=0), limits), limits)

    def traced(self, **precision):
        with self.recorded() as recording:
            return self.judged(recording, **precision)

    def judged(self, recording, **precision):
        return recorded_taps.judged(self.folder, recording, self.all[0].description, **precision)

    # As the server's dialect.

    @torch.inference_mode()
    def complete(self, batch, top_k):
        completions = []
        for _, alike in groupby(enumerate(batch), lambda each: len(each[1].prompt)):
            indices, requests = zip(*alike, strict=True)
            completions += self._generate([f"{batch[0].name}-{index}" for index in indices], requests, top_k)
        if any(completion.logprobs.top.sum() != completion.logprobs.top.sum() for completion in completions):
            raise NonFiniteReply
        return completions

    def _generate(self, ids, requests, top_k):
        state = SimpleNamespace(cache=None, length=0)
        for chunk in torch.tensor([request.prompt for request in requests]).split(CHUNK, dim=1):
            logprobs = [self._run(ids, chunk, state, is_decode=False)]
        tokens = [self.sample(logprobs[-1])]
        while len(tokens) < requests[0].max_tokens:
            logprobs.append(self._run(ids, tokens[-1][:, None], state, is_decode=True))
            tokens.append(self.sample(logprobs[-1]))
        top, tokens = torch.stack(logprobs, dim=1).topk(top_k), torch.stack(tokens, dim=1)
        return [
            Completion(own.tolist(), "length", Logprobs(top_ids.numpy(), values.numpy(), values[:, 0].numpy()))
            for own, top_ids, values in zip(tokens, top.indices, top.values, strict=True)
        ]

    def _run(self, ids, tokens, state, is_decode):
        positions = (state.length + torch.arange(tokens.shape[1])).expand_as(tokens)
        batch = Batch([(id, tokens.shape[1]) for id in ids], tokens.flatten(), positions.flatten())
        self.step = Step(positions[:, :, None], is_decode)
        with ExitStack() as steps:
            for tap in self._taps:
                steps.enter_context(tap.step(lambda: batch))
            output = self.network(tokens, past_key_values=state.cache, use_cache=True, logits_to_keep=1)
        state.cache, state.length = output.past_key_values, state.length + tokens.shape[1]
        return output.logits[:, -1].float().log_softmax(dim=1)

    def _tap(self, site, rows, output=None):
        """Each rank has its own columns of the output, which is one way to have a part of a sum."""
        output = output[0] if isinstance(output, tuple) else output
        rows = rows.flatten(0, -2).to(self._dtype)
        for rank, tap in enumerate(self._taps):
            parts = {}
            if output is not None:
                is_own = torch.arange(rows.shape[1]) % len(self._taps) == rank
                parts["output"] = output.reshape(rows.shape).where(is_own, 0).to(self._dtype)
            own = self.on_last_rank(site, rows) if tap is self._taps[-1] else rows
            tap.around(site, own, lambda: None, lambda _, parts=parts: parts)

    # As its ranks.

    def ask(self, ranks, operation, **fields):
        replies = []
        for tap in self._taps:
            if operation == "tap":
                tap.select(fields["pattern"], fields["edge"])
            messages = tap.take() if operation == "tapped" else []
            tensors = {f"{n}.{name}": part for n, (_, parts) in enumerate(messages) for name, part in parts.items()}
            replies.append(({"messages": [message for message, _ in messages]}, tensors))
        return replies

    def stop_tapping(self):
        self.ask(self.all, "tap", pattern=None, edge=None)

    def _description(self, rank, ranks, formats):
        facts = {"kernels": [(1, "eager")], "weights": None, "activations": None, "takes_logits": False, "shards": 1}
        facts |= {"experts_are_reduced": False, "block_is_reduced": False} | formats
        return Description(
            dtype=dtype_name(self._dtype),
            gpu=None,
            ranks=ranks,
            rank=rank,
            max_tokens=CHUNK,
            has_graphs=False,
            tap=asdict(self._taps[rank].facts),
            layers=[LayerFacts(number=number, **facts) for number in self.layers],
        )
