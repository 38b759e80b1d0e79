"""The rules that work on target paths: `rename`, `stack` and `fresh`."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fluximport.errors import RuleError
from fluximport.patterns import Pattern, Template, is_index, join
from fluximport.rules.calls import Call
from fluximport.rules.indexes import PatternIndex
from fluximport.rules.model import Model
from fluximport.rules.rule import Rule

_COUNTER = re.compile(r"\{\w+\}")


class Position(NamedTuple):
    """Which entry of a stack something becomes."""

    rule: "Move"
    order: int
    """The rule's place among the moves. Two equal rules make two stacks, one inside the other."""
    root: str
    """The path of the stack."""
    axis: int
    number: int

    @property
    def stack(self) -> tuple[int, str]:
        """What all the entries of one stack have in common."""
        return self.order, self.root


Positions = tuple[Position, ...]


def entry_shape(shape: Sequence[int], positions: Positions) -> tuple[int, ...] | None:
    """The shape of one entry of a stacked leaf, or None if the leaf lacks an axis of the stacks."""
    sizes = list(shape)
    for position in reversed(positions):
        if not -len(sizes) <= position.axis < len(sizes):
            return None
        del sizes[position.axis]
    return tuple(sizes)


def dotted(path: str) -> str:
    """Target paths are shown with slashes, so rules accept them that way too."""
    return path.replace("/", ".") if isinstance(path, str) else path


@dataclass(frozen=True, repr=False)
class Move(Rule):
    """A `rename`, or with an axis a `stack`."""

    to: Template
    axis: int | None = None

    def __post_init__(self) -> None:
        if self.axis is not None and len(self._dropped_captures) != 1:
            raise RuleError(
                f"{self!r}: the pattern must capture the index, and the target must leave out that capture alone, "
                "as in stack('layers.{i}', 'layers')"
            )

    @classmethod
    def of(cls, pattern: str, to: str, axis: int | None = None) -> "Move":
        parsed = Pattern(pattern)
        return cls(parsed, Template(dotted(to), parsed), axis)

    @property
    def call(self) -> Call:
        if self.axis is None:
            return Call.of("rename", self.pattern.text, self.to.text)
        return Call.of("stack", self.pattern.text, self.to.text, axis=self.axis or None)

    def move(self, path: str, order: int = 0) -> tuple[str, Positions] | None:
        """The new path, with its position if the rule stacks. None if the rule does not match."""
        found = self.pattern.match_start(path)
        if found is None:
            return None
        captures, rest = found
        root = self.to.fill(captures)
        moved = join(root, rest)
        if self.axis is None:
            return moved, ()
        index = captures[self._dropped_captures[0]]
        return (moved, (Position(self, order, root, self.axis, int(index)),)) if is_index(index) else None

    @cached_property
    def _dropped_captures(self) -> list[str]:
        return [name for name in self.pattern.captures if name not in self.to.fields]


@dataclass(frozen=True, repr=False)
class MoveToPlaces(Move):
    """A `rename` with a list of targets. It moves nothing until `engine/resolve.py` has set its `places`."""

    targets: tuple[str, ...] = ()
    places: tuple[str, ...] = ()
    """The path for each number that the pattern captures."""

    @property
    def call(self) -> Call:
        return Call.of("rename", self.pattern.text, list(self.targets))

    def move(self, path: str, order: int = 0) -> tuple[str, Positions] | None:
        found = self.pattern.match_start(path)
        if found is None:
            return None
        captures, rest = found
        (number,) = captures.values()
        return (
            (join(self.places[int(number)], rest), ()) if is_index(number) and int(number) < len(self.places) else None
        )


class Moved(NamedTuple):
    """Where the moves take a path."""

    path: str
    positions: Positions = ()
    applied: tuple[int, ...] = ()
    """The places, among the moves, of those that matched."""


class Moves:
    """The `rename` and `stack` rules of a list."""

    def __init__(self, rules: Iterable[Rule] = ()) -> None:
        self.rules = [rule for rule in rules if isinstance(rule, Move)]
        self._index = PatternIndex([rule.pattern for rule in self.rules])

    def __bool__(self) -> bool:
        return bool(self.rules)

    def follow(self, path: str) -> Moved:
        """Where the rules take `path`, in turn."""
        positions: Positions = ()
        applied: tuple[int, ...] = ()
        first_untried = 0
        while first_untried < len(self.rules):
            for at in self._index.candidates(path):
                if at >= first_untried and (found := self.rules[at].move(path, at)):
                    break
            else:
                break
            path, position = found
            positions += position
            applied += (at,)
            first_untried = at + 1
        return Moved(path, positions, applied)


def places_in_order(targets: Iterable[str], later: Moves, model: Model) -> list[str]:
    """Every path of the model that the targets give, as their counters run up from 0, the last one fastest.

    `later` are the moves that those paths go through next, which may make them the entries of a stack.
    """

    def counted(target: str) -> Iterator[str]:
        if not _COUNTER.search(target):
            yield from [target] if _is_in_model(target, later, model) else []
            return
        for number in itertools.count():
            places = list(counted(_COUNTER.sub(str(number), target, count=1)))
            if not places:
                return
            yield from places

    return [place for target in targets for place in counted(target)]


