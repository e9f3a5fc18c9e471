"""Seeded one-node models of convolutions and their gradients, in the shapes that engines single out."""

import numpy as np
from onnx import TensorProto, helper

import onnx_poolgrad as pg
from tests.support.graphs import MICROSOFT, model_of


def random_convolutions(count, seed=0):
    """Pairs of a model, whose output is `y`, and its feeds. Half have only symbolic sizes."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        op_type, rank = ("Conv", "ConvTranspose")[index % 2], int(rng.choice([1, 2, 2, 3]))
        groups, inputs, outputs = rng.choice([1, 1, 2, 3, 4], 3).tolist()
        kernel, strides, dilations = (rng.integers(1, 4 if rng.random() < 0.6 else 2, rank) for _ in range(3))
        pads = [*rng.integers(0, 3, rank) * rng.integers(2), *rng.integers(0, 3, rank)]
        attributes = {"group": groups, "strides": strides, "dilations": dilations, "pads": pads}
        if op_type == "ConvTranspose":
            attributes["output_padding"] = rng.integers(0, strides)
        planes = (groups * outputs, inputs) if op_type == "Conv" else (groups * inputs, outputs)
        shapes = {
            "x": (2, groups * inputs, *rng.integers(7, 9, rank)),
            "w": (*planes, *kernel),
            "bias": (groups * outputs,),
        }
        feeds = {name: rng.integers(-3, 4, shape).astype(np.float32) for name, shape in shapes.items()}
        node = helper.make_node(op_type, list(feeds), ["y"], **attributes)
        model = model_of([node], feeds, [], symbolic=("x", "w") if index % 4 > 1 else ())
        model.graph.output.append(helper.make_tensor_value_info("y", TensorProto.FLOAT, [None] * (rank + 2)))
        yield model, feeds


def depthwise_weight_gradient(batch, rank, stride, symbolic, dtype=np.float32):
    """A model whose output is `dw`, its feeds, and the reference's answer, exact in any float type."""
    rng, channels, size = np.random.default_rng(rank), 8, 6
    shapes = {
        "dy": (batch, channels, *[size // stride] * rank),
        "x": (batch, channels, *[size] * rank),
        "w": (channels, 1, *[3] * rank),
    }
    feeds = {name: rng.integers(-2, 3, shape).astype(dtype) for name, shape in shapes.items()}
    given = {"group": channels, "strides": [stride] * rank, "pads": [1] * 2 * rank}
    node = helper.make_node("ConvGrad", list(feeds), ["", "dw"], domain=MICROSOFT, **given)
    model = model_of([node], feeds, ["dw"], {"w": feeds.pop("w")}, ("x", "dy") if symbolic else ())
    return model, feeds, pg.reference.evaluator(model).run(None, feeds)
