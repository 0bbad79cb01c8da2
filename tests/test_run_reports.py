"""The reports that every run writes, and what it says to GitHub Actions."""

import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import lxml.html
import pytest
import yaml

from moecheck.cli import app
from moecheck.compare.verdict import CheckResult, Verdict
from moecheck.config.loading import load_recipe
from moecheck.nightly.cells import plan_cells
from moecheck.reports.junit import junit
from moecheck.reports.markdown import verdict_markdown
from moecheck.reports.page import run_page
from moecheck.reports.run_report import RunReport
from moecheck.reports.terminal import print_verdict
from moecheck.store.ran import Ran

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def actions(monkeypatch, tmp_path):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    (tmp_path / "summary.md").write_text("an earlier command's\n")
    return tmp_path / "summary.md"


def test_a_failed_run_reports_in_every_form(moecheck, recipe, baseline, actions, tmp_path):
    fault = "dead-expert:layer=1,expert=2"
    result = moecheck("run", recipe(), "--baseline", baseline(), "--inject", fault, "--out", "out", "--json")
    finding = result.check("audit")["findings"][0]["message"]
    markdown = (tmp_path / "out/verdict.md").read_text()
    command = f"moecheck run recipe.yaml --baseline PATH_TO/snapshot --inject {fault} --out out --json"
    for expected in ("FAIL: audit, replay, golden", command, "grouped_mm: ", finding, "| Baseline | Candidate |"):
        assert expected in markdown and expected in actions.read_text()
    assert actions.read_text().startswith("an earlier command's\n")
    assert f"::error title=moecheck%3A audit::{finding.replace('%', '%25')}\n" in result.err

    cases = ElementTree.parse(tmp_path / "out/junit.xml").findall("testsuite/testcase[failure]")
    assert [case.get("name") for case in cases] == ["audit", "replay", "golden"]

    page = lxml.html.parse(tmp_path / "out/report.html")
    first, second, _ = ([square.get("class") for square in row.findall("td")] for row in page.xpath("//tr[td[@title]]"))
    assert first == ["h0"] * 8 and second.pop(2) == "h7 x" and second == ["h0"] * 7
    assert page.xpath("//figure[@class='pair']//mark") and not page.xpath("//script | //*[@src]")
    assert moecheck("report", "out", "--out", "again.html", "--out", "again.md").code == 0
    assert (tmp_path / "again.html").read_bytes() == (tmp_path / "out/report.html").read_bytes()
    assert (tmp_path / "again.md").read_text() == markdown


def test_scores_come_with_their_stderr(moecheck, actions):
    from moecheck.config.files import SHIPPED

    shipped = next(SHIPPED.glob("baselines/*/quick/float32-none"))
    result = moecheck("diff", shipped, shipped)
    assert result.code == 0 and "::error" not in result.out
    assert "| Value | Stderr | Baseline |" in actions.read_text() and "| ± 0." in actions.read_text()


def test_a_command_that_gives_up_says_so_without_its_secret(moecheck, actions):
    result = moecheck("run", "missing.yaml", "--url", "http://user:hunter2@127.0.0.1:9/v1?key=hunter2", "--json")
    assert (result.code, result.json["verdict"]) == (2, "error") and "::error title=moecheck::The recipe" in result.err
    assert "--url http://127.0.0.1:9/v1 " in actions.read_text() and "hunter2" not in actions.read_text() + result.err


def test_every_report_says_what_a_server_left_unverified(capsys):
    ran = {"engine": "vllm", "engine_version": "0.32", "model": "m", "dtype": "bfloat16", "quant": "fp8", "tp": 2}
    ran |= {"backend": None, "kv_cache": "fp8", "evidence": ["Using fp8"], "unverified": ["backend"]}
    verdict = Verdict({"backend": "cutlass"}, Ran(**ran), [CheckResult("replay", "same")])
    print_verdict(verdict)
    report = RunReport(verdict)
    for text in (capsys.readouterr().out, verdict_markdown(report), run_page(report), junit(verdict).decode()):
        for phrase in ("no evidence of backend", "cutlass was asked for", "vllm 0.32, tp 2", "fp8 KV", "Using fp8"):
            assert phrase in text


def test_the_github_examples_pass_actionlint():
    if not shutil.which("actionlint"):
        pytest.skip("actionlint is not on PATH")
    found = subprocess.run(["actionlint", *EXAMPLES.glob("github-*.yml")], capture_output=True, text=True)
    assert found.returncode == 0, found.stdout + found.stderr


def test_the_examples_use_flags_and_keys_that_exist():
    import typer

    commands = typer.main.get_command(app).commands
    text = "".join(path.read_text() for path in EXAMPLES.glob("git*.yml"))
    calls = [call.split() for call in re.findall(r" moecheck (\w+ .* --.*)", text)]
    assert len(calls) >= 6 and all(yaml.safe_load(path.read_text()) for path in EXAMPLES.glob("git*.yml"))
    for name, *words in calls:
        flags = {flag for parameter in commands[name].params for flag in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= flags
    assert len(plan_cells(load_recipe(str(EXAMPLES / "nightly.yaml")), {}, [])) == 12
