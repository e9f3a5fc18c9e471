"""The package in a bundled page, on both backends. Run by `.ci/slow javascript-package`."""

import numpy as np
import onnx
import pytest
from torch import nn

import onnx_poolgrad as pg
from tests.javascript.hosts import JavaScriptError
from tests.support.training import classifier, forward_of, labelled, rows

pytestmark = pytest.mark.slow

OPEN = 'const trainer = await Trainer.create("nets/step.onnx", { backend });'


@pytest.fixture(scope="module")
def path(page):
    forward = forward_of(classifier(nn.BatchNorm2d(4), nn.Dropout(0.2)))
    step = pg.export_training_graph(forward, optimizer="adamw", learning_rate=0.01, engine="webgpu")
    (path := page.folder / "nets" / "step.onnx").parent.mkdir()
    onnx.save(step, path, save_as_external_data=True, location="weights #1", size_threshold=256)
    return path


@pytest.mark.parametrize("backend", ["wasm", "webgpu"])
def test_a_run_goes_on_in_python_as_an_unbroken_one(page, path, backend):
    data, unbroken = labelled(12), pg.Trainer(path)
    code = """const losses = await trainer.fit(data, { epochs: 2, batchSize: 4 });
        const results = [losses, await trainer.predict(batch), await trainer.evaluate(data)];
        await trainer.state();
        await trainer.fit(data);
        results.push([...await trainer.stepGraph()]);
        await trainer.release();
        return results"""
    batch = rows(data, slice(4))
    losses, outputs, scores, checkpoint = page.run(OPEN + code, backend=backend, data=data, batch=batch)
    assert losses == pytest.approx(unbroken.fit(data, 2, 4), 1e-4)
    np.testing.assert_allclose(outputs["output"], unbroken.predict(batch)["output"], atol=1e-4)
    expected = unbroken.evaluate(data)
    assert scores == pytest.approx({"loss": expected.loss, "accuracy": expected.accuracy}, 1e-4)
    resumed = pg.Trainer(onnx.load_from_string(bytes(checkpoint)))
    assert resumed.fit(data) == pytest.approx(unbroken.fit(data, 2)[1:], 1e-4)


def test_accumulation_and_state_files_on_webgpu(page, path):
    code = """const options = { backend, accumulate: 2, maxGradNorm: 0.5 };
        const first = await Trainer.create("nets/step.onnx", options);
        await first.fit(data, { batchSize: 4 });
        await trainer.loadState(await first.saveState());
        await first.release();
        return trainer.fit(data, { epochs: 2 })"""
    data, python = labelled(12), pg.Trainer(path, accumulate=2, max_grad_norm=0.5)
    assert page.run(OPEN + code, backend="webgpu", data=data) == pytest.approx(
        python.fit(data, 3, 4)[1:], 1e-4
    )


def test_the_state_stays_on_the_gpu_and_a_bad_step_leaves_it(page, path):
    code = """const moved = { up: [], down: [] };
        const watch = (owner, method, note) => {
            const real = owner[method];
            owner[method] = function (...args) { note(this, ...args); return real.apply(this, args); };
        };
        await trainer.step(batch);
        watch(GPUBuffer.prototype, "mapAsync", (buffer) => moved.down.push(buffer.size));
        watch(GPUBuffer.prototype, "getMappedRange", (buffer) =>
            buffer.usage & GPUBufferUsage.MAP_READ || moved.up.push(buffer.size));
        watch(GPUQueue.prototype, "writeBuffer", (_, buffer) =>
            buffer.usage & GPUBufferUsage.UNIFORM || moved.up.push(buffer.size));
        await trainer.step(batch);
        const inOneStep = structuredClone(moved);
        const fault = await trainer.step({ ...batch, input: batch.input.data.with(5, NaN) }).catch(String);
        return [inOneStep, fault, await trainer.step(batch)]"""
    # One large weight, which would stand out from the batch and the loss.
    net = nn.Sequential(nn.Flatten(), nn.Linear(128, 512), nn.Tanh(), nn.Linear(512, 4))
    step, batch = pg.export_training_graph(forward_of(net), optimizer="adamw", engine="webgpu"), labelled(4)
    onnx.save(step, path.with_name("wide.onnx"))
    moved, fault, loss = page.run(OPEN.replace("step", "wide") + code, backend="webgpu", batch=batch)
    assert (
        moved["down"]
        and batch["input"].nbytes <= sum(moved["up"] + moved["down"]) < 2 * batch["input"].nbytes
    )
    assert fault.startswith("DivergenceError")
    python = pg.Trainer(step)
    assert loss == pytest.approx([python.step(batch) for _ in range(3)][-1], 1e-4)


def test_a_graph_for_another_engine_is_refused_on_webgpu(page, path):
    step = pg.export_training_graph(forward_of(classifier()), optimizer="sgd", target="standard")
    onnx.save(step, path.with_name("other.onnx"))
    with pytest.raises(JavaScriptError, match="rewrite --engine webgpu"):
        page.run(OPEN.replace("step", "other"), backend="webgpu")


def test_a_missing_file_is_named(page):
    with pytest.raises(JavaScriptError, match=r"lost\.onnx.*404"):
        page.run(OPEN.replace("step", "lost"), backend="wasm")
