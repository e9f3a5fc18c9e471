"""Puts a bundle together, and in its place only once it is whole."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx_ir as ir

from onnx_poolgrad.data.batches import DataFormat
from onnx_poolgrad.errors import UnsupportedError, UsageError, some_names
from onnx_poolgrad.export.model_folder import MODEL_FILE
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.keys import CLASS_NAMES_KEY
from onnx_poolgrad.format.roles import SEED, Roles
from onnx_poolgrad.io import bundle_files as files
from onnx_poolgrad.io import safe_writing
from onnx_poolgrad.io.files import AnyPath
from onnx_poolgrad.rewrites.backends.extensions import uses_extensions
from onnx_poolgrad.trainer.bundling import entries
from onnx_poolgrad.trainer.bundling.graphs import GraphWriter
from onnx_poolgrad.trainer.bundling.inference import add_inference_graphs, following_model
from onnx_poolgrad.trainer.bundling.training import add_training_graphs
from onnx_poolgrad.trainer.signals import uninterrupted
from onnx_poolgrad.trainer.state import State
from onnx_poolgrad.trainer.state_meaning import TRAINED_WITH_KEY


def check_target(path: AnyPath, overwrite: bool) -> Path:
    """Only a bundle is ever replaced, and one that has trained only with `overwrite`."""
    target = safe_writing.check_folder_writable(path)
    with safe_writing.write_errors(target):
        if target == Path.cwd():
            raise UsageError(f"cannot write {path}: a bundle replaces its whole folder; name one inside it")
        if not (present := {file.name for file in target.glob("*")}):
            return target
        if (old := files.read_manifest(target)) is None:
            raise UsageError(f"cannot write {path}: it holds other files than a bundle's; name a new folder")
        own = {files.MANIFEST_FILE, files.STATE_FILE, files.STATE_FILE + ".tmp", *old["files"]}
        if others := sorted(present - own):
            raise UsageError(f"cannot write {path}: it also holds {some_names(others)}; name a new folder")
        state = target / files.STATE_FILE
        if not overwrite and state.exists() and files.summary_of(state) != old["first_state"]:
            raise UsageError(
                f"cannot write {path}: the bundle there has trained since it was made; "
                "name another folder, or discard that training with --overwrite"
            )
    return target


def write_bundle(
    path: AnyPath, step: ir.Model, state: State, layout: DataFormat, notes: Mapping[str, str], overwrite: bool
) -> None:
    """`notes` are the metadata of the state file."""
    _check_supported(step)
    roles = Roles(step.graph)
    with _staged(path, overwrite) as folder:
        tensors = entries.state_entries(step, roles, layout.objective)
        header = files.state_header(tensors, notes)
        meaning = {key: notes[key] for key in (TRAINED_WITH_KEY, CLASS_NAMES_KEY) if key in notes}
        facts: files.Entry = {"header_bytes": (room := files.room_for(header)), "meaning": meaning}
        with (folder / files.FROZEN_FILE).open("wb") as file:
            writer = GraphWriter(folder, files.FrozenFile(file), roles, layout)
            stepping, numbers, gradients = add_training_graphs(writer, step, state, layout.objective)
            facts |= stepping | add_inference_graphs(writer, step)
            if facts.pop("has_model"):
                writer.write(MODEL_FILE, following_model(step, tensors, header, room))
            inputs = entries.input_entries(step, layout, writer)
        contents: files.Entry = {
            "facts": facts | {"weights": [*roles.trained, *roles.statistics]},
            "files": {file.name: files.summary_of(file) for file in sorted(folder.iterdir())},
            "inputs": inputs,
            "state": [entry | gradients.get(entry["name"], {}) for entry in tensors],
            "scalars": entries.scalar_entries(state.scalars),
            "numbers": numbers,
            "frozen": list(writer.frozen.values()),
            "graphs": writer.graphs,
        }
        arrays = {name: state.array(name) for name in state.saved_names()}
        files.write_bundle_state(folder / files.STATE_FILE, contents, arrays, notes)
        files.write_manifest(folder, contents | {"first_state": files.summary_of(folder / files.STATE_FILE)})


def _check_supported(step: ir.Model) -> None:
    data = [value for value in step.graph.inputs if not value.is_initializer()]
    if strings := [name_of(value) for value in data if value.dtype == ir.DataType.STRING]:
        raise UnsupportedError(f"the C trainer takes only numbers, and {some_names(strings)} holds strings")
    if any(value.name == SEED for value in step.graph.inputs):
        raise UnsupportedError(
            "the C trainer draws from the step count; export the model without --seed-input"
        )
    if uses_extensions(step):
        raise UnsupportedError("the C trainer has no Python operators; export the model for --target custom")


@contextlib.contextmanager
def _staged(path: AnyPath, overwrite: bool) -> Iterator[Path]:
    target = check_target(path, overwrite)
    with safe_writing.write_errors(Path(path)):
        holder = Path(tempfile.mkdtemp(".tmp", f".{target.name[:48]}.", target.parent))
        new, old = holder / "new", holder / "old"
        try:
            new.mkdir()
            yield new
            for file in new.iterdir():
                safe_writing.sync(file)
            check_target(path, overwrite)  # An app may have saved meanwhile.
            with uninterrupted():
                if target.exists():
                    shutil.copymode(target, new)
                    target.rename(old)
                safe_writing.rename_durably(new, target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)
            shutil.rmtree(holder, ignore_errors=True)
