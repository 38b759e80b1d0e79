"""A table of numbers, and which of its axes the regions run along."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from brainharmony.data.content import ContentError

Names = tuple[str, ...]
Picks = Sequence[int | None]
"""The row of each wanted region, or None for one that is absent."""


@dataclass(frozen=True)
class Table:
    values: NDArray[np.float32]
    row_labels: tuple[Names, ...] = ()
    """Each column of labels, such as region names and hemispheres."""
    column_labels: tuple[Names, ...] = ()
    hole: str = ""
    """Where the first NaN is, if whole rows or columns are missing. No other value is NaN."""
    left_out: str = ""
    """Which lines and columns of a text file are not among the values."""
    is_text: bool = False
    tr: float | None = None
    """The repetition time of a CIFTI file, whose rows are known to be regions."""
    blank_rows: str = ""
    """A clause on the rows of only empty cells that were left out, if they could stand for missing ones."""
    blank_columns: str = ""

    def __post_init__(self) -> None:
        for axis, labels in (("rows", self.row_labels), ("columns", self.column_labels)):
            for names in labels:
                if _misnumbered(names):
                    raise ContentError(f"its {axis} are numbered but out of order, from {list(names[:4])}; sort them")

    def transposed(self) -> Self:
        values = np.ascontiguousarray(self.values.T)
        table = replace(self, values=values, row_labels=self.column_labels, column_labels=self.row_labels)
        return replace(table, blank_rows=self.blank_columns, blank_columns=self.blank_rows)

    def take(self, picks: Picks, names: Names) -> Self:
        """These rows, in this order, with NaN for an absent one. `names` has a name for every row, or is empty."""
        absent = np.full(self.values.shape[1], np.nan, np.float32)
        values = np.stack([absent if row is None else self.values[row] for row in picks])
        if not names or is_numbering(names):
            return replace(self, values=values, row_labels=())
        taken = tuple(f"number {at + 1}" if row is None else names[row] for at, row in enumerate(picks))
        return replace(self, values=values, row_labels=(taken,))

    @property
    def row_names(self) -> Names:
        """The labels that best tell the rows apart."""
        return max(self.row_labels, key=lambda names: len(set(names)), default=())

    def has_rows_in_another_order(self, expected: Names) -> bool:
        return any(names != expected and sorted(names) == sorted(expected) for names in self.row_labels)

    @property
    def size(self) -> str:
        return "{} rows by {} columns of numbers".format(*self.values.shape)


def describe_holes(values: NDArray[np.float32], missing: NDArray[np.bool_], describe: Callable[[int, int], str]) -> str:
    """Refuse any value that is not finite, unless its whole row or column is `missing`; then describe the first."""
    bad = ~np.isfinite(values)
    stray = bad & ~missing.all(axis=0) & ~missing.all(axis=1, keepdims=True)
    if stray.any() or bad.all():
        raise ContentError(describe(*np.argwhere(stray if stray.any() else bad)[0]))
    return describe(*np.argwhere(bad)[0]) if bad.any() else ""


def is_numbering(names: Names) -> bool:
    """Whether names such as `ROI_1`, `ROI_2` say no more than their places do. So do no names at all."""
    return len({re.sub("[0-9]+", "", name) for name in names}) <= 1


def _misnumbered(names: Names) -> bool:
    """Whether names such as `Mode_1`, `Mode_10`, `Mode_2` count up by one, but not in that order."""
    found = [match for name in names if (match := re.fullmatch("([^0-9]*)([0-9]{1,9})", name))]
    if len(found) != len(names) or len({match[1] for match in found}) != 1:
        return False
    numbers = [int(match[2]) for match in found]
    counting_up = list(range(min(numbers), min(numbers) + len(numbers)))
    return sorted(numbers) == counting_up and numbers != counting_up
