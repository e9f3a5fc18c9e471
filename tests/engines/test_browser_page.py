"""The example page in headless Chromium, served from a copy of its folder. Run by `.ci/slow browser`."""

import functools
import http.server
import json
import os
import re
import runpy
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from tests.support.corpus import ROOT

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "models" / "browser"
PREFIX = Path(os.environ.get("ONNXRUNTIME_WEB_PREFIX", ""))


@pytest.fixture
def site(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, ignore=shutil.ignore_patterns("node_modules"), dirs_exist_ok=True)
    (tmp_path / "node_modules").symlink_to(PREFIX / "node_modules")
    return tmp_path


def visit(site, screenshot="other.png"):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        command = ["node", Path(__file__).with_name("drive_page.mjs"), url, shutil.which("chromium")]
        try:
            shown = json.loads(subprocess.check_output([*command, PREFIX / screenshot]))
        finally:
            server.shutdown()
    assert not shown["errors"]
    assert all(request.startswith((url, "blob:", "data:")) for request in shown["requests"])
    return shown


def assert_trained(shown):
    last, first = map(
        float, re.fullmatch(r"Step 300 of 300: loss (\S+), from (\S+)", shown["status"]).groups()
    )
    assert first > 1 and last < 0.3
    # On a page, y grows downwards.
    assert len(shown["heights"]) == 300
    assert np.mean(shown["heights"][-20:]) > np.mean(shown["heights"][:20]) + 100


def test_the_page_trains_the_committed_step(site):
    shown = visit(site, "page.png")
    assert_trained(shown)
    assert shown["names"][:2] == ["conv1_weight", "conv1_bias"]


def test_a_fresh_export_trains_and_its_names_stay_text(site):
    name, forward = (
        "<img src=x onerror=alert(1)>",
        runpy.run_path(EXAMPLE / "make_step.py")["forward_model"](),
    )
    forward.graph.initializer[0].name = forward.graph.node[0].input[1] = name
    step = pg.export_training_graph(forward, optimizer="adamw", learning_rate=0.01, target="standard")
    onnx.save(step, site / "step.onnx")
    shown = visit(site)
    assert_trained(shown)
    assert name in shown["names"] and shown["elementsInCells"] == 0


def test_a_broken_file_gets_a_message(site):
    (site / "step.onnx").write_bytes((site / "step.onnx").read_bytes()[:1000])
    assert visit(site)["status"] == "Cannot train: the file is not an ONNX model"
