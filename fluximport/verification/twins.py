"""Which of the checkpoint's tensors each tensor of the recorded model is.

The trace has the live model's names, and the rules have the checkpoint's, which a loader may have changed. A tensor's
shape and a few of its values link the two, and names only choose among equal values, such as two biases of zeros.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from fluximport.checkpoint import Checkpoint, lora_factors_of
from fluximport.parity.recording import Array, Sample, sampled
from fluximport.tensors import is_floating

# Either may be a 16-bit copy of the other.
_ROUNDING = 1e-2


class Twins:
    """The links between a checkpoint and a recorded model.

    Attributes:
        unlinked: The checkpoint's tensors that the recorded model does not have in that form.
        altered: The checkpoint's tensors whose values are not quite those that PyTorch computed with.
        held_as: For each one that PyTorch held in 16 bits though the file has more, that dtype.
    """

    def __init__(self, checkpoint: Checkpoint, samples: Mapping[str, Sample]) -> None:
        self.unlinked: list[str] = []
        self.altered: list[str] = []
        self.held_as: dict[str, Any] = {}
        self.samples = samples
        self._checkpoint = checkpoint
        self._in_file: dict[str, list[str]] = defaultdict(list)
        self._taken: set[str] = set()

        by_shape: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for name, sample in samples.items():
            size = math.prod(sample.shape)
            if len(sample.values) == len(range(size)[sampled(size)]):
                by_shape[sample.shape].append(name)
        tables = {shape: np.array([samples[name].values for name in names]) for shape, names in by_shape.items()}
        # A tensor that kept its name chooses first.
        for name in sorted(checkpoint, key=lambda name: name not in samples):
            tensor = checkpoint[name]
            is_comparable = tensor.shape in tables and tensor.problem is None and tensor.dtype.kind != "c"
            if not (is_comparable and self._link(name, by_shape[tensor.shape], tables[tensor.shape])):
                self.unlinked.append(name)

    def of(self, recorded: str) -> list[str]:
        """The checkpoint's names for a recorded tensor. A tied one may have several."""
        if recorded not in self.samples and recorded in self._checkpoint:
            return [recorded]
        return self._in_file.get(recorded, [])

    def may_store(self, recorded: Sequence[str]) -> bool:
        """Whether the `unlinked` tensors are large enough together to hold these, in another form."""
        needed = sum(math.prod(self.samples[name].shape) for name in recorded if name in self.samples)
        return bool(self.unlinked) and sum(map(self._capacity, self.unlinked)) >= needed

    def _capacity(self, name: str) -> int:
        """How many of the recorded model's numbers one of the checkpoint's tensors can stand for."""
        tensor = self._checkpoint[name]
        if factors := lora_factors_of(self._checkpoint).get(name):
            return tensor.size + factors.a.size + factors.b.size + max(tensor.shape)
        return tensor.size if is_floating(tensor.dtype) else tensor.nbytes * 4  # Codes have 2 bits or more.

    def _link(self, name: str, recorded: Sequence[str], table: Array) -> bool:
        """Link a tensor to one of the `recorded` ones, whose samples are the rows of `table`. False if none fits."""
        tensor = self._checkpoint[name]
        values = np.asarray(tensor.reshape([tensor.size])[sampled(tensor.size)], np.float64)
        equal = [recorded[row] for row in _nearest_rows(table, values)]
        if equal:
            free = [other for other in equal if other not in self._taken]
            twin = max(free or equal, key=lambda other: _shared_ending(other, name))
        elif name in recorded:
            twin = name
        else:
            return False
        self._taken.add(twin)
        self._in_file[self.samples[twin].same_as or twin].append(name)
        self._note_rounding(name, values, np.array(self.samples[twin].values))
        return True

    def _note_rounding(self, name: str, in_file: Array, recorded: Array) -> None:
        if np.array_equal(in_file, recorded, equal_nan=True):
            return
        for dtype in (ml_dtypes.bfloat16, np.float16) if is_floating(self._checkpoint[name].dtype) else ():
            with np.errstate(over="ignore"):
                if np.array_equal(in_file.astype(dtype).astype(np.float64), recorded):
                    self.held_as[name] = dtype
                    return
        self.altered.append(name)


def _nearest_rows(table: Array, values: Array) -> list[int]:
    """The rows that are closest to `values`, if they are within rounding of them."""
    table, values = np.nan_to_num(table, posinf=1e38, neginf=-1e38), np.nan_to_num(values, posinf=1e38, neginf=-1e38)
    errors = np.abs(table - values).max(axis=1, initial=0)
    is_near = errors <= _ROUNDING * np.abs(values).max(initial=0)
    return np.flatnonzero(is_near & (errors == errors.min())).tolist()


def _shared_ending(first: str, second: str) -> int:
    """How many characters two names have in common at their ends."""
    pairs = zip(reversed(first), reversed(second), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
