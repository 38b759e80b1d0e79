"""The dtypes of an export, and the check that they do not round its training away."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fluximport.checkpoint import read_state_dict
from fluximport.errors import RuleError
from fluximport.tensors import Copier, LazyTensor, is_floating, needs_whole_inputs, widened
from fluximport.tensors.casts import is_lossless
from fluximport.text import listing

_SAMPLE_ELEMENTS = 1 << 15
_SLAB_ELEMENTS = 1 << 22
# Rounding always undoes a little. Past this share of the change, the model is not the one that was trained.
_MOST_ERASED = 1 / 4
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


def check_training_survives(
    exact: Mapping[str, LazyTensor], template: Mapping[str, LazyTensor], leaf_dtypes: Collection[np.dtype[Any]]
) -> None:
    """Raise if a cast to the template's dtypes would undo much of what separates the `exact` values from it.

    In bfloat16, the next number after 1 is 1.0078. A weight that training moved from 1 to 1.001 goes back to 1.
    """
    narrowed = [name for name, tensor in exact.items() if _loses_precision(tensor, template[name], leaf_dtypes)]
    harm = _harm_of_rounding(narrowed, exact, template)
    if harm is None:
        return
    dtypes = sorted({template[name].dtype.name for name in narrowed})
    raise RuleError(
        f"rounding to {listing(dtypes)} {harm}. Pass dtype='float32' to keep the training. "
        f"To round all the same, pass dtype={dtypes[0]!r}, or cast the parameters first."
    )


def _loses_precision(exact: LazyTensor, stored: LazyTensor, leaf_dtypes: Collection[np.dtype[Any]]) -> bool:
    """Steps may compute in a wide dtype, which holds no training unless a leaf is wider than the template too."""
    if not exact.size or not _narrows(exact.dtype, stored.dtype):
        return False
    return any(_narrows(dtype, stored.dtype) for dtype in leaf_dtypes)


def _harm_of_rounding(
    names: Collection[str], exact: Mapping[str, LazyTensor], template: Mapping[str, LazyTensor]
) -> str | None:
    """What rounding these tensors would do to the training, as the end of a sentence. None if it is harmless."""
    cheap, costly, without_values = [], [], []
    for name in names:
        if template[name].problem is not None:
            without_values.append(name)
        elif needs_whole_inputs(exact[name]):
            costly.append(name)
        else:
            cheap.append(name)

    # A sample of an `apply` costs another whole call, so those count only if no other tensor shows any training.
    for group in (cheap, costly):
        share = _share_erased(group, exact, template)
        if share is None:
            continue
        if share <= _MOST_ERASED:
            return None
        return f"returns about {share:.0%} of the trained values to what they are in the template"
    if any(_rounded_region(exact[name], template[name]) is not None for name in without_values):
        return "may undo the training, and the template has no values to tell by"
    return None


def _share_erased(
    names: Collection[str], exact: Mapping[str, LazyTensor], template: Mapping[str, LazyTensor]
) -> float | None:
    """The share of the training that rounding undoes, from a sample of each tensor. None if nothing was trained."""
    regions = {name: region for name in names if (region := _sample(exact[name], template[name])) is not None}
    # In one call, so that requests to a server overlap.
    bases = read_state_dict({name: _wide(template[name], region) for name, region in regions.items()}, raw=True)
    changed = erased = 0.0
    for name, region in regions.items():
        moved, share = _erased(bases[name], _wide(exact[name], region).read(), template[name].dtype)
        changed += moved * exact[name].size
        erased += moved * exact[name].size * share
    return erased / changed if changed else None


def _sample(exact: LazyTensor, stored: LazyTensor) -> list[slice] | None:
    """A small region to judge a tensor by. Training may have touched only some rows, as it does in an embedding."""
    if needs_whole_inputs(exact) or exact.shape != stored.shape:
        return _corner(tuple(map(min, exact.shape, stored.shape)), (0,) * exact.ndim)
    return _rounded_region(exact, stored)


def _rounded_region(exact: LazyTensor, stored: LazyTensor) -> list[slice] | None:
    """A small region from the first value that the stored dtype cannot hold. None if it holds them all."""
    passed = 0
    with Copier([exact]) as copier:
        # A tensor that was trained throughout shows it in its first values, so only the others are read further.
        head = next(exact.slabs(_SAMPLE_ELEMENTS * exact.dtype.itemsize))
        if _is_rounded(head.read(), stored.dtype).mean() > 1 / 2:
            return _corner(exact.shape, (0,) * exact.ndim)
        for slab in copier.slabs(exact, _SLAB_ELEMENTS * exact.dtype.itemsize):
            is_rounded = _is_rounded(slab, stored.dtype)
            if is_rounded.any():
                first = np.unravel_index(passed + int(is_rounded.argmax()), exact.shape)
                return _corner(exact.shape, tuple(map(int, first)))
            passed += slab.size
    return None


def _is_rounded(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[np.bool_]:
    with np.errstate(all="ignore"):
        return np.asarray(np.isfinite(values) & (values.astype(dtype).astype(values.dtype) != values))


def _narrows(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    return is_floating(source) and is_floating(target) and not is_lossless(source, target)


def _corner(shape: tuple[int, ...], start: tuple[int, ...]) -> list[slice]:
    """A region of about `_SAMPLE_ELEMENTS` that holds the index `start`, with its last axes as whole as they fit."""
    corner, room = [], _SAMPLE_ELEMENTS
    for size, index in zip(reversed(shape), reversed(start), strict=True):
        length = min(size, room)
        first = min(index, size - length)
        corner.append(slice(first, first + length))
        room = max(1, room // max(size, 1))
    return corner[::-1]


def _wide(tensor: LazyTensor, region: list[slice]) -> LazyTensor:
    return tensor.region(region).astype(np.float64)


def _erased(base: NDArray[Any], new: NDArray[Any], dtype: np.dtype[Any]) -> tuple[float, float]:
    """The share of the values that training moved, and the share of that movement that rounding undoes."""
    with np.errstate(all="ignore"):
        distance = np.abs(new - base)
        rounded_base = widened(base.astype(dtype))
        noise = _NOISE * np.abs(base).max(initial=0, where=np.isfinite(base))
        # A value that was only rounded on its way in has not been trained.
        moved = np.isfinite(distance) & (distance > noise) & (new != rounded_base)
        returned = moved & (widened(new.astype(dtype)) == rounded_base)
    if not moved.any():
        return 0, 0
    return float(moved.mean()), float(distance[returned].sum() / distance[moved].sum())
