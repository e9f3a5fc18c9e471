"""Graphs whose annotations, or onnx's own inference, tell other sizes than a run gives."""

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from tests.support.gradients import finite_differences
from tests.support.graphs import parse
from tests.support.sessions import run_model

WINDOW = "<kernel_shape = [2], strides = [2]>"
X = np.arange(18, dtype=np.float32).reshape(1, 1, 18)
# The pools see 0, 2, ... 16, and no window holds the last cell.
POOLS = {
    "average": (
        f"y = AveragePool{WINDOW}(t) d = AveragePoolGrad{WINDOW}(y)",
        [0.5, 0.5, 2.5, 2.5, 4.5, 4.5, 6.5, 6.5, 0],
    ),
    "max": (f"y, i = MaxPool{WINDOW}(t) d = MaxPoolGrad{WINDOW}(y, i)", [0, 2, 0, 6, 0, 10, 0, 14, 0]),
}


@pytest.mark.parametrize("options", [{}, {"target": "standard"}, {"only_pooling": True}], ids=str)
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("pool", POOLS)
def test_a_stale_size_does_not_shape_dx(pool, is_nested, options):
    nodes, expected = POOLS[pool]
    body = f"""(float[1, 1, ?] d) <float[1, 1, 8] t, float[1, 1, 1] w = {{1}}> {{
        t = Conv<strides = [2]>(x, w) {nodes} }}"""
    if is_nested:
        other = "no () => (float[1, 1, ?] e) { e = Identity(x) }"
        body = f"(float[1, 1, ?] dx) {{ dx = If(c) <then_branch = yes () => {body}, else_branch = {other}> }}"
    model = parse(f"g (float[1, 1, H] x, bool c) => {body}")
    (dx,) = run_model(pg.rewrite(model, **options), {"x": X, "c": np.array(True)}).values()
    np.testing.assert_array_equal(dx.ravel(), expected)


def test_an_unread_output_keeps_its_declared_shape():
    model = parse("g (float[N] x, int64[2] s) => (float[2, 3] y) { y = Reshape(x, s) }")
    assert pg.rewrite(model).graph.output == model.graph.output


@pytest.mark.parametrize("end", [2**31 - 1, 2**63 - 1])
@pytest.mark.parametrize("size", ["4", "N"])
def test_slice_grad_backwards_to_the_largest_integer(size, end):
    model = parse(f"""g (float[{size}] x) => (float[?] y, float[?] dx)
        <int64[1] s = {{2}}, int64[1] e = {{{end}}}, int64[1] a = {{0}}, int64[1] t = {{-1}}> {{
            y = Slice(x, s, e, a, t)
            shape = Shape(x)
            dx = com.microsoft.SliceGrad(y, shape, s, e, a, t)
        }}""")
    got = run_model(pg.rewrite(model), {"x": np.float32([1, 2, 3, 4])})
    assert (got["y"].tolist(), got["dx"].tolist()) == ([3, 2, 1], [1, 2, 3, 0])


@pytest.mark.parametrize("opset", [13, 17])
def test_extra_outputs_at_opset_13_mean_batch_statistics(opset):
    model = parse(
        """g (float[2, 1, 2] x) => (float[2, 1, 2] y)
        <float[1] one = {1}, float[1] zero = {0}, float[1] m = {5}, float[1] v = {7}> {
            y, mean, variance, saved_mean, saved_variance = BatchNormalization(x, one, zero, m, v)
        }""",
        opset=13,
    )
    x = np.float32([0, 1, 2, 3]).reshape(2, 1, 2)
    y = run_model(pg.rewrite(model, opset=opset), {"x": x})["y"]
    np.testing.assert_allclose(y, (x - x.mean()) / x.std(), atol=1e-4)


@pytest.mark.parametrize(
    "nodes",
    [
        "t = ConvTranspose<output_shape = [3]>(x, w)",
        "t = MeanVarianceNormalization<axes = [0, 2]>(x)",
        f"p, i = MaxPool{WINDOW}(x) s = Shape(x) t = MaxUnpool{WINDOW}(p, i, s)",
    ],
)
def test_ranks_that_onnx_does_not_infer(nodes):
    forward = parse(f"""g (float[N, 1, 4] x) => (float[?, ?, ?] y) <float[1, 1, 1] w = {{2}}> {{
        {nodes} square = Mul(t, t) z = Mul(square, t) y = GlobalAveragePool(z) }}""")
    x, dy = np.float32([[[1, 0.25, -1, 2]]]), np.ones((1, 1, 1), np.float32)
    got = run_model(pg.export_training_graph(forward, "none", wrt="x"), {"x": x, "y_grad": dy})["x_grad"]
    expected = finite_differences(
        lambda feeds: run_model(forward, feeds), {"x": x}, {"y": dy}, "x", step=2**-6
    )
    np.testing.assert_allclose(got, expected, atol=2e-3)


def test_wrt_of_unknown_rank_never_reaches_the_file():
    forward = parse("""g (float[N, 3, M] x) => (float[?, 3] y) <int64[2] s = {-1, 3}> {
        t = Squeeze(x) y = Reshape(t, s) }""")
    step = pg.export_training_graph(forward, "none", wrt="*")
    onnx.checker.check_model(step, full_check=True)
    assert [output.name for output in step.graph.output] == ["y", "x_grad"]
    with pytest.raises(pg.PoolGradError, match="rank of --wrt 't' is unknown"):
        pg.export_training_graph(forward, "none", wrt="t")
