"""Files that were exported for one batch size."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx_poolgrad as pg
from tests.autodiff.nets import NETS, Apply, LayerScale, build
from tests.support.gradients import export_from_torch
from tests.support.graphs import parse
from tests.support.sessions import run_model
from tests.support.training import assert_gradients_match


class Tokens(nn.Module):
    """A vision transformer's front: a class token, and attention that merges the batch with the heads."""

    def __init__(self):
        super().__init__()
        self.token, self.places = nn.Parameter(torch.randn(1, 1, 8)), nn.Parameter(torch.randn(1, 5, 8))
        self.patches, self.attention = nn.Conv2d(3, 8, 4, 4), nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(len(x), -1, -1), x], 1) + self.places
        return self.attention(x, x, x)[0][:, 0]


def windows(x, mix):
    parts = x.view(len(x), 3, 2, 4, 2, 4).permute(0, 2, 4, 3, 5, 1).reshape(-1, 16, 3)
    return (mix(parts).softmax(1) * parts).view(len(x), 64, 3).mean(1)


MORE = {
    "tokens": (Tokens, (3, 8, 8)),
    "windows": (lambda: Apply(windows, nn.Linear(3, 3)), (3, 8, 8)),
    "lstm": (lambda: Apply(lambda x, f: f(x)[0][:, -1], nn.LSTM(3, 4, 2, True, True, 0, True)), (6, 3)),
    "resized": (lambda: nn.Sequential(nn.Conv2d(3, 2, 1), nn.Upsample((9, 7), mode="bilinear")), (3, 4, 4)),
}


def sizes(value):
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


def with_weights(text, **shapes):
    model, random = parse(text), np.random.default_rng(0)
    for name, shape in shapes.items():
        array = np.float32(random.normal(size=shape)) if isinstance(shape, tuple) else shape
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def check_opened(net, sample, dynamo=False, fixed=1):
    options = {"optimize": False} if dynamo else {}
    example = torch.randn(fixed, *sample)
    forward = export_from_torch(net, example, dynamo, (), **options)
    step = pg.export_training_graph(forward, "mse", train=list(dict(net.named_parameters())))
    x = torch.randn(5, *sample)
    target = torch.randn_like(y := net(x))
    got = run_model(step, {"input": x.numpy(), "target": target.numpy()})
    assert_gradients_match(
        {name: got[name] for name in got if not name.endswith("_next")},
        net,
        nn.functional.mse_loss(y, target),
    )
    shipped = pg.Trainer(step, threads=1).inference_model()
    assert (shipped.graph.input, shipped.graph.output) == (forward.graph.input, forward.graph.output)
    return shipped, example


# onnxruntime cannot run the signal net's file.
@pytest.mark.parametrize("name", [name for name in NETS if name != "signal"])
def test_nets_exported_at_batch_one_give_pytorchs_gradients_at_five(name):
    check_opened(build(name), NETS[name][1][1:])


@pytest.mark.parametrize("fixed", [1, 2])
@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", MORE)
def test_tokens_windows_states_and_sizes(name, dynamo, fixed):
    torch.manual_seed(0)
    net = MORE[name][0]().eval()
    shipped, example = check_opened(net, MORE[name][1], dynamo, fixed)
    got = run_model(shipped, {"input": example.numpy()})["output"]
    np.testing.assert_allclose(got, net(example).detach(), atol=1e-5)


def test_batch_norm_in_training_mode_sees_the_whole_batch():
    check_opened(build("resnet", training=True), (3, 16, 16))


def test_the_inference_model_has_constant_sizes_again():
    net = with_weights(
        "g (float[1, 2, 4] x) => (float[1, 3] y) { r = Reshape(x, shape)  y = MatMul(r, w) }",
        shape=np.int64([1, 8]),
        w=(8, 3),
    )
    shipped = pg.Trainer(pg.export_training_graph(net), threads=1).inference_model()
    assert [node.op_type for node in shipped.graph.node if node.op_type != "Constant"] == [
        "Reshape",
        "MatMul",
    ]
    assert (shipped.graph.input, shipped.graph.output) == (net.graph.input, net.graph.output)


