"""Files behind an fsspec URL, read by range with bounded retries."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import fsspec

from fluximport.errors import CheckpointError
from fluximport.storage.folder import PresumedAbsent
from fluximport.storage.messages import about, closed_error
from fluximport.storage.retries import ATTEMPTS, status_of, with_retries
from fluximport.tensors import MemoryStorage, Storage

Write = Callable[[bytes], None]
Fetch = Callable[[int, int, Write], None]
"""Passes the bytes from a start to a stop, or the first of them, to a function, in pieces."""

PIECE_BYTES = 1 << 18
_SMALLEST_REQUEST = 1 << 14
_HEAD_BYTES = 1 << 12
# In safetensors, the header follows its length.
_HEADER_OFFSET = 8
_PACKAGES = {
    "gs": "gcsfs",
    "gcs": "gcsfs",
    "s3": "s3fs",
    "s3a": "s3fs",
    "http": "aiohttp",
    "https": "aiohttp",
}


def filesystem(url: str, name: str, **options: Any) -> tuple[Any, str]:
    try:
        found: tuple[Any, str] = fsspec.core.url_to_fs(url, **options)
    except ImportError as error:
        protocol = url.rpartition("::")[2].partition("://")[0]
        package = _PACKAGES.get(protocol)
        advice = f"Run `pip install {package}`." if package else str(error)
        cause = f"reading {protocol}:// needs a package that is not installed. {advice}"
        raise CheckpointError(about(name, cause)) from error
    except Exception as error:
        raise CheckpointError(about(name, f"cannot open this URL ({error})")) from error
    return found


@contextmanager
def forbidden_as_absent() -> Iterator[None]:
    """S3, and a cache in front of it, answer 403 for an absent file unless the reader may list the bucket."""
    try:
        yield
    except CheckpointError as error:
        if status_of(error) == 403:
            raise PresumedAbsent(*error.args) from error.__cause__
        raise


class RemoteFile(Storage):
    # A request costs about as much time as a few hundred KiB of data.
    gap_bytes = 256 << 10
    block_bytes = 8 << 20
    readers = 16

    def __init__(self, name: str, size: int, fetch: Fetch, head: bytes = b"") -> None:
        """`head` is the start of the file, if opening it brought that. It serves only the reads of a header."""
        self.name = name
        self.size = size
        self._fetch = fetch
        self._head = head
        self._is_unread = True
        self._closed = False

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        left = sum(map(len, buffers))
        if self._is_unread and not self._head and offset == 0 and left < min(self.size, _HEAD_BYTES):
            # A header is read in steps, each of which would wait for an answer.
            self._read(0, [memoryview(start := bytearray(min(self.size, _HEAD_BYTES)))])
            self._head = bytes(start)
        head, self._is_unread = self._head, False
        if offset <= _HEADER_OFFSET and offset + left <= len(head):
            MemoryStorage(self.name, head).read_into(offset, buffers)
        else:
            self._head = b""
            self._read(offset, buffers)

    def _read(self, offset: int, buffers: Sequence[memoryview]) -> None:
        left = sum(map(len, buffers))
        while left:
            filling = self._read_some(offset, left, buffers)
            offset, left, buffers = offset + filling.count, left - filling.count, filling.rest()

    def _read_some(self, offset: int, length: int, buffers: Sequence[memoryview]) -> "_AnswerBuffers":
        # A link that drops long transfers may still carry shorter ones.
        lengths = (min(length, max(length >> 2 * n, _SMALLEST_REQUEST)) for n in range(ATTEMPTS))

        def request() -> _AnswerBuffers:
            if self._closed:
                raise closed_error(self.name)
            wanted = next(lengths)
            filling = _AnswerBuffers(buffers, wanted)
            self._fetch(offset, offset + wanted, filling.write)
            if not filling.count:
                raise EOFError(f"the file is cut short: it ends at byte {offset} of {self.size}")
            return filling

        try:
            return with_retries(self.name, request)
        except FileNotFoundError:
            raise CheckpointError(about(self.name, "the file was removed after it was opened")) from None

    def close(self) -> None:
        self._closed = True


class _AnswerBuffers:
    """Buffers that take an answer as it arrives. Gathering it first would cost more than the transfer does."""

    def __init__(self, buffers: Sequence[memoryview], limit: int) -> None:
        self.count = 0
        self._limit = limit
        self._unfilled = deque(buffers)

    def write(self, data: bytes) -> None:
        self.count += len(data)
        if self.count > self._limit:
            raise ValueError(f"asked for {self._limit} bytes and got more")
        rest = memoryview(data)
        while rest:
            buffer = self._unfilled.popleft()
            count = min(len(buffer), len(rest))
            buffer[:count], rest = rest[:count], rest[count:]
            if count < len(buffer):
                self._unfilled.appendleft(buffer[count:])

    def rest(self) -> list[memoryview]:
        return list(self._unfilled)
