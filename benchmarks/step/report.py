"""The benchmark's table, chart and time by operator."""

from __future__ import annotations

import collections
import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
from matplotlib.figure import Figure

import onnx_poolgrad as pg

HEADER = "| net | threads | ours, ms | {peer}, ms | speed | floor, ms | ours, MB | {peer}, MB | memory |"
_OURS, _PEER, _INK = "#2a6fb0", "#9dc1e4", "#333333"


@dataclass(frozen=True)
class Result:
    net: str
    kind: str
    threads: int
    seconds: float
    peer_seconds: float
    floor_seconds: float
    megabytes: float
    peer_megabytes: float

    @property
    def speed(self) -> float:
        return self.peer_seconds / self.seconds

    @property
    def memory(self) -> float:
        return self.megabytes / self.peer_megabytes

    def row(self) -> str:
        return (
            f"| {self.net} | {self.threads} | {_ms(self.seconds)} | {_ms(self.peer_seconds)} "
            f"| {self.speed:.2f} | {_ms(self.floor_seconds)} | {self.megabytes:.0f} "
            f"| {self.peer_megabytes:.0f} | {self.memory:.2f} |"
        )


def _ms(seconds: float) -> str:
    return f"{1e3 * seconds:.{2 if seconds < 0.01 else 0}f}"


def summaries(results: Sequence[Result]) -> list[str]:
    groups = collections.defaultdict(list)
    for result in results:
        groups[result.kind, result.threads].append(result)
    return [
        f"{kind}, {threads} thread(s): {statistics.geometric_mean(r.speed for r in group):.2f} times "
        f"the peer's speed (least {min(r.speed for r in group):.2f}), in "
        f"{statistics.geometric_mean(r.memory for r in group):.2f} of its memory "
        f"(most {max(r.memory for r in group):.2f})"
        for (kind, threads), group in groups.items()
    ]


def draw(results: Sequence[Result], path: Path) -> None:
    nets = list(dict.fromkeys(result.net for result in results))
    counts = sorted({result.threads for result in results})
    figure = Figure(figsize=(9, 1.4 + 0.34 * len(nets)), layout="constrained")
    panels, height = figure.subplots(1, 2, sharey=True), 0.8 / len(counts)
    titles = {"speed": "Speed, times PyTorch's best", "memory": "Peak memory, as a share of PyTorch's"}
    for panel, (measure, title) in zip(panels, titles.items(), strict=True):
        for place, threads in enumerate(counts):
            chosen = [result for result in results if result.threads == threads]
            rows = [nets.index(result.net) - 0.4 + height * (place + 0.5) for result in chosen]
            colour = _OURS if threads == counts[-1] else _PEER
            values = [getattr(result, measure) for result in chosen]
            bars = panel.barh(rows, values, height, color=colour, label=f"{threads} thread(s)")
            panel.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
        panel.axvline(1, color=_INK, linewidth=0.8, linestyle="--", label="PyTorch")
        panel.set_title(title, fontsize=10)
        panel.margins(x=0.1, y=0.02)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(nets)), nets)
    panels[0].invert_yaxis()
    figure.suptitle("One training step with AdamW")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=130)


def time_by_operator(folder: Path, threads: int) -> str:
    """From onnxruntime's profile of the stored step graph's third run."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_profiling = threads, True
    options.profile_file_prefix = str(folder / "profile")
    session, batch = pg.create_session(folder / "step.onnx", options), dict(np.load(folder / "batch.npz"))
    for _ in range(3):
        session.run(None, batch)
    profile = Path(session.end_profiling())
    events = [event for event in json.loads(profile.read_text()) if event["name"].endswith("_kernel_time")]
    profile.unlink()
    totals = collections.Counter[str]()
    for event in events[2 * len(events) // 3 :]:
        totals[event["args"]["op_name"]] += event["dur"]
    return ", ".join(f"{name} {micro / totals.total():.0%}" for name, micro in totals.most_common(10))
