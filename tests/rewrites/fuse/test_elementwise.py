"""Fused element-wise nodes give what the nodes give, and are fused where that saves work."""

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.graph import traits
from onnx_poolgrad.reference import evaluator
from onnx_poolgrad.rewrites.fuse.terms import _SPELLINGS
from tests.support.fusing import fused, work
from tests.support.sessions import run_model

INPUTS = "float[n, 6, 40] x, float[40] w, float[n, 6, 1] s, float[n, 6, 40] other"
NUMBERS = "float zero = {0}, float two = {2}, float three = {3}, float less = {-1}"
AXES = "int64[1] last = {2}, int64[2] lead = {0, 1}"
EDGES = np.float32(
    [0, -0.0, 1, -1, 0.5, -2.5, 1e-30, 30, -30, 200, -200, 3e38, -3e38, np.inf, -np.inf, np.nan]
)


def parsed(body, outputs="y", inputs=INPUTS):
    results = ", ".join(f"float[?, ?, ?] {name}" for name in outputs.split())
    nodes = "\n".join(body.split(";"))
    header = '<ir_version: 9, opset_import: ["": 20]>'
    return onnx.parser.parse_model(f"{header} g ({inputs}) => ({results}) <{NUMBERS}, {AXES}> {{ {nodes} }}")


def feeds_for(model, draw, **shapes):
    dims = {x.name: [dim.dim_value or 3 for dim in x.type.tensor_type.shape.dim] for x in model.graph.input}
    return {name: np.float32(draw(shape)) for name, shape in (dims | shapes).items()}


def assert_agrees(model, compiled, feeds):
    """With the library, without it and in the reference. onnxruntime's Sigmoid has an absolute error."""
    expected = run_model(model, feeds, library=False)
    by_reference = dict(zip(expected, evaluator(compiled).run(None, feeds), strict=True))
    for got in (run_model(compiled, feeds), run_model(compiled, feeds, library=False), by_reference):
        for name, y in expected.items():
            np.testing.assert_allclose(got[name], y, rtol=2e-5, atol=2e-5, strict=True)


SPELT = {
    **{name: f"t = {name}(a)" for name in _SPELLINGS.keys() & traits.UNARY - {"IsNaN", "Not"}},
    **{name: f"t = {name}(a, w)" for name in (*traits.ARITHMETIC, "PRelu")},
    **{name: f"t = {name}(a, w, x)" for name in ("Max", "Min")},
    **{name: f"c = {name}(a, w); t = Where(c, w, two)" for name in traits.COMPARISONS},
    **{
        name: f"c = Less(a, w); d = Less(a, x); e = {name}(c, d); t = Cast<to=1>(e)"
        for name in ("And", "Or", "Xor")
    },
    **{f"Pow {name}": f"t = Pow(a, {name})" for name in ("two", "three", "less")},
    "Clip": "t = Clip(a, less, two)",
    "Clip, crossed": "t = Clip(a, two, less)",
    "Clip, open": "t = Clip(a, , two)",
    "Celu, wide": "t = Celu<alpha=2.0>(a)",
    "IsNaN": "c = IsNaN(a); d = Not(c); t = Where(d, a, w)",
    "LeakyRelu, negative": "t = LeakyRelu<alpha=-2.0>(a)",
}


@pytest.mark.parametrize("name", sorted(SPELT))
def test_each_operator_gives_what_onnxruntime_does(name):
    model = parsed(f"a = Neg(x); {SPELT[name]}; y = Neg(t)")
    compiled, random = fused(model), np.random.default_rng(0)
    assert work(compiled) == ["Elementwise"]
    assert_agrees(model, compiled, feeds_for(model, random.standard_normal))
    if name == "PRelu":  # onnxruntime multiplies by masks, and so makes NaN of an infinity.
        model = parsed("a = Neg(x); c = Greater(a, zero); b = Mul(a, w); t = Where(c, a, b); y = Neg(t)")
    assert_agrees(model, compiled, feeds_for(model, lambda shape: random.choice(EDGES, shape)))


def test_only_elementwise_operators_are_spelt():
    assert _SPELLINGS.keys() <= traits.ELEMENTWISE


