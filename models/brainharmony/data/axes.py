"""Checks that a scan's regions are in the atlas's order, and that its volumes are evenly spaced."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from brainharmony.data.content import ContentError
from brainharmony.data.tables.cells import names_time
from brainharmony.data.tables.table import Names, Table

_UNCENSORED = "The model needs evenly spaced volumes: give the uncensored series, or interpolate the missing ones"
_COUNT = re.compile(r"[^0-9]*([0-9]{1,15}(?:[.,][0-9]+)?(?:e[+-][0-9]{2})?)[ a-z]*")


def refuse_text_order(names: Names) -> None:
    """Refuse regions that were sorted as text: 1, 10, 2. Any other order passes, as some atlases have their own."""
    groups = defaultdict(list)
    for name in names:
        if match := re.fullmatch(r"(.*?[^0-9]|)([0-9]{1,9})([^0-9]*)", name):
            groups[match[1], match[3]].append((name, int(match[2])))
    for group in groups.values():
        numbers = [number for _, number in group]
        counts_up = sorted(numbers) == list(range(min(numbers), min(numbers) + len(numbers)))
        if counts_up and group == sorted(group) and numbers != sorted(numbers):
            shown = [name for name, _ in group[:4]]
            raise ContentError(f"its regions are sorted as text, as in {shown}; put them in the atlas's order")


def out_of_order(orders: Mapping[Any, Names]) -> dict[Any, str]:
    """Describe each scan that names the same regions as others, but not in the order that most of them have."""
    usual: dict[Names, Names] = {}
    for names, _ in Counter(orders.values()).most_common():
        usual.setdefault(tuple(sorted(names)), names)
    examples = {names: scan for scan, names in orders.items()}
    problems = {}
    for scan, names in orders.items():
        if names != (wanted := usual[tuple(sorted(names))]):
            at = next(at for at, name in enumerate(names) if name != wanted[at])
            problems[scan] = (
                f"its regions are in another order than the cohort's: region {at + 1} is {names[at]!r}, "
                f"and {wanted[at]!r} in {examples[wanted]}"
            )
    return problems


def refuse_gaps(labels: Names) -> None:
    """Refuse volume numbers or times, such as `3`, `2.4` or `vol_3`, that skip some steps."""
    found = [_COUNT.fullmatch(label) for label in labels]
    times = np.array([float(match[1].replace(",", ".")) for match in found if match])
    steps = np.diff(times)
    if len(times) != len(labels) or len(steps) < 2 or steps.min() <= 0:
        return
    # Rounding makes even steps differ, but by less than this factor.
    is_gap = steps > 1.6 * steps.min()
    # Labels may be mere ids, unless their smallest step recurs or they start at 0 or 1.
    if is_gap.any() and ((~is_gap).sum() > 1 or times[0] in (0, 1)):
        at = int(is_gap.argmax())
        raise ContentError(
            f"its volumes are labelled with gaps, as from {labels[at]!r} to {labels[at + 1]!r}; were some censored? "
            + _UNCENSORED
        )


def refuse_time_as_region(table: Table) -> None:
    """Refuse a table with a row for each region if one row is a time column that was too uneven to leave out."""
    values, names = table.values, table.row_names
    rising = (np.diff(values) > 0).all(axis=1)
    if values.shape[1] < 3 or rising.sum() > max(1, len(values) // 4):
        return
    for at in np.flatnonzero(rising):
        if (names and names_time(names[at])) or (at in (0, len(values) - 1) and _is_clock(values[at])):
            raise ContentError(
                f"its series number {at + 1} only rises, from {values[at, 0]:g} to {values[at, -1]:g}, so it is "
                f"time and no region. If it is even, remove it. {_UNCENSORED}"
            )


def _is_clock(rising: NDArray[np.float32]) -> bool:
    """A short, smooth signal may rise throughout, but not in whole multiples of one step."""
    steps = np.diff(rising.astype(np.float64))
    multiples = steps / steps.min()
    return len(steps) >= 30 or (len(steps) >= 5 and bool(np.abs(multiples - multiples.round()).max() < 0.02))
