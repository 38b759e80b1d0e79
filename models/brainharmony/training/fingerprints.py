"""A few numbers that tell whether arrays are those of an earlier run, allowing for rounding."""

from functools import cache
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

Fingerprint = list[list[float]]

_MOST_VALUES = 1 << 16
# Another machine may compute the same data with other rounding.
_TOLERANCE = 1e-3


def fingerprint(arrays: Any) -> Fingerprint:
    """Each array's norm and its projections on fixed directions. An array that other hosts hold a part of has none."""
    rows = []
    for leaf in jax.tree.leaves(arrays):
        if not isinstance(leaf, jax.Array) or leaf.is_fully_addressable or leaf.is_fully_replicated:
            flat = np.ravel(np.asarray(leaf))
            values = flat[:: flat.size // _MOST_VALUES + 1].astype(np.float64)
            values[~np.isfinite(values)] = 0
            rows.append([float(np.linalg.norm(values)), *(_directions()[:, : len(values)] @ values).tolist()])
    return rows


def agree(first: Fingerprint, second: Fingerprint) -> bool:
    return len(first) == len(second) and all(
        np.abs(np.subtract(ours, theirs)).max() <= _TOLERANCE * ours[0]
        for ours, theirs in zip(first, second, strict=True)
    )


@cache
def _directions() -> NDArray[np.float64]:
    # NumPy promises never to change this generator's stream.
    return np.random.RandomState(0).standard_normal((3, _MOST_VALUES))
