"""The members of a tar archive, as storages."""

import posixpath
import re
import tarfile
from collections.abc import Iterator

from fluximport.formats import limits
from fluximport.formats.reading import Refusal, cut_short, read_exactly
from fluximport.formats.streams import Window
from fluximport.tensors import Storage

_EXTENSION_BYTES = 4096


def tar_members(file: Storage) -> Iterator[tuple[str, Storage]]:
    """The name and the bytes of each file in a tar. `tarfile.open` would also parse extensions of any size."""
    offset, extended_size = 0, None
    for _ in range(limits.TAR_HEADERS):
        if not any(block := read_exactly(file, offset, tarfile.BLOCKSIZE)):
            return
        try:
            header = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
        except tarfile.HeaderError as error:
            raise Refusal(f"its tar header at byte {offset} is damaged ({error})") from None
        offset += tarfile.BLOCKSIZE
        size, extended_size = header.size if extended_size is None else extended_size, None
        if not 0 <= size <= file.size - offset:
            raise cut_short(file.size, offset + abs(size))
        if header.type == tarfile.XHDTYPE:
            # A size of 8 GiB or more does not fit in a header, so an extension before the header gives it.
            found = re.search(rb"(?m)^\d+ size=(\d{1,19})$", file.read(offset, min(size, _EXTENSION_BYTES)))
            extended_size = int(found[1]) if found else None
        elif header.type in (tarfile.REGTYPE, tarfile.AREGTYPE):
            yield posixpath.normpath(header.name), Window(file, offset, size)
        offset += size + -size % tarfile.BLOCKSIZE
    raise Refusal(f"it is a tar archive that passes the limit of {limits.TAR_HEADERS} headers. Extract it first.")
