"""Matching an operand that is a concatenation, whose parts PyTorch may order or flatten differently."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fluximport.parity.recording import Array


class Segment(NamedTuple):
    """A run of PyTorch's features. With `channels`, it is a feature map that JAX flattens with channels last."""

    start: int
    size: int
    channels: int = 1

    def indices(self) -> Array:
        return np.arange(self.start, self.start + self.size).reshape(self.channels, -1).T.ravel()

    def code(self) -> str:
        """The same indices, for a list in a rule file."""
        if self.channels == 1:
            return f"*range({self.start}, {self.start + self.size})"
        pixels = self.size // self.channels
        return f"*({self.start} + {pixels} * c + s for s in range({pixels}) for c in range({self.channels}))"


def indices_of(segments: Sequence[Segment]) -> Array:
    return np.concatenate([segment.indices() for segment in segments])


def nearest_segments(ours: Array, theirs: Array, sizes: Sequence[int]) -> tuple[Segment, ...]:
    """For matrices of the same rows: where in `theirs` each of our parts of these sizes most likely is."""
    parts = np.split(ours, np.cumsum(sizes)[:-1], axis=1)
    ways = []
    for order in itertools.permutations(range(len(sizes))):
        starts = dict(zip(order, itertools.accumulate((sizes[at] for at in order), initial=0), strict=False))
        found = [_nearest(part, theirs, starts[at]) for at, part in enumerate(parts)]
        ways.append((sum(error for error, _ in found), tuple(segment for _, segment in found)))
    return min(ways)[1]


def _nearest(part: Array, theirs: Array, start: int) -> tuple[float, Segment]:
    size = part.shape[1]
    options = [Segment(start, size, channels) for channels in range(1, max(size, 2)) if size % channels == 0]
    return min((float(np.square(part - theirs[:, option.indices()]).sum()), option) for option in options)
