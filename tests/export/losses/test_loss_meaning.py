"""Which output, axis, labels and frames a loss judges."""

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import onnx_poolgrad as pg
from onnx_poolgrad.cli import main
from tests.support.heads import W, assert_loss, net, normal
from tests.support.sessions import run_model

pytestmark = pytest.mark.filterwarnings("error::onnx_poolgrad.PoolGradWarning")

SWAP = "Transpose<perm = [0, 2, 1]>"
PLACES = np.array([0, 3, 1, 2, 2])
EYE = np.eye(4)


def entropy(scores, labels, **settings):
    return functional.cross_entropy(scores, torch.tensor(labels), **settings)


def export(forward, loss="cross-entropy", **options):
    return pg.export_training_graph(forward, loss, train="w", **options)


@pytest.mark.parametrize(
    ("ending", "judge"),
    [
        ("y = Tanh(z)", lambda z: z.tanh().mT),
        (f"y = {SWAP}(z)", lambda z: z.mT),
        ("y = LogSoftmax<axis = 1>(z)", lambda z: z),
        (f"p = Softmax<axis = 1>(z) y = {SWAP}(p)", lambda z: z),
        ("y = Conv(z, kernel)", lambda z: z),
        (f"c = Conv(z, kernel) y = {SWAP}(c)", lambda z: z),
        ("y = MatMul(eye, z)", lambda z: z),
        ('y = Einsum<equation = "ntc,kt->nkc">(z, eye)', lambda z: z),
        ("r = Reshape(z, rows) g = Gemm(r, eye) s = Shape(z) y = Reshape(g, s)", lambda z: z.mT),
    ],
)
def test_the_graph_shows_the_class_axis_where_all_sizes_are_equal(ending, judge):
    step = export(net(ending, 3, "n, 4, 3", kernel=EYE[..., None], eye=EYE))
    labels = np.random.default_rng(0).integers(4, size=(4, 4))
    batch = {"x": normal(4, 4, 3), "labels": labels}
    assert_loss(step, batch, lambda z: entropy(judge(z), labels))
    best = judge(torch.tensor(batch["x"] @ W)).argmax(1).numpy()
    assert pg.Trainer(step).evaluate(batch).accuracy == (best == labels).mean()


def test_an_axis_that_the_graph_cannot_show_must_be_named():
    forward, labels = net("y = Reshape(z, grid)", 3, grid=[-1, 2, 2]), np.array([[0, 1], [1, 1]])
    with pytest.raises(pg.PoolGradError, match="--class-axis"):
        export(forward)
    batch = {"x": normal(2, 3), "labels": labels}
    assert_loss(export(forward, class_axis=2), batch, lambda z: entropy(z.view(-1, 2, 2).mT, labels))


@pytest.mark.parametrize(
    ("forward", "options"),
    [
        (net("y = Sigmoid(z)", w=W[:, :1]), {}),
        (net("y = Identity(z)"), {"classes": 1}),
        (net("y = Squeeze(z, last)", 1, w=W[:, :1]), {}),
        *[
            (net("y = Identity(z)", 3, "n, 5, 3", w=W[:, :1]), {"loss": loss})
            for loss in ("cross-entropy", "next-token", "ctc")
        ],
    ],
)
def test_one_class_is_refused(forward, options):
    with pytest.raises(pg.PoolGradError, match="--loss bce"):
        export(forward, **options)


SPOKEN = np.array([[1, 2, 2], [3, 1, -100], [-100] * 3, [2, -100, -100]])
FRAMES = np.array([7, 3, 2, 1])


def ctc(z, frames=FRAMES):
    labels = torch.tensor(SPOKEN)
    scores = z.log_softmax(2).transpose(0, 1)
    return functional.ctc_loss(scores, labels[labels > 0], torch.tensor(frames), (labels > 0).sum(1))


