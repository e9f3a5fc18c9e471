"""A converted model must give what onnxruntime gives for the original."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.tidying import tidy
from onnx_poolgrad.io.models import load_model, to_proto
from onnx_poolgrad.io.preparation import prepare
from tests.autodiff.cases import CUBE, IMAGE, MATRIX, case, floats, like_x
from tests.support.sessions import run_model

_NORM = {"x": IMAGE, "scale": (2,), "bias": (2,), "mean": (2,), "variance": np.array([0.5, 2.0])}
_SHRINK_AND_STRETCH = np.array([1, 1, 0.6, 1.7], np.float32)

OLD = [
    *(
        case(f"y = {op}{axis}(x)", opset=opset, x=CUBE)
        for op in ("Softmax", "LogSoftmax", "Hardmax")
        for axis, opset in (("", 7), ("<axis = 0>", 11), ("<axis = -2>", 12), ("<axis = 2>", 9))
    ),
    *(
        case(f'y = Upsample<mode = "{mode}", scales = [1.0, 1.0, 2.0, 1.6]>(x)', opset=7, x=IMAGE)
        for mode in ("nearest", "linear")
    ),
    case(floats("s", 1, 1, 1.5, 3) + "y = Upsample(x, s)", opset=9, x=IMAGE),
    *(
        case(floats("s", 1, 1, *scales) + f'y = Resize<mode = "{mode}">(x, s)', opset=10, x=IMAGE)
        for mode in ("nearest", "linear")
        for scales in ((1.5, 2.4), (0.8, 0.6), (0.6, 1.7))
    ),
    case("y = Resize(x, s)", opset=10, x=IMAGE, s=_SHRINK_AND_STRETCH),
    case(floats("e") + "y = Resize(x, e, e, s)", opset=11, x=IMAGE, s=[2, 2, 7, 3]),
    case("y = Clip<min = -0.5, max = 0.7>(x) y1 = Clip<min = 0.0>(x) y2 = Clip(x)", opset=7, x=CUBE),
    case("y = Pad<pads = [0, 1, 2, 0, -1, 1], value = 1.5>(x)", opset=7, x=CUBE),
    case('y = Pad<pads = [0, 1, 2, 0, 2, 1], mode = "reflect">(x)', opset=10, x=CUBE),
    case("y = Dropout<ratio = 0.3>(x) y1, unused = Dropout(x)", opset=7, x=CUBE),
    case(
        "y = BatchNormalization<spatial = 1, epsilon = 0.1>(x, scale, bias, mean, variance)", opset=7, **_NORM
    ),
    case("y = BatchNormalization<momentum = 0.5>(x, scale, bias, mean, variance)", opset=9, **_NORM),
    case("y = Slice<starts = [1, -3], ends = [9, -1], axes = [1, 2]>(x)", opset=9, x=CUBE),
    case("y = Unsqueeze<axes = [0, 2]>(x) y1 = Squeeze<axes = [2]>(y) y2 = Squeeze(y)", opset=11, x=MATRIX),
    case("y, y1 = Split<axis = 2, split = [1, 3]>(x) y2, y3 = Split<axis = -1>(x)", opset=11, x=CUBE),
    case("y = ReduceSum<axes = [1], keepdims = 0>(x) y1 = ReduceSum(x)", opset=7, x=CUBE),
    case("y = ReduceMean<axes = [0, -1]>(x) y1 = ReduceMax<keepdims = 0>(x)", opset=12, x=CUBE),
    case("y, y1 = TopK<k = 2, axis = 1>(x)", opset=9, x=CUBE),
    case("y = Scatter<axis = 1>(x, i, u)", opset=9, x=MATRIX, i=[[0, 2]], u=(1, 2)),
    case("y = Gemm<transB = 1, beta = 0.5>(x, w, c)", opset=7, x=MATRIX, w=(2, 4), c=(2,)),
    case("y = AveragePool<kernel_shape = [2, 3], pads = [1, 0, 0, 1]>(x)", opset=7, x=IMAGE),
]

NEW = [
    case("y = GroupNormalization<num_groups = 2>(x, s, b)", opset=18, x=(2, 6, 3), s=(2,), b=(2,)),
    case("y = GroupNormalization<num_groups = 2>(x, s, b)", x=(2, 6, 3), s=(6,), b=(6,)),
    case("y = LayerNormalization<axis = 1>(x, s, b)", x=CUBE, s=MATRIX, b=MATRIX),
    case("y = RMSNormalization(x, s)", opset=23, x=CUBE, s=(4,)),
    case('y = Gelu(x) y1 = Gelu<approximate = "tanh">(x) y2 = Mish(x) y3 = HardSwish(x)', x=CUBE),
    case("y = ReduceMean<keepdims = 0>(x, a) y1 = ReduceL2(x, a) y2 = ReduceMax(x)", x=CUBE, a=[-1, 0]),
    case("y = ReduceMean<noop_with_empty_axes = 0>(x, a) y1 = ReduceMin(x, e)", x=CUBE, a=[1], e=[]),
    case("y, y1 = Split<axis = 1, num_outputs = 2>(x)", x=CUBE),
    case("y, y1 = Split<axis = 2>(x, s)", x=CUBE, s=[3, 1]),
    case("s = Shape<start = -2>(x) y = Expand(z, s)", x=CUBE, z=(1,)),
    case("y = Reshape<allowzero = 1>(x, s)", x=CUBE, s=[4, 6]),
    case(like_x("c", 1.5) + "y = Pad(x, p, c)", x=MATRIX, p=[1, 0, 0, 2]),
    case('y = Pad<mode = "edge">(x, p, "", a)', x=CUBE, p=[1, 0, 0, 2], a=[-1, 1]),
    case('y = Resize<mode = "linear", antialias = 0>(x, "", "", s)', x=IMAGE, s=[2, 2, 3, 8]),
    case("y = AveragePool<kernel_shape = [2, 2], dilations = [1, 1]>(x)", x=IMAGE),
    case("y = BatchNormalization<training_mode = 0>(x, scale, bias, mean, variance)", **_NORM),
]


def converted(model, opset):
    editable = load_model(model)
    prepare(editable, opset)
    tidy(editable)
    result = to_proto(editable)
    assert result.opset_import[0].version == opset
    return result


def assert_same_results(original, result, feeds, tolerance=1e-5):
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = result.ir_version, {"": result.opset_import[0].version}
    for node in result.graph.node:
        # onnx has withdrawn the first GroupNormalization, which a model of that opset keeps.
        if node.op_type != "GroupNormalization":
            onnx.checker.check_node(node, context)
    expected, got = run_model(original, feeds, library=False), run_model(result, feeds, library=False)
    assert list(got) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(got[name], array, rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.parametrize("example", [*OLD, *NEW], ids=str)
def test_conversion_keeps_the_results(example):
    for opset, symbolic in ((13, False), (17, True), (18, False), (23, True)):
        original = example.model(symbolic=symbolic)
        assert_same_results(original, converted(original, opset), example.feeds(np.float32))


def test_old_bounds_and_pad_values_take_the_input_type():
    example = case("t = Clip<min = -0.5>(x) y = Pad<pads = [1, 0, 0, 1], value = 2.0>(t)", opset=9, x=MATRIX)
    feeds = example.feeds(np.float64)
    (y,) = run_model(converted(example.model(np.float64), 17), feeds, library=False).values()
    np.testing.assert_array_equal(
        y, np.pad(np.maximum(feeds["x"], -0.5), [(1, 0), (0, 1)], constant_values=2)
    )


def test_extra_outputs_of_an_old_batch_norm_ask_for_batch_statistics():
    example = case("y, a, b, c, d = BatchNormalization(x, scale, bias, mean, variance)", opset=9, **_NORM)
    feeds = example.feeds(np.float32)
    x, scale, bias = feeds["x"], feeds["scale"][:, None, None], feeds["bias"][:, None, None]
    centred = x - x.mean((0, 2, 3), keepdims=True)
    expected = centred / np.sqrt(x.var((0, 2, 3), keepdims=True) + 1e-5) * scale + bias
    np.testing.assert_allclose(run_model(converted(example.model(), 17), feeds)["y"], expected, atol=1e-5)


@pytest.mark.parametrize(("source", "size", "target"), [(18, 2, 21), (18, 2, 13), (21, 6, 17)])
def test_small_weights_are_not_folded_away(source, size, target):
    model = case("y = GroupNormalization<num_groups = 2>(x, s, b)", opset=source, x=(2, 6, 3)).model()
    model.graph.initializer.extend(numpy_helper.from_array(np.ones(size, np.float32), name) for name in "sb")
    assert {tensor.name for tensor in converted(model, target).graph.initializer} == {"s", "b"}


def test_nodes_in_branches_are_converted():
    branch = "() => (float[2, 3, 4] t) { t = Softmax(x) }"
    text = f"y = If<then_branch = one {branch}, else_branch = other {branch}>(c)"
    example = case(text, opset=11, x=CUBE, c=np.array(True))
    feeds = example.feeds(np.float32)
    expected = run_model(example.model(), feeds)["y"]
    np.testing.assert_allclose(run_model(converted(example.model(), 17), feeds)["y"], expected, atol=1e-6)


def test_ir_3_initializers_stop_being_inputs():
    model = case("y = Add(x, w)", opset=7, x=MATRIX, w=(4,)).model()
    model.ir_version = 3
    model.graph.initializer.append(helper.make_tensor("w", onnx.TensorProto.FLOAT, [4], [1, 2, 3, 4]))
    assert [value.name for value in converted(model, 17).graph.input] == ["x"]


@pytest.mark.parametrize(
    "example",
    [
        case('y = Resize<mode = "linear", antialias = 1>(x, "", "", s)', x=IMAGE, s=[2, 2, 2, 2]),
        case("y = AveragePool<kernel_shape = [2, 2], dilations = [2, 2]>(x)", x=IMAGE),
        case("y = ReduceMean(x, a)", x=CUBE, a=np.array([1])),
        case('y = ScatterND<reduction = "add">(x, i, u)', x=MATRIX, i=[[1], [1]], u=(2, 4)),
        case('y = Pad<mode = "wrap">(x, p)', x=MATRIX, p=[1, 0, 0, 2]),
        case("y = Reshape<allowzero = 1>(x, s)", x=(3, 0), s=[0, 3]),
        case("y = BatchNormalization<spatial = 0>(x, s, s, s, s)", opset=7, x=CUBE, s=MATRIX),
    ],
    ids=str,
)
def test_what_the_target_cannot_express_is_refused(example):
    op_type = example.model().graph.node[0].op_type
    with pytest.raises(
        UnsupportedError, match=f"(?s)cannot convert the model from opset .* to 13.*{op_type}"
    ):
        converted(example.model(), 13)
