"""Changing nodes in place, and giving results values of their own."""

import onnx
import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import each_its_own, mend

_BRANCHING = """<ir_version: 10, opset_import: ["": 17]> g (bool c, float[2] x) => (float[2] y) {
    y = If(c) <
        then_branch = one () => (float[2] t) { t = Elu(x) },
        else_branch = other () => (float[2] e) { e = Abs(x) }
    >
}"""


def test_mend_reaches_into_branches_and_tells_whether_it_changed_a_node():
    model = ir.from_proto(onnx.parser.parse_model(_BRANCHING))

    def negate(b, node):
        node.replace_input_with(0, b.Neg(node.inputs[0]))

    def soften(b, node):
        node.attributes.add(ir.AttrFloat32("alpha", 0.5))

    assert mend(model, {("", "Abs"): negate})
    assert [node.op_type for node in model.graph[0].attributes["else_branch"].value] == ["Neg", "Abs"]
    assert [mend(model, {("", "Elu"): soften}) for _ in range(2)] == [True, False]
    assert not mend(model, {("my", "Abs"): negate})


def test_only_a_new_result_goes_without_a_copy_and_only_once():
    b, x = Builder(17), ir.val("x", ir.DataType.FLOAT, [2])
    new, constant = b.Neg(x), b.constant(1.0)
    first, *copies = each_its_own(b, [new, new, x, constant])
    assert first is new
    assert [(y.producer().op_type, *y.producer().inputs) for y in copies] == [
        ("Identity", source) for source in (new, x, constant)
    ]
