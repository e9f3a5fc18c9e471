import numpy as np
import pytest
import torch
from sklearn.utils.class_weight import compute_class_weight
from torch.nn import functional

import onnx_poolgrad as pg
from tests.support.heads import W, assert_loss, net, normal
from tests.support.training import assert_same_bits, rows

WEIGHTS = [0.5, 1, 30, 0]
LABELS = np.array([0, 0, 0, 0, 1, 1, 2, 3, -100, 0, 3])
PLAIN = "y = Identity(z)"


def logits(x):
    return torch.tensor(x @ W, dtype=torch.float64)


@pytest.mark.parametrize(
    ("ending", "x", "turned"),
    [
        (PLAIN, (5, 3), False),
        ("y = Sigmoid(z)", (5, 3), False),
        (PLAIN, (5, 4, 3), False),
        ("y = Transpose<perm = [0, 3, 1, 2]>(z)", (5, 4, 4, 3), True),
    ],
)
def test_positive_weights_follow_the_axis_of_classes(ending, x, turned):
    forward = net(ending, len(x), ", ".join(["n", *map(str, x[1:])]))
    step = pg.export_training_graph(forward, "bce", class_weights=WEIGHTS)
    target = np.random.default_rng(0).random((*x[:-1], 4), np.float32)
    batch = {"x": 20 * normal(*x), "target": np.moveaxis(target, -1, 1).copy() if turned else target}
    wanted, weights = torch.tensor(target).double(), torch.tensor(WEIGHTS).double()
    assert_loss(
        step,
        batch,
        lambda z: functional.binary_cross_entropy_with_logits(z, wanted, None, pos_weight=weights),
    )


def test_a_wrong_number_of_positive_weights_is_refused():
    with pytest.raises(pg.PoolGradError, match="2 class weights were given for 4 classes"):
        pg.export_training_graph(net(PLAIN), "bce", class_weights=[1, 2])


@pytest.mark.parametrize("is_stream", [False, True])
def test_balanced_classes_are_scikit_learns(is_stream, tmp_path):
    data = {"x": normal(len(LABELS), 3), "labels": LABELS}
    weights = compute_class_weight("balanced", classes=np.arange(4), y=LABELS[LABELS >= 0])
    w = torch.tensor(W, dtype=torch.float64, requires_grad=True)
    loss = functional.cross_entropy(
        torch.tensor(data["x"]).double() @ w, torch.tensor(LABELS), torch.tensor(weights)
    )
    loss.backward()

    step = pg.export_training_graph(net(PLAIN), optimizer="sgd", learning_rate=1, class_weights="balanced")
    trainer = pg.Trainer(step, accumulate=2)
    with pytest.raises(pg.PoolGradError, match="not yet counted"):
        trainer.step(data)
    trainer.evaluate(data)
    given = ([rows(data, slice(4)), rows(data, slice(4, None))], 1) if is_stream else (data, 1, 6)
    trainer.fit(given[0], 0)
    assert trainer.evaluate(data, 3).loss == pytest.approx(loss.item(), rel=1e-5)
    trainer.fit(*given)
    np.testing.assert_allclose(trainer.state()["w"], W - w.grad.numpy(), atol=1e-5)

    trainer.save_state(tmp_path / "state")
    (loaded := pg.Trainer(step)).load_state(tmp_path / "state")
    for each in (reopened := pg.Trainer(trainer.step_graph()), loaded, trainer):
        each.step(data), each.step(data)
    assert_same_bits(loaded.state(), trainer.state())
    assert_same_bits(reopened.state(), trainer.state())


def test_balanced_bce_weighs_yes_as_much_as_no():
    target = np.float32(np.arange(8)[:, None] < [1, 4, 6, 0])
    data = {"x": normal(8, 3), "target": target}
    trainer = pg.Trainer(pg.export_training_graph(net(PLAIN), "bce", class_weights="balanced"))
    expected = functional.binary_cross_entropy_with_logits(
        logits(data["x"]), torch.tensor(target).double(), pos_weight=torch.tensor([7, 1, 1 / 3, 1])
    )
    assert trainer.fit(data, 1, 8) == pytest.approx([expected.item()], rel=1e-5)
    with pytest.raises(pg.PoolGradError, match="only once"):
        trainer.fit(iter([data]))
