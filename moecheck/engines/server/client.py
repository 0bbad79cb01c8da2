"""HTTP to one server: time-outs, bounded retries, and requests that can be abandoned."""

import json
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import cache
from ssl import SSLContext
from typing import Any, TypeVar

import anyio
import httpx
from anyio.from_thread import start_blocking_portal
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from moecheck.config.target import without_credentials
from moecheck.engines.server.redaction import Redactor, without_key
from moecheck.errors import NonFiniteReply, NoVerdict, UsageError, describe

Result = TypeVar("Result")

ATTEMPTS = 4
BUSY = (429, 503)
REJECTED = (400, 405, 415, 422, 501)
MAX_REPLY_BYTES = 256 * 2**20
MAX_SHOWN = 400


class Busy(Exception):
    pass


class Overloaded(NoVerdict):
    """The server was too slow or too busy, and might answer fewer requests at a time."""


class Missing(UsageError):
    """404."""


class HttpError(NoVerdict):
    """A status that has no class of its own."""


class Rejected(HttpError):
    """The server does not take this request, and might take another."""


class NotJson(NoVerdict):
    pass


class Client:
    """Requests run in a thread's event loop, where one that is no longer wanted can be cancelled."""

    def __init__(self, url: str, api_key: str | None, timeout: float, use_proxies: bool, redactor: Redactor) -> None:
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise UsageError("The API key holds a line break or a character outside ASCII. Set it again.")
        self.url, self._timeout = without_credentials(url), timeout
        self._api_key, self._redactor = api_key or "", redactor
        self._lifetime = ExitStack()
        self._waiting: set[anyio.CancelScope] = set()
        self._portal = self._lifetime.enter_context(start_blocking_portal())
        self._lifetime.callback(self._portal.call, self._portal.stop, True)  # or it would wait for its requests
        http = httpx.AsyncClient(
            base_url=url.rstrip("/").removesuffix("/v1"),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=None,
            limits=httpx.Limits(max_connections=None),
            trust_env=use_proxies,
            verify=_tls_context(use_proxies),
        )
        self._http = self._lifetime.enter_context(self._portal.wrap_async_context_manager(http))

    def submit(self, work: Callable[..., Awaitable[Result]], *arguments: Any) -> Future[Result]:
        return self._portal.start_task_soon(work, *arguments)

    def run(self, work: Callable[..., Awaitable[Result]], *arguments: Any) -> Result:
        future = self.submit(work, *arguments)
        try:
            return future.result()
        finally:
            future.cancel()

    def close(self) -> None:
        self._lifetime.close()

    async def is_healthy(self) -> bool:
        try:
            return (await self._http.get("/health", timeout=30)).status_code == 200
        except httpx.HTTPError:
            return False

    async def json(self, path: str, body: dict[str, Any] | None = None) -> Any:
        content = await self.fetch(path, body)
        try:
            return json.loads(content)
        except (ValueError, RecursionError) as error:
            raise NotJson(f"The server's reply to {path} is cut off, or is not JSON.") from error

    async def fetch(self, path: str, body: dict[str, Any] | None = None) -> bytes:
        """A GET, or a POST of `body`. The time-out covers every attempt together."""
        try:
            with self._timed():
                return await self._attempt(path, body)
        except TimeoutError as error:
            way_out = "If it is only slow, raise target.server.request_timeout."
            raise Overloaded(f"The server did not answer {path} within {self._timeout:g} s. {way_out}") from error
        except (httpx.HTTPError, Busy) as error:
            kind = Overloaded if isinstance(error, Busy) else NoVerdict
            raise kind(f"The server at {self.url} failed on {path} ({describe(error)}).") from error

    @contextmanager
    def _timed(self) -> Iterator[None]:
        """Each reply restarts the others' time-outs, since they may have been queued behind it."""
        with anyio.fail_after(self._timeout) as scope:
            self._waiting.add(scope)
            try:
                yield
            finally:
                self._waiting.remove(scope)
        for other in self._waiting:
            other.deadline = anyio.current_time() + self._timeout

    @retry(
        retry=retry_if_exception_type((httpx.TransportError, Busy)),
        stop=stop_after_attempt(ATTEMPTS),
        wait=wait_exponential(multiplier=0.25, exp_base=3),
        reraise=True,
    )
    async def _attempt(self, path: str, body: dict[str, Any] | None) -> bytes:
        content = bytearray()
        async with self._http.stream("GET" if body is None else "POST", path, json=body) as response:
            async for chunk in response.aiter_bytes():
                content += chunk
                if len(content) > MAX_REPLY_BYTES:
                    raise NoVerdict(f"The server's reply to {path} is over {MAX_REPLY_BYTES >> 20} MiB.")
        # Here, before anything can cut a secret in two.
        reply = without_key(bytes(content), self._api_key)
        if response.status_code != 200:
            raise _refusal(path, response.status_code, self._redactor.without_secrets(reply.decode(errors="replace")))
        return reply


@cache
def _tls_context(trust_env: bool) -> SSLContext:
    """httpx's own, which takes a tenth of a second to load."""
    return httpx.create_ssl_context(trust_env=trust_env)


def _refusal(path: str, status: int, body: str) -> Exception:
    text = body[:MAX_SHOWN]
    if status in BUSY:
        return Busy(f"{status} {text}")
    if status in (401, 403):
        return UsageError(f"The server refused {path} ({status}). Put its API key in MOECHECK_API_KEY.")
    if status == 404:
        return Missing(f"The server has no {path} (404: {text}). Check --engine and --url.")
    if "not JSON compliant" in body:  # Python names the value only from 3.12
        return NonFiniteReply("The server's logprobs were NaN, and it could not send them.")
    kind = Rejected if status in REJECTED else HttpError
    return kind(f"The server answered {path} with {status}: {text}")
