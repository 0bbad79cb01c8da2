"""Tasks of a user's own, on a scripted engine: their metrics, repeats, random draws and unsafe code."""

import json
import random
import shutil
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from test_bad_input import refused
from test_tasks import local

from moecheck.checks.registry import read_snapshot
from moecheck.engines import ENGINES
from moecheck.engines.protocol import Generation
from moecheck.store.folder import write_snapshot

ITEMS = 40
FUNCTIONS = """
import random
import numpy

def counts(doc, replies):
    return {"acc": "yes" in replies[0], "ums": replies[0].count("um"), "rules": [True, "." in replies[0]]}

def share(lists):
    return sum(map(sum, lists)) / sum(map(len, lists))

def shuffled(data):
    return data.map(lambda doc: {"q": f"{doc['q']} {random.random():.6f} {numpy.random.rand():.6f}"})

def pass_at_k(references, predictions):
    return {"pass@1": float("yes" in predictions[0][0]), "pass@5": float(any("yes" in p for p in predictions[0]))}

def all_replies(replies, docs):
    return replies
"""
COUNTS = """
process_results: !function functions.counts
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
  - {metric: ums, aggregation: mean, higher_is_better: false}
  - {metric: rules, aggregation: !function functions.share , higher_is_better: true}
"""
HEALTHY, MORE_UMS = "Well, um, yes.", "Well, um, um, yes."


@pytest.fixture
def task_file(tmp_path):
    (tmp_path / "test.jsonl").write_text("".join(json.dumps({"q": f"Agree {n}?"}) + "\n" for n in range(ITEMS)))

    def write(text="", name="own.yaml", target="yes"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.with_name("functions.py").write_text(FUNCTIONS)
        path.write_text(f"task: own\ntest_split: test\ndoc_to_text: q\ndoc_to_target: '{target}'\n{text}")
        return name

    return write


@pytest.fixture
def scripted(engine, monkeypatch, moecheck, recipe):
    """Runs `tasks` on an engine that gives `reply`, or `reply(request)`. `call.requests` has what it was asked."""
    real = engine()

    def call(command, tasks, reply, *flags):
        call.requests = []

        def generate(requests, advance):
            call.requests += requests
            for index, request in reversed(list(enumerate(requests))):
                yield index, Generation([1, 2, 3], reply(request) if callable(reply) else reply, "stop", True)

        borrowed = {name: getattr(real, name) for name in ("tokenizer", "ran", "close")}
        fake = SimpleNamespace(context_length=4096, generate=generate, varied=nullcontext, **borrowed)
        monkeypatch.setitem(sys.modules, "scripted", SimpleNamespace(open_engine=lambda _: fake))
        monkeypatch.setitem(ENGINES, "scripted", "scripted")
        tasks = {tasks: {}} if isinstance(tasks, str) else tasks
        tasks = {name: {"data": "test.jsonl", **settings} for name, settings in tasks.items()}
        path = recipe(checks=list(tasks), tasks=tasks, allow_garbled=False)
        return moecheck(command, path, "--engine", "scripted", "--json", *flags)

    call.tokenizer = real.tokenizer
    return call


def fallen(result, name="own.yaml"):
    return [key for key, figures in result.check(name)["metrics"]["gated"].items() if figures.get("fell")]


def test_every_metric_is_gated_in_its_own_direction(scripted, task_file):
    task = task_file(COUNTS)
    assert scripted("record", task, HEALTHY).code == 0
    assert scripted("run", task, "Well, yes.").code == 0
    assert fallen(scripted("run", task, MORE_UMS)) == ["ums,none"]
    assert fallen(scripted("run", task, "Well, um, yes")) == ["per-item rules,none"]
    assert scripted("run", {task: {"metric": "acc"}}, MORE_UMS).code == 0


def test_diff_names_a_metric_of_a_snapshot(moecheck, scripted, task_file):
    task = task_file(COUNTS)
    scripted("record", task, HEALTHY, "--baseline", "old")
    scripted("run", task, MORE_UMS, "--baseline", "old", "--out", "all")
    scripted("run", {task: {"metric": "acc"}}, MORE_UMS, "--baseline", "old", "--out", "named")
    assert [moecheck("diff", "old", run).code for run in ("all", "named")] == [1, 0]
    assert moecheck("diff", "old", "all", "--metric", "acc").code == 0
    assert moecheck("diff", "old", "named", "--metric", "ums").code == 1
    refused(moecheck("diff", "old", "all", "--metric", "umms", "--json"), "Choose from", "ums,none")


def as_release_1_stored_it(folder):
    snapshot = read_snapshot(folder)
    for measured in snapshot.measurements.values():
        gate = measured.header.gate
        measured.header.gate = {key: gate[key] for key in ("metric", "higher_is_better", "allowed_drop", "expect")}
        for record in measured.records:
            record["scores"].pop("per-item rules,none", None)
    shutil.rmtree(folder)
    write_snapshot(snapshot, folder)


def test_snapshots_that_state_one_metric_judge_and_are_judged(moecheck, scripted, task_file, tmp_path):
    task = task_file(COUNTS)
    scripted("record", task, HEALTHY, "--baseline", "old")
    as_release_1_stored_it(tmp_path / "old")
    healthy = scripted("run", task, HEALTHY, "--baseline", "old")
    assert healthy.code == 0 and any("rules" in note for note in healthy.check(task)["notes"])
    assert scripted("run", task, MORE_UMS, "--baseline", "old", "--out", "new").code == 1

    as_release_1_stored_it(tmp_path / "new")
    assert moecheck("diff", "old", "old").code == 0
    refused(moecheck("diff", "old", "new", "--json"), "ums:lower")
    assert moecheck("diff", "old", "new", "--metric", "ums:lower").code == 1


def test_a_task_that_does_not_say_which_way_is_better(scripted, task_file):
    task = task_file(COUNTS.replace(", higher_is_better: false", ""))
    refused(scripted("record", task, HEALTHY), "ums:lower")
    assert not scripted.requests
    assert scripted("record", {task: {"metric": "ums:lower"}}, HEALTHY).code == 0
    assert scripted("run", {task: {"metric": "ums:lower"}}, MORE_UMS).code == 1


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"expect": {"score": 83.43}}, "Write 0.8343"),
        ({"expect": {"score": 0.83, "stderr": 1.02}}, "expect.stderr"),
        ({"allowed_drop": 2}, "Write 0.02"),
    ],
)
def test_percentages_are_refused_before_anything_is_generated(scripted, task_file, settings, phrase):
    refused(scripted("run", {task_file(COUNTS): settings}, HEALTHY, "--no-baseline"), phrase)
    assert not scripted.requests


