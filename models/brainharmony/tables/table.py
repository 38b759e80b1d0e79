"""A table of numbers, and which of its axes the regions run along."""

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

    def transposed(self) -> Self:
        return type(self)(np.ascontiguousarray(self.values.T), self.column_names, self.row_names)

    @property
    def size(self) -> str:
        return "{} rows by {} columns of numbers".format(*self.values.shape)


def in_another_order(names: tuple[str, ...], expected: tuple[str, ...]) -> bool:
    return names != expected and sorted(names) == sorted(expected)
