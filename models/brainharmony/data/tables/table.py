"""A table of numbers, and which of its axes the regions run along."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Names = tuple[str, ...]


class TableError(Exception):
    """What is wrong with a table. `read_table` adds the file's name."""


@dataclass(frozen=True)
class Table:
    values: NDArray[np.float32]
    row_labels: tuple[Names, ...] = ()
    """Each column of labels, such as region names and hemispheres."""
    column_labels: tuple[Names, ...] = ()

    def __post_init__(self) -> None:
        for axis, labels in (("rows", self.row_labels), ("columns", self.column_labels)):
            for names in filter(_misnumbered, labels):
                raise TableError(f"its {axis} are numbered but out of order, from {list(names[:4])}; sort them")

    def transposed(self) -> Self:
        return type(self)(np.ascontiguousarray(self.values.T), self.column_labels, self.row_labels)

    @property
    def row_names(self) -> Names:
        """The labels that best tell the rows apart."""
        return max(self.row_labels, key=lambda names: len(set(names)), default=())

    def has_rows_in_another_order(self, expected: Names) -> bool:
        return any(names != expected and sorted(names) == sorted(expected) for names in self.row_labels)

    @property
    def size(self) -> str:
        return "{} rows by {} columns of numbers".format(*self.values.shape)


def _misnumbered(names: Names) -> bool:
    """Whether names such as `Mode_1`, `Mode_10`, `Mode_2` count up by one, but not in that order."""
    found = [match for name in names if (match := re.fullmatch("([^0-9]*)([0-9]{1,9})", name))]
    if len(found) != len(names) or len({match[1] for match in found}) != 1:
        return False
    numbers = [int(match[2]) for match in found]
    return numbers != sorted(numbers) == list(range(min(numbers), min(numbers) + len(numbers)))