def _is_in_model(place: str, later: Moves, model: Model) -> bool:
    """Whether the model has leaves at this place, which are long enough if the place is an entry of a stack."""
    has_leaves = False
    for top in model.find(later.follow(place).path):
        for node in top.walk():
            positions = later.follow(join(place, ".".join(node.path[len(top.path) :]))).positions
            if not all(_has_entry(slot.shape, positions) for slot in node.slots):
                return False
            has_leaves |= bool(node.slots)
    return has_leaves


def _has_entry(shape: Sequence[int], positions: Positions) -> bool:
    lengths = list(shape)
    for position in reversed(positions):
        if not -len(lengths) <= position.axis < len(lengths) or position.number >= lengths.pop(position.axis):
            return False
    return True


def rename(pattern: str, to: str | list[str]) -> Rule:
    """Move a subtree or a leaf to another path.

    It sees the paths that the layer rules made, and the PyTorch names of the tensors that none claimed. Each move sees
    what those before it did: after `stack("h.{i}", "blocks")`, write `rename("blocks.ln", "blocks.norm")`.

    Args:
        pattern: A pattern for the subtree or the leaf. `""` moves everything.
        to: The new path, which may use the pattern's captures. `""` lifts a subtree to the root.
            A list deals numbered blocks out in order: `rename("h.{i}", ["dense.{n}", "moe.{n}"])` gives the first
            target as many blocks as `like` has there, and the next target those that follow. Each field of such a
            target counts from 0, and the last one counts fastest. A later `stack` may join the blocks of each.

    Returns:
        A rule that moves paths.

    Examples:
        >>> rules = [fx.linear("**.fc"), fx.rename("model.h.{i}", "blocks.{i}")]
        >>> params = fx.import_torch_ckpt({"model.h.0.fc.weight": np.ones((2, 3))}, rules)["params"]
        >>> params["blocks_0"]["fc"]["kernel"].shape
        (3, 2)
    """
    if not isinstance(to, list | tuple):
        return Move.of(pattern, to)
    parsed = Pattern(pattern)
    if len(parsed.captures) != 1 or not to or not all(isinstance(target, str) for target in to):
        raise RuleError(f"{Call.of('rename', pattern)} with a list of paths needs a pattern that captures one number")
    return MoveToPlaces(parsed, Template("", parsed), targets=tuple(map(dotted, to)))


def stack(pattern: str, to: str, *, axis: int = 0) -> Rule:
    """Join numbered subtrees into one whose leaves have one more axis, as a scanned layer needs.

    Entries go in numeric order. A gap is an error, and so is a PyTorch list whose entry 0 the file lacks, unless `like`
    confirms the count. Of two stacks, the later one makes the outer axis, so stack experts before layers.

    Args:
        pattern: A pattern for the subtrees, which captures their index.
        to: The path of the stack. The index is the one capture that it leaves out.
        axis: The new axis. It must be the one that the model scans over, which a blueprint checks.

    Returns:
        A rule that moves paths.

    Examples:
        >>> weights = {f"layers.{i}.fc.weight": np.ones((2, 3)) for i in range(12)}
        >>> params = fx.import_torch_ckpt(weights, [fx.linear("**.fc"), fx.stack("layers.{i}", "layers")])["params"]
        >>> params["layers"]["fc"]["kernel"].shape
        (12, 3, 2)
    """
    return Move.of(pattern, to, axis)


@dataclass(frozen=True, repr=False)
class Fresh(Rule):
    """The rule `fresh`. Its pattern is for the paths of the model."""

    if_unused: bool = False

    @property
    def call(self) -> Call:
        return Call.of("fresh", self.pattern.text, if_unused=self.if_unused or None)


class FreshRules:
    """The `fresh` rules of a list."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self.rules = [rule for rule in rules if isinstance(rule, Fresh)]
        self._index = PatternIndex([rule.pattern for rule in self.rules])

    def covering(self, paths: Iterable[str]) -> list[Fresh]:
        """The rules that name any of these dotted paths, or a module above one."""
        candidates = ((self.rules[at], path) for path in paths for at in self._index.candidates(path))
        return [rule for rule, path in candidates if rule.pattern.match_start(path) is not None]


def fresh(target: str, *, if_unused: bool = False) -> Rule:
    """Keep the initial values of `like` for a subtree, as for a new head.

    The tensors that other rules, or inference, send there are dropped. It is an error if the rule matches no leaf. If
    the subtree shares a parameter with the rest of the model, a tensor that reaches it from outside is an error too.

    Args:
        target: A pattern for the path of a module or a leaf of the model.
        if_unused: Whether to keep only the leaves that the blueprint's forward pass does not use, such as the keys of
            layers that share an earlier layer's. Then the rule may match nothing.

    Returns:
        A rule that applies to the model.

    Examples:
        >>> like = {"head": {"kernel": np.zeros((4, 2), np.float32)}, "norm": {"scale": np.zeros(4, np.float32)}}
        >>> weights = {"head.weight": np.ones((1000, 4)), "norm.weight": np.ones(4)}
        >>> rules = [fx.linear("head"), fx.norm("norm"), fx.fresh("head")]
        >>> params = fx.import_torch_ckpt(weights, rules, like=like)
        >>> params["head"]["kernel"].shape, params["norm"]["scale"].tolist()
        ((4, 2), [1.0, 1.0, 1.0, 1.0])
    """
    return Fresh(Pattern(dotted(target.removeprefix("params/"))), if_unused)
