"""The recipe `release` on lm-eval's own definitions, with model-written rows in the hub's place. And its keys."""

import re
import sys
import tomllib
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
from test_bad_input import refused
from test_task_files import ITEMS, VOTE, by_repeat, scripted, task_file  # noqa: F401 (fixtures)

from moecheck.checks.registry import read_snapshot
from moecheck.checks.tasks import definition, names
from moecheck.checks.tasks.packages import EXTRAS
from moecheck.config.files import PACKAGE
from moecheck.config.loading import load_recipe
from moecheck.engines import ENGINES
from moecheck.engines.protocol import Generation

# ruff: noqa: F811

SAMPLING = {"temperature": 0.6}
COUNT = 14
SUBJECTS = (
    "biology,business,chemistry,computer science,economics,engineering,health,history,law,math,other,philosophy,"
    "physics,psychology"
)
CHOICE = {"options": ["odd", "even"], "answer": "B", "cot_content": "A: Let's think step by step. The answer is (B)."}
OPTIONS = {"Correct Answer": "even", **{f"Incorrect Answer {n}": f"odd {n}" for n in (1, 2, 3)}}
NO_COMMA = {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{"language": None}]}
# By task: its splits, the fields of item n, and a right reply to a prompt.
TASKS = {
    "gsm8k": (
        ["train", "test"],
        lambda n: [{"question": f"What is {n} + 7 - {n}?", "answer": "It cancels.\n#### 7"}],
        lambda prompt: "That makes 7",
    ),
    "mmlu_pro": (
        ["validation", "test"],
        lambda n: [{"question": f"What is {2 * n}?", "category": each, **CHOICE} for each in SUBJECTS.split(",")],
        lambda prompt: "So the answer is (B).",
    ),
    "gpqa_diamond_cot_zeroshot": (
        ["train"],
        lambda n: [{"Question": f"What is {2 * n}?", **OPTIONS}],
        lambda prompt: "It must be " + re.search(r"(\([A-D]\)) even", prompt)[1],
    ),
    "aime25": (
        ["test"],
        lambda n: [{"problem": f"Find {n} + 70 - {n}.", "answer": "70"}],
        lambda prompt: r"That is \boxed{70}." if r"within \boxed{}" in prompt else "That is 70.",
    ),
    "ifeval": (
        ["train"],
        lambda n: [{"key": n, "prompt": f"Describe {n} with no comma.", **NO_COMMA}],
        lambda prompt: "It is a number.",
    ),
    "longbench_passage_retrieval_en": (
        ["test"],
        lambda n: [
            {"context": "Paragraph 1: Cats. Paragraph 2: Dogs.", "question": f"{n} dogs", "answers": ["Paragraph 2"]}
        ],
        lambda prompt: "Paragraph 2",
    ),
}
NEEDS = {"ifeval": "langdetect", "longbench_passage_retrieval_en": "jieba"}


@pytest.fixture
def release(engine, model, monkeypatch, moecheck):
    import datasets
    import nltk

    real = engine()
    monkeypatch.setattr(nltk, "download", lambda name: False)  # IFEval's import would reach for the network

    def call(command, task, reply, item=None):
        splits, fields, _ = TASKS[task]
        rows = datasets.Dataset.from_list([row for n in range(COUNT) for row in (item or fields)(n)])
        monkeypatch.setattr(
            datasets, "load_dataset", lambda *_, **__: datasets.DatasetDict(dict.fromkeys(splits, rows))
        )

        def generate(requests, advance):
            for index, request in enumerate(requests):
                yield index, Generation([1, 2, 3], reply(real.tokenizer.decode(request.prompt)), "stop", True)

        borrowed = {name: getattr(real, name) for name in ("tokenizer", "ran", "close")}
        fake = SimpleNamespace(context_length=32768, generate=generate, varied=nullcontext, **borrowed)
        monkeypatch.setitem(sys.modules, "scripted", SimpleNamespace(open_engine=lambda _: fake))
        monkeypatch.setitem(ENGINES, "scripted", "scripted")
        return moecheck(command, "release", "--model", model(), "--engine", "scripted", "--only", task, "--json")

    return call


@pytest.mark.slow
@pytest.mark.parametrize("task", load_recipe("release").tasks)
def test_each_task_scores_right_replies_and_fails_wrong_ones(release, task):
    pytest.importorskip(NEEDS.get(task, "lm_eval"))
    recorded = release("record", task, TASKS[task][2])
    assert recorded.code == 0 and recorded.check(task)["metrics"]["score"] == 1, recorded.err
    assert release("run", task, lambda prompt: "Well, I do not know.").causes(task) == ["score fell"]


