"""Tasks through the command line: on a tiny model, and on a scripted engine where right answers matter."""

import json
import math
import re
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import yaml
from marks import slow_cases

from moecheck.checks.registry import read_snapshot
from moecheck.checks.tasks.word_problems import word_problems
from moecheck.compare.verdict import CheckResult
from moecheck.engines import ENGINES
from moecheck.engines.protocol import Generation
from moecheck.nightly.summary import figures_of
from moecheck.store.folder import write_snapshot

PROBLEMS = word_problems(2000, seed=2)
ANSWERS = {problem["question"]: problem["answer"] for problem in PROBLEMS}
NUMBER_OF = {problem["question"]: number for number, problem in reversed(list(enumerate(PROBLEMS)))}


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def records(path):
    return [json.loads(line) for line in path.read_text().split("\n") if line]


@pytest.fixture
def scripted(engine, monkeypatch, moecheck, recipe):
    """Runs gsm8k on an engine whose replies come from `write(number, right_answer)`."""
    real = engine()

    def call(command, write, *flags, recipe_fields=None, **settings):
        def generate(requests, advance):
            for index, request in enumerate(requests):
                question = real.tokenizer.decode(request.prompt).rpartition("Question: ")[2].removesuffix("\nAnswer:")
                text = write(NUMBER_OF[question], ANSWERS[question])
                tokens = real.tokenizer.encode(text)
                yield index, Generation(tokens, text, "length" if len(tokens) >= 256 else "stop", True)

        borrowed = {name: getattr(real, name) for name in ("tokenizer", "ran", "close")}
        fake = SimpleNamespace(context_length=4096, generate=generate, varied=nullcontext, **borrowed)
        monkeypatch.setitem(sys.modules, "scripted", SimpleNamespace(open_engine=lambda _: fake))
        monkeypatch.setitem(ENGINES, "scripted", "scripted")
        tasks = {"gsm8k": {"data": "builtin", "limit": 100, "shots": 0, **settings}}
        path = recipe(checks=["gsm8k"], tasks=tasks, allow_garbled=False, **recipe_fields or {})
        return moecheck(command, path, "--engine", "scripted", "--json", *flags)

    return call


def right(number, answer):
    return answer


def wrong_every(step):
    return lambda number, answer: answer + "1" * (number % step == 0)


def test_a_collapse_stops_the_task_early(scripted):
    scripted("record", right, limit=400)
    result = scripted("run", wrong_every(2), limit=400)
    assert result.causes("gsm8k") == ["score fell"]
    assert result.check("gsm8k")["metrics"]["items"] <= 64


def test_flips_both_ways_pass_and_are_listed(scripted):
    scripted("record", wrong_every(4))
    result = scripted("run", lambda number, answer: wrong_every(4)(number + 1, answer))
    metrics = result.check("gsm8k")["metrics"]
    assert result.code == 0
    assert (metrics["lost"][:2], metrics["gained"][:2]) == (["3", "7"], ["0", "4"])
    assert metrics["interval"][0] < metrics["difference"] < metrics["interval"][1]


def test_an_allowed_drop_and_a_smaller_limit(scripted):
    scripted("record", right)
    assert scripted("run", wrong_every(8)).code == 1
    assert scripted("run", wrong_every(8), allowed_drop=0.15).code == 0
    assert scripted("run", wrong_every(1), "--limit", "4").code == 125
    few = scripted("run", right, "--limit", "4")
    assert few.code == 0 and "underpowered" in few.check("gsm8k")["summary"]  # its replies could still have failed it
    assert few.check("gsm8k")["notes"][0].startswith("Underpowered")


def test_a_chat_models_fall_shows_in_the_flexible_filter_and_in_the_nights_figures(scripted):
    def chat(write):
        return lambda number, answer: write(number, answer).replace("####", "So it is")

    scripted("record", chat(right))
    healthy = scripted("run", chat(right))
    assert (healthy.code, scripted("run", chat(wrong_every(3))).code) == (0, 1)
    figures = figures_of([CheckResult("gsm8k", "", healthy.check("gsm8k")["metrics"])])
    assert {name: figure.value for name, figure in figures.items()} == {
        "gsm8k: exact_match,strict-match": 0,
        "gsm8k: exact_match,flexible-extract": 1,
    }


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda n, answer: "" if n % 4 == 0 else answer, "replies empty"),
        (lambda n, answer: "!" * 40 if n % 4 == 0 else answer, "replies garbled"),
        (lambda n, answer: " ".join(map(str, range(1000, 1200))) if n % 4 == 0 else answer, "replies cut off"),
        (lambda n, answer: wrong_every(4)(n, answer.splitlines()[-1]), "reply length changed"),
    ],
)
def test_replies_are_judged_even_when_the_score_holds(scripted, write, cause):
    scripted("record", wrong_every(4))
    result = scripted("run", write)
    assert result.check("gsm8k")["metrics"]["difference"] == 0
    assert cause in result.causes("gsm8k")


