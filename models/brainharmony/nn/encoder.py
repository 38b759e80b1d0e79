"""The fMRI encoder."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from brainharmony.data.geometry import Geometry
from brainharmony.errors import InputError
from brainharmony.nn.block import names_below
from brainharmony.nn.masks import as_indices, as_mask, mark_valid, without_nan_padding
from brainharmony.nn.network import Network
from brainharmony.nn.patches import PatchEmbed
from brainharmony.nn.positions import Positions


class Encoder(Network, kw_only=True):
    """Turns fMRI time series into one token per region and time window.

    Attributes:
        geometry: The regions' position tables, or None for sine-cosine positions.
        patch_size: The window length, in samples, that the weights are for.
        class_token: Whether a class token leads the output.
        predictor_width: The width of the predictor that shares this encoder's positions, if any.
        regions: The number of regions that a checkpoint with sine-cosine positions stores. It limits no input.
        width: The number of features in a token.
        depth: The number of blocks.
        heads: The number of attention heads.
        mlp_width: The hidden width of each MLP; four times `width` by default.
        remat: Whether to recompute each block in the backward pass. By default it is done past 4,096 tokens.
        drop_path: The rate of stochastic depth at the last block, when called with `train=True`.
        attention: `"chunked"`, `"cudnn"`, or None to choose by backend and dtype.
        dtype: The dtype to compute in. Parameters and the residual stream keep their own.
        precision: The precision of matrix products.
        without_bias: The dotted names of the linear layers that have no bias.

    Examples:
        >>> import jax
        >>> model = bh.Encoder.preset("small", depth=1)
        >>> signal = np.zeros((1, 10, 3 * 48), np.float32)
        >>> jax.eval_shape(model.init_with_output, jax.random.key(0), signal)[0].shape
        (1, 30, 384)
    """

    geometry: Geometry | None = None
    patch_size: int = 48
    class_token: bool = False
    predictor_width: int | None = None
    regions: int | None = None

    def setup(self) -> None:
        self.pos_embed = Positions(
            geometry=self.geometry,
            encoder_width=self.width,
            predictor_width=self.predictor_width,
            precision=self.precision,
            without_bias=names_below(self.without_bias, "pos_embed"),
        )

    @nn.compact
    def __call__(
        self,
        signal: ArrayLike,
        patch_size: int | None = None,
        valid: ArrayLike | None = None,
        keep: ArrayLike | None = None,
        *,
        train: bool = False,
    ) -> Array:
        """Return `[batch, tokens, width]`. Token `r * windows + t` is window t of region r.

        Args:
            signal: `[batch, regions, samples]`, or with an axis of length 1 after the batch.
            patch_size: Samples per window, where that differs from the weights'. Static under `jit`.
            valid: `[batch, tokens]`, False for padding.
            keep: `[batch, count]`, the indices of the only tokens to encode.
            train: Apply stochastic depth, which needs a `dropout` key.
        """
        windows = cut_windows(self, signal, patch_size)
        batch, regions, time_patches, samples = windows.shape
        tokens = regions * time_patches
        mask = None if valid is None else as_mask(valid, batch, tokens)
        embed = PatchEmbed(width=self.width, length=self.patch_size, **self.settings_for("patch_embed"))
        x = embed(without_nan_padding(windows.reshape(batch, tokens, samples), mask))
        x += self.pos_embed.for_encoder(jnp.arange(tokens), time_patches)
        if keep is not None:
            kept = as_indices("keep", keep, batch, tokens)
            if not kept.size:
                raise InputError("keep is empty, but the encoder needs at least one token")
            x = jnp.take_along_axis(x, kept[..., None], axis=1)
            mask = None if mask is None else jnp.take_along_axis(mask, kept, axis=1)
        if self.class_token:
            x, mask = self.prepend_class_token(x), mark_valid(mask, before=1)
        return self.layer_norm("norm")(self.run_blocks(x, mask, train))


def cut_windows(encoder: Encoder, signal: ArrayLike, patch_size: int | None) -> Array:
    """Check the signal, and reshape it to `[batch, regions, windows, samples]`."""
    array = jnp.asarray(signal)
    if array.ndim == 4 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 3 or array.size == 0:
        raise InputError(f"the signal has shape {array.shape}, but must be (batch, regions, samples)")
    batch, regions, samples = array.shape
    if encoder.geometry is not None and regions != encoder.geometry.regions:
        raise InputError(f"the signal has {regions} regions, but the geometry has {encoder.geometry.regions}")
    length = encoder.patch_size if patch_size is None else patch_size
    if not isinstance(length, int | np.integer):
        raise InputError("patch_size must be a Python int; under jit, name it in static_argnames")
    if length < 1 or samples % length:
        raise InputError(
            f"the signal's {samples} samples do not divide into windows of {length}; "
            "pad it with zeros, as pad_scan does"
        )
    return array.reshape(batch, regions, samples // length, length)
