"""Sound pixels are read, and turned upright, whatever their metadata; the manual's snippet sees the same."""

import io
import re
import struct
import zlib

import numpy as np
import onnx
import pytest
from PIL import Image, features

import onnx_poolgrad as pg
from onnx_poolgrad.data.images.files import check_header, read_image
from onnx_poolgrad.data.images.preprocessing import Preprocessing
from tests.support.corpus import ROOT
from tests.support.graphs import parse
from tests.support.images import write_images

pytestmark = pytest.mark.filterwarnings("error")

RGB = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
TURNED, FAR = (274, 3, 1, 6), 2**30
# Each entry is a tag, a type, a count and a value. All say that the top is on the left.
ODD_TAGS = {
    "resolution as text": [TURNED, (282, 2, 3, b"72")],
    "resolution as one letter": [TURNED, (282, 2, 2, b"7"), (296, 3, 1, 2)],
    "maker beyond the end": [(271, 2, 40, FAR), TURNED],
    "unknown type": [(271, 99, 1, 0), TURNED],
    "lost directories": [TURNED, (34665, 4, 1, FAR), (34853, 2, 3, b"no")],
    "orientation as a long": [(274, 4, 1, 6)],
    "orientation as a byte": [(274, 1, 1, b"\6")],
    "orientation as text": [(274, 2, 2, b"6")],
}


def entry(order, tag, kind, count, value):
    value = value if isinstance(value, bytes) else struct.pack(order + ("H" if kind == 3 else "I"), value)
    return struct.pack(order + "HHI4s", tag, kind, count, value)


def exif(entries, order="<"):
    head = (b"II" if order == "<" else b"MM") + struct.pack(order + "HIH", 42, 8, len(entries))
    return head + b"".join(entry(order, *fields) for fields in entries) + bytes(4)


def encoded(kind, pixels=RGB, **settings):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()


def decoded(data):
    return np.asarray(Image.open(io.BytesIO(data)))


def png_with(kind, body, at=33, checksum=None):
    chunk = struct.pack(f">I{4 + len(body)}sI", len(body), kind + body, checksum or zlib.crc32(kind + body))
    return encoded("PNG")[:at] + chunk + encoded("PNG")[at:]


def jpeg_with(marker, body):
    return b"\xff\xd8\xff" + struct.pack(">BH", marker, len(body) + 2) + body + encoded("JPEG")[2:]


def tiff_with(entries):
    pixels_at = 14 + 12 * (7 + len(entries))
    layout = [(256, 3, 1, 8), (257, 3, 1, 6), (258, 3, 1, 8), (262, 3, 1, 2), (273, 4, 1, pixels_at)]
    return exif(sorted([*layout, (277, 3, 1, 3), (279, 4, 1, RGB.size), *entries])) + RGB.tobytes()


@pytest.fixture
def read(tmp_path):
    def read(data):
        (path := tmp_path / "photo.jpg").write_bytes(data)
        check_header(path)
        return np.asarray(read_image(path, "RGB"))

    return read


@pytest.mark.parametrize("entries", ODD_TAGS.values(), ids=ODD_TAGS)
def test_an_odd_tag_costs_neither_the_image_nor_its_orientation(entries, read):
    for tags in (exif(entries), exif(entries, ">")):
        as_text = b"Raw profile type exif\0\0" + zlib.compress(b"\nexif\n9\n" + tags.hex().encode())
        for data, expected in (
            (png_with(b"eXIf", tags), RGB),
            (png_with(b"eXIf", tags, at=-12), RGB),
            (png_with(b"zTXt", as_text), RGB),
            (encoded("WEBP", lossless=True, exif=tags), RGB),
            (jpeg_with(0xE1, b"Exif\0\0" + tags), decoded(encoded("JPEG"))),
            (tiff_with(entries), RGB),
        ):
            np.testing.assert_array_equal(read(data), np.rot90(expected, -1))


def test_all_eight_orientations(read):
    swapped = RGB.swapaxes(0, 1)
    shown = [RGB, RGB[:, ::-1], RGB[::-1, ::-1], RGB[::-1]]
    shown += [swapped, swapped[:, ::-1], swapped[::-1, ::-1], swapped[::-1]]
    for number, expected in enumerate([RGB, *shown, RGB]):
        np.testing.assert_array_equal(read(png_with(b"eXIf", exif([(274, 3, 1, number)]))), expected)
    xmp = b'XML:com.adobe.xmp\0\0\0\0\0<x tiff:Orientation="3"/>'
    np.testing.assert_array_equal(read(png_with(b"iTXt", xmp)), shown[2])


