"""Finding the numbers in delimited text, among titles, headers, names and row numbers."""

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
    line: int
    cells: list[str]


def parse_text(text: str) -> Table:
    lines = re.split(r"\r\n|\r|\n", text.replace("\N{MINUS SIGN}", "-").rstrip("\x1a"))
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip() and line[:2] != "# "]
    if not numbered:
        raise ContentError("it is empty")
    separator = _find_separator([line for _, line in numbered])
    rows = [_TextLine(number, cells) for number, line in numbered if any(cells := _split(line, separator))]
    width = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
    start = next((index for index, row in enumerate(rows) if not _is_heading(row.cells, width)), len(rows))
    header, body = rows[start - 1].cells if start else [], rows[start:]
    if not body:
        raise ContentError("it holds no rows of numbers")

    grid = _as_grid(body)
    if separator == ",":
        _refuse_split_decimals(grid)
    mark = decimal_mark(grid.ravel().tolist())
    values = np.array([[parse_number(cell, mark) for cell in row] for row in grid.tolist()])
    top, left, right = _find_numbers(grid, values, header)
    with np.errstate(over="ignore"):
        numbers = values[top:, left:right].astype(np.float32)

    def describe(row: int, column: int) -> str:
        problem = describe_bad_cell(grid[top + row, left + column], mark)
        return f"the cell at line {body[top + row].line}, column {left + column + 1} {problem}"

    missing = np.isnan(numbers)
    missing[missing] = [is_missing(cell) for cell in grid[top:, left:right][missing]]
    hole = describe_holes(numbers, missing, describe)
    _refuse_codes(numbers)
    columns = [tuple(column) for column in (*grid[top:, :left].T, *grid[top:, right:].T) if any(column)]
    # A header may lack the cells above the row names.
    headers = [tuple(cells[left:right] if len(cells) >= right else cells) for _, cells in rows[:start]]
    headers = [names for names in (*headers, *map(tuple, grid[:top, left:right])) if len(names) == right - left]
    dropped = [f"line {row.line}" for row in rows[: start + top]]
    dropped += [f"column {at + 1}" for at in (*range(left), *range(right, grid.shape[1])) if any(grid[:, at])]
    left_out = [f"{listing(dropped)} as labels"] if dropped else []
    filled = {row.line for row in body}
    if empty := [number for number, _ in numbered if body[top].line < number < body[-1].line and number not in filled]:
        left_out.append(f"the rows of empty cells at line {listing(empty)}")
    # pandas writes a censored volume as a full row of empty cells. One after every row is only spacing.
    blank = [number for number in empty if len(_split(lines[number - 1], separator)) >= grid.shape[1]]
    is_spacing = len({after.line - before.line for before, after in pairwise(body[top:])}) == 1
    blank_rows = f"line {listing(blank)} has only empty cells" if blank and not is_spacing else ""
    labels = _telling(columns), _telling(headers)
    return Table(numbers, *labels, hole, ", and ".join(left_out), is_text=True, blank_rows=blank_rows)


def _telling(labels: list[Names]) -> tuple[Names, ...]:
    """Prefer distinct names, since numbers beside them may only be the rows' places before a sort."""
    return tuple([names for names in labels if is_word(names[0]) and len(set(names)) == len(names)] or labels)


def _refuse_codes(numbers: NDArray[np.float32]) -> None:
    """Whole numbers at the edge of fractional data may be ids, which would pass for one more sample."""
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
    width = Counter(len(row.cells) for row in reversed(body)).most_common(1)[0][0]
    grid = np.full((len(body), width), "", object)
    for index, (line, cells) in enumerate(body):
        if index == 0 and cells == [str(number) for number in range(1, width)]:
            cells = ["", *cells]  # R writes no header cell above its row names.
        if len(cells) < width or any(cells[width:]):
            raise ContentError(f"line {line} has {len(cells)} cells, but the other rows have {width}")
        grid[index] = cells[:width]
    return grid


def _refuse_split_decimals(grid: NDArray[np.object_]) -> None:
    """Unquoted `0,05,1,25` would pass as twice as many whole numbers, but for the zeros that lead some."""
    cells = grid[:, 1:].ravel().tolist()
    if not any("." in cell for cell in cells) and any(re.fullmatch("0[0-9]+|-0", cell) for cell in cells):
        raise ContentError("commas mark both its columns and its decimals; save it with decimal points")


def _find_numbers(grid: NDArray[np.object_], values: NDArray[np.float64], header: list[str]) -> tuple[int, int, int]:
    """Return the first row, and the range of columns, that hold data instead of labels."""
    left, right = 0, grid.shape[1]
    while left < right and _is_names(grid[:, right - 1]):
        if any(header[right - 1 : right]) and not any(grid[:, right - 1]):
            raise ContentError(f"column {right}, {header[right - 1][:40]!r}, is empty; write n/a in a missing region")
        right -= 1
    if len(header) >= right > 1 and names_time(header[right - 1]) and _is_even_ramp(values[:, right - 1]):
        right -= 1
    while left < right and _is_names(grid[:, left]):
        left += 1
    if left == right:
        raise ContentError("it holds no columns of numbers")
    # The corner cell of a header may be empty, or name a column of row numbers.
    corner = int(np.isnan(values[0, left]))
    top = int(_is_numbering(values[:, left + corner : right]))
    while left < right - 1 and (_is_names(grid[top:, left]) or _is_numbering(values[top:, left:right].T)):
        left += 1
    return top, left, right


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
    with np.errstate(all="ignore"):
        steps = np.diff(line)
        # Times are often rounded, as in 0.7, 1.5, 2.2.
        return bool(len(steps) > 1 and np.all(np.abs(steps - steps.mean()) < 0.15 * steps.mean()))
