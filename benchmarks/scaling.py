"""Time and memory of the commands on graphs of growing size: `python -m benchmarks.scaling`.

Each figure comes from a process of its own. Time is CPU time and memory is the growth of the peak resident
set, both counted from after a warm-up. The peer is onnx-ir loading, sorting and saving the same file.
"""

import argparse
import contextlib
import io
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from onnx_poolgrad.cli import main as command

CHANNELS = 4
WINDOW = {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}
WARM_UP_NODES = 20

# The name, the kind of graph, and the command's arguments.
JOBS = [
    ("onnx-ir load and save", "training", None),
    ("inspect", "training", ["inspect"]),
    ("rewrite, custom", "training", ["rewrite", "--target", "custom"]),
    ("rewrite, standard", "training", ["rewrite", "--target", "standard"]),
    ("rewrite, extensions", "training", ["rewrite", "--target", "extensions"]),
    ("export", "forward", ["export", "--loss", "mse", "--optimizer", "sgd"]),
]


def declared(name, shape=("batch", CHANNELS, 8, 8)):
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)


def forward_block(i, has_indices):
    return [
        helper.make_node("Conv", [f"x{i}", f"w{i}"], [f"c{i}"], **WINDOW),
        helper.make_node("Relu", [f"c{i}"], [f"r{i}"]),
        helper.make_node("MaxPool", [f"r{i}"], [f"m{i}", *[f"i{i}"] * has_indices], **WINDOW),
        helper.make_node("AveragePool", [f"m{i}"], [f"x{i + 1}"], **WINDOW),
    ]


def backward_block(i):
    """As onnxruntime-training writes it, but with no names that point at the forward nodes."""
    microsoft = {"domain": "com.microsoft"}
    return [
        helper.make_node("AveragePoolGrad", [f"dx{i + 1}"], [f"dm{i}"], **WINDOW),
        helper.make_node("MaxPoolGrad", [f"dm{i}", f"i{i}"], [f"dr{i}"], **WINDOW),
        helper.make_node("ReluGrad", [f"dr{i}", f"r{i}"], [f"dc{i}"], **microsoft),
        helper.make_node(
            "ConvGrad", [f"dc{i}", f"x{i}", f"w{i}"], [f"dx{i}", f"dw{i}"], **WINDOW, **microsoft
        ),
    ]


def chain(kind, node_count):
    """One chain of blocks, so that the graph is as deep as it is large."""
    is_training = kind == "training"
    blocks = range(node_count // (8 if is_training else 4))
    weight = np.zeros((CHANNELS, CHANNELS, 3, 3), np.float32)
    nodes = [node for i in blocks for node in forward_block(i, is_training)]
    inputs, outputs = [declared("x0")], [declared(f"x{len(blocks)}")]
    if is_training:
        nodes += [node for i in reversed(blocks) for node in backward_block(i)]
        inputs.append(declared(f"dx{len(blocks)}"))
        outputs += [declared(f"dw{i}", weight.shape) for i in blocks]
    weights = [onnx.numpy_helper.from_array(weight, f"w{i}") for i in blocks]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "chain", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def run(arguments, path):
    output = path.with_name("out.onnx")
    if arguments is None:
        model = ir.load(path)
        model.graph.sort()
        ir.save(model, output)
        return
    with contextlib.redirect_stdout(io.StringIO()):
        code = command([*arguments, str(path), *([] if arguments == ["inspect"] else ["-o", str(output)])])
    if code:
        raise RuntimeError(f"{' '.join(arguments)} failed")


def measure(arguments, warm_up, path):
    """Seconds and megabytes."""

    def used():
        return np.array([time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024])

    run(arguments, warm_up)
    before = used()
    run(arguments, path)
    return used() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nodes", type=int, nargs=2, default=[2000, 20000], metavar=("FEW", "MANY"))
    parser.add_argument("--only", default="", metavar="TEXT", help="run the jobs whose name holds this")
    options = parser.parse_args()
    few, many = options.nodes
    print(f"| job | {few:,} nodes | {many:,} nodes | growth in time, memory | time against the peer |")
    print("|---|---|---|---|---|")
    # A forked server starts small, so that no job inherits this process's peak.
    context = multiprocessing.get_context("forkserver")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        peer_seconds = None
        for name, kind, arguments in JOBS:
            if arguments is not None and options.only not in name:
                continue
            paths = [Path(folder, f"{kind}{count}.onnx") for count in (WARM_UP_NODES, few, many)]
            for path, count in zip(paths, (WARM_UP_NODES, few, many), strict=True):
                onnx.save(chain(kind, count), path)
            small, large = (pool.submit(measure, arguments, paths[0], path).result() for path in paths[1:])
            peer_seconds = peer_seconds or large[0]
            cells = [f"{seconds:.1f} s, {megabytes:.0f} MB" for seconds, megabytes in (small, large)]
            growth = ", ".join(f"{factor:.1f}x" for factor in large / np.maximum(small, 1e-3))
            print(f"| {name} | {' | '.join(cells)} | {growth} | {large[0] / peer_seconds:.0f}x |", flush=True)


if __name__ == "__main__":
    main()
