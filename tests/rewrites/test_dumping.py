"""ONNX_POOLGRAD_DUMP writes the graph after each pass."""

import onnx
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.errors import FileError, UnsupportedError
from onnx_poolgrad.rewrites.backends.catalogue import STANDARD
from tests.support.corpus import ROOT, Case
from tests.support.graphs import parse

TRAINING = Case("lenet_avg").training
FORWARD = ROOT / "tests" / "stored" / "format-1" / "inference.onnx"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX_POOLGRAD_DUMP", str(tmp_path / "new" / "dump"))
    return tmp_path / "new" / "dump"


def dumped(folder):
    """The models by the names of their passes, in order."""
    paths = sorted(folder.iterdir())
    assert [int(path.name[:4]) for path in paths] == list(range(1, len(paths) + 1))
    return {path.stem[5:]: onnx.load(path) for path in paths}


def operators(model):
    return {node.op_type for node in model.graph.node}


def test_a_rewrite_writes_each_pass_and_gives_the_same_model(folder, monkeypatch):
    result = pg.rewrite(TRAINING, "standard")
    models = dumped(folder)
    assert list(models) == [f"standard-{step.__name__}" for step in (*STANDARD.reading, *STANDARD.passes)]
    assert "AveragePoolGrad" in operators(models["standard-read"]) - operators(models["standard-lower"])
    assert [*models.values()][-1] == result
    monkeypatch.delenv("ONNX_POOLGRAD_DUMP")
    assert pg.rewrite(TRAINING, "standard") == result


def test_an_export_writes_its_own_stages_first_and_gives_the_same_model(folder, monkeypatch):
    result = pg.export_training_graph(FORWARD, optimizer="sgd", check=False)
    models = dumped(folder)
    names = list(models)
    assert names[0] == "export-normalize"
    assert names.index("export-loss") < names.index("export-gradients") < names.index("custom-fuse_layers")
    for name, has_gradients in (("export-loss", False), ("export-gradients", True)):
        assert any(y.name.endswith("_grad") for y in models[name].graph.output) == has_gradients
    assert operators(models["custom-finish"]) == operators(result)
    monkeypatch.delenv("ONNX_POOLGRAD_DUMP")
    assert pg.export_training_graph(FORWARD, optimizer="sgd", check=False) == result


def test_a_second_run_replaces_nothing(folder):
    pg.rewrite(TRAINING, "standard")
    first = {path: path.read_bytes() for path in folder.iterdir()}
    pg.rewrite(TRAINING, "standard")
    assert dumped(folder) and len(list(folder.iterdir())) == 2 * len(first)
    assert all(path.read_bytes() == data for path, data in first.items())


def test_the_passes_before_a_refusal_are_there(folder):
    model = parse("g (float[2] x) => (float[2] y) { y = other.Unknown(x) }", domains=("other",))
    with pytest.raises(UnsupportedError, match="Unknown"):
        pg.rewrite(model)
    assert "custom-lower" in dumped(folder) and "custom-finish" not in dumped(folder)


def test_a_file_in_the_folders_place_is_refused(folder):
    folder.parent.write_text("")
    with pytest.raises(FileError, match="dump"):
        pg.rewrite(TRAINING)
