"""Differentiates a forward model, and judges the result by finite differences or by PyTorch."""

import io
import warnings

import numpy as np
import onnx
import onnx_ir as ir

import onnx_poolgrad as pg
from onnx_poolgrad.autodiff import differentiate, prepare_forward
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.graph.tidying import import_used_domains, tidy
from onnx_poolgrad.io.models import load_model, to_proto
from tests.support.corpus import gradient_errors
from tests.support.sessions import open_session, run_model


def backward_model(forward, wrt):
    """The model with an input `d/<name>` for each float output, and an output `g/<name>` for each `wrt`.

    It is not compiled yet. A `wrt` that no gradient reaches has no output.
    """
    model = load_model(forward)
    prepare_forward(model)
    graph = model.graph
    graph.inputs.extend(v for name, v in graph.initializers.items() if name in wrt and v not in graph.inputs)
    infer_model(model)
    outputs = [y for y in graph.outputs if y.dtype is None or y.dtype.is_floating_point()]
    seeds = {y: ir.Value(name=f"d/{y.name}", type=y.type, shape=y.shape) for y in outputs}
    graph.inputs.extend(seeds.values())
    named = ir.convenience.create_value_mapping(graph)
    for name, gradient in zip(wrt, differentiate(model, seeds, [named[name] for name in wrt]), strict=True):
        if gradient is not None:
            gradient.name = f"g/{name}"
            graph.outputs.append(gradient)
    tidy(model)
    import_used_domains(model)
    return to_proto(model)


def run_backward(model, feeds, seeds):
    """The gradients by name. `model` is a rewritten `backward_model`; `seeds` go by output name."""
    outputs = run_model(model, {**feeds, **{f"d/{name}": seed for name, seed in seeds.items()}})
    return {name.removeprefix("g/"): value for name, value in outputs.items() if name.startswith("g/")}


def gradients(forward, feeds, seeds, wrt, target="custom"):
    return run_backward(pg.rewrite(backward_model(forward, wrt), target), feeds, seeds)


def finite_differences(function, feeds, seeds, name, step=1e-6):
    """The gradient of sum(seed * output) for one feed. `function` maps feeds to outputs, both by name."""
    x = feeds[name]
    gradient = np.zeros(x.shape)
    for index in np.ndindex(x.shape):
        for sign in (1, -1):
            moved = x.copy()
            moved[index] += sign * step
            outputs = function({**feeds, name: moved})
            gradient[index] += sign * sum(np.sum(outputs[y] * seed) for y, seed in seeds.items()) / (2 * step)
    return gradient


def assert_gradients_match(got, expected, tolerance=1e-4):
    errors = gradient_errors(got, expected)
    assert all(error <= tolerance for error in errors.values()), errors


def assert_slopes_match(model, feeds, seeds, got, step=2e-3):
    """Against onnxruntime's own float32 forward pass, along two random directions for each gradient."""
    session, rng = open_session(model), np.random.default_rng(1)

    def total(name, x):
        outputs = session.run(list(seeds), {**feeds, name: x})
        return sum(np.sum(np.float64(y) * seed) for y, seed in zip(outputs, seeds.values(), strict=True))

    for name, gradient in [*got.items()] * 2:
        move = step * rng.choice(np.float32([-1, 1]), gradient.shape)
        measured = (
            total(name, np.asarray(feeds[name] + move)) - total(name, np.asarray(feeds[name] - move))
        ) / 2
        assert abs(measured - np.sum(gradient * move)) <= 0.01 * np.linalg.norm(gradient * move) + 5e-6, name


def with_open_batch(model):
    """A copy in which the first size of each input of several axes is symbolic, unless it is a weight."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for value in copy.graph.input:
        if len(dims := value.type.tensor_type.shape.dim) > 2 and value.name != "w":
            dims[0].dim_param = f"{value.name}_batch"
    return copy


def export_from_torch(net, x, dynamo, dynamic=(0,), **options):
    """A ModelProto from `input` to `output`, in the net's mode and with its parameters' own names."""
    import torch

    if dynamo:
        options |= {"dynamic_shapes": (dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC),), "verbose": False}
    else:
        axes = {"input": {axis: f"size{axis}" for axis in dynamic}}
        options |= {"dynamic_axes": axes, "do_constant_folding": False, "f": io.BytesIO()}
        options |= {"training": torch.onnx.TrainingMode.PRESERVE}
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            net, (x,), dynamo=dynamo, input_names=["input"], output_names=["output"], **options
        )
    return program.model_proto if dynamo else onnx.load_from_string(options["f"].getvalue())


def torch_gradients(net, x, seed=0):
    """A random gradient for the net's output, and what PyTorch makes of it for the input and the weights."""
    import torch

    x = x.detach().requires_grad_()
    y = net(x)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(seed), dtype=y.dtype)
    named = {"input": x, **dict(net.named_parameters())}
    found = torch.autograd.grad(y, list(named.values()), dy, materialize_grads=True)
    return dy.numpy(), {name: gradient.numpy() for name, gradient in zip(named, found, strict=True)}
