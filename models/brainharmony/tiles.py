"""Cutting `[..., tokens, features]` into tiles to loop over, and putting them together again."""

import jax.numpy as jnp
from jax import Array


def split_tokens(array: Array, most: int) -> Array:
    """Cut the tokens into equal tiles along a new first axis, with as little zero padding as will do."""
    *batch, tokens, features = array.shape
    count = -(-tokens // most)
    # Whole vector registers, where there is more than one tile.
    size = tokens if count == 1 else -(-tokens // (16 * count)) * 16
    padded = jnp.pad(array, [(0, 0)] * len(batch) + [(0, count * size - tokens), (0, 0)])
    return jnp.moveaxis(padded.reshape(*batch, count, size, features), -3, 0)


def join_tokens(tiles: Array, tokens: int) -> Array:
    _, *batch, _, features = tiles.shape
    return jnp.moveaxis(tiles, 0, -3).reshape(*batch, -1, features)[..., :tokens, :]
