"""Merging the rules of numbered blocks into one rule with a pattern.

Lines that differ only in their numbers form a table, with a column for each number. Each column of a target is then
fitted as a multiple of a column of the pattern, plus a constant. Where nothing fits, the table is divided.

    linear("h.0.fc", to="Dense_0")
    linear("h.1.fc", to="Dense_1")    become    linear("h.{i}.fc", to="Dense_{i}")
    linear("h.2", to="Dense_2")                 linear("h.{-1}", to="Dense_{-1}")

A pattern is a claim about blocks that the toy does not have, so it needs evidence:

- A single block keeps its number unless `blocks.py` knows where more would go, and a deeper model is then an error.
- Where blocks differ in a way that no pattern gives, `irregular` names the list, and a guard fixes its length.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from fluximport.discovery.writing.lines import Line
from fluximport.patterns import Pattern, Template, prefixes

_NUMBER = re.compile(r"((?<![0-9])(?:0|[1-9][0-9]{0,8})(?![0-9]))")
_HOLDS_A_DEPTH = "These numbers run across several lists of blocks, so they fit only this model's depths."
_FIELDS = "ijklmpqrstuvw"
# A recurrent rule fills these fields of its target by itself.
_RECURRENT_FIELDS = {"layer": "{layer}", "direction": "{direction}"}


class NumberedName(NamedTuple):
    """A name taken apart: `h.0.fc2` has the texts `h.`, `.fc` and an empty one, and the numbers 0 and 2."""

    texts: tuple[str, ...]
    numbers: tuple[int, ...]

    @staticmethod
    @lru_cache(maxsize=4096)
    def of(name: str) -> "NumberedName":
        parts = _NUMBER.split(name)
        return NumberedName(tuple(parts[::2]), tuple(map(int, parts[1::2])))

    def with_fields(self, fields: Mapping[int, str]) -> str:
        """The name with other text in the place of some of its numbers."""
        numbers = [fields.get(at, str(number)) for at, number in enumerate(self.numbers)]
        return "".join(text + number for text, number in zip(self.texts, [*numbers, ""], strict=True))

    def before(self, at: int) -> str:
        """The name up to this number."""
        return NumberedName(self.texts[: at + 1], self.numbers[:at]).with_fields({})

    def through(self, at: int) -> str:
        return f"{self.before(at)}{self.numbers[at]}"

    def list_at(self, at: int) -> str:
        """What this number's list has in common with its counterpart in another block, such as `h.#.experts.`."""
        return "#".join(self.texts[: at + 1])

    @property
    def last_list(self) -> str:
        return self.list_at(len(self.numbers) - 1)

    def ends_segment(self, at: int) -> bool:
        after = self.texts[at + 1]
        return after.startswith(".") or (not after and at == len(self.numbers) - 1)

    def is_segment(self, at: int) -> bool:
        return self.before(at)[-1:] in ("", ".") and self.ends_segment(at)


def formula_text(times: int, field: str, plus: int) -> str:
    """A field of a pattern or a target, such as `{2*i+1}`."""
    factor = f"{times}*" if times != 1 else ""
    constant = f"{plus:+}" if plus else ""
    return f"{{{factor}{field}{constant}}}"


class _Column(NamedTuple):
    """One of the numbers in one of a line's names. Name 0 is the pattern."""

    name: int
    at: int


class _Fit(NamedTuple):
    """A column as `times * i + plus`, where `i` is what the pattern captures at the column `capture`."""

    capture: _Column
    times: int = 1
    plus: int = 0


