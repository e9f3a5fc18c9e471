"""Folders of images, judged by Pillow's and PyTorch's own steps."""

import json
import os
import shutil
import sys
import threading
import tracemalloc
import unicodedata

import numpy as np
import onnx
import pytest
import torch
from PIL import Image, ImageOps

import onnx_poolgrad as pg
from onnx_poolgrad.data.images.preprocessing import Preprocessing
from tests.support.images import TINTS, image_classifier, write_images
from tests.support.mpi import run_on_two_ranks
from tests.support.training import assert_same_bits

pytestmark = pytest.mark.filterwarnings("error::onnx_poolgrad.PoolGradWarning")

MEAN, DEVIATION = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)
RGB = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
GREY = RGB[..., 0]


def export(**settings):
    return pg.export_training_graph(image_classifier(**settings), optimizer="sgd", learning_rate=0.5)


@pytest.fixture(scope="module")
def step():
    return export()


@pytest.fixture
def folder(tmp_path):
    return write_images(tmp_path / "photos", 5)


def trained(step, data, epochs=1, **named):
    trainer = pg.Trainer(step, threads=1)
    trainer.fit(data, epochs, 4, **named)
    return trainer


def arrays_of(folder):
    paths = sorted(folder.glob("*/*.png"))
    images = np.float32([np.asarray(Image.open(path)) for path in paths]).transpose(0, 3, 1, 2) / 255
    return {"input": images, "labels": [list(TINTS).index(path.parent.name) for path in paths]}


def recorded(model):
    return {entry.key: json.loads(entry.value) for entry in model.metadata_props}


def prepared(path, dims=("n", 3, 6, 8), dtype=np.uint8, random=None, **options):
    preprocessing = Preprocessing.settle(dims, np.dtype(dtype), options, {})
    return preprocessing.read(path, preprocessing.window(random))


def test_a_folder_trains_as_its_arrays_do_and_the_model_records_how(step, folder):
    data = arrays_of(folder)
    assert_same_bits(trained(step, folder, 2).state(), trained(step, data, 2).state())

    data["input"] = (data["input"] - np.float32(MEAN)[:, None, None]) / np.float32(DEVIATION)[:, None, None]
    trainer = trained(step, pg.ImageFolder(folder, mean=MEAN, deviation=DEVIATION), 2)
    assert_same_bits(trainer.state(), trained(step, data, 2).state())
    assert pg.Trainer(trainer.step_graph()).evaluate(folder) == trainer.evaluate(data)
    assert recorded(trainer.inference_model()) == {
        "class_names": ["apple", "lime", "plum"],
        "image_preprocessing": {
            "size": [8, 8],
            "mode": "RGB",
            "layout": "NCHW",
            "divisor": 255,
            "mean": list(MEAN),
            "deviation": list(DEVIATION),
            "flip": False,
            "crop": 1,
        },
    }


