"""FedAvg for a net with one hidden layer, in plain NumPy. It judges the run on Flower."""

from typing import Any

import numpy as np
import numpy.typing as npt

Arrays = dict[str, npt.NDArray[Any]]


def gradients(weights: Arrays, x: npt.NDArray[Any], labels: npt.NDArray[Any]) -> Arrays:
    """Of the mean cross-entropy of tanh(x w1 + b1) w2 + b2."""
    hidden = np.tanh(x @ weights["w1"] + weights["b1"])
    odds = np.exp(hidden @ weights["w2"] + weights["b2"])
    outer = (odds / odds.sum(1, keepdims=True) - np.eye(odds.shape[1])[labels]) / len(labels)
    inner = outer @ weights["w2"].T * (1 - hidden**2)
    return {"w1": x.T @ inner, "b1": inner.sum(0), "w2": hidden.T @ outer, "b2": outer.sum(0)}


def train_locally(weights: Arrays, data: Arrays, epochs: int, size: int, rate: float) -> Arrays:
    for start in [*range(0, len(data["labels"]), size)] * epochs:
        slopes = gradients(weights, data["input"][start : start + size], data["labels"][start : start + size])
        weights = {name: weights[name] - rate * slopes[name] for name in weights}
    return weights


def fedavg(weights: Arrays, shares: list[Arrays], rounds: int, epochs: int, size: int, rate: float) -> Arrays:
    weights = {name: value.astype(float) for name, value in weights.items()}
    counts = [len(share["labels"]) for share in shares]
    for _ in range(rounds):
        results = [train_locally(weights, share, epochs, size, rate) for share in shares]
        weights = {name: np.average([r[name] for r in results], 0, counts) for name in weights}
    return weights