@dataclass(frozen=True)
class _LineTable:
    """Lines that differ only in their numbers, and the columns that have been fitted."""

    lines: Sequence[Line]
    fits: Mapping[_Column, _Fit]

    @cached_property
    def names(self) -> list[NumberedName]:
        """The names of the first line."""
        return [NumberedName.of(name) for name in self.lines[0].names]

    @cached_property
    def columns(self) -> dict[_Column, list[int]]:
        columns: dict[_Column, list[int]] = {}
        for line in self.lines:
            for position, name in enumerate(line.names):
                for at, number in enumerate(NumberedName.of(name).numbers):
                    columns.setdefault(_Column(position, at), []).append(number)
        return columns

    @property
    def varying(self) -> list[_Column]:
        return [column for column, numbers in self.columns.items() if len(set(numbers)) > 1]

    @property
    def varying_in_pattern(self) -> list[_Column]:
        return [column for column in self.varying if column.name == 0]

    @property
    def captures(self) -> list[_Column]:
        return sorted(column for column in self.fits if column.name == 0)

    def fields(self, name: int) -> dict[int, str]:
        """The text for each fitted number of one name."""
        letters = dict(zip(self.captures, _FIELDS, strict=False))
        fits = {column.at: fit for column, fit in self.fits.items() if column.name == name}
        return {at: formula_text(fit.times, letters[fit.capture], fit.plus) for at, fit in fits.items()}

    def text(self, name: int) -> str:
        return self.names[name].with_fields(self.fields(name))

    def others_among(self, names: Set[str]) -> set[str]:
        """The names that the table's pattern matches, and that none of its lines has."""
        if not self.fits:
            return set()
        pattern, own = Pattern(self.text(0)), {line.names[0] for line in self.lines}
        others = {name: captures for name, captures in pattern.select(names) if name not in own}
        if self.lines[0].function == "concat":
            # A concatenation passes over a block that lacks one of its parts.
            parts = [Template(self.text(position), pattern) for position in range(1, len(self.names) - 1)]
            return {name for name, captures in others.items() if all(part.fill(captures) in names for part in parts)}
        return set(others)

    def divided_by(self, column: _Column) -> list["_LineTable"]:
        parts: dict[int, list[Line]] = {}
        for line, number in zip(self.lines, self.columns[column], strict=True):
            parts.setdefault(number, []).append(line)
        return [_LineTable(part, {}) for part in parts.values()]

    def apart(self) -> list["_LineTable"]:
        return [_LineTable([line], {}) for line in self.lines]


