"""Dotted name patterns, and the targets that their captures fill."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from fluximport.errors import RuleError

_EVERY_NTH = re.compile(r"\{([1-9]\d*)\*(\w+)(?:\+(\d+))?\}")
_WILDCARD = re.compile(r"(\*|\{\w+\}|\{[1-9]\d*\*\w+(?:\+\d+)?\})")
_ANY_SEGMENTS = re.compile(r"\*\*|\{(\w+)\*\*\}")
_FIELD = re.compile(r"\{(\w+)(?:\*\*)?\}")
_FIELD_OR_SUM = re.compile(r"\{(?:(\d+) ?\* ?)?(\w+)(?:\*\*| ?([+-]) ?(\d+))?\}")
FROM_END = re.compile(r"\{-([1-9]\d*)\}(?![^.])")
"""A number that counts from the highest: the model's in a target, and the checkpoint's in a pattern.

Filling a target leaves it in place, and a pattern that has one matches nothing until the engine has replaced it.
"""
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
_INDEX_FIELDS = "ijklmn"

Captures = Mapping[str, str]


def join(parent: str, child: str) -> str:
    """Join two dotted names, of which either may be empty."""
    return f"{parent}.{child}" if parent and child else parent or child


def prefixes(name: str) -> Iterator[str]:
    """The modules that hold `name`, from the nearest to the root, which is the empty name."""
    while name:
        name = name.rpartition(".")[0]
        yield name


def shared_start(sequences: Iterable[Sequence[str]]) -> list[str]:
    """The segments, or the characters, that all the sequences begin with."""
    columns = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))
    return [column[0] for column in columns]


def is_index(segment: str) -> bool:
    """Whether a segment is a number, as the members of a PyTorch list have."""
    return segment.isdigit() and segment.isascii() and len(segment) < 20


def numbers_in(name: str) -> list[int]:
    """As a sort key, it puts block 2 before block 10."""
    return [int(digits) for digits in re.findall(r"[0-9]{1,9}", name)]


def last_word(name: str) -> str:
    """The last segment that is not a number."""
    return next((segment for segment in reversed(name.split(".")) if not segment.isdigit()), "")


def is_plain(name: str) -> bool:
    """Whether a name from a file can stand in a rule as itself."""
    if "*" in name or "{" in name or "}" in name:
        return False
    return not name or all(name.split("."))


def as_pattern(name: str) -> str:
    """A pattern for `name` in every block: `blocks.{i}.fc`. A last index stays, as it picks a kind of layer."""
    fields = iter(_INDEX_FIELDS)
    parent, dot, last = name.rpartition(".")
    return _INDEX.sub(lambda number: f"{{{field}}}" if (field := next(fields, "")) else number[0], parent) + dot + last


def for_every_block(name: str) -> str:
    """Like `as_pattern`, with a last index as a capture too."""
    return as_pattern(f"{name}.")[:-1]


class Pattern:
    """`*` and `{name}` match within a segment; `**` and `{name**}` match zero or more segments.

    `{2*i+1}` matches the numbers 1, 3, 5 and so on, and captures 0, 1, 2 as `i`.
    """

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise RuleError(f"a pattern is a dotted name such as 'blocks.{{i}}.fc', not {text!r}")
        self.text = text
        self.is_literal = is_plain(text)
        self.captures: list[str] = []
        self._cycles: dict[str, tuple[int, int]] = {}
        """For each capture such as `{2*i+1}`, its step and its start."""
        # Names are matched with a dot before every segment, which lets `**` match none.
        self._expression = "" if self.is_literal else "".join(map(self._translate, text.split(".")))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    @cached_property
    def _whole(self) -> re.Pattern[str]:
        return re.compile(self._expression, re.DOTALL)

    @cached_property
    def _leading(self) -> re.Pattern[str]:
        return re.compile(self._expression + r"(?![^.])", re.DOTALL)

    def match(self, name: str) -> Captures | None:
        if self.is_literal:
            return {} if name == self.text else None
        found = self._whole.fullmatch(f".{name}" if name else "")
        return None if found is None else self._counted(_captured(found))

    def match_start(self, name: str) -> tuple[Captures, str] | None:
        """Match the leading segments of `name`, as few as possible, and give the rest too."""
        if self.is_literal:
            if not self.text:
                return {}, name
            return ({}, name[len(self.text) + 1 :]) if f"{name}.".startswith(f"{self.text}.") else None
        found = self._leading.match(f".{name}" if name else "")
        captures = None if found is None else self._counted(_captured(found))
        return None if found is None or captures is None else (captures, name[found.end() :])

    def select(self, names: Collection[str]) -> list[tuple[str, Captures]]:
        if self.is_literal:
            return [(self.text, {})] if self.text in names else []
        return [(name, captures) for name in names if (captures := self.match(name)) is not None]

    def _translate(self, segment: str) -> str:
        if spanning := _ANY_SEGMENTS.fullmatch(segment):
            return self._capture(spanning[1], r"(?:\.[^.]*)*?")
        if FROM_END.fullmatch(segment):
            return "(?!)"
        parts = _WILDCARD.split(segment)
        if not segment or "**" in segment or any(brace in "".join(parts[::2]) for brace in "{}"):
            raise RuleError(
                f"cannot read the pattern {self.text!r}: between dots stands a name with any `*` or `{{i}}` "
                "in it, or else `**` or `{path**}` alone"
            )
        return r"\." + "".join(self._wildcard(part) if at % 2 else re.escape(part) for at, part in enumerate(parts))

    def _wildcard(self, text: str) -> str:
        if text == "*":
            return "[^.]*"
        cycle = _EVERY_NTH.fullmatch(text)
        name = cycle[2] if cycle else text[1:-1]
        if name in self._cycles or (cycle and name in self.captures):
            raise RuleError(f"cannot read the pattern {self.text!r}: a capture in a sum may stand only once")
        if cycle:
            self._cycles[name] = int(cycle[1]), int(cycle[3] or 0)
        return self._capture(name, "[0-9]{1,19}" if cycle else "[^.]+")

    def _counted(self, captures: Captures) -> Captures | None:
        """The captures with each sum solved, or None if a number is not in its cycle."""
        for name, (step, start) in self._cycles.items():
            count, remainder = divmod(int(captures[name]) - start, step)
            if remainder or count < 0:
                return None
            captures = {**captures, name: str(count)}
        return captures

    def _capture(self, name: str | None, expression: str) -> str:
        if name is None:
            return expression
        if name in self.captures:
            return f"(?P=_{name})"
        self.captures.append(name)
        return f"(?P<_{name}>{expression})"


def _captured(found: re.Match[str]) -> Captures:
    if found.lastindex is None:
        return {}
    return {name[1:]: text.removeprefix(".") for name, text in found.groupdict().items()}


class Template:
    """A dotted name with fields that take a pattern's captures: `{name}`, or a sum such as `{4*i+1}`."""

    def __init__(self, text: str, pattern: Pattern, extra_fields: Collection[str] = ()) -> None:
        if not isinstance(text, str):
            raise RuleError(f"a target is a dotted name such as 'layers.{{i}}.fc', not {text!r}")
        self.text = text
        self._start, *pieces = _FIELD_OR_SUM.split(text)
        self._parts = [pieces[at : at + 5] for at in range(0, len(pieces), 5)]
        self.fields: list[str] = [name for _, name, *_ in self._parts]
        if any(char in FROM_END.sub("", _FIELD_OR_SUM.sub("", text)) for char in "*{}"):
            raise RuleError(
                f"the target {text!r} has a wildcard or a stray brace. Capture that part in the pattern, "
                "as `{i}` or `{path**}`, and write the same in the target."
            )
        for field in self.fields:
            if field not in pattern.captures and field not in extra_fields:
                raise RuleError(f"the target {text!r} uses {{{field}}}, which {pattern.text!r} does not capture")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Template) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def fill(self, captures: Captures) -> str:
        text = self._start
        for factor, name, sign, amount, after in self._parts:
            value = captures[name]
            if factor or sign:
                if not is_index(value):
                    raise RuleError(f"the target {self.text!r} needs a number for {{{name}}}, not {value!r}")
                value = str(int(factor or 1) * int(value) + (int(sign + amount) if sign else 0))
            text += value + after
        return ".".join(filter(None, text.split(".")))


def with_spanning_captures(*texts: str) -> list[str]:
    """The texts as patterns, where a capture that spans segments in one of them does so in all."""
    spanning = {name for text in texts for name in _ANY_SEGMENTS.findall(text) if name}
    return [_FIELD.sub(lambda field: f"{{{field[1]}**}}" if field[1] in spanning else field[0], text) for text in texts]
