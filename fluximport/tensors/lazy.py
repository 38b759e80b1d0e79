"""What every lazy tensor can do, and how one is read."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fluximport.errors import CheckpointError
from fluximport.tensors import shapes
from fluximport.tensors.buffers import aligned_empty
from fluximport.tensors.casts import is_lossless
from fluximport.tensors.copier import Copier
from fluximport.tensors.copies import Copy
from fluximport.tensors.shapes import Shape
from fluximport.tensors.storage import Storage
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
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def problem(self) -> str | None:
        """Why the values cannot be read, where that is known without trying."""
        return next((storage.problem for storage in self.storages() if storage.problem), None)

    @property
    def identity(self) -> Hashable:
        """Equal for two tensors that are the very same view of the same bytes."""
        return id(self)

    @abstractmethod
    def storages(self) -> Iterator[Storage]:
        """The storage of each window that the tensor is made of."""

    @abstractmethod
    def copies(self, out: NDArray[Any]) -> Iterable[Copy]:
        """The copies that fill `out`, which has the tensor's shape and dtype."""

    @abstractmethod
    def transpose(self, axes: Sequence[int]) -> "LazyTensor":
        """Permute the axes, which are counted from 0."""

    @abstractmethod
    def narrow(self, axis: int, indices: range) -> "LazyTensor":
        """Keep `indices`, which must be in bounds, of one axis."""

    @abstractmethod
    def take(self, axis: int, indices: NDArray[np.intp]) -> "LazyTensor":
        """Keep the listed `indices` of one axis, in that order. They must be in bounds, and not negative."""

    @abstractmethod
    def reshape(self, shape: Sequence[int]) -> "LazyTensor":
        """Give the elements another shape of the same size."""

    @abstractmethod
    def astype(self, dtype: DTypeLike, name: str = "a tensor") -> "LazyTensor":
        """Cast on reading. An overflow is then an error about `name`."""

    @abstractmethod
    def whole(self) -> "LazyTensor":
        """The same values, read all at once before any part is taken."""

    def region(self, index: Sequence[slice]) -> "LazyTensor":
        """Slice the leading axes."""
        tensor = self
        for axis, part in enumerate(index):
            tensor = tensor.narrow(axis, range(self.shape[axis])[part])
        return tensor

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
        with Copier([tensor]) as copier:
            return copier.read(tensor)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("reading a lazy tensor makes a copy")
        if dtype is None or is_lossless(self.dtype, np.dtype(dtype)):
            return self.read(dtype)
        return self.read().astype(dtype)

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


def read_all(tensors: Mapping[str, LazyTensor]) -> dict[str, NDArray[Any]]:
    """Read on one pool of threads, so that small tensors, and requests to a server, overlap."""
    for tensor in tensors.values():
        if tensor.problem is not None:
            raise CheckpointError(tensor.problem)
    arrays = {name: aligned_empty(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    with Copier(tensors.values()) as copier:
        reads = copier.group()
        for name, tensor in tensors.items():
            copier.add(tensor.copies(arrays[name]), reads)
            copier.release(tensor)
        reads.wait()
    return arrays


def _is_basic_index(part: object) -> bool:
    is_integer = isinstance(part, int | np.integer) and not isinstance(part, bool)
    return is_integer or part is None or part is Ellipsis or isinstance(part, slice)
