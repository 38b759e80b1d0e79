"""The three kinds of view, which are built from each other.

A lazy tensor is a `Strided` window on a storage, or a tree that joins such windows or merges their axes.
Transposing, slicing, reshaping and casting are pushed down to the windows, so that reading is one copy per window.
"""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fluximport.tensors import shapes
from fluximport.tensors.casts import common_dtype, is_lossless
from fluximport.tensors.copies import Copy
from fluximport.tensors.lazy import LazyTensor
from fluximport.tensors.regions import RegionStorage
from fluximport.tensors.shapes import Shape
from fluximport.tensors.storage import ComputedStorage, MemoryStorage, Storage, WholeStorage
from fluximport.text import format_shape

# A run of indices with a window of its own takes about as long as reading this much.
_RUN_BYTES = 64 << 10
_FEW_RUNS = 8
_LARGEST_GATHER = 4 << 20
_LARGEST_WHOLE = 128 << 20

WindowChange = Callable[["Strided", Sequence[LazyTensor]], LazyTensor]


class View(LazyTensor):
    """Handles the empty and unchanged cases, and falls back where one kind of view cannot express a result."""

    __slots__ = ()

    @abstractmethod
    def windows(self) -> Iterator["Strided"]:
        """The strided views that the tensor is made of."""

    @abstractmethod
    def map_windows(self, change: WindowChange, others: Sequence[LazyTensor] = ()) -> LazyTensor:
        """Replace each window by `change(window, the same parts of others)`, which keeps its shape."""

    @abstractmethod
    def _narrow(self, axis: int, indices: range) -> LazyTensor: ...

    @abstractmethod
    def _reshape(self, shape: Shape) -> LazyTensor | None: ...

    @abstractmethod
    def _astype(self, dtype: np.dtype[Any], name: str) -> LazyTensor: ...

    def storages(self) -> Iterator[Storage]:
        return (window.storage for window in self.windows())

    def narrow(self, axis: int, indices: range) -> LazyTensor:
        if indices == range(self.shape[axis]):
            return self
        if not indices or not self.size:
            return from_array(np.empty(shapes.with_size(self.shape, axis, len(indices)), self.dtype))
        return self._narrow(axis, indices)

    def take(self, axis: int, indices: NDArray[np.intp]) -> LazyTensor:
        if not indices.size or not self.size:
            return from_array(np.empty(shapes.with_size(self.shape, axis, indices.size), self.dtype))
        first, last = int(indices.min()), int(indices.max())
        used = self.narrow(axis, range(first, last + 1))
        return used if _run_starts(indices).size == 1 else as_view(used)._take(axis, indices - first)

    def reshape(self, shape: Sequence[int]) -> LazyTensor:
        shape = tuple(shape)
        if shape == self.shape:
            return self
        if not self.size:
            return from_array(np.empty(shape, self.dtype))
        return self._reshape(shape) or self._regroup(shape) or self.whole().reshape(shape)

    def astype(self, dtype: DTypeLike, name: str = "a tensor") -> LazyTensor:
        return self if np.dtype(dtype) == self.dtype else self._astype(np.dtype(dtype), name)

    def whole(self) -> LazyTensor:
        held = self._precise_dtype()
        return window_on(WholeStorage(self.astype(held)), self.shape, held, self.dtype)

    def _regroup(self, shape: Shape) -> LazyTensor | None:
        groups = shapes.common_factors(self.shape, shape)
        factored = None if groups is None else self._reshape(tuple(itertools.chain(*groups)))
        if groups is None or factored is None:
            return None
        return _Merged(factored, tuple(map(len, groups)))

    def _take(self, axis: int, indices: NDArray[np.intp]) -> LazyTensor:
        if _run_starts(indices).size <= _FEW_RUNS:
            return self._take_runs(axis, indices)
        return self._take_from_whole(axis, indices)

    def _take_runs(self, axis: int, indices: NDArray[np.intp]) -> LazyTensor:
        runs = np.split(indices, _run_starts(indices)[1:])
        return concatenate([self.narrow(axis, range(int(run[0]), int(run[-1]) + 1)) for run in runs], axis)

    def _take_from_whole(self, axis: int, indices: NDArray[np.intp]) -> LazyTensor:
        # Reading and gathering are both fastest with the axes as they are stored.
        order = self.file_order() if isinstance(self, Strided) else list(range(self.ndim))
        source, at = self.astype(self._precise_dtype()).transpose(order), order.index(axis)
        shape = shapes.with_size(source.shape, at, len(indices))
        size = math.prod(shape) * source.dtype.itemsize
        storage = ComputedStorage("a selection", size, lambda values: values.take(indices, at), inputs=[source])
        return window_on(storage, shape, source.dtype, self.dtype).transpose(shapes.inverse(order))

    def _precise_dtype(self) -> np.dtype[Any]:
        """A dtype in which the values can be moved without the rounding that a later cast would avoid."""
        unrounded = {window._stored for window in self.windows() if window.storage.is_unrounded}
        return common_dtype({self.dtype, *unrounded}) or self.dtype


