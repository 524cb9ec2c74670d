"""The page, with hostile names everywhere: as text, and in a real browser."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright
from torch.utils.data import DataLoader

import advnoise
from advnoise.tables import percent
from tests.helpers import small_problem

NAMES = [
    "<script>",
    "<script>document.title = 'run'</script>",
    '"><img src=x onerror=alert(1)>',
    "{{ 7 * 7 }} &amp; $x$",
    "W" * 120,
    "</table><!--",
]
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "chrome"))), None)


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audit")
    model, images, labels = small_problem(count=48, classes=len(NAMES))
    model.class_names = NAMES
    mark = "&amp;" if os.name == "nt" else "<b>"
    paths = [folder / "in" / f"{mark}{index:02}.png" for index in range(len(images))]
    advnoise.io.save_images(images, paths)
    rows = "".join(
        f"{path.name},{label}\n" for path, label in zip(paths, labels.tolist(), strict=True)
    )
    (folder / "in" / "labels.csv").write_text(f"file,label\n{rows}")
    loader = DataLoader(advnoise.data.ImageFolder(folder / "in", model), 48)
    attack = advnoise.WorstCase(eps=4 / 255, effort=0.02)
    words = {"name": f"</title>{NAMES[1]}", "command": f"advnoise audit '{NAMES[2]}'"}
    found = advnoise.audit(model, loader, attack, budget=32, out=folder / "out", **words)
    return found, folder / "out" / "report.html"


@pytest.fixture(scope="module")
def browser():
    if BROWSER is None:
        pytest.skip("Chromium is not installed.")
    offline = ["--disable-quic", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER, args=offline)


def test_names_are_escaped(audited):
    page = audited[1].read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and "<b>" not in page


@pytest.mark.parametrize("width", [1280, 360])
def test_a_browser_shows_names_as_text_and_needs_no_other_file(audited, browser, width):
    found, file = audited
    # The page's own policy would hide a script that slipped through.
    page = browser.new_page(viewport={"width": width, "height": 800}, bypass_csp=True)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(file.as_uri())

    assert (
        page.title() == f"Robustness audit: {found.name}" and not page.locator("script, b").count()
    )
    assert sorted(page.locator("#classes tbody th").all_inner_texts()) == sorted(NAMES)
    assert page.locator("pre").text_content() == found.command
    assert page.locator(".figure").last.inner_text() == f"{percent(found.robust_accuracy)}\xa0%"
    assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
    drawn = page.evaluate("[...document.images].map(image => image.naturalWidth > 0)")
    assert drawn == [True] * (1 + 6 * 3 + 2)  # the chart, the examples and the noises
    assert page.evaluate("document.documentElement.scrollWidth") == width
