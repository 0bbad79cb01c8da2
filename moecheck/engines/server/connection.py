"""One server's life: attach to it or start it, read its log, explain its failures, and stop it."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

from moecheck.config.target import Target
from moecheck.engines.server import log as logs
from moecheck.engines.server.client import Client
from moecheck.engines.server.dialect import Dialect
from moecheck.engines.server.launch import plan_launch
from moecheck.engines.server.process import LOOPBACK, ServerProcess
from moecheck.engines.server.redaction import Redactor
from moecheck.errors import NoVerdict, UsageError, describe
from moecheck.progress import progress

SECONDS_BETWEEN_POLLS = 0.1


class Connection:
    def __init__(self, target: Target, kind: type[Dialect]) -> None:
        self._target, self._kind = target, kind
        self.launch = None if target.url else plan_launch(target, kind)
        self.redactor = Redactor(target)
        self._lifetime = ExitStack()
        self._log_path = Path(target.server_log) if target.server_log else None
        self._last_log: str | None = None
        self._quiet_length = 0  # of the log when the server was ready: errors before that did no harm
        self._process: ServerProcess | None = None

    @cached_property
    def dialect(self) -> Dialect:
        self.log()  # a wrong path is refused at once
        client = self._start() if self.launch else self._client(str(self._target.url))
        self._quiet_length = len(self._raw_log() or "")
        with self.explaining():
            return self._kind(self._target, client)

    def log(self) -> str | None:
        text = self._raw_log()
        return None if text is None else self.redactor.portable(text)

    def close(self) -> None:
        self._lifetime.close()

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            message = f"The server's reply is not as {self._target.engine}'s should be ({describe(error)})."
            raise NoVerdict(self._explained(message)) from error
        except NoVerdict as error:
            raise type(error)(self._explained(str(error))) from error
        except UsageError as error:
            raise type(error)(self.redactor.without_secrets(str(error))) from error

    def _explained(self, message: str) -> str:
        if self._process and self._process.has_exited():
            message += " It has exited."
        if causes := logs.causes((self._raw_log() or "")[self._quiet_length :]):
            message += f" Its log says: {' | '.join(causes)}"
        return self.redactor.portable(message)

    def _start(self) -> Client:
        assert self.launch
        folder = Path(self._lifetime.enter_context(tempfile.TemporaryDirectory(prefix="moecheck-")))
        process = self._process = ServerProcess(self.launch.command_in(folder), self.launch.env, folder / "server.log")
        self._log_path = folder / "server.log"
        self._lifetime.callback(self._keep_log)
        self._lifetime.callback(process.stop)
        client, patience = self._client(self.launch.url), self._target.server.start_timeout
        deadline = time.monotonic() + patience
        with progress(f"starting {self._target.engine}"):
            while not client.run(client.is_healthy):
                if process.has_exited():
                    raise self._not_started("exited while it was starting")
                if time.monotonic() > deadline:
                    raise self._not_started(f"was not ready within {patience:g} s (target.server.start_timeout)")
                time.sleep(SECONDS_BETWEEN_POLLS)
        process.has_exited()
        return client

    def _not_started(self, how: str) -> NoVerdict:
        log = self.log() or ""
        reason = " | ".join(logs.causes(log)) or logs.last_line(log) or "nothing"
        return NoVerdict(f"{self._target.engine} {how}. Its log says: {reason}")

    def _client(self, url: str) -> Client:
        server = self._target.server
        environment = {**os.environ, **server.env}
        if server.api_key_env and server.api_key_env not in environment:
            raise UsageError(f"The recipe takes the API key from {server.api_key_env}, which is not set.")
        names = [server.api_key_env or "MOECHECK_API_KEY", self._kind.api_key_env]
        key = next((environment[name].strip() for name in names if environment.get(name)), None)
        is_here = urlsplit(url).hostname in (LOOPBACK, "localhost", "::1")
        client = Client(url, key, server.request_timeout, use_proxies=not is_here)
        self._lifetime.callback(client.close)
        return client

    def _raw_log(self) -> str | None:
        return logs.read_log(self._log_path) if self._log_path else self._last_log

    def _keep_log(self) -> None:
        self._last_log, self._log_path = self._raw_log(), None
