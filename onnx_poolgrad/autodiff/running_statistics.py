"""Makes the running statistics of a net from PyTorch move as they do there."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError, some_names
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.editing import replace
from onnx_poolgrad.graph.matching import look_through, made_by
from onnx_poolgrad.graph.nodes import (
    attributes,
    describe,
    label,
    op_key,
    optional_input,
    output_is_used,
    required_inputs,
)
from onnx_poolgrad.graph.opsets import training_batch_norm
from onnx_poolgrad.graph.pytorch_calls import (
    CALL_KEY,
    PER_INSTANCE_KEY,
    SCOPES_KEY,
    SIGNATURE_KEY,
    UNBIASED_KEY,
    Result,
    call_of,
    is_from_pytorch,
    signature_targets,
)

_WAY_OUT = "export the net with onnx_poolgrad.torch.export_module, or with that layer in eval()"
_BATCH_NORMS = (("", "BatchNormalization"), (MICROSOFT, "BatchNormInternal"))


def uses_batch_statistics(node: ir.Node) -> bool:
    return op_key(node) in _BATCH_NORMS and bool(node.domain or attributes(node).get("training_mode"))


def tracks_nothing(node: ir.Node) -> bool:
    """Whether a BatchNorm's running mean is made from X, or from nothing. It then always uses the batch's."""
    x, value = node.inputs[0], optional_input(node, 3)
    while value is not None and value is not x:
        if (maker := value.producer()) is None or op_key(maker) in _BATCH_NORMS:
            return False
        value = None if maker.op_type == "ConstantOfShape" else optional_input(maker, 0)
    return True


def unchain_statistics(node: ir.Node) -> None:
    """Has a layer's later call read the stored statistics too. The step graph chains the calls again."""
    for index, value in enumerate(node.inputs[3:5], 3):
        if value is not None and (maker := value.producer()) is not None and uses_batch_statistics(maker):
            node.replace_input_with(index, maker.inputs[index] if value.index() == index - 2 else value)


def restore_running_statistics(model: ir.Model) -> None:
    """Takes an inferred model whose layers have their modes, and leaves it inferred."""
    graph, opset = model.graph, model.opset_imports[""]
    names = signature_targets(graph, "BUFFER", "PARAMETER")
    if lost := other_changed_buffers(graph):
        raise UnsupportedError(
            f"the net changes {some_names(lost)} as it runs, which the file does not show; {_WAY_OUT}"
        )
    earlier: list[ir.Node] = []
    for node in list(graph):
        if op_key(node) in _BATCH_NORMS and "batch_norm" in call_of(node).function:
            _restore_operands(node, names, earlier, opset)
        if statistics := tracked_instance_statistics(node, names):
            _from_noted_instance_norm(node, statistics, opset)
        elif op_key(node) in _BATCH_NORMS and len(node.outputs) > 1:  # This form lacks its training_mode.
            _from_tiled_instance_norm(node, opset)
    for node in filter(uses_batch_statistics, graph) if is_from_pytorch(model) else ():
        if attributes(node).get("momentum") == 0 and SIGNATURE_KEY not in graph.metadata_props:
            raise UnsupportedError(
                f"{describe(node)} keeps only the last batch's statistics, which is how the TorchScript "
                "exporter writes momentum=None; give the layer a momentum, or export it in eval()"
            )
        if not output_is_used(node, 2):
            node.metadata_props[UNBIASED_KEY] = "1"


def other_changed_buffers(graph: ir.Graph) -> list[str]:
    """The buffers that the module changes as it runs, but for those of PyTorch's own norms."""
    names, changed = signature_targets(graph, "BUFFER"), signature_targets(graph, "BUFFER_MUTATION").values()
    if not changed:
        return []
    calls = [call for node in graph.all_nodes() if "_norm" in (call := call_of(node)).function]
    followed = {names.get(name) for call in calls for name in call.results_read()}
    # The exporter's optimiser may have folded such a layer into its convolution.
    layers = [name.removesuffix("num_batches_tracked") for name in changed]
    followed |= {layer + part for layer in layers for part in ("running_mean", "running_var")}
    return [name for name in changed if name not in followed and not name.endswith("num_batches_tracked")]


def tracked_instance_statistics(node: ir.Node, names: Mapping[str, str]) -> list[str]:
    """The buffers that an InstanceNorm in training mode moves. The dynamo exporter leaves them out."""
    call = call_of(node)
    if op_key(node) != ("", "InstanceNormalization") or call.function != "instance_norm":
        return []
    return [names.get(given.name, given.name) for given in call.arguments[3:5] if isinstance(given, Result)]


