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
    return Mask(path, (height, width), colours, hash_bytes(values.tobytes()))


@dataclass(frozen=True)
class MaskValues:
    white: int | None = None
    """The class of 255: 1 if the masks hold only 0 and 255, or else -1 for none, or 255 itself."""
    by_grey: bool = False
    """Whether a palette's greys are the values. Programs that shrink PNG files make such palettes."""

    @classmethod
    def settle(
        cls, masks: Sequence[Mask], classes: int | None, ignored: int | None, metadata: Mapping[str, str]
    ) -> MaskValues:
        """For a graph with so many classes, whose loss passes over the label `ignored`, if any."""
        most = classes or _WHITE
        by_grey = _are_greys(masks, most)
        found = {x.path: {c[0] for c in x.colours.values()} if by_grey else set(x.colours) for x in masks}
        for path, values in found.items():
            if wrong := [x for x in values if not 0 <= x < most and x not in (_WHITE, ignored)]:
                raise DataError(
                    f"{path} holds {min(wrong)}, but the graph has {most} classes, counted from 0; "
                    f"{_WAY_OUT}, without smoothed edges"
                )
        with json_entry(metadata, MASKS_KEY) as fields:
            white = None if fields.get("white") is None else int(fields["white"])
        whites = [path for path, values in found.items() if _WHITE in values]
        numbered = [path for path, values in found.items() if values - {0, _WHITE, ignored}]
        is_beside = not set(whites).isdisjoint(numbered)
        if not whites or most > _WHITE:
            return cls(_WHITE if whites else white, by_grey)
        if is_beside or ignored == _WHITE or (numbered and most > 2):
            white = IGNORED
        elif white is None and numbered:
            raise DataError(
                f"{whites[0]} holds 0 and 255, and {numbered[0]} class numbers; save all masks alike, or "
                "export with --ignore-index 255 if that value marks pixels to leave out"
            )
        if white == IGNORED and ignored is None:
            raise DataError(
                f"{whites[0]} holds 255 beside class numbers, but only cross-entropy can ignore it"
            )
        if white == IGNORED and not numbered and ignored == _WHITE and not fields:
            raise DataError(
                "the masks hold only 0 and 255, which the graph ignores; export without --ignore-index"
            )
        return cls(white or 1, by_grey)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    def classes(self, values: Array, palette: list[int], ignored: int | None) -> Array:
        if self.by_grey and palette:
            values = np.array([*palette[::3], *[0] * _WHITE])[values]
        return np.where(values == _WHITE, self.white or 0, np.where(values == ignored, IGNORED, values))


def _are_greys(masks: Sequence[Mask], classes: int) -> bool:
    """Whether the values are the colours and not the places in the palettes, which must then agree."""
    if all(
        len(set(mask.colours.values())) == len(mask.colours)
        and all(r == g == b and (r < classes or r == _WHITE) for r, g, b in mask.colours.values())
        for mask in masks
    ):
        return True
    first: dict[_Colour, tuple[int, Path]] = {}
    for mask in masks:
        for value, colour in mask.colours.items():
            other, path = first.setdefault(colour, (value, mask.path))
            if other != value and any(colour) and mask.colours.get(other) != colour:
                raise DataError(
                    f"the colour {colour} is number {other} in the palette of {path}, and {value} in that of "
                    f"{mask.path}; {_WAY_OUT}"
                )
    return False
