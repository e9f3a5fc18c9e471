"""Converts and runs a model with gigabytes of external weights: `python -m benchmarks.huge_model`.

Prints each step's peak memory, and fails if a result is wrong or a conversion held the weights.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

ROWS, COLUMNS = 2**16, 1024
BYTES_EACH = ROWS * COLUMNS * 4
WINDOW = {"kernel_shape": [2, 2], "strides": [2, 2]}


def row_values(index):
    """Each weight's rows differ, and so do the weights, so that a wrong offset shows."""
    return (np.arange(ROWS) % 251 + 1000 * index).astype(np.float32)


def write_model(path, count):
    """dY is the sum of one row from each weight."""
    weights, nodes = [], []
    with path.with_name("weights.bin").open("wb") as file:
        for index in range(count):
            weight = onnx.TensorProto(name=f"w{index}", data_type=onnx.TensorProto.FLOAT, dims=[ROWS, 32, 32])
            weight.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", "weights.bin"), ("offset", file.tell()), ("length", BYTES_EACH)):
                weight.external_data.add(key=key, value=str(value))
            for rows in np.split(row_values(index), 64):
                np.repeat(rows, COLUMNS).tofile(file)
            weights.append(weight)
            nodes.append(helper.make_node("Gather", [weight.name, "rows"], [f"part{index}"]))
    nodes += [
        helper.make_node("Sum", [node.output[0] for node in nodes], ["dy"]),
        helper.make_node("AveragePoolGrad", ["dy"], ["dx"], **WINDOW),
    ]
    rows = helper.make_tensor_value_info("rows", onnx.TensorProto.INT64, ["batch", 1])
    dx = helper.make_tensor_value_info("dx", onnx.TensorProto.FLOAT, ["batch", 1, 64, 64])
    graph = helper.make_graph(nodes, "huge", [rows], [dx], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def run_and_compare(opener, path, count):
    import onnxruntime

    import onnx_poolgrad as pg

    session = pg.create_session(path) if opener == "create_session" else onnxruntime.InferenceSession(path)
    rows = np.array([[0], [777], [ROWS - 1]])
    (dx,) = session.run(None, {"rows": rows})
    expected = sum(row_values(index)[rows] for index in range(int(count))) / 4
    np.testing.assert_array_equal(dx, np.broadcast_to(expected[..., None, None], (3, 1, 64, 64)))


def step(name, arguments, most_bytes):
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    print(f"| {name} | {usage.ru_maxrss / 1024:.0f} MB | {time.perf_counter() - start:.0f} s |", flush=True)
    if status or usage.ru_maxrss * 1024 > most_bytes:
        sys.exit(f"{name}: " + ("failed" if status else f"took more than {most_bytes >> 20} MB"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--gigabytes", type=int, default=3)
    count = parser.parse_args().gigabytes * 2**30 // BYTES_EACH
    total, little = count * BYTES_EACH, 2**29

    def call(code, *arguments):
        return ["-c", f"import sys, onnx_poolgrad as pg, benchmarks.huge_model as h; {code}", *arguments]

    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        source, output = Path(first, "model.onnx"), Path(second, "step.onnx")
        write_model(source, count)
        print(f"| {total >> 20} MB of weights | peak memory | time |\n|---|---|---|")
        command, run = ["-m", "onnx_poolgrad"], "h.run_and_compare(*sys.argv[1:])"
        step("inspect", [*command, "inspect", source], little)
        step("rewrite into another folder", [*command, "rewrite", source, "-o", output], little)
        step("rewrite in place", [*command, "rewrite", output, "-o", output, "--target", "standard"], little)
        step("pg.rewrite, to a ModelProto", call("pg.rewrite(sys.argv[1])", source), total + 2 * little)
        step("pg.create_session and run", call(run, "create_session", source, count), total + little)
        source.with_name("weights.bin").unlink()
        step("InferenceSession and run", call(run, "plain", output, count), total + little)


if __name__ == "__main__":
    main()
