"""HTTP, where a server may ignore `Range`, and where fsspec would pass on whatever came back."""

import re
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from fluximport.errors import CheckpointError
from fluximport.storage.folder import Folder
from fluximport.storage.local import LocalFile
from fluximport.storage.messages import about
from fluximport.storage.remote import RemoteFile, filesystem, retrying
from fluximport.tensors import Storage

_PATIENCE_SECONDS = 30


class _RangeIgnored(Exception):
    pass


def locate_over_http(url: str, name: str, options: dict[str, Any]) -> tuple[Storage | None, Folder]:
    system, _ = filesystem(url, name, **options)
    import aiohttp  # Optional, and `filesystem` has reported it if it is missing.

    # aiohttp's default limits the whole transfer, which a large download would pass.
    timeout = aiohttp.ClientTimeout(sock_connect=_PATIENCE_SECONDS, sock_read=_PATIENCE_SECONDS)
    system, _ = filesystem(url, name, **options | {"client_kwargs": {"timeout": timeout} | system.client_kwargs})
    path = urlsplit(url).path
    resource = _Resource(system, url, name)
    if not path.endswith("/"):
        try:
            return resource.open(), HttpFolder(system, url, path.rpartition("/")[0], name.rpartition("/")[0])
        except FileNotFoundError:
            if not resource.is_folder:
                raise
    return None, HttpFolder(system, url, path.rstrip("/"), name.rstrip("/"))


class HttpFolder(Folder):
    """HTTP has no listings, so only files with the usual names are found."""

    def __init__(self, system: Any, url: str, path: str, name: str) -> None:
        self.name = name
        self._system = system
        self._url = urlsplit(url)._replace(path=path)

    def open(self, member: str) -> Storage:
        url = self._url._replace(path=f"{self._url.path}/{quote(member)}").geturl()
        return _Resource(self._system, url, f"{self.name}/{member}").open()

    def members(self) -> list[str]:
        with suppress(FileNotFoundError):
            self.open(".metadata").close()
            return [".metadata"]
        return []


class _Resource:
    """One URL. Each answer is checked by its headers, before its body is taken."""

    def __init__(self, system: Any, url: str, name: str) -> None:
        self.is_folder = False
        self._system = system
        self._url = url
        self._name = name
        self._size: int | None = None
        self._etag: str | None = None
        self._copy: LocalFile | None = None
        self._copying = threading.Lock()

    def open(self) -> Storage:
        retrying(self._name, lambda: self._fetch(0, 1))
        return self._copy or RemoteFile(self._name, self._size or 0, self._fetch)

    def _fetch(self, start: int, stop: int) -> bytes:
        if self._copy is None:
            with suppress(_RangeIgnored):
                options = self._options(lambda response: self._check_range(response, start))
                data: bytes = self._system.cat_file(self._url, start=start, end=stop, **options)
                return data
        copy = self._download()
        return copy.read(start, max(0, min(stop, copy.size) - start))

    def _options(self, examine: Callable[[Any], None]) -> dict[str, Any]:
        async def check(response: Any) -> None:
            try:
                self._check_status(response)
                examine(response)
            except BaseException:
                response.close()
                raise

        headers = self._system.kwargs.get("headers", {}) | {"Accept-Encoding": "identity"}
        return {"headers": headers, "raise_for_status": check}

    def _check_status(self, response: Any) -> None:
        status = response.status
        # Servers redirect a folder's name to the same with a slash.
        self.is_folder = response.url.path == f"{unquote(urlsplit(self._url).path)}/"
        if status in (404, 410) or self.is_folder:
            raise FileNotFoundError
        answer = f"the server answered {status} {response.reason}"
        if status in (408, 429) or status >= 500:
            raise ConnectionError(answer)
        if status >= 300 and status != 416:
            raise CheckpointError(about(self._name, answer))

    def _check_range(self, response: Any, start: int) -> None:
        found = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
        # This also covers an empty file, of which no range can be given.
        if response.status != 206 or not found or response.headers.get("Content-Encoding", "identity") != "identity":
            raise _RangeIgnored
        if int(found[1]) != start:
            raise ConnectionError(f"asked for the bytes from {start} and got those from {found[1]}")
        self._check_version(int(found[2]), response.headers.get("ETag"))

    def _check_version(self, size: int, etag: str | None) -> None:
        if self._size is None:
            self._size, self._etag = size, etag
        if size != self._size or (etag and self._etag and etag != self._etag):
            cause = f"the file changed after it was opened: it had {self._size} bytes, and has {size}"
            raise CheckpointError(about(self._name, cause))

    def _download(self) -> LocalFile:
        """Fetch the whole file once, into a temporary one that goes when it is closed."""
        etags: list[str | None] = []
        options = self._options(lambda response: etags.append(response.headers.get("ETag")))
        with self._copying:
            if self._copy is None:
                with tempfile.TemporaryDirectory(prefix="fluximport-", ignore_cleanup_errors=True) as folder:
                    path = Path(folder, "download")
                    self._system.get_file(self._url, str(path), **options)
                    copy = LocalFile(path, name=self._name)
                self._check_version(copy.size, etags[-1])
                self._copy = copy
            return self._copy
