"""The encoder of T1-weighted volumes."""

import math

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import Array
from jax.typing import ArrayLike

from brainharmony.data.volumes import RELEASED_SHAPE
from brainharmony.errors import InputError
from brainharmony.nn.masks import known_values
from brainharmony.nn.network import Network
from brainharmony.nn.patches import PatchEmbed


class T1Encoder(Network, kw_only=True):
    """Turns a volume into one token per cube, last axis fastest. Outside `jit`, a NaN voxel is an error.

    It also has the attributes that all networks share, such as `width`, `depth` and `heads`, which `Encoder` lists.

    Attributes:
        patch_shape: The size of a cube, in voxels.
        tokens: The number of cubes in a volume: 1,200 for 160 x 192 x 160.
        volume_shape: The only shape to accept. By default, swapped axes are refused only at the released size.

    Examples:
        >>> import jax
        >>> model = bh.T1Encoder(width=16, depth=1, heads=2, patch_shape=(4, 4, 4), tokens=8)
        >>> jax.eval_shape(model.init_with_output, jax.random.key(0), np.ones((1, 1, 8, 8, 8)))[0].shape
        (1, 8, 16)
    """

    patch_shape: tuple[int, ...] = (16, 16, 16)
    tokens: int = 1200
    volume_shape: tuple[int, ...] | None = None

    @nn.compact
    def __call__(self, volume: ArrayLike, *, train: bool = False) -> Array:
        """Encode `[batch, 1, x, y, z]` as `[batch, tokens, width]`."""
        array = jnp.asarray(volume)
        if array.ndim != 5 or array.shape[1] != 1:
            raise InputError(f"the volume has shape {array.shape}, but must be (batch, 1, x, y, z)")
        voxels = math.prod(self.patch_shape)
        ragged = any(side % step for side, step in zip(array.shape[2:], self.patch_shape, strict=True))
        if ragged or math.prod(array.shape[2:]) != self.tokens * voxels:
            raise InputError(
                f"a volume of {array.shape[2:]} does not divide into {self.tokens} cubes of {self.patch_shape}"
            )
        shape = tuple(self.volume_shape or (RELEASED_SHAPE if has_released_size(self) else array.shape[2:]))
        if array.shape[2:] != shape and (self.volume_shape or sorted(array.shape[2:]) == sorted(shape)):
            raise InputError(
                f"the volume is {array.shape[2:]}, but the positions are for {shape}; are its axes swapped? "
                "For a model that was trained on this shape, set volume_shape"
            )
        if not np.isfinite(known_values(volume)).all():
            raise InputError("the volume holds a NaN or infinite voxel, which would reach every token")
        sides = dict(zip("ijk", self.patch_shape, strict=True))
        cubes = rearrange(array, "b 1 (x i) (y j) (z k) -> b (x y z) (i j k)", **sides)
        x = PatchEmbed(width=self.width, length=voxels, **self.settings_for("patch_embed"))(cubes)
        x = self.prepend_class_token(x) + self.table("pos_embed", 1, 1 + self.tokens)
        return self.layer_norm("norm")(self.run_blocks(x, None, train)[:, 1:])


def has_released_size(model: T1Encoder) -> bool:
    return model.tokens * math.prod(model.patch_shape) == math.prod(RELEASED_SHAPE)
