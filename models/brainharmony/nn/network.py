"""What the networks share: a stack of blocks, its options, and the preset sizes."""

from collections.abc import Callable
from typing import Any, Literal, Self, TypedDict

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import PrecisionLike
from jax import Array
from jax.typing import DTypeLike

from brainharmony.errors import InputError
from brainharmony.nn.attention import Implementation
from brainharmony.nn.block import WEIGHT_INIT, Block, Layers, is_watched

Size = Literal["small", "base", "large"]

# At 7,200 tokens, the base encoder would keep 5 GB of activations for each sample.
_MOST_TOKENS_TO_KEEP = 4096
_PRESETS = {
    "small": {"width": 384, "depth": 12, "heads": 6},
    "base": {"width": 768, "depth": 12, "heads": 12},
    "large": {"width": 1024, "depth": 24, "heads": 16},
}


class ComputeOptions(TypedDict, total=False):
    """How a network computes, whatever its weights."""

    dtype: DTypeLike
    precision: PrecisionLike
    remat: bool | None
    drop_path: float
    attention: Implementation | None


def preset_sizes(size: Size) -> dict[str, int]:
    if size not in _PRESETS:
        raise InputError(f"there is no preset {size!r}; use one of {', '.join(_PRESETS)}")
    return _PRESETS[size]


class Network(Layers, kw_only=True):
    """A module around a stack of transformer blocks.

    Attributes:
        width: The number of features in a token.
        depth: The number of blocks.
        heads: The number of attention heads.
        mlp_width: The hidden width of each MLP; four times `width` by default.
        remat: Recompute each block in the backward pass, to save memory. By default, past 4,096 tokens.
        drop_path: The rate of stochastic depth at the last block, when called with `train=True`.
        attention: `"chunked"`, `"cudnn"`, or None to choose by backend and dtype.
    """

    width: int
    depth: int
    heads: int
    mlp_width: int | None = None
    remat: bool | None = None
    drop_path: float = 0.0
    attention: Implementation | None = None

    @classmethod
    def preset(cls, size: Size, **fields: Any) -> Self:
        """Build the `"small"`, `"base"` or `"large"` network. `fields` sets or overrides attributes."""
        return cls(**{**preset_sizes(size), **fields})

    @nn.nowrap
    def run_blocks(self, x: Array, valid: Array | None, train: bool, prefix: str = "blocks") -> Array:
        if not 0 <= self.drop_path <= 1:
            raise InputError(f"drop_path is {self.drop_path}, but must be a rate from 0 to 1")
        # Half-precision sums would lose the small updates of a deep stack.
        x = x.astype(jnp.promote_types(self.dtype, jnp.float32))
        remat = x.shape[1] > _MOST_TOKENS_TO_KEEP if self.remat is None else self.remat
        remat = remat and not is_watched(self)
        for index in range(self.depth):
            block = Block(
                heads=self.heads,
                mlp_width=self.mlp_width,
                drop_path=self.drop_path * index / max(self.depth - 1, 1) if train else 0.0,
                attention=self.attention,
                **self.settings_for(f"{prefix}_{index}"),
            )
            x = _recomputed(block, x, valid) if remat else block(x, valid)
        return x

    @nn.nowrap
    def table(self, name: str, *rows: int) -> Array:
        """A learned array of shape `[*rows, width]`, in at least float32."""
        table = jnp.asarray(self.param(name, WEIGHT_INIT, (*rows, self.width), jnp.float32))
        return table.astype(jnp.promote_types(table.dtype, jnp.float32))

    @nn.nowrap
    def prepend_class_token(self, x: Array) -> Array:
        return jnp.concatenate([for_each_sample(self.table("cls_token", 1, 1), x, 1), x], axis=1)


def for_each_sample(table: Array, x: Array, rows: int) -> Array:
    """Broadcast a table to `rows` tokens for each sample of `x`, sharded as `x` is under explicit mesh axes."""
    sharding = jax.typeof(x).sharding
    shape = (len(x), rows, x.shape[-1])
    return jnp.broadcast_to(table, shape, out_sharding=sharding if sharding.mesh.explicit_axes else None)


def _recomputed(block: Block, x: Array, valid: Array | None) -> Array:
    """Call the block, and keep only its input for the backward pass."""
    call: Callable[[Block, Array], Array] = nn.remat(lambda block, x: block(x, valid))
    if jax.default_backend() != "cpu":
        return call(block, x)
    # On the CPU, XLA drops remat's barrier and keeps every activation after all. It cannot see through a
    # branch, and this one changes no result: a NaN in the first norm's scale reaches every output anyway.
    broken = jnp.isnan(block.variables["params"]["norm1"]["scale"][0])
    return jnp.asarray(nn.cond(broken, lambda block, x: x * jnp.nan, call, block, x))
