"""What goes wrong in an app gives an error with its cause, and changes nothing."""

import ctypes
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import safetensors.numpy

import onnx_poolgrad as pg
from onnx_poolgrad.cli.entry import main
from tests.support.c_trainer import CError, CTrainer, libraries
from tests.support.corpus import ROOT
from tests.support.small_nets import dense, normal, step_of
from tests.support.training import assert_same_bits

BATCH = {"x": normal(4, 4), "labels": np.array([0, 1, 2, 1])}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    onnx.save(step_of(dense(), optimizer="adamw", learning_rate=0.01), folder / "step.onnx")
    assert main(["bundle", str(folder / "step.onnx"), "-o", str(folder / "app")]) == 0
    return folder


@pytest.fixture
def app(made, tmp_path):
    return shutil.copytree(made / "app", tmp_path / "app")


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def state_after(c, app):
    c.call("save")
    return (app / "state.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"labels": np.array([0, 1, 3, 1])}, "'labels' holds 3, expected labels from 0 to 2, or -100"),
        ({"labels": np.array([0, -1, 2, 1])}, "'labels' holds -1"),
        ({"labels": np.full(4, -100)}, "none of its labels counts"),
        ({"labels": np.array([1])}, "numbers of samples differ: 4 in 'x', 1 in 'labels'"),
        ({"labels": np.int32([0, 1, 2, 1])}, "its type is int32.*'labels': int64"),
        ({"x": normal(4, 5)}, r"its shape is \[4, 5\]"),
        ({"x": normal(4, 4, 1)}, r"its shape is \[4, 4, 1\]"),
        ({"x": normal(0, 4), "labels": np.zeros(0, np.int64)}, "empty"),
        ({"x": np.full((4, 4), np.nan, "f")}, "'x' holds NaN"),
        ({"x": np.full((4, 4), -np.inf, "f")}, "'x' holds infinity"),
        ({"x": np.full((4, 4), 1e30, "f")}, "finite.*the step was not taken"),
        ({"w": normal(4, 3)}, "no input called 'w'"),
    ],
)
def test_a_bad_batch(app, made, change, cause):
    with CTrainer(app) as c, CTrainer(made / "app") as undisturbed:
        assert c.step(BATCH) == undisturbed.step(BATCH)
        before = state_after(c, app)
        with pytest.raises(CError, match=cause):
            c.step(BATCH | change)
        assert state_after(c, app) == before
        assert [c.step(BATCH) for _ in range(2)] == [undisturbed.step(BATCH) for _ in range(2)]


def test_an_input_that_is_missing_or_was_refused(app):
    with CTrainer(app) as c:
        with pytest.raises(CError, match="'labels' has not been fed"):
            c.step({"x": BATCH["x"]})
        c.step(BATCH)
        with pytest.raises(CError):
            c.feed({"labels": np.zeros(4, "f")})
        with pytest.raises(CError, match="'labels' was refused, as its type is float32"):
            c.step({})
        assert c.predict({})["y"].shape == (4, 3)


def test_bad_arguments(app):
    (base, library), size = libraries(), ctypes.c_size_t
    for arguments in ((None, bytes(app), 1), (base, None, 1), (base, bytes(app), -1), (base, b"nowhere", 1)):
        assert library.poolgrad_open(*arguments) is None
    assert b"nowhere is not a folder" in library.poolgrad_last_error()
    assert library.poolgrad_step(None, None) == library.poolgrad_save(None) == 1
    library.poolgrad_close(None)

    def dims(*sizes):
        return (ctypes.c_int64 * len(sizes))(*sizes), size(len(sizes))

    room = ctypes.create_string_buffer(64)
    calls = [
        ("`name` is NULL", "feed", None, 1, *dims(4, 4), room),
        ("data is NULL", "feed", b"x", 1, *dims(4, 4), None),
        ("dims are NULL", "feed", b"x", 1, None, size(2), room),
        ("negative size", "feed", b"x", 1, *dims(-4, 4), room),
        ("too large", "feed", b"x", 1, *dims(2**62, 4), room),
        ("type 99", "feed", b"x", 99, *dims(4, 4), room),
        ("is NULL", "inputs", None, None),
        ("is NULL", "get_weight", b"w", None, size(48)),
        ("48 bytes, not 64", "get_weight", b"w", room, size(64)),
        ("no weight called", "set_weight", b"optimizer/w/exp_avg", room, size(48)),
        ("holds NaN", "set_weight", b"w", b"\xff" * 48, size(48)),
        ("learning rate is -1", "set_learning_rate", ctypes.c_float(-1)),
    ]
    with CTrainer(app) as c:
        before = state_after(c, app)
        for cause, *call in calls:
            with pytest.raises(CError, match=cause):
                c.call(*call)
        assert state_after(c, app) == before


