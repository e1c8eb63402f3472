"""The pages, in headless Chromium."""

import dataclasses
import os
import shutil

import pytest

import gpufsa
from tests.reports.models import DIGITS, chain, digits, oddly_named

FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
)
ROWS = "[...document.querySelectorAll('.listing tbody tr:not([hidden])')]"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    profile = f"user-data-dir={tmp_path_factory.mktemp('chromium')}"
    for flag in [*FLAGS.split(), "disable-sync", "window-size=1300,900", profile, *["no-sandbox"] * as_root]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


@pytest.fixture
def show(browser, tmp_path):
    def show(report):
        (tmp_path / "page.html").write_text(gpufsa.to_html(report), "utf-8")
        browser.get((tmp_path / "page.html").as_uri())
        return browser

    yield show
    assert browser.get_log("browser") == []
    assert (
        browser.execute_script("return document.querySelectorAll('[src], link:not([href^=data])').length")
        == 0
    )


def column(page, position):
    return page.execute_script(f"return {ROWS}.map(row => row.cells[{position}].textContent)")


def click(page, heading):
    page.find_element("xpath", f"//th/button[.='{heading}']").click()


def count(page, selector):
    return len(page.find_elements("css selector", selector))


def test_a_thousand_layers_sort_and_filter(show):
    report = gpufsa.support_report(chain(["Relu", "Neg", "Abs", "Exp"] * 250).proto())
    page = show(report)
    assert len(column(page, 1)) == 1000 and count(page, ".groups li") == len(report.groups)
    assert count(page, ".groups path") == len(report.groups) - 1
    click(page, "#")
    assert column(page, 1)[:2] == ["Exp999", "Abs998"]
    click(page, "layer")
    assert column(page, 1)[:3] == ["Abs2", "Abs6", "Abs10"]
    page.find_element("tag name", "input").send_keys("NEG99 float32")
    assert column(page, 1) == ["Neg993", "Neg997"]
    assert page.find_element("tag name", "output").text == "2 of 1000"


def test_errors_are_drawn_by_depth_and_sort_as_numbers(show):
    report = gpufsa.compare(DIGITS, digits(), layers=True)
    errors = [0.0, float("inf"), 2e-7, 1e-3, 3e-10]
    layers = [dataclasses.replace(x, total=e) for x, e in zip(report.layers, errors, strict=False)]
    page = show(dataclasses.replace(report, layers=layers))
    points = page.find_elements("css selector", ".chart circle")
    across, down = ([float(point.get_attribute(axis)) for point in points] for axis in ("cx", "cy"))
    assert across == sorted(across) and sorted(range(5), key=down.__getitem__) == [1, 3, 2, 4, 0]
    click(page, "total")
    assert column(page, 6) == ["inf", "1.0e-03", "2.0e-07", "3.0e-10", "0"]


def test_times_are_drawn_by_kernel(show):
    report = gpufsa.profile(DIGITS, digits(), runs=1)
    page = show(report)
    heights = [
        float(bar.get_attribute("height")) for bar in page.find_elements("css selector", ".chart rect")
    ]
    slowest = max(kernel.ms for kernel in report.kernels)
    assert heights == pytest.approx([200 * kernel.ms / slowest for kernel in report.kernels], abs=0.1)
    click(page, "#")
    assert column(page, 0) == [str(kernel.index) for kernel in reversed(report.kernels)]


@pytest.mark.parametrize(
    "make", [gpufsa.support_report, gpufsa.profile, lambda model: gpufsa.compare(model, layers=True)]
)
def test_a_layer_named_script_stays_text(show, make):
    page = show(make(oddly_named().proto()))
    assert page.title.startswith("gpufsa") and count(page, "script") == 1
    assert (
        '<script>document.title="run"</script>"\\ &amp;' in page.find_element("css selector", "td.name").text
    )
