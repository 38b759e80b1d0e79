"""From a path or a URL to an open file and the folder that it lies in."""

import errno
import os
import re
from pathlib import Path

from fluximport.storage.folder import Folder, open_weights
from fluximport.storage.local import LocalFile, LocalFolder
from fluximport.storage.reading import blame
from fluximport.tensors import Storage


def open_source(source: str | os.PathLike[str]) -> tuple[Storage, Folder]:
    """The file that `source` names, or the one that stands for it if it is a folder."""
    file, folder = _locate(os.fspath(source))
    with blame(folder.name):
        return file or open_weights(folder), folder


def source_name(source: str | os.PathLike[str]) -> str:
    """A name for messages, without the password or the signature that a URL may carry."""
    text = os.fspath(source)
    return re.sub(r"(?<=://)[^/@]*:[^/@]*@|\?.*", "", text) if _is_url(text) else text


def _is_url(source: str) -> bool:
    return re.match(r"(\w+::)*[A-Za-z][\w+.-]+://", source) is not None


def _locate(source: str) -> tuple[Storage | None, Folder]:
    # These import their clients, which a local file should not wait for.
    if source.startswith("hf://"):
        from fluximport.storage.hub import locate_on_hub

        return locate_on_hub(source)
    if source.startswith(("http://", "https://")):
        from fluximport.storage.http import locate_over_http

        return locate_over_http(source, source_name(source))
    if _is_url(source) and not source.startswith("file://"):
        from fluximport.storage.remote import locate_remote

        return locate_remote(source, source_name(source))
    if not source:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), source)
    path = Path(os.path.expanduser(source.removeprefix("file://")))  # noqa: PTH111 - this one never raises
    if os.path.isdir(path):  # noqa: PTH112 - nor does this
        return None, LocalFolder(path)
    if re.fullmatch(r"[\w-]+/[\w.-]+", source) and not path.parent.exists():
        raise FileNotFoundError(errno.ENOENT, "No such file. A model on the Hub is written hf://org/repo", source)
    return LocalFile(path), LocalFolder(path.parent)
