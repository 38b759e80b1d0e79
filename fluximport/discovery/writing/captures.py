"""Merging the rules of numbered blocks into one rule with a pattern.

Lines that differ only in their numbers form a table, with a column for each number. Each column of a target is then
fitted as a multiple of a column of the pattern, plus a constant:

    linear("h.0.fc", to="Dense_1")
    linear("h.1.fc", to="Dense_3")    become    linear("h.{i}.fc", to="Dense_{2*i+1}")

Where nothing fits, the table is divided, and each part is tried by itself.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fluximport.discovery.writing.lines import Line

_NUMBER = re.compile(r"((?<![0-9])(?:0|[1-9][0-9]{0,8})(?![0-9]))")
_HOLDS_A_DEPTH = "These numbers run across several lists of blocks, so they fit only this model's depths."
_FIELDS = "ijklmpqrstuvw"


class Place(NamedTuple):
    """A number in one of a line's names."""

    name: int
    at: int


class Formula(NamedTuple):
    """A number of a target, from a number of the pattern."""

    source: Place
    times: int = 1
    plus: int = 0


def _split(line: Line) -> list[list[str]]:
    """Each name as text and numbers in turn."""
    return [_NUMBER.split(name) for name in line.names]


class Merger:
    """`paths` are the model's leaves, which show how far its automatic numbers run."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._highest: dict[str, int] = {}
        for path in paths:
            parts = _NUMBER.split(path)
            for at in range(1, len(parts), 2):
                before = "".join(parts[:at])
                self._highest[before] = max(self._highest.get(before, 0), int(parts[at]))
        self._blocks: set[str] = set()
        self._pairs: set[tuple[str, str]] = set()
        self._counted: dict[str, int] = {}
        self._runs: dict[str, set[str]] = {}
        """For each run of numbers in the model, the lists of blocks that feed it."""
        self._names: list[list[str]] = []

    def merge(self, lines: Sequence[Line], *, are_claims: bool = False) -> list[tuple[Line, list[Line]]]:
        """Lines with patterns, each with the lines that it stands for. Claims go first, as they show the blocks."""
        groups: dict[object, list[Line]] = {}
        for line in lines:
            groups.setdefault((line.form, *(tuple(parts[::2]) for parts in _split(line))), []).append(line)
        solved = [found for group in groups.values() for found in self._solve(group, are_claims)]
        for members, formulas in solved if are_claims else ():
            self._learn(members, formulas)
        guesses_blocks = are_claims and not self._blocks
        self._names = [_NUMBER.split(line.names[0]) for line in lines]
        for members, formulas in solved:
            self._add_lone_blocks(members, formulas, are_claims, guesses_blocks)
        for members, formulas in solved if guesses_blocks else ():
            self._learn(members, formulas)
        position = {id(line): at for at, line in enumerate(lines)}
        solved.sort(key=lambda found: position[id(found[0][0])])
        return [(self._written(members[0], formulas, are_claims), members) for members, formulas in solved]

    def _solve(self, lines: list[Line], are_claims: bool) -> Iterator[tuple[list[Line], dict[Place, Formula]]]:
        splits = [_split(line) for line in lines]
        places = [Place(name, at) for name, parts in enumerate(splits[0]) for at in range(1, len(parts), 2)]
        columns = {place: [int(split[place.name][place.at]) for split in splits] for place in places}
        varying = [place for place in places if len(set(columns[place])) > 1]
        sources = [place for place in varying if place.name == 0]
        blocks = [place for place in sources if _numbers_blocks(splits[0][0], place.at, lines[0].function)]
        formulas = {place: Formula(place) for place in blocks}
        for place in (place for place in varying if place.name):
            fits = [formula for source in blocks if (formula := _fit(source, columns[source], columns[place]))]
            if fits and (are_claims or fits[0][1:] == (1, 0)):
                formulas[place] = fits[0]
        used = {formula.source for place, formula in formulas.items() if place.name}
        loose = [place for place in sources if place not in (used if are_claims else blocks)]
        if not loose and len(formulas) == len(varying):
            yield lines, formulas
        elif are_claims and len(sources) == len(blocks) == 1 and (cycle := _as_cycle(lines, blocks[0], columns)):
            yield from cycle
        elif not sources:
            yield from (([line], {}) for line in lines)
        else:
            # Blocks whose targets agree stay together, as all but a ResNet's first do.
            unexplained = [place for place in varying if place.name and place not in formulas]
            parts: dict[int, list[Line]] = {}
            for line, number in zip(lines, columns[(loose or unexplained)[-1]], strict=True):
                parts.setdefault(number, []).append(line)
            for part in parts.values():
                yield from self._solve(part, are_claims)

    def _learn(self, members: list[Line], formulas: dict[Place, Formula]) -> None:
        split = _split(members[-1])
        for place, formula in formulas.items():
            if place.name:
                self._blocks.add(_skeleton(split[0], formula.source.at))
                before = "".join(split[place.name][: place.at])
                self._runs.setdefault(before, set()).add("".join(split[0][: formula.source.at]))
                highest = max(int(_split(member)[place.name][place.at]) for member in members)
                self._counted[before] = max(self._counted.get(before, 0), highest)
                if formula[1:] == (1, 0):
                    self._pairs.add((_skeleton(split[0], formula.source.at), _skeleton(split[place.name], place.at)))

    def _add_lone_blocks(
        self, members: list[Line], formulas: dict[Place, Formula], are_claims: bool, guess: bool
    ) -> None:
        """Capture the number of a block that is the only one of its kind, as a deeper model may have more."""
        pattern, *others = _split(members[0])
        for at in range(1, len(pattern), 2):
            source, skeleton = Place(0, at), _skeleton(pattern, at)
            same = [
                Place(name, other)
                for name, parts in enumerate(others, 1)
                for other in range(1, len(parts), 2)
                if parts[other] == pattern[at] and Place(name, other) not in formulas
            ]
            if not are_claims:
                fits = [place for place in same if others[place.name - 1][: place.at] == pattern[:at]]
                is_block = skeleton in self._blocks or any(skeleton == target for _, target in self._pairs)
            else:
                fits = [p for p in same if (skeleton, _skeleton(others[p.name - 1], p.at)) in self._pairs]
                if guess and at == 1 and pattern[at] == "0" and pattern[at + 1][:1] == "." and pattern[0][-1:] == ".":
                    whole = [p for p in same if others[0][p.at - 1][-1:] in ("", ".")]
                    fits = whole[:1] or [p for p in same if "." in others[0][p.at + 1]][-1:]
                if not fits and self._is_whole_list(pattern, at):
                    fits = _first_inner_number(same, others, formulas)
                is_block = bool(fits)
            rest = pattern[:at], pattern[at + 1 :]
            is_last = not any(
                (n[:at], n[at + 1 :]) == rest and int(n[at]) > int(pattern[at]) for n in self._names if len(n) > at
            )
            if is_block and is_last and source not in formulas:
                formulas.update(dict.fromkeys([source, *fits], Formula(source)))

    def _is_whole_list(self, pattern: list[str], at: int) -> bool:
        """Whether this number is the 0 of a list that holds a single block."""
        is_inner_segment = pattern[at] == "0" and pattern[at - 1].endswith(".") and pattern[at + 1].startswith(".")
        return is_inner_segment and all(
            name[at] == "0" for name in self._names if name[:at] == pattern[:at] and name[at:]
        )

    def _written(self, line: Line, formulas: dict[Place, Formula], are_claims: bool) -> Line:
        fields = dict(zip(sorted(place for place in formulas if not place.name), _FIELDS, strict=False))
        names = []
        for name, parts in enumerate(_split(line)):
            written = list(parts)
            for at in range(1, len(parts), 2):
                before = "".join(parts[:at])
                if formula := formulas.get(Place(name, at)):
                    times, plus = f"{formula.times}*" * (formula.times != 1), f"{formula.plus:+}" * bool(formula.plus)
                    written[at] = f"{{{times}{fields[formula.source]}{plus}}}"
                elif are_claims and name and before.endswith("_") and int(parts[at]) > self._counted.get(before, 1e9):
                    # It comes after the blocks in one run of automatic numbers, so it is counted from the end.
                    written[at] = f"{{{int(parts[at]) - self._highest.get(before, 0) - 1}}}"
            names.append("".join(written))
        is_tied = are_claims and self._holds_a_depth(_split(line), formulas)
        return replace(line, names=tuple(names), comment=f"{line.comment} {_HOLDS_A_DEPTH * is_tied}".strip())

    def _holds_a_depth(self, split: list[list[str]], formulas: dict[Place, Formula]) -> bool:
        """Whether its target's number also counts blocks that its pattern does not capture."""
        pattern = split[0]
        for place, formula in formulas.items():
            if place.name and formula[1:] != (1, 0):
                inner = (at for at in range(formula.source.at + 2, len(pattern), 2) if Place(0, at) not in formulas)
                is_unrolled = any(pattern[at - 1].endswith(".") and pattern[at + 1].startswith(".") for at in inner)
                if is_unrolled or len(self._runs.get("".join(split[place.name][: place.at]), ())) > 1:
                    return True
        return False


