"""ORTModule's ATen nodes, wired as it wires them, against the PyTorch functions that they call."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import onnx_poolgrad as pg
from tests.support.graphs import parse
from tests.support.sessions import run_model

ROWS = [[2, 0], [2, 3]]


def call(operator, inputs, outputs="y"):
    name, _, overload = operator.partition(".")
    return f'{outputs} = org.pytorch.aten.ATen <operator="{name}", overload_name="{overload}"> ({inputs})\n'


def embedding(padding, is_scaled):
    return (
        (4, 3),
        f"int64[2,2] rows = {{2,0,2,3}}, int64 pad = {{{padding}}}, bool scaled = {{{is_scaled}}}",
        call("embedding", "x, rows, pad, scaled, no")
        + "count = Gather(shape, zero)\n"
        + call("embedding_backward", "dy, rows, count, pad, scaled, no", "dx"),
        lambda x: F.embedding(
            torch.tensor(ROWS), x, None if padding < 0 else padding, None, 2, bool(is_scaled)
        ),
    )


def view(name, *numbers):
    return (
        (4, 2, 7),
        ", ".join(f"int64 n{index} = {{{number}}}" for index, number in enumerate(numbers)),
        call(name, "x, n0, n1, n2") + call(f"{name}_backward", "dy, shape, n0, n1, n2", "dx"),
        lambda x: getattr(x, name)(*numbers),
    )


def extreme(name, axis, keeps):
    return (
        (3, 4, 2),
        f"int64 axis = {{{axis}}}, bool keeps = {{{keeps}}}",
        call(f"{name}.dim", "x, axis, keeps", "y, places")
        + call("value_selecting_reduction_backward", "dy, axis, places, shape, keeps", "dx"),
        lambda x: getattr(x, name)(axis, bool(keeps)).values,
    )


def upsampling(shape, sizes=None, factors=None, aligns=None):
    rank, mode = len(shape) - 2, "nearest" if aligns is None else "bicubic"
    name, flag = f"upsample_{mode}{rank}d", "" if aligns is None else ", aligns"
    numbers = f"{'int64' if sizes else 'double'}[{rank}] given = {{{str(sizes or factors)[1:-1]}}}"
    return (
        shape,
        f"{numbers}, bool aligns = {{{aligns or 0}}}",
        call(f"{name}.vec", f"x, given{flag}" if sizes else f'x, ""{flag}, given')
        + "sizes = Shape <start=2> (y)\n"
        + call(f"{name}_backward", f'dy, sizes, shape{flag}, ""', "dx"),
        lambda x: F.interpolate(x, sizes, factors, mode, None if aligns is None else bool(aligns)),
    )


CASES = {
    "embedding": embedding(-1, 0),
    "embedding with padding, scaled": embedding(0, 1),
    "diagonal above": view("diagonal", 2, 0, 2),
    "diagonal below": view("diagonal", -5, -1, 0),
    "unfold": view("unfold", -1, 3, 2),
    "unfold an inner axis": view("unfold", 0, 2, 1),
    "max": extreme("max", 1, 0),
    "min": extreme("min", -1, 1),
    "transpose": (
        (2, 3, 4),
        "int64 unused = {0}",
        call("numpy_T", "x") + call("numpy_T", "dy", "dx"),
        lambda x: x.permute(2, 1, 0),
    ),
    "nearest 1-D": upsampling((2, 1, 7), sizes=[10]),
    "nearest 2-D": upsampling((1, 2, 3, 4), factors=[2.0, 3.0]),
    "nearest 3-D": upsampling((1, 1, 5, 2, 3), sizes=[3, 7, 3]),
    "bicubic": upsampling((1, 2, 4, 5), sizes=[7, 3], aligns=0),
    "bicubic, aligned": upsampling((1, 2, 4, 3), factors=[2.0, 2.0], aligns=1),
}


def model_for(inputs, outputs, constants, body):
    declared = ", ".join(f"float[{','.join(map(str, dims))}] {name}" for name, dims in inputs.items())
    stored = f"bool no = {{0}}, int64 zero = {{0}}, {constants}"
    model = parse(
        f"g ({declared}) => () <{stored}> {{ shape = Shape(x)\n{body} }}", domains=["org.pytorch.aten"]
    )
    for name in outputs:
        model.graph.output.add(name=name)
    return model


def assert_all_agree(model, feeds, expected, target="custom"):
    feeds = {name: value.detach().numpy() for name, value in feeds.items()}
    ours = run_model(pg.rewrite(model, target), feeds).values()
    for results in (ours, pg.reference.evaluator(model).run(None, feeds)):
        for got, want in zip(results, expected, strict=True):
            np.testing.assert_allclose(got, want.detach().numpy(), atol=2e-5, strict=True)


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize(("shape", "constants", "body", "function"), CASES.values(), ids=CASES)
def test_a_function_and_its_backward(shape, constants, body, function, is_symbolic):
    torch.manual_seed(0)
    y = function(x := torch.randn(shape, requires_grad=True))
    y.backward(dy := torch.randn(y.shape))
    feeds = {"x": x, "dy": dy}
    dims = {n: [f"{n}{i}" if is_symbolic else s for i, s in enumerate(v.shape)] for n, v in feeds.items()}
    assert_all_agree(model_for(dims, ["y", "dx"], constants, body), feeds, [y, x.grad])


@pytest.mark.parametrize("target", ["custom", "standard"])
@pytest.mark.parametrize("shape", [(3, 6), (2, 6, 3, 2)])
def test_group_norm(shape, target):
    torch.manual_seed(0)
    feeds = {name: torch.randn(dims, requires_grad=True) for name, dims in (("x", shape), ("w", 6), ("b", 6))}
    y = F.group_norm(feeds["x"], 2, feeds["w"], feeds["b"], 0.01)
    gradients = torch.autograd.grad(y, list(feeds.values()), dy := torch.randn(shape))
    body = call("native_group_norm", "x, w, b, zero, zero, zero, groups, eps", "y, mean, rstd") + call(
        "native_group_norm_backward", "dy, x, mean, rstd, w, zero, zero, zero, groups, no", "dx, dw, db"
    )
    dims = {"x": ["n", *shape[1:]], "w": [6], "b": [6], "dy": ["n", *shape[1:]]}
    model = model_for(dims, ["y", "dx", "dw", "db"], "int64 groups = {2}, float eps = {0.01}", body)
    assert_all_agree(model, feeds | {"dy": dy}, [y, *gradients], target)


def test_functions_without_a_backward():
    x = torch.tensor([[1.0, 5, -2], [7, 0, 3]])
    body = call("max", "x", "a") + call("min", "x", "b") + call("argmax", 'x, "", no', "c")
    body += call("argmax", "x, zero, no", "d") + call("bitwise_or.Tensor", "flags, no", "e")
    expected = [x.max(), x.min(), x.argmax(), x.argmax(0), torch.tensor([True, False])]
    assert_all_agree(model_for({"x": [2, 3]}, "abcde", "bool[2] flags = {1, 0}", body), {"x": x}, expected)


def test_one_error_names_each_function_that_is_refused():
    body = call("multinomial", "x, zero, no", "a") + call("frobnicate", "x", "b")
    body += call("upsample_nearest1d.vec", 'x, "", factor', "c")
    with pytest.raises(pg.PoolGradError, match=r"(?s)frobnicate.*no conversion.*multinomial.*factor 1\.5"):
        pg.rewrite(model_for({"x": [1, 1, 3]}, "abc", "double[1] factor = {1.5}", body))
