"""The other operators that the evaluator runs itself agree with onnxruntime."""

import math

import numpy as np
import pytest
from onnx import TensorProto, helper

from onnx_poolgrad import reference
from tests.support.pooling import BFLOAT16, assert_close
from tests.support.sessions import open_session
from tests.support.single_node import model_of, on_onnxruntime, on_reference

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


X = normal(2, 3, 4, 5)
NORM = [X, normal(3), normal(3), normal(3), normal(3) ** 2]
LABELS = RNG.integers(0, 3, (2, 4, 5))
ELEMENTS = [X, RNG.integers(-4, 4, (2, 2, 6, 5)), normal(2, 2, 6, 5)]
ROWS = [X, RNG.integers(-2, 2, (4, 3, 2)), normal(4, 3, 4, 5)]


@pytest.mark.parametrize(
    ("op", "opset", "inputs", "outputs", "attributes"),
    [
        ("BatchNormalization", 7, NORM, 1, {}),
        ("BatchNormalization", 9, NORM, 1, {"momentum": 0.5, "epsilon": 0.1}),
        ("BatchNormalization", 15, NORM, 1, {}),
        ("BatchNormalization", 15, NORM, 3, {"training_mode": 1, "momentum": 0.7}),
        ("LayerNormalization", 17, [X, normal(4, 5), normal(4, 5)], 3, {"axis": 2}),
        ("LRN", 13, [X], 1, {"size": 3, "alpha": 0.5, "beta": 0.6, "bias": 2.0}),
        ("Dropout", 7, [X], 1, {"ratio": 0.5}),
        ("Dropout", 13, [X, None, False], 2, {}),
        ("Softmax", 11, [X], 1, {}),
        ("Softmax", 13, [X], 1, {"axis": 0}),
        ("LogSoftmax", 11, [X], 1, {"axis": -2}),
        ("LogSoftmax", 13, [X * 100], 1, {}),
        ("Gelu", 20, [X], 1, {}),
        ("Gelu", 20, [X], 1, {"approximate": "tanh"}),
        ("SoftmaxCrossEntropyLoss", 13, [X, LABELS, normal(3) ** 2], 2, {"ignore_index": 1}),
        ("NegativeLogLikelihoodLoss", 13, [X, LABELS], 1, {"reduction": "none"}),
        ("Gemm", 13, [normal(3, 2), normal(4, 3), normal(4)], 1, {"transA": 1, "transB": 1, "beta": 0.5}),
        ("Gemm", 13, [normal(2, 3), normal(3, 4)], 1, {"alpha": 2.0}),
        ("MatMul", 13, [X, normal(5)], 1, {}),
        ("MatMul", 13, [np.array([[2**60 + 1]]), np.array([[1]])], 1, {}),
        ("com.microsoft::FusedMatMul", 13, [X, X], 1, {"transA": 1, "alpha": 0.5}),
        ("com.microsoft::FusedMatMul", 13, [X, X], 1, {"transB": 1, "transBatchA": 1, "transBatchB": 1}),
        ("ReduceSum", 11, [X], 1, {"axes": [0, -1], "keepdims": 0}),
        ("ReduceSum", 13, [X, np.zeros(0, np.int64)], 1, {"noop_with_empty_axes": 1}),
        ("ReduceSum", 13, [X, np.zeros(0, np.int64)], 1, {}),
        ("ReduceMean", 18, [X, [1, 2]], 1, {}),
        ("Pad", 7, [X], 1, {"pads": [0, 0, 1, 0, 0, 0, 0, 2], "value": 3.0}),
        ("Pad", 13, [X, [0, 1, -1, 2, 0, -2, 1, -1], np.float32(3)], 1, {}),
        ("Pad", 19, [X, [2, -1, -1, 2], None, [-1, 2]], 1, {"mode": "reflect"}),
        ("Pad", 19, [X, [2, -1, 0, 2], None, [3, 2]], 1, {"mode": "edge"}),
        ("Pad", 19, [X, [2, 1], None, [3]], 1, {"mode": "wrap"}),
        ("ScatterElements", 18, ELEMENTS, 1, {"axis": -2, "reduction": "add"}),
        ("ScatterElements", 18, ELEMENTS, 1, {"axis": 2, "reduction": "max"}),
        ("ScatterElements", 18, [normal(4), [3, 0], normal(2)], 1, {}),
        ("ScatterND", 18, ROWS, 1, {"reduction": "add"}),
        ("ScatterND", 18, ROWS, 1, {"reduction": "mul"}),
        ("Slice", 9, [X], 1, {"starts": [1], "ends": [99], "axes": [2]}),
        ("Slice", 13, [X, [-9, 9], [-9, 0], [2, -1], [-1, -2]], 1, {}),
        ("Flatten", 13, [X[:0]], 1, {}),
        ("Flatten", 13, [X], 1, {"axis": -1}),
        ("Unsqueeze", 11, [X], 1, {"axes": [3, 0]}),
        ("Squeeze", 11, [X[:, :1, :1]], 1, {"axes": [-2, 1]}),
    ],
    ids=lambda value: str(value) if isinstance(value, str | int) else "",
)
def test_matches_onnxruntime(op, opset, inputs, outputs, attributes):
    arguments = (op, inputs, outputs, opset)
    assert_close(on_reference(*arguments, **attributes), on_onnxruntime(*arguments, **attributes))


