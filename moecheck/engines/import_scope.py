"""A user's modules before installed ones of the same name, for the user's code alone.

Their folder cannot simply go first on sys.path: transformers imports `kernels`, and lm-eval `evaluate`.
reproduce.py gets a copy of this file, so it imports only the standard library.
"""

import importlib
import importlib.metadata
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

# The kernel shares these with its caller, and a process cannot hold two of them.
SHARED = {"__main__", "moecheck", "numpy", "torch", "transformers", "triton", *sys.stdlib_module_names}
HUB_KERNELS = "kernels"


class ImportScope:
    def __init__(self, folders: Mapping[str, Path]) -> None:
        """`folders` says where each of these top-level modules is to be found while the scope is active."""
        self._folders = folders
        self.modules: dict[str, ModuleType] = {}  # those imported from there, while it is not active

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._folders:
            return None
        spec = PathFinder.find_spec(name, [str(self._folders[name])])
        if spec and not spec.origin:  # a namespace package would look along sys.path again
            spec.submodule_search_locations = [str(self._folders[name] / name)]
        return spec

    @contextmanager
    def active(self) -> Iterator[None]:
        if not self._folders or self in sys.meta_path:
            yield
            return
        others = self._swap(self.modules)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            self.modules = self._swap(others)

    def _swap(self, modules: Mapping[str, ModuleType]) -> dict[str, ModuleType]:
        names = [name for name in list(sys.modules) if name.partition(".")[0] in self._folders]
        removed = {name: sys.modules.pop(name) for name in names}
        sys.modules.update(modules)
        return removed


def own_modules(place: str) -> dict[str, Path]:
    """The folder of each top-level module that comes first for a kernel in this file or module."""
    found = _modules_in(_start_of(place))
    if package := package_of(place):
        found.setdefault(package.name, package.parent)
    return found


def package_of(place: str) -> Path | None:
    """The folder of the user's top-level package that holds this file or module."""
    if not place.endswith(".py"):
        folder = Path.cwd() / place.partition(".")[0]
        file = local_file(place)
        return folder if file and file.is_relative_to(folder) else None  # it need have no __init__.py
    package = None
    for folder in Path(place).resolve().parents:
        if not (folder / "__init__.py").is_file():
            break
        package = folder
    return package


def local_file(module: str) -> Path | None:
    """The module's source under the working folder."""
    stem = Path.cwd().joinpath(*module.split("."))
    candidates = (stem / "__init__.py", Path(f"{stem}.py"))
    return next(filter(os.path.isfile, candidates), None)  # Path's own raises on a long name


def scope_for(place: str) -> ImportScope:
    """Also appends the kernel's folders to sys.path, which is enough for a name that nothing else has."""
    importlib.invalidate_caches()
    own = own_modules(place)
    folders = dict.fromkeys([_start_of(place), *own.values()])
    sys.path += [str(folder) for folder in folders if str(folder) not in sys.path]
    clashing = [(name, folder) for name, folder in own.items() if name not in SHARED and is_taken(name, folder)]
    return _one_scope(frozenset(clashing))


def is_taken(name: str, folder: Path) -> bool:
    """Whether `import name` gives another module than the one in this folder."""
    own = PathFinder.find_spec(name, [str(folder)])
    usual = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)
    if own is None or usual is None:
        return False
    if own.origin and usual.origin:
        return Path(own.origin).resolve() != Path(usual.origin).resolve()
    if own.origin or usual.origin:
        return True
    first = next(iter(usual.submodule_search_locations or []), "")
    return Path(first).resolve() != (folder / name).resolve()


def hub_kernels_scope() -> ImportScope:
    """Gives transformers the installed `kernels`, even where a user's is first on sys.path or already imported."""
    try:
        folder = Path(str(importlib.metadata.distribution(HUB_KERNELS).locate_file("")))
    except importlib.metadata.PackageNotFoundError:
        return ImportScope({})
    if not is_taken(HUB_KERNELS, folder):
        return ImportScope({})
    return _one_scope(frozenset([(HUB_KERNELS, folder)]))


def import_hub_kernels() -> None:
    with hub_kernels_scope().active():
        importlib.import_module("transformers.integrations.hub_kernels")


@cache
def _one_scope(folders: frozenset[tuple[str, Path]]) -> ImportScope:
    """A module that registers operators must not be imported twice in one process."""
    return ImportScope(dict(folders))


def _start_of(place: str) -> Path:
    """What Python itself would put first on sys.path."""
    return Path(place).resolve().parent if place.endswith(".py") else Path.cwd()


def _modules_in(folder: Path) -> dict[str, Path]:
    return {module.name: folder for module in pkgutil.iter_modules([str(folder)])}
