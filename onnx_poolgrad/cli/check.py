"""`onnx-poolgrad check`"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from onnx_poolgrad.cli.arguments import Commands
from onnx_poolgrad.cli.output import say, show_table

if TYPE_CHECKING:
    from onnx_poolgrad.checking import Difference

MISMATCH = 1


def add_parser(commands: Commands) -> None:
    summary = "compare a model's outputs on onnxruntime with the reference evaluator's"
    parser = commands.add_parser("check", help=summary, description=summary)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--inputs", metavar="FILE.npz", help="arrays by input name; the rest are made up")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from onnx_poolgrad.checking import check_model
    from onnx_poolgrad.io.arrays import ArrayFile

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
