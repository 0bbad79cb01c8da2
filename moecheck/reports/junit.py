"""The verdict as JUnit XML: one test case for each check."""

from xml.etree import ElementTree

from moecheck.compare.verdict import CheckResult, Verdict
from moecheck.reports.advice import lead, what_it_is
from moecheck.reports.environment import server_facts
from moecheck.reports.text import inert
from moecheck.reports.wording import excerpts, facts

TAGS = {"fail": "failure", "error": "error", "skipped": "skipped"}
COUNTS = {"fail": "failures", "error": "errors", "skipped": "skipped"}


def junit(verdict: Verdict) -> bytes:
    statuses: list[str] = [check.status for check in verdict.checks]
    counts = {"tests": str(len(statuses)), **{name: str(statuses.count(status)) for status, name in COUNTS.items()}}
    # The target is part of a case's name, or CI servers would merge the cases of several runs.
    target = " ".join(
        str(verdict.requested[key]) for key in ("model", "backend", "quant") if verdict.requested.get(key)
    )
    name = inert(f"moecheck {target}".strip())
    suites = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(suites, "testsuite", {"name": name, **counts})
    properties = ElementTree.SubElement(suite, "properties")
    notes = [("note", note) for note in verdict.notes]
    for key, fact in [*lead(verdict), *facts(verdict), *server_facts(verdict.ran), *notes]:
        ElementTree.SubElement(properties, "property", name=key, value=inert(fact))
    for check in verdict.checks:
        _fill(ElementTree.SubElement(suite, "testcase", classname=name, name=inert(check.name)), check)
    ElementTree.indent(suites)
    return ElementTree.tostring(suites, encoding="utf-8", xml_declaration=True) + b"\n"


def _fill(case: ElementTree.Element, check: CheckResult) -> None:
    if check.status in TAGS:
        problem = ElementTree.SubElement(case, TAGS[check.status], message=inert(check.summary))
        problem.text = "\n".join(f"- {inert(finding.message)}" for finding in check.findings)
    lines = list(filter(None, [what_it_is(check), check.summary, *check.notes]))
    for pair in check.texts:
        lines += [f"{pair.title}, {side.label}: {side.shared}{side.diverged or ''}" for side in excerpts(pair)]
    ElementTree.SubElement(case, "system-out").text = "\n".join(f"- {inert(line)}" for line in lines)
