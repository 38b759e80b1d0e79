"""Small PyTorch models, and one attention layer in the forms that servers give it."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn as tn

from tests.discovery.other_models import Net
from tests.discovery.pair import Pair, shapes_of
from tests.support import normal

HEADS, HEAD, WIDTH, TOKENS = 4, 10, 12, 9


def mlp(outputs=3):
    return tn.Sequential(tn.Linear(6, 10, False), tn.Tanh(), tn.Linear(10, outputs, False))


def residual_blocks(depth):
    return tn.Sequential(*(Net(lambda m, x: x + m.mlp(x), mlp=mlp(6)) for _ in range(depth)))


def rotate(x, part, library, *, pairs_neighbours):
    """Turn the features in `part` of each head by their token's position. The result has them in two halves."""
    inside = x[..., part]
    half = inside.shape[-1] // 2
    if not half:
        return x
    a, b = (inside[..., ::2], inside[..., 1::2]) if pairs_neighbours else (inside[..., :half], inside[..., half:])
    angles = library.asarray(np.float32(np.arange(TOKENS)[:, None, None] / (1 + np.arange(half))))
    cos, sin = library.cos(angles), library.sin(angles)
    return library.concatenate([x[..., : part.start], a * cos - b * sin, b * cos + a * sin, x[..., part.stop :]], -1)


def attention(rotary=slice(0, 0), key_heads=HEADS, padding=0, is_flat=False):
    def theirs(m, x):
        q, k, v = (layer(x).unflatten(-1, (-1, HEAD)) for layer in (m.q, m.k, m.v))
        q, k = (rotate(y, rotary, torch, pairs_neighbours=True) for y in (q, k))
        y = tn.functional.scaled_dot_product_attention(*(y.transpose(0, 1) for y in (q, k, v)), enable_gqa=True)
        return m.o(y.transpose(0, 1).flatten(1))

    def ours(w, x):
        q, k, v = (jnp.tensordot(x, w[name], 1) for name in ("a", "b", "c"))
        q, k, v = (y.reshape(TOKENS, HEADS, -1) for y in (q + w["bias"], k, v))
        q, k = (rotate(y, rotary, jnp, pairs_neighbours=False) for y in (q, k))
        return jnp.einsum("tnh,nhd->td", jax.nn.dot_product_attention(q, k, v, scale=HEAD**-0.5), w["d"])

    keys = {name: tn.Linear(WIDTH, key_heads * HEAD, False) for name in "kv"}
    module = Net(theirs, q=tn.Linear(WIDTH, HEADS * HEAD), **keys, o=tn.Linear(HEADS * HEAD, WIDTH, False))
    heads = (HEADS * HEAD,) if is_flat else (HEADS, HEAD + padding)
    leaves = shapes_of(**dict.fromkeys("abc", (WIDTH, *heads)), bias=heads, d=(HEADS, HEAD + padding, WIDTH))
    return Pair(module, (normal(TOKENS, WIDTH),), leaves, call=ours)
