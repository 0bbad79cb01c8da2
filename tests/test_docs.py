"""The manual names only commands, flags and places that exist, and every flag."""

import re

import pytest
from hints import FLAGS, flags_in

from moecheck.agent_client.step_faults import STEP_FAULTS
from moecheck.auditor.faults.catalogue import FAULTS
from moecheck.config.files import PACKAGE

ROOT = PACKAGE.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_links(page):
    text = page.read_text(encoding="utf-8")
    for name, rest in re.findall(r"(?:^    .*?|`)\bmoecheck ([a-z]+)([^`#\n]*)", text, re.MULTILINE):
        assert flags_in(rest) <= FLAGS[name], rest
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_every_flag_is_listed():
    assert flags_in(" ".join(set().union(*FLAGS.values()))) <= flags_in((ROOT / "docs/commands.md").read_text("utf-8"))


def test_every_fault_is_described_once():
    table = (ROOT / "docs/audit.md").read_text("utf-8").partition("| fault | what it does |")[2].partition("\n\n")[0]
    assert sorted(re.findall(r"^\| `([^`]+)` \| \w", table, re.MULTILINE)) == sorted(FAULTS)


def test_every_step_fault_is_described_once():
    table = (ROOT / "docs/trace.md").read_text("utf-8").partition("| step fault |")[2].partition("\n\n")[0]
    assert re.findall(r"^\| `([^`]+)` \| \w", table, re.MULTILINE) == list(STEP_FAULTS)
