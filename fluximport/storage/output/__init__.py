"""The gate that every output passes.

An output is resolved once, judged at that place, and written exactly there. A write replaces only an earlier output
of the same kind, touches no other file, and never destroys a file that the caller has protected. The place is judged
before the write and again before the rename, and a write that cannot judge it is refused.
"""

import os

from fluximport.errors import CheckpointError
from fluximport.storage.messages import about
from fluximport.storage.output.base import FolderChange, Output, OutputKind, Staging
from fluximport.storage.output.local import local_output
from fluximport.storage.sources import StorageOptions, source_name

__all__ = ["FolderChange", "Output", "OutputKind", "Staging", "StorageOptions", "resolve_output"]


def resolve_output(path: str | os.PathLike[str], storage_options: StorageOptions = None) -> Output:
    """The place that a local path or an fsspec URL names. An `Output` is returned as it is."""
    if isinstance(path, Output):
        return path
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"the path to write must be text or a Path, and this path is a {type(path).__name__}")
    text, name = os.fsdecode(path), source_name(path)
    if not text.removeprefix("file://") or "\0" in text:
        raise CheckpointError(about(repr(name), "this is not a path"))
    if "://" not in text or text.startswith("file://"):
        return local_output(text.removeprefix("file://"), name)
    # This imports fsspec, which a local file should not wait for.
    from fluximport.storage.output.remote import remote_output

    return remote_output(text, name, dict(storage_options or {}))
