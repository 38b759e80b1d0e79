"""The algebra of views.

A lazy tensor is a `Strided` window on a storage, or a tree that joins such windows. Transposing, slicing,
reshaping and casting are pushed down to the windows, so that reading is one copy per window.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fluximport.errors import CheckpointError, RuleError
from fluximport.tensors import shapes
from fluximport.tensors.buffers import aligned_empty
from fluximport.tensors.casting import common_dtype, is_lossless
from fluximport.tensors.copying import Copier
from fluximport.tensors.shapes import Shape
from fluximport.tensors.storage import ComputedStorage, MemoryStorage, Storage
from fluximport.tensors.tiles import Copy
from fluximport.text import format_shape


class LazyTensor(ABC):
    """A tensor that is read on `np.asarray(tensor)` or `tensor[index]`."""

    __slots__ = ("dtype", "shape")
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def problem(self) -> str | None:
        """Why the values cannot be read, where that is known without trying."""
        return next((part.storage.problem for part in self.windows() if part.storage.problem), None)

    @property
    def identity(self) -> Hashable:
        """Equal for two tensors that are the very same view of the same bytes."""
        return id(self)

    @abstractmethod
    def windows(self) -> Iterator["Strided"]:
        """The strided views that the tensor is made of."""

    @abstractmethod
    def copies(self, out: NDArray[Any]) -> Iterator[Copy]:
        """The copies that fill `out`, which has the tensor's shape and dtype."""

    @abstractmethod
    def transpose(self, axes: Sequence[int]) -> "LazyTensor":
        """Permute the axes, which are counted from 0."""

    @abstractmethod
    def _narrow(self, axis: int, indices: range) -> "LazyTensor": ...

    @abstractmethod
    def _reshape(self, shape: Shape) -> "LazyTensor | None": ...

    @abstractmethod
    def _astype(self, dtype: np.dtype[Any], name: str) -> "LazyTensor": ...

    def narrow(self, axis: int, indices: range) -> "LazyTensor":
        """Keep `indices`, which must be in bounds, of one axis."""
        if indices == range(self.shape[axis]):
            return self
        if not indices or not self.size:
            return from_array(np.empty(shapes.with_size(self.shape, axis, len(indices)), self.dtype))
        return self._narrow(axis, indices)

    def region(self, index: Sequence[slice]) -> "LazyTensor":
        """Slice the leading axes."""
        tensor = self
        for axis, part in enumerate(index):
            tensor = tensor.narrow(axis, range(self.shape[axis])[part])
        return tensor

    def reshape(self, shape: Sequence[int]) -> "LazyTensor":
        """Give the elements another shape of the same size."""
        shape = tuple(shape)
        if shape == self.shape:
            return self
        if not self.size:
            return from_array(np.empty(shape, self.dtype))
        return self._reshape(shape) or self._regroup(shape) or self.whole().reshape(shape)

    def astype(self, dtype: DTypeLike, name: str = "a tensor") -> "LazyTensor":
        """Cast on reading. An overflow is then an error about `name`."""
        return self if np.dtype(dtype) == self.dtype else self._astype(np.dtype(dtype), name)

    def slabs(self, max_bytes: int) -> Iterator["LazyTensor"]:
        """Consecutive row-major parts of at most `max_bytes` each."""
        if self.nbytes <= max(max_bytes, self.dtype.itemsize):
            yield self
            return
        strides = shapes.row_major_strides(self.shape, self.dtype.itemsize)
        axis = next((axis for axis, stride in enumerate(strides) if stride <= max_bytes), self.ndim - 1)
        for index in shapes.blocks(self.shape, axis, max(1, max_bytes // strides[axis])):
            yield self.region(index)

    def read(self, dtype: DTypeLike | None = None) -> NDArray[Any]:
        """The values, in a new row-major array."""
        tensor = self if dtype is None else self.astype(dtype)
        if (problem := tensor.problem) is not None:
            raise CheckpointError(problem)
        out = aligned_empty(tensor.shape, tensor.dtype)
        with Copier() as copier:
            copier.start(tensor.copies(out)).wait()
        return out

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("reading a lazy tensor makes a copy")
        return self.read() if dtype is None else self.read().astype(dtype, copy=False)

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if not all(map(_is_basic_index, parts)):
            return self.read()[index]
        # NumPy checks the index, on an array that takes no memory.
        np.broadcast_to(False, self.shape)[index]
        skipped = self.ndim - sum(part is not None and part is not Ellipsis for part in parts)
        tensor, axis = self, 0
        rest: list[Any] = []
        for part in parts:
            if part is None or part is Ellipsis:
                rest.append(part)
                axis += 0 if part is None else skipped
                continue
            kept = range(self.shape[axis])[part]
            tensor = tensor.narrow(axis, kept if isinstance(kept, range) else range(kept, kept + 1))
            rest.append(slice(None) if isinstance(kept, range) else 0)
            axis += 1
        return tensor.read()[tuple(rest)]

    def __repr__(self) -> str:
        return f"LazyTensor({self.dtype.name}{format_shape(self.shape)})"

    def _regroup(self, shape: Shape) -> "LazyTensor | None":
        groups = shapes.common_factors(self.shape, shape)
        factored = None if groups is None else self._reshape(tuple(itertools.chain(*groups)))
        if groups is None or factored is None:
            return None
        return _Merged(factored, tuple(map(len, groups)))

    def whole(self) -> "LazyTensor":
        """The same values, read all at once before any part is taken: the last resort where no view will do."""
        return computed(lambda values: values, [self], self.shape, self.dtype)


class Strided(LazyTensor):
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
        strides = shapes.row_major_strides(tuple(shape), np.dtype(dtype).itemsize)
        return cls(storage, offset, shape, strides, dtype)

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

    def windows(self) -> Iterator["Strided"]:
        yield self

    def copies(self, out: NDArray[Any]) -> Iterator[Copy]:
        if self.size:
            yield Copy(self.storage, self.offset, self.strides, self._stored, out, self._name)

    def transpose(self, axes: Sequence[int]) -> LazyTensor:
        return self._view(self.offset, [self.shape[a] for a in axes], [self.strides[a] for a in axes])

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
        return LazyTensor._regroup(simplest, shape)

    def _astype(self, dtype: np.dtype[Any], name: str) -> LazyTensor:
        if not is_lossless(self._stored, self.dtype):
            return self.whole().astype(dtype, name)
        view = self._view(self.offset, self.shape, self.strides)
        view.dtype, view._name = dtype, name
        return view

    def _view(self, offset: int, shape: Sequence[int], strides: Sequence[int]) -> "Strided":
        view = Strided(self.storage, offset, shape, strides, self._stored)
        view.dtype, view._name = self.dtype, self._name
        return view


class _Joined(LazyTensor):
    """Non-empty parts of one dtype, laid end to end along an axis."""

    __slots__ = ("_axis", "_parts")

    def __init__(self, parts: Sequence[LazyTensor], axis: int) -> None:
        self._parts = parts
        self._axis = axis
        self.shape = shapes.with_size(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        self.dtype = parts[0].dtype

    def windows(self) -> Iterator[Strided]:
        for part in self._parts:
            yield from part.windows()

    def copies(self, out: NDArray[Any]) -> Iterator[Copy]:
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


class _Merged(LazyTensor):
    """Neighbouring axes read as one, where no single stride can step through them."""

    __slots__ = ("_counts", "_inner")

    def __init__(self, inner: LazyTensor, counts: Shape) -> None:
        self._inner = inner
        self._counts = counts
        self.shape = tuple(math.prod(inner.shape[a] for a in self._group(i)) for i in range(len(counts)))
        self.dtype = inner.dtype

    def windows(self) -> Iterator[Strided]:
        return self._inner.windows()

    def copies(self, out: NDArray[Any]) -> Iterator[Copy]:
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


def _is_basic_index(part: object) -> bool:
    is_integer = isinstance(part, int | np.integer) and not isinstance(part, bool)
    return is_integer or part is None or part is Ellipsis or isinstance(part, slice)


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


def computed(
    function: Callable[..., Any],
    inputs: Sequence[LazyTensor],
    shape: Sequence[int],
    dtype: DTypeLike,
    *,
    name: str = "a computed tensor",
) -> LazyTensor:
    """The result of `function` on the inputs' whole arrays, worked out each time that it is read."""
    expected, dtype = tuple(shape), np.dtype(dtype)

    def produce() -> NDArray[Any]:
        result = np.asarray(function(*(tensor.read() for tensor in inputs)), dtype, order="C")
        if result.shape != expected:
            raise RuleError(f"{name} has the shape {format_shape(result.shape)}, not {format_shape(expected)}")
        return result

    problem = next((tensor.problem for tensor in inputs if tensor.problem), None)
    storage = ComputedStorage(name, math.prod(expected) * dtype.itemsize, produce, problem)
    return Strided.row_major(storage, 0, expected, dtype)


def unreadable(shape: Sequence[int], dtype: DTypeLike, message: str) -> LazyTensor:
    """A tensor that can be listed, but raises `CheckpointError(message)` when read."""
    return Strided.row_major(ComputedStorage("an unreadable tensor", 0, bytes, message), 0, shape, dtype)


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


def bytes_requested(tensor: LazyTensor, *, with_overhead: bool = False) -> int:
    """A close bound on the bytes that a read of `tensor` asks of files, the gaps that it reads through included.

    `with_overhead` also charges each separate run as much as the widest gap that is worth reading through.
    """
    total = 0
    for copy in tensor.copies(np.broadcast_to(np.empty((), tensor.dtype), tensor.shape)):
        if not isinstance(copy.storage, MemoryStorage | ComputedStorage):
            ordered = copy.in_file_order()
            runs = math.prod(ordered.out.shape[: ordered.run_axis()])
            total += ordered.fetched_bytes() + with_overhead * runs * copy.storage.gap_bytes
    return total
