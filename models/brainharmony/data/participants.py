"""Reading a value for each subject, such as its class or its family, from a `participants.tsv`."""

import re
from collections.abc import Mapping

from brainharmony.aliases import Source
from brainharmony.data.content import ContentError, decode, naming, read_bytes
from brainharmony.data.records import parse_records
from brainharmony.data.tables.cells import decimal_mark, describe_bad_cell, is_number, parse_number

_ID = "participant_id"
_NO_LABEL = {"", "n/a", "na", "nan", "#n/a", "null"}
_LARGEST = 1e15
# Many studies write nines where they have no value, as ABIDE does with -9999.
_MISSING_CODE = re.compile(r"(-9+|99+)\.0")
_FARTHEST_IN_RANGES = 3


def subject_key(name: str) -> str:
    """A subject's name without its prefix, since `01` and `sub-01` are one subject."""
    return name.removeprefix("sub-")


def read_labels(path: Source, column: str) -> dict[str, str]:
    """Each labelled subject's value in `column`, by `subject_key`."""
    with naming(path):
        if (records := parse_records(decode(read_bytes(path)), [_ID])) is None:
            raise ContentError(f"it has no tab-separated header with {_ID} and a column of labels")
        labels: dict[str, str] = {}
        for line, subject, label in zip(records.rows, records.column(_ID), records.column(column), strict=True):
            if label.casefold() in _NO_LABEL:
                continue
            if not subject:
                raise ContentError(f"line {line} has no {_ID}")
            if not (subject + label).isprintable() or "\N{REPLACEMENT CHARACTER}" in subject + label:
                raise ContentError(f"line {line} holds {subject!r} and {label!r}; save it as plain UTF-8 text")
            if (first := labels.setdefault(subject_key(subject), label)) != label:
                raise ContentError(f"line {line} gives {subject} the label {label!r}, and an earlier one {first!r}")
        return _spelt_alike(labels)


def as_numbers(labels: Mapping[str, str], path: Source) -> dict[str, float]:
    """Parse labels such as ages, with decimal points or decimal commas."""
    texts = {subject: label.replace("\N{MINUS SIGN}", "-") for subject, label in labels.items()}
    with naming(path):
        mark = decimal_mark(list(texts.values()))
        numbers = {subject: parse_number(text, mark) for subject, text in texts.items()}
        for subject, number in numbers.items():
            if not abs(number) < _LARGEST:
                raise ContentError(
                    f"the label of {subject} {describe_bad_cell(texts[subject], mark)}; "
                    "correct it, write n/a, or pass --task classification"
                )
        _refuse_missing_codes(numbers)
    return numbers


def _refuse_missing_codes(numbers: Mapping[str, float]) -> None:
    """Refuse nines that lie far from all other labels, as a code for no value does. An age of 99 passes."""
    nines = {subject: number for subject, number in numbers.items() if _MISSING_CODE.fullmatch(str(float(number)))}
    others = {number for subject, number in numbers.items() if subject not in nines}
    if len(others) < 2:
        return
    low, high = min(others), max(others)
    for subject, number in nines.items():
        if max(low - number, number - high) > _FARTHEST_IN_RANGES * (high - low) or number < 0 <= low:
            raise ContentError(
                f"the label of {subject} is {number:g}, and the others are from {low:g} to {high:g}, so it looks like "
                "a code for no value. Write n/a for it; or if it is real, change it a little, as by 0.001"
            )


def _spelt_alike(labels: dict[str, str]) -> dict[str, str]:
    """Give each value one spelling, as for `1` and `1.0`. Words that differ only in case are refused."""
    spellings: dict[str, str] = {}
    for label in sorted(set(labels.values())):
        first = spellings.setdefault(_plain(label), label)
        if first != label and not is_number(label):
            raise ContentError(f"the labels {first!r} and {label!r} would be two classes; spell them alike")
    return {subject: spellings[_plain(label)] for subject, label in labels.items()}


def _plain(label: str) -> str:
    return label.casefold().removesuffix(".0")
