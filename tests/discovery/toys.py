"""Families of small models whose sizes can be chosen freely, so that a toy can hide what a larger one shows."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import linen as nn
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from torch import nn as tn

from tests.discovery.other_models import Net
from tests.discovery.pair import Pair, compact, shapes_of
from tests.discovery.small_models import TOKENS, rotate
from tests.support import normal

WIDTH = 6


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int


def attention(heads, *, stored="apart", sharing="runs", is_flat=True, pairs=None, fused=None, is_scaled=False):
    """One attention layer.

    Args:
        stored: PyTorch's projections: "apart", "fused" one after another, or fused "by head".
        sharing: Whether JAX gives each key head "runs" of query heads, as PyTorch does, or takes them in "turns".
        is_flat: Whether JAX's kernels have no axis for the heads.
        pairs: Which side, "torch" or "jax", pairs neighbouring features for rotation. The other pairs halves.
        fused: Whether JAX has one flat kernel, with the projections "one after another" or "by head".
        is_scaled: Whether JAX has the scale of attention folded into the queries.
    """
    n, k, h = heads
    group, turned = n // k, slice(0, h if pairs else 0)

    def theirs(m, x):
        if stored == "apart":
            parts = m.q(x), m.k(x), m.v(x)
        else:
            turns = k if stored == "by head" else 1
            parts = m.qkv(x).unflatten(-1, (turns, -1)).split([count * h // turns for count in (n, k, k)], -1)
        q, key, v = (part.reshape(TOKENS, -1, h) for part in parts)
        q, key = (rotate(y, turned, torch, pairs_neighbours=pairs == "torch") for y in (q, key))
        y = tn.functional.scaled_dot_product_attention(*(y.transpose(0, 1) for y in (q, key, v)), enable_gqa=True)
        return m.o(y.transpose(0, 1).flatten(1))

    def ours(w, x):
        if fused:
            turns = k if fused == "by head" else 1
            parts = jnp.split((x @ w["a"]).reshape(TOKENS, turns, -1), [n * h // turns, (n + k) * h // turns], -1)
        else:
            parts = [jnp.tensordot(x, w[name], 1) for name in "abc"]
        q, key, v = (part.reshape(TOKENS, -1, h) for part in parts)
        q, key = (rotate(y, turned, jnp, pairs_neighbours=pairs == "jax") for y in (q, key))
        key, v = (jnp.repeat(y, group, 1) if sharing == "runs" else jnp.tile(y, (1, group, 1)) for y in (key, v))
        scores = jnp.einsum("tnh,snh->nts", q, key) * (1 if is_scaled else h**-0.5)
        return jnp.einsum("nts,snh->tnh", jax.nn.softmax(scores), v).reshape(TOKENS, -1) @ w["d"]

    counts = {"q": n, "k": k, "v": k} if stored == "apart" else {"qkv": n + 2 * k}
    layers = {name: tn.Linear(WIDTH, count * h, False) for name, count in counts.items()}
    counts = {"a": n + 2 * k} if fused else {"a": n, "b": k, "c": k}
    leaves = {name: (WIDTH, count * h) if is_flat else (WIDTH, count, h) for name, count in counts.items()}
    module = Net(theirs, **layers, o=tn.Linear(n * h, WIDTH, False))
    return Pair(module, (normal(TOKENS, WIDTH),), shapes_of(**leaves, d=(n * h, WIDTH)), call=ours)


def latent_attention(heads, latent, size):
    """DeepSeek's attention: keys and values come from a short vector, and all heads share the end of their key."""
    shared = 2

    def attend(library, softmax, x, queries, down, up):
        q = queries(x).reshape(TOKENS, heads, size + shared)
        short = down(x)
        both = up(library.tanh(short[:, :latent])).reshape(TOKENS, heads, 2 * size)
        ends = library.broadcast_to(short[:, None, latent:], (TOKENS, heads, shared))
        scores = library.einsum("tnh,snh->nts", q, library.concatenate([both[..., :size], ends], -1)) / size
        return library.einsum("nts,snh->tnh", softmax(scores, -1), both[..., size:])

    def ours(w, x):
        return attend(jnp, jax.nn.softmax, x, lambda y: y @ w["a"], lambda y: y @ w["b"], lambda y: y @ w["c"])

    shapes = {"a": (WIDTH, heads * (size + shared)), "b": (WIDTH, latent + shared), "c": (latent, heads * 2 * size)}
    layers = {name: tn.Linear(*shape, False) for name, shape in shapes.items()}
    module = Net(lambda m, x: attend(torch, torch.softmax, x, m.a, m.b, m.c), **layers)
    return Pair(module, (normal(TOKENS, WIDTH),), shapes_of(**shapes), call=ours)


