"""The losses' own inputs, against Python. Run by `.ci/slow javascript-package`."""

import numpy as np
import pytest

import onnx_poolgrad as pg
from tests.javascript.hosts import JavaScriptError
from tests.javascript.support import OPEN
from tests.support.heads import net, normal

pytestmark = pytest.mark.slow

SPOKEN = {"x": normal(3, 5, 3), "labels": np.array([[1, 2], [3, -100], [2, 2]])}
ROWS = {"x": normal(3, 3)}


def reader(inputs=""):
    return net("y = Softmax(z)", 3, "n, t, 3", inputs=inputs)


def classifier(classes):
    are_strings = isinstance(classes[0], str)
    return net(
        "y = Softmax(z) i = ArgMax<axis = 1, keepdims = 0>(y) label = Gather(table, i)",
        outputs=f"float[n, 4] y, {'string' if are_strings else 'int64'}[n] label",
        table=np.array(classes, object if are_strings else np.int64),
    )


CASES = {
    "lengths": (reader(), "ctc", SPOKEN | {"logit_lengths": np.array([5, 2, 3])}),
    "mask": (
        reader(", int64[n, t] attention_mask"),
        "next-token",
        {"x": SPOKEN["x"], "labels": np.ones((3, 5), int), "attention_mask": np.triu(np.ones((3, 5), int))},
    ),
    "numbers": (classifier([4, 3, 2, 1]), "cross-entropy", ROWS | {"labels": np.array([4, 1, 2])}),
    "names": (classifier(list("badc")), "cross-entropy", ROWS | {"labels": list("abc")}),
    "bce": (net("y = Sigmoid(z)"), "bce", ROWS | {"target": np.eye(3, 4)}),
}


@pytest.mark.parametrize("engine", ["onnxruntime", "webgpu"])
@pytest.mark.parametrize("case", CASES)
def test_losses_and_scores_are_pythons(node, exported, case, engine):
    forward, loss, data = CASES[case]
    path = exported(forward, loss=loss, engine=engine)
    code = "return [await trainer.fit(data, { epochs: 2, batchSize: 2 }), await trainer.evaluate(data)]"
    losses, scores = node.run(OPEN + code, path=path, data=data)
    python = pg.Trainer(path)
    assert losses == pytest.approx(python.fit(data, 2, 2), 1e-5)
    expected = python.evaluate(data)
    assert scores == {"loss": pytest.approx(expected.loss, 1e-5), "accuracy": expected.accuracy}


@pytest.mark.parametrize(
    ("case", "wrong", "cause"),
    [
        ("lengths", {"logit_lengths": [6, 2, 3]}, "holds 6.* from 0 to 5"),
        ("lengths", {"logit_lengths": [5, 2, 2]}, "row 2 .* needs 3 steps"),
        ("mask", {"labels": -np.ones((3, 5))}, "holds -1"),
        ("numbers", {"labels": [0, 1, 2]}, "classes are 4, 3, 2, 1"),
        ("names", {"labels": list("abe")}, "the model's classes are"),
        ("bce", {"target": np.eye(3, 4) * 255}, "holds 255; bce expects"),
    ],
)
def test_inputs_that_cannot_be_right_are_named(node, exported, case, wrong, cause):
    forward, loss, data = CASES[case]
    with pytest.raises(JavaScriptError, match=cause):
        node.run(OPEN + "await trainer.step(data)", path=exported(forward, loss=loss), data=data | wrong)
