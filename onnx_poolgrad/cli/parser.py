"""Every command's arguments. Nothing here imports onnx, so that `--help` stays quick."""

from __future__ import annotations

import argparse
from argparse import ArgumentParser
from typing import Any

import onnx_poolgrad
from onnx_poolgrad.choices import (
    ENGINES,
    INFERENCE_NOISES,
    LOSSES,
    OPTIMIZERS,
    PRECISIONS,
    SCHEDULES,
    TARGETS,
)


def build_parser() -> ArgumentParser:
    """`command` names the module beside this one that runs it."""
    parser = ArgumentParser(
        prog="onnx-poolgrad",
        description="Pooling gradients for ONNX, and training graphs that run on stock onnxruntime.",
        epilog="Exit codes: 0 done, 1 a check failed, 2 bad input or usage.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)

    def add(name: str, summary: str, more: str = "") -> ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}. {more}"
        return commands.add_parser(name, help=summary, description=description)

    _rewrite(add("rewrite", "make a training graph run on stock runtimes"))
    _inspect(add("inspect", "list a model's weights, pooling gradients, and what blocks stock onnxruntime"))
    _check(add("check", "compare a model's outputs on onnxruntime with the reference evaluator's"))
    _export(add("export", "make a step graph, with loss, gradients and optimizer, from a forward model"))
    _train(
        add("train", "train with a step graph", "Ctrl-C saves and stops. Under mpiexec, ranks share a batch.")
    )
    add("library-path", "print the path of the native library")
    return parser


