"""The tables of the step on a GPU."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from benchmarks.step.nets import GPU_NETS

MIXED, OURS_FLOAT32, CPU = "ours-mixed", "ours-float32", "ours-cpu"  # The last gives only its losses.
FLOAT32, BFLOAT16, COMPILED = "eager-float32", "eager-bfloat16", "compiled"
# In the order in which they start: ours wait for the exports, and short jobs fill the end.
TIMED_SIDES = (COMPILED, BFLOAT16, MIXED, OURS_FLOAT32, FLOAT32)
SIDES = (MIXED, OURS_FLOAT32, FLOAT32, BFLOAT16, COMPILED, CPU)
PAIRS = ((OURS_FLOAT32, FLOAT32), (MIXED, BFLOAT16), (MIXED, COMPILED))


@dataclass(frozen=True)
class Record:
    net: str
    batch_size: int
    side: str
    is_channels_last: bool
    first_seconds: float = math.nan
    losses: Sequence[float] = ()
    seconds: float = math.nan
    megabytes: float = math.nan
    error: str = ""

    def line(self) -> str:
        name = f"{self.net}, {self.side}{', channels last' * self.is_channels_last}"
        return f"{name}: {self.error or f'{_number(1e3 * self.seconds, 2)} ms; losses {self.first_losses()}'}"

    def first_losses(self) -> str:
        return " ".join(f"{loss:.3f}" for loss in self.losses)


Row = dict[str, Record]


def _rows(records: Sequence[Record]) -> dict[tuple[str, int], Row]:
    """Each contender's last record, and of those each side's faster layout."""
    latest = {(x.net, x.batch_size, x.side, x.is_channels_last): x for x in records}
    rows: dict[tuple[str, int], Row] = {}
    for x in sorted(latest.values(), key=lambda x: -math.inf if math.isnan(x.seconds) else -x.seconds):
        rows.setdefault((x.net, x.batch_size), {})[x.side] = x
    return {key: rows[key] for key in sorted(rows, key=lambda key: ([*GPU_NETS].index(key[0]), key[1]))}


def _ratio(row: Row, above: str, below: str, field: str) -> float:
    return getattr(row[above], field) / getattr(row[below], field) if {above, below} <= {*row} else math.nan


def _number(value: float, decimals: int) -> str:
    return "-" if math.isnan(value) else f"{value:.{decimals}f}"


def tables(records: Sequence[Record]) -> Iterator[str]:
    rows = _rows(records)
    sides = sorted({x.side for x in records}, key=lambda side: (SIDES.index(side.split("+")[0]), side))
    pairs = [
        (side, peer) for ours, peer in PAIRS for side in sides if side.startswith(ours) and peer in sides
    ]
    timed = [side for side in sides if side != CPU]
    cells: dict[str, tuple[list[str], Callable[[Record], str]]] = {
        "first losses": (sides, Record.first_losses),
        "seconds to the first step": (timed, lambda x: _number(x.first_seconds, 0)),
        "peak MB on the device": (timed, lambda x: _number(x.megabytes, 0)),
        "ms for a step": (timed, lambda x: _number(1e3 * x.seconds, 2)),
    }

    def table(title: str, columns: list[str], line: Callable[[Row], list[str]]) -> Iterator[str]:
        if not columns:
            return
        yield f"| {title} | batch | {' | '.join(columns)} |\n{'|---' * (2 + len(columns))}|"
        yield from (f"| {net} | {size} | {' | '.join(line(row))} |" for (net, size), row in rows.items())
        yield ""

    for title, (columns, cell) in cells.items():
        yield from table(title, columns, lambda row: [cell(row[x]) if x in row else "-" for x in columns])  # noqa: B023
    yield from table(
        "speed",
        [f"{ours} beside {peer}" for ours, peer in pairs],
        lambda row: [_number(_ratio(row, peer, ours, "seconds"), 2) for ours, peer in pairs],
    )
    for side in timed:
        if times := [
            1e3 * row[side].seconds for row in rows.values() if side in row and row[side].seconds > 0
        ]:
            mean = statistics.geometric_mean(times)
            yield f"{side} ({len(times)} of {len(rows)}): {mean:.2f} ms by geometric mean"
    kinds = dict.fromkeys(GPU_NETS[net].kind for net, _ in rows)
    for ours, peer in pairs:
        for kind in (*kinds, "all"):
            group = [row for (net, _), row in rows.items() if kind in (GPU_NETS[net].kind, "all")]
            speeds = [x for row in group if (x := _ratio(row, peer, ours, "seconds")) > 0]
            shares = [x for row in group if (x := _ratio(row, ours, peer, "megabytes")) > 0]
            if speeds:
                memory = f", in {statistics.geometric_mean(shares):.2f} of its memory" if shares else ""
                yield (
                    f"{ours} beside {peer}, {kind} ({len(speeds)} of {len(group)}): "
                    f"{statistics.geometric_mean(speeds):.2f} times its speed "
                    f"(least {min(speeds):.2f}){memory}"
                )
