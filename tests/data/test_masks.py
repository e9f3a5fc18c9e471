"""A folder of images and masks trains as the same pixels in arrays do."""

import json

import numpy as np
import pytest
from PIL import Image

import onnx_poolgrad as pg
from tests.support.images import PAINTS, class_maps, segmenter, write_segments

MAPS = class_maps(6)
PIXELS = PAINTS[MAPS].transpose(0, 3, 1, 2) / np.float32(255)


def trainer_of(net=None, *loss, **options):
    return pg.Trainer(pg.export_training_graph(net or segmenter(), *loss, **options), threads=1)


def with_palette(values, colours):
    image = Image.fromarray(np.uint8(values))
    image.putpalette(np.ravel(colours).tolist())
    return image


def shrunk(values):
    """A palette of the greys that occur, as a PNG optimiser leaves it."""
    greys = np.unique(values)[::-1]
    return with_palette((values[..., None] == greys).argmax(-1), greys.repeat(3))


FORMS = {
    "numbers": (lambda x: Image.fromarray(np.uint8(x)), MAPS),
    "16 bits": (lambda x: Image.fromarray(np.uint16(x)), MAPS),
    "equal channels": (lambda x: Image.fromarray(np.uint8(x)).convert("RGBA"), MAPS),
    "twice the size": (lambda x: Image.fromarray(np.uint8(x).repeat(2, 0).repeat(2, 1)), MAPS),
    "palette": (lambda x: with_palette(x, PAINTS), MAPS),
    "grey palette": (lambda x: with_palette(x, np.repeat([0, 127, 255], 3)), MAPS),
    "shrunk": (shrunk, MAPS),
    "0 and 255": (lambda x: Image.fromarray(np.uint8(x > 0) * 255), np.minimum(MAPS, 1)),
    "one bit": (lambda x: Image.fromarray(x > 0), np.minimum(MAPS, 1)),
    "255 beside numbers": (
        lambda x: Image.fromarray(np.uint8(np.where(x == 2, 255, x))),
        np.where(MAPS == 2, -100, MAPS),
    ),
}


@pytest.fixture(scope="module")
def trainer():
    return trainer_of()


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_mask_gives_its_classes(trainer, tmp_path, form):
    save, labels = FORMS[form]
    scores = trainer.evaluate(write_segments(tmp_path, MAPS, save))
    assert scores == trainer.evaluate({"image": PIXELS, "labels": labels})
    assert scores.mean_iou is not None


@pytest.mark.parametrize("channels", [1, 3])
def test_bce_takes_one_channel_or_one_for_each_class(tmp_path, channels):
    trainer = trainer_of(segmenter(channels), "bce")
    folder = write_segments(tmp_path, MAPS, FORMS["0 and 255" if channels == 1 else "numbers"][0])
    target = MAPS[:, None] > 0 if channels == 1 else MAPS[:, None] == np.arange(3)[:, None, None]
    assert trainer.evaluate(folder) == trainer.evaluate({"image": PIXELS, "target": target})


def test_flips_and_crops_move_both(tmp_path):
    """A net that reads each pixel's class off its colour stays right, but for the blended edges."""
    net = segmenter(weights=np.linalg.inv(PAINTS / 255).T * 20)
    trainer = pg.Trainer(pg.export_training_graph(net), learning_rate=0, threads=1)
    folder = write_segments(tmp_path, MAPS.repeat(8, 1).repeat(12, 2))
    plain, *moved = [
        trainer.fit(pg.ImageFolder(folder, size=(32, 40), flip=flip, crop=crop))[0]
        for flip, crop in ((False, 1), (True, 0.3), (True, 0.3))
    ]
    assert max(moved) < 0.05 and len({plain, *moved}) == 3
    assert json.loads(trainer.metadata["image_preprocessing"])["stretch"]


@pytest.mark.parametrize("shape", ["n, 3, 16, 16", "n, 3, h, w"])
def test_a_net_may_answer_at_half_the_size(tmp_path, shape):
    trainer = trainer_of(segmenter(shape=shape, stride=2))
    folder = write_segments(tmp_path, MAPS.repeat(2, 1).repeat(2, 2))
    assert trainer.evaluate(folder) == trainer.evaluate(
        {"image": PIXELS.repeat(2, 2).repeat(2, 3), "labels": MAPS}
    )


def test_the_meaning_of_255_is_kept_for_later_folders(tmp_path):
    trainer = trainer_of()
    trainer.fit(write_segments(tmp_path / "a", MAPS, FORMS["255 beside numbers"][0]))
    later = write_segments(tmp_path / "b", MAPS, FORMS["0 and 255"][0])
    assert trainer.evaluate(later) == trainer.evaluate(
        {"image": PIXELS, "labels": np.minimum(MAPS, 1) * -100}
    )


@pytest.mark.parametrize(
    ("name", "mask", "message"),
    [
        ("0.png", Image.fromarray(PAINTS[MAPS[0]]), "holds colours"),
        ("0.png", Image.fromarray(np.uint8(MAPS[0]) * 64), r"0\.png holds 64, but the graph has 2 classes"),
        ("0.png", Image.new("L", (8, 24)), "8 by 24 pixels"),
        ("0.png", Image.new("RGBA", (8, 8)), "transparent"),
        ("0.png", Image.new("L", (8, 8), 255), "holds 0 and 255, and .* class numbers"),
        ("0.png", with_palette(MAPS[0] > 0, PAINTS[::-1][1:]), "the palettes of"),
        ("0.png", with_palette(MAPS[0] > 0, PAINTS[::2]), "the palettes of"),
        ("0.jpg", Image.new("L", (8, 8)), "JPEG blurs"),
        ("other.png", Image.new("L", (8, 8)), r"0\.png has no mask"),
    ],
)
def test_doubtful_masks_are_refused(tmp_path, name, mask, message):
    save = FORMS["palette" if "palette" in message else "numbers"][0]
    write_segments(tmp_path, np.minimum(MAPS, 1), save)
    (tmp_path / "masks/0.png").unlink()
    mask.save(tmp_path / "masks" / name)
    with pytest.raises(pg.PoolGradError, match=message):
        trainer_of(segmenter(2)).fit(tmp_path)