def gated_groups(groups, size=5):
    """A fused layer with no attention, which PyTorch stores group by group, and JAX as two flat kernels."""

    def theirs(m, x):
        gate, value = m.fused(x).unflatten(-1, (groups, 2, size)).unbind(-2)
        return m.out((gate.softmax(-1) * value).flatten(1))

    def ours(w, x):
        gate, value = ((x @ w[name]).reshape(TOKENS, groups, size) for name in "ab")
        return (jax.nn.softmax(gate) * value).reshape(TOKENS, -1) @ w["c"]

    inner = groups * size
    module = Net(theirs, fused=tn.Linear(WIDTH, 2 * inner, False), out=tn.Linear(inner, WIDTH, False))
    return Pair(
        module, (normal(TOKENS, WIDTH),), shapes_of(a=(WIDTH, inner), b=(WIDTH, inner), c=(inner, WIDTH)), call=ours
    )


def transposed_groups(groups, size=5):
    """PyTorch has the groups of a layer's outputs outermost, and JAX has them innermost."""
    inner = groups * size
    module = Net(lambda m, x: m.fc(x).unflatten(-1, (groups, size)).tanh().sum(1), fc=tn.Linear(WIDTH, inner, False))

    def ours(w, x):
        return jnp.tanh(x @ w["a"]).reshape(TOKENS, size, groups).sum(2)

    return Pair(module, (normal(TOKENS, WIDTH),), shapes_of(a=(WIDTH, inner)), call=ours)


def reversed_parts(*sizes, are_multiplied=False):
    """A fused layer whose parts JAX has in the opposite order, within one kernel."""

    def combine(library, parts):
        parts = [library.tanh(part + at) for at, part in enumerate(parts)]
        return math.prod(parts) if are_multiplied else library.concatenate(parts, -1)

    def ours(w, x):
        return combine(jnp, jnp.split(x @ w["a"] + w["b"], np.cumsum(sizes[::-1])[:-1], -1)[::-1])

    module = Net(lambda m, x: combine(torch, m.fc(x).split(sizes, -1)), fc=tn.Linear(WIDTH, sum(sizes)))
    return Pair(module, (normal(TOKENS, WIDTH),), shapes_of(a=(WIDTH, sum(sizes)), b=(sum(sizes),)), call=ours)


def gru_with_other_gate_order(size=4):
    """The update gate comes first, and both biases lie in one leaf, as in Keras."""

    def ours(w, x):
        def turn(h, inputs):
            (xz, xr, xn), (hz, hr, hn) = jnp.split(inputs, 3), jnp.split(h @ w["u"] + w["c"][1], 3)
            z, r = jax.nn.sigmoid(xz + hz), jax.nn.sigmoid(xr + hr)
            return (z * h + (1 - z) * jnp.tanh(xn + r * hn),) * 2

        return jax.lax.scan(turn, jnp.zeros(size), x @ w["k"] + w["c"][0])[1]

    module = Net(lambda m, x: m.rnn(x)[0], rnn=tn.GRU(WIDTH, size))
    leaves = shapes_of(k=(WIDTH, 3 * size), u=(size, 3 * size), c=(2, 3 * size))
    return Pair(module, (normal(5, WIDTH),), leaves, call=ours)


