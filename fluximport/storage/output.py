"""Replacing a path in one step."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from fluximport.errors import CheckpointError
from fluximport.storage.messages import about


@contextmanager
def writing_to(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn an `OSError`, such as a full disk, into a `CheckpointError` about `path`."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(about(str(path), f"cannot write it ({error.strerror or error})")) from error


def require_local(path: str | os.PathLike[str]) -> None:
    if "://" in os.fspath(path):
        raise CheckpointError(about(str(path), "only local paths can be written. Write there, and copy the result."))


def temporary_sibling(path: Path, role: str = "partial") -> Path:
    return path.with_name(f".{path.name[:48]}.{uuid.uuid4().hex[:12]}.{role}")


@contextmanager
def atomic_output(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a free path beside `path`. The file or folder made there replaces `path` if the block succeeds.

    A symbolic link is itself replaced, so that a link into a shared cache never rewrites the cache.
    """
    require_local(path)
    target = Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100 - resolve() would follow links
    if not target.name:
        raise CheckpointError(about(str(path), "cannot replace the root folder"))
    temporary = temporary_sibling(target)
    try:
        with writing_to(path):
            target.parent.mkdir(parents=True, exist_ok=True)
            yield temporary
            for written in (*temporary.rglob("*"), temporary) if temporary.is_dir() else (temporary,):
                sync(written)
            _replace(temporary, target)
            sync(target.parent)
    finally:
        remove(temporary)


def _replace(new: Path, target: Path) -> None:
    """A file never takes the place of a folder: that is more likely a slip than a wish."""
    if not new.is_dir() or not os.path.lexists(target):
        new.replace(target)
        return
    # No rename replaces a folder, so the old one steps aside first, and comes back if the new one fails.
    old = temporary_sibling(target, "old")
    try:
        target.rename(old)
        new.rename(target)
    finally:
        if os.path.lexists(old) and not os.path.lexists(target):
            old.rename(target)
        remove(old)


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
