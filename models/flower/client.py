"""Trains the server's weights on data that never leaves this process."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np
from flwr.client import NumPyClient, start_client
from flwr.common import NDArrays

import onnx_poolgrad as pg


class Client(NumPyClient):
    def __init__(self, step: str, data_file: str, epochs: int, size: int) -> None:
        self.trainer, self.epochs = pg.Trainer(step), epochs
        # The optimizer's state stays here; only weights and statistics travel.
        self.shared = [name for name in self.trainer.state() if not name.startswith("optimizer/")]
        data = dict(np.load(data_file))
        self.count = len(data["labels"])
        # In the file's order, which the NumPy check can follow. Given `data` itself, `fit` would shuffle.
        self.batches = [{name: data[name][i : i + size] for name in data} for i in range(0, self.count, size)]

    def fit(self, parameters: NDArrays, config: dict[str, Any]) -> tuple[NDArrays, int, dict[str, Any]]:
        self.trainer.load_state(dict(zip(self.shared, parameters, strict=True)))
        losses = self.trainer.fit(self.batches, self.epochs)
        state = self.trainer.state()
        return [state[name] for name in self.shared], self.count, {"loss": losses[-1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", help="the step graph that the server has")
    parser.add_argument("--address", required=True, metavar="HOST:PORT")
    parser.add_argument("--data", required=True, metavar="FILE.npz")
    parser.add_argument("--epochs", type=int, default=1, help="in each round")
    parser.add_argument("--batch-size", type=int, default=32)
    options = parser.parse_args()
    client = Client(options.step, options.data, options.epochs, options.batch_size)
    start_client(server_address=options.address, client=client.to_client(), insecure=True)


if __name__ == "__main__":
    main()
