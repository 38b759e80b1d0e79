"""Streaming a tensor's bytes into a container."""

import os
from collections.abc import Mapping
from typing import IO

import numpy as np

from fluximport.errors import CheckpointError
from fluximport.formats import dtypes
from fluximport.progress import Advance, unreported
from fluximport.storage.messages import about
from fluximport.tensors import Copier, LazyTensor

_SLAB_BYTES = 32 << 20


def check_tensors(path: str | os.PathLike[str], tensors: Mapping[str, LazyTensor]) -> None:
    """Refuse, before any byte is written, what no container could take."""
    for name, tensor in tensors.items():
        if tensor.problem is not None:
            raise CheckpointError(tensor.problem)
        if tensor.dtype.name == dtypes.FLOAT4 and (not tensor.shape or tensor.shape[-1] % 2):
            cause = f"{name} holds 4-bit floats, which are stored in pairs, but its last axis is odd"
            raise CheckpointError(about(str(path), cause))
        if not name.isascii() and any("\ud800" <= char <= "\udfff" for char in name):
            raise CheckpointError(about(str(path), f"the name {name} is not valid Unicode"))


def stored_bytes(tensor: LazyTensor) -> int:
    return tensor.size // 2 if tensor.dtype.name == dtypes.FLOAT4 else tensor.nbytes


def write_data(file: IO[bytes], tensor: LazyTensor, copier: Copier, advance: Advance = unreported) -> None:
    """Write a tensor's row-major bytes, a slab at a time. `advance` counts them as `tensor.nbytes` does.

    One `copier` serves all the tensors of a save, so that what they share is computed once.
    """
    for slab in copier.slabs(tensor, _SLAB_BYTES):
        data = slab.reshape(-1).view(np.uint8)
        file.write((data[::2] & 15 | data[1::2] << 4 if tensor.dtype.name == dtypes.FLOAT4 else data).data)
        advance(slab.nbytes)
        # Otherwise this slab would stay in memory while the next is read.
        del slab, data
