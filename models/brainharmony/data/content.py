"""A data file's bytes and text."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from brainharmony.aliases import Source
from brainharmony.errors import InputError

# Far above any scan or volume, and it bounds what a small gzip file can unpack to.
_MOST_BYTES = 256 << 20


class ContentError(Exception):
    """What is wrong with a file's content. `naming` adds the file's name."""


@contextmanager
def naming(path: Source) -> Iterator[None]:
    try:
        yield
    except ContentError as error:
        raise InputError(f"{path}: {error}") from None


def read_start(path: Source, size: int) -> bytes:
    """Up to `size` bytes, unpacked if the file is gzipped."""
    file = Path(path).expanduser()
    if file.is_dir():
        raise ContentError(
            "it is a folder; name the files in it, or for `embed` lay them out as sub-*/**/*timeseries.tsv"
        )
    with file.open("rb") as stream:
        try:
            source: io.BufferedIOBase = gzip.GzipFile(fileobj=stream) if stream.peek(2)[:2] == b"\x1f\x8b" else stream
            return source.read(size)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ContentError(f"the gzip data is damaged: {error}") from None


def read_bytes(path: Source) -> bytes:
    content = read_start(path, _MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise ContentError(f"it holds over {_MOST_BYTES >> 20} MiB, which is too much for a table or one volume")
    return content


def decode(content: bytes) -> str:
    """Text in UTF-8, UTF-16 or UTF-32, without its byte-order mark."""
    return content.decode(json.detect_encoding(content), errors="replace")
