"""Copies from local files that the kernel carries out in batches, reads and all.

A thread that came back to Python after each tensor would wait for the interpreter lock, and leave its core idle.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from fluximport.tensors import shapes
from fluximport.tensors.copies import SMALL_COPY, Copy
from fluximport.tensors.native import kernel
from fluximport.tensors.storage import FileStorage
from fluximport.tensors.tiles import ThreadReaders
from fluximport.tensors.workers import Pending, Workers

_BATCH_BYTES = 64 << 20
_BATCH_COPIES = 512


class FileBatches:
    """Gathers copies, and hands those from each file to the threads together."""

    def __init__(self, workers: Workers, readers: ThreadReaders) -> None:
        self._kernel = kernel.best_kernel()
        self._workers = workers
        self._readers = readers
        self._tilings: dict[tuple[Any, ...], kernel.Tiling | None] = {}
        self._copies: defaultdict[FileStorage, list[tuple[Copy, int, kernel.Tiling]]] = defaultdict(list)
        self._groups: set[Pending] = set()
        self._gathered_bytes = self._submitted_bytes = 0

    def add(self, copy: Copy, group: Pending) -> bool:
        """Take a copy, if the kernel can do it. It may not begin until `submit` is called."""
        storage, offset, strides, stored, out, _ = copy
        key = (out.shape, out.strides, out.dtype, strides, stored, storage.block_bytes, storage.gap_bytes)
        if key not in self._tilings:
            self._tilings[key] = _tiling(copy) if self._kernel else None
        if (tiling := self._tilings[key]) is None or (place := storage.in_file(offset)) is None:
            return False
        file, position = place
        gathered = self._copies[file]
        if axis := tiling.axis:
            ordered = copy.in_file_order()
            parts = map(ordered.part, shapes.blocks(ordered.out.shape, axis, ordered.out.shape[axis]))
            gathered += [(part, position + part.offset - offset, tiling) for part in parts]
        else:
            gathered.append((copy, position, tiling))
        self._groups.add(group)
        self._gathered_bytes += out.nbytes
        # The first batches are small, so that the threads start at once.
        if self._gathered_bytes >= min(self._submitted_bytes, _BATCH_BYTES) or len(gathered) >= _BATCH_COPIES:
            self.submit()
        return True

    def add_alike(
        self, copy_at: Callable[[int], Copy], places: Sequence[tuple[FileStorage, int] | None], group: Pending
    ) -> Sequence[int]:
        """Start what the kernel can do of `Copier.add_alike`, and return the rows that are left."""
        first = copy_at(0)
        if self._kernel is None or (tiling := _tiling(first)) is None or tiling.axis:
            return range(len(places))
        rows_in: defaultdict[FileStorage | None, list[int]] = defaultdict(list)
        for row, place in enumerate(places):
            rows_in[place and place[0]].append(row)
        positions = np.array([place[1] if place else 0 for place in places])
        addresses = first.out.ctypes.data + first.out.nbytes * np.arange(len(places), dtype=np.uint64)
        for file, rows in rows_in.items():
            if file is not None:
                copy_in_file = partial(_copy_among, copy_at, rows)
                batch = kernel.Batch(self._kernel, positions[rows], addresses[rows], [tiling], copy_in_file)
                self._submit(file, batch, [group])
        return rows_in[None]

    def submit(self) -> None:
        for file, gathered in self._copies.items():
            assert self._kernel
            copies, positions, tilings = zip(*gathered, strict=True)
            addresses = [copy.out.ctypes.data for copy in copies]
            self._submit(
                file, kernel.Batch(self._kernel, positions, addresses, tilings, copies.__getitem__), self._groups
            )
        self._submitted_bytes += self._gathered_bytes
        self.drop()

    def drop(self) -> None:
        self._copies.clear()
        self._groups, self._gathered_bytes = set(), 0

    def _submit(self, file: FileStorage, batch: kernel.Batch, groups: Collection[Pending]) -> None:
        for _ in range(min(file.readers, len(batch))):
            self._workers.submit(partial(_run, self._readers, file, batch), groups, file.readers)


def _copy_among(copy_at: Callable[[int], Copy], rows: Sequence[int], at: int) -> Copy:
    return copy_at(rows[at])


def _tiling(copy: Copy) -> kernel.Tiling | None:
    # File order would move the start of a flipped copy. A large verbatim one is best read straight into its place.
    if min(copy.strides, default=0) < 0 or (copy.out.nbytes > SMALL_COPY and copy.is_verbatim()):
        return None
    return kernel.tiling_of(copy.in_file_order())


def _run(readers: ThreadReaders, file: FileStorage, batch: kernel.Batch) -> None:
    with file.descriptor() as descriptor:
        while (declined := batch.run(descriptor, readers.reader.scratch(batch.scratch_bytes))) is not None:
            readers.reader.run(declined.in_file_order(), {})
