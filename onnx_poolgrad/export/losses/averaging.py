"""Works out from a graph how its loss combines the samples, so that parts of a batch can be put together."""

from __future__ import annotations

import enum
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_poolgrad.autodiff.reach import find_dependents
from onnx_poolgrad.graph import known_values, traits
from onnx_poolgrad.graph.builder import Builder, product
from onnx_poolgrad.graph.facts import Dim, dims_of, fact_of, listed_dims
from onnx_poolgrad.graph.nodes import attributes, optional_input, required_inputs
from onnx_poolgrad.graph.shape_inference import is_own_symbol
from onnx_poolgrad.graph.size_products import is_product
from onnx_poolgrad.graph.walking import item_inputs
from onnx_poolgrad.operators.guards import is_guard

_SUMS = ("ReduceL1", "ReduceSum", "ReduceSumSquare", "Size")
_SUMMING = {"Add", "Mean", "Neg", "ReduceMean", "ReduceSum", "Sub", "Sum"}
_LINEAR = traits.VIEWS | traits.CASTS | _SUMMING | {"Concat", "Gather"}


class Kind(enum.Enum):
    """How a value for a whole batch follows from those for its parts."""

    FIXED = enum.auto()
    """It reads no data."""
    SUM = enum.auto()
    MEAN = enum.auto()
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class Term:
    """A reduction over the batch."""

    value: ir.Value
    divisor: ir.Value | None = None
    """What a mean divided by, as a scalar. A sum has none."""


