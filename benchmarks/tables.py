"""Trains on some rows and on ten times as many: the time, the peak memory, and reading's cost."""

from __future__ import annotations

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import onnx_poolgrad as pg
from onnx_poolgrad.data.sources import open_source

FEATURES, HIDDEN, CLASSES = 20, 1024, 4
BATCH_SIZE = 32


def perceptron() -> onnx.ModelProto:
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
    net (float[n, {FEATURES}] x) => (float[n, {CLASSES}] y) {{
        a = MatMul(x, u) b = Relu(a) c = MatMul(b, v) d = Relu(c) y = MatMul(d, w)
    }}""")
    for name, shape in {"u": (FEATURES, HIDDEN), "v": (HIDDEN, HIDDEN), "w": (HIDDEN, CLASSES)}.items():
        values = np.random.default_rng(0).normal(0, shape[0] ** -0.5, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def write_table(path: Path, count: int, words: list[str]) -> None:
    """Of texts with 5 to 25 of the `words`, or without any, of numbers."""
    random = np.random.default_rng(0)
    header = ["kind", *(["text"] if words else (f"x{n}" for n in range(FEATURES)))]

    def row() -> list[object]:
        text = words and " ".join(words[n] for n in random.integers(len(words), size=random.integers(5, 26)))
        return [
            f"kind {random.integers(CLASSES)}",
            *([text] if text else random.normal(size=FEATURES).round(4)),
        ]

    source = path.with_suffix(".csv") if path.suffix == ".parquet" else path
    with source.open("w", newline="", encoding="utf-8") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(dict(zip(header, row(), strict=True))) + "\n" for _ in range(count))
        else:
            csv.writer(file).writerows(row() if number else header for number in range(count + 1))
    if source != path:
        import duckdb

        duckdb.read_csv(str(source)).write_parquet(str(path))


def measure(step: str, path: str, tokenizer: str) -> dict[str, float]:
    """One epoch, and then all the data's work for one epoch alone. Linux only."""
    trainer = pg.Trainer(step, learning_rate=1e-5, threads=1)

    def table() -> pg.Table:
        return pg.Table(path, "kind", tokenizer=tokenizer or None)

    trainer.fit(table(), 1, BATCH_SIZE, on_step=lambda _: True)  # Opens the sessions.
    start = time.process_time()
    trainer.fit(table(), 1, BATCH_SIZE)
    seconds = time.process_time() - start
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6

    start = time.process_time()
    samples = open_source(table(), trainer._layout, trainer.metadata, None)
    opened = time.process_time()
    order = np.random.default_rng(0).permutation(samples.members)
    for _ in samples.batches(np.array_split(order, len(order) // BATCH_SIZE)):
        pass
    return {
        "seconds": seconds,
        "peak": peak,
        "reading": opened - start,
        "batching": time.process_time() - opened,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000, help="of numbers, in the smaller file")
    parser.add_argument("--texts", type=int, default=500, help="in the smaller file")
    parser.add_argument("--encoder", type=Path, help="a folder with onnx/model.onnx and tokenizer.json")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return print(json.dumps(measure(*options.measure)))
    jobs = [(f"numbers.{suffix}", options.rows, "") for suffix in ("csv", "jsonl", "parquet")]
    jobs += [("texts.csv", options.texts, str(options.encoder))] if options.encoder else []
    print("| File | Rows | Seconds | Peak MB | Reading, once | Batching |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name, count, tokenizer in jobs:
            step, path, words = Path(scratch, "step.onnx"), Path(scratch, name), []
            if tokenizer:
                vocabulary = json.loads(Path(tokenizer, "tokenizer.json").read_bytes())["model"]["vocab"]
                words = [word for word in vocabulary if word.isascii() and word.isalpha()]
                onnx.save(pg.export_training_graph(Path(tokenizer, "onnx/model.onnx"), classes=CLASSES), step)
            else:
                onnx.save(pg.export_training_graph(perceptron()), step)
            for rows in (count, 10 * count):
                write_table(path, rows, words)
                command = [sys.executable, "-m", __spec__.name, "--measure", step, path, tokenizer]
                seconds, peak, reading, batching = json.loads(subprocess.check_output(command)).values()
                shares = " | ".join(f"{x / (seconds - reading - batching):.1%}" for x in (reading, batching))
                print(f"| {name} | {rows:,} | {seconds:.1f} | {peak:.0f} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
