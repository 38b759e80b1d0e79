"""Repositories on the Hugging Face Hub, through `huggingface_hub` and its cache."""

import re
import threading
from collections.abc import Sequence
from urllib.parse import unquote

from fluximport.errors import CheckpointError
from fluximport.storage.folder import Folder, Unavailable
from fluximport.storage.hub_commit import HubCommit
from fluximport.storage.local import LocalFile
from fluximport.storage.messages import about, closed_error
from fluximport.tensors import MemoryStorage, Storage

_SMALL_FILE_BYTES = 8 << 20
_MOST_HEADER_REQUESTS = 64
_URL = re.compile(
    r"hf://(?:(?P<kind>dataset|space|model)s/)?(?P<repo>[^/@]+(?:/[^/@]+)?)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)


def locate_on_hub(url: str) -> tuple[Storage | None, Folder]:
    if (parts := _URL.fullmatch(url)) is None:
        raise CheckpointError(about(url, "a Hub address has the form hf://org/repo[@revision][/file]"))
    prefix = url[: parts.end("revision" if parts["revision"] else "repo")]
    commit = HubCommit(prefix, parts["repo"], parts["kind"] or "model", unquote(parts["revision"] or "main"))
    path = (parts["path"] or "").strip("/")
    if path:
        directory, _, name = path.rpartition("/")
        parent = HubFolder(commit, directory)
        try:
            return parent.open(name), parent
        except (FileNotFoundError, Unavailable):
            if re.search(r"\.[a-z]+$", name):
                raise
    return None, HubFolder(commit, path)


class HubFolder(Folder):
    readers = 8
    reads_whole_files = True

    def __init__(self, commit: HubCommit, directory: str) -> None:
        self._commit = commit
        self._prefix = f"{directory}/" if directory else ""
        self.name = f"{commit.name}/{directory}".rstrip("/")

    def open(self, member: str) -> Storage:
        name, path = f"{self.name}/{member}", self._prefix + member
        if isinstance(found := self._commit.look_up(path), int):
            if found > _SMALL_FILE_BYTES:
                return _HubFile(name, found, self._commit, path)
            found = self._commit.download(path)
        return LocalFile(found, name=name, hold_open=False)

    def holds(self, member: str) -> bool:
        return self._commit.holds(self._prefix + member)

    def members(self) -> list[str]:
        inside = [path.removeprefix(self._prefix) for path in self._commit.paths() if path.startswith(self._prefix)]
        return [name for name in inside if "/" not in name]

    def subfolder(self, member: str) -> Folder:
        return HubFolder(self._commit, self._prefix + member)


class _HubFile(Storage):
    """A file that is not in the cache. Its header is read by range; reading a tensor downloads all of it."""

    def __init__(self, name: str, size: int, commit: HubCommit, path: str) -> None:
        self.name = name
        self.size = size
        self._commit, self._path = commit, path
        self._copy: LocalFile | None = None
        self._downloading = threading.Lock()
        # Past this many requests, which take about as long as a small file each, a download is faster.
        self._requests_left = max(_MOST_HEADER_REQUESTS, size // _SMALL_FILE_BYTES)
        self._closed = False

    def resolve(self) -> Storage:
        with self._downloading:
            if self._closed:
                raise closed_error(self.name)
            if self._copy is None:
                try:
                    path = self._commit.download(self._path)
                except Unavailable:
                    raise
                except FileNotFoundError:
                    cause = "the repository changed after it was opened, and no longer has that commit"
                    raise CheckpointError(about(self.name, cause)) from None
                self._copy = LocalFile(path, name=self.name, hold_open=False)
            return self._copy

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        length, data = sum(map(len, buffers)), None
        self._requests_left -= 1
        if self._copy is None and not self._closed and self._requests_left >= 0:
            data = self._commit.fetch(self._path, offset, offset + length, self.size) if length else b""
        if data is None:
            self.resolve().read_into(offset, buffers)
        else:
            MemoryStorage(self.name, data).read_into(0, buffers)

    def close(self) -> None:
        self._closed = True
        if self._copy is not None:
            self._copy.close()
