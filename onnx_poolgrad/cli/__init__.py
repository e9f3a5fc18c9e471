"""The command line: arguments, output and exit codes."""

from onnx_poolgrad.cli.entry import main

__all__ = ["main"]
