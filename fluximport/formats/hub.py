"""Repositories on the Hugging Face Hub, through `huggingface_hub` and its cache."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import huggingface_hub as hub
from huggingface_hub import errors

from fluximport.errors import CheckpointError
from fluximport.formats.folder import Folder
from fluximport.formats.local import LocalFile
from fluximport.formats.reading import about
from fluximport.tensors import Storage

_URL = re.compile(
    r"hf://(?:(?P<kind>dataset|space|model)s/)?(?P<repo>[^/@]+(?:/[^/@]+)?)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)


def locate_on_hub(url: str) -> tuple[Storage | None, Folder]:
    if (parts := _URL.fullmatch(url)) is None:
        raise CheckpointError(about(url, "a Hub address has the form hf://org/repo[@revision][/file]"))
    path = (parts["path"] or "").strip("/")
    if path:
        directory, _, name = path.rpartition("/")
        parent = HubFolder(parts, directory)
        try:
            return parent.open(name), parent
        except FileNotFoundError:
            if "." in name and not HubFolder(parts, path).members():
                raise
    return None, HubFolder(parts, path)


class HubFolder(Folder):
    def __init__(self, parts: re.Match[str], directory: str) -> None:
        self._repo, self._kind = parts["repo"], parts["kind"]
        self._revision = unquote(parts["revision"]) if parts["revision"] else None
        self._prefix = f"{directory}/" if directory else ""
        repository = parts.string[: parts.end("revision" if parts["revision"] else "repo")]
        self.name = f"{repository}/{directory}".rstrip("/")

    def open(self, member: str) -> Storage:
        name = f"{self.name}/{member}"
        with _hub_errors(name):
            path = hub.hf_hub_download(
                self._repo, self._prefix + member, repo_type=self._kind, revision=self._revision
            )
        return LocalFile(Path(path), name=name, hold_open=False)

    def members(self) -> list[str]:
        with _hub_errors(self.name):
            paths = hub.list_repo_files(self._repo, repo_type=self._kind, revision=self._revision)
        inside = [path.removeprefix(self._prefix) for path in paths if path.startswith(self._prefix)]
        return [name for name in inside if "/" not in name]


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except errors.EntryNotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, "No such file on the Hub or in its cache", name) from error
    except Exception as error:
        raise CheckpointError(about(name, " ".join(str(error).split()))) from error
