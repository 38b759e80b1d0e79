"""Repositories on the Hugging Face Hub, through `huggingface_hub` and its cache."""

import errno
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from fluximport.errors import CheckpointError
from fluximport.storage.folder import Folder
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
    path = (parts["path"] or "").strip("/")
    if path:
        directory, _, name = path.rpartition("/")
        parent = HubFolder(parts, directory)
        try:
            return parent.open(name), parent
        except FileNotFoundError:
            if re.search(r"\.[a-z]+$", name):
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
        address: dict[str, Any] = {
            "repo_id": self._repo,
            "filename": self._prefix + member,
            "repo_type": self._kind,
        }
        with _hub_errors(name):
            url = hub.hf_hub_url(**address, revision=self._revision)

        def download() -> Path:
            with _hub_errors(name):
                return Path(hub.hf_hub_download(**address, revision=self._revision))

        # Offline, or on any other failure, the download finds the cached file or says what is wrong.
        with suppress(Exception):
            found = hub.get_hf_file_metadata(url)
            is_cached = hub.try_to_load_from_cache(**address, revision=found.commit_hash) is not None
            if found.commit_hash and found.size and found.size > _SMALL_FILE_BYTES and not is_cached:
                return _HubFile(name, url, found.size, found.commit_hash, download)
        return LocalFile(download(), name=name, hold_open=False)

    def members(self) -> list[str]:
        with _hub_errors(self.name):
            try:
                paths = hub.list_repo_files(self._repo, repo_type=self._kind, revision=self._revision)
            except Exception:
                if not (paths := self._cached_paths()):
                    raise
        inside = [path.removeprefix(self._prefix) for path in paths if path.startswith(self._prefix)]
        return [name for name in inside if "/" not in name]

    def _cached_paths(self) -> list[str]:
        try:
            snapshot = hub.snapshot_download(
                self._repo, repo_type=self._kind, revision=self._revision, local_files_only=True
            )
        except errors.LocalEntryNotFoundError:
            return []
        return [path.relative_to(snapshot).as_posix() for path in Path(snapshot).rglob("*") if path.is_file()]


class _HubFile(Storage):
    """A file that is not in the cache. Its header is read by range; reading a tensor downloads all of it."""

    def __init__(self, name: str, url: str, size: int, commit: str, download: Callable[[], Path]) -> None:
        self.name = name
        self.size = size
        self._url, self._commit, self._download = url, commit, download
        self._copy: LocalFile | None = None
        self._requests_left = _MOST_HEADER_REQUESTS
        self._closed = False

    def resolve(self) -> Storage:
        if self._closed:
            raise closed_error(self.name)
        if self._copy is None:
            path = self._download()
            if self._commit not in path.parts:
                raise CheckpointError(about(self.name, "the repository changed after it was opened"))
            self._copy = LocalFile(path, name=self.name, hold_open=False)
        return self._copy

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        if (data := self._fetch(offset, sum(map(len, buffers)))) is None:
            self.resolve().read_into(offset, buffers)
        else:
            MemoryStorage(self.name, data).read_into(0, buffers)

    def _fetch(self, offset: int, length: int) -> bytes | None:
        """None where the download, which has its own retries, should serve instead."""
        self._requests_left -= 1
        if self._copy is not None or self._closed or self._requests_left < 0:
            return None
        if not length:
            return b""
        last = offset + length - 1
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{last}", "Accept-Encoding": "identity"}
        options: dict[str, Any] = {
            "headers": headers,
            "follow_redirects": True,
            "timeout": hub.constants.HF_HUB_DOWNLOAD_TIMEOUT,
        }
        with suppress(Exception), hub.get_session().stream("GET", self._url, **options) as response:
            if response.headers.get("Content-Range") == f"bytes {offset}-{last}/{self.size}":
                data: bytes = response.read()
                return data if response.status_code == 206 and len(data) == length else None
        return None

    def close(self) -> None:
        self._closed = True
        if self._copy is not None:
            self._copy.close()


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    missing = (errors.EntryNotFoundError, errors.RepositoryNotFoundError, errors.RevisionNotFoundError)
    try:
        yield
    except Exception as error:
        if isinstance(error, missing) and not isinstance(error, errors.GatedRepoError):
            cause = "Not found on the Hub or in its cache (a private repository needs `hf auth login`)"
            raise FileNotFoundError(errno.ENOENT, cause, name) from error
        raise CheckpointError(about(name, " ".join(str(error).split()))) from error
