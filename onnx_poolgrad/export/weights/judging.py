"""Tells whether a stored tensor is learnt: by PyTorch's notes first, then by its contents, name and uses."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.autodiff import Role
from onnx_poolgrad.export import storage
from onnx_poolgrad.export.layers import code_book, layers_of
from onnx_poolgrad.export.weights import contents
from onnx_poolgrad.export.weights.marks import Marks, requires_gradient
from onnx_poolgrad.export.weights.names import Naming, has_pytorch_names, naming_of
from onnx_poolgrad.export.weights.places import (
    CONVOLUTIONS,
    NORMS,
    Place,
    Places,
    Use,
    is_per_channel,
    producer,
    readers,
)
from onnx_poolgrad.export.weights.sharing import SPLIT_FROM
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.facts import is_float, static_shape
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.matching import made_by
from onnx_poolgrad.graph.nodes import optional_input
from onnx_poolgrad.graph.walking import uses_past


class Reason(enum.Enum):
    """Why a tensor is not trained, in the order in which users may want to overrule it."""

    CHOSEN = "left out by the options"
    UNREACHED = "no gradient reaches them"
    DOUBTFUL = "nothing shows that they are learnt"
    FORMULA = "fixed filters, tables or masks"
    NAMED = "named as constants"
    SCALING = "they scale the input"
    MARKED = "buffers, constants or frozen in PyTorch"
    STATISTIC = "statistics"
    LITERAL = "constants of the code"
    SETTING = "settings of operators"


_EXPONENT_STEPS = ("Abs", "Add", "Cast", "Clip", "Div", "Exp", "Mul", "Reciprocal", "Reshape", "Softplus")
_ANGLE_STEPS = traits.ARITHMETIC | {"Concat", "Einsum", "Expand", "MatMul"}
# Of a hard swish, a GELU and pixels.
_KNOWN_FACTORS = (6, math.sqrt(2), math.sqrt(2 / math.pi), 0.044715, 1.702, 127.5, 255)
_LARGEST_EPSILON = 1e-3
_LARGEST_TYPED_FILTER = 1024
_IN_A_LAYER = {Place.FILTER, Place.TABLE, Place.BIAS, Place.SCALE}


def judge(model: ir.Model, roles: Mapping[ir.Value, Role]) -> dict[ir.Value, Reason | None]:
    """For each initializer that has a role, why it is no weight, or None if it is one."""
    return _Judge(model, roles).verdicts()


class _Judge:
    def __init__(self, model: ir.Model, roles: Mapping[ir.Value, Role]) -> None:
        self._graph, self._roles = model.graph, roles
        self._places, self._marks = Places(model.graph), Marks(model.graph)
        self._is_pytorch = has_pytorch_names(model)
        self._stored = [
            v for v in model.graph.initializers.values() if v in roles and v.const_value is not None
        ]
        operands = [value for value in self._stored if Role.OPERAND in roles[value]]
        # Some converters write even the weights as Constant nodes.
        self._has_only_literals = all(storage.was_literal(v.meta.get(SPLIT_FROM, v)) for v in operands)
        self._uses = functools.cache(self._places.uses)

    def verdicts(self) -> dict[ir.Value, Reason | None]:
        verdicts = {value: self._alone(value) for value in self._stored}
        decoded = (x.floats for x in layers_of(self._graph) if x.end is None and not is_float(x.weight))
        verdicts |= {x: Reason.SETTING for weight in decoded for x in code_book(weight) if x in verdicts}
        weights = [value for value, reason in verdicts.items() if reason is None]
        filters = [v for v in weights if any(u.place in (Place.FILTER, Place.TABLE) for u in self._uses(v))]
        features = self._places.computed_from(filters)
        for value in weights:
            if self._marks.is_parameter(value) and name_of(value) in self._marks.parameters_of(value):
                continue
            if filters and self._scales_the_input(value, features):
                verdicts[value] = Reason.SCALING
            elif self._is_idle_bias(value, verdicts):
                verdicts[value] = Reason.FORMULA
        return verdicts

    def _naming(self, value: ir.Value) -> Naming:
        if SPLIT_FROM in value.meta:
            return Naming.MADE_UP
        naming = naming_of(name_of(value), self._is_pytorch)
        if self._marks.are_present and naming is not Naming.LITERAL:
            return Naming.MADE_UP if self._marks.is_parameter(value) is None else Naming.PARAMETER
        return Naming.MADE_UP if naming is Naming.LITERAL and self._has_only_literals else naming

    def _alone(self, value: ir.Value) -> Reason | None:
        """The verdict that needs no other tensor's."""
        uses, naming, is_marked = self._uses(value), self._naming(value), self._marks.is_parameter(value)
        if requires_gradient(value) is False:
            return Reason.MARKED
        if Role.OPERAND not in self._roles[value]:
            if any("BatchNorm" in use.node.op_type for use in uses):
                return Reason.STATISTIC
            return None if is_marked or self._is_learnt_exponent(value, naming) else Reason.SETTING
        if _is_quantization_scale(uses):
            return Reason.SETTING
        if is_marked is False:
            return Reason.MARKED
        if _size(value) == 0:
            return Reason.LITERAL
        if requires_gradient(value):
            return None
        if naming is Naming.LITERAL:
            return Reason.LITERAL
        array = contents.sample(value)
        if _is_formula(array, uses) and not any(self._has_own_bias(use) for use in uses):
            return Reason.FORMULA if array.size > 1 else Reason.LITERAL
        if is_marked:
            return None
        # A mean is never a filter, but a layer may be called after what it predicts.
        if naming is Naming.STATISTIC and any(use.place is Place.FILTER for use in uses) and array.ndim > 1:
            naming = Naming.PLAIN
        if naming is Naming.STATISTIC or self._is_statistic(value, naming):
            return Reason.STATISTIC
        if naming is Naming.CONSTANT:
            return Reason.NAMED
        if storage.was_literal(value) and not self._has_only_literals:
            return self._stray_literal(array, naming, uses)
        if naming is Naming.PARAMETER:
            return None
        return self._by_contents(value, array, naming, uses)

    def _stray_literal(self, array: Array, naming: Naming, uses: Sequence[Use]) -> Reason | None:
        """A Constant node in a file that keeps its weights as initializers."""
        if not array.shape or not any(use.place in _IN_A_LAYER for use in uses):
            return Reason.LITERAL
        if naming is Naming.PARAMETER:
            return None
        if self._gives_angles(uses):
            return Reason.FORMULA
        is_in_code = self._is_pytorch and not any(use.layer is use.node for use in uses)
        return Reason.LITERAL if is_in_code or contents.is_typed(array) else None

    def _by_contents(
        self, value: ir.Value, array: Array, naming: Naming, uses: Sequence[Use]
    ) -> Reason | None:
        places = {use.place for use in uses}
        if array.size == 1:
            return self._single_number(value, array, naming, uses)
        if self._is_frozen_norm(value, naming):
            return Reason.STATISTIC
        if self._gives_angles(uses):
            return Reason.FORMULA
        if any(self._has_named_bias(use) for use in uses):
            return None
        if contents.is_uniform(array):
            is_learnt = self._is_new_parameter(value, array, naming)
        elif Place.FILTER in places and (naming is Naming.MADE_UP or self._is_pytorch):
            # A dense layer may start as the identity.
            is_sparse = naming is Naming.MADE_UP and int(np.count_nonzero(array)) <= len(array)
            is_learnt = is_sparse or array.size > _LARGEST_TYPED_FILTER or not contents.is_typed(array)
        elif places & _IN_A_LAYER or naming is Naming.LIKELY:
            is_learnt = True
        else:
            # A net written by hand may have a few small weights that were typed in.
            is_by_hand = not self._is_pytorch and naming is Naming.PLAIN
            may_be_typed = is_by_hand and array.size < 8 and np.abs(array).max() < 8
            is_learnt = not contents.is_orderly(array) and (may_be_typed or not contents.is_typed(array))
        return None if is_learnt else Reason.DOUBTFUL

    def _has_named_bias(self, use: Use) -> bool:
        """Exporters lose the name of a layer's weight, but keep that of its bias."""
        bias = self._places.bias_of(use.node) if use.place is Place.FILTER else None
        return bias is not None and self._naming(bias) is Naming.PARAMETER

    def _has_own_bias(self, use: Use) -> bool:
        """A fixed filter has none, or zeros. A layer that only starts as one, such as bilinear, may."""
        bias = optional_input(use.node, 2) if use.node.op_type in CONVOLUTIONS and use.index == 1 else None
        if bias is None or bias.const_value is None or self._naming(bias) is not Naming.PARAMETER:
            return False
        return not contents.is_typed(contents.sample(bias))

    def _is_new_parameter(self, value: ir.Value, array: Array, naming: Naming) -> bool:
        """Of a tensor that holds one number throughout."""
        uses, number = self._uses(value), float(array.flat[0])
        if naming is Naming.LIKELY or (naming is Naming.PLAIN and self._is_pytorch):
            return naming is Naming.LIKELY or not _may_be_stride(number)
        if any(_is_constant_start(array, use) for use in uses):
            return True
        origin = naming_of(name_of(value.meta.get(SPLIT_FROM, value)), self._is_pytorch)
        # A norm without a scale is written with ones. In a trained net, real scales have moved from there.
        is_in_norms = all(use.node.op_type in NORMS for use in uses)
        if is_in_norms and origin in (Naming.LITERAL, Naming.MADE_UP) and self._has_trained_norms:
            return False
        if naming is Naming.PLAIN and any(self._is_written_as_new(array, use) for use in uses):
            return True
        return any(self._starts_as(number, use, is_per_channel(value)) for use in uses)

    def _is_written_as_new(self, array: Array, use: Use) -> bool:
        """In a net written by hand, a tensor that does nothing or repeats one sum is an untrained weight."""
        node = use.node
        if node.op_type == "InstanceNormalization":  # After a Reshape, it is a GroupNorm's first half.
            return not made_by(use.other, "Reshape")
        if use.place is Place.FILTER:
            has_copies = array.ndim > 1 and min(array.shape[:2]) > 1
            return has_copies or self._places.bias_of(node) is not None
        return use.place is Place.TABLE or (node.op_type in ("Add", "Sub") and not array.any())

    @functools.cached_property
    def _has_trained_norms(self) -> bool:
        scales = (v for v in self._stored if any(use.place is Place.SCALE for use in self._uses(v)))
        return not all(contents.is_uniform(contents.sample(value)) for value in scales)

    def _starts_as(self, number: float, use: Use, is_vector: bool) -> bool:
        op_type = use.node.op_type
        # PyTorch writes GroupNorm as an InstanceNormalization by ones and zeros, which are its default too.
        if op_type == "InstanceNormalization":
            return False
        if use.place in (Place.FILTER, Place.TABLE):
            return number == 0
        if use.place is not Place.OTHER:
            return use.place is not Place.SETTING
        if op_type == "Concat":  # A class token, if a table of positions is added next.
            added = (node.inputs[1 - at] for node, at in readers(use.node) if node.op_type == "Add")
            return not all(map(self._is_data, added))
        # A LayerScale. A constant would be stored as a scalar.
        return op_type == "Mul" and 0 <= number <= 1 and number != 0.5 and is_vector

    def _single_number(
        self, value: ir.Value, array: Array, naming: Naming, uses: Sequence[Use]
    ) -> Reason | None:
        number = float(array.flat[0])
        if array.shape and any(_takes_one_number(use) for use in uses):
            return None
        if any(self._is_part_of_a_function(number, use) for use in uses):
            return Reason.LITERAL
        if self._is_pytorch and naming is not Naming.MADE_UP:
            return Reason.DOUBTFUL if naming is Naming.PLAIN and _may_be_stride(number) else None
        if array.shape and naming is Naming.LIKELY:
            return None
        if array.shape and naming is Naming.PLAIN and abs(number) < 8:
            return Reason.LITERAL if number == 0.5 and self._has_gelu() else None
        # PyTorch's older exporter gives such a name to what it computed from parameters or buffers.
        may_be_folded = name_of(value).startswith("onnx::") or (array.shape and "/" not in name_of(value))
        if contents.is_well_known(number) or array.dtype.itemsize < 4:
            return Reason.LITERAL if naming is Naming.MADE_UP else Reason.DOUBTFUL
        return None if may_be_folded else Reason.DOUBTFUL

    def _has_gelu(self) -> bool:
        curves = (node for node in self._graph.all_nodes() if node.op_type in ("Erf", "Tanh"))
        return any(reader.op_type == "Add" for node in curves for reader in node.outputs[0].consumers())

    def _is_part_of_a_function(self, number: float, use: Use) -> bool:
        if use.node.op_type in ("Div", "Mul"):
            return any(math.isclose(number, x, rel_tol=1e-4) for f in _KNOWN_FACTORS for x in (f, 1 / f))
        if use.node.op_type != "Add":
            return False
        after = {node.op_type for node, _ in readers(use.node)}
        return (
            (number == 3 and not after.isdisjoint(("Clip", "Relu", "Max", "Min")))
            or (number == 1 and producer(use.other, "Erf", "Tanh") is not None)
            or (0 < number <= _LARGEST_EPSILON and not after.isdisjoint(("Div", "Log", "Pow", "Sqrt")))
        )

    def _is_learnt_exponent(self, value: ir.Value, naming: Naming) -> bool:
        """Such as that of a generalised mean."""
        is_named = naming in (Naming.PLAIN, Naming.LIKELY, Naming.PARAMETER)
        if not self._is_pytorch or self._marks.are_present or not is_named or storage.was_literal(value):
            return False
        ends = uses_past(value.uses(), lambda node, _: node.op_type in _EXPONENT_STEPS)
        return any(node.op_type == "Pow" and index == 1 for node, index in ends)

    def _is_statistic(self, value: ir.Value, naming: Naming) -> bool:
        """Whether it is the mean, deviation or variance of a normalisation that is spelt out."""
        name, uses = name_of(value), self._uses(value)
        if naming is Naming.PARAMETER:
            module, _, attribute = name.rpartition(".")
            stored = self._graph.initializers
            if attribute == "weight_v":
                return f"{module}.weight_u" in stored
            # The weight and bias of PyTorch's frozen BatchNorms are buffers too.
            is_folded_in = all(
                use.node.op_type in ("Mul", "Sub") and not self._is_data(use.other) for use in uses
            )
            return self._is_pytorch and is_folded_in and f"{module}.running_var" in stored
        return any(self._standardizes(use) for use in uses)

    def _standardizes(self, use: Use) -> bool:
        node = use.node
        if node.op_type == "Add" and not self._is_data(node.outputs[0]):
            return any(reader.op_type == "Sqrt" for reader, _ in readers(node))
        if node.op_type == "Sub" and use.index == 1 and self._is_data(use.other):
            divisors = [
                reader.inputs[1] for reader, at in readers(node) if reader.op_type == "Div" and not at
            ]
            return any(not self._is_data(x) and _size(x) == _size(node.inputs[1]) for x in divisors)
        if node.op_type == "Div" and use.index == 1 and (before := producer(use.other, "Sub")):
            return not self._is_data(mean := before.inputs[1]) and _size(mean) == _size(node.inputs[1])
        return False

    def _is_frozen_norm(self, value: ir.Value, naming: Naming) -> bool:
        """PyTorch folds a frozen BatchNorm into a factor and a shift, which follow no norm."""
        if not self._is_pytorch or naming is not Naming.MADE_UP:
            return False
        for use in self._uses(value):
            if use.place is not Place.OTHER or use.node.op_type not in ("Add", "Mul"):
                continue
            if use.node.op_type == "Mul":
                partners = [node for node in use.node.outputs[0].consumers() if node.op_type == "Add"]
            else:
                partners = [maker] if (maker := made_by(use.other, "Mul")) else []
            for other in (x for node in partners for x in node.inputs if x and x.is_initializer()):
                is_pair = other.shape == value.shape and len(value.shape or ()) > 1
                if is_pair and self._naming(other) is Naming.MADE_UP and is_per_channel(value):
                    return True
        return False

    def _gives_angles(self, uses: Sequence[Use]) -> bool:
        """Frequencies, whose multiples go to both a Sin and a Cos."""
        if any(use.place is Place.FILTER and self._places.bias_of(use.node) for use in uses):
            return False
        found, nodes = set(), [use.node for use in uses]
        for _ in range(4):
            found |= {node.op_type for node in nodes}
            steps = [node for node in nodes if node.op_type in _ANGLE_STEPS]
            nodes = list({reader for node in steps for reader, _ in readers(node)})
        return {"Cos", "Sin"} <= found

    def _scales_the_input(self, value: ir.Value, features: set[ir.Value]) -> bool:
        """Whether it is a number for each channel that is applied before any learnt layer."""
        naming = self._naming(value)
        if naming is Naming.PARAMETER or not is_per_channel(value):
            return False
        for use in self._uses(value):
            is_early = self._is_data(use.other) and use.other not in features
            if use.place is not Place.OTHER or use.node.op_type not in traits.ARITHMETIC or not is_early:
                return False
            before = producer(use.other, "Sub")
            is_centred = before is not None and not self._is_data(before.inputs[1])
            array = contents.sample(value)
            is_typed = not contents.is_uniform(array) and contents.is_typed(array)
            is_mere_factor = use.node.op_type in ("Add", "Mul") and not is_centred and not is_typed
            if is_mere_factor and naming is not Naming.MADE_UP:
                return False
        return True

    def _is_idle_bias(self, value: ir.Value, verdicts: Mapping[ir.Value, Reason | None]) -> bool:
        """Converters give even a fixed filter a bias of zeros."""
        layers = [use.layer if use.place is Place.BIAS else None for use in self._uses(value)]
        filters = [self._places.weight_of(layer) for layer in layers]
        is_fixed = all(weight is not None and verdicts.get(weight) is Reason.FORMULA for weight in filters)
        return bool(filters) and is_fixed and not contents.sample(value).any()

    def _is_data(self, value: ir.Value | None) -> bool:
        return value in self._places.data


