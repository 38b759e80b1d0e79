"""Drawing error against depth."""

import io
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fluximport.errors import FluxImportError
from fluximport.parity.row import Row
from fluximport.storage.output import OutputKind, StorageOptions, resolve_output
from fluximport.text import listing, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LABELS = 30
_LONGEST_LABEL = 40


def plot(rows: Sequence[Row], path: str | os.PathLike[str], storage_options: StorageOptions = None) -> None:
    output = resolve_output(path, storage_options)
    try:
        # A bare figure, unlike pyplot, needs no display and touches no global state.
        from matplotlib.figure import Figure
    except ImportError:
        raise FluxImportError("plotting needs matplotlib: run `pip install matplotlib`") from None
    figure = Figure((9, 4.5), layout="constrained")
    file_format, known = output.suffix[1:].lower() or "png", list(figure.canvas.get_supported_filetypes())
    if file_format not in known:
        raise FluxImportError(f"{output}: the name of a plot ends in one of {listing(known, 20)}")
    axes = figure.add_subplot(yscale="log", xlabel="output, in order of execution", ylabel="relative error")
    _draw_errors(axes, rows)
    _draw_labels(axes, rows)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(picture := io.BytesIO(), format=file_format, dpi=110)
    data = picture.getvalue()
    with output.write(OutputKind("a plot", lambda old: _signature(old.read_bytes()) == _signature(data))) as file:
        file.write(data)


def _draw_errors(axes: "Axes", rows: Sequence[Row]) -> None:
    """Draw each row's error as a marker on a line, and its tolerance as a dashed step."""
    low, high = _range(rows)
    # A log scale has no place for zero or NaN, so these stand at its ends.
    heights = [min(max(row.relative, low), high) if math.isfinite(row.relative) else high for row in rows]
    axes.plot(heights, color="0.8", linewidth=1, zorder=1)
    if any(row.tolerance for row in rows):
        limits = [min(max(row.tolerance, low), high) for row in rows]
        axes.plot(limits, "--", drawstyle="steps-mid", color="0.35", linewidth=1, label="tolerance")
    by_style: dict[tuple[str, str, str], list[int]] = {}
    for depth, row in enumerate(rows):
        by_style.setdefault(_style(row), []).append(depth)
    for (label, marker, color), depths in by_style.items():
        axes.scatter(depths, [heights[depth] for depth in depths], 24, color, marker=marker, label=label, zorder=2)


def _range(rows: Sequence[Row]) -> tuple[float, float]:
    """The lowest and the highest point of the plot, with a margin around the errors and the tolerances."""
    values = [value for row in rows for value in (row.relative, row.tolerance) if 0 < value < math.inf] or [1.0]
    return max(min(values) / 4, 1e-30), min(max(values) * 4, 1e30)


def _draw_labels(axes: "Axes", rows: Sequence[Row]) -> None:
    """Name the outputs along the axis, and mark the first that diverges."""
    title = "All outputs agree"
    for depth, row in enumerate(rows):
        if not row.ok:
            axes.axvline(depth, color="tab:red", linewidth=1, alpha=0.4, zorder=0)
            title = f"First divergence: {_label(row)}"
            break
    axes.set_title(title, parse_math=False)
    ticks = range(0, len(rows), math.ceil(len(rows) / _MOST_LABELS))
    axes.set_xticks(ticks, [_label(rows[depth]) for depth in ticks], rotation=45, ha="right", size=8, parse_math=False)
    axes.grid(axis="y", color="0.92")
    axes.set_axisbelow(True)


def _signature(picture: bytes) -> tuple[bytes, bool]:
    """What two plots of one format share: their first bytes, and matplotlib's name if the format records it."""
    return picture[:3], b"matplotlib" in picture.lower()


def _style(row: Row) -> tuple[str, str, str]:
    """The legend's label, the marker and the colour of a row."""
    if not math.isfinite(row.relative) and not row.ok:
        return "no finite error", "^", "tab:red"
    if not row.ok:
        return "differs", "X", "tab:red"
    return ("agrees", "o", "tab:blue") if row.relative else ("equal", "v", "tab:blue")


def _label(row: Row) -> str:
    name = printable(row.name)
    return name if len(name) <= _LONGEST_LABEL else f"...{name[-_LONGEST_LABEL:]}"
