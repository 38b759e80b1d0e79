"""Files behind an fsspec URL, read by range with bounded retries."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import fsspec

from fluximport.errors import CheckpointError
from fluximport.storage.messages import about, closed_error
from fluximport.storage.retries import with_retries
from fluximport.tensors import MemoryStorage, Storage

Result = TypeVar("Result")

ATTEMPTS = 6
FIRST_WAIT_SECONDS = 0.1
_SMALLEST_REQUEST = 1 << 14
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


def retrying(name: str, request: Callable[[], Result]) -> Result:
    return with_retries(name, request, ATTEMPTS, FIRST_WAIT_SECONDS)


class RemoteFile(Storage):
    # A request costs about as much time as a few hundred KiB of data.
    gap_bytes = 256 << 10
    block_bytes = 8 << 20
    readers = 16

    def __init__(self, name: str, size: int, fetch: Callable[[int, int], bytes]) -> None:
        """`fetch(start, stop)` gives those bytes, or the first of them."""
        self.name = name
        self.size = size
        self._fetch = fetch
        self._closed = False

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        parts = []
        stop = offset + sum(map(len, buffers))
        while offset < stop:
            parts.append(self._read_some(offset, stop - offset))
            offset += len(parts[-1])
        MemoryStorage(self.name, b"".join(parts)).read_into(0, buffers)

    def _read_some(self, offset: int, length: int) -> bytes:
        # A link that drops long transfers may still carry shorter ones.
        lengths = (min(length, max(length >> 2 * n, _SMALLEST_REQUEST)) for n in range(ATTEMPTS))

        def request() -> bytes:
            if self._closed:
                raise closed_error(self.name)
            wanted = next(lengths)
            data = self._fetch(offset, offset + wanted)
            if not data:
                raise EOFError(f"the file is cut short: it ends at byte {offset} of {self.size}")
            if len(data) > wanted:
                raise ValueError(f"asked for {wanted} bytes and got {len(data)}")
            return data

        try:
            return retrying(self.name, request)
        except FileNotFoundError:
            raise CheckpointError(about(self.name, "the file was removed after it was opened")) from None

    def close(self) -> None:
        self._closed = True
