"""Lazy tensors: views of stored bytes that are rearranged for free and copied once, when read."""

from fluximport.tensors.buffers import aligned_empty
from fluximport.tensors.casting import is_floating
from fluximport.tensors.copying import Copier, Pending
from fluximport.tensors.lazy import (
    LazyTensor,
    Strided,
    bytes_requested,
    computed,
    concatenate,
    from_array,
    stack,
    unreadable,
)
from fluximport.tensors.storage import ComputedStorage, MemoryStorage, Storage

__all__ = [
    "ComputedStorage",
    "Copier",
    "LazyTensor",
    "MemoryStorage",
    "Pending",
    "Storage",
    "Strided",
    "aligned_empty",
    "bytes_requested",
    "computed",
    "concatenate",
    "from_array",
    "is_floating",
    "stack",
    "unreadable",
]
