"""Memory for results."""

import contextlib
import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

# JAX adopts a host buffer with this alignment, and copies any other.
_ALIGNMENT = 64
_NOT_WORTH_ALIGNING = 16 << 10
_HUGE_PAGE = 2 << 20


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """An uninitialised row-major array that JAX can take over without a copy, unless it is tiny."""
    size = math.prod(shape) * dtype.itemsize
    if size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        return np.ndarray(shape, dtype, _huge_pages(size))
    if size <= _NOT_WORTH_ALIGNING:
        return np.empty(shape, dtype)
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % _ALIGNMENT)


def _huge_pages(size: int) -> NDArray[np.uint8]:
    """Faulting in 4 KiB pages costs more than the copy that fills them, so ask for 2 MiB ones."""
    try:
        mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size} bytes") from error
    raw = np.frombuffer(mapping, np.uint8)
    start = -raw.ctypes.data % _HUGE_PAGE
    # The tail keeps small pages, so that none of the slack becomes resident.
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return raw[start : start + size]
