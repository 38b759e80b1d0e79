"""Outputs on this machine, which are written under a hidden name and then renamed."""

import os
import re
import shutil
import stat
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Self

from fluximport.storage.local import LocalFile
from fluximport.storage.output.base import Output, State, temporary_name
from fluximport.tensors import Storage

_HUB_CACHE = re.compile(r"/(models|datasets|spaces)--[^/]+/(blobs|snapshots|refs)(/|$)")
_MOST_LINKS = 40


def local_output(text: str, name: str) -> "LocalOutput":
    """Follow links to the place itself, but stop at a link to a file that is not this output's to rewrite."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - this one never raises
    for _ in range(_MOST_LINKS):
        path = _with_real_parent(path)
        if not os.path.islink(path) or _is_in_hub_cache(path):  # noqa: PTH114 - nor does this
            return LocalOutput(name, str(path))
        target = _with_real_parent(path.parent / path.readlink())
        # Stores that name files by their content, as caches do, drop the suffix that decides the format.
        is_shared = _is_in_hub_cache(target) or path.suffix not in ("", target.suffix)
        if is_shared and not os.path.isdir(target):  # noqa: PTH112
            return LocalOutput(name, str(path))
        path = target
    raise LocalOutput(name, str(path)).error("its symbolic links form a loop")


def _with_real_parent(path: Path) -> Path:
    return Path(os.path.realpath(path)) if path.name in ("", "..") else Path(os.path.realpath(path.parent), path.name)


def _is_in_hub_cache(path: Path) -> bool:
    return _HUB_CACHE.search(path.as_posix()) is not None


class LocalOutput(Output):
    @property
    def _path(self) -> Path:
        return Path(self.location)

    @property
    def orbax_location(self) -> str:
        return self.location

    def state(self) -> State:
        with self._named_errors("cannot reach it"):
            try:
                mode = self._path.stat().st_mode
            except (FileNotFoundError, NotADirectoryError):
                return "file" if self._path.is_symlink() else "absent"
        return "file" if stat.S_ISREG(mode) else "folder" if stat.S_ISDIR(mode) else "other"

    def entries(self) -> dict[str, bool]:
        with self._named_errors("cannot list it"):
            return {path.name: path.is_dir() for path in sorted(self._path.iterdir())} if self.is_folder() else {}

    def open(self) -> Storage:
        return LocalFile(self._path, name=self.name)

    def is_among(self, files: Iterable[Storage]) -> bool:
        for file in files:
            with suppress(OSError):
                if isinstance(file, LocalFile) and self._path.samefile(file.path):
                    return True
        return False

    def _check_place(self) -> None:
        if _is_in_hub_cache(_with_real_parent(self._path)):
            raise self.error("it is in the Hugging Face cache, which other programs rely on. Choose another path.")

    def _holds_nothing(self) -> bool:
        return self._path.is_symlink() or super()._holds_nothing()

    @contextmanager
    def _named_errors(self, failure: str = "cannot write it") -> Iterator[None]:
        """Turn an `OSError`, such as a full disk, into a `CheckpointError` about this output."""
        try:
            yield
        except OSError as error:
            raise self.error(f"{failure} ({error.strerror or error})") from error

    @contextmanager
    def _write(self) -> Iterator[IO[bytes]]:
        path = self._path
        temporary = path.with_name(temporary_name(path.name))
        try:
            with self._named_errors():
                path.parent.mkdir(parents=True, exist_ok=True)
                with temporary.open("xb") as file:
                    _copy_access(path, temporary)
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                temporary.replace(path)
                _sync(path.parent)
        finally:
            _remove(temporary)

    @contextmanager
    def _staging(self) -> Iterator[Self]:
        path = self._path
        # Inside an existing folder, since that may be a mount point or have a parent that cannot be written.
        hidden = (path if self.is_folder() else path.parent) / temporary_name(path.name)
        try:
            with self._named_errors():
                hidden.mkdir(parents=True)
                # Orbax makes a temporary folder beside its output. One level down, a failure removes that too.
                yield type(self)(self.name, str(hidden / ".files"))
        finally:
            _remove(hidden)

    @contextmanager
    def _committing(self) -> Iterator[None]:
        with ExitStack() as stack:
            # Not every system or file system can lock a folder.
            with suppress(ImportError, OSError):
                import fcntl

                descriptor = os.open(self._path.parent, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield

    def _commit(self, hidden: Self, new: Sequence[str], old: Sequence[str], entry_points: Collection[str]) -> None:
        """A failure undoes the moves. A kill among them leaves the old files in a hidden folder."""
        folder, staged = self._path, hidden._path
        staged.mkdir(exist_ok=True)
        for name in new:
            _sync(staged / name)
            # A file under a new name, such as one more shard, is as private as the files that it follows.
            if models := [name] if name in old else [other for other in old if other in entry_points]:
                _copy_access(folder / models[0], staged / name)
        if not folder.is_dir():
            aside = folder.with_name(temporary_name(folder.name, "old"))
            moves = [(folder, aside)] if os.path.lexists(folder) else []
            _move_all([*moves, (staged, folder)], aside)
            _sync(folder.parent)
            return
        aside = folder / temporary_name(folder.name, "old")
        if len(new) == 1 and list(old) == list(new):
            (staged / new[0]).replace(folder / new[0])
        else:
            # No reader finds an output from when the old entry points leave until the new ones arrive.
            early = [name for name in new if name not in old and name not in entry_points]
            leaving = [name for name in old if name in new or name in entry_points]
            moves = [(staged / name, folder / name) for name in early]
            moves += [(folder / name, aside / name) for name in leaving]
            moves += [(staged / name, folder / name) for name in new if name not in early]
            moves += [(folder / name, aside / name) for name in old if name not in leaving]
            _move_all(moves, aside)
        for name in old:
            _remove_empty_parents(folder, name)
        for parent in {folder, *((folder / name).parent for name in new)}:
            _sync(parent)


def _move_all(moves: Sequence[tuple[Path, Path]], aside: Path) -> None:
    """Make every move or none, and then remove `aside`. It stays if the moves can be neither finished nor undone."""
    begun, made = [], []
    try:
        for source, destination in moves:
            made += [parent for parent in reversed(destination.parents) if not parent.exists()]
            destination.parent.mkdir(parents=True, exist_ok=True)
            begun.append((source, destination))
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(begun):
            if not os.path.lexists(source):
                destination.rename(source)
        for parent in reversed(made):
            with suppress(OSError):
                parent.rmdir()
        raise
    _remove(aside)


def _remove_empty_parents(folder: Path, name: str) -> None:
    with suppress(OSError):
        for parent in Path(name).parents[:-1]:
            (folder / parent).rmdir()


def _copy_access(old: Path, new: Path) -> None:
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


def _sync(path: Path) -> None:
    """Flush a file to the disk, or a folder where the system allows it."""
    with suppress(OSError) if path.is_dir() else nullcontext():
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
