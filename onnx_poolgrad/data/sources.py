"""From whatever the user calls data to its samples or its stream."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

from onnx_poolgrad.data.batches import Data, DataFormat
from onnx_poolgrad.data.images.folder import ImageFolder, has_class_folders
from onnx_poolgrad.data.samples import ArraySamples, Samples
from onnx_poolgrad.data.splitting import Part
from onnx_poolgrad.data.stored import Request, StoredArrays, StoredData
from onnx_poolgrad.data.streams import Stream
from onnx_poolgrad.data.tables.files import is_table_name
from onnx_poolgrad.data.tables.table import Table
from onnx_poolgrad.errors import UsageError
from onnx_poolgrad.io.arrays import ArrayFolder
from onnx_poolgrad.io.files import AnyPath, as_path

Source: TypeAlias = Data | AnyPath | StoredData | Part | Iterable[Any]


def hold_out(data: Data | AnyPath | StoredData | Part, fraction: float) -> tuple[Part, Part]:
    """Splits data into a part for `Trainer.fit` and one, of about this fraction, for `Trainer.evaluate`.

    A sample's side depends on its inputs alone: not on its label, its name or the other samples.
    """
    if not isinstance(fraction, Real) or not 0 < fraction < 1:
        raise UsageError(f"the held-out fraction is {fraction!r}, expected a number between 0 and 1")
    whole = locate(data) if isinstance(data, str | os.PathLike) else data
    if not isinstance(whole, Mapping | StoredData | Part):
        raise UsageError(f"a {type(data).__name__} cannot be split; only arrays, files and folders can")
    return Part(whole, float(fraction), False), Part(whole, float(fraction), True)


def locate(path: AnyPath, **options: Any) -> StoredData:
    """The data there, with those of the options that its kind takes."""
    kind = _kind_of(as_path(path), any(options.get(name) for name in ("label", "text")))
    return kind(path, **{name: options[name] for name in options.keys() & options_of(kind)})


def options_of(kind: Callable[..., StoredData]) -> set[str]:
    return set(inspect.signature(kind).parameters) - {"path"}


def _kind_of(path: Path, names_columns: bool) -> Callable[..., StoredData]:
    if not path.is_dir():
        return (
            Table
            if is_table_name(path) or (names_columns and path.suffix.lower() != ".npz")
            else StoredArrays
        )
    return StoredArrays if ArrayFolder(path) and not has_class_folders(path) else ImageFolder


def open_source(
    data: Source,
    layout: DataFormat,
    metadata: Mapping[str, str],
    batch_size: int | None,
    is_first_training: bool = False,
    is_predicting: bool = False,
) -> Samples | Stream:
    """The arguments are those of a `Request`."""
    if isinstance(data, str | os.PathLike):
        data = locate(data)
    if isinstance(data, Part):
        whole = open_source(data.root, layout, metadata, batch_size, is_first_training, is_predicting)
        assert isinstance(whole, Samples)
        return data.select(whole, metadata)
    if isinstance(data, StoredData):
        return data.samples(Request(layout, metadata, is_first_training, is_predicting))
    if isinstance(data, Mapping):
        return ArraySamples(layout, data)
    if isinstance(data, Iterable) and not hasattr(data, "__array__"):
        return Stream(layout, data, batch_size)
    raise layout.misfit(
        f"the data is a {type(data).__name__}, not a mapping from names to arrays, "
        "a path or an iterable of batches"
    )
