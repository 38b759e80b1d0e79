"""Stage 5: find each claim's leaf in the model, and make one value of everything that is bound for it.

    claims, after the moves                     the leaf
    layers.fc.kernel, entry 0 of a stack        params/layers/fc/kernel = stack(entry 0, entry 1)
    layers.fc.kernel, entry 1 of that stack

Two claims for one leaf that are not entries of one stack are a collision, unless the rules tie them.
"""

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
    """The leaves, and what the next stage needs to account for every tensor."""

    used: set[str]
    matched: set[Rule]
    problems: list[Problem]
    leaves: list[Leaf] = field(default_factory=list)
    must_agree: list[tuple[Value, Value]] = field(default_factory=list)
    unplaced: dict[str, str] = field(default_factory=dict)
    settled: set[Slot] = field(default_factory=set)
    """The leaves that are filled, fresh, or already the subject of a problem."""


def assemble(request: Request, state: StateDict, claimed: Claimed) -> Assembled:
    """The leaves that the claims fill, followed by those that a layer works out from others."""
    result = Assembled(set(claimed.used), set(claimed.matched), list(claimed.problems))
    sorter = _LeafSorter(request, state, result)
    for failure in claimed.failures:
        sorter.report(failure)
    for item in claimed.left:
        if sorter.is_fresh(item.path):
            result.used.update(item.value.entries())
    for item in claimed.items:
        sorter.add(item)
    placed = (item for bound in sorter.items.values() for _, item in bound if item.positions)
    joiner = _Joiner(state, Stacks(request, placed), result)
    for path, *values in claimed.collisions:
        if not sorter.is_fresh(path):
            joiner.collide(path, values)
    for key, bound in sorter.items.items():
        joiner.add_leaf(key, bound)
    if request.model is not None:
        _complete(request.model, result)
    return result


class _LeafSorter:
    """Sorts items by their leaves, and drops those for fresh ones."""

    def __init__(self, request: Request, state: StateDict, result: Assembled) -> None:
        self.items: dict[Slot | Path, list[tuple[Path, Item]]] = {}
        self._model = request.model
        self._state = state
        self._result = result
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
        """Report a module that did not suit its rule, unless the model has no use for it."""
        nodes = self._model.find(failure.path) if self._model else []
        is_spare = failure.entries and self._state.optional.issuperset(failure.entries) and not nodes
        if not is_spare and not self.is_fresh(failure.path):
            self._result.problems.append(failure.problem)
            self._result.settled.update(slot for top in nodes for node in top.walk() for slot in node.slots)

    def add(self, item: Item) -> None:
        if not item.path:
            self._result.problems.append(Problem("empty_target", item.value.entries()[0]))
        elif self._model is None:
            self._add_without_model(item)
        else:
            self._add_to_slot(item, self._model.slots_at(item.path, item.collection))

    def _add_without_model(self, item: Item) -> None:
        if "{-" in item.path and FROM_END.search(item.path) and not FROM_END.search(item.value.entries()[0]):
            self._result.problems.append(leaf_problem(item.path, "counts_from_end"))
        place = (item.collection, *linen_path(item.path))
        self.items.setdefault(place, []).append((place, item))

    def _add_to_slot(self, item: Item, slots: Sequence[tuple[Slot, Path]]) -> None:
        if len(slots) > 1:
            self._result.settled.update(slot for slot, _ in slots)
            facts = {"choices": [slot.path for slot, _ in slots]}
            self._result.problems.append(Problem("ambiguous_target", item.value.entries()[0], item.path, facts))
            return
        if not slots:
            if not self.is_fresh(item.path):
                self._result.unplaced.update(dict.fromkeys(item.value.entries(), item.path))
            return
        slot, place = slots[0]
        if slot not in self._fresh_slots:
            self._result.settled.add(slot)
            self.items.setdefault(slot, []).append((place, item))
            return
        # A shared parameter may be fresh under another of its paths than the one that the item is bound for.
        entries = item.value.entries()
        if not self._fresh.covering(spellings(place)) and not self._state.optional.issuperset(entries):
            self._result.problems.append(Problem("dropped_by_fresh", entries[0], slot.path, {"path": item.path}))


class _Joiner:
    """Stacks the items of a leaf, and notes those that compete for it."""

    def __init__(self, state: StateDict, stacks: Stacks, result: Assembled) -> None:
        self._ties = set(state.ties)
        self._stacks = stacks
        self._result = result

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
        """The one value of the items that are bound for a leaf, or None if a problem with it was reported."""
        if len(items) == 1 and not items[0].positions:
            return items[0].value
        stacks = {item.positions[-1].stack if item.positions else None for item in items}
        if None in stacks or len(stacks) > 1:
            self.collide(path, [item.value for item in items])
            return items[0].value
        return self._stacked(path, items)

    def _stacked(self, path: str, items: list[Item]) -> Value | None:
        """The value of items whose outermost stack is the same, or None if that has a problem."""
        position = items[0].positions[-1]
        members: dict[int, list[Item]] = {}
        for item in items:
            *inner, outermost = item.positions
            members.setdefault(outermost.number, []).append(item._replace(positions=tuple(inner)))
        if (gap := self._stacks.gap(path, position, members)) is not None:
            self._result.problems.append(gap)
            return None
        values = [self._value(path, members[number]) for number in sorted(members)]
        entries = [value for value in values if value is not None]
        if len(entries) < len(values):
            return None
        try:
            return Value.of(Stack(position.axis), entries)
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
    if not completed:
        return
    for at, leaf in enumerate(result.leaves):
        if leaf.slot in completed:
            result.leaves[at] = leaf._replace(value=completed.pop(leaf.slot))
    for slot, value in completed.items():
        if slot not in result.settled:
            result.leaves.append(Leaf(slot.path, slot.places[0], slot, value, None))
            result.settled.add(slot)
