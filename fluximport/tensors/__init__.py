"""Lazy tensors: views of stored bytes that are rearranged for free and copied once, when read."""

from fluximport.tensors.buffers import aligned_empty
from fluximport.tensors.casts import is_floating, widened
from fluximport.tensors.copier import Copier, Pending
from fluximport.tensors.joined import concatenate, stack
from fluximport.tensors.lazy import LazyTensor, Strided, computed, constant, from_array, unreadable
from fluximport.tensors.requests import bytes_requested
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
    "constant",
    "from_array",
    "is_floating",
    "stack",
    "unreadable",
    "widened",
]
