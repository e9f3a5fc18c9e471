"""Recurrence and its gradient against the NumPy reference, on each instruction set and thread count."""

import numpy as np
import pytest

from onnx_poolgrad.operators.recurrent.curves import PARAMETERS
from onnx_poolgrad.operators.registry import SCHEMAS
from onnx_poolgrad.reference.families.recurrent import recurrence, recurrence_grad
from tests.custom_ops.judging import ABSENT, assert_near, assert_refuses, normal, on_each_isa

FORWARD, BACKWARD = SCHEMAS["Recurrence"], SCHEMAS["RecurrenceGrad"]
GATES = {"rnn": 1, "gru": 3, "lstm": 4}


def operands(cell, has_v, time=5, batch=11, hidden=37):
    width = GATES[cell] * hidden
    return {
        "X": normal(0, time, batch, width),
        "R": normal(1, width, hidden) / np.float32(hidden**0.5),
        "V": normal(2, 3 * hidden) if has_v else ABSENT,
        "lengths": np.arange(batch, dtype=np.int64)[::-1] % (time + 1),
        "first_h": normal(3, batch, hidden),
        "first_c": normal(4, batch, hidden) if cell == "lstm" else ABSENT,
    }


def backward_operands(feeds, results):
    arriving = [normal(5 + index, *result.shape) for index, result in enumerate(results[:3])]
    return dict(
        zip(BACKWARD.inputs, (*arriving, feeds["R"], feeds["V"], feeds["lengths"], *results[3:]), strict=True)
    )


def assert_matches_the_reference(feeds, **attributes):
    results = recurrence(*feeds.values(), **attributes)
    given = backward_operands(feeds, results)
    gradients = recurrence_grad(*given.values(), **attributes)
    for op, inputs, expected in ((FORWARD, feeds, results), (BACKWARD, given, gradients)):
        for outputs in on_each_isa(op.name, inputs, list(op.outputs), **attributes):
            for got, wanted in zip(outputs, expected, strict=True):
                np.testing.assert_array_equal(np.isnan(got), np.isnan(wanted))
                assert_near(np.nan_to_num(got), np.nan_to_num(wanted), 5e-6)


@pytest.mark.parametrize(
    ("cell", "has_v", "attributes"),
    [
        ("rnn", False, {"f": "Tanh", "reverse": 1}),
        ("gru", False, {}),
        ("gru", True, {"reverse": 1, "clip": 1.5}),
        ("lstm", False, {"reverse": 1}),
        ("lstm", True, {"input_forget": 1}),
    ],
)
def test_cells(cell, has_v, attributes):
    assert_matches_the_reference(operands(cell, has_v), cell=cell, **attributes)


@pytest.mark.parametrize("name", PARAMETERS)
def test_activations_from_tiny_to_saturated(name):
    for scale in (1e-4, 3, 200):
        feeds = operands("rnn", False, time=1, batch=2) | {"first_h": ABSENT}
        feeds["X"] *= scale
        if name != "Elu" or scale > 1:  # exp(x) - 1 cancels near 0, as it does in onnxruntime.
            assert_matches_the_reference(feeds, f=name, f_alpha=0.25, f_beta=0.5)


def test_a_nan_stays_in_its_entry():
    feeds = operands("lstm", False)
    feeds["X"][1, 0, 3] = np.nan
    assert_matches_the_reference(feeds, cell="lstm")


@pytest.mark.parametrize("sizes", [{"time": 0}, {"batch": 0}, {"time": 1, "hidden": 1}], ids=str)
def test_smallest_sizes(sizes):
    assert_matches_the_reference(operands("gru", True, **sizes) | {"lengths": np.int64([])}, cell="gru")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": normal(0, 5, 11, 37)}, r"X has shape \[5, 11, 37\]"),
        ({"X": normal(0, 5, 148)}, "X has rank 2"),
        ({"R": normal(0, 111, 37)}, "R has shape"),
        ({"V": normal(0, 37)}, "V has shape"),
        ({"first_c": normal(0, 1, 37)}, "first_c has shape"),
        ({"lengths": np.int64([1])}, "lengths has shape"),
        ({"lengths": np.full(11, 6)}, "lengths holds 6 for entry 0, expected 0 to 5"),
        ({"lengths": np.full(11, -1)}, "lengths holds -1"),
    ],
)
def test_bad_inputs(changes, message):
    assert_refuses("Recurrence", operands("lstm", True), list(FORWARD.outputs), changes, message, cell="lstm")


@pytest.mark.parametrize("name", ["dY", "d_last_h", "Previous", "Kept"])
def test_bad_inputs_of_the_gradient(name):
    feeds = operands("gru", True)
    given = backward_operands(feeds, recurrence(*feeds.values(), cell="gru"))
    changes = {name: given[name][1:]}
    assert_refuses("RecurrenceGrad", given, list(BACKWARD.outputs), changes, f"{name} has shape", cell="gru")
