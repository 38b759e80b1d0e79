"""Where a tensor's bytes live."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fluximport.errors import CheckpointError

# Past this many threads a copy is bound by memory, and the threads only fight over the interpreter lock.
_MOST_THREADS = 16


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_THREADS)


class CrcTaker(Protocol):
    """What a reader that goes around `Storage.read_into` needs of a `Checksum`."""

    def add_crc(self, offset: int, length: int, crc: int) -> bool: ...


class FilePlace(NamedTuple):
    """Where a byte of a storage lies in a local file."""

    file: "FileStorage"
    position: int
    checksum: CrcTaker | None = None
    """That of the record which holds the byte, if it has yet to be checked. It must hear of what is read."""
    record_offset: int = 0


class Storage(ABC):
    """Bytes that can be read by range, from several threads at once."""

    name: str
    size: int

    gap_bytes: int = 4096
    """Two runs less than this far apart are fetched in one request, along with the gap."""
    block_bytes: int = 1 << 20
    """The size of request to aim for."""
    readers: int = _usable_cores()
    """How many requests to have under way."""
    problem: str | None = None
    """Why the bytes cannot be read, where that is known without trying."""
    inputs: Sequence[Any] = ()
    """The lazy tensors from which the bytes are computed."""
    is_unrounded: bool = False
    """Whether the values have more digits than their tensor's dtype. A cast starts from these, and so rounds once."""

    @property
    def is_distant(self) -> bool:
        """Whether it is slow to answer, which is what makes wide gaps worth reading through."""
        return self.gap_bytes > Storage.gap_bytes

    @abstractmethod
    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fill up to 1,024 buffers, in turn, with the bytes from `offset` on."""

    def read(self, offset: int, length: int) -> bytes:
        buffer = bytearray(length)
        self.read_into(offset, [memoryview(buffer)])
        return bytes(buffer)

    def in_file(self, offset: int) -> FilePlace | None:
        """Where the byte at `offset` lies, if a local file holds the bytes as they are."""
        return None

    def resolve(self) -> "Storage":
        """A storage of the same bytes that is cheap to read many times."""
        return self

    def locate(self, offset: int) -> tuple[object, int]:
        """A value that is equal for two offsets exactly when they name the same byte."""
        return self, offset

    def close(self) -> None:  # noqa: B027 - most storages hold nothing open
        """Release whatever the storage holds open."""


class FileStorage(Storage):
    """A whole local file, which the kernel can read for itself."""

    def in_file(self, offset: int) -> FilePlace:
        return FilePlace(self, offset)

    @abstractmethod
    def descriptor(self) -> AbstractContextManager[int]:
        """Lend an open descriptor. Leaving the context raises an error if the file has changed."""


class MemoryStorage(Storage):
    """Bytes that are in memory already. `data` is any contiguous buffer, and is not copied."""

    def __init__(self, name: str, data: Any) -> None:
        self.name = name
        self.data: NDArray[np.uint8] = (
            data.reshape(-1).view(np.uint8) if isinstance(data, np.ndarray) else np.frombuffer(data, np.uint8)
        )
        self.size = self.data.size

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        for buffer in buffers:
            end = offset + buffer.nbytes
            if offset < 0 or end > self.size:
                raise CheckpointError(f"{self.name} is cut short: it has {self.size} bytes and needs {end}")
            buffer[:] = self.data[offset:end].data
            offset = end

    def locate(self, offset: int) -> tuple[object, int]:
        return None, self.data.ctypes.data + offset


class ComputedStorage(Storage):
    """Bytes that exist only whole. `produce` makes them from the arrays of `inputs`, each time that it is resolved."""

    def __init__(
        self,
        name: str,
        size: int,
        produce: Callable[..., Any],
        problem: str | None = None,
        *,
        inputs: Sequence[Any] = (),
        function: Callable[..., Any] | None = None,
    ) -> None:
        self.name = name
        self.size = size
        self.problem = problem or next((tensor.problem for tensor in inputs if tensor.problem), None)
        self.inputs = inputs
        self._produce = produce
        self.function = function or produce
        """`produce` without its conversion to NumPy, for a reader that computes with another array library."""

    def resolve(self) -> Storage:
        return self.compute(lambda tensor: tensor.read())

    def compute(self, read: Callable[[Any], NDArray[Any]]) -> Storage:
        if self.problem is not None:
            raise CheckpointError(self.problem)
        return MemoryStorage(self.name, self._produce(*map(read, self.inputs)))

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        self.resolve().read_into(offset, buffers)


class WholeStorage(ComputedStorage):
    """A tensor's own values, read all at once."""

    def __init__(self, tensor: Any) -> None:
        super().__init__("a tensor", tensor.nbytes, lambda values: values, inputs=[tensor])
