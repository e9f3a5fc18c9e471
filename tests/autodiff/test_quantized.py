"""Quantised models, against PyTorch and against the weights that the integers stand for."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import onnx_poolgrad as pg
from onnx_poolgrad.errors import UnsupportedError
from tests.autodiff.cases import case
from tests.support.gradients import assert_gradients_match, backward_model, export_from_torch, torch_gradients
from tests.support.quantized import PRODUCTS, stored_as_weights
from tests.support.sessions import run_model


class FakeQuantizedCNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Conv2d(2, 4, 3), nn.Conv2d(4, 3, 2), nn.Linear(12, 5)
        self.register_buffer("scales", torch.tensor([0.001, 0.002, 0.004, 0.0015]))
        self.register_buffer("zeros", torch.zeros(4, dtype=torch.int32))

    def forward(self, x):
        x = torch.fake_quantize_per_tensor_affine(x, 0.01, 100, 0, 255)
        weight = torch.fake_quantize_per_channel_affine(
            self.first.weight, self.scales, self.zeros, 0, -128, 127
        )
        x = nn.functional.conv2d(x, weight, self.first.bias).relu()
        x = torch.fake_quantize_per_tensor_affine(nn.functional.max_pool2d(x, 2), 0.006, 0, 0, 255)
        return self.head(self.second(x).flatten(1))


def exported_gradients(model, feeds, dy, wrt, output="y", **options):
    step = pg.export_training_graph(model, "none", wrt=wrt, **options)
    results = run_model(step, {**feeds, f"{output}_grad": dy})
    return {name.removesuffix("_grad"): value for name, value in results.items() if name.endswith("_grad")}


def test_a_cnn_with_fake_quantization_matches_pytorch():
    torch.manual_seed(0)
    net, x = FakeQuantizedCNN(), torch.randn(3, 2, 8, 8)
    dy, expected = torch_gradients(net, x)
    assert 0 < (expected["first.weight"] == 0).mean() < 1
    got = exported_gradients(export_from_torch(net, x, False), {"input": x.numpy()}, dy, "input", "output")
    assert got.keys() == expected.keys()
    assert_gradients_match(got, expected)


@pytest.mark.parametrize("domain", ["", "com.microsoft."])
@pytest.mark.parametrize(
    ("between", "top"), [("Identity(q)", 255), ("Clip(q, bottom, top)", 15), ("GatherND(q, rows)", 255)]
)
def test_a_learnt_scale_and_a_narrower_range_match_pytorch(between, top, domain):
    text = f"""q = {domain}QuantizeLinear(x, s, z) c = {between} t = Transpose(c)
        y = {domain}DequantizeLinear(t, s, z)"""
    levels = {name: np.array(level, np.uint8) for name, level in (("z", 7), ("bottom", 0), ("top", top))}
    example = case(text, x=(6, 9), s=np.array(0.11), rows=np.arange(6)[:, None], **levels)
    feeds, dy = example.feeds(np.float32), np.random.default_rng(0).standard_normal((9, 6), np.float32)
    x, scale = (torch.tensor(feeds[name], requires_grad=True) for name in "xs")
    y = torch._fake_quantize_learnable_per_tensor_affine(x, scale[None], torch.tensor([7.0]), 0, top)
    y.T.backward(torch.tensor(dy))
    got = exported_gradients(example.model(), feeds, dy, ["x", "s"])
    assert_gradients_match(got, {"x": x.grad.numpy(), "s": scale.grad.numpy()})


_PICKS = np.array([[3, 3, 0], [1, 2, 1], [0, 0, 0], [2, 3, 1]])[None, None]


@pytest.mark.parametrize(
    ("between", "moved"),
    [
        ("GatherElements<axis = 3>(q, picks)", lambda y: y.gather(3, torch.tensor(_PICKS))),
        ("GatherElements<axis = -2>(q, picks)", lambda y: y.gather(2, torch.tensor(_PICKS))),
        # ONNX counts the place in a block before the channel, and PyTorch after it.
        (
            "SpaceToDepth<blocksize = 2>(q)",
            lambda y: torch.pixel_unshuffle(y, 2).unflatten(1, (3, 4)).transpose(1, 2).flatten(1, 2),
        ),
    ],
)
@pytest.mark.parametrize("target", ["custom", "standard"])
def test_levels_that_are_picked_or_rearranged_match_pytorch(between, moved, target):
    text = f"q = QuantizeLinear(x, s, z) m = {between} y = DequantizeLinear(m, s, z)"
    picks = {"picks": _PICKS.astype(np.int32)} if "picks" in between else {}
    example = case(text, x=(2, 3, 4, 6), s=np.array(0.011), z=np.array(100, np.uint8), **picks)
    feeds = example.feeds(np.float32)
    x, scale = (torch.tensor(feeds[name], requires_grad=True) for name in "xs")
    y = moved(torch._fake_quantize_learnable_per_tensor_affine(x, scale[None], torch.tensor([100.0]), 0, 255))
    np.testing.assert_allclose(run_model(example.model(), feeds)["y"], y.detach(), atol=1e-6)
    y.backward(dy := torch.randn(y.shape, generator=torch.Generator().manual_seed(0)))
    got = exported_gradients(example.model(), feeds, dy.numpy(), ["x", "s"], target=target)
    assert_gradients_match(got, {"x": x.grad.numpy(), "s": scale.grad.numpy()})


def test_quantized_indices_are_refused():
    text = """q = QuantizeLinear(x, s) i = Cast<to = 6>(q) m = GatherElements(q, i)
        y = DequantizeLinear(m, s)"""
    with pytest.raises(UnsupportedError, match="quantised numbers as indices"):
        backward_model(case(text, x=(2, 3), s=np.array(0.1)).model(), ["x"])


def test_blocks_of_four_bits_pass_the_gradient_inside_their_range():
    text = """q = QuantizeLinear<axis = 1, block_size = 2, output_dtype = 22>(x, s)
        y = DequantizeLinear<axis = 1, block_size = 2>(q, s)"""
    feeds = {"x": np.float32([[0.7, 0.8, 0.8, -1.8, 1]]), "s": np.float32([[0.1, 0.2, 1]])}
    got = exported_gradients(case(text, **feeds).model(), feeds, np.float32([[1, 2, 3, 4, 5]]), "x")
    np.testing.assert_allclose(got["x"], [[1, 0, 3, 0, 5]], rtol=1e-6)


@pytest.mark.parametrize("target", ["custom", "standard"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_gradient_passes_through_frozen_weights(name, target):
    """Each product is linear but for rounding, so the identity, which needs none, tells its matrix."""
    model, rng = stored_as_weights(PRODUCTS[name]), np.random.default_rng(0)
    depth = PRODUCTS[name].inputs["x"][-1]
    rows = run_model(model, {"x": np.eye(depth + 1, depth, dtype=np.float32)[None]})["y"][0]
    x = rng.uniform(0, 1, (2, 3, depth)).astype(np.float32)
    dy = rng.standard_normal((2, 3, rows.shape[1]), np.float32)
    got = exported_gradients(model, {"x": x}, dy, "x", target=target)
    assert got.keys() <= {"x", "bias"}
    assert_gradients_match({"x": got["x"]}, {"x": dy @ (rows[:-1] - rows[-1]).T})


@pytest.mark.parametrize(
    ("text", "weights"),
    [
        ("p = ConvInteger(q, w, z, v) f = Cast<to = 1>(p) m = Mul(s, t) y = Mul(f, m)", (3, 2, 2, 2)),
        ("p = QLinearConv(q, s, z, w, t, v, u, z) y = DequantizeLinear(p, u, z)", (3, 2, 2, 2)),
        ("p = QLinearMatMul(q, s, z, w, t, v, u, z) y = DequantizeLinear(p, u, z)", (4, 3)),
    ],
)
def test_operators_on_integers(text, weights):
    w = np.random.default_rng(0).integers(0, 16, weights, np.uint8)
    scales = {"s": np.array(0.02), "t": np.array(0.1), "u": np.array(0.1)}
    zeros = {"z": np.array(128, np.uint8), "v": np.array(7, np.uint8)}
    example = case(f"q = QuantizeLinear(x, s, z) {text}", x=(1, 2, 3, 4), w=w, **scales, **zeros)
    feeds = example.feeds(np.float32)
    x = torch.tensor(feeds["x"], requires_grad=True)
    y = (torch.conv2d if w.ndim == 4 else torch.matmul)(x, (torch.tensor(w).float() - 7) * 0.1)
    y.backward(dy := y.detach().cos())
    assert_gradients_match(exported_gradients(example.model(), feeds, dy.numpy(), "x"), {"x": x.grad.numpy()})


def test_quantized_attention_has_the_gradient_of_the_float_one():
    rng = np.random.default_rng(0)
    levels, x = rng.integers(-60, 60, (8, 24), np.int8), rng.integers(0, 256, (2, 3, 8)) / 255
    x.flat[:2] = 0, 1
    shared, dy = {"x": x, "c": rng.standard_normal(24)}, rng.standard_normal(x.shape, np.float32)
    text = (
        'q, s, z = DynamicQuantizeLinear(x) y = com.microsoft.QAttention<num_heads=2>(q, w, c, s, t, "", z)'
    )
    plain = case("y = com.microsoft.Attention<num_heads = 2>(x, w, c)", **shared, w=levels * 0.02)
    got, expected = (
        exported_gradients(example.model(), example.feeds(np.float32), dy, ["x", "c"])
        for example in (case(text, **shared, w=levels, t=np.array(0.02)), plain)
    )
    assert_gradients_match(got, expected)


def test_an_unknown_operator_on_levels_does_not_cut_the_path_in_silence():
    text = """q = QuantizeLinear(x, s) p = com.microsoft.QLinearSigmoid(q, s, "", s)
        r = DequantizeLinear(p, s) y = Add(r, x)"""
    with pytest.raises(UnsupportedError, match="QLinearSigmoid"):
        backward_model(case(text, x=(2, 3), s=np.array(0.1)).model(), ["x"])


@pytest.mark.parametrize("name", ["int8", "dynamic", "4 bits"])
def test_onnxruntime_neither_stores_nor_shares_the_dequantized_weights(name, tmp_path):
    step = pg.export_training_graph(stored_as_weights(PRODUCTS[name]), "mse", wrt="x")
    stored = {tensor.name for tensor in step.graph.initializer}
    data = [value for value in step.graph.input if value.name not in stored]
    del step.graph.input[:]  # As in the Trainer, frozen weights are constants.
    step.graph.input.extend(data)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    pg.create_session(step, options)
    graph = onnx.load(options.optimized_model_filepath).graph
    floats = [np.prod(t.dims) for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT]
    assert max(floats) < 200
    # Whatever reads the integers has had to wait for the data, and in the backward pass for the loss.
    waits = {"x": {"x"}, "target": {"target"}}
    for node in graph.node:
        waits |= dict.fromkeys(node.output, set().union(*(waits.get(x, ()) for x in node.input)))
    readers = [waits[node.output[0]] for node in graph.node if "w" in node.input]
    assert readers == [{"x"}, {"x", "target"}]
