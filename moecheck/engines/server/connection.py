"""One server's life: attach to it or start it, read its log, explain its failures, and stop it."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

from moecheck.agent_client.folder import AgentFolder
from moecheck.config.target import OPENAI_ENGINE, Target
from moecheck.engines.server import crashes, failures
from moecheck.engines.server.client import Client, Missing, NotJson, Rejected
from moecheck.engines.server.dialect import TRY_OPENAI, Dialect, ServedModel
from moecheck.engines.server.launch import plan_launch
from moecheck.engines.server.log import LOG_FILE, ServerLog, Start
from moecheck.engines.server.process import LOOPBACK, ServerProcess
from moecheck.engines.server.redaction import Redactor
from moecheck.engines.server.stages import StageReader
from moecheck.errors import Killed, NonFiniteReply, NoVerdict, UsageError, describe
from moecheck.progress import waiting
from moecheck.supervision.scratch import scratch_folder

SECONDS_BETWEEN_POLLS = 0.1
SECONDS_TO_LOG_A_DEATH = 3


def is_on_this_machine(url: str) -> bool:
    return urlsplit(url).hostname in (LOOPBACK, "localhost", "::1")


class Connection:
    def __init__(self, target: Target, kind: type[Dialect]) -> None:
        self._target, self._kind = target, kind
        self.launch = None if target.url else plan_launch(target, kind)
        self.redactor = Redactor(target)
        self._lifetime = ExitStack()
        self._log = self._watch(Path(target.server_log), kind.log_start) if target.server_log else None
        self._final_log: tuple[Start, str] | None = None  # of a server that was stopped, whose file is gone
        self._ready_at = 0  # the log's size when the server was ready: errors before that did no harm
        self._process: ServerProcess | None = None
        self.agent_folder: AgentFolder | None = None  # of a server that moecheck has started
        self.agent_settings: dict[str, str] = {}  # further variables for it

    def start_on(self, model: Path, with_its_tokenizer: bool, memory_share: float | None, is_traced: bool) -> None:
        """In the place of the target's model, of which it is a part."""
        server = self._target.server
        if with_its_tokenizer:
            server = server.model_copy(update={"tokenizer": str(model)})
        args = [] if is_traced else list(self._kind.cut_audit_args)
        if memory_share and (flag := self._kind.memory_flag):
            args += [flag, str(memory_share)]
        server = server.model_copy(update={"args": [*args, *server.args]})  # so that the recipe's own values hold
        self._target = self._target.model_copy(update={"server": server})
        self.launch = plan_launch(self._target.model_copy(update={"model": str(model), "revision": None}), self._kind)

    @cached_property
    def named_model(self) -> ServedModel | None:
        with self._suggesting_openai(UsageError):
            return self._kind.load_model(self._target)

    def start(self) -> None:
        """Does not wait for it. A wrong log or model is refused first."""
        self.last_start()
        self.named_model  # noqa: B018
        if self.launch and not self._process:
            self._spawn()

    @cached_property
    def dialect(self) -> Dialect:
        self.start()
        client = self._when_ready() if self.launch else self._client(str(self._target.url))
        self._ready_at = self._log.size() if self._log else 0
        with self.explaining(), self._suggesting_openai(Missing, Rejected, NotJson):
            return self._kind(self._target, client, self.named_model)

    def last_start(self) -> Start | None:
        if self._final_log:
            return self._final_log[0]
        return self._log.last_start() if self._log else None

    def log_text(self) -> str | None:
        """Without secrets and local paths."""
        if self._final_log:
            return self._final_log[1]
        return self.redactor.portable(self._log.text()) if self._log else None

    def close(self) -> None:
        self._lifetime.close()

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            message = f"The server's reply is not as {self._target.engine}'s should be ({describe(error)})."
            self._raise_if_crashed()
            raise NoVerdict(self._explained(message) + self._suggestion) from error
        except NoVerdict as error:
            if not isinstance(error, NonFiniteReply):
                self._raise_if_crashed()
            raise type(error)(self._explained(str(error))) from error
        except UsageError as error:
            raise type(error)(self.redactor.without_secrets(str(error))) from error

    def raise_if_killed(self) -> None:
        """For a worker that went away in a kernel's call, which is otherwise held against the kernel."""
        deadline = time.monotonic() + SECONDS_TO_LOG_A_DEATH
        while self._process and not self._death() and time.monotonic() < deadline:
            time.sleep(SECONDS_BETWEEN_POLLS)
        if (death := self._death()) and not (death.is_crash or death.is_unexplained):
            raise Killed(f"The server lost a worker ({death.evidence}). It was killed from outside, or memory ran out.")

    def _death(self) -> crashes.Death | None:
        """Only of a server that moecheck started: another may have died of someone else's request."""
        if self._process is None:
            return None
        exit_code = self._process.exit_code()
        return crashes.cause_of_death(self._log_since_ready(), exit_code)

    def _raise_if_crashed(self) -> None:
        if (death := self._death()) and death.is_crash:
            raise self._crash("ran the model", death)

    def _crash(self, doing: str, death: crashes.Death) -> crashes.ServerCrashed:
        message = f"Crash: {self._target.engine} died while it {doing} ({death.evidence}). {LOG_FILE} has the rest."
        crash = crashes.ServerCrashed(self.redactor.portable(message))
        crash.log = self.log_text() or ""
        return crash

    @contextmanager
    def _suggesting_openai(self, *kinds: type[Exception]) -> Iterator[None]:
        try:
            yield
        except kinds as error:
            raise type(error)(f"{error}{self._suggestion}") from error

    @property
    def _suggestion(self) -> str:
        return TRY_OPENAI if self._target.url and self._target.engine != OPENAI_ENGINE else ""

    def _explained(self, message: str) -> str:
        if self._process and self._process.has_exited():
            message += " It has exited."
        if causes := failures.causes(self._log_since_ready()):
            message += f" Its log says: {' | '.join(causes)}"
        return self.redactor.portable(message)

    def _log_since_ready(self) -> str:
        return self.redactor.without_secrets(self._log.since(self._ready_at)) if self._log else ""

    def _spawn(self) -> None:
        assert self.launch
        folder = self._lifetime.enter_context(scratch_folder("server"))
        env = dict(self.launch.env)
        if self._kind.plugin and self._target.server.agent:
            self.agent_folder = AgentFolder(folder / "agent", self._kind.plugin)
            self.agent_folder.install()
            env |= self.agent_folder.settings({**os.environ, **env}) | self.agent_settings
        process = self._process = ServerProcess(self.launch.command_in(folder), env, folder / LOG_FILE)
        # Each of its processes may print the line that marks a start, and all are this one.
        self._log = self._watch(folder / LOG_FILE, first_line=None)
        self._lifetime.callback(self._keep_log, self._log)
        self._lifetime.callback(process.stop)

    def _when_ready(self) -> Client:
        process = self._process
        assert self.launch and process and self._log
        client, patience = self._client(self.launch.url), self._target.server.start_timeout
        deadline = time.monotonic() + patience
        stages = StageReader(self._log)
        with waiting(f"starting {self._target.engine}") as show:
            while not client.run(client.is_healthy):
                show(stages.latest())
                if process.has_exited():
                    raise self._not_started("exited while it was starting")
                if time.monotonic() > deadline:
                    raise self._not_started(f"was not ready within {patience:g} s (target.server.start_timeout)")
                time.sleep(SECONDS_BETWEEN_POLLS)
        process.has_exited()
        return client

    def _not_started(self, how: str) -> Exception:
        assert self._process
        engine, log = self._target.engine, self.log_text() or ""
        if complaint := failures.refused_argument(log):
            return UsageError(f"{engine} refused its arguments: {complaint}\nCorrect the flag, or the recipe's target.")
        if (warm_up := crashes.after_loading(log)) is not None:
            death = crashes.cause_of_death(warm_up, self._process.exit_code())
            if death and death.is_crash:
                return self._crash("warmed the model up", death)
        reason = " | ".join(failures.causes(log)) or failures.last_line(log) or "nothing"
        return NoVerdict(f"{engine} {how}. Its log says: {reason}")

    def _client(self, url: str) -> Client:
        server = self._target.server
        environment = {**os.environ, **server.env}
        if server.api_key_env and server.api_key_env not in environment:
            raise UsageError(f"The recipe takes the API key from {server.api_key_env}, which is not set.")
        names = [server.api_key_env or "MOECHECK_API_KEY", *self._kind.key_variables(url)]
        key = next((environment[name].strip() for name in names if environment.get(name)), None)
        use_proxies = not is_on_this_machine(url)
        client = Client(self._kind.client_url(url), key, server.request_timeout, use_proxies, self.redactor)
        self._lifetime.callback(client.close)
        return client

    def _watch(self, path: Path, first_line: str | None) -> ServerLog:
        server = self._target.server
        return ServerLog(path, self._kind.log_keywords, [*server.log_has, *server.log_lacks], first_line)

    def _keep_log(self, log: ServerLog) -> None:
        self._final_log, self._log = (log.last_start(), self.redactor.portable(log.text())), None
