"""Copies from local files that the kernel carries out in batches, reads and all.

A thread that came back to Python after each tensor would wait for the interpreter lock, and leave its core idle.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fluximport.tensors import shapes
from fluximport.tensors.copies import SMALL_COPY, Copy
from fluximport.tensors.native import kernel
from fluximport.tensors.storage import FilePlace, FileStorage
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
        self._copies: defaultdict[FileStorage, list[tuple[Copy, FilePlace, kernel.Tiling]]] = defaultdict(list)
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
        if place.checksum and not self._can_checksum(tiling):
            return False
        gathered = self._copies[place.file]
        if axis := tiling.axis:
            ordered = copy.in_file_order()
            parts = map(ordered.part, shapes.blocks(ordered.out.shape, axis, ordered.out.shape[axis]))
            gathered += [(part, _further(place, part.offset - offset), tiling) for part in parts]
        else:
            gathered.append((copy, place, tiling))
        self._groups.add(group)
        self._gathered_bytes += out.nbytes
        # The first batches are small, so that the threads start at once.
        if self._gathered_bytes >= min(self._submitted_bytes, _BATCH_BYTES) or len(gathered) >= _BATCH_COPIES:
            self.submit()
        return True

    def add_alike(
        self, copy_at: Callable[[int], Copy], places: Sequence[FilePlace | None], group: Pending
    ) -> Sequence[int]:
        """Start what the kernel can do of `Copier.add_alike`, and return the rows that are left."""
        first = copy_at(0)
        if self._kernel is None or (tiling := _tiling(first)) is None or tiling.axis:
            return range(len(places))
        can_checksum = self._can_checksum(tiling)
        rows_in: defaultdict[FileStorage, dict[int, FilePlace]] = defaultdict(dict)
        left = []
        for row, place in enumerate(places):
            if place is None or (place.checksum and not can_checksum):
                left.append(row)
            else:
                rows_in[place.file][row] = place
        addresses = first.out.ctypes.data + first.out.nbytes * np.arange(len(places), dtype=np.uint64)
        for in_file in rows_in.values():
            rows = list(in_file)
            copy_in_file = partial(_copy_among, copy_at, rows)
            sizes = [first.out.size * first.stored.itemsize] * len(rows)
            self._submit(list(in_file.values()), sizes, addresses[rows], [tiling], copy_in_file, [group])
        return left

    def submit(self) -> None:
        for gathered in self._copies.values():
            copies, places, tilings = zip(*gathered, strict=True)
            sizes = [copy.out.size * copy.stored.itemsize for copy in copies]
            addresses = [copy.out.ctypes.data for copy in copies]
            self._submit(places, sizes, addresses, tilings, copies.__getitem__, self._groups)
        self._submitted_bytes += self._gathered_bytes
        self.drop()

    def drop(self) -> None:
        self._copies.clear()
        self._groups, self._gathered_bytes = set(), 0

    def _can_checksum(self, tiling: kernel.Tiling) -> bool:
        """Whether the kernel can give one CRC for all that a copy reads."""
        return self._kernel is not None and self._kernel.crc_width > 0 and tiling.is_dense

    def _submit(
        self,
        places: Sequence[FilePlace],
        sizes: Sequence[int],
        addresses: ArrayLike,
        tilings: Sequence[kernel.Tiling],
        copy_at: Callable[[int], Copy],
        groups: Collection[Pending],
    ) -> None:
        """Hand copies from one file to the threads. `sizes` counts the stored bytes of each."""
        assert self._kernel
        file = places[0].file
        checked = {row: (place, sizes[row]) for row, place in enumerate(places) if place.checksum}
        positions = [place.position for place in places]
        batch = kernel.Batch(self._kernel, positions, addresses, tilings, copy_at, checked)
        for _ in range(min(file.readers, len(batch))):
            self._workers.submit(partial(_run, self._readers, file, batch, checked), groups, file.readers)


def _further(place: FilePlace, distance: int) -> FilePlace:
    return FilePlace(place.file, place.position + distance, place.checksum, place.record_offset + distance)


def _copy_among(copy_at: Callable[[int], Copy], rows: Sequence[int], at: int) -> Copy:
    return copy_at(rows[at])


def _tiling(copy: Copy) -> kernel.Tiling | None:
    # File order would move the start of a flipped copy. A large verbatim one is best read straight into its place.
    if min(copy.strides, default=0) < 0 or (copy.out.nbytes > SMALL_COPY and copy.is_verbatim()):
        return None
    return kernel.tiling_of(copy.in_file_order())


def _run(
    readers: ThreadReaders, file: FileStorage, batch: kernel.Batch, checked: Mapping[int, tuple[FilePlace, int]]
) -> None:
    with file.descriptor() as descriptor:
        while (declined := batch.run(descriptor, readers.reader.scratch(batch.scratch_bytes))) is not None:
            readers.reader.run(declined.in_file_order(), {})
    for row, crc in batch.take_crcs():
        place, size = checked[row]
        if place.checksum and not place.checksum.add_crc(place.record_offset, size, crc):
            # Another view has read a part of these bytes. Reading them through the storage reports the rest.
            readers.reader.run(batch.copy_at(row).in_file_order(), {})
