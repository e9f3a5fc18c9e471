"""Writes the training graphs with onnxruntime-training, and their answers with PyTorch. See README.md."""

from __future__ import annotations

import argparse
import contextlib
import copy
import io
import multiprocessing
import os
import shutil
import sys
import tempfile
import warnings
from collections import OrderedDict
from pathlib import Path
from typing import Any

import extra_nets
import nets
import numpy as np
import numpy.typing as npt
import onnx
import torch
from layers import CLASSES, Case
from torch import Tensor, nn
from torch.nn import functional

import onnxruntime
from onnxruntime.training import api, artifacts, onnxblock

Arrays = dict[str, npt.NDArray[Any]]

FOLDERS = {"ort-training": nets.CASES, "ort-training-extra": extra_nets.CASES}
CONVOLUTIONS = nn.modules.conv._ConvNd
BATCH_NORMS = nn.modules.batchnorm._BatchNorm
OTHER_NORMS = (nn.GroupNorm, nn.LayerNorm, nn.InstanceNorm2d)
REGRESSION_LOSSES = {
    "mse": (functional.mse_loss, onnxblock.loss.MSELoss),
    "l1": (functional.l1_loss, onnxblock.loss.L1Loss),
    "bce": (functional.binary_cross_entropy_with_logits, onnxblock.loss.BCEWithLogitsLoss),
}


class CrossEntropy(onnxblock.loss.CrossEntropyLoss):
    """The stock block raises on more than one class weight, so they are attached here."""

    def __init__(self, case: Case) -> None:
        super().__init__(reduction=case.reduction, ignore_index=case.ignore_index)
        self.class_weights = case.class_weights

    def build(self, scores: str) -> str:
        loss: str = super().build(scores)
        if self.class_weights:
            weights = onnx.numpy_helper.from_array(np.array(self.class_weights, np.float32), "class_weights")
            self.base.graph.initializer.append(weights)
            self.base.graph.node[-1].input.append(weights.name)
        return loss


def seeded_net(case: Case) -> nn.Module:
    torch.manual_seed(0)
    net = case.net().train()
    # The exporter would merge equal initializers, and positive biases keep narrow ReLU branches alive.
    for layer in net.modules():
        if isinstance(layer, CONVOLUTIONS) and layer.bias is not None:
            nn.init.uniform_(layer.bias, 0.1, 0.4)
        if isinstance(layer, (BATCH_NORMS, *OTHER_NORMS)):
            nn.init.uniform_(layer.weight, 0.5, 1.5)
            nn.init.normal_(layer.bias, 0, 0.2)
        if isinstance(layer, BATCH_NORMS):
            layer.running_mean.normal_(0, 0.2)
            layer.running_var.uniform_(0.5, 1.5)
            layer.train(not case.frozen_batch_norm)
    return nn.Sequential(OrderedDict((f"m{index}", layer) for index, layer in enumerate(net.children())))


def random_data(case: Case, net: nn.Module) -> tuple[Tensor, Tensor]:
    x = torch.randn(case.input_shape)
    shape = copy.deepcopy(net)(x).shape
    if case.loss in REGRESSION_LOSSES:
        return x, torch.rand(shape)
    labels = torch.randint(CLASSES, (shape[0], *shape[2:]))
    if case.ignore_index is not None:
        labels.view(-1)[::3] = case.ignore_index
    return x, labels


def pytorch_truth(case: Case, net: nn.Module, x: Tensor, y: Tensor) -> Arrays:
    net = copy.deepcopy(net).double()
    output = net(x.double())
    if case.loss in REGRESSION_LOSSES:
        loss = REGRESSION_LOSSES[case.loss][0](output, y.double(), reduction=case.reduction)
    else:
        weights = torch.tensor(case.class_weights, dtype=torch.float64) if case.class_weights else None
        ignored = -100 if case.ignore_index is None else case.ignore_index
        loss = functional.cross_entropy(output, y, weights, ignore_index=ignored, reduction=case.reduction)
    loss.backward()
    trained = {name: value for name, value in net.named_parameters() if not name.startswith(case.frozen)}
    return {
        "loss": loss.detach().numpy(),
        **{f"grad/{name}": value.grad.numpy() for name, value in trained.items()},
        **{f"updated/{name}": buffer.numpy() for name, buffer in net.named_buffers() if buffer.ndim},
    }


def export_forward(case: Case, net: nn.Module, x: Tensor) -> onnx.ModelProto:
    axes = {
        axis: name for axis, name in {0: "batch", 2: "height", 3: "width"}.items() if name in case.symbolic
    }
    file = io.BytesIO()
    torch.onnx.export(
        copy.deepcopy(net),
        (x,),
        file,
        dynamo=False,
        opset_version=case.opset,
        training=torch.onnx.TrainingMode.PRESERVE,
        do_constant_folding=False,
        input_names=["input"],
        output_names=["output"],
        dynamic_axes={"input": axes, "output": {0: "batch"}} if axes else {},
    )
    model, state = onnx.load_from_string(file.getvalue()), net.state_dict()
    # Tracing ran one step, which moved the running statistics.
    for tensor in model.graph.initializer:
        tensor.CopyFrom(onnx.numpy_helper.from_array(state[tensor.name].numpy(), tensor.name))
    for node in model.graph.node:
        # The gradient builder reads these two optional outputs, and raises if they are not there.
        if node.op_type == "LayerNormalization":
            node.output.extend([f"{node.name}_mean", f"{node.name}_inv_std"])
    return without_notes(model)


