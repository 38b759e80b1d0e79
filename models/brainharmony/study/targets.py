"""What a study predicts: a class, or a quantity such as an age."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from brainharmony.aliases import Source
from brainharmony.data.participants import as_numbers
from brainharmony.data.tables.cells import is_number
from brainharmony.errors import InputError
from brainharmony.messages import listing, note

Task = Literal["classification", "regression"]

_QUANTITY_STRATA = 5
# More digits than this could as well be a rating, or the ages of children.
_MOST_CODES = 4
# A quantity may come with its unit, or be capped, as in `25 years` or `89+`.
_QUANTITY = re.compile(r"[<>]?=? ?[0-9]+([.,][0-9]+)?(\+| ?[yY](rs?|ears?)?)?")


@dataclass(frozen=True)
class PredictionTarget:
    classes: tuple[str, ...]
    """Empty for a quantity."""
    truth: Mapping[str, float]
    """Each subject's quantity, or the number of its class."""

    def strata(self) -> dict[str, str]:
        """What each fold should have its share of: the classes, or the fifths of a quantity's range by rank."""
        if self.classes:
            return {subject: self.classes[int(number)] for subject, number in self.truth.items()}
        ranked = sorted(self.truth, key=self.truth.__getitem__)
        fifths = {subject: rank * _QUANTITY_STRATA // len(ranked) for rank, subject in enumerate(ranked)}
        return {subject: str(fifths[subject]) for subject in self.truth}

    def can_learn_from(self, subjects: Sequence[str]) -> bool:
        return len({self.truth[subject] for subject in subjects}) >= max(len(self.classes), 2)


def study_target(labels: Mapping[str, str], task: Task | None, participants: Source, column: str) -> PredictionTarget:
    if (task or _likely_task(labels, column)) == "regression":
        return known_target((), labels, participants)
    counts = Counter(labels.values())
    if len(counts) < 2 or min(counts.values()) < 2:
        found = listing(f"{count} of {name!r}" for name, count in reversed(counts.most_common()))
        advice = "; for a quantity, pass --task regression" if all(map(is_number, counts)) else ""
        raise InputError(
            f"{participants}: {column} needs at least two classes with two subjects each, but has {found}{advice}"
        )
    return known_target(tuple(sorted(counts)), labels, participants)


def known_target(classes: tuple[str, ...], labels: Mapping[str, str], participants: Source) -> PredictionTarget:
    if not classes:
        return PredictionTarget((), as_numbers(labels, participants))
    if unknown := sorted(set(labels.values()) - set(classes)):
        raise InputError(f"the labels {listing(map(repr, unknown))} are not among the classes {listing(classes, 20)}")
    return PredictionTarget(classes, {subject: classes.index(label) for subject, label in labels.items()})


def _likely_task(labels: Mapping[str, str], column: str) -> Task:
    """Guess the task. Numbers are a quantity, unless there are only two, or they are small digits as codes are."""
    values = set(labels.values())
    numeric = [value for value in values if is_number(value) or _QUANTITY.fullmatch(value)]
    if len(values) <= 2 or 2 * len(numeric) <= len(values):
        return "classification"
    digits = [int(match[1]) for value in numeric if (match := re.fullmatch(r"(-?[0-9])([.,]0+)?", value))]
    if len(digits) < len(numeric) or min(digits) > 1:
        return "regression"
    shown = listing(sorted(values), 10)
    if {9, -9} & set(digits) and len(values) <= _MOST_CODES:
        raise InputError(f"{column} holds {shown}: write n/a where a 9 means no value, or pass --task classification")
    if len(values) > _MOST_CODES:
        raise InputError(f"{column} holds {shown}: pass --task classification for codes, or --task regression")
    note(f"{column} is taken for classes, {shown}; for a quantity, pass --task regression")
    return "classification"