def test_erf_keeps_float64():
    assert on_reference("Erf", [0.3])[0] == math.erf(0.3)


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_half_types_are_summed_in_full_precision(dtype):
    ones = np.ones((4096, 2), dtype)
    assert on_reference("ReduceSum", [ones, [0]])[0].tolist() == [[4096, 4096]]
    scatter = [np.zeros(1, dtype), np.zeros(4096, np.int64), ones[:, 0]]
    assert on_reference("ScatterElements", scatter, reduction="add")[0].tolist() == [4096]


def floats(name, *shape):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def assert_both_agree(node, feeds):
    model = model_of([node], feeds, node.output)
    assert_close(
        reference.evaluator(model).run(None, feeds), open_session(model, library=False).run(None, feeds)
    )


@pytest.mark.parametrize(("trips", "condition"), [(3, None), (0, None), (9, True), (None, True), (3, False)])
def test_loop(trips, condition):
    count = helper.make_tensor_value_info("i", TensorProto.INT64, [])
    go, again = (helper.make_tensor_value_info(name, TensorProto.BOOL, []) for name in ("go", "again"))
    nodes = [
        helper.make_node("Less", ["i", "last"], ["again"]),
        helper.make_node("Add", ["total", "x"], ["new_total"]),
        helper.make_node("Neg", ["total"], ["seen"]),
    ]
    results = [again, floats("new_total", 2, 3), floats("seen", 2, 3)]
    body = helper.make_graph(nodes, "body", [count, go, floats("total", 2, 3)], results)
    controls = {"trips": trips, "condition": condition}
    feeds = {name: np.array(value) for name, value in controls.items() if value is not None}
    names = [name if name in feeds else "" for name in controls]
    loop = helper.make_node("Loop", [*names, "x"], ["y", "history"], body=body)
    assert_both_agree(loop, feeds | {"x": normal(2, 3), "last": np.array(4)})


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"scan_input_axes": [-1], "scan_output_directions": [1]},
        {"scan_input_directions": [1], "scan_output_axes": [1]},
    ],
)
def test_scan(attributes):
    nodes = [
        helper.make_node("Add", ["total", "row"], ["next"]),
        helper.make_node("Mul", ["next", "start"], ["out"]),
    ]
    body = helper.make_graph(
        nodes, "body", [floats("total", 3), floats("row", 3)], [floats("next", 3), floats("out", 3)]
    )
    scan = helper.make_node(
        "Scan", ["start", "x"], ["y", "history"], body=body, num_scan_inputs=1, **attributes
    )
    assert_both_agree(scan, {"start": normal(3), "x": normal(3, 3)})
