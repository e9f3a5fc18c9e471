"""A sample's side of a held-out split depends on that sample alone."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import onnx_poolgrad as pg
from tests.support.graphs import parse
from tests.support.images import write_images
from tests.support.probes import one_hot_rows, probe, trained_on, write_one_hot_images

# Written by version 0.1.0: `probe`, stopped in its second epoch on three quarters of the samples 0 to 39, in
# batches of 4. The .npy files have the weights with which that version ended the epoch.
BY_ORDER = Path(__file__).with_name("samples") / "split-by-order"
SOME, ALL = set(range(40)), set(range(48))
HELD_ROWS = {0, 1, 2, 3, 4, 6, 11, 13, 17, 23, 37, 39, 40, 41, 43}
HELD_IMAGES = {0, 3, 8, 10, 11, 20, 21, 23, 25, 26, 27, 29, 34, 45}


@pytest.fixture(scope="module")
def for_rows():
    return probe()


@pytest.fixture(scope="module")
def for_images():
    return probe("n, 3, 4, 4", classes=3)


def held_out(step, data, fraction=0.25):
    return trained_on(step, pg.hold_out(data, fraction)[1])


def test_rows_keep_their_side(for_rows, tmp_path):
    held = held_out(for_rows, one_hot_rows(range(48)))
    assert held == HELD_ROWS, "a change of the hash would move the samples of every run that is resumed"
    assert trained_on(for_rows, pg.hold_out(one_hot_rows(range(48)), 0.25)[0]) == ALL - held
    for numbers in (range(40), range(5, 48), range(47, -1, -1), [*range(48), *range(0, 48, 2)] * 2):
        assert held_out(for_rows, one_hot_rows(numbers)) == held & set(numbers)

    x, labels = one_hot_rows(range(48)).values()
    assert held_out(for_rows, {"labels": 1 - labels, "x": np.where(x, x, -0.0)}) == held
    np.savez(tmp_path / "data.npz", x=x.astype(np.uint8), labels=labels)
    assert held_out(for_rows, tmp_path / "data.npz") == held
    part = pg.hold_out(save_rows(tmp_path, range(30)), 0.25)[1]
    assert trained_on(for_rows, part) == held & set(range(30))
    save_rows(tmp_path, range(47, 9, -1))
    assert trained_on(for_rows, part) == held - set(range(10))


def save_rows(folder, numbers):
    for name, array in one_hot_rows(numbers).items():
        np.save(folder / name, np.asfortranarray(array, ">f8"))
    return folder


@pytest.mark.filterwarnings("ignore:.*--classes 2")
def test_images_keep_their_side(for_images, tmp_path):
    held = held_out(for_images, write_one_hot_images(tmp_path / "first", range(48)))
    assert held == HELD_IMAGES, "a change of the hash would move the samples of every run that is resumed"
    assert held_out(for_images, write_one_hot_images(tmp_path / "fewer", range(3, 40))) == held & set(
        range(3, 40)
    )
    other = write_one_hot_images(tmp_path / "other", range(48), "more/{}.bmp", ("ant", "dog", "cat"))
    assert held_out(for_images, other) == held
    write_one_hot_images(other, range(48), "copy of {}.png", compress_level=0)
    assert trained_on(for_images, pg.hold_out(other, 0.25)[0]) == ALL - held


def test_tagging_a_photo_does_not_move_it(for_images, tmp_path):
    trainer, tags = pg.Trainer(for_images, threads=1), Image.Exif()
    tags[0x010E] = "A holiday"
    for path in write_images(tmp_path / "pictures", 6).glob("*/*"):
        for folder, settings in (("plain", {}), ("tagged", {"exif": tags, "dpi": (9, 9), "comment": "new"})):
            (tmp_path / folder / path.parent.name).mkdir(parents=True, exist_ok=True)
            Image.open(path).save(tmp_path / folder / path.parent.name / f"{path.stem}.jpg", **settings)
    trainer.fit(tmp_path / "plain")
    plain, tagged = (pg.hold_out(tmp_path / folder, 0.5) for folder in ("plain", "tagged"))
    assert trainer.evaluate(plain[1]) == trainer.evaluate(tagged[1]) != trainer.evaluate(plain[0])


def test_padding_does_not_move_a_text():
    model = parse(
        """g (int64[n, t] ids, int64[n, t] attention_mask) => (float[n, 2] y) {
            e = Gather(w, ids) axis = Constant<value_ints = [1]>() m = Cast<to = 1>(attention_mask)
            u = Unsqueeze(m, axis) p = MatMul(u, e) y = Squeeze(p, axis)
        }"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros((49, 2), "f"), "w"))
    step, ids = pg.export_training_graph(model, optimizer="sgd"), np.arange(48)[:, None]
    padded = (np.pad(ids, [(0, 0), widths], constant_values=48) for widths in ((0, 0), (0, 3), (2, 0)))
    sides = [held_out(step, {"ids": x, "attention_mask": x < 48, "labels": ids[:, 0] % 2}) for x in padded]
    assert sides[0] == sides[1] == sides[2] != set()


