"""The page of `fulmen report`, in Chromium, for a sweep with resumed, failed and diverged runs and odd names."""

import contextlib
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from small import Small, loader, quiet

from fulmen.callbacks import LearningRateMonitor, ModelCheckpoint
from fulmen.command import report
from fulmen.loggers import CSVLogger, TensorBoardLogger

MARKUP = "</script><a href='x'>odd<img src=x onerror=alert(1)>"
LONG = "a-very-long-name-" * 8
LEAD = "#lead .chart"
PHONE = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True}


class Swept(Small):
    fails = False

    def __init__(self, lr, prompt):
        super().__init__()
        self.save_hyperparameters()

    def training_step(self, batch, batch_idx):
        if self.fails and self.current_epoch == 2:
            raise MemoryError(MARKUP)
        self.log_dict({MARKUP: float(batch_idx % 2), "constructor": 0.1})
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        has_blown_up = self.hparams.lr > 1 and self.current_epoch > 1
        self.log("val_loss", 1e9 if has_blown_up else self.hparams.lr + 1 / (1 + self.current_epoch))


def train(root, name, lr, prompt, kind=CSVLogger, fails=False):
    model, callbacks = Swept(lr, prompt), [ModelCheckpoint(), LearningRateMonitor("step")]
    model.fails, flags = fails, {"max_epochs": 4, "log_every_n_steps": 1, "default_root_dir": root}
    with contextlib.suppress(MemoryError):
        trainer = quiet(run_name=name, logger=kind(root, ""), callbacks=callbacks, **flags)
        trainer.fit(model, loader(), loader(2), ckpt_path="last")


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    root = str(tmp_path_factory.mktemp("sweep"))
    train(root, "blown", 1.5, "plain")
    train(root, MARKUP, 0.3, MARKUP, TensorBoardLogger)
    (
        train(root, "best", 0.1, "plain", TensorBoardLogger, fails=True),
        train(root, "best", 0.1, "plain", TensorBoardLogger),
    )
    train(root, "failed", 0.3, "plain", fails=True)
    train(root, LONG, 0.1 + 1e-3, MARKUP)
    assert report.main([root, "-o", f"{root}/report.html"]) == 0
    return Path(root, "report.html")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium") or shutil.which("google-chrome"))


@pytest.fixture
def visit(browser, sweep):
    def visit(address=None, **device):
        page = browser.new_page(offline=True, **device)
        for event in ("pageerror", "dialog", "requestfailed"):
            page.on(event, lambda it: faults.append(it))
        page.goto(address or sweep.as_uri())
        page.wait_for_selector(f"{LEAD} .line", state="attached")
        pages.append(page)
        return page

    pages, faults = [], []
    yield visit
    for page in pages:
        page.close()
    assert faults == []


def names(page):
    return page.locator("tbody th").all_text_contents()


def drawn(page, layer="lines", chart=LEAD):
    return sorted(page.locator(f"{chart} .{layer} g").evaluate_all("all => all.map(it => it.dataset.run)"))


def y_ticks(page, chart=LEAD):
    return [float(it) for it in page.locator(f"{chart} text.y").all_text_contents()]


def test_it_opens_on_the_best_run_and_the_monitored_metric(visit):
    page = visit()
    assert re.match(r"Best by val_loss: best, with 0.35 .*step=20.ckpt", page.text_content("#best"))
    assert page.text_content("#lead h2 span") == "val_loss" and names(page) == ["best", LONG, MARKUP, "failed", "blown"]
    assert max(y_ticks(page)) < 3, "the diverged run must not flatten the others"
    for run, mark in (("blown", "diverged"), ("best", "resumed"), ("best", "checkpoint"), ("failed", "failed")):
        expect(page.locator(f"{LEAD} .lines [data-run={run}] .{mark}")).to_have_count(1)
    assert page.locator("td.diverged").text_content() == "diverged at 14"
    assert all(it.endswith(".ckpt") for it in page.locator("td.file").all_text_contents())
    page.check("#outliers")
    assert max(y_ticks(page)) > 1e8


def test_users_text_stays_text(visit):
    page = visit()
    assert MARKUP in page.locator("#charts h2 span").all_text_contents()
    assert MARKUP in page.text_content("td.failed") and MARKUP in page.text_content("#legend")
    page.select_option("#colour", "prompt")
    page.locator("#filters select").nth(1).select_option(label=MARKUP)
    assert names(page) == [LONG, MARKUP] and page.locator("img, a").count() == 0


def test_settings_against_the_score_filters_and_colours(visit):
    page = visit()
    assert page.locator(".effect h3 span").all_text_contents() == ["lr", "prompt"]
    assert page.locator(".effect").first.locator(".lines path").count() == 5
    page.select_option("#colour", "lr")
    colours = dict(
        zip(
            names(page),
            page.locator("tbody .swatch").evaluate_all("all => all.map(it => it.style.background)"),
            strict=True,
        )
    )
    assert colours[MARKUP] == colours["failed"] != colours["best"]
    page.fill("#where", "lr < 0.2")
    assert names(page) == ["best", LONG] and drawn(page) == [LONG, "best"]
    page.fill("#where", "no such run")
    assert names(page) == drawn(page) == []


