"""Losses on sequences, several losses at once, and those that the user brings."""

import contextlib

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import onnx_poolgrad as pg
from onnx_poolgrad.cli import main
from tests.support.corpus import TOLERANCE
from tests.support.graphs import parse
from tests.support.heads import normal
from tests.support.sessions import run_model
from tests.support.training import (
    assert_gradients_match,
    classifier,
    forward_of,
    labelled,
    names,
    rows,
    segmenter,
    torch_loss,
)

pytestmark = pytest.mark.filterwarnings("error::onnx_poolgrad.PoolGradWarning")

RANDOM = np.random.default_rng(0)
W, V = RANDOM.normal(size=(2, 3, 5)).astype(np.float32)


def net(signature, body, opset=17):
    model = parse(f"g {signature} {{ {body} }}", opset, domains=())
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(a, n) for n, a in (("w", W), ("v", V)) if n + ")" in body
    )
    return model


def sequence_net(opset=17):
    return net("(float[n, t, 3] x) => (float[n, t, 5] y)", "y = MatMul(x, w)", opset)


def two_heads():
    return net("(float[n, 3] x) => (float[n, 5] a, float[n, 5] b)", "a = MatMul(x, w) b = MatMul(x, v)")


def assert_matches(step, batch, judge, batch_size=2):
    """`judge` takes the batch and the weights as tensors. Scores must not depend on the batch size."""
    weights = {"w": torch.tensor(W, requires_grad=True), "v": torch.tensor(V, requires_grad=True)}
    (loss := judge(**{name: torch.tensor(array) for name, array in batch.items()}, **weights)).backward()
    results = run_model(step, batch)
    np.testing.assert_allclose(results.pop("loss"), loss.item(), rtol=TOLERANCE)
    assert results.keys() == {f"{name}_grad" for name, weight in weights.items() if weight.grad is not None}
    for name, gradient in results.items():
        np.testing.assert_allclose(gradient, weights[name[0]].grad, rtol=1e-4, atol=1e-5)
    trainer = pg.Trainer(step)
    np.testing.assert_allclose(trainer.evaluate(batch, batch_size).loss, loss.item(), rtol=TOLERANCE)
    shipped = trainer.inference_model()
    assert names(shipped.graph.input) == ["x"]
    assert {node.op_type for node in shipped.graph.node} == {"MatMul"}
    return trainer


@pytest.mark.parametrize("per_pixel", [False, True])
@pytest.mark.parametrize("weights", [None, [0.01, 0.0, 3.0, 1.0]])
def test_label_smoothing(per_pixel, weights):
    model, batch = segmenter() if per_pixel else classifier(), labelled(9, per_pixel=per_pixel)
    batch["labels"].flat[::4] = -100
    step = pg.export_training_graph(forward_of(model), class_weights=weights, label_smoothing=0.2)
    loss = torch_loss(model, batch, weight=weights and torch.tensor(weights), label_smoothing=0.2)
    assert_gradients_match(run_model(step, batch), model, loss)
    scores = pg.Trainer(step).evaluate(batch, 4)
    is_right = model(torch.tensor(batch["input"])).argmax(1).numpy() == batch["labels"]
    assert scores.loss == pytest.approx(loss.item(), rel=TOLERANCE)
    assert scores.accuracy == is_right[batch["labels"] >= 0].mean()


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_next_token(smoothing):
    labels = np.array([[0, 1, 2, 3], [4, 4, -100, -100], [-100, -100, 1, 0]])
    step = pg.export_training_graph(sequence_net(), "next-token", label_smoothing=smoothing)
    batch = {"x": normal(3, 4, 3), "labels": labels}
    trainer = assert_matches(
        step,
        batch,
        lambda x, labels, w, v: functional.cross_entropy(
            (x @ w)[:, :-1].mT, labels[:, 1:], label_smoothing=smoothing
        ),
    )
    is_right = (batch["x"] @ W).argmax(2)[:, :-1] == labels[:, 1:]
    assert trainer.evaluate(batch).accuracy == is_right.sum() / 6
    with pytest.raises(pg.PoolGradError, match="holds 5; the graph expects labels from 0 to 4"):
        trainer.step(batch | {"labels": labels + 1 - (labels < 0)})
    with pytest.raises(pg.PoolGradError, match="labels_do_not_fit"):
        trainer.step(batch | {"labels": labels[:, :3]})


