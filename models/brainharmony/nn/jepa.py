"""The pretraining objective: predict the target encoder's tokens from a part of the signal."""

from typing import Self, Unpack

import flax.linen as nn
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array, lax
from jax.typing import ArrayLike

from brainharmony.data.geometry import Geometry
from brainharmony.errors import InputError
from brainharmony.nn.encoder import Encoder, cut_windows
from brainharmony.nn.masks import as_indices
from brainharmony.nn.network import ComputeOptions, Size
from brainharmony.nn.predictor import Predictor


class Jepa(nn.Module, kw_only=True):
    """An online encoder, a predictor that shares its positions, and a target encoder.

    Each encoder's parameters sit under its attribute's name, and fit that encoder alone too. `init` starts
    the target encoder as a copy of the online one.

    Attributes:
        encoder: The online encoder, which sees the context tokens and is trained.
        predictor: The network that predicts the target tokens from the context's.
        target_encoder: The averaged encoder, whose tokens are the ones to predict.

    Examples:
        >>> model = bh.Jepa.preset("base")
        >>> model.encoder.width, model.predictor.width
        (768, 384)
    """

    encoder: Encoder
    predictor: Predictor
    target_encoder: Encoder

    @classmethod
    def preset(cls, size: Size, *, geometry: Geometry | None = None, **options: Unpack[ComputeOptions]) -> Self:
        """Build the `"small"`, `"base"` or `"large"` model."""
        predictor = Predictor.preset(size, geometry=geometry, **options)
        encoder = Encoder.preset(size, geometry=geometry, predictor_width=predictor.width, **options)
        return cls(encoder=encoder, predictor=predictor, target_encoder=encoder)

    def __post_init__(self) -> None:
        # Flax would give one module under two attributes a single set of parameters.
        if self.target_encoder is self.encoder:
            object.__setattr__(self, "target_encoder", self.encoder.copy(parent=None))
        super().__post_init__()

    def __call__(
        self,
        signal: ArrayLike,
        context: ArrayLike,
        target: ArrayLike,
        patch_size: int | None = None,
        valid: ArrayLike | None = None,
        *,
        train: bool = False,
    ) -> Array:
        """Return each sample's smooth L1 loss over its valid `target` tokens, `[batch]`.

        The arguments are those of `Encoder` and `Predictor`. No gradient reaches the target encoder.
        """
        geometric = self.encoder.geometry is not None
        if geometric and self.encoder.predictor_width != self.predictor.width:
            raise InputError(f"the encoder shares its positions, so give it predictor_width={self.predictor.width}")
        batch, regions, time_patches, _ = cut_windows(self.encoder, signal, patch_size).shape
        seen = self.encoder(signal, patch_size, valid, context, train=train)
        shared = self.encoder.pos_embed if geometric else None
        guess = self.predictor(seen, context, target, time_patches, valid, train=train, positions=shared)
        if self.is_initializing() and not self.has_variable("params", "target_encoder"):
            self.target_encoder(signal, patch_size)
            online, fresh = (flatten_dict(part.variables["params"]) for part in (self.encoder, self.target_encoder))
            copied = {path: jnp.copy(online.get(path, leaf)) for path, leaf in fresh.items()}
            self.put_variable("params", "target_encoder", unflatten_dict(copied))

        wanted = as_indices("target", target, batch, regions * time_patches)
        truth = self.target_encoder(signal, patch_size, valid)[:, int(self.target_encoder.class_token) :]
        truth = jnp.take_along_axis(lax.stop_gradient(truth), wanted[..., None], axis=1)
        truth = truth.astype(jnp.promote_types(truth.dtype, jnp.float32))
        truth = (truth - truth.mean(axis=-1, keepdims=True)) * lax.rsqrt(truth.var(axis=-1, keepdims=True) + 1e-5)

        distance = jnp.abs(guess - truth)
        losses = jnp.where(distance < 1, distance**2 / 2, distance - 0.5).mean(axis=-1)
        if valid is None:
            return losses.sum(axis=-1) / max(wanted.shape[1], 1)
        counted = jnp.take_along_axis(jnp.asarray(valid).astype(bool), wanted, axis=1)
        return losses.sum(axis=-1, where=counted) / jnp.maximum(counted.sum(axis=-1), 1)