def in_item(wanted, text):
    return lambda number, answer: text if number == wanted else answer


@pytest.mark.parametrize("text", ["!!!!!!", "Let me think. " * 40 + "So" + "!" * 300, "G" * 300], ids=len)
def test_one_reply_that_no_healthy_model_writes_fails_and_is_shown(scripted, tmp_path, text):
    refused = scripted("record", in_item(5, text), limit=24)
    assert (refused.code, refused.causes("gsm8k")) == (1, ["garbled"]) and "--allow-garbled" in refused.out
    scripted("record", right, limit=4)  # so that it lacks the item
    result = scripted("run", in_item(5, text), "--out", "r", limit=24)
    assert (result.code, result.causes("gsm8k")) == (1, ["replies garbled"])
    for report in ("verdict.md", "report.html"):
        assert text[-6:] in (tmp_path / "r" / report).read_text()


def test_a_quarter_of_the_replies_collapsed_fails_and_as_many_loops_rulers_and_tables_pass(scripted):
    odd = ["I see it. " * 6, "......", "-" * 40, "| a | b |\n|---|---|\n| | |", "0." + "3" * 60, "Wow!!!!!"]
    scripted("record", right, limit=24)
    assert scripted("run", lambda n, answer: answer if n % 4 else f"{odd[n // 4]}\n{answer}", limit=24).code == 0
    assert not scripted("run", lambda n, answer: answer if n % 4 else f"{answer}\n{odd[n // 4]}", limit=24).causes(
        "gsm8k"
    )
    assert scripted("run", lambda n, answer: answer if n % 4 else "!!!!!!", limit=24).code == 1
    assert scripted("run", in_item(5, "!!!!!!"), "--allow-garbled", limit=24).code == 0


def test_a_collapse_inside_the_reasoning_fails(scripted):
    def thinks(number, answer):
        return "<think>Well" + "!" * 300 if number == 3 else f"<think>Well.</think>{answer}"

    result = scripted("run", thinks, "--no-baseline", limit=8, recipe_fields={"reasoning_end": "</think>"})
    assert result.check("gsm8k")["metrics"]["collapsed"] == ["item 3"] and result.code == 1


def test_soup_fails_by_itself_only_where_decoding_is_greedy(scripted):
    soup = in_item(2, "river的 командtableの 있는 shelfمن ottoман 窗户ing")
    assert scripted("run", soup, "--no-baseline", limit=8).code == 1
    assert scripted("run", soup, "--no-baseline", limit=8, sampling={"temperature": 1.0}).code == 0


def test_older_snapshots_and_a_metric_that_the_run_lacks(scripted, moecheck, tmp_path):
    def edited(folder, change):
        snapshot = read_snapshot(tmp_path / folder)
        snapshot.manifest.allow_garbled = False
        for record in snapshot.measurements["gsm8k"].records:
            change(record)
        write_snapshot(snapshot, tmp_path / f"{folder} edited")
        return f"{folder} edited"

    scripted("record", right, "--baseline", "b", limit=24)
    scripted("run", in_item(5, "!!!!!!"), "--baseline", "b", "--allow-garbled", "--out", "stuck", limit=24)
    older = edited("stuck", lambda record: record.pop("stuck"))
    assert (moecheck("diff", "b", older).code, moecheck("diff", older, older).code) == (1, 0)

    assert scripted("run", right, "--baseline", "b", "--out", "r", limit=24).code == 0
    lacking = moecheck("diff", "b", edited("r", lambda record: record["scores"].popitem()))
    assert lacking.code == 125 and "no score for exact_match,flexible-extract" in lacking.out


def test_a_published_figure_gates_a_run_without_a_baseline(scripted):
    def against(score):
        return scripted("run", wrong_every(4), "--no-baseline", expect={"score": score, "stderr": 0.01})

    assert against(0.78).code == 0
    assert against(0.95).causes("gsm8k") == ["below expected score"]


