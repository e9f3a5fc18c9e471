import numpy as np
import onnx
import pytest
from torch.nn import functional

import onnx_poolgrad as pg
from onnx_poolgrad.errors import GeometryError, ModelError, UnsupportedError
from onnx_poolgrad.io.models import load_model, to_proto
from onnx_poolgrad.rewrites.backends.backend import Compilation
from onnx_poolgrad.rewrites.backends.catalogue import choose_backend
from onnx_poolgrad.rewrites.backends.passes import finish, read_pools
from tests.support.corpus import Case
from tests.support.dialects import assert_gives, backward
from tests.support.graphs import parse
from tests.support.sessions import run_model
from tests.support.small_nets import normal

WINDOW = "kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,0]"
X = normal(2, 3, 8, 7)


def max_pool(x, **options):
    return functional.max_pool2d(x, (3, 2), 2, (1, 0), **options)


def translated(model):
    editable = load_model(model)
    Compilation(editable, choose_backend(None, only_pooling=True)).run([read_pools, finish])
    return to_proto(editable)


@pytest.mark.parametrize("domain", ["", "com.microsoft."])
@pytest.mark.parametrize("include_pad", [0, 1])
def test_average(domain, include_pad):
    window = f"{WINDOW}, ceil_mode=1, count_include_pad={include_pad}"
    model = parse(f"""g (float[n,c,h,w] x, float[n,c,p,q] dy) => (y, dx) {{
        y = AveragePool<{window}>(x)
        dx = {domain}AveragePoolGrad<{window}>(dy)
    }}""")
    _, dy, dx = backward(lambda x: functional.avg_pool2d(x, (3, 2), 2, (1, 0), True, bool(include_pad)), X)
    assert_gives(model, {"x": X, "dy": dy}, {"dx": dx})


@pytest.mark.parametrize("domain", ["", "com.microsoft."])
@pytest.mark.parametrize("order", [0, 1])
def test_max_finds_its_forward_node_through_the_indices(domain, order):
    model = parse(f"""g (float[n,c,h,w] x, float[n,c,p,q] dy) => (y, dx) {{
        y, i = MaxPool<{WINDOW}, storage_order={order}>(x)
        copy = Identity(i)
        dx = {domain}MaxPoolGrad<{WINDOW}, storage_order={order}>(dy, copy)
    }}""")
    y, dy, dx = backward(max_pool, X)
    assert_gives(model, {"x": X, "dy": dy}, {"y": y, "dx": dx})
    forward, gradient = translated(model).graph.node
    assert (forward.op_type, forward.output, gradient.input) == ("MaxPool", ["y"], ["dy", "x"])


def test_indices_that_others_read_stay():
    model = parse(f"""g (float[2,3,8,7] x, float[2,3,4,3] dy) => (i, dx) {{
        y, i = MaxPool<{WINDOW}>(x)
        dx = MaxPoolGrad<{WINDOW}>(dy, i)
    }}""")
    y, dy, dx = backward(max_pool, X)
    results = run_model(pg.rewrite(model), {"x": X, "dy": dy})
    np.testing.assert_array_equal(X.flat[results["i"]], y)
    np.testing.assert_allclose(results["dx"], dx, atol=1e-6)


@pytest.mark.parametrize("order", [0, 1])
def test_indices_from_elsewhere(order):
    forward = parse(
        f"g (float[2,3,8,7] x) => (y, i) {{ y, i = MaxPool<{WINDOW}, storage_order={order}>(x) }}"
    )
    model = parse(f"""g (float[n,3,4,3] dy, int64[n,3,4,3] i) => (float[n,3,8,7] dx) {{
        dx = MaxPoolGrad<{WINDOW}, storage_order={order}>(dy, i)
    }}""")
    _, dy, dx = backward(max_pool, X)
    assert_gives(model, {"dy": dy, "i": run_model(forward, {"x": X})["i"]}, {"dx": dx})


def test_max_with_x_for_its_second_input():
    """Deeploy's form. X comes from another foreign node, so its type is known only once that is read."""
    model = parse(f"""g (float[n,c,h,w] g, float[n,c,p,q] dy) => (dx) {{
        x = AveragePoolGrad<kernel_shape=[1,1]>(g)
        dx = MaxPoolGrad<{WINDOW}>(dy, x)
    }}""")
    _, dy, dx = backward(max_pool, X)
    assert_gives(model, {"g": X, "dy": dy}, {"dx": dx})


def test_average_with_x_for_its_second_input():
    model = parse(
        f"g (float[n,c,h,w] x, float[n,c,p,q] dy) => (dx) {{ dx = AveragePoolGrad<{WINDOW}>(dy, x) }}"
    )
    _, dy, dx = backward(lambda x: functional.avg_pool2d(x, (3, 2), 2, (1, 0), count_include_pad=False), X)
    assert_gives(model, {"x": X, "dy": dy}, {"dx": dx})


@pytest.mark.parametrize("name", ["lenet_avg", "avg_dynamic_hw", "resnet_dynamic_hw", "spp_divisible"])
def test_real_graphs_need_neither_inner_names_nor_annotations(name):
    case = Case(name)
    model = onnx.load(case.training)
    graph = model.graph
    del graph.value_info[:]
    outputs = [output for node in graph.node for output in node.output if output]
    kept = {value.name for value in graph.output}
    names = {output: f"v{number}" for number, output in enumerate(outputs) if output not in kept}
    for node in graph.node:
        node.name = ""
        node.input[:] = [names.get(value, value) for value in node.input]
        node.output[:] = [names.get(value, value) for value in node.output]
    step = pg.rewrite(model)
    case.assert_matches(run_model(step, case.feeds(step)))


@pytest.mark.parametrize(
    ("node", "error", "cause"),
    [
        (f"AveragePoolGrad<{WINDOW}, count_include_pads=1>(dy, x)", UnsupportedError, "count_include_pads"),
        (f"AveragePoolGrad<{WINDOW}, count_include_pad=2>(dy, x)", GeometryError, "expected 0 or 1"),
        ("AveragePoolGrad<strides=[2,2]>(dy)", GeometryError, "kernel_shape is required"),
        ("AveragePoolGrad<kernel_shape=[2]>(dy)", GeometryError, "dY has rank 4, expected 3"),
        ("MaxPoolGrad<kernel_shape=[2,2]>(dy, x)", GeometryError, "size 4 on axis 2, expected 7"),
        (f"MaxPoolGrad<{WINDOW}>(dy)", ModelError, "must have the inputs dY, Indices"),
        (f"AveragePoolGrad<{WINDOW}>()", ModelError, "must have the inputs dY"),
    ],
)
def test_a_bad_node_is_named(node, error, cause):
    model = parse(f"g (float[2,3,8,7] x, float[2,3,4,3] dy) => (dx) {{ [culprit] dx = {node} }}")
    with pytest.raises(error, match=f"culprit.*{cause}"):
        pg.rewrite(model)
