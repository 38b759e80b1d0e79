"""HTTP, where a server may ignore `Range`, and where fsspec would pass on whatever came back."""

import re
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from fsspec.asyn import sync

from fluximport.storage.folder import Folder
from fluximport.storage.local import LocalFile
from fluximport.storage.messages import changed_error
from fluximport.storage.remote import RemoteFile, Write, filesystem, forbidden_as_absent
from fluximport.storage.retries import BadAnswer, with_retries
from fluximport.tensors import Storage

_PATIENCE_SECONDS = 30
# The request that finds a file's size also brings as much as tells its format.
_HEAD_BYTES = 512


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

    readers = RemoteFile.readers

    def __init__(self, system: Any, url: str, path: str, name: str) -> None:
        self.name = name
        self._system = system
        self._url = urlsplit(url)._replace(path=path)
        self._opened: list[_Resource] = []

    def open(self, member: str) -> Storage:
        resource = self._resource(member)
        with forbidden_as_absent():
            file = resource.open()
        self._opened.append(resource)
        return file

    def holds(self, member: str) -> bool:
        try:
            with forbidden_as_absent():
                self._resource(member).probe()
        except FileNotFoundError:
            return False
        return True

    def _resource(self, member: str) -> "_Resource":
        url = self._url._replace(path=f"{self._url.path}/{quote(member)}").geturl()
        return _Resource(self._system, url, f"{self.name}/{member}")

    def check_unchanged(self) -> None:
        self.map(_Resource.check_copy, self._opened)

    def members(self) -> list[str]:
        with suppress(FileNotFoundError):
            self.open(".metadata").close()
            return [".metadata"]
        return []

    def visible_members(self) -> list[str]:
        return []


class _Resource:
    """One URL. Each answer is checked by its headers, before its body is taken."""

    def __init__(self, system: Any, url: str, name: str) -> None:
        self.is_folder = False
        self._system = system
        self._url = url
        self._name = name
        self._size: int | None = None
        self._validators: dict[str, str] | None = None
        self._copy: LocalFile | None = None
        self._copying = threading.Lock()

    def open(self) -> Storage:
        def fetch_head() -> bytes:
            pieces: list[bytes] = []
            self._fetch(0, _HEAD_BYTES, pieces.append)
            return b"".join(pieces)

        head = with_retries(self._name, fetch_head)
        return self._copy or RemoteFile(self._name, self._size or 0, self._fetch, head)

    def probe(self) -> None:
        """Ask for one byte, which raises if the file is absent or has changed. It never downloads the file."""
        with_retries(self._name, lambda: self._fetch_range(0, 1, lambda piece: None))

    def check_copy(self) -> None:
        """Raise if the file was downloaded whole, and the server now has another."""
        if self._copy is not None:
            self.probe()

    def _fetch(self, start: int, stop: int, write: Write) -> None:
        if self._copy is not None or not self._fetch_range(start, stop, write):
            copy = self._download()
            write(copy.read(start, max(0, min(stop, copy.size) - start)))

    def _fetch_range(self, start: int, stop: int, write: Write) -> bool:
        """False if the server does not serve ranges."""
        options = self._system.kwargs | self._options(lambda response: self._check_range(response, start, stop))
        options["headers"] |= {"Range": f"bytes={start}-{stop - 1}"}

        async def fetch() -> None:
            session = await self._system.set_session()
            async with session.get(self._system.encode_url(self._url), **options) as response:
                async for piece, _ in response.content.iter_chunks():
                    write(piece)

        with suppress(_RangeIgnored):
            sync(self._system.loop, fetch)
            return True
        return False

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
        if status >= 300 and status != 416:
            raise BadAnswer(status, response.reason, response.headers)
        if status != 416:
            self._check_version(response.headers)

    def _check_range(self, response: Any, start: int, stop: int) -> None:
        found = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", response.headers.get("Content-Range", ""))
        # This also covers an empty file, of which no range can be given.
        if response.status != 206 or not found or response.headers.get("Content-Encoding", "identity") != "identity":
            raise _RangeIgnored
        if int(found[1]) != start or int(found[2]) >= stop:
            raise ConnectionError(f"asked for the bytes {start}-{stop - 1} and got {found[1]}-{found[2]}")
        self._check_size(int(found[3]))

    def _check_version(self, headers: Any) -> None:
        """Compare the best validator that both answers have. Mirrors of one file may differ in its date."""
        validators = {name: headers[name].removeprefix("W/") for name in ("ETag", "Last-Modified") if name in headers}
        first = self._validators = self._validators or validators
        shared = next((name for name in validators if name in first), None)
        if shared is not None and validators[shared] != first[shared]:
            raise changed_error(self._name)

    def _check_size(self, size: int) -> None:
        if self._size is None:
            self._size = size
        if size != self._size:
            raise changed_error(self._name)

    def _download(self) -> LocalFile:
        """Fetch the whole file once, into a temporary one that goes when it is closed."""
        options = self._options(lambda response: None)
        with self._copying:
            if self._copy is None:
                with tempfile.TemporaryDirectory(prefix="fluximport-", ignore_cleanup_errors=True) as folder:
                    path = Path(folder, "download")
                    self._system.get_file(self._url, str(path), **options)
                    copy = LocalFile(path, name=self._name)
                self._check_size(copy.size)
                self._copy = copy
            return self._copy
