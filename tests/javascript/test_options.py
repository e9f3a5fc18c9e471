"""Export's options and the recipe, against Python. Run by `.ci/slow javascript-package`."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import onnx_poolgrad as pg
from tests.javascript.hosts import JavaScriptError
from tests.javascript.support import OPEN, assert_close
from tests.support.training import classifier, forward_of, labelled, stored

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(7, 4, 3)).astype(np.float32)
LABELS = np.array([[1, 2, -100, -100]] * 2 + [[-100] * 4] + [[3, 1, 4, 2]] * 4)
TARGET = RANDOM.normal(size=(7, 4, 5)).astype(np.float32)


def sequence_net(more_outputs=""):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 17]>
        net (float[n, t, 3] x) => (float[n, t, 5] y{more_outputs}) {{
            y = MatMul (x, w)  z = Tanh (y)  loss = ReduceMean <keepdims = 0> (z) }}""")
    weight = np.random.default_rng(1).normal(size=(3, 5)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


EXPORTS = {
    "smoothing": ({"label_smoothing": 0.3, "class_weights": [1, 9, 1, 0.1, 1]}, {"labels": LABELS}),
    "next token": ({"loss": "next-token"}, {"labels": LABELS}),
    "ctc": ({"loss": "ctc"}, {"labels": LABELS}),
    "lora": ({"loss": "huber", "lora": "w", "lora_rank": 2}, {"target": TARGET}),
    "two heads": (
        {"loss": ["cross-entropy", "mse"], "prediction": ["y", "z"], "loss_weights": [1, 3]},
        {"y_labels": LABELS, "z_target": TARGET},
    ),
    "own loss": ({"loss_output": "loss"}, {}),
}


@pytest.mark.parametrize("engine", ["onnxruntime", "webgpu"])
@pytest.mark.parametrize("case", EXPORTS)
def test_each_kind_of_export_trains_scores_and_ships(node, exported, tmp_path, case, engine):
    options, data = EXPORTS[case][0], EXPORTS[case][1] | {"x": X}
    forward = sequence_net({"own loss": ", float loss", "two heads": ", float[n, t, 5] z"}.get(case, ""))
    path, shipped = exported(forward, engine=engine, **options), tmp_path / "model.onnx"
    code = """const losses = await trainer.fit(data, { epochs: 2, batchSize: 3 });
        await trainer.save(shipped, { inference: true });
        return [losses, await trainer.evaluate(data), await trainer.predict(data)]"""
    losses, scores, outputs = node.run(OPEN + code, path=path, data=data, shipped=shipped)
    assert not node.warnings
    python = pg.Trainer(path)
    assert losses == pytest.approx(python.fit(data, 2, 3), 1e-5)
    expected = python.evaluate(data, 7)
    assert scores == {"loss": pytest.approx(expected.loss, 1e-5), "accuracy": expected.accuracy}
    assert_close(outputs, python.predict(data))
    plain = onnxruntime.InferenceSession(shipped).run(None, {"x": X})
    assert_close(dict(zip(outputs, plain, strict=True)), outputs)


@pytest.mark.parametrize(
    ("options", "labels", "cause"),
    [
        ({"loss": "ctc"}, [1, 0, 2, 3], "from 1 to 4"),
        ({"loss": "ctc"}, [1, 1, 2, 3], "needs 5 steps of time, and the net gives 4"),
        ({"loss": "next-token", "engine": "webgpu"}, [1, 5, 2, 3], "from 0 to 4"),
        ({"label_smoothing": 0.1, "engine": "webgpu"}, [1, 5, 2, 3], "from 0 to 4"),
    ],
)
def test_labels_that_cannot_be_right_are_named(node, exported, options, labels, cause):
    path = exported(sequence_net(), **options)
    with pytest.raises(JavaScriptError, match=cause):
        node.run(OPEN + "await trainer.step({ x, labels })", path=path, x=X[:1], labels=[labels])


RECIPES = {
    "cosine": {"schedule": "cosine", "warmup": 3},
    "linear": {"schedule": "linear", "total_updates": 30},
    "clipping": {"max_grad_norm": 0.05},
    "accumulation": {"accumulate": 3, "schedule": "linear"},
}


@pytest.mark.parametrize("case", RECIPES)
def test_a_saved_recipe_goes_on(node, exported, case):
    path, data = exported(forward_of(classifier()), optimizer="sgd", learning_rate=0.5), labelled(14)
    unbroken, first = (pg.Trainer(path, **RECIPES[case]) for _ in range(2))
    unbroken.fit(data, 3, 4)
    first.fit(data, 3, 4, on_step=lambda progress: progress.batch == 2)
    first.save(path)
    node.run(OPEN + "await trainer.fit(data, { epochs: 2 }); await trainer.save(path)", path=path, data=data)
    last = pg.Trainer(path)
    last.fit(data)
    assert_close(last.state(), unbroken.state())


@pytest.mark.parametrize(
    ("options", "keywords"),
    [
        (
            "{ schedule: 'cosine', warmup: 2, maxGradNorm: 1 }",
            {"schedule": "cosine", "warmup": 2, "max_grad_norm": 1},
        ),
        ("{ schedule: (n) => 1 / (n + 9), seed: 3 }", {"schedule": lambda n: 1 / (n + 9), "seed": 3}),
        ("{ accumulate: 3, schedule: 'cosine' }", {"accumulate": 3, "schedule": "cosine"}),
    ],
)
def test_a_recipe_may_start_here(node, exported, options, keywords):
    path, data = exported(forward_of(classifier()), optimizer="sgd", learning_rate=0.5), labelled(14)
    code = f"const trainer = await Trainer.create(path, {options});"
    code += "await trainer.fit(data, { epochs: 2, batchSize: 4 }); return trainer.state()"
    python = pg.Trainer(path, **keywords)
    python.fit(data, 2, 4)
    assert_close(node.run(code, path=path, data=data), python.state())


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"schedule": "cosine"}, "must know when training ends"),
        ({"schedule": lambda n: 0.1}, "a function as its schedule"),
    ],
)
def test_a_recipe_that_cannot_go_on_is_refused(node, exported, keywords, cause):
    path = exported(forward_of(classifier()))
    pg.Trainer(path, **keywords).save(path)
    with pytest.raises(JavaScriptError, match=cause):
        node.run(OPEN + "await trainer.step(batch)", path=path, batch=labelled(3))


def test_float16_gradients_are_scaled_as_in_python(node, exported):
    forward = forward_of(classifier().half(), dtype=torch.float16)
    path, data = exported(forward, optimizer="sgd", learning_rate=0.1), labelled(8)
    python = pg.Trainer(path)
    code = "const losses = await trainer.fit(data, { epochs: 3 }); await trainer.save(path); return losses"
    assert node.run(OPEN + code, path=path, data=data) == pytest.approx(python.fit(data, 3), 2e-3)
    assert_close(pg.Trainer(path).state(), python.state(), 2e-3)
    assert (
        stored(onnx.load(path))["recipe/loss_scale"] == stored(python.step_graph())["recipe/loss_scale"] > 1
    )
