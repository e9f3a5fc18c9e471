"""`onnx-poolgrad check`"""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from onnx_poolgrad.checking import Difference, check_model
from onnx_poolgrad.cli.output import say, show_table
from onnx_poolgrad.io.arrays import ArrayFile

MISMATCH = 1


def run(options: argparse.Namespace) -> int:
    differences = check_model(options.model, ArrayFile(options.inputs) if options.inputs else {})
    show_differences(differences)
    return conclude(differences)


def show_differences(differences: Sequence[Difference]) -> None:
    rows = [
        (item.name, list(item.shape), f"{item.error:.1e}", "ok" if item.is_match else "MISMATCH")
        for item in differences
    ]
    show_table(("output", "shape", "error", "result"), rows, numeric={"error"})


def conclude(differences: Sequence[Difference]) -> int:
    if failed := sum(not item.is_match for item in differences):
        say(f"Check failed: {failed} of {len(differences)} outputs differ from the reference.")
        return MISMATCH
    worst = max((item.error for item in differences), default=0)
    say(f"Check passed: all {len(differences)} outputs match the reference (largest error {worst:.1e}).")
    return 0
