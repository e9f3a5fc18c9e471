"""onnxruntime-training's forward and gradient nodes in pairs, rewritten and evaluated, against PyTorch."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import onnx_poolgrad as pg
from onnx_poolgrad.checking import check_model
from onnx_poolgrad.rewrites.read.blockers import NEVER_CONVERTED
from tests.support.corpus import ROOT
from tests.support.graphs import parse
from tests.support.sessions import run_model

LABELS = torch.tensor([[0, 3, 1], [2, 2, 0]])
STORED = """int64[2,3] labels = {0,3,1,2,2,0}, int64[3] rows = {0,2,5}, int64[2,2,1] places = {2,2,0,1},
    float[1] step = {0.25}, float[1] zero = {3}, int64 ignored = {2}, int64[2] picks = {2,1}"""


def sparse_loss(x, u):
    return (
        F.cross_entropy(x.flatten(0, 1), LABELS.flatten(), reduction="none") @ u.detach().flatten()
    ) / u.sum().item()


def recurrent(kind, direction="forward", linear=0):
    """The gates are written out, as PyTorch's own layers order them otherwise and lack one kind of GRU."""
    count, gates = 1 + (direction == "bidirectional"), 4 if kind == "LSTM" else 3
    shapes = {"x": (4, 2, 3), "w": (count, 5 * gates, 3), "r": (count, 5 * gates, 5)}
    shapes |= {"b": (count, 10 * gates), "h": (count, 2, 5)}
    given = f'hidden_size=5, direction="{direction}"' + f", linear_before_reset={linear}" * (kind == "GRU")
    if kind == "LSTM":
        body = f"""y, last, cell, cells, gates = @LSTMTraining <{given}> (x, w, r, b, "", h, h)
            dx, dw, dr, db, dh1, dh2 = @LSTMGrad <{given}> (x, w, r, "", h, h, y, cells, gates, dy, h, h)
            dh = Add(dh1, dh2)"""
    else:
        body = f"""y, last, gates = @GRUTraining <{given}> (x, w, r, b, "", h)
            dx, dw, dr, db, dh = @GRUGrad <{given}> (x, w, r, b, "", h, y, gates, dy, h)"""

    def one_way(x, w, r, b, first):
        h, c, (outer, inner), steps = first, first, b.chunk(2), []
        for row in x:
            given, recalled = row @ w.T + outer, h @ r.T + inner
            if kind == "LSTM":
                i, o, f, g = (given + recalled).chunk(4, 1)
                c = f.sigmoid() * c + i.sigmoid() * g.tanh()
                h = o.sigmoid() * c.tanh()
            else:
                z, reset = (given + recalled)[:, :10].sigmoid().chunk(2, 1)
                memory = reset * recalled[:, 10:] if linear else (reset * h) @ r[10:].T + inner[10:]
                h = torch.lerp((given[:, 10:] + memory).tanh(), h, z)
            steps.append(h)
        # The last states get H as their gradient, and add nothing to Y's value.
        return torch.stack(steps), ((h + c if kind == "LSTM" else h) * first.detach()).sum()

    def function(x, *weights):
        flips = [[0] if index or direction == "reverse" else [] for index in range(count)]
        runs = [one_way(x.flip(flip), *(w[index] for w in weights)) for index, flip in enumerate(flips)]
        y = torch.stack([steps.flip(flip) for (steps, _), flip in zip(runs, flips, strict=True)], 1)
        return y, sum(rest for _, rest in runs)

    return shapes, body, function


