"""The package's Trainer under Node, against Python's and PyTorch. Run by `.ci/slow javascript-package`."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import onnx_poolgrad as pg
from tests.javascript.hosts import JavaScriptError
from tests.javascript.support import OPEN, assert_close
from tests.support.corpus import ROOT
from tests.support.training import classifier, forward_of, labelled, rows, segmenter, stored, torch_loss

pytestmark = pytest.mark.slow


def test_steps_follow_pytorch(node, exported):
    net, batch = classifier(), labelled(6)
    path = exported(forward_of(net), optimizer="sgd", momentum=0.9)
    steps = "const losses = []; for (const learningRate of rates) "
    steps += "losses.push(await trainer.step(batch, { learningRate }));"
    rates = [0.1, 0.05, 0.2]
    losses, state = node.run(
        f"{OPEN} {steps} return [losses, await trainer.state()]", path=path, batch=batch, rates=rates
    )
    optimizer = torch.optim.SGD(net.parameters(), 1, momentum=0.9)
    for rate, loss in zip(rates, losses, strict=True):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        (expected := torch_loss(net, batch)).backward()
        optimizer.step()
        assert loss == pytest.approx(expected.item(), 1e-5)
    weights = {name: tensor.numpy() for name, tensor in net.state_dict().items()}
    assert_close({name: state[name] for name in weights}, weights)


RUNS = {
    "plain": ((), None, {}),
    "custom target": ((nn.BatchNorm2d(4),), None, {"target": "custom"}),
    "fixed batch": ((), 5, {"freeze": "0.*"}),
    "dropout by seed": ((nn.BatchNorm2d(4), nn.Dropout(0.3)), None, {"seed_input": True}),
    "dropout": ((nn.Dropout(0.3), nn.Dropout(0.1)), None, {}),
    "dropout, custom target": ((nn.Dropout(0.3),), None, {"target": "custom"}),
}


@pytest.mark.parametrize("case", RUNS)
def test_a_run_through_javascript_matches_an_unbroken_one(node, exported, case):
    middle, fixed, options = RUNS[case]
    path, data = exported(forward_of(classifier(*middle), fixed), **options), labelled(25 if fixed else 23)
    unbroken = pg.Trainer(path, seed=2**40 + 7)
    losses = unbroken.fit(data, 4, 5)

    first = pg.Trainer(path, seed=2**40 + 7)
    first.fit(data, 1, 5, on_step=lambda progress: progress.batch == 2)
    first.save(path)
    fit = "await trainer.fit(data, { epochs: 9, onStep: (at) => at.epoch === 3 && at.batch === 3 })"
    middle = node.run(
        f"{OPEN} const losses = {fit}; await trainer.save(path); return losses", path=path, data=data
    )
    last = pg.Trainer(path)
    last.fit(data, 2)
    assert len(middle) == 3 and middle[1] == pytest.approx(losses[1], 1e-5)
    assert_close(last.state(), unbroken.state())


def weighted_labels():
    data = labelled(11, per_pixel=True)
    data["labels"][:4] = data["labels"][5, 2] = -100
    return data


def targets():
    return {"input": labelled(11)["input"], "target": np.random.default_rng(0).random((11, 4), np.float32)}


SCORED = {
    "classes": (lambda: forward_of(classifier(nn.BatchNorm2d(4), nn.Dropout())), labelled(11), {}),
    "fixed batch": (lambda: forward_of(classifier(), 4), labelled(11), {}),
    "weights": (lambda: forward_of(segmenter()), weighted_labels(), {"class_weights": [1, 2, 0.5, 3]}),
    "mse": (lambda: forward_of(classifier()), targets(), {"loss": "mse"}),
    "for webgpu": (lambda: forward_of(segmenter()), weighted_labels(), {"engine": "webgpu"}),
}


@pytest.mark.parametrize("case", SCORED)
def test_scores_predictions_and_the_inference_model_are_pythons(node, exported, tmp_path, case):
    forward, data, options = SCORED[case]
    path, shipped, batch = exported(forward(), **options), tmp_path / "model.onnx", rows(data, slice(4))
    code = """await trainer.fit(data, { batchSize: 4 });
        await trainer.save(path); await trainer.save(shipped, { inference: true });
        return [await trainer.evaluate(data), await trainer.predict(batch)]"""
    scores, outputs = node.run(OPEN + code, path=path, shipped=shipped, data=data, batch=batch)
    assert not node.warnings
    python = pg.Trainer(path)
    expected = python.evaluate(data, 11)
    assert scores == {"loss": pytest.approx(expected.loss, 1e-5), "accuracy": expected.accuracy}
    assert_close(outputs, python.predict(batch))
    onnx.checker.check_model(shipped, full_check=True)
    (plain,) = onnxruntime.InferenceSession(shipped).run(["output"], {"input": batch["input"]})
    assert_close({"output": plain}, outputs)

    python.save(shipped, inference=True)
    code = "return (await Predictor.create(shipped)).predict({ input })"
    assert_close(node.run(code, shipped=shipped, input=batch["input"]), outputs)


OWN_LOSSES = {
    "sum": "loss = ReduceSum <keepdims = 0> (e)",
    "ratio": "a = ReduceSum <keepdims = 0> (e)  b = ReduceSum <keepdims = 0> (x)  loss = Div (a, b)",
    "root": "m = ReduceMean <axes = [0]> (e)  r = Sqrt (m)  loss = ReduceMean <keepdims = 0> (r)",
    "maximum": "loss = ReduceMax <keepdims = 0> (e)",
    "softmax": "s = Softmax <axis = 0> (e)  t = Mul (s, e)  loss = ReduceMean <keepdims = 0> (t)",
}


@pytest.mark.parametrize("case", OWN_LOSSES)
def test_a_models_own_loss_is_scored_as_one_batch_or_with_a_warning(node, exported, case):
    forward = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 17]>
        net (float[n, 2] x) => (float loss) <float[2] w = {{1, -2}}> {{
            y = Mul (x, w)  e = Mul (y, y)  {OWN_LOSSES[case]} }}""")
    path, data = exported(forward, loss="none"), {"x": np.random.default_rng(0).random((7, 2), np.float32)}
    code = "return [await trainer.evaluate(data, { batchSize: 3 }), await trainer.step(data)]"
    scores, loss = node.run(OPEN + code, path=path, data=data)
    (expected,) = onnxruntime.InferenceSession(forward.SerializeToString()).run(None, data)
    assert loss == pytest.approx(expected, 1e-5)
    if case in ("maximum", "softmax"):
        assert "mean over the batches" in node.warnings[0]
    else:
        assert scores["loss"] == pytest.approx(expected, 1e-5) and not node.warnings


