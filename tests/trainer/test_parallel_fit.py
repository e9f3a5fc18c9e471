"""Averages, balanced classes, patience and pairs on two real MPI ranks, against one process."""

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from tests.support.mpi import run_on_two_ranks
from tests.support.training import classifier, forward_of, labelled, segmenter

SCRIPT = """
trainer = pg.Trainer("step.onnx", communicator=world, ema=0.5)
trainer.fit("data.npz", 9, 4, held_out="held_out.npz", patience=2)
scores = [[each.loss, each.mean_iou] for each in trainer.held_out_scores]
pairs = pg.Trainer("pairs.onnx", communicator=world)
try:
    pairs.fit("pairs.npz")
except pg.PoolGradError as fault:
    assert "cannot be split" in str(fault)
    np.savez(f"{world.rank}.npz", scores=scores, pairs=pairs.evaluate("pairs.npz", 2).loss, **trainer.state())
"""


def test_two_ranks_give_what_one_process_does(tmp_path):
    data, held_out = labelled(7, per_pixel=True), labelled(5, seed=1, per_pixel=True)
    held_out["labels"] = 3 - held_out["labels"]  # So its loss soon rises.
    pairs = {"input": data["input"][:5], "paired_input": held_out["input"]}
    step = pg.export_training_graph(
        forward_of(segmenter()), optimizer="sgd", learning_rate=0.5, class_weights="balanced"
    )
    contrastive = pg.export_training_graph(forward_of(classifier()), "contrastive")
    for name, arrays in (("data", data), ("held_out", held_out), ("pairs", pairs)):
        np.savez(tmp_path / f"{name}.npz", **arrays)
    onnx.save(step, tmp_path / "step.onnx")
    onnx.save(contrastive, tmp_path / "pairs.onnx")
    run_on_two_ranks(tmp_path, SCRIPT)

    trainer = pg.Trainer(step, ema=0.5)
    assert len(trainer.fit(data, 9, 4, held_out, patience=2)) < 9
    scores = [[each.loss, each.mean_iou] for each in trainer.held_out_scores]
    for rank in (0, 1):
        found = np.load(tmp_path / f"{rank}.npz")
        assert found["pairs"] == pytest.approx(pg.Trainer(contrastive).evaluate(pairs).loss, rel=1e-5)
        for name, expected in (trainer.state() | {"scores": scores}).items():
            np.testing.assert_allclose(found[name], expected, rtol=1e-4, atol=1e-6, err_msg=name)
