"""The real-or-fake page, in a real browser."""

import base64
import io
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright
from scipy.stats import binomtest
from tiny import call

HOSTILE = "</script><img src=x onerror=\"document.title='run'\"> TEST_AS_JSON & <b>"
# Notes each picture as it is drawn, with all that the document shows at that moment.
WATCH = """
window.seen = [];
const draw = CanvasRenderingContext2D.prototype.drawImage;
CanvasRenderingContext2D.prototype.drawImage = function (...all) {
  draw.apply(this, all);
  const pixels = [...this.getImageData(0, 0, this.canvas.width, this.canvas.height).data];
  seen.push({ pixels, markup: document.querySelector(".pair").outerHTML, text: document.body.innerText });
};
"""
BLANK = """[...document.querySelectorAll("canvas")].every(
  (canvas) => !canvas.getContext("2d").getImageData(0, 0, 6, 4).data.some(Boolean))"""


@pytest.fixture
def page():
    browser_path = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser_path:
        pytest.skip("no Chromium on the PATH")
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=browser_path, args=offline)
        yield browser.new_page()
        browser.close()


@pytest.mark.slow
def test_a_participant_is_told_nothing_and_scored_rightly(run, data, page, tmp_path):
    options = ("--pairs", 4, "--temperature", 0.5, 1, "--seconds", 0.05, "--title", HOSTILE)
    call("human-test", run.folder.path, "--out", tmp_path / "test.html", *options)
    reals = {image.tobytes() for image in np.load(data / "test.npz")["image"]}
    page.add_init_script(WATCH)
    page.goto((tmp_path / "test.html").as_uri())
    assert page.title() == page.inner_text("h1") == HOSTILE
    page.fill("#name", HOSTILE)
    page.click("text=Start")

    shown, appearances = set(), set()
    for number in range(8):
        if number == 5:
            page.reload()  # which loses no answer
        page.wait_for_selector("#left:enabled")
        assert page.evaluate(BLANK)
        pair = page.evaluate("seen.slice(-2)")
        images = [np.uint8(side["pixels"]).reshape(4, 6, 4)[..., :3].tobytes() for side in pair]
        (real,) = [side for side, image in enumerate(images) if image in reals]
        shown |= set(images)
        appearances.add((pair[1]["markup"], pair[1]["text"].replace(f"Pair {number + 1}", "")))
        fooled = number < 3
        page.keyboard.press(["ArrowLeft", "ArrowRight"][real ^ fooled])
    assert len(shown) == 16
    assert len(appearances) == 1

    with page.expect_download() as download:
        page.click("#save")
    (participant,) = json.loads(download.value.path().read_text())["participants"]
    assert participant["name"] == HOSTILE
    assert [answer["fooled"] for answer in participant["answers"]] == [True] * 3 + [False] * 5
    assert page.inner_text("#thanks") == f"Thank you, {HOSTILE}."
    for row, temperature in zip(page.locator("tbody tr").all_inner_texts(), (0.5, 1), strict=True):
        fooled = sum(answer["fooled"] for answer in participant["answers"] if answer["temperature"] == temperature)
        low, high = binomtest(fooled, 4).proportion_ci(method="wilson")
        assert row.split("\t") == [f"{temperature:g}", "4", f"{fooled / 4:.0%}", f"{low:.0%} to {high:.0%}"]


def test_the_real_picture_is_on_either_side(run, data, tmp_path):
    call("human-test", run.folder.path, "--out", tmp_path / "test.html", "--pairs", 11, "--temperature", 1)
    test = json.loads(re.search(r'application/json">(.*?)</script>', (tmp_path / "test.html").read_text())[1])
    pairs = [np.asarray(Image.open(io.BytesIO(base64.b64decode(t["pair"].split(",")[1])))) for t in test["trials"]]
    sides = [trial["real"] for trial in test["trials"]]
    assert 2 <= sum(sides) <= 9
    reals = {np.hsplit(pair, 2)[side].tobytes() for pair, side in zip(pairs, sides, strict=True)}
    assert reals == {image.tobytes() for image in np.load(data / "test.npz")["image"]}
    with pytest.raises(SystemExit, match="needs 12 real images, and has 11"):
        call("human-test", run.folder.path, "--out", tmp_path / "test.html", "--pairs", 6)