class Merger:
    """Merges one kind of line after another. The claims come first, since they show which numbers count blocks.

    Attributes:
        irregular: Patterns for the blocks of each list whose rules are right only at its present length.
    """

    def __init__(
        self, tensors: Set[str], paths: Set[str], offsets: Mapping[tuple[str, str], int], model_blocks: Iterable[str]
    ) -> None:
        """
        Args:
            tensors: The names in the checkpoint.
            paths: The model's leaves.
            offsets: For lists of the two sides that are known to correspond, what to add to PyTorch's numbers.
            model_blocks: Paths that are known to end in the number of a block, such as the entries of stacks.
        """
        self.irregular: dict[str, None] = {}
        self._offsets = dict(offsets)
        self._in_file, self._in_model = _siblings(tensors), _siblings(paths)
        self._file_lists: set[str] = set()
        """The lists of blocks that claims capture, by `list_at`."""
        self._model_lists = {NumberedName.of(path).last_list for path in model_blocks}
        self._last_in_file: dict[str, int] = {}
        """The highest number that a claim captures, by the text before it."""
        self._last_in_model: dict[str, int] = {}
        self._feeders: dict[str, set[str]] = {}
        """For each run of numbers in the model, the lists of blocks that feed it."""

    def claims(self, lines: Sequence[Line], modules: Set[str]) -> list[Line]:
        """The claims with patterns. `modules` are the tensors that are claimed, and the modules that hold them."""
        tables = _tables(lines, are_claims=True)
        for table in tables:
            self._learn_offsets(table)
        names = modules | {line.names[0] for line in lines}
        tables = [_safest([self._with_known_lists(table), table], names) for table in tables]
        tables, exceptions = self._with_exceptions(tables, names)
        for table in tables:
            self._learn_lists(table)
        # The first claim on a tensor wins, so an exception stands before the pattern that would catch it.
        position = {line: at for at, line in enumerate(lines)}
        tables.sort(key=lambda table: (table.lines[0] not in exceptions, position[table.lines[0]]))
        return [self._written_claim(table) for table in tables]

    def edits(self, lines: Sequence[Line], names: Set[str]) -> list[Line]:
        """Lines that name only the file's tensors, with patterns that reach no more of `names` than the lines do."""
        tables = self._exact_tables(lines, names, self._file_lists)
        for table in tables:
            self._note_fixed_blocks(table)
        return _distinct(self._written(table, len(table.names)) for table in tables)

    def moves(self, lines: Sequence[Line], paths: Set[str]) -> list[Line]:
        """Lines that name only the model's paths, with patterns that reach no more of `paths` than the lines do."""
        tables = self._exact_tables(lines, paths, self._model_lists)
        if any(table.lines[0].function == "fresh" and _fixed_numbers(table, self._model_lists) for table in tables):
            # In a deeper model, the same number would leave another block at its initial values.
            self.irregular.update({f"{before}*": None for before in self._last_in_file})
        return _distinct(self._written(table, 0) for table in tables)

    # Learning from the claims.

    def _learn_offsets(self, table: _LineTable) -> None:
        for column, fit in table.fits.items():
            if column.name and fit.times == 1 and table.fits[fit.capture].times == 1:
                self._offsets[table.names[0].list_at(fit.capture.at), table.names[1].list_at(column.at)] = fit.plus

    def _learn_lists(self, table: _LineTable) -> None:
        for column, fit in table.fits.items():
            name, highest = table.names[column.name], max(table.columns[column])
            lists = self._model_lists if column.name else self._file_lists
            lists.add(name.list_at(column.at))
            if column.name:
                self._feeders.setdefault(name.before(column.at), set()).add(table.names[0].before(fit.capture.at))
            if column.at == min(table.fields(column.name)):
                lasts = self._last_in_model if column.name else self._last_in_file
                lasts[name.before(column.at)] = max(highest, lasts.get(name.before(column.at), 0))

    def _with_known_lists(self, table: _LineTable) -> _LineTable:
        """Also capture the number of a block that is the only one of its kind, in a list that has others."""
        source, target = table.names
        fits = dict(table.fits)
        for at, to in itertools.product(range(len(source.numbers)), range(len(target.numbers))):
            capture, column = _Column(0, at), _Column(1, to)
            offset = self._offsets.get((source.list_at(at), target.list_at(to)))
            is_free = capture not in fits and column not in fits
            if is_free and offset == target.numbers[to] - source.numbers[at] and "." in source.texts[at + 1]:
                fits |= {capture: _Fit(capture), column: _Fit(capture, 1, offset)}
        return _LineTable(table.lines, fits)

    def _with_exceptions(self, tables: Sequence[_LineTable], names: Set[str]) -> tuple[list[_LineTable], set[Line]]:
        """The tables, and the lines that another's pattern catches. Of two that clash, the longer or later stays."""
        kept: list[_LineTable] = []
        caught: dict[str, _LineTable] = {}
        for table in sorted(tables, key=lambda table: len(table.lines))[::-1]:
            if any(_catcher(line, caught) for line in table.lines):
                kept += table.apart()
            else:
                kept.append(table)
                caught |= dict.fromkeys(table.others_among(names), table)
        exceptions = set()
        for line in (line for table in kept for line in table.lines):
            if catcher := _catcher(line, caught):
                exceptions.add(line)
                self._note_if_only_layout_differs(line, catcher)
        return kept, exceptions

    def _note_if_only_layout_differs(self, line: Line, catcher: _LineTable) -> None:
        """An import notices a block that goes to the wrong place, but not one that gets the wrong layout."""
        pattern = Pattern(catcher.text(0))
        found = pattern.match_start(line.names[0])
        target = Template(catcher.text(1), pattern, _RECURRENT_FIELDS)
        if found is None or f"{line.names[1]}.".startswith(f"{target.fill({**_RECURRENT_FIELDS, **found[0]})}."):
            name = NumberedName.of(line.names[0])
            self.irregular.update({f"{name.before(capture.at)}*": None for capture in catcher.captures})

    # The other kinds of line.

    def _exact_tables(self, lines: Sequence[Line], names: Set[str], lists: Set[str]) -> list[_LineTable]:
        tables = []
        for table in _tables(lines, are_claims=False):
            table = _safest([_with_lone_blocks(table, lists), table], names)
            tables += table.apart() if table.others_among(names) else [table]
        position = {line: at for at, line in enumerate(lines)}
        return sorted(tables, key=lambda table: position[table.lines[0]])

    def _note_fixed_blocks(self, table: _LineTable) -> None:
        """An edit for one block of several would be missing from the blocks that a deeper model adds."""
        name = table.names[0]
        for at in _fixed_numbers(table, self._file_lists):
            if name.numbers[at] <= self._last_in_file.get(name.before(at), name.numbers[at]):
                self.irregular[f"{name.before(at)}*"] = None

    # Writing.

    def _written(self, table: _LineTable, names_in_file: int) -> Line:
        """The table as one line. Its first `names_in_file` names are the checkpoint's."""
        texts = []
        for position, name in enumerate(table.names):
            fields = table.fields(position)
            if position < names_in_file:
                fields |= _from_end(name, fields, self._last_in_file, self._in_file, whole_segments=True)
            texts.append(name.with_fields(fields))
        return replace(table.lines[0], names=tuple(texts))

    def _written_claim(self, table: _LineTable) -> Line:
        line = self._written(table, 1)
        target, fields = table.names[1], table.fields(1)
        fields |= _from_end(target, fields, self._last_in_model, self._in_model, whole_segments=False)
        comment = f"{line.comment} {_HOLDS_A_DEPTH}".strip() if self._holds_a_depth(table) else line.comment
        return replace(line, names=(line.names[0], target.with_fields(fields)), comment=comment)

    def _holds_a_depth(self, table: _LineTable) -> bool:
        """Whether a number of the target also counts blocks that the pattern does not capture."""
        source, target = table.names
        for column, fit in table.fits.items():
            if column.name == 0 or (fit.times, fit.plus) == (1, 0):
                continue
            inner = [at for at in range(fit.capture.at + 1, len(source.numbers)) if _Column(0, at) not in table.fits]
            has_inner_block = any(source.is_segment(at) and source.texts[at + 1] for at in inner)
            if has_inner_block or len(self._feeders[target.before(column.at)]) > 1:
                return True
        return False


