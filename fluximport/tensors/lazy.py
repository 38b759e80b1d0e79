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
from fluximport.tensors.casts import is_lossless, widened
from fluximport.tensors.copier import Copier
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
        # A merged view is itself built from this module's classes.
        from fluximport.tensors.merged import Merged

        return Merged(factored, tuple(map(len, groups)))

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

    def is_verbatim(self) -> bool:
        """Whether the stored bytes are the array's own: in order, and neither swapped nor cast."""
        return self._stored == self.dtype and shapes.is_row_major(self.shape, self.strides, self.dtype.itemsize)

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
        if not is_lossless(self._stored, self.dtype) and not isinstance(self.storage, _Unrounded):
            return self.whole().astype(dtype, name)
        view = self._view(self.offset, self.shape, self.strides)
        view.dtype, view._name = dtype, name
        return view

    def _view(self, offset: int, shape: Sequence[int], strides: Sequence[int]) -> "Strided":
        view = Strided(self.storage, offset, shape, strides, self._stored)
        view.dtype, view._name = self.dtype, self._name
        return view


class _Unrounded(ComputedStorage):
    """Values with more digits than their tensor's dtype. A cast starts from these, and so rounds only once."""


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


def constant(value: float, shape: Sequence[int], dtype: np.dtype[Any]) -> LazyTensor:
    return from_array(np.broadcast_to(np.array(value, dtype), shape))


def computed(
    function: Callable[..., Any],
    inputs: Sequence[LazyTensor],
    shape: Sequence[int],
    dtype: DTypeLike,
    *,
    name: str = "a computed tensor",
    is_arithmetic: bool = False,
) -> LazyTensor:
    """The result of `function` on the inputs' whole arrays, worked out each time that it is read.

    With `is_arithmetic`, the result is held in 64 bits until it is read as `dtype`, or as whatever it is cast to.
    """
    expected, dtype = tuple(shape), np.dtype(dtype)
    held = widened(np.empty(0, dtype)).dtype if is_arithmetic else dtype

    def produce() -> NDArray[Any]:
        result = np.asarray(function(*(tensor.read() for tensor in inputs)), held, order="C")
        if result.shape != expected:
            raise RuleError(f"{name} has the shape {format_shape(result.shape)}, not {format_shape(expected)}")
        return result

    problem = next((tensor.problem for tensor in inputs if tensor.problem), None)
    kind = _Unrounded if is_arithmetic else ComputedStorage
    storage = kind(name, math.prod(expected) * held.itemsize, produce, problem)
    return Strided.row_major(storage, 0, expected, held).astype(dtype, name)


def unreadable(shape: Sequence[int], dtype: DTypeLike, message: str) -> LazyTensor:
    """A tensor that can be listed, but raises `CheckpointError(message)` when read."""
    return Strided.row_major(ComputedStorage("an unreadable tensor", 0, bytes, message), 0, shape, dtype)
