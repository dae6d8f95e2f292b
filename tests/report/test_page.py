"""report.html in a real browser."""

import pytest
from playwright.sync_api import sync_playwright

from fvbench.report.writing import write_reports
from fvbench.results.findings import all_findings
from tests.report.runs import HOSTILE, hostile_run, program

OFFLINE = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    write_reports(hostile_run(), folder)
    return folder


def test_every_figure_is_saved_for_a_paper(folder):
    files = sorted((folder / "figures").glob("*.pdf"))
    kinds = [file.stem.split("-")[0] for file in files]
    assert kinds == ["effects"] * 2 + ["finding"] * 5 + ["layers", "lineage"]
    assert all(b"/FontFile2" in file.read_bytes() for file in files)
    assert (folder / "figures/finding-1.png").read_bytes().startswith(b"\x89PNG")


def test_the_page_stands_alone_and_names_stay_text(folder, tmp_path):
    chromium, alone = program("chromium"), tmp_path / "report.html"
    alone.write_bytes((folder / "report.html").read_bytes())
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=OFFLINE).new_page()
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(alone.as_uri())
        assert (requests, complaints) == ([alone.as_uri()], [])
        assert page.locator("script").count() == 0

        assert page.locator("h2").all_inner_texts()[:2] == ["Verdicts", "Leaderboard"]
        badges = page.locator("#verdicts .badge").all_inner_texts()
        assert [b.split()[-1] for b in badges] == [f.verdict for f in all_findings(hostile_run())]
        assert set(HOSTILE) <= set(page.locator("td").all_inner_texts())
        drawn = page.evaluate("[...document.images].map(image => image.naturalWidth > 0)")
        assert drawn == [True] * 9

        page.get_by_role("link", name="Instructions", exact=True).click()
        assert 0 < page.locator("#instructions h2").bounding_box()["y"] < 200
        page.locator("#instructions details details summary").first.click()
        assert page.locator("#instructions q").first.inner_text() == HOSTILE[0]
        assert page.locator("#instructions dd").first.is_visible()

        for width in (1280, 400):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
