"""Sends the trace's traffic, and meanwhile takes what the ranks' taps have copied."""

import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

from moecheck.agent_client.transport import Rank, Ranks, by_data_rank, unnumbered
from moecheck.agents.tap import HEAD
from moecheck.agents.wire import Tensors
from moecheck.engines.protocol import GenerateRequest
from moecheck.engines.server.dialect import Dialect
from moecheck.engines.server.replies import Completion
from moecheck.errors import AgentError, NonFiniteReply
from moecheck.supervision.calls import heartbeat
from moecheck.tracer.recording import Recording
from moecheck.tracer.spool import Request, Spool, StepKey, StepSummary
from moecheck.tracer.traffic import Batch, ServerLimits, Traffic, Wave

SECONDS_BETWEEN_POLLS = 0.005
TOP_K = 5


def limits_of(ranks: Ranks, dialect: Dialect, max_position: int) -> ServerLimits:
    taps = [rank.description.tap for rank in ranks.all if rank.description.tap]
    graph_sizes = sorted({size for tap in taps for size in tap.graph_sizes})
    max_requests = taps[0].max_requests or dialect.facts.slots or 1
    return ServerLimits(max_position, max_requests, graph_sizes, replicas=len(by_data_rank(ranks.all)))


class Recorder:
    def __init__(self, ranks: Ranks, dialect: Dialect, folder: Path) -> None:
        self._ranks, self._dialect, self._spool = ranks, dialect, Spool(folder)
        self._drafters_spool, self._groups = Spool(folder), by_data_rank(ranks.all)
        self._waiting: dict[tuple[StepKey, int], dict[int, Tensors]] = defaultdict(dict)  # for their other ranks
        self._has_nan_reply = False

    def record(self, traffic: Traffic, limits: ServerLimits) -> Recording:
        salt = self._dialect.cache_salt
        try:
            for wave in traffic.waves(self._spool.decoded_rows.__getitem__):
                self._send(wave)
            self._drain(wave.batches[0].prompts[0][:1])
        finally:
            self._dialect.cache_salt = salt
            self._ranks.stop_tapping()
        facts, sequences, written = self._spool.assemble()
        if not len(facts):
            raise AgentError("its tap saw none of the trace's requests")
        reach = list(limits.graph_sizes), limits.max_requests, limits.max_position
        recording = Recording(facts, sequences, written, self._spool.read, *reach, has_nan_reply=self._has_nan_reply)
        return replace(
            recording, drafter=Recording(*self._drafters_spool.assemble(), self._drafters_spool.read, *reach)
        )

    def _send(self, wave: Wave) -> None:
        self._dialect.cache_salt = key = uuid.uuid4().hex
        names = [f"moecheck-{key}-{number}" for number in range(len(wave.batches))]
        followed: list[dict[int, str]] = []
        for name, batch in zip(names, wave.batches, strict=True):
            followed.append({index: f"{name}-{index}" for index in batch.followed})
            self._spool.requests |= {id: Request(batch.prompts[index], key) for index, id in followed[-1].items()}
            self._drafters_spool.requests |= {
                f"{name}-{index}": Request([], key) for index in range(len(batch.prompts))
            }
        # An engine may put more before and after the id that it was given.
        pattern = f"(?:{'|'.join(id for ids in followed for id in ids.values())})(?![0-9])"
        any_own = f"moecheck-{key}-[0-9]+-[0-9]+"
        self._ranks.ask(self._ranks.all, "tap", pattern=pattern, edge=wave.edge, drafters_pattern=any_own)
        replies: list[Future[list[Completion]]] = []
        try:
            for name, batch, ids in zip(names, wave.batches, followed, strict=True):
                replies.append(self._submit(name, batch))
                self._poll_until(lambda ids=ids: replies[-1].done() or all(map(self._is_prefilled, ids.values())))  # type: ignore[misc]
            self._poll_until(lambda: all(reply.done() for reply in replies))
            for reply, ids in zip(replies, followed, strict=True):
                self._note_replies(reply, ids)
        finally:
            for reply in replies:
                reply.cancel()

    def _drain(self, prompt: list[int]) -> None:
        """SGLang runs one more step for a request that is done. It has ended once a later request is answered."""
        reply = self._submit("moecheck-last", Batch([prompt], 1))
        self._poll_until(reply.done)
        self._note_replies(reply, {})

    def _submit(self, name: str, batch: Batch) -> Future[list[Completion]]:
        requests = [GenerateRequest(prompt, batch.max_tokens, name=name) for prompt in batch.prompts]
        return self._dialect.client.submit(self._dialect.complete, requests, TOP_K)

    def _is_prefilled(self, id: str) -> bool:
        return self._spool.last_positions.get(id, -1) >= len(self._spool.requests[id].prompt) - 1

    def _note_replies(self, reply: Future[list[Completion]], ids: dict[int, str]) -> None:
        try:
            completions = reply.result()
        except NonFiniteReply:  # the taps will say where it begins
            self._has_nan_reply = True
            return
        for index, id in ids.items():
            request, completion = self._spool.requests[id], completions[index]
            assert completion.logprobs
            request.reply = completion.tokens
            request.top_ids, request.top_logprobs = completion.logprobs.top_ids, completion.logprobs.top

    def _poll_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            if not self._poll():
                time.sleep(SECONDS_BETWEEN_POLLS)
        self._poll()  # a step's rows are there before its reply

    def _poll(self) -> bool:
        """Whether anything came."""
        replies = self._ranks.ask(self._ranks.all, "tapped")
        for rank, (fields, tensors) in zip(self._ranks.all, replies, strict=True):
            parts = unnumbered(tensors)
            for number, message in enumerate(fields["messages"]):
                self._receive(rank, message, parts[number])
        has_come = any(fields["messages"] for fields, _ in replies)
        if has_come:
            heartbeat()
        return has_come

    def _receive(self, rank: Rank, message: dict[str, Any], tensors: Tensors) -> None:
        if problem := message.get("problem"):
            raise AgentError(f"its tap failed ({problem})")
        number, group = next((number, group) for number, group in enumerate(self._groups) if rank in group)
        step, spool = (number, message["step"]), self._drafters_spool if message.get("is_drafter") else self._spool
        if "site" not in message:
            # Later stages of a pipeline may not have the tokens, and only the last has the drafter.
            if rank is group[0 if spool is self._spool else -1]:
                tokens, positions = tensors["tokens"].tolist(), tensors["positions"].tolist()
                summary = StepSummary(
                    message["requests"], tokens, positions, message["row_counts"], message["graph_size"]
                )
                spool.add_summary(step, summary)
            return
        site = message["site"]
        own_layers = [layer.number for other in group for layer in other.description.layers if not layer.is_drafter]
        holders = [other for other in group if other.facts(max(own_layers) if site == HEAD else site)]
        arrived = self._waiting[step, site]
        arrived[rank.number] = tensors
        if len(arrived) == len(holders):
            del self._waiting[step, site]
            by_rank = [arrived[number] for number in sorted(arrived)]
            spool.add_rows(step, site, by_rank, needs="input" if site == HEAD else "output")