def _restore_operands(node: ir.Node, names: Mapping[str, str], earlier: list[ir.Node], opset: int) -> None:
    """The exporter stores equal tensors once, and hands a later call the results of the one before."""
    graph, call = node.graph, call_of(node)
    assert graph is not None
    if ".no_stats" in call.function:
        return
    for index, given in enumerate(call.arguments[1:5], 1):
        value = node.inputs[index]
        if isinstance(given, Result) and given.name.startswith("getitem") and index >= 3:
            if (first := _earlier_call(node, earlier)) is not None:
                node.replace_input_with(index, first.inputs[index])
                note, stored = node.metadata_props[CALL_KEY], call_of(first).arguments[index]
                node.metadata_props[CALL_KEY] = note.replace(f"%{given.name},", f"%{stored.name},")
        elif value is None or not value.is_initializer() or (tensor := value.const_value) is None:
            continue
        elif given is None:
            b = Builder(opset, label(node))
            node.replace_input_with(index, b.constant(tensor.numpy()))
            graph.insert_before(node, b.nodes)
        elif isinstance(given, Result) and index >= 3 and uses_batch_statistics(node):
            name = names.get(given.name)
            if name is not None and name not in graph.initializers:
                graph.register_initializer(ir.val(name, const_value=ir.tensor(tensor.numpy(), name=name)))
            node.replace_input_with(index, graph.initializers.get(name or "", value))
    if uses_batch_statistics(node) and all(isinstance(given, Result) for given in call.arguments[3:5]):
        earlier.append(node)


def _earlier_call(node: ir.Node, earlier: list[ir.Node]) -> ir.Node | None:
    """The note names only a result. The same layer has the same weights, and mostly the same path."""

    def path(of: ir.Node) -> str:
        return of.metadata_props.get(SCOPES_KEY, "").rpartition(",")[0]

    alike = [other for other in earlier if call_of(other).arguments[1:3] == call_of(node).arguments[1:3]]
    return next(
        (other for other in reversed(alike) if path(other) == path(node)), alike[-1] if alike else None
    )


def _from_noted_instance_norm(node: ir.Node, statistics: list[str], opset: int) -> None:
    assert node.graph is not None
    stored = [node.graph.initializers.get(name) for name in statistics]
    if len(stored) < 2 or None in stored:
        raise UnsupportedError(
            f"the file lacks the running statistics that {describe(node)} uses in eval(); {_WAY_OUT}"
        )
    momentum = 1.0 - call_of(node).argument(6, "momentum")
    _as_batch_norm(
        Builder(opset, label(node)), node, [*node.inputs, *stored], momentum=momentum, **attributes(node)
    )


def _from_tiled_instance_norm(node: ir.Node, opset: int) -> None:
    """TorchScript makes each sample's planes the channels of one sample, and repeats all else for them."""
    if len(node.inputs) < 5 or None in node.inputs:
        return
    merging, readers = made_by(node.inputs[0], "Reshape"), node.outputs[0].consumers()
    operands = [_untiled(value) for value in required_inputs(node, 5)[1:]]
    if None in operands[2:] or merging is None:
        return
    if [reader.op_type for reader in readers] != ["Reshape"]:
        return
    x = required_inputs(merging, 1)[0]
    if any(output_is_used(node, index) for index in range(1, 5)):
        return
    b = Builder(opset, label(node))
    for index, neutral in enumerate((1, 0)):
        operands[index] = operands[index] or b.Expand(b.constant_like(neutral, x), [b.size(x, 1)])
    settings = {name: attributes(node).get(name) for name in ("epsilon", "momentum")}
    _as_batch_norm(b, readers[0], [x, *operands], **settings)
    assert node.graph is not None
    node.graph.remove(node, safe=True)


def _untiled(value: ir.Value) -> ir.Value | None:
    """The stored tensor that a Tile repeats."""
    return look_through(value, traits.REPEATING) if made_by(value, "Tile") else None


def _as_batch_norm(b: Builder, node: ir.Node, inputs: list[ir.Value | None], **settings: object) -> None:
    """An InstanceNorm with running statistics is a BatchNorm in all but its training pass."""
    y = training_batch_norm(b, inputs, **settings)[0]
    b.nodes[-1].metadata_props[PER_INSTANCE_KEY] = "1"
    replace(node, b, y)
