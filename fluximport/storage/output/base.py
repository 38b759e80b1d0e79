"""What an output may replace, wherever it is."""

import copy
import os
import posixpath
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import IO, Literal, Self

from fluximport.errors import CheckpointError
from fluximport.storage.folder import Folder
from fluximport.storage.messages import about
from fluximport.tensors import Storage

State = Literal["absent", "file", "folder", "other"]

_COPY_BYTES = 16 << 20
_TEMPORARY = re.compile(r"\..*\.[0-9a-f]{12}\.(partial|old|keep)")


@dataclass(frozen=True)
class OutputKind:
    """A kind of output file, which says what a new one may replace."""

    description: str
    recognises: Callable[["Output"], bool]
    """Whether an existing file is of this kind. It may raise `CheckpointError` for a file that it cannot parse."""
    check_loss: Callable[["Output"], None] | None = None
    """Raises if a file of this kind holds something that the new one lacks. Even a forced write obeys it."""


@dataclass(frozen=True)
class FolderChange:
    """What a write does to a folder besides adding its own files. It depends on what the folder holds at the time."""

    replaces: Collection[str] = ()
    """The files of the earlier output, by relative path. Each is replaced or removed, and absent ones are ignored."""
    small_files: Mapping[str, bytes] = field(default_factory=dict)
    """Files that describe the output, such as its config. Each takes the place of any file of its name."""


