"""No command discards training that it was not told to discard."""

import contextlib
import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import onnx_poolgrad as pg
from onnx_poolgrad.cli import main
from onnx_poolgrad.cli.locking import locked
from onnx_poolgrad.cli.train.outputs import Outputs
from tests.support.graphs import parse
from tests.support.images import write_images
from tests.support.mpi import mpiexec
from tests.support.probes import one_hot_rows
from tests.support.training import stored

X = np.random.default_rng(0).standard_normal((32, 4), np.float32)
LABELS = X[:, :3].argmax(1)
BEST = "--held-out held.npz --keep-best best.onnx"


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    model = parse("g (float[n, 4] x) => (float[n, 3] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros((4, 3), "f"), "w"))
    with contextlib.chdir(folder := tmp_path_factory.mktemp("prepared")):
        onnx.save(model, "forward.onnx")
        onnx.save(pg.export_training_graph(model, optimizer="sgd", learning_rate=0.3), "step.onnx")
        np.savez("data.npz", x=X, labels=LABELS)
        np.savez("wrong.npz", x=X, labels=(LABELS + 1) % 3)
        np.savez("held.npz", x=X[:20], labels=LABELS[:20])
    return folder


@pytest.fixture(autouse=True)
def _in_a_folder_with_files(prepared, tmp_path):
    with contextlib.chdir(shutil.copytree(prepared, tmp_path / "work")):
        yield


def words(flags="", step="step.onnx"):
    return f"train {step} --data data.npz -o out.onnx --threads 1 --batch-size 8 {flags}".split()


def train(*given, **named):
    return main(words(*given, **named))


def interrupted(flags, steps=6):
    def after_step(self, original=Outputs.after_step):
        original(self)
        if self._steps == steps:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Outputs, "after_step", after_step)
        assert train(flags) == 130


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def weight(path="out.onnx"):
    return stored(onnx.load(path))["w"].tolist()


def best_loss(count=20):
    (y,) = onnxruntime.InferenceSession("best.onnx").run(None, {"x": X[:count]})
    return np.mean(np.log(np.exp(y).sum(1)) - y[np.arange(count), LABELS[:count]])


@pytest.mark.parametrize(("first", "second"), [("--save-every 2", ""), ("", "--overwrite")])
def test_an_unfinished_run_goes_on_or_is_left_alone(first, second, capsys):
    assert train("--epochs 3 -o straight.onnx") == 0
    interrupted(f"--epochs 3 {first}")
    before = files()
    for flags in ("--epochs 2", "--epochs 3 --lr 0.1 --save-every 2", "--epochs 3 --data wrong.npz"):
        assert train(flags) == 2
        assert "after 6 steps" in (message := capsys.readouterr().err)
        assert "--overwrite" in message
    assert files() == before
    assert train(f"--epochs 3 {second}") == 0
    assert "Going on" in capsys.readouterr().out
    assert weight() == weight("straight.onnx")
    assert files().keys() == before.keys()


def test_a_run_of_the_last_release_goes_on_with_its_split_and_its_best_model(capsys):
    """The samples are from the command below, 13 steps in; finished.npy has the weights at its end."""
    shutil.copytree(Path(__file__).with_name("samples") / "killed-0.1.0", ".", dirs_exist_ok=True)
    np.savez("data.npz", **one_hot_rows(range(40)))
    before = files()
    assert train("--held-out 0.25 --epochs 3 --batch-size 4 --save-every 2 --keep-best best.onnx") == 0
    assert "best.onnx is epoch 1," in capsys.readouterr().out
    np.testing.assert_allclose(weight(), np.load("finished.npy"), atol=1e-7)
    assert files() | {"out.onnx": b""} == before | {"out.onnx": b""}


def test_a_finished_run_is_kept_under_another_name(capsys):
    assert train("--inference-output plain.onnx") == 0
    first = files()
    assert train("--inference-output plain.onnx") == 0
    assert train("--held-out missing.npz") == 2
    assert files() == first
    assert train("--inference-output plain.onnx --lr 0.1") == 0
    assert "out.earlier-1.onnx" in capsys.readouterr().err
    second = files()
    assert [second[f"{name}.earlier-1.onnx"] for name in ("out", "plain")] == [
        first["out.onnx"],
        first["plain.onnx"],
    ]
    assert train("--inference-output plain.onnx", step="out.onnx") == 0
    assert train("--inference-output plain.onnx --lr 0.2 --overwrite") == 0
    assert files().keys() == second.keys()


