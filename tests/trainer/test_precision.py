"""Who decides the precision, and what it leaves alone."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx_poolgrad as pg
from onnx_poolgrad.cli import main
from onnx_poolgrad.errors import UsageError
from onnx_poolgrad.format.precision import PRECISION_KEY
from tests.support.sessions import run_model
from tests.support.training import IMAGE, assert_same_bits, classifier, forward_of, labelled

DATA = labelled(16)


@pytest.fixture(scope="module")
def forward():
    return forward_of(classifier(nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3, padding=1)))


def export(forward, **options):
    return pg.export_training_graph(forward, optimizer="adamw", **options)


def is_mixed(step):
    noted = {entry.key: entry.value for entry in step.metadata_props}.get(PRECISION_KEY) == "mixed"
    products = [node for node in step.graph.node if node.op_type.startswith(("Convolution", "MatrixProduct"))]
    assert {any(item.s == b"mixed" for item in node.attribute) for node in products} <= {noted}
    return noted


def trained(step, **options):
    trainer = pg.Trainer(step, **options)
    trainer.fit(DATA, epochs=2, batch_size=8)
    return trainer


@pytest.mark.parametrize(("exported", "wanted"), [("float32", "mixed"), ("mixed", "float32")])
def test_a_trainer_trains_as_if_the_graph_were_exported_in_its_precision(forward, exported, wanted):
    changed = trained(export(forward, precision=exported), precision=wanted)
    assert is_mixed(changed.step_graph()) == (wanted == "mixed")
    assert_same_bits(changed.state(), trained(export(forward, precision=wanted)).state())


def test_export_does_not_take_the_rounding_of_products_for_a_fault(monkeypatch):
    """Each narrow norm of this net magnifies it."""
    monkeypatch.setenv("ONNX_POOLGRAD_INT16", "always")
    torch.manual_seed(0)
    layers = [layer for _ in range(30) for layer in (nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU())]
    assert is_mixed(export(forward_of(classifier(*layers)), precision="mixed"))


def test_float32_is_the_default(forward):
    assert not is_mixed(pg.Trainer(export(forward)).step_graph())


def test_a_saved_graph_resumes_in_its_precision(forward):
    whole = trained(pg.export_training_graph(forward), precision="mixed")
    resumed = trained(whole.step_graph())
    whole.fit(DATA, epochs=2, batch_size=8)
    assert is_mixed(resumed.step_graph())
    assert_same_bits(resumed.state(), whole.state())


def test_inference_is_in_float32(forward):
    mixed, plain = trained(export(forward, precision="mixed")), pg.Trainer(export(forward))
    plain.load_state(mixed.state())
    assert_same_bits(mixed.predict(DATA), plain.predict(DATA))
    assert mixed.evaluate(DATA, 8) == plain.evaluate(DATA, 8)
    assert mixed.inference_model() == plain.inference_model()


def test_a_graph_of_format_1_becomes_mixed():
    stored = Path(__file__).parents[1] / "stored/format-1/trained.onnx"
    assert is_mixed(pg.Trainer(stored, precision="mixed").step_graph())


def test_another_target_computes_a_mixed_graph_in_float32(forward):
    mixed, plain = (pg.rewrite(export(forward, precision=name), "standard") for name in ("mixed", "float32"))
    assert not is_mixed(mixed)
    got, expected = (run_model(step, DATA, library=False) for step in (mixed, plain))
    for name in expected:
        np.testing.assert_allclose(got[name], expected[name], rtol=1e-4, atol=1e-6)


def test_another_target_says_that_it_has_no_mixed_precision(forward):
    with pytest.warns(pg.PoolGradWarning, match="the standard target has no mixed precision"):
        assert not is_mixed(export(forward, target="standard", precision="mixed"))


def test_a_module_notes_its_precision():
    forward = pg.torch.export_module(classifier(), torch.zeros(2, *IMAGE), precision="mixed")
    assert is_mixed(export(forward))
    assert not is_mixed(export(forward, precision="float32"))


@pytest.mark.parametrize("command", ["export", "train"])
def test_the_flag(forward, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    onnx.save(forward, "forward.onnx")
    np.savez("data.npz", **DATA)
    for line in ("export forward.onnx -o step.onnx", "train step.onnx --data data.npz -o trained.onnx"):
        assert main(line.split() + ["--precision", "mixed"] * line.startswith(command)) == 0
    assert is_mixed(onnx.load("trained.onnx"))


@pytest.mark.parametrize("bad", ["bfloat16", "", 16, ["mixed"]], ids=repr)
def test_an_unknown_precision_is_refused(forward, bad):
    for call in (pg.Trainer, export, lambda _, **given: pg.torch.export_module(nn.ReLU(), (), **given)):
        with pytest.raises(UsageError, match=r"unknown precision .*; choose one of float32, mixed"):
            call(forward, precision=bad)
