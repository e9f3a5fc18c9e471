"""`onnx-poolgrad export`"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from onnx_poolgrad.choices import INFERENCE_NOISES, LOSSES
from onnx_poolgrad.cli.arguments import Commands, add_target_arguments, numbers
from onnx_poolgrad.cli.optimizer_arguments import add_optimizer_arguments, optimizer_settings
from onnx_poolgrad.cli.output import say
from onnx_poolgrad.cli.weight_list import show_weights

if TYPE_CHECKING:
    import onnx_ir as ir

    from onnx_poolgrad.export.pipeline import ExportOptions


def add_parser(commands: Commands) -> None:
    summary = "make a step graph, with loss, gradients and optimizer, from a forward model"
    parser = commands.add_parser("export", help=summary, description=summary.capitalize() + ".")
    parser.add_argument("model", metavar="FORWARD", help="the forward model")
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="the file to write")
    parser.add_argument(
        "--inference",
        action="store_true",
        help="go the other way: read a step graph, and write its forward model with the trained weights",
    )
    add_target_arguments(parser)
    add_export_arguments(parser)
    add_optimizer_arguments(parser, default="none, so gradients only")
    parser.set_defaults(run=run)


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags that say what is trained, and on which loss."""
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
        type=numbers,
        metavar="X,X,...",
        help="one for each loss (default: 1)",
    )
    group.add_argument("--loss-output", metavar="NAME", help="train on this scalar, the model's own loss")
    group.add_argument(
        "--label-smoothing", type=float, default=0.0, metavar="X", help="for cross-entropy (default: 0)"
    )
    group.add_argument("--class-weights", type=numbers, metavar="X,X,...", help="one for each class")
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
    group.add_argument(
        "--no-check", action="store_true", help="do not compare the result with the model on onnxruntime"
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


def export_options(options: argparse.Namespace) -> ExportOptions:
    """What the export, target and optimizer flags ask for."""
    from onnx_poolgrad.export.lora import Lora
    from onnx_poolgrad.export.losses.options import DEFAULT_LOSS, LossOptions
    from onnx_poolgrad.export.optimizers import choose_optimizer
    from onnx_poolgrad.export.pipeline import ExportOptions
    from onnx_poolgrad.rewrites.options import RewriteOptions

    losses = options.loss or [DEFAULT_LOSS]
    return ExportOptions(
        LossOptions(
            losses if len(losses) > 1 else losses[0],
            options.prediction,
            options.loss_weights,
            options.loss_output,
            options.class_weights,
            options.ignore_index,
            options.class_axis,
            options.label_smoothing,
        ),
        choose_optimizer(options.optimizer, **optimizer_settings(options)),
        options.lr,
        options.train,
        options.freeze,
        options.wrt,
        options.seed_input,
        RewriteOptions(options.target, options.engine, options.opset, recompute=options.recompute),
        classes=options.classes,
        lora=Lora(options.lora, options.lora_rank, options.lora_alpha),
        no_decay=options.no_decay,
        check=not options.no_check,
        inference_noise=options.inference_noise,
        plain_gradients=options.plain_gradients,
    )


def run(options: argparse.Namespace) -> int:
    from onnx_poolgrad.export.inference_model import inference_model
    from onnx_poolgrad.export.pipeline import export_in_place
    from onnx_poolgrad.io.models import load_model, save_model
    from onnx_poolgrad.io.safe_writing import check_writable

    check_writable(options.output)
    if options.inference:
        save_model(inference_model(load_model(options.model), options.engine, options.opset), options.output)
        say(f"Wrote the inference model to {options.output}")
        return 0
    request = export_options(options)
    model = load_model(options.model)
    export_in_place(model, request)
    save_model(model, options.output)
    say(f"Wrote {options.output}")
    _summarize(model)
    return 0


def _summarize(model: ir.Model) -> None:
    from onnx_poolgrad.data.batches import shape_text
    from onnx_poolgrad.export.weights.listing import list_step
    from onnx_poolgrad.format.roles import Roles
    from onnx_poolgrad.graph.facts import fact_of

    roles = Roles(model.graph)
    for value in model.graph.inputs:
        if value.name in roles.data:
            dtype = "" if value.dtype is None else value.dtype.numpy()
            say(f"  {'takes':<11}{value.name}: {dtype} {shape_text(fact_of(value).dims)}")
    show_weights(list_step(model))