def padded_heads(copies):
    """JAX pads each head with zeros, and stores each key head this many times."""
    n, k, h, padded = 4, 2, 6, 8

    def theirs(m, x):
        q, key, v = (layer(x).unflatten(-1, (-1, h)).transpose(0, 1) for layer in (m.q, m.k, m.v))
        return m.o(tn.functional.scaled_dot_product_attention(q, key, v, enable_gqa=True).transpose(0, 1).flatten(1))

    def ours(w, x):
        y = jax.nn.dot_product_attention(*(jnp.tensordot(x, w[name], 1) for name in "abc"), scale=h**-0.5)
        return jnp.tensordot(y, w["d"], 2)

    layers = {name: tn.Linear(WIDTH, count * h, False) for name, count in {"q": n, "k": k, "v": k}.items()}
    keys = dict.fromkeys("bc", (WIDTH, k * copies, padded))
    leaves = shapes_of(a=(WIDTH, n, padded), **keys, d=(n, padded, WIDTH))
    return Pair(Net(theirs, **layers, o=tn.Linear(n * h, WIDTH, False)), (normal(TOKENS, WIDTH),), leaves, call=ours)


def flat_padded_heads(heads, padded):
    """JAX's flat kernels, and their biases, have zeros after each head."""
    n, k, h = heads

    def theirs(m, x):
        q, key, v = (layer(x).unflatten(-1, (-1, h)).transpose(0, 1) for layer in (m.q, m.k, m.v))
        return m.o(tn.functional.scaled_dot_product_attention(q, key, v, enable_gqa=True).transpose(0, 1).flatten(1))

    def ours(w, x):
        parts = ((x @ w[name]["w"] + w[name]["b"]).reshape(TOKENS, -1, padded) for name in "abc")
        return jax.nn.dot_product_attention(*parts, scale=h**-0.5).reshape(TOKENS, -1) @ w["d"]["w"] + w["d"]["b"]

    layers = {name: tn.Linear(WIDTH, count * h) for name, count in {"q": n, "k": k, "v": k}.items()}
    shapes = {"a": (WIDTH, n * padded), **dict.fromkeys("bc", (WIDTH, k * padded)), "d": (n * padded, WIDTH)}
    leaves = {name: shapes_of(w=shape, b=shape[1:]) for name, shape in shapes.items()}
    return Pair(Net(theirs, **layers, o=tn.Linear(n * h, WIDTH)), (normal(TOKENS, WIDTH),), leaves, call=ours)


def padded_halves(hidden, padded, *, is_fused=False):
    """JAX fuses a gate with its values, and pads each. PyTorch has the two apart, or fused too."""

    def theirs(m, x):
        return m.down(tn.functional.glu(m.both(x)) if is_fused else m.gate(x).sigmoid() * m.up(x))

    def ours(w, x):
        return jax.nn.glu(x @ w["a"] + w["b"]) @ w["c"]

    sizes = {"both": 2 * hidden} if is_fused else {"gate": hidden, "up": hidden}
    layers = {name: tn.Linear(WIDTH, size) for name, size in sizes.items()}
    module = Net(theirs, **layers, down=tn.Linear(hidden, WIDTH, False))
    leaves = shapes_of(a=(WIDTH, 2 * padded), b=(2 * padded,), c=(padded, WIDTH))
    return Pair(module, (normal(TOKENS, WIDTH),), leaves, call=ours)


def stored_by_shard(heads, size=6, shards=2):
    """PyTorch's fused layer has queries, keys and values once for each shard that it was trained on, as CodeGen's."""

    def theirs(m, x):
        parts = m.qkv(x).unflatten(-1, (shards, 3, -1)).unbind(-2)
        q, k, v = (part.reshape(TOKENS, heads, size).transpose(0, 1) for part in parts)
        return m.o(tn.functional.scaled_dot_product_attention(q, k, v).transpose(0, 1).flatten(1))

    def ours(w, x):
        y = jax.nn.dot_product_attention(*((x @ w[name]).reshape(TOKENS, heads, size) for name in "abc"))
        return y.reshape(TOKENS, -1) @ w["d"]

    inner = heads * size
    module = Net(theirs, qkv=tn.Linear(WIDTH, 3 * inner, False), o=tn.Linear(inner, WIDTH, False))
    leaves = shapes_of(**dict.fromkeys("abc", (WIDTH, inner)), d=(inner, WIDTH))
    return Pair(module, (normal(TOKENS, WIDTH),), leaves, call=ours)