def without_notes(model: onnx.ModelProto) -> onnx.ModelProto:
    """Drops doc strings and metadata, which hold paths of the machine that wrote them."""
    graph = model.graph
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    values = [*graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for part in (model, graph, *graph.node, *attributes, *values):
        part.ClearField("doc_string")
        if hasattr(part, "metadata_props"):
            part.ClearField("metadata_props")
    return model


def generate_training_files(case: Case, forward: onnx.ModelProto, trained: list[str], y: Tensor) -> None:
    """Writes onnxruntime-training's three models and its checkpoint into the working directory."""
    is_regression = case.loss in REGRESSION_LOSSES
    artifacts.generate_artifacts(
        copy.deepcopy(forward),
        requires_grad=trained,
        frozen_params=[tensor.name for tensor in forward.graph.initializer if tensor.name not in trained],
        loss=REGRESSION_LOSSES[case.loss][1](reduction=case.reduction)
        if is_regression
        else CrossEntropy(case),
        optimizer=artifacts.OptimType[case.optimizer or "AdamW"],
        artifact_directory=Path.cwd(),
    )
    for path in Path.cwd().glob("*_model.onnx"):
        model = without_notes(onnx.load(path))
        for value in model.graph.input:
            # Labels per pixel come out declared [batch, classes, H], where [batch, H, W] is needed.
            if value.name == "labels" and case.repair_labels:
                for dimension, size in zip(value.type.tensor_type.shape.dim[1:], y.shape[1:], strict=True):
                    dimension.dim_value = size
        onnx.save(model, path)


def write_case(case: Case, folder: Path) -> None:
    net = seeded_net(case)
    x, y = random_data(case, net)
    arrays = pytorch_truth(case, net, x, y)
    trained = [key.removeprefix("grad/") for key in arrays if key.startswith("grad/")]
    inputs = {"input": x.numpy(), "target" if case.loss in REGRESSION_LOSSES else "labels": y.numpy()}
    forward = export_forward(case, net, x)
    onnx.save(forward, folder / "forward.onnx")
    if case.has_gradient_rules:
        generate_training_files(case, forward, trained, y)
        others = ["optimizer_model.onnx", "eval_model.onnx", "checkpoint"] if case.optimizer else []
        for name in ("training_model.onnx", *others):
            shutil.copy(name, folder)
        inputs |= {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in forward.graph.initializer}
        inputs |= {f"{name}_grad.accumulation.buffer": np.zeros_like(inputs[name]) for name in trained}
        inputs["lazy_reset_grad"] = np.array([True])
        inputs = {value.name: inputs[value.name] for value in onnx.load("training_model.onnx").graph.input}
    arrays |= {f"in/{name}": value for name, value in inputs.items()}
    np.savez_compressed(folder / "case.npz", **arrays)
    # Saved twice, so that the truth survives if onnxruntime-training's kernels abort.
    if case.has_gradient_rules:
        np.savez_compressed(folder / "case.npz", **arrays, **run_training_graph(x, y, trained))


def run_training_graph(x: Tensor, y: Tensor, trained: list[str]) -> Arrays:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    state = api.CheckpointState.load_checkpoint("checkpoint")
    module = api.Module(Path("training_model.onnx").resolve(), state, session_options=options)
    module.train()
    loss = module(x.numpy(), y.numpy())
    return {
        "ort/loss": loss,
        **{f"ort/grad/{name}": np.array(state.parameters[name].grad) for name in trained},
    }


def write_in_scratch(case: Case, folder: Path, scratch: str) -> None:
    with contextlib.chdir(scratch), Path("log").open("w") as log:
        # The gradient builder logs every pass, whatever the severity.
        os.dup2(log.fileno(), sys.stderr.fileno())
        try:
            write_case(case, folder)
        except Exception as error:
            print(f"{folder.name}:", *str(error).rpartition("[ONNXRuntimeError]")[2].split(), flush=True)
            sys.exit(1)


def main() -> int:
    known = {name: (folder, case) for folder, cases in FOLDERS.items() for name, case in cases.items()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    parser.add_argument("-o", "--output", type=Path, required=True, help="gets one folder for each corpus")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in known]:
        parser.error(f"no case {', '.join(unknown)}; there are {', '.join(known)}")

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    onnxruntime.set_default_logger_severity(4)
    missing = 0
    for name in arguments.cases or known:
        corpus, case = known[name]
        folder = arguments.output.resolve() / corpus / name
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "case.npz").unlink(missing_ok=True)
        # A process for each case: the kernels may abort, and generated names count up within a process.
        with tempfile.TemporaryDirectory() as scratch:
            fork = multiprocessing.get_context("fork")
            process = fork.Process(target=write_in_scratch, args=(case, folder, scratch))
            process.start()
            process.join()
        if not (folder / "case.npz").exists():
            missing += 1
            print(f"{name}: FAILED", flush=True)
        else:
            print(
                f"{name}: written" + (", but onnxruntime-training cannot run it" if process.exitcode else "")
            )
    return 1 if missing else 0


if __name__ == "__main__":
    sys.exit(main())
