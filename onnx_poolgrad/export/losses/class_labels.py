"""A classifier's own names for its classes, such as 1, 2, 3 or "cat", "dog"."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import DataError, UnsupportedError, some_names
from onnx_poolgrad.export.layers import stored_source
from onnx_poolgrad.format.interface import Interface
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.nodes import attributes, describe, dtype_of, required_inputs

Label = int | str

IGNORED_PLACE = -100

_HANDING_ON = traits.VIEWS | {"Cast"}
_TO_A_CHOICE = {
    *(*_HANDING_ON, *traits.SOFTMAXES),
    *("Add", "ArgMax", "Clip", "Concat", "Div", "Exp", "Normalizer", "Sigmoid", "Sub"),
}
_MAPPERS = ("CategoryMapper", "LabelEncoder")


@dataclass(frozen=True)
class ClassLabels:
    """The graph turns integer labels into places itself. It takes no strings, so the trainer turns those."""

    KEY: ClassVar[str] = "onnx_poolgrad.class_labels"

    name: str
    classes: list[Label]
    ignored: int

    @property
    def are_strings(self) -> bool:
        return isinstance(self.classes[0], str)

    def places(self, b: Builder, labels: ir.Value) -> ir.Value:
        """For integer labels. One that is unknown gets a place past the last, which fails the loss."""
        count = len(self.classes)
        matches = b.cast(b.Equal(b.Unsqueeze(labels, [-1]), self.classes), ir.DataType.INT64)
        from_the_end = b.reduce("ReduceSum", b.Mul(matches, list(range(count, 0, -1))), [-1])
        return b.Where(b.Equal(labels, self.ignored), IGNORED_PLACE, b.Sub(count, from_the_end))

    def encode(self, labels: Array) -> Array:
        if not self.are_strings or labels.dtype.kind not in "OSUT":
            return labels
        places = {label: place for place, label in enumerate(self.classes)}
        given = [x.decode(errors="replace") if isinstance(x, bytes) else x for x in labels.ravel().tolist()]
        for label in given:
            if not isinstance(label, str) or label not in places:
                raise self._misfit(label)
        return np.array([places[label] for label in given], np.int64).reshape(labels.shape)

    def check(self, labels: Array) -> None:
        if not self.are_strings and (wrong := labels[~np.isin(labels, [*self.classes, self.ignored])]).size:
            raise self._misfit(wrong[0].item())

    def _misfit(self, label: object) -> DataError:
        return DataError(
            f"{self.name!r} holds {label!r}; the model's classes are {some_names(self.classes, 20)}"
        )


def find_class_labels(scores: Sequence[ir.Value], count: object) -> list[Label] | None:
    """From the nodes that name the classes of these scores. None if they are just 0, 1, 2 and so on."""
    labels = next((labels for _, labels in _naming_nodes(scores, count)), [])
    return None if labels == list(range(len(labels))) else labels


def renumber_classes(interface: Interface, scores: Sequence[ir.Value], old: int, new: int) -> list[ir.Node]:
    """Fits the nodes that name the classes to a new last layer, and returns them."""
    naming = dict(_naming_nodes(scores, old))
    for node, labels in naming.items() if new != old else ():
        if labels != list(range(old)) or node.op_type in _MAPPERS:
            raise UnsupportedError(
                f"--classes cannot change their number: {describe(node)} names the classes "
                f"{some_names(labels)}"
            )
        if node.op_type == "ZipMap":
            node.attributes["classlabels_int64s"] = ir.AttrInt64s("classlabels_int64s", list(range(new)))
        else:
            (table,) = required_inputs(node, 1)
            numbers = ir.tensor(np.arange(new, dtype=dtype_of(table).numpy()))
            node.replace_input_with(0, interface.add_initializer(interface.unused_name("classes"), numbers))
    return list(naming)


def _naming_nodes(scores: Sequence[ir.Value], count: object) -> Iterator[tuple[ir.Node, list[Label]]]:
    """Those that give each class of these scores a label of its own, with the labels."""
    pending = [(value, False) for value in scores]
    for value, is_chosen in pending:
        for node, index in value.uses():
            for labels in _tables(node, index, is_chosen):
                if len(set(labels)) == len(labels) == (count if isinstance(count, int) else len(labels)):
                    yield node, labels
            following = node.outputs[0], is_chosen or node.op_type == "ArgMax"
            is_passed = node.op_type in (_HANDING_ON if is_chosen else _TO_A_CHOICE)
            if is_passed and (index == 0 or node.op_type != "Reshape") and following not in pending:
                pending.append(following)


def _tables(node: ir.Node, index: int, is_chosen: bool) -> Iterator[list[Label]]:
    """`is_chosen` tells that the node's input `index` holds the best class's place."""
    given = attributes(node)
    if node.op_type == "ZipMap":
        yield list(given.get("classlabels_int64s") or given.get("classlabels_strings") or ())
    elif is_chosen and node.op_type in ("ArrayFeatureExtractor", "Gather") and index == 1:
        (table,) = required_inputs(node, 1)
        tensor = ir.convenience.get_const_tensor(stored_source(table) or table)
        if tensor is not None and (tensor.dtype.is_integer() or tensor.dtype == ir.DataType.STRING):
            yield [x.decode() if isinstance(x, bytes) else x for x in tensor.numpy().ravel().tolist()]
    elif is_chosen and node.op_type in _MAPPERS:
        labels = next(filter(None, map(given.get, ("values_int64s", "values_strings", "cats_strings"))), ())
        named = dict(zip(given.get("keys_int64s") or given.get("cats_int64s") or (), labels, strict=False))
        if sorted(named) == list(range(len(named))):
            yield [named[place] for place in sorted(named)]
