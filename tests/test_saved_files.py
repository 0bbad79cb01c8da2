"""Prompts and data, saved as people save them, give the clean file's result or a message with file, line and cause."""

import csv
import io
import json

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moecheck.checks.tasks.data import read_splits
from moecheck.checks.texts import Text, read_texts
from moecheck.config.files import LONGEST_LINE
from moecheck.config.prompts import read_prompts
from moecheck.config.recipe import GoldenPrompt
from moecheck.config.rows import read_rows
from moecheck.errors import UsageError

PAIRS = [
    ('He said "no", twice; then left.', " 007"),
    ("一年有几个季节？\n\nОтвет\u2028कृपया 🙂", "#### 4"),
    ("NA", "1,5\t1e3"),
]


def as_lines(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def as_csv(rows, **options):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **options).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def as_parquet(rows):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content)
    return content.getvalue()


def shouted(rows):
    return [{f"{key.upper()} ": value for key, value in reversed(row.items())} for row in rows]


def on_windows(text):
    return "\ufeff" + text.replace("\n", "\r\n")


SAVED = {
    "clean.jsonl": as_lines,
    "windows.JSONL": lambda rows: on_windows("\n" + as_lines(rows, ensure_ascii=False).replace("\n", "\n \n")),
    "joined.jsonl": lambda rows: on_windows(as_lines(rows[:1])) + on_windows(as_lines(rows[1:])).rstrip(),
    "shouted.jsonl": lambda rows: as_lines(shouted(rows)),
    "indented.jsonl": lambda rows: as_lines(rows, indent=2),
    "list.jsonl": json.dumps,
    "lines.json": as_lines,
    "list.json": lambda rows: on_windows(json.dumps(rows, indent=1)),
    "wrapped.json": lambda rows: json.dumps({"data": rows}),
    "no ending": as_lines,
    "clean.csv": as_csv,
    "excel.CSV": lambda rows: on_windows("sep=;\n" + as_csv(shouted(rows), delimiter=";") + ";\n\n"),
    "old mac.csv": lambda rows: as_csv(rows, quoting=csv.QUOTE_ALL).replace("\n", "\r"),
    "pandas.csv": lambda rows: as_csv([{"": number} | row for number, row in enumerate(rows)]),
    "trailing.csv": lambda rows: "\n" + as_csv([row | {"": ""} for row in rows]),
    "spaced.csv": lambda rows: as_csv(rows, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "tabs.tsv": lambda rows: as_csv(rows, delimiter="\t"),
    "данные.parquet": lambda rows: as_parquet(shouted(rows)),
}


def save(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def rows_of(*columns):
    return [dict(zip(columns, pair, strict=True)) for pair in PAIRS]


@pytest.mark.parametrize("name", SAVED)
def test_every_reader_gets_the_clean_files_rows(tmp_path, name):
    def saved(*columns):
        return save(tmp_path / name, SAVED[name](rows_of(*columns)))

    assert read_splits("gsm8k", str(saved("question", "answer")), "test", None)["test"] == rows_of("question", "answer")
    assert read_prompts(saved("prompt", "contains")) == [GoldenPrompt(prompt=a, contains=b) for a, b in PAIRS]
    assert read_texts(saved("text", "id")) == [Text(id, text) for text, id in PAIRS]


cell = st.text(st.characters(codec="utf-8", exclude_characters="\r") | st.sampled_from(',;"\t\n '), max_size=12)


@given(st.lists(st.tuples(cell, cell), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_any_cells_come_back_from_csv(tmp_path_factory, pairs, delimiter):
    rows = [{"first": first, "n": str(n), "last": last} for n, (first, last) in enumerate(pairs)]
    path = save(tmp_path_factory.getbasetemp() / "any.csv", on_windows(as_csv(rows, delimiter=delimiter)))
    assert [row.fields for row in read_rows(path)] == rows


@given(st.sampled_from(list(SAVED)), st.integers(0, 400), st.integers(0, 30), st.binary(max_size=3))
def test_any_damage_gives_rows_or_a_message(tmp_path_factory, name, at, cut, inserted):
    path = save(tmp_path_factory.getbasetemp() / name, SAVED[name](rows_of("prompt", "contains")))
    path.write_bytes(path.read_bytes()[:at] + inserted + path.read_bytes()[at + cut :])
    try:
        assert read_prompts(path)
    except UsageError as error:
        assert name in str(error)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.jsonl", "\ufeff\r\n \n", "is empty"),
        ("p.json", "[]", "is empty"),
        ("p.csv", "prompt;id\n;\n", "is empty"),
        ("p.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}', "line 3, is not valid JSON"),
        ("p.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1, .* 'prompt' twice"),
        ("p.jsonl", '{"Prompt": "a", "PROMPT": "b"}', "line 1, has both"),
        ("p.jsonl", '{"prompt": "a"}\n{"promt": "b"}', "line 2, has no 'prompt'.* Rename 'promt'"),
        ("p.jsonl", '{"prompt": "a"}\n{"prompt": null}', "line 2, has no value"),
        ("p.jsonl", '{"prompt": "a"}\n"b"', "line 2, is not a JSON object"),
        ("p.jsonl", '{"prompt": "a", "id": 7}\n{"prompt": "b", "id": "7"}', "line 2, repeats the id '7' of line 1"),
        ("p.jsonl", '{"prompt": "a", "regex": "("}', "line 1: regex: not a regular expression"),
        ("p.jsonl", "[" * 10**5, "nested too deeply"),
        ("p.jsonl", '{"prompt": "a"}\n{"prompt": "café"}'.encode("cp1252"), "line 2, is not UTF-8"),
        ("p.jsonl", '{"prompt": "a"}'.encode("utf-16"), "line 1, is not UTF-8"),
        ("p.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("p.json", '[{"prompt": "a"}, {"prompt": ["b"]}]', "item 2: prompt: should be text"),
        ("p.json", '[\n{"prompt": "a"}\n{"prompt": "b"}\n]', "line 3, is not valid JSON"),
        ("p.csv", "My prompts,\nprompt,id\na,1\n", "line 2, .* any title above"),
        ("p.csv", "prompt,id\n,1\n", "line 2, has no text"),
        ("p.txt", "Once upon a time", "line 1, is not valid JSON"),
        ("p.csv", "prompt,contain\na,b\n", "line 2: .*Did you mean 'contains'"),
        ("p.csv", 'prompt\n"a\nb"\nOne, two\n', "line 4, has 2 cells"),
        ("p.csv", "prompt,id\na\n", "line 2, has 1 cells"),
        ("p.csv", 'prompt,id\na,1\n"b,2\nc,3\n', "line 3, is not valid CSV"),
        ("p.csv", "prompt,prompt\na,b\n", "line 1, has the column 'prompt' twice"),
        ("p.csv", "prompt,id\na,1\n\ufeffprompt,id\nb,2\n", "line 3, is the header again"),
        ("p.csv", "prompt,chat\na,maybe\n", "line 2: chat"),
        ("p.parquet", b"PAR1", "Parquet"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_read_is_named(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        read_prompts(save(tmp_path / name, content))


def test_a_line_past_the_limit(moecheck, tmp_path):
    result = moecheck("garble", save(tmp_path / "long.txt", "Short.\n" + "x" * (LONGEST_LINE + 1)))
    assert result.code == 2 and "line 2, is longer than the limit" in result.err


def test_a_spreadsheets_flags_and_blanks(tmp_path):
    path = save(tmp_path / "p.csv", "ID;Prompt;Chat;Contains\n1;Hi, you;TRUE;\n;Bye;;010\n")
    expected = [GoldenPrompt(id="1", prompt="Hi, you", chat=True), GoldenPrompt(prompt="Bye", contains="010")]
    assert read_prompts(path) == expected


def test_garble_judges_an_empty_reply_and_refuses_an_empty_file(moecheck, tmp_path):
    result = moecheck("garble", save(tmp_path / "t.csv", 'Text\nIt is Lima.\n\n""\n'), "--json")
    assert [sample["reasons"] for sample in result.json["samples"]] == [[], ["empty"]]
    assert moecheck("garble", save(tmp_path / "t.txt", "")).code == 2


def test_a_folder_has_each_split_in_one_file_or_in_all_its_shards(tmp_path):
    rows = rows_of("question", "answer")

    def read():
        return read_splits("gsm8k", str(tmp_path), "test", "train")

    save(tmp_path / "test-00000-of-00002.parquet", as_parquet(rows[:2]))
    with pytest.raises(UsageError, match="all its shards"):
        read()
    save(tmp_path / "test-00001-of-00002.parquet", as_parquet(rows[2:]))
    with pytest.raises(UsageError, match="no file for the train split"):
        read()
    save(tmp_path / "Train.csv", as_csv(rows[:1]))
    assert read() == {"test": rows, "train": rows[:1]}
    save(tmp_path / "train.jsonl", as_lines(rows))
    with pytest.raises(UsageError, match="Train.csv, train.jsonl"):
        read()


def test_another_tasks_columns_are_those_of_its_templates(tmp_path):
    config = {"output_type": "multiple_choice", "doc_to_text": "Q: {{question | trim}}", "doc_to_target": "gold"}

    def read(name, content):
        return read_splits("quiz", str(save(tmp_path / name, content)), "test", None, config)["test"]

    assert read("q.jsonl", '{"Question": "Why?", "GOLD": 1}')[0].items() >= {"question": "Why?", "gold": 1}.items()
    assert read("q.csv", "id,question,gold\n1,Why?,B")[0]["gold"] == "B"
    for name, content, message in [
        ("q.jsonl", '{"question": "Why?", "label": 1}', "line 1, has no 'gold'"),
        ("q.jsonl", '{"question": "Why?", "gold": 1}\n{"gold": 0}', "line 2, has no 'question'"),
        ("q.csv", "question,gold\nWhy?,1", "CSV cannot say"),
    ]:
        with pytest.raises(UsageError, match=message):
            read(name, content)


def test_a_baseline_from_clean_files_judges_a_run_on_a_spreadsheets(moecheck, recipe, tmp_path):
    def flags(name):
        prompts = save(tmp_path / f"prompts {name}", SAVED[name](rows_of("prompt", "id")))
        data = save(tmp_path / name, SAVED[name](rows_of("question", "answer")))
        golden = {"builtin_prompts": False, "prompt_file": prompts.name, "batch_sizes": [3], "max_tokens": 3}
        tasks = {"gsm8k": {"data": data.name, "shots": 0, "max_tokens": 3}}
        return recipe(checks=["golden", "gsm8k"], golden=golden, tasks=tasks), "--json"

    assert moecheck("record", *flags("clean.jsonl")).code == 0
    result = moecheck("run", *flags("excel.CSV"))
    assert result.code == 0 and result.check("gsm8k")["metrics"]["items"] == 3
    assert result.check("golden")["summary"].startswith("3 prompts")


def test_an_lm_eval_task_finds_its_column_in_another_letter_case(tmp_path):
    from moecheck.checks.tasks.definition import load_tasks
    from moecheck.config.recipe import TaskSettings

    config = {"task": "quiz", "dataset_path": "json", "test_split": "test", "doc_to_text": "question"}
    definition = save(tmp_path / "quiz.yaml", json.dumps(config | {"doc_to_target": "answer"}))
    data = save(tmp_path / "quiz.csv", SAVED["excel.CSV"](rows_of("question", "answer")))
    (task,) = load_tasks(str(definition), TaskSettings(data=str(data)))
    assert [(task.doc_to_text(doc), task.doc_to_target(doc)) for doc in task.eval_docs] == PAIRS
