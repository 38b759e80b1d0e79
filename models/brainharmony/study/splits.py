"""Dividing subjects into a training set, a validation set and a held-out set."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from brainharmony.errors import InputError
from brainharmony.messages import listing
from brainharmony.study.digests import text_id

_SET_NAMES = {
    **dict.fromkeys(["train", "training"], "trained"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing"], "held_out"),
}
_FEWEST_VALIDATION_PARTS = 4


class SubjectSplit(NamedTuple):
    trained: list[str]
    validation: list[str]
    held_out: list[str]


def given_split(sets: Mapping[str, str], groups: Mapping[str, str] | None) -> SubjectSplit:
    """The split that the user gave, as each subject's `train`, `validation` or `test`."""
    members: dict[str, list[str]] = {name: [] for name in SubjectSplit._fields}
    set_of_group: dict[str, str] = {}
    for subject, word in sets.items():
        if (name := _SET_NAMES.get(word.lower())) is None:
            raise InputError(f"--split: {subject} has {word!r}, but must have train, validation, test or n/a")
        if groups is not None and set_of_group.setdefault(groups[subject], name) != name:
            raise InputError(f"--split: it puts the group {groups[subject]!r} into two sets")
        members[name].append(subject)
    if not members["trained"] or not members["held_out"]:
        raise InputError(f"--split: it needs subjects in train and in test, but has {listing(set(sets.values()))}")
    return SubjectSplit(**members)


def dealt_split(
    strata: Mapping[str, str], groups: Mapping[str, str] | None, folds: int, fold: int, seed: int
) -> SubjectSplit:
    """Hold out one fold, and set about as many of the rest aside for validation, but no more than a quarter."""
    held_out = held_out_subjects(strata, folds, fold, seed, groups)
    rest = {subject: stratum for subject, stratum in strata.items() if subject not in held_out}
    parts = max(folds - 1, _FEWEST_VALIDATION_PARTS)
    # With few groups, some parts are empty. The smallest of the others costs the training least.
    dealt = [part for part in _deal(rest, parts, seed, groups) if part]
    validation = min(dealt, key=len) if len(dealt) > 1 else []
    trained = [subject for subject in rest if subject not in validation]
    return SubjectSplit(trained, validation, held_out)


def held_out_subjects(
    strata: Mapping[str, str], folds: int, fold: int, seed: int, groups: Mapping[str, str] | None = None
) -> list[str]:
    """The subjects of one fold. Each fold has its share of every stratum, such as a class, as far as groups allow."""
    most = len(strata) if groups is None else len({groups[subject] for subject in strata})
    if most < 2:
        raise InputError("--group: all subjects are in one group, so none can be held out")
    if not 2 <= folds <= most or not 1 <= fold <= folds:
        raise InputError(f"there is no fold {fold} of {folds}: use 2 to {most} folds (--folds), counted from 1")
    return _deal(strata, folds, seed, groups)[fold - 1]


def _deal(strata: Mapping[str, str], count: int, seed: int, groups: Mapping[str, str] | None) -> list[list[str]]:
    if groups is None:
        shuffled = sorted(strata, key=lambda subject: (strata[subject], text_id(f"{seed} {subject}")))
        return [sorted(shuffled[at::count]) for at in range(count)]
    members = defaultdict(list)
    for subject in strata:
        members[groups[subject]].append(subject)
    parts: list[list[str]] = [[] for _ in range(count)]
    tallies: list[Counter[str]] = [Counter() for _ in range(count)]
    # The largest groups go first, each to the part that has the fewest subjects of its strata so far.
    for group in sorted(members, key=lambda group: (-len(members[group]), text_id(f"{seed} {group}"))):
        own = [strata[subject] for subject in members[group]]
        crowding = [(sum(tallies[at][stratum] for stratum in own), len(parts[at])) for at in range(count)]
        at = crowding.index(min(crowding))
        parts[at] += members[group]
        tallies[at].update(own)
    return [sorted(part) for part in parts]
