"""What export fuses, moves or drops leaves the model's function alone, also far from ordinary inputs."""

import io
import math
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import onnx_poolgrad as pg
from tests.random_nets import layers
from tests.random_nets.layers import Layer
from tests.support.graphs import operators
from tests.support.sessions import run_model


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(function, inputs, axes=None, **options):
    """The inputs are called a, b, c and so on. `axes` has a dict of names for each."""
    names, file = list("abcd"[: len(inputs)]), io.BytesIO()
    net = function if isinstance(function, nn.Module) else Function(function)
    options |= {"dynamic_axes": dict(zip(names, axes or (), strict=False)), "output_names": ["y"]}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net, tuple(inputs), file, dynamo=False, input_names=names, **options)
    return onnx.load_from_string(file.getvalue())


def check(function, inputs, example=None, axes=None, tolerance=1e-5, libraries=(True,), target="custom"):
    """Y and the inputs' gradients against PyTorch in float64. Returns the step graph's operators."""
    named = dict(zip("abcd", inputs, strict=False))
    wide = {name: x.double().requires_grad_() if x.is_floating_point() else x for name, x in named.items()}
    wrt = [name for name, x in wide.items() if x.requires_grad]
    forward = exported(function, example or inputs, axes)
    step = pg.export_training_graph(
        forward, "none", wrt=wrt, freeze="*" * bool(forward.graph.initializer) or None, target=target
    )
    y = (function.double() if isinstance(function, nn.Module) else function)(*wide.values())
    dy = torch.rand(y.shape, generator=torch.Generator().manual_seed(0))
    gradients = torch.autograd.grad(y, [wide[name] for name in wrt], dy.double())
    expected = {"y": y.detach()} | {f"{name}_grad": g for name, g in zip(wrt, gradients, strict=True)}
    feeds = {name: x.numpy() for name, x in named.items()} | {"y_grad": dy.numpy()}
    for library in libraries:
        got = run_model(step, feeds, library)
        for name, exact in expected.items():
            assert got[name].shape == exact.shape
            np.testing.assert_allclose(got[name], exact, 0, tolerance * float(exact.abs().max()), False, name)
    return {node.op_type for node in step.graph.node}


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


FUSED = layers.ACTIVATIONS | layers.NORMS
FUSED["layer norm as in Flax"] = lambda x: (
    layers.centred(x) * torch.rsqrt((layers.square(x) - x.mean(-1, keepdim=True) ** 2).clamp(min=0) + 1e-6)
)
PARTLY_FUSED = ("silu with a notch", "norm centred on another axis")
MISSES = {
    name: function
    for name, function in (layers.ACTIVATION_MISSES | layers.NORM_MISSES).items()
    if "detached" not in name and name not in PARTLY_FUSED
}
MISSES["silu that rounds"] = lambda x: x * ((torch.sigmoid(x) + 2.0**23) - 2.0**23)
MISSES["silu of a magnitude"] = lambda x: x * torch.sigmoid((x * x).sqrt())
MISSES["silu with a faint tail"] = lambda x: x * (torch.sigmoid(x) + 1e-7 * torch.tanh(x * x))


@pytest.mark.parametrize("name", [*FUSED, *MISSES])
def test_only_an_equal_formula_is_fused(name):
    forward = exported(lambda x: (FUSED | MISSES)[name](x).sin(), [normal(2, 5, 8)])
    step = pg.export_training_graph(forward, "none", wrt="a")
    assert bool({"Activation", "Normalization"} & operators(step).keys()) == (name in FUSED)


@pytest.mark.parametrize(
    ("name", "gain"), [("rms with a least gain", 500), ("rms of a clamp", 500), ("silu with a notch", 30)]
)
def test_a_clamp_inside_a_layer_is_kept(name, gain):
    check(lambda x: 2 * layers.CURVES[name](x), [normal(4, 64) * gain])


def test_a_vector_that_widens_a_product_is_no_bias():
    net = Layer(lambda x, dense, vector: (dense(x) + vector).sin(), nn.Linear(4, 1, bias=False), (5,))
    net.forward = lambda x: Layer.forward(net, x)
    check(net, [normal(3, 4)])