def gated_on_a_mesh(devices, hidden, *, is_flat=True):
    """Each device takes its own share of a fused kernel apart."""

    def on_one_device(both, down, x):
        gate, up = jnp.split(jnp.tensordot(x, both, 1).reshape(TOKENS, -1), 2, -1)
        return jax.lax.psum((jax.nn.silu(gate) * up) @ down, "m")

    mesh = Mesh(np.array(jax.devices()[:devices]), ("m",))
    shape, spec = ((WIDTH, 2 * hidden), P(None, "m")) if is_flat else ((WIDTH, 2, hidden), P(None, None, "m"))
    mapped = jax.shard_map(on_one_device, mesh=mesh, in_specs=(spec, P("m"), P()), out_specs=P())
    layers = {name: tn.Linear(WIDTH, hidden, False) for name in "gu"} | {"d": tn.Linear(hidden, WIDTH, False)}
    module = Net(lambda m, x: m.d(tn.functional.silu(m.g(x)) * m.u(x)), **layers)
    leaves = shapes_of(a=shape, b=(hidden, WIDTH))
    return Pair(module, (normal(TOKENS, WIDTH),), leaves, call=lambda w, x: mapped(w["a"], w["b"], x))


def attention_on_a_mesh(heads, devices=2):
    """Each device takes its share of a fused kernel apart into queries, keys and values."""
    n, k, h = heads

    def on_one_device(fused, out, x):
        parts = jnp.split((x @ fused).reshape(TOKENS, -1, h), [n // devices, (n + k) // devices], 1)
        return jax.lax.psum(jax.nn.dot_product_attention(*parts).reshape(TOKENS, -1) @ out, "m")

    mesh = Mesh(np.array(jax.devices()[:devices]), ("m",))
    specs = {"in_specs": (P(None, "m"), P("m"), P()), "out_specs": P()}
    mapped = jax.shard_map(on_one_device, mesh=mesh, **specs, check_vma=False)
    leaves = shapes_of(a=(WIDTH, (n + 2 * k) * h), b=(n * h, WIDTH))
    return Pair(attention(heads).module, (normal(TOKENS, WIDTH),), leaves, call=lambda w, x: mapped(w["a"], w["b"], x))


def mirrored_kernel(size):
    """JAX stores a convolution's kernel back to front."""

    def ours(w, x):
        return jax.lax.conv(x, w["a"][..., ::-1], (1,), "VALID")

    return Pair(tn.Conv1d(4, 5, size, bias=False), (normal(2, 4, 7),), shapes_of(a=(5, 4, size)), call=ours)


def width_first_kernel(size):
    def ours(w, x):
        return jax.lax.conv_general_dilated(x, w["a"], (1, 1), "VALID", dimension_numbers=("NCHW", "WHIO", "NCHW"))

    return Pair(tn.Conv2d(4, 5, size, bias=False), (normal(2, 4, 6, 7),), shapes_of(a=(size, size, 4, 5)), call=ours)


def transposed_kernel(size):
    def ours(w, x):
        return jax.lax.conv_transpose(x, w["a"], (1,), "VALID", dimension_numbers=("NCH", "HIO", "NCH"))

    return Pair(tn.ConvTranspose1d(4, 5, size, bias=False), (normal(2, 4, 7),), shapes_of(a=(size, 4, 5)), call=ours)


def merged_adapter(rank):
    """PyTorch scales a low-rank update by the inverse of its rank, and JAX stores the sum."""
    shapes = {"w": (5, WIDTH), "up": (5, rank), "down": (rank, WIDTH)}
    members = {name: tn.Parameter(torch.zeros(shape)) for name, shape in shapes.items()}
    module = Net(lambda m, x: tn.functional.linear(x, m.w + m.up @ m.down * (8 / rank)), **members)
    return Pair(module, (normal(TOKENS, WIDTH),), shapes_of(a=(WIDTH, 5)), call=lambda w, x: x @ w["a"])


def torch_block(has_gate=False):
    layers = {"fc": tn.Linear(WIDTH, WIDTH, False)} | ({"gate": tn.Linear(WIDTH, WIDTH, False)} if has_gate else {})
    return Net(lambda m, x: x + m.fc(x).tanh() * (m.gate(x).sigmoid() if has_gate else 1), **layers)


def block(x, w):
    return x + jnp.tanh(x @ w["w"]) * (jax.nn.sigmoid(x @ w["g"].T) if "g" in w else 1)


def block_leaves(*stacked, has_gate=False):
    return shapes_of(**dict.fromkeys("wg" if has_gate else "w", (*stacked, WIDTH, WIDTH)))


def scan(x, w, step=block):
    return jax.lax.scan(lambda x, w: (step(x, w), None), x, w)[0]


def in_turn(x, blocks):
    for w in blocks:
        x = block(x, w)
    return x


def sequence(blocks, leaves, forward):
    return Pair(tn.Sequential(*blocks), (normal(TOKENS, WIDTH),), leaves, call=forward)


def two_stacks(first, second, *, have_gates=True, is_scanned=True):
    """One list in PyTorch, and two in JAX, as with DeepSeek's dense layers and then its experts."""
    blocks = [torch_block() for _ in range(first)] + [torch_block(have_gates) for _ in range(second)]
    if is_scanned:
        leaves = {"dense": block_leaves(first), "moe": block_leaves(second, has_gate=have_gates)}
        return sequence(blocks, leaves, lambda w, x: scan(scan(x, w["dense"]), w["moe"]))
    leaves = {"dense": [block_leaves()] * first, "moe": [block_leaves(has_gate=have_gates)] * second}
    return sequence(blocks, leaves, lambda w, x: in_turn(x, w["dense"] + w["moe"]))


def cycle(turns, names, rest=0):
    """A scan over a cycle of layers, and then the layers that do not fill a turn, as with Gemma 3."""
    leaves = {"scan": {name: block_leaves(turns) for name in names}, "rest": [block_leaves()] * rest}

    def forward(w, x):
        return in_turn(scan(x, w["scan"], lambda x, w: in_turn(x, [w[name] for name in names])), w["rest"])

    return sequence([torch_block() for _ in range(turns * len(names) + rest)], leaves, forward)


def unscanned_cycle(turns):
    """Two lists in JAX, whose blocks take turns."""
    leaves = {"local": [block_leaves()] * turns, "full": [block_leaves()] * turns}

    def forward(w, x):
        return in_turn(x, [each for pair in zip(w["local"], w["full"], strict=True) for each in pair])

    return sequence([torch_block() for _ in range(2 * turns)], leaves, forward)


def reversed_list(depth):
    leaves = {"blocks": [block_leaves()] * depth}
    return sequence([torch_block() for _ in range(depth)], leaves, lambda w, x: in_turn(x, w["blocks"][::-1]))


def backward_scan(x, w):
    return jax.lax.scan(lambda x, w: (block(x, w), None), x, w, reverse=True)[0]


def flipped_scan(x, w):
    return scan(x, jax.tree.map(lambda leaf: leaf[::-1], w))


def stack_then(run, first, second):
    """One list in PyTorch. JAX has a plain stack, and then one that `run` takes from its end."""
    leaves = {"down": block_leaves(first), "up": block_leaves(second)}
    blocks = [torch_block() for _ in range(first + second)]
    return sequence(blocks, leaves, lambda w, x: run(scan(x, w["down"]), w["up"]))


def list_run_backwards(depth, run=scan):
    """PyTorch runs its list from the end."""

    def theirs(m, x):
        for each in reversed(m.up):
            x = each(x)
        return x

    module = Net(theirs, up=tn.ModuleList(torch_block() for _ in range(depth)))
    return Pair(
        module, (normal(TOKENS, WIDTH),), {"blocks": block_leaves(depth)}, call=lambda w, x: run(x, w["blocks"])
    )


def nested_scans(outer, inner):
    """The leaves have the axis of the inner scan first."""

    def forward(w, x):
        return scan(x, jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), w["blocks"]), scan)

    return sequence([torch_block() for _ in range(outer * inner)], {"blocks": block_leaves(inner, outer)}, forward)


