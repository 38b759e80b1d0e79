"""The input to run the JAX model on, which must be the one that PyTorch was given."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from fluximport.dataflow.execution import as_working
from fluximport.parity.recording import ROOT, Array, Recording
from fluximport.targets import Blueprint
from fluximport.targets.leaves import is_array
from fluximport.targets.trees import is_random_key


def examples_to_try(example: Blueprint, recording: Recording) -> list[Blueprint]:
    """The example as it is and, where it differs from the recorded input, with that in its place."""
    recorded = [as_working(array) for call in recording.calls if call.module == ROOT for array in call.inputs]
    leaves, structure = jax.tree.flatten((example.args, dict(example.kwargs)))
    arrays = {at: leaf for at, leaf in enumerate(leaves) if is_array(leaf) and not is_random_key(leaf)}
    is_genuine = False
    for at, leaf in list(arrays.items()):
        if (same := next((n for n, array in enumerate(recorded) if _has_values_of(leaf, array)), None)) is not None:
            del arrays[at], recorded[same]
            is_genuine |= not _is_placeholder(leaf)
    # Beside the real input, a mask of ones is meant as it is.
    arrays = {at: leaf for at, leaf in arrays.items() if not is_genuine or isinstance(leaf, jax.ShapeDtypeStruct)}
    replaced = []
    for at, leaf in arrays.items():
        for number, array in enumerate(recorded):
            if (fitted := _fitted(array, leaf)) is not None:
                leaves[at] = jax.numpy.asarray(fitted.astype(leaf.dtype))
                replaced.append(leaf)
                del recorded[number]
                break
    if not replaced:
        return [example]
    args, kwargs = jax.tree.unflatten(structure, leaves)
    filled = replace(example, args=args, kwargs=kwargs)
    return [filled] if any(map(_is_placeholder, replaced)) else [example, filled]


def _is_placeholder(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct) or not leaf.size or bool(np.ptp(_numbers(leaf)) == 0)


def _numbers(array: Any) -> Array:
    return np.asarray(array).astype(np.float64)


def _has_values_of(leaf: Any, array: Array) -> bool:
    if isinstance(leaf, jax.ShapeDtypeStruct) or leaf.size != array.size:
        return False
    return bool(
        np.allclose(
            np.sort(_numbers(leaf), None), np.sort(_numbers(array), None), rtol=1e-2 * (array.dtype.kind == "f")
        )
    )


def _fitted(array: Array, leaf: Any) -> Array | None:
    """The recorded input in the example's layout: as it is or with channels last, and of any batch and length."""
    if (array.dtype.kind == "f") != (as_working(np.zeros((), leaf.dtype)).dtype.kind == "f") or not array.ndim:
        return None
    if array.ndim == len(leaf.shape) + 1 and len(array) == 1:
        array = array[0]
    views = [array] if array.ndim < 3 else [array, np.moveaxis(array, 1, -1)][:: -1 if array.ndim > 3 else 1]
    views = [view for view in views if view.ndim == len(leaf.shape)]
    for shared in (slice(None), slice(1, None), slice(2, None)):
        for view in views:
            if view.shape[shared] == leaf.shape[shared] and (view.shape[shared] or array.dtype.kind != "f"):
                return view
    return None
