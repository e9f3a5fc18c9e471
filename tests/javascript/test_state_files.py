"""State files, both ways between Python and JavaScript. Run by `.ci/slow javascript-package`."""

import json
import re

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors
import safetensors.numpy

import onnx_poolgrad as pg
from tests.javascript.hosts import JavaScriptError
from tests.javascript.support import OPEN, assert_close
from tests.support.quantized import PRODUCTS, stored_as_weights
from tests.support.recipe import half_batches, half_step_graph
from tests.support.small_nets import dense, net, normal, step_of
from tests.support.training import assert_same_bits, classifier, forward_of, labelled

pytestmark = pytest.mark.slow

LOAD = OPEN + "await trainer.loadState(state);"


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state.safetensors"


def metadata_of(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()


@pytest.mark.parametrize("source", ["state", "await readFile(state)"])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_run_that_changes_sides_matches_an_unbroken_one(node, exported, state, accumulate, source):
    path, data = exported(forward_of(classifier())), labelled(14)
    recipe = {"accumulate": accumulate, "schedule": "cosine", "max_grad_norm": 0.5, "seed": 4}
    unbroken, first = (pg.Trainer(path, learning_rate=0.03, **recipe) for _ in range(2))
    unbroken.fit(data, 3, 4)
    first.fit(data, 3, 4, on_step=lambda progress: progress.batch == 2)
    first.save_state(state)
    code = f"await trainer.loadState({source}); await trainer.fit(data, {{ epochs: 2 }});"
    node.run(OPEN + code + "await trainer.saveState(state)", path=path, state=state, data=data)
    assert any(name.endswith("/accumulated") for name in safetensors.numpy.load_file(state)) == (
        accumulate > 1
    )
    last = pg.Trainer(path)
    last.load_state(state)
    last.fit(data)
    assert_close(last.state(), unbroken.state())


def test_loading_drops_what_was_accumulated(node, exported):
    code = """const trainer = await Trainer.create(path, { accumulate: 2 });
        const start = await trainer.saveState();
        await trainer.step(batches[0]);
        await trainer.loadState(new Blob([start]));
        for (const batch of batches.slice(1)) await trainer.step(batch);
        return trainer.state()"""
    batches = [{"x": normal(3, 4, seed=seed), "labels": np.arange(3)} for seed in range(3)]
    python = pg.Trainer(path := exported(dense()), accumulate=2)
    for batch in batches[1:]:
        python.step(batch)
    assert_close(node.run(code, path=path, batches=batches), python.state())


def with_frozen_tensors(dtype):
    body = "wide = Cast<to = 1>(w) h = MatMul(x, wide) y = Add(h, b)"
    step = step_of(
        net("(float[n, 4] x) => (float[n, 3] y)", body, w=normal(4, 3).astype(dtype), b=(3,)), freeze="b"
    )
    for kind in (bool, np.int8, np.int64, np.uint16, np.float16, np.float64, ml_dtypes.bfloat16):
        for shape in ((), (0,), (5,), (7, 43)):
            tensor = onnx.numpy_helper.from_array(np.arange(np.prod(shape)).reshape(shape).astype(kind))
            tensor.name = f"{np.dtype(kind)} {shape}"
            step.graph.initializer.append(tensor)
            step.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, shape))
    return step


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
def test_javascript_writes_what_python_writes(node, tmp_path, state, dtype):
    python = pg.Trainer(pg.rewrite(with_frozen_tensors(dtype), "standard"), accumulate=2)
    python.save(path := tmp_path / "step.onnx")
    python.metadata.update({"class_names": '["a", "b", "c"]', "image_preprocessing": '{"mean": [0.5]}'})
    python.fit(pg.hold_out({"x": normal(9, 4), "labels": np.arange(9) % 3}, 0.3)[0], batch_size=9)
    python.save_state(state)
    code = "await trainer.saveState(copy); await trainer.save(path)"
    node.run(LOAD + code, path=path, state=state, copy=(copy := tmp_path / "copy"))
    assert_same_bits(*map(safetensors.numpy.load_file, (copy, state)))
    written, expected = (
        {key: json.loads(text) for key, text in metadata_of(x).items()} for x in (copy, state)
    )
    assert written == expected
    assert pg.Trainer(path).metadata["class_names"] == python.metadata["class_names"]


