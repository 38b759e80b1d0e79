"""What reading a tensor asks of its files."""

import math

import numpy as np

from fluximport.tensors.lazy import LazyTensor
from fluximport.tensors.storage import ComputedStorage, MemoryStorage


def bytes_requested(tensor: LazyTensor, *, with_overhead: bool = False) -> int:
    """A close bound on the bytes that a read of `tensor` asks of files, the gaps that it reads through included.

    `with_overhead` also charges each separate run as much as the widest gap that is worth reading through.
    """
    total = 0
    for copy in tensor.copies(np.broadcast_to(np.empty((), tensor.dtype), tensor.shape)):
        if not isinstance(copy.storage, MemoryStorage | ComputedStorage):
            ordered = copy.in_file_order()
            runs = math.prod(ordered.out.shape[: ordered.run_axis()])
            total += ordered.fetched_bytes() + with_overhead * runs * copy.storage.gap_bytes
    return total
