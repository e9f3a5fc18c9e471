"""`onnx-poolgrad rewrite`"""

from __future__ import annotations

import argparse
from collections import Counter

from onnx_poolgrad.cli.arguments import Commands, add_target_arguments
from onnx_poolgrad.cli.check import conclude, show_differences
from onnx_poolgrad.cli.output import say, show_table


def add_parser(commands: Commands) -> None:
    summary = "make a training graph run on stock runtimes"
    parser = commands.add_parser("rewrite", help=summary, description=summary)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("-o", "--output", metavar="OUT", required=True, help="where to write; may be MODEL")
    add_target_arguments(parser)
    parser.add_argument(
        "--checkpoint", metavar="FILE", help="store the values of this onnxruntime-training checkpoint"
    )
    parser.add_argument(
        "--only-pooling", action="store_true", help="leave all other nodes, to stay on onnxruntime-training"
    )
    parser.add_argument(
        "--x-shape",
        metavar="NODE=N,C,H,W",
        type=_named_shape,
        action="append",
        default=[],
        help="X's shape for a gradient node that does not tell it; ? takes dY's size",
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="compare with the reference evaluator first, and write only if equal",
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from onnx_poolgrad.checking import check_rewrite
    from onnx_poolgrad.io.models import load_model, save_model
    from onnx_poolgrad.io.safe_writing import check_writable, refuse_overwriting
    from onnx_poolgrad.rewrites.options import RewriteOptions
    from onnx_poolgrad.rewrites.pipeline import rewrite_in_place
    from onnx_poolgrad.rewrites.read.blockers import count_operators

    settings = RewriteOptions(
        target=options.target,
        engine=options.engine,
        opset=options.opset,
        checkpoint=options.checkpoint,
        only_pooling=options.only_pooling,
        x_shapes=dict(options.x_shape),
    )
    check_writable(options.output)
    if checkpoint := options.checkpoint:
        refuse_overwriting(
            [options.output], {"the checkpoint": checkpoint, "its weights": f"{checkpoint}.data"}
        )
    model = load_model(options.model)
    before = count_operators(model)
    rewrite_in_place(model, settings)
    _show_changes(before, count_operators(model))
    if options.check:
        differences = check_rewrite(options.model, model, settings)
        if failed := [item for item in differences if not item.is_match]:
            show_differences(failed)
        if code := conclude(differences):
            say(f"{options.output} was not written.")
            return code
    save_model(model, options.output)
    say(f"Wrote {options.output} for the {settings.target} target.")
    return 0


def _show_changes(before: Counter[str], after: Counter[str]) -> None:
    rows = [(name, before[name], after[name]) for name in sorted(before.keys() | after.keys())]
    show_table(("operator", "before", "after"), rows, numeric={"before", "after"})
    say()


def _named_shape(text: str) -> tuple[str, list[int | None]]:
    name, _, sizes = text.rpartition("=")
    items = [item.strip() for item in sizes.strip("[]() ").split(",")]
    if not name or not all(item == "?" or item.isdecimal() for item in items):
        raise argparse.ArgumentTypeError(f"{text!r} is not like pool_grad=?,?,28,28")
    return name, [None if item == "?" else int(item) for item in items]