def test_expect_is_for_one_metric_in_its_own_units(scripted, task_file):
    tasks = {task_file(COUNTS): {"metric": "ums", "expect": {"score": 2.5}}}
    assert [scripted("run", tasks, reply, "--no-baseline").code for reply in (MORE_UMS, "Um, um, um, um.")] == [0, 1]


def test_a_task_that_could_not_have_failed_is_no_pass(scripted, task_file):
    tasks = {task_file(COUNTS): {"expect": {"score": 0.04}}}
    refused(scripted("run", tasks, "Well, um, no.", "--no-baseline"), "No check could be judged")


@pytest.mark.parametrize(
    ("settings", "flags", "phrases"),
    [
        ({}, ["--no-baseline", "--allow-garbled"], ["not gated", "only NaN could have failed"]),
        ({"allowed_drop": 1, "metric": "acc"}, [], ["Underpowered"]),
        ({"limit": 5, "metric": "ums"}, [], ["Underpowered", "only NaN could have failed"]),
    ],
)
def test_a_task_whose_score_could_not_have_failed_it_says_so(scripted, task_file, settings, flags, phrases):
    task = task_file(COUNTS)
    assert scripted("record", task, HEALTHY, "--allow-garbled").code == 0
    result = scripted("run", {task: settings}, "Well, um, no.", *flags)
    notes = " ".join(result.check("own.yaml")["notes"])
    assert result.code == 0 and all(phrase in notes for phrase in phrases), notes


def test_a_weak_task_passes_beside_one_that_could_have_failed(scripted, task_file):
    tasks = {task_file(COUNTS): {}, task_file(COUNTS, "few.yaml"): {"limit": 5}}
    scripted("record", tasks, HEALTHY)
    result = scripted("run", tasks, HEALTHY)
    assert result.code == 0 and "underpowered" in result.check("few.yaml")["summary"]
    assert [result.check(name)["metrics"]["underpowered"] for name in ("few.yaml", "own.yaml")] == [True, False]
    assert result.check("own.yaml")["could_fail"]


def test_two_task_files_with_one_base_name_both_run(scripted, task_file):
    first, second = task_file(name="a/own.yaml"), task_file(name="b/own.yaml", target="no")
    tasks = {first: {}, second: {}}
    assert scripted("record", tasks, "yes").code == 0
    result = scripted("run", tasks, "no", "--keep-going")
    assert [(check["name"], check["status"]) for check in result.json["checks"]] == [(first, "fail"), (second, "pass")]
    assert scripted("run", tasks, "yes", "--only", first).code == 0
    refused(scripted("run", tasks, "yes", "--only", "own.yaml"), "may mean")


def test_names_that_would_lose_a_task_are_refused(scripted, task_file):
    refused(scripted("record", {task_file(name="a.b.yaml"): {}, task_file(name="a_b.yaml"): {}}, "yes"), "one file")
    refused(scripted("record", {task_file(): {}, "./own.yaml": {"limit": 3}}, "yes"), "one file")
    refused(scripted("record", {"audit": {"limit": 3}}, "yes"), "moecheck's own")


