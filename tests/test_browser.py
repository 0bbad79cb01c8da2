"""The pages in headless Chromium."""

import os
import re
import shutil
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from made_up_history import (
    FIRST_NIGHT,
    broken,
    healthy_figures,
    report_of_a_dead_expert,
    result,
    write,
    write_eventful,
)
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait
from test_text_stays_text import hostile_history

from moecheck.cli import invoke
from moecheck.reports.page import run_page
from moecheck.store.history import Figure, verdict_file

pytestmark = pytest.mark.slow

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("chromium and chromedriver are not on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in ["--headless", "--disable-gpu", "--no-first-run", *QUIET, *["--no-sandbox"] * is_root]:
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as started:
        yield started


@pytest.fixture(scope="module")
def eventful(tmp_path_factory):
    return drawn(write_eventful(tmp_path_factory.mktemp("eventful") / "history"))


def drawn(history):
    page = history.with_suffix(".html")
    assert invoke(["report", str(history), "--out", str(page)]) == 0
    return page


def visit(browser, path, width=1280, scheme="light", anchor=""):
    browser.get("about:blank")
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
    metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    browser.get(path.as_uri() + anchor)


def card(browser, backend):
    return browser.find_element("xpath", f"//article[contains(., '· {backend} ·')]")


def section_of(card):
    return card.find_element("xpath", "../h2").text


def opened(browser, backend):
    """The cell that its card's link leads to."""
    card(browser, backend).find_element("tag name", "a").click()
    return WebDriverWait(browser, 60).until(lambda _: browser.find_element("css selector", "details[open]:target"))


def all_of(parent, selector):
    return parent.find_elements("css selector", selector)


def is_in_sight(browser, element):
    """Once the reader has scrolled down to it, and never sideways."""
    script = """const [element] = arguments;
        scrollBy(0, element.getBoundingClientRect().top - innerHeight / 2);
        const box = element.getBoundingClientRect();
        const there = document.elementFromPoint(box.left + box.width / 2, box.top + box.height / 2);
        return box.left >= 0 && box.right <= innerWidth && element.contains(there);"""
    return browser.execute_script(script, element)


def wait_for(browser, selector, count):
    WebDriverWait(browser, 60).until(lambda _: len(browser.find_elements("css selector", selector)) == count)


def assert_sound(browser):
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.execute_script("const page = document.documentElement; return page.scrollWidth <= page.clientWidth")


@pytest.mark.parametrize("width", [1280, 375])
def test_the_pages_show_the_failure(moecheck, browser, recipe, baseline, tmp_path, width):
    moecheck("run", recipe(), "--baseline", baseline(), "--inject", "dead-expert:layer=1,expert=2", "--out", "out")
    visit(browser, tmp_path / "out/report.html", width)
    assert browser.find_element("tag name", "h1").text == "FAIL: audit, replay, golden"
    lead = browser.find_element("class name", "lead")
    assert "Layer 1, expert 2: expert dead" in lead.text and lead.rect["y"] + lead.rect["height"] < 700
    assert [code.text for code in all_of(lead, "code")] == ["python out/reproduce.py"]
    text = browser.find_element("tag name", "main").text
    assert "PATH_TO stands for" in text and "KL is their distance" in text and re.search(r"nats is over \S+ nats", text)
    assert browser.find_element("css selector", "td.x").get_attribute("title").startswith("layer 1, expert 2")
    assert_sound(browser)

    random = np.random.default_rng(0)
    cells = [(backend, quant) for backend in ("eager", "mine") for quant in ("none", "int8", "fp8")]
    results = [result(night, *cell, figures=healthy_figures(random)) for night in range(8) for cell in cells]
    results[-1] = results[-1].model_copy(update=broken())
    shutil.copy(tmp_path / "out/verdict.json", verdict_file(write(tmp_path / "history", results), results[-1]))
    moecheck("report", "history")
    visit(browser, tmp_path / "report.html", width)
    assert browser.find_element("tag name", "h1").text == "1 cell newly broken"
    assert "mine · fp8" in browser.find_element("id", "newly-broken").text
    wait_for(browser, ".trends .mark-symbol path", 5 * 8)
    assert all(browser.find_element("css selector", part).is_displayed() for part in ("td.x", ".pair mark"))
    browser.find_element("css selector", ".grid a.pass").click()
    wait_for(browser, ".trends .mark-line path", 2 * 5)
    assert_sound(browser)


def test_hostile_text_is_shown_and_not_run(moecheck, browser, tmp_path):
    moecheck("report", hostile_history(tmp_path / "history"))
    visit(browser, tmp_path / "report.html", 375)
    wait_for(browser, ".trends svg", 1)
    for selector in (".pair div + div mark", ".trends figcaption", ".card p"):
        assert "</script><script>alert(1)</script>" in browser.find_element("css selector", selector).text
    assert_sound(browser)


def test_a_night_that_left_out_the_failing_check_fixes_nothing(browser, eventful):
    visit(browser, eventful)
    partial = card(browser, "only-replay")
    assert section_of(partial) == "Not rechecked" and "did not recheck audit" in partial.text
    assert "--only" not in partial.find_element("class name", "command").text
    assert section_of(card(browser, "mended")) == "Fixed"
    assert all_of(opened(browser, "only-replay"), ".nights td")[0].text.startswith("pass, without audit")


def test_a_stopped_job_does_not_pass_and_a_dropped_cell_is_named(browser, eventful):
    visit(browser, eventful)
    stopped, dropped = card(browser, "stopped-job"), card(browser, "dropped-broken")
    assert section_of(stopped) == section_of(dropped) == "Not run"
    assert "55 days before" in stopped.text and "scaled x1.03" in dropped.text
    assert browser.find_element("xpath", "//tr[th='stopped-job']//a").text == "not run"
    assert re.search("long-gone-broken.*was broken.*scaled x1.03", browser.find_element("id", "no-longer-run").text)


def test_a_cell_that_is_opened_by_its_heading_gets_its_own_address(browser, eventful):
    visit(browser, eventful)
    opened(browser, "only-replay")
    other = all_of(browser, "#cells > details:not([open])")[0]
    heading = other.find_element("tag name", "summary")
    assert is_in_sight(browser, heading)
    scrolled = browser.execute_script("return scrollY")
    heading.click()
    wait_for(browser, f"#{other.get_attribute('id')}[open]:target", 1)
    assert browser.execute_script("return scrollY") == scrolled
    heading.click()
    assert not other.get_attribute("open")


def test_a_grid_link_opens_its_cell_a_second_time(browser, eventful):
    visit(browser, eventful)
    link = browser.find_element("css selector", ".grid a.pass")
    for _ in range(2):
        link.click()
        wait_for(browser, "details[open]:target", 1)
        browser.find_element("css selector", "details:target > summary").click()
        wait_for(browser, "details[open]:target", 0)


def test_the_tiles_add_up_to_the_cells(browser, eventful):
    visit(browser, eventful)
    counts = [int(tile.text) for tile in all_of(browser, ".tile b")]
    assert min(counts) > 0 and sum(counts) == len(all_of(browser, ".grid a")) == 14
    assert "14 cells" in browser.find_element("class name", "scope").text


@pytest.mark.parametrize(("days_ago", "is_overdue"), [(0, False), (55, True)])
def test_a_page_that_is_no_longer_written_says_so(browser, tmp_path, days_ago, is_overdue):
    night = result(0, started=datetime.now(UTC) - timedelta(days=days_ago))
    visit(browser, drawn(write(tmp_path / "history", [night])))
    assert browser.find_element("id", "overdue").is_displayed() == is_overdue


def test_a_crash_is_dated_apart_from_the_fault_before_it(browser, eventful):
    visit(browser, eventful)
    crashed = card(browser, "hot-then-crash")
    crash, before = (chapter.text for chapter in all_of(crashed, ".chapter"))
    assert "SIGSEGV" in crash and "0000000057..0000000058" in crash
    assert "x1.03" in before and "0000000055..0000000056" in before
    for place in (crashed, opened(browser, "hot-then-crash")):
        assert "--backend hot-then-crash" in place.find_element("class name", "command").text


def test_a_night_with_no_figure_keeps_its_place_on_the_axis_and_is_marked(browser, tmp_path):
    random = np.random.default_rng(0)
    mine = {night: result(night, "mine", figures=healthy_figures(random)) for night in (0, 2, 4, 5)}
    mine[1] = result(1, "mine", **broken("crashed"))
    mine[5] = mine[5].model_copy(update=broken())
    visit(browser, drawn(write(tmp_path / "history", [*mine.values(), *map(result, range(6))])))
    wait_for(browser, ".trends svg", 5)
    for chart in all_of(browser, ".trends svg"):
        marks = all_of(chart, ".mark-symbol path, .role-mark text")
        marks.sort(key=lambda mark: mark.rect["x"])
        assert "".join(mark.text or "o" for mark in marks) == "o×o×oo"
        crashed, left_out, failed = (marks[night].get_attribute("fill") for night in (1, 3, 5))
        assert crashed == failed != left_out


def test_a_scores_trend_is_green_from_the_lowest_passing_score_up(browser, tmp_path):
    noise = {"low": 0.79, "high": 0.81}
    scores = [Figure(value=0.78, **noise), *(Figure(value=v, lowest_passing=0.75, **noise) for v in (0.78, 0.83, 0.7))]
    results = [result(night, figures={"gsm8k: exact_match": score}) for night, score in enumerate(scores)]
    results[-1] = results[-1].model_copy(update=broken())
    visit(browser, drawn(write(tmp_path / "history", results)))
    wait_for(browser, ".trends svg", 1)
    bands, points = (all_of(browser, f".trends .mark-{kind}.role-mark path") for kind in ("rect", "symbol"))
    assert len(bands) == 3  # the night of release 2 has no limit
    inside = [
        0 < point.rect["y"] - band.rect["y"] < band.rect["height"]
        for band, point in zip(bands, points[1:], strict=True)
    ]
    assert inside == [True, True, False]


def test_a_link_to_a_cell_keeps_its_target_overnight(browser, tmp_path):
    results = [result(0, backend) for backend in "abc"]
    visit(browser, drawn(write(tmp_path / "history", results)))
    links = [link.get_dom_attribute("href") for link in all_of(browser, ".grid a")]
    results += [result(1, "new"), result(1, "a"), result(1, "b"), result(1, "c", **broken())]
    page = drawn(write(tmp_path / "history", results))
    for backend, link in zip("abc", links, strict=True):
        visit(browser, page, anchor=link)
        assert browser.find_element("css selector", "details[open]:target summary b").text == f"{backend} · unquantized"


@pytest.mark.parametrize("width", [1280, 390])
def test_every_nights_commit_and_values_can_be_read_without_a_mouse(browser, eventful, width):
    visit(browser, eventful, width)
    cell = opened(browser, "hot-then-crash")
    cell.find_element("css selector", ".earlier summary").send_keys("\n")
    rows = all_of(cell, ".nights tbody tr:not(.reason)")
    hot = all_of(rows[2], "th, td")
    expected = ["2030-02-27", "numerics changed", "0000000057, with uncommitted changes", "3%"]
    assert [each.text for each in hot[:4]] == expected and all(is_in_sight(browser, each) for each in hot)
    assert "limit 0.01%" in cell.find_element("css selector", ".nights thead").text
    assert len(rows) == 60 and rows[-1].text.split()[:3] == [f"{FIRST_NIGHT:%Y-%m-%d}", "pass", "0000000000"]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_heat_maps_key_is_true_in_both_schemes(browser, tmp_path, scheme):
    report = report_of_a_dead_expert(experts=8)
    report.heat_map.levels[-1] = "8" * 8
    (tmp_path / "run.html").write_text(run_page(report), encoding="utf-8")
    visit(browser, tmp_path / "run.html", scheme=scheme)
    note, squares = browser.find_element("css selector", ".map .note"), all_of(browser, ".heat td")
    least, most, healthy, moved = (
        each.value_of_css_property("background-color") for each in (*all_of(note, "i"), squares[0], squares[-1])
    )
    assert least == healthy != moved == most and not re.search("dark|light|pale|bright", note.text)


@pytest.mark.parametrize("experts", [32, 128, 512])
def test_on_a_phone_the_broken_expert_is_on_screen_and_named(browser, tmp_path, experts):
    (tmp_path / "run.html").write_text(run_page(report_of_a_dead_expert(experts)), encoding="utf-8")
    visit(browser, tmp_path / "run.html", 390)
    square = browser.find_element("css selector", "td.x")
    assert is_in_sight(browser, square)
    assert square.rect["width"] >= 5 or square.value_of_css_property("outline-style") == "solid"
    assert f"layer 9, expert {experts - 6}" in browser.find_element("class name", "blamed").text
    assert_sound(browser)


@pytest.mark.parametrize(("width", "scheme"), [(390, "dark"), (700, "light"), (1280, "light")])
def test_every_cell_of_the_grid_is_on_screen(browser, eventful, width, scheme):
    visit(browser, eventful, width, scheme)
    wait_for(browser, ".trends svg", 2 * 5)
    assert all(is_in_sight(browser, each) for each in all_of(browser, ".grid a, td.x"))
    assert ("mxfp4" in browser.find_element("css selector", ".grid a.fail").text) == (width == 390)
    assert_sound(browser)


def test_a_grid_of_many_quantizations_wraps(browser, tmp_path):
    results = [result(0, quant=f"w4a16-group-{size}") for size in range(16)]
    visit(browser, drawn(write(tmp_path / "history", results)))
    cells = all_of(browser, ".grid a")
    assert all(is_in_sight(browser, each) for each in cells) and cells[-1].text.split() == ["w4a16-group-15", "pass"]
