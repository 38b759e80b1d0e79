"""Which tensor of a recorded model each of a checkpoint's tensors is.

A trace has the live model's names, and a file may have others: `save_pretrained` renames weights, and a wrapper adds a
prefix. The trace holds a few values of each tensor, and those identify it. Names only choose among equal values.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from fluximport.parity.recording import Array, Sample, sampled
from fluximport.tensors import LazyTensor, is_floating

# Either may be a 16-bit copy of the other.
_ROUNDING = 1e-2


class RecordedNames:
    """The recorded model's name for each of a checkpoint's tensors.

    Attributes:
        names: The recorded name of each tensor that the model had in the same shape.
        held_as: For each tensor that PyTorch held in 16 bits though the file has more, that dtype.
        altered: The other tensors whose values are not exactly those that PyTorch computed with.
        replaced: Those of the altered ones that are not even close, and share only the name.
    """

    def __init__(self, checkpoint: Mapping[str, LazyTensor], samples: Mapping[str, Sample]) -> None:
        self.names: dict[str, str] = {}
        self.held_as: dict[str, Any] = {}
        self.altered: list[str] = []
        self.replaced: list[str] = []
        self._samples = samples
        self._by_shape: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for name, sample in samples.items():
            size = math.prod(sample.shape)
            if len(sample.values) == len(range(size)[sampled(size)]):
                self._by_shape[sample.shape].append(name)
        self._tables = {
            shape: np.array([samples[name].values for name in names]) for shape, names in self._by_shape.items()
        }
        self._taken: set[str] = set()

        # A tensor that kept its name chooses first, among equal values such as two biases of zeros.
        for name in sorted(checkpoint, key=lambda name: name not in samples):
            tensor = checkpoint[name]
            if tensor.shape in self._tables and tensor.problem is None and tensor.dtype.kind != "c":
                self._identify(name, tensor)

    def _identify(self, name: str, tensor: LazyTensor) -> None:
        values, of_its_shape = sample_of(tensor), self._by_shape[tensor.shape]
        equal = [of_its_shape[row] for row in _nearest_rows(self._tables[tensor.shape], values)]
        if equal:
            free = [other for other in equal if other not in self._taken] or equal
            recorded = max(free, key=lambda other: _shared_ending(other, name))
        elif name in of_its_shape:
            recorded = name
            self.replaced.append(name)
        else:
            return
        self.names[name] = recorded
        self._taken.add(recorded)
        self._note_rounding(name, tensor, values, np.array(self._samples[recorded].values))

    def _note_rounding(self, name: str, tensor: LazyTensor, in_file: Array, recorded: Array) -> None:
        if np.array_equal(in_file, recorded, equal_nan=True):
            return
        for dtype in (ml_dtypes.bfloat16, np.float16) if is_floating(tensor.dtype) else ():
            with np.errstate(over="ignore"):
                if np.array_equal(in_file.astype(dtype).astype(np.float64), recorded):
                    self.held_as[name] = dtype
                    return
        self.altered.append(name)


def sample_of(tensor: LazyTensor) -> Array:
    """The elements that a trace would hold of a tensor."""
    return np.asarray(tensor.reshape([tensor.size])[sampled(tensor.size)], np.float64)


def _shared_ending(first: str, second: str) -> int:
    """How many characters two names have in common at their ends."""
    pairs = zip(reversed(first), reversed(second), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _nearest_rows(table: Array, values: Array) -> list[int]:
    """The rows that are closest to `values`, if they are within rounding of them."""
    table, values = np.nan_to_num(table, posinf=1e38, neginf=-1e38), np.nan_to_num(values, posinf=1e38, neginf=-1e38)
    errors = np.abs(table - values).max(axis=1, initial=0)
    is_near = errors <= _ROUNDING * np.abs(values).max(initial=0)
    return np.flatnonzero(is_near & (errors == errors.min())).tolist()