class Output(os.PathLike[str], ABC):
    """A resolved place to write, from `resolve_output`. It can be passed to any writer as its path.

    Attributes:
        name: the path as it was given, for messages.
        location: the absolute path, or the URL.
        storage_options: those that open `location`.
        is_forced: whether a file may replace a file of another kind.
    """

    def __init__(self, name: str, location: str, storage_options: dict[str, object] | None = None) -> None:
        self.name, self.location, self.storage_options = name, location, storage_options
        self._protected: tuple[Storage, ...] = ()
        self.is_forced = False
        self._refusal_if_taken: str | None = None
        # For a staging folder: whether the output depends on the files in it, so that it must stay.
        self._is_in_use = False

    def __fspath__(self) -> str:
        return self.location

    def __str__(self) -> str:
        return self.name

    def __truediv__(self, member: str) -> Self:
        """A member of this folder. A member that is a link is replaced itself, and never written through."""
        if {"", ".", ".."} & set(member.split("/")) or "\0" in member or (os.sep != "/" and os.sep in member):
            raise self.error(f"the name {member!r} points outside this folder")
        child = copy.copy(self)
        child.name, child.location = (f"{text.removesuffix('/')}/{member}" for text in (self.name, self.location))
        return child

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.location)[1]

    @property
    def parent(self) -> Self:
        """The folder that this lies in."""
        parent = copy.copy(self)
        parent.name = parent.location = os.path.dirname(self.location)  # noqa: PTH120 - a Path would spoil a URL
        return parent

    @abstractmethod
    def state(self) -> State:
        """What is there now."""

    def exists(self) -> bool:
        return self.state() != "absent"

    def is_folder(self) -> bool:
        return self.state() == "folder"

    @abstractmethod
    def entries(self) -> dict[str, bool]:
        """The names directly inside, each with whether it is a folder. Empty where there is no folder."""

    def files(self) -> list[str]:
        """The names of the files directly inside."""
        return [name for name, is_folder in self.entries().items() if not is_folder]

    @abstractmethod
    def open(self) -> Storage:
        """Open the file that is there now, or raise `FileNotFoundError`."""

    def read_bytes(self, limit: int = 100_000_000) -> bytes:
        """The first `limit` bytes of the file that is there now."""
        with closing(self.open()) as file:
            return file.read(0, min(file.size, limit))

    def as_folder(self) -> Folder:
        """The folder that is there now, for reading. It is empty where there is none."""
        return _OutputFolder(self)

    @abstractmethod
    def is_among(self, files: Iterable[Storage]) -> bool:
        """Whether this is one of these open files, under any spelling, hard link or symbolic link."""

    def protecting(self, files: Iterable[Storage]) -> Self:
        """The same output, which refuses to replace or remove any of these open files, even when forced."""
        output = copy.copy(self)
        output._protected = (*self._protected, *files)
        return output

    def forced(self) -> Self:
        """The same output, whose file may also replace a file of another kind. This is what `--force` asks for."""
        output = copy.copy(self)
        output.is_forced = True
        return output

    def only_if_free(self, refusal: str) -> Self:
        """The same output, which replaces no file at all, and gives this reason."""
        output = copy.copy(self)
        output._refusal_if_taken = refusal
        return output

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(about(self.name, cause))

    def check_file(self, kind: OutputKind | None) -> None:
        """Raise unless a file of this kind may be written here. With no kind, any unprotected file may be replaced."""
        self._check_place()
        state = self.state()
        if state == "absent":
            return
        if state != "file":
            what = "a folder" if state == "folder" else "not a regular file"
            raise self.error(f"cannot write it, since it is {what}. Choose another path.")
        if self.is_among(self._protected):
            raise self.error("it is being read, and this write would not keep all that it holds. Choose another path.")
        if self._refusal_if_taken:
            raise self.error(self._refusal_if_taken)
        if kind is None or self._holds_nothing():
            return
        if self.is_of_kind(kind) and kind.check_loss:
            kind.check_loss(self)

    def is_of_kind(self, kind: OutputKind) -> bool:
        """Whether the file that is there is of this kind. Unless the output is forced, any other is refused."""
        cause = None
        try:
            if kind.recognises(self):
                return True
        except CheckpointError as error:
            # A failure to read says nothing about what the file is.
            if isinstance(error.__cause__, OSError):
                raise
            cause = error
        if self.is_forced:
            return False
        raise self.error(f"it exists, and is not {kind.description}. Remove it, or choose another path.") from cause

    @contextmanager
    def write(self, kind: OutputKind) -> Iterator[IO[bytes]]:
        """A stream for one file, which takes this place only if the block succeeds. It may be unable to seek.

        The place is judged twice: now, so that a refusal comes early, and again when the new file is about to take it.
        """
        self.check_file(kind)
        with self._write(lambda: self.check_file(kind)) as file:
            yield file

    def check_files(self, names: Iterable[str], replaces: Collection[str]) -> None:
        """Raise unless these files may be written into this folder in place of those."""
        if not self.is_folder():
            self.check_file(None)
            if self.exists() and not self._holds_nothing():
                raise self.error("it is a file, and this output is a folder. Remove it, or choose another path.")
            return
        self._check_place()
        for name in replaces:
            (self / name).check_file(None)
        for name in names:
            if name not in replaces:
                (self / name).check_file(OutputKind("part of the output that this one replaces", lambda _: False))

    @contextmanager
    def write_files(
        self, judge: Callable[[], FolderChange], *, entry_points: Collection[str] = ()
    ) -> Iterator["Staging"]:
        """A hidden folder to fill. If the block succeeds, its files all move into this folder, or none does.

        Args:
            judge: Looks at this folder, and raises or says what the write changes in it. No other file is touched,
                and a new file that would hit one is refused. It is called now, so that a refusal comes early, and
                again when the files are about to move, while other writers wait.
            entry_points: The names by which a reader finds the output, old or new, such as an index of shards.
        """
        self._finish_killed_writes()
        change = judge()
        self.check_files((), {*change.replaces, *change.small_files})
        with self._staging() as hidden:
            staging = Staging(hidden)
            yield staging
            with self._locked():
                change = judge()
                for name, data in change.small_files.items():
                    with staging.write(name) as file:
                        file.write(data)
                new, replaces = sorted(hidden.walk()), {*change.replaces, *change.small_files}
                self.check_files(new, replaces)
                old = [name for name in sorted(replaces) if (self / name).exists()]
                self._commit(hidden, new, old, entry_points, change.small_files)

    def walk(self) -> Iterator[str]:
        """The relative path of every file below."""
        for name, is_folder in self.entries().items():
            yield from (f"{name}/{inner}" for inner in (self / name).walk()) if is_folder else (name,)

    def copy_files(self, names: Iterable[str], folder: "Output") -> None:
        """Copy these members of this folder into a new folder, which is not a user's, in bounded memory."""
        for name in names:
            with closing((self / name).open()) as source, (folder / name)._write() as copied:
                for start in range(0, source.size, _COPY_BYTES):
                    copied.write(source.read(start, min(_COPY_BYTES, source.size - start)))

    @property
    @abstractmethod
    def orbax_location(self) -> str | None:
        """The location, if Orbax can work there by itself."""

    def run_folder(self) -> str:
        """The location for an Orbax `CheckpointManager`, which takes numbered folders for steps and deletes them."""
        if (location := self.orbax_location) is None:
            raise self.error("Orbax keeps a run only in a local folder, or at a gs:// URL without storage_options")
        self._check_place()
        if self.state() not in ("absent", "folder"):
            raise self.error("it is a file, and a run needs a folder. Choose another path.")
        for name, is_folder in self.entries().items():
            inside = (self / name).entries() if is_folder and name.isdecimal() else {}
            if inside and not inside.keys() & {"_CHECKPOINT_METADATA", "commit_success.txt"}:
                raise self.error(f"a run would take its folder {name} for an old step, and delete it. Choose another.")
        return location

    def _check_place(self) -> None:
        """Raise if nothing may be written here, whatever is there now."""

    def _holds_nothing(self) -> bool:
        """Whether replacing this file loses no data."""
        with closing(self.open()) as file:
            return not file.size

    def _locked(self) -> AbstractContextManager[None]:
        """Keep other writers of this folder waiting, where that is possible."""
        return nullcontext()

    def _finish_killed_writes(self) -> None:
        """Bring this folder back to plain files, if a write was killed while it moved them."""

    # The methods below check nothing. They are for this package alone, which calls them once a place is judged.

    @abstractmethod
    def _write(self, last_check: Callable[[], None] | None = None) -> AbstractContextManager[IO[bytes]]:
        """A stream for this file. `last_check` runs just before the new file takes the place."""

    @abstractmethod
    def _copy(self, source: Self) -> None:
        """Put another file's bytes here, in one step."""

    def _take(self, source: Self) -> None:
        """As `_copy`, for a source that is not needed afterwards."""
        self._copy(source)

    @abstractmethod
    def _remove(self) -> None:
        """Delete this file."""

    @abstractmethod
    def _staging(self) -> AbstractContextManager[Self]:
        """A free, hidden folder, which is removed afterwards."""

    @abstractmethod
    def _commit(
        self,
        hidden: Self,
        new: Sequence[str],
        old: Sequence[str],
        entry_points: Collection[str],
        small_files: Collection[str],
    ) -> None:
        """Put the `new` files of `hidden` in place of the `old`."""


@dataclass(frozen=True)
class Staging:
    """Where the files of `Output.write_files` wait."""

    folder: Output

    def write(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """A stream for the file with this relative path."""
        return (self.folder / name)._write()


class _OutputFolder(Folder):
    def __init__(self, output: Output) -> None:
        self.name = output.name
        self._output = output

    def open(self, member: str) -> Storage:
        return (self._output / member).open()

    def members(self) -> list[str]:
        return self._output.files()

    def subfolder(self, member: str) -> Folder:
        return _OutputFolder(self._output / member)


def temporary_name(name: str, role: Literal["partial", "keep"] = "partial") -> str:
    return f".{name[:48]}.{uuid.uuid4().hex[:12]}.{role}"


def is_temporary(name: str) -> bool:
    """Whether a write that is under way, or was killed, made this name."""
    return _TEMPORARY.fullmatch(name) is not None
