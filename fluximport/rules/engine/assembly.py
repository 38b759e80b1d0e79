"""Making one value for each leaf from everything that landed on it."""

from collections.abc import Sequence
from typing import NamedTuple

from fluximport.rules.model import Path, Slot
from fluximport.rules.moves import Positions
from fluximport.rules.problems import Problems
from fluximport.rules.rule import Rule
from fluximport.rules.steps.arithmetic import Stack
from fluximport.rules.values import Misfit, Value
from fluximport.text import listing


class Item(NamedTuple):
    """A value that is bound for a leaf, or for one entry of a stacked leaf."""

    place: Path
    positions: Positions
    value: Value
    inferred: bool


class Leaf(NamedTuple):
    """One leaf of the result, and the value that fills it."""

    path: str
    keys: Path
    slot: Slot | None
    value: Value
    inferred: bool
    twins: Sequence[Value]
    """What the file holds for the other paths of a shared parameter."""


class Assembly:
    def __init__(self, problems: Problems, ties: Sequence[tuple[str, str]]) -> None:
        self.items: dict[Slot | Path, list[Item]] = {}
        self.must_agree: list[tuple[Value, Value]] = []
        self._problems = problems
        self._ties = ties
        self._numbers: dict[tuple[Rule, str], set[int]] = {}

    def leaves(self) -> list[Leaf]:
        for items in self.items.values():
            for item in items:
                for position in item.positions:
                    self._numbers.setdefault((position.rule, position.stack), set()).add(position.number)
        leaves = []
        for key, items in self.items.items():
            slot, path = (key, key.path) if isinstance(key, Slot) else (None, "/".join(key))
            try:
                leaves.append(self._leaf(path, slot, items))
            except Misfit as misfit:
                self._problems.add(f"{path}: {misfit}")
        branches = {leaf.keys[:-1] for leaf in leaves if leaf.slot is None}
        branches |= {branch[:end] for branch in branches for end in range(2, len(branch))}
        for leaf in leaves:
            if leaf.keys in branches:
                self._problems.add(f"{leaf.path} is both a leaf and a subtree. Move one with to= or fx.rename.")
        return leaves

    def collide(self, path: str, values: Sequence[Value]) -> None:
        """Two values have one target. That is an error, unless they are the two sides of a declared tie."""
        names = tuple(name for value in values for name in value.entries())
        if len(values) == 2 and (names in self._ties or names[::-1] in self._ties):
            self.must_agree.append((values[0], values[1]))
            return
        self._problems.add(
            f"{path} is the target of more than one source: {listing(names)}. Skip or move all but one. "
            "For numbered blocks, keep the index in the target, or use fx.stack."
        )

    def _leaf(self, path: str, slot: Slot | None, items: list[Item]) -> Leaf:
        first = items[0]
        if len(items) == 1 and not first.positions:
            return Leaf(path, first.place, slot, first.value, first.inferred, ())
        by_place: dict[Path, list[Item]] = {}
        for item in items:
            by_place.setdefault(item.place, []).append(item)
        value, *twins = (self._value(path, group) for group in by_place.values())
        self.must_agree += [(value, twin) for twin in twins]
        return Leaf(path, first.place, slot, value, any(item.inferred for item in items), twins)

    def _value(self, path: str, items: list[Item]) -> Value:
        stacks = {item.positions[-1][:2] if item.positions else None for item in items}
        if None in stacks or len(stacks) > 1:
            if len(items) > 1:
                self.collide(path, [item.value for item in items])
            return items[0].value
        rule, stack, axis, _ = items[0].positions[-1]
        members: dict[int, list[Item]] = {}
        for item in items:
            members.setdefault(item.positions[-1].number, []).append(item._replace(positions=item.positions[:-1]))
        numbers = self._numbers[rule, stack]
        gap = next((n for n in range(min(numbers), max(numbers) + 1) if n not in members), None)
        if gap is not None:
            raise Misfit(
                f"{rule!r} has a gap: index {gap} is missing. If only some blocks have this tensor, "
                "move it out with fx.rename before the stack."
            )
        return Value.of(Stack(axis), [self._value(path, members[number]) for number in sorted(members)])
