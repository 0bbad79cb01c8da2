"""The commented recipe that `moecheck init` writes."""

import os.path
from pathlib import Path
from textwrap import indent
from typing import Any

import yaml

from moecheck.config.files import PACKAGE, read_text
from moecheck.config.paths import split_path
from moecheck.config.server_flags import starts_a_server
from moecheck.config.target import LOCAL_ENGINE, Target, without_credentials

SCHEMA_FILE = "moecheck.schema.json"
TEMPLATES = PACKAGE / "config/templates"


def starter_recipe(target: Target, folder: Path) -> str:
    given = target.model_dump(exclude_unset=True, exclude={"trust_remote_code", "server"})
    fields = {key: _from(folder, key, value) for key, value in given.items() if value}
    if target.url:  # a recipe gets committed, and a password must not
        fields["url"] = without_credentials(target.url)
    section = yaml.safe_dump({"target": fields}, sort_keys=False, allow_unicode=True)
    comments = read_text(TEMPLATES / "recipe.yaml")
    return f"# yaml-language-server: $schema={SCHEMA_FILE}\n{section}{_server_block(target)}\n{comments}"


def _server_block(target: Target) -> str:
    if target.engine == LOCAL_ENGINE:
        return ""
    if starts_a_server(target):
        keys, template = {"args", "env"}, "started_server.yaml"
    else:
        keys, template = {"request_timeout"}, "running_server.yaml"
    block = yaml.safe_dump({"server": target.server.model_dump(include=keys)}, sort_keys=False, allow_unicode=True)
    return indent(block, "  ") + read_text(TEMPLATES / template)


def _from(folder: Path, key: str, value: Any) -> Any:
    """A flag's relative path starts from the working folder, and a recipe's from the recipe."""
    path, rest = split_path(key, value) if isinstance(value, str) else ("", "")
    if path and not Path(path).is_absolute() and Path(path).exists():
        return Path(os.path.relpath(path, folder.resolve())).as_posix() + rest
    return value
