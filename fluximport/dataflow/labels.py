"""Labels that say what each axis of an array is made of, and how they pass through a step."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fluximport.dataflow.axes import Link
from fluximport.dataflow.graph import Shape


class Factor(NamedTuple):
    """One of the axes that were flattened into an axis."""

    size: int
    role: int | None = None
    """What it stands for, if that is known."""
    pieces: tuple[tuple[int, "Label"], ...] = ()
    """For a concatenation, the start and the label of each known piece."""


Label = tuple[Factor, ...]
"""The factors of one axis, slowest first. None has size 1."""
Labels = tuple[Label, ...]


def plain(size: int, role: int | None = None) -> Label:
    return (Factor(size, role),) if size > 1 else ()


def role_of(label: Label) -> int | None:
    """The role of an axis that has just one."""
    return label[0].role if len(label) == 1 else None


def roles_in(labels: Iterable[Label]) -> Iterator[int]:
    return (factor.role for label in labels for factor in label if factor.role is not None)


def pieces_of(label: Label) -> tuple[tuple[int, Label], ...]:
    """The flattened runs along an axis, and where each starts."""
    return ((0, label),) if len(label) > 1 else label[0].pieces if label else ()


def forward(labels: Labels, link: Link, shape: Shape) -> Labels:
    """From the operand's labels to those of the result, which has this shape."""
    if link.axes is None:
        return _reshaped(labels, shape)
    return _placed(labels, link.operand.shape, shape, [(a, b, link.shifts.get(a, 0)) for a, b in link.axes.items()])


def backward(labels: Labels, link: Link, shape: Shape) -> Labels:
    """From the labels of the result, which has this shape, to the operand's."""
    if link.axes is None:
        return _reshaped(labels, link.operand.shape)
    return _placed(labels, shape, link.operand.shape, [(b, a, -link.shifts.get(a, 0)) for a, b in link.axes.items()])


def merged(options: Sequence[Labels]) -> Labels:
    """For each axis, the label that says most. Earlier options win a tie."""
    return options[0] if len(options) == 1 else tuple(map(_best, zip(*options, strict=True)))


def _best(labels: Sequence[Label]) -> Label:
    if joined := [label[0] for label in labels if len(label) == 1 and label[0].pieces]:
        pieces = {start: label for factor in joined for start, label in factor.pieces}
        return (Factor(joined[0].size, None, tuple(pieces.items())),)
    return max(labels, key=lambda label: len(set(roles_in([label]))))


def _size(label: Label) -> int:
    return label[0].size * _size(label[1:]) if label else 1


def _placed(labels: Labels, before: Shape, after: Shape, moves: Iterable[tuple[int, int, int]]) -> Labels:
    result = [plain(size) for size in after]
    for source, axis, shift in moves:
        label, size = labels[source], after[axis]
        if before[source] == size and not shift:
            result[axis] = label
        elif (role := role_of(label)) is not None:
            result[axis] = plain(size, role)
        elif pieces := [(at + shift, run) for at, run in pieces_of(label) if 0 <= at + shift <= size - _size(run)]:
            result[axis] = pieces[0][1] if _size(pieces[0][1]) == size else (Factor(size, None, tuple(pieces)),)
    return tuple(result)


def _reshaped(labels: Labels, shape: Shape) -> Labels:
    pending = [factor for label in labels for factor in label][::-1]
    result = []
    for size in shape:
        label: list[Factor] = []
        while size > 1 and pending:
            factor = pending.pop()
            if factor.size % size == 0 and factor.size > size:
                pending.append(Factor(factor.size // size, factor.role))
                factor = Factor(size, factor.role)
            elif size % factor.size:
                # The cut falls inside a factor, so nothing is known of it or of the next.
                pending.append(Factor(factor.size * pending.pop().size) if pending else Factor(size))
                continue
            size //= factor.size
            # Parts of one axis join up again, and a repeat, as in upsampling, lengthens the axis before it.
            if label and factor.role in (label[-1].role, None) and not (factor.pieces or label[-1].pieces):
                factor = Factor(factor.size * label[-1].size, label.pop().role)
            label.append(factor)
        result.append(tuple(label))
    return tuple(result)
