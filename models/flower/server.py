"""Averages the clients' weights with Flower's FedAvg, and writes the inference model."""

from __future__ import annotations

import argparse
import sys

from flwr.common import NDArrays, ndarrays_to_parameters
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

import onnx_poolgrad as pg


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", help="a step graph")
    parser.add_argument("--address", required=True, metavar="HOST:PORT")
    parser.add_argument("--clients", type=int, required=True)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("-o", "--output", required=True)
    options = parser.parse_args()

    trainer = pg.Trainer(options.step)
    shared = {name: value for name, value in trainer.state().items() if not name.startswith("optimizer/")}

    def adopt(round_number: int, weights: NDArrays, config: object) -> None:
        """Flower calls this with the first weights, and with each round's average."""
        trainer.load_state(dict(zip(shared, weights, strict=True)))

    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=options.clients,
        min_available_clients=options.clients,
        accept_failures=False,
        initial_parameters=ndarrays_to_parameters(list(shared.values())),
        evaluate_fn=adopt,
        fit_metrics_aggregation_fn=lambda results: {"clients": len(results)},
    )
    history = start_server(
        server_address=options.address, config=ServerConfig(options.rounds), strategy=strategy
    )
    if (done := len(history.metrics_distributed_fit.get("clients", []))) < options.rounds:
        sys.exit(f"only {done} of {options.rounds} rounds heard from every client")
    trainer.save(options.output, inference=True)


if __name__ == "__main__":
    main()