def test_unsafe_code_is_not_even_imported_without_the_flag(scripted, task_file, tmp_path):
    (tmp_path / "marked.yaml").write_text("unsafe_code: true")
    task = task_file(f"include: marked.yaml\n{COUNTS}")
    (tmp_path / "functions.py").write_text(f"{FUNCTIONS}\nopen({str(tmp_path / 'imported')!r}, 'w').close()")
    refused(scripted("record", task, HEALTHY), "--confirm-run-unsafe-code")
    assert not (tmp_path / "imported").exists()
    assert scripted("record", task, HEALTHY, "--confirm-run-unsafe-code").code == 0
    assert (tmp_path / "imported").exists()


def test_unsafe_code_is_found_through_groups_and_tags(tmp_path):
    from lm_eval.tasks import TaskManager

    from moecheck.checks.tasks.unsafe import is_unsafe

    definitions = [
        {"task": "plain", "tag": "safe_tag"},
        {"task": "coder", "tag": "unsafe_tag", "unsafe_code": True},
        {"group": "safe_group", "task": ["plain", "safe_tag", "safe_group"]},
        {"group": "unsafe_by_tag", "task": ["plain", "unsafe_tag"]},
        {"group": "unsafe_by_override", "task": [{"task": "plain", "unsafe_code": True}]},
        {"group": "unsafe_inline", "task": [{"group": "inner", "task": [{"task": "coder"}]}]},
        {"group": "unsafe_nested", "task": [{"group": "unsafe_inline"}]},
    ]
    for number, definition in enumerate(definitions):
        (tmp_path / f"{number}.yaml").write_text(yaml.safe_dump(definition))
    index = TaskManager(include_path=tmp_path, include_defaults=False).task_index
    assert {name for name in index if not is_unsafe(name, index)} == {"plain", "safe_tag", "safe_group"}
    assert len(index) == 9


def test_a_task_that_shuffles_matches_its_baseline_and_leaves_the_generators_alone(scripted, task_file):
    task = task_file("process_docs: !function functions.shuffled")
    assert scripted("record", task, "yes").code == 0
    random.seed(5)
    np.random.seed(5)
    assert scripted("run", task, "yes").code == 0
    assert (random.random(), np.random.rand()) == (random.Random(5).random(), np.random.RandomState(5).rand())


def test_shuffled_prompts_equal_lm_evals(scripted, task_file, tmp_path):
    import lm_eval
    from lm_eval.models.dummy import DummyLM
    from lm_eval.tasks import TaskManager
    from lm_eval.tasks._yaml_loader import load_yaml

    task = task_file("process_docs: !function functions.shuffled")
    config = load_yaml(tmp_path / task) | local(tmp_path, "test")
    manager = TaskManager(include_defaults=False)
    samples = lm_eval.simple_evaluate(DummyLM(), tasks=[config], bootstrap_iters=0, task_manager=manager)["samples"]
    scripted("record", task, "yes")
    prompts = [scripted.tokenizer.encode(sample["arguments"][0][0]) for sample in samples["own"]]
    assert [request.prompt for request in scripted.requests] == prompts


VOTE = """
repeats: 5
generation_kwargs: {do_sample: %s, temperature: 0.2}
filter_list:
  - {name: vote, filter: [{function: take_first_k, k: 5}, {function: majority_vote}, {function: take_first}]}
"""
PASS_AT_K = """
repeats: 5
generation_kwargs: {do_sample: true, temperature: 0.8}
metric_list: [{metric: !function functions.pass_at_k , aggregation: mean, higher_is_better: true}]
filter_list: [{name: all, filter: [{function: custom, filter_fn: !function functions.all_replies }]}]
"""


def by_repeat(scripted, *replies):
    return lambda request: replies[scripted.requests.index(request) % len(replies)]


def test_a_vote_is_among_sampled_repeats(scripted, task_file):
    task = task_file(VOTE % "true")
    recorded = scripted("record", task, by_repeat(scripted, "no", "yes", "yes", "no", "yes"))
    assert recorded.check(task)["metrics"]["score"] == 1
    draws = {(request.sampling.temperature, request.sampling.seed) for request in scripted.requests}
    assert len(draws) == 5 * ITEMS and {temperature for temperature, _ in draws} == {0.2}
    assert scripted("run", task, by_repeat(scripted, "yes", "no", "no", "no", "yes")).code == 1


def test_greedy_repeats_are_generated_once(scripted, task_file):
    assert scripted("record", task_file(VOTE % "false"), "yes").check("own.yaml")["metrics"]["score"] == 1
    assert [request.sampling for request in scripted.requests] == [None] * ITEMS


def test_pass_at_k_sees_every_repeat(scripted, task_file):
    task = task_file(PASS_AT_K)
    recorded = scripted("record", task, by_repeat(scripted, "no", "no", "no", "no", "yes"))
    gated = recorded.check(task)["metrics"]["gated"]
    assert {key: figures["score"] for key, figures in gated.items()} == {"pass@1,all": 0, "pass@5,all": 1}
    assert fallen(scripted("run", task, "no")) == ["pass@5,all"]
