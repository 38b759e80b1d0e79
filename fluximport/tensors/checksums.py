"""Checking a record against its CRC-32 while it is read, in whatever pieces and order that happens.

Say that two threads read the halves of a record of 100 bytes. Each reports its piece:

    checksum.add_bytes(50, [second_half])   # noted
    checksum.add_bytes(0, [first_half])     # completes the record, and raises if it is damaged

The CRC of the whole follows from the CRCs and the lengths of the pieces, so no byte is read for the check alone.
"""

import bisect
import threading
import zlib
from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache

from fluximport.tensors.native import kernel

# Polynomials have their bits reversed, as in zip: the highest bit is x^0.
_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31
_X_TO_THE_8 = _ONE >> 8
# zlib is done with this much before a call into the kernel has begun.
_SHORT_BYTES = 8 << 10


class Checksum:
    """The CRC-32 that a record of `size` bytes should have, and the pieces of it that have been read.

    Once every byte has been seen, the record is either intact, or each further read of it raises `error()`.
    """

    def __init__(self, size: int, expected: int, error: Callable[[], Exception]) -> None:
        self.is_intact = False
        self._is_damaged = False
        self._unseen_bytes = size
        self._expected = expected
        self._error = error
        self._lock = threading.Lock()
        # The pieces are in order and do not overlap. A read by columns makes one for each row, so they are compact.
        self._starts = array("q")
        self._stops = array("q")
        self._crcs = array("I")

    def add_bytes(self, offset: int, buffers: Sequence[memoryview]) -> None:
        """Take note of bytes that were read from `offset` on."""
        stop = offset + sum(buffer.nbytes for buffer in buffers)
        # Another thread may fill a part of a gap meanwhile. The next round then finds what is left of it.
        while gaps := self._unseen(offset, stop):
            for first, end in gaps:
                self.add_crc(first, end - first, _crc_of_part(buffers, first - offset, end - offset))

    def add_crc(self, offset: int, length: int, crc: int) -> bool:
        """Take note of a piece by its CRC. False means that a part of it was seen before, so its bytes are needed."""
        stop = offset + length
        with self._lock:
            gaps = self._gaps(offset, stop)
            if gaps != [(offset, stop)]:
                return not gaps
            place = bisect.bisect(self._starts, offset)
            self._starts.insert(place, offset)
            self._stops.insert(place, stop)
            self._crcs.insert(place, crc)
            self._unseen_bytes -= length
            if self._unseen_bytes == 0:
                self._compare()
            return True

    def _unseen(self, start: int, stop: int) -> list[tuple[int, int]]:
        with self._lock:
            return self._gaps(start, stop)

    def _gaps(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The parts of a range that no piece covers."""
        if self._is_damaged:
            raise self._error()
        if self.is_intact:
            return []
        gaps = []
        piece = bisect.bisect(self._stops, start)
        while piece < len(self._starts) and self._starts[piece] < stop:
            if start < self._starts[piece]:
                gaps.append((start, self._starts[piece]))
            start = self._stops[piece]
            piece += 1
        if start < stop:
            gaps.append((start, stop))
        return gaps

    def _compare(self) -> None:
        whole = self._crcs[0]
        for piece in range(1, len(self._crcs)):
            length = self._stops[piece] - self._starts[piece]
            whole = _multiply(whole, _shift_for(length)) ^ self._crcs[piece]
        del self._starts[:], self._stops[:], self._crcs[:]
        if whole != self._expected:
            self._is_damaged = True
            raise self._error()
        self.is_intact = True


def crc32(data: memoryview, crc: int = 0) -> int:
    """The same as `zlib.crc32`, but many times faster where the kernel can do it."""
    native = kernel.best_kernel()
    if native is None or not native.crc_width or data.nbytes <= _SHORT_BYTES:
        return zlib.crc32(data, crc)
    return native.crc32(data, crc)


def _crc_of_part(buffers: Sequence[memoryview], start: int, stop: int) -> int:
    """The CRC of the bytes from `start` to `stop`, counted through all the buffers."""
    crc = 0
    for buffer in buffers:
        if stop > 0:
            crc = crc32(buffer[max(start, 0) : stop], crc)
        start -= buffer.nbytes
        stop -= buffer.nbytes
    return crc


@lru_cache(maxsize=1024)
def _shift_for(length: int) -> int:
    """x^(8 * length). Appending `length` bytes to a message multiplies its share of the CRC by this."""
    if length == 0:
        return _ONE
    half = _shift_for(length // 2)
    square = _multiply(half, half)
    return _multiply(square, _X_TO_THE_8) if length % 2 else square


def _multiply(first: int, second: int) -> int:
    """The product of two polynomials, modulo the CRC's own."""
    product = 0
    for power in range(32):
        if first & (_ONE >> power):
            product ^= second
        second = (second >> 1) ^ (_POLYNOMIAL if second & 1 else 0)
    return product
