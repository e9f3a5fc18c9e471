"""Reads an image as a viewer shows it."""

from __future__ import annotations

import contextlib
import importlib
import warnings
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

import numpy as np

from onnx_poolgrad.errors import FileError, UsageError
from onnx_poolgrad.files import reading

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


def require_pillow() -> None:
    try:
        importlib.import_module("PIL.Image")
    except ImportError as fault:
        raise UsageError(f"reading images needs Pillow ({fault}); install onnx-poolgrad[images]") from fault


def is_image_name(name: str) -> bool:
    return PurePath(name).suffix.lower() in _SUFFIXES


def check_header(path: Path) -> None:
    """For the main thread only, since it changes the warning filters."""
    require_pillow()
    with warnings.catch_warnings(action="ignore"), _opened(path):
        pass


def read_image(path: Path, mode: str, least_side: int) -> Image:
    """Upright, on white, in mode L or RGB. A JPEG may come smaller, which is faster, down to `least_side`."""
    from PIL import Image, ImageOps

    with _opened(path) as image:
        image.draft(None, (least_side, least_side))
        ImageOps.exif_transpose(image, in_place=True)
        if white := _WHITE.get(image.mode.split(";")[0]):  # `convert` would cut these off at 255.
            values = np.asarray(image, np.float32) / white
            if not 0 <= values.min() <= values.max() <= 1:
                raise FileError(f"its values do not all lie between 0 and {white}")
            image = Image.fromarray(np.rint(values * 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert(mode)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image]:
    from PIL import Image, UnidentifiedImageError

    Image.init()
    too_large = f"it has more than the limit of {MOST_PIXELS:,} pixels"
    with reading(path) as file:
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