@pytest.mark.parametrize(
    ("ending", "x"),
    [
        ("y = Identity(z)", "n, t, 3"),
        (f"y = {SWAP}(z)", "4, 7, 3"),
        ("t = Transpose<perm = [1, 0, 2]>(z) y = LogSoftmax(t)", "n, 7, 3"),
    ],
)
def test_ctc_leaves_padding_out_in_any_layout(ending, x):
    step, batch = export(net(ending, 3, x), "ctc"), {"x": normal(4, 7, 3), "labels": SPOKEN}
    onnx.checker.check_model(step, full_check=True)
    whole = assert_loss(step, batch, lambda z: ctc(z, [7] * 4))
    loss = assert_loss(step, told := batch | {"logit_lengths": FRAMES}, ctc)
    trainer = pg.Trainer(step, learning_rate=0)
    assert trainer.step(batch) == pytest.approx(whole, rel=1e-5)
    assert trainer.evaluate(told, 3).loss == pytest.approx(loss, rel=1e-5)
    assert trainer.fit(told) == pytest.approx([loss], rel=1e-5)


@pytest.mark.parametrize(
    ("ending", "frames", "complaint"),
    [
        ("y = Identity(z)", [8, 3, 2, 1], "holds 8.* from 0 to 7"),
        ("y = Identity(z)", [7, 3, -1, 1], "holds -1"),
        ("y = Identity(z)", [7, 1, 2, 1], "row 1 .* needs 2 steps.* 'logit_lengths' gives 1"),
        ("y = Identity(z)", [7], "logit_lengths"),
        ("y = Slice(z, first, last, second)", [7, 3, 2, 1], "lengths_exceed_the_frames"),
    ],
)
def test_ctc_refuses_lengths_that_cannot_be_right(ending, frames, complaint):
    trainer = pg.Trainer(export(net(ending, 3, "n, t, 3"), "ctc"))
    with pytest.raises(pg.PoolGradError, match=complaint):
        trainer.step({"x": normal(4, 7, 3), "labels": SPOKEN, "logit_lengths": frames})


def test_the_default_lengths_serve_any_batch_in_the_form_for_webgpu():
    step = export(net("y = Identity(z)", 3, "n, t, 3"), "ctc", engine="webgpu", target="standard")
    assert_loss(step, {"x": normal(4, 7, 3), "labels": SPOKEN}, lambda z: ctc(z, [7] * 4))


@pytest.mark.parametrize("padding", [-100, 0])
def test_the_next_token_loss_is_the_same_for_padding_on_either_side(padding):
    step = export(net("y = Identity(z)", 3, "n, t, 3", inputs=", int64[n, s] attention_mask"), "next-token")
    tokens = np.array([[1, 2, 3, padding, padding]])
    right = {"x": normal(1, 5, 3), "labels": tokens, "attention_mask": np.array([[1, 1, 1, 0, 0]])}
    left = {name: np.roll(array, 2, 1) for name, array in right.items()}
    loss = assert_loss(step, right, lambda z: entropy(z[0, :2], [2, 3]))
    assert_loss(step, left, lambda z: entropy(z[0, 2:4], [2, 3]))
    trainer = pg.Trainer(step)
    assert trainer.evaluate(left).loss == pytest.approx(loss, rel=1e-5)
    with pytest.raises(pg.PoolGradError, match="holds -1"):
        trainer.step(left | {"labels": tokens * 0 - 1})


