"""Several devices, simulated on the CPU, and several processes give one device's weights."""

import os
import socket
import subprocess
import sys
import textwrap

import numpy as np
import onnx
import pytest
import safetensors.numpy
from torch import nn

import onnx_poolgrad as pg
from tests.support.device_graphs import sequence_step
from tests.support.training import classifier, forward_of, labelled

pytestmark = pytest.mark.slow

SETTINGS = {"optimizer": "sgd", "momentum": 0.9, "learning_rate": 0.05, "max_grad_norm": 1.0}
TRAIN = f"""
trainer = pg.Trainer("step.onnx", providers=[("xla", {{"devices": 4}})], accumulate=ACCUMULATE, **{SETTINGS})
data = dict(np.load("data.npz"))
trainer.fit(data, 2, 8)
trainer.save_state(f"state-{{jax.process_index()}}.safetensors")
print(trainer.evaluate(data).loss)
"""


def start(folder, devices, script, *arguments):
    prelude = "import sys, numpy as np, jax, onnx_poolgrad as pg\n"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, "-c", prelude + textwrap.dedent(script), *map(str, arguments)]
    return subprocess.Popen(command, cwd=folder, env=environment, text=True, stdout=subprocess.PIPE)


def output_of(process):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return output.splitlines()[-1]


def on_two_processes(folder, script):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    joining = f"jax.distributed.initialize({address!r}, 2, int(sys.argv[1]))\n"
    return list(map(output_of, [start(folder, 2, joining + textwrap.dedent(script), n) for n in range(2)]))


def write_images(folder):
    """The last batch has 6 samples, which 4 devices cannot share evenly."""
    net = classifier(nn.BatchNorm2d(4), nn.Dropout(0.3))
    onnx.save(pg.export_training_graph(forward_of(net)), folder / "step.onnx")
    np.savez(folder / "data.npz", **labelled(22))


def write_tokens(folder):
    onnx.save(sequence_step("lstm")[0], folder / "step.onnx")
    random = np.random.default_rng(0)
    np.savez(folder / "data.npz", input=random.integers(20, size=(8, 5)), labels=random.integers(3, size=8))


def assert_like_one_device(folder, losses, accumulate=1):
    one, data = (
        pg.Trainer(folder / "step.onnx", providers=["xla"], accumulate=accumulate, **SETTINGS),
        folder / "data.npz",
    )
    one.fit(data, 2, 8)
    for process, loss in enumerate(losses):
        state = safetensors.numpy.load_file(folder / f"state-{process}.safetensors")
        for name, expected in one.state().items():
            np.testing.assert_allclose(state[name], expected, atol=2e-6, rtol=1e-5, err_msg=name)
        assert float(loss) == pytest.approx(one.evaluate(data).loss, rel=1e-5)


@pytest.mark.parametrize(("write", "accumulate"), [(write_images, 1), (write_images, 2), (write_tokens, 1)])
def test_four_devices(write, accumulate, tmp_path):
    write(tmp_path)
    loss = output_of(start(tmp_path, 4, TRAIN.replace("ACCUMULATE", str(accumulate))))
    assert_like_one_device(tmp_path, [loss], accumulate)


@pytest.mark.parametrize(("count", "share"), [(8, 2), (6, 2)])
def test_each_device_computes_only_its_share(count, share, tmp_path):
    write_images(tmp_path)
    script = f"""
    import re
    trainer = pg.Trainer("step.onnx", providers=[("xla", {{"devices": 4}})])
    trainer.step({{name: x[:{count}] for name, x in np.load("data.npz").items()}})
    (program,) = trainer._steppers[False]._joined._runner_for(None)._compiled.values()
    print(sorted(set(re.findall(r"f32\\[(\\d+),6,6,4\\]\\S* convolution", program.run.as_text()))))
    """
    assert output_of(start(tmp_path, 4, script)) == str([str(share)])


def test_two_processes(tmp_path):
    write_images(tmp_path)
    assert_like_one_device(tmp_path, on_two_processes(tmp_path, TRAIN.replace("ACCUMULATE", "1")))


def test_processes_with_different_batches_are_refused(tmp_path):
    write_images(tmp_path)
    script = """
    trainer = pg.Trainer("step.onnx", providers=[("xla", {"devices": 4})])
    before = trainer.state()
    try:
        trainer.step({name: x[jax.process_index() :][:8] for name, x in np.load("data.npz").items()})
    except pg.PoolGradError as fault:
        print(all((x == before[name]).all() for name, x in trainer.state().items()), fault)
    """
    for output in on_two_processes(tmp_path, script):
        assert output.startswith("True") and "each must be given the whole batch" in output
