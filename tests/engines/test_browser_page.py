"""The page in headless Chromium, served by its documented command. Run by `.ci/slow browser`."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

from tests.javascript.hosts import with_chromium
from tests.support.corpus import ROOT

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>"
# WebGPU runs in software here, so that run is ended early with the Stop button.
BACKENDS = {"wasm": ("WebAssembly", 300), "webgpu": ("WebGPU", 50)}
NEW_COLOUR = (40, 70, 225)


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


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def folder(backend):
    folder = ROOT / ".cache" / "browser" / backend
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    Image.new("RGB", (90, 40), (220, 30, 30)).save(folder / "red0.png")
    Image.new("RGB", (300, 500), (250, 80, 60)).save(folder / "red1.jpg")
    Image.new("RGBA", (50, 50), (20, 40, 200, 230)).save(folder / "blue0.png")
    Image.new("RGB", (8, 8), (70, 110, 255)).convert("P").save(folder / "blue1.png")
    Image.new("RGB", (64, 48), NEW_COLOUR).save(folder / "new.png")
    (folder / "notes.txt").write_text("no image")
    return folder


@pytest.fixture(scope="module")
def seen(url, backend, folder):
    command = [
        "node",
        Path(__file__).with_name("drive_page.mjs"),
        url,
        backend,
        str(BACKENDS[backend][1]),
        folder,
    ]
    return json.loads(subprocess.check_output(command, env=with_chromium()))


def test_classes_take_drawn_dropped_and_picked_pictures(seen):
    assert seen["drawn"]["classes"] == [[MARKUP, 3], ["Red", 2], ["Blue", 2]]
    assert "at least two classes" in seen["tooEarly"]
    assert "“notes.txt” is not an image" in seen["notAnImage"]


def test_the_loss_falls_on_a_curve_that_is_painted_as_it_grows(seen, backend):
    name, steps = BACKENDS[backend]
    heights = seen["drawn"]["heights"]
    assert steps <= len(heights) < steps + 50
    assert np.mean(heights[-10:]) < heights[0] / 4
    assert seen["paintedCurves"] > 10
    assert name in seen["whileTraining"] and name in seen["drawn"]["status"]


def test_new_pictures_are_named_and_explained(seen):
    assert seen["drawn"]["verdict"] == f"It looks like “{MARKUP}”."
    assert seen["dropped"]["verdict"] == "It looks like “Blue”."
    assert seen["drawn"]["saliencyRange"] > 150


def test_a_reload_keeps_everything(seen):
    for key in ("classes", "heights", "status", "verdict", "chances"):
        assert seen["reloaded"][key] == seen["dropped"][key]


def test_it_fits_a_phone(seen):
    assert seen["phoneWidth"] == 320


def test_the_download_gives_the_pages_answer_on_plain_onnxruntime(seen, folder):
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    image = np.broadcast_to(np.float32(NEW_COLOUR).reshape(1, 3, 1, 1) / 255, (1, 3, 32, 32))
    odds = np.exp(session.run(None, {"input": image.copy()})[0][0].astype(float))
    np.testing.assert_allclose(100 * odds / odds.sum(), seen["dropped"]["chances"], atol=0.6)
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == [MARKUP, "Red", "Blue"]


def test_starting_over_forgets_the_net_and_keeps_the_pictures(seen):
    afresh = seen["afresh"]
    assert afresh["classes"] == [*seen["drawn"]["classes"], ["Star", 8], ["Heart", 8], ["Spiral", 8]]
    assert not afresh["heights"] and afresh["verdict"] == "Train the net first."


def test_nothing_is_sent_and_names_stay_text(seen, url):
    assert not seen["errors"]
    assert all(request.startswith((f"GET {url}", "GET blob:", "GET data:")) for request in seen["requests"])
    assert seen["dialogs"] == ["Remove “Spare” and its pictures?"] and not seen["drawn"]["images"]
