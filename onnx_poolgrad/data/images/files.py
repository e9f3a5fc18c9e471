"""Reads an image as a viewer shows it."""

from __future__ import annotations

import contextlib
import importlib
import io
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from onnx_poolgrad.data.fingerprints import hash_bytes
from onnx_poolgrad.data.images.metadata import ORIENTATION, jpeg_scans, orientation_in, without_metadata
from onnx_poolgrad.errors import FileError, needing_extra
from onnx_poolgrad.io.files import reading

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS = 80_000_000

# The content decides, whatever the suffix. Of Pillow's other formats, some start an outside program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
_SUFFIXES |= {".pbm", ".pgm", ".ppm", ".pnm"}
# Pictures too, so their owner should hear that they are left out.
_SUFFIXES |= {
    ".heic",
    ".heif",
    ".jxl",
    ".jp2",
    ".tga",
    ".svg",
    ".psd",
    ".dcm",
    ".dng",
    ".cr2",
    ".nef",
    ".arw",
}

_WHITE = {"I": 2**16 - 1, "F": 1}
_MOST_READERS, _FILES_AT_ONCE = 8, 256
_MOST_BYTES_AT_ONCE = 2**28
"""A larger file is left on the disk, with its metadata."""


def require_pillow() -> None:
    with needing_extra("images", "reading images"):
        importlib.import_module("PIL.Image")


def is_image_name(name: str) -> bool:
    return PurePath(name).suffix.lower() in _SUFFIXES


def reader_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_READERS))


def check_header(path: Path) -> None:
    """For the main thread only, since it changes the warning filters."""
    require_pillow()
    with warnings.catch_warnings(action="ignore"), reading(path) as file:
        try:
            with _opened(path, file):
                return
        except FileError:  # Only now is the whole file worth reading.
            with _opened(path, _parted(file)[0]):
                return


def read_image(path: Path, mode: str, least_side: int = MOST_PIXELS) -> Image:
    """Upright, on white, in mode L or RGB. A JPEG may come smaller, which is faster, down to `least_side`."""
    from PIL import Image

    def shown(image: Image.Image) -> Image.Image:
        image = _in_eight_bits(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert(mode)

    return read_upright(path, shown, least_side)


def read_upright(path: Path, convert: Callable[[Image], Image], least_side: int = MOST_PIXELS) -> Image:
    """`convert` makes a new image from the file's."""
    from PIL import ImageOps

    with reading(path) as file:
        bare, blocks = _parted(file)
        with _opened(path, bare) as image:
            image.draft(None, (least_side, least_side))
            image.load()
            if image.format != "TIFF":  # Pillow turns that by whatever metadata it has seen.
                blocks += [x for key in ("exif", "xmp") if isinstance(x := image.info.get(key), bytes)]
            image = convert(image)
    image.info.clear()  # Pillow would parse the metadata there again.
    image.getexif()[ORIENTATION] = orientation_in(blocks)
    ImageOps.exif_transpose(image, in_place=True)
    return image


def image_fingerprints(paths: Iterable[Path]) -> Iterator[int]:
    paths = iter(paths)
    with reader_threads() as readers:
        while some := list(itertools.islice(paths, _FILES_AT_ONCE)):
            yield from readers.map(_fingerprint, some)


def _fingerprint(path: Path) -> int:
    """Of the pixels, or of their code where another version of the decoder may round them otherwise."""
    data = b""
    with contextlib.suppress(FileError):  # Training will name the file, and leave it out.
        with reading(path) as file:
            data = file.read(_MOST_BYTES_AT_ONCE)
        if not (scans := jpeg_scans(data)) and not data.startswith(b"ftyp", 4):
            return hash_bytes(read_image(path, "RGB").tobytes())
        data = scans or data
    return hash_bytes(data)


def _in_eight_bits(image: Image) -> Image:
    """`convert` would cut the values off at 255."""
    from PIL import Image

    if not (white := _WHITE.get(image.mode.split(";")[0])):
        return image
    values = np.array(image, np.float32)
    if "transparency" in image.info:
        values[values == image.info["transparency"]] = white
    if not 0 <= values.min() <= values.max() <= white:
        raise FileError(f"its values do not all lie between 0 and {white}")
    return Image.fromarray(np.rint(values / white * 255).astype(np.uint8))


def _parted(file: BinaryIO) -> tuple[BinaryIO, list[bytes]]:
    """The file without its metadata, and that."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if size > _MOST_BYTES_AT_ONCE:
        return file, []
    data, blocks = without_metadata(file.read())
    return io.BytesIO(data), blocks


@contextlib.contextmanager
def _opened(path: Path, file: BinaryIO) -> Iterator[Image]:
    from PIL import Image, UnidentifiedImageError

    Image.init()
    too_large = f"it has more than the limit of {MOST_PIXELS:,} pixels"
    try:
        with Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            if image.width * image.height > MOST_PIXELS:
                raise FileError(too_large)
            yield image
    except FileError as fault:
        raise FileError(f"cannot read {path}: {fault}") from fault
    except Image.DecompressionBombError as fault:
        raise FileError(f"cannot read {path}: {too_large}") from fault
    except UnidentifiedImageError as fault:
        raise FileError(f"cannot read {path}: it is damaged, or none of {', '.join(_FORMATS)}") from fault
    except MemoryError:
        raise
    except Exception as fault:  # Pillow's decoders share no narrower base
        raise FileError(f"cannot read {path}: it is truncated or damaged ({fault})") from fault
