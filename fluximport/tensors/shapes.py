"""Integer arithmetic on shapes and strides."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from functools import lru_cache

Shape = tuple[int, ...]


@lru_cache(maxsize=256)
def row_major_strides(shape: Shape, itemsize: int) -> Shape:
    strides = []
    for size in reversed(shape):
        strides.append(int(itemsize))
        itemsize *= size
    return tuple(reversed(strides))


def extent(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> int:
    """Bytes from the first element to the end of the last, for a non-empty view with no negative stride."""
    return itemsize + sum(map(operator.mul, shape, strides)) - sum(strides)


@lru_cache(maxsize=256)
def has_no_gaps(shape: Shape, strides: Shape, itemsize: int) -> bool:
    """Whether a non-empty view spans, in any order, exactly as many bytes from its first element as it has."""
    return min(strides, default=0) >= 0 and extent(shape, strides, itemsize) == math.prod(shape) * itemsize


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def inverse(order: Sequence[int]) -> list[int]:
    """The permutation that undoes `order`."""
    return sorted(range(len(order)), key=order.__getitem__)


def coalesce(shape: Shape, strides: Shape) -> tuple[Shape, Shape]:
    """The same elements in the same order, on as few axes as possible."""
    sizes: list[int] = []
    steps: list[int] = []
    for size, stride in zip(shape, strides, strict=True):
        if size == 1:
            continue
        if steps and steps[-1] == size * stride:
            size *= sizes.pop()
            steps.pop()
        sizes.append(size)
        steps.append(stride)
    return tuple(sizes), tuple(steps)


def is_row_major(shape: Shape, strides: Shape, itemsize: int) -> bool:
    """Whether a view's elements lie in order, with no gaps."""
    return coalesce(shape, strides)[1] in ((), (itemsize,))


def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """Strides that give a non-empty view `new_shape`, or None if no strides can."""
    sizes, steps = coalesce(shape, strides)
    runs = zip(sizes, steps, strict=True)
    left, step = 1, 0
    result = []
    for size in new_shape:
        if size > 1 and left == 1:
            left, step = next(runs)
        if left % size:
            return None
        left //= size
        result.append(step * left)
    return tuple(result)


def common_factors(shape: Shape, new_shape: Shape) -> list[Shape] | None:
    """Factor each axis of `new_shape` so that `shape` reaches all the factors by splitting axes alone."""
    cuts = sorted(set(itertools.accumulate(shape, operator.mul)))
    groups = []
    done = 1
    for size in new_shape:
        marks = [done, *(cut for cut in cuts if done < cut < done * size), done * size]
        if any(after % before for before, after in itertools.pairwise(marks)):
            return None
        groups.append(tuple(after // before for before, after in itertools.pairwise(marks)))
        done *= size
    return groups


def boxes(shape: Shape, start: int, stop: int) -> Iterator[tuple[range, ...]]:
    """Cut the row-major positions `start` to `stop` of `shape` into rectangular blocks, in order."""
    if not shape:
        yield ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if within == 0 and stop - start >= row:
            yield (range(index, stop // row), *map(range, shape[1:]))
            start = stop - stop % row
        else:
            end = min(row, stop - index * row)
            yield from ((range(index, index + 1), *box) for box in boxes(shape[1:], within, end))
            start = index * row + end


def blocks(shape: Shape, axis: int, count: int) -> Iterator[tuple[slice, ...]]:
    """Cover `shape` in row-major order, one index at a time before `axis` and `count` at a time on it."""
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], count):
            yield (*(slice(i, i + 1) for i in outer), slice(start, min(start + count, shape[axis])))
