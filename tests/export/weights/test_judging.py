"""Parameters are trained and constants are not, whatever wrote the file."""

import json

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx_poolgrad as pg
from onnx_poolgrad.cli import main
from tests.support.weights import net, normal, traced, trained_by

ANGLES = 2 * np.pi * np.outer(np.arange(9), np.arange(16)) / 16
FOURIER = np.concatenate([np.cos(ANGLES), -np.sin(ANGLES)])
TAPS = np.arange(32) - 15.5
POSITIONS = np.outer(np.arange(12), 1e4 ** -(np.arange(4) / 4))
SINUSOIDS = np.concatenate([np.sin(POSITIONS), np.cos(POSITIONS)], 1)
DISTANCES = np.subtract.outer(np.arange(8), np.arange(8))
EDGES = np.geomspace(1, 30, 8)
MEL = np.stack([np.interp(np.arange(33), EDGES[i : i + 3] + 1.5 * i, [0, 1, 0]) for i in range(6)], 1)


@pytest.mark.parametrize(
    ("op_type", "weight"),
    {
        "Fourier": ("Conv", FOURIER[:, None]),
        "windowed Fourier": ("Conv", (FOURIER * np.hanning(17)[:16])[:, None]),
        "low pass": ("Conv", (np.sinc(TAPS / 2) * np.hamming(32))[None, None]),
        "blur": ("Conv", np.outer([1, 2, 1], [1, 2, 1])[None, None] / 16),
        "box": ("Conv", np.full((1, 1, 3, 3), 1 / 9)),
        "Sobel": ("Conv", np.outer([1, 2, 1], [1, 0, -1])[None, None]),
        "mel": ("MatMul", MEL),
        "cosine": ("MatMul", np.cos(np.pi / 8 * np.outer(np.arange(8) + 0.5, np.arange(6)))),
    }.values(),
)
def test_a_fixed_filter_is_told_by_its_numbers_alone(op_type, weight):
    dims = f"n, 1, {', '.join(['40'] * (weight.ndim - 2))}" if op_type == "Conv" else f"n, {len(weight)}"
    text = f"g (float[{dims}] x) => (y) {{ h = {op_type}(x, weight) y = Mul(h, w) }}"
    assert trained_by(net(text, {"weight": weight, "w": [0.3]})) == {"w"}
    learnt = weight + 0.2 * np.abs(weight).max() * normal(*weight.shape)
    assert trained_by(net(text, {"weight": learnt, "w": [0.3]})) == {"w", "weight"}


AFTER_A_LAYER = "g (float[n, 12, 8] x) => (y) {{ h = MatMul(x, w) {} }}"
GRID = np.stack(np.meshgrid(np.arange(3), np.arange(4)), -1).reshape(12, 2).repeat(4, 1) + 0.5
GELU = "e = Erf(h) s = Add(e, t) y = Mul(h, s)"
HARD_SWISH = "s = Add(h, t) r = Relu(s) y = Mul(h, r)"
NORM = "c = Mul(h, h) v = ReduceMean<axes = [-1]>(c) d = Sqrt(v) u = Div(h, d) y = Mul(u, t)"
ROTARY = "a = Mul(h, t) s = Sin(a) c = Cos(a) y = Add(s, c)"


