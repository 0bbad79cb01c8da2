"""A server's agent: reaching its ranks, and their layers beside the checkpoint's."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from moecheck.agent_client.description import LayerFacts
from moecheck.agent_client.folder import AgentFolder, Plugin, lasting_folder
from moecheck.config.target import Target
from moecheck.engines.protocol import GenerateRequest
from moecheck.engines.server.agent.checkpoint import ServedCheckpoint
from moecheck.engines.server.connection import Connection, is_on_this_machine
from moecheck.errors import AgentError, NoVerdict, Unsupported

if TYPE_CHECKING:  # these import torch, which a server without an agent does not need
    from moecheck.agent_client.model import LiveModel
    from moecheck.agent_client.transport import Ranks

SECONDS_FOR_OTHER_NODES, SECONDS_BETWEEN_TRIES = 5, 0.2
MORE_REQUESTS_THAN_REPLICAS = 3  # a balancer that takes turns then comes to one that has no agent
OTHER_NODES = "Run moecheck on the first node, and give each other node the agent: `moecheck agent` says how"


class Agent:
    def __init__(self, target: Target, plugin: Plugin, connection: Connection, lifetime: ExitStack) -> None:
        self._target, self._plugin, self._connection, self._lifetime = target, plugin, connection, lifetime
        self.checkpoint = ServedCheckpoint(target, connection, lifetime)

    @property
    def ranks(self) -> "Ranks":
        """Raises Unsupported or AgentError, if they cannot be reached."""
        if isinstance(reached := self._reached, Exception):
            raise reached
        return reached

    @property
    def is_reached(self) -> bool:
        return not isinstance(self._reached, Exception)

    def layers_on_ranks(self) -> list[tuple[int, LayerFacts]]:
        """Each with its number in the verdict. Ranks may differ, as when one node lacks a plugin."""
        found = [layer for rank in self.ranks.all for layer in rank.description.layers] if self.is_reached else []
        numbered = [(self.checkpoint.number_of(layer.number), layer) for layer in found]
        return sorted(((number, layer) for number, layer in numbered if number is not None), key=lambda pair: pair[0])

    def layers(self) -> dict[int, LayerFacts]:
        """As the first rank that has each."""
        return dict(sorted(dict(reversed(self.layers_on_ranks())).items()))

    @cached_property
    def model(self) -> "LiveModel":
        model = self.live_model()
        with self.naming_version():
            model.try_out()
        self.checkpoint.delete_cut_weights()
        return model

    def live_model(self, traced_rows: int = 0) -> "LiveModel":
        ranks = self.ranks
        from moecheck.agent_client.model import LiveModel

        checkpoint, layers = self.checkpoint, self.layers()
        model, drafter = (checkpoint.layers, checkpoint.spec), None
        if any(layer.is_drafter for layer in layers.values()):
            drafter = checkpoint.drafters_layers(ranks.all[-1].description.drafter)
        with self.naming_version():
            return LiveModel(ranks, layers, model, checkpoint.numbers, traced_rows, drafter)

    @contextmanager
    def naming_version(self) -> Iterator[None]:
        redactor = self._connection.redactor
        try:
            yield
        except AgentError as error:
            engine = f"{self._target.engine} {self._connection.dialect.facts.version}"
            portable = redactor.portable(str(error))
            if getattr(error, "kind", None) == "unsupported":
                raise Unsupported(f"this {engine} {portable}, which the agent does not follow") from error
            raise AgentError(f"The agent does not work in {engine}: {portable}.") from error
        except NoVerdict as error:
            raise type(error)(redactor.portable(str(error))) from error

    @cached_property
    def _reached(self) -> "Ranks | Unsupported | AgentError":
        """Or why they cannot be reached, which is no reason to stop any other check."""
        facts = self._connection.dialect.facts
        if not self._target.server.agent:
            return Unsupported("the recipe has target.server.agent: false")
        try:
            with self.naming_version():
                ranks = self._attached_ranks() if self._target.url else self._started_ranks()
        except (Unsupported, AgentError) as error:
            return error
        facts.dtype = ranks.all[0].description.dtype
        return ranks

    def _started_ranks(self) -> "Ranks":
        assert self._connection.agent_folder
        if ranks := self._connect(self._connection.agent_folder):
            return ranks
        raise AgentError("the server did not load it. Its command must keep PYTHONPATH, and run on this machine")

    def _attached_ranks(self) -> "Ranks":
        url = str(self._target.url)
        if not is_on_this_machine(url):
            raise Unsupported("the agent answers only on the server's machine. Run moecheck there, with a loopback URL")
        path, shown = lasting_folder(url)
        folder = AgentFolder(path, self._plugin)
        folder.install()
        seen: list[bool] = []
        if ranks := self._connect(folder):
            requests = ranks.all[-1].replica + MORE_REQUESTS_THAN_REPLICAS
            if all(seen := [self._sees_a_request(ranks) for _ in range(requests)]):
                return ranks
            ranks.close()
        if any(seen):
            raise Unsupported(f"only some replicas at this URL have an agent. Start each with PYTHONPATH={shown}")
        raise Unsupported(f"this server has no agent. To add it, start the server with PYTHONPATH={shown}")

    def _sees_a_request(self, ranks: "Ranks") -> bool:
        before = ranks.steps()
        self._send_warmup_request()
        return ranks.steps() > before

    def _connect(self, folder: AgentFolder) -> "Ranks | None":
        if folder.status() is None:
            return None
        self._send_warmup_request()
        if problem := folder.status():
            raise AgentError(problem)
        from moecheck.agent_client.transport import Incomplete, Ranks

        deadline = time.monotonic() + SECONDS_FOR_OTHER_NODES
        while True:
            try:
                ranks = Ranks(folder.sockets(), self._target.server.request_timeout, self._connection.raise_if_killed)
                break
            except Incomplete as error:
                if time.monotonic() > deadline:
                    raise AgentError(f"{error}. {OTHER_NODES}") from error
                time.sleep(SECONDS_BETWEEN_TRIES)
        self._lifetime.callback(ranks.close)
        return ranks if ranks.all else None

    def _send_warmup_request(self) -> None:
        """An agent opens its socket at the engine's first step, at the latest."""
        dialect = self._connection.dialect
        with self._connection.explaining():
            dialect.client.run(dialect.complete, [GenerateRequest([dialect.tokenizer.start_token], 1)])
