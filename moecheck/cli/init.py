import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moecheck.cli import options as o
from moecheck.cli.target_flags import with_target_flags
from moecheck.errors import UsageError

if TYPE_CHECKING:
    from moecheck.config.target import Target

# By engine that the audit reaches, a backend that is not the one under test.
TRUSTED_BACKENDS = {"transformers": "reference", "vllm": "auto", "sglang": "auto"}


@with_target_flags
def init(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="The recipe to write.")] = Path("moecheck.yaml"),
    force: Annotated[bool, typer.Option("--force", help="Replace the file that is there.")] = False,
) -> int:
    """Write a commented recipe for your model, and its schema."""
    from moecheck.config.schema import schema_text
    from moecheck.config.starter import SCHEMA_FILE, starter_recipe
    from moecheck.reports.text import inert
    from moecheck.store.atomic import locked, write_atomically

    if file.suffix.lower() not in (".yaml", ".yml") or file.is_dir():
        raise UsageError(f"The recipe's file should end in .yaml, unlike {file}. The model goes after --model.")
    target, secrets = _without_secrets(o.recipe_of(context).target)
    recipe = starter_recipe(target, file.parent)
    with locked(file.parent):
        if file.exists() and not force:
            raise UsageError(f"{file} exists. Name another file, or replace it with --force.")
        write_atomically(file.with_name(SCHEMA_FILE), schema_text().encode())
        write_atomically(file, recipe.encode())
    name = inert(shlex.quote(str(file)))
    print(f"Wrote {name}, and {SCHEMA_FILE} beside it for your editor. Next:")
    arguments = f"{name} --trust-remote-code" if target.trust_remote_code else name
    steps = _next_steps(target, arguments)
    for command, reason in steps.items():
        print(f"  {command:<{max(map(len, steps))}}  # {reason}")
    if secrets:
        print(f"A recipe gets committed, so it leaves out {inert(', '.join(secrets))}. Give that with each command.")
    if target.inject:
        print("Remove `inject` from the recipe before you record: a baseline must be healthy.")
    return 0


def _without_secrets(target: "Target") -> tuple["Target", list[str]]:
    """And the server's flags and variables that were taken out."""
    from moecheck.engines.server.redaction import masked_args, masked_value

    flags: list[list[str]] = []  # each with its values
    for word in target.server.args:
        if word.startswith("-") or not flags:
            flags.append([])
        flags[-1].append(word)
    secret_flags = [words for words in flags if masked_args(words) != words]
    secret_names = [name for name, value in target.server.env.items() if masked_value(name, value) != value]
    args = [word for words in flags if words not in secret_flags for word in words]
    env = {name: value for name, value in target.server.env.items() if name not in secret_names}
    server = target.server.model_copy(update={"args": args, "env": env})
    left_out = [masked_args(words)[0].partition("=")[0] for words in secret_flags] + secret_names
    return target.model_copy(update={"server": server}), left_out


def _next_steps(target: "Target", arguments: str) -> dict[str, str]:
    """Commands, and when to run each. A baseline from the kernel under test would only compare it with itself."""
    audit, record, run = (f"moecheck {name} {arguments}" for name in ("audit", "record", "run"))
    trusted = None if target.url else TRUSTED_BACKENDS.get(target.engine)
    if target.backend in (None, trusted):
        return {record: "once, as you trust it", run: "after each change; --backend names the kernel to check"}
    if not trusted:
        return {
            f"{record} --backend TRUSTED": "once, while the server runs one that you trust",
            run: "after each change",
        }
    return {
        audit: "checks the kernel now, with no baseline",
        f"{record} --backend {trusted}": "once, on another backend than the one under test",
        run: "after each change",
    }
