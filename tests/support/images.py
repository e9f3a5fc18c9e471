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


PAINTS = np.uint8(list(TINTS.values()))


def class_maps(count):
    """Each has a box of class 1 and one of class 2."""
    maps, random = np.zeros((count, 8, 8), np.int64), np.random.default_rng(0)
    for each in maps:
        for value, top in ((1, 0), (2, 4)):
            each[top + random.integers(2) : top + 4, : random.integers(2, 7)] = value
    return maps


def write_segments(folder, maps, mask_of=lambda values: Image.fromarray(np.uint8(values))):
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True)
    for number, values in enumerate(maps):
        Image.fromarray(PAINTS[values]).save(folder / f"images/{number}.png")
        mask_of(values).save(folder / f"masks/{number}.png")
    return folder


def segmenter(classes=3, shape="n, 3, h, w", stride=1, weights=None):
    model = parse(
        f"""g (float[{shape}] image) => (float[n, {classes}, ?, ?] scores) {{
            scores = Conv<strides = [{stride}, {stride}]>(image, k)
        }}"""
    )
    weights = np.random.default_rng(0).normal(size=(classes, 3)) if weights is None else weights
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(weights)[..., None, None], "k"))
    return model