@pytest.mark.parametrize(
    ("producer", "name", "array", "nodes", "is_learnt"),
    [
        ("pytorch", "embed_positions.weight", SINUSOIDS, "y = Add(h, t)", False),
        ("pytorch", "embed_positions.weight", normal(12, 8), "y = Add(h, t)", True),
        ("pytorch", "pos_embed", np.zeros((1, 12, 8)), "y = Add(h, t)", True),
        ("pytorch", "onnx::Mul_7", np.cos(np.tile(POSITIONS, 2)), "y = Mul(h, t)", False),
        ("pytorch", "onnx::Mul_7", np.full(8, 1e-6), "y = Mul(h, t)", True),
        ("pytorch", "onnx::Mul_7", np.full((12, 1), 8), "y = Mul(h, t)", False),
        ("pytorch", "onnx::Mul_7", 0.8362719, "y = Mul(h, t)", True),
        ("pytorch", "onnx::Mul_7", 48**-0.5, "y = Mul(h, t)", False),
        ("pytorch", "onnx::Add_7", GRID, "y = Add(h, t)", False),
        ("pytorch", "onnx::Add_7", normal(12, 8), "y = Add(h, t)", True),
        ("pytorch", "attn.bias", DISTANCES >= 0, "y = MatMul(h, t)", False),
        ("pytorch", "/head/Squeeze_output_0", 8, "y = Mul(h, t)", False),
        ("pytorch", "head.anchors", normal(8), "y = Mul(h, t)", False),
        ("pytorch", "head.priors", [10, 13, 16, 30, 33, 23, 30, 61], "y = Mul(h, t)", False),
        ("pytorch", "mask_token", np.zeros(8), "y = Add(h, t)", True),
        ("pytorch", "actor.log_std", np.zeros(8), "s = Exp(t) y = Mul(h, s)", True),
        ("pytorch", "head.step", 32, "y = Mul(h, t)", False),
        ("pytorch", "head.steps", np.full(8, 16), "y = Mul(h, t)", False),
        ("pytorch", "onnx::MatMul_7", np.full((8, 3), 0.1), "y = MatMul(h, t)", True),
        ("pytorch", "onnx::MatMul_7", np.full((8, 8), 1 / 8), "y = MatMul(h, t)", False),
        ("pytorch", "temperature", 1, "y = Div(h, t)", True),
        ("pytorch", "rope.theta", normal(8), ROTARY, False),
        ("tf2onnx", "model/scale/mul/ReadVariableOp:0", 1, "y = Mul(h, t)", True),
        ("tf2onnx", "model/Gelu/add/x:0", [1], GELU, False),
        ("tf2onnx", "const_fold_opt__9", np.full((1, 1, 1), 3), HARD_SWISH, False),
        ("tf2onnx", "const_fold_opt__9", np.ones(8), NORM, True),
        ("tf2onnx", "arith.constant3", np.zeros(8), "y = Add(h, t)", True),
        ("tf2onnx", "arith.constant3", [0.25], "y = PRelu(h, t)", True),
        ("tf2onnx", "jax2tf/Const_24:0", normal(8, 3), "y = MatMul(h, t)", True),
        ("skl2onnx", "unity", 1, "y = Sub(t, h)", False),
        ("", "one", [1], GELU, False),
        ("", "k", [3], HARD_SWISH, False),
        ("", "k", [6], "y = Div(h, t)", False),
        ("", "k", [0.7], "y = Mul(h, t)", True),
        ("", "w_mean", normal(8, 2), "y = MatMul(h, t)", True),
        ("", "m", normal(8) ** 2, "s = Add(t, t) d = Sqrt(s) y = Div(h, d)", False),
        ("", "217", np.where(GRID > 1, 0, -1e9), "y = Add(h, t)", False),
    ],
)
def test_names_places_and_numbers(producer, name, array, nodes, is_learnt):
    forward = net(AFTER_A_LAYER.format(nodes), {"w": normal(8, 8), "t": array}, producer, {"t": name})
    assert trained_by(forward) == ({"w", name} if is_learnt else {"w"})


@pytest.mark.parametrize(
    ("producer", "first", "second", "nodes"),
    [
        ("pytorch", "shift", "scale", "c = Sub(x, p) h = Div(c, q)"),
        ("pytorch", "onnx::Sub_1", "onnx::Mul_2", "c = Sub(x, p) h = Mul(c, q)"),
        ("tf2onnx", "rescaling/add:0", "normalization/truediv_recip:0", "c = Add(x, p) h = Mul(c, q)"),
        ("skl2onnx", "Mu_Mulcst", "Ad_Addcst", "c = Mul(x, p) h = Add(c, q)"),
        ("", "mu", "inverse", "c = Sub(x, p) h = Mul(c, q)"),
    ],
)
def test_the_inputs_scaling_is_not_trained(producer, first, second, nodes):
    text = f"g (float[n, 3] x) => (y) {{ {nodes} y = MatMul(h, w) }}"
    stored = {"p": normal(3), "q": normal(3, seed=1), "w": normal(3, 2)}
    assert trained_by(net(text, stored, producer, {"p": first, "q": second})) == {"w"}
    named = {"p": "affine.bias", "q": "affine.weight"}
    assert trained_by(net(text, stored, producer, named)) == {"w", *named.values()}


def test_paddles_weights_and_constants_are_all_nodes():
    renamed = {"w": "linear_0.w_0", "k": "p2o.helper.constant.2", "gain": "block_0.w_0"}
    text = "g (float[n, 2] x) => (y) { h = MatMul(x, w) s = Add(h, k) y = Mul(s, gain) }"
    forward = net(text, {"w": normal(2, 2), "k": [2], "gain": [1]}, renamed=renamed)
    while forward.graph.initializer:
        tensor = forward.graph.initializer.pop()
        forward.graph.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
    assert trained_by(forward) == {"linear_0.w_0", "block_0.w_0"}


