import onnx_ir as ir
import pytest

from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.extraction import named_values
from onnx_poolgrad.graph.walking import all_inputs, downstream, item_inputs, upstream, uses_past

NET = """
<ir_version: 10, opset_import: ["": 18]>
net (float[2] x, float[2] w, bool flag) => (float[2] y) {
    size = Shape(x)
    flat = Reshape(w, size)
    typed = CastLike(flat, x)
    twice = Add(typed, typed)
    y = If(flag) <
        then_branch = yes () => (float[2] a) { a = Neg(twice) },
        else_branch = no () => (float[2] b) { b = Abs(twice) }
    >
}
"""


@pytest.fixture
def graph():
    return ir.from_onnx_text(NET).graph


def names(values):
    return [value.name for value in values]


def test_upstream_gives_each_source_once_and_the_nearest_first(graph):
    assert names(upstream(graph.outputs)) == ["y", "flag", "twice", "typed", "flat", "x", "w", "size"]
    assert "x" not in names(upstream(graph.outputs, item_inputs))


@pytest.mark.parametrize(
    ("sources", "expected"),
    [(all_inputs, {"x", "size", "flat", "typed", "twice", "y"}), (item_inputs, {"x"})],
)
def test_downstream_of_an_input_whose_items_nothing_reads(graph, sources, expected):
    assert set(names(downstream(graph, graph.inputs[:1], sources))) == expected


def test_uses_past_views_and_casts(graph):
    def ends(name, passed):
        uses = uses_past(named_values(graph)[name].uses(), lambda node, index: node.op_type in passed)
        return sorted((node.op_type, index) for node, index in uses)

    assert ends("x", ()) == []
    assert ends("w", traits.VIEWS) == [("CastLike", 0)]
    assert ends("w", traits.VIEWS | traits.CASTS) == [("Add", 0), ("Add", 1)]
    assert ends("w", traits.VIEWS | traits.CASTS | {"Add"}) == [("Abs", 0), ("Neg", 0)]
