"""Whatever ends a run saves it, and no output replaces an input."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.cli import main
from onnx_poolgrad.cli.train.outputs import Outputs
from onnx_poolgrad.trainer.trainer import Trainer
from tests.support.corpus import CORPUS
from tests.support.graphs import parse
from tests.support.training import stored

TRAIN = ["train", "step.onnx", "--data", "data.npz", "--threads", "1"]
IDS = np.arange(200) % 2


@pytest.fixture(autouse=True)
def _in_a_folder_with_files(tmp_path):
    forward = parse(
        "g (int64[n] ids) => (float[n, 2] y) <float[2, 2] w = {0, 0, 0, 0}> { y = Gather(w, ids) }"
    )
    with contextlib.chdir(tmp_path):
        onnx.save(forward, "forward.onnx")
        onnx.save(pg.export_training_graph(forward, optimizer="sgd"), "step.onnx")
        np.savez("data.npz", ids=IDS, labels=IDS)
        yield


def has_learnt(path="out.onnx"):
    return (np.diag(stored(onnx.load(path))["w"]) > 0).all()


def start(**streams):
    command = [sys.executable, "-m", "onnx_poolgrad", *TRAIN, "-o", "out.onnx", "--epochs", "100000"]
    heed = None if sys.platform == "win32" else lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)
    return subprocess.Popen(command, preexec_fn=heed, **streams)


@pytest.mark.parametrize("number", [x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGBREAK")])
def test_a_signal_during_a_step(number, monkeypatch):
    monkeypatch.setattr(Outputs, "after_step", lambda _: signal.raise_signal(number))
    assert main([*TRAIN, "-o", "out.onnx", "--epochs", "100000"]) == 128 + number
    assert has_learnt()


def test_a_piped_log_is_utf8():
    command = [sys.executable, "-m", "onnx_poolgrad", *TRAIN, "-o", "\u6a21\u578b.onnx"]
    assert "Wrote \u6a21\u578b.onnx" in subprocess.check_output(command, encoding="utf-8")
    assert has_learnt("\u6a21\u578b.onnx")


@pytest.mark.parametrize("number", [x for x in signal.Signals if x.name in ("SIGHUP", "SIGUSR1")])
def test_a_signal(number):
    with start(stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        run.send_signal(number)
        run.communicate()
    assert run.returncode == 128 + number
    assert has_learnt()


def test_a_closed_log():
    with start(stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        run.stdout.readline()
        run.stdout.close()
        assert b"cannot write the log" in run.stderr.read()
    assert has_learnt()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_log():
    with Path("/dev/full").open("w") as log:
        assert start(stdout=log, stderr=log).wait() == 2
    assert has_learnt()


def test_a_batch_that_onnxruntime_fails_on(capsys):
    np.savez("data.npz", ids=np.where(np.arange(200) == 123, 7, IDS), labels=IDS)
    assert main([*TRAIN, "-o", "out.onnx", "--batch-size", "4"]) == 2
    assert "out.onnx holds the last good state" in capsys.readouterr().err
    assert has_learnt()


def test_an_output_folder_that_has_gone(capsys, monkeypatch, tmp_path):
    Path("results").mkdir()
    fit = Trainer.fit
    monkeypatch.setattr(
        Trainer, "fit", lambda *given, **named: (fit(*given, **named), shutil.rmtree("results"))
    )
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert main([*TRAIN, "-o", "results/out.onnx"]) == 2
    assert has_learnt(capsys.readouterr().err.split("is in ")[1].split(" instead")[0])


@pytest.mark.parametrize(
    "words",
    [
        [*TRAIN, "-o", "data.npz"],
        [*TRAIN, "-o", "linked.npz"],
        [*TRAIN, "-o", "held.npz", "--held-out", "held.npz"],
        [*TRAIN, "-o", "out.onnx", "--inference-output", "./data.npz"],
        [*TRAIN, "-o", "out.onnx", "--inference-output", "step.onnx"],
        [
            "rewrite",
            str(CORPUS / "lenet_avg/training_model.onnx"),
            "--checkpoint",
            "checkpoint",
            "-o",
            "checkpoint",
        ],
    ],
)
def test_an_output_never_replaces_an_input(words, capsys):
    os.link("data.npz", "linked.npz")
    shutil.copy("data.npz", "held.npz")
    shutil.copy(CORPUS / "lenet_avg/checkpoint", "checkpoint")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(words) == 2
    assert ": it holds the" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(("name", "code"), [("unused", 0), ("labels", 2)])
@pytest.mark.parametrize(
    "words", [[*TRAIN, "-o", "out.onnx"], ["check", "step.onnx", "--inputs", "data.npz"]]
)
def test_an_array_that_does_not_fit_is_never_inflated(words, name, code):
    np.savez("data.npz", **{key: IDS for key in ("ids", "labels") if key != name})
    with (
        zipfile.ZipFile("data.npz", "a", zipfile.ZIP_DEFLATED) as archive,
        archive.open(f"{name}.npy", "w") as file,
    ):
        np.save(file, np.zeros((2, 2**22), np.int64))
    main(["inspect", "step.onnx"])
    tracemalloc.start()
    try:
        assert main(words) == code
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_a_name_cannot_forge_a_line(capsys):
    forward = onnx.load("forward.onnx")
    forward.graph.initializer[0].name = forward.graph.node[0].input[0] = "w\nWrote out.onnx"
    onnx.save(forward, "forward.onnx")
    assert main(["export", "forward.onnx", "-o", "out.onnx", "--train", "other"]) == 2
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize(
    ("declared", "text"),
    [
        ("float[n, f] x", "h = Relu(x) y = MatMul(h, w)"),
        (
            "float[n, c, h, v] x",
            "a = Conv(x, k) p = MaxPool<kernel_shape = [9, 9], strides = [9, 9]>(a) f = Flatten(p) y = "
            "Gemm(f, w)",
        ),
        ("bfloat16[n, 9] x", "h = Cast<to = 1>(x) y = MatMul(h, w)"),
    ],
)
def test_check_makes_up_inputs_that_the_weights_take(declared, text):
    model = parse(f"g ({declared}) => (float[n, 2] y) {{ {text} }}")
    for name, shape in (("w", (9, 2)), ("k", (9, 5, 3, 3))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(shape, np.float32), name))
    onnx.save(model, "model.onnx")
    assert main(["check", "model.onnx"]) == 0
