"""A source's files and contents, before any choice among its tensors."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fluximport.checkpoint import names, weights
from fluximport.checkpoint.deepspeed import mark_placeholders
from fluximport.checkpoint.names import Entry
from fluximport.checkpoint.parts import Axes, check_count, joined, open_parts
from fluximport.checkpoint.settings import read_settings
from fluximport.errors import CheckpointError
from fluximport.formats import live
from fluximport.formats.detect import read_file
from fluximport.formats.folders import locate_weights
from fluximport.formats.reading import Contents, Reading, Refusal, errors_about
from fluximport.storage.folder import Folder, Unavailable
from fluximport.storage.sources import StorageOptions, locate, source_name
from fluximport.tensors import Storage

Source = str | os.PathLike[str] | Mapping[Any, Any]


@dataclass
class Opened:
    name: str
    parts: list[Contents]
    """The contents of each tensor-parallel part. Any other source is one part."""
    reading: Reading
    folder: Folder | None = None
    files: list[Storage] = field(default_factory=list)
    """The file, or the index of shards, that each part was read from."""
    is_folder: bool = False
    axes: Axes | None = None
    address: tuple[str | os.PathLike[str], StorageOptions] | None = field(default=None, repr=False)

    @property
    def contents(self) -> Contents:
        return self.parts[0]

    @property
    def file(self) -> Storage | None:
        return self.files[0] if self.files else None

    @cached_property
    def config(self) -> dict[str, Any]:
        """The `config.json` beside the weights; empty where there is none."""
        with errors_about(self.name):
            return read_settings(self.folder, "config.json") or {}

    def choose(self, key: str | None, raw: bool) -> tuple[weights.Path, list[Entry], dict[Any, Any]]:
        """The path of the dict of weights, its tensors, and the rest of the file."""
        chosen = [_choose(contents, key, raw) for contents in self.parts]
        path, entries, extras = chosen[0]
        if self.axes is not None:
            entries = joined([entries for _, entries, _ in chosen], [file.name for file in self.files], self.axes)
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
        with errors_about(live.SOURCE):
            if axes is not None:
                raise Refusal("parts= joins files, so give their folder or one of them")
            return Opened(live.SOURCE, [Contents(live.live_tree(source))], reading)
    if not isinstance(source, str | os.PathLike):
        hint = " Pass its state_dict()." if hasattr(source, "state_dict") else ""
        raise CheckpointError(
            f"a checkpoint is a path, a URL or a mapping of arrays, not a {type(source).__name__}.{hint}"
        )
    with ExitStack() as on_failure:
        on_failure.callback(reading.close)
        if axes is None:
            file, folder = locate(source, storage_options)
            is_folder = file is None
            if (file := file or _first_of(folder, preferred)) is None:
                with errors_about(folder.name):
                    file, folder = locate_weights(folder)
            files = [reading.adopt(file)]
        else:
            (files, folder), is_folder = open_parts(source, storage_options, reading), False
        parts = [read_file(file, reading, folder) for file in files]
        for file, contents in zip(files, parts, strict=True):
            with errors_about(file.name):
                mark_placeholders(contents.tree, file.name)
                if axes is not None:
                    check_count(contents.tree, len(files))
        if axes is not None:
            folder.check_unchanged()
        on_failure.pop_all()
    return Opened(source_name(source), parts, reading, folder, files, is_folder, axes, (source, storage_options))


def _first_of(folder: Folder, preferred: tuple[str, ...]) -> Storage | None:
    for member in preferred:
        with suppress(FileNotFoundError, Unavailable):
            return folder.open(member)
    return None


def _choose(contents: Contents, key: str | None, raw: bool) -> tuple[weights.Path, list[Entry], dict[Any, Any]]:
    tree = contents.tree
    path = weights.follow_key(tree, key) if key else () if raw or key == "" else weights.find_weights(tree)
    entries, extras = names.split(tree, path, raw=raw)
    return path, names.with_ties(entries, contents.metadata), contents.metadata | extras
