"""Finding the numbers in delimited text, among titles, headers, names and row numbers.

    Subject 12, resting state          a heading: a title
    region     t1     t2     t3        a heading, which labels the columns
    LH_Vis_1   0.31   0.12   0.77      the body, whose first column labels the rows
    LH_Vis_2   0.05   0.43   0.21

The separator and the decimal mark are found from the cells. The body may start with a row or a column of numbers
that only count the others, and those are labels too. What could be either labels or data is refused.
"""

import csv
import re
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from brainharmony.data.content import ContentError
from brainharmony.data.tables.cells import (
    decimal_mark,
    describe_bad_cell,
    is_missing,
    is_number,
    is_word,
    names_time,
    parse_number,
)
from brainharmony.data.tables.table import Names, Table, describe_holes
from brainharmony.messages import listing

# A comma may be a decimal mark and a space part of a name, so they are tried last.
_SEPARATORS = "\t;|, "


class _TextLine(NamedTuple):
    number: int
    cells: list[str]


class _DataBounds(NamedTuple):
    """Where the data lies in the body: from the row `top` down, in the columns from `left` up to `right`."""

    top: int
    left: int
    right: int


def parse_text(text: str) -> Table:
    """The numbers of a delimited table, with its labels and an account of what was left out."""
    lines, separator = _split_lines(text)
    headings, body = _headings_and_body([line for line in lines if any(line.cells)])
    grid = _as_grid(body)
    if separator == ",":
        _refuse_split_decimals(grid)
    mark = decimal_mark(grid.ravel().tolist())
    values = np.array([[parse_number(cell, mark) for cell in row] for row in grid.tolist()])

    bounds = _find_numbers(grid, values, header=headings[-1].cells if headings else [])
    top, left, right = bounds
    with np.errstate(over="ignore"):
        numbers = values[top:, left:right].astype(np.float32)

    def describe(row: int, column: int) -> str:
        problem = describe_bad_cell(grid[top + row, left + column], mark)
        return f"the cell at line {body[top + row].number}, column {left + column + 1} {problem}"

    missing = np.isnan(numbers)
    missing[missing] = [is_missing(cell) for cell in grid[top:, left:right][missing]]
    hole = describe_holes(numbers, missing, describe)
    _refuse_codes(numbers)

    empty = _empty_lines_among(body[top:], lines)
    return Table(
        numbers,
        row_labels=_row_labels(grid, bounds),
        column_labels=_column_labels(headings, grid, bounds),
        hole=hole,
        left_out=_describe_left_out([*headings, *body[:top]], empty, grid, bounds),
        is_text=True,
        blank_rows=_describe_blank_rows(empty, body[top:], width=grid.shape[1]),
    )


def _split_lines(text: str) -> tuple[list[_TextLine], str]:
    """The cells of each line that is neither blank nor a comment, and the separator between them."""
    lines = re.split(r"\r\n|\r|\n", text.replace("\N{MINUS SIGN}", "-").rstrip("\x1a"))
    by_number = {number: line for number, line in enumerate(lines, 1) if line.strip() and not line.startswith("# ")}
    if not by_number:
        raise ContentError("it is empty")
    separator = _find_separator(list(by_number.values()))
    return [_TextLine(number, _split(line, separator)) for number, line in by_number.items()], separator


def _headings_and_body(lines: list[_TextLine]) -> tuple[list[_TextLine], list[_TextLine]]:
    """The titles and headers at the top, and the lines from the first row of numbers on."""
    width = _usual_width(lines)
    for index, line in enumerate(lines):
        if not _is_heading(line.cells, width):
            return lines[:index], lines[index:]
    raise ContentError("it holds no rows of numbers")


def _usual_width(lines: list[_TextLine]) -> int:
    """The number of cells that most lines have. In a tie the later lines decide, since headings come first."""
    return Counter(len(line.cells) for line in reversed(lines)).most_common(1)[0][0]


