"""What the writers share: replacing a path in one step, and streaming a tensor's bytes."""

import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO

import numpy as np

from fluximport.errors import CheckpointError
from fluximport.formats import dtypes
from fluximport.formats.reading import about
from fluximport.progress import Advance, unreported
from fluximport.tensors import ComputedStorage, LazyTensor, Strided

_SLAB_BYTES = 32 << 20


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


def check_tensors(path: str | os.PathLike[str], tensors: Mapping[str, LazyTensor]) -> None:
    """Refuse, before any byte is written, what no container could take."""
    for name, tensor in tensors.items():
        if tensor.problem is not None:
            raise CheckpointError(tensor.problem)
        if tensor.dtype.name == dtypes.FLOAT4 and (not tensor.shape or tensor.shape[-1] % 2):
            cause = f"{name} holds 4-bit floats, which are stored in pairs, but its last axis is odd"
            raise CheckpointError(about(str(path), cause))
        if any("\ud800" <= char <= "\udfff" for char in ("" if name.isascii() else name)):
            raise CheckpointError(about(str(path), f"the name {name} is not valid Unicode"))


def stored_bytes(tensor: LazyTensor) -> int:
    return tensor.size // 2 if tensor.dtype.name == dtypes.FLOAT4 else tensor.nbytes


def write_data(file: IO[bytes], tensor: LazyTensor, advance: Advance = unreported) -> None:
    """Write a tensor's row-major bytes, a slab at a time. `advance` counts them as `tensor.nbytes` does."""
    # A computed tensor is worked out whole on each read, so slabs would only repeat that.
    is_computed = isinstance(tensor, Strided) and isinstance(tensor.storage, ComputedStorage)
    for slab in (tensor,) if is_computed else tensor.slabs(_SLAB_BYTES):
        data = slab.read().reshape(-1).view(np.uint8)
        file.write((data[::2] & 15 | data[1::2] << 4 if tensor.dtype.name == dtypes.FLOAT4 else data).data)
        advance(slab.nbytes)
