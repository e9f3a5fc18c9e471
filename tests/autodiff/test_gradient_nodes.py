"""`rewrite` expands ai.onnx.preview.training::Gradient."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.errors import ModelError
from tests.support.sessions import run_model

A, B = np.array([1, 2, 3], np.float32), np.array([4, 5, 7], np.float32)


def results(outputs, nodes, functions="", opset=17):
    declared = ", ".join(f"float[3] {name}" for name in outputs.split())
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}, "ai.onnx.preview.training": 1, "my": 1]>'
        f"net (float[3] a, float[3] b) => ({declared}) {{ {nodes} }} {functions}".replace(
            "Gradient", "ai.onnx.preview.training.Gradient"
        )
    )
    rewritten = pg.rewrite(model, "standard")
    onnx.checker.check_model(rewritten, full_check=True)
    assert [entry.domain for entry in rewritten.opset_import] == [""]
    return list(run_model(rewritten, {"a": A, "b": B}, library=False).values())


@pytest.mark.parametrize("opset", [12, 21])
def test_the_forward_nodes_may_come_later(opset):
    nodes = 'da, db = Gradient<xs = ["a", "b"], y = "y">(a, b) t = Mul(a, a) y = Mul(t, b)'
    np.testing.assert_allclose(results("da db", nodes, opset=opset), [2 * A * B, A * A])


def test_skipped_outputs_and_a_variable_that_y_ignores():
    nodes = 'y = Exp(a) "", db = Gradient<xs = ["a", "b"], y = "y">(a, b)'
    np.testing.assert_array_equal(results("db", nodes), [[0, 0, 0]])


def test_other_values_for_the_variables():
    nodes = 'h = Exp(a) t = Mul(h, h) y = Mul(t, b) dh = Gradient<xs = ["h"], zs = ["b"], y = "y">(b, b)'
    np.testing.assert_allclose(results("dh y", nodes), [2 * B * B, np.exp(2 * A) * B], rtol=1e-6)


def test_a_variable_in_zs_is_held_fixed():
    nodes = 'h = Mul(a, b) y = Mul(h, a) da = Gradient<xs = ["a"], zs = ["h"], y = "y">(a, h)'
    np.testing.assert_allclose(results("da", nodes), [A * B])


def test_a_second_derivative():
    nodes = """dda = Gradient<xs = ["a"], y = "da">(a) da = Gradient<xs = ["a"], y = "y">(a)
        t = Mul(a, a) y = Mul(t, a)"""
    np.testing.assert_allclose(results("da dda", nodes), [3 * A * A, 6 * A])


def test_through_a_local_function():
    function = '<domain: "my", opset_import: ["": 17]> Square (p) => (q) { q = Mul(p, p) }'
    nodes = 'y = my.Square(a) da = Gradient<xs = ["a"], y = "y">(a)'
    np.testing.assert_allclose(results("da", nodes, function), [2 * A])


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ('da = Gradient<xs = ["a"], y = "nowhere">(a)', "y names 'nowhere'"),
        ('da = Gradient<y = "b">(a)', "lacks the attribute xs"),
        ('da = Gradient<xs = ["a"], zs = ["b"], y = "b">(a)', "an input for each of xs and zs"),
        ('da = Gradient<xs = ["a"], y = "da">(a)', "its own result"),
        ('n = Shape(a) da = Gradient<xs = ["a"], y = "n">(a)', "expected a float type"),
    ],
)
def test_malformed_nodes(node, message):
    with pytest.raises(ModelError, match=message):
        results("da", node)


@pytest.mark.parametrize("name", ["test_gradient_of_add", "test_gradient_of_add_and_mul"])
def test_onnxs_own_examples(name):
    folder = Path(onnx.__file__).parent / "backend" / "test" / "data" / "simple" / name
    model = pg.rewrite(folder / "model.onnx")

    def stored(kind):
        paths = sorted(folder.glob(f"test_data_set_0/{kind}_*.pb"))
        return [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]

    feeds = dict(zip((value.name for value in model.graph.input), stored("input"), strict=True))
    np.testing.assert_allclose(list(run_model(model, feeds).values()), stored("output"))
