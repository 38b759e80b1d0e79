"""What the text of a cell means."""

import re
from collections.abc import Sequence

from brainharmony.data.content import ContentError

_MISSING = re.compile(
    r"|[-?.]|[+-]?(nan|inf|infinity)|n/?a|null|none|missing|censored|scrubbed|excluded|#(n/a|nv|[a-z/0]+[!?])",
    re.IGNORECASE,
)
_TIME_NAME = re.compile(r"(time|times|timestamp|seconds|onset|volume|frame|index)([ _(\[].{0,8})?", re.IGNORECASE)
_EXPONENT = r"(?:[eE][+-]?[0-9]+)?"


def _number_pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{grouping}][0-9]{{3}})+)"
    return re.compile(rf"[+-]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+){_EXPONENT}")


_SPACERS = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_GROUPING = {".": f",{_SPACERS}", ",": f".{_SPACERS}"}
_NUMBER = {mark: _number_pattern(mark, grouping) for mark, grouping in _GROUPING.items()}
_TO_PYTHON = {mark: str.maketrans(mark, ".", grouping) for mark, grouping in _GROUPING.items()}


def is_number(cell: str) -> bool:
    return bool(_NUMBER["."].fullmatch(cell) or _NUMBER[","].fullmatch(cell))


def is_missing(cell: str) -> bool:
    """Whether a cell says that it has no value. An infinite value is a fault, and does not."""
    return bool(_MISSING.fullmatch(cell)) and "inf" not in cell.lower()


def names_time(cell: str) -> bool:
    return bool(_TIME_NAME.fullmatch(cell))


def is_word(cell: str) -> bool:
    """Whether a cell is a name: neither a number nor a way to say that one is missing."""
    return not is_number(cell) and not _MISSING.fullmatch(cell)


def decimal_mark(cells: Sequence[str]) -> str:
    """Settle on one decimal mark for the whole table."""
    with_comma = [cell for cell in cells if "," in cell and is_number(cell)]
    if not with_comma:
        return "."
    if any(not _NUMBER["."].fullmatch(cell) for cell in with_comma):
        return ","
    if any("." in cell for cell in cells):
        return "."
    raise ContentError(
        f"the comma in {with_comma[0]!r} could mark decimals or thousands; "
        "save the table with decimal points and no thousands separator"
    )


def parse_number(cell: str, mark: str) -> float:
    """The cell's value, or NaN if it has none."""
    return float(cell.translate(_TO_PYTHON[mark])) if _NUMBER[mark].fullmatch(cell) else float("nan")


def describe_bad_cell(cell: str, mark: str) -> str:
    if not cell:
        return "is empty"
    if cell.lower().lstrip("+-") == "nan":
        return "is NaN"
    if _NUMBER[mark].fullmatch(cell):
        return f"is {cell[:40]!r}, which is too large for float32"
    if is_number(cell):
        return f"is {cell[:40]!r}, but other cells have {mark!r} as their decimal mark"
    return f"is {cell[:40]!r}, which is not a finite number"