def _row_labels(grid: NDArray[np.object_], bounds: _DataBounds) -> tuple[Names, ...]:
    """The columns on either side of the data."""
    top, left, right = bounds
    columns = [*grid[top:, :left].T, *grid[top:, right:].T]
    return _best_labels([tuple(column) for column in columns if any(column)])


def _column_labels(headings: list[_TextLine], grid: NDArray[np.object_], bounds: _DataBounds) -> tuple[Names, ...]:
    """The lines above the data that have a cell for each of its columns."""
    top, left, right = bounds
    # A header may lack the cells above the row names.
    above = [cells[left:right] if len(cells) >= right else cells for _, cells in headings]
    above += grid[:top, left:right].tolist()
    return _best_labels([tuple(cells) for cells in above if len(cells) == right - left])


def _empty_lines_among(data: list[_TextLine], lines: list[_TextLine]) -> list[_TextLine]:
    """The lines between the first and the last row of data that have nothing but separators."""
    first, last = data[0].number, data[-1].number
    return [line for line in lines if first < line.number < last and not any(line.cells)]


def _describe_left_out(
    label_lines: list[_TextLine], empty: list[_TextLine], grid: NDArray[np.object_], bounds: _DataBounds
) -> str:
    """Say which lines and columns are not among the numbers."""
    label_columns = [*range(bounds.left), *range(bounds.right, grid.shape[1])]
    labels = [f"line {line.number}" for line in label_lines]
    labels += [f"column {column + 1}" for column in label_columns if any(grid[:, column])]
    clauses = []
    if labels:
        clauses.append(f"{listing(labels)} as labels")
    if empty:
        clauses.append(f"the rows of empty cells at line {listing(line.number for line in empty)}")
    return ", and ".join(clauses)


def _describe_blank_rows(empty: list[_TextLine], data: list[_TextLine], width: int) -> str:
    """Say which empty lines could stand for missing rows, as pandas writes a censored volume as empty cells."""
    full_width = [line.number for line in empty if len(line.cells) >= width]
    # An empty line after every row is only spacing.
    is_spacing = len({after.number - before.number for before, after in pairwise(data)}) == 1
    if not full_width or is_spacing:
        return ""
    return f"line {listing(full_width)} has only empty cells"


def _best_labels(labels: list[Names]) -> tuple[Names, ...]:
    """Prefer distinct names, since numbers beside them may only be the rows' places before a sort."""
    distinct_names = [names for names in labels if is_word(names[0]) and len(set(names)) == len(names)]
    return tuple(distinct_names or labels)


def _refuse_codes(numbers: NDArray[np.float32]) -> None:
    """Refuse whole numbers at the edge of fractional data. They may be ids, which would pass for one more sample."""
    is_whole = numbers == np.round(numbers)
    for line, table, whole in (("row", numbers, is_whole), ("column", numbers.T, is_whole.T)):
        for edge, at in (("first", 0), ("last", -1)):
            could_be_ids = len(table) > 2 and table.shape[1] >= 6 and whole[at].all() and np.ptp(table[at])
            if could_be_ids and np.delete(whole, at, axis=0).mean() < 0.1:
                raise ContentError(
                    f"its {edge} {line} of numbers holds only whole ones, so it could be labels or data; "
                    "remove it, or save the table as .npy"
                )


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = line.strip()
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        return [line]


def _find_separator(lines: list[str]) -> str:
    """The first separator that cuts at least half of the last few lines into cells that are mostly numbers."""
    sample = [line for line in lines if re.search("[0-9]", line)][-9:]
    for separator in _SEPARATORS:
        rows = [_split(line, separator) for line in sample]
        numeric = [len(row) > 1 and 2 * sum(map(is_word, row)) <= len(row) and any(row) for row in rows]
        if 2 * sum(numeric) >= max(len(sample), 1):
            return separator
    raise ContentError("it holds no columns of numbers separated by commas, tabs, semicolons, bars or spaces")