@pytest.mark.filterwarnings("ignore::onnx_poolgrad.PoolGradWarning")
@pytest.mark.parametrize(
    "pool",
    [
        "onnx_poolgrad.AdaptiveAveragePool <output_size = [3]>",
        "AveragePool <kernel_shape = [2], strides = [3], pads = [2, 0]>",
    ],
)
def test_pools_that_python_spells_out_give_its_predictions(node, exported, pool):
    forward = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 17, "onnx_poolgrad": 1]>
        net (float[n, 1, 7] x) => (float[n, 1, 3] y) <float[1] w = {{2}}> {{
            z = Mul (x, w)  y = {pool} (z) }}""")
    path, batch = exported(forward, loss="mse"), {"x": np.random.default_rng(0).random((2, 1, 7), np.float32)}
    outputs = node.run(OPEN + "return trainer.predict(batch)", path=path, batch=batch)
    assert_close(outputs, pg.Trainer(path).predict(batch))


def test_state_is_a_copy_and_loads_in_part_or_not_at_all(node, exported):
    path, batch = exported(forward_of(classifier())), labelled(4)
    code = """const start = await trainer.state();
        const loss = await trainer.step(batch);
        (await trainer.state())["0.bias"].data.fill(NaN);
        await trainer.step(batch);
        await trainer.loadState(start);
        start["0.bias"].data.fill(NaN);
        await trainer.loadState({ "5.bias": [1, 2, 3, 4], "0.bias": [1] }).catch(() => {});
        const again = await trainer.step(batch, { learningRate: 0 });
        await trainer.loadState({ "5.bias": [1, 2, 3, 4] });
        return [loss, again, await trainer.state()]"""
    loss, again, state = node.run(OPEN + code, path=path, batch=batch)
    assert loss == again and state["5.bias"].tolist() == [1, 2, 3, 4]
    np.testing.assert_array_equal(state["0.weight"], stored(onnx.load(path))["0.weight"])


def test_calls_that_overlap_take_effect_in_order(node, exported):
    path, batches = exported(forward_of(classifier())), [labelled(4, seed) for seed in range(3)]
    code = "return Promise.all(batches.map((batch) => trainer.step(batch)))"
    python = pg.Trainer(path)
    assert node.run(OPEN + code, path=path, batches=batches) == pytest.approx(
        list(map(python.step, batches)), 1e-5
    )


@pytest.mark.parametrize(
    "batch",
    [
        "{ input: Float32Array.from(input.data), labels: BigInt64Array.from(labels.data, BigInt) }",
        "new Map([['input', input.data], ['labels', Uint8Array.from(labels.data)]])",
        "{ input: new ort.Tensor('float32', input.data, input.dims), labels }",
        "{ input: nested, labels: labels.data }",
    ],
)
def test_data_comes_in_many_forms(node, exported, batch):
    path, data = exported(forward_of(classifier())), labelled(3)
    loss = node.run(f"{OPEN} return trainer.step({batch})", path=path, nested=data["input"].tolist(), **data)
    assert loss == pytest.approx(pg.Trainer(path).step(data), 1e-5)


def test_a_diverging_run_keeps_its_last_sound_state(node, exported):
    path = exported(forward_of(classifier()), loss="mse", optimizer="sgd", learning_rate=1e12)
    code = """const fault = await trainer.fit(data, { epochs: 9, batchSize: 4 }).catch(String);
        return [fault, await trainer.state()]"""
    fault, state = node.run(OPEN + code, path=path, data=targets())
    python = pg.Trainer(path)
    with pytest.raises(pg.PoolGradError):
        python.fit(targets(), 9, 4)
    assert fault.startswith("DivergenceError") and "lower learning rate" in fault
    assert_close(state, python.state(), 1e-3)


def test_a_step_graph_of_the_first_format_resumes(node):
    path = ROOT / "tests/stored/format-1/trained.onnx"
    python = pg.Trainer(path)
    (shape,) = [
        [d.dim_value or 3 for d in v.type.tensor_type.shape.dim] for v in onnx.load(path).graph.input[:1]
    ]
    name = onnx.load(path).graph.input[0].name
    data = {name: np.random.default_rng(0).random(shape, np.float32), "labels": np.arange(shape[0]) % 2}
    code = "await trainer.fit(data); return [await trainer.state(), await trainer.evaluate(data)]"
    state, scores = node.run(OPEN + code, path=path, data=data)
    python.fit(data)
    assert_close(state, python.state())
    assert scores["loss"] == pytest.approx(python.evaluate(data).loss, 1e-5)


MISTAKES = {
    "trainer.step()": "DataError: the data is undefined",
    "trainer.step([input, labels])": "DataError: the data is an array",
    "trainer.step({ image: input, labels })": 'lacks "input" and has "image".*float32 .batch, 2, 8, 8',
    "trainer.step({ input, labels, more: 1 })": 'the batch also has "more"',
    "trainer.step({ input: input.data.slice(1), labels })": '"input" has 383 items',
    "trainer.step({ input: { ...input, dims: [3, 8, 8, 2] }, labels })": r"has the shape \[3, 8, 8, 2\]",
    "trainer.step({ input: { ...input, dims: [4, 2, 8, 8] }, labels })": "has 384 items, and the shape",
    "trainer.step({ input: [[1], [1, 2]], labels })": "rows of different lengths",
    "trainer.step({ input: {}, labels })": "neither an array nor",
    "trainer.step({ input, labels: [0, 1] })": '3 in "input", 2 in "labels"',
    "trainer.step({ input, labels: [0, 1, 4] })": '"labels" holds 4; the graph expects labels from 0 to 3',
    "trainer.step({ input, labels: [0, 1, -1] })": '"labels" holds -1',
    "trainer.step({ input, labels: [0, 1, 0.5] })": "holds 0.5, which is no int64",
    "trainer.step({ input, labels: [0, 1, 'cat'] })": 'holds "cat", which is no int64',
    "trainer.step({ input, labels: [-100, -100, -100] })": "none of its labels counts",
    "trainer.step({ input: input.data.with(9, NaN), labels })": 'DivergenceError.*"input" holds NaN',
    "trainer.step({ input, labels }, 0.1)": "UsageError: the options are 0.1",
    "trainer.step({ input, labels }, { learningRate: -1 })": "the learning rate is -1",
    "trainer.fit({ input: [], labels: [] })": "holds no samples",
    "trainer.fit({ input, labels }, { batch_size: 2 })": 'no option "batch_size", only .*"batchSize"',
    "trainer.fit({ input, labels }, { batchSize: 0 })": "the batch size is 0",
    "trainer.fit({ input, labels }, { epochs: '2' })": 'the number of epochs is "2"',
    "trainer.loadState({ nothing: [1] })": 'no tensor called "nothing"',
    "trainer.loadState({ '0.bias': [1, 2, 3, 1e39] })": "too large for float32",
    "trainer.save(path + '/under/a/file')": "cannot write",
    "Trainer.create(path, { backend: 'webgpu' })": "no WebGPU under Node",
    "Trainer.create(path, { backend: 'cuda' })": 'the backend is "cuda"',
    "Trainer.create(path, { accumulate: 0 })": "accumulate is 0",
    "Trainer.create(path, { warmup: 2 ** 31 })": "expected at most 2147483647",
    "trainer.loadState(path + '.lost')": "cannot read",
    "trainer.saveState(path + '/under/a/file')": "cannot write",
    "Trainer.create()": "the file is undefined",
    "new Trainer(path)": "Trainer.create",
}


@pytest.fixture(scope="module")
def step_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("step") / "step.onnx"
    onnx.save(pg.export_training_graph(forward_of(classifier()), optimizer="sgd", target="standard"), path)
    return path


@pytest.mark.parametrize("call", MISTAKES)
def test_a_mistake_is_named_and_changes_nothing(node, step_file, call):
    with pytest.raises(JavaScriptError, match=MISTAKES[call]):
        node.run(f"{OPEN} globalThis.last = trainer; await {call}", path=step_file, **labelled(3))
    assert_close(node.run("return last.state()"), pg.Trainer(step_file).state(), 0)
    with pytest.raises(JavaScriptError, match="has been released"):
        node.run("await last.release(); await last.state()")
