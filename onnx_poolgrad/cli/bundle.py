"""`onnx-poolgrad bundle`"""

from __future__ import annotations

import argparse

from onnx_poolgrad.cli.output import say
from onnx_poolgrad.trainer.bundling import check_target
from onnx_poolgrad.trainer.trainer import Trainer

_RECIPE_FLAGS = ("accumulate", "max_grad_norm", "schedule", "warmup", "total_updates", "ema", "precision")


def run(options: argparse.Namespace) -> int:
    check_target(options.output, options.overwrite)
    recipe = {name: getattr(options, name) for name in _RECIPE_FLAGS}
    trainer = Trainer(options.model, learning_rate=options.lr, **recipe)
    if options.state is not None:
        trainer.load_state(options.state)
    trainer.save_bundle(options.output, overwrite=options.overwrite)
    say(f"Wrote {options.output}")
    return 0
