"""Stock pools are rewritten where onnxruntime would part from the rules that their gradients follow."""

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from tests.support import native
from tests.support.forward_pools import ForwardCase, random_forward_cases
from tests.support.pooling import BFLOAT16, assert_close
from tests.support.sessions import open_session


def run(model, feeds):
    return native.run(open_session(model, library=False), feeds)


@pytest.mark.parametrize("target", ["standard", "custom", "extensions"])
def test_random_pools_match_the_reference_and_settle_at_once(target):
    for case in random_forward_cases(
        50, len(target), dtypes=(np.float32, np.float32, np.float64, np.float16)
    ):
        model = pg.rewrite(case.model, target)
        onnx.checker.check_model(model, full_check=True)
        assert_close(run(model, case.feeds), case.expected(), case)
        assert pg.rewrite(model, target) == model, case


CEIL = {"kernel_shape": [2], "strides": [2], "ceil_mode": 1}


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("op", "size", "attributes", "expected"),
    [
        ("MaxPool", 5, {**CEIL, "pads": [1, 1]}, [1, 3, 5]),
        ("MaxPool", 4, {"kernel_shape": [2], "dilations": [2], "auto_pad": "SAME_UPPER"}, [2, 3, 4, 3]),
        ("AveragePool", 3, {**CEIL, "auto_pad": "VALID"}, [1.5]),
        ("AveragePool", 3, {**CEIL, "count_include_pad": 1}, [1.5, 3]),
        ("AveragePool", 4, {**CEIL, "count_include_pad": 1, "pads": [1, 0]}, [0.5, 2.5, 4]),
        ("AveragePool", 3, {"kernel_shape": [1], "strides": [3], "auto_pad": "SAME_UPPER"}, [1]),
        ("AveragePool", 2, {"kernel_shape": [1], "pads": [1, 0]}, [0, 1, 2]),
        ("MaxPool", 1, {"kernel_shape": [2], "dilations": [2], "pads": [1, 1]}, [-np.inf]),
    ],
)
def test_known_corners(op, size, attributes, expected, symbolic):
    model = pg.rewrite(ForwardCase(op, (1, 1, size), attributes, symbolic=symbolic).model, only_pooling=True)
    # Without these two there is nothing left on which onnxruntime's releases differ.
    assert not {"ceil_mode", "auto_pad"} & {item.name for node in model.graph.node for item in node.attribute}
    y, y_shape = run(model, {"X": np.arange(1, size + 1, dtype=np.float32).reshape(1, 1, size)})
    np.testing.assert_allclose(y.ravel(), expected, rtol=1e-6)
    assert y_shape.tolist() == [1, 1, len(expected)]


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("op", "attributes", "opset"),
    [
        ("MaxPool", {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}, 17),
        ("MaxPool", {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}, 17),
        ("MaxPool", {"kernel_shape": [3, 3], "dilations": [2, 2], "pads": [2] * 4}, 17),
        ("AveragePool", {"kernel_shape": [3, 3], "strides": [2, 2], "auto_pad": "SAME_LOWER"}, 17),
        (
            "AveragePool",
            {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1},
            22,
        ),
        ("GlobalLpPool", {}, 21),
    ],
)
def test_sound_pools_are_left_alone(op, attributes, opset, symbolic):
    case = ForwardCase(op, (2, 3, 8, 8), attributes, opset, symbolic)
    assert pg.rewrite(case.model, "standard").graph.node[0] == case.model.graph.node[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, BFLOAT16])
@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("GlobalAveragePool", {}),
        ("GlobalMaxPool", {}),
        ("GlobalLpPool", {"p": 3}),
        ("LpPool", {"kernel_shape": [2, 3]}),
        ("MaxPool", {"kernel_shape": [2, 3]}),
    ],
)
def test_pools_for_which_onnxruntime_has_no_kernel(op, attributes, dtype):
    case = ForwardCase(op, (2, 3, 4, 5), attributes, opset=22, symbolic=True, dtype=dtype)
    assert_close(run(pg.rewrite(case.model), case.feeds), case.expected(), case)


def test_an_integer_pool_in_a_corner():
    case = ForwardCase("MaxPool", (1, 2, 4), {"kernel_shape": [2], "pads": [2, 1]}, dtype=np.int8)
    assert_close(run(pg.rewrite(case.model), case.feeds), case.expected(), case)