def _tables(lines: Iterable[Line], *, are_claims: bool) -> list[_LineTable]:
    groups: dict[object, list[Line]] = {}
    for line in lines:
        groups.setdefault((line.form, *(NumberedName.of(name).texts for name in line.names)), []).append(line)
    return [table for group in groups.values() for table in _fitted(_LineTable(group, {}), are_claims)]


def _fitted(table: _LineTable, are_claims: bool) -> Iterator[_LineTable]:
    """The table with every varying column fitted, or else the parts of it that can be."""
    captures = [column for column in table.varying_in_pattern if _may_count_blocks(table, column.at)]
    fits = _target_fits(table, captures, same_numbers=not are_claims)
    # A claim's capture must reach its target, or two blocks would fill one leaf.
    useful = {fit.capture for fit in fits.values()} if are_claims else captures
    fits |= {column: _Fit(column) for column in useful}
    unfitted = [column for column in table.varying if column not in fits]
    counts_blocks = captures == table.varying_in_pattern
    if not unfitted:
        yield _LineTable(table.lines, fits)
    elif not table.varying_in_pattern:
        yield from table.apart()
    elif are_claims and counts_blocks and (cycle := _every_nth(table)):
        yield cycle
    else:
        for part in table.divided_by(_divider(unfitted, has_one_list=counts_blocks and len(captures) == 1)):
            yield from _fitted(part, are_claims)


def _divider(unfitted: Sequence[_Column], *, has_one_list: bool) -> _Column:
    """The column to divide a table by. Within one list, blocks whose targets agree stay together.

    So do all of a ResNet's blocks but the first, whose shortcut shifts the automatic numbers of its other layers.
    """
    in_pattern = [column for column in unfitted if column.name == 0]
    return in_pattern[-1] if in_pattern and not has_one_list else unfitted[-1]


def _may_count_blocks(table: _LineTable, at: int) -> bool:
    """Whether this number of the pattern may count blocks. That of `fc2` tells a layer from its neighbours instead."""
    name = table.names[0]
    later_segments = "".join(name.texts[at + 1 :]).count(".")
    names_a_tensor = table.lines[0].function in ("param", "expect")
    return name.is_segment(at) or later_segments > names_a_tensor


def _target_fits(table: _LineTable, captures: Sequence[_Column], *, same_numbers: bool) -> dict[_Column, _Fit]:
    """Each varying column of the targets that follows from one of the captures."""
    fits = {}
    for column in (column for column in table.varying if column.name):
        for capture in captures:
            line = _straight_line(table.columns[capture], table.columns[column])
            if line and (line == (1, 0) or not same_numbers):
                fits[column] = _Fit(capture, *line)
                break
    return fits


