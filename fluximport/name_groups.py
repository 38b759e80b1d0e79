"""Showing repeated blocks as one line."""

import re
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
# A number that is a segment of a name, or that follows an underscore, or the `_l` of a recurrent layer.
_INDEX = re.compile(r"(?:(?<=[A-Za-z0-9_][./_])|(?<=_l)|^)\d{1,18}(?=[./_]|$| \[|:|,)")


def fold(items: Iterable[T], text: Callable[[T], str]) -> list[list[T]]:
    """Group the items whose texts differ only in their indices."""
    groups: dict[str, list[T]] = {}
    for item in items:
        groups.setdefault(_INDEX.sub("#", text(item)), []).append(item)
    return list(groups.values())


def folded_name(names: Iterable[str]) -> str:
    """One name for a group that `fold` made: `blocks.{0..11}.fc`."""
    first, *others = names
    columns = zip(*map(_INDEX.findall, [first, *others]), strict=False)
    return _INDEX.sub(lambda _: _numbers(next(columns)), first)


def _numbers(column: Iterable[str]) -> str:
    texts = sorted(set(column), key=int)
    if len(texts) == 1:
        return texts[0]
    if int(texts[-1]) - int(texts[0]) == len(texts) - 1:
        return f"{{{texts[0]}..{texts[-1]}}}"
    return f"{{{','.join(texts if len(texts) <= 6 else [*texts[:4], '...', texts[-1]])}}}"
