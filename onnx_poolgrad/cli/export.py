"""`onnx-poolgrad export`"""

from __future__ import annotations

import argparse
import contextlib
import os
from pathlib import Path

import onnx_ir as ir

from onnx_poolgrad.cli.folders import adapter_files, claimable, model_file
from onnx_poolgrad.cli.output import say
from onnx_poolgrad.cli.replacing import converting, keeping_earlier
from onnx_poolgrad.cli.weight_list import show_weights
from onnx_poolgrad.errors import UsageError
from onnx_poolgrad.export.inference_model import inference_model
from onnx_poolgrad.export.lora.files import check_adapter, save_adapter
from onnx_poolgrad.export.losses.options import DEFAULT_LOSS
from onnx_poolgrad.export.model_folder import save_folder
from onnx_poolgrad.export.pipeline import export_in_place, export_options
from onnx_poolgrad.export.weights.listing import list_step
from onnx_poolgrad.format.roles import Roles
from onnx_poolgrad.graph.facts import fact_of, shape_text
from onnx_poolgrad.io.files import is_same_file
from onnx_poolgrad.io.models import load_model, save_model


def run(options: argparse.Namespace) -> int:
    if options.inference:
        return _ship(options)
    if options.tokenizer or options.no_merge or options.adapter_output:
        raise UsageError("--tokenizer, --no-merge and --adapter-output need --inference")
    with converting(options.model, options.output, keeps_state=False):
        losses = options.loss or [DEFAULT_LOSS]
        loss = losses if len(losses) > 1 else losses[0]
        request = export_options(vars(options) | {"loss": loss, "learning_rate": options.lr})
        model = load_model(options.model)
        export_in_place(model, request)
        save_model(model, options.output)
        say(f"Wrote {options.output}")
        _summarize(model)
    return 0


def _ship(options: argparse.Namespace) -> int:
    output, adapter = options.output + "/" * bool(options.tokenizer), options.adapter_output
    file = model_file(output, options.tokenizer)
    with (
        converting(options.model, claimable(file, output), keeps_state=False),
        contextlib.ExitStack() as kept,
    ):
        step = load_model(options.model)
        if adapter:
            check_adapter(step, adapter)
            if Path(adapter).resolve() == Path(file).resolve() or is_same_file(adapter, options.model):
                raise UsageError("--adapter-output names the file of a model")
            for earlier in filter(os.path.isfile, adapter_files(adapter)):
                kept.enter_context(keeping_earlier(earlier))
        model = inference_model(step, options.engine, options.opset, merge=not options.no_merge)
        if adapter:  # First, since the model may replace the step graph.
            save_adapter(step, adapter)
            say(f"Wrote the adapter to {adapter}")
        if options.tokenizer:
            save_folder(model, output, options.tokenizer)
        else:
            save_model(model, output)
        say(f"Wrote the inference model to {options.output}")
    return 0


def _summarize(model: ir.Model) -> None:
    roles = Roles(model.graph)
    for value in model.graph.inputs:
        if value.name in (*roles.data, *roles.optional):
            verb = "takes" if value.name in roles.data else "may take"
            dtype = "" if value.dtype is None else value.dtype.numpy()
            say(f"  {verb:<11}{value.name}: {dtype} {shape_text(fact_of(value).dims)}")
    show_weights(list_step(model))
