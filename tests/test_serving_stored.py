"""A run of `serving` after it is stored: read back, judged again, accepted and reported."""

import json
from pathlib import Path
from xml.etree import ElementTree

import lxml.html
import pytest
from markdown_it import MarkdownIt
from stand_in_traffic import MARKUP

from moecheck.checks.judging import judge
from moecheck.checks.registry import read_snapshot


@pytest.mark.slow
def test_a_stored_run_is_judged_as_it_was(serve, moecheck):
    assert serve("healthy", "--baseline", "b", command="record").code == 0
    assert judge(None, read_snapshot(Path("b"))).outcome == "pass"
    failed = serve("prefix hit", "--baseline", "b")
    again = moecheck("diff", "b", "r", "--json")
    assert (failed.code, again.code) == (1, 1) and again.check("serving") == failed.check("serving")
    refused = moecheck("accept", "r")
    assert refused.code == 2 and "it fails serving" in refused.err

    assert serve("healthy", "--baseline", "b", seed=1).code == 0 and not Path("r/serving-trigger.jsonl").exists()
    assert moecheck("accept", "r").code == 0
    assert Path("b/serving.jsonl").read_bytes() == Path("r/serving.jsonl").read_bytes()


def test_a_replys_text_stays_text_in_every_report(serve, moecheck):
    result = serve("writes markup")
    check = result.check("serving")
    unlikely, wrong_text = check["findings"]
    assert (unlikely["cause"], wrong_text["cause"]) == ("unlikely tokens", "text differs from its tokens")
    assert MARKUP in check["texts"][0]["text"]

    assert moecheck("report", "r", "--out", "again.html", "--out", "again.md").code == 0
    markdown = MarkdownIt("commonmark").enable("table")
    pages = [Path(name).read_text() for name in ("r/report.html", "again.html")]
    pages += [markdown.render(Path(name).read_text()) for name in ("r/verdict.md", "again.md")]
    for content in pages:
        page = lxml.html.fromstring(content)
        shown = [unlikely["message"], check["tables"][0]["rows"][0][3], "<img src=x onerror=alert(1)> **b**"]
        assert all(text in page.text_content() for text in shown)
        assert not page.xpath("//script | //img | //a[contains(@href, 'x.invalid')]") and "\x1b" not in content
    failure = ElementTree.parse("r/junit.xml").find("testsuite/testcase[@name='serving']/failure")
    assert unlikely["message"] in failure.text and wrong_text["message"] in failure.text
    assert json.loads(Path("r/verdict.json").read_text())["checks"][0]["findings"] == check["findings"]
