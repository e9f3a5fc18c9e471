"""Draws a small net, a way to export it and a batch from a seed."""

import io
import itertools
import random
import warnings
from dataclasses import dataclass

import onnx
import torch
from torch import nn

from tests.random_nets.layers import CURVES, IMAGE_LAYERS, SEQUENCE_LAYERS, WIDTH

EXPORTERS = ("torchscript", "dynamo", "optimised dynamo")
# Only the dynamo exporter notes a `detach()`, and only unoptimised files are sure to keep it.
_DETACHING = [name for name in CURVES if "detached" in name]
_DRAWN_AGAIN = (
    "after a norm",
    "broadcast",
    "resize",
    "reduction",
    "stock attention",
    "attention, filled with -1e9",
)
FIRST_LAYERS = [
    (is_image, name)
    for is_image, layers in ((False, SEQUENCE_LAYERS), (True, IMAGE_LAYERS))
    for name in layers
    for _ in range(4 if name in _DRAWN_AGAIN else not (is_image and name in CURVES))
]
"""Seeds go through these in turn, so that each comes up."""
random.Random(0).shuffle(FIRST_LAYERS)


class Net(nn.Module):
    def __init__(self, is_image, layers, classes):
        super().__init__()
        self.is_image, self.layers = is_image, nn.ModuleList(layers)
        self.stem = nn.Conv2d(3, WIDTH, 3, padding=1) if is_image else nn.Linear(3, WIDTH)
        self.head = nn.Conv2d(WIDTH, classes, 1) if is_image else nn.Linear(WIDTH, classes)

    def forward(self, x, mask=None):
        x = self.stem(x)
        for layer in self.layers:
            x = layer(x, mask)
        return self.head(x)


@dataclass
class Case:
    description: str
    net: Net
    model: onnx.ModelProto
    inputs: dict[str, torch.Tensor]
    loss: str
    keeps_weights: bool
    """Whether the file's weights are the net's. An optimiser folds some into others."""


def draw_case(seed, exporter):
    draws = random.Random(seed)
    torch.manual_seed(seed)
    is_image, name = FIRST_LAYERS[seed % len(FIRST_LAYERS)]
    makers = IMAGE_LAYERS if is_image else SEQUENCE_LAYERS
    others = [other for other in makers if other not in CURVES or draws.random() < 0.3]
    names = [name, *draws.sample(others, draws.randint(0, 2))]
    names = [name for name in names if name not in _DETACHING or exporter == "dynamo"]
    draws.shuffle(names)
    loss = draws.choice(["mse", "cross-entropy"])
    net = Net(is_image, [makers[name](draws) for name in names], draws.choice([3, 300])).eval()
    for key, tensor in net.state_dict().items():
        if tensor.is_floating_point():
            tensor += torch.rand_like(tensor) if key.endswith("_var") else 0.2 * torch.randn_like(tensor)

    sizes = [draws.randint(1, 3), *(draws.sample(range(12, 24), 2) if is_image else [draws.randint(2, 9)])]
    open_axes = draws.choice([0, 1, len(sizes), len(sizes)])
    example = _inputs(is_image, [[2, 16, 14][i] if i < open_axes else size for i, size in enumerate(sizes)])
    model = _export(net, example, open_axes, exporter, draws.choice([14, 17, 20]))
    description = f"{exporter} of {names} on {sizes} with {open_axes} open axes and {loss}"
    return Case(description, net, model, _inputs(is_image, sizes), loss, exporter != "optimised dynamo")


def _inputs(is_image, sizes):
    if is_image:
        return {"x": torch.randn(sizes[0], 3, *sizes[1:])}
    mask = (torch.rand(sizes) < 0.7).float()
    mask[2:] = 0  # A third sample is all padding.
    return {"x": torch.randn(*sizes, 3), "mask": mask}


def _export(net, example, open_axes, exporter, opset):
    """As in many files, all open axes but the batch's have one name."""
    axes = [0, 2, 3][:open_axes] if net.is_image else [0, 1][:open_axes]
    options = {"input_names": list(example), "output_names": ["y"]}
    with warnings.catch_warnings(action="ignore"):
        if exporter == "torchscript":
            named = {name: {axis: "size" if axis else "batch" for axis in axes} for name in example}
            options |= {"dynamic_axes": named, "do_constant_folding": False, "opset_version": opset}
            torch.onnx.export(net, tuple(example.values()), file := io.BytesIO(), dynamo=False, **options)
            return onnx.load_from_string(file.getvalue())
        options |= {"dynamic_shapes": [dict.fromkeys(axes, torch.export.Dim.AUTO)] * len(example)}
        options |= {"optimize": exporter != "dynamo", "verbose": False}
        model = torch.onnx.export(net, tuple(example.values()), **options).model_proto
    names = {
        dim.dim_param: "size" if axis else "batch"
        for value in model.graph.input
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
        if dim.dim_param
    }
    for value in itertools.chain(model.graph.input, model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in names:
                dim.dim_param = names[dim.dim_param]
    return model
