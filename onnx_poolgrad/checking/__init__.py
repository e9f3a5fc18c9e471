"""Runs a model on onnxruntime and on the reference evaluator, and measures how far they are apart."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_poolgrad import reference
from onnx_poolgrad.checking.pinning import fix_dropout_masks, pin, sensitive_values
from onnx_poolgrad.errors import quietly, warn
from onnx_poolgrad.format.keys import GRAD_SUFFIX
from onnx_poolgrad.graph.tidying import tidy
from onnx_poolgrad.io.models import ModelSource, load_model, to_proto
from onnx_poolgrad.probing.runs import TOLERANCES, Arrays, Probe, by_name, nudged
from onnx_poolgrad.rewrites.backends.backend import Backend
from onnx_poolgrad.rewrites.options import RewriteOptions
from onnx_poolgrad.rewrites.pipeline import read_in_place, rewrite_in_place
from onnx_poolgrad.runtime.opening import needs_rewrite


@dataclasses.dataclass(frozen=True)
class Difference:
    """One output's largest difference, over its largest expected value."""

    name: str
    shape: tuple[int, ...]
    error: float
    tolerance: float

    @property
    def is_match(self) -> bool:
        return self.error <= self.tolerance


def check_model(source: ModelSource, given: Arrays) -> list[Difference]:
    """Checks a model as `create_session` would run it."""
    runnable, judged = load_model(source), load_model(source)
    if needs_rewrite(runnable):
        rewrite_in_place(runnable)
    with quietly():
        read_in_place(judged)
    return _compare(runnable, judged, given)


def check_rewrite(
    source: ModelSource, rewritten: ir.Model, backend: Backend, options: RewriteOptions
) -> list[Difference]:
    """Checks a rewrite against the original's own gradient nodes."""
    runnable, judged = rewritten.clone(), load_model(source)
    with quietly():
        if backend.whole is not None:
            rewrite_in_place(runnable, backend.whole, dataclasses.replace(options, x_shapes={}))
        read_in_place(judged, dataclasses.replace(options, opset=None))
    return _compare(runnable, judged, {})


def _compare(runnable: ir.Model, judged: ir.Model, given: Arrays) -> list[Difference]:
    """Runs `runnable` on onnxruntime and `judged` on the reference; both are used up.

    Inputs that are not given, and have no default, are made up.
    """
    for model in (runnable, judged):
        fix_dropout_masks(model)
    feeds, got = Probe(runnable).first_run(judged, given)
    names = list(got)
    if blank := [name for name, x in got.items() if _tolerance(x) and x.size and np.isnan(x).all()]:
        warn(f"{blank[0]!r} is NaN throughout on these inputs, which proves little; give inputs of your own")
    differences = _measure(got, _evaluate(judged, feeds, names))
    if all(difference.is_match for difference in differences):
        return differences

    # A value within rounding of a kink, such as Relu's, can fall on either side, and both are right.
    # So the reference runs again, and adopts onnxruntime's value there wherever the two agree.
    shared = sensitive_values(runnable, judged)
    runnable.graph.outputs.extend([value for value in shared.values() if not value.is_graph_output()])
    got = Probe(runnable).run(feeds)
    scales = _scales(got)
    pin(judged, {name: (got[name], _tolerance(got[name]) * scales[name]) for name in shared})
    got, expected = {name: got[name] for name in names}, _evaluate(judged, feeds, names)
    differences = _measure(got, expected)
    if all(difference.is_match for difference in differences):
        return differences
    return _measure(got, expected, moved=_evaluate(judged, nudged(feeds), names))


def _evaluate(model: ir.Model, feeds: Arrays, names: list[str]) -> Arrays:
    tidy(model)
    return by_name(names, reference.evaluator(to_proto(model)).run(names, dict(feeds)))


def _tolerance(array: Any) -> float:
    return TOLERANCES.get(array.dtype.name, 0.0)


def _scales(arrays: Arrays) -> dict[str, float]:
    """Each array's largest finite value. A gradient's is at least 1% of any other's: some are noise."""
    scales = {}
    for name, array in arrays.items():
        values = np.abs(array.astype(np.float64)) if _tolerance(array) else np.zeros(0)
        scales[name] = float(values[np.isfinite(values)].max(initial=0))
    floor = 0.01 * max((scale for name, scale in scales.items() if name.endswith(GRAD_SUFFIX)), default=0)
    return {
        name: max(scale, floor) if name.endswith(GRAD_SUFFIX) else scale for name, scale in scales.items()
    }


def _measure(got: Arrays, expected: Arrays, moved: Arrays | None = None) -> list[Difference]:
    """A gradient that the least nudge changes wholly, as a bias before BatchNorm has, is truly zero."""
    scales = _scales(expected)
    for name, array in (moved or {}).items():
        if name.endswith(GRAD_SUFFIX) and array.size and array.shape == expected[name].shape:
            is_noise = 4 * np.abs(array - expected[name]).max() > np.abs(expected[name]).max()
            scales[name] *= 10 if is_noise and np.abs(expected[name]).max() < scales[name] else 1
    return [
        Difference(name, array.shape, _error(array, expected[name], scales[name]), _tolerance(array))
        for name, array in got.items()
    ]


def _error(got: Any, expected: Any, scale: float) -> float:
    if got.shape != expected.shape:
        return np.inf
    if not _tolerance(got):
        return 0.0 if np.array_equal(got, expected) else np.inf
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    differs = (got != expected) & ~(np.isnan(got) & np.isnan(expected))
    largest = float(np.abs(got[differs] - expected[differs]).max(initial=0))
    return np.inf if np.isnan(largest) else largest / (scale or 1)
