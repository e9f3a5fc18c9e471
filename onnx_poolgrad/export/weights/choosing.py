"""Picks the tensors to train."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

import onnx_ir as ir

from onnx_poolgrad.autodiff import find_roles
from onnx_poolgrad.autodiff.reach import is_differentiable
from onnx_poolgrad.errors import UsageError, some_names, warn
from onnx_poolgrad.export.patterns import Finder
from onnx_poolgrad.export.weights.aliases import Aliases
from onnx_poolgrad.export.weights.judging import Reason, judge
from onnx_poolgrad.export.weights.marks import Marks
from onnx_poolgrad.export.weights.sharing import SPLIT_FROM
from onnx_poolgrad.format.interface import name_of

_REWRITTEN_BY = "pkg.onnxscript.rewriter.rule_name"
_OPEN_TO_GLOBS = (Reason.DOUBTFUL, Reason.FORMULA, Reason.NAMED, Reason.SCALING)


class Weights:
    """A sorted model's stored tensors. Export has `added` some, and has given those `adapted` an adapter."""

    def __init__(
        self,
        model: ir.Model,
        predictions: Sequence[ir.Value],
        statistics: Collection[ir.Value] = (),
        added: Sequence[ir.Value] = (),
        adapted: Sequence[ir.Value] = (),
    ) -> None:
        self._model, self._added = model, added
        self._reachable = find_roles(model.graph, predictions).keys() - set(statistics)
        self._bearing = find_roles(model.graph, predictions, through_flat_steps=True)
        roles = find_roles(model.graph, [*model.graph.outputs, *predictions])
        bearing = {x: role for x, role in self._bearing.items() if is_differentiable(x)}
        self._verdicts = judge(model, bearing | roles) | dict.fromkeys([*adapted, *added])
        self._verdicts |= dict.fromkeys(statistics, Reason.STATISTIC)
        learnt = [value for value, reason in self._verdicts.items() if reason is None]
        self.all = [value for value in learnt if value in roles or value in adapted or value in added]
        """The weights, whether or not they are to be trained."""

    def choose(
        self, train: Sequence[str], freeze: Sequence[str], all_by_default: bool = True
    ) -> list[ir.Value]:
        """What export added is of no use untrained: `train` need not name it, and freezing "*" spares it."""
        weights = [value for value in self.all if value in self._reachable]
        trained = set(weights) if all_by_default and not train else set()
        for pattern in train:
            trained.update(self._to_train(pattern, weights))
        trained.update(new for new in self._added if new in self._reachable)
        frozen = set(self.matching([pattern for pattern in freeze if pattern != "*"], "--freeze"))
        if "*" in freeze:
            frozen.update(set(self._verdicts) - set(self._added))
        if train or all_by_default:
            self._warn_of_unreached(train, frozen)
        chosen = [value for value in self._model.graph.initializers.values() if value in trained]
        chosen = [value for value in chosen if value not in frozen]
        _warn_if_folded(self._model.graph, chosen)
        return chosen

    def matching(self, patterns: Sequence[str], option: str) -> list[ir.Value]:
        """Among all stored tensors, so that it is no error to freeze what is frozen anyway."""
        found = self._finder.matching(patterns, option, "weight") if patterns else []
        return [*found, *self._copies(patterns)]

    def reasons(self, trained: Collection[ir.Value]) -> dict[ir.Value, Reason]:
        """Why each of the other stored tensors is left as it is."""
        left = set(self._model.graph.initializers.values()) - set(trained)
        return {
            value: reason or (Reason.CHOSEN if value in self._reachable else Reason.UNREACHED)
            for value, reason in self._verdicts.items()
            if value in left
        }

    def why_none(self) -> str:
        """Why nothing is trained."""
        if self.all:
            return "all weights are frozen"
        if doubtful := list(map(name_of, self._doubtful())):
            return f"{some_names(doubtful)} seem to be constants; name those that are weights with --train"
        return "no stored weight bears on the model's output"

    def _doubtful(self) -> list[ir.Value]:
        return [
            v for v, reason in self._verdicts.items() if reason in _OPEN_TO_GLOBS and v in self._reachable
        ]

    @functools.cached_property
    def _finder(self) -> Finder[ir.Value]:
        aliases = Aliases(self._model)
        stored = self._model.graph.initializers.values()
        return Finder({v: aliases.of(v) if v in self._verdicts else [name_of(v)] for v in stored})

    def _copies(self, names: Collection[str]) -> list[ir.Value]:
        """A name from the file stands for all the tensors into which that one was split."""
        return [v for v in self._verdicts if SPLIT_FROM in v.meta and name_of(v.meta[SPLIT_FROM]) in names]

    def _to_train(self, pattern: str, weights: Sequence[ir.Value]) -> list[ir.Value]:
        """A name in full may be any tensor that a gradient reaches. A glob prefers the weights."""
        if (named := self._model.graph.initializers.get(pattern)) is not None:
            if named not in self._reachable:
                raise UsageError(f"--train {pattern!r} names a tensor that no gradient reaches")
            return [named, *(copy for copy in self._copies([pattern]) if copy in weights)]
        finder = self._finder.among(weights)
        if found := finder.find(pattern):
            return found
        found = Finder({v: [name_of(v)] for v in self._doubtful()}).find(pattern) if pattern != "*" else []
        return found or finder.matching([pattern], "--train", "weight")

    def _warn_of_unreached(self, train: Sequence[str], frozen: Collection[ir.Value]) -> None:
        """Tells of the weights that bear on the loss, but only through a step that passes no gradient."""
        cut_off = [
            value
            for value, reason in self._verdicts.items()
            if reason is None and value in self._bearing and value not in self._reachable
            if value not in frozen and is_differentiable(value)
        ]
        if cut_off and train:
            cut_off = [value for pattern in train for value in self._finder.among(cut_off).find(pattern)]
        if cut_off:
            warn(
                f"no gradient reaches {some_names(list(map(name_of, cut_off)))}: each path to the loss has a "
                "step such as Round, ArgMax, a comparison or detach(). They are not trained; --freeze them, "
                "or give that step a gradient rule"
            )


def _warn_if_folded(graph: ir.Graph, trained: Sequence[ir.Value]) -> None:
    """Tells of a gradient that bears a parameter's name, but is not the one that PyTorch gives it."""
    marks = Marks(graph)
    stored = graph.initializers.values()
    copied = {name for value in stored for name in marks.parameters_of(value) if name != value.name}
    for weight in trained:
        if name_of(weight) not in marks.parameters_of(weight):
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
