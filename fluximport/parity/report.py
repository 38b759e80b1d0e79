"""The outcome of a comparison, as data and as a table."""

import math
import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fluximport.parity.row import Row
from fluximport.storage.output import StorageOptions
from fluximport.text import listing, printable

_WIDTH = 110


@dataclass(frozen=True, repr=False)
class Report:
    """What `compare_traces` found. Print it to see a table and a verdict. Its truth value is `ok`.

    Attributes:
        rows: One row for each compared output, in the order of execution. A row has `module`, the PyTorch module;
            `name` and `twin`, the array's names in the two traces; `absolute`, the largest difference; `relative`,
            that over the largest magnitude in the first array; `tolerance`, the largest `relative` that passes;
            `problem`, why the row fails; and `ok`.
        input_agreed: Whether the first layer that diverges still had the right input. If True, the fault is in that
            layer, and if False, it is in a function before it. It is None if that is unknown.
        hint: The likely cause of that divergence and its fix, if one is known.

    Examples:
        >>> report = fx.compare_traces({"fc": [1.0, 2.0], "out": [4.0]}, {"fc": [1.0, 2.0], "out": [5.0]})
        >>> [(row.name, row.relative, row.ok) for row in report.rows]
        [('fc', 0.0, True), ('out', 0.25, False)]
    """

    rows: Sequence[Row]
    input_agreed: bool | None = None
    hint: str | None = None
    _left_out: Mapping[str, Sequence[str]] = field(default_factory=dict)
    _notes: Sequence[str] = ()

    @property
    def ok(self) -> bool:
        """Whether everything that was compared agrees. It says nothing of the `unmatched` modules."""
        return self.first is None

    @property
    def first(self) -> str | None:
        """The first PyTorch module that diverges, or None."""
        return next((row.module for row in self.rows if not row.ok), None)

    @property
    def compared(self) -> list[str]:
        """The PyTorch modules that were compared."""
        return list(dict.fromkeys(row.module for row in self.rows))

    @property
    def unmatched(self) -> list[str]:
        """The modules of either trace that were not compared. The printed report says why."""
        return list(dict.fromkeys(name for names in self._left_out.values() for name in names))

    def plot(self, path: str | os.PathLike[str], *, storage_options: StorageOptions = None) -> None:
        """Draw each output's relative error against its depth. This needs matplotlib, from `fluximport[plot]`.

        Args:
            path: A local path or an fsspec URL. Its ending, such as `.png`, `.svg` or `.pdf`, gives the format.
            storage_options: For a URL, the options of its fsspec file system.
        """
        from fluximport.parity.plot import plot

        plot(self.rows, path, storage_options)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return f"<Report: {len(self.rows)} compared, {'all agree' if self.ok else f'{self.first!r} diverges first'}>"

    def __str__(self) -> str:
        remarks = [f"{why} ({len(names)}): {listing(names)}" for why, names in self._left_out.items() if names]
        parts = [table(self.rows), _wrapped([*remarks, *self._notes]), _wrapped(list(self._verdict()))]
        return "\n\n".join(filter(None, parts))

    def _verdict(self) -> Iterator[str]:
        failed = [row for row in self.rows if not row.ok]
        if not failed:
            yield f"All {len(self.rows)} compared outputs agree."
            return
        yield f"{len(failed)} of {len(self.rows)} compared outputs differ. The first to diverge is {failed[0].name}."
        if self.input_agreed:
            yield "Its input still agreed, so the fault is in this layer."
        elif self.input_agreed is not None:
            yield "Its input already differed, so the fault is in a function between the layers before it and this one."
        if self.hint:
            yield f"Likely cause: {self.hint}"


def table(rows: Sequence[Row]) -> str:
    """The rows as padded text, in which no name is cut. The twins' names are left out where they add nothing."""
    columns = [["name", *(printable(row.name) for row in rows)]]
    if any(row.name != row.twin for row in rows):
        columns.append(["twin", *(printable(row.twin) for row in rows)])
    columns.append(["absolute", *(_number(row, row.absolute) for row in rows)])
    columns.append(["relative", *(_number(row, row.relative) for row in rows)])
    columns.append(["", *(row.problem or "ok" for row in rows)])
    padded = [_padded(column) for column in columns]
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*padded, strict=True))


def _number(row: Row, error: float) -> str:
    """One of a row's errors as text. Arrays of different shapes have none."""
    return "-" if math.isinf(row.absolute) else f"{error:.1e}"


def _padded(column: list[str]) -> list[str]:
    width = max(map(len, column))
    return [cell.ljust(width) for cell in column]


def _wrapped(paragraphs: Sequence[str]) -> str:
    wrapper = textwrap.TextWrapper(_WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    return "\n".join(wrapper.fill(printable(paragraph)) for paragraph in paragraphs)
