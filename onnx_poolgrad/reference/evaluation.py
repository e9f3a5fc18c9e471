"""An onnx ReferenceEvaluator that knows our operators, and whose errors name their cause."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from onnx_poolgrad.errors import DataError, ModelError, PoolGradError, UnsupportedError, root_cause
from onnx_poolgrad.graph.nodes import op_name
from onnx_poolgrad.io.models import ModelSource, load_model, to_proto
from onnx_poolgrad.io.models.protos import describe_proto
from onnx_poolgrad.reference.operators import OPERATORS
from onnx_poolgrad.reference.preparation import prepare


def evaluator(model_or_path: ModelSource) -> ReferenceEvaluator:
    """Runs a model in NumPy: `evaluator(model).run(None, feeds)`. The model is left alone.

    It may hold our operators, onnxruntime-training's and the standard ones. In place of None, name any
    values of the main graph, inner ones included.
    """
    model = load_model(model_or_path)
    try:
        prepare(model)
        _refuse_unknown_nodes(model)
        return _Evaluator(to_proto(model), new_ops=list(OPERATORS))
    except PoolGradError:
        raise
    except NotImplementedError as error:
        raise UnsupportedError(f"the reference evaluator cannot run this model: {_cause(error)}") from error
    except (RuntimeError, TypeError, ValueError) as error:
        raise ModelError(f"the reference evaluator cannot load this model: {_cause(error)}") from error


class _Evaluator(ReferenceEvaluator):
    """onnx also makes one of these for each subgraph."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        for node in self.rt_nodes_:
            node.run = _naming_failures(node.run, node.onnx_node)

    def run(
        self, output_names: Sequence[str] | None, feed_inputs: Mapping[str, Any], *more: Any, **options: Any
    ) -> Any:
        feeds = dict(feed_inputs)
        if isinstance(self.proto_, onnx.ModelProto):
            missing = [name for name in self.input_names if name not in feeds and name not in self.rt_inits_]
            if missing:
                raise DataError(f"no value is given for the input {', '.join(missing)}")
            feeds = {name: np.asarray(x) if np.isscalar(x) else x for name, x in feeds.items()}
        # inf and NaN are results like any other.
        with np.errstate(all="ignore"):
            return super().run(output_names, feeds, *more, **options)


def _naming_failures(run: Callable[..., Any], node: onnx.NodeProto) -> Callable[..., Any]:
    def run_node(*inputs: Any, **options: Any) -> Any:
        try:
            return run(*inputs, **options)
        except PoolGradError as error:
            raise type(error)(f"{error} (in {describe_proto(node)})") from error
        except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
            kind = UnsupportedError if isinstance(error, NotImplementedError) else ModelError
            raise kind(
                f"the reference evaluator failed in {describe_proto(node)}: {_cause(error)}"
            ) from error

    return run_node


def _cause(error: BaseException) -> str:
    """The first line of the innermost error: onnx wraps it in pages of context."""
    error = root_cause(error)
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def _refuse_unknown_nodes(model: ir.Model) -> None:
    ours = {(operator.op_domain, operator.__name__) for operator in OPERATORS}

    def is_known(node: ir.Node) -> bool:
        # TensorFlow's pooling gradients have the same names as onnxruntime-training's.
        if "ksize" in node.attributes:
            return False
        return (node.domain, node.op_type) in ours or onnx.defs.has(node.op_type, node.domain)

    unknown = Counter(op_name(node) for node in model.graph.all_nodes() if not is_known(node))
    if unknown:
        listed = ", ".join(f"{name} ({count})" for name, count in sorted(unknown.items()))
        raise UnsupportedError(f"the reference evaluator does not know {listed}")
