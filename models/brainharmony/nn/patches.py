"""Embedding windows of a signal, or cubes of a volume, as tokens."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from brainharmony.nn.block import Layers


class PatchEmbed(Layers, kw_only=True):
    """A dense layer `proj` on patches of `length` values, which also takes windows of any other length."""

    width: int
    length: int

    @nn.compact
    def __call__(self, patches: Array) -> Array:
        if patches.shape[-1] != self.length:
            # (x @ pinv(M)) @ kernel is x @ (pinv(M) @ kernel): the resized kernel, with the weights untouched.
            inverse = np.linalg.pinv(resize_matrix(self.length, patches.shape[-1]))
            patches = jnp.matmul(patches, inverse, precision=lax.Precision.HIGHEST)
        return self.linear("proj", self.width)(patches)


def resize_matrix(old: int, new: int) -> NDArray[np.float64]:
    """Row i is the i-th unit vector of length `old`, resized to `new` by antialiased cubic interpolation.

    This is `jax.image.resize` of the identity, in float64 because the matrix is then inverted.
    """
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    x = np.abs(np.arange(old)[:, None] - centres) / max(old / new, 1)
    near, far = (1.5 * x - 2.5) * x**2 + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
    weights: NDArray[np.float64] = np.select([x < 1, x < 2], [near, far])
    weights /= weights.sum(axis=0)
    return weights
