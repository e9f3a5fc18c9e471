"""Times the box pools' gradients beside torchvision's on Mask R-CNN's layers, after comparing the results."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np
import torch
import torchvision
from onnx import helper

from benchmarks.kernels.sessions import IR_VERSION, OPSET, BoundSession
from benchmarks.kernels.timing import Contender, check, race
from benchmarks.kernels.workloads import Array
from onnx_poolgrad.graph.domains import DOMAIN, DOMAIN_VERSION

FEATURES, SCALE = (2, 256, 100, 152), 1 / 8
LAYERS = {"box head": (1024, 7), "mask head": (256, 14)}
"""The number of boxes, and the side of each one's result."""
ATTRIBUTES: dict[str, dict[str, Any]] = {
    "RoiAlignGrad": {"sampling_ratio": 2, "coordinate_transformation_mode": "half_pixel"},
    "MaxRoiPoolGrad": {},
}


def draw(boxes: int, side: int) -> dict[str, Array]:
    random = np.random.default_rng(0)
    corners = random.uniform(0, 1, (boxes, 2)) * (np.array(FEATURES[:1:-1]) / SCALE - 224)
    images = np.arange(boxes) * FEATURES[0] // boxes
    rois = np.column_stack([images, corners, corners + random.uniform(112, 224, (boxes, 2))])
    return {
        "dY": random.standard_normal((boxes, FEATURES[1], side, side), np.float32),
        "X": random.standard_normal(FEATURES, np.float32),
        "rois": rois.astype(np.float32),
    }


def ours(op: str, feeds: dict[str, Array], threads: int) -> Contender:
    if op == "RoiAlignGrad":
        rois = feeds["rois"]
        feeds = feeds | {"rois": rois[:, 1:].copy(), "batch_indices": rois[:, 0].astype(np.int64)}
    dx = np.empty_like(feeds["X"])
    *inputs, output = (
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in (feeds | {"dX": dx}).items()
    )
    node = helper.make_node(op, list(feeds), ["dX"], domain=DOMAIN, spatial_scale=SCALE, **ATTRIBUTES[op])
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(DOMAIN, DOMAIN_VERSION)]
    graph = helper.make_graph([node], op, inputs, [output])
    model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
    return Contender(BoundSession(model, feeds, {"dX": dx}, threads), lambda: dx)


def peer(op: str, feeds: dict[str, Array]) -> Contender:
    dy, x, rois = map(torch.from_numpy, feeds.values())
    x.requires_grad_()
    if op == "RoiAlignGrad":
        y = torchvision.ops.roi_align(x, rois, dy.shape[2:], SCALE, sampling_ratio=2, aligned=True)
    else:
        y = torchvision.ops.roi_pool(x, rois, dy.shape[2:], SCALE)

    def backward() -> Array:
        return torch.autograd.grad(y, x, dy, retain_graph=True)[0].numpy()

    return Contender(backward, backward)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.regions", description=__doc__)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2], metavar="N")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("| operator | layer | threads | ours, ms | torchvision, ms | speed |\n|---|---|---|---|---|---|")
    for op in ATTRIBUTES:
        for layer, sizes in LAYERS.items():
            feeds = draw(*sizes)
            theirs = peer(op, feeds)
            for threads in options.threads:
                torch.set_num_threads(threads)
                contenders = {"ours": ours(op, feeds, threads), "torchvision": theirs}
                check(op, contenders["ours"], np.asarray(theirs.call()))
                mine, other = (timing.milliseconds for timing in race(contenders, options.rounds).values())
                print(f"| {op} | {layer} | {threads} | {mine:.0f} | {other:.0f} | {other / mine:.1f} |")


if __name__ == "__main__":
    main()
