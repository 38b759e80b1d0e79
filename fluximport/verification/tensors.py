"""Accounting for the tensors that PyTorch read. Outputs alone miss a block whose effect is smaller than rounding.

The trace has the live model's names, and the rules have the checkpoint's. A few values of each tensor link the two.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from fluximport.checkpoint import Checkpoint
from fluximport.parity.recording import Array, Sample, sampled
from fluximport.parity.skips import skipped_names
from fluximport.rules.engine.matching import Matching
from fluximport.rules.model import Slot
from fluximport.rules.rule import Rule
from fluximport.tensors import LazyTensor, is_floating

# Either may be a 16-bit copy of the other.
_ROUNDING = 1e-2


class Twins:
    """Which of the checkpoint's tensors each tensor of the recorded model is.

    Attributes:
        altered: The checkpoint's tensors whose values are not quite those that PyTorch computed with.
        held_as: For each one that PyTorch held in 16 bits though the file has more, that dtype.
    """

    def __init__(self, checkpoint: Checkpoint, samples: Mapping[str, Sample]) -> None:
        self.altered: list[str] = []
        self.held_as: dict[str, Any] = {}
        self._checkpoint, self._samples = checkpoint, samples
        self._in_file: dict[str, list[str]] = defaultdict(list)
        self._strangers: list[str] = []
        """The checkpoint's tensors that the recorded model does not have in that form."""
        self._link()

    def of(self, recorded: str) -> list[str]:
        """The checkpoint's names for a recorded tensor. A tied one may have several."""
        if recorded not in self._samples and recorded in self._checkpoint:
            return [recorded]
        return self._in_file.get(recorded, [])

    def lost(self, read: Sequence[str], accounted: set[str], own_rules: Sequence[Rule]) -> tuple[list[str], list[str]]:
        """Of the tensors that were `read`, the checkpoint's that are not `accounted` for, and those that it lacks."""
        dropped = [names[0] for names in map(self.of, read) if names and accounted.isdisjoint(names)]
        absent = [name for name in read if not self.of(name)]
        skipped = skipped_names(absent, own_rules)
        absent = [name for name in absent if name not in skipped]
        if not absent:
            return dropped, []
        # The file may store these in another form, as with experts that the model fuses. Then nothing says which
        # of its other tensors they are, so all of those must be accounted for, and must be large enough together.
        dropped += [name for name in self._strangers if name not in accounted]
        needed = sum(math.prod(self._samples[name].shape) for name in absent if name in self._samples)
        is_stored = self._strangers and sum(map(self._capacity, self._strangers)) >= needed
        return dropped, [] if is_stored else absent

    def unread(self, read: Iterable[str], among: Iterable[str]) -> list[str]:
        """Those of the checkpoint's tensors `among` that stand for none of the tensors that were `read`."""
        names = [self.of(name) for name in read]
        reached = {name for group in names for name in group}.union([] if all(names) else self._strangers)
        return [name for name in among if name not in reached]

    def _capacity(self, name: str) -> int:
        """How many of the recorded model's numbers one of the checkpoint's tensors can stand for."""
        tensor = self._checkpoint[name]
        if factors := self._checkpoint._factors.get(name):
            return tensor.size + factors.a.size + factors.b.size + max(tensor.shape)
        return tensor.size if is_floating(tensor.dtype) else tensor.nbytes * 4  # Codes have 2 bits or more.

    def _link(self) -> None:
        by_shape: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for name, sample in self._samples.items():
            if len(sample.values) == len(range(math.prod(sample.shape))[sampled(math.prod(sample.shape))]):
                by_shape[sample.shape].append(name)
        tables = {shape: np.array([self._samples[name].values for name in names]) for shape, names in by_shape.items()}
        taken: set[str] = set()
        # Names only choose among equal values, such as two biases of zeros. A tensor that kept its name chooses first.
        for name in sorted(self._checkpoint, key=lambda name: name not in self._samples):
            tensor = self._checkpoint[name]
            names = by_shape.get(tensor.shape, [])
            if not names or tensor.problem is not None or tensor.dtype.kind == "c":
                self._strangers.append(name)
                continue
            values = np.asarray(tensor.reshape([tensor.size])[sampled(tensor.size)], np.float64)
            equal = [names[row] for row in _nearest_rows(tables[tensor.shape], values)]
            candidates = [other for other in equal if other not in taken] or equal or [name] * (name in names)
            if not candidates:
                self._strangers.append(name)
                continue
            twin = max(candidates, key=lambda other: _shared_ending(other, name))
            taken.add(twin)
            self._in_file[self._samples[twin].same_as or twin].append(name)
            self._note_rounding(name, tensor, values, np.array(self._samples[twin].values))

    def _note_rounding(self, name: str, tensor: LazyTensor, in_file: Array, recorded: Array) -> None:
        if np.array_equal(in_file, recorded, equal_nan=True):
            return
        for dtype in (ml_dtypes.bfloat16, np.float16) if is_floating(tensor.dtype) else ():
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


def skipped_by(matching: Matching) -> set[str]:
    """The checkpoint's tensors of which the rules leave nothing."""
    return matching.tensors.keys() - {source for value in matching.state.entries.values() for source in value.sources()}


def sources_of(matching: Matching, slots: Iterable[Slot]) -> set[str]:
    """The checkpoint's tensors that reach these leaves, or that the import found equal to one that does."""
    wanted = set(slots)
    names = {name for leaf in matching.leaves if leaf.slot in wanted for name in leaf.value.sources()}
    for first, second in matching.must_agree:
        both = {*first.sources(), *second.sources()}
        if both & names:
            names |= both
    # A tensor that a rule splits has not arrived while one of its parts has no leaf.
    return names - {source for name in matching.unused for source in matching.state.entries[name].sources()}


def cut_short(matching: Matching) -> list[str]:
    """The checkpoint's tensors of which the leaves hold only a part, such as the first rows of a vocabulary."""
    sizes: Counter[str] = Counter()
    for leaf in matching.leaves:
        for name in leaf.value.sources():
            sizes[name] += leaf.value.tensor.size
    return [name for name, size in sizes.items() if name in matching.tensors and size < matching.tensors[name].size]
