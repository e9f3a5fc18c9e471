"""Makes one tensor of each parameter, where a converter stored several as one, or one as several."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Hashable, Sequence

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.export import storage
from onnx_poolgrad.export.weights.aliases import ATTRIBUTES, add_names
from onnx_poolgrad.export.weights.contents import is_uniform, is_well_known, sample
from onnx_poolgrad.export.weights.marks import Marks, note_source, requires_gradient
from onnx_poolgrad.export.weights.names import Modules, Naming, has_pytorch_names, naming_of
from onnx_poolgrad.export.weights.places import Place, Places, Use
from onnx_poolgrad.format.interface import Interface, name_of
from onnx_poolgrad.graph.builder import WeightKeepingBuilder
from onnx_poolgrad.graph.facts import Fact
from onnx_poolgrad.graph.nodes import attributes, dtype_of, tensor_of
from onnx_poolgrad.graph.shape_inference import declare

SPLIT_FROM = "onnx_poolgrad.split_from"
"""The key in a copy's `meta` for the tensor that it was copied from. A copy's own name tells nothing."""

_Reading = tuple[ir.Node, int]
_SMALLEST_TIED = 4


def restore_parameters(model: ir.Model) -> None:
    """Takes a sorted, inferred model whose constants are initializers, and leaves it so."""
    if model.producer_name == storage.KEEP_AS_STORED:
        return
    sharing = _Sharing(model)
    for value in _floats(model.graph):
        if len(value.uses()) > 1:
            sharing.split(value)
    sharing.tie_copies()
    for value in _floats(model.graph):
        sharing.merge_samples(value)


def _floats(graph: ir.Graph) -> list[ir.Value]:
    return [
        value
        for value in graph.initializers.values()
        if value.const_value is not None and value.const_value.dtype.is_floating_point()
        if not value.is_graph_output() and not value.is_graph_input() and requires_gradient(value) is None
    ]


class _Sharing:
    def __init__(self, model: ir.Model) -> None:
        self._graph, self._interface = model.graph, Interface(model)
        self._places, self._modules, self._marks = Places(model.graph), Modules(model), Marks(model.graph)
        self._is_pytorch = has_pytorch_names(model)
        self._is_converted = bool(model.producer_name) or self._is_pytorch
        # Where the older exporter's Identity nodes have survived, nothing else has merged tensors.
        self._is_unmerged = any(map(storage.was_merged, model.graph.initializers.values()))

    def split(self, value: ir.Value) -> None:
        """Gives each layer its own copy of a tensor into which the exporter merged equal ones."""
        readings = [(node, index) for node, index in value.uses() if self._places.uses_through(node, index)]
        sources = {reading: self._marks.source_at(*reading) for reading in readings}
        is_constant = self._marks.are_present and not self._marks.is_parameter(value)
        if is_constant and not value.shape and not any(sources.values()):
            return
        by_layer = not self._is_unmerged and is_uniform(sample(value)) and self._may_be_parameter(value)
        if self._marks.are_present and not any(self._is_other(value, s) for s in sources.values()):
            # Only folded tensors lose their names, and so may be merged unseen.
            by_layer = by_layer and name_of(value) not in self._marks.parameters_of(value)
        groups: dict[Hashable, list[_Reading]] = collections.defaultdict(list)
        for reading, source in sources.items():
            groups[source if source is not None or not by_layer else self._layer_at(reading)].append(reading)
        if len(groups) < 2:
            return
        kept = max(groups, key=lambda key: self._claim_to_name(value, key, groups[key][0]))
        if isinstance(kept, str) and self._is_other(value, kept):
            note_source(value, kept)
        for key, group in groups.items():
            if key == kept or key is None:
                continue
            name = self._name_for(value, key, group[0])
            copy = self._interface.add_initializer(name, storage.lazy_copy(tensor_of(value)))
            copy.meta[SPLIT_FROM] = value
            if isinstance(key, str):
                note_source(copy, key)
            for node, index in group:
                node.replace_input_with(index, copy)

    def _is_other(self, value: ir.Value, source: str | None) -> bool:
        return source is not None and source not in (name_of(value), *self._marks.parameters_of(value))

    def _may_be_parameter(self, value: ir.Value) -> bool:
        """Of a tensor that holds one number throughout."""
        array = sample(value)
        if array.size != 1 or (array.shape and any(use.layer for use in self._places.uses(value))):
            return True
        # A learnt scalar that starts as a round number may have been merged with a GELU's 1.
        is_named = self._naming(value) in (Naming.PLAIN, Naming.LIKELY, Naming.PARAMETER)
        return is_named and self._has_merged_constants and is_well_known(float(array.flat[0]))

    @functools.cached_property
    def _has_merged_constants(self) -> bool:
        """PyTorch's older exporter keeps its constants apart, as nodes, until a simplifier stores them."""
        if not self._is_pytorch:
            return self._is_converted
        stored = (value for value in self._graph.initializers.values() if not storage.was_literal(value))
        return any(self._naming(value) is Naming.LITERAL for value in stored)

    def _naming(self, value: ir.Value) -> Naming:
        return naming_of(name_of(value), self._is_pytorch)

    def _layer_at(self, reading: _Reading) -> Hashable:
        """The same for two readings only if they may be of one parameter."""
        use = self._places.uses_through(*reading)[0]
        module = self._modules.of(use.node) if self._is_converted else ""
        if use.place is Place.OTHER or (use.place is Place.SETTING and "BatchNorm" not in use.node.op_type):
            return use.place, module
        weight = self._places.weight_of(use.layer) if use.place is Place.BIAS else None
        if weight is not None and not is_uniform(sample(weight)):
            return use.place, self._tie_key(weight), module * self._is_pytorch
        if weight is not None and not self._is_converted:
            return use.place, weight
        if not self._is_converted and use.place is Place.FILTER:
            return use.place, ""
        slot = use.index if use.layer is use.node or use.place is Place.SETTING else None
        # Other converters' node names have no module in them, or one for many layers.
        return use.place, slot, module if module and self._is_pytorch else use.node

    def _claim_to_name(self, value: ir.Value, key: Hashable, reading: _Reading) -> tuple[bool, ...]:
        use, name = self._places.uses_through(*reading)[0], name_of(value).strip("/").replace("/", ".")
        module = self._modules.of(use.node)
        is_setting = self._naming(value) is Naming.STATISTIC
        return (
            isinstance(key, str) and not self._is_other(value, key),
            not isinstance(key, str),
            (use.place is Place.SETTING) == is_setting,
            bool(module) and name.startswith(f"{module}."),
        )

    def _name_for(self, value: ir.Value, key: Hashable, reading: _Reading) -> str:
        """The parameter's own if that can be told, and if the tensor has its layout."""
        use = self._places.uses_through(*reading)[0]
        module, attribute = self._modules.of(use.node), ATTRIBUTES.get(use.place)
        name = f"{module}.{attribute}" if module and attribute and self._is_pytorch else ""
        if isinstance(key, str):
            name = key
        is_folded = self._naming(value) is Naming.MADE_UP
        is_free = name and not is_folded and name not in self._graph.initializers
        return name if is_free else self._interface.unused_name(name_of(value))

    def tie_copies(self) -> None:
        """Has the readers of a weight's second copy read the first."""
        alike: dict[Hashable, list[ir.Value]] = collections.defaultdict(list)
        by_size = collections.defaultdict(list)
        for value in _floats(self._graph):
            if SPLIT_FROM not in value.meta and not storage.was_literal(value):
                by_size[value.dtype, *sorted(tensor_of(value).shape.numpy())].append(value)
        for value in (value for same in by_size.values() if len(same) > 1 for value in same):
            alike[self._tie_key(value)].append(value)
        groups = [sorted(group, key=self._is_unnamed) for group in alike.values() if len(group) > 1]
        has_clones = any(not self._is_unnamed(g[1]) and not is_uniform(sample(g[0])) for g in groups)
        # All are judged first, since a bias tells of its layer's weight.
        ties = [tie for group in groups for tie in self._ties(group, has_clones)]
        for first, copy, is_transposed in ties:
            b = WeightKeepingBuilder(self._interface.opset, name_of(copy))
            copy.replace_all_uses_with(b.transpose(first, [1, 0]) if is_transposed else first)
            self._graph.insert_before(self._graph[0], b.nodes)
            add_names(first, [name_of(copy), *self._marks.parameters_of(copy)])
            del self._graph.initializers[name_of(copy)]

    def merge_samples(self, value: ir.Value) -> None:
        """Folding has stored a class token once for each sample of a fixed batch. Puts the Expand back."""
        tensor, readers = tensor_of(value), value.consumers()
        dims = list(tensor.shape.numpy())
        if len(dims) < 3 or dims[0] < 2 or [node.op_type for node in readers] != ["Concat"]:
            return
        is_joined = readers[0].outputs[0] in self._places.data and attributes(readers[0])["axis"] % len(dims)
        is_folded = self._is_unnamed(value) and not storage.was_literal(value)
        if not is_joined or not is_folded or (tensor.numpy() != tensor.numpy()[:1]).any():
            return
        uses = list(value.uses())
        value.const_value = ir.tensor(tensor.numpy()[:1].copy(), name=value.name)
        value.shape = ir.Shape([1, *dims[1:]])
        declare(value, Fact(value.dtype, [1, *dims[1:]]))
        b = WeightKeepingBuilder(self._interface.opset, name_of(value))
        whole = b.Expand(value, dims)
        for node, index in uses:
            node.replace_input_with(index, whole)
        self._graph.insert_before(self._graph[0], b.nodes)

    def _tie_key(self, value: ir.Value) -> Hashable:
        """Equal for equal tensors, and for a matrix and its transpose."""
        array = sample(value)
        items = array.diagonal() if array.ndim == 2 else array.reshape(-1)
        return dtype_of(value), *sorted(tensor_of(value).shape.numpy()), items[:64].tobytes()

    def _is_unnamed(self, value: ir.Value) -> bool:
        return self._naming(value) is Naming.MADE_UP or "/" in name_of(value)

    def _ties(self, group: Sequence[ir.Value], has_clones: bool) -> list[tuple[ir.Value, ir.Value, bool]]:
        ties, firsts = [], [(group[0], self._places.uses(group[0]))]
        is_flat = is_uniform(sample(group[0]))
        for copy in group[1:]:
            uses = self._places.uses(copy)
            if not uses or self._naming(copy) is Naming.LITERAL or (is_flat and not self._is_unnamed(copy)):
                continue
            for first, others in firsts:
                if not others or (is_flat and not self._is_later_call(others[0], uses[0])):
                    continue
                is_transposed = _layout(first, copy)
                if is_transposed is not None and (
                    is_flat or self._are_one((first, copy), (others[0], uses[0]), is_transposed, has_clones)
                ):
                    ties.append((first, copy, is_transposed))
                    break
            else:
                firsts.append((copy, uses))
        return ties

    def _is_later_call(self, one: Use, other: Use) -> bool:
        """Whether the two are the same step of one module, which runs twice."""
        modules = self._modules
        steps = {((use.node.name or "").rpartition("/")[2], use.index) for use in (one, other)}
        is_same = modules.of(one.node) == modules.of(other.node) and len(steps) == 1
        return is_same and modules.call_of(one.node) != modules.call_of(other.node)

    def _are_one(
        self, pair: Sequence[ir.Value], uses: Sequence[Use], is_transposed: bool, has_clones: bool
    ) -> bool:
        """Of two equal tensors. The layers of a new net may be equal too, if they are deep copies of one."""
        one, other = (set(self._marks.parameters_of(value)) for value in pair)
        if one and other:
            return one == other
        if self._is_later_call(*uses):
            return True
        if len(np.unique(sample(pair[0]))) <= 2:  # Layers that start as the identity are equal by chance.
            return False
        places = {use.place for use in uses}
        if not places <= {Place.FILTER, Place.TABLE} or tensor_of(pair[0]).size < _SMALLEST_TIED:
            return False
        if is_transposed or Place.TABLE in places:
            return len(places) == 2 or is_transposed or self._is_unnamed(pair[1]) or not has_clones
        if not self._is_unnamed(pair[1]):
            return False
        first, second = (self._places.bias_of(use.node) for use in uses)
        if first is not None and second is not None:
            return first is second or _layout(first, second) is None
        paths = [self._modules.of(use.node) for use in uses]
        are_siblings = paths[0] != paths[1] and len({re.sub(r"\d+", "", path) for path in paths}) == 1
        return not has_clones and not are_siblings


def _layout(first: ir.Value, copy: ir.Value) -> bool | None:
    """Whether the copy is the first transposed; None if it is no copy."""
    one, other = tensor_of(first).numpy(), tensor_of(copy).numpy()
    if np.array_equal(one, other):
        return False
    return True if one.ndim == 2 and np.array_equal(one.T, other) else None
