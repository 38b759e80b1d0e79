"""Lazy tensors: views of stored bytes that are rearranged for free and copied once, when read."""

from fluximport.tensors.alike import Alike, group_alike
from fluximport.tensors.buffers import aligned_empty
from fluximport.tensors.casts import is_floating, widened
from fluximport.tensors.computed import computed, constant, elementwise, regionwise, unreadable
from fluximport.tensors.copier import Copier
from fluximport.tensors.costs import needs_whole_inputs, reading_cost, request_cost
from fluximport.tensors.lazy import LazyTensor, read_all
from fluximport.tensors.regions import Region
from fluximport.tensors.storage import ComputedStorage, FilePlace, FileStorage, MemoryStorage, Storage
from fluximport.tensors.views import Strided, concatenate, from_array, stack
from fluximport.tensors.workers import Pending, map_on_threads

__all__ = [
    "Alike",
    "ComputedStorage",
    "Copier",
    "FilePlace",
    "FileStorage",
    "LazyTensor",
    "MemoryStorage",
    "Pending",
    "Region",
    "Storage",
    "Strided",
    "aligned_empty",
    "computed",
    "concatenate",
    "constant",
    "elementwise",
    "from_array",
    "group_alike",
    "is_floating",
    "map_on_threads",
    "needs_whole_inputs",
    "read_all",
    "reading_cost",
    "regionwise",
    "request_cost",
    "stack",
    "unreadable",
    "widened",
]