def masked_attention(fill, after=lambda weights: weights):
    return lambda q, k, v, seen: (
        2 * (after((q @ k.transpose(-1, -2)).masked_fill(~seen, fill).softmax(-1)) @ v)
    )


def attention_operands():
    seen = torch.tensor([[1, 1, 0, 1, 0], [0, 1, 1, 1, 1]]).bool().view(2, 1, 1, 5).repeat(1, 1, 5, 1)
    return [*(normal(2, 2, 5, 4, seed=seed) for seed in range(3)), seen]


@pytest.mark.parametrize("fill", [-1e4, -1e9, layers.LOWEST, -math.inf])
@pytest.mark.parametrize("size", [1e12, 3e38])
def test_masked_keys_do_not_leak(fill, size):
    q, k, v, seen = attention_operands()
    k = torch.where(seen[:, :, 0, :, None], k, k.sign() * size)
    assert "FusedAttention" in check(masked_attention(fill), [q, k, v, seen], libraries=(True, False))


def test_a_fill_wins_where_nothing_scores_higher():
    q, k, v, seen = attention_operands()
    seen[:, :, 1] = False
    q[:, :, 2], k = -1e10, k.abs() + 1
    assert "FusedAttention" in check(masked_attention(-1e9), [q, k, v, seen], libraries=(True, False))


@pytest.mark.parametrize("is_guarded", [False, True])
@pytest.mark.parametrize("is_added", [False, True])
def test_a_row_of_infinities_is_as_in_the_file(is_added, is_guarded):
    def attend(q, k, v, seen):
        scores = q @ k.transpose(-1, -2)
        scores = (
            scores + torch.where(seen, 0, -math.inf) if is_added else scores.masked_fill(~seen, -math.inf)
        )
        return 2 * ((layers.guarded(scores.softmax(-1)) if is_guarded else scores.softmax(-1)) @ v)

    operands = attention_operands()
    operands[3][0, :, 1] = False
    forward, feeds = exported(attend, operands), dict(zip("abcd", (x.numpy() for x in operands), strict=True))
    expected = run_model(forward, feeds, library=False)["y"]
    assert np.isnan(expected).any() != is_guarded
    step = pg.export_training_graph(forward, "none", wrt="a")
    assert any(node.op_type == "FusedAttention" for node in step.graph.node)
    for library in (True, False):
        np.testing.assert_allclose(
            run_model(step, feeds | {"y_grad": feeds["a"]}, library)["y"], expected, atol=1e-5
        )


def cross_attention(x, memory):
    q, k = layers.split_heads(x.sin()), layers.split_heads(memory.cos())
    return ((q @ k.transpose(-1, -2)).softmax(-1) @ k).transpose(1, 2).flatten(2) * x


SQUARE, TEXT = {0: "batch", 2: "size", 3: "size"}, {0: "batch", 1: "length"}
KERNEL = normal(4, 4, 1, 1)


def mixed(x):
    return F.conv2d(x, KERNEL.to(x.dtype))


