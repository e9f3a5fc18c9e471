"""Draws a run's curves."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from onnx_poolgrad.errors import UsageError, needing_extra
from onnx_poolgrad.io.safe_writing import atomic_write
from onnx_poolgrad.trainer.history import Line

_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")
_PANELS = {
    "Loss": {"loss": "training", "held_out_loss": "held-out"},
    "Accuracy": {"held_out_accuracy": "held-out"},
}
_COLOURS = {"training": "C0", "held-out": "C1"}
_MOST_MARKERS = 40


def check_drawable(path: str) -> None:
    if _format_of(path) not in _FORMATS:
        raise UsageError(f"cannot draw {path}: its name must end in one of .{', .'.join(_FORMATS)}")
    with needing_extra("plot", "drawing"):
        import matplotlib  # noqa: F401


def draw(lines: Sequence[Line], path: str, kept_epoch: int = 0) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    def column(name: str) -> np.ndarray[tuple[int], np.dtype[np.float64]]:
        return np.array([line.get(name) for line in lines], float)

    present = {"loss"}.union(*lines)
    panels = {title: curves for title, curves in _PANELS.items() if present & curves.keys()}
    figure = Figure(figsize=(4.5 * len(panels), 3.2), layout="constrained")
    marker = "o" if len(lines) <= _MOST_MARKERS else ""
    for number, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), number, title=title, xlabel="epoch")
        for name, label in curves.items():
            if name in present:
                axes.plot(column("epoch"), column(name), label=label, color=_COLOURS[label], marker=marker)
        if kept_epoch:
            axes.axvline(kept_epoch, color="grey", linestyle=":", label="best epoch")
        if title == "Accuracy":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    with atomic_write(path) as file:
        figure.savefig(file, format=_format_of(path), dpi=120)


def _format_of(path: str) -> str:
    return Path(path).suffix[1:].lower()
