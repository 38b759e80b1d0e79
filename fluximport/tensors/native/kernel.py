"""Calls into the compiled kernel. They release the interpreter lock."""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fluximport.tensors.copies import Copy
from fluximport.tensors.native.build import FOLDER, library_name

_FLOATS = {"float32": 1, "bfloat16": 2, "float16": 3}


class Tiling(NamedTuple):
    """Tiles of so many `indices` of an axis, before which every axis has size 1."""

    axis: int
    indices: int
    stride: int
    span: int
    """The bytes from the first element of one index to the end of its last."""

    def bytes_of(self, indices: int) -> int:
        return (indices - 1) * self.stride + self.span


class Kernel:
    def __init__(self, path: Path, name: str) -> None:
        self.name = name
        library = ctypes.CDLL(str(path))
        pointer, number, index = ctypes.c_void_p, ctypes.c_int, ctypes.c_int64
        self.has_avx2 = library.has_avx2
        self._copy, self._look_up = library.copy, library.look_up
        self._copy.argtypes = [pointer, pointer, number, pointer, number, number, number]
        self._look_up.argtypes = [pointer] * 5 + [index, index, number, number]
        self._copy_from_file = library.copy_from_file
        self._copy_from_file.argtypes = [number, index, pointer, number, index, index, *self._copy.argtypes[1:]]
        self._fault_in = library.fault_in
        self._fault_in.argtypes = [pointer, index]
        self._look_up.restype = self._fault_in.restype = None

    def copy(self, out: NDArray[Any], values: NDArray[Any]) -> bool:
        """Assign `values` to `out`, which has the same shape and other memory.

        False means that NumPy must do it instead: for a rare layout or cast, or a value that is not finite once cast.
        """
        if (types := _types(values.dtype, out.dtype)) is None or out.shape != values.shape:
            return False
        return not self._copy(out.ctypes.data, values.ctypes.data, *_layout(out, values.strides), *types)

    def copy_from_file(
        self, copy: Copy, tiling: Tiling, scratch: NDArray[np.uint8], descriptor: int, position: int
    ) -> bool:
        """Read and copy a tile at a time. False is as for `copy`, or means that a read fell short."""
        out = copy.out
        if (types := _types(copy.stored, out.dtype)) is None or tiling.bytes_of(tiling.indices) > scratch.size:
            return False
        source = descriptor, position, scratch.ctypes.data, tiling.axis, tiling.indices, tiling.span
        return not self._copy_from_file(*source, out.ctypes.data, *_layout(out, copy.strides), *types)

    def fault_in(self, data: NDArray[np.uint8]) -> None:
        self._fault_in(data.ctypes.data, data.size)

    def look_up(
        self, codes: NDArray[np.uint8], tables: NDArray[Any], rows: NDArray[Any], columns: NDArray[Any]
    ) -> NDArray[Any]:
        """`tables.flat[rows[:, None] + columns + codes % n]`, for checked offsets and tables of `n` entries."""
        out = np.empty(codes.shape, tables.dtype)
        arrays = [out, *map(np.ascontiguousarray, (codes, tables, rows.astype(np.int64), columns.astype(np.int32)))]
        self._look_up(*(array.ctypes.data for array in arrays), *codes.shape, tables.shape[-1] - 1, tables.itemsize)
        return out


def _layout(out: NDArray[Any], source_strides: Sequence[int]) -> tuple[int, bytes, int]:
    return out.ndim, struct.pack(f"{3 * out.ndim}q", *out.shape, *out.strides, *source_strides), out.itemsize


@cache
def _types(source: np.dtype[Any], target: np.dtype[Any]) -> tuple[int, int] | None:
    if source == target:
        return (0, 0) if source.itemsize in (1, 2, 4, 8) and not source.hasobject else None
    if source.isnative and target.isnative and source.name in _FLOATS and target.name in _FLOATS:
        return _FLOATS[source.name], _FLOATS[target.name]
    return None


def usable_kernels(folder: Path = FOLDER) -> list[Kernel]:
    """The kernels that were built and that this processor can run, from the slowest."""
    kernels = []
    try:
        kernels.append(Kernel(folder / library_name("baseline"), "baseline"))
        if kernels[0].has_avx2():
            kernels.append(Kernel(folder / library_name("avx2"), "avx2"))
    except OSError:
        pass
    return kernels


@cache
def best_kernel() -> Kernel | None:
    """None where the package was installed without a compiler. NumPy then does the work."""
    return next(reversed(usable_kernels()), None)
