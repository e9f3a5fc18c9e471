"""Ordinary files that must just work. The ones to refuse are in tests/cli/test_bad_input.py."""

import random
import sys

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import onnx_poolgrad as pg
from onnx_poolgrad.io.models import load_model, to_proto
from onnx_poolgrad.io.models.limits import DEEPEST_CALLS, DEEPEST_NESTING
from tests.support.corpus import Case
from tests.support.model_files import call_chain, nested_ifs, save_external, weighted_model
from tests.support.sessions import run_model

FEEDS = {"x": np.zeros((1, 1, 8, 8), np.float32)}


def unnamed_nodes(model):
    for node in model.graph.node:
        node.name = ""


def repeated_node_names(model):
    for node in model.graph.node:
        node.name = "same"


def spelt_out_domain(model):
    for item in (*model.graph.node, *model.opset_import):
        item.domain = "ai.onnx"


def constant_node(model):
    model.graph.node.append(helper.make_node("Constant", [], ["weight"], value=model.graph.initializer.pop()))


def sparse_weight(indices):
    values = numpy_helper.from_array(np.ones(16, np.float32), "weight")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(indices), [1, 1, 4, 4])


def sparse_initializer(model):
    model.graph.initializer.pop()
    model.graph.sparse_initializer.append(sparse_weight(np.arange(16)))


def sparse_constant(model):
    model.graph.initializer.pop()
    weight = sparse_weight(np.argwhere(np.ones((1, 1, 4, 4))))
    model.graph.node.append(helper.make_node("Constant", [], ["weight"], sparse_value=weight))


def oldest_versions(model):
    model.ir_version, model.opset_import[0].version = 3, 7
    model.graph.input.append(helper.make_tensor_value_info("weight", onnx.TensorProto.FLOAT, [1, 1, 4, 4]))


def newest_versions(model):
    model.ir_version, model.opset_import[0].version = onnx.IR_VERSION + 1, onnx.defs.onnx_opset_version()


def latin1_description(model):
    model.graph.node[0].doc_string = "Ren?e"
    model.ParseFromString(model.SerializeToString().replace(b"Ren?e", b"Ren\xe9e"))


@pytest.mark.parametrize(
    "change",
    [
        unnamed_nodes,
        repeated_node_names,
        spelt_out_domain,
        constant_node,
        sparse_initializer,
        sparse_constant,
        oldest_versions,
        newest_versions,
        latin1_description,
    ],
)
def test_ordinary_files(change, tmp_path):
    model, path = weighted_model(size=4), tmp_path / "mein Mödell 模型.ONNX"
    change(model)
    path.write_bytes(serialized := model.SerializeToString())
    for source in (path, model):
        np.testing.assert_array_equal(run_model(pg.rewrite(source), FEEDS)["dx"], np.full((1, 1, 8, 8), 0.25))
    assert model.SerializeToString() == serialized


@pytest.mark.parametrize("dtype", [ir.DataType.BFLOAT16, ir.DataType.INT4, ir.DataType.BOOL])
def test_external_tensors_of_any_type(dtype, tmp_path):
    array = (np.arange(5001) % 7).astype(dtype.numpy())
    model = weighted_model()
    model.graph.initializer.append(numpy_helper.from_array(array, "other"))
    loaded = load_model(save_external(model, tmp_path / "model.onnx"))
    np.testing.assert_array_equal(loaded.graph.initializers["other"].const_value.numpy(), array)
    np.testing.assert_array_equal(numpy_helper.to_array(to_proto(loaded).graph.initializer[1]), array)


def test_a_model_may_hold_the_signature_of_another_format(tmp_path):
    model = weighted_model()
    model.producer_name = "ORTModule"
    assert model.SerializeToString()[4:8] == b"ORTM"
    onnx.save(model, tmp_path / "model.onnx")
    assert load_model(tmp_path / "model.onnx").producer_name == "ORTModule"


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
def test_a_download_cache_may_link_both_files(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    save_external(weighted_model(3), blobs / "a")
    (snapshot / "model.onnx").symlink_to(blobs / "a")
    (snapshot / "weights.bin").symlink_to((blobs / "weights.bin").rename(blobs / "b"))
    assert load_model(snapshot / "model.onnx").graph.initializers["weight"].const_value.numpy().min() == 3


@pytest.mark.parametrize(
    "model", [nested_ifs(DEEPEST_NESTING), call_chain(DEEPEST_CALLS)], ids=["If", "calls"]
)
@pytest.mark.parametrize("target", ["custom", "standard"])
def test_nesting_up_to_the_limits(model, target, tmp_path):
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    rewritten = pg.rewrite(tmp_path / "model.onnx", target)
    results = run_model(rewritten, FEEDS | {"yes": np.array(True), "dy": np.ones((1, 1, 4, 4), np.float32)})
    np.testing.assert_array_equal(results["dx"], np.full((1, 1, 8, 8), 0.25))


def test_damaged_files_give_only_our_errors(tmp_path):
    original, path, chance = Case("avg_rect").training.read_bytes(), tmp_path / "model.onnx", random.Random(0)
    refused = 0
    for _ in range(200):
        data = bytearray(original)
        data[chance.randrange(len(data))] = chance.randrange(256)
        path.write_bytes(data)
        try:
            to_proto(load_model(path))
        except pg.PoolGradError:
            refused += 1
    assert 0 < refused < 200


def test_a_model_that_onnxruntime_saved_after_our_library_was_loaded(tmp_path):
    onnxruntime.SessionOptions().register_custom_ops_library(pg.get_library_path())
    net = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        g (float[N, 2] x) => (float[N, 2] y) <float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }""")
    batch = {"x": np.float32([[1, 0]]), "target": np.float32([[0, 0]])}
    pg.Trainer(pg.export_training_graph(net, "mse")).step(batch)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path := tmp_path / "optimised.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    onnxruntime.InferenceSession(net.SerializeToString(), options)
    assert "onnx_poolgrad" in {entry.domain for entry in onnx.load(path).opset_import}
    assert pg.Trainer(pg.export_training_graph(path, "mse")).step(batch) == 2.5
