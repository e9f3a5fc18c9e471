"""Folders of small images that a net can tell apart."""

import numpy as np
import onnx
from PIL import Image

from tests.support.graphs import parse

TINTS = {"apple": (200, 40, 40), "lime": (40, 200, 40), "plum": (60, 40, 200)}


def write_images(folder, each, seed=0, size=(8, 8), suffix="png"):
    """Noise around each class's tint. `size` is width and height."""
    random = np.random.default_rng(seed)
    for name, tint in TINTS.items():
        (folder / name).mkdir(parents=True)
        for number in range(each):
            pixels = random.normal(tint, 60, (*size[::-1], 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number:04}.{suffix}")
    return folder


def image_classifier(classes=3, shape="n, 3, 8, 8"):
    model = parse(
        f"""g (float[{shape}] input) => (float[{shape.split(",")[0]}, {classes}] scores) {{
            c = Conv(input, k) t = Tanh(c) p = GlobalAveragePool(t) f = Flatten(p)
            scores = Gemm<transB = 1>(f, w, b)
        }}"""
    )
    random = np.random.default_rng(0)
    for name, dims in (("k", (4, 3, 3, 3)), ("w", (classes, 4)), ("b", (classes,))):
        values = random.normal(0, 0.3, dims).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model
