"""A run that needs every part of the recipe at once, and the loop that a bare session needs for it."""

import numpy as np
import onnx
from onnx import numpy_helper

import onnx_poolgrad as pg
from onnx_poolgrad.format.recipe import Status
from tests.support.graphs import parse

RECIPE = {"accumulate": 2, "max_grad_norm": 0.5, "schedule": "cosine", "warmup": 2, "total_updates": 7}
NAN_AT = 3
"""The batch that holds a NaN. It comes between two steps of one update."""
ROUNDED = """
    turned = Transpose(h) shape = Shape(turned) flat = Flatten<axis = 0>(turned)
    back = Reshape(flat, shape) rounded = Transpose(back)
"""
"""A CPU computes float16 in float32, and rounds only for such moves. So here a gradient can overflow."""


def half_step_graph(target="standard", optimizer="adamw"):
    """Two float16 layers with dropout between them. The first loss scales overflow."""
    forward = parse(
        f"""g (float16[n, 6] input) => (float[n, 3] output) <float ratio = {{0.25}}, bool on = {{1}}> {{
            a = Gemm(input, w1, b1) h = Relu(a) {ROUNDED} kept = Dropout(rounded, ratio, on)
            scores = Gemm(kept, w2, b2) output = Cast<to = 1>(scores)
        }}""",
        domains=(),
    )
    random = np.random.default_rng(0)
    for name, shape in {"w1": (6, 8), "b1": (8,), "w2": (8, 3), "b2": (3,)}.items():
        forward.graph.initializer.append(
            numpy_helper.from_array(np.float16(2 * random.normal(size=shape)), name)
        )
    return pg.export_training_graph(forward, optimizer=optimizer, learning_rate=0.02, target=target)


def half_batches(count=13):
    """Of unequal sizes, with some ignored labels."""
    random, batches = np.random.default_rng(1), []
    for index in range(count):
        labels = random.integers(3, size=3 + index % 4)
        inputs = np.float16(3 * random.normal(size=(len(labels), 6)) + labels[:, None])
        labels[: index % 3] = -100
        batches.append({"input": inputs, "labels": labels})
    batches[NAN_AT]["input"][-1, 0] = np.nan
    return batches


class BareLoop:
    """Feeds each `_next` back, and knows nothing else but to try again after an overflow."""

    def __init__(self, model, session=None):
        model = model if isinstance(model, onnx.ModelProto) else onnx.load(model)
        self.session = session or pg.create_session(model)
        self.names = [output.name for output in model.graph.output]
        defaults = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        self.state = {name: array for name, array in defaults.items() if name + "_next" in self.names}
        self.overflows = 0

    def step(self, batch):
        outputs = dict(zip(self.names, self.session.run(None, self.state | batch), strict=True))
        self.state = {name: outputs[name + "_next"] for name in self.state}
        if outputs["recipe/status"] != Status.OVERFLOWED:
            return outputs
        self.overflows += 1
        return self.step(batch)
