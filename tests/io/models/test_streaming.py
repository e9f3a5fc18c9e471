"""Weights in the model's own file pass through one at a time. protobuf is the judge."""

import tracemalloc

import numpy as np
import onnx
import pytest

from onnx_poolgrad.errors import PoolGradError
from onnx_poolgrad.io.models import data_files_of, load_model, save_model, to_proto
from tests.support.graphs import parse

SIZE = 2**18


@pytest.fixture
def model():
    model = parse("g (float[1] x) => (float[1] y) <float[1] small = {2}> { y = Mul(x, small) }", domains=())
    random = np.random.default_rng(0)
    for index, dtype in enumerate([np.float32, np.float16, np.int64] * 4):
        array = random.integers(100, size=(SIZE + index, 1)).astype(dtype)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, f"w{index}"))
    model.graph.initializer[2].doc_string = "comes after the data"
    onnx.helper.set_model_props(model, {"comes": "after the graph"})
    return model


def test_a_file_is_rewritten_byte_for_byte_in_little_memory(model, tmp_path):
    onnx.save(model, tmp_path / "in.onnx")
    tracemalloc.start()
    save_model(load_model(tmp_path / "in.onnx"), tmp_path / "out.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (tmp_path / "out.onnx").read_bytes() == to_proto(load_model(model)).SerializeToString()
    assert onnx.load(tmp_path / "out.onnx").graph.initializer == model.graph.initializer
    assert peak < model.ByteSize() / 3
    assert not data_files_of(tmp_path / "in.onnx")


def test_a_model_may_replace_the_file_that_it_streams_from(model, tmp_path):
    onnx.save(model, path := tmp_path / "model.onnx")
    loaded = load_model(path)
    save_model(loaded, path)
    assert to_proto(loaded).graph.initializer == onnx.load(path).graph.initializer == model.graph.initializer


def test_a_proto_is_left_alone(model):
    before, loaded = model.SerializeToString(), load_model(model)
    loaded.graph.initializers["w0"].name = "other"
    to_proto(loaded)
    assert model.SerializeToString() == before


def test_damage_is_named(model, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString()[: -SIZE // 2])
    with pytest.raises(PoolGradError, match="truncated or damaged"):
        load_model(path)
    model.graph.initializer[3].dims[0] += 1
    onnx.save(model, path)
    for source in (model, path):
        with pytest.raises(PoolGradError, match="'w2' is damaged"):
            load_model(source)
