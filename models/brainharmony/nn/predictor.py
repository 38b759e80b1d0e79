"""The predictor, which guesses the tokens that the encoder did not see."""

from typing import Any, Self

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from brainharmony.data.geometry import Geometry
from brainharmony.errors import InputError
from brainharmony.nn.block import names_below
from brainharmony.nn.masks import as_indices, as_mask, mark_valid
from brainharmony.nn.network import Network, Size, for_each_sample, preset_sizes
from brainharmony.nn.positions import Positions


class Predictor(Network, kw_only=True):
    """Predicts the encoder's tokens at `target` from its tokens at `context`.

    It also has the attributes that all networks share, such as `width`, `depth` and `heads`, which `Encoder` lists.

    Attributes:
        encoder_width: The width of the tokens that it reads and predicts.
        geometry: The regions' position tables, or None for sine-cosine positions.

    Examples:
        >>> predictor = bh.Predictor.preset("base")
        >>> predictor.width, predictor.depth, predictor.encoder_width
        (384, 6, 768)
    """

    encoder_width: int
    geometry: Geometry | None = None

    @classmethod
    def preset(cls, size: Size, **fields: Any) -> Self:
        """Build the predictor for the `"small"`, `"base"` or `"large"` encoder: 384 wide, and half as deep."""
        encoder = preset_sizes(size)
        sizes = {"width": 384, "depth": encoder["depth"] // 2, "encoder_width": encoder["width"]}
        return super().preset(size, **{**sizes, **fields})

    def setup(self) -> None:
        self.predictor_pos_embed = Positions(
            geometry=self.geometry,
            encoder_width=self.encoder_width,
            predictor_width=self.width,
            precision=self.precision,
            without_bias=names_below(self.without_bias, "predictor_pos_embed"),
        )

    @nn.compact
    def __call__(
        self,
        context_tokens: ArrayLike,
        context: ArrayLike,
        target: ArrayLike,
        time_patches: int,
        valid: ArrayLike | None = None,
        *,
        train: bool = False,
        positions: Positions | None = None,
    ) -> Array:
        """Return `[batch, targets, encoder_width]`.

        Args:
            context_tokens: The encoder's output for `keep=context`, with its class token if it has one.
            context: `[batch, count]`, the indices of those tokens.
            target: `[batch, targets]`, the indices of the tokens to predict.
            time_patches: The number of windows per region. Static under `jit`.
            valid: `[batch, tokens]` over the whole signal, False for padding.
            train: Apply stochastic depth, which needs a `dropout` key.
            positions: An encoder's position module, to use instead of the predictor's own copy.
        """
        tokens = jnp.asarray(context_tokens)
        batch = len(tokens)
        if isinstance(time_patches, Array) or time_patches < 1:
            raise InputError("time_patches must be a positive Python int: name it in jit's static_argnames")
        total = None if self.geometry is None else self.geometry.regions * time_patches
        mask = None if valid is None else as_mask(valid, batch, total)
        if mask is not None and (total := mask.shape[1]) % time_patches:
            raise InputError(f"valid covers {total} tokens, which is no whole number of regions of {time_patches}")
        seen, wanted = as_indices("context", context, batch, total), as_indices("target", target, batch, total)
        count = seen.shape[1]
        if tokens.shape[1:] not in [(count, self.encoder_width), (count + 1, self.encoder_width)]:
            raise InputError(
                f"context_tokens has shape {tokens.shape}, but context calls for "
                f"{(batch, count, self.encoder_width)}, or one row more with a class token"
            )
        class_tokens = tokens.shape[1] - count
        indices = jnp.concatenate([seen, wanted], axis=1)
        if mask is not None:
            mask = mark_valid(jnp.take_along_axis(mask, indices, axis=1), before=class_tokens)

        x = self.linear("predictor_embed", self.width)(tokens)
        x = jnp.concatenate([x, for_each_sample(self.table("mask_token", 1, 1), x, wanted.shape[1])], axis=1)
        vectors = (positions or self.predictor_pos_embed).for_predictor(indices, time_patches)
        x += jnp.pad(vectors, [(0, 0), (class_tokens, 0), (0, 0)])
        x = self.run_blocks(x, mask, train, prefix="predictor_blocks")
        x = self.layer_norm("predictor_norm")(x[:, tokens.shape[1] :])
        return self.linear("predictor_proj", self.encoder_width)(x)
