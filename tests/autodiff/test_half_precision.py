"""Each rule in the half types, between other ops: onnxruntime then rounds only at the chain's ends."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

import onnx_poolgrad as pg
from onnx_poolgrad.runtime.opening import to_array, to_buffer
from tests.autodiff.cases import CASES
from tests.support.gradients import assert_gradients_match, backward_model, export_from_torch, torch_gradients
from tests.support.sessions import open_session

TYPES = {"float16": (np.float16, torch.float16, 2e-2), "bfloat16": (ml_dtypes.bfloat16, torch.bfloat16, 1e-1)}


def run(model, feeds):
    session = open_session(model)
    results = session.run_with_ort_values(None, {name: to_buffer(np.asarray(x)) for name, x in feeds.items()})
    return {y.name: to_array(result) for y, result in zip(session.get_outputs(), results, strict=True)}


def between_products(example, dtype, factor):
    """The case with each differentiated input scaled first, so that it is no value of the half type."""
    model = example.model(dtype)
    graph = model.graph
    graph.initializer.append(numpy_helper.from_array(np.array(factor, dtype), "factor"))
    for value in graph.input:
        if value.name in example.wrt:
            graph.node.insert(0, helper.make_node("Mul", [f"{value.name}/in", "factor"], [value.name]))
            value.name += "/in"
    return model


def gradients_in(dtype, example, feeds, factor):
    wrt = [f"{name}/in" for name in example.wrt]
    model = pg.rewrite(backward_model(between_products(example, dtype, factor), wrt))
    typed = {name: x.astype(dtype) if x.dtype == np.float64 else x for name, x in feeds.items()}
    for value in model.graph.input:
        if value.name.startswith("d/"):
            shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
            seed = np.rint(8 * np.cos(np.arange(np.prod(shape, dtype=int)))).reshape(shape) / 8
            typed[value.name] = seed.astype(helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))
    return {name: y.astype(float) for name, y in run(model, typed).items() if name.startswith("g/")}


def has_type(example, dtype):
    """Whether ONNX allows the type here, and the output's sizes are static, as the seeds above need."""
    try:
        inferred = onnx.shape_inference.infer_shapes(example.model(dtype), check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError:
        return False
    types = [y.type.tensor_type for y in inferred.graph.output if y.type.HasField("tensor_type")]
    return all(kind.HasField("shape") and not any(dim.dim_param for dim in kind.shape.dim) for kind in types)


@pytest.mark.parametrize(
    ("example", "kind"),
    [(example, kind) for example in CASES for kind in TYPES if has_type(example, TYPES[kind][0])],
    ids=str,
)
def test_rule_agrees_with_float32(example, kind):
    """The float32 rule is itself judged by finite differences."""
    dtype, _, tolerance = TYPES[kind]
    factor = float(dtype(0.93))
    feeds = {
        f"{name}/in" if name in example.wrt else name: x.astype(dtype).astype(float)
        if x.dtype == float
        else x
        for name, x in example.feeds().items()
    }
    got, expected = (gradients_in(each, example, feeds, factor) for each in (dtype, np.float32))
    assert_gradients_match(got, expected, tolerance)


class Between(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.before, self.after = function, nn.Linear(6, 6), nn.Linear(6, 3)

    def forward(self, x):
        hidden = self.before(x)
        return self.after(hidden + self.function(hidden))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.clamp(-9, 9),
        lambda x: x.clamp(min=0.1),
        lambda x: x.amax(1, keepdim=True) - x.amin(0, keepdim=True),
        lambda x: torch.maximum(x, 0.7 * x) + torch.minimum(x, x.sin()),
        lambda x: nn.functional.max_pool1d(x[None], 3, 1, 1)[0],
        lambda x: nn.functional.relu6(5 * x) + x.softmax(1),
    ],
    ids=["clamp", "lower bound", "amax", "maximum", "max pool", "relu6"],
)
def test_selections_match_pytorch(function, kind):
    dtype, torch_type, tolerance = TYPES[kind]
    torch.manual_seed(0)
    net, x = Between(function).to(torch_type), torch.randn(4, 6).to(torch_type)
    step = pg.export_training_graph(export_from_torch(net, x, dynamo=False), "none", wrt="input")
    dy, expected = torch_gradients(net.double(), x.double())
    got = run(step, {"input": x.double().numpy().astype(dtype), "output_grad": dy.astype(dtype)})
    assert_gradients_match(
        {name: got[f"{name}_grad"].astype(float) for name in expected}, expected, tolerance
    )
