"""Reading a table of text with named columns, such as `participants.tsv` or an atlas's `dseg.tsv`."""

import csv
import io
from collections.abc import Collection
from dataclasses import dataclass

from brainharmony.data.content import ContentError
from brainharmony.messages import listing


@dataclass(frozen=True)
class NamedColumns:
    header: list[str]
    rows: dict[int, list[str]]
    """The cells of each row, by its line number."""

    def column(self, name: str) -> list[str]:
        if (count := self.header.count(_column_key(name))) != 1:
            problem = "more than one" if count else "no"
            raise ContentError(f"it has {problem} column {name!r}; its columns are {listing(self.header, 20)}")
        at = self.header.index(_column_key(name))
        return [cells[at] for cells in self.rows.values()]


def parse_records(text: str, keys: Collection[str]) -> NamedColumns | None:
    """The rows below the first line that names one of `keys`. Spreadsheets may save with commas or semicolons."""
    for separator in "\t,;|":
        lines = _read_lines(text, separator)
        for index, (_, names) in enumerate(lines):
            if len(names) >= 2 and any(_column_key(name) in keys for name in names):
                return _below_header(names, lines[index + 1 :])
    return None


def _read_lines(text: str, separator: str) -> list[tuple[int, list[str]]]:
    """The number and the cells of each line."""
    reader = csv.reader(io.StringIO(text.rstrip("\x1a"), newline=""), delimiter=separator, skipinitialspace=True)
    try:
        return [(reader.line_num, [" ".join(cell.split()) for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise ContentError(f"line {reader.line_num} cannot be read: {error}") from None


def _below_header(names: list[str], lines: list[tuple[int, list[str]]]) -> NamedColumns:
    """The table under the header `names`, without empty lines and repeats of the header."""
    header = [_column_key(name) for name in names]
    while not header[-1]:
        header.pop()
    rows = {line: cells for line, cells in lines if any(cells) and cells != names}
    for line, cells in rows.items():
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise ContentError(f"line {line} has {len(cells)} cells, but the header has {len(header)}")
    return NamedColumns(header, rows)


def _column_key(name: str) -> str:
    return "_".join(name.casefold().split())
