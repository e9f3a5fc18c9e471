"""Opens the data that a command's flags name."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from pathlib import Path

from onnx_poolgrad.cli.folders import is_folder
from onnx_poolgrad.data.sources import locate, options_of
from onnx_poolgrad.data.stored import StoredData
from onnx_poolgrad.errors import UsageError
from onnx_poolgrad.io.safe_writing import refuse_overwriting

_FLAGS = {
    "a folder of images": ("image_size", "mean", "deviation", "flip", "crop"),
    "a table or a JSON Lines file": ("label", "text", "tokenizer", "max_length"),
}
_KEYWORDS = {"image_size": "size"}


def open_data(options: argparse.Namespace, paths: Mapping[str, str], outputs: list[str]) -> list[StoredData]:
    """`paths` are by what to call them. Refuses flags that none of them takes, and `outputs` among them."""
    flags = {name: kind for kind, names in _FLAGS.items() for name in names}
    given = {name: x for name in flags if (x := getattr(options, name, None)) is not None}
    keywords = {_KEYWORDS.get(name, name): value for name, value in given.items()}
    sources = [locate(path, **keywords) for path in paths.values()]
    fills_folder = is_folder(getattr(options, "inference_output", None))
    for name in (name for name in given if not (name == "tokenizer" and fills_folder)):
        if not any(_KEYWORDS.get(name, name) in options_of(type(source)) for source in sources):
            *first, last = (f"--{x}".replace("_", "-") for x in _FLAGS[flags[name]] if hasattr(options, x))
            raise UsageError(f"{', '.join(first)} and {last} are for {flags[name]}, not for {options.data}")
    existing = [output for output in outputs if Path(output).is_file()]
    for what, source in zip(paths, sources, strict=True):
        for output in outputs:
            if source.would_read(Path(output)):
                raise UsageError(f"cannot write {output}: it would be taken for part of {what}")
        for file in source.paths() if existing else ():
            refuse_overwriting(existing, file, what)
    return sources
