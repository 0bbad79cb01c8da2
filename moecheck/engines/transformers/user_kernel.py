"""Importing a user's kernel, and telling a library that is missing from a kernel that is broken."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from moecheck.engines.given_kernels import PLACE, given_kernel, module_of
from moecheck.engines.import_scope import SHARED, ImportScope, is_taken, local_file, scope_for
from moecheck.engines.transformers.layers import Kernel
from moecheck.errors import NoVerdict, UsageError, describe, unknown_name
from moecheck.store.loaded_code import INSTALL_FOLDERS, note_out_of_sight
from moecheck.supervision.calls import kernel_call, noting_imports

# As the dynamic loaders of Linux and macOS put it, and torch.ops.load_library.
NO_SHARED_LIBRARY = re.compile(r"cannot open shared object file|^dlopen\(|Could not load this library")


@dataclass(frozen=True)
class UserKernel:
    function: Kernel
    file: str | None  # as a verdict names it
    scope: ImportScope


def lacks_library(error: BaseException) -> bool:
    return isinstance(error, ImportError) or (isinstance(error, OSError) and bool(NO_SHARED_LIBRARY.search(str(error))))


def not_installed(name: str, error: BaseException) -> NoVerdict:
    return NoVerdict(f"Backend '{name}' cannot run here ({error}). {_remedy(error)}, or choose another backend.")


def import_kernel(name: str) -> UserKernel:
    place, _, function = name.rpartition(":")
    if place == PLACE:
        return _given(function)
    scope = scope_for(place)
    try:
        with running_in(scope), kernel_call():
            module = _import_file(Path(place)) if place.endswith(".py") else _import_module(place)
            kernel = getattr(module, function, None)
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ImportError) and "attempted relative import" in str(error):
            raise UsageError(f"{place} has a relative import. Name it as package.module:{function}.") from error
        if lacks_library(error):
            raise not_installed(name, error) from error
        raise UsageError(f"Importing {place} failed ({describe(error)}). Fix it and run again.") from error
    if not callable(kernel):
        functions = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise unknown_name(f"function in {_portable_file(module) or place}:", function, functions)
    return UserKernel(kernel, _portable_file(module), scope)


@contextmanager
def running_in(scope: ImportScope) -> Iterator[None]:
    """Around all of a user's code, since it may import at any call."""
    count = len(scope.modules)
    try:
        with scope.active(), noting_imports():  # inside, since the scope reorders sys.modules
            yield
    finally:
        if len(scope.modules) != count:
            note_out_of_sight(Path(file) for file in map(_file_of, scope.modules.values()) if file)


def _given(function: str) -> UserKernel:
    if (kernel := given_kernel()) is None:
        raise UsageError(
            f"The kernel {function} exists only in the process that passed it, and ranks are other processes. "
            "Give a function at the top of a module that an import from the working folder finds."
        )
    return UserKernel(kernel, _portable_file(module_of(kernel)), ImportScope({}))


def _import_module(name: str) -> ModuleType:
    package = name.partition(".")[0]
    if package in SHARED and local_file(name) and is_taken(package, Path.cwd()):
        raise UsageError(
            f"The working folder has its own '{package}', and moecheck already runs on another. "
            "Rename it, or set PYTHONPATH=. so that both use this one."
        )
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"moecheck_kernel_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UsageError(f"The kernel file {path} does not exist. Check the path in --backend.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # From source, never from cached bytecode: an edit within the same second and of the same size would not show.
    exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    return module


def _remedy(error: BaseException) -> str:
    if not isinstance(error, ImportError) or not error.name:
        return "Install what it asks for"
    package = error.name.partition(".")[0]
    if package != error.name and (file := _portable_file(sys.modules.get(package))):
        return f"'{package}' is {file} here. Start in the folder that holds the right one, or install that"
    return f"Install '{package}'"


def _file_of(module: ModuleType | None) -> str | None:
    return getattr(module, "__dict__", {}).get("__file__")


def _portable_file(module: ModuleType | None) -> str | None:
    """From the working folder, or else without the folders above its package: a snapshot holds no absolute path."""
    if module is None or not (file := _file_of(module)):
        return None
    path = Path(file).resolve()
    installed = [index for index, part in enumerate(path.parts) if part in INSTALL_FOLDERS]
    if installed:
        return Path("...", *path.parts[installed[-1] :]).as_posix()
    if path.is_relative_to(Path.cwd()):
        return path.relative_to(Path.cwd()).as_posix()
    depth = len(module.__name__.split(".")) + (path.name == "__init__.py")
    return Path("...", *path.parts[1:][-depth:]).as_posix()