def test_the_target_of_a_models_own_loss_does_not_move_a_row():
    model = parse(
        "g (float[n, 48] x, float[n, 1] y_true) => (float loss) "
        "{ y = MatMul(x, w) d = Sub(y, y_true) s = Mul(d, d) loss = ReduceMean<keepdims = 0>(s) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros((48, 1), "f"), "w"))
    step = pg.export_training_graph(model, loss_output="loss", optimizer="sgd")
    assert held_out(step, {"x": np.eye(48), "y_true": np.arange(1, 49)[:, None]}) == HELD_ROWS


def test_the_share_is_near_the_fraction_on_regular_data(for_rows):
    grid = np.float32(np.arange(4096)[:, None] >> np.arange(48) & 1)
    trainer, counts = pg.Trainer(for_rows, threads=1), []
    rest, held = pg.hold_out({"x": grid, "labels": np.zeros(4096, int)}, 0.1)
    for part in (held, pg.hold_out(rest, 0.1)[1], pg.hold_out(held, 0.5)[0]):
        trainer.fit(part, 1, 4096, on_step=lambda at: counts.append(at.samples))
    expected = 4096 * np.array([0.1, 0.09, 0.05])
    assert (abs(counts - expected) < 4 * np.sqrt(expected)).all()


def test_an_empty_side_is_explained(for_rows):
    with pytest.raises(pg.PoolGradError, match=r"9 samples, of which only 1 differ, leaves none to"):
        held_out(for_rows, one_hot_rows([3] * 9))
    with pytest.raises(pg.PoolGradError, match=r"leaves none to score.* such as") as caught:
        held_out(for_rows, one_hot_rows(range(5)), 0.001)
    assert held_out(for_rows, one_hot_rows(range(5)), float(str(caught.value).split()[-1]))


def test_a_larger_fraction_does_not_score_trained_samples(for_rows):
    trainer, data = pg.Trainer(for_rows, threads=1), one_hot_rows(range(48))
    trainer.fit(pg.hold_out(data, 0.25)[0])
    resumed = pg.Trainer(trainer.step_graph(), threads=1)
    assert resumed.evaluate(pg.hold_out(data, 0.2)[1]).loss == pytest.approx(np.log(2))
    with pytest.raises(pg.PoolGradError, match="has been trained on"):
        resumed.evaluate(pg.hold_out(data, 0.5)[1])


@pytest.mark.parametrize("kind", ["rows", "images"])
def test_a_run_that_split_by_order_keeps_its_split(kind, tmp_path):
    def data(numbers):
        shutil.rmtree(tmp_path / "photos", ignore_errors=True)
        return one_hot_rows(numbers) if kind == "rows" else write_one_hot_images(tmp_path / "photos", numbers)

    trainer = pg.Trainer(BY_ORDER / f"{kind}.onnx", threads=1)
    held = SOME - set(np.flatnonzero(trainer.state()["w"].any(1)))
    assert len(held) == 10
    trainer.fit(pg.hold_out(data(range(40)), 0.25)[0])
    np.testing.assert_allclose(trainer.state()["w"], np.load(BY_ORDER / f"{kind}-finished.npy"), atol=1e-7)

    saved = trainer.step_graph()
    assert held_out(saved, data(range(40))) == held
    assert held_out(saved, data(range(47, 1, -1))) == held - {0, 1}
    assert trained_on(saved, pg.hold_out(data(range(48)), 0.25)[0]) == ALL - held
    with pytest.raises(pg.PoolGradError, match="has been trained on"):
        held_out(saved, data(range(40)), 0.5)