ONE, TWO = ["Elementwise"], ["Elementwise"] * 2
GRAPHS = {
    "a diamond": ("a = Mul(x, w); b = Tanh(a); c = Exp(a); y = Sub(b, c)", "y", ONE),
    "several outputs": ("y = Mul(x, w); z = Tanh(y); v = Mul(x, x)", "y z v", ONE),
    "a closing sum": ("y = Mul(x, w); a = Exp(y); z = ReduceSum(a, lead)", "y z", ONE),
    "sums over other axes": ("a = Exp(x); y = ReduceSum(a, lead); z = ReduceSum(a, last)", "y z", TWO),
    "a sum that is read again": ("a = Exp(x); b = ReduceSum(a, last); c = Neg(a); y = Div(c, b)", "y", TWO),
    "a node between": ("a = Exp(x); b = Softmax(a); c = Neg(b); y = Mul(a, c)", "y", [*ONE, "Softmax", *ONE]),
    "an Expand": ("a = Shape(x); b = Expand(w, a); c = Add(x, b); y = Neg(c)", "y", ONE),
    "an Expand that widens": ("a = Shape(x); b = Expand(w, a); c = Exp(b); y = Neg(c)", "y", None),
    "a shape on the way": ("a = Exp(x); b = Shape(a); c = Neg(a); y = Reshape(c, b)", "y", None),
    "a mean": ("a = Mul(x, x); y = ReduceMean(a, lead)", "y", None),
    "a mask that is read twice": ("c = Less(x, w); y = Where(c, x, w); z = Where(c, zero, x)", "y z", ONE),
    "a long chain": (
        "a0 = Neg(x);" + "".join(f"a{i + 1} = Sub(w, a{i});" for i in range(99)) + "y = Neg(a99)",
        "y",
        TWO,
    ),
    "many outputs": (
        "".join(f"y{i} = Tanh({f'y{i - 1}' if i else 'x'});" for i in range(6)),
        "y0 y1 y2 y3 y4 y5",
        TWO,
    ),
    "a subgraph's reading": (
        "a = Exp(x); c = Greater(two, zero); b = If(c) <"
        " then_branch = t () => (float[n, 6, 40] p) { p = Neg(a) },"
        " else_branch = e () => (float[n, 6, 40] q) { q = Abs(a) }>; d = Neg(a); y = Mul(b, d)",
        "y",
        None,
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_groups(name):
    body, outputs, expected = GRAPHS[name]
    model = parsed(body, outputs)
    compiled = fused(model)
    onnx.checker.check_model(compiled)
    assert work(compiled) == expected if expected else "Elementwise" in work(compiled)
    for count in (3, 1, 0):
        assert_agrees(
            model, compiled, feeds_for(model, np.random.default_rng(0).standard_normal, x=[count, 6, 40])
        )


@pytest.mark.parametrize("narrow", ["x", "other", "s"])
def test_sizes_of_one_name_may_still_broadcast(narrow):
    model = parsed("y = Exp(x); z = Mul(other, s); a = Add(y, z); v = Mul(a, x)", "y z v")
    feeds = feeds_for(model, np.random.default_rng(0).standard_normal)
    feeds[narrow] = feeds[narrow][:1]
    y, z = np.exp(feeds["x"]), feeds["other"] * feeds["s"]
    got = run_model(fused(model), feeds)
    for name, expected in {"y": y, "z": z, "v": (y + z) * feeds["x"]}.items():
        np.testing.assert_allclose(got[name], expected, atol=1e-5, strict=True)


def test_a_node_does_not_wait_where_that_would_hold_two_tensors_for_one():
    model = parsed(
        "a = Softmax(x); b = Hardmax(x); c = Sub(a, b); d = LogSoftmax(x); e = Neg(d); y = Mul(c, e)"
    )
    assert work(fused(model)) == ["Softmax", "Hardmax", "Sub", "LogSoftmax", "Elementwise"]


def test_the_forward_pass_runs_without_the_gradients_and_the_update_is_left_alone():
    forward = parsed("a = Mul(x, k); b = Tanh(a); y = Mul(b, a)", inputs="float[n, 6, 400] x")
    forward.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((6, 400), np.float32), "k"))
    step = pg.export_training_graph(forward, "mse", "sgd", train="k")
    makers = {y: node for node in step.graph.node for y in node.output}
    assert makers["k_grad"].op_type != "ReduceSum"
    assert not any(
        node.op_type == "Elementwise" for name, node in makers.items() if name.startswith("recipe/")
    )
    programs = [node.attribute for node in step.graph.node if node.op_type == "Elementwise"]
    steps = [item.s.decode() for attributes in programs for item in attributes if item.name == "steps"]
    assert steps[-2] == "Mul Tanh Mul Sub Mul"
    assert "Tanh" not in steps[-1]


@pytest.mark.parametrize(
    ("name", "value"), [("steps", "Plus"), ("operands", [99]), ("results", [0]), ("axes", [7])]
)
def test_a_damaged_program_is_refused(name, value):
    model = fused(parsed("a = Exp(x); y = ReduceSum(a, last)"))
    (node,) = (node for node in model.graph.node if node.op_type == "Elementwise")
    next(item for item in node.attribute if item.name == name).CopyFrom(
        onnx.helper.make_attribute(name, value)
    )
    with pytest.raises(pg.PoolGradError, match="Elementwise node"):
        pg.rewrite(model, "standard")