def _rewrite(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("-o", "--output", metavar="OUT", required=True, help="where to write; may be MODEL")
    _add_target(parser)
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


def _inspect(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument(
        "--engine", choices=ENGINES, help="also name the nodes that training on this engine leaves to the CPU"
    )
    parser.add_argument("--json", action="store_true", help="print the same as one JSON object")


def _check(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--inputs", metavar="FILE.npz", help="arrays by input name; the rest are made up")


def _export(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="FORWARD", help="the forward model")
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="the file to write")
    parser.add_argument(
        "--inference",
        action="store_true",
        help="go the other way: read a step graph, and write its forward model with the trained weights",
    )
    _add_target(parser)

    group = parser.add_argument_group("loss")
    group.add_argument(
        "--loss", action="append", choices=LOSSES, help="default: cross-entropy; repeat it for several"
    )
    group.add_argument(
        "--prediction",
        action="append",
        metavar="NAME",
        help="the tensor to judge, for each loss (default: the first output)",
    )
    group.add_argument(
        "--loss-weights",
        action="extend",
        type=_numbers,
        metavar="X,X,...",
        help="one for each loss (default: 1)",
    )
    group.add_argument("--loss-output", metavar="NAME", help="train on this scalar, the model's own loss")
    group.add_argument(
        "--label-smoothing", type=float, default=0.0, metavar="X", help="for cross-entropy (default: 0)"
    )
    group.add_argument("--class-weights", type=_numbers, metavar="X,X,...", help="one for each class")
    group.add_argument("--ignore-index", type=int, metavar="N", help="a label to leave out (default: -100)")
    group.add_argument(
        "--class-axis",
        type=int,
        metavar="N",
        help="the prediction's axis of classes (default: as the graph shows)",
    )
    group.add_argument(
        "--recompute", action="store_true", help="keep fewer activations, and compute the rest again"
    )
    _add_precision(group)
    group.add_argument(
        "--no-check",
        dest="check",
        action="store_false",
        help="do not compare the result with the model on onnxruntime",
    )
    group.add_argument(
        "--seed-input",
        action="store_true",
        help="add the input random_seed, which decides all masks and noise",
    )

    group = parser.add_argument_group("gradients", "Each may be given several times.")
    for flag, metavar, text in (
        ("--train", "GLOB", "train only these weights, nodes or modules (default: all that is learnt)"),
        ("--freeze", "GLOB", "leave these weights as they are"),
        ("--no-decay", "GLOB", "spare these weights from weight decay"),
        ("--wrt", "NAME", "give the gradient of this input or inner tensor too"),
    ):
        group.add_argument(flag, action="append", default=[], metavar=metavar, help=text)

    group = parser.add_argument_group("what a file from PyTorch may leave open")
    group.add_argument(
        "--inference-noise", choices=INFERENCE_NOISES, help="whether the inference model has the net's noise"
    )
    group.add_argument(
        "--plain-gradients", action="store_true", help="overlook no_grad() blocks and own backwards"
    )

    group = parser.add_argument_group("fine-tuning")
    group.add_argument(
        "--classes", type=int, metavar="N", help="put a fresh last layer with N outputs on the net"
    )
    group.add_argument(
        "--lora",
        action="append",
        default=[],
        metavar="GLOB",
        help="train low-rank adapters in place of these weights or nodes; repeatable",
    )
    group.add_argument("--lora-rank", type=int, default=8, metavar="N", help="default: 8")
    group.add_argument("--lora-alpha", type=float, default=16, metavar="X", help="default: 16")
    _add_optimizer(parser, default="none, so gradients only")


def _train(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="STEP", help="from export, rewrite --checkpoint, or an earlier train"
    )
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="the trained step graph")
    parser.add_argument("--epochs", type=int, default=1, metavar="N", help="how many more (default: 1)")
    parser.add_argument("--batch-size", type=int, metavar="N", help="default: as before, or 32")
    parser.add_argument(
        "--seed", type=int, metavar="N", help="for all that is random (default: as before, or 0)"
    )
    parser.add_argument(
        "--threads", type=int, metavar="N", help="for each process (default: its share of cores)"
    )
    parser.add_argument(
        "--provider",
        action="append",
        metavar="NAME",
        help="an execution provider, such as cuda; repeat it for fallbacks (default: cpu)",
    )
    _add_data(parser)
    group = parser.add_argument_group("more outputs")
    group.add_argument("--inference-output", metavar="FILE", help="the plain trained model")
    group.add_argument("--keep-best", metavar="FILE", help="the plain model with the least held-out loss")
    group.add_argument(
        "--save-every",
        type=int,
        metavar="N",
        help="write OUT every N batches; if the run is killed, the same command goes on from there",
    )
    group.add_argument(
        "--overwrite", action="store_true", help="discard another run's training that the outputs hold"
    )
    group.add_argument("--log", metavar="FILE", help="a line of JSON for each epoch")
    group.add_argument("--plot", metavar="FILE", help="the curves, as .png, .svg or .pdf")
    _add_optimizer(parser, default="the graph's own, or adamw")
    _add_recipe(parser)


def _add_target(parser: ArgumentParser) -> None:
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


def _add_data(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("data")
    group.add_argument(
        "--data",
        required=True,
        metavar="PATH",
        help="an .npz file, a folder of .npy files, or a folder of images with a sub-folder for each class",
    )
    group.add_argument(
        "--held-out", metavar="PATH|X", help="data to score after each epoch, or a fraction of --data"
    )
    group = parser.add_argument_group("images", "Each is as last saved, unless given.")
    for flag, shape, text in (
        ("--image-size", "N|H,W", "if the graph leaves it open (default: 224)"),
        ("--mean", "X,X,X", "subtracted from values that run from 0 to 1 (default: 0)"),
        ("--deviation", "X,X,X", "what they are then divided by (default: 1)"),
    ):
        group.add_argument(flag, type=_numbers, action="extend", metavar=shape, help=text)
    group.add_argument("--flip", action=argparse.BooleanOptionalAction, help="mirror half the images")
    group.add_argument(
        "--crop", type=float, metavar="X", help="take random windows with at least this share of the area"
    )


def _add_optimizer(parser: ArgumentParser, default: str) -> None:
    group = parser.add_argument_group("optimizer")
    group.add_argument("--optimizer", choices=OPTIMIZERS, help=f"default: {default}")
    group.add_argument("--lr", type=float, metavar="X", help="the learning rate (in a new optimizer: 0.001)")
    group.add_argument("--momentum", type=float, metavar="X", help="for sgd (default: 0)")
    group.add_argument("--weight-decay", type=float, metavar="X", help="default: 0 for sgd, 0.01 for adamw")
    group.add_argument("--betas", type=float, nargs=2, metavar="X", help="for adamw (default: 0.9 0.999)")
    group.add_argument("--eps", type=float, metavar="X", help="for adamw (default: 1e-8)")


def _add_recipe(parser: ArgumentParser) -> None:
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
    _add_precision(group)


def _add_precision(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--precision", choices=PRECISIONS, help="mixed: products and kept activations in 16 bits"
    )


class _Version(argparse.Action):
    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"{parser.prog} {onnx_poolgrad.__version__}")
        parser.exit()


def _numbers(text: str) -> list[float]:
    try:
        return [float(item) for item in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers, such as 1,0.5,2") from None


def _named_shape(text: str) -> tuple[str, list[int | None]]:
    name, _, sizes = text.rpartition("=")
    items = [item.strip() for item in sizes.strip("[]() ").split(",")]
    if not name or not all(item == "?" or item.isdecimal() for item in items):
        raise argparse.ArgumentTypeError(f"{text!r} is not like pool_grad=?,?,28,28")
    return name, [None if item == "?" else int(item) for item in items]
