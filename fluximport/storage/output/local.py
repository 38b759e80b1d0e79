"""Outputs on this machine, which are written under a hidden name and then renamed."""

import os
import re
import shutil
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Self

from fluximport.storage.local import LocalFile
from fluximport.storage.output.base import Output, State, temporary_name
from fluximport.storage.output.disk import copy_access, locked, remove, rename_to_free_name, sync, version_of
from fluximport.storage.output.linked_switch import finish_killed_switches, switch_by_links
from fluximport.storage.output.ordered_switch import switch_in_order
from fluximport.tensors import Storage

_HUB_CACHE = re.compile(r"/(models|datasets|spaces)--[^/]+/(blobs|snapshots|refs)(/|$)")
# Newer caches keep large files once for all repositories, in `blobs/ab/ab12...`, and mark that folder.
_SHARED_BLOBS_MARK = ".huggingface-shared-blobs"
_MOST_LINKS = 40


def local_output(text: str, name: str) -> "LocalOutput":
    """Follow links to the place itself, but stop at a link to a file that is not this output's to rewrite."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - this one never raises
    for _ in range(_MOST_LINKS):
        path = _with_real_parent(path)
        if not os.path.islink(path) or is_in_hub_cache(path):  # noqa: PTH114 - nor does this
            return LocalOutput(name, str(path))
        target = _with_real_parent(path.parent / path.readlink())
        # Stores that name files by their content, as caches do, drop the suffix that decides the format.
        is_shared = is_in_hub_cache(target) or path.suffix not in ("", target.suffix)
        if is_shared and not os.path.isdir(target):  # noqa: PTH112
            return LocalOutput(name, str(path))
        path = target
    raise LocalOutput(name, str(path)).error("its symbolic links form a loop")


def _with_real_parent(path: Path) -> Path:
    return Path(os.path.realpath(path)) if path.name in ("", "..") else Path(os.path.realpath(path.parent), path.name)


def is_in_hub_cache(path: Path) -> bool:
    """Whether a path, whose folders are real and no links, lies in a cache of the Hugging Face Hub."""
    is_shared_blob = os.path.exists(path.parent.parent / _SHARED_BLOBS_MARK)  # noqa: PTH110 - this one never raises
    return is_shared_blob or _HUB_CACHE.search(path.as_posix()) is not None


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
            paths = sorted(self._path.iterdir()) if self.is_folder() else []
            # A link that leads nowhere is an absent file, as it is in the middle of a switch.
            return {path.name: path.is_dir() for path in paths if path.exists()}

    def open(self) -> Storage:
        # Holding no descriptor lets a guard look at any number of shards at once.
        return LocalFile(self._path, name=self.name, hold_open=False)

    def is_among(self, files: Iterable[Storage]) -> bool:
        with self._named_errors("cannot reach it"):
            return any(isinstance(file, LocalFile) and _is_same_file(self._path, file.path) for file in files)

    def _check_place(self) -> None:
        if is_in_hub_cache(_with_real_parent(self._path)):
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
    def _write(self, last_check: Callable[[], None] | None = None) -> Iterator[IO[bytes]]:
        path = self._path
        temporary = path.with_name(temporary_name(path.name))
        try:
            with self._named_errors():
                path.parent.mkdir(parents=True, exist_ok=True)
                with temporary.open("xb") as file:
                    copy_access(path, temporary)
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                if last_check:
                    with locked(path.parent):
                        self._replace_if_allowed(temporary, last_check)
                else:
                    temporary.replace(path)
                sync(path.parent)
        finally:
            remove(temporary)

    def _replace_if_allowed(self, temporary: Path, check: Callable[[], None]) -> None:
        """Other programs know nothing of our lock, so only the very file that was judged is replaced."""
        judged = version_of(self._path)
        check()
        if version_of(self._path) != judged:
            raise self.error("another program is writing it. Choose another path.")
        if judged is None:
            rename_to_free_name(temporary, self._path)
        else:
            temporary.replace(self._path)

    def _copy(self, source: Self) -> None:
        with source._path.open("rb") as original, self._write() as copied:
            shutil.copyfileobj(original, copied)

    def _take(self, source: Self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        source._path.replace(self._path)

    def _remove(self) -> None:
        self._path.unlink()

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
            remove(hidden)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        # The parent's lock covers a folder that does not exist yet, and its own covers the writers of single files.
        with self._named_errors(), ExitStack() as locks:
            for folder in dict.fromkeys([self._path.parent, self._path]):
                locks.enter_context(locked(folder))
            finish_killed_switches(self._path)
            yield

    def _finish_killed_writes(self) -> None:
        if self.is_folder():
            # Taking the lock does it.
            with self._locked():
                pass

    def _commit(
        self,
        hidden: Self,
        new: Sequence[str],
        old: Sequence[str],
        entry_points: Collection[str],
        small_files: Collection[str],
    ) -> None:
        folder, staged = self._path, hidden._path
        staged.mkdir(exist_ok=True)
        old_entries = [name for name in old if name in entry_points]
        for name in new:
            sync(staged / name)
            if name in old:
                copy_access(folder / name, staged / name)
            elif old_entries:
                # A file under a new name, such as one more shard, is as private as the files that it follows.
                copy_access(folder / old_entries[0], staged / name)

        if not folder.is_dir():
            # At most a link or an empty file is there.
            folder.unlink(missing_ok=True)
            staged.rename(folder)
            sync(folder.parent)
        elif len(new) == 1 and set(old) <= set(new):
            (self / new[0])._take(hidden / new[0])
            sync(folder)
        elif not switch_by_links(folder, staged, new, old):
            inside = self / temporary_name("new")
            staged.rename(inside._path)
            try:
                switch_in_order(self, inside, new, old, entry_points, small_files)
            finally:
                if not inside._is_in_use:
                    remove(inside._path)
            sync(folder)


def _is_same_file(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second)
    except (FileNotFoundError, NotADirectoryError):
        return False
