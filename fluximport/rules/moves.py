"""The rules that work on target paths: `rename`, `stack` and `fresh`."""

from collections.abc import Iterable
from typing import NamedTuple

from fluximport.errors import RuleError
from fluximport.patterns import Pattern, Template, is_index, join
from fluximport.rules.calls import Call
from fluximport.rules.indexes import PatternIndex
from fluximport.rules.rule import Rule


class Position(NamedTuple):
    """Which entry of a stack something becomes."""

    rule: "Move"
    stack: str
    axis: int
    number: int


Positions = tuple[Position, ...]


def dotted(path: str) -> str:
    """Target paths are shown with slashes, so rules accept them that way too."""
    return path.replace("/", ".") if isinstance(path, str) else path


class Move(Rule):
    def __init__(self, call: Call, pattern: str, to: str, stack_axis: int | None = None) -> None:
        super().__init__(call, pattern)
        self.pattern = Pattern(pattern)
        self.to = Template(dotted(to), self.pattern)
        self._axis = stack_axis
        self._dropped = [name for name in self.pattern.captures if name not in self.to.fields]
        if stack_axis is not None and len(self._dropped) != 1:
            raise RuleError(
                f"{call}: the pattern must capture the index, and the target must leave out that capture alone, "
                "as in stack('layers.{i}', 'layers')"
            )

    def move(self, path: str) -> tuple[str, Positions] | None:
        found = self.pattern.match_start(path)
        if found is None:
            return None
        captures, rest = found
        root = self.to.fill(captures)
        moved = join(root, rest)
        if self._axis is None:
            return moved, ()
        index = captures[self._dropped[0]]
        return (moved, (Position(self, root, self._axis, int(index)),)) if is_index(index) else None


class Moved(NamedTuple):
    path: str
    positions: Positions = ()
    rules: tuple[Move, ...] = ()


class Moves:
    """The `rename` and `stack` rules of a list."""

    def __init__(self, rules: Iterable[Rule] = ()) -> None:
        self._rules = [rule for rule in rules if isinstance(rule, Move)]
        self._index = PatternIndex([rule.pattern for rule in self._rules])

    def __bool__(self) -> bool:
        return bool(self._rules)

    def follow(self, path: str) -> Moved:
        """Where the rules take `path`, in turn."""
        positions: Positions = ()
        applied: tuple[Move, ...] = ()
        done = 0
        while done < len(self._rules):
            for at in self._index.candidates(path):
                if at >= done and (found := self._rules[at].move(path)):
                    path, positions, applied, done = found[0], positions + found[1], (*applied, self._rules[at]), at + 1
                    break
            else:
                break
        return Moved(path, positions, applied)


def rename(pattern: str, to: str) -> Rule:
    """Move a subtree or a leaf to another path. `to=""` lifts a subtree to the root.

    It sees the paths that the layer rules made, and the PyTorch names of the tensors that none claimed.
    """
    return Move(Call.of("rename", pattern, to), pattern, to)


def stack(pattern: str, to: str, *, axis: int = 0) -> Rule:
    """Join numbered subtrees into one whose leaves have one more axis, as a scanned layer needs.

    The index is the capture that `to` leaves out. Entries go in numeric order, and a gap is an error.

    >>> fx.stack("encoder.layers.{i}", "encoder.layers")
    stack('encoder.layers.{i}', 'encoder.layers')
    """
    return Move(Call.of("stack", pattern, to, axis=axis or None), pattern, to, axis)


class Fresh(Rule):
    def __init__(self, target: str) -> None:
        super().__init__(Call.of("fresh", target), target)
        self.pattern = Pattern(dotted(target.removeprefix("params/")))


class FreshRules:
    """The `fresh` rules of a list."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self.rules = [rule for rule in rules if isinstance(rule, Fresh)]
        self._index = PatternIndex([rule.pattern for rule in self.rules])

    def covering(self, paths: Iterable[str]) -> list[Fresh]:
        """The rules that name any of these dotted paths, or a module above one."""
        candidates = ((self.rules[at], path) for path in paths for at in self._index.candidates(path))
        return [rule for rule, path in candidates if rule.pattern.match_start(path) is not None]


def fresh(target: str) -> Rule:
    """Keep the initial values of `like` for this target subtree, and drop the file's tensors for it."""
    return Fresh(target)
