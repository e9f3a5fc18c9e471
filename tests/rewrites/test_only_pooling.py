"""`only_pooling` output on onnxruntime-training 1.19.2, which gets most of these graphs wrong by itself."""

import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from tests.support.corpus import SOUND_CASES, Case


def can_run_there(name):
    """It has no CPU kernel for these two, and takes seg_bad_labels' wrong declaration at its word."""
    operators = {node.op_type for node in onnx.load(Case(name).training).graph.node}
    return name != "seg_bad_labels" and not operators & {"ConvTransposeGrad", "ResizeGrad"}


CASES = [name for name in SOUND_CASES if can_run_there(name)]


@pytest.mark.slow
@pytest.mark.parametrize(("target", "library"), [("custom", True), ("standard", False)])
def test_gradients_are_right_there(target, library, tmp_path):
    for name in CASES:
        (tmp_path / name).mkdir()
        onnx.save(pg.rewrite(Case(name).training, target, only_pooling=True), tmp_path / name / "model.onnx")
        np.savez(tmp_path / name / "inputs.npz", **Case(name).inputs)
    script = Path(__file__).with_name("run_on_onnxruntime_training.py")
    arguments = [pg.get_library_path() if library else "", *CASES]
    subprocess.run([os.environ["ONNXRUNTIME_TRAINING_PYTHON"], script, *arguments], cwd=tmp_path, check=True)
    for name in CASES:
        Case(name).assert_matches(dict(np.load(tmp_path / name / "outputs.npz")))
