"""`diff` on lm-eval's samples: files and folders, made up or written by lm-eval itself."""

import json
import random
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from test_bad_input import refused

TIME = "2025-03-04T05-06-07.000008"
FILTERS = ("strict-match", "flexible-extract")


def rows_of(scores, items=200, filter_name="none"):
    """`scores(n)` gives the metrics of document n."""
    return [
        {
            "doc_id": n,
            "target": str(n),
            "arguments": {"gen_args_0": {"arg_0": f"What follows {n - 1}?"}},
            "resps": [[f"It is {n}."]],
            "filter": filter_name,
            "metrics": list(scores(n)),
            **scores(n),
        }
        for n in range(items)
    ]


def chat_gsm8k(wrong=0, items=200):
    """A chat model never meets the strict format."""
    strict = rows_of(lambda n: {"exact_match": 0.0}, items, FILTERS[0])
    return strict + rows_of(lambda n: {"exact_match": float(n >= wrong)}, items, FILTERS[1])


def accuracy(wrong=0, items=200):
    return rows_of(lambda n: {"acc": float(n >= wrong)}, items)


def as_version_045(rows):
    return [{key: value for key, value in row.items() if key not in ("filter", "metrics")} for row in rows]


@pytest.fixture
def save(tmp_path):
    def write(folder, rows, task="quiz", **results):
        path = tmp_path / folder / f"samples_{task}_{TIME}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        if results:
            path.with_name(f"results_{TIME}.json").write_text(json.dumps({k: {task: v} for k, v in results.items()}))
        return path

    return write


@pytest.fixture
def diff(moecheck, save):
    return lambda old, new, *flags: moecheck("diff", save("old", old), save("new", new), "--json", *flags)


def test_a_fall_in_the_second_filter_fails(diff):
    result = diff(chat_gsm8k(), chat_gsm8k(wrong=40))
    check = result.check("quiz")
    assert (result.code, result.causes("quiz")) == (1, ["score fell"])
    assert "flexible-extract 0.8000" in check["summary"] and "flexible-extract" in check["findings"][0]["message"]
    first = {key: check["metrics"][key] for key in ("metric", "score", "difference")}
    assert first == {"metric": "exact_match,strict-match", "score": 0, "difference": 0}
    assert [figures["fell"] for figures in check["metrics"]["gated"].values()] == [False, True]
    assert diff(chat_gsm8k(), chat_gsm8k(wrong=3)).code == 0


def test_a_named_metric_alone_is_gated(diff):
    def rows(wrong):
        return rows_of(lambda n: {"acc": 1.0, "acc_norm": float(n >= wrong)})

    assert diff(rows(0), rows(40), "--metric", "acc").code == 0
    assert diff(rows(0), rows(40), "--metric", "acc_norm,none").code == 1
    assert diff(rows(0), rows(40), "--metric", "acc_norm", "--metric", "acc").code == 1
    refused(diff(rows(0), rows(40), "--metric", "acc_nrom"), "Did you mean 'acc_norm,none'")


def test_a_metrics_name_stands_for_all_its_filters(diff):
    assert diff(chat_gsm8k(), chat_gsm8k(wrong=40), "--metric", "exact_match").code == 1


def test_a_score_that_cannot_fall_is_no_pass(diff):
    refused(diff(chat_gsm8k(), chat_gsm8k(wrong=40), "--metric", "strict-match"), "Underpowered")
    refused(diff(accuracy(items=5), accuracy(items=5)), "Underpowered")


@pytest.mark.parametrize(
    ("metric", "good", "bad"),
    [
        ("wer", 0.1, 0.6),
        ("brier_score", 0.0, 1.0),
        ("perplexity", -1.5, -4.0),
        ("perplexity", 4.5, 50.0),
        ("word_perplexity", [-30.0, 10], [-45.0, 10]),
        ("bits_per_byte", [-30.0, 50], [-45.0, 50]),
        ("inst_level_strict_acc", [True, True], [True, False]),
    ],
)
def test_each_kind_of_value_is_gated_in_its_own_direction(diff, metric, good, bad):
    better, worse = (rows_of(lambda n, value=value: {"acc": 1.0, metric: value}) for value in (good, bad))
    assert diff(better, worse).causes("quiz") == ["score fell"]
    assert diff(worse, better).code == 0