class Strided(View):
    """A window on a storage. `offset` and `strides` count bytes, and the caller has checked the bounds."""

    __slots__ = ("_name", "_stored", "offset", "storage", "strides")

    def __init__(
        self, storage: Storage, offset: int, shape: Sequence[int], strides: Sequence[int], dtype: DTypeLike
    ) -> None:
        self.storage = storage
        self.offset = offset
        self.shape = tuple(shape)
        self.strides = tuple(strides)
        self._stored = np.dtype(dtype)
        self.dtype = self._stored if self._stored.isnative else self._stored.newbyteorder("=")
        self._name = ""

    @classmethod
    def row_major(cls, storage: Storage, offset: int, shape: Sequence[int], dtype: DTypeLike) -> "Strided":
        shape, dtype = tuple(shape), np.dtype(dtype)
        return cls(storage, offset, shape, shapes.row_major_strides(shape, dtype.itemsize), dtype)

    @property
    def problem(self) -> str | None:
        return self.storage.problem

    @property
    def identity(self) -> Hashable:
        if not self.size:
            return id(self)
        return (
            self.storage.locate(self.offset),
            self.shape,
            shapes.coalesce(self.shape, self.strides),
            self.dtype,
        )

    @property
    def layout(self) -> Hashable:
        """Equal for two windows that are read in the same way, wherever they lie."""
        return self.shape, self.strides, self._stored, self.dtype

    def is_verbatim(self) -> bool:
        """Whether the stored bytes are the array's own: in order, and neither swapped nor cast."""
        return self._stored == self.dtype and shapes.is_row_major(self.shape, self.strides, self.dtype.itemsize)

    def storages(self) -> Iterator[Storage]:
        return iter((self.storage,))

    def windows(self) -> Iterator["Strided"]:
        yield self

    def map_windows(self, change: "WindowChange", others: Sequence[LazyTensor] = ()) -> LazyTensor:
        return change(self, others)

    def moved_to(self, offset: int) -> "Strided":
        return self._view(offset, self.shape, self.strides)

    def file_order(self) -> list[int]:
        """The axes, from the one that steps furthest through the storage."""
        return sorted(range(self.ndim), key=lambda axis: -abs(self.strides[axis]))

    def copies(self, out: NDArray[Any]) -> Iterable[Copy]:
        return [Copy(self.storage, self.offset, self.strides, self._stored, out, self._name)] if out.size else []

    def transpose(self, axes: Sequence[int]) -> LazyTensor:
        return self._view(self.offset, map(self.shape.__getitem__, axes), map(self.strides.__getitem__, axes))

    def _narrow(self, axis: int, indices: range) -> LazyTensor:
        stride = self.strides[axis]
        return self._view(
            self.offset + indices.start * stride,
            shapes.with_size(self.shape, axis, len(indices)),
            shapes.with_size(self.strides, axis, stride * indices.step),
        )

    def _reshape(self, shape: Shape) -> LazyTensor | None:
        strides = shapes.reshaped_strides(self.shape, self.strides, shape)
        return None if strides is None else self._view(self.offset, shape, strides)

    def _regroup(self, shape: Shape) -> LazyTensor | None:
        simplest = self._view(self.offset, *shapes.coalesce(self.shape, self.strides))
        return View._regroup(simplest, shape)

    def _take(self, axis: int, indices: NDArray[np.intp]) -> LazyTensor:
        stride, gap = abs(self.strides[axis]), self.storage.gap_bytes
        span = stride * self.shape[axis]
        if _run_starts(indices).size * max(gap, _RUN_BYTES) <= span or (span > _LARGEST_WHOLE and stride >= gap):
            return self._take_runs(axis, indices)
        if span > _LARGEST_GATHER:
            return self._take_from_whole(axis, indices)
        # Each tile holds the whole axis, so that no byte is read twice.
        order = self.file_order()
        source, at = self.astype(self._precise_dtype()).transpose(order), order.index(axis)
        shape = shapes.with_size(source.shape, at, len(indices))
        storage = RegionStorage(
            "a selection",
            shape,
            source.dtype,
            [source],
            lambda region: [region[:at]],
            lambda _, values: values.take(indices, at),
            grain=(1,) * at + shape[at:],
        )
        return window_on(storage, shape, source.dtype, self.dtype).transpose(shapes.inverse(order))

    def _astype(self, dtype: np.dtype[Any], name: str) -> LazyTensor:
        if not is_lossless(self._stored, self.dtype) and not self.storage.is_unrounded:
            return self.combine(lambda values: values, [self], self.dtype, self.dtype, name).astype(dtype, name)
        view = self._view(self.offset, self.shape, self.strides)
        view.dtype, view._name = dtype, name
        return view

    def combine(
        self,
        function: Callable[..., Any],
        inputs: Sequence[LazyTensor],
        held: np.dtype[Any],
        dtype: np.dtype[Any],
        name: str,
    ) -> LazyTensor:
        """`function` of inputs of this window's shape, element by element, in tiles that follow its storage."""
        order = self.file_order()
        ordered = [tensor.transpose(order) for tensor in inputs]
        shape, count = ordered[0].shape, len(ordered)
        storage = RegionStorage(
            name, shape, held, ordered, lambda region: [region] * count, lambda _, *values: function(*values)
        )
        return window_on(storage, shape, held, dtype).transpose(shapes.inverse(order))

    def _view(self, offset: int, shape: Iterable[int], strides: Iterable[int]) -> "Strided":
        view = object.__new__(Strided)
        view.storage, view.offset, view.shape, view.strides = self.storage, offset, tuple(shape), tuple(strides)
        view._stored, view.dtype, view._name = self._stored, self.dtype, self._name
        return view


