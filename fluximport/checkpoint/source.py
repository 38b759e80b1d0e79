"""A source's files and contents, before any choice among its tensors.

What serves only folders, parts or mappings is imported where it is needed, so that a plain file does not wait for it.
"""

import os
import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fluximport.checkpoint import names, weights
from fluximport.checkpoint.names import Axes, NamedTensor
from fluximport.errors import CheckpointError
from fluximport.formats.detect import read_file
from fluximport.formats.reading import FileContents, Reading, Refusal, errors_about
from fluximport.storage.folder import Folder, Unavailable
from fluximport.storage.sources import StorageOptions, locate, source_name
from fluximport.tensors import Storage

Source = str | os.PathLike[str] | Mapping[Any, Any]

_FSDP_RANK = re.compile(r"model_world_size_(?!1_)\d+_rank_\d+\.pt")


@dataclass
class Opened:
    """A source whose headers have been read: its files, and the tree of lazy tensors that each holds."""

    name: str
    parts: list[FileContents]
    """The contents of each tensor-parallel part. Any other source is one part."""
    reading: Reading
    folder: Folder | None = None
    files: list[Storage] = field(default_factory=list)
    """The file, or the index of shards, that each part was read from."""
    is_folder: bool = False
    axes: Axes | None = None
    address: tuple[str | os.PathLike[str], StorageOptions] | None = field(default=None, repr=False)

    @property
    def contents(self) -> FileContents:
        return self.parts[0]

    @property
    def file(self) -> Storage | None:
        return self.files[0] if self.files else None

    @cached_property
    def config(self) -> dict[str, Any]:
        """The `config.json` beside the weights; empty where there is none."""
        from fluximport.checkpoint.settings import read_settings

        with errors_about(self.name):
            return read_settings(self.folder, "config.json") or {}

    def choose(self, key: str | None, raw: bool) -> tuple[weights.Path, list[NamedTensor], dict[Any, Any]]:
        """The path of the dict of weights, its tensors, and the rest of the file."""
        chosen = [_choose(contents, key, raw) for contents in self.parts]
        path, entries, extras = chosen[0]
        if self.axes is not None:
            from fluximport.checkpoint.parts import joined

            of_parts = [entries for _, entries, _ in chosen]
            entries = joined(of_parts, [file.name for file in self.files], self.axes, self.reading.rank_shards)
        return path, entries, extras


def open_files(
    source: Source,
    *,
    verify: bool | None = None,
    storage_options: StorageOptions = None,
    axes: Axes | None = None,
    preferred: tuple[str, ...] = (),
) -> Opened:
    """Open a source that is not a checkpoint yet. In a folder, the `preferred` files come before the usual ones."""
    reading = Reading(verify=verify)
    if isinstance(source, Mapping):
        from fluximport.formats import live

        with errors_about(live.SOURCE):
            if axes is not None:
                raise Refusal("parts= joins files, so give their folder or one of them")
            return Opened(live.SOURCE, [FileContents(live.live_tree(source))], reading)
    if not isinstance(source, str | os.PathLike):
        hint = " Pass its state_dict()." if hasattr(source, "state_dict") else ""
        raise CheckpointError(
            f"a checkpoint is a path, a URL or a mapping of arrays, not a {type(source).__name__}.{hint}"
        )
    with ExitStack() as on_failure:
        on_failure.callback(reading.close)
        opened = Opened(source_name(source), [], reading, address=(source, storage_options))
        if axes is None:
            _read_whole(opened, *locate(source, storage_options), preferred)
        else:
            from fluximport.checkpoint.parts import open_parts

            _read_parts(opened, *open_parts(source, storage_options, reading), axes)
        on_failure.pop_all()
    return opened


def open_member(folder: Folder, member: str) -> Opened:
    """Open one file of a folder by itself."""
    opened = Opened(f"{folder.name}/{member}", [], Reading())
    with ExitStack() as on_failure:
        on_failure.callback(opened.reading.close)
        _read_whole(opened, folder.open(member), folder, ())
        on_failure.pop_all()
    return opened


def member_name(file: Storage) -> str:
    """A file's name within its folder."""
    return re.split(r"[/\\]", file.name)[-1]


def _read_whole(opened: Opened, file: Storage | None, folder: Folder, preferred: tuple[str, ...]) -> None:
    """Read a file, or else the one that stands for the folder, along with any others that it leads to."""
    reading = opened.reading
    opened.is_folder = file is None
    if (file := file or _first_of(folder, preferred)) is None:
        from fluximport.formats.folders import locate_weights

        with errors_about(folder.name):
            file, folder = locate_weights(folder)
    member = member_name(file)
    if _FSDP_RANK.fullmatch(member):
        from fluximport.checkpoint.parts import open_numbered

        file.close()
        with errors_about(opened.name):
            _read_parts(opened, open_numbered(folder, member, reading), folder, {})
        return
    opened.folder, opened.files = folder, [reading.adopt(file)]
    contents = _read_contents(file, reading, folder)
    with errors_about(file.name):
        if "DCP_SHARDING_INFO" in contents.metadata and member.startswith("shard-"):
            from fluximport.formats.rank_files import with_other_ranks

            contents = with_other_ranks(contents, member, folder, reading)
        elif opened.is_folder and "-of-" in member:
            from fluximport.formats.shards import read_without_index

            contents = read_without_index(member, folder, reading, read_file) or contents
        elif "DCP_SHARDING_INFO" in contents.metadata:
            from fluximport.formats.rank_files import refuse_slices

            refuse_slices(contents)
    opened.parts = [contents]


def _read_parts(opened: Opened, files: list[Storage], folder: Folder, axes: Axes) -> None:
    from fluximport.checkpoint.parts import check_count

    opened.folder, opened.files, opened.axes = folder, files, axes
    for file in files:
        opened.parts.append(_read_contents(file, opened.reading, folder))
        with errors_about(file.name):
            check_count(opened.parts[-1].tree, len(files))
    folder.check_unchanged()


def _read_contents(file: Storage, reading: Reading, folder: Folder) -> FileContents:
    contents = read_file(file, reading, folder)
    if isinstance(contents.tree, dict) and "ds_version" in contents.tree:
        from fluximport.checkpoint.deepspeed import mark_placeholders

        with errors_about(file.name):
            mark_placeholders(contents.tree, file.name)
    return contents


def _first_of(folder: Folder, preferred: tuple[str, ...]) -> Storage | None:
    for member in preferred:
        with suppress(FileNotFoundError, Unavailable):
            return folder.open(member)
    return None


def _choose(
    contents: FileContents, key: str | None, raw: bool
) -> tuple[weights.Path, list[NamedTensor], dict[Any, Any]]:
    tree = contents.tree
    if key:
        path = weights.follow_key(tree, key)
    elif raw or key == "":
        path = ()
    else:
        path = weights.find_weights(tree)
    entries, extras = names.split(tree, path, raw=raw)
    return path, names.with_ties(entries, contents.metadata), contents.metadata | extras
