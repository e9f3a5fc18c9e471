"""What `train` may do to the files that it is to write, and the run that it finds unfinished in them."""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import json
import os
from pathlib import Path

from onnx_poolgrad.cli.folders import adapter_files, claimable, model_file
from onnx_poolgrad.cli.locking import locked
from onnx_poolgrad.cli.replacing import holds_weights, keeping_earlier, stored_metadata
from onnx_poolgrad.data.stored import digest_of
from onnx_poolgrad.errors import PoolGradError, UsageError
from onnx_poolgrad.format.position import Position
from onnx_poolgrad.io.files import as_path, is_same_file
from onnx_poolgrad.io.models import data_files_of
from onnx_poolgrad.io.safe_writing import check_writable, is_stream, refuse_overwriting
from onnx_poolgrad.trainer import plotting
from onnx_poolgrad.trainer.history import History, Unfinished

_OUTPUTS = {
    "output": "-o",
    "inference_output": "--inference-output",
    "adapter_output": "--adapter-output",
    "keep_best": "--keep-best",
    "log": "--log",
    "plot": "--plot",
}
_NOT_SETTINGS = {
    *_OUTPUTS,
    "command",
    "model",
    "save_every",
    "threads",
    "provider",
    "devices",
    "overwrite",
    "no_merge",
}


def output_paths(options: argparse.Namespace) -> list[str]:
    return [path for name in _OUTPUTS if (path := getattr(options, name))]


def output_files(options: argparse.Namespace) -> dict[str, list[str]]:
    """What each output replaces, by its option. Only a folder has files of other names."""
    files = {name: [path] for name in _OUTPUTS if (path := getattr(options, name)) is not None}
    if options.inference_output:
        files["inference_output"] = [model_file(options.inference_output, options.tokenizer)]
    if options.adapter_output:
        files["adapter_output"] = adapter_files(options.adapter_output)
    return files


def claim_outputs(options: argparse.Namespace, claims: contextlib.ExitStack) -> Unfinished:
    """Makes the outputs this run's while `claims` lasts. Returns the note by which it finds its own saves.

    The note has a last epoch only if such a save is there to go on from.
    """
    files = output_files(options)
    claimed = {name: claimable(paths[0], getattr(options, name)) for name, paths in files.items()}
    _check_outputs(options, claimed)
    for path in claimed.values():
        claims.enter_context(locked(path))
    for path in filter(None, (options.log, options.plot)):
        if holds_weights(path):
            raise UsageError(f"cannot write {path}: it holds a model or a checkpoint")
    command, metadata, found = _command_digest(options), stored_metadata(options.output), Unfinished()
    with contextlib.suppress(PoolGradError):
        found = History.read(metadata).unfinished
    if found.command == command:
        return found
    if is_same_file(options.output, options.model):
        return Unfinished(command if options.save_every else "")  # Else --epochs means so many more.
    if holds_weights(options.output) and not options.overwrite:
        if found.command and metadata != stored_metadata(options.model):
            raise UsageError(
                f"{options.output} holds an unfinished run of another command or step graph, stopped after "
                f"{Position.read(metadata).steps} steps. To go on from it with these flags, give it as the "
                "step graph; to start again, name another -o, or add --overwrite"
            )
        claims.enter_context(keeping_earlier(options.output))
    return Unfinished(command)


def _check_outputs(options: argparse.Namespace, claimed: dict[str, str]) -> None:
    flags: dict[Path, str] = {}
    for name, path in claimed.items():
        if (other := flags.setdefault(check_writable(path), flag := _OUTPUTS[name])) != flag:
            raise UsageError(f"{other} and {flag} name the same file")
    if options.save_every is not None and is_stream(Path(options.output)):
        raise UsageError(f"--save-every replaces {options.output} each time, so it must be a regular file")
    outputs = list(claimed.values())
    refuse_overwriting(outputs[1:], options.model, "the step graph")
    for file in data_files_of(options.model):
        refuse_overwriting(outputs, file, "the step graph's weights")
    if options.plot:
        plotting.check_drawable(options.plot)


def _command_digest(options: argparse.Namespace) -> str:
    """Of all that decides the result. A flag that was not given does not count, so flags can be added."""
    settings = {k: v for k, v in vars(options).items() if k not in _NOT_SETTINGS and v is not None}
    settings |= {
        name: os.path.normpath(settings[name]) for name in settings.keys() & {"data", "held_out", "tokenizer"}
    }
    if os.path.realpath(as_path(options.model)) != os.path.realpath(options.output):
        settings["model"] = digest_of([Path(options.model)])
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
