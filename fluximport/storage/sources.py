"""From a path or a URL to an open file and the folder that it lies in."""

import errno
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fluximport.storage.folder import Folder
from fluximport.storage.local import LocalFile, LocalFolder
from fluximport.tensors import Storage

StorageOptions = Mapping[str, Any] | None


def source_name(source: str | os.PathLike[str]) -> str:
    """A name for messages, without the password or the signature that a URL may carry."""
    text = os.fspath(source)
    return re.sub(r"(?<=://)[^/@]*:[^/@]*@|\?.*", "", text) if _is_url(text) else text


def _is_url(source: str) -> bool:
    return re.match(r"(\w+::)*[A-Za-z][\w+.-]+://", source) is not None


def locate(source: str | os.PathLike[str], storage_options: StorageOptions = None) -> tuple[Storage | None, Folder]:
    """The file that `source` names and the folder that it lies in; or, for a folder, None and that folder.

    `storage_options` go to the URL's fsspec file system. A local path and the Hub ignore them.
    """
    source, options = os.fspath(source), dict(storage_options or {})
    # These import their clients, which a local file should not wait for.
    if source.startswith("hf://"):
        from fluximport.storage.hub import locate_on_hub

        return locate_on_hub(source)
    if source.startswith(("http://", "https://")):
        from fluximport.storage.http import locate_over_http

        return locate_over_http(source, source_name(source), options)
    if _is_url(source) and not source.startswith("file://"):
        from fluximport.storage.stores import locate_in_store

        return locate_in_store(source, source_name(source), options)
    if not source:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), source)
    path = Path(os.path.expanduser(source.removeprefix("file://")))  # noqa: PTH111 - this one never raises
    if os.path.isdir(path):  # noqa: PTH112 - nor does this
        return None, LocalFolder(path)
    if re.fullmatch(r"[\w-]+/[\w.-]+", source) and not path.parent.exists():
        raise FileNotFoundError(errno.ENOENT, "No such file. A model on the Hub is written hf://org/repo", source)
    return LocalFile(path), LocalFolder(path.parent)
