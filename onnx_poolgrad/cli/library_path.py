"""`onnx-poolgrad library-path`"""

from __future__ import annotations

import argparse

from onnx_poolgrad.runtime.library import get_library_path


def run(options: argparse.Namespace) -> int:
    print(get_library_path())
    return 0