class Averaging:
    """Reads an inferred model whose data are its inputs without a default, and adds the divisors' nodes."""

    def __init__(
        self, model: ir.Model, loss: ir.Value, axis: int, batch: Dim, dtype: ir.DataType = ir.DataType.DOUBLE
    ) -> None:
        graph, self._dtype = model.graph, dtype
        self._b = Builder(model.opset_imports[""], "divisor")
        self._data = [value for value in graph.inputs if not value.is_initializer()]
        self._results = list(graph.outputs)
        self._axis, self._batch = axis, batch
        self._trainable = find_dependents(graph, [value for value in graph.inputs if value.is_initializer()])
        self._reads_data, self._per_sample = set(self._data), set(self._data)
        self._mixed: set[ir.Value] = set()
        for node in graph:
            self._follow(node)

        self.terms: list[Term] = []
        """With these summed or averaged over the parts, the graph gives the whole batch's loss."""
        self.has_all_terms = True
        self._classify = functools.cache(self._classify_anew)
        self.kind, self.divisors = self._classify(loss)
        """A mean's gradient is its parts' mean, weighted by the divisors, if those agree in their ratios."""
        sources = [maker.inputs[0] for term in self.terms if (maker := term.value.producer())]
        # A graph for one sample has no others to mix it with.
        if not self.has_all_terms or (batch != 1 and not self._mixed.isdisjoint(sources)):
            self.has_all_terms, self.kind = False, Kind.UNKNOWN
        graph.extend(self._b.nodes)

    def _follow(self, node: ir.Node) -> None:
        if self._reads_data.isdisjoint(node.inputs):
            return
        self._reads_data.update(output for output in node.outputs if known_values.constant(output) is None)
        if node.op_type == "Shape":
            return
        if self._reduces_batch(node):
            self._mixed.add(node.outputs[0])
        elif not self._per_sample.isdisjoint(node.inputs[:1] if node.op_type == "CastLike" else node.inputs):
            self._per_sample.update(node.outputs)
        if not self._mixed.isdisjoint(node.inputs) or self._compares_samples(node):
            self._mixed.update(node.outputs)

    def _compares_samples(self, node: ir.Node) -> bool:
        """As a contrastive loss does. A batch size that is fixed, or hidden, has no symbol to tell by."""
        dims, batch = dims_of(node.outputs[0]), self._batch
        if isinstance(batch, str) and dims.count(batch) > 1:
            return True
        shapes = [dims_of(x) for x in node.inputs if x in self._per_sample]
        if node.op_type in traits.MATRIX_PRODUCTS and self._per_sample.issuperset(node.inputs[:2]):
            return len(shapes[1]) == 2 and any(size == batch or is_own_symbol(size) for size in shapes[1])
        is_square = len(dims) > 1 and dims[0] == dims[1] != 1
        if node.op_type in traits.BROADCASTING and len(shapes) == 2 and is_square:
            return any(len(shape) == len(dims) - 1 or shape[:2] == [1, dims[1]] for shape in shapes)
        if optional_input(node, 0) not in self._per_sample or shapes[0][:1] != [batch] or batch == 1:
            return False
        if node.op_type in traits.SOFTMAXES:
            return attributes(node).get("axis", -1) in (0, -len(dims))
        # A fixed size may by chance be that of another axis, such as the layers of a recurrent net's state.
        return isinstance(batch, str) and _picks_rows(node, len(shapes[0]))

    def _reduces_batch(self, node: ir.Node) -> bool:
        if node.op_type in traits.CLASS_LOSSES:
            return bool(attributes(node).get("reduction", "mean") != "none")
        if optional_input(node, 0) not in self._per_sample or not node.op_type.startswith(("Reduce", "Size")):
            return False
        dims, axes = fact_of(node.inputs[0]).dims, _reduced_axes(node)
        if dims is None or axes is None:
            return axes is None or 0 in axes
        if isinstance(self._batch, str) and self._batch in dims:
            return dims.index(self._batch) in axes
        return (self._axis if list(dims[self._axis : self._axis + 1]) == [self._batch] else 0) in axes

    def _classify_anew(self, value: ir.Value) -> tuple[Kind, tuple[ir.Value, ...]]:
        node = value.producer()
        if value not in self._reads_data:
            return Kind.FIXED, ()
        if node is None or value in self._per_sample or node.op_type == "Shape" or self._reduces_batch(node):
            return self._term(value)
        sizes = known_values.contents(value)
        if (
            sizes is not None
            and sizes.size == 1
            and sizes.item() is not None
            and not is_product(sizes.item())
        ):
            return self._term(value)
        operands = [x for x in (node.inputs[:1] if node.op_type == "CastLike" else node.inputs) if x]
        parts = [self._classify(x) for x in operands]
        kinds = [kind for kind, _ in parts]
        divisors = tuple(dict.fromkeys(divisor for _, listed in parts for divisor in listed))
        varying = set(kinds) - {Kind.FIXED}
        if node.op_type == "Div" and kinds[0] == Kind.SUM and (count := self._count_in(operands[1])):
            return Kind.MEAN, (count,)
        is_scaled = (node.op_type == "Mul" and Kind.FIXED in kinds) or (
            node.op_type == "Div" and kinds[1] == Kind.FIXED
        )
        # A fixed part, such as a penalty on the weights, would count once for each part of a sum.
        is_offset = node.op_type in ("Add", "Concat", "Sub", "Sum") and set(kinds) == {Kind.FIXED, Kind.SUM}
        if len(varying) > 1 or is_offset or not (is_scaled or node.op_type in _LINEAR):
            return Kind.UNKNOWN, ()
        return next(iter(varying), Kind.FIXED), divisors

    def _term(self, value: ir.Value) -> tuple[Kind, tuple[ir.Value, ...]]:
        node, sizes = value.producer(), known_values.contents(value)
        op_type = node.op_type if node and value not in self._per_sample else ""
        if op_type in traits.CLASS_LOSSES and node:
            is_sum = attributes(node).get("reduction") == "sum"
            divisor = None if is_sum else self._label_weights(node)
        elif op_type == "ReduceMean" and node:
            divisor = self._items_averaged(node)
        elif op_type in _SUMS or (sizes is not None and sizes.ravel().tolist() == [self._batch]):
            divisor = None
        else:
            self.has_all_terms = False
            return Kind.UNKNOWN, ()
        self.terms.append(Term(value, divisor))
        return (Kind.SUM, ()) if divisor is None else (Kind.MEAN, (divisor,))

    def _count_in(self, denominator: ir.Value) -> ir.Value | None:
        """The count by which a sum is divided, without the guard against 0 that is often around it."""
        known, node = known_values.constant_list(denominator), denominator.producer()
        if known and isinstance(self._batch, int) and self._batch > 1 and known[0] % self._batch == 0:
            return self._b.constant(known[0], self._dtype)  # the fixed batch's size, as traced
        if node is not None and node.op_type in ("Add", "Cast", "CastLike", "Clip", "Max"):
            varying = [x for x in item_inputs(node) if x in self._reads_data]
            bounds = [known_values.constant_list(x) for x in node.inputs if x and x not in self._reads_data]
            if len(varying) == 1 and all(bound and 0 <= bound[0] <= 1 for bound in bounds):
                return self._count_in(varying[0])
        is_single = all(size == 1 for size in dims_of(denominator))
        if self._classify(denominator)[0] != Kind.SUM or denominator in self._trainable or not is_single:
            return None
        return self._b.ReduceSum(self._b.cast(denominator, self._dtype), keepdims=0)

    def _label_weights(self, node: ir.Node) -> ir.Value:
        labels, ignored = required_inputs(node, 2)[1], attributes(node).get("ignore_index")
        # A guard reads the net's result, which would have to run.
        if (maker := labels.producer()) is not None and is_guard(maker):
            (labels,) = required_inputs(maker, 1)
        shares = label_shares(self._b, labels, optional_input(node, 2), ignored, self._dtype)
        return self._b.ReduceSum(shares, keepdims=0)

    def _items_averaged(self, node: ir.Node) -> ir.Value:
        """From the sizes of the data if it can be, which saves running the net, or else of its results."""
        b, (x,), axes = self._b, required_inputs(node, 1), _reduced_axes(node)
        dims = fact_of(x).dims
        if dims is None:
            return b.cast(b.Div(b.Size(x), b.Size(node.outputs[0])), self._dtype)
        axes = list(range(len(dims))) if axes is None else axes
        sizes = [self._known_sizes.get(dims[axis], (x, axis)) for axis in axes]
        return b.cast(b.scalar(product([b.size(*place) for place in sizes])), self._dtype)

    @functools.cached_property
    def _known_sizes(self) -> dict[object, tuple[ir.Value, int]]:
        holders = (*self._results, *reversed(self._data))
        return {dim: (x, axis) for x in holders for axis, dim in enumerate(dims_of(x)) if dim}


