"""Finishing an epoch never passes over a sample that it has not taken."""

import json

import numpy as np
import pytest

import onnx_poolgrad as pg
from tests.support.small_nets import net, step_of
from tests.support.training import rows

COUNT = 12
DATA = {"x": np.eye(COUNT), "target": np.zeros((COUNT, COUNT))}
IN_ORDER = list(range(COUNT))


@pytest.fixture(scope="module")
def step():
    kind = f"float[n, {COUNT}]"
    return step_of(
        net(f"({kind} x) => ({kind} y)", "y = Mul(x, w)", w=np.ones(COUNT, np.float32)), "mse", train="w"
    )


def batches(order):
    return [rows(DATA, order[start : start + 2]) for start in range(0, COUNT, 2)]


def broken_off(step, data, **settings):
    trainer = pg.Trainer(step, threads=1, **settings)
    trainer.fit(data, batch_size=2 if isinstance(data, dict) else None, on_step=lambda at: at.batch == 3)
    return trainer.step_graph()


def taken(checkpoint, data):
    """With this net, a sample moves only its own weight."""
    trainer = pg.Trainer(checkpoint, threads=1)
    before = trainer.state()["w"]
    trainer.fit(data)
    return np.flatnonzero(trainer.state()["w"] != before).tolist()


def test_the_same_batches_are_passed_over(step):
    assert taken(broken_off(step, batches(IN_ORDER)), batches(IN_ORDER)) == IN_ORDER[6:]


@pytest.mark.parametrize("schedule", ["constant", "linear"])
@pytest.mark.parametrize("order", [IN_ORDER[::-1], [0, 1, *IN_ORDER[:1:-1]]], ids=["first", "later"])
def test_another_order_starts_the_epoch_again(step, order, schedule):
    assert taken(broken_off(step, batches(IN_ORDER), schedule=schedule), batches(order)) == IN_ORDER


def test_an_iterable_that_goes_on_loses_no_batch(step):
    class Queue:
        left = iter(batches(IN_ORDER))

        def __iter__(self):
            return self.left

    assert taken(broken_off(step, Queue()), Queue()) == IN_ORDER[6:]


def test_other_data_is_taken_whole(step):
    assert taken(broken_off(step, DATA), batches(IN_ORDER)) == IN_ORDER
    assert taken(broken_off(step, batches(IN_ORDER)), DATA) == IN_ORDER
    assert taken(broken_off(step, rows(DATA, slice(10))), DATA) == IN_ORDER


def test_a_checkpoint_that_does_not_record_its_batches_starts_the_epoch_again(step):
    checkpoint = broken_off(step, batches(IN_ORDER))
    (entry,) = (entry for entry in checkpoint.metadata_props if entry.key == "onnx_poolgrad.position")
    entry.value = json.dumps({"seed": 0, "steps": 3, "epochs": 0, "samples": 6, "batch_size": 2})
    assert taken(checkpoint, batches(IN_ORDER)) == IN_ORDER