def test_an_earlier_run_keeps_its_data_file_even_without_hard_links(monkeypatch):
    monkeypatch.setattr("onnx_poolgrad.io.models.writing.MOST_INLINE_BYTES", 0)
    monkeypatch.setattr("onnx_poolgrad.io.models.writing._SMALLEST_EXTERNAL", 48)
    monkeypatch.setattr(Path, "hardlink_to", lambda *_: os.link("nowhere", "nowhere"))
    weights = []
    for rate in (0.1, 0.2, 0.3):
        assert train(f"--lr {rate}") == 0
        weights.append(weight())
    assert Path("out.onnx.data").exists()
    assert [weight(f"out{name}.onnx") for name in (".earlier-1", ".earlier-2", "")] == weights


@pytest.mark.parametrize(
    "command",
    [
        "export forward.onnx -o out.onnx",
        "export out.onnx --inference -o out.onnx",
        "rewrite step.onnx -o out.onnx",
        "export forward.onnx -o state.safetensors",
        " ".join(words("-o state.safetensors")),
        " ".join(words("-o other.onnx --inference-output out.onnx")),
        " ".join(words("-o other.onnx --held-out held.npz --keep-best out.onnx")),
    ],
)
def test_any_output_keeps_a_checkpoint(command):
    assert train() == 0
    pg.Trainer("out.onnx").save_state("state.safetensors")
    before = files()
    assert main(command.split()) == 0
    assert files() != before
    assert set(before.values()) <= set(files().values())


def test_what_holds_no_training_is_just_replaced():
    names = {*files(), "out.onnx"}
    Path("out.onnx").write_text("notes")
    assert train() == main(["rewrite", "out.onnx", "--target", "standard", "-o", "out.onnx"]) == 0
    assert main(["export", "forward.onnx", "-o", "step.onnx"]) == 0
    assert train(f"--held-out held.npz --keep-best {os.devnull}", step="out.onnx") == 0
    assert train("-o other.onnx --log out.onnx") == 2
    assert files().keys() == names


@pytest.mark.parametrize("lora", [None, "w"])
def test_the_best_model_gives_way_only_to_a_better_one(lora, capsys):
    if lora:
        assert main(["export", "forward.onnx", "--lora", lora, "--lora-rank", "2", "-o", "step.onnx"]) == 0
    assert train(f"{BEST} --epochs 3 --lr 0.05") == 0
    best = files()["best.onnx"]
    shutil.copy("out.onnx", "good.onnx")
    shutil.copy("held.npz", "renamed.npz")
    worse = f"{BEST} --data wrong.npz --lr 0.05 --epochs 2"
    for step, flags in (
        ("out.onnx", "--held-out renamed.npz"),
        ("out.onnx", "--held-out data.npz"),
        ("step.onnx", ""),
    ):
        assert train(f"{worse} {flags}", step=step) == 0
        assert files()["best.onnx"] == best
    assert (
        f"stays as it was, since no epoch did better, held-out loss {best_loss():.4g}"
        in capsys.readouterr().out
    )

    loss = best_loss(32)
    assert train(f"{BEST} --held-out data.npz", step="good.onnx") == 0
    assert best_loss(32) < loss
    assert not Path("best.earlier-1.onnx").exists()
    assert train(f"{worse} --overwrite") == 0
    assert best_loss(32) > loss


def test_a_best_model_is_scored_again_when_photos_are_added(capsys):
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.1), nn.Flatten(), nn.Linear(144, 5)
    )
    example, mode = (torch.zeros(8, 3, 8, 8),), torch.onnx.TrainingMode.TRAINING
    torch.onnx.export(net, example, "forward.onnx", dynamo=False, training=mode, do_constant_folding=False)
    assert main(["export", "forward.onnx", "--classes", "3", "-o", "step.onnx"]) == 0
    write_images(Path("photos"), 6)
    flags = "--data photos --held-out 0.3 --keep-best best.onnx --mean 0.5 --flip"
    assert train(f"{flags} --lr 0.01 --epochs 2") == 0
    best = Path("best.onnx").read_bytes()
    shutil.copytree(write_images(Path("more"), 3, seed=1, suffix="bmp"), "photos", dirs_exist_ok=True)
    assert train(f"{flags} --lr 0") == 0
    assert "stays as it was" in capsys.readouterr().out
    assert Path("best.onnx").read_bytes() == best


