"""A folder with `images` and `masks` as a segmentation net's batches."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.data.images.masks import IGNORED, LARGEST_OWN_SIDE, MASKS_KEY, Mask, MaskValues, read_mask
from onnx_poolgrad.data.images.preprocessing import Window, recorded_options
from onnx_poolgrad.data.images.samples import Folder, ImageSamples
from onnx_poolgrad.data.names import Names
from onnx_poolgrad.data.stored import Request
from onnx_poolgrad.errors import DataError, some_names
from onnx_poolgrad.format.interface import is_answer, name_of
from onnx_poolgrad.graph.extraction import extract
from onnx_poolgrad.graph.facts import Dim, dims_of
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.shape_inference import infer_model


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
    return str(PurePosixPath(file.partition("/")[2]).with_suffix(""))


def _is_scaled(image: tuple[int, int], size: tuple[int, int]) -> bool:
    """Whether the size is the image's over a whole number, but for rounding."""
    scale = round(image[0] / size[0])
    return all(abs(scale * small - large) < scale for small, large in zip(size, image, strict=True))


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
        values = MaskValues() if request.is_first_training else MaskValues.read(request.metadata)
        self._values = (self._for_the_loss(values, answers) if answers else values).settled(self._masks)
        self.notes = {**self.notes, MASKS_KEY: self._values.to_json()}

    def _parts(self, shape: list[Dim] | None) -> tuple[Dim, list[Dim]]:
        """The number of channels in a batch of maps, and their height and width."""
        dims = (shape or [])[1:]
        if len(dims) == 2:
            return 1, dims
        return (dims[2], dims[:2]) if self._is_channels_last(dims) else (dims[0], dims[1:])

    def _is_channels_last(self, dims: list[Dim]) -> bool:
        return self._preprocessing.layout == "NHWC" and dims[0] != 1 and isinstance(dims[2], int)

    def _mask_size(self, answers: list[str]) -> tuple[int, int]:
        """Many nets answer at a half or a quarter of the image's size."""
        image = self._preprocessing.size
        sizes = {tuple(self._parts(self._layout.dims[name])[1]) for name in answers}
        if not sizes or not all(isinstance(side, int) for size in sizes for side in size):
            sizes = {tuple(dims[at : at + 2]) for dims in self._result_dims() for at in (1, 2)}
        known = [(x, y) for x, y in sizes if isinstance(x, int) and isinstance(y, int) and x]
        fitting = [size for size in known if _is_scaled(image, size)]
        if known and len(known) == len(sizes) and not fitting:
            raise DataError(
                f"the net's answer to an image of {list(image)} is no whole fraction of it, so the part "
                "that it covers is unknown; another --image-size may fit"
            )
        return max(fitting, default=image)

    def _result_dims(self) -> list[list[Dim]]:
        """Of the net's maps, for an image of the settled size."""
        net = self._layout.objective.model
        net = extract(net, [name_of(y) for y in net.graph.outputs if len(dims_of(y)) == 4])
        channels, size = len(self._preprocessing.mean), self._preprocessing.size
        for value in (value for value in net.graph.inputs if value.name == self._input):
            sizes = (*size, channels) if self._preprocessing.layout == "NHWC" else (channels, *size)
            value.shape = ir.Shape([self._layout.fixed_batch_size or 1, *sizes])
        infer_model(net)
        return [list(dims_of(y)) for y in net.graph.outputs]

    def _for_the_loss(self, values: MaskValues, answers: list[str]) -> MaskValues:
        """With the number of classes, and the label that all the losses ignore."""
        known = {name: (count, ignored) for name, count, ignored in self._layout.objective.label_ranges}
        for name in (name for name in answers if name not in known):
            if not isinstance(channels := self._parts(self._layout.dims[name])[0], int):
                raise self._layout.misfit(f"the graph does not show how many classes {name!r} has")
            known[name] = None if self._layout.types[name].kind in "iu" else channels, None
        counts, ignored = zip(*(known[name] for name in answers), strict=True)
        classes = max(2, min(filter(None, counts), default=values.classes))  # One channel tells two apart.
        return dataclasses.replace(
            values, classes=classes, ignored=ignored[0] if len(set(ignored)) == 1 else None
        )

    def _answer(self, index: int, window: Window) -> Array:
        from PIL import Image

        mask, palette = read_mask(self._masks[index].path)
        values = self._preprocessing.cut(mask, window, self._size, Image.Resampling.NEAREST)
        return self._values.classes_in(values, palette)

    def _labels(self, name: str, answers: Array) -> Array:
        dims, channels = (self._layout.dims[name] or [])[1:], self._parts(self._layout.dims[name])[0]
        if len(dims) == 2:
            return np.where(answers == IGNORED, self._values.ignored or 0, answers.astype(np.int64))
        maps = answers[..., None] if channels == 1 else answers[..., None] == np.arange(int(channels or 0))
        return maps if self._is_channels_last(dims) else maps.transpose(0, 3, 1, 2)