def with_head(depth):
    """Blocks, a norm and a head in one `Sequential`."""
    blocks = [*(torch_block() for _ in range(depth)), tn.RMSNorm(WIDTH, 1e-6), tn.Linear(WIDTH, WIDTH, False)]

    def forward(w, x):
        x = scan(x, w["blocks"])
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w["norm"] @ w["head"]

    return sequence(blocks, shapes_of(blocks=block_leaves(depth), norm=(WIDTH,), head=(WIDTH, WIDTH)), forward)


def plain_layers_with_head(depth):
    """The head is the same kind of layer as the others, and has the same shape."""
    layers = [layer for _ in range(depth) for layer in (tn.Linear(WIDTH, WIDTH), tn.Tanh())]

    def model(_, x):
        for number in range(depth):
            x = nn.tanh(nn.Dense(WIDTH, name=f"hidden_{number}")(x))
        return nn.Dense(WIDTH, name="head")(x)

    return Pair(tn.Sequential(*layers, tn.Linear(WIDTH, WIDTH)), (normal(TOKENS, WIDTH),), compact(model))


def turned_blocks(depth, is_turned):
    """JAX stores the kernel of some blocks the other way round."""

    def forward(w, x):
        return in_turn(x, [{"w": each["w"].T if is_turned(at) else each["w"]} for at, each in enumerate(w["blocks"])])

    return sequence([torch_block() for _ in range(depth)], {"blocks": [block_leaves()] * depth}, forward)


