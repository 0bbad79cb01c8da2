"""What a model writes stays text in every output."""

import csv
import json
import re
from xml.etree import ElementTree

import lxml.html
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up_history import broken, result, write
from markdown_it import MarkdownIt

from moecheck.cli.exits import conclude
from moecheck.compare.verdict import CheckResult, Finding, SideBySide, Table, Verdict
from moecheck.reports.junit import junit
from moecheck.reports.markdown import bullets, escape, table, verdict_markdown
from moecheck.reports.page import run_page
from moecheck.reports.run_report import RunReport
from moecheck.reports.text import inert
from moecheck.store.history import Figure, verdict_file
from moecheck.store.ran import Ran

PIECES = [
    *("=cmd|' /C calc'!A0", "</script><script>alert(1)</script>", '"><img src=x onerror=alert(2)>', "\x1b[2J\x1b[31m"),
    *("[/red][bold]:smile:", "a|b\\|c", "`x` ``` **y** _z_ ~~w~~ $m$", "\x00\ud800\ufffe\u202e", "\r\n::error::boom"),
    *(
        "\n##[error]boom",
        "[a](http://x.invalid) ![b](c) www.x.invalid @all #1",
        "]]> &amp; {{ 7 * 7 }} %0A",
        "\n# 1. -",
    ),
]
HOSTILE = "".join(PIECES)
CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\u202e]")
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
MARKDOWN_TAGS = {"div", "h2", "h3", "h4", "p", "ul", "li", "strong", "pre", "code", "b", "br", "blockquote", "details"}
MARKDOWN_TAGS |= {"summary", "table", "thead", "tbody", "tr", "th", "td"}


def hostile_report():
    """With the text in every place that can hold any."""
    texts = [SideBySide(HOSTILE, HOSTILE, HOSTILE, "sound"), SideBySide("alone", "", HOSTILE, None)]
    tables = [Table(HOSTILE, [HOSTILE], [[piece] for piece in [*PIECES, "::error::first in its line"]])]
    check = CheckResult(HOSTILE, HOSTILE, {}, [Finding(HOSTILE)], ["::warning::x", HOSTILE], tables, texts)
    ran = {"model": HOSTILE, "backend": HOSTILE, "evidence": [HOSTILE], "unverified": [HOSTILE]}
    kernel = {"name": HOSTILE, "distribution": HOSTILE, "device_kernels": [HOSTILE, "```", "</details><img src=x>"]}
    kernel |= {"layers": [0], "weights": None, "activations": None, "from_tokens": 1}
    server = {"libraries": {HOSTILE: HOSTILE}, "plugins": {HOSTILE: HOSTILE}, "driver": "<img src=x> @all"}
    server |= {"devices": [HOSTILE], "variables": [HOSTILE]}
    ran |= {"engine": "vllm", "kernels": [kernel], "server": server}
    return RunReport(Verdict(ran, Ran(**ran), [check], ["::notice::x", HOSTILE], HOSTILE), HOSTILE, commit=HOSTILE)


def hostile_history(folder):
    figures = {inert(HOSTILE): Figure(value=-1.0, low=-2.0, high=0.0)}
    fields = {"model": HOSTILE, "commit": HOSTILE, "drift": [HOSTILE], "figures": figures}
    good = result(0, HOSTILE, HOSTILE, versions={HOSTILE: "1"}, **fields)
    bad = result(1, HOSTILE, HOSTILE, versions={HOSTILE: HOSTILE}, **fields, **broken(HOSTILE, HOSTILE))
    verdict_file(write(folder, [good, bad]), bad).write_bytes(hostile_report().encode())
    return folder


def rendered(markdown):
    return lxml.html.fragment_fromstring(MARKDOWN.render(markdown), create_parent="div")


def tags(tree):
    return {node.tag for node in tree.iter() if isinstance(node.tag, str)}


def runner_commands(log):
    return [line for line in log.split("\n") if line.lstrip().startswith("::") or "##[" in line]


@pytest.mark.parametrize("as_json", [False, True])
def test_on_a_terminal_and_under_github_actions(capsys, monkeypatch, tmp_path, as_json):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    conclude(hostile_report().verdict, as_json)
    out, err = capsys.readouterr()
    warning, error = runner_commands(out + err)
    assert re.fullmatch(r"::warning title=[^:,]*::.*", warning) and re.fullmatch(r"::error title=[^:,]*::.*", error)
    assert not CONTROLS.search(out + err) and "##[" not in out + err and "%0A" not in error
    if as_json:
        assert json.loads(out)["checks"][0]["texts"][0]["text"] == HOSTILE
    else:
        assert "\\x1b[2J\\x1b[31m[/red][bold]:smile:" in out
    assert tags(rendered((tmp_path / "summary.md").read_text())) <= MARKDOWN_TAGS


def test_in_markdown():
    markdown = verdict_markdown(hostile_report())
    page = rendered(markdown)
    assert tags(page) <= MARKDOWN_TAGS and not CONTROLS.search(markdown)
    assert page.xpath("//table[last()]//tr[1]/td[3]")[0].text_content() == f"» {inert(HOSTILE)}"


@given(st.lists(st.sampled_from([*PIECES, *"\\`*_[]<>&|~#-+=!:.() 1a\n"]) | st.text(), min_size=1).map("".join))
def test_any_text_is_itself_in_a_list_and_in_a_table(text):
    page = rendered(f"{bullets([escape(text)])}\n\n{table(['a', 'b'], [[escape(text), 'end']])}")
    assert [node.text_content() for node in page.xpath("//li | //td")] == [inert(text).strip()] * 2 + ["end"]
    assert not page.xpath("//li/* | //td/*")


def test_in_junit():
    failure = ElementTree.fromstring(junit(hostile_report().verdict)).find("testsuite/testcase/failure")
    assert failure.get("message") == inert(HOSTILE) and inert(HOSTILE) in failure.text


def test_on_a_runs_page():
    content = run_page(hostile_report())
    page = lxml.html.fromstring(content)
    assert not tags(page) & {"script", "img"} and not CONTROLS.search(content)
    assert page.xpath("//mark")[1].text == "\n".join(map(inert, HOSTILE.split("\n")))


def test_in_a_historys_page_markdown_and_csv(moecheck, tmp_path):
    hostile_history(tmp_path / "history")
    assert moecheck("report", "history", "--out", "r.html", "--out", "r.md", "--out", "r.csv").code == 0
    page = lxml.html.parse(tmp_path / "r.html")
    data, _library = page.xpath("//script")
    assert not page.xpath("//img") and json.loads(data.text)["figures"][0][0] == inert(HOSTILE)
    assert tags(rendered((tmp_path / "r.md").read_text())) <= MARKDOWN_TAGS
    with (tmp_path / "r.csv").open(newline="") as file:
        rows = list(csv.reader(file))
    assert len(rows) == 3 and f"'{inert(HOSTILE)}" in rows[2]
    assert {cell for row in rows for cell in row if cell.startswith(tuple("=+-@"))} == {"-1.0", "-2.0"}
