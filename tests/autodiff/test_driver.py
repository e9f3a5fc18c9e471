"""What is computed, what is refused, and graphs that are awkward to walk."""

import collections
import itertools

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.autodiff import Role, find_roles, registry
from onnx_poolgrad.errors import ModelError, UnsupportedError, UsageError
from onnx_poolgrad.io.models import load_model
from onnx_poolgrad.io.preparation import prepare
from tests.autodiff.cases import CUBE, IMAGE, MATRIX, case
from tests.support.gradients import backward_model, gradients, run_backward
from tests.support.sessions import run_model

X = np.arange(1, 7, dtype=np.float32).reshape(2, 3)
ONES = np.ones_like(X)


def parse(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "my": 1]> {text}')


def added_ops(forward, wrt):
    def count(model):
        return collections.Counter(node.op_type for node in model.graph.node if node.op_type != "Constant")

    return dict(count(backward_model(forward, wrt)) - count(forward))


def test_a_frozen_backbone_costs_nothing():
    text = (
        "c = Conv(x, w) l = my.Unknown(c) r = Relu(c) g = GlobalAveragePool(r) f = Flatten(g) y = Gemm(f, v)"
    )
    assert added_ops(case(text, x=IMAGE, w=(3, 2, 1, 1), v=(3, 2)).model(), ["v"]) == {"Gemm": 1}


def test_branches_that_step_alike_need_no_sum_over_broadcast_axes():
    forward = parse("""net (float[N, 2, H, W] x, float[2, 2, 3, 3] w) => (float[N, 2, ?, ?] y) {
        a = Conv<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x, w)
        b = AveragePool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(x)
        y = Add(a, b) }""")
    assert added_ops(forward, ["x"]) == {
        "ConvolutionInputGrad": 1,
        "AveragePoolGrad": 1,
        "Shape": 1,
        "Add": 1,
    }


def test_an_inner_tensor_and_an_input_on_one_path():
    forward = parse("net (float[2, 3] x) => (float[2, 3] y) { t = Mul(x, x) u = Mul(t, t) y = Add(u, x) }")
    got = gradients(forward, {"x": X}, {"y": ONES}, ["t", "x", "u", "y"])
    for name, expected in {"t": 2 * X**2, "x": 4 * X**3 + 1, "u": ONES, "y": ONES}.items():
        np.testing.assert_allclose(got[name], expected)


def test_no_gradient_flows_through_sizes_indices_or_comparisons():
    text = (
        "s = Shape(a) i = ArgMax(b) k = Cast<to = 1>(i) c = Less(b, x) t = Where(c, x, k) y = Reshape(t, s)"
    )
    model = backward_model(
        case(text, x=MATRIX, a=(4, 3), b=MATRIX, idle=(1,)).model(), ["a", "b", "idle", "x"]
    )
    assert [output.name for output in model.graph.output] == ["y", "g/x"]


@pytest.mark.parametrize(
    "declared", ["float[A, B] x, float[C, D] z", "float[?, ?] x, float[?, ?] z", "float[] x, float[] z"]
)
def test_an_unknown_size_may_be_one_when_the_graph_runs(declared):
    forward = parse(f"net ({declared}) => (float[] y) {{ y = Mul(x, z) }}")
    model, rng = pg.rewrite(backward_model(forward, ["x", "z"])), np.random.default_rng(0)
    shapes = [(2, 3), (1, 3), (2, 1), (1, 1), *([(3,), ()] if "[]" in declared else [])]
    for pair in (*itertools.product(shapes, shapes), ((0, 3), (1, 3)), ((0, 1), (0, 3))):
        x, z = (np.array(rng.standard_normal(shape), np.float32) for shape in pair)
        dy = np.array(rng.standard_normal(np.broadcast_shapes(*pair)), np.float32)
        got = run_backward(model, {"x": x, "z": z}, {"y": dy})
        for name, own, other in (("x", x, z), ("z", z, x)):
            sources = np.broadcast_to(np.arange(own.size).reshape(own.shape), dy.shape)
            expected = np.bincount(sources.ravel(), (dy * other).ravel(), own.size).reshape(own.shape)
            np.testing.assert_allclose(got[name], expected.astype(np.float32), atol=1e-5, strict=True)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("op", ["MatMul", "Gemm"])
def test_a_dense_layer_after_a_squeeze_of_unknown_rank(op, batch):
    forward = parse(
        f"net (float[N, 3, 1] x, float[3, 2] w) => (float[] y) {{ s = Squeeze(x) y = {op}(s, w) }}"
    )
    x, dy = X[:batch], X[:batch, :2]
    seeds = {"y": dy if op == "Gemm" else dy.squeeze()}
    got = gradients(forward, {"x": x[..., None], "w": X.T.copy()}, seeds, ["x", "w"])
    np.testing.assert_array_equal(got["x"], (dy @ X)[..., None])
    np.testing.assert_array_equal(got["w"], x.T @ dy)


