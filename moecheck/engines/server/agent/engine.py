"""A server with an agent in its workers: it can be audited, and it says which kernels it has."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from moecheck.causes import Cause
from moecheck.config.target import SeededTarget, Target
from moecheck.engines.auditing import NONE_QUANTIZED, RANDOM_WEIGHTS, AuditRequest
from moecheck.engines.model_files import ModelFiles, local_folder
from moecheck.engines.protocol import GenerateRequest, ScoreRequest
from moecheck.engines.server.agent.description import LayerFacts
from moecheck.engines.server.agent.folder import AgentFolder, lasting_folder
from moecheck.engines.server.connection import is_on_this_machine
from moecheck.engines.server.dialect import Dialect
from moecheck.engines.server.engine import ServerEngine
from moecheck.errors import AgentError, NonFiniteReply, NoVerdict, Unsupported, UsageError
from moecheck.progress import progress
from moecheck.store.ran import Ran
from moecheck.supervision.scratch import scratch_folder

if TYPE_CHECKING:  # these import torch, which a server without an agent does not need
    from moecheck.auditor.protocol import EngineLayer
    from moecheck.engines.server.agent.model import LiveModel
    from moecheck.engines.server.agent.ranks import Ranks
    from moecheck.engines.server.agent.seeding import SeededModel
    from moecheck.formats.experts import StoredExperts

# A server replays a captured graph for a smaller prefill, and then no one sees its rows.
REAL_TOKENS = 1031


class AuditableServer(ServerEngine):
    def __init__(self, target: Target, kind: type[Dialect]) -> None:
        super().__init__(target, kind)
        self._lifetime = ExitStack()
        self._numbers: Sequence[int] = ()  # of --layers
        self._cut_weights: list[Path] = []  # the files of those layers alone, which the server starts on
        self._keeps_cut_weights = False
        self._only_ignored_layers = False  # the checkpoint quantizes experts, but none of --layers
        self._seeded_experts: list[StoredExperts] = []

    def layer_to_seed(self) -> int:
        quantized = self._seeded.first_quantized_layer
        return self._seeded.moe_layers[0] if quantized is None else quantized

    def keep_only(self, layers: Sequence[int]) -> None:
        """Before the server starts."""
        self._numbers = sorted(layers)
        if self._target.url:
            return
        from moecheck.engines.server.agent.memory import share_for_server

        folder, is_seeded = self._temporary_folder(), isinstance(self._target, SeededTarget)
        if is_seeded:
            with progress("writing random weights"):
                self._seeded_experts = self._seeded.write(self._numbers, folder)
            stored, quantizes_any = self._seeded_experts, self._seeded.first_quantized_layer is not None
        else:
            from moecheck.formats.cutting import write_layers

            files = ModelFiles(self._target.model, self._target.revision)
            checkpoint, stored = files.checkpoint()
            write_layers(checkpoint, stored, self._numbers, files.path, folder)
            quantizes_any = any(layer.has_scheme for layer in stored)
        kept = [layer for layer in stored if layer.number in self._numbers]
        self._only_ignored_layers = quantizes_any and not any(layer.has_scheme for layer in kept)
        self._cut_weights = list(folder.glob("*.safetensors"))
        weight_bytes = sum(path.stat().st_size for path in self._cut_weights)
        self._connection.start_on(folder, with_its_tokenizer=is_seeded, memory_share=share_for_server(weight_bytes))

    def ran(self) -> Ran:
        ran = super().ran()
        if self._only_ignored_layers and self._target.quant == "none":
            ran = _rightly_unquantized(ran)
        return ran.model_copy(update={"notes": [*ran.notes, RANDOM_WEIGHTS]}) if self._seeded_experts else ran

    def prepare_audit(self) -> None:
        self._model  # noqa: B018

    @contextmanager
    def audited_layers(self, request: AuditRequest) -> Iterator[Sequence["EngineLayer"]]:
        if request.expert_tp > 1:
            raise UsageError("Cutting the experts is for the transformers engine. A server has real shards: use --tp.")
        tokens = [token for batch in request.batches for probe in batch for token in probe.tokens]
        forward = partial(self._run_text, tokens[: min(REAL_TOKENS, self.context_length)]) if tokens else None
        with self._naming_version(), self._model.audited(request.layers, forward) as layers:
            yield layers

    def can_dither(self) -> bool:
        """Never in a server that moecheck did not start, since others may be using it."""
        if self._target.url or isinstance(ranks := self._ranks, Exception):
            return False
        return not ranks.uncallable and all(rank.description.can_dither for rank in ranks.all)

    @contextmanager
    def dithered(self, seed: int) -> Iterator[None]:
        with self._naming_version(), self._own_prefix_cache(), self._reached_ranks().dithered(seed):
            yield

    def close(self) -> None:
        with self._lifetime:
            super().close()

    def _kernels(self) -> dict[int, LayerFacts]:
        """By the checkpoint's numbers."""
        if isinstance(ranks := self._ranks, Exception):
            return {}
        found = {layer.number: layer for rank in ranks.all for layer in rank.description.layers}
        if self._cut_weights:
            return {number: found[place] for place, number in enumerate(self._numbers) if place in found}
        return dict(sorted(found.items()))

    @cached_property
    def _model(self) -> "LiveModel":
        model = self._live_model()
        with self._naming_version():
            model.try_out()
        if self._keeps_cut_weights:
            return model
        # The server has loaded them, and the oracle never reads them. Deleting gigabytes takes seconds.
        background = self._lifetime.enter_context(ThreadPoolExecutor(1))
        for path in self._cut_weights:
            background.submit(path.unlink)
        return model

    def _live_model(self, traced_rows: int = 0) -> "LiveModel":
        ranks = self._reached_ranks()
        from moecheck.engines.server.agent.model import LiveModel

        experts = self._stored_layers
        with self._naming_version():
            return LiveModel(ranks, self._kernels(), experts, self._numbers, traced_rows)

    def _reached_ranks(self) -> "Ranks":
        if isinstance(ranks := self._ranks, Exception):
            raise ranks
        return ranks

    @cached_property
    def _seeded(self) -> "SeededModel":
        from moecheck.engines.server.agent.seeding import SeededModel

        return SeededModel(self._target, self._temporary_folder())

    @cached_property
    def _stored_layers(self) -> list["StoredExperts"]:
        if self._seeded_experts:
            return self._seeded_experts
        files = self._dialect.files
        folder = files and local_folder(files.name, files.revision)
        if not (files and folder and any(folder.glob("*.safetensors"))):
            raise Unsupported("the checkpoint's safetensors files are not on this machine")
        return files.checkpoint()[1]

    def _temporary_folder(self) -> Path:
        return self._lifetime.enter_context(scratch_folder("layers"))

    @cached_property
    def _ranks(self) -> "Ranks | Unsupported | AgentError":
        """Or why they cannot be reached, which is no reason to stop any other check."""
        facts = self._dialect.facts
        try:
            with self._naming_version():
                ranks = self._attached_ranks() if self._target.url else self._started_ranks()
        except (Unsupported, AgentError) as error:
            return error
        facts.dtype = ranks.all[0].description.dtype
        return ranks

    def _started_ranks(self) -> "Ranks":
        if (folder := self._connection.agent_folder) is None:
            raise Unsupported("the recipe has target.server.agent: false")
        if ranks := self._connect(folder):
            return ranks
        raise AgentError("the server did not load it. Its command must keep PYTHONPATH, and run on this machine")

    def _attached_ranks(self) -> "Ranks":
        url, plugin = str(self._target.url), self._kind.plugin
        if not self._target.server.agent:
            raise Unsupported("the recipe has target.server.agent: false")
        if not is_on_this_machine(url):
            raise Unsupported("the agent answers only on the server's machine. Run moecheck there, with a loopback URL")
        assert plugin
        path, shown = lasting_folder(url)
        folder = AgentFolder(path, plugin)
        folder.install()
        if ranks := self._connect(folder):
            if ranks.uncallable:  # only a trace is made of it, which sees whether the requests come here
                return ranks
            with ranks.paused() as before:
                pass
            self._knock()
            with ranks.paused() as after:
                if after > before:  # or it is the agent of some other server
                    return ranks
            ranks.close()
        raise Unsupported(f"this server has no agent. To add it, start the server with PYTHONPATH={shown}")

    def _connect(self, folder: AgentFolder) -> "Ranks | None":
        if folder.status() is None:
            return None
        self._knock()
        if problem := folder.status():
            raise AgentError(problem)
        from moecheck.engines.server.agent.ranks import Ranks

        ranks = Ranks(folder.sockets(), self._target.server.request_timeout, self._connection.raise_if_killed)
        self._lifetime.callback(ranks.close)
        return ranks if ranks.all else None

    def _knock(self) -> None:
        """An agent opens its socket at the engine's first step."""
        dialect = self._dialect
        with self._connection.explaining():
            dialect.client.run(dialect.complete, [GenerateRequest([self.tokenizer.start_token], 1)])

    def _run_text(self, tokens: list[int]) -> None:
        try:
            self.score([ScoreRequest(tokens)], top_k=1)
        except NonFiniteReply:  # the audit will say where it begins
            return

    @contextmanager
    def _naming_version(self) -> Iterator[None]:
        try:
            yield
        except AgentError as error:
            engine = f"{self._target.engine} {self._dialect.facts.version}"
            portable = self._connection.redactor.portable(str(error))
            if getattr(error, "kind", None) == "unsupported":
                raise Unsupported(f"this {engine} {portable}, which the agent does not follow") from error
            raise AgentError(f"The agent does not work in {engine}: {portable}.") from error
        except NoVerdict as error:
            raise type(error)(self._connection.redactor.portable(str(error))) from error


def _rightly_unquantized(ran: Ran) -> Ran:
    mismatches = [mismatch for mismatch in ran.mismatches if mismatch.cause != Cause.LEFT_UNQUANTIZED]
    return ran.model_copy(update={"mismatches": mismatches, "notes": [*ran.notes, NONE_QUANTIZED]})
