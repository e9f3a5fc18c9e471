"""The files that the package reads and writes. Run by `.ci/slow javascript-package`."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnx_poolgrad as pg
from tests.javascript.hosts import JavaScriptError
from tests.support.training import classifier, forward_of, labelled, stored

pytestmark = pytest.mark.slow

DATA = {"x": np.float32([[1, 2], [3, -1], [0.5, 4]]), "target": np.float32([[1, 0], [0, 1], [2, 2]])}


def linear_step(dtype, **options):
    """Its weight has the type, and it computes in float32."""
    forward = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        net (float[n, 2] x) => (float[n, 2] y) { wide = Cast <to = 1> (w)  y = MatMul (x, wide) }""")
    forward.graph.initializer.append(numpy_helper.from_array(np.array([[0.1, -2], [3.3, 1]], dtype), "w"))
    return pg.export_training_graph(forward, "mse", "sgd", learning_rate=0.03, target="standard", **options)


def in_typed_fields(model):
    for tensor in model.graph.initializer:
        array = numpy_helper.to_array(tensor)
        tensor.CopyFrom(helper.make_tensor(tensor.name, tensor.data_type, array.shape, array.ravel()))
    return model


@pytest.mark.parametrize("store", [in_typed_fields, lambda model: model], ids=["typed", "raw"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
def test_weights_of_each_float_type_train(node, tmp_path, dtype, store):
    onnx.save(store(linear_step(dtype)), path := tmp_path / "step.onnx")
    python = pg.Trainer(path)
    code = """const trainer = await Trainer.create(path);
        const losses = [await trainer.step(data), await trainer.step(data)];
        await trainer.loadState(await trainer.state());
        await trainer.save(path); return losses"""
    assert node.run(code, path=path, data=DATA) == pytest.approx([python.step(DATA), python.step(DATA)], 1e-6)
    for name, array in pg.Trainer(path).state().items():
        assert array.dtype == python.state()[name].dtype
        np.testing.assert_allclose(array.astype(float), python.state()[name].astype(float), 1e-6)


@pytest.mark.parametrize("dtype", ["bool", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))])
def test_state_of_each_integer_type_is_carried_exactly(node, tmp_path, dtype):
    limits = [False, True] if dtype == "bool" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    step, tensor = linear_step(np.float32), numpy_helper.from_array(np.array(limits, dtype), "count")
    step.graph.initializer.append(tensor)
    step.graph.node.append(helper.make_node("Identity", ["count"], ["count_next"]))
    step.graph.input.append(helper.make_tensor_value_info("count", tensor.data_type, [2]))
    step.graph.output.append(helper.make_tensor_value_info("count_next", tensor.data_type, [2]))
    onnx.save(in_typed_fields(step), path := tmp_path / "step.onnx")
    code = """const trainer = await Trainer.create(path); await trainer.step(data);
        await trainer.loadState(await trainer.state()); await trainer.save(path)"""
    node.run(code, path=path, data=DATA)
    assert stored(onnx.load(path))["count"].tolist() == limits


def test_frozen_tensors_of_every_type_and_unknown_fields_survive_saving(node, tmp_path):
    step, frozen = linear_step(np.float32), []
    for name, code in TensorProto.DataType.items()[1:]:
        items = [b"one", b"\xff"] if code == TensorProto.STRING else [1, 1]
        frozen.append(helper.make_tensor(name, code, [2], items))
    step.graph.initializer.extend(frozen)
    later = b"\xc2\x3e\x05later"  # field 1000
    (path := tmp_path / "step.onnx").write_bytes(step.SerializeToString() + later)
    node.run(
        "const t = await Trainer.create(path); await t.step(data); await t.save(path)", path=path, data=DATA
    )
    assert onnx.load(path).graph.initializer[-len(frozen) :] == frozen
    assert later in path.read_bytes()


@pytest.fixture
def external(tmp_path):
    step = pg.export_training_graph(
        forward_of(classifier()), optimizer="sgd", freeze="0.*", target="standard"
    )
    (tmp_path / "in").mkdir()
    path = tmp_path / "in" / "step.onnx"
    onnx.save(step, path, save_as_external_data=True, location="my weights", size_threshold=100)
    return path


@pytest.mark.parametrize(
    "arguments", ["path", "await readFile(path), { externalData: { 'my weights': await readFile(weights) } }"]
)
def test_external_data_is_read_and_saved_inside(node, external, arguments):
    python, weights = pg.Trainer(external), external.with_name("my weights")
    code = f"const trainer = await Trainer.create({arguments}); const loss = await trainer.step(batch);"
    loss = node.run(
        code + "await trainer.save(path); return loss", path=external, weights=weights, batch=labelled(4)
    )
    weights.unlink()
    assert loss == pytest.approx(python.step(labelled(4)), 1e-5)
    assert pg.Trainer(external).step(labelled(4)) == pytest.approx(python.step(labelled(4)), 1e-5)


def test_faults_of_external_data_are_named(node, external):
    def refused(cause, source="path"):
        with pytest.raises(JavaScriptError, match=f"ModelError: .*my weights.*{cause}"):
            node.run(f"await Trainer.create({source})", path=external)

    weights = external.with_name("my weights")
    refused("externalData", "await readFile(path)")
    weights.write_bytes(weights.read_bytes()[:-1])
    refused("too short")
    moved = weights.rename(external.parent.with_name("elsewhere"))
    refused("no such file")
    weights.symlink_to(moved)
    refused("leads out")


def with_entry(key, value):
    step = linear_step(np.float32)
    helper.set_model_props(
        step, {e.key: e.value for e in step.metadata_props} | {f"onnx_poolgrad.{key}": value}
    )
    return step.SerializeToString()


def with_short_weight():
    step = linear_step(np.float32)
    next(tensor for tensor in step.graph.initializer if tensor.name == "w").raw_data = b"1234"
    return step.SerializeToString()


BAD_FILES = {
    "empty": lambda: b"",
    "a web page": lambda: b"<!doctype html>",
    "Git LFS": lambda: b"version https://git-lfs",
    "cut short": lambda: linear_step(np.float32).SerializeToString()[:300],
    "nothing to train": lambda: forward_of(classifier()).SerializeToString(),
    "no optimizer": lambda: pg.export_training_graph(forward_of(classifier())).SerializeToString(),
    "a later version of this package": lambda: with_entry("format", "3"),
    "position is damaged": lambda: with_entry("position", json.dumps({"steps": -1})),
    "forward is damaged": lambda: with_entry("forward", "{}"),
    '"w" does not fill its shape': with_short_weight,
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named(node, tmp_path, cause):
    (path := tmp_path / "step.onnx").write_bytes(BAD_FILES[cause]())
    with pytest.raises(JavaScriptError, match=f"ModelError: .*{cause}"):
        node.run("await Trainer.create(path)", path=path)
