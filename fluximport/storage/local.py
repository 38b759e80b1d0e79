"""Files and folders on this machine."""

import os
import stat
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fluximport.errors import CheckpointError
from fluximport.storage.folder import Folder
from fluximport.storage.messages import about, changed_error, closed_error
from fluximport.tensors import FileStorage, Storage

# Shards past this count are reopened for each read, to stay under the limit on open files.
_MOST_HELD_OPEN = 64
# Without O_NONBLOCK, opening a named pipe would wait for a writer.
_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
# The system stamps files from a clock that ticks at least this often.
_TICK_SECONDS = 0.01


class _Descriptor:
    """Closes when the last reference goes, so that a read under way never meets a reused number."""

    def __init__(self, path: Path) -> None:
        self.number = os.open(path, _FLAGS)
        self._seeking = threading.Lock()
        weakref.finalize(self, os.close, self.number)

    def read_some(self, offset: int, buffers: Sequence[memoryview]) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.number, buffers, offset)
        with self._seeking:
            os.lseek(self.number, offset, os.SEEK_SET)
            data = os.read(self.number, buffers[0].nbytes)
        buffers[0][: len(data)] = data
        return len(data)


class LocalFile(FileStorage):
    """Reads by position. A mapped file would crash the process if it shrank."""

    def __init__(self, path: Path, *, name: str | None = None, hold_open: bool = True) -> None:
        self.name = name or str(path)
        self.path = path.absolute()
        try:
            descriptor = _Descriptor(path)
        except FileNotFoundError:
            raise
        except NotADirectoryError as error:
            raise FileNotFoundError(error.errno, error.strerror, self.name) from None
        except OSError as error:
            raise CheckpointError(about(self.name, f"cannot open it ({error.strerror})")) from error
        status = os.fstat(descriptor.number)
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(about(self.name, "it is not a regular file"))
        self._real_path = path.resolve()
        self.size = status.st_size
        self._version = _version(status)
        self._last_change = status.st_ctime_ns, self._links(status)
        _wait_for_next_tick(status)
        self._held = descriptor if hold_open else None
        self._closed = False

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        left = sum(map(len, buffers))
        try:
            descriptor = self._descriptor()
            while left and (count := descriptor.read_some(offset, buffers)):
                offset, left = offset + count, left - count
                buffers = _after(buffers, count) if left else ()
            self._check_unchanged(descriptor, is_short=left > 0)
        except OSError as error:
            raise self._unreadable(error) from error

    @contextmanager
    def descriptor(self) -> Iterator[int]:
        try:
            descriptor = self._descriptor()
            yield descriptor.number
            self._check_unchanged(descriptor)
        except OSError as error:
            raise self._unreadable(error) from error

    def _unreadable(self, error: OSError) -> CheckpointError:
        return CheckpointError(about(self.name, f"cannot read it ({error.strerror})"))

    def _descriptor(self) -> _Descriptor:
        if self._closed:
            raise closed_error(self.name)
        return self._held or _Descriptor(self.path)

    def _check_unchanged(self, descriptor: _Descriptor, *, is_short: bool = False) -> None:
        status = os.fstat(descriptor.number)
        if is_short or status.st_size < self.size:
            cause = f"the file was cut short while it was open: it has {status.st_size} bytes of {self.size}"
            raise CheckpointError(about(self.name, cause))
        if _version(status) != self._version:
            raise changed_error(self.name)
        # `cp -p` and `rsync --inplace` set the modification time back, but nothing can set back the change time.
        # That also moves when the file gains or loses a name, which leaves its bytes alone.
        known_time, known_links = self._last_change
        if status.st_ctime_ns > known_time:
            links = self._links(status)
            if links == known_links:
                raise changed_error(self.name)
            self._last_change = status.st_ctime_ns, links

    def _links(self, status: os.stat_result) -> tuple[int, int | None]:
        """How many names the file has, and which inode now has the name that it was opened by."""
        try:
            return status.st_nlink, self._real_path.lstat().st_ino
        except OSError:
            return status.st_nlink, None

    def is_replaced(self) -> bool:
        """Whether the path now leads to another file. A descriptor that is held goes on reading the old one."""
        try:
            return _version(self.path.stat()) != self._version
        except OSError:
            return True

    def close(self) -> None:
        self._closed = True
        self._held = None


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _wait_for_next_tick(status: os.stat_result) -> None:
    """A file that was just copied with its date could be overwritten likewise within one tick, and look the same."""
    if status.st_ctime - status.st_mtime > 1 and 0 <= (age := time.time() - status.st_ctime) < 2 * _TICK_SECONDS:
        time.sleep(2 * _TICK_SECONDS - age)


def _after(buffers: Sequence[memoryview], count: int) -> list[memoryview]:
    """What is still to fill once `count` bytes have arrived."""
    index = 0
    while count >= len(buffers[index]):
        count -= len(buffers[index])
        index += 1
    return [buffers[index][count:], *buffers[index + 1 :]]


class LocalFolder(Folder):
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path
        self._opened: list[weakref.ref[LocalFile]] = []

    def open(self, member: str) -> Storage:
        file = LocalFile(self._path / member, hold_open=len(self._opened) < _MOST_HELD_OPEN)
        self._opened.append(weakref.ref(file))
        return file

    def holds(self, member: str) -> bool:
        try:
            return stat.S_ISREG((self._path / member).stat().st_mode)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError as error:
            raise CheckpointError(about(self.name, f"cannot look for {member} ({error.strerror})")) from error

    def members(self) -> list[str]:
        try:
            return [path.name for path in self._path.iterdir() if path.is_file()]
        except FileNotFoundError:
            raise
        except OSError as error:
            raise CheckpointError(about(self.name, f"cannot list it ({error.strerror})")) from error

    def subfolder(self, member: str) -> Folder:
        return LocalFolder(self._path / member)

    def check_unchanged(self) -> None:
        for reference in self._opened:
            if (file := reference()) is not None and file.is_replaced():
                raise changed_error(file.name)