@pytest.mark.parametrize(
    ("inputs", "body", "shapes"),
    [
        (
            "float[1, T, 4] x",
            "r = Reshape(x, flat)  m = MatMul(r, w)  b = Reshape(m, back)"
            "  y = ReduceMean<axes=[1], keepdims=0>(b)",
            {"x": (5, 6, 4)},
        ),
        (
            "float[1, 4] x, float[2, 1, 3] h",
            "s = Gather(h, first)  m = MatMul(x, w)  y = Add(m, s)",
            {"x": (5, 4), "h": (2, 5, 3)},
        ),
        (
            "float[1, 1, 4] x",
            "s = Gather(x, first)  m = MatMul(s, w)  q = Squeeze(m)  y = Unsqueeze(q, zero)",
            {"x": (5, 1, 4)},
        ),
    ],
    ids=["open length", "state", "squeezed"],
)
def test_each_sample_gets_what_the_file_gives_it_alone(inputs, body, shapes):
    constants = {"flat": [-1, 4], "back": [1, -1, 3], "first": 0, "zero": [0]}
    constants = {name: np.array(value) for name, value in constants.items()}
    net = with_weights(f"g ({inputs}) => (float[1, 3] y) {{ {body} }}", w=(4, 3), **constants)
    random = np.random.default_rng(1)
    batch = {name: np.float32(random.normal(size=shape)) for name, shape in shapes.items()}
    alone = [
        run_model(net, {name: np.take(x, [i], x.shape.index(5)) for name, x in batch.items()})["y"]
        for i in range(5)
    ]
    got = run_model(pg.export_training_graph(net, "mse"), batch | {"target": np.zeros((5, 3), np.float32)})
    np.testing.assert_allclose(got["loss"], np.mean(np.square(alone)), rtol=1e-5)


MIXERS = {
    "mean": lambda x: x - x.mean(),
    "softmax": lambda x: x * x.softmax(0),
    "running sum": lambda x: x.cumsum(0),
    "norm": lambda x: nn.functional.layer_norm(x.t()[None], (4, 1)).squeeze(0).t(),
    "similarities": lambda x: (x @ x.t()) @ x,
    "reversal": lambda x: x.flip(0),
    "one draw": lambda x: x * torch.rand(1, 1),
}


@pytest.mark.parametrize("scale", [1.0, 0.0], ids=["seen", "behind a zero"])
@pytest.mark.parametrize("name", MIXERS)
def test_a_net_that_would_mix_its_samples_stays_fixed(name, scale):
    net = Apply(lambda x, f, gain: f(x) + gain(MIXERS[name](f(x))), nn.Linear(4, 4), LayerScale(4))
    nn.init.constant_(net.parts[1].gamma, scale)
    forward = export_from_torch(net, torch.randn(1, 4), False, ())
    with pytest.warns(pg.PoolGradWarning, match="a sample at a time"):
        step = pg.export_training_graph(forward, "mse", inference_noise="keep")
    assert sizes(step.graph.input[0]) == [1, 4]


@pytest.mark.parametrize(
    ("body", "indices"),
    [
        ("m = GatherND(mask, at)", [[[0, 2], [0, 0], [0, 1]]]),
        ("f = Reshape(mask, flat)  m = Gather(f, at)", [[2, 0, 1]]),
    ],
    ids=["by coordinates", "flattened"],
)
def test_each_sample_looks_into_its_own_mask(body, indices):
    text = "g (float[1, 3] x, int64[1, 3] mask) => (float[1, 3] y)"
    text += f" {{ {body}  c = Cast<to=1>(m)  p = MatMul(x, w)  y = Mul(p, c) }}"
    net = with_weights(text, w=(3, 3), at=np.int64(indices), flat=np.int64([-1]))
    x, mask = np.float32([[1, 2, 3], [4, 5, 6]]), np.int64([[1, 1, 0], [1, 0, 0]])
    got = run_model(pg.export_training_graph(net, "mse"), {"x": x, "mask": mask, "target": 0 * x})
    y = x @ onnx.numpy_helper.to_array(net.graph.initializer[0]) * mask[:, [2, 0, 1]]
    np.testing.assert_allclose(got["loss"], np.mean(y**2), rtol=1e-5)


def test_a_look_up_in_a_flattened_mask_holds_at_any_length():
    text = "g (float[1, 3] x, float[1, T] mask) => (float[1, 3] y)"
    text += " { f = Reshape(mask, flat)  m = Gather(f, at)  p = MatMul(x, w)  y = Mul(p, m) }"
    net = with_weights(text, w=(3, 3), at=np.int64([[2, 0, 1]]), flat=np.int64([-1]))
    x, mask = np.float32([[1, 2, 3], [4, 5, 6]]), np.arange(100, dtype=np.float32).reshape(2, 50)
    got = run_model(pg.export_training_graph(net, "mse"), {"x": x, "mask": mask, "target": 0 * x})
    y = x @ onnx.numpy_helper.to_array(net.graph.initializer[0]) * mask[:, [2, 0, 1]]
    np.testing.assert_allclose(got["loss"], np.mean(y**2), rtol=1e-5)


def test_a_net_that_takes_its_inputs_logarithm_is_tried_on_positive_samples():
    text = "g (float[1, 1, 8, 8] x) => (float[1, 16, 4, 4] y)"
    text += " { l = Log(x)  c = Conv(l, w)  y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c) }"
    step = pg.export_training_graph(with_weights(text, w=(16, 1, 1, 1)), "mse")
    assert sizes(step.graph.input[0]) == ["batch", 1, 8, 8]
