"""A folder of files, wherever it is."""

from abc import ABC, abstractmethod

from fluximport.tensors import Storage


class Folder(ABC):
    name: str

    @abstractmethod
    def open(self, member: str) -> Storage:
        """Open a file by its relative path, or raise `FileNotFoundError`."""

    @abstractmethod
    def members(self) -> list[str]:
        """The names of the files directly inside, as far as they can be listed."""
