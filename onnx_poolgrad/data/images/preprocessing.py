"""How an image becomes a net's input."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from onnx_poolgrad.data.images.files import MOST_PIXELS, read_image
from onnx_poolgrad.errors import DataError, UsageError
from onnx_poolgrad.format.metadata import json_entry
from onnx_poolgrad.graph.facts import Dim, shape_text
from onnx_poolgrad.graph.known_values import Array

if TYPE_CHECKING:
    from PIL.Image import Image

PREPROCESSING_KEY = "image_preprocessing"
DEFAULT_SIDE = 224

_MODES: dict[Dim, str] = {1: "L", 3: "RGB"}
_OPTIONS = ("size", "mean", "deviation", "flip", "crop")
_DECODED_MARGIN = 3
"""An image decoded at this multiple of its final size scales down as the whole one would."""


class Window(NamedTuple):
    """The part of an image that the net sees. Its place is given as shares of the room around it."""

    area: float = 1.0
    across: float = 0.5
    down: float = 0.5
    is_mirrored: bool = False


@dataclass(frozen=True)
class Preprocessing:
    size: tuple[int, int]
    """Height and width."""
    mode: str
    layout: str
    divisor: int
    """Each byte becomes (byte / divisor - mean) / deviation."""
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    flip: bool = False
    crop: float = 1.0
    stretch: bool = False
    """Whether the whole image is scaled to `size`, as for segmentation, and not only its middle."""

    @classmethod
    def settle(
        cls, dims: Sequence[Dim], dtype: np.dtype[Any], given: Mapping[str, Any], metadata: Mapping[str, str]
    ) -> Preprocessing:
        """For an input of this shape and type. What is not `given` is as the metadata records it."""
        is_last = dims[1] not in _MODES and dims[3] in _MODES
        channels, *sides = (dims[3], *dims[1:3]) if is_last else dims[1:]
        channels = channels if isinstance(channels, int) else 3
        if channels not in _MODES:
            raise DataError(f"an image has 1 or 3 channels, but the graph takes {shape_text(dims)}")
        options = recorded_options(metadata) | dict(given)
        wanted = options.pop("size", (DEFAULT_SIDE, DEFAULT_SIDE))
        height, width = (a if isinstance(a, int) else b for a, b in zip(sides, wanted, strict=True))
        if "size" in given and wanted != (height, width):
            raise UsageError(f"the image size is {list(wanted)}, but the graph takes {shape_text(dims)}")
        takes_bytes = dtype.kind in "iu"
        for name, neutral in (("mean", 0.0), ("deviation", 1.0)):
            values = options.get(name, (neutral,))
            if len(values) not in (1, channels):
                raise UsageError(
                    f"the {name} has {len(values)} numbers, but the graph takes {shape_text(dims)}"
                )
            if takes_bytes and set(values) != {neutral}:
                raise UsageError(f"the graph takes images as {dtype}, to which no {name} can be applied")
            options[name] = values * (channels // len(values))
        if takes_bytes and np.iinfo(dtype).max < 255:
            raise DataError(f"the graph takes images as {dtype}, which cannot hold 0 to 255")
        layout = "NHWC" if is_last else "NCHW"
        return cls((height, width), _MODES[channels], layout, 1 if takes_bytes else 255, **options)

    def to_json(self) -> str:
        return json.dumps({name: x for name, x in vars(self).items() if name != "stretch" or x})

    def window(self, random: np.random.Generator | None) -> Window:
        """Only with `random` is an image flipped and cropped."""
        if random is None:
            return Window()
        is_mirrored = random.random() < 0.5 and self.flip
        area, across, down = random.uniform([self.crop, 0, 0], 1) if self.crop < 1 else Window()[:3]
        return Window(area, across, down, is_mirrored)

    def read(self, path: Path, window: Window | None = None) -> Array:
        """One sample."""
        from PIL import Image

        window = window or Window()
        side = math.ceil(_DECODED_MARGIN * max(self.size) / math.sqrt(window.area))
        image = read_image(path, self.mode, side)
        pixels = np.atleast_3d(
            self.cut(image, window, self.size, Image.Resampling.BILINEAR).astype(np.float32)
        )
        mean, deviation = np.array([self.mean, self.deviation], np.float32)
        values: Array = (pixels / self.divisor - mean) / deviation
        return np.ascontiguousarray(values if self.layout == "NHWC" else values.transpose(2, 0, 1))

    def cut(self, image: Image, window: Window, size: tuple[int, int], resampling: int) -> Array:
        """The window's pixels, scaled to this height and width."""
        height, width = (image.height, image.width) if self.stretch else size
        zoom = min(image.width / width, image.height / height) * math.sqrt(window.area)
        wide, high = min(width * zoom, image.width), min(height * zoom, image.height)
        left, top = (image.width - wide) * window.across, (image.height - high) * window.down
        image = image.resize(size[::-1], resampling, (left, top, left + wide, top + high))
        return np.asarray(image)[:, :: -1 if window.is_mirrored else 1]


def checked_options(**options: Any) -> dict[str, Any]:
    """Those that are given, in the types of Preprocessing's fields."""
    given = {name: value for name, value in options.items() if value is not None}

    def refuse(name: str, expected: str) -> UsageError:
        return UsageError(f"the image {name} is {options[name]!r}, expected {expected}")

    if "size" in given:
        sides = _numbers(given["size"])
        if len(sides) not in (1, 2) or any(side < 1 or side % 1 for side in sides):
            raise refuse("size", "a number of pixels, or a height and a width")
        if sides[0] * sides[-1] > MOST_PIXELS:
            raise refuse("size", f"at most {MOST_PIXELS:,} pixels in all")
        given["size"] = (int(sides[0]), int(sides[-1]))
    for name in given.keys() & {"mean", "deviation"}:
        given[name] = values = _numbers(given[name])
        if len(values) not in (1, 3) or (name == "deviation" and min(values) <= 0):
            raise refuse(name, f"one {'positive ' * (name == 'deviation')}number, or one for each channel")
    if max(given.get("mean", [0])) > 1:
        raise refuse("mean", "at most 1, since pixels run from 0 to 1; divide mean and deviation by 255")
    if "crop" in given:
        if not isinstance(given["crop"], Real) or not 0 < float(given["crop"]) <= 1:
            raise refuse("crop", "the least share of the area to keep, above 0 and at most 1")
        given["crop"] = float(given["crop"])
    if "flip" in given:
        if given["flip"] not in (True, False):
            raise refuse("flip", "True or False")
        given["flip"] = bool(given["flip"])
    return given


def _numbers(value: Any) -> tuple[float, ...]:
    """Empty unless all are finite numbers."""
    try:
        numbers = np.asarray(value, float).ravel()
    except (TypeError, ValueError):
        return ()
    return tuple(numbers.tolist()) if np.isfinite(numbers).all() else ()


def recorded_options(metadata: Mapping[str, str]) -> dict[str, Any]:
    with json_entry(metadata, PREPROCESSING_KEY) as fields:
        options = checked_options(**{name: fields.get(name) for name in _OPTIONS})
        return options | {"stretch": bool(fields.get("stretch"))}