def test_an_unknown_direction_is_refused_until_it_is_stated(moecheck, diff, save):
    few, many = (rows_of(lambda n, count=count: {"slips": count}) for count in (1, 3))
    refused(diff(few, many), "slips:lower", "results_")
    assert [diff(few, many, "--metric", f"slips:{way}").code for way in ("lower", "higher")] == [1, 0]
    stated = save("stated", many, higher_is_better={"slips": False})
    assert moecheck("diff", save("old", few), stated).code == 1
    refused(moecheck("diff", save("other", few, higher_is_better={"slips": True}), stated, "--json"), "not known")
    stated.with_name(f"results_{TIME}.json").write_text("{")
    refused(moecheck("diff", stated, stated, "--json"), "results_")


def test_a_metric_with_no_score_for_an_item_is_named(diff):
    rows = rows_of(lambda n: {"acc": 1.0, "mcc": [1, 0]})
    assert any("Not gated" in note and "mcc" in note for note in diff(rows, rows).check("quiz")["notes"])
    texts = rows_of(lambda n: {"bleu": ["a cat", "the cat"]})
    refused(diff(texts, texts), "no score for single items", "bleu")


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(gone=st.sets(st.integers(0, 28), min_size=1, max_size=9), seed=st.integers(0, 99))
def test_documents_missing_from_the_middle_are_refused_in_any_order_of_rows(diff, gone, seed):
    whole = accuracy(items=30)
    random.Random(seed).shuffle(whole)
    gapped = [row for row in whole if row["doc_id"] not in gone]
    refused(diff(whole, gapped), f"lacks {len(gone)} documents", f"first {min(gone)},")
    refused(diff(gapped, whole), "old")


def test_a_shorter_file_is_compared_with_a_note(diff):
    for old, new in ((200, 50), (50, 200)):
        result = diff(chat_gsm8k(items=old), chat_gsm8k(items=new))
        assert result.code == 0 and any(note.startswith("Only") for note in result.check("quiz")["notes"])
        assert diff(chat_gsm8k(items=old), chat_gsm8k(wrong=30, items=new)).code == 1


@pytest.mark.parametrize("kept", [200, 300])
def test_a_file_that_was_cut_after_its_first_filter_is_refused(diff, kept):
    whole = [row | {"exact_match": 1.0} for row in chat_gsm8k()]
    refused(diff(whole, whole[:kept]), "flexible-extract")
    refused(diff(whole[:kept], whole), "flexible-extract")


def test_an_item_that_lost_its_score_is_not_left_out(diff):
    whole = rows_of(lambda n: {"acc": 1.0, "f1": 1.0})
    refused(diff(whole, rows_of(lambda n: {"acc": 1.0, "f1": None if n == 7 else 1.0})), "Item 7", "f1")


def test_filters_without_names_go_by_their_order(moecheck, diff, save):
    healthy, broken = as_version_045(chat_gsm8k()), as_version_045(chat_gsm8k(wrong=40))
    assert (diff(healthy, healthy).code, diff(healthy, broken).code) == (0, 1)
    assert diff(chat_gsm8k(), broken, "--metric", "flexible-extract").code == 1
    stated = save("stated", broken, higher_is_better={}, configs={"filter_list": [{"name": name} for name in FILTERS]})
    assert moecheck("diff", save("old", healthy), stated, "--metric", "flexible-extract").code == 1
    refused(diff(healthy, healthy + [row | {"resps": [["Another run."]]} for row in healthy]), "a second time")


@pytest.fixture
def group(save, tmp_path):
    def write(folder, wrong, flips=0):
        """Twenty subjects. `flips` answers of each are wrong at the start or the end, by the folder's name."""
        for subject in range(20):
            flipped = range(flips) if folder == "old" else range(100 - flips, 100)
            rows = rows_of(
                lambda n, s=subject, f=flipped: {"acc": float(n not in f and not 30 <= n < 30 + wrong(s))}, 100
            )
            save(f"{folder}/some__model", rows, f"exam_subject{subject}")
        return tmp_path / folder

    return write


@pytest.mark.slow
def test_a_groups_folder_is_judged_as_a_whole_and_task_by_task(moecheck, group):
    old = group("old", lambda subject: 0, flips=6)
    healthy = moecheck("diff", old, group("same", lambda subject: 0, flips=6), "--json")
    assert (healthy.code, healthy.check("exam")["metrics"]["items"]) == (0, 2000)
    assert moecheck("diff", old, group("all", lambda subject: 4, flips=6)).code == 1
    one = moecheck("diff", old, group("one", lambda subject: 30 if subject == 7 else 0, flips=6), "--json")
    assert "exam_subject7" in one.check("exam")["findings"][0]["message"]


