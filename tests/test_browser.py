"""The pages in headless Chromium."""

import os
import shutil

import numpy as np
import pytest
from made_up_history import broken, healthy_figures, result, write
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait
from test_text_stays_text import hostile_history

from moecheck.store.history import verdict_file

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


def visit(browser, path, width):
    metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    browser.get(path.as_uri())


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