def label_shares(
    b: Builder, labels: ir.Value, weights: ir.Value | None, ignored: int | None, dtype: ir.DataType
) -> ir.Value:
    """How much each label counts in a cross-entropy's mean."""
    labels = b.cast(labels, ir.DataType.INT64)
    counts = (
        b.Expand(b.constant(True), b.shape(labels)) if ignored is None else b.Not(b.Equal(labels, ignored))
    )
    shares = b.cast(counts, dtype)
    if weights is None:
        return shares
    return b.Mul(shares, b.Gather(b.cast(weights, dtype), b.Where(counts, labels, 0)))


def are_in_proportion(rows: Sequence[Sequence[float]]) -> bool:
    """Whether all parts of a batch have their divisors in the same ratios."""
    totals = [sum(column) for column in zip(*rows, strict=True)]
    first = next((index for index, total in enumerate(totals) if total), 0)
    return all(
        math.isclose(divisor * totals[first], total * row[first], rel_tol=1e-6)
        for row in rows
        for divisor, total in zip(row, totals, strict=True)
    )


def _picks_rows(node: ir.Node, rank: int) -> bool:
    if node.op_type in ("Gather", "Split"):
        return attributes(node).get("axis", 0) in (0, -rank)
    if node.op_type != "Slice":
        return False
    starts, axes, steps = (listed_dims(optional_input(node, index)) or [] for index in (1, 3, 4))
    cuts = itertools.zip_longest(starts, axes or range(len(starts)), steps, fillvalue=1)
    return any(axis in (0, -rank) and (start, step) != (0, 1) for start, axis, step in cuts)


def _reduced_axes(node: ir.Node) -> list[int] | None:
    """None for all of them."""
    axes = attributes(node).get("axes") or listed_dims(optional_input(node, 1))
    if not axes:
        return [] if attributes(node).get("noop_with_empty_axes") else None
    rank = len(dims_of(node.inputs[0]))
    return [axis % rank if rank else axis for axis in axes if isinstance(axis, int)]
