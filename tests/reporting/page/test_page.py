"""The HTML page, in a real browser."""

import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from playwright.sync_api import expect, sync_playwright

import fitlight
from fitlight.__main__ import main
from tests.support.scores_files import MARKUP_ID, SERIES_IDS, write_lactate_scores

BROWSER_PATH = shutil.which("chromium") or shutil.which("google-chrome")
LONG_NAMES = [f"respiratory_rate_ventilator_set{index}" for index in range(3)]
pytestmark = pytest.mark.skipif(not BROWSER_PATH, reason="needs Chromium")


@pytest.fixture(scope="module")
def browser_tab():
    """One tab for all tests, as opening one takes longer than most of them."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER_PATH, env={**os.environ})
        yield browser.new_page(viewport={"width": 1280, "height": 800})


@pytest.fixture(scope="module")
def scores_path(tmp_path_factory):
    return write_lactate_scores(tmp_path_factory.mktemp("page") / "s.h5")


@pytest.fixture(scope="module")
def page_path(scores_path):
    path = Path(scores_path).with_suffix(".html")
    main(["show", scores_path, "--html", str(path)])
    return path


@pytest.fixture(scope="module")
def long_result():
    """Return a result of 700 steps, in which series 0 has exactly two non-zero scores."""
    torch.manual_seed(0)
    x = torch.zeros(2, 700, 3)
    x[0, 333:, 1] = x[0, 699:, 2] = 3
    background = fitlight.Background(torch.randn(50, 4, 3), measured="all", feature_names=LONG_NAMES)
    explainer = fitlight.METHODS["change"](lambda x: x[:, -1].sum(1), background, task="binary", output="logits")
    return explainer.explain(x, measured="all")


@pytest.fixture
def open_page(browser_tab, page_path):
    """Yield a function that opens a page at a URL hash. Any script error or network request fails the test."""
    errors = []

    def record_error(error):
        errors.append(error)

    def record_network_request(request):
        if not request.url.startswith(("file:", "blob:")):
            errors.append(request.url)

    def load_page(url_hash="", path=page_path):
        browser_tab.goto(Path(path).resolve().as_uri() + url_hash)
        return wait_for_render(browser_tab)

    browser_tab.on("pageerror", record_error)
    browser_tab.on("request", record_network_request)
    yield load_page
    browser_tab.goto("about:blank")
    browser_tab.remove_listener("pageerror", record_error)
    browser_tab.remove_listener("request", record_network_request)
    assert not errors


def wait_for_render(tab):
    expect(tab.locator("body")).to_have_attribute("data-rendered-hash", tab.evaluate("location.hash"))
    return tab


def read_texts(tab, class_name):
    return wait_for_render(tab).locator(f".{class_name}").all_text_contents()


def read_listed_ids(tab):
    links = wait_for_render(tab).locator("a[aria-label^='Stay ']").all()
    return [link.get_attribute("aria-label").removeprefix("Stay ") for link in links]


def submit_search(tab, query):
    tab.fill("#search", query)
    tab.press("#search", "Enter")
    return wait_for_render(tab)


def test_links_lead_from_cohort_to_stays_in_order_of_effect(open_page):
    tab = open_page()
    assert read_texts(tab, "heading") == ["4 series, by fit and Why"]
    tab.get_by_label("List the stays by the effect of lactate").click()
    assert read_listed_ids(tab)[:2] == ["007", "=1+1"]
    tab.get_by_label("Stay 007").click()
    assert read_texts(tab, "heading")[0].startswith("Series 007")
    tab.keyboard.press("n")
    assert read_texts(tab, "heading")[0].startswith("Series =1+1")


def test_stay_view_shows_attribution_in_story_and_waterfall(open_page):
    tab = open_page("#view=stay&id=007")
    assert "lactate 2.1 → 5.4 mmol/L added 0.48" in read_texts(tab, "story")[0]
    assert "+0.48" in read_texts(tab, "waterfall")[0]


def test_markup_in_series_id_is_rendered_as_text(open_page):
    tab = submit_search(open_page(), MARKUP_ID)
    assert read_texts(tab, "heading")[0].startswith(f"Series {MARKUP_ID}, 6 steps")
    assert tab.evaluate("document.images.length") == 0


def test_history_navigation_and_reload_restore_view(open_page):
    tab = submit_search(open_page(), "007")
    expected_svg = tab.inner_html("#picture")
    submit_search(tab, MARKUP_ID).go_back()
    assert wait_for_render(tab).inner_html("#picture") == expected_svg
    tab.reload()
    assert wait_for_render(tab).inner_html("#picture") == expected_svg
    tab.goto("about:blank")
    tab.go_back()
    assert wait_for_render(tab).inner_html("#picture") == expected_svg


def test_search_without_match_replaces_stay_with_message(open_page):
    tab = submit_search(open_page("#view=stay&id=007"), "008")
    assert "No stay has “008”" in tab.inner_text("#message")
    assert not read_texts(tab, "story")


def test_unknown_id_in_url_replaces_view_with_message(open_page):
    open_page("#view=stay&id=007")
    tab = open_page("#view=stay&id=7")
    assert "No stay has the id “7”" in tab.inner_text("#message")
    assert not read_texts(tab, "heading")


def test_search_matches_reasons(open_page):
    assert read_listed_ids(submit_search(open_page(), "→ 5.4")) == ["007"]


def test_tooltip_follows_keyboard_navigation(open_page):
    tab = open_page("#view=stay&id=007")
    tab.focus("#heatmap")
    assert "hour 3: risk 0.82" in tab.inner_text("#tooltip")
    assert "lactate: 5.4 mmol/L\nscore: 0.49" in tab.inner_text("#tooltip")
    for key in ("ArrowDown", "ArrowLeft", "ArrowLeft"):
        tab.keyboard.press(key)
    assert tab.inner_text("#tooltip").endswith("<b>hr/$: not measured")
    tab.keyboard.press("n")
    assert read_texts(tab, "heading")[0].startswith(f"Series {MARKUP_ID}")
    assert "lactate: 1 mmol/L" in tab.inner_text("#tooltip")


@pytest.mark.parametrize("url_hash", ["", "#view=stays", "#view=stay&id=007"])
def test_downloaded_images_contain_whole_view(open_page, url_hash):
    tab = open_page(url_hash)
    for extension in ("png", "svg"):
        with tab.expect_download() as download:
            tab.click(f"#save-{extension}")
        download.value.save_as(f"saved.{extension}")
    image = imread("saved.png")
    assert image.shape[0] == 2 * int(tab.get_attribute("#picture", "height"))
    assert image.std() > 0.02
    assert "".join(ElementTree.parse("saved.svg").getroot().itertext()) == tab.text_content("#picture")


@pytest.mark.parametrize("task", ["multilabel", "multiclass"])
def test_cell_colour_matches_sign_for_selected_output(open_page, task):
    x = torch.zeros(2, 4, 2)
    x[0, 2:, 0] = 2
    background = fitlight.Background(torch.randn(200, 4, 2), measured="all", feature_names=["a", "b"])
    explainer = fitlight.IntegratedGradients(
        lambda x: x[:, -1, :1] * torch.tensor([1.0, -1]), background, task=task, output="logits"
    )
    explainer.explain(x, measured="all", output_names=["up", "down"]).save_page("report.html")
    tab = open_page("#view=stay&id=0", "report.html")
    for output, colour in (("up", "rgb(165,15,21)"), ("down", "rgb(18,73,132)")):
        tab.select_option("#output", output)
        assert f"for {output}: red raises" in read_texts(tab, "legend")[0]
        assert tab.locator(f"#heatmap rect[fill='{colour}']").count() == 2


def test_long_series_fits_viewport_with_all_peaks_and_full_names(open_page, long_result):
    long_result.save_page("report.html")
    tab = open_page("#view=stay&id=0", "report.html")
    assert tab.locator("#heatmap rect[fill^='rgb']:not([fill='rgb(255,255,255)'])").count() == 2
    assert all(name in tab.text_content("#picture") for name in LONG_NAMES)
    assert tab.evaluate("document.documentElement.scrollWidth") <= 1280


def test_figure_of_long_series_keeps_same_peaks_and_full_names(long_result):
    figure = long_result.plot("0")
    figure.savefig("long.png")
    (axes,) = (axes for axes in figure.axes if axes.get_label() == "importance")
    assert np.count_nonzero(axes.images[0].get_array()) == 2
    assert {label.get_text() for label in axes.get_yticklabels()} == set(LONG_NAMES)


def test_size_limit_keeps_and_reports_top_series(open_page, scores_path, monkeypatch):
    monkeypatch.setattr("fitlight.reporting.page.MAX_SERIES_BYTES", 1)
    monkeypatch.setattr("fitlight.reporting.page.MAX_BLOCK_SERIES", 2)
    main(["show", scores_path, "--html", "report.html"])
    tab = open_page("#view=stays", "report.html")
    assert "the 2 of 4 stays that moved most" in tab.inner_text("#about")
    assert read_listed_ids(tab) == SERIES_IDS[1:3]
