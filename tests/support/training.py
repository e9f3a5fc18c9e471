"""Small PyTorch nets, their forward models, and data for them."""

import copy
import io
import warnings

import numpy as np
import onnx
import torch
from torch import nn

from tests.support.corpus import TOLERANCE, gradient_errors

CLASSES = 4
IMAGE = (2, 8, 8)


def classifier(*middle):
    """`middle` are layers of 4 channels."""
    torch.manual_seed(0)
    head = [nn.Tanh(), nn.MaxPool2d(2), nn.AvgPool2d(2, ceil_mode=True), nn.Flatten(), nn.Linear(16, CLASSES)]
    return nn.Sequential(nn.Conv2d(2, 4, 3, bias=not middle), *middle, *head)


def segmenter():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.AvgPool2d(3, 1, 1), nn.Conv2d(3, CLASSES, 1))


def forward_of(net, batch_size=None, dtype=torch.float32, opset=17):
    """The net as a ModelProto, with each layer in the mode that it is in."""
    file, state = io.BytesIO(), net.state_dict()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            copy.deepcopy(net),
            (torch.zeros(batch_size or 2, *IMAGE, dtype=dtype),),
            file,
            dynamo=False,
            opset_version=opset,
            training=torch.onnx.TrainingMode.PRESERVE,
            do_constant_folding=False,
            input_names=["input"],
            output_names=["output"],
            dynamic_axes={} if batch_size else {"input": {0: "batch"}, "output": {0: "batch"}},
        )
    model = onnx.load_from_string(file.getvalue())
    # Tracing moves the running statistics.
    for tensor in model.graph.initializer:
        tensor.CopyFrom(onnx.numpy_helper.from_array(state[tensor.name].numpy(), tensor.name))
    return model


def labelled(count, seed=0, per_pixel=False):
    """Images whose brightness tells their class, so that a net can learn it."""
    random = np.random.default_rng(seed)
    labels = random.integers(CLASSES, size=(count, *IMAGE[1:]) if per_pixel else count)
    brightness = (labels[:, None] if per_pixel else labels.reshape(-1, 1, 1, 1)) - 1.5
    return {"input": (random.normal(size=(count, *IMAGE)) + brightness).astype(np.float32), "labels": labels}


def rows(data, index):
    return {name: array[index] for name, array in data.items()}


def torch_loss(net, batch, **settings):
    output = net(torch.tensor(batch["input"]))
    return nn.functional.cross_entropy(output, torch.tensor(batch["labels"]), **settings)


def assert_gradients_match(outputs, net, loss):
    """The step graph's outputs hold this loss, and exactly the gradients that PyTorch gives."""
    loss.backward()
    truth = {name: p.grad.numpy() for name, p in net.named_parameters() if p.grad is not None}
    gradients = {name.removesuffix("_grad"): v for name, v in outputs.items() if name.endswith("_grad")}
    np.testing.assert_allclose(outputs["loss"], loss.item(), rtol=TOLERANCE)
    assert gradients.keys() == truth.keys()
    assert max(gradient_errors(gradients, truth).values()) < TOLERANCE


def stored(model):
    """The defaults of a step graph's inputs."""
    inputs = names(model.graph.input)
    return {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer if t.name in inputs}


def names(values):
    return [value.name for value in values]


def assert_same_bits(one, other):
    assert one.keys() == other.keys()
    assert [name for name in one if one[name].tobytes() != other[name].tobytes()] == []