def _straight_line(xs: Sequence[int], ys: Sequence[int]) -> tuple[int, int] | None:
    """The whole numbers `times` and `plus` with which `ys` rise with `xs`, if there are any."""
    other = next(at for at, x in enumerate(xs) if x != xs[0])
    times = (ys[other] - ys[0]) // (xs[other] - xs[0])
    plus = ys[0] - times * xs[0]
    fits = times > 0 and all(times * x + plus == y for x, y in zip(xs, ys, strict=True))
    return (times, plus) if fits else None


def _every_nth(table: _LineTable) -> _LineTable | None:
    """The table with a pattern such as `h.{2*i+1}`, if its one varying number in the pattern goes in equal steps."""
    if len(table.varying_in_pattern) != 1:
        return None
    (capture,) = table.varying_in_pattern
    turn_of = {number: turn for turn, number in enumerate(sorted(set(table.columns[capture])))}
    turns = [turn_of[number] for number in table.columns[capture]]
    fits = {}
    for column in table.varying:
        if (line := _straight_line(turns, table.columns[column])) is None:
            return None
        fits[column] = _Fit(capture, *line)
    # Any two layers of a `Sequential` are some steps apart. That is a cycle only if they fill a list of their own.
    is_layer = not table.names[0].texts[capture.at + 1]
    is_chance = is_layer and len(turn_of) < 3 and any(fit.times > 1 for column, fit in fits.items() if column.name)
    return _LineTable(table.lines, fits) if fits[capture].times > 1 and not is_chance else None


def _safest(tables: Sequence[_LineTable], names: Set[str]) -> _LineTable:
    """The first of the tables whose pattern catches nothing else. Failing that the last, narrowed if that helps."""
    narrowed = _every_nth(tables[-1]) if tables[-1].fits else None
    candidates = [*tables, narrowed] if narrowed else tables
    return next((table for table in candidates if not table.others_among(names)), tables[-1])


def _with_lone_blocks(table: _LineTable, lists: Set[str]) -> _LineTable:
    """Also capture each fixed number that belongs to one of these lists of blocks."""
    fits, pattern = dict(table.fits), table.names[0]
    for at in _fixed_numbers(table, lists):
        for position, name in enumerate(table.names):
            if len(name.numbers) > at and name.through(at) == pattern.through(at):
                fits[_Column(position, at)] = _Fit(_Column(0, at))
    return _LineTable(table.lines, fits)


def _fixed_numbers(table: _LineTable, lists: Set[str]) -> list[int]:
    """The numbers of the pattern that pick one block from one of these lists."""
    name = table.names[0]
    return [at for at in range(len(name.numbers)) if _Column(0, at) not in table.fits and name.list_at(at) in lists]


def _catcher(line: Line, caught: Mapping[str, _LineTable]) -> _LineTable | None:
    """The table whose pattern also reaches this line's module or tensor."""
    name = line.names[0]
    relatives = [name, name.rpartition(".")[0]] if line.function == "param" else [name, f"{name}.weight"]
    return next((caught[relative] for relative in relatives if relative in caught), None)


def _siblings(names: Iterable[str]) -> dict[str, list[int]]:
    """The numbers that end a segment in these names, in order, by the text before them."""
    found: dict[str, set[int]] = {}
    for module in {prefix for name in names for prefix in (name, *prefixes(name))}:
        name = NumberedName.of(module)
        if name.numbers and not name.texts[-1]:
            found.setdefault(name.before(len(name.numbers) - 1), set()).add(name.numbers[-1])
    return {before: sorted(numbers) for before, numbers in found.items()}


def _from_end(
    name: NumberedName,
    fields: Mapping[int, str],
    last_block: Mapping[str, int],
    siblings: Mapping[str, list[int]],
    *,
    whole_segments: bool,
) -> dict[int, str]:
    """A field such as `{-1}` for a number that comes after the blocks of its list, and so moves with their count."""
    for at, number in enumerate(name.numbers):
        if at in fields:
            break
        before = name.before(at)
        has_place = name.is_segment(at) if whole_segments else name.ends_segment(at)
        if has_place and number > last_block.get(before, number) and number in siblings.get(before, ()):
            return {at: f"{{{siblings[before].index(number) - len(siblings[before])}}}"}
    return {}


def _distinct(lines: Iterable[Line]) -> list[Line]:
    return list({line.call.text(): line for line in lines}.values())
