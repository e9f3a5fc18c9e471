"""ONNX's own node tests, as the installed onnx generates them, through export against finite differences."""

import collections
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import onnx_poolgrad as pg
from onnx_poolgrad.errors import UnsupportedError
from tests.support.sessions import open_session

pytestmark = pytest.mark.slow

DIRECTIONS = 3
RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")
# By design the first passes a gradient straight through, and the others give none to their boxes.
NOT_THE_DERIVATIVE = {"QuantizeLinear": 0, "RoiAlign": 1, "MaxRoiPool": 1}


def is_float(x):
    return isinstance(x, np.ndarray | np.generic) and x.dtype in (np.float32, np.float64)


def forward_of(case):
    """The case at an opset that onnxruntime loads, with its session, feeds and float outputs; or None."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    feeds = {value.name: x for value, x in zip(model.graph.input, case.data_sets[0][0], strict=False)}
    feeds = {name: np.asarray(x) if isinstance(x, np.generic) else x for name, x in feeds.items()}
    is_random = any(node.op_type.startswith(RANDOM) for node in model.graph.node) and "training" in case.name
    if is_random or "bernoulli" in case.name or not any(is_float(x) and x.size for x in feeds.values()):
        return None
    try:
        # onnxruntime's own pools depart from the standard, and from these cases' results, in this corner.
        model = pg.rewrite(model) if "pool_1d_dilations_same" in case.name else model
        session = open_session(model)
        outputs = dict(zip((y.name for y in model.graph.output), session.run(None, feeds), strict=True))
    except Exception:
        return None
    outputs = {name: y for name, y in outputs.items() if is_float(y)}
    finite = all(np.isfinite(y).all() for y in outputs.values())
    return (model, session, feeds, outputs) if finite and any(y.size for y in outputs.values()) else None


def agrees(session, feeds, seeds, name, gradient, random):
    """Along random directions. A kink may lie within one step, so any of several step sizes may agree."""
    x = feeds[name]

    def agrees_along(direction, step):
        ends = [np.asarray(x + sign * step * direction, x.dtype) for sign in (1, -1)]
        results = [session.run(list(seeds), {**feeds, name: end}) for end in ends]
        if any(y.shape != seed.shape for run in results for y, seed in zip(run, seeds.values(), strict=True)):
            return False
        above, below = (
            np.concatenate(
                [np.ravel(y * np.float64(seed)) for y, seed in zip(run, seeds.values(), strict=True)]
            )
            for run in results
        )
        predicted = gradient * np.nan_to_num(np.float64(ends[0]) - ends[1])
        rounding = 16 * np.finfo(x.dtype).eps * np.linalg.norm(above)
        return abs((above - below).sum() - predicted.sum()) <= 0.01 * np.linalg.norm(predicted) + rounding

    directions = (random.uniform(-1, 1, x.shape) * np.isfinite(x) for _ in range(DIRECTIONS))
    return all(any(agrees_along(d, step) for step in (1e-2, 1e-3, 1e-4)) for d in directions)


def is_differentiable(model, name):
    """By the standard's own word on the inputs that read it. It says nothing of trees, which are steps."""
    categories = [
        schema.inputs[min(index, len(schema.inputs) - 1)].differentiation_category.name
        for node in model.graph.node
        for index, source in enumerate(node.input)
        if source == name and (schema := onnx.defs.get_schema(node.op_type, node.domain))
    ]
    return set(categories) != {"NonDifferentiable"} and model.graph.node[0].op_type != "TreeEnsemble"


def verdicts(case):
    if (forward := forward_of(case)) is None:
        return
    model, session, feeds, outputs = forward
    random = np.random.default_rng(0)
    exempt = {
        node.input[NOT_THE_DERIVATIVE[node.op_type]]
        for node in model.graph.node
        if node.op_type in NOT_THE_DERIVATIVE
    }
    for name in [name for name, x in feeds.items() if is_float(x) and x.size and name not in exempt]:
        try:
            step = open_session(pg.export_training_graph(model, "none", freeze=(), wrt=name))
        except UnsupportedError as refusal:
            if is_differentiable(model, name):
                yield "refused", f"{case.name} {name}: {' '.join(str(refusal).split())}"
            continue
        # The cases' own inputs often lie on ties and kinks, so a nearby point counts too.
        for nudge in (0, 0.03, 0.03):
            at = {
                **feeds,
                name: np.asarray(
                    feeds[name] + nudge * random.uniform(0.3, 1, feeds[name].shape), feeds[name].dtype
                ),
            }
            results = dict(zip(outputs, session.run(list(outputs), at), strict=True))
            seeds = {y: np.asarray(random.standard_normal(r.shape), r.dtype) for y, r in results.items()}
            fed = {
                value.name: np.zeros(value.shape, "f2")
                for value in step.get_inputs()
                if value.type == "tensor(float16)" and value.name not in at
            }
            fed |= at | {f"{y}_grad": seed for y, seed in seeds.items()}
            (gradient,) = step.run([f"{name}_grad"], fed)
            assert gradient.shape == feeds[name].shape
            if agrees(session, at, seeds, name, gradient, random):
                yield "right", name
                break
        else:
            yield "wrong", f"{case.name} {name}"


def test_no_case_is_wrong_or_crashes():
    found = collections.defaultdict(list)
    with warnings.catch_warnings(action="ignore"):
        for case in collect_testcases():
            try:
                outcomes = dict(verdicts(case))
            except Exception as fault:
                outcomes = {"crashed": f"{case.name}: {type(fault).__name__} {str(fault)[:300]}"}
            if worst := next(
                (kind for kind in ("crashed", "wrong", "refused", "right") if kind in outcomes), None
            ):
                found[worst].append(outcomes[worst])
    print(*found["refused"], {kind: len(cases) for kind, cases in found.items()}, sep="\n")
    assert not found["wrong"] + found["crashed"], "\n".join(found["wrong"] + found["crashed"])
    assert len(found["right"]) > 900
