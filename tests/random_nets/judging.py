"""Compares a net's step graphs, inference model and predictions with PyTorch in float64."""

import copy
import warnings

import numpy as np
import onnx
import torch
from torch.nn import functional as F

import onnx_poolgrad as pg
from tests.support.sessions import run_model

TOLERANCE = 1e-4
ROUNDING_ALLOWANCE = 10
"""An ill-conditioned net may be off by so many times the error of PyTorch's own float32."""


def by_torch(case, answers, dtype):
    net = copy.deepcopy(case.net).to(dtype)
    inputs = {name: x.detach().to(dtype) for name, x in case.inputs.items()}
    wrt = {"x": inputs["x"].requires_grad_(), **(dict(net.named_parameters()) if case.keeps_weights else {})}
    y = net(**inputs)
    if case.loss == "mse":
        loss = F.mse_loss(y, answers.to(dtype))
    else:
        loss = F.cross_entropy(y if net.is_image else y.transpose(1, 2), answers)
    gradients = torch.autograd.grad(loss, list(wrt.values()), materialize_grads=True)
    results = {"y": y, "loss": loss} | {f"{name}_grad": g for name, g in zip(wrt, gradients, strict=True)}
    return {name: result.detach().double().numpy() for name, result in results.items()}


def draw_answers(case):
    y = case.net(**case.inputs).detach()
    if case.loss == "mse":
        return torch.randn(y.shape)
    labels = torch.randn(y.shape).argmax(1 if case.net.is_image else 2).flatten()
    labels[1::3] = -100
    return labels.view(y[:, 0].shape if case.net.is_image else y.shape[:2])


def errors(got, exact):
    """A gradient that cancels to nothing is measured against the other weights' gradients."""
    floor = 1e-2 * max(np.abs(x).max() for name, x in exact.items() if name.endswith("_grad"))
    scales = {
        name: max(np.abs(x).max(), floor * name.endswith(("bias_grad", "weight_grad")))
        for name, x in exact.items()
    }
    assert all(got[name].shape == exact[name].shape for name in got)
    with np.errstate(invalid="ignore"):
        return {name: np.abs(got[name] - exact[name]).max() / (scales[name] or 1) for name in got}


def check_case(case, folder):
    answers = draw_answers(case)
    exact = by_torch(case, answers, torch.float64)
    assert all(np.isfinite(x).all() for x in exact.values()), f"PyTorch is no judge of {case.description}"
    rounding = errors(by_torch(case, answers, torch.float32), exact)
    limits = {
        name: TOLERANCE + ROUNDING_ALLOWANCE * np.nan_to_num(error, posinf=0)
        for name, error in rounding.items()
    }
    inputs = {value.name: case.inputs[value.name].numpy() for value in case.model.graph.input}
    feeds = inputs | {"target" if case.loss == "mse" else "labels": answers.numpy()}
    options = {
        "wrt": "x",
        "train": [name for name, _ in case.net.named_parameters()] if case.keeps_weights else None,
    }
    if case.loss != "mse":
        options |= {"class_axis": 1 if case.net.is_image else 2}

    for target in ("standard", "custom"):
        with warnings.catch_warnings(action="ignore", category=pg.PoolGradWarning):
            step = pg.export_training_graph(case.model, case.loss, target=target, **options)
        trainer = pg.Trainer(step, threads=1)
        trainer.save(folder / "model.onnx", inference=True)
        inferred = run_model(onnx.load(folder / "model.onnx"), inputs, library=False)
        stepped = run_model(step, feeds)
        for call, forward in (("inference model", inferred), ("predict", trainer.predict(inputs))):
            found = errors({name: (stepped | forward)[name] for name in exact}, exact)
            wrong = {name: float(error) for name, error in found.items() if not error <= limits[name]}
            assert not wrong, f"{case.description}, {target} target, {call}: {wrong}"