@pytest.mark.slow
@pytest.mark.parametrize("task", NEEDS)
def test_a_missing_package_is_named_as_our_extra(release, monkeypatch, task):
    for name in [name for name in sys.modules if re.search(r"lm_eval\.tasks\.(ifeval|longbench)", name)]:
        monkeypatch.delitem(sys.modules, name)
        monkeypatch.delattr(name, raising=False)
    monkeypatch.setitem(sys.modules, NEEDS[task], None)
    refused(release("record", task, str), NEEDS[task], 'pip install ".[release]"')


@pytest.mark.slow
def test_missing_nltk_data_is_named_before_any_reply(release, monkeypatch):
    import nltk

    pytest.importorskip("langdetect")
    monkeypatch.setattr(nltk.data, "path", [])

    def item(n):
        asked = {"instruction_id_list": ["length_constraints:number_sentences"]}
        return [{"key": n, "prompt": "Be brief.", **asked, "kwargs": [{"num_sentences": 2, "relation": "less than"}]}]

    refused(release("record", "ifeval", None, item), "python -m nltk.downloader punkt_tab")


def test_every_extra_that_is_named_exists():
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]
    assert set(EXTRAS.values()) <= set(project["optional-dependencies"])


@pytest.mark.parametrize(("when", "replies"), [("True", 0), ("'yes' in replies[0]", ITEMS)])
def test_a_package_that_only_grading_imports_is_named(scripted, task_file, monkeypatch, when, replies):
    task = task_file("process_results: !function late.grade\nmetric_list: [{metric: acc}]")
    Path("late.py").write_text(
        f"def grade(doc, replies):\n    if {when}:\n        import math_verify\n    return {{'acc': 1}}"
    )
    monkeypatch.setitem(sys.modules, "math_verify", None)
    refused(scripted("record", task, "yes"), "math_verify", 'pip install ".[math]"')
    assert len(scripted.requests) == replies


def test_a_wrong_name_is_refused_before_any_task_is_loaded(scripted, task_file, monkeypatch):
    monkeypatch.setattr(definition, "_manager", None)
    tasks = {task_file(): {"data": "absent.jsonl"}, "mmlu-pro": {}}
    refused(scripted("record", tasks, "yes"), "Did you mean 'mmlu_pro'?")


@pytest.mark.slow
def test_no_name_in_lm_evals_index_is_refused():
    index = definition._manager()
    names.require_known([*index.all_groups, *index.all_tags, *index.all_subtasks[::10]])


def test_repeats_are_averaged_where_the_task_takes_the_first(scripted, task_file):
    tasks = {task_file(): {"repeats": 4, "sampling": SAMPLING | {"top_k": 20}}}
    recorded = scripted("record", tasks, by_repeat(scripted, "no", "yes", "yes", "yes"))
    assert recorded.check("own.yaml")["metrics"]["score"] == 0.75
    assert len({request.sampling.seed for request in scripted.requests if request.sampling.top_k == 20}) == 4 * ITEMS
    assert scripted("run", tasks, by_repeat(scripted, "yes", "no", "no", "no")).code == 1


def test_a_vote_stays_a_vote(scripted, task_file):
    recorded = scripted(
        "record", {task_file(VOTE % "true"): {"repeats": 5}}, by_repeat(scripted, *["yes"] * 3, "no", "no")
    )
    assert recorded.check("own.yaml")["metrics"]["score"] == 1


def test_a_task_files_own_repeats_are_graded_as_lm_eval_does(scripted, task_file):
    task = task_file("repeats: 2\ngeneration_kwargs: {do_sample: true, top_k: 7}")
    assert scripted("record", task, by_repeat(scripted, "yes", "no")).check(task)["metrics"]["score"] == 1
    assert {request.sampling.top_k for request in scripted.requests} == {7}
    refused(scripted("run", {task: {"repeats": 2}}, "yes"), "cannot be compared", "averaged")


def test_greedy_repeats_are_refused(scripted, task_file):
    refused(scripted("record", {task_file(): {"repeats": 4}}, "yes"), "decodes greedily")


@pytest.mark.parametrize("chat", [False, True])
def test_the_system_prompt_is_sent_and_binds_the_baseline(scripted, task_file, chat):
    task = task_file()
    scripted("record", {task: {"chat": chat, "system_prompt": "Be brief."}}, "yes")
    assert all("Be brief." in scripted.tokenizer.decode(request.prompt) for request in scripted.requests)
    refused(scripted("run", {task: {"chat": chat}}, "yes"), "system_prompt was Be brief.")


def test_keys_that_are_unset_stay_out_of_the_protocol(scripted, task_file):
    task = task_file("repeats: 2\ngeneration_kwargs: {top_k: -1}")
    scripted("record", {task: {"sampling": SAMPLING}}, "yes", "--baseline", "b")
    settings = read_snapshot(Path("b")).measurements[task].header.protocol.settings
    assert "system_prompt" not in settings and settings["repeats"] == "2 at temperature 0.6 and top_p 1"
    assert settings["sampling"] == {"temperature": 0.6, "top_p": 1.0, "seed": 0}
