import numpy as np
import pytest
import torch
from onnx import helper
from torch.nn import functional

import onnx_poolgrad as pg
from onnx_poolgrad.errors import ModelError
from tests.support.dialects import DIALECTS, assert_gives, backward
from tests.support.graphs import model_of
from tests.support.sessions import run_model
from tests.support.small_nets import normal

DOMAIN = "org.pytorch.aten"

# The operator, X's shape, and the arguments after X.
CALLS = [
    ("max_pool2d_with_indices", (2, 3, 9, 8), [[3, 2], [2, 1], [1, 0], [1, 2], True]),
    ("max_pool2d_with_indices", (2, 3, 9, 8), [[2], [], [0], [1], False]),
    ("max_pool2d_with_indices", (3, 9, 8), [[3, 3], [2, 2], [1, 1], [1, 1], False]),
    ("max_pool3d_with_indices", (2, 2, 5, 6, 7), [[2, 3, 2], [], [1, 1, 0], [1, 1, 1], False]),
    ("avg_pool2d", (2, 3, 9, 8), [[3, 2], [], [1, 1], False, False, None]),
    ("avg_pool2d", (2, 3, 9, 8), [[2, 3], [2, 2], [0, 1], True, True, None]),
    ("avg_pool2d", (3, 9, 8), [[3], [2], [1], False, False, 7]),
    ("avg_pool2d", (2, 3, 5, 8), [[2, 3], [2, 2], [1, 0], True, True, 3]),
    ("avg_pool2d", (1, 2, 8, 9), [[1, 2], [3, 3], [0, 0], True, False, 2]),
    ("avg_pool3d", (1, 2, 5, 6, 7), [[3, 2, 2], [2, 1, 2], [1, 0, 1], True, False, None]),
    ("_adaptive_avg_pool2d", (2, 3, 9, 4), [[4, 6]]),
    ("_adaptive_avg_pool3d", (2, 5, 6, 7), [[2, 4, 3]]),
    ("adaptive_max_pool2d", (2, 3, 9, 8), [[4, 3]]),
]


def aten(operator, inputs, outputs):
    return helper.make_node("ATen", inputs, outputs, domain=DOMAIN, operator=operator)


def constants_of(arguments):
    """Input names, with "" for None, and their values."""
    names = ["" if value is None else f"argument{index}" for index, value in enumerate(arguments)]
    values = [
        np.array(value, bool if isinstance(value, bool) else np.int64)
        for value in arguments
        if value is not None
    ]
    return names, dict(zip(filter(None, names), values, strict=True))


def aten_model(nodes, feeds, outputs, constants, symbolic=()):
    model = model_of(nodes, feeds, outputs, constants, symbolic)
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    return model


def build(operator, x, arguments):
    """The forward and backward nodes, their constants, dY, and what PyTorch gives."""
    function, has_indices = getattr(torch.ops.aten, operator), "max" in operator
    y, dy, dx = backward(lambda x: function(x, *arguments)[0] if has_indices else function(x, *arguments), x)
    expected = {"y": y, "dx": dx} | (
        {"i": function(torch.tensor(x), *arguments)[1].numpy()} if has_indices else {}
    )
    names, constants = constants_of(arguments)
    indices = ["i"] if has_indices else []
    forward = aten(operator, ["x", *names], ["y", *indices])
    gradient = aten(
        f"{operator}_backward", ["dy", "x", *([] if "adaptive" in operator else names), *indices], ["dx"]
    )
    return forward, gradient, constants, dy, expected


@pytest.mark.parametrize("symbolic", [(), ("x", "dy")])
@pytest.mark.parametrize(("operator", "shape", "arguments"), CALLS)
def test_forward_and_backward(operator, shape, arguments, symbolic):
    x = normal(*shape)
    forward, gradient, constants, dy, expected = build(operator, x, arguments)
    feeds = {"x": x, "dy": dy}
    assert_gives(aten_model([forward, gradient], feeds, expected, constants, symbolic), feeds, expected)


@pytest.mark.parametrize("symbolic", [(), ("x", "dy", "i")])
def test_indices_from_elsewhere_are_per_plane(symbolic):
    operator, shape, arguments = CALLS[0]
    _, gradient, constants, dy, expected = build(operator, normal(*shape), arguments)
    feeds = {"x": np.zeros(shape, np.float32), "dy": dy, "i": expected["i"]}
    model = aten_model([gradient], feeds, ["dx"], constants, symbolic)
    assert_gives(model, feeds, {"dx": expected["dx"]})
    feeds["i"][0, 0, 0, 0] = shape[2] * shape[3]
    with pytest.raises(Exception, match=r"(?i)ind(ex|ices)"):
        run_model(pg.rewrite(model), feeds)


def test_a_graph_that_ortmodule_built():
    x, weight = normal(2, 3, 27, 22), normal(4, 3, 3, 3)

    def net(x, weight):
        x = functional.conv2d(x, weight, padding=1).relu()
        x = functional.max_pool2d(x, 3, 2, 1, ceil_mode=True)
        x = functional.avg_pool2d(x, 2, padding=1, count_include_pad=False)
        x = functional.avg_pool2d(x, (3, 2), 2, 1, ceil_mode=True, divisor_override=5)
        return functional.adaptive_avg_pool2d(x, (3, 2))

    y, dy, dx = backward(lambda x: net(x, torch.tensor(weight).double()), x)
    *_, dw = backward(lambda weight: net(torch.tensor(x).double(), weight), weight)
    feeds = {"x": x, "weight": weight, "y_grad": dy}
    assert_gives(DIALECTS / "ortmodule.onnx", feeds, {"y": y, "x_grad": dx, "weight_grad": dw})
    step = pg.rewrite(DIALECTS / "ortmodule.onnx")
    assert step.graph.output[0].name == "y"
    assert "MaxPoolGradFromPositions" in {node.op_type for node in step.graph.node}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([[2, 2, 2], [], [0], False, True, None], "expected 1 or 2 values"),
        ([[], [], [0], False, True, None], "kernel_shape"),
        ([[2], [], [0], False, True, 0], "divisor_override is 0"),
    ],
)
def test_bad_arguments(arguments, cause):
    names, constants = constants_of(arguments)
    model = aten_model(
        [aten("avg_pool2d", ["x", *names], ["y"])], {"x": normal(1, 1, 4, 4)}, ["y"], constants
    )
    with pytest.raises(ModelError, match=cause):
        pg.rewrite(model)


def test_a_tensor_of_the_wrong_rank():
    feeds = {"dy": normal(1, 1, 2, 2), "x": normal(4), "i": np.zeros((1, 1, 2, 2), np.int64)}
    with pytest.raises(ModelError, match="'x' has rank 1, expected 4"):
        pg.rewrite(aten_model([aten("adaptive_max_pool2d_backward", feeds, ["dx"])], feeds, ["dx"], {}))


def test_geometry_given_at_run_time_is_refused():
    feeds = {"x": normal(1, 1, 4, 4), "size": np.int64([2, 2])}
    with pytest.raises(ModelError, match="output_size is not a constant"):
        pg.rewrite(aten_model([aten("_adaptive_avg_pool2d", ["x", "size"], ["y"])], feeds, ["y"], {}))
