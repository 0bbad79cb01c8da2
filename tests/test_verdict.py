import json
from pathlib import Path

import pytest

from moecheck.compare.verdict import CheckResult, Finding, Verdict
from moecheck.errors import UsageError
from moecheck.reports.run_report import RunReport, decode
from moecheck.store.ran import Ran

PASSED = CheckResult("replay", "same")
BLIND = CheckResult("gsm8k", "0 of 3", notes=["Underpowered."], could_fail=False)
SKIPPED = CheckResult("audit", "no way in", otherwise="skipped")
ERRED = CheckResult("golden", "no answer", otherwise="error")
FAILED = CheckResult("golden", "NaN", findings=[Finding("NaN.")], could_fail=False)


@pytest.mark.parametrize(("other", "outcome"), [(PASSED, "pass"), (ERRED, "error"), (FAILED, "fail")])
def test_a_check_that_could_not_fail_leaves_the_outcome_to_the_others(other, outcome):
    verdict = Verdict({}, Ran(), [BLIND, SKIPPED, other])
    verdict.require_evidence()
    assert verdict.outcome == outcome


@pytest.mark.parametrize("checks", [[BLIND], [SKIPPED], [BLIND, SKIPPED]])
def test_no_pass_where_nothing_could_have_failed(checks):
    verdict = Verdict({}, Ran(), checks)
    assert verdict.outcome == "error"
    with pytest.raises(UsageError, match=f"No check could be judged. {checks[0].name}: {checks[0].summary}"):
        verdict.require_evidence()


def test_stored_verdicts_decode_with_and_without_could_fail():
    document = json.loads(RunReport(Verdict({}, Ran(), [BLIND])).encode())
    assert decode(json.dumps(document), Path()).verdict.outcome == "error"
    del document["checks"][0]["could_fail"]
    assert decode(json.dumps(document), Path()).verdict.outcome == "pass"