def test_answers_are_graded_after_the_reasoning(scripted):
    def thinks(number, answer):
        return f"<think>Question: is it #### 99999 then?</think>\n{answer}\n\nQuestion: #### 5"

    result = scripted("run", thinks, "--no-baseline", recipe_fields={"reasoning_end": "</think>"})
    assert {score["value"] for score in result.check("gsm8k")["metrics"]["scores"].values()} == {1.0}


def test_generated_problems_are_right_and_never_called_gsm8k(scripted):
    for problem in PROBLEMS[:200]:
        steps = re.findall(r"<<(.*?)=(\d+)>>", problem["answer"])
        assert all(eval(sum_) == int(value) for sum_, value in steps)
        assert problem["answer"].endswith(f"#### {steps[-1][1]}")
    assert "generated, not gsm8k" in scripted("run", right, "--no-baseline").check("gsm8k")["summary"]


def lm_eval_samples(model, config):
    import lm_eval
    from lm_eval.tasks import TaskManager

    results = lm_eval.simple_evaluate(
        "hf",
        {"pretrained": str(model), "dtype": "float32"},
        [config],
        device="cpu",
        bootstrap_iters=0,
        task_manager=TaskManager(include_defaults=False),
    )
    return results["samples"][config["task"]]


def local(folder, *splits):
    files = {split: str(folder / f"{split}.jsonl") for split in splits}
    return {
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")},
    }


@pytest.mark.parametrize("fixed", [True, *slow_cases(False)])
def test_gsm8k_replies_equal_lm_evals(moecheck, recipe, model, tmp_path, fixed):
    from moecheck.checks.tasks.definition import DEFINITIONS

    write_lines(tmp_path / "train.jsonl", PROBLEMS[:20])
    write_lines(tmp_path / "test.jsonl", PROBLEMS[20:25])
    config = yaml.safe_load(DEFINITIONS["gsm8k"].read_text()) | local(tmp_path, "train", "test")
    config |= {"num_fewshot": 3, "fewshot_config": {"sampler": "first_n" if fixed else "default"}}
    config["generation_kwargs"]["max_gen_toks"] = 12
    theirs = lm_eval_samples(model("granitemoe"), config)

    path = recipe(checks=["gsm8k"], tasks={"gsm8k": {"shots": 3, "fixed_shots": fixed, "max_tokens": 12}})
    result = moecheck("run", path, "--model", model("granitemoe"), "--data", "gsm8k=.", "--no-baseline", "--out", "out")
    assert [record["reply"] for record in records(tmp_path / "out/gsm8k.jsonl")] == [
        s["resps"][0][0] for s in theirs[:5]
    ]
    assert all(word in result.out for word in ("strict-match", "flexible-extract", "Stderr"))

    samples = write_lines(tmp_path / "samples_gsm8k_2025-01-15T00-00-00.0.jsonl", theirs)
    too_few = moecheck("diff", samples, samples)
    assert too_few.code == 2 and "on 5 items" in too_few.err
    assert len(moecheck("garble", samples, "--json").json["samples"]) == 5


def test_a_log_likelihood_task_scores_as_in_lm_eval(moecheck, recipe, model, tmp_path):
    docs = [
        {"q": p["question"], "options": ["one", "a few", "none at all"], "gold": n % 3}
        for n, p in enumerate(PROBLEMS[:12])
    ]
    write_lines(tmp_path / "test.jsonl", docs)
    config = {
        "task": "choices",
        "output_type": "multiple_choice",
        "test_split": "test",
        "doc_to_text": "q",
        "doc_to_choice": "options",
        "doc_to_target": "gold",
        **local(tmp_path, "test"),
    }
    (tmp_path / "choices.yaml").write_text(yaml.safe_dump(config))
    theirs = lm_eval_samples(model(), config)
    assert moecheck("record", recipe(), "--only", "choices.yaml", "--baseline", "b").code == 0
    ours = records(tmp_path / "b/choices_yaml.jsonl")
    assert [record["scores"] for record in ours] == [
        {"acc,none": s["acc"], "acc_norm,none": s["acc_norm"]} for s in theirs
    ]


@pytest.mark.slow
def test_any_lm_eval_task_runs_by_name(moecheck, recipe, tmp_path):
    write_lines(tmp_path / "texts.jsonl", [{"text": problem["question"]} for problem in PROBLEMS[:10]])
    flags = [recipe(), "--only", "lambada_openai", "--data", "lambada_openai=texts.jsonl", "--json"]
    assert moecheck("record", *flags).code == 0
    metrics = moecheck("run", *flags).check("lambada_openai")["metrics"]
    assert metrics["metric"] == "acc,none" and not metrics["gated"]["log perplexity,none"]["higher_is_better"]
    misspelt = moecheck("run", recipe(), "--only", "replai", "--no-baseline")
    assert misspelt.code == 2 and "Did you mean 'replay'?" in misspelt.err


