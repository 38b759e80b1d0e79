"""Gathering everything that is wrong with a mapping, folded across repeated blocks."""

import re
from collections.abc import Callable, Iterable
from typing import TypeVar

from fluximport.errors import RuleError
from fluximport.rules.rule import Rule
from fluximport.rules.values import Misfit
from fluximport.text import printable

T = TypeVar("T")
# A number that is a segment of a name, or that follows an underscore, or the `_l` of a recurrent layer.
_INDEX = re.compile(r"(?:(?<=[A-Za-z0-9_][./_])|(?<=_l)|^)\d{1,18}(?=[./_]|$| \[|:|,)")
_SEGMENT = re.compile(r"(?<![^.])\d+(?![^.])")
_FIELDS = "ijklmn"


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


def as_pattern(name: str) -> str:
    """A pattern for `name` in every block: `blocks.{i}.fc`. A last index stays, as it picks a kind of layer."""
    fields = iter(_FIELDS)
    parent, dot, last = name.rpartition(".")
    return (
        _SEGMENT.sub(lambda number: f"{{{field}}}" if (field := next(fields, "")) else number[0], parent) + dot + last
    )


def summarize(lines: Iterable[str]) -> list[str]:
    """One line for each group of lines that differ only in their indices."""
    summary = []
    for group in fold(dict.fromkeys(lines), str):
        names = folded_name(line.split(" ")[0].removesuffix(":") for line in group)
        summary.append(group[0] if len(group) == 1 else f"{group[0]} [{len(group)} alike: {names}]")
    return summary


class Problems:
    def __init__(self) -> None:
        self.errors: list[str] = []
        self.warnings: list[str] = []

    def add(self, text: str) -> None:
        """Note a problem. Its text starts with the name that it is about."""
        self.errors.append(text)

    def warn(self, text: str) -> None:
        self.warnings.append(text)

    def misfit(self, rule: Rule | str, subject: str, misfit: Misfit) -> None:
        self.add(f"{subject or '(top level)'}: under {rule}, {misfit}")


def error_of(heading: str, sections: dict[str, list[str]]) -> RuleError:
    lines = [heading]
    for title, items in sections.items():
        if items:
            lines += ["", *([title] if title else []), *(f"  - {item}" for item in items)]
    return RuleError("\n".join(map(printable, lines)))
