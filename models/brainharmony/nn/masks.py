"""The masks and token indices that the models take."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpy.typing import NDArray

from brainharmony.errors import InputError


def known_values(array: ArrayLike) -> NDArray[np.generic]:
    """The array's values, for a check. The result is empty under `jit`, or for an array across processes."""
    leaves = jax.tree.leaves(array)
    if any(isinstance(a, jax.core.Tracer) or not getattr(a, "is_fully_addressable", True) for a in leaves):
        return np.empty(0, np.int32)
    return np.asarray(array)


def as_mask(valid: ArrayLike, batch: int, tokens: int | None = None) -> Array:
    mask = jnp.asarray(valid)
    if mask.ndim != 2 or len(mask) != batch or tokens not in (None, mask.shape[1]):
        raise InputError(f"valid has shape {mask.shape}, but must be ({batch}, {tokens or 'tokens'})")
    if mask.dtype != bool and not np.isin(known_values(valid), (0, 1)).all():
        raise InputError("valid must be True or 1 for a token, and False or 0 for padding; is it an additive mask?")
    return mask.astype(bool)


def as_indices(name: str, indices: ArrayLike, batch: int, tokens: int | None) -> Array:
    """Check indices of shape `[batch, count]`. `tokens` is the number that they choose among, if it is known."""
    array = jnp.asarray(indices)
    if array.ndim != 2 or len(array) != batch or not jnp.issubdtype(array.dtype, jnp.integer):
        raise InputError(
            f"{name} is {array.dtype} of shape {array.shape}, but must be token indices of shape ({batch}, count)"
        )
    known = known_values(indices).astype(np.int64)
    if (outside := known[(known < 0) | (known >= (tokens or np.inf))]).size:
        last = f" to {tokens - 1}" if tokens else ""
        raise InputError(f"{name} holds the index {outside[0]}, but the tokens count from 0{last}")
    return array


def without_nan_padding(x: Array, valid: Array | None) -> Array:
    """Set what is not finite in invalid tokens to zero. No output depends on it, but it would reach the gradients."""
    return x if valid is None else jnp.where(valid[..., None] | jnp.isfinite(x), x, 0)


def mark_valid(valid: Array | None, *, before: int = 0, after: int = 0) -> Array | None:
    """Extend a mask over extra tokens, which are always valid."""
    return None if valid is None else jnp.pad(valid, [(0, 0), (before, after)], constant_values=True)
