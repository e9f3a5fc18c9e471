"""Gradients of linear ops, on seeded geometries: against the reference, and against onnxruntime's own forward
node by the identity <f(x), dy> = <x, grad(dy)>."""

import numpy as np
import pytest
from onnx.helper import make_node

import onnx_poolgrad as pg
from tests.support.convolutions import depthwise_weight_gradient
from tests.support.graphs import MICROSOFT, model_of
from tests.support.sessions import run_model


def noise(random, shape):
    return random.standard_normal(shape).astype(np.float32)


def run_both(nodes, feeds, outputs, constants=None, symbolic=(), **options):
    model = model_of(nodes, feeds, outputs, constants, symbolic, options.pop("source_opset", 17))
    got = run_model(pg.rewrite(model, **options), feeds, library=False)
    expected = pg.reference.evaluator(model).run(None, feeds)
    for name, truth in zip(outputs, expected, strict=True):
        assert got[name].shape == truth.shape, name
        np.testing.assert_allclose(
            got[name], truth, atol=2e-5 * max(1, np.abs(truth).max(initial=0)), err_msg=name
        )
    return got


def forward_shape(node, feeds, constants=None, opset=17):
    return (
        pg.reference.evaluator(model_of([node], feeds, ["y"], constants, opset=opset))
        .run(None, feeds)[0]
        .shape
    )


def assert_adjoint(y, dy, x, dx):
    products = y.astype(float) * dy
    assert np.sum(x.astype(float) * dx) == pytest.approx(
        products.sum(), abs=1e-5 * np.abs(products).sum() + 1e-6
    )


