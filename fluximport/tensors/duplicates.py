"""Finding tensors that hold the same values, without comparing every pair."""

import hashlib
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import numpy as np

from fluximport.tensors.copier import Copier
from fluximport.tensors.lazy import LazyTensor

Key = TypeVar("Key")

_SAMPLE_ELEMENTS = 1 << 10
_SLAB_ELEMENTS = 1 << 21


def find_duplicates(tensors: Mapping[Key, LazyTensor], among: Mapping[str, LazyTensor]) -> dict[Key, list[str]]:
    """For each of `tensors` that equals some of `among`, the names of those. The dtypes need not be the same.

    Shapes rule out most tensors, and a few leading values most of the rest. Only what is left is read whole, once.
    """
    left = {key: tensor for key, tensor in tensors.items() if tensor.size and tensor.problem is None}
    right = {name: tensor for name, tensor in among.items() if tensor.size and tensor.problem is None}
    matches: dict[Key, list[str]] = {}
    summaries: list[Callable[[LazyTensor], Hashable]] = [_shape, _sample_digest, _digest]
    for summarize in summaries:
        groups: dict[Hashable, list[str]] = {}
        for name, tensor in right.items():
            groups.setdefault(summarize(tensor), []).append(name)
        summary_of = {key: summarize(tensor) for key, tensor in left.items()}
        matches = {key: groups[summary] for key, summary in summary_of.items() if summary in groups}
        left = {key: left[key] for key in matches}
        right = {name: right[name] for summary in groups.keys() & summary_of.values() for name in groups[summary]}
    return matches


def _shape(tensor: LazyTensor) -> Hashable:
    return tensor.shape


def _sample_digest(tensor: LazyTensor) -> Hashable:
    return tensor.shape, _digest(next(tensor.slabs(_SAMPLE_ELEMENTS * tensor.dtype.itemsize)))


def _digest(tensor: LazyTensor) -> Hashable:
    wide = np.complex128 if tensor.dtype.kind == "c" else np.float64
    digest = hashlib.sha256()
    with Copier([tensor]) as copier:
        for slab in copier.slabs(tensor, _SLAB_ELEMENTS * tensor.dtype.itemsize):
            digest.update(slab.astype(wide).tobytes())
    return tensor.shape, digest.digest()