def classifier(classes, form):
    """As skl2onnx writes one, with its probabilities as maps or as a tensor."""
    are_strings = isinstance(classes[0], str)
    last = (
        "p = Softmax(z)" if len(classes) > 2 else "s = Sigmoid(z) t = Sub(one, s) p = Concat<axis = 1>(t, s)"
    )
    listed = f"classlabels_{'strings' if are_strings else 'int64s'} = {classes}".replace("'", '"')
    model = net(
        f"{last} i = ArgMax<axis = 1>(p) c = ai.onnx.ml.ArrayFeatureExtractor(table, i)"
        " label = Reshape(c, last)"
        + (f" y = ai.onnx.ml.ZipMap<{listed}>(p)" if form == "maps" else " y = Identity(p)"),
        outputs=f"{'string' if are_strings else 'int64'}[n] label, float[n, ?] y",
        table=np.array(classes, object if are_strings else np.int64),
        w=W if len(classes) > 2 else W[:, :1],
    )
    if form == "maps":
        key = onnx.TensorProto.STRING if are_strings else onnx.TensorProto.INT64
        maps = onnx.helper.make_map_type_proto(key, onnx.helper.make_tensor_type_proto(1, None))
        model.graph.output[1].type.CopyFrom(onnx.helper.make_sequence_type_proto(maps))
    return model


@pytest.mark.parametrize("form", ["maps", "tensor"])
@pytest.mark.parametrize("classes", [[1, 2, 3, 4], [2, 0, 3, 1], [-1, 1], ["b", "a", "d", "c"]], ids=str)
def test_a_classifiers_own_labels(classes, form):
    forward, places = classifier(classes, form), PLACES % len(classes)
    data = {"x": normal(5, 3), "labels": np.array(classes)[places]}
    z = torch.tensor(data["x"] @ W)
    loss = entropy(z if len(classes) > 2 else functional.pad(z[:, :1], (1, 0)), places).item()
    trainer = pg.Trainer(export(forward), learning_rate=0)
    scores = trainer.evaluate(data, 2)
    assert scores.accuracy == (run_model(forward, {"x": data["x"]})["label"] == data["labels"]).mean()
    assert [scores.loss, trainer.step(data), *trainer.fit(data)] == pytest.approx([loss] * 3, rel=1e-5)
    with pytest.raises(pg.PoolGradError, match="the model's classes are"):
        trainer.step(data | {"labels": np.full(5, "e" if "a" in classes else 7)})


def test_the_graph_itself_takes_own_labels_with_their_weights():
    weights = [1.0, 2.0, 3.0, 4.0]
    step = export(classifier([1, 2, 3, 4], "maps"), class_weights=weights, ignore_index=0)
    batch = {"x": normal(5, 3), "labels": np.array([1, 4, 0, 3, 1])}
    assert_loss(step, batch, lambda z: entropy(z, [0, 3, -100, 2, 0], weight=torch.tensor(weights).double()))


def test_names_as_labels_from_the_command_line(tmp_path):
    names, x = np.array(["b", "a", "d", "c"]), np.float32([[1, 0, 0], [0, 1, 0], [0, 0, 1], [-1, -1, -1]])
    onnx.save(export(classifier(names.tolist(), "maps")), step := str(tmp_path / "step.onnx"))
    np.savez(data := str(tmp_path / "data.npz"), x=x, labels=names)
    files = [
        "-o",
        str(tmp_path / "trained.onnx"),
        "--inference-output",
        model := str(tmp_path / "model.onnx"),
    ]
    assert main(["train", step, "--data", data, "--epochs", "15", "--lr", "0.3", *files]) == 0
    assert run_model(onnx.load(model), {"x": x})["label"].tolist() == names.tolist()


def test_a_classifier_gets_a_new_last_layer():
    trainer = pg.Trainer(export(classifier([0, 1, 2, 3], "maps"), classes=6), learning_rate=0.3)
    trainer.fit({"x": np.eye(3), "labels": [5, 0, 4]}, 15)
    labels, maps = run_model(trainer.inference_model(), {"x": np.eye(3, dtype="f")}).values()
    assert labels.tolist() == [max(row, key=row.get) for row in maps] == [5, 0, 4]


def test_a_new_last_layer_would_outdate_own_labels():
    with pytest.raises(pg.PoolGradError, match="names the classes 1, 2, 3, 4"):
        export(classifier([1, 2, 3, 4], "tensor"), classes=2)


