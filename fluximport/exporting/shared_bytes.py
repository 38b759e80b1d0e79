"""Tensors of a template that are different views of the same bytes, as after `Parameter(other.weight.t())`."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fluximport.tensors import LazyTensor, Strided, computed
from fluximport.tensors.casts import widest_dtype

# Deciding overlap exactly is NP-complete. Views that take more steps than this count as overlapping.
_MOST_STEPS = 10**6


class _NamedView(NamedTuple):
    name: str
    tensor: Strided
    first: int
    """The address of the first element."""
    start: int
    stop: int

    def over(self, buffer: NDArray[Any], origin: int) -> NDArray[Any]:
        """The same view of a buffer that has one element for each of the storage's, from the address `origin`."""
        size = self.tensor.dtype.itemsize
        strides = [stride // size * buffer.itemsize for stride in self.tensor.strides]
        return np.lib.stride_tricks.as_strided(buffer[(self.first - origin) // size :], self.tensor.shape, strides)


class SharedBytes:
    """Knows which of some tensors overlap, and carries a change in one to the others."""

    def __init__(self, tensors: Mapping[str, LazyTensor]) -> None:
        self._views: dict[str, _NamedView] = {}
        self.overlaps: dict[str, list[str]] = {}
        """For each tensor that shares a byte with others, their names."""
        for first, second in _neighbours(tensors):
            if _overlap(first, second):
                for view, other in ((first, second), (second, first)):
                    self._views[view.name] = view
                    self.overlaps.setdefault(view.name, []).append(other.name)

    def updated(self, changed: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Each tensor that overlaps a changed one, as it is once every change has been stored."""
        result = {}
        for name, others in self.overlaps.items():
            if any(other in changed for other in others):
                # Every view stores the changes in one order, so where two disagree, one of them is seen to lose.
                views = [self._views[each] for each in sorted({name, *changed.keys() & others})]
                inputs = [tensor for view in views for tensor in (view.tensor, changed.get(view.name, view.tensor))]
                own = self._views[name].tensor
                dtype = widest_dtype(own.dtype) if own.dtype.kind not in "biu" else own.dtype
                result[name] = computed(partial(_store, views, name, dtype), inputs, own.shape, dtype, name=name)
        return result


def _store(views: list[_NamedView], name: str, dtype: np.dtype[Any], *arrays: NDArray[Any]) -> NDArray[Any]:
    """The values of one of the views, given each view's old and new ones."""
    origin = min(view.start for view in views)
    buffer = np.empty((max(view.stop for view in views) - origin) // views[0].tensor.dtype.itemsize, dtype)
    at = [view.name for view in views].index(name)
    result = views[at].over(buffer, origin)
    result[...] = arrays[2 * at]
    for view, old, new in zip(views, arrays[::2], arrays[1::2], strict=True):
        # What a rule left as it was in one view must not undo a change made through another.
        np.copyto(view.over(buffer, origin), new, casting="unsafe", where=old != new)
    return result


def _neighbours(tensors: Mapping[str, LazyTensor]) -> Iterator[tuple[_NamedView, _NamedView]]:
    """The pairs of views whose spans meet."""
    storages: dict[object, list[_NamedView]] = {}
    for name, tensor in tensors.items():
        if not isinstance(tensor, Strided) or not tensor.size or tensor.problem:
            continue
        reaches = [(size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides, strict=True) if size > 1]
        # A broadcast view is a stand-in for a shape: PyTorch cannot load into one.
        if all(reaches):
            storage, first = tensor.storage.locate(tensor.offset)
            start = first + sum(min(reach, 0) for reach in reaches)
            stop = first + sum(max(reach, 0) for reach in reaches) + tensor.dtype.itemsize
            storages.setdefault((storage, tensor.dtype), []).append(_NamedView(name, tensor, first, start, stop))
    for views in storages.values():
        run: list[_NamedView] = []
        end = 0
        for view in sorted(views, key=lambda view: view.start):
            if view.start >= end:
                yield from combinations(run, 2)
                run = []
            run.append(view)
            end = max(end, view.stop)
        yield from combinations(run, 2)


def _overlap(first: _NamedView, second: _NamedView) -> bool:
    """Spans meet without a shared byte where views take turns, as the column blocks of one matrix do."""
    if first.stop <= second.start or second.stop <= first.start:
        return False
    origin = min(first.start, second.start)
    # NumPy compares addresses only, so the buffer needs no memory behind it.
    buffer = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), (max(first.stop, second.stop) - origin,), (1,))
    try:
        return np.shares_memory(first.over(buffer, origin), second.over(buffer, origin), max_work=_MOST_STEPS)
    except np.exceptions.TooHardError:
        return True
