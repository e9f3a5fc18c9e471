"""Every command's arguments. Nothing here imports onnx, so that `--help` stays quick."""

from __future__ import annotations

import argparse
from argparse import ArgumentParser
from collections.abc import Callable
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

_DATA = "a table, a JSON Lines file of chats, an .npz file, or a folder of images or .npy files"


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
    _predict(add("predict", "write a model's answers for each sample, and score them if there are labels"))
    _bundle(add("bundle", "write a folder that an app trains through the C library"))
    add("library-path", "print the path of the native library")
    return parser


def _rewrite(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    flag = _section(parser)
    flag("-o --output OUT", "where to write; may be MODEL", required=True)
    _add_target(flag)
    flag("--checkpoint FILE", "store the values of this onnxruntime-training checkpoint")
    flag("--only-pooling", "leave all other nodes, to stay on onnxruntime-training")
    shape = "X's shape for a gradient node that does not tell it; ? takes dY's size"
    flag("--x-shape NODE=N,C,H,W", shape, type=_named_shape, action="append", default=[])
    flag("--check", "compare with the reference evaluator first, and write only if equal")


def _inspect(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    flag = _section(parser)
    flag("--engine", "also name the nodes that training on this engine leaves to the CPU", choices=ENGINES)
    flag("--json", "print the same as one JSON object")


def _check(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    _section(parser)("--inputs FILE.npz", "arrays by input name; the rest are made up")


def _export(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="FORWARD", help="the forward model")
    flag = _section(parser)
    flag("-o --output OUT", "the file to write", required=True)
    flag("--inference", "go the other way: from a step graph to its forward model, with the trained weights")
    _add_target(flag)

    flag = _section(parser, "with --inference")
    flag("--tokenizer PATH", "OUT is then a folder, which gets the files beside this tokenizer.json")
    _add_adapters(flag)

    flag = _section(parser, "loss")
    flag("--loss", "default: cross-entropy; repeat it for several", choices=LOSSES, action="append")
    flag("--prediction NAME", "the tensor that each loss judges (default: the first output)", action="append")
    flag("--loss-weights X,X,...", "one for each loss (default: 1)", action="extend")
    flag("--loss-output NAME", "train on this scalar, the model's own loss")
    flag("--label-smoothing X", "for cross-entropy (default: 0)", default=0.0)
    weights = "one for each class, which for bce weighs its positives; balanced counts them in the data"
    flag(
        "--class-weights X,X,...|balanced",
        weights,
        type=lambda text: text if text == "balanced" else _numbers(text),
    )
    flag("--ignore-index N", "a label to leave out (default: -100)")
    flag("--class-axis N", "the prediction's axis of classes (default: as the graph shows)")
    flag("--recompute", "keep fewer activations, and compute the rest again")
    flag("--precision", "mixed: products and kept activations in 16 bits", choices=PRECISIONS)
    flag("--no-check", "do not compare the result with the model", dest="check", action="store_false")
    flag("--seed-input", "add the input random_seed, which decides all masks and noise")

    flag = _section(parser, "gradients", "Each may be given several times.", action="append", default=[])
    flag("--train GLOB", "train only these weights, nodes or modules (default: all that is learnt)")
    flag("--freeze GLOB", "leave these weights as they are")
    flag("--no-decay GLOB", "spare these weights from weight decay")
    flag("--wrt NAME", "give the gradient of this input or inner tensor too")

    flag = _section(parser, "what a file from PyTorch may leave open")
    flag("--inference-noise", "whether the inference model has the net's noise", choices=INFERENCE_NOISES)
    flag("--plain-gradients", "overlook no_grad() blocks and own backwards")

    flag = _section(parser, "fine-tuning")
    flag("--classes N", "a fresh last layer with N outputs; an encoder with no head is pooled first")
    adapted = "train low-rank adapters in place of these weights or nodes; repeatable"
    flag("--lora GLOB", adapted, action="append", default=[])
    flag("--lora-rank N", "default: 8", default=8)
    flag("--lora-alpha X", "default: 16", default=16)
    flag("--lora-dropout X", "on the adapters' inputs (default: 0)", default=0.0)
    _add_optimizer(parser, default="none, so gradients only")


def _train(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="STEP", help="from export, rewrite --checkpoint or an earlier train")
    flag = _section(parser)
    flag("-o --output OUT", "the trained step graph", required=True)
    flag("--epochs N", "how many more (default: 1)", default=1)
    flag("--batch-size N", "default: as before, or 32")
    flag("--seed N", "for all that is random (default: as before, or 0)")
    _add_placement(flag)

    flag = _section(parser, "data")
    flag("--data PATH", _DATA, required=True)
    flag("--held-out PATH|X", "data to score after each epoch, or a fraction of --data")
    flag("--patience N", "stop after N epochs in a row without a lower held-out loss")

    _add_columns(parser)
    flag = _add_images(parser)
    flag("--flip", "mirror half the images", action=argparse.BooleanOptionalAction)
    flag("--crop X", "take random windows with at least this share of the area")

    flag = _section(parser, "more outputs")
    flag("--inference-output FILE", "the plain trained model; a FOLDER/ also gets the files of --tokenizer")
    _add_adapters(flag)
    flag("--keep-best FILE", "the plain model with the least held-out loss")
    flag("--save-every N", "write OUT every N batches; after a kill, the same command goes on from there")
    flag("--overwrite", "discard another run's training that the outputs hold")
    flag("--log FILE", "a line of JSON for each epoch")
    flag("--plot FILE", "the curves, as .png, .svg or .pdf")
    _add_optimizer(parser, default="the graph's own, or adamw")

    _add_recipe(parser, end="with this run")


def _bundle(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="STEP", help="from export or train")
    flag = _section(parser)
    flag("-o --output FOLDER", "where to write", required=True)
    flag("--state FILE", "go on from this state file, such as another bundle's")
    flag("--overwrite", "discard the training that a bundle in FOLDER holds")
    flag("--lr X", "the learning rate (default: as last saved)")
    _add_recipe(parser, end="as last saved")


def _add_recipe(parser: ArgumentParser, end: str) -> None:
    flag = _section(parser, "recipe", "Each is as last saved, unless given.")
    flag("--accumulate N", "update the weights once in N batches")
    clipping = "scale the gradients down to this global norm; inf turns it off"
    flag("--clip-norm --max-grad-norm X", clipping, dest="max_grad_norm")
    flag("--schedule", "how the learning rate falls (default: constant)", choices=SCHEDULES)
    flag("--warmup N", "updates over which it first rises")
    flag("--total-updates N", f"where the schedule ends (default: {end})")
    flag("--ema X", "score and ship a moving average of the weights, with this decay, such as 0.99")
    flag("--precision", "mixed: products and kept activations in 16 bits", choices=PRECISIONS)


def _predict(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an inference model or its folder, or a step graph")
    flag = _section(parser)
    flag("--data PATH", f"{_DATA}; labels are optional", required=True)
    flag("-o --output OUT", "a CSV file, or a FOLDER/ for a segmentation net's masks", required=True)
    flag("--plot FILE", "the confusion matrix, as .png, .svg or .pdf")
    flag("--batch-size N", "default: 32")
    _add_placement(flag)
    _add_columns(parser)
    _add_images(parser)

    flag = _section(parser, "for a model that does not record how it was trained")
    flag("--loss", "tells what its result means", choices=LOSSES)
    flag("--prediction NAME", "the output to write")
    flag("--class-axis N", "its axis of classes (default: as the graph shows)")


def _add_adapters(flag: Callable[..., None]) -> None:
    flag("--no-merge", "leave LoRA's adapters out of the plain model, as inputs that an .onnx_adapter fills")
    flag("--adapter-output PATH", "the adapters: a PEFT folder, or a file that ends in .onnx_adapter")


def _add_placement(flag: Callable[..., None]) -> None:
    flag("--threads N", "for each process (default: its share of cores)")
    provider = "xla for a GPU, or one of onnxruntime's, which may be repeated for fallbacks (default: cpu)"
    flag("--provider NAME", provider, action="append")
    flag("--devices N", "split each batch over so many devices, with --provider xla")


def _add_columns(parser: ArgumentParser) -> None:
    flag = _section(parser, "tables, text and chats")
    flag("--label COLUMN", "the column of the answers; repeat it for several", action="append")
    flag("--text COLUMN", "a column of text; repeat it for a pair", action="append")
    flag("--tokenizer PATH", "a folder with tokenizer.json, or that file")
    flag("--max-length N", "cut each text to this many tokens")


def _add_images(parser: ArgumentParser) -> Callable[..., None]:
    flag = _section(parser, "images", "Each is as last saved, unless given.")
    flag("--image-size N|H,W", "if the graph leaves it open (default: 224)", action="extend")
    flag("--mean X,X,X", "subtracted from values that run from 0 to 1 (default: 0)", action="extend")
    flag("--deviation X,X,X", "what they are then divided by (default: 1)", action="extend")
    return flag


def _add_target(flag: Callable[..., None]) -> None:
    targets = "native kernels (custom, the default), standard ONNX operators alone, or Python kernels"
    flag("--target", targets, choices=TARGETS)
    forms = "use only forms that this engine has; any but onnxruntime implies --target standard"
    flag("--engine", forms, choices=ENGINES, default="onnxruntime")
    flag("--opset N", "the opset to write (default: the model's)")


def _add_optimizer(parser: ArgumentParser, default: str) -> None:
    flag = _section(parser, "optimizer")
    flag("--optimizer", f"default: {default}", choices=OPTIMIZERS)
    flag("--lr X", "the learning rate (in a new optimizer: 0.001)")
    flag("--momentum X", "for sgd (default: 0)")
    flag("--weight-decay X", "default: 0 for sgd, 0.01 for adamw")
    flag("--betas X", "for adamw (default: 0.9 0.999)", nargs=2)
    flag("--eps X", "for adamw (default: 1e-8)")


def _section(parser: ArgumentParser, *heading: str, **common: Any) -> Callable[..., None]:
    """Adds flags by their usage, such as "--epochs N". The placeholder tells the type; a switch has none."""
    group = parser.add_argument_group(*heading) if heading else parser

    def flag(usage: str, text: str, **settings: Any) -> None:
        names, implied = usage.split(), dict(common)
        if not names[-1].startswith("-"):
            shown = names.pop()
            kind = _numbers if "," in shown else {"N": int, "X": float}.get(shown)
            implied |= {"metavar": shown, "type": kind}
        elif "choices" not in settings:
            implied["action"] = "store_true"
        group.add_argument(*names, help=text, **implied | settings)

    return flag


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