class _Joined(View):
    """Non-empty parts of one dtype, laid end to end along an axis."""

    __slots__ = ("_axis", "_parts")

    def __init__(self, parts: Sequence[LazyTensor], axis: int) -> None:
        self._parts = parts
        self._axis = axis
        self.shape = shapes.with_size(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        self.dtype = parts[0].dtype

    def windows(self) -> Iterator[Strided]:
        for part in self._parts:
            yield from as_view(part).windows()

    def map_windows(self, change: WindowChange, others: Sequence[LazyTensor] = ()) -> LazyTensor:
        parts = [
            as_view(part).map_windows(change, [other.narrow(self._axis, range(start, stop)) for other in others])
            for part, start, stop in self._spans()
        ]
        return _Joined(parts, self._axis)

    def copies(self, out: NDArray[Any]) -> Iterable[Copy]:
        for part, start, stop in self._spans():
            yield from part.copies(out[(slice(None),) * self._axis + (slice(start, stop),)])

    def transpose(self, axes: Sequence[int]) -> LazyTensor:
        return _Joined([part.transpose(axes) for part in self._parts], list(axes).index(self._axis))

    def _narrow(self, axis: int, indices: range) -> LazyTensor:
        if axis != self._axis:
            return _Joined([part.narrow(axis, indices) for part in self._parts], self._axis)
        direction = 1 if indices.step > 0 else -1
        rising = indices[::direction]
        kept = []
        for part, start, stop in self._spans():
            before, through = (len(range(rising.start, end, rising.step)) for end in (start, stop))
            if inside := rising[before:through]:
                local = range(inside.start - start, inside.stop - start, inside.step)
                kept.append(part.narrow(axis, local[::direction]))
        return concatenate(kept[::direction], axis)

    def _take(self, axis: int, indices: NDArray[np.intp]) -> LazyTensor:
        if axis != self._axis:
            return _Joined([part.take(axis, indices) for part in self._parts], self._axis)
        starts = np.array([start for _, start, _ in self._spans()])
        owners = np.searchsorted(starts, indices, side="right") - 1
        visits = np.flatnonzero(np.diff(owners, prepend=-1))
        if len(visits) > max(_FEW_RUNS, 2 * len(self._parts)):
            return self._take_from_whole(axis, indices)
        groups = zip(owners[visits], np.split(indices - starts[owners], visits[1:]), strict=True)
        return concatenate([self._parts[owner].take(axis, local) for owner, local in groups], axis)

    def _reshape(self, shape: Shape) -> LazyTensor | None:
        # The seams survive if some new axis starts where the joined one does, and none cuts a row of it.
        outer = math.prod(self.shape[: self._axis])
        axis = next(a for a in range(len(shape)) if math.prod(shape[: a + 1]) > outer)
        row = self.size // shape[axis]
        if math.prod(shape[:axis]) != outer or any(part.size % row for part in self._parts):
            return None
        return _Joined([p.reshape(shapes.with_size(shape, axis, p.size // row)) for p in self._parts], axis)

    def _astype(self, dtype: np.dtype[Any], name: str) -> LazyTensor:
        return _Joined([part.astype(dtype, name) for part in self._parts], self._axis)

    def _spans(self) -> Iterator[tuple[LazyTensor, int, int]]:
        start = 0
        for part in self._parts:
            yield part, start, start + part.shape[self._axis]
            start += part.shape[self._axis]


class _Merged(View):
    """Neighbouring axes read as one, where no single stride can step through them."""

    __slots__ = ("_counts", "_inner")

    def __init__(self, inner: LazyTensor, counts: Shape) -> None:
        self._inner = inner
        self._counts = counts
        self.shape = tuple(math.prod(inner.shape[a] for a in self._group(i)) for i in range(len(counts)))
        self.dtype = inner.dtype

    def windows(self) -> Iterator[Strided]:
        return as_view(self._inner).windows()

    def map_windows(self, change: WindowChange, others: Sequence[LazyTensor] = ()) -> LazyTensor:
        split = [other.reshape(self._inner.shape) for other in others]
        return _Merged(as_view(self._inner).map_windows(change, split), self._counts)

    def copies(self, out: NDArray[Any]) -> Iterable[Copy]:
        # Splitting axes never makes NumPy copy.
        return self._inner.copies(out.reshape(self._inner.shape))

    def transpose(self, axes: Sequence[int]) -> LazyTensor:
        inner = self._inner.transpose([a for axis in axes for a in self._group(axis)])
        return _Merged(inner, tuple(self._counts[axis] for axis in axes))

    def _narrow(self, axis: int, indices: range) -> LazyTensor:
        group = self._group(axis)
        factors = self._inner.shape[group.start : group.stop]
        if len(group) == 1:
            return self._crop(axis, [indices])
        if indices.step < 0:
            flipped = self._crop(axis, [range(size)[::-1] for size in factors])
            last = self.shape[axis] - 1
            return flipped.narrow(axis, range(last - indices.start, last - indices.stop, -indices.step))
        if indices.step > 1 and len(indices) > 1:
            return self.whole().narrow(axis, indices)
        boxes = shapes.boxes(factors, indices.start, indices[-1] + 1)
        return concatenate([self._crop(axis, box) for box in boxes], axis)

    def _take(self, axis: int, indices: NDArray[np.intp]) -> LazyTensor:
        if self._counts[axis] > 1:
            return super()._take(axis, indices)
        return _Merged(self._inner.take(self._group(axis).start, indices), self._counts)

    def _reshape(self, shape: Shape) -> LazyTensor | None:
        return self._inner.reshape(shape)

    def _astype(self, dtype: np.dtype[Any], name: str) -> LazyTensor:
        return _Merged(self._inner.astype(dtype, name), self._counts)

    def _group(self, axis: int) -> range:
        start = sum(self._counts[:axis])
        return range(start, start + self._counts[axis])

    def _crop(self, axis: int, box: Sequence[range]) -> LazyTensor:
        inner = self._inner
        for inner_axis, indices in zip(self._group(axis), box, strict=True):
            inner = inner.narrow(inner_axis, indices)
        return _Merged(inner, self._counts)


def as_view(tensor: LazyTensor) -> View:
    assert isinstance(tensor, View)
    return tensor


def window_on(storage: Storage, shape: Shape, held: np.dtype[Any], dtype: np.dtype[Any]) -> LazyTensor:
    """All of a new storage of computed values. They stay in `held` until they are read, as `dtype` or as a cast."""
    storage.is_unrounded = held != dtype
    return Strided.row_major(storage, 0, shape, held).astype(dtype, storage.name)


def _run_starts(indices: NDArray[np.intp]) -> NDArray[np.intp]:
    """The positions at which a run of consecutive indices begins."""
    return np.flatnonzero(np.diff(indices, prepend=-2) != 1)


def from_array(array: NDArray[Any]) -> LazyTensor:
    """View an array, without copying it."""
    if array.flags.c_contiguous:
        return Strided.row_major(MemoryStorage("an array", np.asarray(array)), 0, array.shape, array.dtype)
    rising = array[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in array.strides)]
    first_element = rising[(slice(1),) * array.ndim].reshape(1).view(np.uint8)
    span = shapes.extent(rising.shape, rising.strides, array.itemsize)
    data = np.lib.stride_tricks.as_strided(first_element, (span,), (1,), writeable=False)
    offset = array.ctypes.data - rising.ctypes.data
    return Strided(MemoryStorage("an array", data), offset, array.shape, array.strides, array.dtype)


def concatenate(parts: Sequence[LazyTensor], axis: int) -> LazyTensor:
    """Join tensors along an axis, counted from 0. Raises `ValueError` if they do not fit together."""
    dtype = common_dtype({part.dtype for part in parts})
    if dtype is None or len({shapes.with_size(part.shape, axis, 0) for part in parts}) > 1:
        kinds = dict.fromkeys(f"{part.dtype.name}{format_shape(part.shape)}" for part in parts)
        raise ValueError(f"cannot join {' and '.join(kinds)}")
    filled = [part.astype(dtype) for part in parts if part.size]
    if not filled:
        size = sum(part.shape[axis] for part in parts)
        return from_array(np.empty(shapes.with_size(parts[0].shape, axis, size), dtype))
    return filled[0] if len(filled) == 1 else _Joined(filled, axis)


def stack(parts: Sequence[LazyTensor], axis: int) -> LazyTensor:
    """Join tensors along a new axis, counted from 0."""
    if len(found := dict.fromkeys(part.shape for part in parts)) > 1:
        raise ValueError(f"cannot stack {' and '.join(map(format_shape, found))}")
    return concatenate([part.reshape((*part.shape[:axis], 1, *part.shape[axis:])) for part in parts], axis)
