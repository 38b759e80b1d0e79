"""The harmonizer, which fuses fMRI and T1 tokens into a few hub tokens, and the classifier built on it."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from brainharmony.errors import InputError
from brainharmony.nn.block import Layers
from brainharmony.nn.masks import as_mask, mark_valid, without_nan_padding
from brainharmony.nn.network import Network, for_each_sample


class FusionNetwork(Network, kw_only=True):
    """The trunk of the harmonizer and the classifier.

    Attributes:
        tokens: The number of fMRI and T1 tokens together.
        latents: The number of latent tokens.
        input_width: The input's width where a layer `pre_map` maps it to `width`; otherwise None.
    """

    tokens: int = 8400
    latents: int = 128
    input_width: int | None = None

    @nn.nowrap
    def fuse(self, tokens: ArrayLike, valid: ArrayLike | None, train: bool) -> Array:
        """Return the class token and the latent tokens after the blocks."""
        x = jnp.asarray(tokens)
        expected = (self.tokens, self.input_width or self.width)
        if x.shape[1:] != expected:
            raise InputError(
                f"tokens has shape {x.shape}, but must be (batch, {expected[0]}, {expected[1]}): "
                "the fMRI tokens, padding included, then the T1 tokens"
            )
        mask = None
        if valid is not None:
            mask = as_mask(valid, len(x))
            if mask.shape[1] > self.tokens:
                raise InputError(f"valid covers {mask.shape[1]} tokens, but there are only {self.tokens}")
            mask = mark_valid(mask, after=self.tokens - mask.shape[1])
            x, mask = without_nan_padding(x, mask), mark_valid(mask, before=1, after=self.latents)
        if self.input_width is not None:
            x = self.linear("pre_map", self.width)(x)
        x = self.prepend_class_token(x) + self.table("pos_embed", 1, 1 + self.tokens)
        latents = self.table("latent_tokens", self.latents)
        latents += self.table("enc_latent_token_positional_embedding", self.latents)
        x = jnp.concatenate([x, for_each_sample(latents, x, self.latents)], axis=1)
        x = self.run_blocks(x, mask, train)
        return jnp.concatenate([x[:, :1], x[:, 1 + self.tokens :]], axis=1)


class Harmonizer(FusionNetwork, kw_only=True):
    """Fuses a subject's fMRI and T1 tokens into the hub: a class token, then the latent tokens.

    It also has the attributes that all networks share, such as `width`, `depth` and `heads`, which `Encoder` lists.

    Attributes:
        tokens: The number of input tokens: those of the fMRI scan, and then those of the T1 volume.
        latents: The number of latent tokens.
        input_width: The input's width, if a layer `pre_map` maps it to `width`.

    Examples:
        >>> import jax
        >>> model = bh.Harmonizer(width=16, depth=1, heads=2, tokens=10, latents=3)
        >>> jax.eval_shape(model.init_with_output, jax.random.key(0), np.ones((1, 10, 16)))[0].shape
        (1, 4, 16)
    """

    @nn.compact
    def __call__(self, tokens: ArrayLike, valid: ArrayLike | None = None, *, train: bool = False) -> Array:
        """Return `[batch, 1 + latents, width]`. `valid` covers the fMRI tokens, which come first."""
        return self.layer_norm("norm")(self.fuse(tokens, valid, train))


class Classifier(FusionNetwork, kw_only=True):
    """The harmonizer with a head. It has the attributes of `Harmonizer` too.

    Attributes:
        classes: The number of logits.
        pooled: Read the mean of the latent tokens, through `fc_norm`; otherwise the class token, through `norm`.
        head_widths: The hidden widths of the head, with ReLU after each; empty for one linear layer.
        class_names: What the classes are called, if that is known. A single logit has two.
        regression: Whether the single output is a quantity, such as an age, and no logit.

    Examples:
        >>> import jax
        >>> model = bh.Classifier(width=16, depth=1, heads=2, tokens=10, latents=3, classes=2)
        >>> jax.eval_shape(model.init_with_output, jax.random.key(0), np.ones((1, 10, 16)))[0].shape
        (1, 2)
    """

    classes: int
    pooled: bool = True
    head_widths: tuple[int, ...] = ()
    class_names: tuple[str, ...] = ()
    regression: bool = False

    def __post_init__(self) -> None:
        if self.regression and (self.classes != 1 or self.class_names):
            raise InputError("a model for regression has one output, so classes=1, and no class names")
        if self.class_names and len(self.class_names) != max(self.classes, 2):
            raise InputError(f"there are {len(self.class_names)} class names for {max(self.classes, 2)} classes")
        super().__post_init__()

    @nn.compact
    def __call__(self, tokens: ArrayLike, valid: ArrayLike | None = None, *, train: bool = False) -> Array:
        """Return `[batch, classes]`. `valid` covers the fMRI tokens, which come first."""
        hub = self.fuse(tokens, valid, train)
        if self.pooled:
            summary = self.layer_norm("fc_norm")(hub[:, 1:].mean(axis=1))
        else:
            summary = self.layer_norm("norm")(hub[:, 0])
        if self.head_widths:
            return MlpHead(widths=(*self.head_widths, self.classes), **self.settings_for("head"))(summary)
        return self.linear("head", self.classes)(summary)


class MlpHead(Layers, kw_only=True):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for number, width in enumerate(self.widths, start=1):
            x = self.linear(f"lin{number}", width)(x if number == 1 else nn.relu(x))
        return x
