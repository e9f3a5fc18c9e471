"""Makes a step graph from a forward model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import onnx
import onnx_ir as ir

from onnx_poolgrad.arguments import checked_count
from onnx_poolgrad.autodiff import Role, differentiate, find_roles, prepare_forward
from onnx_poolgrad.autodiff.detaching import forget_doubts
from onnx_poolgrad.autodiff.fused_nodes import expand_fused_nodes, guard_quantized_tables
from onnx_poolgrad.autodiff.running_statistics import uses_batch_statistics
from onnx_poolgrad.errors import ModelError, UnsupportedError, UsageError, warn
from onnx_poolgrad.export import storage
from onnx_poolgrad.export.batch_opening import fixed_sizes, open_batch
from onnx_poolgrad.export.decoders import Decoder, pruned_states
from onnx_poolgrad.export.decoders.causal_masks import replace_causal_masks
from onnx_poolgrad.export.heads import replace_heads
from onnx_poolgrad.export.inference_model import warn_if_unshippable
from onnx_poolgrad.export.lora import DEFAULT_ALPHA, DEFAULT_RANK, Lora
from onnx_poolgrad.export.lora.adapters import add_adapters
from onnx_poolgrad.export.losses.building import add_loss, matching_dims
from onnx_poolgrad.export.losses.options import Loss, LossOptions
from onnx_poolgrad.export.losses.predictions import (
    class_predictions,
    find_predictions,
    float_values,
    is_float,
    judged_values,
    plain_net,
)
from onnx_poolgrad.export.new_head import add_missing_head
from onnx_poolgrad.export.optimizers import Optimizer, add_optimizer, choose_optimizer, exempt_from_decay
from onnx_poolgrad.export.patterns import Finder, Patterns, listed
from onnx_poolgrad.export.precision import widen_half_types, with_default_precision
from onnx_poolgrad.export.quantized_weights import dequantize_late
from onnx_poolgrad.export.randomness import repeat_draws, take_seed_as_input
from onnx_poolgrad.export.recipe import add_recipe
from onnx_poolgrad.export.recipe.scaling import add_loss_gradient, computes_in_float16
from onnx_poolgrad.export.self_check import SelfCheck
from onnx_poolgrad.export.weights.aliases import Aliases
from onnx_poolgrad.export.weights.choosing import Weights
from onnx_poolgrad.export.weights.listing import record_reasons
from onnx_poolgrad.export.weights.sharing import restore_parameters
from onnx_poolgrad.format.interface import LOSS, Interface, name_of
from onnx_poolgrad.format.keys import GRAD_SUFFIX
from onnx_poolgrad.format.precision import checked_precision
from onnx_poolgrad.format.signature import Signature, switches
from onnx_poolgrad.graph import known_values
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Refusals, without_collection
from onnx_poolgrad.graph.names import settle_names
from onnx_poolgrad.graph.nodes import dtype_of, tensor_of
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.graph.size_names import declare_split_names, split_shared_names
from onnx_poolgrad.graph.tidying import remove_unused
from onnx_poolgrad.inference.eval_patch import computes_in_eval, refuse_adapters_in_eval
from onnx_poolgrad.inference.forward_record import FORWARD_KEY, ORIGINAL_KEY, record_forward
from onnx_poolgrad.io.models import ModelSource, load_model, to_proto
from onnx_poolgrad.io.preparation import inline_functions
from onnx_poolgrad.operators.pooling.disputed import pool_as_onnxruntime_does
from onnx_poolgrad.rewrites.backends.backend import Backend, Compilation
from onnx_poolgrad.rewrites.backends.catalogue import CUSTOM, choose_backend
from onnx_poolgrad.rewrites.backends.passes import convert_nodes
from onnx_poolgrad.rewrites.dumping import dump
from onnx_poolgrad.rewrites.options import RewriteOptions
from onnx_poolgrad.rewrites.read.blockers import needs_reading
from onnx_poolgrad.rewrites.read.reading import read_model
from onnx_poolgrad.rewrites.read.state import ACCUMULATOR, expose_updates
from onnx_poolgrad.rewrites.recognise.layers import recognise_layers
from onnx_poolgrad.rewrites.recognise.logarithms import stabilise_logarithms


@dataclass(frozen=True)
class ExportOptions:
    loss: LossOptions = field(default_factory=LossOptions)
    optimizer: Optimizer | None = None
    learning_rate: float | None = None
    train: Sequence[str] = ()
    freeze: Sequence[str] = ()
    wrt: Sequence[str] = ()
    seed_input: bool = False
    backend: Backend = CUSTOM
    rewrite: RewriteOptions = field(default_factory=RewriteOptions)
    classes: int | None = None
    lora: Lora = field(default_factory=Lora)
    shown: Sequence[str] = ()
    """Outputs of the forward model that the step gives too, though no loss judges them."""
    no_decay: Sequence[str] = ()
    check: bool = True
    inference_noise: str | None = None
    plain_gradients: bool = False

    def __post_init__(self) -> None:
        if self.optimizer is None and self.learning_rate is not None:
            raise UsageError("a learning rate needs an optimizer")
        if self.classes is not None:
            checked_count("the number of classes", self.classes, 1)


@without_collection()
def export_training_graph(
    forward: ModelSource,
    loss: Loss | Sequence[Loss] | None = "cross-entropy",
    optimizer: str | None = None,
    *,
    train: Patterns = None,
    freeze: Patterns = None,
    wrt: Patterns = None,
    prediction: str | Sequence[str] | None = None,
    loss_weights: Sequence[float] | None = None,
    loss_output: str | None = None,
    class_weights: Sequence[float] | str | None = None,
    ignore_index: int | None = None,
    class_axis: int | None = None,
    label_smoothing: float = 0.0,
    classes: int | None = None,
    lora: Patterns = None,
    lora_rank: int = DEFAULT_RANK,
    lora_alpha: float = DEFAULT_ALPHA,
    lora_dropout: float = 0.0,
    seed_input: bool = False,
    inference_noise: str | None = None,
    plain_gradients: bool = False,
    learning_rate: float | None = None,
    momentum: float | None = None,
    weight_decay: float | None = None,
    no_decay: Patterns = None,
    betas: Sequence[float] | None = None,
    eps: float | None = None,
    target: str | None = None,
    engine: str = "onnxruntime",
    opset: int | None = None,
    recompute: bool = False,
    precision: str | None = None,
    check: bool = True,
) -> onnx.ModelProto:
    """Returns the step graph of a forward model, a ModelProto or a path, which is left alone.

    `train` and `freeze` are globs over the names of weights, nodes and modules. `wrt` names inputs or
    inner tensors whose gradients are wanted too. `prediction` names the tensor that the loss judges, by
    default the first output. With `seed_input`, the input `random_seed` decides all masks and noise. Settings
    that are None take PyTorch's defaults. Weight decay spares what the globs of `no_decay` match.
    `recompute` saves memory, and takes up to a third more time. `precision` is "float32", or "mixed" for
    products and kept activations in 16 bits. `check` compares the result with the model on plain onnxruntime,
    where that is cheap.

    `loss` is a name, a function `f(b, prediction, target)` that builds a scalar, or a list of those, with a
    `prediction` and one of `loss_weights` for each. `loss_output` names the model's own loss instead.
    `classes` puts a fresh last layer on the net, after mean pooling if it has no head.
    `lora` gives low-rank adapters to the weights that its globs
    match, and trains only those and what `train` names. `lora_dropout` acts on the adapters' inputs.

    Two options settle what a file from PyTorch may leave open. `inference_noise`, "keep" or "off", says
    whether the inference model has the net's noise. `plain_gradients` overlooks `no_grad()` blocks and own
    backwards.
    """
    options = export_options(locals())
    model = load_model(forward)
    export_in_place(model, options)
    return to_proto(model)


def export_options(keywords: Mapping[str, Any]) -> ExportOptions:
    """From the arguments of `export_training_graph`, or the command's flags, which have the same names."""

    def given(*names: str) -> dict[str, Any]:
        return {name: keywords[name] for name in names}

    globs: dict[str, Any] = {key: listed(keywords[key]) for key in ("train", "freeze", "wrt", "no_decay")}
    return ExportOptions(
        LossOptions(**given(*(each.name for each in fields(LossOptions)))),
        choose_optimizer(keywords["optimizer"], **given("momentum", "weight_decay", "betas", "eps")),
        backend=choose_backend(**given("target", "engine")),
        rewrite=RewriteOptions(
            **given("opset", "recompute"), precision=checked_precision(keywords["precision"])
        ),
        lora=Lora(
            listed(keywords["lora"]),
            keywords["lora_rank"],
            keywords["lora_alpha"],
            keywords.get("lora_dropout", 0.0),
        ),
        **given("learning_rate", "seed_input", "classes", "check", "inference_noise", "plain_gradients"),
        **globs,
    )


