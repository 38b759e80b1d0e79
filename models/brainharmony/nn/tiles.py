"""Cutting `[..., tokens, features]` into tiles to loop over, and putting them together again."""

import jax.numpy as jnp
from jax import Array


def split_tokens(array: Array, most: int) -> Array:
    """Cut the tokens into equal tiles along a new first axis, with as little zero padding as will do."""
    *batch, tokens, features = array.shape
    fewest = -(-tokens // most)
    # A few more tiles are better than padding, which costs attention a mask.
    exact = (count for count in range(fewest, fewest + fewest // 4 + 2) if tokens % (16 * count) == 0)
    count = 1 if fewest == 1 else next(exact, fewest)
    # A multiple of 16 fills whole vector registers. A lone tile is left unpadded.
    size = tokens if count == 1 else -(-tokens // (16 * count)) * 16
    padded = jnp.pad(array, [(0, 0)] * len(batch) + [(0, count * size - tokens), (0, 0)])
    return jnp.moveaxis(padded.reshape(*batch, count, size, features), -3, 0)


def join_tokens(tiles: Array, tokens: int) -> Array:
    _, *batch, _, features = tiles.shape
    return jnp.moveaxis(tiles, 0, -3).reshape(*batch, -1, features)[..., :tokens, :]
