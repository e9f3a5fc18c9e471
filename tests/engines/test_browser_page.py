"""The page in headless Chromium, served by its documented command. Run by `.ci/slow browser`."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

from tests.javascript.hosts import with_chromium
from tests.support.corpus import ROOT

pytestmark = pytest.mark.slow

FOLDER = ROOT / ".cache" / "browser"


@pytest.fixture(scope="module")
def url():
    command = re.search(r"^npm start.*", (ROOT / "docs/browser.md").read_text(), re.MULTILINE)[0]
    with subprocess.Popen(
        [*shlex.split(command), "--", "--port=0"],
        cwd=ROOT,
        env=os.environ | {"NO_COLOR": "1"},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as server:
        try:
            yield next(found[0] for line in server.stdout if (found := re.search(r"http://127\S+/", line)))
        finally:
            os.killpg(server.pid, signal.SIGTERM)


@pytest.fixture(scope="module")
def folder():
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    Image.new("RGB", (90, 40), (220, 30, 30)).save(FOLDER / "red0.png")
    Image.new("RGB", (300, 500), (250, 80, 60)).save(FOLDER / "red1.jpg")
    Image.new("RGBA", (50, 50), (20, 40, 200, 230)).save(FOLDER / "blue0.png")
    Image.new("RGB", (8, 8), (70, 110, 255)).convert("P").save(FOLDER / "blue1.png")
    Image.new("RGB", (64, 48), (40, 70, 225)).save(FOLDER / "new.png")
    Image.new("RGBA", (9, 9)).save(FOLDER / "blank.png")
    wide = Image.new("RGB", (500, 100), "white")
    wide.paste("black", (20, 20, 80, 80))
    wide.save(FOLDER / "wide.png")
    wide.transpose(Image.Transpose.TRANSPOSE).save(FOLDER / "tall.png")
    for colour in ("white", "black"):
        cutout = Image.new("RGBA", (100, 100))
        cutout.paste(colour, (30, 30, 70, 70))
        cutout.save(FOLDER / f"{colour}-cutout.png")
    return FOLDER


# Each script in tests/page, with the models that it downloads.
SCRIPTS = {"jobs": ["wasm", "webgpu"], "keeping": ["stored"], "telling": ["removed"], "learning": []}


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_page_and_its_downloads(url, folder, script):
    env = with_chromium() | {"PAGE_URL": url, "PAGE_FOLDER": str(folder)}
    subprocess.run(
        ["node", "--test-reporter=spec", ROOT / f"tests/page/{script}.test.mjs"], env=env, check=True
    )
    for name in SCRIPTS[script]:
        check_download(folder / name)


def check_download(stem):
    """On plain onnxruntime, the model gives the page's answer for the pad as it is."""
    onnx.checker.check_model(stem.with_suffix(".onnx"), full_check=True)
    session = onnxruntime.InferenceSession(stem.with_suffix(".onnx"))
    names, shares = zip(*json.loads(stem.with_suffix(".json").read_text()), strict=True)
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == list(names)
    pad = Image.open(stem.with_suffix(".png")).convert("RGB")
    # A net that an earlier version of the page stored takes one size, and shrinks by another filter.
    is_earlier = session.get_inputs()[0].shape[2] == 32
    pad = pad.reduce(16 if is_earlier else 2)
    logits = session.run(None, {"input": np.float32(pad).transpose(2, 0, 1)[None] / 255})[0][0]
    odds = np.exp(logits - logits.max())
    expected = [int(share.rstrip("%")) for share in shares]
    np.testing.assert_allclose(100 * odds / odds.sum(), expected, atol=3 if is_earlier else 0.7)


def test_the_crop_is_the_ink_in_the_middle_of_a_square():
    images = np.ones((2, 3, 150, 400), "f")
    images[0, :, 10:122, 300:356] = 0
    images[1, 2, 120:148, 5:229] = 0.5
    session = onnxruntime.InferenceSession(ROOT / "models/browser/crop.onnx")
    expected = np.ones((2, 3, 32, 32), "f")
    expected[0, :, 2:30, 9:23] = 0
    expected[1, 2, 14:18, 2:30] = np.float32([[0.625], [0.5], [0.5], [0.625]])
    np.testing.assert_allclose(session.run(["crop/small"], {"input": images})[0], expected, atol=1e-5)