@without_collection()
def export_in_place(model: ir.Model, options: ExportOptions) -> None:
    graph = model.graph
    signature, check = Signature.of(model), SelfCheck(model, options.check)
    normalize(model, options.rewrite.opset)
    dump(model, "export-normalize")
    rewrite = with_default_precision(options.rewrite, model, options.backend)
    statistics = storage.split_statistics(model)
    signature.fixed = _open_batch(model, options)
    if options.classes is not None:
        options = replace(options, loss=add_missing_head(model, options.loss))
    if decoder := Decoder.of(model, options.loss, options.wrt):
        options = replace(options, loss=decoder.judging_logits(options.loss))
    predictions = find_predictions(model, options.loss)
    inputs, outputs = plain_net(graph, options.loss)
    added, adapted = _add_weights(model, options, predictions, outputs)
    refuse_adapters_in_eval(model, adapted)
    fresh = added if options.classes is not None else []
    check.note_forward(model, [*fresh, *(pruned_states(graph) if decoder else ())])
    roles = find_roles(model.graph, [*graph.outputs, *predictions])
    seeded = [] if options.loss.has_loss else predictions
    extras = _find_wrt(model, options.wrt, roles, seeded)

    weights = Weights(model, judged_values(options.loss, predictions), statistics, added, adapted)
    trained = weights.choose(options.train, options.freeze, not options.lora.patterns)
    exempt_from_decay(model, [v for v in weights.matching(options.no_decay, "--no-decay") if v in trained])
    record_reasons(model, weights.reasons(trained))
    if not trained and (options.optimizer or not extras):
        cause = weights.why_none()
        raise UsageError(f"there is nothing to train: {cause}" + "; name a tensor with --wrt" * (not extras))
    # Large constants become inputs too, or the record of the forward model would hold a second copy.
    large = [v for v in graph.initializers.values() if tensor_of(v).size > known_values.LARGEST_TRACKED]
    storage.make_inputs(graph, {*weights.all, *trained, *statistics, *large, *extras.values()})
    infer_model(model)

    split_shared_names(model, inputs)
    warn_if_unshippable(model)
    if decoder:
        record_forward(model, inputs, outputs, None, options.inference_noise, ORIGINAL_KEY)
        outputs = decoder.drop_caches(predictions, outputs, {*trained, *adapted})
        inputs = [name_of(value) for value in graph.inputs if not value.is_initializer()]
    interface = Interface(model)
    graph.outputs[:] = seeded
    loss, seeds = _add_objective(interface, options.loss, predictions, list(outputs.values()))
    stabilise_logarithms(model, extras.values())
    if decoder:
        outputs = decoder.take_any_padding(outputs)
    record_forward(
        model, inputs, outputs, loss, options.inference_noise, unfed=decoder.unfed if decoder else ()
    )
    declare_split_names(graph)
    graph.outputs[:] = dict.fromkeys([*graph.outputs, *(outputs[name] for name in options.shown)])
    dump(model, "export-loss")

    guard_quantized_tables(model)
    widen_half_types(model, options.backend, extras.values())
    expand_fused_nodes(model, {*seeds, *extras.values()})
    kept, wrt = [*seeds, *seeds.values(), *extras.values()], [*trained, *extras.values()]
    kept += [y for node in filter(uses_batch_statistics, graph) for y in node.outputs[1:2]]  # They all move.
    if options.plain_gradients:
        forget_doubts(graph)
    recognise_layers(model, kept, wrt, has_kernels=options.backend.has_kernels)
    if decoder and decoder.moves_padding:
        replace_causal_masks(model, decoder.tokens)
    dump(model, "export-recognise_layers")
    gradients = _add_gradients(model, seeds, {name_of(weight): weight for weight in trained} | extras)
    dump(model, "export-gradients")
    dequantize_late(model, wrt)
    if options.optimizer:
        updated = {weight: gradients[weight] for weight in trained}
        add_optimizer(model, options.optimizer, updated, options.learning_rate)
    _show_inner_values(model, extras)
    remove_unused(graph)
    if options.seed_input:
        take_seed_as_input(model, is_required=True)
    elif loss is None:
        repeat_draws(model, inputs, trained)
    if options.optimizer:
        add_recipe(model)
    inline_functions(model)
    dump(model, "export-updates")
    # The net may hold onnxruntime's own forward nodes, and a user's rule may write any.
    Compilation(model, options.backend, rewrite).run((convert_nodes, *options.backend.passes))
    signature.write(model)
    check.compare(model, has_inference_model=bool(outputs), is_decoder=bool(decoder))


