"""Every target against the reference, on seeded geometries."""

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.graph.domains import DOMAIN
from tests.support import native
from tests.support.pooling import OPS, Case, assert_close, random_cases
from tests.support.sessions import open_session

INF, NAN = np.inf, np.nan


def sample(op, count, seed):
    """A stride through the 24 kinds of case that meets each rank, layout and type within six steps."""
    cases = random_cases(op, 24, seed)
    return [cases[(seed + 5 * index) % 24] for index in range(count)]


def rewritten(case, symbolic, target="standard", **options):
    model = pg.rewrite(case.model(symbolic), target, **options)
    onnx.checker.check_model(model, full_check=True)
    return model


def assert_right(model, case, symbolic, **specials):
    feeds = case.feeds(symbolic, **specials)
    assert_close(native.run(open_session(model, library=False), feeds), case.expected(feeds), case)


def op_types(model):
    return {node.op_type for node in model.graph.node}


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("op", OPS)
def test_standard(op, symbolic):
    for case in sample(op, 12, seed=int(symbolic)):
        model = rewritten(case, symbolic)
        assert [entry.domain for entry in model.opset_import] == [""]
        assert not model.functions
        assert_right(model, case, symbolic)
        assert_right(model, case, symbolic, dy_specials=(INF, NAN), x_specials=(INF, -INF))


@pytest.mark.parametrize("op", OPS)
def test_custom_with_and_without_the_library(op):
    for index, case in enumerate(sample(op, 8, seed=2)):
        symbolic = bool(index % 2)
        model, feeds = rewritten(case, symbolic, "custom"), case.feeds(symbolic, dy_specials=(INF,))
        assert [node.domain for node in model.graph.node] == [DOMAIN]
        for library in (True, False):
            assert_close(native.run(open_session(model, library), feeds), case.expected(feeds), case)


@pytest.mark.parametrize("op", OPS)
def test_extensions(op):
    for index, case in enumerate(sample(op, 8, seed=4)):
        symbolic = index % 5 < 2
        feeds = case.feeds(symbolic, dy_specials=(INF,), x_specials=(NAN, -INF) if "Max" in op else ())
        session = pg.create_session(rewritten(case, symbolic, "extensions"))
        assert_close(native.run(session, feeds), case.expected(feeds), case)


@pytest.mark.parametrize("op", [op for op in OPS if op != "MaxPoolGradFromIndices"])
def test_opset_13_needs_no_scatter(op):
    for index, case in enumerate(sample(op, 6, seed=5)):
        model = rewritten(case, bool(index % 2), opset=13)
        assert model.opset_import[0].version == 13
        assert "ScatterElements" not in op_types(model)
        assert_right(model, case, bool(index % 2), dy_specials=(INF,))


def test_any_indices_are_refused_without_an_adding_scatter():
    case = Case("MaxPoolGradFromIndices", (1, 2, 6), {}, pooled=(3,))
    with pytest.raises(pg.PoolGradError, match=r"MaxPoolGradFromIndices.*'pool'.*opset 16"):
        pg.rewrite(case.model(), "standard", opset=15)


@pytest.mark.parametrize("op", ["MaxPoolGrad", "MaxPoolWithPositions", "AdaptiveMaxPool"])
def test_index_free_forms_keep_the_rules_for_ties_and_nan(op):
    for index, case in enumerate(random_cases(op, 9, seed=6, dtypes=(np.float32, np.float16))):
        model = rewritten(case, bool(index % 2), engine="webgpu")
        assert not op_types(model) & {"MaxPool", "ScatterElements"}
        assert_right(model, case, bool(index % 2), x_specials=(NAN, INF, -INF), dy_specials=(INF,))


