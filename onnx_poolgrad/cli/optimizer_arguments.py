"""The optimizer's arguments, which `export` and `train` share."""

from __future__ import annotations

import argparse
from typing import Any

from onnx_poolgrad.choices import OPTIMIZERS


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