def convolution_case(seed, transposed, depthwise):
    random = np.random.default_rng(seed)
    rank, groups = int(random.integers(1, 4)), int(random.choice([1, 1, 2, 5]))
    wide, narrow = (groups * int(random.choice(counts)) for counts in ([1, 3, 17], [1, 1, 2, 130]))
    if depthwise:
        groups = wide = narrow = 9
    kernel, strides, dilations = (random.integers(1, top, rank).tolist() for top in (4, 5, 3))
    if seed % 4 == 0:
        strides = [1] * rank
    if seed % 7 == 0:
        kernel = [1] * rank
    given = {"strides": strides, "dilations": dilations, "group": groups}
    extents = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    sizes = [extent + int(random.integers(0, 7)) for extent in extents]
    padding = random.choice(["explicit", "explicit", "SAME_UPPER", "SAME_LOWER", "VALID"])
    if padding == "explicit":
        given["pads"] = [int(random.integers(0, e // 2 + 1 if transposed else e + 2)) for e in extents * 2]
    else:
        given["auto_pad"] = str(padding)
    if transposed and padding in ("explicit", "VALID"):
        given["output_padding"] = [int(random.integers(0, stride)) for stride in strides]
    if transposed and "SAME" in padding:  # runtimes disagree on the size when the stride outruns the kernel
        given["strides"] = [min(pair) for pair in zip(strides, extents, strict=True)]
    if seed % 3:
        given["kernel_shape"] = kernel
    x = noise(random, (int(random.choice([1, 2, 5])), narrow if transposed else wide, *sizes))
    return random, given, {"x": x, "w": noise(random, (narrow, wide // groups, *kernel))}


@pytest.mark.parametrize("symbolic", [(), ("x", "dy")], ids=["static", "symbolic"])
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_convolution_gradients(op, symbolic):
    for seed in range(80):
        random, given, feeds = convolution_case(seed, transposed=op != "Conv", depthwise=seed >= 60)
        forward = make_node(op, ["x", "w"], ["y"], **given)
        feeds["dy"] = noise(random, forward_shape(forward, feeds))
        backward = make_node(f"{op}Grad", ["dy", "x", "w"], ["dx", "dw", "db"], domain=MICROSOFT, **given)
        got = run_both([forward, backward], feeds, ["y", "dx", "dw", "db"], symbolic=symbolic)
        assert_adjoint(got["y"], feeds["dy"], feeds["x"], got["dx"])
        assert_adjoint(got["y"], feeds["dy"], feeds["w"], got["dw"])


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("batch", "dtype", "opset"),
    [(0, np.float32, 17), (2, np.float16, 17), (2, np.float64, 17), (2, np.float32, 13)],
)
def test_depthwise_weight_gradient(batch, dtype, opset, symbolic):
    model, feeds, (expected,) = depthwise_weight_gradient(batch, 2, 2, symbolic, dtype)
    got = run_model(pg.rewrite(model, opset=opset), feeds, library=False)["dw"]
    np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("padding", ["NOTSET", "SAME_UPPER"])
def test_conv_transpose_with_output_shape(padding):
    random = np.random.default_rng(0)
    feeds = {
        "x": noise(random, (2, 3, 4, 5)),
        "w": noise(random, (3, 2, 3, 4)),
        "dy": noise(random, (2, 2, 8, 9)),
    }
    given = {"strides": [2, 2], "output_shape": [8, 9], "auto_pad": padding}
    nodes = [
        make_node("ConvTranspose", ["x", "w"], ["y"], **given),
        make_node("ConvTransposeGrad", ["dy", "x", "w"], ["dx", "dw"], domain=MICROSOFT, **given),
    ]
    got = run_both(nodes, feeds, ["y", "dx", "dw"])
    assert_adjoint(got["y"], feeds["dy"], feeds["w"], got["dw"])


def resize_nodes(given, by_sizes):
    return [
        make_node("Resize", ["x", "", "", "how"] if by_sizes else ["x", "", "how"], ["y"], **given),
        make_node(
            "ResizeGrad", ["dy", "x", "", "" if by_sizes else "how"], ["dx"], domain=MICROSOFT, **given
        ),
    ]


def assert_resize_adjoint(random, given, shape, scales, by_sizes, symbolic):
    resized = [
        max(1, int(np.float32(size) * np.float32(scale))) for size, scale in zip(shape, scales, strict=True)
    ]
    feeds = {"x": noise(random, shape), "dy": noise(random, resized)}
    how = np.array(resized) if by_sizes else np.array(scales, np.float32)
    model = model_of(resize_nodes(given, by_sizes), feeds, ["y", "dx"], {"how": how}, symbolic, opset=19)
    got = run_model(pg.rewrite(model), feeds, library=False)
    assert_adjoint(got["y"], feeds["dy"], feeds["x"], got["dx"])


@pytest.mark.parametrize("symbolic", [(), ("x", "dy")], ids=["static", "symbolic"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_gradient(mode, symbolic):
    coordinates = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric"]
    for seed in range(40):
        random = np.random.default_rng(seed)
        rank = 2 if mode == "cubic" else int(random.choice([2, 2, 3] if mode == "linear" else [1, 2, 3]))
        given = {
            "mode": mode,
            "coordinate_transformation_mode": coordinates[seed % 5],
            "nearest_mode": str(random.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])),
        }
        shape = [2, 3, *random.integers(2, 8, rank).tolist()]
        scales = [1, 1, *random.choice([0.5, 0.7, 1, 1.1, 1.5, 2, 2, 3], rank).tolist()]
        assert_resize_adjoint(random, given, shape, scales, seed % 2, symbolic)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("shape", [(2, 2, 3, 1500), (1, 2, 1031, 2)])
@pytest.mark.parametrize("scale", [0.3, 1.7, 2])
def test_resize_gradient_on_a_long_axis(mode, shape, scale):
    scales = [scale if size > 1000 else 1 for size in shape]
    assert_resize_adjoint(np.random.default_rng(0), {"mode": mode}, shape, scales, False, ())


@pytest.mark.parametrize("bounds_are_inputs", [False, True])
@pytest.mark.parametrize("symbolic", [(), ("x", "dy")], ids=["static", "symbolic"])
def test_slice_gradient(symbolic, bounds_are_inputs):
    for seed in range(30):
        random = np.random.default_rng(seed)
        x = noise(random, random.integers(1, 8, 3))
        limits = [-(2**63), -9, -3, -1, 0, 0, 1, 2, 5, 2**63 - 1]
        bounds = {
            "starts": random.choice(limits, 2),
            "ends": random.choice(limits[:-1], 2),
            "axes": random.permutation(3)[:2] - 3 * random.integers(2, size=2),
            "steps": random.choice([1, 1, 1, 2, 3, -1, -2], 2),
        }
        if seed % 2:
            bounds["ends"] = np.where(bounds["steps"] > 0, 2**63 - 1, -(2**63))
        forward = make_node("Slice", ["x", *bounds], ["y"])
        y = run_model(model_of([forward], {"x": x}, ["y"], bounds), {"x": x}, library=False)["y"]
        feeds = {"x": x, "dy": noise(random, y.shape)}
        backward = make_node("SliceGrad", ["dy", "shape", *bounds], ["dx"], domain=MICROSOFT)
        if bounds_are_inputs:
            feeds |= {name: bounds.pop(name) for name in ("starts", "ends")}
        model = model_of([make_node("Shape", ["x"], ["shape"]), backward], feeds, ["dx"], bounds, symbolic)
        dx = run_model(pg.rewrite(model), feeds, library=False)["dx"]
        assert dx.shape == x.shape
        assert_adjoint(y, feeds["dy"], x, dx)


@pytest.mark.parametrize("symbolic", [(), ("x", "dy")], ids=["static", "symbolic"])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("indices", [1, -1, [2], [0, 2, 2, -1], [[0, 1], [1, -3]]], ids=str)
def test_gather_gradient(indices, axis, symbolic):
    random = np.random.default_rng(0)
    x = noise(random, (3, 4, 5))
    y = np.take(x, indices, axis)
    feeds = {"x": x, "dy": noise(random, y.shape)}
    backward = make_node("GatherGrad", ["shape", "i", "dy"], ["dx"], domain=MICROSOFT, axis=axis)
    got = run_both([make_node("Shape", ["x"], ["shape"]), backward], feeds, ["dx"], {"i": indices}, symbolic)
    assert_adjoint(y, feeds["dy"], x, got["dx"])
