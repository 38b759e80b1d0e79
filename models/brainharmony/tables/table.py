"""A table of numbers, and which of its axes the regions run along."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray


class TableError(Exception):
    """What is wrong with a table. `read_table` adds the file's name."""


@dataclass(frozen=True)
class Table:
    values: NDArray[np.float32]
    row_names: tuple[str, ...] = ()
    column_names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for axis, names in (("rows", self.row_names), ("columns", self.column_names)):
            if _misnumbered(names):
                raise TableError(f"its {axis} are numbered but out of order, from {list(names[:4])}; sort them")

    def transposed(self) -> Self:
        return type(self)(np.ascontiguousarray(self.values.T), self.column_names, self.row_names)

    @property
    def size(self) -> str:
        return "{} rows by {} columns of numbers".format(*self.values.shape)


def _misnumbered(names: tuple[str, ...]) -> bool:
    """Whether names such as `Mode_1`, `Mode_10`, `Mode_2` count up by one, but not in that order."""
    found = [match for name in names if (match := re.fullmatch("([^0-9]*)([0-9]{1,9})", name))]
    if len(found) != len(names) or len({match[1] for match in found}) != 1:
        return False
    numbers = [int(match[2]) for match in found]
    return numbers != sorted(numbers) == list(range(min(numbers), min(numbers) + len(numbers)))


def in_another_order(names: tuple[str, ...], expected: tuple[str, ...]) -> bool:
    return names != expected and sorted(names) == sorted(expected)
