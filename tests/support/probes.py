"""One-hot samples and a linear net, whose weights then show which samples it has been trained on."""

import numpy as np
import onnx
from PIL import Image

import onnx_poolgrad as pg
from tests.support.graphs import parse

FEATURES = 48


def probe(shape="n, 48", classes=2):
    model = parse(f"g (float[{shape}] x) => (float[n, {classes}] y) {{ f = Flatten(x) y = MatMul(f, w) }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros((FEATURES, classes), "f"), "w"))
    return pg.export_training_graph(model, optimizer="sgd", learning_rate=0.5)


def one_hot_rows(numbers):
    return {"x": np.eye(FEATURES, dtype=np.float32)[list(numbers)], "labels": np.array(numbers) % 2}


def write_one_hot_images(folder, numbers, name="{:03}.png", classes=("cat", "dog"), **settings):
    for number in numbers:
        path = folder / classes[number % len(classes)] / name.format(number)
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = 255 * np.eye(FEATURES, dtype=np.uint8)[number].reshape(3, 4, 4).transpose(1, 2, 0)
        Image.fromarray(pixels).save(path, **settings)
    return folder


def trained_on(step, data):
    """The numbers of the samples that an epoch on `data` takes."""
    trainer = step if isinstance(step, pg.Trainer) else pg.Trainer(step, threads=1)
    before = trainer.state()["w"]
    trainer.fit(data, 2, 1000)
    return set(np.flatnonzero((trainer.state()["w"] != before).any(1)).tolist())