def test_folders_must_hold_one_run_of_the_same_tasks(moecheck, save, tmp_path):
    for folder, wrong in (("old", 0), ("new", 40)):
        save(folder, accuracy(), "audit")
        last = save(folder, chat_gsm8k(wrong), "gsm8k")
    checks = moecheck("diff", "old", "new", "--metric", "acc", "--json").json["checks"]
    assert [(check["name"], check["status"]) for check in checks] == [("audit", "pass"), ("gsm8k", "fail")]
    refused(moecheck("diff", "old", last, "--json"), "two of one kind")
    last.rename(last.with_name("samples_audit_2025-03-05T00-00-00.0.jsonl"))
    refused(moecheck("diff", "old", "new", "--json"), "two runs of audit")
    save("fewer", accuracy(), "audit")
    refused(moecheck("diff", "old", "fewer", "--json"), "no samples of gsm8k")


def test_diff_imports_neither_torch_nor_lm_eval(save):
    code = "import sys, moecheck; assert moecheck.diff(*sys.argv[1:]); print({'torch', 'lm_eval'} & set(sys.modules))"
    path = save("old", chat_gsm8k())
    assert subprocess.check_output([sys.executable, "-c", code, path, path], text=True).strip() == "set()"


def test_known_directions_are_those_of_lm_evals_registry():
    import lm_eval.api.metrics  # noqa: F401 (fills the registry)
    from lm_eval.api.registry import higher_is_better_registry as registry

    from moecheck.checks.tasks.known_metrics import known_direction

    stated = {metric: registry.get(metric) for metric in registry if metric != "bypass"}
    assert len(stated) > 10 and {metric: known_direction(metric) for metric in stated} == stated


@pytest.mark.slow
def test_the_folder_that_lm_eval_itself_writes(moecheck, tmp_path):
    import datasets
    import lm_eval
    from lm_eval.api.model import LM
    from lm_eval.loggers import EvaluationTracker
    from lm_eval.tasks import TaskManager

    class Scripted(LM):
        loglikelihood = loglikelihood_rolling = None

        def generate_until(self, requests):
            return [self.reply] * len(requests)

    def evaluate(folder, reply):
        data = datasets.DatasetDict(test=datasets.Dataset.from_list([{"q": f"Say yes {n}"} for n in range(40)]))
        task = {
            "task": "agree",
            "custom_dataset": lambda **_: data,
            "test_split": "test",
            "doc_to_text": "q",
            "doc_to_target": "yes",
            "process_results": lambda doc, replies: {
                "rules": ["yes" in replies[0], True],
                "ums": replies[0].count("um"),
            },
            "metric_list": [
                {"metric": "rules", "aggregation": lambda lists: sum(map(sum, lists)) / 80, "higher_is_better": True},
                {"metric": "ums", "aggregation": "mean", "higher_is_better": False},
            ],
        }
        model, tracker = Scripted(), EvaluationTracker(output_path=str(tmp_path / folder))
        model.reply, manager = reply, TaskManager(include_defaults=False)
        results = lm_eval.simple_evaluate(
            model, "pretrained=m", [task], bootstrap_iters=0, task_manager=manager, evaluation_tracker=tracker
        )
        samples = results.pop("samples")
        tracker.save_results_aggregated(results, samples)
        tracker.save_results_samples("agree", samples["agree"])
        return folder

    old = evaluate("old", "Well, um, yes.")
    assert moecheck("diff", old, evaluate("better", "Well, yes.")).code == 0
    for folder, reply, fallen in (("a", "Well, um, um, yes.", "ums"), ("b", "Well, um, no.", "per-item rules")):
        (finding,) = moecheck("diff", old, evaluate(folder, reply), "--json").check("agree")["findings"]
        assert finding["message"].startswith(fallen)


@pytest.mark.parametrize("items", [4, 9, 12, 40])
def test_the_smallest_visible_drop_is_no_more_than_there_is_to_lose(moecheck, save, items):
    def with_flips(first):
        return rows_of(lambda n: {"acc": float(n != first), "f1": 1.0}, items)

    result = moecheck("diff", save("a", with_flips(0)), save("b", with_flips(1)), "--json")
    if items == 4:
        assert result.code == 2 and "Underpowered" in result.err
        return
    check = result.json["checks"][0]
    assert all(0 < gated["smallest_visible_drop"] <= 1 for gated in check["metrics"]["gated"].values())
    assert any(("only a collapse" if items < 40 else "on a scale of 0 to 1") in note for note in check["notes"])