def test_a_best_model_that_cannot_be_scored_is_kept(monkeypatch):
    monkeypatch.setattr("onnx_poolgrad.cli.train.best.holds_net", lambda *_: False)
    assert train(BEST) == 0
    best = files()["best.onnx"]
    Path("held.npz").rename("renamed.npz")
    assert train(f"{BEST} --held-out renamed.npz --data wrong.npz", step="out.onnx") == 0
    assert files()["best.onnx"] == best
    shutil.copy("wrong.npz", "renamed.npz")
    assert train(f"{BEST} --held-out renamed.npz --data wrong.npz", step="out.onnx") == 0
    assert files()["best.earlier-1.onnx"] == best != files()["best.onnx"]


def test_another_net_with_the_same_weights_is_not_taken_for_this_one():
    other = parse("g (float[n, 4] x) => (float[n, 3] y) { h = MatMul(x, w) y = Neg(h) }")
    other.graph.initializer.append(onnx.numpy_helper.from_array(9 * np.eye(4, 3, dtype="f"), "w"))
    onnx.save(other, "best.onnx")
    assert train(BEST) == 0
    assert onnx.load("best.earlier-1.onnx") == other
    assert best_loss() < np.log(3)


def test_a_live_run_owns_its_outputs_until_it_dies(capsys):
    flags = f"{BEST} --log log --save-every 1 --epochs 9999999"
    alias = "OUT.onnx" if sys.platform == "win32" else "link.onnx"
    if alias == "link.onnx":
        Path(alias).symlink_to("out.onnx")
    command = [sys.executable, "-m", "onnx_poolgrad", *words(flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as run:
        try:
            assert [run.stdout.readline()[:5] for _ in range(3)][-1] == b"epoch"
            for rival in (flags, f"-o {alias} --overwrite", "-o best.onnx", "-o other.onnx --log log"):
                assert train(rival) == 2
            assert main(["export", "forward.onnx", "-o", "out.onnx"]) == 2
            assert capsys.readouterr().err.count("another run that is still alive") == 5
        finally:
            run.kill()
    assert train(f"{BEST} --log log", step="out.onnx") == 0
    assert not [*Path().glob(".*.lock"), *Path().glob("other*")]


def test_ranks_share_one_claim():
    command = ["-n", "2", sys.executable, "-m", "onnx_poolgrad"]
    flags = f"{BEST} --epochs 3 --save-every 5"
    interrupted(flags)
    np.savez("held.npz", x=X, labels=LABELS)
    done = mpiexec(Path(), *command, *words(flags))
    assert done.returncode == 0, done.stderr
    assert "Going on" in done.stdout
    assert f"best.onnx is epoch 3, held-out loss {best_loss(32):.4g}" in done.stdout


def test_ranks_stop_together_at_anothers_output():
    with locked("out.onnx"):
        done = mpiexec(Path(), "-n", "2", sys.executable, "-m", "onnx_poolgrad", *words())
    assert done.returncode != 0
    assert "still alive" in done.stderr


def test_a_full_disk_is_named_and_nothing_is_left(monkeypatch, tmp_path, capsys):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    assert train() == 0
    before, scratch = files(), tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(os, "fsync", fail)
    for folder in (scratch, scratch / "missing"):
        monkeypatch.setattr("tempfile.tempdir", str(folder))
        assert train("--lr 0.1 --save-every 2") == 2
        assert "error: cannot write out.onnx: No space left" in capsys.readouterr().err
        assert (files(), list(scratch.iterdir())) == (before, [])


def test_a_full_disk_leaves_whole_lines_in_the_log(capsys):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        code = train(f"--epochs 5 --log log -o {os.devnull}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert code == 2
    assert "cannot write log" in capsys.readouterr().err
    assert [json.loads(line)["epoch"] for line in Path("log").read_text().splitlines()] == [1, 2]
