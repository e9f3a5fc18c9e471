"""Parses the arguments, runs a command, and turns its outcome into an exit code."""

from __future__ import annotations

import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from onnx_poolgrad.cli.output import abandon_stdout, report, write_utf8
from onnx_poolgrad.cli.parser import build_parser
from onnx_poolgrad.errors import PoolGradError, plain

BAD_INPUT = 2
INTERRUPTED = 130
BROKEN_PIPE = 141


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    if sys.stdout is None:  # closed by the caller
        sys.stdout = io.StringIO()
    if sys.platform == "win32":
        write_utf8()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            command = importlib.import_module(f"{__package__}.{options.command.replace('-', '_')}")
            code: int = command.run(options)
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


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    report("warning", plain(message))
