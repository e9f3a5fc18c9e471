import errno
import itertools
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from onnx_poolgrad.cli import main
from onnx_poolgrad.errors import FileError
from onnx_poolgrad.io.models import load_model, load_weights, save_model, session_source, to_proto, writing
from tests.support.graphs import parse
from tests.support.model_files import contents, save_external, stored_weight, weighted_model


@pytest.fixture
def large(monkeypatch):
    """Every model is treated as one over 2 GB is."""
    monkeypatch.setattr(writing, "MOST_INLINE_BYTES", 0)


@pytest.fixture(params=["one file", "with a data file"])
def any_size(request):
    if request.param == "with a data file":
        request.getfixturevalue("large")


@pytest.fixture
def old_output(tmp_path):
    save_model(load_model(weighted_model(1)), tmp_path / "out.onnx")
    return tmp_path / "out.onnx"


def test_small_external_weights_move_into_the_model(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    save_model(
        load_model(save_external(weighted_model(3), tmp_path / "in.onnx")), tmp_path / "elsewhere/out.onnx"
    )
    assert list(contents(tmp_path / "elsewhere")) == ["out.onnx"]
    assert stored_weight(tmp_path / "elsewhere/out.onnx") == 3


def test_large_external_weights_stream_into_any_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "MOST_ABSORBED_BYTES", 2**20)
    source, output = (
        save_external(weighted_model(3, 4096), tmp_path / "in.onnx"),
        tmp_path / "ü ber" / "mödel.ONNX",
    )
    output.parent.mkdir()
    tracemalloc.start()
    save_model(load_model(source), output)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < (tmp_path / "weights.bin").stat().st_size / 3
    (tmp_path / "weights.bin").unlink()
    assert sorted(path.name for path in output.parent.iterdir()) == ["mödel.ONNX", "mödel.ONNX.data"]
    assert stored_weight(output) == 3


@pytest.mark.parametrize("location", ["model.onnx.data", "weights.bin"])
def test_the_output_may_be_the_input(any_size, tmp_path, location):
    path = save_external(weighted_model(3), tmp_path / "model.onnx", location)
    for _ in range(3):
        assert main(["rewrite", str(path), "-o", str(path)]) == 0
        assert stored_weight(path) == 3
    data_files = {
        tensor.external_data[0].value
        for tensor in onnx.load(path, load_external_data=False).graph.initializer
        if tensor.external_data
    }
    assert set(contents(tmp_path)) - {"weights.bin"} == {"model.onnx", *data_files}


def test_a_model_is_usable_after_it_replaced_its_own_files(any_size, tmp_path):
    path = save_external(weighted_model(3), tmp_path / "model.onnx", "model.onnx.data")
    model = load_model(path)
    for _ in range(3):
        save_model(model, path)
    assert to_proto(model).graph.initializer[0].raw_data == weighted_model(3).graph.initializer[0].raw_data


def test_a_backup_keeps_its_data_file(large, old_output):
    backup = shutil.copy(old_output, old_output.with_name("backup"))
    save_model(load_model(weighted_model(2)), old_output)
    assert (stored_weight(backup), stored_weight(old_output)) == (1, 2)


def test_data_that_changed_under_a_model_is_not_read(tmp_path):
    path = save_external(weighted_model(1), tmp_path / "in.onnx")
    lazy, loaded = load_model(path), load_model(path)
    load_weights(loaded)
    (tmp_path / "new").write_bytes(bytes((tmp_path / "weights.bin").stat().st_size))
    (tmp_path / "new").replace(tmp_path / "weights.bin")
    assert to_proto(loaded).graph.initializer[0].raw_data == weighted_model(1).graph.initializer[0].raw_data
    with pytest.raises(FileError, match=r"weights\.bin has changed"):
        to_proto(lazy)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_at_any_step_leaves_one_whole_model_and_no_litter(
    any_size, old_output, monkeypatch, failure
):
    before, new, real_fsync = contents(old_output.parent), load_model(weighted_model(2)), os.fsync
    for step in itertools.count():
        calls = itertools.count()

        def fsync(descriptor, step=step, calls=calls):
            if next(calls) == step:
                raise failure
            real_fsync(descriptor)

        monkeypatch.setattr(os, "fsync", fsync)
        try:
            save_model(new, old_output)
        except (FileError, KeyboardInterrupt) as error:
            assert error is failure or "No space left" in str(error)
        if stored_weight(old_output) == 2:
            break
        assert contents(old_output.parent) == before
    assert step > 0
    assert not [name for name in contents(old_output.parent) if name.endswith(".tmp")]