def _first_inner_number(places: list[Place], targets: list[list[str]], formulas: dict[Place, Formula]) -> list[Place]:
    """The first of the places that numbers a module around others, and lies after all that are captured already."""
    start = max((place.at for place in formulas if place.name), default=0)
    inner = [place for place in places if place.at > start and "." in targets[place.name - 1][place.at + 1]]
    return inner[:1]


def _skeleton(parts: list[str], at: int) -> str:
    return "#".join(parts[:at:2])


def _numbers_blocks(parts: list[str], at: int, function: str) -> bool:
    """Whether the number may count blocks. That of `fc2` tells a layer from its neighbours instead."""
    before, after = "".join(parts[:at]), "".join(parts[at + 1 :])
    is_segment = before[-1:] in ("", ".") and after[:1] in ("", ".")
    return is_segment or after.count(".") > (function == "param")


def _as_cycle(
    lines: list[Line], block: Place, columns: dict[Place, list[int]]
) -> list[tuple[list[Line], dict[Place, Formula]]]:
    """Lines whose blocks take turns among several lists, as `h.{2*i+1}` goes to `full.{i}`. Empty if they do not."""
    varying = [place for place, numbers in columns.items() if place.name and len(set(numbers)) > 1]
    for counter in varying:
        # The target's other numbers say which of the lists it is.
        turns: dict[tuple[int, ...], list[int]] = {}
        for row in range(len(lines)):
            turns.setdefault(tuple(columns[place][row] for place in varying if place != counter), []).append(row)
        solved = []
        for rows in turns.values():
            counts, blocks = ([columns[place][row] for row in rows] for place in (counter, block))
            formula = _fit(block, counts, blocks) if len(set(counts)) > 1 else None
            if formula and formula.times > 1 and formula.plus >= 0:
                solved.append(([lines[row] for row in rows], {block: formula, counter: Formula(block)}))
        if len(solved) == len(turns):
            return solved
    return []


def _fit(source: Place, xs: list[int], ys: list[int]) -> Formula | None:
    other = next(at for at, x in enumerate(xs) if x != xs[0])
    times = (ys[other] - ys[0]) // (xs[other] - xs[0])
    plus = ys[0] - times * xs[0]
    fits = times > 0 and all(times * x + plus == y for x, y in zip(xs, ys, strict=True))
    return Formula(source, times, plus) if fits else None