@pytest.mark.parametrize(
    ("ending", "outputs", "judge"),
    [
        ("h = Tanh(z) y = MatMul(h, eye)", "h y", torch.tanh),
        ("h = Neg(z) logits = MatMul(z, eye)", "z logits", lambda z: z),
        ("p = Softmax(z)", "z p", lambda z: z),
        ("p = Softmax(z)", "p z", lambda z: z),
    ],
)
def test_the_logits_are_found_among_the_outputs(ending, outputs, judge):
    forward = net(ending, outputs=", ".join(f"float[n, 4] {name}" for name in outputs.split()), eye=-EYE)
    sign = -1 if "eye" in ending else 1
    assert_loss(
        export(forward), {"x": normal(5, 3), "labels": PLACES}, lambda z: entropy(sign * judge(z), PLACES)
    )


@pytest.mark.parametrize("ending", ["y = MatMul(z, eye)", "v = MatMul(x, other) y = Softmax(v)"])
def test_a_first_output_that_may_not_be_the_logits_is_refused(ending):
    with pytest.raises(pg.PoolGradError, match="--prediction"):
        export(net(ending, outputs="float[n, 4] z, float[n, 4] y", eye=EYE, other=-W))


@pytest.mark.parametrize("shape", [(2, 1, 4), (2, 5, 4)])
def test_a_target_is_not_broadcast(shape):
    trainer = pg.Trainer(export(net("y = Slice(z, first, last, second)", 3, "n, t, 3"), "mse"))
    with pytest.raises(pg.PoolGradError, match="target_does_not_fit"):
        trainer.step({"x": normal(2, 5, 3), "target": normal(*shape)})


def test_a_loss_that_compares_samples_is_not_scored_on_copies():
    def shares(b, prediction, target):
        return b.ReduceMean(b.Mul(b.Softmax(prediction, axis=0), target))

    # The Softmax keeps the batch size fixed.
    trainer = pg.Trainer(export(net("y = Softmax<axis = 0>(z)", x="4, 3"), shares))
    x, target = normal(6, 3), normal(6, 4)
    expected = (torch.tensor(x[:4] @ W).softmax(0).softmax(0).numpy() * target[:4]).mean()
    with pytest.warns(pg.PoolGradWarning, match="2 samples fill none"):
        assert trainer.evaluate({"x": x, "target": target}).loss == pytest.approx(expected, rel=1e-5)
    with pytest.raises(pg.PoolGradError, match="only whole batches of 4"):
        trainer.evaluate({"x": x[:3], "target": target[:3]})


@pytest.mark.parametrize("wrong", [-1, 255])
def test_bce_refuses_a_target_that_is_no_probability(wrong):
    trainer = pg.Trainer(export(net("y = Identity(z)"), "bce"))
    with pytest.raises(pg.PoolGradError, match=f"holds {wrong}; bce expects"):
        trainer.step({"x": normal(1, 3), "target": [[0, 1, wrong, 1]]})


@pytest.mark.parametrize(
    "option",
    ["loss", "prediction", "loss_weights", "loss_output", "class_weights", "ignore_index", "class_axis"],
)
def test_an_option_of_the_wrong_type_is_refused(option):
    forward = net("y = Identity(z)")
    for value in (
        "equal",
        0.5,
        True,
        b"y",
        dict(enumerate("abcd")),
        {1, 2, 3, 4},
        [[1]],
        np.ones((4, 4)),
        [0] * 4,
    ):
        with pytest.raises(pg.PoolGradError):
            pg.export_training_graph(forward, **{option: value})


@pytest.mark.parametrize("kind", [np.array, torch.tensor, iter])
def test_class_weights_from_any_array(kind):
    step = export(net("y = Identity(z)"), class_weights=kind([1, 2, 3, 4]))
    weights = torch.arange(1.0, 5.0).double()
    assert_loss(step, {"x": normal(5, 3), "labels": PLACES}, lambda z: entropy(z, PLACES, weight=weights))
