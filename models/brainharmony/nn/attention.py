"""Multi-head self-attention, and the choice of its implementation."""

from functools import partial
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from brainharmony.errors import InputError
from brainharmony.nn.chunked_attention import ChunkSizes, chunked_attention

Implementation = Literal["chunked", "cudnn"]

# One head's tile of float32 scores stays in the processor's cache.
_CPU_TILING = ChunkSizes(queries=3600, keys=480)
_FEWEST_CPU_QUERIES = 96
_ACCELERATOR_TILING = ChunkSizes(queries=1024, keys=1024)


def attend(
    query: Array,
    key: Array,
    value: Array,
    valid: Array | None = None,
    *,
    implementation: Implementation | None = None,
    precision: lax.PrecisionLike = None,
) -> Array:
    """Attend over `[batch, tokens, heads, features]`. An invalid token is no key, and its output is zero."""
    implementation = implementation or default_implementation(query.dtype, query.shape[-1])
    if implementation not in get_args(Implementation):
        raise InputError(f"attention is {implementation!r}; use 'chunked', 'cudnn', or None to choose")
    if valid is not None:
        # A zero weight would not silence a NaN in the padding.
        query, key, value = (jnp.where(valid[..., None, None], part, 0) for part in (query, key, value))
    if implementation == "cudnn":
        output = _cudnn(query, key, value, valid)
    else:
        output = _chunked(query, key, value, valid, precision, on_cpu=jax.default_backend() == "cpu")
    return output if valid is None else jnp.where(valid[..., None, None], output, 0)


def default_implementation(dtype: DTypeLike, features: int) -> Implementation:
    """Choose in Python: a cuDNN branch in the traced program would fail wherever cuDNN is absent."""
    fits_cudnn = jnp.dtype(dtype) in (jnp.float16, jnp.bfloat16) and features % 8 == 0 and features <= 128
    if fits_cudnn and jax.default_backend() == "gpu":
        # Only NVIDIA's cards give "major.minor", and the fused kernel needs Ampere or later.
        major, dot, _ = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")
        if dot and int(major) >= 8:
            return "cudnn"
    return "chunked"


# Under `jit`, every block of a network reuses one trace.
@partial(jax.jit, static_argnames=("precision", "on_cpu"))
def _chunked(
    query: Array, key: Array, value: Array, valid: Array | None, precision: lax.PrecisionLike, on_cpu: bool
) -> Array:
    batch, tokens, heads, features = query.shape
    # XLA fuses less around an axis of length 1, so a lone sample goes without one.
    samples = () if batch == 1 else (batch,)
    parts = [part.reshape(*samples, tokens, heads, features) for part in (query, key, value)]
    mask = None if valid is None else valid.reshape(*samples, tokens, 1)

    def attend_heads(query: Array, key: Array, value: Array, *, tiling: ChunkSizes) -> Array:
        return chunked_attention(query * features**-0.5, key, value, mask, tiling, precision)

    if on_cpu and tokens > _CPU_TILING.keys:
        # The batch axis is never looped over, so that it can be sharded.
        tiling = _CPU_TILING._replace(queries=max(_CPU_TILING.queries // batch, _FEWEST_CPU_QUERIES))

        def write_head(head: Array, output: Array) -> Array:
            attended = attend_heads(*(part[..., head, :] for part in parts), tiling=tiling)
            return jnp.asarray(lax.dynamic_update_index_in_dim(output, attended, head, output.ndim - 2))

        # The loop overwrites its start. With zeros there, XLA would allocate every block's output at once.
        output = lax.fori_loop(0, heads, write_head, parts[0])
    else:
        heads_first = (jnp.moveaxis(part, -2, 0) for part in parts)
        output = jnp.moveaxis(attend_heads(*heads_first, tiling=_ACCELERATOR_TILING), 0, -2)
    return jnp.reshape(output, (batch, tokens, heads, features))


def _cudnn(query: Array, key: Array, value: Array, valid: Array | None) -> Array:
    sharding = jax.typeof(query).sharding
    if not sharding.mesh.explicit_axes:
        return _cudnn_by_length(query, key, value, valid)
    # The kernel's results have no sharding in their types, so the compiler partitions it instead.
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        partitioned = jax.sharding.auto_axes(_cudnn_by_length, axes=sharding.mesh.explicit_axes, out_sharding=sharding)
        return jnp.asarray(partitioned(query, key, value, valid))


def _cudnn_by_length(query: Array, key: Array, value: Array, valid: Array | None) -> Array:
    """cuDNN masks by length in linear memory, so the valid tokens move to the front, and back afterwards."""
    batch, tokens = query.shape[:2]
    if valid is None and tokens % 2 == 0:
        return jax.nn.dot_product_attention(query, key, value, implementation="cudnn")
    if valid is None:
        valid = jnp.ones((batch, tokens), bool)
    order = jnp.argsort(~valid, axis=1)[..., None, None]
    # Its backward pass takes only even token counts.
    padding = [(0, 0), (0, tokens % 2), (0, 0), (0, 0)]
    query, key, value = (jnp.pad(jnp.take_along_axis(x, order, axis=1), padding) for x in (query, key, value))
    lengths = jnp.maximum(valid.sum(1, dtype=jnp.int32), 1)
    # Under `vmap` the kernel needs lengths that are mapped whenever the queries are. This changes no value.
    lengths = jnp.where(query[:, 0, 0, 0] > 0, lengths, lengths)
    output = jax.nn.dot_product_attention(
        query, key, value, query_seq_lengths=lengths, key_value_seq_lengths=lengths, implementation="cudnn"
    )
    return jnp.take_along_axis(output, jnp.argsort(order, axis=1), axis=1)
