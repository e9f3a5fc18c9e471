"""Parses the arguments, runs a command, and turns its outcome into an exit code."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import onnx_poolgrad
from onnx_poolgrad.cli import check, export, inspect, library_path, rewrite, train
from onnx_poolgrad.cli.output import abandon_stdout, report
from onnx_poolgrad.errors import PoolGradError, plain

BAD_INPUT = 2
INTERRUPTED = 130
BROKEN_PIPE = 141


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    if sys.stdout is None:  # closed by the caller
        sys.stdout = io.StringIO()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            code = _run(options)
            sys.stdout.flush()
            return code
    except PoolGradError as error:
        report("error", str(error))
    except BrokenPipeError:
        abandon_stdout()
        return BROKEN_PIPE
    except KeyboardInterrupt:
        return INTERRUPTED
    except MemoryError:
        report("error", "out of memory")
    except Exception as error:
        if os.environ.get("ONNX_POOLGRAD_DEBUG"):
            raise
        report(
            "error", f"unexpected {type(error).__name__}: {plain(error)} (ONNX_POOLGRAD_DEBUG=1 shows where)"
        )
    return BAD_INPUT


def _run(options: argparse.Namespace) -> int:
    with contextlib.ExitStack() as stack:
        if options.run in (export.run, rewrite.run):
            from onnx_poolgrad.cli.replacing import converting

            stack.enter_context(converting(options.model, options.output, options.run is rewrite.run))
        code: int = options.run(options)
        return code


def build_parser() -> argparse.ArgumentParser:
    """Each command module adds its parser and sets `run`. It imports onnx only inside `run`."""
    parser = argparse.ArgumentParser(
        prog="onnx-poolgrad",
        description="Pooling gradients for ONNX, and training graphs that run on stock onnxruntime.",
        epilog="Exit codes: 0 done, 1 a check failed, 2 bad input or usage.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (rewrite, inspect, check, export, train, library_path):
        command.add_parser(commands)
    return parser


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"{parser.prog} {onnx_poolgrad.__version__}")
        parser.exit()


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    report("warning", plain(message))