def test_a_nan_window_still_gives_all_its_gradient_to_one_of_its_cells():
    case = Case("MaxPoolGrad", (1, 1, 9), {"kernel_shape": [3], "strides": [3]})
    x = np.array([[[1, NAN, 2, NAN, NAN, NAN, 0, 5, NAN]]], np.float32)
    feeds = {"X": x, "dY": np.array([[[1, 2, 3]]], np.float32)}
    (dx,) = open_session(rewritten(case, False), library=False).run(None, feeds)
    np.testing.assert_array_equal(np.sort(dx.reshape(3, 3)), [[0, 0, 1], [0, 0, 2], [0, 0, 3]])


@pytest.mark.parametrize("target", ["standard", "custom", "extensions"])
@pytest.mark.parametrize("op", OPS)
def test_empty_batch(op, target):
    case = random_cases(op, 2, seed=7)[1]
    case = case.replace(x_shape=(0, *case.x_shape[1:]))
    model, feeds = rewritten(case, True, target), case.feeds(True)
    session = pg.create_session(model) if target == "extensions" else open_session(model, library=False)
    assert_close(session.run(None, feeds), case.expected(feeds), case)


@pytest.mark.parametrize(
    ("x_shape", "attributes", "opset", "form"),
    [
        ((2, 16, 9, 9), {"kernel_shape": [3, 3], "pads": [1] * 4}, 21, "AveragePool"),
        ((2, 3, 9, 9), {"kernel_shape": [3, 2], "pads": [2, 0, 1, 1]}, 17, "AveragePool"),
        (
            (2, 3, 9, 9),
            {"kernel_shape": [3, 2], "pads": [2, 0, 1, 1], "divisor_override": 5},
            17,
            "AveragePool",
        ),
        ((2, 3, 9, 9), {"kernel_shape": [3, 2], "pads": [2, 0, 1, 1]}, 21, "Conv"),
        ((2, 3, 9, 7), {"kernel_shape": [2, 2], "strides": [2, 2]}, 21, "Resize"),
        ((1, 2, 7, 6, 13), {"kernel_shape": [2, 3, 6], "strides": [2, 3, 6]}, 21, "Resize"),
        ((2, 600, 9, 7), {"kernel_shape": [3, 3], "strides": [2, 2]}, 21, "ConvTranspose"),
        ((2, 3, 9, 7), {"kernel_shape": [9, 7]}, 21, "Expand"),
    ],
)
def test_average_form_follows_the_geometry(x_shape, attributes, opset, form):
    case = Case("AveragePoolGrad", x_shape, attributes)
    model = rewritten(case, False, opset=opset)
    assert form in op_types(model)
    assert_right(model, case, False, dy_specials=(INF,))


@pytest.mark.parametrize(
    "case",
    [
        Case(
            "AveragePoolGrad", (1, 2, 300, 700), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
        ),
        Case("AdaptiveAveragePoolGrad", (1, 2, 300, 700), {}, pooled=(7, 11)),
        Case("AdaptiveMaxPool", (1, 2, 300, 700), {"output_size": [7, 11]}),
    ],
    ids=lambda case: case.op_type,
)
def test_the_file_does_not_grow_with_the_image(case):
    model = rewritten(case, False)
    assert model.ByteSize() < 30_000
    assert_right(model, case, False)


def test_one_symbolic_file_serves_every_size():
    attributes = {"kernel_shape": [3], "strides": [3], "pads": [2, 2], "dilations": [2], "ceil_mode": 1}
    for op in ("AveragePoolGrad", "MaxPoolGrad"):
        model = rewritten(Case(op, (1, 1, 1), attributes), True)
        for size in range(1, 14):
            assert_right(model, Case(op, (size % 3 + 1, size, size), attributes), True)


@pytest.mark.parametrize("target", ["standard", "custom", "extensions"])
def test_rewriting_twice_gives_the_same_bytes(target):
    for index, op in enumerate(OPS):
        once = rewritten(random_cases(op, 24, seed=8)[3 * index + 1], bool(index % 2), target)
        assert pg.rewrite(once, target).SerializeToString() == once.SerializeToString(), op
