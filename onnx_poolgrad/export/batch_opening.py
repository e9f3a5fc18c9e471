"""Lets a net that was exported for one batch size take any, if a trial shows that samples stay apart."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import PoolGradError, UnsupportedError
from onnx_poolgrad.export.batch_tracing import Axes, Edit, apply_edits, find_edits, resize_inputs
from onnx_poolgrad.export.losses.predictions import scores_in
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.graph.extraction import extract, named_values
from onnx_poolgrad.graph.facts import Fact, dims_of, fact_of
from onnx_poolgrad.graph.names import settle_names
from onnx_poolgrad.graph.nodes import all_graphs
from onnx_poolgrad.graph.shape_inference import declare, declared, infer_model
from onnx_poolgrad.graph.tidying import import_used_domains, remove_unused, tidy
from onnx_poolgrad.inference.mode import set_inference_mode
from onnx_poolgrad.probing.inputs import other_samples
from onnx_poolgrad.probing.runs import Arrays, Probe, distance, stored_bytes, tolerance_of

_MOST_STORED_BYTES = 2**30
_MOST_INPUT_ELEMENTS = 2**25
_MOST_GUESSES = 4
_SECONDS = 60
_NEAR_ZERO = 1e-3


def fixed_sizes(graph: ir.Graph) -> list[int]:
    """What the batch size may be fixed at: the first input's first size, or 1 in [time, 1, features]."""
    dims = next((dims for value in graph.inputs if (dims := fact_of(value).dims)), [None])
    if not isinstance(first := dims[0], int) or first < 1:
        return []
    return [first, 1] if first > 1 and len(dims) == 3 and dims[1] == 1 else [first]


def open_batch(model: ir.Model, judged: Sequence[str]) -> dict[str, int]:
    """Takes an inferred model whose inputs are data, and returns the new symbol with the size that it had.

    `judged` are inner tensors that must have a row for each sample, as the outputs must. If that cannot be
    shown, the model stays as it is, and an UnsupportedError tells why.
    """
    if stored_bytes(model) > _MOST_STORED_BYTES:
        raise UnsupportedError("the model is too large to try on a batch")
    faults, trial = [], None
    for size, axes in itertools.islice(_guesses(model.graph), _MOST_GUESSES):
        try:
            if all(value.shape is not None and value.shape.is_static() for value in model.graph.inputs):
                shapes = {name_of(x): x.shape.numpy() for x in model.graph.inputs if x.shape is not None}
            else:
                trial = trial or _Trial(model, judged)
                shapes = {name: np.shape(array) for name, array in trial.feeds.items()}
            edits = find_edits(model, shapes, axes, size)
            opened, symbol = model.clone(), _unused_symbol(model.graph)
            copies = dict(zip(model.graph, opened.graph, strict=True))
            _open(opened, axes, symbol, {copies[node]: listed for node, listed in edits.items()})
            trial = trial or _Trial(model, judged)
            output_axes = trial.prove(opened, axes, size)
        except PoolGradError as fault:
            faults.append(str(fault))
            continue
        _open(model, axes, symbol, edits)
        _name_batch_axes(model.graph, output_axes, symbol)
        return {symbol: size}
    raise UnsupportedError(faults[0] if faults else "its inputs do not show where their samples are")


def _guesses(graph: ir.Graph) -> Iterator[tuple[int, Axes]]:
    """Batch sizes, each with an axis for each input that has samples: most likely its first."""
    shapes = {name_of(value): dims for value in graph.inputs if (dims := fact_of(value).dims)}

    def choices(dims: Sequence[object], size: int) -> list[int | None]:
        fitting: list[int | None] = [axis for axis, dim in enumerate(dims[:2]) if dim == size]
        if len(fitting) == 2 and len(dims) != 3:  # Only a recurrent state has the batch after its layers.
            return [0]
        return fitting if 0 in fitting else [*fitting, None]

    for size in fixed_sizes(graph):
        for chosen in itertools.product(*(choices(dims, size) for dims in shapes.values())):
            if chosen[0] is not None:
                yield (
                    size,
                    {name: axis for name, axis in zip(shapes, chosen, strict=True) if axis is not None},
                )


def _unused_symbol(graph: ir.Graph) -> str:
    taken = {dim for value in named_values(graph).values() for dim in declared(value).dims or ()}
    names = itertools.chain(["batch"], (f"batch_{number}" for number in itertools.count(1)))
    return next(name for name in names if name not in taken)


def _open(model: ir.Model, axes: Axes, symbol: str, edits: Mapping[ir.Node, Sequence[Edit]]) -> None:
    graph = model.graph
    resize_inputs(model, axes, symbol)
    _name_batch_axes(graph, axes, symbol)
    apply_edits(model, axes, edits)
    # The file's annotations hold the old size, and onnxruntime would believe them.
    for body in all_graphs(graph):
        for value in (*(() if body is graph else body.inputs), *(y for node in body for y in node.outputs)):
            if (stated := declared(value)).dims and value not in graph.outputs:
                declare(value, Fact(stated.dtype, [None] * len(stated.dims)))
    remove_unused(graph)
    infer_model(model)
    settle_names(graph)


