"""Changing many files of a local folder in one step, so that a kill leaves all the old ones or all the new ones.

One rename changes one name. To change several at once, each is first made to lead through one shared link:

    model/config.json        -> .switch.1f0c.keep/current/config.json
    model/model.safetensors  -> .switch.1f0c.keep/current/model.safetensors
    model/.switch.1f0c.keep/
        old/      hard links to the files that are being replaced
        new/      hard links to the files that replace them
        current   -> old

A reader still finds the old files. A name that only the new output has is a dangling link, and so counts as absent.
One rename then points `current` at `new`. Last, each link gives way to the file that it leads to. No byte is copied,
and the reader needs to know nothing of this.
"""

import errno
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fluximport.storage.output.base import is_temporary, temporary_name
from fluximport.storage.output.disk import NO_LINKS, sync


def switch_by_links(folder: Path, staged: Path, new: Iterable[str], old: Iterable[str]) -> bool:
    """Put the `new` files of `staged` in place of the `old` files of `folder`. An error brings the old ones back.

    The result is False, and nothing has changed, if the file system cannot make the links.
    """
    switch = _Switch(folder / temporary_name("switch", "keep"))
    try:
        switch.fill("old", folder, old)
        switch.fill("new", staged, new)
        switch.point_at("old")
    except BaseException as error:
        switch.remove()
        if isinstance(error, OSError) and error.errno in (*NO_LINKS, errno.EXDEV):
            return False
        raise
    try:
        switch.change_to("new")
    except BaseException:
        # If this fails too, the switch stays, since links in the folder lead through it.
        switch.undo()
        switch.remove()
        raise
    switch.remove()
    return True


def finish_killed_switches(folder: Path) -> None:
    """Turn the links that a killed write left into the files that they lead to. The caller holds the folder's lock."""
    for path in folder.glob(".switch.*.keep"):
        if is_temporary(path.name) and not path.is_symlink():
            switch = _Switch(path)
            switch.replace_links_with_files()
            switch.remove()


class _Switch:
    """The hidden folder in the example above."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._folder = path.parent
        self._current = path / "current"

    def fill(self, side: str, source: Path, names: Iterable[str]) -> None:
        (self._path / side).mkdir(parents=True)
        for name in names:
            _give_second_name(source / name, self._path / side / name)
        _sync_parents(self._path / side, self._names())

    def point_at(self, side: str) -> None:
        link = self._spare_name()
        link.symlink_to(side, target_is_directory=True)
        link.replace(self._current)
        sync(self._path)

    def change_to(self, side: str) -> None:
        self._replace_files_with_links()
        self.point_at(side)
        self.replace_links_with_files()

    def undo(self) -> None:
        if self._current.readlink().name == "new":
            self.change_to("old")
        else:
            self.replace_links_with_files()

    def _replace_files_with_links(self) -> None:
        names = self._names()
        for name in names:
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            link = self._spare_name()
            link.symlink_to(self._link_target(name))
            link.replace(self._folder / name)
        _sync_parents(self._folder, names)

    def replace_links_with_files(self) -> None:
        names = self._names()
        for name in names:
            member = self._folder / name
            if not member.is_symlink() or member.readlink() != self._link_target(name):
                continue
            if os.path.lexists(self._current / name):
                file = self._spare_name()
                _give_second_name(self._current / name, file)
                file.replace(member)
            else:
                member.unlink()
                _remove_empty_parents(self._folder, name)
        _sync_parents(self._folder, names)

    def remove(self) -> None:
        shutil.rmtree(self._path, ignore_errors=True)

    def _names(self) -> list[str]:
        """The relative paths of the files on either side."""

        def refuse(error: OSError) -> None:
            # A name that was missed would be left as a link to nothing.
            if not isinstance(error, FileNotFoundError):
                raise error

        names: set[str] = set()
        for side in (self._path / "old", self._path / "new"):
            for parent, _, files in os.walk(side, onerror=refuse):
                names.update(Path(parent, file).relative_to(side).as_posix() for file in files)
        return sorted(names)

    def _link_target(self, name: str) -> Path:
        """A relative path, so that the folder can be moved or copied after a kill."""
        return Path(os.path.relpath(self._current / name, (self._folder / name).parent.resolve()))

    def _spare_name(self) -> Path:
        return self._path / temporary_name("link")


def _give_second_name(source: Path, name: Path) -> None:
    name.parent.mkdir(parents=True, exist_ok=True)
    if source.is_symlink():
        # A relative link would lead elsewhere from its new place.
        name.symlink_to(os.path.realpath(source))
    else:
        name.hardlink_to(source)


def _sync_parents(folder: Path, names: Iterable[str]) -> None:
    for parent in {folder, *((folder / name).parent for name in names)}:
        if parent.is_dir():
            sync(parent)


def _remove_empty_parents(folder: Path, name: str) -> None:
    with suppress(OSError):
        for parent in Path(name).parents[:-1]:
            (folder / parent).rmdir()
