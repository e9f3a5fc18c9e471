"""The optimizer's arguments, which `export` and `train` share, and those of the recipe around it."""

from __future__ import annotations

import argparse
from typing import Any

from onnx_poolgrad.choices import OPTIMIZERS, SCHEDULES


def add_optimizer_arguments(parser: argparse.ArgumentParser, default: str) -> None:
    group = parser.add_argument_group("optimizer")
    group.add_argument("--optimizer", choices=OPTIMIZERS, help=f"default: {default}")
    group.add_argument("--lr", type=float, metavar="X", help="the learning rate (in a new optimizer: 0.001)")
    group.add_argument("--momentum", type=float, metavar="X", help="for sgd (default: 0)")
    group.add_argument("--weight-decay", type=float, metavar="X", help="default: 0 for sgd, 0.01 for adamw")
    group.add_argument("--betas", type=float, nargs=2, metavar="X", help="for adamw (default: 0.9 0.999)")
    group.add_argument("--eps", type=float, metavar="X", help="for adamw (default: 1e-8)")


def optimizer_settings(options: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in ("momentum", "weight_decay", "betas", "eps")}


def add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("recipe", "Each is as last saved, unless given.")
    group.add_argument("--accumulate", type=int, metavar="N", help="update the weights once in N batches")
    group.add_argument(
        "--clip-norm",
        "--max-grad-norm",
        dest="max_grad_norm",
        type=float,
        metavar="X",
        help="scale the gradients down to this global norm; inf turns it off",
    )
    group.add_argument(
        "--schedule", choices=SCHEDULES, help="how the learning rate falls (default: constant)"
    )
    group.add_argument("--warmup", type=int, metavar="N", help="updates over which it first rises")
    group.add_argument(
        "--total-updates", type=int, metavar="N", help="where the schedule ends (default: with this run)"
    )


def recipe_settings(options: argparse.Namespace) -> dict[str, Any]:
    names = ("accumulate", "max_grad_norm", "schedule", "warmup", "total_updates")
    return {name: getattr(options, name) for name in names}
