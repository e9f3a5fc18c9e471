"""Markdown tables of the results, and the ratios that the project aims for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from benchmarks.kernels import names
from benchmarks.kernels.suites import Row

TITLES = {
    names.BACKWARD: "Backward",
    names.BOTH: "Max forward plus backward",
    names.FORWARD: "Adaptive forward",
    names.CAPPED: "Backward, all capped to AVX2",
    names.SCALING: "Backward at ten times the size",
}


def fastest(row: Row, contenders: Sequence[str]) -> float | None:
    return min((row.timings[name].milliseconds for name in contenders if name in row.timings), default=None)


def ratio(above: Sequence[str], below: str) -> Callable[[Row], float | None]:
    def of(row: Row) -> float | None:
        time = fastest(row, above)
        return None if time is None else time / row.timings[below].milliseconds

    return of


def scratch_growth(row: Row) -> float | None:
    if not row.scratch_bytes:
        return None
    return (row.scratch_bytes[names.TEN_BATCHES] - row.scratch_bytes[names.OURS]) / 1024


@dataclass(frozen=True)
class Goal:
    suite: str
    measure: str
    ratio: Callable[[Row], float | None]
    bound: float
    at_most: bool = False
    on_each: bool = False  # else by geometric mean

    def judge(self, rows: Sequence[Row]) -> str:
        ratios = {row.workload: value for row in rows if (value := self.ratio(row)) is not None}
        if not ratios:
            return "-"
        if not self.on_each:
            mean = geometric_mean(ratios.values())
            return f"{mean:.2f}" + ("" if self._holds(mean) else " **missed**")
        worst = (max if self.at_most else min)(ratios, key=lambda name: ratios[name])
        missed = [name for name, value in ratios.items() if not self._holds(value)]
        return f"{ratios[worst]:.2f} ({worst})" + (f" **missed** on {', '.join(missed)}" if missed else "")

    def aim(self) -> str:
        return f"{'≤' if self.at_most else '≥'} {self.bound:g} {'on each' if self.on_each else 'on average'}"

    def _holds(self, value: float) -> bool:
        return value <= self.bound if self.at_most else value >= self.bound


def _goals() -> Iterator[Goal]:
    peer, pytorch = ratio(names.PEERS, names.OURS), ratio([names.PYTORCH, names.PYTORCH_LAST], names.OURS)
    yield Goal(names.BACKWARD, "fastest peer / ours", peer, 1, on_each=True)
    yield Goal(names.BACKWARD, "fastest peer / ours", peer, 2)
    yield Goal(names.BACKWARD, "PyTorch's faster layout / ours", pytorch, 1)
    yield Goal(names.BACKWARD, "ours / floor", ratio([names.OURS], names.FLOOR), 1.25, at_most=True)
    last = ratio([names.PYTORCH_LAST], names.OURS_LAST)
    yield Goal(names.BACKWARD, "channels last: PyTorch / ours", last, 1, on_each=True)
    yield Goal(names.BACKWARD, "channels last: fastest peer / ours", ratio(names.PEERS, names.OURS_LAST), 2)
    over_floor = ratio([names.OURS_LAST], names.FLOOR)
    yield Goal(names.BACKWARD, "channels last: ours / floor", over_floor, 1.25, at_most=True)
    for half, label in zip(names.HALVES, ("float16", "bfloat16"), strict=True):
        for on_each in (False, True):
            slowdown = ratio([half], names.OURS)
            yield Goal(names.BACKWARD, f"{label} / float32", slowdown, 1, at_most=True, on_each=on_each)
    yield Goal(names.BOTH, "stock onnxruntime / ours", ratio([names.STOCK], names.OURS), 10)
    yield Goal(names.BOTH, "PyTorch's faster layout / ours", pytorch, 1.5)
    yield Goal(names.CAPPED, "fastest peer / ours", peer, 1.5)
    for larger in (names.TEN_BATCHES, names.TEN_PLANES):
        yield Goal(
            names.SCALING, f"time of {larger}", ratio([larger], names.OURS), 12, at_most=True, on_each=True
        )
    # The heap count includes a KiB or two of onnxruntime's own, which vary.
    yield Goal(names.SCALING, "KiB more scratch at 10x batch", scratch_growth, 4, at_most=True, on_each=True)


def gpu_summary(rows: Sequence[Row]) -> str:
    """Each side in its faster layout."""
    speeds = {
        row.workload: peer / ours
        for row in rows
        if (peer := fastest(row, names.PEERS)) and (ours := fastest(row, [names.OURS, names.OURS_LAST]))
    }
    if not speeds:
        return "No workload ran on both sides."
    each = ", ".join(f"{name} {speed:.2f}" for name, speed in speeds.items())
    return f"{geometric_mean(speeds.values()):.2f} times PyTorch's speed on {len(speeds)} workloads: {each}"


def select(rows: Sequence[Row], suite: str, threads: int) -> list[Row]:
    return [row for row in rows if row.suite == suite and row.threads == threads]


def thread_label(threads: int) -> str:
    return f"{threads} thread{'s' * (threads > 1)}"


def goals_table(rows: Sequence[Row]) -> str:
    counts = sorted({row.threads for row in rows})
    lines = [
        [
            TITLES[goal.suite],
            goal.measure,
            goal.aim(),
            *(goal.judge(select(rows, goal.suite, n)) for n in counts),
        ]
        for goal in _goals()
        if any(row.suite == goal.suite for row in rows)
    ]
    return _markdown(["pass", "ratio", "aim", *map(thread_label, counts)], lines)


def timings_table(rows: Sequence[Row]) -> str:
    """Rows of one suite at one thread count."""
    contenders = list(max(rows, key=lambda row: len(row.timings)).timings)
    contenders += sorted({name for row in rows for name in row.timings} - set(contenders))

    def cell(row: Row, name: str) -> str:
        if name not in row.timings:
            return ""
        timing = row.timings[name]
        scratch = f", {row.scratch_bytes[name] / 1024:.0f} KiB" if row.scratch_bytes else ""
        decimals = sum(timing.milliseconds < bound for bound in (100, 10, 0.1, 0.03))
        return f"{timing.milliseconds:.{decimals}f} ±{timing.spread / 2:.0%}{scratch}"

    lines = [[row.workload, *(cell(row, name) for name in contenders)] for row in rows]
    return _markdown(["workload", *contenders], lines)


def _markdown(header: list[str], lines: list[list[str]]) -> str:
    widths = [max(len(line[i]) for line in (header, *lines)) for i in range(len(header))]
    table = [header, ["-" * width for width in widths], *lines]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in table)