def test_a_batch_with_no_next_token_is_passed_over():
    data = {"x": normal(2, 2, 3), "labels": np.array([[1, -100], [0, 3]])}
    (loss,) = pg.Trainer(pg.export_training_graph(sequence_net(), "next-token")).fit(data, batch_size=1)
    expected = functional.cross_entropy(torch.tensor(data["x"][1, 0] @ W), torch.tensor(3))
    assert loss == pytest.approx(expected.item(), rel=TOLERANCE)


def pytorch_ctc(x, labels, w, v):
    lengths = torch.full([len(x)], x.shape[1]), (labels > 0).sum(1)
    return functional.ctc_loss((x @ w).log_softmax(2).transpose(0, 1), labels[labels > 0], *lengths)


@pytest.mark.parametrize(("opset", "target"), [(16, "standard"), (17, "custom"), (21, "standard")])
def test_ctc(opset, target):
    step = pg.export_training_graph(sequence_net(opset), "ctc", target=target, opset=opset)
    onnx.checker.check_model(step, full_check=True)
    # Repeats, no labels at all, padding in the middle, and a row that only just fits into 7 steps.
    labels = np.array([[1, 2, 2, 4], [3, -100, -100, -100], [-100] * 4, [2, -100, 2, 1], [4, 4, 4, 4]])
    for time in (7, 60):
        assert_matches(step, {"x": normal(5, time, 3), "labels": labels}, pytorch_ctc)
    assert_matches(step, {"x": normal(1, 1, 3), "labels": np.array([[2]])}, pytorch_ctc)
    assert run_model(step, {"x": normal(5, 6, 3), "labels": labels})["loss"] == np.inf


@pytest.mark.parametrize(
    ("labels", "complaint"),
    [
        ([1, 0, 0], "0 is the blank"),
        ([1, 5, 2], "from 1 to 4"),
        ([1, 1, 2], "needs 4 steps of time.* gives 3"),
    ],
)
def test_ctc_names_labels_that_cannot_be_right(labels, complaint):
    trainer = pg.Trainer(pg.export_training_graph(sequence_net(), "ctc"))
    with pytest.raises(pg.PoolGradError, match=complaint):
        trainer.step({"x": normal(1, 3, 3), "labels": [labels]})


@pytest.mark.parametrize("named", [None, ["a", "b"]])
def test_two_heads(named):
    shares = [1.0, 0.5, 2.0, 0.1, 1.0]
    step = pg.export_training_graph(
        two_heads(), ["cross-entropy", "huber"], prediction=named, loss_weights=[0.3, 2], class_weights=shares
    )
    assert_matches(
        step,
        {"x": normal(5, 3), "a_labels": np.array([-100, -100, 3, 1, 4]), "b_target": normal(5, 5)},
        lambda x, a_labels, b_target, w, v: (
            0.3 * functional.cross_entropy(x @ w, a_labels, torch.tensor(shares))
            + 2 * functional.huber_loss(x @ v, b_target)
        ),
    )


def test_a_head_without_labels_adds_nothing():
    step = pg.export_training_graph(two_heads(), ["cross-entropy"] * 2)
    batch = {"x": normal(3, 3), "a_labels": np.full(3, -100), "b_labels": np.arange(3)}
    trainer = assert_matches(
        step,
        batch,
        lambda x, a_labels, b_labels, w, v: functional.cross_entropy(x @ v, b_labels) + 0 * w.sum(),
    )
    assert np.isfinite(trainer.step(batch))


def dice(b, logits, target):
    p = b.Sigmoid(logits)
    return b.Sub(1, b.Div(b.Mul(b.ReduceSum(b.Mul(p, target)), 2), b.ReduceSum(b.Add(p, target))))


