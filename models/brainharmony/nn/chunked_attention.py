"""Exact attention, a tile of scores at a time, so that memory grows linearly with the token count.

Arrays are `[..., tokens, features]`. The backward pass recomputes each tile from the rows' log-sum-exp, as
in FlashAttention (Dao et al., 2022).
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from brainharmony.nn.exponential import softmax_exp
from brainharmony.nn.tiles import join_tokens, split_tokens

# Finite, so that a row with no valid key gives no NaN.
_MASKED = -1e30


class ChunkSizes(NamedTuple):
    """The most queries and keys in one tile of scores."""

    queries: int
    keys: int


def chunked_attention(
    query: Array, key: Array, value: Array, valid: Array | None, tiling: ChunkSizes, precision: lax.PrecisionLike
) -> Array:
    """Return `softmax(query @ key.T) @ value` over the keys that `valid`, `[..., tokens, 1]`, marks."""
    tokens = query.shape[-2]
    queries = split_tokens(query, tiling.queries)
    keys, values = split_tokens(key, tiling.keys), split_tokens(value, tiling.keys)
    if valid is None and keys.shape[0] * keys.shape[-2] > tokens:
        valid = jnp.ones((1,) * (key.ndim - 2) + (tokens, 1), bool)
    bias = None if valid is None else jnp.where(split_tokens(valid, tiling.keys), 0, _MASKED).mT
    return join_tokens(_attend(precision, queries, keys, values, bias), tokens)


def _matmul(left: Array, right: Array, precision: lax.PrecisionLike) -> Array:
    """Multiply in the dtype of `right`, and add up in at least float32."""
    wide = jnp.promote_types(right.dtype, jnp.float32)
    left = left.astype(right.dtype)
    if jax.default_backend() == "cpu":
        # XLA's CPU backend lacks some batched products of half precision into float32.
        left, right = left.astype(wide), right.astype(wide)
    return jnp.matmul(left, right, precision=precision, preferred_element_type=wide)


def _wide_zeros(like: Array) -> Array:
    return jnp.zeros_like(like, jnp.promote_types(like.dtype, jnp.float32))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(precision: lax.PrecisionLike, queries: Array, keys: Array, values: Array, bias: Array | None) -> Array:
    return _forward(precision, queries, keys, values, bias)[0]


_Saved = tuple[Array, Array, Array, Array | None, Array, Array]
_Pair = tuple[Array, Array]
_Running = tuple[Array, Array, Array]


def _forward(
    precision: lax.PrecisionLike, queries: Array, keys: Array, values: Array, bias: Array | None
) -> tuple[Array, _Saved]:
    columns = (keys.mT, values, bias)

    def row(query: Array) -> tuple[Array, Array]:
        def add_tile(running: _Running, column: tuple[Array, Array, Array | None]) -> tuple[_Running, None]:
            output, total, old_peak = running
            key, value, key_bias = column
            scores = _matmul(query, key, precision)
            if key_bias is not None:
                scores += key_bias
            peak = jnp.maximum(old_peak, scores.max(-1, keepdims=True))
            weights, decay = softmax_exp(scores - peak), jnp.exp(old_peak - peak)
            output = output * decay + _matmul(weights, value, precision)
            return (output, total * decay + weights.sum(-1, keepdims=True), peak), None

        zeros = _wide_zeros(query)
        start = (zeros, zeros[..., :1], zeros[..., :1] + _MASKED)
        (output, total, peak), _ = lax.scan(add_tile, start, columns)
        # Dividing the output is far cheaper than dividing the weights.
        return (output / total).astype(query.dtype), peak + jnp.log(total)

    outputs, log_totals = lax.map(row, queries)
    return outputs, (queries, keys, values, bias, outputs, log_totals)


def _backward(precision: lax.PrecisionLike, saved: _Saved, d_outputs: Array) -> tuple[Array | None, ...]:
    queries, keys, values, bias, outputs, log_totals = saved
    matmul = partial(_matmul, precision=precision)
    mean_d_weights = (d_outputs.astype(log_totals.dtype) * outputs).sum(-1, keepdims=True)
    columns = (keys, keys.mT, values.mT, bias)

    def add_row(sums: _Pair, row: tuple[Array, ...]) -> tuple[_Pair, Array]:
        query, d_output, log_total, mean_d_weight = row
        query_t, d_output_t = query.mT, d_output.mT

        def add_tile(d_query: Array, column: tuple[Array, Array, Array, Array | None]) -> tuple[Array, _Pair]:
            key, key_t, value_t, key_bias = column
            scores = matmul(query, key_t)
            if key_bias is not None:
                scores += key_bias
            weights = softmax_exp(scores - log_total)
            d_scores = (weights * (matmul(d_output, value_t) - mean_d_weight)).astype(key.dtype)
            # Transposed gradients keep the large tile itself from being transposed.
            d_column = matmul(query_t, d_scores), matmul(d_output_t, weights.astype(key.dtype))
            return d_query + matmul(d_scores, key), d_column

        d_query, d_columns = lax.scan(add_tile, _wide_zeros(query), columns)
        return jax.tree.map(jnp.add, sums, d_columns), d_query

    start = (_wide_zeros(keys.mT), _wide_zeros(values.mT))
    (d_keys, d_values), d_queries = lax.scan(add_row, start, (queries, d_outputs, log_totals, mean_d_weights))
    return d_queries.astype(queries.dtype), d_keys.mT.astype(keys.dtype), d_values.mT.astype(values.dtype), None


_attend.defvjp(_forward, _backward)
