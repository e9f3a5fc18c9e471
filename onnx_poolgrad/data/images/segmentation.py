"""A folder with `images` and `masks` as a segmentation net's batches."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import numpy as np

from onnx_poolgrad.data.images.masks import IGNORED, LARGEST_OWN_SIDE, MASKS_KEY, Mask, MaskValues, read_mask
from onnx_poolgrad.data.images.preprocessing import Window, recorded_options
from onnx_poolgrad.data.images.samples import Folder, ImageSamples
from onnx_poolgrad.data.names import Names
from onnx_poolgrad.data.stored import Request
from onnx_poolgrad.errors import DataError, some_names
from onnx_poolgrad.format.interface import is_answer
from onnx_poolgrad.graph.facts import Dim
from onnx_poolgrad.graph.known_values import Array


def pair_masks(root: Path, images: list[str], masks: list[str]) -> dict[str, str]:
    """Each image's mask, which has its stem. Paths begin with the two sub-folders."""
    stems = Names(map(_stem, masks))
    pairs = {image: [masks[place] for place in stems.all(_stem(image))] for image in images}
    for image, found in pairs.items():
        if len(found) != 1:
            fault = f"several masks, {some_names(found)}" if found else "no mask"
            raise DataError(f"{root / image} has {fault}; each image needs one whose name has the same stem")
    taken: dict[str, str] = {}
    for image, (mask,) in pairs.items():
        if taken.setdefault(mask, image) != image:
            raise DataError(f"{root / mask} has two images, {taken[mask]!r} and {image!r}")
    if spare := [mask for mask in masks if mask not in taken]:
        raise DataError(f"{root} has no image for {some_names(spare)}")
    return {image: mask for mask, image in taken.items()}


def _stem(file: str) -> str:
    return unicodedata.normalize("NFC", str(PurePosixPath(file.partition("/")[2]).with_suffix("")))


class MaskSamples(ImageSamples):
    """Images with a class for each pixel. A mask is cut and mirrored with its image."""

    def __init__(self, request: Request, folder: Folder, masks: Mapping[str, Mask]) -> None:
        layout, self._masks = request.layout, list(masks.values())
        answers = list(filter(is_answer, layout.types))
        inputs = [name for name in layout.types if name not in answers]
        ranks = [len(layout.dims[name] or ()) for name in (*inputs, *answers)]
        if (
            len(inputs) != 1
            or ranks[0] != 4
            or not set(ranks) <= {3, 4}
            or bool(answers) == request.is_predicting
        ):
            raise layout.misfit("images and masks are for a net that gives a class for each pixel")
        options = folder.options | {"stretch": True}
        sizes = {mask.size for mask in self._masks}
        is_open = not any(isinstance(size, int) for size in (layout.dims[inputs[0]] or [])[2:3])
        if is_open and len(sizes) == 1 and max(size := sizes.pop()) <= LARGEST_OWN_SIDE:
            options = {"size": recorded_options(request.metadata).get("size", size)} | options
        super().__init__(request, folder, list(masks), inputs[0], options)
        self._size = self._mask_size(answers)
        classes, self._ignored = (None, IGNORED) if request.is_predicting else self._range(answers)
        self._values = MaskValues.settle(self._masks, classes, self._ignored, request.metadata)
        self.notes = {**self.notes, MASKS_KEY: self._values.to_json()}

    def _parts(self, name: str) -> tuple[Dim, list[Dim]]:
        """An answer's number of channels, and its height and width."""
        dims = (self._layout.dims[name] or [])[1:]
        if len(dims) == 2:
            return 1, dims
        return (dims[2], dims[:2]) if self._is_channels_last(dims) else (dims[0], dims[1:])

    def _is_channels_last(self, dims: list[Dim]) -> bool:
        return self._preprocessing.layout == "NHWC" and dims[0] != 1 and isinstance(dims[2], int)

    def _mask_size(self, answers: list[str]) -> tuple[int, int]:
        """Many nets answer at a half or a quarter of the image's size."""
        image = self._preprocessing.size
        sizes = {
            tuple(
                size if isinstance(size, int) else side
                for size, side in zip(self._parts(x)[1], image, strict=True)
            )
            for x in answers
        }
        height, width = sizes.pop() if sizes else image
        if sizes or image[0] % height or image[0] * width != image[1] * height:
            raise self._layout.misfit("the graph does not show which part of an image its answer covers")
        return height, width

    def _range(self, answers: list[str]) -> tuple[int | None, int | None]:
        """The number of classes, and the label that all the losses ignore."""
        known = {name: (count, ignored) for name, count, ignored in self._layout.objective.label_ranges}
        for name in answers:
            if name not in known:
                channels = self._parts(name)[0]
                if not isinstance(channels, int):
                    raise self._layout.misfit(f"the graph does not show how many classes {name!r} has")
                known[name] = max(channels, 2) if self._layout.types[name].kind not in "iu" else None, None
        counts, ignored = zip(*(known[name] for name in answers), strict=True)
        # With one class the graph's own check tells what to do.
        return max(min(filter(None, counts), default=0), 2) if any(counts) else None, ignored[0] if len(
            set(ignored)
        ) == 1 else None

    def _answer(self, index: int, window: Window) -> Array:
        from PIL import Image

        mask, palette = read_mask(self._masks[index].path)
        values = self._preprocessing.cut(mask, window, self._size, Image.Resampling.NEAREST)
        return self._values.classes(values, palette, self._ignored)

    def _labels(self, name: str, answers: Array) -> Array:
        dims, channels = (self._layout.dims[name] or [])[1:], self._parts(name)[0]
        if len(dims) == 2:
            return np.where(answers == IGNORED, self._ignored or 0, answers.astype(np.int64))
        maps = answers[..., None] if channels == 1 else answers[..., None] == np.arange(int(channels or 0))
        return maps if self._is_channels_last(dims) else maps.transpose(0, 3, 1, 2)
