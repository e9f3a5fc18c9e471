"""Reads masks, and settles which class each of their values stands for."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from onnx_poolgrad.data.fingerprints import hash_bytes
from onnx_poolgrad.data.images.files import read_image, read_upright
from onnx_poolgrad.errors import DataError, FileError
from onnx_poolgrad.format.metadata import json_entry
from onnx_poolgrad.graph.known_values import Array

if TYPE_CHECKING:
    from PIL.Image import Image

MASKS_KEY = "mask_values"
IGNORED = -1
LARGEST_OWN_SIDE = 512
"""A net with an open size takes images as they are, if all have one size that is no larger."""

_WHITE = 255
_WAY_OUT = "save masks as PNG files with class numbers, or 0 and 255"

_Colour = tuple[int, ...]


class Mask(NamedTuple):
    """What a first look at one finds."""

    path: Path
    size: tuple[int, int]
    """The height and width of its image. A large one may count as smaller."""
    colours: dict[int, _Colour]
    """Of the values that occur. Without a palette they are greys."""
    has_palette: bool
    digest: int


def read_mask(path: Path) -> tuple[Image, list[int]]:
    """Its values in mode I, and its palette, which may be empty."""
    from PIL import Image

    palette: list[int] = []

    def values_of(image: Image.Image) -> Image.Image:
        if image.format in ("JPEG", "MPO", "AVIF"):
            raise FileError(f"{image.format} blurs the values of a mask; {_WAY_OUT}")
        if image.mode == "P":
            palette.extend(image.getpalette() or ())
        values = np.atleast_3d(np.asarray(image.convert("L") if image.mode == "1" else image))
        if image.mode.endswith("A"):
            if (values[..., -1] != _WHITE).any():
                raise FileError(f"it is partly transparent; {_WAY_OUT}")
            values = values[..., :-1]
        if (values != values[..., :1]).any() or (values % 1).any():
            raise FileError(f"it holds colours or fractions, which name no class; {_WAY_OUT}")
        return Image.fromarray(values[..., 0].astype(np.int32))

    return read_upright(path, values_of), palette


def survey(image: Path, path: Path) -> Mask:
    mask, palette = read_mask(path)
    try:
        width, height = read_image(image, "L", LARGEST_OWN_SIDE + 1).size
    except FileError:  # Training will name the file, and leave it out.
        width, height = mask.size
    if abs(width * mask.height - height * mask.width) > sum(mask.size) + width + height:  # beyond rounding
        raise DataError(f"{path} is {mask.width} by {mask.height} pixels, which is not the shape of {image}")
    values = np.asarray(mask)
    found = np.unique(values).tolist()
    colours = {x: tuple(palette[3 * x : 3 * x + 3]) or (0 if palette else x,) * 3 for x in found}
    return Mask(path, (height, width), colours, bool(palette), hash_bytes(values.tobytes()))


@dataclass(frozen=True)
class MaskValues:
    classes: int = _WHITE
    ignored: int | None = IGNORED
    """The label that the loss passes over, if it can."""
    white: int | None = None
    """The class of 255, once a mask has held that: 1 among masks of 0 and 255, or else -1 for none."""
    by_grey: bool = True
    """Whether a palette's greys are the values. Programs that shrink PNG files make such palettes."""

    @classmethod
    def read(cls, metadata: Mapping[str, str]) -> MaskValues:
        with json_entry(metadata, MASKS_KEY) as fields:
            if not all(isinstance(x, int | None) for x in fields.values()):
                raise ValueError(fields)
            return cls(**fields)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    def settled(self, masks: Sequence[Mask]) -> MaskValues:
        """Checks the masks, and takes from them what is still open."""
        by_grey = self.by_grey and all(_holds_greys(mask, self.classes) for mask in masks)
        if not by_grey:
            _check_palettes(masks)
        found = {x.path: {c[0] for c in x.colours.values()} if by_grey else set(x.colours) for x in masks}
        for path, values in found.items():
            if wrong := [x for x in values if not 0 <= x < self.classes and x not in (_WHITE, self.ignored)]:
                raise DataError(
                    f"{path} holds {min(wrong)}, but the graph has {self.classes} classes, counted from 0; "
                    f"{_WAY_OUT}, without smoothed edges"
                )
        return dataclasses.replace(self, white=self._class_of_white(found), by_grey=by_grey)

    def classes_in(self, values: Array, palette: list[int]) -> Array:
        if self.by_grey and palette:
            values = np.array([*palette[::3], *[0] * _WHITE])[values]
        return np.where(values == _WHITE, self.white or 0, np.where(values == self.ignored, IGNORED, values))

    def _class_of_white(self, found: Mapping[Path, set[int]]) -> int | None:
        whites = [path for path, values in found.items() if _WHITE in values]
        numbered = [path for path, values in found.items() if values - {0, _WHITE, self.ignored}]
        if not whites:
            return self.white
        if self.ignored == _WHITE:
            if not numbered and self.white is None:
                raise DataError("the masks hold only 0 and 255; export without --ignore-index 255")
            return IGNORED
        if self.classes > _WHITE:
            return _WHITE
        if not set(whites).isdisjoint(numbered) or (numbered and self.classes > 2):
            if self.ignored is None:
                raise DataError(
                    f"{whites[0]} holds 255 among class numbers, which only cross-entropy can ignore"
                )
            return IGNORED
        if self.white is None and numbered:
            raise DataError(
                f"{whites[0]} holds 0 and 255, and {numbered[0]} class numbers; save all masks alike, or "
                "export with --ignore-index 255 if that value marks pixels to leave out"
            )
        return self.white or 1


def _holds_greys(mask: Mask, classes: int) -> bool:
    colours = set(mask.colours.values())
    are_classes = all(r == g == b and (r < classes or r == _WHITE) for r, g, b in colours)
    return are_classes and len(colours) == len(mask.colours)


def _check_palettes(masks: Sequence[Mask]) -> None:
    """A place in a palette is a class only if it has one colour in all of them. Spare places are black."""
    first: dict[int | _Colour, tuple[int, _Colour, Path]] = {}
    for mask in (mask for mask in masks if mask.has_palette):
        for value, colour in mask.colours.items():
            for key in (value, colour) if any(colour) else (value,):
                *other, path = first.setdefault(key, (value, colour, mask.path))
                if other != [value, colour]:
                    raise DataError(f"the palettes of {path} and {mask.path} differ; {_WAY_OUT}")