def test_each_file_that_is_damaged_truncated_or_missing_is_named(app):
    for name, whole in files_of(app).items():
        flipped = whole[:-20] + bytes([whole[-20] ^ 1]) + whole[-19:] if whole else b"x"
        for damaged in {flipped, whole[:-1], whole[: len(whole) // 2], b"", whole + b"x", None} - {whole}:
            (app / name).unlink() if damaged is None else (app / name).write_bytes(damaged)
            with pytest.raises(CError, match=name):
                CTrainer(app)
            (app / name).write_bytes(whole)


def test_a_later_format(app):
    manifest = app / "manifest.json"
    manifest.write_bytes(manifest.read_bytes().replace(b'"format":1', b'"format":2'))
    with pytest.raises(CError, match=r"format 2.*upgrade the library"):
        CTrainer(app)


@pytest.mark.parametrize(
    ("options", "ema", "cause"),
    [({"optimizer": "sgd"}, None, "another graph"), ({"eps": 0.1}, None, "eps is 0.1"), ({}, 0.9, "average")],
)
def test_the_state_of_another_graph(app, tmp_path, options, ema, cause):
    pg.Trainer(step_of(dense(), **{"optimizer": "adamw"} | options), ema=ema).save_state(tmp_path / "other")
    shutil.copy(tmp_path / "other", app / "state.safetensors")
    with pytest.raises(CError, match=cause):
        CTrainer(app)


def test_a_state_that_is_not_finite(app):
    with safetensors.safe_open(path := app / "state.safetensors", "numpy") as file:
        metadata = file.metadata()
    safetensors.numpy.save_file(
        safetensors.numpy.load_file(path) | {"w": normal(4, 3) * np.inf}, path, metadata
    )
    with pytest.raises(CError, match="'w' holds infinity"):
        CTrainer(app)


def test_a_second_trainer_cannot_save_over_the_first(app):
    with CTrainer(app) as first, CTrainer(app) as second:
        first.step(BATCH), second.step(BATCH), first.step(BATCH)
        saved = state_after(first, app)
        with pytest.raises(CError, match="another trainer has saved"):
            second.call("save")
        assert (app / "state.safetensors").read_bytes() == saved


def test_threads_take_turns(app, made):
    def work(number):
        c.step(BATCH), c.evaluate(BATCH), c.predict({}), c.call("save")
        with pytest.raises(CError, match=f"'name {number}'"):
            c.feed({f"name {number}": BATCH["x"]})

    with CTrainer(app) as c, CTrainer(made / "app") as alone, ThreadPoolExecutor(4) as pool:
        for _ in pool.map(work, range(24)):
            alone.step(BATCH)
        assert_same_bits(c.weights(), alone.weights())


@pytest.mark.skipif(sys.platform == "win32", reason="it limits the size of files")
@pytest.mark.parametrize("is_killed", [False, True], ids=["full disk", "kill"])
def test_a_save_that_breaks_off_leaves_the_old_state(app, is_killed):
    program = f"""if True:
        import resource, signal, numpy
        from tests.support.c_trainer import CTrainer
        c = CTrainer({str(app)!r})
        c.step({{"x": numpy.ones((1, 4), "f"), "labels": [1]}})
        signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if is_killed else "SIG_IGN"})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        c.call("save")"""
    before = files_of(app)
    ended = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=False
    )
    assert ended.returncode < 0 if is_killed else "state.safetensors.tmp: File too large" in ended.stderr
    assert files_of(app).keys() - before.keys() == ({"state.safetensors.tmp"} if is_killed else set())
    assert files_of(app).items() >= before.items()
    with CTrainer(app) as c:
        c.call("save")
    assert files_of(app).keys() == before.keys()


def test_the_command_keeps_what_an_app_has_trained(app, made, capsys):
    command = ["bundle", str(made / "step.onnx"), "-o", str(app)]
    assert main([*command, "--lr", "0.5"]) == 0
    with CTrainer(app) as c:
        c.step(BATCH), c.call("save")
    trained = files_of(app)
    assert main(command) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert files_of(app) == trained
    assert main([*command, "--overwrite", "--state", str(app / "state.safetensors"), "--ema", "0.9"]) == 0
    with CTrainer(app) as c:
        assert c.steps() == 1
    (app / "notes.txt").touch()
    assert main([*command, "--overwrite"]) == main([*command[:-1], str(made), "--overwrite"]) == 2
    assert list(app.parent.iterdir()) == [app]


def test_a_bundle_that_cannot_be_made_leaves_nothing(tmp_path):
    for options, cause in (({"seed_input": True}, "seed-input"), ({"class_weights": "balanced"}, "counted")):
        with pytest.raises(pg.PoolGradError, match=cause):
            pg.Trainer(step_of(dense(), **options)).save_bundle(tmp_path / "app")
    ended = pg.Trainer(step_of(dense()), schedule="cosine")
    ended.fit(BATCH)
    with pytest.raises(pg.PoolGradError, match="has ended after 1 updates"):
        ended.save_bundle(tmp_path / "app")
    assert not files_of(tmp_path)
