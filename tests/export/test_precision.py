"""A float16 or bfloat16 net is computed by the float32 kernels, and shows only its own types."""

import collections
import copy

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx_poolgrad as pg
from tests.autodiff.nets import NETS, build
from tests.autodiff.test_half_precision import run
from tests.support.gradients import assert_gradients_match, export_from_torch, torch_gradients
from tests.support.graphs import parse

TYPES = {
    "float16": (np.float16, torch.float16, 2**-9),
    "bfloat16": (ml_dtypes.bfloat16, torch.bfloat16, 2**-6),
}


def encoder():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True, norm_first=True)
    return nn.Sequential(nn.Linear(4, 8), layer, nn.Linear(8, 3))


def in_type(name, torch_type):
    net, shape = (encoder(), (2, 5, 4)) if name == "encoder" else (build(name, True), NETS[name][1])
    return net.to(torch_type), torch.randn(shape).to(torch_type)


def kernels(step):
    """A widened input is one more tensor to keep."""
    names = (node.op_type for node in step.graph.node if node.domain)
    return collections.Counter(name for name in names if name not in ("Narrow", "Widen"))


def ports(model):
    return [
        (value.name, value.type.tensor_type.elem_type) for value in (*model.graph.input, *model.graph.output)
    ]


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("name", ["resnet", "mobilenet", "encoder"])
def test_the_kernels_are_those_of_a_float32_net(name, kind):
    net, x = in_type(name, TYPES[kind][1])
    half, wide = (
        export_from_torch(*each, False) for each in ((net, x), (copy.deepcopy(net).float(), x.float()))
    )
    step = pg.export_training_graph(half, "mse")
    assert kernels(step) == kernels(pg.export_training_graph(wide, "mse", precision="mixed"))
    assert ports(step) == ports(pg.export_training_graph(half, "mse", target="standard"))


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("name", ["resnet", "encoder"])
def test_in_float32_only_the_results_are_rounded(name, kind):
    dtype, torch_type, tolerance = TYPES[kind]
    net, x = in_type(name, torch_type)
    step = pg.export_training_graph(
        export_from_torch(net, x, False), "none", wrt="input", precision="float32"
    )
    dy, expected = torch_gradients(net.double(), x.double())
    got = run(step, {"input": x.double().numpy().astype(dtype), "output_grad": dy.astype(dtype)})
    assert {array.dtype for array in got.values()} == {np.dtype(dtype)}
    assert_gradients_match(
        {name: got[f"{name}_grad"].astype(float) for name in expected}, expected, tolerance
    )


@pytest.mark.parametrize("kind", TYPES)
def test_it_trains_and_gives_a_model_of_its_own_type(kind):
    net, x = in_type("resnet", TYPES[kind][1])
    forward = export_from_torch(net, x, False)
    trainer = pg.Trainer(pg.export_training_graph(forward), learning_rate=0.01)
    before, batch = trainer.state(), {"input": x.float().numpy(), "labels": np.arange(len(x)) % 3}
    losses = [trainer.step(batch) for _ in range(20)]
    assert losses[-1] < 0.8 * losses[0]
    assert all((before[name] != trainer.state()[name]).any() for name in before if "running" in name)
    model = trainer.inference_model()
    assert ports(model) == ports(forward)
    assert {tensor.data_type for tensor in model.graph.initializer} == {ports(forward)[0][1]}


def test_control_flow_sequences_and_inner_gradients_keep_their_type():
    forward = parse(
        """g (float16[2, 2] x, bool c) => (float16[2, 2] y) {
            a = MatMul(x, w) inner = Add(a, a) b = Mul(inner, inner)
            picked = If(c) <then_branch = t () => (float16[2, 2] u) { u = Neg(b) },
                            else_branch = e () => (float16[2, 2] v) { v = Identity(a) }>
            twice = Add(picked, picked) listed = SequenceConstruct(twice, a)
            joined = ConcatFromSequence<axis = 0, new_axis = 1>(listed)
            first = Constant<value_int = 0>() y = Gather(joined, first)
        }""",
        domains=(),
    )
    forward.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(2, dtype=np.float16), "w"))
    x = np.float16([[1, 2], [3, 4]])
    step = pg.export_training_graph(forward, "none", wrt="inner", precision="float32")
    got = run(step, {"x": x, "c": np.array(True), "y_grad": np.ones_like(x)})
    for name, expected in {
        "y": -8 * x * x,
        "inner": 2 * x,
        "inner_grad": -8 * x,
        "w_grad": -16 * x.T @ x,
    }.items():
        np.testing.assert_array_equal(got[name], expected, strict=True)
