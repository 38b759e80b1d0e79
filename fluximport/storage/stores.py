"""Buckets and other fsspec file systems. Each read is checked against the version that was opened."""

import errno
import posixpath
from functools import partial
from typing import Any

from fsspec.asyn import sync

from fluximport.errors import CheckpointError
from fluximport.storage.folder import Folder
from fluximport.storage.messages import about, changed_error
from fluximport.storage.remote import PIECE_BYTES, RemoteFile, Write, filesystem, forbidden_as_absent
from fluximport.storage.retries import status_of, with_retries
from fluximport.tensors import Storage

# What stores call a file's version, in lower case. Times serve only where there is none of these.
_VERSION_FIELDS = {"generation", "etag", "sha", "blob_id"}
_TIME_FIELDS = {"mtime", "modified", "modify", "lastmodified", "last_modified", "modificationtime", "created"}


def locate_in_store(url: str, name: str, options: dict[str, Any]) -> tuple[Storage | None, Folder]:
    system, path = filesystem(url, name, **options)
    if _is_s3(system) and "::" not in url:
        # botocore's default of 10 connections would hold back the readers.
        config = {"max_pool_connections": 2 * RemoteFile.readers} | system.config_kwargs
        system, _ = filesystem(url, name, **options | {"config_kwargs": config})
    # A slash says that it is a folder. Asking the store would need the permission to list it.
    if url.endswith("/") or (file := _open(system, path, name)) is None:
        return None, StoreFolder(system, path, name)
    return file, StoreFolder(system, posixpath.dirname(path), name.rpartition("/")[0])


class StoreFolder(Folder):
    readers = RemoteFile.readers

    def __init__(self, system: Any, path: str, name: str) -> None:
        self.name = name.rstrip("/")
        self._system = system
        self._path = path

    def open(self, member: str) -> Storage:
        name = f"{self.name}/{member}"
        path = posixpath.join(self._path, member)
        with forbidden_as_absent():
            file = _open(self._system, path, name, is_file_wanted=True)
        if file is None:
            raise FileNotFoundError(errno.ENOENT, "It is a folder", name)
        return file

    def members(self) -> list[str]:
        self._system.invalidate_cache(self._path)
        listed = with_retries(self.name, lambda: self._system.ls(self._path, detail=True))
        names = [posixpath.basename(entry["name"]) for entry in listed if entry["type"] != "directory"]
        # Some tools mark a folder with an empty object whose name ends in a slash.
        return [name for name in names if name]

    def visible_members(self) -> list[str]:
        try:
            with forbidden_as_absent():
                return self.members()
        except FileNotFoundError:
            return []

    def subfolder(self, member: str) -> Folder:
        return StoreFolder(self._system, posixpath.join(self._path, member), f"{self.name}/{member}")


def _is_s3(system: Any) -> bool:
    # A caching wrapper passes attributes on to the system inside it, but its class does not.
    return hasattr(type(system), "call_s3")


def _open(system: Any, path: str, name: str, *, is_file_wanted: bool = False) -> RemoteFile | None:
    """None for a folder."""
    describe = _object_info if is_file_wanted and _is_s3(system) else _current_info
    info = with_retries(name, lambda: describe(system, path))
    if info["type"] == "directory":
        return None
    if info["size"] is None:
        raise CheckpointError(about(name, "its size is unknown, so it cannot be read by range. Download it."))
    fetch = _fetch_from_s3 if _is_s3(system) and info.get("ETag") else _fetch_and_compare
    return RemoteFile(name, info["size"], partial(fetch, system, path, name, info))


def _current_info(system: Any, path: str) -> dict[str, Any]:
    # fsspec keeps listings for the life of the process, and would answer from them.
    system.invalidate_cache(path)
    system.invalidate_cache(posixpath.dirname(path))
    return dict(system.info(path))


def _object_info(system: Any, path: str) -> dict[str, Any]:
    """For an absent S3 object, `info` would spend a second request on looking for a folder."""
    bucket, key, _ = system.split_path(path)
    answer = system.call_s3("head_object", Bucket=bucket, Key=key, **system.req_kw)
    if not answer.get("ETag"):
        return _current_info(system, path)
    return {"type": "file", "size": answer["ContentLength"], "ETag": answer["ETag"]}


def _version(info: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    def among(fields: set[str]) -> dict[str, Any]:
        return {field: value for field, value in info.items() if field.lower() in fields and value}

    return info["size"], among(_VERSION_FIELDS) or among(_TIME_FIELDS)


def _fetch_and_compare(
    system: Any, path: str, name: str, opened: dict[str, Any], start: int, stop: int, write: Write
) -> None:
    """fsspec does not say which version it read. If the file is still the same afterwards, it was that one."""

    def compare() -> None:
        if _version(_current_info(system, path)) != _version(opened):
            raise changed_error(name)

    try:
        data: bytes = system.cat_file(path, start=start, end=stop)
    except Exception:
        compare()
        raise
    compare()
    write(data)


def _fetch_from_s3(
    system: Any, path: str, name: str, opened: dict[str, Any], start: int, stop: int, write: Write
) -> None:
    """S3 names the version in its answer, which saves a request. Asking for a version needs a further permission."""
    bucket, key, version = system.split_path(path)
    request = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{stop - 1}"} | system.req_kw

    async def fetch() -> None:
        answer = await system._call_s3("get_object", **request, **({"VersionId": version} if version else {}))
        try:
            if answer.get("ETag", opened["ETag"]).strip('"') != opened["ETag"].strip('"'):
                raise changed_error(name)
            if not (span := answer.get("ContentRange", "bytes 0-")).startswith(f"bytes {start}-"):
                raise ConnectionError(f"asked for the bytes from {start} and got {span}")
            while piece := await answer["Body"].read(PIECE_BYTES):
                write(piece)
        finally:
            answer["Body"].close()

    try:
        sync(system.loop, fetch)
    except OSError as error:
        if status_of(error) == 416:
            raise changed_error(name) from error
        raise