@pytest.mark.parametrize("target", ["custom", "standard"])
@pytest.mark.parametrize(
    ("function", "axes", "traced", "fed"),
    [
        (
            lambda x: mixed(mixed(x).reshape(x.size(0), 4, x.size(3), x.size(2))),
            SQUARE,
            [(2, 4, 6, 6)],
            [(2, 4, 5, 8)],
        ),
        (
            lambda x: x.sin().reshape(x.size(0), 4, x.size(3), x.size(2)).cumsum(3),
            SQUARE,
            [(2, 4, 6, 6)],
            [(2, 4, 5, 8)],
        ),
        (lambda x: x.mean(2).sin().sum(2) * x.mean(3).cos().sum(2), SQUARE, [(2, 4, 6, 6)], [(2, 4, 5, 8)]),
        (lambda x: x * x.transpose(2, 3), SQUARE, [(2, 4, 6, 6)], [(2, 4, 1, 8)]),
        (
            lambda a, b: a.sin().reshape(b.shape) * b.cos(),
            {1: "m", 2: "n"},
            [(2, 3, 3)] * 2,
            [(2, 2, 6), (2, 4, 3)],
        ),
        (lambda a, b: b.sin().view(2, a.size(1), -1) * a[..., None], TEXT, [(2, 4)] * 2, [(2, 2), (2, 6)]),
        (lambda a, b: a.sin().mean(1) * b.cos().mean(1), TEXT, [(2, 3, 8)] * 2, [(2, 3, 8), (2, 7, 8)]),
        (cross_attention, TEXT, [(2, 3, 8)] * 2, [(2, 3, 8), (2, 7, 8)]),
    ],
)
def test_sizes_of_one_name_may_differ(function, axes, traced, fed, target):
    example, inputs = ([normal(*shape, seed=i) for i, shape in enumerate(shapes)] for shapes in (traced, fed))
    check(function, inputs, example, [axes] * len(fed), target=target)


def test_the_inference_model_keeps_its_names(tmp_path):
    net = nn.Sequential(nn.Conv2d(4, 2, 1))
    pg.Trainer(pg.export_training_graph(exported(net, [normal(2, 4, 6, 6)], [SQUARE]), "mse")).save(
        tmp_path / "model.onnx", inference=True
    )
    dims = onnx.load(tmp_path / "model.onnx").graph.input[0].type.tensor_type.shape.dim
    assert [dim.dim_param for dim in dims] == ["batch", "", "size", "size"]


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("shape", [(1, 4, 500, 600), (1, 4, 300_001), (1, 4, 1, 300_001)], ids=str)
@pytest.mark.parametrize("kind", ["mean", "sum", "pool"])
def test_a_large_image_is_summed_exactly(kind, shape, is_open):
    """The gradient of the product with a mean is such a sum too."""
    cells = tuple(range(2, len(shape)))
    convolve, pool = (
        (F.conv1d, F.adaptive_avg_pool1d) if len(cells) == 1 else (F.conv2d, F.adaptive_avg_pool2d)
    )

    def function(x):
        h = convolve(x, KERNEL.view(4, 4, *[1] * len(cells)).to(x.dtype))
        return h * (pool(h, 1) if kind == "pool" else getattr(h, kind)(cells, keepdim=True))

    axes = [{axis: f"size{axis}" for axis in cells if shape[axis] > 1}] if is_open else None
    check(function, [torch.full(shape, 0.7)], axes=axes, tolerance=2e-5)


@pytest.mark.parametrize(
    "after",
    [
        lambda h: h * h.atan().mean((2, 3), keepdim=True),
        lambda h: h * h.log_softmax(1).mean((2, 3), keepdim=True),
        lambda h: h + F.instance_norm(h),
    ],
)
def test_a_large_image_is_summed_exactly_off_the_kernels(after):
    x = torch.full((1, 4, 500, 600), 0.7)
    x[:, :, :100] = -1
    check(lambda x: after(mixed(x)), [x], tolerance=1e-4, libraries=(False,))


