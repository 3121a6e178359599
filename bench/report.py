"""Measurements, and how they are shown."""

import dataclasses
import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Row:
    side: str
    seconds: Sequence[float]  # Of each timed step.
    peak_memory_bytes: int  # Zero where memory is not measured.
    is_peer: bool
    losses: Sequence[float] = ()
    baseline: str | None = None  # The one side to compare with, in a table that has no common peers.
    memory_limit_bytes: int | None = None
    figures: dict[str, str] = field(default_factory=dict)  # Columns that the workload works out itself.
    stalled_seconds: Sequence[float] = ()  # The part of each step spent waiting for the optimizer.
    least_seconds: float | None = None  # What the machine's limits allow a step.

    @property
    def share(self) -> float | None:
        return self.least_seconds and self.least_seconds / self.median

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


@dataclass(frozen=True)
class Table:
    """Sides that did the same work."""

    title: str
    rows: Sequence[Row]
    tokens_per_step: int | None = None
    faults: Sequence[str] = field(default_factory=list)  # Signs that they did not.
    bytes_per_step: int | None = None
    in_microseconds: bool = False


def pooled(rounds: Sequence[Table]) -> Table:
    """One table from several runs of it: each side's times together, and its largest memory."""
    by_side: dict[str, list[Row]] = {}
    for table in rounds:
        for row in table.rows:
            by_side.setdefault(row.side, []).append(row)
    rows = [
        dataclasses.replace(
            runs[0],
            seconds=[seconds for run in runs for seconds in run.seconds],
            stalled_seconds=tuple(seconds for run in runs for seconds in run.stalled_seconds),
            peak_memory_bytes=max(run.peak_memory_bytes for run in runs),
            least_seconds=statistics.median(run.least_seconds or 0 for run in runs) or None,
        )
        for runs in by_side.values()
    ]
    return dataclasses.replace(
        rounds[0], rows=rows, faults=[fault for table in rounds for fault in table.faults]
    )


def cells(table: Table, row: Row) -> dict[str, str]:
    def time(seconds: float) -> str:
        return f"{seconds * 1e6:,.1f}" if table.in_microseconds else f"{seconds:#.3g}".rstrip(".")

    if not row.seconds:
        return {"Side": row.side} | row.figures
    unit = "µs" if table.in_microseconds else "s"
    shown = {
        "Side": row.side,
        f"Median step, {unit}": time(row.median),
        f"Spread, {unit}": f"{time(min(row.seconds))} to {time(max(row.seconds))}",
    }
    if row.stalled_seconds:
        shown[f"Stalled on the optimizer, {unit}"] = time(statistics.median(row.stalled_seconds))
    if table.tokens_per_step:
        shown["Tokens/s"] = f"{table.tokens_per_step / row.median:,.1f}"
    if table.bytes_per_step:
        shown["MiB/s"] = f"{table.bytes_per_step / 2**20 / row.median:,.0f}"
    if any(other.share for other in table.rows):
        shown["Share of the limit"] = f"{row.share:.0%}" if row.share else ""
    if row.peak_memory_bytes:
        shown["Largest rank, MiB"] = f"{row.peak_memory_bytes / 2**20:,.0f}"
    if any(other.memory_limit_bytes for other in table.rows):
        shown["Limit, MiB"] = f"{row.memory_limit_bytes / 2**20:,.0f}" if row.memory_limit_bytes else ""
    if baselines := {other.side: other for other in table.rows if other.side == other.baseline}:
        baseline = baselines.get(row.baseline or "")
        shown["Speed / baseline"] = f"{baseline.median / row.median:.2f}x" if baseline else ""
    if peers := [peer for peer in table.rows if peer.is_peer]:
        fastest = min(peer.median for peer in peers)
        smallest = min(peer.peak_memory_bytes for peer in peers)
        shown["Speed / fastest peer"] = f"{fastest / row.median:.2f}x"
        if smallest:
            shown["Memory / smallest peer"] = f"{row.peak_memory_bytes / smallest:.2f}x"
    return shown | row.figures


def grid(body: Sequence[dict[str, str]]) -> str:
    header = list(body[0])
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *(list(row.values()) for row in body)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def markdown(table: Table) -> str:
    return f"### {table.title}\n\n" + grid([cells(table, row) for row in table.rows])


def write_json(path: Path, hardware: str, tables: Sequence[Table]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    results = {"hardware": hardware, "tables": [dataclasses.asdict(table) for table in tables]}
    path.write_text(json.dumps(results, indent=2) + "\n")