def _name_batch_axes(graph: ir.Graph, axes: Axes, symbol: str) -> None:
    values = named_values(graph)
    for name, axis in axes.items():
        stated = declared(value := values[name])
        dims = list(stated.dims or dims_of(value))
        if axis < len(dims) and not isinstance((stated.dims or [None] * len(dims))[axis], str):
            dims[axis] = symbol
            declare(value, Fact(value.dtype, dims))


class _Trial:
    """The net as the user has it, run on a few made-up batches of its own size."""

    def __init__(self, model: ir.Model, judged: Sequence[str]) -> None:
        values = named_values(model.graph)
        outputs = [scores_in(value) or value for value in model.graph.outputs]
        self._names = list(dict.fromkeys([*map(name_of, outputs), *(x for x in judged if x in values)]))
        self._tolerance = tolerance_of(values.values())
        self._weights = _stand_ins(model.graph)
        net = self._runnable(model)
        self._probe = Probe(net, is_literal=True, seconds=_SECONDS)
        self.feeds, self._results = self._probe.first_run(net, {}, _MOST_INPUT_ELEMENTS)

    def prove(self, opened: ir.Model, axes: Axes, size: int) -> Axes:
        """Returns the results' batch axes, if each sample gets in a larger batch what it gets alone."""
        others = [other_samples(self.feeds, axes, seed) for seed in (1, 2, 3)]
        alone = [self._results, *map(self._probe.run, others[:2])]
        # An order that parts the batches, in case a sample's place in its own one matters.
        order = np.arange(3 * size)[::-1][: 2 * size + 1]

        def joined(parts: Sequence[Arrays], name: str, axis: int) -> np.ndarray:
            return np.take(np.concatenate([part[name] for part in parts], axis), order, axis)

        probe = Probe(self._runnable(opened, is_opened=True), is_literal=True, seconds=_SECONDS)
        together, among_others = (
            probe.run({**self.feeds, **{name: joined(parts, name, axis) for name, axis in axes.items()}})
            for parts in ([self.feeds, *others[:2]], [others[2], others[2], others[1]])
        )
        found = {}
        for name, got in together.items():
            shape = self._results[name].shape
            grown = [
                axis for axis, (old, new) in enumerate(zip(shape, got.shape, strict=False)) if old != new
            ]
            if got.ndim != len(shape) or [(shape[i], got.shape[i]) for i in grown] != [(size, len(order))]:
                raise UnsupportedError(f"{name!r} does not have a row for each sample")
            found[name] = axis = grown[0]
            first, again = (np.take(results[name], 0, axis) for results in (together, among_others))
            is_alone = np.array_equal(first, again) or first.tobytes() == again.tobytes()
            is_close = (
                got.dtype.kind not in "fV" or distance(got, joined(alone, name, axis)) <= self._tolerance
            )
            if not is_alone or not is_close:
                raise UnsupportedError(f"a sample gets another {name!r} in a larger batch")
        if not any(
            np.isfinite(x.astype(np.float64)).any() for x in together.values() if x.dtype.kind in "fV"
        ):
            raise UnsupportedError("made-up samples give no finite result to compare")
        return found

    def _runnable(self, model: ir.Model, is_opened: bool = False) -> ir.Model:
        net = extract(model, self._names, kept=list(map(name_of, model.graph.inputs)))
        set_inference_mode(net)
        for name, value in net.graph.initializers.items():
            value.const_value = self._weights.get(name, value.const_value)
        for value in net.graph.outputs if is_opened else ():
            declare(value, Fact(value.dtype))
        tidy(net)
        import_used_domains(net)
        return net


def _stand_ins(graph: ir.Graph) -> dict[str, ir.TensorProtocol]:
    """For weights of about zero, such as a new LayerScale's, which would hide their branch."""
    random, found = np.random.default_rng(0), dict[str, ir.TensorProtocol]()
    for name, value in graph.initializers.items():
        tensor = value.const_value
        is_factor = any(
            node.op_type not in ("Clip", "Dropout", "Pad", "Resize") for node in value.consumers()
        )
        if tensor is not None and tensor.size and tensor.dtype.is_floating_point() and is_factor:
            array = tensor.numpy()
            if abs(array.flat[0]) < _NEAR_ZERO and np.abs(array).max() < _NEAR_ZERO:
                # A zero state, [layers, batch, size], must stay the same for each sample.
                row = random.uniform(0.05, 0.2, array.shape[-1:] if array.ndim > 2 else array.shape)
                found[name] = ir.Tensor(
                    np.broadcast_to(row, array.shape).astype(array.dtype, order="C"), name=name
                )
    return found
