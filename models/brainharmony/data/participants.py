"""Reading each subject's class from a `participants.tsv`."""

import csv
import io

from brainharmony.aliases import Source
from brainharmony.data.content import ContentError, decode, naming, read_bytes
from brainharmony.messages import listing

_ID = "participant_id"
_NO_LABEL = {"", "n/a", "na", "nan", "#n/a", "null"}


def subject_key(name: str) -> str:
    """`01` and `sub-01` are one subject."""
    return name.removeprefix("sub-")


def read_labels(path: Source, column: str) -> dict[str, str]:
    """Each labelled subject's value in `column`, by `subject_key`."""
    with naming(path):
        header, rows = _rows(decode(read_bytes(path)))
        if (count := header.count(_column_key(column))) != 1:
            problem = "more than one" if count else "no"
            raise ContentError(f"it has {problem} column {column!r}; its columns are {listing(header, 20)}")
        labels: dict[str, str] = {}
        for line, cells in rows:
            if len(cells) < len(header) or any(cells[len(header) :]):
                raise ContentError(f"line {line} has {len(cells)} cells, but the header has {len(header)}")
            subject, label = cells[header.index(_ID)], cells[header.index(_column_key(column))]
            if label.casefold() in _NO_LABEL:
                continue
            if not subject:
                raise ContentError(f"line {line} has no {_ID}")
            if not (subject + label).isprintable() or "\N{REPLACEMENT CHARACTER}" in subject + label:
                raise ContentError(f"line {line} holds {subject!r} and {label!r}; save it as plain UTF-8 text")
            if (first := labels.setdefault(subject_key(subject), label)) != label:
                raise ContentError(f"line {line} gives {subject} the label {label!r}, and an earlier one {first!r}")
        _refuse_two_spellings(sorted(set(labels.values())))
    return labels


def _column_key(name: str) -> str:
    return "_".join(name.casefold().split())


def _rows(text: str) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header, and the numbered rows below it. Spreadsheets may save with commas or semicolons."""
    for separator in "\t,;|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [" ".join(cell.split()) for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise ContentError(f"line {reader.line_num} cannot be read: {error}") from None
        for index, (_, cells) in enumerate(rows):
            header = [_column_key(cell) for cell in cells]
            if _ID in header and len(header) > 1:
                while not header[-1]:
                    header.pop()
                return header, [row for row in rows[index + 1 :] if any(row[1]) and row[1] != cells]
    raise ContentError(f"it has no tab-separated header with {_ID} and a column of labels")


def _refuse_two_spellings(labels: list[str]) -> None:
    seen: dict[str, str] = {}
    for label in labels:
        if (first := seen.setdefault(label.casefold().removesuffix(".0"), label)) != label:
            raise ContentError(f"the labels {first!r} and {label!r} would be two classes; spell them alike")
