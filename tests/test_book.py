"""The book that the installed wheel builds, in a browser, and its experiments retrained."""

import re
import shutil
from pathlib import Path
from urllib.parse import unquote, urlparse

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

from lossbench_lib import book, experiments, explorer, records, runner, saved
from lossbench_lib.storage import PROJECT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(installed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    installed.json("book", "--out", "html", cwd=folder)
    return folder / "html"


@pytest.fixture(scope="module")
def pages(site):
    return sorted([*site.glob("book/**/*.html"), *site.glob("notebooks/*.html")])


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.mark.parametrize("width", [1280, 390], ids=["desktop", "phone"])
def test_every_page_works_offline(pages, browser, width):
    assert len(pages) == len(re.findall("file:|root:", (PROJECT / "_toc.yml").read_text()))
    page, faults = browser.new_page(viewport={"width": width, "height": 900}, offline=True), []
    page.on("requestfailed", lambda request: faults.append(request.url))
    for path in pages:
        page.goto(path.as_uri())
        page.evaluate("window.MathJax?.startup?.promise")
        unset = page.locator(".math:not(:has(mjx-container)), mjx-merror, img:not([alt])").count()
        overflow = page.evaluate("document.documentElement.scrollWidth - innerWidth")
        if unset or overflow > 0:
            faults.append((path.name, unset, overflow))
        if width > 1000:  # on a phone they scroll, but here nobody would think to try
            faults += page.locator("article :is(mjx-container[display], .scrolls)").evaluate_all(
                "all => all.filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.textContent)"
            )
        for link in map(urlparse, page.evaluate("[...document.links].map(link => link.href)")):
            if link.scheme == "file" and not Path(unquote(link.path)).exists():
                faults.append((path.name, link.path))
    assert faults == []


def test_search_finds_a_chapter_offline(site, browser):
    page = browser.new_page(offline=True)
    page.goto((site / "book" / "index.html").as_uri())
    page.locator(".search-button__button:visible").first.click()
    page.keyboard.type("squentropy\n")
    page.locator("#search-results a", has_text="Commands").first.click()
    expect(page.locator("article")).to_contain_text("squentropy")


@pytest.mark.parametrize("way", ["hover", "tap", "keys"])
def test_the_explorer_shows_each_models_own_guesses(site, browser, way):
    size = {"width": 390 if way == "tap" else 1280, "height": 800}
    page = browser.new_page(viewport=size, offline=True, has_touch=way == "tap")
    page.goto(address := (site / "notebooks" / "explorer.html").as_uri())
    sentence = page.locator(".explorer .sentence").nth(1)
    text = "".join(sentence.locator("span").all_text_contents())[:-1]
    for loss in ("mse", "cel"):
        page.get_by_role("button", name=loss.upper()).click()
        if way == "keys":
            sentence.focus()
            for key in ["ArrowLeft"] * 9 + ["ArrowRight"] * 6:
                page.keyboard.press(key)
        else:
            getattr(sentence.locator("span").nth(6), way)()
        likeliest = saved.open_model(loss).write([text[:6]], length=1)[0].text[-1]
        expect(page.locator(".readout .guess > :first-child").first).to_have_text(
            likeliest.replace(" ", "space")
        )
        expect(page.locator(".readout")).to_contain_text(f"{loss.upper()} gave “{text[6]}”")
    assert page.url == address


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_the_explorers_text_stands_out_in_either_theme(site, browser, theme):
    page = browser.new_page(offline=True, color_scheme=theme)
    page.goto((site / "notebooks" / "explorer.html").as_uri())
    style = page.locator(".readout").evaluate("each => ({...getComputedStyle(each)})")
    ink, paper = (int(re.search(r"\d+", style[name])[0]) for name in ("color", "backgroundColor"))
    assert abs(ink - paper) > 150


def test_the_explorer_keeps_text_as_text(browser, small_run, tmp_path):
    awkward = "</script><img src=x onerror=alert(1)> $x$ MODELS"
    lines = (f"{awkward} {number}" for number in range(40))
    (tmp_path / "text.txt").write_text("\n".join(lines))
    (record,) = runner.obtain([small_run(text=str(tmp_path / "text.txt"))], workers=1)
    page = browser.new_page(offline=True)
    page.set_content(explorer.show({awkward: saved.open_model(record.run)}, [awkward]).markup)
    assert "".join(page.locator(".sentence span").all_text_contents()) == awkward + "∎"
    assert (page.locator("button").inner_text(), page.locator("img").count()) == (awkward, 0)


@pytest.mark.parametrize("name", experiments.names())
def test_each_experiment_retrains_at_quick(name):
    parameters = {"scale": "quick", "retrain": True}
    page = book.execute(experiments.NOTEBOOKS / f"{name}.ipynb", parameters)
    assert re.search(r"quick: (\d+) runs.* \1 of the runs were trained here", nbformat.writes(page))
    for run in experiments.grid(name, "quick", retrain=True):
        here = records.find_own(run)
        assert here["steps"] >= 60 or here["diverged"]  # a trial stops when it overflows
        if published := records.find_published(run):
            # Training amplifies rounding: whole runs differ by a tenth between precisions.
            assert here["first_steps"]["cel"] == pytest.approx(
                published["first_steps"]["cel"], rel=2e-3
            )
            assert (here["steps"], here["diverged"]) == (published["steps"], False)


def test_the_ledger_gives_no_verdict_on_a_spread_of_two_seeds():
    page = book.execute(experiments.NOTEBOOKS / "ledger.ipynb", {"scale": "quick"})
    assert "Untested: 6 (claims 1, 7, 8, 9, 10 and 20)" in nbformat.writes(page)