@pytest.mark.skipif("avif" not in features.get_supported(), reason="needs Pillow's AVIF codec")
def test_an_avif_file_with_damaged_exif(read):
    tags = Image.Exif()
    tags.update({274: 6, 271: "a maker"})
    sound = encoded("AVIF", exif=tags)
    for data in (sound, sound.replace(b"MM\0*\0\0\0\x08", b"MM\0*\x7f\0\0\x08")):
        np.testing.assert_array_equal(read(data), np.rot90(decoded(encoded("AVIF")), -1))


def test_other_odd_metadata_is_passed_over(read):
    for data in (
        png_with(b"eXIf", b"not EXIF"),
        png_with(b"eXIf", exif([TURNED])[:15]),
        png_with(b"tEXt", b"Title\0a bad checksum", checksum=1),
        png_with(b"tEXt", b"Raw profile type exif\0\nexif\n9\nno digits"),
        png_with(b"zTXt", b"Comment\0\0" + zlib.compress(bytes(2**21))),
        png_with(b"iCCP", b"profile\0\7"),
        png_with(b"pHYs", b"short"),
    ):
        np.testing.assert_array_equal(read(data), RGB)
    for marker, body in (
        (0xE1, b"Exif\0\0II"),
        (0xE2, b"ICC_PROFILE\0"),
        (0xE2, b"MPF\0?"),
        (0xED, b"Photoshop 3.0\x008BIM.."),
    ):
        np.testing.assert_array_equal(read(jpeg_with(marker, body)), decoded(encoded("JPEG")))


def test_damaged_pixels_are_still_refused(read):
    for data in (encoded("PNG"), encoded("JPEG"), tiff_with([])):
        for length in (3, 20, len(data) - 40):
            with pytest.raises(pg.PoolGradError, match="damaged"):
                read(data[:length])


def test_sixteen_bits_with_a_transparent_value(read):
    data = encoded("PNG", np.uint16([[0, 257 * 9, 257 * 70]]), transparency=257 * 9)
    assert read(data)[0, :, 0].tolist() == [0, 255, 70]


@pytest.mark.parametrize("declared", ["float[n, 3, 5, 7]", "float[n, 1, 5, 7]", "uint8[n, 5, 7, 3]"])
def test_the_manuals_snippet_feeds_what_training_saw(declared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = parse(
        f"g ({declared} x) => (float[n, 3] y) {{ c = Cast<to = 1>(x) f = Flatten(c) y = MatMul(f, w) }}"
    )
    size = np.prod([int(side) for side in re.findall(r", (\d)", declared)])
    weight = np.random.default_rng(0).normal(0, 0.1, (size, 3)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    trainer = pg.Trainer(pg.export_training_graph(model), threads=1)
    scaling = {"mean": 0.4, "deviation": 0.3} if declared.startswith("float") else {}
    trainer.fit(pg.ImageFolder(write_images(tmp_path / "all", 1), **scaling), 0)
    trainer.save("best.onnx", inference=True)
    snippet = re.search(r"```python\n(.*?)```", (ROOT / "docs/data.md").read_text("utf-8"), re.DOTALL)[1]

    pixels = np.random.default_rng(1).integers(256, size=(90, 130, 4), dtype=np.uint8)
    colours, deep = Image.fromarray(pixels[..., :3]), pixels[..., 0].astype(np.uint16) * 250
    turned = {"exif": b"Exif\0\0" + exif(ODD_TAGS["resolution as text"])}
    (tmp_path / "photos/lime").mkdir(parents=True)
    for image, kind, settings in (
        (Image.fromarray(pixels), "PNG", {}),
        (Image.fromarray(pixels[..., :2]), "PNG", {}),
        (Image.fromarray(deep), "PNG", {}),
        (Image.fromarray(deep), "PNG", {"transparency": int(deep[45, 65])}),
        (Image.fromarray(deep), "TIFF", {}),
        (Image.fromarray(np.float32(deep / 65535)), "TIFF", {}),
        (colours.quantize(9), "PNG", {"transparency": 0}),
        (colours.quantize(9), "GIF", {}),
        (colours.convert("1"), "PNG", {}),
        (colours.convert("L"), "JPEG", {}),
        (colours.convert("CMYK"), "JPEG", {}),
        (colours, "JPEG", turned),
        (colours, "PNG", turned),
        (colours, "WEBP", turned),
        (colours, "TIFF", {"tiffinfo": {274: 6}}),
    ):
        image.save("photos/lime/0000.png", kind, **settings)
        exec(snippet, found := {})
        (scores,) = found["scores"].astype(float)
        loss = np.logaddexp.reduce(scores) - scores[1]
        assert trainer.evaluate("photos").loss == pytest.approx(loss, rel=1e-5, abs=1e-5), (kind, image.mode)
        seen = Preprocessing(**found["how"]).read(tmp_path / "photos/lime/0000.png", None)
        np.testing.assert_allclose(found["pixels"], seen, atol=1e-6, err_msg=f"{kind} {image.mode}")
