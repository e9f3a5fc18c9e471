import numpy as np
import pytest
from sklearn.metrics import jaccard_score

import onnx_poolgrad as pg
from tests.support.heads import W, net, normal

X = normal(5, 4, 6, 3)
FIRST = "y = Transpose<perm = [0, 3, 1, 2]>(z)"


@pytest.mark.parametrize("ending", [FIRST, "y = Softmax(z)"])
def test_the_mean_iou_is_scikit_learns(ending):
    weight = np.float32(W * [1, 1, 1, 0] - [0, 0, 0, 9])  # The last class is never there.
    trainer = pg.Trainer(pg.export_training_graph(net(ending, 4, "n, 4, 6, 3", w=weight), ignore_index=255))
    x, labels = np.abs(X), np.random.default_rng(0).choice([0, 1, 2, 255], X.shape[:3])
    chosen = (x @ weight).argmax(3)
    expected = jaccard_score(labels[labels < 255], chosen[labels < 255], average="macro")
    assert trainer.evaluate({"x": x, "labels": labels}, 2).mean_iou == pytest.approx(expected)


@pytest.mark.parametrize(("channels", "options"), [(1, {}), (4, {}), (1, {"class_weights": [2]})])
def test_so_is_that_of_bce(channels, options):
    forward = net(FIRST, 4, "n, 4, 6, 3", w=W[:, :channels])
    trainer, wanted = (
        pg.Trainer(pg.export_training_graph(forward, "bce", **options)),
        normal(5, 4, 6, channels) > 0,
    )
    pair = (mask.reshape(-1, channels).squeeze() for mask in (wanted, X @ W[:, :channels] > 0))
    scores = trainer.evaluate({"x": X, "target": np.moveaxis(wanted, 3, 1)}, 2)
    assert scores.mean_iou == pytest.approx(jaccard_score(*pair, average="macro"))


def test_labels_that_are_no_masks_have_none():
    trainer = pg.Trainer(pg.export_training_graph(net("y = Identity(z)", 3, "n, t, 3")))
    assert trainer.evaluate({"x": X[0], "labels": np.zeros((4, 6))}).mean_iou is None


@pytest.mark.parametrize("ending", ["y = Identity(z)", "y = Sigmoid(z)"])
def test_bce_on_one_output_has_an_accuracy(ending):
    x, wanted = X.reshape(-1, 3), normal(120, 1) > 0
    trainer = pg.Trainer(pg.export_training_graph(net(ending, 2, "n, 3", w=W[:, :1]), "bce"))
    assert trainer.evaluate({"x": x, "target": wanted}, 7).accuracy == np.mean((x @ W[:, :1] > 0) == wanted)
