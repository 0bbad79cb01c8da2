"""The modules and compiled libraries that a user's kernel has loaded, wherever they lie, and whether they changed."""

import hashlib
import json
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatch
from pathlib import Path

from moecheck.config.files import PACKAGE
from moecheck.supervision.calls import KERNEL_IMPORTS

LOADED_CODE = "loaded-code.json"
MAX_HASHED = 2**24  # bytes; a larger file is known by its size, its time and samples
SAMPLES, SAMPLE_SIZE = 64, 4096
# What a compiler leaves here it builds again from the sources, so it is no loss when it is gone.
BUILD_CACHES = (".cache", ".triton", ".nv", "torchinductor_*")
INSTALL_FOLDERS = ("site-packages", "dist-packages")

_out_of_sight: set[Path] = set()


class LoadedCode:
    """Made before the kernel is imported. It is asked again and again, since a kernel may import at any call."""

    def __init__(self) -> None:
        self.checksums: dict[str, str] = {}  # by the way from the working folder
        self._seen_modules: set[str] = set()
        self._seen_files = set(_mapped_libraries())
        _out_of_sight.clear()

    def new_files(self) -> set[Path]:
        files = set(_out_of_sight)
        for name in sys.modules.keys() - self._seen_modules:
            self._seen_modules.add(name)
            file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
            if isinstance(file, str) and _is_the_kernels(Path(file), name in KERNEL_IMPORTS):
                files.add(Path(file).absolute())
        packages = {name.partition(".")[0] for name in KERNEL_IMPORTS}
        for file in set(_mapped_libraries()) - self._seen_files:
            if _is_the_kernels(file, _installed_package(file) in packages):
                files.add(file)
        files -= self._seen_files
        self._seen_files |= files
        return files

    def update(self) -> bool:
        """Whether there was anything new."""
        files = sorted(file for file in self.new_files() if file.is_file())
        for file in files:
            self.checksums.setdefault(os.path.relpath(file), file_checksum(file))
        return bool(files)


def note_out_of_sight(files: Iterable[Path]) -> None:
    """Files that this process's sys.modules does not show: a rank's, and those of an ImportScope."""
    _out_of_sight.update(files)


def encode_checksums(checksums: Mapping[str, str]) -> bytes:
    return (json.dumps(checksums, indent=1, sort_keys=True) + "\n").encode()


def changed_file(checksums: Mapping[str, str]) -> str | None:
    """The first that is no longer what it was."""
    for name, checksum in checksums.items():
        path = Path(name)
        if path.is_file():
            if file_checksum(path) != checksum:
                return name
        elif not any(fnmatch(part, cache) for part in path.parts for cache in BUILD_CACHES):
            return name
    return None


def file_checksum(path: Path) -> str:
    try:
        status = path.stat()
        if status.st_size <= MAX_HASHED:
            return hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        # Images and archives may give every file one time, hence the samples.
        hashed = hashlib.sha256(f"{status.st_size} {status.st_mtime_ns}".encode())
        with path.open("rb") as file:
            for start in range(0, status.st_size, status.st_size // SAMPLES):
                file.seek(start)
                hashed.update(file.read(SAMPLE_SIZE))
        return hashed.hexdigest()[:16]
    except OSError:
        return "unreadable"


def _is_the_kernels(file: Path, came_with_kernel: bool) -> bool:
    """Python, moecheck and the libraries that moecheck loads are known by their versions."""
    if _installed_package(file):
        return came_with_kernel
    return not (file.is_relative_to(sysconfig.get_path("stdlib")) or file.is_relative_to(PACKAGE))


def _installed_package(file: Path) -> str | None:
    pairs = zip(file.parts, file.parts[1:], strict=False)
    return next((package for folder, package in pairs if folder in INSTALL_FOLDERS), None)


def _mapped_libraries() -> Iterator[Path]:
    """Also those that ctypes or torch.ops loaded. Only Linux tells."""
    maps = Path("/proc/self/maps")
    if not maps.exists():
        return
    for line in os.fsdecode(maps.read_bytes()).splitlines():
        _, permissions, *others = line.split(maxsplit=5)
        if "x" in permissions and others[-1].startswith("/"):
            yield Path(others[-1].removesuffix(" (deleted)"))