X = (2, 3, 4)
CASES = {
    "RMS norm": (
        {"x": X, "s": (3, 4)},
        """y, inverse = SimplifiedLayerNormalization <axis=1, epsilon=0.1> (x, s)
        dx, ds = @SimplifiedLayerNormalizationGrad <axis=1> (dy, x, s, inverse)""",
        lambda x, s: F.rms_norm(x, (3, 4), s, 0.1),
    ),
    "invertible norm": (
        {"x": X, "s": (4,), "b": (4,)},
        """y, mean, inverse = LayerNormalization(x, s, b)
        dx, ds, db = @InvertibleLayerNormalizationGrad <axis=-1> (dy, y, s, b, inverse)""",
        lambda x, s, b: F.layer_norm(x, (4,), s, b),
    ),
    "GatherND": (
        {"x": X},
        """y = GatherND <batch_dims=1> (x, places)
        shape = Shape(x)
        dx = @GatherNDGrad <batch_dims=1> (shape, places, dy)""",
        lambda x: torch.stack([x[0, [2, 2]], x[1, [0, 1]]]),
    ),
    "fake quantisation": (
        {"x": X},
        """y, mask = @FakeQuant <quant_min=0, quant_max=7> (x, step, zero)
        dx = @FakeQuantGrad(dy, mask)""",
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.25, 3, 0, 7),
    ),
    "scaled sum": (
        {"x": X, "z": X},
        """y = @ScaledSum <scale_0=0.5, scale_1=3.0> (x, z)
        dx, dz = @BatchScale <scale_0=0.5, scale_1=3.0> (dy)""",
        lambda x, z: 0.5 * x + 3 * z,
    ),
    "unpadding": (
        {"x": X},
        """y, sizes = @FlattenAndUnpad(x, rows)
        dx = @PadAndUnflatten(dy, rows, sizes)""",
        lambda x: x.flatten(0, 1)[[0, 2, 5]],
    ),
    "shrunken gather": ({"x": X}, "y = @ShrunkenGather <axis=1> (x, picks)", lambda x: x[:, [2, 1]]),
    "triangle": ({"x": X}, "y = @Trilu <upper=0> (x)", torch.tril),
    "norm of all": (
        {"x": X, "z": (3,)},
        "y = @ReduceAllL2(x, z)",
        lambda x, z: torch.hypot(x.norm(), z.norm()),
    ),
    "likelihood": (
        {"x": (2, 4, 3)},
        'y = @NegativeLogLikelihoodLossInternal <reduction="mean"> (x, labels, "", ignored)',
        lambda x: F.nll_loss(x, LABELS, ignore_index=2),
    ),
    "soft labels": (
        {"x": X, "u": X},
        """y, log_prob = @SoftmaxCrossEntropy <reduction="mean"> (x, u)
        dx = @SoftmaxCrossEntropyGrad <reduction="mean"> (dy, log_prob, u)""",
        lambda x, u: F.cross_entropy(x.flatten(0, 1), u.flatten(0, 1)),
    ),
    "sparse labels": (
        {"x": X, "u": (2, 3)},
        """y, log_prob = SparseSoftmaxCrossEntropy(x, labels, u)
        dx = SparseSoftmaxCrossEntropyGrad(dy, log_prob, labels, u)""",
        sparse_loss,
    ),
    "LSTM": recurrent("LSTM"),
    "LSTM both ways": recurrent("LSTM", "bidirectional"),
    "GRU backwards": recurrent("GRU", "reverse"),
    "GRU as PyTorch's": recurrent("GRU", linear=1),
    "Deeploy's layers": (
        {"x": X, "s": (4,), "b": (4,)},
        """normal = LayerNormalization <epsilon=0.1> (x, s, b)
        y = Gelu(normal)
        inner = GeluGrad <description="backward"> (dy, normal)
        dx = @LayerNormalizationGrad <epsilon=0.1, description="backward"> (inner, x, s, b)""",
        lambda x, s, b: F.gelu(F.layer_norm(x, (4,), s, b, 0.1)),
    ),
}


def model_for(feeds, outputs, body):
    declared = ", ".join(f"float{list(array.shape) or ''} {name}" for name, array in feeds.items())
    model = parse(f"g ({declared}) => () <{STORED}> {{ {body.replace('@', 'com.microsoft.')} }}")
    for name in outputs:
        model.graph.output.add(name=name)
    return model


