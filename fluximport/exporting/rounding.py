"""The dtypes of an export, and the warning for training that they round away."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fluximport.checkpoint import read_state_dict
from fluximport.errors import warn
from fluximport.tensors import LazyTensor, is_floating, needs_whole_inputs, widened
from fluximport.tensors.casts import is_lossless
from fluximport.text import listing

_SAMPLE_ELEMENTS = 1 << 15
# A rule that computes in float32 moves an untrained value by up to this share of its tensor's largest.
_NOISE = 2.0**-20


def cast(
    tensors: Mapping[str, LazyTensor], template: Mapping[str, LazyTensor], dtype: np.dtype[Any] | None
) -> dict[str, LazyTensor]:
    """The tensors in the template's dtypes, or the floating ones in `dtype`."""
    casts: dict[tuple[int, np.dtype[Any]], LazyTensor] = {}
    result = {}
    for name, tensor in tensors.items():
        wanted = dtype if dtype is not None and is_floating(template[name].dtype) else template[name].dtype
        # One cast for each tied group, so that the writer sees the same tensor under each name.
        result[name] = casts.setdefault((id(tensor), wanted), tensor.astype(wanted, name))
    return result


def warn_about_erased_changes(
    exact: Mapping[str, LazyTensor],
    written: Mapping[str, LazyTensor],
    template: Mapping[str, LazyTensor],
    leaves: Iterable[LazyTensor],
) -> None:
    """Estimate, from a corner of each narrowed tensor, how much of its distance from the template the cast undoes."""
    held = {leaf.dtype for leaf in leaves}
    narrowed = [
        name
        for name, tensor in exact.items()
        if _narrows(tensor.dtype, written[name].dtype)
        and any(_narrows(dtype, written[name].dtype) for dtype in held)
        and tensor.size
        and template[name].problem is None
    ]
    # A corner of an `apply` costs another whole call, so those count only if no other tensor shows any training.
    for is_costly in (False, True):
        names = [name for name in narrowed if needs_whole_inputs(exact[name]) == is_costly]
        corners = {name: _corner(tuple(map(min, exact[name].shape, template[name].shape))) for name in names}
        # In one call, so that requests to a server overlap.
        bases = read_state_dict({name: _wide(template[name], corners[name]) for name in names}, raw=True)
        changed = erased = 0.0
        for name in names:
            new = _wide(exact[name], corners[name]).read()
            moved, share = _erased(bases[name], new, template[name].dtype, written[name].dtype)
            changed += moved * exact[name].size
            erased += moved * exact[name].size * share
        if erased > changed / 2:
            dtypes = listing(sorted({written[name].dtype.name for name in names}))
            warn(
                f"rounding to {dtypes} returns about {erased / changed:.0%} of the trained values to what they are "
                "in the template. Pass dtype='float32' to keep the training."
            )
        if changed:
            return


def _narrows(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    return is_floating(source) and is_floating(target) and not is_lossless(source, target)


def _corner(shape: tuple[int, ...]) -> list[slice]:
    corner, room = [], _SAMPLE_ELEMENTS
    for size in reversed(shape):
        corner.append(slice(min(size, room)))
        room = max(1, room // max(size, 1))
    return corner[::-1]


def _wide(tensor: LazyTensor, corner: list[slice]) -> LazyTensor:
    return tensor.region(corner).astype(np.float64)


def _erased(base: NDArray[Any], new: NDArray[Any], stored: np.dtype[Any], dtype: np.dtype[Any]) -> tuple[float, float]:
    """The share of the values that training moved, and the share of that movement that rounding undoes."""
    with np.errstate(all="ignore"):
        distance = np.abs(new - base)
        rounded_base = widened(base.astype(dtype))
        noise = _NOISE * np.abs(base).max(initial=0, where=np.isfinite(base))
        # A value that was only rounded on its way in has not been trained.
        is_rounded = (new == rounded_base) | (new == widened(base.astype(stored)))
        moved = np.isfinite(distance) & (distance > noise) & ~is_rounded
        returned = moved & (widened(new.astype(dtype)) == rounded_base)
    if not moved.any():
        return 0, 0
    return float(moved.mean()), float(distance[returned].sum() / distance[moved].sum())
