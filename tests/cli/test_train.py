import contextlib
import re
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
from torch import nn

import onnx_poolgrad as pg
from onnx_poolgrad.cli import main
from tests.support.corpus import CORPUS, Case
from tests.support.sessions import run_model
from tests.support.training import assert_same_bits, classifier, forward_of, labelled, stored

DATA = labelled(40)


@pytest.fixture(scope="module")
def step():
    return pg.export_training_graph(forward_of(classifier(nn.BatchNorm2d(4), nn.Dropout(0.1))))


@pytest.fixture(autouse=True)
def _in_a_folder_with_files(step, tmp_path):
    with contextlib.chdir(tmp_path):
        onnx.save(step, "step.onnx")
        np.savez("data.npz", input=DATA["input"].astype(np.float64), labels=DATA["labels"].astype(np.int32))
        yield


def train(flags, step="step.onnx"):
    return main(["train", step, "--data", "data.npz", "-o", "out.onnx", "--threads", "1", *flags.split()])


def losses(text):
    return [float(loss) for loss in re.findall(r"^epoch \d+  loss (\S+)", text, re.MULTILINE)]


def test_the_loss_falls_and_the_inference_model_scores_as_reported(capsys):
    held_out = labelled(50, seed=1)
    np.savez("held.npz", **held_out)
    assert (
        train("--epochs 6 --batch-size 16 --lr 0.05 --held-out held.npz --inference-output plain.onnx") == 0
    )

    text = capsys.readouterr().out
    assert len(losses(text)) == 6
    assert losses(text)[-1] < 0.7 * losses(text)[0]
    assert "\x1b" not in text
    scores = run_model(onnx.load("plain.onnx"), {"input": held_out["input"]}, library=False)["output"]
    assert re.findall(r"accuracy (\S+)", text)[-1] == f"{(scores.argmax(1) == held_out['labels']).mean():.2%}"


def test_a_graph_of_onnxruntime_trainings_trains_after_a_rewrite(capsys):
    case, checkpoint = Case("resnet_bn"), str(CORPUS / "resnet_bn" / "checkpoint")
    np.savez("data.npz", input=case.inputs["input"], labels=case.inputs["labels"])
    assert main(["rewrite", str(case.training), "--checkpoint", checkpoint, "-o", "step.onnx"]) == 0
    assert train("--epochs 5") == 0
    seen = losses(capsys.readouterr().out)
    assert seen[0] == pytest.approx(case.loss, abs=1e-3)
    assert seen == sorted(set(seen), reverse=True)


def test_a_second_run_goes_on_with_the_first_ones_settings(capsys):
    settings = "--optimizer sgd --momentum 0.9 --lr 0.03 --seed 7 --batch-size 12"
    train(f"{settings} --epochs 3 -o straight.onnx")
    train(f"{settings} --epochs 1")
    capsys.readouterr()
    assert train("--epochs 2", step="out.onnx") == 0
    assert re.findall(r"epoch (\d)", capsys.readouterr().out) == ["2", "3"]
    assert onnx.load("out.onnx") == onnx.load("straight.onnx")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_training_resumes_exactly(number, step):
    flags = "step.onnx --data data.npz -o out.onnx --epochs 1000000 --batch-size 3 --threads 1"
    command = [sys.executable, "-m", "onnx_poolgrad", "train", *flags.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().startswith("epoch 1")
            process.send_signal(number)
            process.wait(timeout=60)
            text, errors = process.stdout.read(), process.stderr.read()
        finally:
            process.kill()
    assert (process.returncode, errors) == (128 + number, "")

    resumed, straight = pg.Trainer("out.onnx", threads=1), pg.Trainer(step, threads=1)
    resumed.fit(DATA)
    straight.fit(DATA, epochs=len(losses(text)) + 2, batch_size=3)
    assert_same_bits(resumed.state(), straight.state())


def test_divergence_leaves_the_last_good_state(step, capsys):
    data = {"input": DATA["input"].copy(), "labels": DATA["labels"]}
    data["input"][7] = np.nan
    np.savez("data.npz", **data)
    assert train("--batch-size 2") == 2
    assert re.search("loss is nan.*out.onnx holds the last good state", capsys.readouterr().err)
    saved = stored(onnx.load("out.onnx"))
    assert all(np.isfinite(value).all() for value in saved.values())
    assert not np.array_equal(saved["0.weight"], stored(step)["0.weight"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data missing.npz", "missing.npz"),
        ("--data wrong.npz", "the graph expects 'input': float32 [batch, 2, 8, 8]"),
        ("--held-out wrong.npz", "--held-out: the data lacks 'input'"),
        ("--batch-size 0", "the batch size is 0"),
        ("--epochs -1", "the number of epochs is -1"),
        ("--lr -1", "the learning rate is -1"),
        ("--seed -1", "the seed is -1"),
        ("--momentum 0.9", "adamw has no setting momentum"),
        ("--inference-output nowhere/plain.onnx", "does not exist"),
        ("--inference-output out.onnx", "the same file"),
    ],
)
def test_bad_input_is_refused_before_training(flags, message, tmp_path, capsys):
    np.savez("wrong.npz", images=DATA["input"], labels=DATA["labels"])
    assert train(flags) == 2
    captured = capsys.readouterr()
    assert message in captured.err
    assert not captured.out
    assert not (tmp_path / "out.onnx").exists()


def test_a_launcher_without_mpi4py_is_refused(monkeypatch, capsys):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert train("") == 2
    assert "onnx-poolgrad[mpi]" in capsys.readouterr().err


def test_patience_an_average_and_balanced_classes_are_as_from_python(capsys):
    onnx.save(forward_of(classifier()), "forward.onnx")
    assert main(["export", "forward.onnx", "--class-weights", "balanced", "-o", "step.onnx"]) == 0
    flags = "--held-out 0.3 --patience 2 --ema 0.5 --lr 0.3 --epochs 50 --keep-best best.onnx"
    assert train(flags) == 0
    out = capsys.readouterr().out
    step = pg.export_training_graph("forward.onnx", class_weights="balanced")
    trainer = pg.Trainer(step, learning_rate=0.3, ema=0.5, threads=1)
    expected = trainer.fit("data.npz", 50, held_out=0.3, patience=2)
    assert losses(out) == pytest.approx(expected, rel=1e-3)
    assert len(expected) < 50
    assert "Stopped early" in out
    # The file is scored anew by its own weights, and one epoch with no rate cannot beat it.
    least = min(scores.loss for scores in trainer.held_out_scores)
    assert train("--held-out 0.3 --ema 0.5 --lr 0 --keep-best best.onnx -o other.onnx") == 0
    assert f"since no epoch did better, held-out loss {least:.4g}" in capsys.readouterr().out
