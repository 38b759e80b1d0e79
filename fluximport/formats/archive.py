"""The members of a zip archive, as storages. `zipfile` reads the directory, and nothing else."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial

from fluximport.errors import CheckpointError
from fluximport.formats import limits
from fluximport.formats.reading import Reading, Refusal, errors_about, read_exactly
from fluximport.formats.streams import RawStream, Window
from fluximport.storage.messages import about
from fluximport.tensors import ComputedStorage, MemoryStorage, Storage
from fluximport.tensors.checksums import Checksum

SIGNATURE = b"PK\x03\x04"
LOCAL_HEADER = struct.Struct("<4s22xHH")
_CHUNK_BYTES = 4 << 20


class NoDirectory(Refusal):
    """The archive's end, which lists its members, is missing or damaged."""


class Archive:
    def __init__(self, file: Storage, reading: Reading) -> None:
        self._file = file
        self._reading = reading
        try:
            with zipfile.ZipFile(RawStream(file)) as archive:
                listed = archive.infolist()
        except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError, struct.error) as error:
            raise NoDirectory(error) from None
        if listed and min(member.header_offset for member in listed) > 0:
            raise Refusal("it holds several zip archives end to end. If it is a .distcp file, open its folder instead.")
        self.members: dict[str, zipfile.ZipInfo] = {}
        for member in listed:
            if member.filename.endswith("/"):
                continue
            if self.members.setdefault(member.filename, member) is not member:
                raise Refusal(f"the zip has two members named {member.filename}")

    def open(self, name: str) -> Storage:
        """A member's bytes, of which none are read yet."""
        member = self.members[name]
        stored = self._stored(member)
        if member.compress_type == zipfile.ZIP_STORED:
            return stored

        def inflate() -> bytearray:
            data = bytearray()
            with errors_about(stored.name):
                for chunk in self._chunks(member):
                    data += chunk
            return data

        return ComputedStorage(stored.name, member.file_size, inflate, self._reading.spend(member.file_size))

    def open_header(self, name: str) -> Storage:
        """A member that will be parsed, and so read many times."""
        member = self.members[name]
        if member.compress_type == zipfile.ZIP_STORED:
            return self.open(name)
        return MemoryStorage(self._file.name, self.read(name))

    def read(self, name: str) -> bytes:
        member = self.members[name]
        if member.file_size > limits.TEXT_BYTES:
            raise Refusal(f"{name} has {member.file_size} bytes, past the limit of {limits.TEXT_BYTES}")
        self._reading.require(member.file_size, name)
        return b"".join(self._chunks(member))

    def verify(self) -> None:
        """Check each member that has a CRC against it."""
        for name, member in self.members.items():
            if member.CRC == 0:
                self._reading.unchecked += member.file_size > 0
                continue
            self._reading.require(member.file_size, name)
            for _ in self._chunks(member):
                pass
            self._reading.checked += 1

    def _stored(self, member: zipfile.ZipInfo) -> Window:
        name, file, size = member.filename, self._file, member.compress_size
        if member.flag_bits & 1:
            raise Refusal(f"the zip member {name} is encrypted")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Refusal(f"the zip member {name} uses compression method {member.compress_type}, not deflate")
        if member.compress_type == zipfile.ZIP_STORED and size != member.file_size:
            raise Refusal(f"the zip gives two sizes for {name}: {size} and {member.file_size} bytes")
        offset = member.header_offset
        if not 0 <= offset <= file.size - LOCAL_HEADER.size - size:
            raise Refusal(f"the zip puts the {size} bytes of {name} at {offset}, outside the file's {file.size}")

        def locate() -> int:
            start = data_start(file, offset)
            if start is None or start + size > file.size:
                raise Refusal(f"the zip's header for {name} is damaged")
            return start

        is_checked = member.compress_type == zipfile.ZIP_STORED and self._is_checked(member)
        checksum = Checksum(size, member.CRC, partial(_damaged, file, name)) if is_checked else None
        return Window(file, locate, size, checksum)

    def _is_checked(self, member: zipfile.ZipInfo) -> bool:
        # PyTorch writes 0 where it was told to compute no CRC.
        return member.CRC != 0 and self._reading.verify is not False

    def _chunks(self, member: zipfile.ZipInfo) -> Iterator[bytes]:
        """A member's bytes in bounded parts, checked against its size and CRC."""
        stored = self._stored(member)
        starts = range(0, stored.size, _CHUNK_BYTES)
        chunks: Iterator[bytes] = (stored.read(at, min(_CHUNK_BYTES, stored.size - at)) for at in starts)
        if member.compress_type == zipfile.ZIP_STORED:
            yield from chunks
            return
        size = crc = 0
        try:
            for chunk in _inflated(chunks):
                size, crc = size + len(chunk), zlib.crc32(chunk, crc)
                if size > member.file_size:
                    break
                yield chunk
        except zlib.error as error:
            raise Refusal(f"the zip member {member.filename} is damaged ({error})") from None
        if size != member.file_size:
            raise Refusal(f"the zip member {member.filename} does not inflate to its {member.file_size} bytes")
        if self._is_checked(member) and crc != member.CRC:
            raise _damaged(self._file, member.filename)


def _damaged(file: Storage, member: str) -> CheckpointError:
    cause = (
        f"the zip member {member} fails its CRC check, so the file is damaged. Download or copy it again. "
        "To read it as it is, open it with verify=False, or --no-verify on the command line."
    )
    return CheckpointError(about(file.name, cause))


def data_start(file: Storage, header_offset: int) -> int | None:
    """Where a member's data begins. Only its local header knows, since PyTorch pads that."""
    signature, name_length, extra_length = LOCAL_HEADER.unpack(read_exactly(file, header_offset, LOCAL_HEADER.size))
    return header_offset + LOCAL_HEADER.size + name_length + extra_length if signature == SIGNATURE else None


def _inflated(chunks: Iterator[bytes]) -> Iterator[bytes]:
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    for chunk in chunks:
        while chunk and not inflater.eof:
            yield inflater.decompress(chunk, _CHUNK_BYTES)
            chunk = inflater.unconsumed_tail
    yield inflater.flush()