# Forks once for each file operation of a save, and the child is killed as it is about to make that one.
KILLER = """
import itertools, os, shutil, signal, sys
from pathlib import Path
from onnx_poolgrad.io.models import load_model, save_model, writing
writing.MOST_INLINE_BYTES = 0
root = Path(sys.argv[1])
new = load_model(root / "new.onnx")
for step in itertools.count():
    folder = shutil.copytree(root / "old", root / f"step{step:03}")
    if not os.fork():
        events = itertools.count()
        def die(event, _):
            if event in ("open", "os.rename", "os.remove", "os.chmod") and next(events) == step:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(die)
        save_model(new, folder / "out.onnx")
        os._exit(0)
    if not os.WIFSIGNALED(os.wait()[1]):
        break
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_kill_at_any_step_leaves_the_old_pair_or_the_new(tmp_path):
    (tmp_path / "old").mkdir()
    save_external(weighted_model(1), tmp_path / "old/out.onnx", "out.onnx.data")
    onnx.save(weighted_model(2, size=50), tmp_path / "new.onnx")
    subprocess.run([sys.executable, "-c", KILLER, tmp_path], check=True)
    weights = [stored_weight(folder / "out.onnx") for folder in sorted(tmp_path.glob("step*"))]
    assert weights == sorted(weights)
    assert weights.count(1) > 4 and weights.count(2) > 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_permissions_are_kept_or_follow_the_umask(any_size, tmp_path):
    previous = os.umask(0o027)
    try:
        save_model(load_model(weighted_model()), tmp_path / "out.onnx")
    finally:
        os.umask(previous)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o640}
    (tmp_path / "out.onnx").chmod(0o600)
    save_model(load_model(weighted_model()), tmp_path / "out.onnx")
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
def test_a_symbolic_link_is_followed(any_size, old_output):
    link = old_output.with_name("latest.onnx")
    link.symlink_to(old_output.name)
    save_model(load_model(weighted_model(2)), link)
    assert link.is_symlink()
    assert stored_weight(old_output) == 2


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
def test_a_link_that_would_part_a_model_from_its_data_is_refused(large, old_output):
    (folder := old_output.parent / "links").mkdir()
    (folder / "latest.onnx").symlink_to(old_output)
    with pytest.raises(FileError, match="link into another directory"):
        save_model(load_model(weighted_model(2)), folder / "latest.onnx")
    assert stored_weight(old_output) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs mkfifo")
def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    save_model(load_model(weighted_model(size=4)), pipe)
    with os.fdopen(reader, "rb") as file:
        assert onnx.load_from_string(file.read()).graph.node[1].name == "back"
    assert pipe.is_fifo()


def test_tensors_in_attributes_subgraphs_and_functions_survive_to_a_session(any_size, tmp_path):
    constant = f"Constant<value = float[2000] {{{','.join(['1.5'] * 2000)}}}>()"
    text = f"""g (bool c) => (float[2000] y) {{
        a = local.f()
        b = If(c) <then_branch = t () => (p) {{ p = {constant} }}, else_branch = e () => (q) {{ q = Neg(a) }}>
        y = Add(a, b)
    }}
    <domain: "local", opset_import: ["": 17]> f () => (r) {{ r = {constant} }}"""
    proto = parse(text, domains=["local"])
    for node in (proto.functions[0].node[0], proto.graph.node[1].attribute[0].g.node[0]):
        node.attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.full(2000, 1.5, np.float32)))
    model = load_model(save_external(proto, tmp_path / "in.onnx"))
    assert (tmp_path / "weights.bin").stat().st_size >= 16000
    with session_source(model) as source:
        session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    if isinstance(source, str):
        assert not Path(source).exists()
        assert sys.platform == "win32" or not Path(source).with_suffix(".data").exists()
    np.testing.assert_array_equal(session.run(None, {"c": np.array(True)})[0], np.full(2000, 3))