@pytest.mark.parametrize("name", ["float", "int8"])
def test_adapters_need_their_alpha(node, exported, state, name):
    forward = dense() if name == "float" else stored_as_weights(PRODUCTS[name])
    options = {"loss": "mse", "lora": "w", "lora_rank": 3}
    pg.Trainer(path := exported(forward, lora_alpha=2, **options)).save_state(state)
    node.run(LOAD + "await trainer.saveState(state)", path=path, state=state)
    path = exported(forward, lora_alpha=7, **options)
    with pytest.raises(JavaScriptError, match=r"is 7; export it with --lora-alpha 2"):
        node.run(LOAD, path=path, state=state)
    with pytest.raises(pg.PoolGradError, match="--lora-alpha 2"):
        pg.Trainer(path).load_state(state)


def product(**stored):
    return net("(float[n, 4] x) => (float[n, 3] y)", "h = MatMul(x, w) y = Add(h, b)", **stored)


OURS = {"forward": product(w=(4, 3), b=(3,)), "freeze": "b"}
OTHERS = {
    'other values of the frozen "b"': {"forward": product(w=(4, 3), b=np.ones(3, np.float32))},
    "betas as 0.5,0.9": {"betas": (0.5, 0.9)},
    'name as "sgd"': {"optimizer": "sgd"},
    'lacks "w".*another step graph': {"freeze": "w"},
    'no tensor called "b"': {"freeze": None},
}


@pytest.mark.parametrize("cause", OTHERS)
def test_the_state_of_another_graph_is_refused(node, exported, state, cause):
    other = pg.Trainer(exported(**OURS | OTHERS[cause]), learning_rate=0.5)
    other.step({"x": normal(3, 4), "labels": np.arange(3)})
    other.save_state(state)
    path = exported(**OURS)
    with pytest.raises(pg.PoolGradError):
        pg.Trainer(path).load_state(state)
    code = """const before = await trainer.saveState(), fault = await trainer.loadState(state).catch(String);
        return [fault, String(before) === String(await trainer.saveState())]"""
    fault, is_unchanged = node.run(OPEN + code, path=path, state=state)
    assert is_unchanged and re.search(f"DataError: .*{cause}", fault)


def test_other_classes_are_refused(node, exported, state):
    python = pg.Trainer(path := exported(dense()))
    python.metadata["class_names"] = '["a", "b", "c"]'
    python.save_state(state)
    python.metadata["class_names"] = '["c", "b", "a"]'
    python.save(path)
    with pytest.raises(JavaScriptError, match="trained on the classes"):
        node.run(LOAD, path=path, state=state)


def test_a_file_of_mere_tensors_loads_in_part(node, exported, state):
    safetensors.numpy.save_file({"w": normal(4, 3, seed=8)}, state)
    loaded = node.run(LOAD + "return trainer.state()", path=exported(dense()), state=state)
    np.testing.assert_array_equal(loaded["w"], normal(4, 3, seed=8))


def edited(path, tensors=(), **entries):
    metadata = metadata_of(path) | {
        f"onnx_poolgrad.{key}": json.dumps(value) for key, value in entries.items()
    }
    return safetensors.numpy.save(safetensors.numpy.load_file(path) | dict(tensors), metadata)


DAMAGES = {
    "not a whole state file": lambda path: b"",
    "no whole header": lambda path: path.with_name("step.onnx").read_bytes(),
    "does not fill its shape": lambda path: path.read_bytes()[:-1],
    "scalars is damaged": lambda path: edited(path, scalars={"recipe/accumulate": 0}),
    "trained_with is damaged": lambda path: path.read_bytes().replace(b'"{\\"lora_alpha', b'"[\\"lora_alpha'),
    "a later version of this package": lambda path: edited(path, format=3),
    r"has the shape \[3, 4\]": lambda path: edited(path, {"w": normal(3, 4)}),
    "holds NaN": lambda path: edited(path, {"w": normal(4, 3) * np.nan}),
    "quantised or rounded": lambda path: edited(path, {"optimizer/w/exp_avg": np.ones((4, 3), np.int32)}),
}


@pytest.mark.parametrize("cause", DAMAGES)
def test_a_damaged_file_is_named(node, exported, state, cause):
    pg.Trainer(path := exported(dense())).save_state(state)
    state.write_bytes(DAMAGES[cause](state))
    with pytest.raises(JavaScriptError, match=f"(Model|Data)Error: .*{cause}"):
        node.run(LOAD, path=path, state=state)


def test_an_edited_half_weight_wins_over_its_float32_copy(node, tmp_path):
    onnx.save(half_step_graph(), path := tmp_path / "step.onnx")
    code = """await trainer.step(batch);
    const state = await trainer.state();
    state.b2.data[0] = 7;
    await trainer.loadState(state);
    return [state, await trainer.state()].map((each) => each["optimizer/b2/float32"]);"""
    before, after = node.run(OPEN + code, path=path, batch=half_batches()[0])
    assert after.tolist() == [7, *before[1:]]
