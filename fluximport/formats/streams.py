"""Parts of a storage, and a storage as a file object."""

import io
from collections.abc import Callable, Sequence
from typing import Any

from fluximport.formats import limits
from fluximport.formats.reading import Refusal, errors_about
from fluximport.tensors import FilePlace, Storage
from fluximport.tensors.checksums import Checksum


class Window(Storage):
    """A run of another storage's bytes.

    `start` may be a function, called on first use. A record's own header is then checked when the record is
    read, and opening a file costs no request per tensor. A `checksum` hears of every byte that is read.
    """

    def __init__(
        self, parent: Storage, start: int | Callable[[], int], size: int, checksum: Checksum | None = None
    ) -> None:
        self.name = parent.name
        self.size = size
        self.gap_bytes, self.block_bytes, self.readers = parent.gap_bytes, parent.block_bytes, parent.readers
        self.problem = parent.problem
        self._parent = parent
        self._start = start
        self._checksum = checksum

    def resolve(self) -> Storage:
        parent = self._parent.resolve()
        return self if parent is self._parent else Window(parent, self._start, self.size, self._checksum)

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        if self._checksum is None or self._checksum.is_intact:
            self._parent.read_into(self._position(offset), buffers)
            return
        for step in self._steps(buffers):
            self._parent.read_into(self._position(offset), step)
            self._checksum.add_bytes(offset, step)
            offset += sum(buffer.nbytes for buffer in step)

    def _steps(self, buffers: Sequence[memoryview]) -> list[Sequence[memoryview]]:
        """Cut a long local read, so that each part is still in the processor's cache when its CRC is computed."""
        if len(buffers) != 1 or self.is_distant:
            return [buffers]
        (buffer,) = buffers
        return [[buffer[start : start + self.block_bytes]] for start in range(0, buffer.nbytes, self.block_bytes)]

    def in_file(self, offset: int) -> FilePlace | None:
        # The parent comes first, since finding the start in a remote file would cost a request.
        if self._parent.in_file(0) is None:
            return None
        place = self._parent.in_file(self._position(offset))
        if place is None or self._checksum is None or self._checksum.is_intact:
            return place
        return FilePlace(place.file, place.position, self._checksum, offset)

    def _position(self, offset: int) -> int:
        start = self._start
        if not isinstance(start, int):
            with errors_about(self.name):
                start = self._start = start()
        return start + offset


class RawStream(io.RawIOBase):
    """A storage as a file object, which reads no byte that it is not asked for."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._storage.size)[whence]
        if position < 0:
            raise OSError("cannot seek before the start of the file")
        self._position = position
        return position

    def read(self, size: int = -1, /) -> bytes:
        left = max(0, self._storage.size - self._position)
        size = left if size < 0 else min(size, left)
        if size > limits.HEADER_BYTES:
            raise Refusal(f"a header of {size} bytes passes the limit of {limits.HEADER_BYTES}")
        return super().read(size) or b""

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(0, self._storage.size - self._position)]
        if view.nbytes:
            self._storage.read_into(self._position, [view])
        self._position += view.nbytes
        return view.nbytes


def open_stream(storage: Storage) -> "io.BufferedReader[RawStream]":
    return io.BufferedReader(RawStream(storage), 1 << 16)
