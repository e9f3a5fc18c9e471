"""From a folder of images to a shipped model, with logs, plots and a kill on the way."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image, ImageOps

import onnx_poolgrad as pg
from onnx_poolgrad.cli import main
from tests.support.images import TINTS, image_classifier, write_images
from tests.support.training import assert_same_bits, stored

RECIPE = (
    "--held-out 0.25 --image-size 8 --mean 0.5,0.4,0.3 --deviation 0.25 --flip --crop 0.5 "
    "--epochs 4 --batch-size 4 --lr 0.2 --schedule cosine --warmup 2 --clip-norm 0.3 --accumulate 2 "
    "--save-every 2 --keep-best best.onnx --log log.jsonl"
)
KILLED_AFTER_A_STEP = """
import os, signal, sys
from onnx_poolgrad.cli import main
from onnx_poolgrad.cli.train.outputs import Outputs

def after_step(self, original=Outputs.after_step):
    original(self)
    if (self.history.epoch_loss.epoch, self.history.epoch_loss.batch) == (3, 3):
        os.kill(os.getpid(), signal.SIGKILL)

Outputs.after_step = after_step
main(sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def _in_a_folder_with_files(tmp_path):
    with contextlib.chdir(tmp_path):
        onnx.save(image_classifier(classes=10, shape="n, 3, h, w"), "pretrained.onnx")
        write_images(Path("photos"), 8, size=(12, 10))
        assert main(["export", "pretrained.onnx", "--classes", "3", "-o", "step.onnx"]) == 0
        yield


def words(flags, step="step.onnx"):
    return ["train", step, "--data", "photos", "-o", "out.onnx", "--threads", "1", *flags.split()]


def log():
    return [json.loads(line) for line in Path("log.jsonl").read_text().splitlines()]


def take_outputs():
    contents = {name: Path(name).read_bytes() for name in ("out.onnx", "best.onnx", "log.jsonl")}
    for name in contents:
        Path(name).unlink()
    return contents


def run_shipped(path, folder):
    """The loss and the accuracy, from nothing but the file, onnxruntime and Pillow."""
    session = onnxruntime.InferenceSession(path)
    notes = session.get_modelmeta().custom_metadata_map
    names, recipe = json.loads(notes["class_names"]), json.loads(notes["image_preprocessing"])
    files = sorted(Path(folder).glob("*/*"))
    images = [ImageOps.fit(Image.open(f), recipe["size"][::-1], Image.Resampling.BILINEAR) for f in files]
    pixels = (np.array(images) / recipe["divisor"] - recipe["mean"]) / recipe["deviation"]
    (scores,) = session.run(None, {"input": np.float32(pixels.transpose(0, 3, 1, 2))})
    labels = np.array([names.index(file.parent.name) for file in files])
    losses = np.log(np.exp(scores).sum(1)) - scores[np.arange(len(files)), labels]
    return losses.mean(), (scores.argmax(1) == labels).mean()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_the_same_command_after_a_kill_ends_with_the_same_files(capsys):
    assert main(words(RECIPE)) == 0
    straight = take_outputs()
    recipe = {"schedule": "cosine", "warmup": 2, "max_grad_norm": 0.3, "accumulate": 2}
    trainer = pg.Trainer("step.onnx", learning_rate=0.2, threads=1, **recipe)
    images = pg.ImageFolder("photos", size=8, mean=(0.5, 0.4, 0.3), deviation=0.25, flip=True, crop=0.5)
    trainer.fit(pg.hold_out(images, 0.25)[0], 4, 4)
    assert_same_bits(stored(onnx.load_from_string(straight["out.onnx"])), stored(trainer.step_graph()))

    killed = subprocess.run([sys.executable, "-c", KILLED_AFTER_A_STEP, *words(RECIPE)], capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    with Path("log.jsonl").open("a") as file:
        file.write('{"epoch": 3, "lo')
    shutil.copy("out.onnx", "killed.onnx")
    capsys.readouterr()
    assert main(words(RECIPE)) == 0
    text = capsys.readouterr().out
    assert "Going on from out.onnx, with 2 of 4 epochs done" in text
    assert "epoch 2 " not in text
    assert run_shipped("best.onnx", write_images(Path("new"), 5, seed=1, size=(9, 20)))[1] == 1
    assert take_outputs() == straight

    assert main(words("--held-out 25% --epochs 2", step="killed.onnx")) == 0
    assert_same_bits(stored(onnx.load("out.onnx")), stored(onnx.load_from_string(straight["out.onnx"])))

    shutil.copy("killed.onnx", "out.onnx")
    assert main(words(f"{RECIPE} --seed 1")) == 2
    assert "unfinished run of another command" in capsys.readouterr().err
    assert main(words(f"{RECIPE} --seed 1 --overwrite")) == 0
    assert "epoch 1 " in capsys.readouterr().out


def test_the_best_epoch_is_kept_across_runs_and_the_log_and_plot_show_all():
    # With two classes swapped, the held-out loss rises as the net learns.
    held = write_images(Path("held"), 3, seed=1)
    for old, new in (("apple", "other"), ("lime", "apple"), ("other", "lime")):
        (held / old).rename(held / new)
    flags = "--held-out held --keep-best best.onnx --log log.jsonl --epochs 2"
    assert main(words(f"{flags} --image-size 8 --lr 0.1 --batch-size 5")) == 0
    assert main(words(f"{flags} --plot curves.SVG --inference-output last.onnx", step="out.onnx")) == 0

    lines = log()
    assert [line["epoch"] for line in lines] == [1, 2, 3, 4]
    trainer = pg.Trainer("step.onnx", learning_rate=0.1, threads=1)
    assert [line["loss"] for line in lines] == trainer.fit(pg.ImageFolder("photos", size=8), 4, 5)
    best = min(lines, key=lambda line: line["held_out_loss"])
    assert best["epoch"] < 3
    for path, line in (("best.onnx", best), ("last.onnx", lines[-1])):
        assert run_shipped(path, held) == pytest.approx((line["held_out_loss"], line["held_out_accuracy"]))
    assert all(title in Path("curves.SVG").read_text() for title in ("Loss", "Accuracy", "best epoch"))

    Path("best.onnx").unlink()
    assert main(words(f"{flags} --epochs 1", step="out.onnx")) == 0
    assert run_shipped("best.onnx", held)[0] == pytest.approx(log()[4]["held_out_loss"])


def test_a_damaged_image_is_named_as_text_and_training_ends(capsys):
    Path(f"photos/{next(iter(TINTS))}/\x1b[2Jbad.jpg").write_bytes(b"\xff\xd8\xff")
    assert main(words("--image-size 8")) == 0
    assert r"\x1b[2Jbad.jpg" in capsys.readouterr().err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_log_loses_no_training(capsys):
    assert main(words("--image-size 8 --log /dev/full --epochs 3")) == 2
    assert "cannot write /dev/full" in capsys.readouterr().err
    assert '"epochs": 1' in pg.Trainer("out.onnx").metadata["onnx_poolgrad.position"]


def test_bad_flags_are_refused_and_change_no_file(capsys, monkeypatch):
    Path("arrays").mkdir()
    np.save("arrays/input.npy", np.zeros(3))
    os.link("photos/lime/0001.png", "linked.png")
    refusals = {
        "--keep-best best.onnx": "needs --held-out",
        "--held-out 20": "between 0 and 1",
        "--held-out 0.001": "leaves none to score",
        "--provider abacus --provider cpu": "no provider 'abacus'",
        "--save-every 0": "at least 1",
        "--held-out 0.5 --keep-best out.onnx": "-o and --keep-best name the same file",
        "--held-out 0.5 --keep-best step.onnx": "it holds the step graph",
        "--log step.onnx": "it holds the step graph",
        "--log a.png --plot ./a.png": "--log and --plot name the same file",
        "--log nowhere/log": "does not exist",
        "--plot curves.txt": "must end in one of .png",
        "--plot photos/lime/curves.png": "taken for part of the data",
        "--plot linked.png": "it holds the data",
        "--held-out arrays --log arrays/input.npy": "it holds the held-out data",
        "--data arrays --flip": "are for a folder of images",
        "--plot curves.png": "onnx-poolgrad[plot]",
    }
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for flags, message in refusals.items():
        if "[plot]" in message:
            monkeypatch.setitem(sys.modules, "matplotlib", None)
        assert main(words(flags)) == 2, flags
        assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before