@pytest.mark.parametrize(("kind", "end"), [("int64", 2**63 - 1), ("int64", 2**31 - 1), ("int32", 2**31 - 1)])
@pytest.mark.parametrize("sizes", ["2, 3", "N, M"])
def test_a_backward_slice_to_the_largest_integer_runs_as_on_onnxruntime(kind, end, sizes):
    forward = parse(f"""net (float[{sizes}] x) => (float[?, ?] y)
        <{kind}[2] s = {{0, -2}}, {kind}[2] e = {{{end}, {end}}}, {kind}[2] t = {{1, -1}}> {{
        part = Slice(x, s, e, "", t) y = Mul(part, part) }}""")
    y = run_model(forward, {"x": X})["y"]
    got = run_model(pg.export_training_graph(forward, "none", wrt="x"), {"x": X, "y_grad": np.ones_like(y)})
    np.testing.assert_array_equal(got["y"], y)
    np.testing.assert_array_equal(got["x_grad"], 2 * X * [1, 1, 0])


def test_a_graph_deeper_than_pythons_stack():
    steps = " ".join(f"t{i + 1} = Neg(t{i})" for i in range(1501))
    forward = parse(f"net (float[2, 3] t0) => (float[2, 3] t1501) {{ {steps} }}")
    got = run_backward(backward_model(forward, ["t0"]), {"t0": X}, {"t1501": X})
    np.testing.assert_array_equal(got["t0"], -X)


def test_local_functions_and_a_shared_weight():
    forward = parse("""net (float[2, 3] x) => (float[2, 3] y) <float[3] w = {1, 2, 3}> {
            t = my.Scale(x, w) y = my.Scale(t, w) }
        <domain: "my", opset_import: ["": 21]> Scale (a, b) => (c) { c = Mul(a, b) }""")
    got = gradients(forward, {"x": X}, {"y": ONES}, ["w"])
    np.testing.assert_allclose(got["w"], 2 * X.sum(0) * [1, 2, 3])


def test_dropout_passes_the_gradient_where_it_passed_the_input():
    example = case(
        "y = Dropout(x, ratio, training)", low=1, x=(20, 20), ratio=np.array(0.25), training=np.array(True)
    )
    model, feeds = pg.rewrite(backward_model(example.model(), ["x"])), example.feeds(np.float32)
    y, dx = run_model(model, {**feeds, "d/y": feeds["x"]}).values()
    assert 0.1 < np.mean(y == 0) < 0.4
    np.testing.assert_allclose(dx, y, rtol=1e-6)


SQUEEZE = """net (float[N, {size}] x) => (float[] y) {{
    shape = Shape(x) one = Constant<value_ints = [1]>() size = Gather(shape, one) same = Equal(size, one)
    condition = Cast<to = 9>(same)
    s, e = If<
        then_branch = squeezed () => (float[] t, float[] u) <int64[1] axes = {{1}}> {{
            t = Squeeze(x, axes) u = Exp(t) }},
        else_branch = kept () => (float[] t, float[] u) {{ t = Identity(x) u = Neg(t) }}
    >(condition)
    y = Mul(s, e) }}"""


@pytest.mark.parametrize(("size", "slope"), [(1, lambda x: np.exp(x) * (1 + x)), (3, lambda x: -2 * x)])
def test_an_if_whose_condition_is_known(size, slope):
    x = X[:, :size]
    got = gradients(parse(SQUEEZE.format(size=size)), {"x": x}, {"y": np.ones_like(x.squeeze())}, ["x"])
    np.testing.assert_allclose(got["x"], slope(x), rtol=1e-6)


@pytest.mark.parametrize(("size", "slope"), [(1, lambda x: np.exp(x) * (1 + x)), (3, lambda x: -2 * x)])
def test_an_if_whose_branches_differ_in_rank(size, slope):
    x = X[:, :size]
    got = gradients(parse(SQUEEZE.format(size="C")), {"x": x}, {"y": np.ones_like(x.squeeze())}, ["x"])
    np.testing.assert_allclose(got["x"], slope(x), rtol=1e-6)


def test_one_error_names_all_that_is_in_the_way():
    text = """a = my.Twice(x) b = my.Twice(x)
        c = Add(a, b) d = my.Thing(c) e = Relu(d)
        s = Resize(u, "", x)
        beside = my.Other(u) y = Sum(e, s, beside)"""
    with pytest.raises(UnsupportedError) as refusal:
        backward_model(case(text, x=(2,), u=(1, 3)).model(), ["x"])
    assert [line.split(" (")[0].strip() for line in str(refusal.value).splitlines()] == [
        "cannot differentiate the model:",
        *("Resize", "my::Thing", "my::Twice"),
    ]
    assert "Twice (2 nodes" in str(refusal.value)


