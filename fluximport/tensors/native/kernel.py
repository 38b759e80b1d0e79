"""Calls into the compiled kernel. They release the interpreter lock."""

import ctypes
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fluximport.tensors.copies import Copy
from fluximport.tensors.native.build import FOLDER, library_name

_FLOATS = {"float32": 1, "bfloat16": 2, "float16": 3}
# What stands in the place of a copy's CRC, which is never negative, while there is none.
_NO_CRC, _CRC_WANTED = -1, -2


class Kernel:
    def __init__(self, path: Path, name: str) -> None:
        self.name = name
        library = ctypes.CDLL(str(path))
        pointer, number, index = ctypes.c_void_p, ctypes.c_int, ctypes.c_int64
        self.has_avx2 = library.has_avx2
        self._copy, self._look_up = library.copy, library.look_up
        self._copy.argtypes = [pointer, pointer, number, pointer, number, number, number]
        self._look_up.argtypes = [pointer] * 5 + [index, index, number, number]
        self.run_batch = library.run_batch
        self.run_batch.argtypes, self.run_batch.restype = [number, pointer, pointer, index, pointer, pointer], index
        self.crc_width: int = library.crc_width()
        """The bytes in the vectors with which it computes a CRC. At 0 it is slower than zlib."""
        self._extend_crc = library.extend_crc
        self._extend_crc.argtypes = [ctypes.c_uint32, pointer, index, number]
        self._extend_crc.restype = ctypes.c_uint32
        self._fault_in = library.fault_in
        self._fault_in.argtypes = [pointer, index]
        self._look_up.restype = self._fault_in.restype = None

    def copy(self, out: NDArray[Any], values: NDArray[Any]) -> bool:
        """Assign `values` to `out`, which has the same shape and other memory.

        False means that NumPy must do it instead: for a rare layout or cast, or a value that is not finite once cast.
        """
        if (types := _types(values.dtype, out.dtype)) is None or out.shape != values.shape:
            return False
        layout = struct.pack(f"{3 * out.ndim}q", *out.shape, *out.strides, *values.strides)
        return not self._copy(out.ctypes.data, values.ctypes.data, out.ndim, layout, out.itemsize, *types)

    def crc32(self, data: memoryview, crc: int = 0) -> int:
        address = np.frombuffer(data, np.uint8).ctypes.data
        return int(self._extend_crc(crc, address, data.nbytes, self.crc_width))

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


class Tiling(NamedTuple):
    """How the kernel reads and copies tiles along `axis`, for one index of the axes before it."""

    axis: int
    tile_bytes: int
    fields: "ctypes.Array[ctypes.c_int64]"
    """Those of `Tiling` in kernel.c."""
    is_dense: bool
    """Whether the tiles follow each other in the file, with no gap and no overlap."""


def tiling_of(copy: Copy) -> Tiling | None:
    """None unless each tile is one request, both sides have a contiguous axis, and the kernel has the cast."""
    out, (axis, count), types = copy.out, copy.tiling(), _types(copy.stored, copy.out.dtype)
    has_runs = copy.strides[-1] == copy.stored.itemsize and out.itemsize in out.strides
    if types is None or not has_runs or copy.run_axis() > axis:
        return None
    count, span = min(count, out.shape[axis]), copy.fetched_bytes(axis + 1)
    layout = (*(1,) * axis, *out.shape[axis:], *out.strides, *copy.strides)
    fields = (axis, count, span, out.ndim, out.itemsize, *types, *layout)
    tile_bytes = (count - 1) * copy.strides[axis] + span
    return Tiling(axis, tile_bytes, (ctypes.c_int64 * len(fields))(*fields), copy.is_dense())


class Batch:
    """Copies from one file, which several threads take in turn.

    Each has a position in the file, an address to fill, and a tiling, unless one serves all. `copy_at` gives any of
    them as a `Copy`, and so keeps alive the memory that the kernel writes to. For the copies that `crc_rows`
    lists, whose tilings must be dense, the kernel also computes a CRC.
    """

    def __init__(
        self,
        kernel: Kernel,
        positions: ArrayLike,
        addresses: ArrayLike,
        tilings: Sequence[Tiling],
        copy_at: Callable[[int], Copy],
        crc_rows: Iterable[int],
    ) -> None:
        self._kernel, self._tilings, self.copy_at = kernel, tilings, copy_at
        columns = positions, addresses, [ctypes.addressof(tiling.fields) for tiling in tilings]
        self._table = np.stack(np.broadcast_arrays(*(np.array(column, np.uint64) for column in columns)), axis=1)
        self._taken = ctypes.c_int64()
        self._crcs = np.full(len(self._table), _NO_CRC, np.int64)
        self._crcs[list(crc_rows)] = _CRC_WANTED
        self._taking_crcs = threading.Lock()
        self.scratch_bytes = max(tiling.tile_bytes for tiling in tilings)

    def __len__(self) -> int:
        return len(self._table)

    def run(self, descriptor: int, scratch: NDArray[np.uint8]) -> Copy | None:
        """Copy until none is left, or return one that is declined: as by `Kernel.copy`, or for a short read."""
        assert scratch.size >= self.scratch_bytes
        table = self._table.ctypes.data, len(self._table), ctypes.byref(self._taken)
        at: int = self._kernel.run_batch(descriptor, scratch.ctypes.data, *table, self._crcs.ctypes.data)
        return None if at < 0 else self.copy_at(at)

    def take_crcs(self) -> list[tuple[int, int]]:
        """The row and the CRC of each copy that has been done since the last call, by any thread."""
        with self._taking_crcs:
            rows = np.flatnonzero(self._crcs >= 0)
            crcs = self._crcs[rows]
            self._crcs[rows] = _NO_CRC
        return list(zip(rows.tolist(), crcs.tolist(), strict=True))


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
