"""Recipes as people write them, their limits, their schema and `moecheck init`."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from moecheck.config.files import SHIPPED
from moecheck.config.loading import load_recipe, parse_recipe, with_checks, with_task_flags
from moecheck.config.schema import recipe_schema
from moecheck.errors import UsageError

DOCS = Path(__file__).parents[1] / "docs"
CLEAN = """\
target: {model: org/模型, dtype: bf16}
chat_template_args: {enable_thinking: no, effort: 0.50}
golden:
  prompts:
    - prompt: |
        Сколько будет
        два и два?
      chat: yes
tasks:
  gsm8k: &small {limit: 24, allowed_drop: 1e-2}
  rouge: {<<: *small, limit: 12}
  arc_easy:
"""


@pytest.fixture
def load(tmp_path):
    def call(text, name="r.yaml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_recipe(str(tmp_path / name))

    return call


def test_a_recipe_from_windows_or_with_a_section_commented_out(load):
    clean = load(CLEAN)
    assert load("\ufeff---\r\n" + CLEAN.replace("\n", "\r\n") + "\r\nreplay:\r\n  # probes: full\r\n") == clean
    assert clean.chat_template_args == {"enable_thinking": False, "effort": 0.5}
    assert (clean.tasks["rouge"].limit, clean.tasks["rouge"].allowed_drop) == (12, 0.01)
    assert (clean.golden.prompts[0].prompt, clean.golden.prompts[0].chat) == ("Сколько будет\nдва и два?\n", True)
    assert load(CLEAN, "night (1).yaml").name == "night _1_"


@pytest.mark.parametrize("text", ["010", "1.10", "12:30", "no", "1_000", "0x1F", "2025-01-15", "1e3", "=", ".inf"])
def test_text_that_yaml_would_take_for_something_else(load, text):
    recipe = load(f"target:\n  revision: {text}\ngolden:\n  prompts:\n    - prompt: a\n      contains: {text}\n")
    assert recipe.target.revision == recipe.golden.prompts[0].contains == text


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tasks:\n  gsm8k:\n\ntasks:\n  rouge:\n", "line 4, .*'tasks' is already on line 1"),
        ("tasks:\n  gsm8k: {limit: 1, 'limit': 2}\n", "line 2, .*'limit' is already"),
        ("tasks:\n\tgsm8k:\n", "line 2, .*not tabs"),
        ("checks: [audit]\n---\nchecks: [golden]\n", "line 2, .*another document"),
        ("\ntarget:\n  modle: a\n", "line 3: target: Unknown key 'modle'. Did you mean 'model'"),
        ("target: {server: {arg: []}}", "Did you mean 'args'"),
        ("golden:\n  prompts:\n    - prompt: a\n    - id: b\n", "line 4: golden.prompts.1.prompt: is missing"),
        ("golden:\n  prompts:\n    - prompt: a\n      contains: #### 4\n", "line 4: .*no value"),
        ("name: a\nchecks: audit\n", "line 2: checks: should be a list"),
        ("tasks: {gsm8k: {limit: true}}", "tasks.gsm8k.limit: .*integer"),
        ("tasks:\n  gsm8k:\n    allowed_drop: 0,01", "line 3: tasks.gsm8k.allowed_drop: .*number"),
        ("target: {trust_remote_code: true}", "pass --trust-remote-code"),
        ("confirm_run_unsafe_code: true", "pass --confirm-run-unsafe-code"),
        ("target: {dtype: bf61}", "Did you mean 'bf16'"),
        ("name: !!python/object/apply:os.getcwd []", "line 1, is not valid YAML"),
        ("chat_template_args: {day: 2025-13-45}", "Quote it"),
        ("name: a\nreasoning_end: é".encode("cp1252"), "line 2, is not UTF-8"),
        ("name: a\n".encode("utf-16-le"), "line 1, holds a control character"),
        ("a: &a [*a]", "inside its own anchor"),
        (ALIAS_BOMB, "limit of 50,000 values"),
        (f"a: &a {'x' * 10**5}\nb: [{'*a, ' * 100}]", "limit of 50,000 values"),
        ("a: " + "[" * 10**5, "limit of 32 levels"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), "limit of 32 levels"),
        ("# a comment\n" * 10**5, "limit of 1,000,000 characters"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_read_is_named(load, text, message):
    with pytest.raises(UsageError, match=f"r.yaml.*{message}"):
        load(text)


@given(st.integers(0, len(CLEAN)), st.integers(0, 12), st.text("\n\t :-[]{}&*!|>'\"#?<,.0a", max_size=4))
def test_any_slip_gives_a_recipe_or_a_message(tmp_path_factory, at, cut, inserted):
    path = tmp_path_factory.getbasetemp() / "slip.yaml"
    path.write_text(CLEAN[:at] + inserted + CLEAN[at + cut :], encoding="utf-8")
    try:
        assert load_recipe(str(path)).checks
    except UsageError as error:
        assert "slip.yaml" in str(error)


def test_a_message_does_not_repeat_a_secret(load):
    for text in ("target: {server: {env: [KEY=s3cret]}}", "target:\n  server: {env: {KEY: 's3cret}}"):
        with pytest.raises(UsageError) as refusal:
            load(text)
        assert "s3cret" not in str(refusal.value)


def test_paths_start_from_the_recipe(load, tmp_path):
    for name in ("weights", "lookup", "drafts"):
        (tmp_path / name).mkdir()
    for name in ("kernel.py", "server.log", "quiz.yaml"):
        (tmp_path / name).touch()
    (tmp_path / "prompts.csv").write_text("prompt\nFrom the file\n")
    recipe = load("""
        target: {model: weights, backend: "kernel.py:forward", speculative: drafts, server_log: server.log}
        matrix: {backend: [eager, "kernel.py:other"]}
        golden: {prompts: [{prompt: Inline}], prompt_file: prompts.csv}
        tasks: {gsm8k: {data: data}, rouge: {data: builtin}, quiz.yaml: {limit: 3}}
    """)
    target = recipe.target
    paths = [target.model, target.backend, target.speculative, target.server_log, recipe.tasks["gsm8k"].data]
    assert paths == [str(tmp_path / name) for name in ("weights", "kernel.py:forward", "drafts", "server.log", "data")]
    assert recipe.matrix.backend == ["eager", f"{tmp_path}/kernel.py:other"]
    assert [prompt.prompt for prompt in recipe.golden.prompts] == ["Inline", "From the file"]
    assert recipe.tasks["rouge"].data == "builtin"

    only = with_checks(recipe, "quiz.yaml")
    quiz = with_task_flags(only, only.checks, None, ["quiz.yaml=q.jsonl"]).tasks[str(tmp_path / "quiz.yaml")]
    assert (quiz.limit, quiz.data) == (3, "q.jsonl")
    elsewhere = load("target: {model: org/model, speculative: lookup}").target
    assert (elsewhere.model, elsewhere.speculative) == ("org/model", "lookup")


def test_fields_from_python(load):
    fields = {"name": "r", "golden": {"max_tokens": 3}, "tasks": {"gsm8k": None}}
    assert parse_recipe(fields) == load(json.dumps(fields))
    with pytest.raises(UsageError, match="golden: Unknown key 'max_token'. Did you mean 'max_tokens'"):
        parse_recipe({"golden": {"max_token": 3}})


def test_the_committed_schema_is_current(moecheck):
    committed = json.loads((DOCS / "recipe.schema.json").read_text())
    assert moecheck("schema").json == committed, "Run: moecheck schema > docs/recipe.schema.json"


def test_the_schema_takes_the_shipped_and_documented_recipes_and_no_misspelt_key(load):
    jsonschema.Draft202012Validator.check_schema(recipe_schema())
    validator = jsonschema.Draft202012Validator(recipe_schema())
    documented = re.findall(r"```yaml\n(.*?)```", (DOCS / "recipes.md").read_text(encoding="utf-8"), re.DOTALL)
    for text in [*documented, "tasks: {gsm8k: }", *(path.read_text() for path in SHIPPED.glob("recipes/*.yaml"))]:
        validator.validate(yaml.safe_load(text))
        load(text)
    assert not validator.is_valid({"tasks": {"gsm8k": {"limits": 3}}})


def test_init_writes_a_recipe_whose_examples_are_valid_too(moecheck, load, tmp_path):
    (tmp_path / "my: model").mkdir()
    assert (
        moecheck("init", "ci/r.yaml", "--model", "my: model", "--quant", "fp8", "--url", "http://me:pw@h:1").code == 0
    )
    text = (tmp_path / "ci/r.yaml").read_text()
    recipe = load_recipe("ci/r.yaml")
    assert Path(recipe.target.model).resolve() == tmp_path / "my: model"
    assert (recipe.target.quant, recipe.target.url) == ("fp8", "http://h:1")
    assert recipe.tasks == load_recipe("quick").tasks
    schema = json.loads((tmp_path / "ci" / text.partition("\n")[0].rpartition("$schema=")[2]).read_text())
    uncommented = re.sub(r"# (?=(golden|chat_template_args|reasoning_end|allowed_drop|  prompts):|    - )", "", text)
    jsonschema.validate(yaml.safe_load(uncommented), schema)
    assert load(uncommented).golden.prompts[0].contains == "Lima"


def test_init_replaces_a_file_only_by_force(moecheck, tmp_path):
    (tmp_path / "moecheck.yaml").write_text("mine")
    assert moecheck("init").code == moecheck("init", "org/model").code == 2
    assert (tmp_path / "moecheck.yaml").read_text() == "mine"
    assert moecheck("init", "--force").code == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["moecheck.schema.json", "moecheck.yaml"]


@pytest.mark.slow
def test_the_commands_that_init_prints_work_from_another_folder(moecheck, model, tmp_path, monkeypatch):
    (tmp_path / "weights").symlink_to(model())
    assert moecheck("init", "--model", "weights").code == 0
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    flags = ["../moecheck.yaml", "--only", "golden,rouge", "--limit", "2"]
    assert moecheck("record", *flags, "--allow-garbled").code == 0
    assert moecheck("run", *flags).code == 0