def test_rouge_equals_rouge_scores_and_reads_a_file_as_windows_saves_it(moecheck, recipe, tmp_path):
    from rouge_score.rouge_scorer import RougeScorer

    from moecheck.config.files import PACKAGE

    docs = records(PACKAGE / "data/articles.jsonl")[:6]
    docs = [doc | {"highlights": doc["article"].replace(". ", ".\n")} for doc in docs]
    (tmp_path / "news.jsonl").write_text("\r\n\r\n".join(map(json.dumps, docs)), encoding="utf-8-sig")
    moecheck("run", recipe(), "--only", "rouge", "--data", "rouge=news.jsonl", "--no-baseline", "--out", "out")
    scorer, ours = RougeScorer(["rouge1", "rouge2", "rougeL", "rougeLsum"]), records(tmp_path / "out/rouge.jsonl")
    for doc, record in zip(docs, ours, strict=True):
        assert record["scores"] == {
            f"{k},none": v.fmeasure for k, v in scorer.score(doc["highlights"], record["reply"]).items()
        }
    assert any(record["scores"]["rouge1,none"] for record in ours)


@pytest.mark.slow
def test_tasks_are_skipped_after_a_failure_unless_told_to_keep_going(moecheck, recipe):
    path = recipe(
        tasks={
            "gsm8k": {"data": "builtin", "limit": 3, "max_tokens": 4, "chat": True, "sampling": {"temperature": 0.7}}
        }
    )
    assert moecheck("record", path).code == 0
    broken = ["run", path, "--inject", "double-allreduce", "--json"]
    assert moecheck(*broken).check("gsm8k")["status"] == "skipped"
    assert moecheck(*broken, "--keep-going").check("gsm8k")["metrics"]["items"] == 3


def test_diff_tests_two_samples_files_in_pairs(moecheck, tmp_path):
    def samples(name, wrong, prompt="Q"):
        rows = [
            {
                "doc_id": n,
                "arguments": {"gen_args_0": {"arg_0": f"{prompt}{n}"}},
                "resps": [["It is 4."]],
                "filter": "f",
                "metrics": ["exact_match"],
                "exact_match": float(n >= wrong),
            }
            for n in range(200)
        ]
        return write_lines(tmp_path / name, rows)

    base = samples("base.jsonl", 0)
    assert moecheck("diff", base, samples("few.jsonl", 3)).code == 0
    assert moecheck("diff", base, samples("many.jsonl", 15)).code == 1
    assert moecheck("diff", base, samples("other.jsonl", 0, prompt="Question ")).code == 2


@pytest.mark.slow
def test_a_corpus_metric_is_tested_item_by_item(moecheck, recipe, model, tmp_path):
    write_lines(tmp_path / "test.jsonl", [{"text": problem["question"]} for problem in PROBLEMS[:6]])
    config = {
        "task": "texts",
        "output_type": "loglikelihood_rolling",
        "test_split": "test",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "bits_per_byte"}],
        **local(tmp_path, "test"),
    }
    (tmp_path / "texts.yaml").write_text(yaml.safe_dump(config))
    theirs = [
        -total / size / math.log(2) for total, size in (s["bits_per_byte"] for s in lm_eval_samples(model(), config))
    ]
    assert moecheck("record", recipe(), "--only", tmp_path / "texts.yaml", "--baseline", "b").code == 0
    ours = [record["scores"]["per-item bits_per_byte,none"] for record in records(tmp_path / "b/texts_yaml.jsonl")]
    assert ours == pytest.approx(theirs, rel=1e-4)


def test_the_model_class_serves_lm_evals_own_requests(engine):
    from lm_eval.api.instance import Instance

    from moecheck.checks.tasks.model import EngineLM
    from moecheck.config.recipe import Recipe, TaskSettings
    from moecheck.engines.protocol import GenerateRequest

    local, prompts = engine(), ["One, two,", "The harbour"]
    instances = [Instance("generate_until", {}, (prompt, {"max_gen_toks": 5}), 0) for prompt in prompts]
    plain = local.decode_batch([GenerateRequest(local.tokenizer.encode(prompt), 5) for prompt in prompts], top_k=1)
    assert EngineLM(local, Recipe(), TaskSettings()).generate_until(instances) == [reply.text for reply in plain]
