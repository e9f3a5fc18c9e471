"""Arguments that several commands share."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, TypeAlias

from onnx_poolgrad.choices import ENGINES, TARGETS

if TYPE_CHECKING:
    Commands: TypeAlias = argparse._SubParsersAction[argparse.ArgumentParser]
else:
    Commands = object


def add_target_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target",
        choices=TARGETS,
        help="native kernels (custom, the default), standard ONNX operators alone, or Python kernels",
    )
    parser.add_argument(
        "--engine",
        choices=ENGINES,
        default="onnxruntime",
        help="use only forms that this engine has; any but onnxruntime implies --target standard",
    )
    parser.add_argument("--opset", type=int, metavar="N", help="the opset to write (default: the model's)")


def numbers(text: str) -> list[float]:
    try:
        return [float(item) for item in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers, such as 1,0.5,2") from None
