"""A folder of files, wherever it is."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

from fluximport.errors import CheckpointError
from fluximport.tensors import Storage, map_on_threads

Item = TypeVar("Item")
Result = TypeVar("Result")


class Unavailable(CheckpointError):
    """A file cannot be had, and its server does not say whether it exists."""


class PresumedAbsent(Unavailable, FileNotFoundError):
    """An unavailable file that counts as missing: it is not cached in offline mode, or its server answers 403."""


class Folder(ABC):
    name: str
    readers: int = 1
    """How many of its files to open at a time."""
    reads_whole_files: bool = False
    """Whether reading any tensor of a file downloads all of the file."""

    @abstractmethod
    def open(self, member: str) -> Storage:
        """Open a file by its relative path, or raise `FileNotFoundError`."""

    @abstractmethod
    def members(self) -> list[str]:
        """The names of the files directly inside, as far as they can be listed."""

    def visible_members(self) -> list[str]:
        """The same, or none where the reader may open files and not list them."""
        return self.members()

    def subfolder(self, member: str) -> "Folder":
        """A folder directly inside, which need not exist."""
        raise FileNotFoundError(errno.ENOENT, "No such folder", f"{self.name}/{member}")

    def holds(self, member: str) -> bool:
        """Whether a file is there. A failure to find out is an error."""
        try:
            self.open(member).close()
        except FileNotFoundError:
            return False
        return True

    def check_unchanged(self) -> None:
        """Raise if a file that was opened here has been replaced, and would still read as it was.

        Files that are opened after it could belong to a later save.
        """
        return

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Do something for each of several files, side by side where each waits for a server."""
        if self.readers == 1 or len(items) < 2:
            return [function(item) for item in items]
        return map_on_threads(function, items, self.readers)
