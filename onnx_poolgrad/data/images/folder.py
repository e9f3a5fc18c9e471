"""Finds the images in a folder that has a sub-folder for each class, or `images` and `masks`."""

from __future__ import annotations

import functools
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from onnx_poolgrad.data.images.files import (
    check_header,
    image_fingerprints,
    is_image_name,
    reader_threads,
    require_pillow,
)
from onnx_poolgrad.data.images.masks import Mask, survey
from onnx_poolgrad.data.images.preprocessing import PREPROCESSING_KEY, checked_options
from onnx_poolgrad.data.images.samples import ClassSamples, ImageSamples, image_input, known_classes
from onnx_poolgrad.data.images.segmentation import MaskSamples, pair_masks
from onnx_poolgrad.data.names import Names
from onnx_poolgrad.data.samples import Samples
from onnx_poolgrad.data.stored import Request, StoredData
from onnx_poolgrad.errors import DataError, FileError, some_names, warn
from onnx_poolgrad.graph.facts import dims_of
from onnx_poolgrad.io.files import AnyPath, as_path, visible_entries

_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}


class ImageFolder(StoredData):
    """Images with a sub-folder for each class, or the sub-folders `images` and `masks`.

    They are for `Trainer.fit`, `evaluate` and `predict`, which also takes a plain folder of images.

    An image is scaled to cover `size`, one number or (height, width), and its middle is cut out; one with a
    mask is scaled whole. Its values, from 0 to 1, become (value - `mean`) / `deviation`. In training, `flip`
    mirrors half the images, and `crop` takes a random window with at least that share of the usual one's
    area. An option left out is as the graph last trained with.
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
        found, self._loose = _scan(self.path)
        self._pairs: dict[str, str] = {}
        parts = {name.lower(): files for name, files in found.items()}
        if "masks" in parts and "images" in parts:
            pairs = pair_masks(self.path, parts["images"], parts["masks"])
            self._pairs = {image: mask for image, mask in pairs.items() if _is_readable(self.path / image)}
            self.files, self._loose = {"images": list(self._pairs)} if self._pairs else {}, []
        else:
            self.files = _classes(self.path, found)
        """Each class's images, relative to `path`."""
        if not self.files and not self._loose:
            raise DataError(f"none of the images in {self.path} can be read")

    @functools.cached_property
    def fingerprints(self) -> dict[str, int]:
        """A hash of each file's picture."""
        files = self._all_files()
        return dict(zip(files, image_fingerprints(self.path / file for file in files), strict=True))

    def samples(self, request: Request) -> Samples:
        if request.is_predicting:
            return self._to_predict(request)
        if self._pairs:
            return MaskSamples(request, self, self._masks)
        if not self.files:
            raise DataError(
                f"{self.path} has images but no sub-folders of them; put each class's images in a sub-folder "
                "with the class's name, or images and their masks in images/ and masks/"
            )
        if self._loose:
            names = some_names(self._loose)
            warn(f"images outside the sub-folders of {self.path} have no class, and are left out: {names}")
        return ClassSamples(request, self)

    def paths(self) -> Iterable[Path]:
        return (self.path / name for name in (*self._all_files(), *self._pairs.values()))

    def content(self) -> object:
        if self._pairs:
            return sorted((self.fingerprints[image], mask.digest) for image, mask in self._masks.items())
        return sorted((name, self.fingerprints[x]) for name, files in self.files.items() for x in files)

    def would_read(self, new: Path) -> bool:
        tops = {path.relative_to(self.path).parts[0] for path in self.paths()}
        folders = {(self.path / top).resolve() for top in tops}
        return is_image_name(new.name) and not folders.isdisjoint(new.resolve().parents)

    def _all_files(self) -> list[str]:
        return [*self._loose, *(file for files in self.files.values() for file in files)]

    @functools.cached_property
    def _masks(self) -> dict[str, Mask]:
        images, masks = (
            [self.path / name for name in names] for names in (self._pairs, self._pairs.values())
        )
        with reader_threads() as readers:
            return dict(zip(self._pairs, readers.map(survey, images, masks), strict=True))

    def _to_predict(self, request: Request) -> Samples:
        """With their answers, if all have one that the model knows."""
        known = Names(known_classes(request))
        unknown = [name for name in self.files if known.find(name) is None]
        try:
            if self._pairs:
                return MaskSamples(request, self, self._masks)
            if not self._loose and not unknown:
                return ClassSamples(request, self)
            if len(unknown) < len(self.files):
                raise DataError(f"the model has no class for {some_names([*unknown, *self._loose])}")
        except (DataError, FileError) as fault:
            warn(f"{fault}; the predictions are not scored")
        dims = dims_of(request.layout.objective.model.graph.outputs[0])
        gives_maps = PREPROCESSING_KEY not in request.metadata and len(dims) == 4 and dims[2] != 1
        options = self.options | ({"stretch": True} if self._pairs or gives_maps else {})
        return ImageSamples(request, self, self._all_files(), image_input(request), options)


def has_class_folders(root: Path) -> bool:
    return sum(any(_images_in(root, folder.name)) for folder in visible_entries(root) if folder.is_dir()) > 1


def _scan(root: Path) -> tuple[dict[str, list[str]], list[str]]:
    """The images in each sub-folder, and those beside them."""
    entries = visible_entries(root)
    found = {entry.name: list(_images_in(root, entry.name)) for entry in entries if entry.is_dir()}
    loose = [entry.name for entry in entries if not entry.is_dir() and is_image_name(entry.name)]
    if not any(found.values()) and not loose:
        raise DataError(
            f"{root} has neither .npy files nor images; "
            "put each class's images in a sub-folder with the class's name"
        )
    _refuse_splits(root, {name: files for name, files in found.items() if files})
    require_pillow()
    return found, loose


def _classes(root: Path, found: dict[str, list[str]]) -> dict[str, list[str]]:
    classes: dict[str, list[str]] = {}
    for folder, files in found.items() if any(found.values()) else ():
        if readable := [file for file in files if _is_readable(root / file)]:
            classes.setdefault(_composed(folder), []).extend(readable)
        else:
            warn(f"{root / folder} has no image to read, so it is not a class")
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
