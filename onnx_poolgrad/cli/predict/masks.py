"""A segmentation net's answers as a folder of images."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from onnx_poolgrad.cli.predict.heads import CHOICE, Head
from onnx_poolgrad.data.images.files import read_image
from onnx_poolgrad.data.images.folder import ImageFolder
from onnx_poolgrad.data.images.masks import MaskValues
from onnx_poolgrad.data.stored import StoredData
from onnx_poolgrad.errors import DataError, UsageError
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.io.safe_writing import check_folder_writable, write_errors
from onnx_poolgrad.trainer.predicting import Predicted

_MAKER = "onnx-poolgrad predict"
"""Tells our masks, which may be replaced, from those that someone drew."""


@contextlib.contextmanager
def writing_masks(
    folder: Path, heads: list[Head], data: StoredData, metadata: Mapping[str, str]
) -> Iterator[Callable[[Predicted], None]]:
    """The masks appear once all are made. Each has its image's name and size."""
    target, refusal = Path(os.path.realpath(folder)), f"cannot write the folder {folder}"
    no_masks = UsageError(f"{refusal}: only a segmentation net on images gives masks; name a CSV file")
    if not isinstance(data, ImageFolder) or len(heads) > 1:
        raise no_masks
    if heads[0].loss != CHOICE:
        raise UsageError(f"{no_masks}, or give --loss cross-entropy, or --loss bce for one channel")
    if target == data.path.resolve() or data.would_read(target / "mask.png"):
        raise UsageError(f"{refusal}: the masks would be taken for part of the data")
    near = target if check_folder_writable(folder).exists() else target.parent
    with write_errors(folder), tempfile.TemporaryDirectory(".tmp", ".masks.", near) as temporary:
        (made := Path(temporary, "masks")).mkdir()

        def add(batch: Predicted) -> None:
            if (result := batch.outputs[heads[0].output]).ndim != 4:
                raise no_masks
            classes = result.argmax(1).astype(np.uint8 if result.shape[1] <= 256 else np.uint16)
            white = MaskValues.read(metadata).white
            masks = np.where(classes == white, 255, classes) if white else classes
            for file, mask in zip(batch.examples.names["file"], masks, strict=True):
                name = Path(file.removeprefix("images/")).with_suffix(".png")
                if (made / name).exists():
                    raise DataError(f"two images would have the mask {name}; rename one")
                if os.path.lexists(target / name) and not _is_ours(target / name):
                    raise UsageError(f"{refusal}: it has a {name} of its own")
                _save(mask, read_image(data.path / file, "L").size, made / name)

        yield add
        if not target.exists():
            made.rename(target)
        for path in made.rglob("*.png"):
            (moved := target / path.relative_to(made)).parent.mkdir(parents=True, exist_ok=True)
            path.replace(moved)


def _save(mask: Array, size: tuple[int, int], path: Path) -> None:
    from PIL import Image, PngImagePlugin

    (notes := PngImagePlugin.PngInfo()).add_text("Software", _MAKER)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(mask).resize(size, Image.Resampling.NEAREST).save(path, pnginfo=notes)


def _is_ours(path: Path) -> bool:
    from PIL import Image

    with contextlib.suppress(OSError, Image.DecompressionBombError), Image.open(path) as image:
        return image.info.get("Software") == _MAKER
    return False
