"""Graphs that PyTorch did not write: the full-size architectures that onnx ships, and a Keras-style net."""

import math
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnx_poolgrad as pg
from tests.autodiff.cases import case
from tests.autodiff.test_rules import expected_gradients
from tests.support.gradients import assert_gradients_match, gradients
from tests.support.sessions import open_session, run_model

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
STEP = 0.05
ARCHITECTURES = (
    *("bvlc_alexnet", "densenet121", "inception_v1", "inception_v2", "resnet50"),
    *("shufflenet", "squeezenet", "vgg19", "zfnet512"),
)


def with_random_weights(name, rng):
    """The files hold a ConstantOfShape in place of each weight. They are opset 9 and IR 3."""
    model = onnx.load(LIGHT / f"light_{name}.onnx")
    graph = model.graph
    shapes = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    gains = {
        node.input[index] for node in graph.node if node.op_type == "BatchNormalization" for index in (1, 4)
    }
    gains |= {node.input[1] for node in graph.node if node.op_type == "Mul"}
    gains |= {node.input[0] for node in graph.node if node.op_type == "Unsqueeze" and node.output[0] in gains}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        weight, shape = node.output[0], shapes[node.input[0]].tolist()
        values = rng.random(shape, np.float32) - 0.5
        if weight in gains:
            values = 1 + 0.2 * values
        else:
            fan_in = math.prod(shape[1:]) if shape[0] > 1 else shape[-1]
            values *= math.sqrt(16 / fan_in) if len(shape) > 1 else 0.1
        graph.node.remove(node)
        graph.initializer.append(numpy_helper.from_array(values, weight))
        graph.input.append(onnx.helper.make_tensor_value_info(weight, onnx.TensorProto.FLOAT, shape))
    return model


def unsaturate_softmax(model, x):
    """Random weights give huge logits, and then no small change of the input moves the probabilities."""
    graph, last = model.graph, model.graph.node[-1]
    if last.op_type != "Softmax":
        return
    graph.output.add(name=last.input[0])
    session = open_session(model, library=False)
    (logits,) = session.run([graph.output.pop().name], {session.get_inputs()[0].name: x})
    spread = onnx.helper.make_node(
        "Constant", [], ["spread"], value=numpy_helper.from_array(np.array(logits.std()))
    )
    division = onnx.helper.make_node("Div", [last.input[0], "spread"], ["calm_logits"])
    last.input[0] = "calm_logits"
    graph.node.insert(len(graph.node) - 1, spread)
    graph.node.insert(len(graph.node) - 1, division)


@pytest.mark.parametrize(
    "name",
    [name if name == "squeezenet" else pytest.param(name, marks=pytest.mark.slow) for name in ARCHITECTURES],
)
def test_input_gradient_predicts_the_change_in_the_output(name):
    rng = np.random.default_rng(0)
    forward = with_random_weights(name, rng)
    x = rng.standard_normal((1, 3, 224, 224), np.float32)
    unsaturate_softmax(forward, x)
    session = open_session(forward, library=False)
    (image,), (output,) = session.get_inputs(), session.get_outputs()
    dy = rng.standard_normal(output.shape, np.float32)

    def objective(point):
        return np.vdot(session.run(None, {image.name: point.astype(np.float32)})[0].astype(np.float64), dy)

    step = pg.export_training_graph(forward, loss="none", wrt=[image.name])
    dx = run_model(step, {image.name: x, f"{output.name}_grad": dy})[f"{image.name}_grad"].astype(np.float64)
    # A random direction alone changes the output by less than float32 resolves, so it is mixed with dx's own.
    for mix in (0, 1):
        direction = dx / np.linalg.norm(dx) + mix * rng.standard_normal(x.shape) / math.sqrt(x.size)
        measured = (objective(x + STEP * direction) - objective(x - STEP * direction)) / (2 * STEP)
        assert measured != 0
        assert np.vdot(dx, direction) == pytest.approx(measured, rel=0.02)


def test_channels_last_graph_with_same_padding():
    text = """t = Transpose<perm = [0, 3, 1, 2]>(x)
        c = Conv<auto_pad = "SAME_UPPER", strides = [2, 2], kernel_shape = [3, 3]>(t, w)
        p = MaxPool<auto_pad = "SAME_UPPER", strides = [2, 2], kernel_shape = [3, 3]>(c)
        a = AveragePool<auto_pad = "SAME_UPPER", kernel_shape = [2, 2]>(p)
        n = Transpose<perm = [0, 2, 3, 1]>(a) b = Add(n, bias) r = Tanh(b)
        m = ReduceMean<axes = [1, 2], keepdims = 0>(r) l = MatMul(m, dense) y = Softmax<axis = 1>(l)"""
    example = case(
        text, opset=13, low=-0.5, high=0.5, x=(2, 8, 7, 2), w=(3, 2, 3, 3), bias=(3,), dense=(3, 4)
    )
    seeds, expected = expected_gradients(example)
    for target in ("custom", "standard"):
        got = gradients(example.model(symbolic=True), example.feeds(np.float32), seeds, example.wrt, target)
        assert_gradients_match(got, expected)
