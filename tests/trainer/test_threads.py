"""Threads that share a Trainer, or the objects of onnxruntime-training's API."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.ort_training import api, artifacts
from tests.support.small_nets import dense, net, normal, step_of

SIZE = 128
BATCHES = [{"x": normal(count, SIZE), "labels": np.arange(count) % SIZE} for count in (40, 90)]


def wide():
    return net(f"(float[n, {SIZE}] x) => (float[n, {SIZE}] y)", "y = MatMul(x, w)", w=(SIZE, SIZE))


def together(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        return [future.result(60) for future in [pool.submit(job) for job in jobs]]


def test_every_method_gives_what_it_gives_alone(tmp_path):
    trainer = pg.Trainer(step_of(wide(), learning_rate=0), threads=1)
    weights = trainer.state()

    def calls(index):
        batch, path = BATCHES[index], tmp_path / f"{index}"
        trainer.save_state(path)
        trainer.load_state(weights)
        trainer.save(path, inference=True)
        results = [trainer.step(batch), trainer.evaluate(batch, 16).loss, *trainer.fit([batch])]
        return [*results, *(trainer.predict(batch)["y"].tobytes() for _ in range(20))]

    alone = [[calls(index)] * 10 for index in (0, 1)]
    assert together(*(lambda index=index: [calls(index) for _ in range(10)] for index in (0, 1))) == alone


def test_no_step_is_lost():
    shared, alone = (pg.Trainer(step_of(wide(), momentum=0.5), threads=1) for _ in range(2))
    together(*[lambda: [shared.step(BATCHES[0]) for _ in range(30)]] * 3)
    for _ in range(90):
        alone.step(BATCHES[0])
    assert shared.step_graph() == alone.step_graph()


def test_on_step_may_call_the_trainer_and_wait_for_a_thread_that_does():
    watched, alone = (pg.Trainer(step_of(dense()), threads=1) for _ in range(2))
    data = {"x": normal(9, 4), "labels": np.arange(9) % 3}

    def on_step(_):
        (result,) = together(lambda: watched.predict(data)["y"])
        np.testing.assert_allclose(result, data["x"] @ watched.state()["w"], atol=1e-5)
        with pytest.raises(pg.PoolGradError, match="fit is running already"):
            watched.fit(data)

    assert watched.fit(data, 2, 4, on_step=on_step) == alone.fit(data, 2, 4)


def test_a_module_and_its_optimizer_lose_no_gradient_and_no_step(tmp_path):
    kinds = artifacts.LossType.CrossEntropyLoss, artifacts.OptimType.AdamW
    artifacts.generate_artifacts(wide(), ["w"], [], *kinds, tmp_path)
    first, ends = api.CheckpointState.load_checkpoint(tmp_path / "checkpoint"), []
    for threads in (1, 3):
        module = api.Module(tmp_path / "training_model.onnx", state := copy.deepcopy(first))
        optimizer = api.Optimizer(tmp_path / "optimizer_model.onnx", module)
        for call in (lambda module=module: module(*BATCHES[0].values()), optimizer.step):
            together(*[lambda call=call, count=60 // threads: [call() for _ in range(count)]] * threads)
        ends.append([state.parameters["w"].grad, state.parameters["w"].data])
    np.testing.assert_array_equal(*ends)
