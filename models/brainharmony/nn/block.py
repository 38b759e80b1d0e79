"""The transformer block that every model here is made of."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange
from flax.typing import PrecisionLike
from jax import Array, lax
from jax.typing import DTypeLike

from brainharmony.errors import InputError
from brainharmony.nn.attention import Implementation, attend
from brainharmony.nn.tiles import join_tokens, split_tokens

WEIGHT_INIT = nn.initializers.normal(0.02)
_CPU_MLP_ROWS = 480


def names_below(names: frozenset[str], parent: str) -> frozenset[str]:
    """Keep the dotted names under `parent`, relative to it."""
    return frozenset(name.removeprefix(f"{parent}.") for name in names if name.startswith(f"{parent}."))


def is_watched(module: nn.Module) -> bool:
    """A module that makes variables, or records its activations, calls its layers plainly."""
    return module.is_initializing() or module.is_mutable_collection("intermediates")


class Layers(nn.Module, kw_only=True):
    """A module whose layers share a compute dtype and a precision."""

    dtype: DTypeLike = jnp.float32
    precision: PrecisionLike = None
    without_bias: frozenset[str] = frozenset()

    @nn.nowrap
    def linear(self, name: str, features: int) -> Callable[[Any], Array]:
        return nn.Dense(
            features,
            use_bias=name not in self.without_bias,
            dtype=self.dtype,
            precision=self.precision,
            kernel_init=WEIGHT_INIT,
            name=name,
        )

    @nn.nowrap
    def layer_norm(self, name: str, epsilon: float = 1e-6) -> Callable[[Array], Array]:
        # The one-pass variance loses digits on tokens with a large mean.
        return nn.LayerNorm(epsilon=epsilon, use_fast_variance=False, dtype=self.dtype, name=name)

    @nn.nowrap
    def settings_for(self, name: str) -> dict[str, Any]:
        """The arguments that make a child called `name` compute as this module does."""
        without_bias = names_below(self.without_bias, name)
        return {"dtype": self.dtype, "precision": self.precision, "without_bias": without_bias, "name": name}


class SelfAttention(Layers, kw_only=True):
    heads: int
    implementation: Implementation | None

    @nn.compact
    def __call__(self, x: Array, valid: Array | None) -> Array:
        width = x.shape[-1]
        if self.heads < 1 or width % self.heads:
            raise InputError(f"a width of {width} does not divide into {self.heads} heads")
        fused = self.linear("qkv", 3 * width)(x)
        query, key, value = rearrange(fused, "b n (part h d) -> part b n h d", part=3, h=self.heads)
        mixed = attend(query, key, value, valid, implementation=self.implementation, precision=self.precision)
        return self.linear("proj", width)(mixed.reshape(x.shape))


class Mlp(Layers, kw_only=True):
    hidden_width: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch, tokens, width = x.shape

        def transform(mlp: Mlp, rows: Array) -> Array:
            return mlp.linear("fc2", width)(_gelu(mlp.linear("fc1", mlp.hidden_width)(rows)))

        if tokens <= 2 * _CPU_MLP_ROWS or jax.default_backend() != "cpu" or is_watched(self):
            return transform(self, x)

        # A tile's hidden layer stays in the cache, and the backward pass recomputes it instead of keeping it.
        def write_tile(mlp: Mlp, output: Array, index: Array, tile: Array) -> tuple[Array, None]:
            transformed = nn.remat(transform, prevent_cse=False)(mlp, tile)
            return lax.dynamic_update_index_in_dim(output, transformed, index, 0), None

        tiles = split_tokens(x[0] if batch == 1 else x, _CPU_MLP_ROWS)
        # As in attention, the output starts as the input, so that XLA cannot make it early.
        output, _ = nn.scan(write_tile, variable_broadcast="params")(self, tiles, jnp.arange(len(tiles)), tiles)
        return join_tokens(output, tokens).reshape(x.shape)


def _gelu(x: Array) -> Array:
    """The exact GELU. XLA fuses erf into the product before it, but not the erfc of `jax.nn.gelu`."""
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return (0.5 * wide * (1 + lax.erf(wide * 0.5**0.5))).astype(x.dtype)


class Block(Layers, kw_only=True):
    """A pre-norm transformer block with exact GELU, whose memory grows linearly with the token count.

    Its layers are `norm1`, `attn.qkv`, `attn.proj`, `norm2`, `mlp.fc1` and `mlp.fc2`.

    Attributes:
        heads: The number of attention heads.
        mlp_width: The hidden width of the MLP; four times the input's by default.
        epsilon: The epsilon of both layer norms.
        drop_path: The chance that a sample skips a residual branch. Above zero it needs a `dropout` key.
        attention: `"chunked"`, `"cudnn"`, or None to choose by backend and dtype.
        dtype: The dtype to compute in. Parameters and the residual stream keep their own.
        precision: The precision of matrix products.
        without_bias: The dotted names of the linear layers that have no bias.

    Examples:
        >>> import jax
        >>> tokens = np.ones((1, 5, 16), np.float32)
        >>> jax.eval_shape(bh.Block(heads=2).init_with_output, jax.random.key(0), tokens)[0].shape
        (1, 5, 16)
    """

    heads: int
    mlp_width: int | None = None
    epsilon: float = 1e-6
    drop_path: float = 0.0
    attention: Implementation | None = None

    @nn.compact
    def __call__(self, x: Array, valid: Array | None = None) -> Array:
        """Transform `x`, `[batch, tokens, width]`. Tokens that `valid` marks False are not attended to."""
        attention = SelfAttention(heads=self.heads, implementation=self.attention, **self.settings_for("attn"))
        mlp = Mlp(hidden_width=self.mlp_width or 4 * x.shape[-1], **self.settings_for("mlp"))
        drop: Callable[[Array], Array] = nn.Dropout(self.drop_path, broadcast_dims=(1, 2), deterministic=False)
        x = x + drop(attention(self.layer_norm("norm1", self.epsilon)(x), valid))
        return x + drop(mlp(self.layer_norm("norm2", self.epsilon)(x)))
