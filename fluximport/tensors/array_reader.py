"""Reading a lazy tensor with another array library, such as JAX, in place of copying its bytes.

Rules turn tensors into trees of views, whatever holds the values. If those are arrays of another library, each node
of the tree has a counterpart there. For a transposed half of a fused weight, with an offset added:

    a window on values computed from       add(transpose(fused[0:4]), 1)
      a window on an ArrayStorage          transpose(fused[0:4])
        the ArrayStorage                   fused

So the same rules serve files and arrays that never leave their devices.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fluximport.tensors import shapes
from fluximport.tensors.lazy import LazyTensor
from fluximport.tensors.regions import RegionStorage
from fluximport.tensors.shapes import Shape
from fluximport.tensors.storage import ComputedStorage, Storage
from fluximport.tensors.views import Strided, _Joined, _Merged

Array = Any


class NotTraceable(Exception):
    """A computation needs values, and the arrays only stand for them. The message names the computation."""


class ArrayStorage(ComputedStorage):
    """An array of another library. An `ArrayReader` uses it where it is, and any other reader fetches it."""

    # A selection is then one gather, and not a window for each run of indices.
    gap_bytes = 1 << 50

    def __init__(self, array: Array, *, is_traced: bool) -> None:
        def fetch() -> Any:
            if is_traced:
                raise NotTraceable("it must look at the values")
            return np.ascontiguousarray(array)

        super().__init__("an array", math.prod(array.shape) * array.dtype.itemsize, fetch)
        self.array = array
        self.is_traced = is_traced


def from_foreign_array(array: Array, *, is_traced: bool) -> LazyTensor:
    """View an array of another library. `is_traced` says that it only stands for values, as under `jax.jit`."""
    return Strided.row_major(ArrayStorage(array, is_traced=is_traced), 0, array.shape, array.dtype)


def is_traced(tensor: LazyTensor) -> bool:
    """Whether the tensor is made from arrays that only stand for values, so that it cannot be read."""
    return any(
        storage.is_traced if isinstance(storage, ArrayStorage) else any(map(is_traced, _inputs(storage)))
        for storage in tensor.storages()
    )


def _inputs(storage: Storage) -> Sequence[Any]:
    return storage.inputs if isinstance(storage, ComputedStorage | RegionStorage) else ()


class ArrayReader:
    """Gives lazy tensors as arrays of `library`, a module with NumPy's interface. What they share is computed once."""

    def __init__(self, library: Any) -> None:
        self._library = library
        self._values: dict[Storage, Array] = {}
        self._is_foreign: dict[Storage, bool] = {}

    def read(self, tensor: LazyTensor) -> Array:
        if not self._has_foreign_source(tensor):
            # Padding, or values of a file.
            return self._library.asarray(tensor.read())
        if isinstance(tensor, _Joined):
            parts = [self.read(part) for part in tensor._parts]
            return self.call(lambda *arrays: self._library.concatenate(arrays, tensor._axis), *parts)
        if isinstance(tensor, _Merged):
            return self.call(lambda array: array.reshape(tensor.shape), self.read(tensor._inner))
        assert isinstance(tensor, Strided)
        whole = self.cast(self._values_of(tensor.storage), tensor._stored)
        return self.cast(self._window(whole, tensor), tensor.dtype)

    def call(self, function: Callable[..., Array], *arrays: Array) -> Array:
        """Every operation that may move elements passes here, so that a subclass can prepare its operands."""
        return function(*arrays)

    def cast(self, array: Array, dtype: Any) -> Array:
        return array.astype(dtype)

    def _has_foreign_source(self, tensor: LazyTensor) -> bool:
        for storage in tensor.storages():
            if storage not in self._is_foreign:
                is_array = isinstance(storage, ArrayStorage)
                self._is_foreign[storage] = is_array or any(map(self._has_foreign_source, _inputs(storage)))
            if self._is_foreign[storage]:
                return True
        return False

    def _values_of(self, storage: Storage) -> Array:
        if isinstance(storage, ArrayStorage):
            return storage.array
        if storage not in self._values:
            self._values[storage] = self._compute(storage)
        return self._values[storage]

    def _compute(self, storage: Storage) -> Array:
        if isinstance(storage, RegionStorage):
            region = tuple(slice(0, size) for size in storage._shape)
            inputs: Sequence[Any] = storage.parts_for(region)

            def function(*arrays: Array) -> Array:
                return _unwrapped(storage._function(region, *(_AsNumPy(array, self) for array in arrays)))
        else:
            assert isinstance(storage, ComputedStorage)
            inputs, function = storage.inputs, storage.function
            if function is not storage._produce and not any(map(is_traced, inputs)):
                # A function of the user's is promised NumPy arrays, wherever there are values to give it.
                return self._library.asarray(storage._produce(*(np.array(self.read(part)) for part in inputs)))
        arrays = [self.read(tensor) for tensor in inputs]
        try:
            return self._library.asarray(self.call(function, *arrays))
        except (TypeError, AttributeError, IndexError) as error:
            # These are how an array says that it has no values, or cannot do what NumPy's can.
            raise NotTraceable(f"computing {storage.name} raised {type(error).__name__}") from error

    def _window(self, whole: Array, window: Strided) -> Array:
        """The elements of `whole` that the window shows, by a reshape, a slice and a transpose where that can be."""
        itemsize = window._stored.itemsize
        strides = [stride // itemsize for stride in window.strides]
        moving = [axis for axis, size in enumerate(window.shape) if size > 1 and strides[axis]]
        flipped = [axis for axis in moving if strides[axis] < 0]
        first = window.offset // itemsize + sum((window.shape[axis] - 1) * strides[axis] for axis in flipped)
        stored_order = sorted(moving, key=lambda axis: -abs(strides[axis]))
        runs = [(window.shape[axis], abs(strides[axis])) for axis in stored_order]

        if box := _as_box(whole.shape, first, runs):
            grid, index = box
            part = self.call(lambda array: array.reshape(grid), whole)
            part = self.call(lambda array: array[index].reshape([size for size, _ in runs]), part)
        else:
            part = self.call(partial(self._gather, first, runs), whole)
        part = part.transpose([stored_order.index(axis) for axis in moving])
        if flipped:
            part = self.call(lambda array: self._library.flip(array, [moving.index(axis) for axis in flipped]), part)
        part = self._library.expand_dims(part, [axis for axis in range(window.ndim) if axis not in moving])
        return part if part.shape == window.shape else self._library.broadcast_to(part, window.shape)

    def _gather(self, first: int, runs: Sequence[tuple[int, int]], whole: Array) -> Array:
        positions = np.asarray(first)
        for size, stride in runs:
            positions = positions[..., None] + np.arange(size) * stride
        return whole[np.unravel_index(positions, whole.shape)]


def _as_box(shape: Shape, first: int, runs: Sequence[tuple[int, int]]) -> tuple[Shape, tuple[slice, ...]] | None:
    """A shape for the array in which a window is a plain slice, and that slice. None if there is no such shape.

    `runs` has the size and the stride of each axis of the window, in elements, from the widest stride down.
    Rows 2 and 3 of a [6, 4] array, seen as [2, 2, 2], have the runs (2, 4), (2, 2), (2, 1). They are [2:4, :, :] of
    the same array as [6, 2, 2].
    """
    lengths = {stride: size for size, stride in runs}
    if len(lengths) < len(runs):
        return None
    # The array's own axes stay apart unless the window merges them, which keeps them sharded as they are.
    own = [
        edge
        for edge in shapes.row_major_strides(shape, 1)
        if not any(stride < edge < size * stride for size, stride in runs)
    ]
    strides = sorted({*lengths, *own, 1}, reverse=True)
    grid, index = [], []
    for outer, stride in pairwise([math.prod(shape), *strides]):
        start, length = first % outer // stride, lengths.get(stride, 1)
        if outer % stride or start + length > outer // stride:
            return None
        grid.append(outer // stride)
        index.append(slice(start, start + length))
    return tuple(grid), tuple(index)


class _AsNumPy(NDArrayOperatorsMixin):
    """An array on which NumPy's functions run as the other library's, since the steps' arithmetic is NumPy code."""

    def __init__(self, array: Array, reader: ArrayReader) -> None:
        self.array = array
        self._reader = reader

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.array, dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *arguments: Any, out: Any = None, **options: Any) -> Any:
        # `out` only saves memory: the steps use the result.
        function = getattr(self._reader._library, ufunc.__name__)
        return self._run(function if method == "__call__" else getattr(function, method), *arguments, **options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return self._run(getattr(self._reader._library, function.__name__), *arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        attribute = getattr(self.array, name)
        return partial(self._run, attribute) if callable(attribute) else attribute

    def __bool__(self) -> bool:
        return bool(self.array)

    def astype(self, dtype: Any) -> "_AsNumPy":
        return _AsNumPy(self._reader.cast(self.array, dtype), self._reader)

    def _run(self, function: Callable[..., Array], *arguments: Any, **options: Any) -> "_AsNumPy":
        return _AsNumPy(function(*map(_unwrapped, arguments), **options), self._reader)


def _unwrapped(value: Any) -> Any:
    return value.array if isinstance(value, _AsNumPy) else value
