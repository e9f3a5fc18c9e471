"""Nets whose stored tensors are told apart, and what a step graph trains of them."""

import io
import warnings

import numpy as np
import onnx
import torch

import onnx_poolgrad as pg
from tests.support.graphs import parse
from tests.support.training import names


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def net(text, stored, producer="", renamed=None):
    """From ONNX's text form. `renamed` gives tensors names that the text cannot hold."""
    model, renamed = parse(text, domains=()), renamed or {}
    model.producer_name = producer
    for name, array in stored.items():
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(np.float32(array), renamed.get(name, name))
        )
    for node in model.graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    return model


def traced(module, example, **options):
    """As PyTorch's older exporter writes it by default."""
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, (example,), file, dynamo=False, input_names=["x"], opset_version=17, **options
        )
    return onnx.load_from_string(file.getvalue())


def trained_in(step):
    return {name.removesuffix("_grad") for name in names(step.graph.output) if name.endswith("_grad")}


def trained_by(forward, **options):
    return trained_in(pg.export_training_graph(forward, "mse", **options))