def test_a_run_is_highlighted_everywhere_at_once(visit):
    page = visit()
    page.hover("tbody tr:has(.failed)")
    assert drawn(page, "over") == ["failed"] and page.text_content("#legend .lit") == "failed"
    mark = page.locator(f"{LEAD} .lines .checkpoint").bounding_box()
    page.mouse.move(mark["x"] + 4, mark["y"] + 8)
    assert page.text_content("tr.lit th") == "best"
    assert "step 19: logged 0.35" in page.text_content("#tip") and "lr = 0.1, prompt = plain" in page.text_content(
        "#tip"
    )


def test_smoothing_keeps_and_labels_the_logged_curve_and_leaves_rates_alone(visit):
    page = visit(viewport={"width": 1300, "height": 1600})
    page.fill("#smooth", "0.9")
    assert page.locator(f"{LEAD} .lines .raw").count() == 5 and "smoothed" in page.text_content("#lead h2 small")
    page.press(LEAD, "End")
    assert re.search(r"logged 0.35, smoothed 0.5\d+", page.text_content("#tip"))
    for metric in ("lr-SGD", "constructor"):
        line = page.locator(f"[data-metric={metric}] .lines [data-run=best] .line").get_attribute("d")
        assert len(set(re.findall(r" ([\d.]+)", line))) == 1
    assert page.locator("[data-metric=lr-SGD] .raw").count() == 0


def test_the_address_holds_the_view(visit):
    page = visit()
    page.uncheck("tbody tr:has(.failed) input")
    page.click("thead button:text-is('lr')"), page.click("thead button:text-is('lr')")
    page.check("#log")
    area = page.locator(LEAD).bounding_box()
    page.mouse.move(area["x"] + area["width"] / 2, area["y"] + 50), page.mouse.down()
    page.mouse.move(area["x"] + area["width"] - 20, area["y"] + 50, steps=3), page.mouse.up()

    shared = visit(page.url)
    assert names(shared) == names(page) and names(page)[0] == "blown" and shared.is_checked("#log")
    assert int(shared.locator(f"{LEAD} text.x").first.text_content()) > 5
    for _ in range(4):
        page.go_back()
    assert names(page)[0] == "best" and page.locator("tr.off th").all_text_contents() == ["failed"]
    assert drawn(page) == drawn(shared) == sorted(["best", LONG, MARKUP, "blown"])


def test_charts_are_reached_and_read_by_keyboard(visit):
    page = visit()
    page.locator("#legend button").last.press("Tab")
    expect(page.locator(LEAD)).to_be_focused()
    for key in ("ArrowLeft", "ArrowLeft", "ArrowDown", "Enter", "+"):
        page.keyboard.press(key)
    assert (
        page.text_content("#tip").startswith(f"{LONG}step 14") and "pinned=a-very" in page.url and "zoom=" in page.url
    )
    page.keyboard.press("Tab"), page.keyboard.press("ArrowRight")
    assert "val_loss = 0.35" in page.text_content("#tip")


def test_on_a_phone_a_swipe_scrolls_and_names_stay_in_their_rows(visit):
    page = visit(**PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.locator(LEAD).scroll_into_view_if_needed()
    area, before, fingers = (
        page.locator(LEAD).bounding_box(),
        page.evaluate("scrollY"),
        page.context.new_cdp_session(page),
    )
    for kind, up in (("touchStart", 0), *(("touchMove", it) for it in range(10, 130, 10)), ("touchEnd", None)):
        points = [] if up is None else [{"x": 200 + up / 4, "y": area["y"] + 200 - up}]
        fingers.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    page.wait_for_function(f"scrollY > {before + 50}")
    assert "zoom" not in page.url
    page.locator("#runs").evaluate("it => it.scrollLeft = 1e4")
    name = page.locator("tbody th").nth(1).bounding_box()
    assert 0 < name["x"] < 20 and name["width"] < 180


def test_printing_has_every_row_and_chart(visit):
    page = visit(viewport={"width": 800, "height": 400})
    assert page.locator("#charts .line").count() == 0
    page.pdf()
    page.emulate_media(media="print")
    assert page.locator("#charts section:has(.line)").count() == 3
    assert page.locator("#runs").evaluate(
        "it => it.scrollHeight <= it.clientHeight && it.scrollWidth <= it.clientWidth"
    )


def test_many_long_curves(visit):
    for run in range(30):
        Path(f"runs/{run}").mkdir(parents=True)
        rows = (f"{step},{5 if step == 12345 else 1 + run / 30 + step % 7 / 70}\n" for step in range(20_000))
        Path(f"runs/{run}/metrics.csv").write_text("step,train_loss\n" + "".join(rows))
    assert report.main([]) == 0
    page = visit(Path("report.html").absolute().as_uri() + "#outliers=true&smooth=0.5")
    assert len(drawn(page)) == 30 and max(y_ticks(page)) == 5 and "No run has a score" in page.text_content("#best")
    page.press(LEAD, "End")
    assert "step 19999" in page.text_content("#tip")
