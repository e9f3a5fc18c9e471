"""A trainer whose state lies on a device, against one on the CPU."""

import numpy as np
import pytest
from torch import nn

import onnx_poolgrad as pg
from tests.support.graphs import parse
from tests.support.training import classifier, forward_of, labelled

pytestmark = pytest.mark.slow


def assert_same_state(one, other):
    for name, value in other.state().items():
        np.testing.assert_allclose(one.state()[name], value, atol=2e-4, err_msg=name)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "adamw"},
        {"optimizer": "sgd", "momentum": 0.9, "accumulate": 2, "max_grad_norm": 0.5, "schedule": "cosine"},
    ],
)
def test_a_trainer_on_webgpu_follows_the_cpu(settings, tmp_path):
    step, data = pg.export_training_graph(forward_of(classifier(nn.BatchNorm2d(4)))), labelled(14)
    cpu, gpu = (
        pg.Trainer(step, learning_rate=0.02, providers=[name], **settings) for name in ("cpu", "webgpu")
    )
    np.testing.assert_allclose(gpu.fit(data, 3, 6), cpu.fit(data, 3, 6), rtol=1e-4)
    assert {buffer.device_name() for buffer in gpu._state.buffers.values()} != {"cpu"}
    assert len({buffer.device_name() for buffer in gpu._state.buffers.values()}) == 1
    assert gpu.evaluate(data).loss == pytest.approx(cpu.evaluate(data).loss, rel=1e-4)
    np.testing.assert_allclose(gpu.predict(data)["output"], cpu.predict(data)["output"], atol=1e-3)
    gpu.save(tmp_path / "step.onnx")
    assert_same_state(pg.Trainer(tmp_path / "step.onnx"), cpu)
    saved, expected = gpu.step_graph().graph, cpu.step_graph().graph
    assert (saved.input, saved.node) == (expected.input, expected.node)

    with pytest.raises(pg.PoolGradError, match="holds NaN"):
        gpu.step(labelled(6) | {"input": labelled(6)["input"] * np.nan})
    assert_same_state(gpu, cpu)
    for trainer in (cpu, gpu):
        trainer.load_state({"1.bias": np.ones(4)})
    assert gpu.step(labelled(6), 0.1) == pytest.approx(cpu.step(labelled(6), 0.1), rel=1e-4)


def test_a_trainer_on_webgpu_names_the_nodes_that_it_leaves_to_the_cpu():
    forward = parse(
        "g (float[n, 2, 2] x) => (float[n] y) <float[1] w = {1}> { [odd] d = Det(x) y = Mul(d, w) }",
        domains=(),
    )
    trainer = pg.Trainer(pg.export_training_graph(forward, "mse"), providers=["WebGpuExecutionProvider"])
    with pytest.warns(pg.PoolGradWarning, match=r"to the CPU \(.*Det.*'odd'"):
        assert trainer.step({"x": [2 * np.eye(2)], "target": [1]}) == pytest.approx(9)
