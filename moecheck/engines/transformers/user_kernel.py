"""Importing a user's kernel, and telling a library that is missing from a kernel that is broken."""

import importlib
import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType

from moecheck.engines.given_kernels import PLACE, given_kernel
from moecheck.engines.transformers.layers import Kernel
from moecheck.errors import NoVerdict, UsageError, describe, unknown_name
from moecheck.supervision.calls import kernel_call

# As the dynamic loaders of Linux and macOS put it, and torch.ops.load_library.
NO_SHARED_LIBRARY = re.compile(r"cannot open shared object file|^dlopen\(|Could not load this library")


def lacks_library(error: BaseException) -> bool:
    return isinstance(error, ImportError) or (isinstance(error, OSError) and bool(NO_SHARED_LIBRARY.search(str(error))))


def not_installed(name: str, error: BaseException) -> NoVerdict:
    module = error.name if isinstance(error, ImportError) else None
    remedy = f"Install '{module.partition('.')[0]}'" if module else "Install what it asks for"
    return NoVerdict(f"Backend '{name}' cannot run here ({error}). {remedy}, or choose another backend.")


def import_kernel(name: str) -> Kernel:
    place, _, function = name.rpartition(":")
    if place == PLACE:
        if (given := given_kernel()) is None:
            raise UsageError(
                f"The kernel {function} exists only in the process that passed it, and ranks are other processes. "
                "Give a function at the top of a module."
            )
        return given
    try:
        with kernel_call():
            module = _import_file(Path(place)) if place.endswith(".py") else _import_module(place)
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        if lacks_library(error):
            raise not_installed(name, error) from error
        raise UsageError(f"Importing {place} failed ({describe(error)}). Fix it and run again.") from error
    kernel = getattr(module, function, None)
    if not callable(kernel):
        functions = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise unknown_name(f"function in {place}:", function, functions)
    return kernel


def _import_module(name: str) -> ModuleType:
    sys.path.append(str(Path.cwd()))  # as under `python -m`, which a console script is not
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"moecheck_kernel_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UsageError(f"The kernel file {path} does not exist. Check the path in --backend.")
    sys.path.append(str(path.resolve().parent))  # for its neighbours
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # From source, never from cached bytecode: an edit within the same second and of the same size would not show.
    exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    return module
