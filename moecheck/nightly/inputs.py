"""The files of this machine that a cell reads."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from moecheck.config.paths import SERVING_PATHS, TASK_FILE_ENDINGS, split_path
from moecheck.config.recipe import Recipe
from moecheck.engines.import_scope import package_of
from moecheck.nightly.cells import Cell
from moecheck.pipeline.fingerprint import checksums, fingerprint
from moecheck.store.snapshot import digest


def with_paths(recipe: Recipe, change: Callable[[str], str]) -> Recipe:
    """Applies `change` to every value that may be a path."""

    def changed(key: str, value: str | None) -> str | None:
        path, rest = split_path(key, value or "")
        return change(path) + rest if path else value

    def check(name: str) -> str:
        return change(name) if name.endswith(TASK_FILE_ENDINGS) else name

    target = recipe.target
    server = target.server.model_copy(update={"tokenizer": changed("tokenizer", target.server.tokenizer)})
    fields = {key: changed(key, getattr(target, key)) for key in ("model", "backend", "speculative")}
    tasks = {
        check(name): task.model_copy(update={"data": task.data and change(task.data)})
        for name, task in recipe.tasks.items()
    }
    target = target.model_copy(update={**fields, "server": server})
    files = {key: change(path) for key in SERVING_PATHS if (path := getattr(recipe.serving, key))}
    serving = recipe.serving.model_copy(update=files)
    checks = list(map(check, recipe.checks))
    return recipe.model_copy(update={"target": target, "checks": checks, "tasks": tasks, "serving": serving})


def inputs_of(cell: Cell) -> list[Path]:
    named = list(cell.files)

    def note(value: str) -> str:
        named.append(value)
        return value

    with_paths(cell.recipe, note)
    if ":" in (backend := cell.recipe.target.backend or ""):  # it may be a module in the working directory
        package = backend.partition(":")[0].partition(".")[0]
        named += [f"{package}.py", f"{package}/__init__.py"] if package.isidentifier() else []
        named += [str(folder)] if (folder := package_of(backend.rpartition(":")[0])) else []
    paths = [path.parent if path.name == "__init__.py" else path for path in map(Path, named) if path.exists()]
    code = [path for path in paths if path.suffix in (".py", *TASK_FILE_ENDINGS)]
    return sorted({*paths, *(neighbour for path in code for neighbour in path.parent.glob("*.py"))})


def files_in(path: Path) -> list[Path]:
    found: Iterable[Path] = path.rglob("*") if path.is_dir() else [path]
    return sorted(file for file in found if file.is_file() and not {"__pycache__", ".git"} & set(file.parts))


def night_fingerprint(cells: Sequence[Cell]) -> str:
    """A run's, over every cell, with the recipes and all that they read."""
    inputs = {path for cell in cells for path in inputs_of(cell)}
    files = checksums(file for path in inputs for file in files_in(path))
    recipes = [cell.recipe.model_dump() for cell in cells]
    return digest([fingerprint([cell.recipe.target for cell in cells]), recipes, files])
