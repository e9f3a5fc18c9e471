"""Windows neither removes nor replaces a file that is open or mapped. Elsewhere, a stand-in acts alike."""

import errno
import gc
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.errors import FileError
from onnx_poolgrad.io import files, safe_writing
from onnx_poolgrad.io.checkpoints.reading import read_checkpoint
from onnx_poolgrad.io.checkpoints.writing import write_checkpoint
from onnx_poolgrad.io.models import writing
from tests.support.model_files import save_external
from tests.support.small_nets import net, normal, step_of

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="psutil cannot list mappings there")


@pytest.fixture(autouse=True)
def windows_rules(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(writing, "MOST_ABSORBED_BYTES", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temporary")))
    if sys.platform == "win32":
        return

    def refusing(change):
        def changed(*paths, dir_fd=None):
            folder = "" if dir_fd is None else f"/proc/self/fd/{dir_fd}"
            process = psutil.Process()
            held = {file.path for file in process.open_files() + process.memory_maps()}
            if held & {os.path.realpath(Path(folder, path)) for path in paths}:
                raise PermissionError(errno.EACCES, "the file is in use")
            change(*(Path(folder, path) for path in paths))

        return changed

    monkeypatch.setattr(files, "OPEN_FILES_ARE_LOCKED", True)
    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))


def test_saving_over_a_step_graph_leaves_one_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "MOST_INLINE_BYTES", 0)
    body = "h = MatMul(x, frozen) y = MatMul(h, w)"
    forward = net("(float[n, 256] x) => (float[n, 3] y)", body, frozen=(256, 256), w=(256, 3))
    step = step_of(forward, train=["w"], learning_rate=1e-3)
    unbroken, batch = pg.Trainer(step, threads=1), {"x": normal(2, 256), "labels": np.int64([0, 2])}
    path = save_external(step, tmp_path / "step.onnx", "step.onnx.data")
    for _ in range(3):
        trainer = pg.Trainer(path, threads=1)
        assert trainer.step(batch) == unbroken.step(batch)
        trainer.save(path)
        assert len(list(tmp_path.iterdir())) == 2
    assert trainer.step(batch) == unbroken.step(batch)


def test_a_session_s_temporary_copy_goes_after_the_session(tmp_path):
    table = normal(256, 256)
    model = net("(int64[n] x) => (float[n, 256] y)", "y = Gather(table, x)", table=table)
    path = save_external(model, tmp_path / "net.onnx")
    for _ in range(3):
        session = pg.create_session(path)
        np.testing.assert_equal(session.run(None, {"x": np.int64([7])})[0], table[[7]])
        assert len(list(Path(tempfile.gettempdir()).iterdir())) <= 1
        del session
        gc.collect()


def test_a_checkpoint_is_saved_over_the_file_that_it_came_from(tmp_path):
    original = read_checkpoint(Path(__file__).parents[2] / "models/ort-training/lenet_avg/checkpoint")
    write_checkpoint(original, path := tmp_path / "checkpoint")
    written = path.read_bytes()
    write_checkpoint(read_checkpoint(path), path)
    assert path.read_bytes() == written


def test_a_write_waits_for_a_reader(tmp_path, monkeypatch):
    (path := tmp_path / "file").write_bytes(b"old")
    with path.open("rb") as reader:
        monkeypatch.setattr(safe_writing.time, "sleep", lambda _: reader.close())
        with safe_writing.atomic_write(path) as file:
            file.write(b"new")
    assert path.read_bytes() == b"new"


def test_a_file_that_stays_open_is_kept_and_the_cause_named(tmp_path, monkeypatch):
    monkeypatch.setattr(safe_writing, "_PAUSES", [0])
    (path := tmp_path / "file").write_bytes(b"old")
    with (
        path.open("rb"),
        pytest.raises(FileError, match="has it open"),
        safe_writing.atomic_write(path) as file,
    ):
        file.write(b"new")
    assert [entry.read_bytes() for entry in tmp_path.iterdir()] == [b"old"]
