"""Position vectors of fMRI tokens: a half for the time window, and a half for the brain region."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from brainharmony.data.geometry import Geometry
from brainharmony.errors import InputError
from brainharmony.nn.block import Layers


def sincos(position: Array, features: int) -> Array:
    """Return `[sin(position·ω), cos(position·ω)]` along a new last axis."""
    if features % 2:
        raise InputError(f"sine-cosine positions need a width that divides by 4, not {2 * features}")
    turns = 10000.0 ** (-np.arange(features // 2) / (features // 2)) / (2 * np.pi)
    # A float32 angle near 400 is off by 3e-5. The product with a short `coarse` is exact, so its whole
    # turns can be dropped before anything is rounded.
    coarse = np.round(turns * 4096) / 4096
    steps = position[..., None].astype(float)
    angle = 2 * np.pi * (steps * coarse % 1 + steps * (turns - coarse))
    return jnp.concatenate([jnp.sin(angle), jnp.cos(angle)], axis=-1)


class Positions(Layers, kw_only=True):
    """The position module that an encoder and its predictor share. It learns only with a geometry."""

    geometry: Geometry | None
    encoder_width: int
    predictor_width: int | None

    def setup(self) -> None:
        self.grad_proj = self.linear("grad_proj", self.encoder_width // 2)
        self.geo_harm_proj = self.linear("geo_harm_proj", self.encoder_width // 2)
        if self.predictor_width is not None:
            self.decoder_pos_embed_proj = self.linear("decoder_pos_embed_proj", self.predictor_width // 2)

    def for_encoder(self, tokens: Array, time_patches: int) -> Array:
        """The encoder's position vector for each token index."""
        if self.is_initializing() and self.predictor_width is not None:
            # An encoder carries its predictor's projection, as it does in a checkpoint.
            self.for_predictor(tokens, time_patches)
        regions = None if self.geometry is None else self._regions(self.geometry)
        return _join_halves(tokens, time_patches, regions, self.encoder_width)

    def for_predictor(self, tokens: Array, time_patches: int) -> Array:
        """The predictor's position vector for each token index."""
        assert self.predictor_width is not None
        regions = None
        if self.geometry is not None:
            regions = self.decoder_pos_embed_proj(lax.stop_gradient(self._regions(self.geometry)))
        return _join_halves(tokens, time_patches, regions, self.predictor_width)

    @nn.nowrap
    def _regions(self, geometry: Geometry) -> Array:
        mixed: Array = (self.grad_proj(geometry.gradients) + self.geo_harm_proj(geometry.eigenmodes)) / 2
        return 2 * (mixed - mixed.min()) / (mixed.max() - mixed.min()) - 1


def _join_halves(tokens: Array, time_patches: int, regions: Array | None, width: int) -> Array:
    region, time = jnp.divmod(tokens, time_patches)
    time_half = _rows(sincos(jnp.arange(time_patches), width // 2), time)
    region_half = sincos(region, width // 2) if regions is None else _rows(regions, region)
    # Under `jit` an index cannot be refused, and a negative one names no position.
    return jnp.where(tokens[..., None] < 0, jnp.nan, jnp.concatenate([time_half, region_half], axis=-1))


def _rows(table: Array, indices: Array) -> Array:
    """An index past the last row gives NaN, where plain indexing would silently repeat that row."""
    sharding = jax.typeof(indices).sharding
    return table.at[indices].get(mode="fill", out_sharding=sharding if sharding.mesh.explicit_axes else None)
