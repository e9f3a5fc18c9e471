"""Scripts for onnxruntime-training give the same numbers here, with only their import changed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from onnx_poolgrad.io.checkpoints import writing
from onnx_poolgrad.io.checkpoints.reading import read_checkpoint
from onnx_poolgrad.io.checkpoints.writing import write_checkpoint

pytestmark = pytest.mark.slow
SCRIPTS = Path(__file__).with_name("scripts")


def run(script, folder, is_ours):
    text = (SCRIPTS / f"{script}.py").read_text(encoding="utf-8")
    python, path = os.environ["ONNXRUNTIME_TRAINING_PYTHON"], [SCRIPTS]
    if is_ours:
        text = text.replace("from onnxruntime.training", "from onnx_poolgrad.ort_training")
        python, path = sys.executable, [SCRIPTS, *filter(None, [os.environ.get("PYTHONPATH")])]
    folder.mkdir(exist_ok=True)
    (folder / "script.py").write_text(text, encoding="utf-8")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    done = subprocess.run([python, "script.py"], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads((folder / "results.json").read_text())


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-5, atol=1e-5, err_msg=name, strict=True)


@pytest.mark.parametrize("script", ["classifier", "custom_blocks", "accumulation", "federated"])
def test_the_results_are_the_same(script, tmp_path):
    assert_same(run(script, tmp_path / "ours", True), run(script, tmp_path / "theirs", False))


def test_each_library_resumes_from_the_others_checkpoint(tmp_path):
    ours, theirs, old_files, returned = (tmp_path / name for name in ("ours", "theirs", "old", "returned"))
    assert_same(run("resume", ours, True), run("resume", theirs, False))
    shutil.copytree(theirs, old_files)
    shutil.copytree(theirs, returned)
    shutil.copy(ours / "latest", returned)
    expected = run("resume", theirs, False)
    assert expected["properties"][0] == 16
    assert_same(run("resume", old_files, True), expected)
    assert_same(run("resume", returned, False), expected)


def test_onnxruntime_training_reads_a_checkpoint_with_a_data_file(tmp_path, monkeypatch):
    whole, parted = tmp_path / "whole", tmp_path / "parted"
    run("resume", whole, False)
    shutil.copytree(whole, parted)
    monkeypatch.setattr(writing, "MOST_INLINE_BYTES", 0)
    write_checkpoint(read_checkpoint(whole / "latest"), parted / "latest")
    assert (parted / "latest.data").exists()
    assert run("resume", parted, False) == run("resume", whole, False)
