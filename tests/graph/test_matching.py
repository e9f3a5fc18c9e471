"""The pattern matcher, on graphs that are written as text."""

import onnx
import onnx_ir as ir
import pytest

from onnx_poolgrad.graph.extraction import named_values
from onnx_poolgrad.graph.matching import (
    SCALED,
    Matcher,
    factor_of,
    look_through,
    made_by,
    match,
    number,
    op,
    optional,
    past,
    readers,
    value_that,
)


def values_of(body):
    """The values, by name, of nodes that read a, b and the constants zero, one, two and ones."""
    text = f"""
        <ir_version: 9, opset_import: ["": 18, "other": 1]>
        net (float[2] a, float[2] b) => (float[2] y)
        <float zero = {{0}}, float one = {{1}}, float two = {{2}}, float[2] ones = {{1, 1}}>
        {{ {body.replace(";", " ")} }}
    """
    return named_values(ir.serde.deserialize_model(onnx.parser.parse_model(text)).graph)


def captures(pattern, body, matcher=None):
    found = (matcher or Matcher()).match(pattern, values_of(body)["y"])
    return found and {name: value.name for name, value in found.values.items()}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("e = Exp(a); s = Add(e, one); y = Log(s)", {"x": "a"}),
        ("e = Exp(b); s = Add(one, e); y = Log(s)", {"x": "b"}),
        ("e = Exp(a); s = Add(e, two); y = Log(s)", None),
        ("e = Exp(a); s = Add(e, ones); y = Log(s)", None),
        ("e = Exp(a); s = Add(e, b); y = Log(s)", None),
        ("e = Exp(a); s = Mul(e, one); y = Log(s)", None),
        ("e = other.Exp(a); s = Add(e, one); y = Log(s)", None),
        ("y = Log(a)", None),
    ],
)
def test_a_tree_with_a_constant(body, expected):
    assert captures(op.Log(op.Add(op.Exp("x"), 1)), body) == expected


def test_only_commutative_operands_change_places():
    assert captures(op.Sub(1, "x"), "y = Sub(one, a)") == {"x": "a"}
    assert captures(op.Sub(1, "x"), "y = Sub(a, one)") is None


def test_a_third_term_is_not_overlooked():
    assert captures(op.Sum("x", 1), "y = Sum(a, one)") == {"x": "a"}
    assert captures(op.Sum("x", 1), "y = Sum(a, one, b)") is None


def test_later_inputs_are_free_but_given_ones_must_be_there():
    assert captures(op.Clip("x"), "y = Clip(a, one, two)") == {"x": "a"}
    assert captures(op.Clip("x", "low"), "y = Clip(a)") is None
    assert captures(op.Clip("x", "low"), "y = Clip(a, , two)") is None


def test_only_the_first_output_is_an_operators_result():
    assert captures(op.Dropout("x"), "y, mask = Dropout(a)") == {"x": "a"}
    assert captures(op.Dropout("x"), "kept, y = Dropout(a)") is None


def test_a_repeated_name_is_one_value_which_may_take_another_order():
    pattern = op.Div(op.Add("x", "rest"), "x")
    assert captures(pattern, "s = Add(a, b); y = Div(s, b)") == {"x": "b", "rest": "a"}
    assert captures(pattern, "s = Add(a, b); y = Div(s, two)") is None


def test_a_failed_alternative_leaves_no_captures():
    pattern = op.Mul("first", 2) | op.Mul("x", "x")
    assert captures(pattern, "y = Mul(a, a)") == {"x": "a"}


def test_conditions():
    body = "y = Mul(a, two)"
    assert captures(op.Mul("x", "z").where(lambda m: m["x"].name == "two"), body) == {"x": "two", "z": "a"}
    assert captures(op.Mul(value_that(ir.Value.is_initializer), "x"), body) == {"x": "a"}
    assert captures(op.Mul("x", number(lambda c: c < 0)), body) is None
    last_axis = op.Softmax("x", when=lambda node: node.attributes.get_int("axis", -1) == -1)
    assert captures(last_axis, "y = Softmax(a)") == {"x": "a"}
    assert captures(last_axis, "y = Softmax<axis = 0>(a)") is None


def test_named_nodes_and_numbers():
    values = values_of("e = other.Exp(a); y = Mul(two, e)")
    found = match(op.Mul(op.Exp(domain="other").named("exp"), number().named("c")), values["y"])
    assert (found.node("exp"), found.number("c"), "x" in found) == (values["e"].producer(), 2, False)


def test_one_optional_node_or_any_number():
    once, often = optional(["Abs"], op.Exp("x")), past(op.Abs("x") | op.Pow("x", 1), op.Exp("x"))
    bodies = ["y = Exp(a)", "e = Exp(a); y = Abs(e)", "e = Exp(a); p = Pow(e, one); y = Abs(p)"]
    assert [captures(once, body) for body in bodies] == [{"x": "a"}, {"x": "a"}, None]
    assert [captures(often, body) for body in bodies] == [{"x": "a"}] * 3


def test_a_matcher_may_hide_shared_values_but_not_the_node_that_it_is_given():
    matcher = Matcher(lambda value: value.producer() if len(readers(value)) == 1 else None)
    pattern = op.Neg(op.Exp("x"))
    alone = values_of("e = Exp(a); size = Shape(e); y = Neg(e)")["y"]
    shared = values_of("e = Exp(a); z = Abs(e); y = Neg(e)")["y"]
    assert matcher.match(pattern, alone.producer())["x"].name == "a"
    assert matcher.match(pattern, alone) is None
    assert matcher.match(pattern, shared.producer()) is None


def test_a_matcher_may_skip_nodes_and_have_its_own_numbers_and_sameness():
    matcher = Matcher(
        lambda value: look_through(value, ["Identity"]).producer(),
        lambda value: 1.0 if value.name == "ones" else None,
        lambda one, other: look_through(one, ["Identity"]) is look_through(other, ["Identity"]),
    )
    body = "c = Identity(a); s = Add(c, ones); t = Identity(s); y = Div(a, t)"
    assert captures(op.Div("x", op.Add("x", 1)), body, matcher) == {"x": "a"}
    assert captures(op.Div("x", op.Add("x", 1)), body) is None


def test_single_steps():
    values = values_of("e = other.Abs(a); n = Neg(e); y = Abs(n)")
    assert made_by(values["y"], "Exp", "Abs") is values["y"].producer()
    assert made_by(values["e"], "Abs") is made_by(values["a"], "Abs") is made_by(None, "Abs") is None
    assert made_by(values["e"], "Abs", domain="other") is values["e"].producer()
    assert look_through(values["y"], ["Abs", "Neg"]) is values["e"]


def test_every_way_that_fits():
    ways = Matcher().matches(op.Add("x", "z"), values_of("y = Add(a, b)")["y"])
    assert [way["x"].name for way in ways] == ["a", "b"]


@pytest.mark.parametrize(
    ("body", "factor"),
    [
        ("y = Mul(two, a)", 2),
        ("y = Div(a, two)", 0.5),
        ("y = Div(two, a)", None),
        ("y = Div(a, zero)", None),
    ],
)
def test_a_scaled_value(body, factor):
    found = match(SCALED, values_of(body)["y"])
    assert (found and factor_of(found)) == factor
