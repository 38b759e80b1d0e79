"""Stage 5: find each claim's leaf in the model, and make one value of everything that is bound for it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fluximport.errors import Problem, unsuited
from fluximport.patterns import FROM_END
from fluximport.rules.edits import StateDict
from fluximport.rules.engine.claim import Claimed, Failure, Item
from fluximport.rules.engine.matching import Leaf, Request, leaf_problem
from fluximport.rules.engine.stacks import Stacks
from fluximport.rules.layers.kind import Layer
from fluximport.rules.model import Model, Path, Slot, linen_path, spellings
from fluximport.rules.moves import FreshRules
from fluximport.rules.rule import Rule
from fluximport.rules.steps.arithmetic import Stack
from fluximport.rules.values import Mismatch, Value


@dataclass(frozen=True)
class Assembled:
    used: set[str]
    matched: set[Rule]
    problems: list[Problem]
    leaves: list[Leaf] = field(default_factory=list)
    must_agree: list[tuple[Value, Value]] = field(default_factory=list)
    unplaced: dict[str, str] = field(default_factory=dict)
    settled: set[Slot] = field(default_factory=set)
    """The leaves that are filled, fresh, or already the subject of a problem."""


def assemble(request: Request, state: StateDict, claimed: Claimed) -> Assembled:
    result = Assembled(set(claimed.used), set(claimed.matched), list(claimed.problems))
    placement = _LeafSorter(request, state, result)
    for failure in claimed.failures:
        placement.report(failure)
    result.used.update(name for item in claimed.left if placement.is_fresh(item.path) for name in item.value.entries())
    for item in claimed.items:
        placement.add(item)
    placed = (item for bound in placement.items.values() for _, item in bound if item.positions)
    joiner = _Joiner(state, Stacks(request, placed), result)
    for path, *values in claimed.rivals:
        if not placement.is_fresh(path):
            joiner.collide(path, values)
    for key, bound in placement.items.items():
        joiner.add_leaf(key, bound)
    if request.model is not None:
        _complete(request.model, result)
    return result


class _LeafSorter:
    """Sorts items by their leaves, and drops those for fresh ones."""

    def __init__(self, request: Request, state: StateDict, result: Assembled) -> None:
        self.items: dict[Slot | Path, list[tuple[Path, Item]]] = {}
        self._model, self._state, self._result = request.model, state, result
        self._fresh_slots: set[Slot] = set()
        fresh = FreshRules(request.rules)
        if self._model is None:
            result.problems.extend(Problem("fresh_without_model", facts={"rule": repr(rule)}) for rule in fresh.rules)
        for slot in self._model.slots if self._model and fresh.rules else ():
            if rules := fresh.covering(name for place in slot.places for name in spellings(place)):
                self._fresh_slots.add(slot)
                result.matched.update(rules)
        result.settled.update(self._fresh_slots)
        # A rule that covers no leaf of the model is a typo, and must not swallow tensors.
        self._fresh = FreshRules(rule for rule in fresh.rules if rule in result.matched)

    def is_fresh(self, path: str) -> bool:
        return bool(self._fresh.rules and self._fresh.covering([path, ".".join(linen_path(path))]))

    def report(self, failure: Failure) -> None:
        nodes = self._model.find(failure.path) if self._model else []
        is_spare = failure.entries and self._state.optional.issuperset(failure.entries) and not nodes
        if not is_spare and not self.is_fresh(failure.path):
            self._result.problems.append(failure.problem)
            self._result.settled.update(slot for top in nodes for node in top.walk() for slot in node.slots)

    def add(self, item: Item) -> None:
        problems, path = self._result.problems, item.path
        if not path:
            problems.append(Problem("empty_target", item.value.entries()[0]))
        elif self._model is None:
            if "{-" in path and FROM_END.search(path) and not FROM_END.search(item.value.entries()[0]):
                problems.append(leaf_problem(path, "counts_from_end"))
            place = (item.collection, *linen_path(path))
            self.items.setdefault(place, []).append((place, item))
        elif len(slots := self._model.slots_at(path, item.collection)) > 1:
            self._result.settled.update(slot for slot, _ in slots)
            choices = [slot.path for slot, _ in slots]
            problems.append(Problem("ambiguous_target", item.value.entries()[0], path, {"choices": choices}))
        elif not slots:
            if not self.is_fresh(path):
                self._result.unplaced.update(dict.fromkeys(item.value.entries(), path))
        elif slots[0][0] not in self._fresh_slots:
            self._result.settled.add(slots[0][0])
            self.items.setdefault(slots[0][0], []).append((slots[0][1], item))
        elif not self._fresh.covering(spellings(slots[0][1])) and not self._state.optional.issuperset(
            item.value.entries()
        ):
            problems.append(Problem("dropped_by_fresh", item.value.entries()[0], slots[0][0].path, {"path": path}))


class _Joiner:
    """Stacks the items of a leaf, and notes those that compete for it."""

    def __init__(self, state: StateDict, stacks: Stacks, result: Assembled) -> None:
        self._ties, self._stacks, self._result = set(state.ties), stacks, result

    def add_leaf(self, key: Slot | Path, bound: list[tuple[Path, Item]]) -> None:
        slot, path = (key, key.path) if isinstance(key, Slot) else (None, "/".join(key))
        place, first = bound[0]
        if len(bound) == 1 and not first.positions:
            self._result.leaves.append(Leaf(path, place, slot, first.value, first.rule))
            return
        places: dict[Path, list[Item]] = {}
        for own, item in bound:
            places.setdefault(own, []).append(item)
        values = [self._value(path, items) for items in places.values()]
        if len(whole := [value for value in values if value is not None]) == len(values):
            rules = [item.rule for _, item in bound]
            self._result.must_agree.extend((whole[0], twin) for twin in whole[1:])
            rule = None if None in rules else rules[0]
            self._result.leaves.append(Leaf(path, place, slot, whole[0], rule, whole[1:], first.positions))

    def collide(self, path: str, values: Sequence[Value]) -> None:
        """Two values have one target. That is an error, unless they are the two sides of a declared tie."""
        names = tuple(name for value in values for name in value.entries())
        if len(values) == 2 and (names in self._ties or names[::-1] in self._ties):
            self._result.must_agree.append((values[0], values[1]))
        else:
            self._result.problems.append(Problem("collision", names[0], path, {"sources": names}))

    def _value(self, path: str, items: list[Item]) -> Value | None:
        if len(items) == 1 and not items[0].positions:
            return items[0].value
        stacks = {item.positions[-1].stack if item.positions else None for item in items}
        if None in stacks or len(stacks) > 1:
            self.collide(path, [item.value for item in items])
            return items[0].value
        position, members = items[0].positions[-1], dict[int, list[Item]]()
        for item in items:
            members.setdefault(item.positions[-1].number, []).append(item._replace(positions=item.positions[:-1]))
        if (gap := self._stacks.gap(path, position, members)) is not None:
            self._result.problems.append(gap)
            return None
        values = [self._value(path, members[number]) for number in sorted(members)]
        try:
            return None if None in values else Value.of(Stack(position.axis), [value for value in values if value])
        except Mismatch as mismatch:
            self._result.problems.append(unsuited(path, str(mismatch)))
            return None


def _complete(model: Model, result: Assembled) -> None:
    """Add the leaves that follow from others. They come last, since an export must write them last."""
    layers = {
        path: layer
        for path, layer in model.layers.items()
        if isinstance(layer, Layer) and type(layer).complete is not Layer.complete
    }
    values = {leaf.slot: leaf.value for leaf in result.leaves if leaf.slot} if layers else {}
    completed: dict[Slot, Value] = {}
    for path, layer in layers.items():
        try:
            completed |= layer.complete(path, model, values)
        except Mismatch as mismatch:
            result.problems.append(unsuited("/".join(path), str(mismatch)))
    if completed:
        result.leaves[:] = [
            leaf._replace(value=completed.pop(leaf.slot)) if leaf.slot in completed else leaf for leaf in result.leaves
        ]
        result.leaves.extend(
            Leaf(slot.path, slot.places[0], slot, value, None)
            for slot, value in completed.items()
            if slot not in result.settled
        )
        result.settled.update(completed)
