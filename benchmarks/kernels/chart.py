"""Draws the backward pass's results."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.kernels import names
from benchmarks.kernels.report import fastest, select, thread_label
from benchmarks.kernels.suites import Row

WIN, LOSS, INK = "#2a6fb0", "#c8452f", "#333333"


def draw(rows: Sequence[Row], machine: str, path: Path) -> None:
    counts = sorted({row.threads for row in rows if row.suite == names.BACKWARD})
    workloads = len(select(rows, names.BACKWARD, counts[0]))
    with rc_context({"font.size": 9, "svg.hashsalt": "poolgrad", "svg.fonttype": "none"}):
        figure = Figure(figsize=(1.5 + 4 * len(counts), 1.6 + 0.25 * workloads), layout="constrained")
        panels = figure.subplots(1, len(counts), sharex=True, sharey=True, squeeze=False)[0]
        for panel, threads in zip(panels, counts, strict=True):
            _draw_panel(panel, select(rows, names.BACKWARD, threads))
            panel.set_title(thread_label(threads))
        panels[0].invert_yaxis()
        figure.suptitle(f"Pooling gradients: times faster than the fastest of PyTorch and oneDNN\n{machine}")
        figure.legend(
            *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
        )
        figure.savefig(path, dpi=130, metadata={"Date": None} if path.suffix == ".svg" else None)


def _draw_panel(panel: Axes, rows: Sequence[Row]) -> None:
    def speedups(name: str) -> list[float]:
        return [(fastest(row, names.PEERS) or 0) / row.timings[name].milliseconds for row in rows]

    labels, ours, floors = [row.workload for row in rows], speedups(names.OURS), speedups(names.FLOOR)
    colours = [WIN if speedup >= 1 else LOSS for speedup in ours]
    panel.barh(labels, ours, 0.7, color=colours, label="onnx-poolgrad, float32, channels first")
    panel.plot(
        floors, labels, "D", color="#e9a13b", markersize=4, label="a plain read and fill of the same bytes"
    )
    panel.axvline(1, color=INK, linewidth=0.8, linestyle="--", label="fastest peer, in its best layout")
    for index, speedup in enumerate(ours):
        place = panel.get_yaxis_transform()
        panel.text(
            1, index, f"{speedup:.1f}\N{MULTIPLICATION SIGN}", transform=place, ha="right", va="center"
        )
    panel.margins(x=0.14, y=0.02)
    panel.spines[["top", "right"]].set_visible(False)
    panel.tick_params(axis="y", length=0)