def _is_formula(array: Array, uses: Sequence[Use]) -> bool:
    """Contents that outweigh a name, since a layer with `requires_grad=False` is named as any other."""
    for use in uses:
        if use.place is Place.FILTER:
            if producer(use.other, "Softmax") and contents.is_ramp(array):
                return True
            is_convolution = use.node.op_type in CONVOLUTIONS
            return contents.is_fixed_filter(array, is_convolution) or (
                array.ndim == 2 and contents.is_mask(array)
            )
    return contents.is_mask(array) or contents.is_wave_table(array)


def _may_be_stride(number: float) -> bool:
    return number in (8, 16, 32, 64, 128)


def _is_constant_start(array: Array, use: Use) -> bool:
    """Of a filter that holds one number throughout. A fixed one would take a sum or a mean."""
    if use.place is not Place.FILTER:
        return False
    if use.node.op_type in traits.RECURRENT:
        return True
    is_sum = any(math.isclose(float(array.flat[0]) * n, 1, rel_tol=1e-3) for n in (1, *array.shape))
    return array.ndim == 2 and min(array.shape) > 1 and not is_sum


def _takes_one_number(use: Use) -> bool:
    """Whether the place is that of a PRelu's slope, or in a layer with one output."""
    if use.layer is use.node and use.node.op_type not in ("Add", "Mul"):
        return use.node.op_type != "InstanceNormalization"
    dims = None if use.layer is None else use.layer.outputs[0].shape
    if use.layer is None or use.place is not Place.BIAS or not dims:
        return False
    return bool(dims[1 if use.layer.op_type in CONVOLUTIONS else -1] == 1)


def _is_quantization_scale(uses: Sequence[Use]) -> bool:
    """Dynamic quantisation multiplies a weight's scales by that of the input."""
    return any(use.node.op_type == "Mul" and producer(use.other, "DynamicQuantizeLinear") for use in uses)


def _size(value: ir.Value | None) -> int | None:
    return None if (shape := static_shape(value)) is None else math.prod(shape)