@pytest.mark.parametrize(
    ("example", "reason"),
    [
        (case('y = Resize(z, "", x)', z=IMAGE, x=(4,)), "no gradient for the input 'x'"),
        (case("y = Dropout(z, x, t)", z=CUBE, x=(), t=np.array(True)), "no gradient for the input 'x'"),
        (case("y = NegativeLogLikelihoodLoss(z, t, x)", z=MATRIX, t=[0, 1, 2], x=(4,)), "the input 'x'"),
        (case("t, y = com.microsoft.SkipLayerNormalization(x, x, s)", x=CUBE, s=(4,)), "its output 'y'"),
        (case("s = Optional(x) y = OptionalGetElement(s)", x=CUBE), "OptionalGetElement"),
    ],
    ids=str,
)
def test_a_gradient_that_is_not_written_is_never_a_silent_zero(example, reason):
    with pytest.raises(UnsupportedError, match=reason):
        backward_model(example.model(), ["x"])


def test_roles():
    text = """n = BatchNormalization(x, scale, bias, mean, variance)
        high = Exp(log_high) c = Clip(n, "", high)
        r = Resize(c, "", scales) p = Pow(r, shared) m = Mul(p, shared) y = CastLike(m, like)"""
    vectors = dict.fromkeys(("scale", "bias", "mean", "variance"), (2,))
    model = load_model(case(text, x=IMAGE, **vectors, log_high=(), scales=(4,), shared=(), like=()).model())
    prepare(model)
    roles = find_roles(model.graph, model.graph.outputs)
    assert {value.name: roles.get(value) for value in model.graph.inputs} == {
        **dict.fromkeys(("x", "scale", "bias"), Role.OPERAND),
        **dict.fromkeys(("mean", "variance", "log_high", "scales"), Role.SETTING),
        "shared": Role.OPERAND | Role.SETTING,
        "like": None,
    }


class TestRegisterGradient:
    @pytest.fixture(autouse=True)
    def _restore_the_table(self):
        saved = dict(registry.RULES)
        yield
        registry.RULES.clear()
        registry.RULES.update(saved)

    def test_a_rule_for_a_flat_op(self):
        pg.register_gradient("Round")(lambda b, node: node.output_gradients[0])
        forward = parse("net (float[2, 3] x) => (float[2, 3] y) { t = Round(x) y = Mul(t, t) }")
        np.testing.assert_array_equal(gradients(forward, {"x": X + 0.2}, {"y": ONES}, ["x"])["x"], 2 * X)

    def test_a_rule_for_a_local_function_beats_its_body(self):
        pg.register_gradient("Reverse", domain="my")(lambda b, node: b.Neg(node.output_gradients[0]))
        text = """net (float[2, 3] x) => (float[2, 3] y) { t = my.Reverse(x) y = my.Twice(t) }
            <domain: "my", opset_import: ["": 21, "my": 1]> Reverse (a) => (b) { b = my.Twice(a) }
            <domain: "my", opset_import: ["": 21]> Twice (a) => (b) { b = Add(a, a) }"""
        np.testing.assert_array_equal(gradients(parse(text), {"x": X}, {"y": X}, ["x"])["x"], -2 * X)
        with pytest.raises(UnsupportedError, match="Reverse must stay whole"):
            backward_model(parse(text.replace("21", "14"), opset=14), ["x"])

    def test_the_driver_sums_what_was_broadcast(self):
        @pg.register_gradient("BiasGelu", domain="com.microsoft")
        def rule(b, node):
            assert node.wanted == (False, True)
            return None, b.Mul(node.output_gradients[0], 2)

        example = case("y = com.microsoft.BiasGelu(x, z)", x=(2, 3), z=(3,))
        got = gradients(example.model(), example.feeds(np.float32), {"y": X}, ["z"])
        np.testing.assert_array_equal(got["z"], 2 * X.sum(0))

    @pytest.mark.parametrize(
        ("rule", "message"),
        [
            (lambda b, node: None, "gives no gradient for the input 'x'"),
            (lambda b, node: b.Transpose(node.inputs[0]), r"has shape \[3, 2\], expected \[2, 3\]"),
            (lambda b, node: b.Cast(node.inputs[0], to=11), "is DOUBLE, expected FLOAT"),
        ],
    )
    def test_a_faulty_rule_is_caught(self, rule, message):
        pg.register_gradient("Thing", domain="my")(rule)
        with pytest.raises(ModelError, match=f"(?s)Thing.*{message}"):
            backward_model(parse("net (float[2, 3] x) => (float[2, 3] y) { y = my.Thing(x) }"), ["x"])

    def test_the_decorator_needs_a_name(self):
        with pytest.raises(UsageError, match="operator's name"):
            pg.register_gradient(lambda b, node: None)