def same_names(depth):
    """The names agree, so an import could infer a block, and would miss that PyTorch stores each scale less 1."""

    def torch_norm():
        return Net(
            lambda m, x: tn.functional.rms_norm(x, (WIDTH,), 1 + m.weight, 1e-6), weight=tn.Parameter(torch.ones(WIDTH))
        )

    def theirs(m, x):
        for each in m.norms:
            x = each(x).tanh()
        return x

    def model(_, x):
        for number in range(depth):
            x = nn.tanh(nn.RMSNorm(name=f"norms_{number}")(x))
        return x

    return Pair(
        Net(theirs, norms=tn.ModuleList(torch_norm() for _ in range(depth))), (normal(TOKENS, WIDTH),), compact(model)
    )


def shared_gates(depth, own):
    """Only the first blocks have a gate, though JAX has the leaf in all, as with layers that share earlier keys."""
    leaves = {"blocks": [block_leaves(has_gate=True)] * depth}
    leaves = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), leaves)

    def forward(w, x):
        return in_turn(x, [each if at < own else {"w": each["w"]} for at, each in enumerate(w["blocks"])])

    return sequence([torch_block(at < own) for at in range(depth)], leaves, forward)


def fused_in_some(gated):
    """JAX fuses a block's two layers where it has two."""

    def forward(w, x):
        for each in w["blocks"]:
            halves = dict(zip("wg", jnp.split(x @ each["both"], 2, -1), strict=True)) if "both" in each else None
            x = x + jnp.tanh(halves["w"]) * jax.nn.sigmoid(halves["g"]) if halves else block(x, each)
        return x

    leaves = {"blocks": [shapes_of(both=(WIDTH, 2 * WIDTH)) if has_gate else block_leaves() for has_gate in gated]}
    return sequence([torch_block(has_gate) for has_gate in gated], leaves, forward)
