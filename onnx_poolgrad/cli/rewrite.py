"""`onnx-poolgrad rewrite`"""

from __future__ import annotations

import argparse
from collections import Counter

from onnx_poolgrad.checking import check_rewrite
from onnx_poolgrad.cli.check import conclude, show_differences
from onnx_poolgrad.cli.output import say, show_table
from onnx_poolgrad.cli.replacing import converting
from onnx_poolgrad.io.models import load_model, save_model
from onnx_poolgrad.io.safe_writing import refuse_overwriting
from onnx_poolgrad.rewrites.backends.catalogue import choose_backend
from onnx_poolgrad.rewrites.options import RewriteOptions
from onnx_poolgrad.rewrites.pipeline import rewrite_in_place
from onnx_poolgrad.rewrites.read.blockers import count_operators


def run(options: argparse.Namespace) -> int:
    with converting(options.model, options.output, keeps_state=True):
        backend = choose_backend(options.target, options.engine, options.only_pooling)
        settings = RewriteOptions(
            opset=options.opset, checkpoint=options.checkpoint, x_shapes=dict(options.x_shape)
        )
        if checkpoint := options.checkpoint:
            refuse_overwriting([options.output], checkpoint, "the checkpoint")
            refuse_overwriting([options.output], f"{checkpoint}.data", "its weights")
        model = load_model(options.model)
        before = count_operators(model)
        rewrite_in_place(model, backend, settings)
        _show_changes(before, count_operators(model))
        if options.check:
            differences = check_rewrite(options.model, model, backend, settings)
            if failed := [item for item in differences if not item.is_match]:
                show_differences(failed)
            if code := conclude(differences):
                say(f"{options.output} was not written.")
                return code
        save_model(model, options.output)
        say(f"Wrote {options.output} for the {backend.target} target.")
        return 0


def _show_changes(before: Counter[str], after: Counter[str]) -> None:
    rows = [(name, before[name], after[name]) for name in sorted(before.keys() | after.keys())]
    show_table(("operator", "before", "after"), rows, numeric={"before", "after"})
    say()