def normalize(model: ir.Model, opset: int | None) -> None:
    """Leaves an inferred model whose only inputs are data."""
    graph = model.graph
    if FORWARD_KEY in model.metadata_props or any(node.op_type == ACCUMULATOR for node in graph):
        raise ModelError("the model is a training graph already; export needs the forward model")
    kept = switches(graph) if model.ir_version > 3 else set()
    graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer() or value in kept]
    if needs_reading(model):
        read_model(model, RewriteOptions(opset=opset), refusals := Refusals())
        refusals.raise_any("cannot convert the model")
    prepare_forward(model, opset)
    graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    pool_as_onnxruntime_does(model)
    storage.split_merged_tensors(model)
    storage.lift_constants(graph)
    remove_unused(graph)
    restore_parameters(model)
    settle_names(graph)


def _open_batch(model: ir.Model, options: ExportOptions) -> dict[str, int]:
    sizes, loss = fixed_sizes(model.graph), options.loss
    # A user's own loss may count on a size above 1, and without a loss a first axis may be no batch.
    is_built_in = loss.has_loss and all(isinstance(each, str) for each in loss.losses)
    # A GPU leaves the arithmetic of open sizes to the CPU.
    is_for_gpu = bool(options.backend.engine.kernels)
    if not sizes or loss.loss_output is not None or (sizes[0] > 1 and (is_for_gpu or not is_built_in)):
        return {}
    if computes_in_eval(model):  # Those nodes may count on the batch size too.
        return {}
    try:
        return open_batch(model, loss.predictions)
    except UnsupportedError as reason:
        if loss.has_loss and sizes == [1]:
            warn(f"batches will run a sample at a time, which is slower, as {reason}")
        return {}


