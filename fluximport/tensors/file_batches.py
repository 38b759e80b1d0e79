"""Copies from local files that the kernel carries out in batches, reads and all.

A thread that came back to Python after each tensor would wait for the interpreter lock, and leave its core idle.
"""

from functools import partial
from typing import Any

from fluximport.tensors import shapes
from fluximport.tensors.copies import Copy
from fluximport.tensors.native import kernel
from fluximport.tensors.storage import FileStorage
from fluximport.tensors.tiles import ThreadReaders
from fluximport.tensors.workers import Pending, Workers

_BATCH_BYTES = 64 << 20


class FileBatches:
    """Gathers copies from one file at a time, and hands them to the threads together."""

    def __init__(self, workers: Workers, readers: ThreadReaders) -> None:
        self._kernel = kernel.best_kernel()
        self._workers = workers
        self._readers = readers
        self._tilings: dict[tuple[Any, ...], kernel.Tiling | None] = {}
        self._file: FileStorage | None = None
        self._copies: list[kernel.FileCopy] = []
        self._groups: set[Pending] = set()
        self._gathered_bytes = self._submitted_bytes = 0

    def add(self, copy: Copy, group: Pending) -> bool:
        """Take a copy that is in file order, if the kernel can do it. It may not begin until `submit` is called."""
        place = copy.storage.in_file(copy.offset) if self._kernel else None
        if place is None or (tiling := self._tiling(copy)) is None:
            return False
        file, position = place
        if file is not self._file:
            self.submit()
            self._file = file
        shape, axis = copy.out.shape, tiling.axis
        for part in map(copy.part, shapes.blocks(shape, axis, shape[axis])) if axis else [copy]:
            self._copies.append(kernel.FileCopy(part, position + part.offset - copy.offset, tiling))
        self._groups.add(group)
        self._gathered_bytes += copy.out.nbytes
        # The first batches are small, so that the threads start at once.
        if self._gathered_bytes >= min(self._submitted_bytes, _BATCH_BYTES):
            self.submit()
        return True

    def submit(self) -> None:
        if self._kernel and self._file and self._copies:
            task = partial(_run, self._readers, self._file, kernel.Batch(self._kernel, self._copies))
            for _ in range(min(self._file.readers, len(self._copies))):
                self._workers.submit(task, self._groups, self._file.readers)
            self._submitted_bytes += self._gathered_bytes
            self.drop()

    def drop(self) -> None:
        self._copies, self._groups, self._gathered_bytes = [], set(), 0

    def _tiling(self, copy: Copy) -> kernel.Tiling | None:
        out = copy.out
        key = (out.shape, out.strides, out.dtype, copy.strides, copy.stored, copy.storage.block_bytes)
        if key not in self._tilings:
            # A verbatim copy is read straight into its place.
            self._tilings[key] = None if copy.is_verbatim() else kernel.tiling_of(copy)
        return self._tilings[key]


def _run(readers: ThreadReaders, file: FileStorage, batch: kernel.Batch) -> None:
    with file.descriptor() as descriptor:
        while (declined := batch.run(descriptor, readers.reader.scratch(batch.scratch_bytes))) is not None:
            readers.reader.run(declined, {})