def test_a_function_beside_a_named_loss_on_one_prediction():
    def judge(x, a_target, w, v):
        p = (x @ w).sigmoid()
        return (
            functional.binary_cross_entropy(p, a_target) + 1 - 2 * (p * a_target).sum() / (p + a_target).sum()
        )

    step = pg.export_training_graph(two_heads(), ["bce", dice], prediction=["a", "a"])
    assert_matches(step, {"x": normal(5, 3), "a_target": np.float32(normal(5, 5) > 0)}, judge)


def contrastive(b, prediction, target):
    own = b.Range(0, b.size(prediction, 0), 1)
    return b.SoftmaxCrossEntropyLoss(b.MatMul(prediction, b.Transpose(target, perm=[1, 0])), own)


def distances(b, prediction, target):
    return b.ReduceMean(b.Abs(b.Sub(b.Unsqueeze(prediction, [1]), target)))


def shares(b, prediction, target):
    return b.ReduceMean(b.Mul(b.Softmax(prediction, axis=0), target))


@pytest.mark.parametrize("size", ["n", 4])
@pytest.mark.parametrize(
    ("function", "judge"),
    [
        (contrastive, lambda y, target: functional.cross_entropy(y @ target.T, torch.arange(4))),
        (distances, lambda y, target: (y[:, None] - target).abs().mean()),
        (shares, lambda y, target: (y.softmax(0) * target).mean()),
    ],
)
def test_a_function_that_compares_samples_is_right_for_one_batch_and_says_so(function, judge, size):
    step = pg.export_training_graph(
        net(f"(float[{size}, 3] x) => (float[{size}, 5] y)", "y = MatMul(x, w)"), function
    )
    batch = {"x": normal(4, 3), "target": normal(4, 5)}
    trainer = assert_matches(step, batch, lambda x, target, w, v: judge(x @ w, target), batch_size=4)
    with pytest.warns(pg.PoolGradWarning, match="does not show how its loss combines samples"):
        trainer.evaluate({"x": normal(8, 3), "target": normal(8, 5)}, 4)


@pytest.mark.parametrize(("start", "step"), [(0, 1), (1, 1), (0, 2)])
def test_only_a_slice_that_picks_samples_is_warned_of(start, step):
    def picked(b, prediction, target):
        return b.ReduceMean(b.Slice(b.Mul(prediction, target), [start], [2**62], [0], [step]))

    trainer = pg.Trainer(pg.export_training_graph(two_heads(), picked, prediction="a"))
    with contextlib.nullcontext() if (start, step) == (0, 1) else pytest.warns(pg.PoolGradWarning):
        trainer.evaluate({"x": normal(8, 3), "target": normal(8, 5)}, 4)


PADDED = np.array([[1, 2, 3], [4, 1, -100], [2, 2, -100], [3, -100, -100], [1, 4, 2]])
HEADS = {"x": normal(5, 3), "a_labels": np.arange(5)}


def accumulated(step, batch, parts):
    trainer = pg.Trainer(step, "sgd", learning_rate=1, accumulate=len(parts))
    for part in parts:
        trainer.step(rows(batch, part))
    return trainer.state()


@pytest.mark.parametrize(
    ("forward", "loss", "batch"),
    [
        (sequence_net, "next-token", {"x": normal(5, 3, 3), "labels": PADDED}),
        (sequence_net, "ctc", {"x": normal(5, 4, 3), "labels": PADDED}),
        (two_heads, ["cross-entropy", "huber"], HEADS | {"b_target": normal(5, 5)}),
        (two_heads, ["cross-entropy"] * 2, HEADS | {"a_labels": np.full(5, -100), "b_labels": PADDED[:, 2]}),
    ],
)
def test_uneven_parts_add_up_to_the_whole_batch(forward, loss, batch):
    step = pg.export_training_graph(forward(), loss)
    whole, parted = accumulated(step, batch, [slice(5)]), accumulated(step, batch, [slice(2), slice(2, 5)])
    for name in whole:
        np.testing.assert_allclose(parted[name], whole[name], atol=1e-5)


def with_own_loss(outputs="float[n, 5] y, float loss"):
    body = "y = MatMul(x, w) loss = SoftmaxCrossEntropyLoss<ignore_index = 9>(y, truth)"
    return net(f"(float[n, 3] x, int64[n] truth) => ({outputs})", body)