@pytest.mark.parametrize(
    ("settings", "scales"),
    [
        ('mode = "cubic"', "1, 1, 0.5, 0.5"),
        ('mode = "cubic"', "1, 1, 1, 0.7"),
        ('mode = "cubic", exclude_outside = 1', "1, 1, 2, 0.5"),
        ('mode = "cubic", antialias = 1', "1, 1, 0.5, 0.5"),
        ('mode = "linear", antialias = 1', "1, 1, 1, 0.5"),
        ('mode = "cubic", axes = [2, 3]', "0.5, 0.5"),
        ('mode = "linear"', "1, 1, 1, 0.5"),
        ('mode = "linear", coordinate_transformation_mode = "half_pixel_symmetric"', "1, 1, 0.7, 1.3"),
        ('mode = "nearest"', "2, 1, 0.5, 1.5"),
    ],
)
@pytest.mark.parametrize("between", ["Relu", "Softmax"])
def test_a_resize_between_convolutions(between, settings, scales):
    forward = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 19]>
        net (float[1, 2, 8, 10] x) => (float[N, 2, H, W] y)
        <float[2, 2, 1, 1] w = {{1, 2, -1, 3}}, float[{scales.count(",") + 1}] scales = {{{scales}}}>
        {{ a = Conv(x, w) b = {between}(a) c = Resize<{settings}>(b, "", scales) y = Conv(c, w) }}
    """)
    feeds = {"x": normal(1, 2, 8, 10).numpy()}
    y = run_model(forward, feeds, library=False)["y"]
    custom, standard = (
        run_model(pg.export_training_graph(forward, "none", train="w", target=target), feeds | {"y_grad": y})
        for target in ("custom", "standard")
    )
    np.testing.assert_allclose(custom["y"], y, atol=1e-4)
    np.testing.assert_allclose(custom["w_grad"], standard["w_grad"], rtol=1e-4)


def logistic_loss(x):
    return F.binary_cross_entropy_with_logits(x, torch.full_like(x, 0.25), reduction="none")


@pytest.mark.parametrize("target", ["custom", "standard"])
@pytest.mark.parametrize(
    ("spelt", "exact"),
    [
        (F.logsigmoid, None),
        (F.softplus, lambda x: -F.logsigmoid(-x)),
        (F.mish, None),
        (logistic_loss, None),
        (lambda x: (1 - x.sigmoid()).log(), lambda x: F.logsigmoid(-x)),
        (lambda x: torch.log1p(-x.sigmoid()), lambda x: F.logsigmoid(-x)),
        (lambda x: torch.log1p(x.exp()), lambda x: -F.logsigmoid(-x)),
        (lambda x: (x.exp() + (x / 2).exp()).log(), lambda x: torch.logaddexp(x, x / 2)),
        (lambda x: (2**x + 2 ** (x / 2)).log(), lambda x: torch.logaddexp2(x, x / 2) * math.log(2)),
        (lambda x: x.softmax(0).log(), lambda x: x.log_softmax(0)),
        (lambda x: (x.sigmoid() + 1e-12).log(), None),
        (lambda x: x.sigmoid().clamp(min=1e-20).sqrt() * 1e4, None),
    ],
)
def test_logarithms_far_from_zero(spelt, exact, target):
    x = torch.tensor([-300, -100, -30, -18, -15, -1, 0, 2, 15, 18, 30, 100, 300.0])
    step = pg.export_training_graph(exported(spelt, [x]), "none", wrt="a", target=target)
    got = run_model(step, {"a": x.numpy(), "y_grad": np.ones(len(x), np.float32)})
    y = (exact or spelt)(wide := x.double().requires_grad_())
    np.testing.assert_allclose(got["y"], y.detach(), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(got["a_grad"], torch.autograd.grad(y.sum(), wide)[0], rtol=1e-4, atol=1e-3)


def test_a_sigmoid_whose_gradient_is_wanted_stays_on_the_path():
    forward = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 19]> g (float[2] x) => (float[2] y) { p = Sigmoid(x) y = Log(p) }'
    )
    x = np.float32([-30, 1])
    got = run_model(pg.export_training_graph(forward, "none", wrt="p"), {"x": x, "y_grad": np.ones_like(x)})
    np.testing.assert_allclose(got["p_grad"], 1 + np.exp(-np.float64(x)), rtol=1e-5)


@pytest.mark.parametrize("spelt", [F.logsigmoid, lambda x: (x.sigmoid() + 1e-12).log()])
def test_export_does_not_hold_an_exact_logarithm_to_the_file(spelt, tmp_path):
    net = nn.Sequential(nn.Linear(4, 64), Function(lambda x: spelt(torch.tanh(x) * 40)))
    pg.Trainer(pg.export_training_graph(exported(net, [x := normal(3, 4)]), "mse")).save(
        tmp_path / "model.onnx", inference=True
    )
    y = run_model(onnx.load(tmp_path / "model.onnx"), {"a": x.numpy()}, library=False)["y"]
    np.testing.assert_allclose(y, net(x).detach(), atol=1e-4)
