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
    """What `compare_traces` found. Print it to see a table and a verdict.

    Attributes:
        rows: One `Row` for each compared output, in the order of execution.
        input_agreed: Whether the first layer that diverges still had the right input. None if that is unknown.
        hint: The likely cause of that divergence and its fix, if one is known.
    """

    rows: Sequence[Row]
    input_agreed: bool | None = None
    hint: str | None = None
    _left_out: Mapping[str, Sequence[str]] = field(default_factory=dict)
    _notes: Sequence[str] = ()

    @property
    def ok(self) -> bool:
        """Whether everything that was compared agrees."""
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
        """Draw relative error against depth, into a PNG, SVG or PDF file. It needs `fluximport[plot]`."""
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
    """Plain padded text, so that no name is cut. The second name is left out where it adds nothing."""
    has_twins = any(row.name != row.twin for row in rows)
    lines = [("name", "twin" * has_twins, "absolute", "relative", "")]
    for row in rows:
        numbers = ("-" if math.isinf(row.absolute) else f"{value:.1e}" for value in (row.absolute, row.relative))
        lines.append(
            (printable(row.name), printable(row.twin) * has_twins, next(numbers), next(numbers), row.problem or "ok")
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(c.ljust(w) for c, w in zip(line, widths, strict=True) if w).rstrip() for line in lines)


def _wrapped(paragraphs: Sequence[str]) -> str:
    wrapper = textwrap.TextWrapper(_WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    return "\n".join(wrapper.fill(printable(paragraph)) for paragraph in paragraphs)
