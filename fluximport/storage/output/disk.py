"""What a local write asks of the operating system: locks, permissions and flushing."""

import errno
import os
import shutil
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

NO_LINKS = (errno.EPERM, errno.EACCES, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.EMLINK)
"""How file systems such as exFAT, SMB and mounted buckets say that they make no link."""

# NFS locks only what is open for writing, which a folder never is.
_NO_LOCKS = (errno.EBADF, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)
_LONGEST_WAIT_SECONDS = 300
_POLL_SECONDS = 0.02


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other writers of this folder waiting. Only a folder that the system cannot lock at all goes unlocked."""
    if sys.platform == "win32" or not folder.is_dir() or not os.access(folder, os.R_OK):
        yield
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        _wait_for_lock(descriptor, folder)
        yield
    finally:
        os.close(descriptor)


def _wait_for_lock(descriptor: int, folder: Path) -> None:
    import fcntl

    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while time.monotonic() < deadline:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(_POLL_SECONDS)
            continue
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
        return
    raise TimeoutError(f"another process keeps {folder} locked")


def rename_to_free_name(source: Path, destination: Path) -> None:
    """Give a file a name that nothing has, or raise `FileExistsError`. A plain rename would replace what is there."""
    try:
        destination.hardlink_to(source)
    except OSError as error:
        if error.errno not in NO_LINKS:
            raise
        source.rename(destination)
    else:
        source.unlink()


def version_of(path: Path) -> tuple[int, int, int] | None:
    """A value that changes when a file is written or replaced. None where there is no file."""
    try:
        status = path.lstat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def copy_access(old: Path, new: Path) -> None:
    """Give `new` the owner, group and mode of the file that it replaces, as far as the system allows."""
    if not old.is_file():
        return
    status = old.stat()
    if hasattr(os, "chown"):
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(new, owner, group)
    # A cache's files are often read-only, which says nothing about the file that replaces a link to one.
    with suppress(OSError):
        new.chmod(status.st_mode & 0o777 | (stat.S_IWUSR if old.is_symlink() else 0))


def sync(path: Path) -> None:
    """Flush a file to the disk, or a folder where the system allows it."""
    with suppress(OSError) if path.is_dir() else nullcontext():
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
