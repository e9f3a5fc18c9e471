"""The box pools' gradients, judged by onnxruntime's own forward operators."""

import itertools

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper

from tests.custom_ops import one_node
from tests.support import native

BINS = (3, 4)
ALIGNS = [
    {"mode": mode, "coordinate_transformation_mode": pixels, "sampling_ratio": ratio, "spatial_scale": 0.5}
    for mode, pixels, ratio in itertools.product(
        ("avg", "max"), ("half_pixel", "output_half_pixel"), (0, 1, 3)
    )
]
CASES = [("MaxRoiPoolGrad", {"spatial_scale": 0.5}), *(("RoiAlignGrad", each) for each in ALIGNS)]
EACH_KERNEL = [CASES[0], CASES[1], CASES[-1]]


def draw(op, x_shape=(2, 9, 6, 7), boxes=12, seed=0):
    """Boxes of any size, some partly or wholly outside X."""
    rng = np.random.default_rng(seed)
    corners = rng.uniform(-6, 2 * max(x_shape[2:]) + 2, (boxes, 2))
    rois = np.hstack([corners, corners + rng.uniform(0.1, 3.5, (boxes, 2)) ** 2]).astype(np.float32)
    images = rng.integers(0, x_shape[0], boxes)
    feeds = {
        "dY": rng.standard_normal((boxes, x_shape[1], *BINS), np.float32),
        "X": rng.standard_normal(x_shape, np.float32),
    }
    if op == "MaxRoiPoolGrad":
        return {**feeds, "rois": np.hstack([images[:, None], rois]).astype(np.float32)}
    return {**feeds, "rois": rois, "batch_indices": images}


def gradient(op, feeds, threads=1, isa=None, **attributes):
    return one_node.run(op, feeds, ["dX"], threads, isa, **attributes)[0]


