"""`onnx-poolgrad library-path`"""

from __future__ import annotations

import argparse

from onnx_poolgrad.cli.arguments import Commands


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser("library-path", help="print the path of the native library")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from onnx_poolgrad.runtime.library import get_library_path

    print(get_library_path())
    return 0
