"""A server's reports name its own environment and kernels, and never moecheck's in their place."""

from pathlib import Path

import lxml.html
import pytest
from made_up_history import broken, result
from markdown_it import MarkdownIt

from moecheck.checks.comparability import changed_libraries
from moecheck.compare.verdict import CheckResult, Table, Verdict
from moecheck.nightly.summary import summarize
from moecheck.reports.history.overview import Overview
from moecheck.reports.history.story import story
from moecheck.reports.junit import junit
from moecheck.reports.markdown import verdict_markdown
from moecheck.reports.page import run_page
from moecheck.reports.run_report import RunReport, decode
from moecheck.reports.terminal import verdict_text
from moecheck.store.ran import Kernel, Ran, ServerEnvironment
from moecheck.store.snapshot import Manifest

OWN = {"python": "3.11.2", "moecheck": "3.0.0", "torch": "2.13.0+cpu", "numpy": "2.1"}
SERVER = {
    "libraries": {"python": "3.12.9", "torch": "2.11.0+metax", "vllm": "0.35.0"},
    "plugins": {"vllm-metax": "0.13.0"},
    "devices": ["MetaX C500"] * 2,
    "driver": "3.1.0",
    "variables": ["MACA_FUSED_MOE"],
}
NAMES = [f"void cutlass::Kernel{n}<{'cute::tuple<cute::C<128>, float*>, ' * 5}int>(Params const&)" for n in range(30)]
GITHUB_LIMIT = 65_536


def kernel(**fields):
    plain = {"name": "TritonExperts", "layers": [0, 1], "weights": None, "activations": None, "from_tokens": 1}
    return Kernel(**plain | fields)


def served(kernels=(), **changes):
    server = ServerEnvironment(**SERVER | changes)
    return Ran(engine="vllm", engine_version="0.35.0", model="org/moe", kernels=list(kernels), server=server)


def report_of(ran, requested=None, tables=()):
    checks = [CheckResult("audit", "2 layers are right", tables=list(tables))]
    report = RunReport(Verdict(requested or {}, ran, checks), "moecheck audit --engine vllm", libraries=OWN)
    return decode(report.encode(), Path("verdict.json"))


def as_html(markdown):
    return lxml.html.fragment_fromstring(MarkdownIt().enable("table").render(markdown), create_parent="div")


def test_every_report_has_the_servers_own_environment():
    report = report_of(served([kernel(distribution="vllm-metax")]))
    title = "TritonExperts (from vllm-metax 0.13.0) in layers"
    for text in (verdict_markdown(report), run_page(report), junit(report.verdict).decode()):
        for expected in (title, "torch 2.11.0+metax", "2 x MetaX C500", "3.1.0", "MACA_FUSED_MOE"):
            assert expected in text
        assert OWN["torch"] not in text and OWN["python"] not in text
    assert title in verdict_text(report.verdict)
    assert "TritonExperts in layers" in verdict_text(report_of(served([kernel(distribution="vllm")])).verdict)


@pytest.mark.parametrize(
    ("ran", "requested", "is_local"),
    [(Ran(engine="llamacpp"), {}, False), (Ran(), {"engine": "vllm"}, False), (Ran(engine="transformers"), {}, True)],
)
def test_moechecks_torch_is_listed_only_where_it_ran_the_model(ran, requested, is_local):
    report = report_of(ran, requested)
    for text in (verdict_markdown(report), run_page(report)):
        assert "moecheck 3.0.0" in text
        assert (OWN["torch"] in text) == is_local


def test_long_lists_are_folded_and_each_is_given_once():
    kernels = [kernel(device_kernels=NAMES), kernel(name="DeepGemmExperts", from_tokens=128, device_kernels=NAMES)]
    report = report_of(served(kernels, variables=[f"VLLM_SWITCH_{number}" for number in range(40)]))
    for page in (as_html(verdict_markdown(report)), lxml.html.fromstring(run_page(report))):
        folded = "".join(page.xpath("//details//text()"))
        assert all(page.text_content().count(name) == folded.count(name) == 1 for name in NAMES)
        assert "DeepGemmExperts in layers 0, 1 from 128 tokens" in folded
    assert "VLLM_SWITCH_39" in "".join(as_html(verdict_markdown(report)).xpath("//details//text()"))


def test_the_markdown_fits_a_pull_request():
    kernels = [kernel(layers=[n], device_kernels=[f"{name} {n}" for name in NAMES * 2]) for n in range(12)]
    report = report_of(served(kernels), tables=[Table("Rows", ["row"], [["é" * 50]] * 2000)])
    markdown = verdict_markdown(report)
    assert GITHUB_LIMIT / 2 < len(markdown.encode()) < GITHUB_LIMIT
    assert "2 layers are right" in markdown and "vllm-metax 0.13.0" in markdown and "... and 20 more" in markdown
    assert "left out" in as_html(markdown).xpath("./p[last()]")[0].text
    assert "left out" not in verdict_markdown(report, max_bytes=10**6)


LOCAL, NO_AGENT = Ran(engine="transformers"), Ran(engine="vllm", engine_version="0.26.0")


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (served(), served(), {}),
        (served(), served(driver="3.2.0"), {"driver": ["3.1.0", "3.2.0"]}),
        (served(plugins={}), served(), {"vllm-metax": [None, "0.13.0"]}),
        (served(), served(plugins={}), {"vllm-metax": ["0.13.0", None]}),
        (NO_AGENT, served(), {"vllm": ["0.26.0", "0.35.0"]}),
        (served(), NO_AGENT, {"vllm": ["0.35.0", "0.26.0"]}),
        (LOCAL, NO_AGENT, {}),
        (LOCAL, served(), {"python": ["3.11.2", "3.12.9"], "torch": ["2.12.0", "2.11.0+metax"]}),
        (LOCAL, LOCAL, {"torch": ["2.12.0", "2.13.0+cpu"]}),
    ],
)
def test_a_baseline_is_compared_by_what_ran_the_model(before, after, expected):
    baseline = Manifest(ran=before, environment={"libraries": OWN | {"torch": "2.12.0"}})
    assert changed_libraries(baseline, Manifest(ran=after, environment={"libraries": OWN})) == expected


def night_of(ran):
    return summarize(report_of(ran).verdict)["versions"]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (night_of(served(variables=[])), night_of(served()), "server variable MACA_FUSED_MOE none → set"),
        (night_of(served()), night_of(served(plugins={"vllm-metax": "0.14"})), "server vllm-metax 0.13.0 → 0.14"),
        (night_of(served()), night_of(NO_AGENT), "engine 0.35.0 → 0.26.0"),
        # As earlier releases stored them.
        ({"torch": "2.12", "engine": "0.35.0"}, night_of(served()), "none"),
        ({"torch": "2.12"}, {"torch": "2.13"}, "moecheck's torch 2.12 → 2.13"),
    ],
)
def test_two_nights_are_compared_by_the_servers_environment(before, after, expected):
    fields = {"engine": "vllm", "figures": {"audit: worst error": {"value": 0.0}}}
    nights = [result(0, versions=before, **fields), result(1, versions=after, **fields, **broken())]
    (chapter,) = story(Overview(nights).cells[0])
    assert dict(chapter.facts)["versions changed"] == expected
