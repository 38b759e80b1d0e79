"""For `resize=True`: the template as it would be if its tensors had the sizes of the parameters."""

from collections.abc import Iterator
from itertools import permutations

from fluximport.exporting.shared_bytes import SharedBytes
from fluximport.rules.engine.matching import Matching
from fluximport.rules.steps.arithmetic import Stack
from fluximport.rules.steps.step import Step
from fluximport.rules.values import Mismatch, Value
from fluximport.tensors import LazyTensor, unreadable
from fluximport.tensors.shapes import Shape, with_size


def resized_tensors(matching: Matching) -> dict[str, LazyTensor]:
    """Stand-ins for the tensors whose leaves all ask for one new shape. Any other mismatch stays an error."""
    wanted: dict[str, set[Shape]] = {}
    for leaf in matching.leaves:
        for value in (leaf.value, *leaf.twins):
            for name, shape in _source_shapes(value, leaf.slot.shape if leaf.slot else value.shape):
                wanted.setdefault(name, set()).add(shape)
    groups = matching.tied_groups()
    views = SharedBytes({group[0]: matching.tensors[group[0]] for group in groups})
    resized: dict[str, LazyTensor] = {}
    for group in groups:
        old = matching.tensors[group[0]]
        shapes = set().union(*(wanted.get(name, ()) for name in group))
        if len(shapes) == 1 and old.shape not in shapes and group[0] not in views.overlaps:
            cause = f"{group[0]} is resized, and the parameters fill only a part of it"
            resized |= dict.fromkeys(group, unreadable(shapes.pop(), old.dtype, cause))
    return resized


def _source_shapes(value: Value, shape: Shape, *, is_edited: bool = False) -> Iterator[tuple[str, Shape]]:
    """The shape that each source needs for `value` to have `shape`, or its present one where none is found."""
    operation = value.operation
    is_edited = is_edited or value.name is not None
    inner = None
    if not value.inputs:
        yield value.sources()[0], shape
    elif operation is None:
        inner = shape
    elif isinstance(operation, Stack) and len(shape) == len(value.shape):
        axis = operation.axis % len(shape)
        inner = shape[:axis] + shape[axis + 1 :]
    # A part that `split` cut out says nothing about the size of the whole.
    elif isinstance(operation, Step) and not is_edited:
        inner = _input_shape(operation, value, shape)
    for source in value.inputs:
        yield from _source_shapes(source, source.shape if inner is None else inner, is_edited=is_edited)


def _input_shape(step: Step, value: Value, shape: Shape) -> Shape | None:
    before = value.inputs[0].tensor
    if len(shape) != len(value.shape):
        return None
    # `pad` and `take` are the steps that change the number of elements. At the parameter's size they do nothing.
    candidates = [shape] if before.size != value.tensor.size and before.ndim == len(shape) else []
    if shape != value.shape:
        for old, new in zip(value.shape, shape, strict=True):
            scalable = [axis for axis, size in enumerate(before.shape) if old != new and old and not size * new % old]
            candidates += [with_size(before.shape, axis, before.shape[axis] * new // old) for axis in scalable]
        candidates += permutations(shape) if before.ndim == len(shape) <= 5 else ()
    for candidate in candidates:
        try:
            if step.do(unreadable(candidate, before.dtype, "a stand-in")).shape == shape:
                return candidate
        except Mismatch:
            continue
    return None
