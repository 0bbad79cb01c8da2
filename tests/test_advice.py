"""A failed run's verdict, for a reader who has never heard of moecheck."""

import json
import re
import shlex
import subprocess
import sys
from importlib.metadata import version
from xml.etree import ElementTree

import lxml.html
import pytest
from test_reproduce import KERNEL

from moecheck.causes import Cause
from moecheck.checks.registry import read_snapshot
from moecheck.compare.verdict import CheckResult, Finding, Verdict, percent
from moecheck.reports.advice import lead
from moecheck.store.folder import write_baseline
from moecheck.store.ran import Ran

DEAD = "dead-expert:layer=1,expert=2"


def git(*arguments):
    subprocess.run(["git", "-c", "user.name=t", "-c", "user.email=t@example.org", *arguments], check=True)


def test_every_report_leads_with_the_cause_and_a_step_that_works(moecheck, model, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/plain.py").write_text(KERNEL)
    result = moecheck("audit", "--model", model(), "--backend", f"{tmp_path}/src/plain.py:broken", "--out", "my run")
    cause, step = result.out.splitlines()[:2]
    assert cause.startswith("Cause      audit: Layers 0-2, expert 3") and "of the correct value, limit" in cause
    assert step.startswith("Next step") and "Runs each Mixture-of-Experts layer alone" in result.out

    repeated = subprocess.run([sys.executable, *shlex.split(re.search("`python (.*?)`", step)[1])], capture_output=True)
    assert repeated.returncode == 1 and b"experts in every wrong row: 3" in repeated.stdout, repeated.stderr

    markdown = (tmp_path / "my run/verdict.md").read_text().split("\n\n")
    assert markdown[1].startswith("**Cause:** audit: Layers 0-2") and "<code>python 'my run/" in markdown[2]
    assert "--model PATH_TO/mixtral" in markdown[3] and markdown[4].startswith("PATH_TO stands for a folder")
    page = lxml.html.parse(tmp_path / "my run/report.html")
    assert page.xpath("//section/*[1][@class='lead']//strong/text()") == ["Cause", "Next step"]
    assert "reproduce.py" in ElementTree.parse(tmp_path / "my run/junit.xml").find(".//*[@name='Next step']").get(
        "value"
    )


@pytest.mark.parametrize(("fault", "worst"), [(DEAD, pytest.approx(1, rel=0.01)), ("nan-expert", None)])
def test_max_error_counts_the_rows_that_failed(moecheck, model, fault, worst):
    result = moecheck("audit", "--model", model(), "--layers", "1", "--inject", fault, "--json")
    metrics = result.check("audit")["metrics"]
    assert metrics["max_error"] == worst and metrics["worst_error"] < 1e-4


def test_a_changed_output_has_units_and_names_the_changed_libraries(moecheck, recipe, baseline, tmp_path):
    older = read_snapshot(baseline())
    older.manifest.environment["libraries"]["torch"] = "2.0.0"
    write_baseline(older, tmp_path / "older", replace=False)
    out = moecheck(
        "run", recipe(), "--only", "replay", "--baseline", "older", "--inject", "routed-scale", "--out", "o"
    ).out
    assert re.search(r"mean top-20 KL \S+ nats is over \S+ nats", out)
    assert f"changed    torch {version('torch')} (baseline: 2.0.0)\n" in out and "other versions of torch" in out
    assert json.loads((tmp_path / "o/verdict.json").read_text())["changed_libraries"] == {
        "torch": ["2.0.0", version("torch")]
    }


def test_uncommitted_changes_are_shown_but_a_runs_own_files_are_none(moecheck, model, tmp_path, monkeypatch):
    def markdown():
        assert moecheck("audit", "--model", model(), "--layers", "0", "--out", "out").code == 0
        return (tmp_path / "out/verdict.md").read_text()

    monkeypatch.delenv("MOECHECK_COMMIT", raising=False)
    (tmp_path / "kernel.cu").write_text("// first\n")
    git("init", "-q"), git("add", "."), git("commit", "-qm", "first")
    assert "**commit:**" in markdown() and "uncommitted" not in markdown()
    (tmp_path / "kernel.cu").write_text("// second\n")
    assert "with uncommitted changes" in markdown()


@pytest.mark.slow
def test_accept_says_that_a_failed_audit_will_fail_again(moecheck, recipe, kernel):
    target = [recipe(), "--only", "audit,replay", "--baseline", "base"]
    assert moecheck("record", *target).code == 0
    assert moecheck("run", *target, "--backend", kernel("expert_2_hot"), "--keep-going", "--out", "new").code == 1
    accept = ["accept", "new", "--force", "--reason", "meant"]
    assert moecheck(*accept, "--dry-run", "--json").json["still_fails"] == ["audit"]
    out = moecheck(*accept).out
    assert "would still fail audit." in out and "Accepted" not in out


def test_the_audit_leads_and_none_of_its_causes_is_sent_to_accept():
    def lines(*checks):
        return dict(lead(Verdict({"model": "m"}, Ran(), list(checks), baseline="base")))

    changed = CheckResult("replay", "", findings=[Finding("It changed.")])
    assert "moecheck accept" in lines(changed)["Next step"]
    for cause in Cause:
        shown = lines(changed, CheckResult("audit", "", findings=[Finding("It broke.", cause, source="kernel")]))
        assert shown["Cause"] == "audit: It broke." and "moecheck accept" not in shown["Next step"]


def test_a_pass_has_no_lead_and_no_verdict_is_no_blame():
    assert lead(Verdict({}, Ran(), [CheckResult("audit", "fine")])) == []
    stopped = dict(lead(Verdict({}, Ran(), [CheckResult("audit", "Out of memory.", otherwise="error")])))
    assert stopped["Cause"] == "audit: Out of memory." and "nothing for or against" in stopped["Next step"]


def test_a_percentage_has_no_exponent():
    assert [percent(share) for share in (4.7e-7, 0.025, 12.0)] == ["0.000047%", "2.5%", "1200%"]
