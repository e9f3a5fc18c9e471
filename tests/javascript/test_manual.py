"""The snippets of docs/browser.md, in the project that installed the package."""

import re
import shlex
import shutil
import subprocess
import sys

import onnxruntime
import pytest

import onnx_poolgrad as pg
from tests.support.corpus import ROOT

pytestmark = pytest.mark.slow


def test_the_snippets_run(project):
    manual = (ROOT / "docs/browser.md").read_text()
    shutil.copy(ROOT / "models/ort-training/lenet_avg/forward.onnx", project)
    export = re.search(r"^onnx-poolgrad (export .*)", manual, re.MULTILINE)[1]
    subprocess.run([sys.executable, "-m", "onnx_poolgrad", *shlex.split(export)], cwd=project, check=True)
    snippets = re.findall(r"```js\n(.*?)```", manual, re.DOTALL)
    assert len(snippets) == 1
    for snippet in snippets:
        (project / "snippet.mjs").write_text(snippet)
        subprocess.run(["node", "snippet.mjs"], cwd=project, check=True)
    assert '"epochs":3' in pg.Trainer(project / "trained.onnx").metadata["onnx_poolgrad.position"]
    assert onnxruntime.InferenceSession(project / "model.onnx").get_outputs()[0].name == "output"
