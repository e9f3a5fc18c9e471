"""Compares the answers with the labels."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

import numpy as np

from onnx_poolgrad.cli.output import say, show_table
from onnx_poolgrad.cli.predict.heads import CHOICE, YES_OR_NO, Head
from onnx_poolgrad.errors import DataError, plain
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.io.safe_writing import atomic_write

_MOST_DRAWN, _MOST_NUMBERED, _LONGEST_NAME = 50, 20, 24
_IGNORED = -100


def as_truth(head: Head, result: Array, answers: Array, are_own: bool) -> Array | None:
    """In the shape that the head's answers have, or None if they are labels of another kind.

    Labels that `are_own` name the classes as the model does, and others by their places.
    """
    if are_own and head.own_labels:
        own = {label: place for place, label in enumerate(head.own_labels)}
        if unknown := [label for label in answers.ravel().tolist() if label not in own and label != _IGNORED]:
            raise DataError(f"the data has the label {unknown[0]!r}, which is none of the model's classes")
        answers = np.array([own.get(label, -1) for label in answers.ravel().tolist()])
    shape = (len(result), *result.shape[2:]) if head.loss == CHOICE else result.shape
    if answers.size != np.prod(shape) or answers.dtype.kind not in "biuf":
        return None
    if head.loss == YES_OR_NO and answers.shape != shape and answers.ndim == result.ndim:
        return np.moveaxis(answers, -1, 1)
    if head.loss != CHOICE:
        return answers.reshape(shape)
    places = np.rint(answers).astype(np.int64).reshape(shape)
    if places.ndim == 1 and places.max() >= result.shape[1]:
        raise DataError(
            f"the data has the label {places.max()}, and the model only {result.shape[1]} classes"
        )
    return np.where(places < result.shape[1], places, -1)


class Scorer:
    def __init__(self, head: Head) -> None:
        self._head = head
        self._pairs: Counter[tuple[int, int]] = Counter()
        """How often each true class got each answer."""
        self._sums: Array | None = None
        """For each label or number, what adds up over the samples."""
        self._is_per_pixel = False

    def add(self, result: Array, truth: Array) -> None:
        if self._head.loss == CHOICE:
            count, self._is_per_pixel = result.shape[1], result.ndim > 3
            codes, times = np.unique((truth * count + result.argmax(1))[truth >= 0], return_counts=True)
            self._pairs.update(
                {divmod(code, count): n for code, n in zip(codes.tolist(), times.tolist(), strict=True)}
            )
            return
        if self._head.loss == YES_OR_NO:
            said, true = (np.moveaxis(x > 0.5, 1, -1).reshape(-1, x.shape[1]) for x in (result, truth))
            sums = np.sum([said & true, said, true], 1)
        else:
            errors = (result - truth.astype(float)).reshape(-1, len(self._head.names) or 1)
            sums = np.sum([abs(errors), errors**2, np.ones_like(errors)], 1)
        self._sums = sums if self._sums is None else self._sums + sums

    def show(self) -> None:
        if self._pairs:
            self._show_classes()
        elif self._sums is not None and self._head.loss == YES_OR_NO:
            self._show_table(dict(enumerate(self._sums.T.tolist())))
        elif self._sums is not None:
            header = ["column", "mean absolute error", "root mean square error"]
            named = zip(self._head.names or [self._head.title], self._sums.T, strict=True)
            rows = [(name, f"{a / n:.4g}", f"{(squares / n) ** 0.5:.4g}") for name, (a, squares, n) in named]
            show_table(header, rows, header[1:])

    def _show_classes(self) -> None:
        counts = {place: [0, 0, 0] for place in sorted({place for pair in self._pairs for place in pair})}
        for (true, said), times in self._pairs.items():
            counts[true][0] += times * (true == said)
            counts[said][1] += times
            counts[true][2] += times
        self._show_table(counts)
        right, said, true = np.array(list(counts.values())).T
        mean_iou = f"  mean IoU {np.mean(right / (said + true - right)):.2%}" if self._is_per_pixel else ""
        say(f"accuracy {right.sum() / true.sum():.2%}{mean_iou}")

    def _show_table(self, counts: dict[int, list[int]]) -> None:
        """For each class, how often it was said rightly, said, and true."""
        header = ["class", "precision", "recall", "pixels" if self._is_per_pixel else "samples"]
        rows = [
            (self._head.name(place), *(f"{right / n:.3f}" if n else "-" for n in (said, true)), true)
            for place, (right, said, true) in counts.items()
        ]
        show_table(header, rows, header[1:])

    def draw(self, path: str) -> None:
        """The confusion matrix. Each row's colours are its shares, so that a rare class shows too."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import PercentFormatter

        weights: Counter[int] = Counter()
        for pair, times in self._pairs.items():
            weights.update(dict.fromkeys(pair, times))
        places = sorted(place for place, _ in weights.most_common(_MOST_DRAWN))
        matrix = np.array([[self._pairs[true, said] for said in places] for true in places], int, ndmin=2)
        shares = matrix / np.maximum(matrix.sum(1, keepdims=True), 1)
        names = [plain(self._head.name(place)) for place in places]
        names = [x if len(x) <= _LONGEST_NAME else x[: _LONGEST_NAME - 1] + "…" for x in names]
        side = 3.5 + min(0.45 * len(places), 8) + 0.06 * max(map(len, names), default=0)
        figure = Figure(figsize=(side + 1, side), layout="constrained")
        some = f" of the {len(places)} commonest classes" if len(places) < len(weights) else ""
        axes = figure.add_subplot(title=f"Confusion matrix{some}", xlabel="predicted", ylabel="true")
        image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        figure.colorbar(image, label="share of the true class", format=PercentFormatter(1), shrink=0.7)
        ticks = range(len(places))
        axes.set_xticks(ticks, names, parse_math=False, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(ticks, names, parse_math=False)
        for row, column in np.argwhere(matrix) if len(places) <= _MOST_NUMBERED else ():
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(
                column, row, str(matrix[row, column]), color=colour, ha="center", va="center", size="small"
            )
        with atomic_write(path) as file:
            figure.savefig(file, format=Path(path).suffix[1:].lower(), dpi=120)
