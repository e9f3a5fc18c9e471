import numpy as np
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.rewrites.checkpoint import read_checkpoint
from tests.support.corpus import Case
from tests.support.sessions import run_model


@pytest.mark.parametrize("name", ["lenet_avg", "resnet_bn"])
def test_stored_weights_give_the_truth_and_can_be_overridden(name):
    case = Case(name)
    model = pg.rewrite(case.training, checkpoint=case.folder / "checkpoint")
    data = {name: case.inputs[name] for name in ("input", "labels")}
    case.assert_matches(run_model(model, data))

    zeros = {name: np.zeros_like(case.inputs[name]) for name in case.gradients}
    loss = next(iter(run_model(model, data | zeros).values()))
    assert loss == pytest.approx(np.log(4))


def test_trained_and_frozen_weights_are_told_apart():
    case = Case("resnet_bn")
    checkpoint = read_checkpoint(case.folder / "checkpoint")
    assert (checkpoint.trained.keys(), checkpoint.frozen.keys()) == (
        case.gradients.keys(),
        case.updated.keys(),
    )


def test_a_checkpoint_of_another_model_is_refused():
    with pytest.raises(pg.PoolGradError, match="belongs to another model: the model has no input 'm"):
        pg.rewrite(Case("lenet_avg").training, checkpoint=Case("resnet_bn").folder / "checkpoint")


def test_every_truncation_is_refused_or_read_whole(tmp_path):
    case = Case("lenet_avg")
    data, path = (case.folder / "checkpoint").read_bytes(), tmp_path / "checkpoint"
    refused = 0
    for length in range(0, len(data), 7):
        path.write_bytes(data[:length])
        try:
            weights = read_checkpoint(path).trained
        except pg.PoolGradError:
            refused += 1
        else:
            assert all(np.array_equal(weights[name].numpy(), case.inputs[name]) for name in case.gradients)
    assert refused > len(data) // 7 - 5