def test_scaling_is_pytorchs_and_cuts_out_the_middle(tmp_path):
    pixels = np.random.default_rng(1).integers(256, size=(24, 48, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "wide.png")
    whole = torch.tensor(pixels).permute(2, 0, 1)[None].float()
    expected = torch.nn.functional.interpolate(whole, (8, 16), mode="bilinear", antialias=True)[0, ..., 4:12]
    ours = prepared(tmp_path / "wide.png", ("n", 3, "h", "w"), size=(8, 8))
    np.testing.assert_allclose(ours, expected, atol=1)
    np.testing.assert_array_equal(prepared(tmp_path / "wide.png", ("n", 8, 8, 3)), ours.transpose(1, 2, 0))


def test_a_large_jpeg_comes_out_as_if_decoded_whole(tmp_path):
    Image.fromarray(RGB).resize((803, 601), Image.Resampling.BICUBIC).save(tmp_path / "large.jpg")
    expected = ImageOps.fit(Image.open(tmp_path / "large.jpg"), (32, 32), Image.Resampling.BILINEAR)
    assert np.abs(prepared(tmp_path / "large.jpg", ("n", 32, 32, 3)) - expected).mean() < 2


def test_every_kind_of_image_reads_as_a_viewer_shows_it(tmp_path):
    image, grey = Image.fromarray(RGB), np.dstack([GREY] * 3)
    palette, is_clear = image.quantize(48), GREY < 100
    colours, alpha = np.asarray(palette.convert("RGB")), np.uint8(255 * ~is_clear)
    turned = Image.Exif()
    turned[0x0112] = 6
    kinds = [
        (image, "BMP", {}, RGB),
        (image, "WEBP", {"lossless": True}, RGB),
        (image.convert("CMYK"), "TIFF", {}, RGB),
        (Image.fromarray(np.rot90(RGB)), "PNG", {"exif": turned}, RGB),
        (Image.fromarray(np.rot90(RGB)), "TIFF", {"exif": turned}, RGB),
        (Image.fromarray(GREY), "PNG", {}, grey),
        (Image.fromarray(GREY.astype(np.uint16) * 257), "PNG", {}, grey),
        (Image.fromarray(np.float32(GREY / 255)), "TIFF", {}, grey),
        (Image.fromarray(is_clear), "PNG", {}, np.dstack([is_clear] * 3) * 255),
        (palette, "GIF", {}, colours),
        (palette, "PNG", {"transparency": 0}, np.where(np.asarray(palette)[..., None], colours, 255)),
        (Image.fromarray(np.dstack([RGB, alpha])), "PNG", {}, np.where(is_clear[..., None], 255, RGB)),
        (Image.fromarray(np.dstack([GREY, alpha])), "PNG", {}, np.where(is_clear[..., None], 255, grey)),
    ]
    path = tmp_path / "whatever.jpg"
    for source, kind, settings, expected in kinds:
        source.save(path, kind, **settings)
        np.testing.assert_array_equal(prepared(path, ("n", 6, 8, 3)), expected, f"{kind} {source.mode}")
    image.save(path, "PNG")
    np.testing.assert_array_equal(prepared(path, ("n", 1, 6, 8))[0], image.convert("L"))
    Image.fromarray(np.rot90(grey)).save(path, "JPEG", exif=turned, quality=100)
    np.testing.assert_allclose(prepared(path, ("n", 6, 8, 3)), grey, atol=2)


def test_flips_and_crops_stay_within_their_settings(tmp_path):
    path = tmp_path / "ramp.png"
    Image.fromarray(np.tile(np.arange(256, dtype=np.uint8), (256, 1))).save(path)
    randoms = map(np.random.default_rng, range(60))
    ends = np.array([prepared(path, ("n", 1, 64, 64), random=r, flip=True, crop=0.25)[0, 0] for r in randoms])
    widths = (ends[:, -1] - ends[:, 0]) / 252
    assert 20 < (widths < 0).sum() < 40
    assert 0.49 < abs(widths).min() < 0.6
    assert 0.9 < abs(widths).max() <= 1
    assert np.ptp(ends.min(1)) > 60


def test_a_folder_as_people_have_it_gives_the_bits_of_a_clean_one(step, folder, tmp_path):
    expected = trained(step, folder).state()
    (folder / "apple/0001.png").rename(folder / "apple/0001.PNG")
    (folder / "apple/0002.png").rename(folder / "apple/0002")
    (folder / "lime/more").mkdir()
    (folder / "lime/0004.png").rename(folder / "lime/more/Ünï [1].Jpeg")
    (folder / "lime/loop").symlink_to(folder)
    (folder / "lime/self").symlink_to("self")
    (folder / "plum").rename(tmp_path / "elsewhere")
    (folder / "plum").symlink_to(tmp_path / "elsewhere")
    for hidden in (".ipynb_checkpoints", "__MACOSX", "apple/@eaDir"):
        shutil.copytree(folder / "plum", folder / hidden)
    for stray in (".DS_Store", "README", "mean.npy", "apple/._0000.png", "apple/Thumbs.db", "lime/LICENSE"):
        (folder / stray).write_text("no image")
    assert_same_bits(trained(step, folder).state(), expected)


def test_unreadable_files_are_named_and_change_nothing(step, folder):
    expected = trained(step, folder).state()
    (folder / "apple/empty.jpg").touch()
    (folder / "apple/page.png").write_text("<html>404</html>")
    (folder / "apple/phone.HEIC").write_bytes(bytes(100))
    (folder / "lime/gone.png").symlink_to("nowhere")
    os.mkfifo(folder / "lime/pipe.png")
    (folder / "plum/large.pgm").write_bytes(b"P5 10000 9000 255 ")
    (folder / "plum/vast.pgm").write_bytes(b"P5 99999 99999 255 ")
    (folder / "berry").mkdir()
    shutil.copy(folder / "plum/0000.png", folder / "loose.png")
    with pytest.warns(pg.PoolGradWarning) as caught:
        assert_same_bits(trained(step, folder).state(), expected)
    named = ["empty.jpg", "page.png", "phone.HEIC", "berry", "gone.png", "pipe.png"]
    named += ["large.pgm: it has more than the limit", "vast.pgm: it has more than the limit", "loose.png"]
    assert all(name in str(warning.message) for name, warning in zip(named, caught, strict=True))


@pytest.mark.parametrize("shape", ["n, 3, 8, 8", "4, 3, 8, 8"])
def test_a_truncated_image_is_named_once_and_training_goes_on(shape, folder):
    step, path = export(shape=shape), folder / "lime/0002.png"
    data = arrays_of(folder)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.warns(pg.PoolGradWarning, match="0002.png: it is truncated") as caught:
        trainer = trained(step, folder, 2)
    assert len(caught) == 1
    data["input"][7] = data["input"][8]
    assert_same_bits(trainer.state(), trained(step, data, 2).state())
    with pytest.warns(pg.PoolGradWarning, match="0002.png"):
        scores = trainer.evaluate(folder)
    others = {name: np.delete(array, 7, 0) for name, array in data.items()}
    assert scores.loss == pytest.approx(trainer.evaluate(others).loss, rel=1e-5)


def test_a_folder_that_vanishes_ends_training_and_its_readers(step, folder):
    threads = threading.active_count()
    with pytest.warns(pg.PoolGradWarning), pytest.raises(pg.PoolGradError, match="nor the images after it"):
        trained(step, folder, 2, on_step=lambda progress: shutil.rmtree(folder, ignore_errors=True))
    assert threading.active_count() == threads


def test_flips_and_crops_resume_to_the_same_bits_and_never_touch_scores(step, folder):
    images = pg.ImageFolder(folder, flip=True, crop=0.5)
    straight = trained(step, images, 3)
    stopped = trained(step, images, 3, on_step=lambda at: (at.epoch, at.batch) == (2, 2))
    assert_same_bits(trained(stopped.step_graph(), folder, 2).state(), straight.state())
    assert not np.array_equal(trained(step, folder, 3).state()["k"], straight.state()["k"])
    assert straight.evaluate(images) == straight.evaluate(arrays_of(folder))


def test_a_folder_that_lacks_a_class_keeps_the_numbers_of_the_others(step, folder):
    (folder / "plum").rename(folder / "prünes")
    trainer = trained(step, folder)
    (folder / "prünes").rename(folder / "plum")
    shutil.rmtree(folder / "apple")
    expected = trainer.evaluate(arrays_of(folder))
    (folder / "plum").rename(folder / unicodedata.normalize("NFD", "PRÜNES"))
    assert trainer.evaluate(folder) == expected
    (folder / "lime").rename(folder / "pear")
    for call in (trainer.fit, trainer.evaluate):
        with pytest.raises(pg.PoolGradError, match="has 'pear', but the graph's classes are 'apple'"):
            call(folder)

    with pytest.warns(pg.PoolGradWarning, match="--classes 2"):
        again = trained(pg.export_training_graph(trainer.inference_model()), folder)
    assert recorded(again.inference_model())["class_names"] == ["PRÜNES", "pear"]


def test_folders_and_graphs_that_do_not_fit_are_refused(step, folder, tmp_path, monkeypatch):
    def assert_refused(message, path=folder, step=step, **options):
        with pytest.raises(pg.PoolGradError, match=message):
            pg.Trainer(step).fit(pg.ImageFolder(path, **options))

    assert_refused("has images but no sub-folders", folder / "apple")
    assert_refused("No such file", tmp_path / "missing")
    assert_refused("export with --classes 3", step=export(classes=2))
    assert_refused("gives only images and a class", step=pg.export_training_graph(image_classifier(), "mse"))
    assert_refused(r"size is \[9, 9\], but the graph takes \[n, 3, 8, 8\]", size=9)
    for name, value in [("size", 0), ("size", "big"), ("size", 10**6), ("deviation", 0), ("crop", 80)]:
        assert_refused(f"the image {name} is", **{name: value})
    assert_refused("divide mean and deviation by 255", mean=(124, 116, 104))
    assert_refused("one for each channel", mean=(0.5, 0.5))
    shutil.copytree(folder / "apple", tmp_path / "one/apple")
    assert_refused("only one class", tmp_path / "one")
    for split in ("Train", "val"):
        shutil.copytree(folder, tmp_path / "set" / split)
    assert_refused("not classes; name one, such as .*Train", tmp_path / "set")
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    assert_refused(r"onnx-poolgrad\[images\]")


def test_ten_times_the_images_take_no_more_memory_than_their_names(tmp_path):
    trainer, peaks = pg.Trainer(export(shape="n, 3, 64, 64"), threads=1), []
    for run, each in enumerate((4, 4, 40)):
        folder = write_images(tmp_path / str(run), each)
        tracemalloc.start()
        try:
            trainer.fit(folder, batch_size=4)
            trainer.evaluate(folder)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[2] - peaks[1] < 108 * 3 * 64 * 64  # Even as bytes, the new images would take this much.


def test_two_ranks_train_as_one_on_images_and_on_uneven_streams(step, folder, tmp_path):
    onnx.save(step, tmp_path / "step.onnx")
    data = {name: np.array(array) for name, array in arrays_of(folder).items()}
    np.savez(tmp_path / "data.npz", **data)
    run_on_two_ranks(
        tmp_path,
        """
        trainer, data = pg.Trainer("step.onnx", communicator=world), np.load("data.npz")
        trainer.fit(pg.ImageFolder("photos", flip=True, crop=0.5), 2, 7)
        cuts = [slice(0, 3), slice(8, 15)] if world.rank else [slice(3, 8)]
        stream = [(data["input"][cut], data["labels"][cut]) for cut in cuts]
        trainer.fit(stream, 2)
        scores = [trainer.evaluate(source).loss for source in ("photos", stream)]
        np.savez(f"{world.rank}.npz", scores=scores, **trainer.state())
        """,
    )
    alone = pg.Trainer(step)
    alone.fit(pg.ImageFolder(folder, flip=True, crop=0.5), 2, 7)
    alone.fit([(data["input"][cut], data["labels"][cut]) for cut in (slice(8), slice(8, 15))], 2)
    first, second = (dict(np.load(tmp_path / f"{rank}.npz")) for rank in (0, 1))
    assert_same_bits(first, second)
    for name, value in (alone.state() | {"scores": [alone.evaluate(data).loss] * 2}).items():
        np.testing.assert_allclose(first[name], value, atol=1e-5)