@pytest.mark.parametrize(
    ("outputs", "named"),
    [("float[n, 5] y, float loss", None), ("float loss, float[n, 5] y", None), ("float loss", "y")],
)
def test_the_models_own_loss(outputs, named):
    step = pg.export_training_graph(with_own_loss(outputs), loss_output="loss", prediction=named)
    batch = {"x": normal(5, 3), "truth": np.array([0, 9, 3, 1, 4])}
    trainer = assert_matches(
        step, batch, lambda x, truth, w, v: functional.cross_entropy(x @ w, truth, ignore_index=9)
    )
    assert names(trainer.inference_model().graph.output) == ["y"]
    np.testing.assert_allclose(trainer.predict({"x": batch["x"]})["y"], batch["x"] @ W, rtol=1e-5)


def test_a_model_that_gives_only_its_loss_has_no_inference_model():
    with pytest.warns(pg.PoolGradWarning, match="gives only its loss"):
        trainer = pg.Trainer(pg.export_training_graph(with_own_loss("float loss"), loss_output="loss"))
    assert np.isfinite(trainer.step({"x": normal(2, 3), "truth": [0, 1]}))
    with pytest.raises(pg.PoolGradError, match="--prediction"):
        trainer.inference_model()


def test_a_new_head_under_the_models_own_loss():
    trainer = pg.Trainer(pg.export_training_graph(with_own_loss(), loss_output="loss", classes=8))
    assert np.isfinite(trainer.step({"x": normal(2, 3), "truth": [7, 1]}))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"loss": []}, "at least one"),
        ({"loss": ["mse", "none"]}, "cannot hold none"),
        ({"loss": ["mse", 3]}, "unknown loss 3"),
        ({"loss": ["mse"] * 3}, "a --prediction for each loss"),
        ({"loss": ["mse", "l1"], "prediction": "a"}, "there are 2 and 1"),
        ({"loss": ["mse", "l1"], "loss_weights": [1]}, "needs one weight"),
        ({"loss": ["mse", "l1"], "loss_weights": [1, np.nan]}, "finite numbers"),
        ({"loss": "mse", "loss_output": "a"}, "cannot go with --loss"),
        ({"loss_output": "a"}, r"shape \[\?, 5\], but a loss is a scalar"),
        ({"loss_output": "c"}, "no float tensor"),
        ({"label_smoothing": 1.5}, "from 0 to 1"),
        ({"loss": "mse", "label_smoothing": 0.1}, "label smoothing needs cross-entropy"),
        ({"loss": "ctc", "prediction": "a"}, r"\[batch, time, classes\]"),
        ({"loss": torch.nn.MSELoss(), "prediction": "a"}, "MSELoss failed on"),
        ({"loss": lambda b, y, t: 0.5, "prediction": "a"}, "is a float"),
        ({"loss": lambda b, y, t: b.Sub(y, t), "prediction": "a"}, "a loss is a scalar"),
        ({"loss": lambda b, y, t: b.ReduceSum(b.Round(y)), "prediction": "a"}, "passes no gradient"),
    ],
)
def test_wrong_options_are_refused(options, complaint):
    with pytest.raises(pg.PoolGradError, match=complaint):
        pg.export_training_graph(two_heads(), **options)


def test_from_the_command_line(tmp_path):
    onnx.save(two_heads(), tmp_path / "net.onnx")
    flags = "--loss l1 --prediction b --loss-weights 2 --loss cross-entropy --prediction a --loss-weights 3"
    paths = [str(tmp_path / "net.onnx"), "-o", str(tmp_path / "step.onnx")]
    assert main(["export", *paths, *flags.split(), "--label-smoothing", "0.1"]) == 0
    assert_matches(
        onnx.load(tmp_path / "step.onnx"),
        {"x": normal(3, 3), "a_labels": np.arange(3), "b_target": normal(3, 5)},
        lambda x, a_labels, b_target, w, v: (
            2 * functional.l1_loss(x @ v, b_target)
            + 3 * functional.cross_entropy(x @ w, a_labels, label_smoothing=0.1)
        ),
    )