def _add_weights(
    model: ir.Model, options: ExportOptions, predictions: list[ir.Value], outputs: Mapping[str, ir.Value]
) -> tuple[list[ir.Value], list[ir.Value]]:
    """Returns the tensors of new heads and adapters, and the weights that have an adapter."""
    heads = []
    if options.classes is not None:
        heads = replace_heads(
            model, class_predictions(options.loss, predictions, outputs.values()), options.classes
        )
    adapters = add_adapters(model, options.lora, spared=heads) if options.lora.patterns else {}
    factors = [factor for own in adapters.values() for factor in own]
    return [*heads, *factors], list(adapters)


def _find_wrt(
    model: ir.Model, patterns: Sequence[str], roles: Mapping[ir.Value, Role], seeded: Sequence[ir.Value]
) -> dict[str, ir.Value]:
    """Globs pass over settings, such as Resize's scales, and over what would be refused by name."""
    if not patterns:
        return {}
    values, aliases = float_values(model.graph), Aliases(model)
    for name in patterns:
        if values.get(name) in seeded:
            raise UsageError(f"--wrt {name!r} names an output, whose gradient is an input with --loss none")
        if name in values and values[name].shape is None:
            raise ModelError(f"the rank of --wrt {name!r} is unknown; declare its shape in the model")
    candidates = [
        name
        for name, value in values.items()
        if name in patterns
        or (value not in seeded and value.shape is not None and roles.get(value) != Role.SETTING)
    ]
    finder = Finder(
        {name: aliases.of(values[name], by_readers=False) for name in candidates}, looks_inside=False
    )
    return {name: values[name] for name in finder.matching(patterns, "--wrt", "float tensor")}


def _add_objective(
    interface: Interface, loss: LossOptions, predictions: Sequence[ir.Value], outputs: Sequence[ir.Value]
) -> tuple[ir.Value | None, dict[ir.Value, ir.Value]]:
    """The loss, if any, and the gradients that start the backward pass."""
    if loss.has_loss:
        value = interface.add_output(LOSS, add_loss(interface, loss, predictions, outputs))
        if computes_in_float16(interface.graph):
            return value, {value: add_loss_gradient(interface, value)}
        b = Builder(interface.opset, "loss_grad")
        one = b.constant_like(1, value)
        interface.add_nodes(b)
        return value, {value: one}
    return None, {
        output: interface.add_input(
            name_of(output) + GRAD_SUFFIX, dtype_of(output), matching_dims(interface, output)
        )
        for output in filter(is_float, predictions)
    }


def _add_gradients(
    model: ir.Model, seeds: dict[ir.Value, ir.Value], wanted: dict[str, ir.Value]
) -> dict[ir.Value, ir.Value]:
    """Also adds the outputs for running statistics, before differentiation takes their BatchNorms apart."""
    graph, count = model.graph, len(model.graph.outputs)
    expose_updates(model, Refusals(), will_differentiate=True)
    results = differentiate(model, seeds, list(wanted.values()))
    statistics = graph.outputs[count:]
    interface, outputs = Interface(model), {}
    for (name, value), gradient in zip(wanted.items(), results, strict=True):
        if gradient is None:
            warn(f"no gradient reaches {name!r}, so it gets zeros")
            b = Builder(interface.opset, name)
            gradient = b.zeros(b.shape(value), value)
            interface.add_nodes(b)
        outputs[value] = interface.add_output(name + GRAD_SUFFIX, gradient, like=value)
    graph.outputs[count:] = [*outputs.values(), *statistics]
    return outputs


def _show_inner_values(model: ir.Model, extras: dict[str, ir.Value]) -> None:
    """Grad-CAM and its kin need a tensor beside its gradient."""
    interface = Interface(model)
    for name, value in extras.items():
        if not value.is_graph_input() and not value.is_graph_output():
            interface.add_output(name, value)
