"""Tells a model's weights from its constants, and picks those to train."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from onnx_poolgrad.autodiff import Role, find_roles
from onnx_poolgrad.autodiff.reach import is_differentiable
from onnx_poolgrad.errors import UsageError, some_names, warn
from onnx_poolgrad.graph import known_values
from onnx_poolgrad.graph.pytorch_calls import FROZEN_KEY, SIGNATURE_KEY
from onnx_poolgrad.training.interface import name_of
from onnx_poolgrad.training.patterns import matches_any, matching

_LAYERS = ("BatchNormalization", "BatchNormInternal", "Conv", "ConvTranspose", "Gemm")
_EXPONENT_STEPS = ("Abs", "Add", "Cast", "Clip", "Div", "Exp", "Mul", "Reciprocal", "Reshape", "Softplus")

# What PyTorch's dynamo exporter notes of where its tensors came from.
_SOURCE = re.compile(r": (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^']*)'")
_FOLDED_FROM = ".folded_from"
_REWRITTEN_BY = "pkg.onnxscript.rewriter.rule_name"
# What the older exporter calls a constant. Simplifiers keep the name when they make it an initializer.
_TRACED_CONSTANT = re.compile(r".*/Constant(_\d+)?_output_0")
_STATISTIC = re.compile(r".*\.running_(mean|var)")
_MODULE_PATH = re.compile(r"\w+(\.\w+)*")


def find_weights(
    model: ir.Model, roles: Mapping[ir.Value, Role], literals: Collection[ir.Value]
) -> list[ir.Value]:
    """The tensors that are trained by default. `literals` are those that were Constant nodes."""
    weights = _weights(model, roles, literals)
    if _kinds(model.graph):
        _warn_if_merged(weights)
    return weights


def _weights(
    model: ir.Model, roles: Mapping[ir.Value, Role], literals: Collection[ir.Value]
) -> list[ir.Value]:
    stored = [value for value in model.graph.initializers.values() if value in roles]
    operands = [value for value in stored if Role.OPERAND in roles[value]]
    kinds, is_from_dynamo = _kinds(model.graph), SIGNATURE_KEY in model.graph.metadata_props
    # PyTorch's older exporter writes its constants as nodes, so even a scalar initializer is a parameter.
    stores_no_constants = model.producer_name == "pytorch" and not is_from_dynamo
    has_only_literals = all(value in literals for value in operands)

    def is_weight(value: ir.Value) -> bool:
        if _is_quantization_scale(value):
            return False
        if is_from_dynamo:
            # The exporter's rewrites make new weights and biases, and say nothing of them.
            known = _is_parameter(value, kinds)
            is_derived = "PARAMETER" in kinds.values() and value not in literals and _is_layer_weight(value)
            return is_derived if known is None else known
        if value in literals and has_only_literals:
            return bool(value.shape)
        # A frozen BatchNorm may be written as arithmetic, where only their names give its statistics away.
        if _TRACED_CONSTANT.fullmatch(name_of(value)) or _STATISTIC.fullmatch(name_of(value)):
            return False
        if value in literals:
            return _is_layer_weight(value)
        return stores_no_constants or bool(value.shape)

    def is_learnt_setting(value: ir.Value) -> bool:
        """Such as the exponent of a generalised mean."""
        if is_from_dynamo:
            return bool(_is_parameter(value, kinds))
        is_named = stores_no_constants and _MODULE_PATH.fullmatch(name_of(value))
        return bool(is_named) and value not in literals and _reaches_an_exponent(value)

    return [v for v in stored if (is_weight(v) if Role.OPERAND in roles[v] else is_learnt_setting(v))]


def warn_of_unreached(
    model: ir.Model,
    predictions: Sequence[ir.Value],
    literals: Collection[ir.Value],
    train: Sequence[str],
    freeze: Sequence[str],
) -> None:
    """Tells of the weights that bear on the loss, but only through a step that passes no gradient."""
    bearing = find_roles(model, predictions, through_flat_steps=True)
    stored = {x: role for x, role in bearing.items() if x.is_initializer() and is_differentiable(x)}
    reached = find_roles(model, predictions)
    names = [name_of(weight) for weight in _weights(model, stored, literals) if weight not in reached]
    names = [
        name for name in names if (not train or matches_any(name, train)) and not matches_any(name, freeze)
    ]
    if names:
        warn(
            f"no gradient reaches {some_names(names)}: each path to the loss has a step such as Round, "
            "ArgMax, a comparison or detach(). They are not trained; --freeze them, or give that step a "
            "gradient rule"
        )


def choose_trained(
    graph: ir.Graph,
    weights: Sequence[ir.Value],
    reachable: Collection[ir.Value],
    train: Sequence[str],
    freeze: Sequence[str],
    added: Sequence[ir.Value] = (),
    all_by_default: bool = True,
) -> list[ir.Value]:
    """Globs choose among the weights. A name in full may be any stored tensor that a gradient reaches.

    What export `added` is of no use untrained, so `train` need not name it, and freezing "*" spares it.
    """
    stored = graph.initializers
    for name in train:
        if name in stored and stored[name] not in reachable:
            raise UsageError(f"--train {name!r} names a tensor that no gradient reaches")
    names = [name_of(weight) for weight in weights]
    trained = _chosen(train, names, stored, "--train") if train or not all_by_default else set(names)
    trained -= _chosen(freeze, list({*names, *trained}), stored, "--freeze")
    aimed = [pattern for pattern in freeze if pattern != "*"]
    trained |= {name_of(new) for new in added if new in reachable and not matches_any(name_of(new), aimed)}
    chosen = [value for name, value in stored.items() if name in trained]
    _warn_if_folded(graph, chosen)
    return chosen


def _chosen(
    patterns: Sequence[str], weights: Sequence[str], stored: Collection[str], option: str
) -> set[str]:
    globs = [pattern for pattern in patterns if pattern not in stored]
    return {*matching(globs, sorted(weights), option, "weight"), *(set(patterns) - set(globs))}


def _is_layer_weight(value: ir.Value) -> bool:
    return any(user.op_type in _LAYERS and index in (1, 2) for user, index in value.uses())


def _is_quantization_scale(value: ir.Value) -> bool:
    """Dynamic quantisation multiplies a weight's scales by that of the input."""
    makers = [x.producer() for user in value.consumers() if user.op_type == "Mul" for x in user.inputs if x]
    return any(maker is not None and maker.op_type == "DynamicQuantizeLinear" for maker in makers)


