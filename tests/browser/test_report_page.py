"""The page of `fulmen report`, in Chromium."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from fulmen.command import report

MARKUP = "<a href='x'>odd<img src=x onerror=alert(1)>"
DRAWN = "[...document.querySelector('.chart').data].map(trace => trace.y.at(-1))"


@pytest.fixture
def page():
    for name, last in ((MARKUP, 10), ("plain", 9)):
        Path(name).mkdir()
        Path(name, "metrics.csv").write_text(f"step,{MARKUP}\n0,100\n1,nan\n2,50\n3,{last}\n")
    assert report.main([]) == 0
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, faults = browser.new_page(offline=True), []
        for event in ("pageerror", "dialog", "requestfailed"):
            page.on(event, lambda it: faults.append(it))
        page.goto(Path("report.html").absolute().as_uri())
        page.wait_for_selector(".chart .trace")
        yield page
        assert faults == []


def test_the_controls(page):
    assert page.evaluate(DRAWN) == [10, 9]
    page.click("th:nth-child(4)")
    assert page.inner_text("tbody tr").split()[0] == "plain"
    page.uncheck("tbody tr input")
    assert page.evaluate(DRAWN) == [10]
    page.fill("#smoothing", "0.9")
    assert 40 < page.evaluate(DRAWN)[0] < 60
    page.check("#log")
    assert page.evaluate("document.querySelector('.chart').layout.yaxis.type") == "log"


def test_hovering_zooming_and_text(page):
    point = page.locator(".chart .point").nth(2).bounding_box()
    page.mouse.move(point["x"] + 2, point["y"] + 2)
    assert MARKUP in page.wait_for_selector(".hovertext").text_content()
    assert page.inner_text("h2") == MARKUP and page.locator("img, section a").count() == 0
    area = page.locator(".chart .nsewdrag").bounding_box()
    page.mouse.move(area["x"] + area["width"] / 2, area["y"] + 10)
    page.mouse.down()
    page.mouse.move(area["x"] + area["width"] - 10, area["y"] + 150, steps=4)
    page.mouse.up()
    page.wait_for_function("document.querySelector('.chart').layout.xaxis.range[0] > 1")


def test_a_narrow_screen_needs_no_sideways_scrolling(page):
    page.set_viewport_size({"width": 360, "height": 640})
    page.wait_for_function(
        "document.documentElement.scrollWidth <= 360 && document.querySelector('.chart svg').clientWidth < 360"
    )
