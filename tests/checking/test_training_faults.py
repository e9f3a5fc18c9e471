import numpy as np
import pytest

from onnx_poolgrad.checking.inspection import inspect_model
from onnx_poolgrad.checking.training_faults import training_faults
from onnx_poolgrad.io.models import load_model
from tests.support.corpus import SOUND_CASES, TOLERANCE, Case, gradient_errors
from tests.support.graphs import parse

AVERAGE, MAX = "AveragePoolGrad<{}>(dy)", "MaxPoolGrad<{}>(dy, i)"
HALVING = "kernel_shape=[2,2], strides=[2,2]"


@pytest.mark.parametrize(
    ("node", "attributes", "dx", "fault"),
    [
        (AVERAGE, HALVING, "float[2,1,5,4]", None),
        (AVERAGE, HALVING, "float[n,1,5,4]", "empty gradient"),
        (AVERAGE, HALVING, "float[]", "no declared shape"),
        (AVERAGE, HALVING, "float16[2,1,4,4]", "float32 only"),
        (AVERAGE, f"{HALVING}, ceil_mode=1", "float[2,1,5,4]", None),
        (AVERAGE, f"{HALVING}, ceil_mode=1, count_include_pad=1", "float[2,1,5,4]", "overhang"),
        (AVERAGE, f'{HALVING}, auto_pad="SAME_UPPER"', "float[2,1,5,4]", None),
        (AVERAGE, f'{HALVING}, auto_pad="SAME_LOWER"', "float[2,1,5,4]", "SAME padding"),
        (AVERAGE, "kernel_shape=[2], dilations=[2]", "float[1,1,3]", "dilations"),
        (AVERAGE, "kernel_shape=[2,2,2], strides=[2,2,2]", "float[1,1,4,4,4]", None),
        (AVERAGE, "kernel_shape=[2,2,2], strides=[2,2,2]", "float[1,1,4,4,6]", "mixes up axes"),
        (AVERAGE, "kernel_shape=[2,2,2]", "float[1,1,3,3,3]", "overlap"),
        (MAX, HALVING, "float[n,1,5,4]", None),
        (MAX, HALVING, "float[n,1,h,4]", "crashes"),
        (MAX, f"{HALVING}, storage_order=1", "float[1,1,4,4]", "storage_order"),
        (MAX, "kernel_shape=[2], strides=[2], pads=[1,1], ceil_mode=1", "float[1,1,5]", "keeps a last"),
    ],
)
def test_each_fault(node, attributes, dx, fault):
    model = parse(f"g (float[] dy, int64[] i) => ({dx} dx) {{ dx = {node.format(attributes)} }}")
    found = training_faults(load_model(model).graph[0])
    assert [fault in reason for reason in found] == ([True] if fault else [])


# In the others it also fails for reasons that are not a pool's.
@pytest.mark.parametrize("name", [name for name in SOUND_CASES if not name.startswith(("unet", "seg"))])
def test_the_verdict_is_what_onnxruntime_training_did(name):
    case = Case(name)
    with np.load(case.folder / "case.npz") as stored:
        theirs = {key.removeprefix("ort/grad/"): stored[key] for key in stored if key.startswith("ort/grad/")}
    was_right = bool(theirs) and max(gradient_errors(theirs, case.gradients).values()) < TOLERANCE
    nodes = inspect_model(case.training).gradient_nodes
    assert was_right == (not any(node.onnxruntime_training_faults for node in nodes))
