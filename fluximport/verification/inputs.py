"""The input to run the JAX model on, which must be the one that PyTorch was given.

A blueprint may hold that input, or only stand-ins for it: shapes, zeros, or other values. A wrong guess here cannot
verify a wrong port, since the outputs would differ.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluximport.dataflow.widening import is_narrow
from fluximport.parity.recording import Array, TorchRun
from fluximport.targets import Blueprint
from fluximport.targets.leaves import is_array
from fluximport.targets.trees import is_random_key
from fluximport.tensors import is_floating

# The blueprint may hold a 16-bit copy of the input.
_ROUNDING = 1e-2


@dataclass(frozen=True, eq=False)
class _Unrounded(Blueprint):
    """A blueprint that holds its 16-bit arguments in float32, and casts them in the program, where widening sees it."""

    casts: tuple[Any, ...] = ()
    """For each leaf of the arguments, the 16-bit dtype that the model expects, or None."""

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        leaves, structure = jax.tree.flatten(super().arguments())
        pairs = zip(leaves, self.casts, strict=True)
        cast = [leaf if dtype is None else jnp.asarray(leaf).astype(dtype) for leaf, dtype in pairs]
        args, kwargs = jax.tree.unflatten(structure, cast)
        return args, kwargs


def examples_to_try(example: Blueprint, run: TorchRun) -> list[Blueprint]:
    """The example as it is and, where it differs from the recorded input, with that in its place."""
    if isinstance(example, _Unrounded):
        return [example]
    leaves = jax.tree.leaves((example.args, dict(example.kwargs)))
    arrays = {place: leaf for place, leaf in enumerate(leaves) if is_array(leaf) and not is_random_key(leaf)}
    genuine, left = _recorded_among(arrays, list(run.inputs.values()))
    stand_ins = {place: leaf for place, leaf in arrays.items() if place not in genuine}
    if not all(_is_placeholder(arrays[place]) for place in genuine):
        # Beside the real input, a mask of ones is meant as it is.
        stand_ins = {place: leaf for place, leaf in stand_ins.items() if isinstance(leaf, jax.ShapeDtypeStruct)}
    replaced = _replacements(stand_ins, left)

    filled = _with_arrays(example, genuine | replaced)
    if not replaced or any(_is_placeholder(arrays[place]) for place in replaced):
        return [filled]
    return [_with_arrays(example, genuine), filled]


def _recorded_among(arrays: Mapping[int, Any], recorded: Sequence[Array]) -> tuple[dict[int, Array], list[Array]]:
    """The example's arrays that are recorded inputs, by place, and the recorded inputs that are left."""
    genuine, left = {}, list(recorded)
    for place, leaf in arrays.items():
        for number, array in enumerate(left):
            if _has_values_of(leaf, array):
                genuine[place] = _unrounded(leaf, left.pop(number))
                break
    return genuine, left


def _replacements(stand_ins: Mapping[int, Any], recorded: Sequence[Array]) -> dict[int, Array]:
    """For each stand-in, the first recorded input that fits it and that no other has taken."""
    replaced, left = {}, list(recorded)
    for place, leaf in stand_ins.items():
        for number, array in enumerate(left):
            if (fitted := _in_layout_of(leaf, array)) is not None:
                replaced[place] = fitted
                del left[number]
                break
    return replaced


def _with_arrays(example: Blueprint, arrays: dict[int, Array]) -> Blueprint:
    leaves, structure = jax.tree.flatten((example.args, dict(example.kwargs)))
    casts = tuple(leaf.dtype if is_array(leaf) and is_narrow(leaf.dtype) else None for leaf in leaves)
    for place, leaf in enumerate(leaves):
        if place in arrays and arrays[place] is not leaf:
            values = arrays[place].astype(leaf.dtype if casts[place] is None else np.float32)
            leaves[place] = jax.device_put(values, _mesh_sharding(leaf))
        elif casts[place] is not None and not isinstance(leaf, jax.ShapeDtypeStruct):
            leaves[place] = leaf.astype(np.float32)
    args, kwargs = jax.tree.unflatten(structure, leaves)
    return _Unrounded(example.module, args, kwargs, example.rngs, example.call, casts)


def _mesh_sharding(leaf: Any) -> Any:
    sharding = getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, jax.sharding.NamedSharding) else None


def _is_placeholder(leaf: Any) -> bool:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return True
    values = np.asarray(leaf).ravel()
    return bool((values == values[:1]).all())


def _has_values_of(leaf: Any, array: Array) -> bool:
    """Whether the leaf is the recorded array, in any layout."""
    if isinstance(leaf, jax.ShapeDtypeStruct) or leaf.size != array.size:
        return False
    ours, theirs = (np.sort(np.asarray(values).real.astype(np.float64), axis=None) for values in (leaf, array))
    return bool(np.allclose(ours, theirs, rtol=_ROUNDING if is_floating(array.dtype) else 0, atol=1e-7))


def _unrounded(leaf: Any, array: Array) -> Any:
    """The recorded array in the leaf's layout, if the leaf is a 16-bit copy of that. Otherwise the leaf."""
    for view in _layouts(array, len(leaf.shape)) if is_narrow(leaf.dtype) else []:
        if np.array_equal(view.astype(leaf.dtype), leaf):
            return view
    return leaf


def _layouts(array: Array, rank: int) -> list[Array]:
    """The array as it is and with channels last, the likelier first. A batch of one may be left out."""
    views = [array]
    if array.ndim >= 3:
        channels_last = np.moveaxis(array, 1, -1)
        views = [channels_last, array] if array.ndim > 3 else [array, channels_last]
    if array.ndim == rank + 1 and len(array) == 1:
        # Models that take one example at a time, as Equinox's do, keep channels first.
        return [view[0] for view in sorted(views, key=lambda view: view is not array)]
    return views if array.ndim == rank else []


def _in_layout_of(leaf: Any, array: Array) -> Array | None:
    """The recorded array in the layout of a stand-in, which may have another batch size and length."""
    is_float = is_floating(array.dtype)
    if is_float != is_floating(np.dtype(leaf.dtype)):
        return None
    for free_axes in (0, 1, 2):
        for view in _layouts(array, len(leaf.shape)):
            features = view.shape[free_axes:]
            if features == leaf.shape[free_axes:] and (features or not is_float or not free_axes):
                return view
    return None
