"""Finds the images in a folder that has a sub-folder for each class."""

from __future__ import annotations

import functools
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from onnx_poolgrad.data.images.files import (
    check_header,
    image_fingerprints,
    is_image_name,
    require_pillow,
)
from onnx_poolgrad.data.images.preprocessing import checked_options
from onnx_poolgrad.data.images.samples import ImageSamples
from onnx_poolgrad.data.samples import Samples
from onnx_poolgrad.data.stored import Request, StoredData
from onnx_poolgrad.errors import DataError, FileError, some_names, warn
from onnx_poolgrad.io.files import AnyPath, as_path, visible_entries

_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}


class ImageFolder(StoredData):
    """Images with a sub-folder for each class, for `Trainer.fit` and `Trainer.evaluate`.

    An image is scaled to cover `size`, one number or (height, width), and its middle is cut out. Its values,
    from 0 to 1, become (value - `mean`) / `deviation`. In training, `flip` mirrors half the images, and
    `crop` takes a random window with at least that share of the usual one's area.
    An option left out is as the graph last trained with.
    """

    def __init__(
        self,
        path: AnyPath,
        *,
        size: int | Sequence[int] | None = None,
        mean: float | Sequence[float] | None = None,
        deviation: float | Sequence[float] | None = None,
        flip: bool | None = None,
        crop: float | None = None,
    ) -> None:
        self.path = as_path(path)
        self.options = checked_options(size=size, mean=mean, deviation=deviation, flip=flip, crop=crop)
        self.files = _scan(self.path)
        """Each class's images, relative to `path`."""

    @functools.cached_property
    def fingerprints(self) -> dict[str, int]:
        """A hash of each file's picture."""
        files = [file for files in self.files.values() for file in files]
        return dict(zip(files, image_fingerprints(self.path / file for file in files), strict=True))

    def samples(self, request: Request) -> Samples:
        return ImageSamples(request.layout, self, request.metadata, request.is_first_training)

    def paths(self) -> Iterable[Path]:
        return (self.path / name for names in self.files.values() for name in names)

    def content(self) -> object:
        return sorted((name, self.fingerprints[x]) for name, files in self.files.items() for x in files)

    def would_read(self, new: Path) -> bool:
        tops = {name.split("/")[0] for names in self.files.values() for name in names}
        folders = {(self.path / top).resolve() for top in tops}
        return is_image_name(new.name) and not folders.isdisjoint(new.resolve().parents)


def has_class_folders(root: Path) -> bool:
    return sum(any(_images_in(root, folder.name)) for folder in visible_entries(root) if folder.is_dir()) > 1


def _scan(root: Path) -> dict[str, list[str]]:
    entries = visible_entries(root)
    found = {entry.name: list(_images_in(root, entry.name)) for entry in entries if entry.is_dir()}
    loose = [entry.name for entry in entries if not entry.is_dir() and is_image_name(entry.name)]
    if not any(found.values()):
        fault = "has images but no sub-folders of them" if loose else "has neither .npy files nor images"
        raise DataError(f"{root} {fault}; put each class's images in a sub-folder with the class's name")
    _refuse_splits(root, {name: files for name, files in found.items() if files})
    require_pillow()
    classes: dict[str, list[str]] = {}
    for folder, files in found.items():
        if readable := [file for file in files if _is_readable(root / file)]:
            classes.setdefault(_composed(folder), []).extend(readable)
        else:
            warn(f"{root / folder} has no image to read, so it is not a class")
    if not classes:
        raise DataError(f"none of the images in {root} can be read")
    if loose:
        warn(f"images outside the sub-folders of {root} have no class, and are left out: {some_names(loose)}")
    return classes


def _images_in(root: Path, folder: str, above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Follows links, but not back to a folder `above`."""
    above, here = above or frozenset([root.resolve()]), (root / folder).resolve()
    if here in above:
        return
    for entry in sorted(visible_entries(root / folder), key=lambda entry: _composed(entry.name)):
        if entry.is_dir():
            yield from _images_in(root, f"{folder}/{entry.name}", above | {here})
        elif is_image_name(entry.name) or ("." not in entry.name and _is_readable(entry, quietly=True)):
            yield f"{folder}/{entry.name}"


def _refuse_splits(root: Path, found: dict[str, list[str]]) -> None:
    """`train` and `test` would make two classes that a net can learn, and nobody wants."""
    splits = [name for name in found if name.lower() in _SPLITS]
    nested = [name for name in splits if all(file.count("/") > 1 for file in found[name])]
    if nested and (len(nested) > 1 or len(splits) == len(found)):
        example = next((name for name in nested if name.lower().startswith("train")), nested[0])
        raise DataError(
            f"{root} holds {some_names(nested)}, which are parts of a data set and not classes; "
            f"name one, such as {root / example}"
        )


def _is_readable(path: Path, quietly: bool = False) -> bool:
    try:
        check_header(path)
    except FileError as fault:
        if not quietly:
            warn(f"{fault}; it is left out")
        return False
    return True


def _composed(name: str) -> str:
    """macOS spells an accented letter as two characters."""
    return unicodedata.normalize("NFC", name)
