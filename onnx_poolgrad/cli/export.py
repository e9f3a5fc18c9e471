"""`onnx-poolgrad export`"""

from __future__ import annotations

import argparse

import onnx_ir as ir

from onnx_poolgrad.cli.output import say
from onnx_poolgrad.cli.replacing import converting
from onnx_poolgrad.cli.weight_list import show_weights
from onnx_poolgrad.export.inference_model import inference_model
from onnx_poolgrad.export.losses.options import DEFAULT_LOSS
from onnx_poolgrad.export.pipeline import export_in_place, export_options
from onnx_poolgrad.export.weights.listing import list_step
from onnx_poolgrad.format.roles import Roles
from onnx_poolgrad.graph.facts import fact_of, shape_text
from onnx_poolgrad.io.models import load_model, save_model


def run(options: argparse.Namespace) -> int:
    with converting(options.model, options.output, keeps_state=False):
        if options.inference:
            model = inference_model(load_model(options.model), options.engine, options.opset)
            save_model(model, options.output)
            say(f"Wrote the inference model to {options.output}")
            return 0
        losses = options.loss or [DEFAULT_LOSS]
        loss = losses if len(losses) > 1 else losses[0]
        request = export_options(vars(options) | {"loss": loss, "learning_rate": options.lr})
        model = load_model(options.model)
        export_in_place(model, request)
        save_model(model, options.output)
        say(f"Wrote {options.output}")
        _summarize(model)
    return 0


def _summarize(model: ir.Model) -> None:
    roles = Roles(model.graph)
    for value in model.graph.inputs:
        if value.name in roles.data:
            dtype = "" if value.dtype is None else value.dtype.numpy()
            say(f"  {'takes':<11}{value.name}: {dtype} {shape_text(fact_of(value).dims)}")
    show_weights(list_step(model))
