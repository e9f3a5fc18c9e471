"""Gives attention a causal flag and a window, in place of a mask with a cell for each query and key.

Exporters spell such masks in many ways, so each is told by what it computes. Padding must come last.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import PoolGradError
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.graph import known_values
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.decoders import MASK
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.extraction import extract
from onnx_poolgrad.graph.facts import Dim, dims_of
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.nodes import attributes, dtype_of, is_absent, op_key, required_inputs
from onnx_poolgrad.graph.tidying import import_used_domains, tidy
from onnx_poolgrad.graph.walking import all_inputs, upstream
from onnx_poolgrad.probing.runs import Probe

_LONGEST_TRIED = 4200
_HIDING = -1e4
_ENDLESS = 2**31 - 1
"""As the end of a slice."""


def replace_causal_masks(model: ir.Model, tokens: ir.Value) -> None:
    """Takes an inferred model whose attention has been recognised."""
    reaches: dict[ir.Value, int | None] = {}
    for node in [node for node in model.graph if op_key(node) == (DOMAIN, "FusedAttention")]:
        mask = required_inputs(node, 4)[3]
        if is_absent(mask) or attributes(node).keys() & {"causal", "left_window_size", "right_window_size"}:
            continue
        if mask not in reaches:
            reaches[mask] = None
            with contextlib.suppress(PoolGradError):  # The mask stays, which is only slower.
                reaches[mask] = _reach_of(model, mask, *dims_of(tokens)[:2])
        if (reach := reaches[mask]) is None:
            continue
        b = Builder(model.opset_imports[""], "causal")
        node.replace_input_with(3, b.absent(mask))
        model.graph.insert_before(node, b.nodes)
        for name in ("overwrites", "plain_softmax"):
            node.attributes.pop(name, None)
        node.attributes.add(ir.AttrInt64("causal", 1))
        if reach >= 0:
            node.attributes.add(ir.AttrInt64("left_window_size", reach))


def _reach_of(model: ir.Model, mask: ir.Value, batch: Dim, time: Dim) -> int | None:
    """How many earlier keys a query sees: -1 for all, or None if the mask is of another kind."""
    sizes: dict[ir.Value, Array] = {}

    def sources(node: ir.Node) -> list[ir.Value]:
        """Stops at the sizes of activations, so that the net need not run."""
        known = known_values.contents(y := node.outputs[0])
        if (
            known is None
            or not all(isinstance(size, int) or size in (batch, time) for size in known.flat)
            or known.dtype != object
        ):
            return all_inputs(node)
        sizes[y] = known
        return []

    values = upstream([mask], sources)
    fed = [value for value in values if value.is_graph_input()]
    constants = [known for known in map(known_values.constant, values) if known is not None]
    numbers = [abs(x) for known in constants for x in (*known.shape, *known.ravel().tolist())]
    # A window shows only on a text that is longer than it.
    longest = 3 + int(max([8, *(x for x in numbers if x < (_ENDLESS if isinstance(x, int) else -_HIDING))]))
    if any(value.name != MASK for value in fed) or longest > _LONGEST_TRIED:
        return None
    part = extract(model, [name_of(mask)], list(map(name_of, sizes)))
    tidy(part)
    import_used_domains(part)
    probe = Probe(part, is_literal=True)

    def rows(*lengths: int) -> Iterator[Array]:
        given: Mapping[Dim, int] = {batch: len(lengths), time: max(lengths)}
        feeds = {
            name_of(x): (np.arange(max(lengths)) < np.c_[list(lengths)]).astype(dtype_of(x).numpy())
            for x in fed
        }
        for value, known in sizes.items():
            feeds[name_of(value)] = np.reshape([given.get(size, size) for size in known.flat], known.shape)
        (cells,) = probe.run(feeds).values()
        cells = np.broadcast_to(cells, (len(lengths), cells.shape[1], max(lengths), max(lengths)))
        return (cells[row, :, :length] for row, length in enumerate(lengths))

    samples = [*rows(longest), *rows(7, 4, 1), *rows(2)]
    reach = int((samples[0][0, -1] == 0).sum()) - 1
    for cells in samples:
        _, queries, keys = cells.shape
        seen = np.tri(queries, keys, 0, np.bool_) & ~np.tri(queries, keys, -reach - 1, np.bool_)
        if reach < 0 or not np.where(seen, cells == 0, cells <= _HIDING).all():
            return None
    return -1 if reach == longest - 1 else reach
