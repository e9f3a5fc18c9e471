"""What a rewrite promises of any model: nesting, stability, and refusals."""

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.choices import TARGETS
from tests.support.corpus import Case
from tests.support.graphs import MICROSOFT, parse

X = np.float32([[[3, -1, 4, -1, 5]], [[-9, 2, 6, 5, 3]]])
# Relu, then the mean of each pair: the last cell is in no window.
DX = np.where(X > 0, np.float32([0.5, 0.5, 0.5, 0.5, 0]), 0)

BACKWARD = """
    r = Relu(x)
    y = AveragePool<kernel_shape = [2], strides = [2]>(r)
    size = Shape(y)
    y_grad = ConstantOfShape<value = float[1] {1}>(size)
    r_grad = AveragePoolGrad<kernel_shape = [2], strides = [2]>(y_grad)
    dx = com.microsoft.ReluGrad(r_grad, r)
"""
NESTED = {
    "plain": f"g (float[n, 1, w] x) => (float[n, 1, w] dx) {{ {BACKWARD} }}",
    "if": f"""g (float[n, 1, w] x) => (float[n, 1, w] out) {{
        yes = Constant<value = bool {{1}}>()
        out = If(yes) <
            then_branch = a () => (float[n, 1, w] dx) {{ {BACKWARD} }},
            else_branch = b () => (float[n, 1, w] same) {{ same = Identity(x) }}>
    }}""",
    "loop": f"""g (float[n, 1, w] start) => (float[n, 1, w] out) {{
        once = Constant<value = int64 {{1}}>()
        out = Loop(once, "", start) <
            body = b (int64 i, bool go, float[n, 1, w] x) => (bool more, float[n, 1, w] dx) {{
            more = Identity(go) {BACKWARD} }}>
    }}""",
    "scan": f"""g (float[n, 1, w] start) => (float[n, 1, w] out) {{
        one = Constant<value = int64[1] {{1}}>()
        rows = Unsqueeze(start, one)
        results = Scan(rows) <num_scan_inputs = 1,
            body = b (float[1, 1, w] x) => (float[1, 1, w] dx) {{ {BACKWARD} }}>
        out = Squeeze(results, one)
    }}""",
    "function": f"""g (float[n, 1, w] x) => (float[n, 1, w] out) {{ out = local.Outer<k = [2]>(x) }}
        <domain: "local", opset_import: ["local": 1]>
        Outer <k> (x) => (dx) {{ dx = local.Inner<k: ints = @k>(x) }}
        <domain: "local", opset_import: ["": 17, "com.microsoft": 1]>
        Inner <k> (x) => (dx) {{ {BACKWARD.replace("kernel_shape = [2]", "kernel_shape: ints = @k")} }}""",
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("place", NESTED)
def test_nested_nodes_are_rewritten_once(place, target):
    original = parse(NESTED[place], domains=(MICROSOFT, "local"))
    untouched = original.SerializeToString()
    model = pg.rewrite(original, target)
    assert original.SerializeToString() == untouched
    onnx.checker.check_model(model, full_check=True)
    session = pg.create_session(model)
    feeds = {session.get_inputs()[0].name: X}
    np.testing.assert_array_equal(session.run(None, feeds)[0], DX)
    np.testing.assert_array_equal(pg.reference.evaluator(model).run(None, feeds)[0], DX)
    assert pg.rewrite(model, target) == model


def test_names_metadata_and_unrelated_parts_survive():
    original = parse(
        f"""g (float[n, 1, w] x, float spare) => (float[n, 1, w] dx, float[n, 1, w] twice)
        <float[1] orphan = {{7}}> {{ {BACKWARD} twice = local.Double(x) unread = Neg(x) }}
        <domain: "local", opset_import: ["": 17]> Double (a) => (b) {{ b = Add(a, a) }}""",
        domains=(MICROSOFT, "local"),
    )
    original.doc_string, original.producer_name, original.graph.doc_string = "about", "someone", "the graph"
    onnx.helper.set_model_props(original, {"licence": "none"})
    for index, node in enumerate(original.graph.node):
        node.name, node.doc_string = f"node {index}", f"note {index}"
        if not node.domain:
            node.ClearField("domain")  # the parser writes an empty one, which compares unequal to none
    model = pg.rewrite(original)

    assert (model.doc_string, model.producer_name, model.graph.doc_string) == (
        "about",
        "someone",
        "the graph",
    )
    assert {entry.key: entry.value for entry in model.metadata_props} == {
        "licence": "none",
        "onnx_poolgrad.format": "2",
    }
    assert (model.graph.input, model.graph.output) == (original.graph.input, original.graph.output)
    assert [tensor.name for tensor in model.graph.initializer] == ["orphan"]
    assert "Double" in [function.name for function in model.functions]
    nodes = {node.name: node for node in model.graph.node}
    for node in original.graph.node:
        assert (nodes[node.name].output[0], nodes[node.name].doc_string) == (node.output[0], node.doc_string)
        is_native = nodes[node.name].domain == "onnx_poolgrad"
        assert "Grad" in node.op_type or is_native or nodes[node.name] == node


def test_one_error_lists_every_unsupported_operator():
    model = parse(
        """g (float[1, 1, 4] x) => (float[1, 1, 4] e) {
            [first] a = com.microsoft.OtherGrad(x)
            [second] b = com.microsoft.OtherGrad(a)
            [third] c = acme.Mystery(b)
            [fourth] d = ErfGrad(c)
            [fifth] e = com.microsoft.ResizeGrad
                <keep_aspect_ratio_policy = "not_larger">(d, x)
        }""",
        domains=(MICROSOFT, "acme"),
    )
    with pytest.raises(pg.PoolGradError) as raised:
        pg.rewrite(model)
    assert str(raised.value).splitlines()[1:] == [
        "  ErfGrad (1 node: 'fourth')",
        "  acme::Mystery (1 node: 'third')",
        "  com.microsoft::OtherGrad (2 nodes, such as 'first')",
        "  com.microsoft::ResizeGrad (1 node: 'fifth'): keep_aspect_ratio_policy must be stretch",
    ]


def test_operators_of_stock_onnxruntime_stay_unless_the_target_is_standard():
    model = parse("g (float[2, 2] x) => (float[2, 2] y) { y = com.microsoft.Inverse(x) }")
    assert pg.rewrite(model).graph.node == model.graph.node
    with pytest.raises(pg.PoolGradError, match=r"Inverse .*default domain"):
        pg.rewrite(model, "standard")


def test_only_pooling_leaves_the_rest():
    original = onnx.load(Case("cnn1d").training)
    model = pg.rewrite(original, only_pooling=True)
    assert (model.graph.input, model.graph.output) == (original.graph.input, original.graph.output)
    nodes = {node.name: node for node in model.graph.node}
    assert all(nodes[node.name] == node for node in original.graph.node if "Pool" not in node.op_type)
    assert not any(node.op_type.endswith("PoolGrad") and not node.domain for node in model.graph.node)


def test_a_shared_batch_norm_moves_its_statistics_twice():
    model = parse(
        """g (float[2, 1] x) => (float[2, 1] z)
        <float[1] one = {1}, float[1] mean = {0}, float[1] var = {1}> {
            y, m1, v1, s1, i1 = com.microsoft.BatchNormInternal<momentum = 0.5>(x, one, one, mean, var)
            z, m2, v2, s2, i2 = com.microsoft.BatchNormInternal<momentum = 0.5>(x, one, one, mean, var)
        }"""
    )
    mean, variance = pg.create_session(model).run(["mean_next", "var_next"], {"x": np.float32([[1], [7]])})
    assert (mean, variance) == (0.75 * 4, 0.25 + 0.75 * 9)


def test_a_model_newer_than_the_runtime_is_brought_down():
    model = parse(NESTED["plain"], opset=onnx.defs.onnx_opset_version())
    model.ir_version = onnx.IR_VERSION
    np.testing.assert_array_equal(pg.create_session(model).run(None, {"x": X})[0], DX)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "fast"}, "unknown target 'fast'"),
        ({"engine": "tpu"}, "unknown engine 'tpu'"),
        ({"opset": 9}, "cannot write opset 9"),
        ({"only_pooling": True, "checkpoint": "file"}, "takes no checkpoint"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(pg.PoolGradError, match=message):
        pg.rewrite(parse(NESTED["plain"]), **options)
