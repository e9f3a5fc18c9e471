"""onnxruntime's telemetry. Each program sees a stand-in for onnxruntime, so that no test can upload."""

import os
import subprocess
import sys

import pytest

SWITCH = "ORT_DISABLE_TELEMETRY"
STAND_IN = f"""
import os
print("started with", os.environ.get("{SWITCH}"), flush=True)
def disable_telemetry_events():
    print("events off")
"""


def said(folder, program, chosen=None):
    (folder / "onnxruntime.py").write_text(STAND_IN)
    environment = {name: value for name, value in os.environ.items() if name != SWITCH}
    environment |= {} if chosen is None else {SWITCH: chosen}
    command = [sys.executable, "-c", program]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True).stdout


@pytest.mark.parametrize("module", ["runtime.opening", "trainer.trainer", "ort_training.api", "checking"])
def test_it_is_off_before_we_import_onnxruntime(tmp_path, module):
    assert said(tmp_path, f"import onnx_poolgrad.{module}") == "started with 1\n"


@pytest.mark.parametrize(("chosen", "seen"), [("0", "0"), ("", "1")])
def test_a_choice_of_the_users_stands(tmp_path, chosen, seen):
    assert said(tmp_path, "import onnx_poolgrad, onnxruntime", chosen) == f"started with {seen}\n"


def test_an_onnxruntime_that_has_started_sends_no_more_events(tmp_path):
    assert said(tmp_path, "import onnxruntime, onnx_poolgrad") == "started with None\nevents off\n"
    assert said(tmp_path, "import onnxruntime, onnx_poolgrad", "0") == "started with 0\n"
