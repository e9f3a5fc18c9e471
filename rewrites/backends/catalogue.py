"""The back ends. A new one is one more object here."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from onnx_poolgrad import engines
from onnx_poolgrad.choices import ENGINES, TARGETS
from onnx_poolgrad.errors import UsageError
from onnx_poolgrad.graph.editing import Refusals
from onnx_poolgrad.operators.registry import SCHEMAS, in_any_type
from onnx_poolgrad.rewrites.backends import engine_record, functions
from onnx_poolgrad.rewrites.backends import passes as p
from onnx_poolgrad.rewrites.backends.backend import Backend, Compilation, Pass
from onnx_poolgrad.rewrites.backends.extensions import write_python_calls
from onnx_poolgrad.rewrites.lower import cuda_forms, engine_forms, webgpu_forms
from onnx_poolgrad.rewrites.lower.engine_forms import stock_form
from onnx_poolgrad.rewrites.lower.half_types import widened_form


def add_fallbacks(job: Compilation) -> None:
    functions.add_fallbacks(job.model, _lower_fallback)


def record_engine(job: Compilation) -> None:
    portable = for_users_net(choose_backend("standard", job.backend.engine.name))
    engine_record.record_engine(job.model, portable)


def _lower_fallback(body: ir.Model, refusals: Refusals) -> None:
    job = Compilation(body, STANDARD, refusals=refusals)
    p.share_winners(job)
    p.lower(job, reuses_forms=False)


def _passes(before: tuple[Pass, ...], *after: Pass) -> tuple[Pass, ...]:
    """A back end's own passes go `before` and `after` its nodes are lowered."""
    first = p.remove_unused, p.refuse_unknown_nodes, p.warn_of_changed_pools
    return *first, *before, p.set_precision, p.lower, p.measure_early, *after, p.finish, record_engine


_TO_STANDARD = p.recompute, p.share_winners
_TO_KERNELS = p.join_max_pools, p.fuse_layers, p.recompute, p.fuse_elementwise, p.speed_up_moves
_DEVICE_PASSES = _passes(_TO_STANDARD, p.fit_to_device, p.refuse_lacking_types, p.forget_unproven_sizes)

CUSTOM = Backend(
    "custom",
    reading=(p.read, p.convert_nodes),
    passes=_passes(_TO_KERNELS, p.count_axes_from_front, p.forget_unproven_sizes, add_fallbacks),
    forms=(stock_form, engine_forms.cpu_form, widened_form),
    runs=lambda node: SCHEMAS[node.op_type].has_kernel(node),
    has_kernels=True,
    keeps_node_order=True,
)
EXTENSIONS = Backend(
    "extensions",
    CUSTOM.reading,
    _passes(_TO_KERNELS, p.forget_unproven_sizes, write_python_calls),
    CUSTOM.forms,
    runs=lambda node: SCHEMAS[node.op_type].has_kernel is in_any_type,
).without(p.fuse_layers)
STANDARD = Backend(
    "standard",
    CUSTOM.reading,
    _passes(_TO_STANDARD, p.count_axes_from_front, p.forget_unproven_sizes),
    CUSTOM.forms,
    is_standard=True,
)
WEBGPU = replace(
    STANDARD,
    name="webgpu",
    engine=engines.WEBGPU,
    passes=_DEVICE_PASSES,
    forms=(stock_form, engine_forms.dropout_form, webgpu_forms.form),
    keeps_node_order=True,
    wants_static_shapes=True,
)
CUDA = replace(
    STANDARD,
    name="cuda",
    engine=engines.CUDA,
    passes=_DEVICE_PASSES,
    forms=(stock_form, engine_forms.dropout_form, cuda_forms.form),
    keeps_node_order=True,
)
OPENVINO = replace(
    STANDARD,
    name="openvino",
    engine=engines.OPENVINO,
    passes=_passes(_TO_STANDARD, p.refuse_lacking_types, p.forget_unproven_sizes),
    forms=(stock_form, engine_forms.openvino_form),
)

# For each engine and each provider, the first is the default.
_BACKENDS = CUSTOM, STANDARD, EXTENSIONS, WEBGPU, CUDA, OPENVINO


def choose_backend(target: str | None, engine: str = "onnxruntime", only_pooling: bool = False) -> Backend:
    """The one that a user's `target` and `engine` name."""
    for name, value, known in (("target", target, TARGETS), ("engine", engine, ENGINES)):
        if value not in known and (name, value) != ("target", None):
            raise UsageError(f"unknown {name} {value!r}; choose one of {', '.join(known)}")
    for backend in _BACKENDS:
        if backend.engine.name == engine and target in (None, backend.target):
            return _for_pools(backend) if only_pooling else backend
    raise UsageError(f"{engine} cannot load the kernels of the {target} target; use the standard target")


def backend_for(provider: str) -> Backend:
    """A provider of which we know nothing gets standard operators."""
    return next((backend for backend in _BACKENDS if backend.engine.provider == provider), STANDARD)


def for_users_net(backend: Backend) -> Backend:
    """Keeps the operators of other domains, the types and the records that the net came with."""
    return backend.without(p.refuse_unknown_nodes, widened_form, record_engine)


def _for_pools(backend: Backend) -> Backend:
    """Leaves every node but the pools to onnxruntime-training."""
    fewer = backend.without(p.refuse_unknown_nodes, p.fuse_layers, p.fit_to_device)
    return replace(fewer, reading=(p.read_pools,), forms=(), whole=backend)
