"""The data of `train`: its arguments, and the files behind them."""

from __future__ import annotations

import argparse
import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from onnx_poolgrad.data.images.files import is_image_name
from onnx_poolgrad.data.images.folder import ImageFolder
from onnx_poolgrad.data.sources import Source, StoredData, hold_out, locate
from onnx_poolgrad.errors import UsageError
from onnx_poolgrad.io.arrays import ArrayFolder
from onnx_poolgrad.io.files import reading
from onnx_poolgrad.io.safe_writing import refuse_overwriting


@dataclass(frozen=True)
class TrainingData:
    training: Source
    held_out: Source | None
    is_images: bool
    scored_from: StoredData
    fraction: float | None

    @classmethod
    def open(cls, options: argparse.Namespace, outputs: list[str]) -> TrainingData:
        """Refuses `outputs` that would change the data."""
        given = {name: getattr(options, name) for name in ("mean", "deviation", "flip", "crop")}
        given["size"] = options.image_size
        fraction = _fraction(options.held_out)
        paths = {"the data": options.data}
        if options.held_out and fraction is None:
            paths["the held-out data"] = options.held_out
        data, *others = sources = [locate(path, **given) for path in paths.values()]
        for what, source in zip(paths, sources, strict=True):
            _refuse_changing(outputs, what, source)
        has_images = [isinstance(source, ImageFolder) for source in sources]
        if not any(has_images) and any(value is not None for value in given.values()):
            raise UsageError(
                f"{options.data} holds arrays, and --image-size, --mean, --deviation, --flip and --crop "
                "are for a folder of images"
            )
        training, held_out = (
            (data, next(iter(others), None)) if fraction is None else hold_out(data, fraction)
        )
        return cls(training, held_out, has_images[0], sources[-1], fraction)

    def held_out_digest(self, image_settings: str) -> str:
        """Of its content, wherever that lies."""
        source = self.scored_from
        content: object
        if isinstance(source, ImageFolder):
            content = sorted(
                (name, source.fingerprints[x]) for name, files in source.files.items() for x in files
            )
        else:
            content = digest_of(_files_of(source))
        return hashlib.sha256(repr((content, self.fraction, image_settings)).encode()).hexdigest()


def digest_of(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with reading(path) as file:
            hashlib.file_digest(file, lambda: digest)  # type: ignore[call-overload]
    return digest.hexdigest()


def _fraction(text: str | None) -> float | None:
    """A file that is named like a number is still a file."""
    if not text or os.path.lexists(text):
        return None
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None


def _files_of(source: StoredData) -> Iterable[Path]:
    if isinstance(source, ImageFolder):
        return (source.path / name for names in source.files.values() for name in names)
    return source.files.values() if isinstance(source, ArrayFolder) else [source.path]


def _refuse_changing(outputs: list[str], what: str, source: StoredData) -> None:
    if isinstance(source, ImageFolder):
        tops = {name.split("/")[0] for names in source.files.values() for name in names}
        folders = {(source.path / top).resolve() for top in tops}
        for output in filter(is_image_name, outputs):
            if not folders.isdisjoint(Path(output).resolve().parents):
                raise UsageError(f"cannot write {output}: it would be taken for part of {what}")
    if existing := [output for output in outputs if Path(output).is_file()]:
        for file in _files_of(source):
            refuse_overwriting(existing, file, what)
