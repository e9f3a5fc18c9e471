"""Gradients skip their sums where inference calls two sizes equal, so it must never say so falsely."""

import collections
import contextlib
import itertools

import onnx
import pytest

from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.graph.facts import fact_of
from onnx_poolgrad.graph.shape_rules import symbolic_count
from onnx_poolgrad.graph.window import Window
from onnx_poolgrad.io.models import load_model
from onnx_poolgrad.io.preparation import prepare


def test_windows_with_one_symbol_have_one_count_at_every_size():
    counts = collections.defaultdict(set)
    paddings = [{"pads": pads} for pads in itertools.product(range(4), repeat=2)] + [
        {"auto_pad": "SAME_LOWER"}
    ]
    for kernel, stride, dilation, ceil_mode, padding in itertools.product(
        range(1, 5), range(1, 5), (1, 2), (0, 1), paddings
    ):
        settings = {
            "kernel_shape": [kernel],
            "strides": [stride],
            "dilations": [dilation],
            "ceil_mode": ceil_mode,
        }
        window = Window.from_attributes(settings | padding)
        if (symbol := symbolic_count(window, 0, "n")) is None:
            continue
        for size in range(1, 14):
            with contextlib.suppress(GeometryError):
                counts[symbol, size].add(window.axis(0, size).output)
    assert counts["n", 5] == {5}
    assert {key: found for key, found in counts.items() if len(found) > 1} == {}


def inferred(inputs, nodes, opset=21):
    text = f'<ir_version: 10, opset_import: ["": {opset}]> net ({inputs}) => (float[] y) {{ {nodes} }}'
    model = load_model(onnx.parser.parse_model(text))
    prepare(model)
    return ["?" if str(dim).startswith("?") else dim for dim in fact_of(model.graph.outputs[0]).dims]


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("0, -1, 0", ["N", 6, "W"]),
        ("-1, 6, 0", ["N", 6, "W"]),
        ("-1, 3, 0", ["?", 3, "W"]),
        ("0, -1", ["N", "?"]),
    ],
)
def test_what_is_left_for_the_minus_one_of_a_reshape(target, expected):
    assert (
        inferred("float[N, 6, W] x", f"s = Constant<value_ints = [{target}]>() y = Reshape(x, s)") == expected
    )


@pytest.mark.parametrize(
    ("there", "back", "expected"),
    [
        ("-1, 4", "-1, 6, 4", ["N", 6, 4]),
        ("-1, 8", "-1, 3, 8", ["N", 3, 8]),
        ("-1, 4", "-1, 3, 4", ["?", 3, 4]),
        ("-1, 16", "-1, 6, 4", ["?", 6, 4]),
    ],
)
def test_a_multiple_of_a_size_is_followed_through_reshapes(there, back, expected):
    nodes = f"s = Constant<value_ints = [{there}]>() t = Constant<value_ints = [{back}]>()"
    assert inferred("float[N, 6, 4] x", f"{nodes} m = Reshape(x, s) y = Reshape(m, t)") == expected


@pytest.mark.parametrize(("divisor", "expected"), [(6, "N"), (3, "?"), (4, "?")])
def test_only_an_exact_quotient_of_sizes_is_known(divisor, expected):
    nodes = (
        f"s = Shape<end = 1>(x) six = Constant<value_ints = [6]>() d = Constant<value_ints = [{divisor}]>()"
        " m = Mul(six, s) q = Div(m, d) y = ConstantOfShape(q)"
    )
    assert inferred("float[N, 2] x", nodes) == [expected]


@pytest.mark.parametrize(("past", "new", "total"), [(2, 5, 7), ("P", 5, "?"), (2, "T", "?")])
def test_attention_scores_count_the_past_keys_too(past, new, total):
    inputs = f"float[N, 2, 3, 4] q, float[N, 2, {new}, 4] k, float[N, 2, {past}, 4] p"
    assert inferred(inputs, 'o, a, b, y = Attention(q, k, k, "", p, p)', opset=23) == ["N", 2, 3, total]


def test_a_range_takes_vectors_of_one_item_and_leaves_longer_ones_to_the_runtime():
    assert inferred("float[1] a, float b", "y = Range(a, b, b)") == ["?"]
    assert inferred("float[3] a, float b", "r = Range(a, b, b) y = Neg(a)") == [3]


def test_einsum_broadcasts():
    nodes = 'y = Einsum<equation = "...i,...i->...">(a, b)'
    assert inferred("float[1, A, A, 2, 4] a, float[3, B, A, C, 4] b", nodes) == [3, "?", "A", 2]


def test_a_product_over_no_axes_keeps_its_items():
    text = """<ir_version: 9, opset_import: ["": 18]> g (float[2, 3] x) => (float[?, ?] y) {
        shape = Shape (x)  same = ReduceProd <noop_with_empty_axes = 1> (shape)  y = Reshape (x, same)
    }"""
    model = load_model(onnx.parser.parse_model(text))
    prepare(model)
    assert len(model.graph.outputs[0].shape) == 2
