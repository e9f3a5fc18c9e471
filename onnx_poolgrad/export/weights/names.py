"""What the names in a file say: of a tensor, whether it is learnt, and of a node, which module it is in."""

from __future__ import annotations

import enum
import functools
import re

import onnx_ir as ir

from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.graph.names import is_provisional
from onnx_poolgrad.graph.pytorch_calls import SCOPES_KEY, is_from_pytorch


class Naming(enum.Enum):
    LITERAL = enum.auto()
    """What a converter calls a number from the code."""
    STATISTIC = enum.auto()
    CONSTANT = enum.auto()
    """Such as `stride`."""
    MADE_UP = enum.auto()
    """By a converter, for what it folded."""
    PLAIN = enum.auto()
    """By a person, and says nothing."""
    LIKELY = enum.auto()
    """Such as `alpha`: more often a parameter than not."""
    PARAMETER = enum.auto()


# Of PyTorch's older exporter and of Paddle2ONNX. Simplifiers keep them.
_LITERAL = re.compile(r"(.*/)?Constant(_\d+)?_output_0|Constant@\d+|(p2o\.)?helper\.constant\.\d+")
_TRACED = re.compile(r"onnx::[A-Za-z]+_\d+|/.*_output_\d+")
_SPECTRAL_NORM = re.compile(r".*(weight_u|\._[uv])")
# TensorFlow reads a variable by a node, and Paddle numbers a layer's parameters.
_VARIABLE = re.compile(
    r".*(ReadVariableOp|/batchnorm/|FusedBatchNorm).*|.*\.[wb]_\d+(_.*)?|(.*\.)?(weight|bias)_.*"
)
_ATEN_CALLS = (
    "_to_copy|add|arange|cat|clone|cos|div|exp|expand|full|index|lifted_tensor|mul|neg|ones|permute|pow"
    "|repeat|reshape|rsqrt|scalar_tensor_default|select|sin|slice|sqrt|squeeze|stack|sub|transpose|tril|triu"
    "|unsqueeze|val|view|where|zeros"
)
_MADE_UP = re.compile(
    r"\d+|onnx::.*|.*_output_\d+.*|.*\.tmp_\d+.*"  # PyTorch and Paddle
    r"|.*(:\d+|;.*)|(arith|std|tfl)\..*|const_fold_opt.*|(Const|Constant|buffer)[_\d]*"  # TensorFlow
    r"|.*cst\d*|_v_\d+|ortshared_.*"  # skl2onnx and simplifiers
)
_FROM_DYNAMO = re.compile(rf"({_ATEN_CALLS})(_\d+)?")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_WORDS = {
    Naming.STATISTIC: "mean means std stds stddev stdev var variance",
    Naming.CONSTANT: "anchor anchors basis buffer cached cos eps epsilon fb fbank filterbank freq freqs grid "
    "half mask sin six stride strides three two window",
    Naming.LIKELY: "alpha cls embed embedding embeddings gain kernel lambda param pos positions scale slope "
    "table temperature token tokens weights",
    Naming.PARAMETER: "beta bias biases coef coefficient coefficients gamma intercept intercepts weight",
}
_MEANINGS = {word: naming for naming, words in _WORDS.items() for word in words.split()}
_BY_HAND = re.compile(r"[wWbB](\d+|[a-z]|_\w+)?")
_LATER_CALL = re.compile(r"_\d+$")


def has_pytorch_names(model: ir.Model) -> bool:
    """Tools that edit a file put their own name on it, but keep those of its tensors."""
    if is_from_pytorch(model):
        return True
    values = (value for node in model.graph for value in node.inputs if value is not None)
    return any(_TRACED.fullmatch(name_of(value)) for value in values)


def naming_of(name: str, is_pytorch: bool) -> Naming:
    if _LITERAL.fullmatch(name):
        return Naming.LITERAL
    words = _WORD.findall(re.split(r"[./]", name.partition(";")[0])[-1])
    meaning = _MEANINGS.get(words[-1].lower()) if words else None
    if meaning is Naming.STATISTIC and len(words) > 1 and words[-2].lower() == "log":
        meaning = Naming.LIKELY  # A policy's `log_std` is stored as a logarithm so that it can be learnt.
    if _SPECTRAL_NORM.fullmatch(name):
        return Naming.STATISTIC
    if _MADE_UP.fullmatch(name) or (is_pytorch and _FROM_DYNAMO.fullmatch(name)):
        # A simplifier's `/fc/MatMul_output_0_weight`, or TensorFlow's `dense/bias:0`.
        return (
            Naming.PARAMETER if meaning is Naming.PARAMETER or _VARIABLE.fullmatch(name) else Naming.MADE_UP
        )
    if _BY_HAND.fullmatch(name.rpartition(".")[2]):
        return Naming.PARAMETER
    if meaning in (Naming.CONSTANT, Naming.STATISTIC):
        # TensorFlow's names end in that of an op, such as Const, whatever the tensor was.
        return Naming.MADE_UP if "/" in name and words[-1][0].isupper() else meaning
    if _VARIABLE.fullmatch(name):
        return Naming.PARAMETER
    return meaning or (Naming.MADE_UP if "/" in name else Naming.PLAIN)


class Modules:
    """The module that each node is in, by a path such as `encoder.layer.0.dense`. It is empty if unknown."""

    def __init__(self, model: ir.Model) -> None:
        self._graph = model.graph
        self._counts_calls = has_pytorch_names(model)

    def of(self, node: ir.Node) -> str:
        """PyTorch's older exporter calls a module `fc_1` when it runs for the second time."""
        path = self.call_of(node)
        if not self._counts_calls or SCOPES_KEY in node.metadata_props or path in self._owners:
            return path
        parts = path.split(".")
        last = ".".join([*parts[:-1], _LATER_CALL.sub("", parts[-1])])
        every = ".".join(_LATER_CALL.sub("", part) for part in parts)
        return next((first for first in (last, every) if first in self._paths), path)

    def call_of(self, node: ir.Node) -> str:
        if (scopes := node.metadata_props.get(SCOPES_KEY)) is not None:
            return str(["", *re.findall(r"'([^']*)'", scopes)[:-1]][-1])
        if is_provisional(node):
            return ""
        parts: list[str] = []
        for part in (node.name or "").partition(";")[0].strip("/").split("/")[:-1]:
            # The items of a Sequential repeat its name: /layer1/layer1.0/conv1.
            if parts and part.startswith(_LATER_CALL.sub("", parts[-1]) + "."):
                parts.pop()
            parts.append(part)
        return ".".join(parts)

    @functools.cached_property
    def _paths(self) -> set[str]:
        return set(map(self.call_of, self._graph.all_nodes()))

    @functools.cached_property
    def _owners(self) -> set[str]:
        return {name_of(value).rpartition(".")[0] for value in self._graph.initializers.values()}
