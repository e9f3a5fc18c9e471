"""A net's own last Softmax or Sigmoid is not applied again by the loss."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import onnx_poolgrad as pg
from tests.support.heads import W, assert_loss, net, normal
from tests.support.sessions import run_model
from tests.support.training import stored

pytestmark = pytest.mark.filterwarnings("error::onnx_poolgrad.PoolGradWarning")

LABELS = np.array([0, 3, 1, 2, 2])
TARGET = np.eye(4, dtype=np.float32)[LABELS]
# So large that a probability rounds to 0 or 1.
X = normal(5, 3) * np.float32([[1], [1], [100], [100], [10]])

SUM = "s = ReduceSum(e, last)"
SHIFT = "m = ReduceMax(z, last) d = Sub(z, m) e = Exp(d)"
SOFTMAXES = {
    "op": "y = Softmax(z)",
    "log op": "y = LogSoftmax(z)",
    "exp of log": "l = LogSoftmax(z) y = Exp(l)",
    "log with epsilon": "p = Softmax(z) q = Add(p, eps) y = Log(q)",
    "plain": f"e = Exp(z) {SUM} y = Div(e, s)",
    "exp twice": f"e = Exp(z) {SUM} f = Exp(z) y = Div(f, s)",
    "shifted": f"{SHIFT} {SUM} y = Div(e, s)",
    "reciprocal": f"{SHIFT} {SUM} r = Reciprocal(s) y = Mul(r, e)",
    "one over the sum, as traced": f"{SHIFT} {SUM} r = Reciprocal(s) t = Mul(r, one) y = Mul(e, t)",
    "unsqueezed": "e = Exp(z) s = ReduceSum<keepdims = 0>(e, last) u = Unsqueeze(s, last) y = Div(e, u)",
    "1-norm": "e = Exp(z) a = Abs(e) p = Pow(a, one) s = ReduceSum(p, last) r = Pow(s, one) c = Clip(r, eps) "
    "h = Shape(e) t = Expand(c, h) y = Div(e, t)",
    "log-sum-exp": "s = ReduceLogSumExp(z, last) l = Sub(z, s) y = Exp(l)",
    "log, shifted back": f"{SHIFT} {SUM} l = Log(s) t = Add(m, l) y = Sub(z, t)",
    "renormalised": f"e = Softmax(z) {SUM} p = Div(e, s) y = Clip(p, eps, nearly)",
    "cast": "p = Softmax(z) h = Cast<to = 10>(p) c = Cast<to = 1>(h) y = Identity(c)",
    "views": "u = Unsqueeze(z, last) p = Softmax<axis = 1>(u) "
    "t = Transpose<perm = [0, 2, 1]>(p) y = Flatten(t)",
    "reshaped": "u = Unsqueeze(z, second) p = Softmax(u) y = Reshape(p, rows)",
}
SIGMOIDS = {
    "op": "y = Sigmoid(z)",
    "quotient": "n = Neg(z) e = Exp(n) s = Add(one, e) y = Div(one, s)",
    "reciprocal": "n = Mul(z, minus) e = Exp(n) s = Add(e, one) r = Reciprocal(s) y = Mul(r, one)",
    "odds": "e = Exp(z) s = Add(e, one) y = Div(e, s)",
    "tanh": "h = Mul(z, half) t = Tanh(h) s = Add(t, one) y = Mul(half, s)",
    "complement": "n = Neg(z) p = Sigmoid(n) y = Sub(one, p)",
    "clipped": "p = Sigmoid(z) l = Max(p, eps) y = Min(l, nearly)",
    "log, by softplus": "n = Neg(z) s = Softplus(n) y = Neg(s)",
    "log, as a difference": "s = Softplus(z) y = Sub(z, s)",
    "exp of log": "n = Mul(z, minus) s = Softplus(n) l = Neg(s) y = Exp(l)",
    "joined": "a, b = Split<axis = 1, num_outputs = 2>(z) p = Sigmoid(a) y = Concat<axis = 1>(p, b)",
}
TWO_CLASSES = "s = Sigmoid(z) t = Sub(one, s) y = Concat<axis = 1>(t, s)"


def entropy(scores, labels=LABELS):
    return functional.cross_entropy(scores, torch.tensor(labels))


def binary(logits, target=TARGET):
    return functional.binary_cross_entropy_with_logits(logits, torch.tensor(target).double())


def export(forward, loss="cross-entropy", **options):
    return pg.export_training_graph(forward, loss, train="w", **options)


@pytest.mark.parametrize("ending", [*SOFTMAXES.values(), SIGMOIDS["op"]], ids=[*SOFTMAXES, "sigmoid"])
def test_cross_entropy_takes_the_logits(ending):
    assert_loss(export(net(ending)), {"x": X, "labels": LABELS}, entropy)


@pytest.mark.parametrize("ending", SIGMOIDS)
def test_bce_takes_the_logits(ending):
    assert_loss(export(net(SIGMOIDS[ending]), "bce"), {"x": X, "target": TARGET}, binary)


@pytest.mark.parametrize("ending", ["op", "log op", "log, shifted back"])
def test_bce_judges_each_probability_of_a_softmax(ending):
    def judge(z):
        others = z[:, None].masked_fill(torch.eye(4, dtype=torch.bool), -torch.inf).logsumexp(2)
        return binary(z - others)

    assert_loss(export(net(SOFTMAXES[ending]), "bce"), {"x": X, "target": TARGET}, judge)


def test_bce_on_one_column_of_a_softmax():
    step = export(net("p = Softmax(z) y = Gather<axis = 1>(p, index)", rank=1), "bce")
    batch = {"x": X, "target": TARGET[:, 1]}
    assert_loss(step, batch, lambda z: binary(z[:, 1] - z[:, [0, 2, 3]].logsumexp(1), TARGET[:, 1]))


def test_two_classes_from_one_sigmoid():
    forward, labels = net(TWO_CLASSES, w=W[:, :1]), LABELS % 2
    one_hot = np.eye(2, dtype=np.float32)[labels]
    for loss, answer in (("cross-entropy", {"labels": labels}), ("bce", {"target": one_hot})):
        assert_loss(export(forward, loss), {"x": X} | answer, lambda z: binary(z, one_hot[:, 1:]), W[:, :1])


@pytest.mark.parametrize(
    ("ending", "judge"),
    [
        ("p = Softmax(z) y = ReduceMean<keepdims = 0>(p, second)", lambda z: z.softmax(2).mean(1).log()),
        ("p = Softmax(z) y = Gather<axis = 1>(p, index)", lambda z: z[:, 1]),
        (
            "a = Gather<axis = 1>(z, index) b = Neg(a) p = Softmax(a) q = Softmax(b) s = Add(p, q) "
            "y = Mul(s, half)",
            lambda z: (z[:, 1].softmax(1) + (-z[:, 1]).softmax(1)).log(),
        ),
    ],
)
def test_cross_entropy_of_pooled_probabilities(ending, judge):
    batch = {"x": normal(5, 2, 3), "labels": LABELS}
    assert_loss(export(net(ending, x="n, 2, 3")), batch, lambda z: entropy(judge(z)))


def test_bce_of_pooled_probabilities():
    step = export(net("p = Sigmoid(z) y = ReduceMean<keepdims = 0>(p, second)", x="n, 2, 3"), "bce")
    batch = {"x": normal(5, 2, 3), "target": TARGET}
    assert_loss(step, batch, lambda z: binary(z.sigmoid().mean(1).logit()))


@pytest.mark.parametrize(
    ("ending", "judge"),
    [
        ("p = Sigmoid(z) y = Mul(z, p)", functional.silu),
        ("p = Sigmoid(z) y = Mul(p, thirty)", lambda z: 30 * z.sigmoid()),
        ("p = Softmax(z) y = Add(p, z)", lambda z: z.softmax(1) + z),
        (f"e = Exp(z) {SUM} y = Div(z, s)", lambda z: z / z.exp().sum(1, keepdim=True)),
        ("e = Exp(z) s = Add(e, half) y = Div(one, s)", lambda z: 1 / (z.exp() + 0.5)),
    ],
)
def test_other_endings_are_logits(ending, judge):
    assert_loss(export(net(ending)), {"x": normal(5, 3), "labels": LABELS}, lambda z: entropy(judge(z)))


def test_other_losses_and_the_inference_model_keep_the_squashing():
    forward, x = net(SOFTMAXES["shifted"]), normal(5, 3)
    batch = {"x": x, "target": TARGET}
    assert_loss(
        export(forward, "mse"), batch, lambda z: (z.softmax(1) - torch.tensor(TARGET)).square().mean()
    )
    shipped = pg.Trainer(export(forward)).inference_model()
    np.testing.assert_allclose(run_model(shipped, {"x": x})["y"], torch.tensor(x @ W).softmax(1), rtol=1e-5)


def test_an_old_softmax_flattens_its_input():
    step = export(net("u = Unsqueeze<axes = [2, 3]>(z) y = Softmax(u)", rank=4, opset=9))
    assert_loss(step, {"x": X, "labels": LABELS.reshape(5, 1, 1)}, entropy)


def test_losses_on_sequences_take_the_logits():
    forward, labels = net("y = Softmax(z)", 3, "n, t, 3"), np.array([[1, 2, 3], [3, 1, 2]])
    batch = {"x": normal(2, 3, 3) * 30, "labels": labels}
    assert_loss(export(forward, "next-token"), batch, lambda z: entropy(z[:, :-1].mT, labels[:, 1:]))
    assert_loss(
        export(forward, "ctc"),
        batch,
        lambda z: functional.ctc_loss(z.log_softmax(2).transpose(0, 1), torch.tensor(labels), [3, 3], [3, 3]),
    )


@pytest.mark.parametrize(
    "ending",
    [SOFTMAXES[name] for name in ("shifted", "reshaped", "log with epsilon")] + [SIGMOIDS["quotient"]],
)
def test_a_new_last_layer_goes_in_front_of_the_squashing(ending):
    step = export(net(ending), classes=6)
    weight, x = stored(step)["w"], normal(5, 3)
    assert_loss(step, {"x": x, "labels": LABELS + 2}, lambda z: entropy(z, LABELS + 2), weight)
    expected = run_model(net(ending, w=weight, rows=[-1, 6]), {"x": x})["y"]
    np.testing.assert_allclose(pg.Trainer(step).predict({"x": x})["y"], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("ending", "options", "complaint"),
    [
        ("p = Softmax(z) y = Concat<axis = 1>(p, p)", {}, "joins a softmax to other scores"),
        ("y = Softmax<axis = 0>(z)", {}, "--class-axis"),
        ("y = Softmax<axis = 0>(z)", {"class_axis": 1}, "softmax over axis 0"),
        ("p = Softmax(z) y = Mul(p, thirty)", {"loss": "bce"}, "may exceed 1"),
        ("s = ReduceSum(z, last) y = Softmax(s)", {"loss": "bce"}, "softmax over one class"),
    ],
)
def test_a_squashing_that_does_not_suit_the_loss_is_refused(ending, options, complaint):
    with pytest.raises(pg.PoolGradError, match=complaint):
        export(net(ending), **options)


def branching(one, other):
    return net(
        "s = ReduceSum<keepdims = 0>(x) c = Greater(s, half) y = If(c) <"
        f"then_branch = t () => (float[n, 4] a) {{ a = {one}(z) }}, "
        f"else_branch = e () => (float[n, 4] b) {{ m = Neg(z) b = {other}(m) }}>"
    )


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Sigmoid"])
def test_both_branches_of_an_if_squash(op, sign):
    x, step = sign * np.abs(normal(5, 3)), branching(op, op)
    if op == "Sigmoid":
        assert_loss(export(step, "bce"), {"x": x, "target": TARGET}, lambda z: binary(sign * z))
    else:
        assert_loss(export(step), {"x": x, "labels": LABELS}, lambda z: entropy(sign * z))


@pytest.mark.parametrize("other", ["Identity", "Sigmoid", "LogSoftmax"])
def test_branches_that_squash_differently_are_refused(other):
    with pytest.raises(pg.UnsupportedError, match="without its last softmax"):
        export(branching("Softmax", other))


@pytest.mark.parametrize(
    "loop",
    [
        "y = Scan(z) <num_scan_inputs = 1, body = b (float[4] row) => (float[4] p) { p = Softmax(row) }>",
        'h = Shape<end = 1>(z) k = Squeeze(h) y = Loop(k, "") <body = b (int64 i, bool c) => '
        "(bool d, float[4] p) { d = Identity(c) row = Gather(z, i) p = Softmax(row) }>",
    ],
    ids=["Scan", "Loop"],
)
def test_a_loop_squashes_each_row(loop):
    assert_loss(export(net(loop)), {"x": normal(5, 3), "labels": LABELS}, entropy)