class FrozenBatchNorm(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.rand(4) + 0.5)

    def forward(self, x):
        scale = self.weight.view(1, -1, 1, 1) * (self.running_var.view(1, -1, 1, 1) + 1e-5).rsqrt()
        return x * scale + (self.bias.view(1, -1, 1, 1) - self.running_mean.view(1, -1, 1, 1) * scale)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.rand(3, 1, 1))
        self.register_buffer("std", torch.rand(3, 1, 1) + 1)
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 1), FrozenBatchNorm(), nn.PReLU(4), nn.GroupNorm(2, 4))
        self.gamma, self.temperature = nn.Parameter(torch.full([4], 1e-3)), nn.Parameter(torch.tensor(0.7))
        self.bins = nn.Conv2d(4, 1, 1, bias=False).requires_grad_(False)
        self.bins.weight[:] = torch.arange(4).view(1, 4, 1, 1)
        self.register_buffer("cells", torch.arange(6.0).view(2, 3) + 0.5)

    def forward(self, x):
        x = self.stem((x - self.mean) / self.std)
        x = x + self.gamma.view(-1, 1, 1) * nn.functional.gelu(x) * nn.functional.relu6(x + 3) / 6
        return (self.bins((x / self.temperature).softmax(1)) + self.cells) * 8


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("exporter", ["folding", "plain", "dynamo"])
def test_exactly_pytorchs_parameters_are_trained(exporter):
    torch.manual_seed(0)
    module, x = Detector().eval(), torch.rand(2, 3, 2, 3)
    if exporter == "dynamo":
        forward = torch.onnx.export(module, (x,), verbose=False).model_proto
    else:
        forward = traced(module, x, do_constant_folding=exporter == "folding")
    step = pg.export_training_graph(forward, "mse", "sgd")
    state = pg.Trainer(step).state()
    got = sorted(value.ravel().tolist() for value in state.values())
    assert got == sorted(p.flatten().tolist() for p in module.parameters() if p.requires_grad)


def test_export_and_inspect_list_what_is_trained_and_why_the_rest_is_not(tmp_path, capsys):
    text = "g (float[n, 3] x) => (y) { c = Sub(x, mean) h = MatMul(c, w) s = Add(h, b) y = Mul(s, stride) }"
    forward, step = str(tmp_path / "forward.onnx"), str(tmp_path / "step.onnx")
    onnx.save(net(text, {"mean": normal(3), "w": normal(3, 2), "b": normal(2), "stride": [8]}), forward)

    def printed(*arguments):
        assert main(list(arguments)) == 0
        return " ".join(capsys.readouterr().out.split())

    constants = (
        "frozen 1 tensor, 1 value: named as constants stride frozen 1 tensor, 3 values: statistics mean"
    )
    assert f"trained 2 tensors, 8 values w, b {constants}" in printed("inspect", forward)
    chosen = f"trained 1 tensor, 6 values w frozen 1 tensor, 2 values: left out by the options b {constants}"
    assert chosen in printed("export", forward, "-o", step, "--freeze", "b")
    assert chosen in printed("inspect", step)
    groups = json.loads(printed("inspect", step, "--json"))["weights"]
    assert groups[0] == {"role": "trained", "reason": None, "tensors": {"w": 6}}


def test_a_large_nets_list_is_short(tmp_path, capsys):
    nodes = " ".join(f"h{i + 1} = MatMul(h{i}, w{i})" for i in range(60))
    forward = net(
        f"g (float[n, 2] h0) => (h60) {{ {nodes} }}", {f"w{i}": normal(2, 2, seed=i) for i in range(60)}
    )
    onnx.save(forward, tmp_path / "forward.onnx")
    assert main(["inspect", str(tmp_path / "forward.onnx")]) == 0
    assert "trained 60 tensors, 240 values w* (60)" in " ".join(capsys.readouterr().out.split())


def test_the_options_overrule_the_verdict():
    forward = net(AFTER_A_LAYER.format("y = Mul(h, anchors)"), {"w": normal(8, 8), "anchors": normal(8)})
    assert trained_by(forward, train=["*", "anchors"]) == {"w", "anchors"}
    assert trained_by(forward, train="anch*") == {"anchors"}
    assert trained_by(forward, freeze="anch*") == {"w"}
    with pytest.raises(pg.PoolGradError, match=r"'anchors' seem to be constants.*--train"):
        trained_by(net("g (float[n, 8] x) => (y) { y = Mul(x, anchors) }", {"anchors": normal(8)}))
