"""One commit of a Hub repository, from the Hub or from the cache of `huggingface_hub`."""

import errno
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from fluximport.errors import CheckpointError
from fluximport.storage.folder import PresumedAbsent, Unavailable
from fluximport.storage.messages import about
from fluximport.storage.retries import status_of, with_retries

Result = TypeVar("Result")

_COMMIT_HEADER = "X-Repo-Commit"


class HubCommit:
    """The commit that a revision stood for at the first answer, from the Hub or from the cache.

    Look-ups use the revision's name and check the commit of each answer, until the name has moved.
    """

    def __init__(self, name: str, repository: str, kind: str, revision: str) -> None:
        self.name = name
        self._address: dict[str, Any] = {"repo_id": repository, "repo_type": kind}
        self._revision = revision
        self._commit = self._revision if re.fullmatch(r"[0-9a-f]{40}", self._revision) else None
        self._pinning = threading.Lock()
        self._outage: CheckpointError | None = None
        self._has_used_cache_instead = False

    def look_up(self, path: str) -> Path | int:
        """The file if it is cached, or else its size."""

        def look_up() -> Path | int:
            if self._commit and (cached := self._cached(path)):
                return cached
            try:
                return self._size(path)
            except errors.RemoteEntryNotFoundError:
                # This records the absence in the cache.
                with suppress(Exception):
                    self._download_once(path, self._revision)
                raise
            except Exception as error:
                if not isinstance(error, errors.RevisionNotFoundError) and (cached := self._cached(path)):
                    self._has_used_cache_instead = True
                    return cached
                raise

        found = self._ask(f"{self.name}/{path}", look_up, lambda: self._cached(path))
        if isinstance(found, int) and self._commit and isinstance(self._find_in_cache(path, self._commit), str):
            return self.download(path)
        return found

    def holds(self, path: str) -> bool:
        """Whether the commit has a file. Once the cache stands in for the Hub, it is asked alone."""
        if self._outage is not None or self._has_used_cache_instead:
            return isinstance(self._find_in_cache(path, self._commit or self._revision), str)
        try:
            self.look_up(path)
        except FileNotFoundError:
            return False
        return True

    def paths(self) -> list[str]:
        def cached() -> list[str] | None:
            if (snapshot := self._snapshot(self._commit or self._revision)) is None:
                return None
            return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()] or None

        def listed() -> list[str]:
            try:
                return hub.list_repo_files(**self._address, revision=self._commit or self._revision)
            except Exception:
                if paths := cached():
                    return paths
                raise

        return self._ask(self.name, listed, cached)

    def download(self, path: str) -> Path:
        def download() -> Path:
            try:
                file = self._download_once(path, self._commit or self._revision)
            except Exception as error:
                # A mirror may serve branches only.
                if status_of(error) != 404 or not self._is_current(path):
                    raise
                file = self._download_once(path, self._revision)
            if self._commit and self._commit not in file.parts:
                raise FileNotFoundError
            # Only a download by name records the name in the cache, for use offline. It finds the file there.
            if self._recorded_commit() != self._commit and self._is_current(path):
                with suppress(Exception):
                    self._download_once(path, self._revision)
            return file

        return self._ask(f"{self.name}/{path}", download)

    def _is_current(self, path: str) -> bool:
        """Whether the revision is a name that still stands for the commit."""
        with suppress(Exception):
            if self._revision != self._commit:
                self._size(path)
            return self._revision != self._commit
        return False

    def fetch(self, path: str, start: int, stop: int, size: int) -> bytes | None:
        """Some bytes of a file. None where the download, which has its own retries, should serve instead."""

        def attempt() -> bytes | None:
            try:
                return self._fetch_once(path, start, stop, size)
            except Exception as error:
                # A download would meet the same limit on requests, so this one is waited out.
                if status_of(error) == 429:
                    raise
                return None

        return with_retries(f"{self.name}/{path}", attempt)

    def _fetch_once(self, path: str, start: int, stop: int, size: int) -> bytes | None:
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        options: dict[str, Any] = {
            "headers": headers,
            "follow_redirects": True,
            "timeout": hub.constants.HF_HUB_DOWNLOAD_TIMEOUT,
        }
        revision = self._revision
        with hub.get_session().stream("GET", self._url(path, revision), **options) as response:
            commits = [each.headers.get(_COMMIT_HEADER) for each in (*response.history, response)]
            if self._has_moved(revision, next(filter(None, commits), None)):
                return self._fetch_once(path, start, stop, size)
            hf_raise_for_status(response)
            if response.headers.get("Content-Range") != f"bytes {start}-{stop - 1}/{size}":
                return None
            data: bytes = response.read()
            return data if response.status_code == 206 and len(data) == stop - start else None

    def _url(self, path: str, revision: str) -> str:
        return hub.hf_hub_url(**self._address, filename=path, revision=revision)

    def _download_once(self, path: str, revision: str) -> Path:
        return Path(hub.hf_hub_download(**self._address, filename=path, revision=revision))

    def _size(self, path: str) -> int:
        revision = self._revision
        try:
            found = hub.get_hf_file_metadata(self._url(path, revision))
        except errors.RemoteEntryNotFoundError as error:
            if self._has_moved(revision, error.response.headers.get(_COMMIT_HEADER)):
                return self._size(path)
            raise
        return self._size(path) if self._has_moved(revision, found.commit_hash) else found.size or 0

    def _has_moved(self, revision: str, commit: str | None) -> bool:
        """Take the first commit that is named. Say whether an answer for `revision` came from another."""
        with self._pinning:
            self._commit = self._commit or commit
            if self._commit is None or commit in (None, self._commit) or revision == self._commit:
                return False
            self._revision = self._commit
            return True

    def _snapshot(self, revision: str) -> Path | None:
        """The cache's folder for a revision, however few files it has. It is named after the commit."""
        try:
            folder = hub.snapshot_download(**self._address, revision=revision, local_files_only=True, allow_patterns=[])
        except errors.LocalEntryNotFoundError:
            return None
        return Path(str(folder))

    def _recorded_commit(self) -> str | None:
        """What the revision stood for when the cache last heard of it."""
        snapshot = self._snapshot(self._revision)
        return None if snapshot is None else snapshot.name

    def _find_in_cache(self, path: str, revision: str) -> object:
        """The file's path as text; None if the cache has not heard of it; anything else if it is known to be absent."""
        return hub.try_to_load_from_cache(**self._address, filename=path, revision=revision)

    def _cached(self, path: str) -> Path | None:
        """The file in the cache, if it is there. Raises if the cache records that the commit has no such file."""
        commit = self._commit or self._recorded_commit()
        if not commit or (found := self._find_in_cache(path, commit)) is None:
            return None
        self._has_moved(self._revision, commit)
        if not isinstance(found, str):
            raise errors.EntryNotFoundError(path)
        return Path(found)

    def _ask(
        self, name: str, request: Callable[[], Result], cached: Callable[[], Result | None] | None = None
    ) -> Result:
        """Retry a request, and word its failure. Once the Hub has failed for good, only `cached` is asked."""

        def attempt() -> Result:
            with _hub_errors(name):
                if self._outage is None or cached is None:
                    return request()
                if (found := cached()) is not None:
                    return found
            raise Unavailable(about(name, f"it is not in the cache, and the Hub failed before ({self._outage})"))

        try:
            return with_retries(name, attempt)
        except PresumedAbsent:
            raise
        except FileNotFoundError:
            cause = "Not found on the Hub or in its cache (a private repository needs `hf auth login`)"
            raise FileNotFoundError(errno.ENOENT, cause, name) from None
        except CheckpointError as error:
            self._outage = self._outage or error
            raise Unavailable(*error.args) from error.__cause__


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    """Turn the client's errors into those that `with_retries` takes as final. The rest pass, and are tried again."""
    try:
        yield
    except Exception as error:
        if hub.constants.HF_HUB_OFFLINE and type(error) is not errors.EntryNotFoundError:
            raise PresumedAbsent(about(name, "it is not in the Hub's cache, and HF_HUB_OFFLINE is set")) from error
        if status_of(error) == 404:
            raise FileNotFoundError from error
        if isinstance(error, errors.GatedRepoError | errors.HFValidationError):
            raise CheckpointError(about(name, " ".join(str(error).split()))) from error
        if isinstance(error, errors.LocalEntryNotFoundError):
            # The client calls every failure "not found", once its own retries are spent.
            raise CheckpointError(about(name, f"the Hub failed ({error.__cause__})")) from error
        if isinstance(error, errors.EntryNotFoundError | errors.RepositoryNotFoundError):
            raise FileNotFoundError from error
        raise
