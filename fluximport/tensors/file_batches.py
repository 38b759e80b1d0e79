"""Copies from local files that the kernel carries out in batches, reads and all.

A thread that came back to Python after each tensor would wait for the interpreter lock, and leave its core idle.
"""

from collections import defaultdict
from functools import partial
from typing import Any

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
        self._copies: defaultdict[FileStorage, list[kernel.FileCopy]] = defaultdict(list)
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

    def submit(self) -> None:
        for file, copies in self._copies.items():
            assert self._kernel
            task = partial(_run, self._readers, file, kernel.Batch(self._kernel, copies))
            for _ in range(min(file.readers, len(copies))):
                self._workers.submit(task, self._groups, file.readers)
        self._submitted_bytes += self._gathered_bytes
        self.drop()

    def drop(self) -> None:
        self._copies.clear()
        self._groups, self._gathered_bytes = set(), 0


def _tiling(copy: Copy) -> kernel.Tiling | None:
    # File order would move the start of a flipped copy. A large verbatim one is best read straight into its place.
    if min(copy.strides, default=0) < 0 or (copy.out.nbytes > SMALL_COPY and copy.is_verbatim()):
        return None
    return kernel.tiling_of(copy.in_file_order())


def _run(readers: ThreadReaders, file: FileStorage, batch: kernel.Batch) -> None:
    with file.descriptor() as descriptor:
        while (declined := batch.run(descriptor, readers.reader.scratch(batch.scratch_bytes))) is not None:
            readers.reader.run(declined.in_file_order(), {})