def forward_session(op, attributes):
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("X", "rois")]
    sizes = {"pooled_shape": BINS}
    if op == "RoiAlignGrad":
        inputs.append(helper.make_tensor_value_info("batch_indices", TensorProto.INT64, None))
        sizes = {"output_height": BINS[0], "output_width": BINS[1]}
    node = helper.make_node(op.removesuffix("Grad"), [i.name for i in inputs], ["Y"], **sizes, **attributes)
    graph = helper.make_graph([node], "forward", inputs, [helper.make_empty_tensor_value_info("Y")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    return ort.InferenceSession(model.SerializeToString(), native.options())


def by_differences(op, feeds, attributes):
    """Y is piecewise linear, so a small step in one cell of each plane is nearly exact."""
    session = forward_session(op, attributes)
    given = {name: array for name, array in feeds.items() if name != "dY"}
    x, step = feeds["X"], 2.0**-13
    images = feeds.get("batch_indices", feeds["rois"][:, 0]).astype(int)
    dx = np.zeros(x.shape)
    for cell in np.ndindex(x.shape[2:]):
        nudge = np.zeros(x.shape[2:], np.float32)
        nudge[cell] = step
        above, below = (session.run(None, {**given, "X": x + sign * nudge})[0] for sign in (1, -1))
        np.add.at(dx[(..., *cell)], images, ((above - below) * feeds["dY"]).sum((2, 3)) / (2 * step))
    return dx


@pytest.mark.parametrize(("op", "attributes"), CASES, ids=str)
def test_the_gradient_of_onnxruntimes_forward_operator(op, attributes):
    for channels in (2, 9):
        feeds = draw(op, (2, channels, 6, 7))
        expected = by_differences(op, feeds, attributes)
        for isa in native.ISAS:
            np.testing.assert_allclose(gradient(op, feeds, isa=isa, **attributes), expected, atol=1e-2)


@pytest.mark.parametrize(("op", "attributes"), CASES, ids=str)
def test_each_box_gives_back_its_forward_value(op, attributes):
    """Y is linear in X once the winners are fixed, so <dY, Y> = <dX, X>, even among ties."""
    feeds = draw(op, (2, 9, 21, 18), boxes=40, seed=1)
    feeds["X"] = feeds["X"].round()
    if attributes.get("sampling_ratio") != 0:
        feeds["rois"][::4, -4:] = feeds["rois"][::4, :-5:-1]  # some reversed boxes
    (y,) = forward_session(op, attributes).run(None, {k: v for k, v in feeds.items() if k != "dY"})
    dx = gradient(op, feeds, **attributes)
    np.testing.assert_allclose((dx * feeds["X"]).sum((0, 2, 3)), (y * feeds["dY"]).sum((0, 2, 3)), atol=1e-4)


@pytest.mark.parametrize("channels", [1, 8])
def test_ties_go_to_the_first_cell(channels):
    x = np.tile(np.float32([[0, 5, 5], [5, 5, 1]]), (1, channels, 1, 1))
    feeds = {"dY": np.ones((1, channels, 1, 1), np.float32), "X": x, "rois": np.float32([[0, 0, 0, 2, 1]])}
    for isa in native.ISAS:
        assert gradient("MaxRoiPoolGrad", feeds, isa=isa).tolist() == [[[[0, 1, 0], [0, 0, 0]]] * channels]


@pytest.mark.parametrize(
    ("dtype", "error"), [(np.float64, 1e-5), (np.float16, 2**-11), (ml_dtypes.bfloat16, 2**-8)]
)
@pytest.mark.parametrize(("op", "attributes"), EACH_KERNEL, ids=str)
def test_other_types(op, attributes, dtype, error):
    typed = {k: v.astype(dtype) if v.dtype == np.float32 else v for k, v in draw(op).items()}
    wide = {k: v.astype(np.float32) if v.dtype == dtype else v for k, v in typed.items()}
    dx = gradient(op, typed, **attributes)
    assert dx.dtype == dtype
    np.testing.assert_allclose(dx.astype(np.float64), gradient(op, wide, **attributes), rtol=error, atol=1e-5)


@pytest.mark.parametrize(("op", "attributes"), EACH_KERNEL, ids=str)
def test_same_bits_for_any_thread_count(op, attributes):
    feeds = draw(op, (3, 37, 40, 50), boxes=100)
    assert gradient(op, feeds, 1, **attributes).tobytes() == gradient(op, feeds, 3, **attributes).tobytes()


@pytest.mark.parametrize(("op", "attributes"), EACH_KERNEL, ids=str)
def test_no_boxes(op, attributes):
    dx = gradient(op, draw(op, boxes=0), **attributes)
    assert dx.shape == (2, 9, 6, 7)
    assert not dx.any()


@pytest.mark.parametrize("op", ["RoiAlignGrad", "MaxRoiPoolGrad"])
def test_bad_tensors(op):
    feeds = draw(op)
    session = one_node.session(op, feeds, ["dX"])

    def spoilt(name, index, value):
        array = feeds[name].copy()
        array[index] = value
        return {name: array}

    image = ("batch_indices", 3) if op == "RoiAlignGrad" else ("rois", (3, 0))
    for changes, message in [
        (spoilt("rois", (5, -1), np.nan), "rois holds nan in box 5, expected finite"),
        (spoilt("rois", (6, -2), -np.inf), "rois holds -inf in box 6"),
        (spoilt("rois", (7, -1), 1e30), r"rois holds 1e\+30 in box 7, .* within 2\^20 cells"),
        (spoilt(*image, 2), "batch index 2 for box 3, which is out of range: expected 0 to 1"),
        (spoilt(*image, -1), "batch index -1 for box 3"),
        ({"rois": feeds["rois"][1:]}, r"rois has shape \[11, .\], expected \[12, .\]"),
        ({"X": feeds["X"][0]}, "X has rank 3, expected 4"),
        ({"X": feeds["X"][:, :, :0]}, "expected spatial sizes of at least 1"),
        ({"dY": feeds["dY"][:, 1:]}, "expected 9 channels"),
    ]:
        with pytest.raises(Exception, match=f"{op} 'node': .*{message}"):
            session.run(None, {**feeds, **changes})
    assert session.run(None, feeds)[0].tobytes() == gradient(op, feeds).tobytes()


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"mode": "sum"}, "mode is 'sum', expected one of avg, max"),
        ({"sampling_ratio": -1}, "sampling_ratio is -1, expected an integer of at least 0"),
        ({"sampling_ratio": 2**31}, "expected an integer of at most 1024"),
        ({"spatial_scale": 1}, "spatial_scale has the wrong type, expected a float"),
        ({"spatial_scale": float("inf")}, "spatial_scale is inf, expected a finite number"),
        ({"spatial_scal": 1.0}, "unknown attribute 'spatial_scal'"),
    ],
)
def test_bad_attributes(attributes, message):
    with pytest.raises(Exception, match=message):
        one_node.session("RoiAlignGrad", draw("RoiAlignGrad"), ["dX"], **attributes)
