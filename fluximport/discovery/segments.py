"""Solving for the order of a layer's inputs, where no transposition gives it.

If JAX has `concatenate([b, a])` where PyTorch has `cat([a, b])`, with 4 features in `a` and 6 in `b`, then JAX's
features are PyTorch's `[Segment(4, 6), Segment(0, 4)]`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fluximport.parity.recording import Array

_COLUMNS_AT_ONCE = 1024


class Segment(NamedTuple):
    """A run of PyTorch's features. With `channels`, it is a feature map that JAX flattens with channels last."""

    start: int
    size: int
    channels: int = 1

    def indices(self) -> Array:
        return np.arange(self.start, self.start + self.size).reshape(self.channels, -1).T.ravel()


def indices_of(segments: Sequence[Segment]) -> Array:
    return np.concatenate([segment.indices() for segment in segments])


def segments_of(indices: Sequence[int]) -> tuple[Segment, ...]:
    """The indices as runs of consecutive numbers."""
    segments: list[Segment] = []
    for index in indices:
        if segments and index == segments[-1].start + segments[-1].size:
            segments[-1] = Segment(segments[-1].start, segments[-1].size + 1)
        else:
            segments.append(Segment(index, 1))
    return tuple(segments)


def place_parts(ours: Array, theirs: Array, sizes: Sequence[int]) -> tuple[Segment, ...]:
    """For matrices of the same rows: where in `theirs` each of our parts of these sizes most likely is."""
    unplaced = dict(enumerate(np.split(ours, np.cumsum(sizes)[:-1], axis=1)))
    placed: dict[int, Segment] = {}
    start = 0
    while unplaced:
        fits = {number: _best_fit(part, theirs, start) for number, part in unplaced.items()}
        best = min(fits, key=fits.__getitem__)
        placed[best] = fits[best][1]
        start += unplaced.pop(best).shape[1]
    return tuple(placed[number] for number in range(len(sizes)))


def _best_fit(part: Array, theirs: Array, start: int) -> tuple[float, Segment]:
    size = part.shape[1]
    options = [Segment(start, size, channels) for channels in range(1, max(size, 2)) if size % channels == 0]
    return min((float(np.square(part - theirs[:, option.indices()]).mean()), option) for option in options)


def place_columns(ours: Array, theirs: Array) -> tuple[Segment, ...]:
    """For matrices of the same rows: which column of `theirs` each of ours is.

    Equal columns, such as those of two units that never fire, could trade places. Then there is no answer.
    """
    theirs = theirs.astype(np.float64)
    squares = np.square(theirs).sum(0)
    nearest: list[int] = []
    for start in range(0, ours.shape[1], _COLUMNS_AT_ONCE):
        distances = squares - 2 * ours[:, start : start + _COLUMNS_AT_ONCE].T @ theirs
        nearest += distances.argmin(1).tolist()
    return segments_of(nearest) if len(set(nearest)) == len(nearest) else ()
