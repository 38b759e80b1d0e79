"""Outputs behind an fsspec URL, where one file can be replaced in one step and nothing can be renamed."""

import errno
import io
import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any, Self, cast

from fsspec.implementations.local import LocalFileSystem

from fluximport.errors import CheckpointError
from fluximport.storage.messages import about
from fluximport.storage.output.base import Output, State, temporary_name
from fluximport.storage.output.local import local_output
from fluximport.storage.output.ordered_switch import switch_in_order
from fluximport.storage.remote import RemoteFile, filesystem
from fluximport.storage.retries import with_retries
from fluximport.storage.sources import locate, source_name
from fluximport.tensors import Storage

# S3 takes 10,000 parts, so a file may have 320 GiB.
_PART_BYTES = 32 << 20
_WRITE_BYTES = 1 << 20
# These have no folders, and show an object only once its upload is complete.
_OBJECT_STORES = {"s3", "gs"}
_READ_ONLY = {
    "http": "an HTTP address cannot be written. Write to a local path or a bucket.",
    "https": "an HTTP address cannot be written. Write to a local path or a bucket.",
    "hf": "the Hub is not written directly. Write to a local path, and then run `hf upload`.",
}


def remote_output(url: str, name: str, options: dict[str, Any]) -> Output:
    if cause := _READ_ONLY.get(url.rpartition("::")[2].partition("://")[0]):
        raise CheckpointError(about(name, cause))
    system, path = filesystem(url, name, **options)
    if isinstance(system, LocalFileSystem):
        return local_output(path, name)
    if "::" in url:
        raise CheckpointError(about(name, "a chained URL cannot be written. Give the store's own URL."))
    protocol, _, rest = url.partition("://")
    host, _, inside = rest.partition("/")
    inside = posixpath.normpath("/" + inside.lstrip("/")).rstrip("/")
    return RemoteOutput(name, f"{protocol}://{host}{inside}", options)


class RemoteOutput(Output):
    def __init__(self, name: str, location: str, storage_options: dict[str, Any]) -> None:
        super().__init__(name, location, storage_options)
        self._system = filesystem(location, name, **storage_options)[0]
        protocol = self._system.protocol
        self._protocols = {protocol} if isinstance(protocol, str) else set(protocol)
        self._is_object_store = bool(self._protocols & _OBJECT_STORES)

    @property
    def _path(self) -> str:
        return str(self._system._strip_protocol(self.location))

    @property
    def orbax_location(self) -> str | None:
        # Orbax opens gs:// with clients of its own, which take no options from us.
        return f"gs://{self._path}" if "gs" in self._protocols and not self.storage_options else None

    def state(self) -> State:
        # fsspec keeps listings for the life of the process.
        self._system.invalidate_cache()
        try:
            return "folder" if self._ask("info", self._path)["type"] == "directory" else "file"
        except FileNotFoundError:
            return "absent"

    def entries(self) -> dict[str, bool]:
        if not self.is_folder():
            return {}
        listed = {entry["name"].rstrip("/"): entry for entry in self._ask("ls", self._path, detail=True)}
        # Some tools mark a folder with an empty object of its own name.
        listed.pop(self._path, None)
        return {posixpath.basename(path): listed[path]["type"] == "directory" for path in sorted(listed)}

    def open(self) -> Storage:
        if (file := locate(self.location, self.storage_options)[0]) is None:
            raise FileNotFoundError(errno.ENOENT, "It is a folder", self.name)
        return file

    def is_among(self, files: Iterable[Storage]) -> bool:
        own = self._address(source_name(self.location))
        return any(isinstance(file, RemoteFile) and self._address(file.name) == own for file in files)

    def _address(self, url: str) -> str | None:
        """A value that is equal for two spellings of one file of this file system."""
        protocol, _, path = url.rpartition("::")[2].partition("://")
        return posixpath.normpath(path.strip("/")) if protocol in self._protocols else None

    def _ask(self, method: str, *arguments: Any, **options: Any) -> Any:
        return with_retries(self.name, lambda: getattr(self._system, method)(*arguments, **options))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Clients raise errors of their own kinds."""
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:
            raise self.error(f"cannot write it ({str(error) or type(error).__name__})") from error

    @contextmanager
    def _write(self, last_check: Callable[[], None] | None = None) -> Iterator[IO[bytes]]:
        parent, name = posixpath.split(self._path)
        path = self._path if self._is_object_store else posixpath.join(parent, temporary_name(name))
        with self._writing():
            self._make_parent()
            file = self._system.open(path, "wb", block_size=_PART_BYTES)
        try:
            yield cast(IO[bytes], _Upload(file, self))
            if last_check:
                last_check()
            with self._writing():
                file.close()
                if path != self._path:
                    self._place(path)
        except BaseException:
            with suppress(Exception):
                if self._is_object_store:
                    # Closing would publish the part that was written, and the garbage collector closes files.
                    file.closed = True
                    file.discard()
                else:
                    file.close()
            raise
        finally:
            if path != self._path:
                with suppress(Exception):
                    self._system.rm_file(path)

    def _make_parent(self) -> None:
        # In an object store, this would create a bucket whose name was mistyped.
        if not self._is_object_store:
            self._system.makedirs(posixpath.dirname(self._path), exist_ok=True)

    def _place(self, source: str) -> None:
        """Put another file's bytes here, without their passing through this machine."""
        self._make_parent()
        try:
            self._system.cp_file(source, self._path)
        except NotImplementedError:
            self._system.mv(source, self._path)

    def _copy(self, source: Self) -> None:
        self._place(source._path)

    def _remove(self) -> None:
        self._system.rm_file(self._path)

    @contextmanager
    def _staging(self) -> Iterator[Self]:
        hidden = self / temporary_name("new")
        hidden.name = self.name
        try:
            yield hidden
        finally:
            if not hidden._is_in_use:
                with suppress(Exception):
                    for name in list(hidden.walk()):
                        self._system.rm_file((hidden / name)._path)
                    hidden._remove_empty_folders()

    def _remove_empty_folders(self) -> None:
        if not self._is_object_store and self.is_folder():
            for name in self.entries():
                (self / name)._remove_empty_folders()
            self._system.rmdir(self._path)

    def _commit(
        self,
        hidden: Self,
        new: Sequence[str],
        old: Sequence[str],
        entry_points: Collection[str],
        small_files: Collection[str],
    ) -> None:
        with self._writing():
            switch_in_order(self, hidden, new, old, entry_points, small_files)


class _Upload(io.RawIOBase):
    """A stream that cannot seek, and that feeds the client in small pieces so that its buffer stays bounded."""

    def __init__(self, file: Any, output: RemoteOutput) -> None:
        self._file, self._output = file, output
        self._position = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B") if len(data) else memoryview(b"")
        with self._output._writing():
            for start in range(0, len(view), _WRITE_BYTES):
                self._file.write(bytes(view[start : start + _WRITE_BYTES]))
        self._position += len(view)
        return len(view)
