"""Formats results as Markdown tables, and saves the ratios as JSON."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.definitions import PEERS, UNITS
from benchmarks.libraries import BASELINE, LIBRARIES
from benchmarks.session import Cell, Row

TIMES = "\N{MULTIPLICATION SIGN}"


def format_tables(rows: Sequence[Row]) -> str:
    peer_rows = [row for row in rows if row.benchmark.reference == PEERS]
    mqkit_rows = [row for row in rows if row.benchmark.reference != PEERS]
    errors = [
        f"- {name} failed in {row.benchmark.name} on {row.broker}: {cell.error}"
        for row in rows
        for name, cell in row.cells.items()
        if cell.error
    ]
    sections = [_format_table(peer_rows), _format_table(mqkit_rows), "\n".join(errors)]
    return "\n\n".join(section for section in sections if section)


def format_progress(row: Row) -> str:
    metric = row.benchmark.metric
    values = ", ".join(f"{name} {_format_cell(cell, metric)}" for name, cell in row.cells.items())
    line = f"{row.broker} {row.benchmark.name}: {values}"
    for ratio, reference in [(row.ratio, row.reference), (row.baseline_ratio, BASELINE)]:
        if ratio:
            line += f"; {_format_ratio(ratio)} {reference}"
    return line


def save_results(rows: Sequence[Row], path: Path) -> list[dict[str, Any]]:
    """Merge the `rows` that have a target into the file at `path`, and return all its entries."""
    saved = json.loads(path.read_text()) if path.exists() else []
    results = {(entry["broker"], entry["work"]): entry for entry in saved}
    for row in rows:
        key = (row.broker, row.benchmark.name)
        if row.ratio and row.target:
            ratio = round(row.ratio, 3)
            results[key] = {"broker": key[0], "work": key[1], "ratio": ratio, "target": row.target}
        elif any(cell.error for cell in row.cells.values()):
            results.pop(key, None)
    path.write_text(json.dumps(list(results.values()), indent=1) + "\n")
    return list(results.values())


def _format_table(rows: Sequence[Row]) -> str:
    if not rows:
        return ""
    column_order = dict.fromkeys(["mqkit", BASELINE, *LIBRARIES])
    names = [name for name in column_order if any(name in row.cells for row in rows)]
    header = ["Broker", "Work", "Unit", *names, "Ratio", "To", "Target"]
    if BASELINE in names:
        header.append("Ratio to baseline")
    lines = [header, ["---"] * len(header)]
    for row in rows:
        metric = row.benchmark.metric
        values = [_format_cell(row.cells.get(name, Cell()), metric) for name in names]
        comparison = [_format_ratio(row.ratio), row.reference or "", _format_target(row)]
        if BASELINE in names:
            comparison.append(_format_ratio(row.baseline_ratio))
        lines.append([row.broker, row.benchmark.name, UNITS[metric], *values, *comparison])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _format_cell(cell: Cell, metric: str) -> str:
    """Format the median, followed by half the range of the runs as a percentage of it."""
    values, median = cell.get_values(metric), cell.get_median(metric)
    if median is None:
        return "failed" if cell.error else cell.skip_reason or ""
    text = f"{median / 1000:,.0f}k" if median >= 99_950 else f"{median:.3g}"
    if 999.5 <= median < 99_950:
        text = f"{median / 1000:.3g}k"
    if len(values) > 1 and median:
        text += f" ±{(max(values) - min(values)) / 2 / median:.0%}"
    return text


def _format_ratio(ratio: float | None) -> str:
    return f"{ratio:.3g}{TIMES}" if ratio else ""


def _format_target(row: Row) -> str:
    if row.target is None:
        return ""
    missed = row.ratio is not None and row.ratio < row.target
    return f"{row.target:g}{TIMES}{' **missed**' if missed else ''}"