@pytest.mark.parametrize("target", ["custom", "standard"])
@pytest.mark.parametrize("name", CASES)
def test_the_results_are_pytorchs(name, target):
    shapes, body, function = CASES[name]
    torch.manual_seed(0)
    inputs = {name: torch.randn(shape, requires_grad=True) for name, shape in shapes.items()}
    y, rest = result if isinstance(result := function(*inputs.values()), tuple) else (result, 0)
    ((y * (dy := torch.randn(y.shape))).sum() + rest).backward()
    expected = {"y": y} | {
        f"d{name}": x.grad for name, x in inputs.items() if re.search(rf"\bd{name}\b", body)
    }
    feeds = {name: x.detach().numpy() for name, x in (inputs | {"dy": dy}).items()}
    model = model_for(feeds, expected, body)

    rewritten = pg.rewrite(model, target)
    assert target == "custom" or {node.domain for node in rewritten.graph.node} == {""}
    runs = [run_model(rewritten, feeds).values()]
    if "Deeploy" not in name:
        runs.append(pg.reference.evaluator(model).run(None, feeds))
    for results in runs:
        for got, (output, want) in zip(results, expected.items(), strict=True):
            np.testing.assert_allclose(got, want.detach().numpy(), 1e-4, 1e-4, err_msg=output, strict=True)
    assert target == "standard" or all(item.is_match for item in check_model(model, feeds))


def test_deeploys_step_moves_by_the_mean_losss_gradient():
    model = parse("""step (float[3,2] x, int64[3] labels) => (float[2,2] moved)
    <float[2,2] w = {1, 0, 2, -1}> {
        logits = MatMul(x, w)
        log_prob = SoftmaxCrossEntropyLoss <reduction="mean"> (logits, labels)
        d = com.microsoft.SoftmaxCrossEntropyLossGrad <description="backward"> (log_prob, labels)
        lifted = Unsqueeze <axes=0> (x)
        each = Gemm <transA=1, description="backward"> (lifted, d)
        dw = Squeeze <axes=[0]> (each)
        moved = SGD <lr=0.5> (w, dw)
    }""")
    x, labels = torch.tensor([[1.0, 2], [0, -1], [3, 1]]), torch.tensor([1, 0, 1])
    w = torch.tensor([[1.0, 0], [2, -1]], requires_grad=True)
    F.cross_entropy(x @ w, labels).backward()
    (moved,) = pg.create_session(model).run(None, {"x": x.numpy(), "labels": labels.numpy()})
    np.testing.assert_allclose(moved, (w - 0.5 * w.grad).detach(), atol=1e-6)


def test_deeploys_gelu_gradient_gets_its_bias_back():
    x, bias = torch.tensor([-1.0, 0.5], requires_grad=True), torch.tensor([2.0, -1])
    F.gelu(x + bias).backward(bias)
    feeds = {"x": x.detach().numpy(), "bias": bias.numpy()}
    model = model_for(feeds, ["y", "dx"], "biased = Add(x, bias) y = Gelu(biased) dx = GeluGrad(bias, x)")
    with pytest.warns(pg.PoolGradWarning, match="without the bias"):
        np.testing.assert_allclose(run_model(pg.rewrite(model), feeds)["dx"], x.grad, atol=1e-5)


def test_one_error_gives_each_reason():
    body = """a = @PythonOp(x) b = @Send(x) c = @LambOptimizer(x)
        d = @GRUGrad(x, x, x, "", "", "", x, x, x)"""
    reasons = "(?s)GRUGrad.*forward node.*LambOptimizer.*ORTTrainer.*PythonOp.*Python.*Send.*other processes"
    with pytest.raises(pg.PoolGradError, match=reasons):
        pg.rewrite(model_for({"x": np.zeros((1, 1, 1))}, "abcd", body))


def test_the_manual_lists_all_that_is_never_converted():
    manual = (ROOT / "docs" / "converting.md").read_text(encoding="utf-8")
    assert [name for names in NEVER_CONVERTED.values() for name in names if name not in manual] == []