def _reaches_an_exponent(value: ir.Value) -> bool:
    """Whether a value that serves only as a setting ends up as a Pow's."""
    pending = [value]
    for current in pending:
        for user, index in current.uses():
            if user.op_type == "Pow" and index == 1:
                return True
            if user.op_type in _EXPONENT_STEPS:
                pending.extend(output for output in user.outputs if output not in pending)
    return False


def _is_parameter(value: ir.Value, kinds: Mapping[str, str]) -> bool | None:
    """None where the exporter has left no word."""
    if FROZEN_KEY in value.metadata_props:
        return False
    if value.name in kinds:
        return kinds[name_of(value)] == "PARAMETER"
    sources = folded_from(value)
    return None if sources is None else any(kinds.get(name) == "PARAMETER" for name in sources)


def _kinds(graph: ir.Graph) -> dict[str, str]:
    return {name: kind for kind, name in _SOURCE.findall(graph.metadata_props.get(SIGNATURE_KEY, ""))}


def folded_from(value: ir.Value) -> list[str] | None:
    for key, sources in value.metadata_props.items():
        if key.endswith(_FOLDED_FROM):
            return re.findall(r"'([^']*)'", sources)
    return None


def _warn_if_folded(graph: ir.Graph, trained: Sequence[ir.Value]) -> None:
    """Tells of a gradient that bears a parameter's name, but is not the one that PyTorch gives it."""
    kinds = _kinds(graph)
    copied = {name for value in graph.initializers.values() for name in folded_from(value) or ()}
    for weight in trained:
        if kinds.get(name_of(weight)) != "PARAMETER":
            continue
        if any("FuseBatchNorm" in user.metadata_props.get(_REWRITTEN_BY, "") for user in weight.consumers()):
            change = f"a BatchNorm into {weight.name!r}"
        elif weight.name in copied:
            change = f"some uses of {weight.name!r} into other tensors"
        else:
            continue
        warn(
            f"PyTorch's exporter folded {change}, so its gradient is not that of the net's parameter; "
            "export with optimize=False to train the net's own parameters"
        )
        return


def _warn_if_merged(weights: Sequence[ir.Value]) -> None:
    for weight in weights:
        tensor = weight.const_value
        if (
            len(weight.uses()) < 2
            or tensor is None
            or not 1 < tensor.size <= 4 * known_values.LARGEST_TRACKED
        ):
            continue
        if (tensor.numpy() == tensor.numpy().flat[0]).all():
            warn(
                f"several nodes read {weight.name!r}, and it will be trained as one tensor; PyTorch's "
                "exporter merges equal weights, as a new net has, unless it is called with optimize=False"
            )
            return
