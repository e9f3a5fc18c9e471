"""How the evaluator treats whole models."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser
from onnx.reference import ReferenceEvaluator

import onnx_poolgrad as pg
from onnx_poolgrad.errors import DataError, GeometryError, ModelError, UnsupportedError

IMPORTS = 'opset_import: ["": 18, "onnx_poolgrad": 1, "com.microsoft": 1, "local": 1]'
HALVING = "<kernel_shape = [2], strides = [2]>"
FEEDS = {"x": np.array([[[1, 2, 4, 3, 9]]], np.float32), "dy": np.array([[[2, 4]]], np.float32)}
AVERAGE, MAXIMUM = [1, 1, 2, 2, 0], [0, 2, 4, 0, 0]


def model(body, functions="", dx="float[N, C, W] dx"):
    signature = f"main (float[N, C, W] x, float[N, C, V] dy) => ({dx})"
    return parser.parse_model(f"<ir_version: 10, {IMPORTS}> {signature} {{ {body} }} {functions}")


def function(name, signature, body, domain="local", overload=""):
    return f'<domain: "{domain}", overload: "{overload}", {IMPORTS}> {name} {signature} {{ {body} }}'


def dx_of(model_or_path, feeds=FEEDS):
    return pg.reference.evaluator(model_or_path).run(None, feeds)[0].ravel().tolist()


OURS = f"shape = Shape(x) dx = onnx_poolgrad.AveragePoolGrad {HALVING} (dy, shape)"
THEIRS = f'["p"] y = AveragePool {HALVING} (x) ["p_Grad/0"] dx = AveragePoolGrad {HALVING} (dy)'


def test_it_is_onnxs_evaluator_and_leaves_the_model_alone():
    given = model("dx = local.F(x, dy)", function("F", "(x, dy) => (dx)", THEIRS))
    before = given.SerializeToString()
    assert isinstance(pg.reference.evaluator(given), ReferenceEvaluator)
    assert given.SerializeToString() == before


def test_a_path_with_external_weights(tmp_path):
    given = model(OURS.replace("dx =", "half =") + " dx = Mul(half, two)")
    given.graph.initializer.append(numpy_helper.from_array(np.full(5, 2, np.float32), "two"))
    onnx.save(given, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert dx_of(tmp_path / "m.onnx") == dx_of(str(tmp_path / "m.onnx")) == [2, 2, 4, 4, 0]


@pytest.mark.parametrize("overload", ["", "v1"])
def test_the_fallback_function_of_our_operator_is_ignored(overload):
    wrong = function("AveragePoolGrad", "(dy, shape) => (dx)", "dx = Neg(dy)", "onnx_poolgrad", overload)
    given = model(OURS, wrong)
    given.graph.node[-1].overload = overload
    assert dx_of(given) == AVERAGE


@pytest.mark.parametrize("body", [OURS, THEIRS])
@pytest.mark.parametrize(
    "wrapper",
    [
        """yes = Constant <value = bool {1}> ()
        dx = If (yes) <then_branch = a () => (inner) { BODY }, else_branch = b () => (z) { z = Neg(x) }>""",
        """one = Constant <value_int = 1> ()
        dx = Loop (one, "") <body = b (i, go) => (again, inner) { again = Identity(go) BODY }>""",
        "dx = Scan (x) <num_scan_inputs = 1, body = b (row) => (inner) { BODY }>",
    ],
    ids=["If", "Loop", "Scan"],
)
def test_subgraphs(wrapper, body):
    assert dx_of(model(wrapper.replace("BODY", body.replace("dx =", "inner =")))) == AVERAGE


def test_nested_functions_with_overloads_and_default_attributes():
    pool = OURS.replace(HALVING, "<kernel_shape: ints = @k, strides: ints = @k>")
    functions = [
        function("Outer", "(x, dy) => (dx)", "dx = local.Inner:right (x, dy)"),
        function("Inner", "<k: ints = [2]> (x, dy) => (dx)", pool, overload="right"),
        function("Inner", "(x, dy) => (dx)", "dx = Neg(x)", overload="wrong"),
    ]
    assert dx_of(model("dx = local.Outer(x, dy)", "\n".join(functions))) == AVERAGE


def test_each_call_of_a_function_finds_its_own_forward_node():
    body = """zero = Constant <value_ints = [0]> () last = Constant <value_ints = [-1]> ()
        short = Slice(x, zero, last, last)
        a = local.F(x, dy) b = local.F(short, dy) dx = Concat <axis = 2> (a, b)"""
    assert dx_of(model(body, function("F", "(x, dy) => (dx)", THEIRS))) == AVERAGE + AVERAGE[:4]


def test_an_input_with_a_default_may_be_left_out_or_overridden():
    given = model(OURS)
    given.graph.initializer.append(numpy_helper.from_array(2 * FEEDS["dy"], "dy"))
    assert dx_of(given, {"x": FEEDS["x"]}) == [2, 2, 4, 4, 0]
    assert dx_of(given) == AVERAGE
    with pytest.raises(DataError, match="no value is given for the input x"):
        dx_of(given, {})


def test_ai_onnx_names_the_default_domain():
    given = model(THEIRS)
    for part in (given.opset_import[0], *given.graph.node):
        part.domain = "ai.onnx"
    assert dx_of(given) == AVERAGE


@pytest.mark.parametrize("domain", ["", "com.microsoft."])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y_grad = Identity(dy) dx = @AveragePoolGrad # (y_grad) y = AveragePool # (x)", AVERAGE),
        ("y = AveragePool # (x) other = AveragePool # (dy) dx = @AveragePoolGrad # (dy)", AVERAGE),
        ("dx = @AveragePoolGrad # (dy, x)", AVERAGE),
        ("y, i = MaxPool # (x) j = Identity(i) dx = @MaxPoolGrad # (dy, j)", MAXIMUM),
        ("dx = @MaxPoolGrad # (dy, x)", MAXIMUM),
    ],
)
def test_ways_to_find_x(body, expected, domain):
    assert dx_of(model(body.replace("@", domain).replace("#", HALVING))) == expected


def test_the_real_input_beats_the_annotation_which_serves_without_it():
    assert dx_of(model(THEIRS, dx="float[1, 1, 4] dx")) == AVERAGE
    assert dx_of(model(f"dx = AveragePoolGrad {HALVING} (dy)", dx="float[N, 1, 4] dx")) == AVERAGE[:4]


@pytest.mark.parametrize(
    "body",
    [
        "dx = AveragePoolGrad # (dy)",
        "i = Cast <to = 7> (dy) dx = MaxPoolGrad # (dy, i)",
        """four = Concat <axis = 2> (dy, dy)
        a = AveragePool # (x) b = AveragePool # (four) dx = AveragePoolGrad # (dy)""",
    ],
)
def test_an_unknown_or_ambiguous_shape_is_refused(body):
    with pytest.raises(UnsupportedError, match="X's shape"):
        dx_of(model(body.replace("#", HALVING)))


def test_all_unknown_operators_are_named_at_once():
    with pytest.raises(UnsupportedError, match=r"Foo \(2\), local::Bar \(1\)"):
        pg.reference.evaluator(model("a = Foo(x) b = Foo(a) dx = local.Bar(b)"))


def test_a_failure_names_its_node():
    with pytest.raises(ModelError, match=r"Add node 'sum': .*broadcast"):
        dx_of(model('["sum"] dx = Add(x, dy)'))
    with pytest.raises(GeometryError, match=r"dY has shape .* node 'p_Grad/0'"):
        dx_of(model(THEIRS), FEEDS | {"dy": FEEDS["x"]})