def _is_heading(cells: list[str], width: int) -> bool:
    """A title or a header has words and few numbers. A row of data with one bad cell must not pass as one."""
    numbers = sum(is_number(cell) or cell.lower() in ("n/a", "na", "nan") for cell in cells)
    return any(map(is_word, cells)) and 2 * numbers < width - 1


def _as_grid(body: list[_TextLine]) -> NDArray[np.object_]:
    """The cells of the body as a rectangle of text."""
    width = _usual_width(body)
    grid = np.full((len(body), width), "", object)
    for index, (line, cells) in enumerate(body):
        if index == 0 and cells == [str(number) for number in range(1, width)]:
            cells = ["", *cells]  # R writes no header cell above its row names.
        if len(cells) < width or any(cells[width:]):
            raise ContentError(f"line {line} has {len(cells)} cells, but the other rows have {width}")
        grid[index] = cells[:width]
    return grid


def _refuse_split_decimals(grid: NDArray[np.object_]) -> None:
    """Refuse unquoted decimal commas. Only their leading zeros tell `0,05,1,25` from four whole numbers."""
    cells = grid[:, 1:].ravel().tolist()
    if not any("." in cell for cell in cells) and any(re.fullmatch("0[0-9]+|-0", cell) for cell in cells):
        raise ContentError("commas mark both its columns and its decimals; save it with decimal points")


def _find_numbers(grid: NDArray[np.object_], values: NDArray[np.float64], header: list[str]) -> _DataBounds:
    """Find the data by taking labels off the body's edges: first on the right, then on the left, then on top."""
    left, right = 0, _end_of_data(grid, values, header)
    while left < right and _is_names(grid[:, left]):
        left += 1
    if left == right:
        raise ContentError("it holds no columns of numbers")
    # The corner cell of a header may be empty, or name a column of row numbers.
    corner = int(np.isnan(values[0, left]))
    top = int(_is_numbering(values[:, left + corner : right]))
    while left < right - 1 and (_is_names(grid[top:, left]) or _is_numbering(values[top:, left:right].T)):
        left += 1
    return _DataBounds(top, left, right)


def _end_of_data(grid: NDArray[np.object_], values: NDArray[np.float64], header: list[str]) -> int:
    """The column after the last one of data. Names, empty columns and a column of times may follow the data."""
    end: int = grid.shape[1]
    while end > 0 and _is_names(grid[:, end - 1]):
        if any(header[end - 1 : end]) and not any(grid[:, end - 1]):
            raise ContentError(f"column {end}, {header[end - 1][:40]!r}, is empty; write n/a in a missing region")
        end -= 1
    if len(header) >= end > 1 and names_time(header[end - 1]) and _is_even_ramp(values[:, end - 1]):
        end -= 1
    return end


def _is_names(column: NDArray[np.object_]) -> bool:
    return not any(column) or 2 * sum(map(is_word, column)) > len(column)


def _is_numbering(lines: NDArray[np.float64]) -> bool:
    """Whether the first line numbers the cells of the others: by count, by time, or by atlas label."""
    if len(lines) < 2 or lines.shape[1] < 2 or not np.isfinite(lines[0]).all() or _is_even_ramp(lines[-1]):
        return False
    first, rest = lines[0], lines[1:]
    if np.array_equal(first - first[0], np.arange(len(first))) and first[0] in (0, 1):
        return True
    if len(first) < 6:
        return False
    labels = (first == np.round(first)).all() and len(set(first)) == len(first)
    return bool(_is_even_ramp(first) or (labels and (rest != np.round(rest)).mean() > 0.5))


def _is_even_ramp(line: NDArray[np.float64]) -> bool:
    """Whether the numbers rise in equal steps, as times do."""
    with np.errstate(all="ignore"):
        steps = np.diff(line)
        # Times are often rounded, as in 0.7, 1.5, 2.2.
        return bool(len(steps) > 1 and np.all(np.abs(steps - steps.mean()) < 0.15 * steps.mean()))
