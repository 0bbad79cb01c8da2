"""Every flag that a message advises exists on each command that can print it, and every example is a valid call."""

import ast
import shlex
from importlib.metadata import version

import pytest
from hints import COMMANDS, FLAGS, flags_in, missing

from moecheck.cli.examples import EXAMPLES, FIRST_STEPS
from moecheck.config.files import PACKAGE

WITH_TARGET = {"run", "record", "audit", "trace", "selftest", "nightly"}
MEASURING = WITH_TARGET | {"compare"}
WITH_TASKS = {"run", "record", "nightly", "compare"}
# By the start of a module's path, the commands that can print its messages. The longest match counts, and a module
# that is not listed can be reached from any command. A message about a flag's value needs that flag to have been given.
PRINTED_BY = {
    "architectures/models/": {"audit", "trace"},
    "auditor/faults/": WITH_TARGET,
    "checks/comparability.py": {"run", "diff"},
    "checks/ran.py": WITH_TARGET,
    "checks/speculation.py": WITH_TARGET,
    "checks/tasks/sample_snapshots.py": {"diff"},
    "checks/tasks/unsafe.py": WITH_TASKS,
    "cli/options.py": {"run"},
    "cli/backends.py": WITH_TARGET,
    "config/cells.py": WITH_TARGET - {"nightly"},
    "config/loading.py": WITH_TASKS,
    "config/matrix.py": {"nightly"},
    "config/server_flags.py": MEASURING | {"init"},
    "engines/": WITH_TARGET,
    "engines/model_files.py": MEASURING | {"scan"},
    "engines/server/agent/tracing.py": {"trace"},
    "engines/server/llamacpp.py": MEASURING,
    "engines/server/process.py": MEASURING,
    "engines/transformers/devices.py": MEASURING,
    "engines/transformers/memory.py": MEASURING,
    "engines/transformers/mistral.py": MEASURING,
    "engines/transformers/source.py": MEASURING,
    "engines/transformers/engine.py": {"audit"},
    "formats/cutting.py": {"audit", "trace"},
    "formats/seeded.py": {"audit", "trace"},
    "nightly/": {"nightly"},
    "pipeline/accepting/": {"accept"},
    "pipeline/comparing.py": {"compare"},
    "pipeline/diffing.py": {"diff"},
    "pipeline/gate.py": {"run"},
    "pipeline/planning.py": WITH_TASKS | {"selftest"},
    "pipeline/recording.py": {"record"},
    "pipeline/resuming.py": {"run"},
    "pipeline/seeding.py": {"audit", "trace"},
    "pipeline/selftest.py": {"selftest"},
    **{f"cli/{name}.py": {name} for name in COMMANDS if name != "backends"},
}
OF_OTHER_PROGRAMS = {
    "--enforce-eager",
    "--log_samples",
    "--config",
    "--set",
    "--head",
    "--max-model-len",
    "--gpu-memory-utilization",
    "--mem-fraction-static",
}


def messages(path):
    """A module's texts that name a flag. Docstrings are none, nor is a lone flag, which is some program's argument."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    pieces = {part for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in set(ast.walk(tree)) - docstrings - pieces:
        parts = node.values if isinstance(node, ast.JoinedStr) else [node]
        text = "".join(part.value if isinstance(getattr(part, "value", None), str) else "X" for part in parts)
        if isinstance(node, ast.Constant | ast.JoinedStr) and " " in text and flags_in(text):
            yield text


def test_every_advised_flag_is_on_its_command():
    texts, wrong = 0, []
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "cli/examples.py"}:
        name = path.relative_to(PACKAGE).as_posix()
        commands = PRINTED_BY.get(max(filter(name.startswith, PRINTED_BY), key=len, default=""), COMMANDS)
        for text in messages(path):
            texts += 1
            wrong += [(name, *pair, text) for pair in missing(text, commands) if pair[1] not in OF_OTHER_PROGRAMS]
    assert texts > 100 and not wrong


def test_a_flag_on_the_wrong_command_is_found():
    assert missing("--keep-going runs the rest.", ["run", "audit"]) == {("audit", "--keep-going")}
    assert missing("Use `moecheck scan --layers`, or --force.", ["record"]) == {("scan", "--layers")}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_help_has_examples_that_parse(moecheck, name):
    shown = moecheck(name, "--help").out
    for example in EXAMPLES[name]:
        assert f"moecheck {name} {example}\n" in shown
        COMMANDS[name].make_context(name, shlex.split(example.partition(">")[0]))


def test_the_first_steps_and_the_version(moecheck):
    assert all(step in moecheck("--help").out and not missing(step, FLAGS) for step in FIRST_STEPS)
    result = moecheck("--version")
    assert (result.code, result.out) == (0, f"moecheck {version('moecheck')}\n")


def test_the_steps_after_init_record_on_another_backend_and_catch_the_kernel(moecheck, model, kernel, tmp_path):
    printed = moecheck("init", "--model", model(), "--backend", kernel("expert_5_dead")).out
    steps = [shlex.split(line, comments=True)[1:] for line in printed.splitlines()[1:]]
    assert [step[0] for step in steps] == ["audit", "record", "run"]
    short = ["--only", "replay", "--allow-garbled"]
    assert [moecheck(*steps[0]).code, moecheck(*steps[1], *short).code, moecheck(*steps[2], *short).code] == [1, 0, 1]
