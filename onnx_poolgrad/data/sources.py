"""From whatever the user calls data to its samples or its stream."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, TypeAlias

from onnx_poolgrad.data.batches import Data, DataFormat
from onnx_poolgrad.data.images.folder import ImageFolder, has_class_folders
from onnx_poolgrad.data.images.samples import ImageSamples
from onnx_poolgrad.data.samples import ArraySamples, MappedSamples, Samples
from onnx_poolgrad.data.splitting import Part
from onnx_poolgrad.data.streams import Stream
from onnx_poolgrad.errors import UsageError
from onnx_poolgrad.io.arrays import ArrayFile, ArrayFolder
from onnx_poolgrad.io.files import AnyPath, as_path

StoredData: TypeAlias = ArrayFile | ArrayFolder | ImageFolder
Source: TypeAlias = Data | AnyPath | ImageFolder | Part | Iterable[Any]


def hold_out(data: Data | AnyPath | ImageFolder | Part, fraction: float) -> tuple[Part, Part]:
    """Splits data into a part for `Trainer.fit` and one, of about this fraction, for `Trainer.evaluate`.

    A sample's side depends on its inputs alone: not on its label, its name or the other samples.
    """
    if not isinstance(fraction, Real) or not 0 < fraction < 1:
        raise UsageError(f"the held-out fraction is {fraction!r}, expected a number between 0 and 1")
    whole = locate(data) if isinstance(data, str | os.PathLike) else data
    if not isinstance(whole, Mapping | ImageFolder | Part):
        raise UsageError(f"a {type(data).__name__} cannot be split; only arrays, files and folders can")
    if isinstance(whole, ArrayFile):
        whole = whole.keeping_arrays()
    return Part(whole, float(fraction), False), Part(whole, float(fraction), True)


def locate(path: AnyPath, **image_options: Any) -> StoredData:
    if not as_path(path).is_dir():
        return ArrayFile(path)
    arrays = ArrayFolder(path)
    return arrays if arrays and not has_class_folders(as_path(path)) else ImageFolder(path, **image_options)


def open_source(
    data: Source,
    layout: DataFormat,
    metadata: Mapping[str, str],
    batch_size: int | None,
    is_first_training: bool = False,
) -> Samples | Stream:
    """`metadata` is the graph's. It tells how images were prepared and their classes numbered so far."""
    if isinstance(data, str | os.PathLike):
        data = locate(data)
    if isinstance(data, Part):
        whole = open_source(data.root, layout, metadata, batch_size, is_first_training)
        assert isinstance(whole, Samples)
        return data.select(whole, metadata)
    if isinstance(data, ImageFolder):
        return ImageSamples(layout, data, metadata, is_first_training)
    if isinstance(data, ArrayFolder):
        return MappedSamples(layout, data)
    if isinstance(data, Mapping):
        return ArraySamples(layout, data)
    if isinstance(data, Iterable) and not hasattr(data, "__array__"):
        return Stream(layout, data, batch_size)
    raise layout.misfit(
        f"the data is a {type(data).__name__}, not a mapping from names to arrays, "
        "a path or an iterable of batches"
    )
