"""The TARGET flags, declared once for every command that runs a model."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from moecheck.cli import options as o


def _target(
    *,
    model: o.Model = None,
    revision: o.Revision = None,
    backend: o.Backend = None,
    quant: o.Quant = None,
    dtype: o.Dtype = None,
    device: o.Device = None,
    engine: o.EngineName = None,
    url: o.Url = None,
    server_log: o.ServerLog = None,
    server_args: o.ServerArgs = None,
    server_env: o.ServerEnv = None,
    tp: o.Tp = None,
    ep: o.Ep = None,
    speculative: o.Speculative = None,
    inject: o.Inject = None,
    no_delegate: o.NoDelegate = False,
    trust_remote_code: o.TrustRemoteCode = False,
) -> None: ...


def with_target_flags(command: Callable[..., int]) -> Callable[..., int]:
    """typer reads a command's signature, so the flags are added to that. `recipe_of` reads their values."""
    flags, own = inspect.signature(_target).parameters, inspect.signature(command)

    @wraps(command)
    def wrapper(**arguments: Any) -> int:
        return command(**{name: value for name, value in arguments.items() if name not in flags})

    wrapper.__signature__ = own.replace(parameters=[*own.parameters.values(), *flags.values()])  # type: ignore[attr-defined]
    wrapper.__annotations__ = command.__annotations__ | _target.__annotations__
    return wrapper
