"""The third stage: rules that move target paths. Also `fresh`, which names target paths."""

from collections.abc import Sequence
from typing import NamedTuple

from fluximport.errors import RuleError
from fluximport.rules.patterns import Pattern, Template, join
from fluximport.rules.rule import Rule, call_text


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
    def __init__(self, call: str, pattern: str, to: str, stack_axis: int | None = None) -> None:
        super().__init__(call, pattern)
        self._pattern = Pattern(pattern)
        self._to = Template(dotted(to), self._pattern)
        self._axis = stack_axis
        self._dropped = [name for name in self._pattern.captures if name not in self._to.fields]
        if stack_axis is not None and len(self._dropped) != 1:
            raise RuleError(
                f"{call}: the pattern must capture the index, and the target must leave out that capture alone, "
                "as in stack('layers.{i}', 'layers')"
            )

    def move(self, path: str) -> tuple[str, Positions] | None:
        found = self._pattern.match_start(path)
        if found is None:
            return None
        captures, rest = found
        root = self._to.fill(captures)
        moved = join(root, rest)
        if self._axis is None:
            return moved, ()
        index = captures[self._dropped[0]]
        return (moved, (Position(self, root, self._axis, int(index)),)) if is_index(index) else None


def is_index(segment: str) -> bool:
    return segment.isdigit() and segment.isascii() and len(segment) < 20


def follow(path: str, moves: Sequence[Move], matched: set[Rule] | None = None) -> tuple[str, Positions]:
    """Where the moves take `path`, in turn. Those that apply are added to `matched`."""
    positions: Positions = ()
    for rule in moves:
        if found := rule.move(path):
            path, positions = found[0], positions + found[1]
            if matched is not None:
                matched.add(rule)
    return path, positions


def rename(pattern: str, to: str) -> Rule:
    """Move a subtree or a leaf to another path. `to=""` lifts a subtree to the root.

    It sees the paths that the layer rules made, and the PyTorch names of the tensors that none claimed.
    """
    return Move(call_text("rename", pattern, to), pattern, to)


def stack(pattern: str, to: str, *, axis: int = 0) -> Rule:
    """Join numbered subtrees into one whose leaves have one more axis, as a scanned layer needs.

    The index is the capture that `to` leaves out. Entries go in numeric order, and a gap is an error.

    >>> fx.stack("encoder.layers.{i}", "encoder.layers")
    stack('encoder.layers.{i}', 'encoder.layers')
    """
    return Move(call_text("stack", pattern, to, axis=axis or None), pattern, to, axis)


class Fresh(Rule):
    def __init__(self, target: str) -> None:
        super().__init__(call_text("fresh", target), target)
        self._pattern = Pattern(dotted(target.removeprefix("params/")))

    def covers(self, path: str) -> bool:
        return self._pattern.match_start(path) is not None


def fresh(target: str) -> Rule:
    """Keep the initial values of `like` for this target subtree, and drop the file's tensors for it."""
    return Fresh(target)
