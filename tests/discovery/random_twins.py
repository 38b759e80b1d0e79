"""A transformer in PyTorch, and a JAX twin whose weights went through a random chain of steps and renamings.

The seed alone settles the steps, so one seed gives the same twin at any size. A weight is described by letters for
its axes: `d` is the width, `k` the key heads, `g` the query heads of each, `h` a head's features, `f` the hidden
width, and `c` counts layers that are fused.
"""

import math
import string
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn as tn

from tests.discovery.other_models import Net
from tests.discovery.pair import Pair
from tests.discovery.small_models import TOKENS, rotate
from tests.support import normal


class Sizes(NamedTuple):
    depth: int
    d: int
    k: int
    g: int
    h: int
    f: int


@dataclass(frozen=True)
class Storage:
    """How the twin keeps one weight: under which name, and which of the weight's axes lie along each of the leaf's."""

    name: str
    letters: str
    groups: tuple[str, ...]

    def shape(self, lengths):
        return tuple(math.prod(lengths[letter] for letter in group) for group in self.groups)

    def restored(self, leaf, lengths):
        stored = "".join(self.groups)
        apart = leaf.reshape([lengths[letter] for letter in stored])
        return apart.transpose([stored.index(letter) for letter in self.letters])


def random_name(rng):
    return "".join(rng.choice(list(string.ascii_lowercase), 6))


def random_storage(rng, letters):
    """Permute the axes, and merge neighbours that are both inputs or both outputs."""
    groups = []
    for letter in rng.permutation(list(letters)) if rng.random() < 0.5 else letters:
        if groups and "d" not in (letter, groups[-1]) and rng.random() < 0.5:
            groups[-1] += letter
        else:
            groups.append(str(letter))
    return Storage(random_name(rng), letters, tuple(groups))


class Twin:
    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.torch_qkv = rng.choice(["apart", "fused", "by head"])
        self.torch_fuses_mlp, self.has_bias, self.adds_one, self.pairs_neighbours = rng.random(4) < 0.5
        self.stack_axis = [None, 0, 1][rng.integers(3)]
        weights = {"norm": "d", "q": "dkgh", "o": "kghd", "down": "fd"}
        weights |= {"kv": "cdkh"} if rng.random() < 0.5 else {"k": "dkh", "v": "dkh"}
        weights |= {"gate_up": "dcf"} if rng.random() < 0.5 else {"gate": "df", "up": "df"}
        weights |= {"bias": "d"} if self.has_bias else {}
        self.storages = {role: random_storage(rng, letters) for role, letters in weights.items()}
        self.blocks, self.head = random_name(rng), random_name(rng)

    def __repr__(self):
        storages = {role: storage.groups for role, storage in self.storages.items()}
        return f"Twin({vars(self) | {'storages': storages}})"

    def pair(self, sizes):
        lengths = sizes._asdict() | {"c": 2}
        shapes = {storage.name: storage.shape(lengths) for storage in self.storages.values()}
        if self.stack_axis is None:
            blocks = [{name: _leaf(shape) for name, shape in shapes.items()}] * sizes.depth
        else:
            blocks = {name: _leaf(np.insert(shape, self.stack_axis, sizes.depth)) for name, shape in shapes.items()}

        def step(x, leaves):
            return self._jax_block(x, {r: s.restored(leaves[s.name], lengths) for r, s in self.storages.items()}), None

        def forward(w, x):
            if self.stack_axis is None:
                for leaves in w[self.blocks]:
                    x, _ = step(x, leaves)
            else:
                x, _ = jax.lax.scan(
                    step, x, jax.tree.map(lambda a: jnp.moveaxis(a, self.stack_axis, 0), w[self.blocks])
                )
            return x @ w[self.head]

        module = tn.Sequential(*(self._torch_block(sizes) for _ in range(sizes.depth)), tn.Linear(sizes.d, 5, False))
        leaves = {self.blocks: blocks, self.head: _leaf((sizes.d, 5))}
        return Pair(module, (normal(TOKENS, sizes.d),), leaves, call=forward)

    def _jax_block(self, x, w):
        y = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * (w["norm"] + int(self.adds_one))
        q = jnp.einsum("td,dkgh->tkgh", y, w["q"])
        if "kv" in w:
            key, value = jnp.einsum("td,cdkh->ctkh", y, w["kv"])
        else:
            key, value = (jnp.einsum("td,dkh->tkh", y, w[role]) for role in "kv")
        head = q.shape[-1]
        turned = [
            rotate(z.reshape(TOKENS, -1, head), slice(0, head), jnp, pairs_neighbours=self.pairs_neighbours)
            for z in (q, key)
        ]
        scores = jnp.einsum("tkgh,skh->kgts", turned[0].reshape(q.shape), turned[1]) * head**-0.5
        x += jnp.einsum("tkgh,kghd->td", jnp.einsum("kgts,skh->tkgh", jax.nn.softmax(scores), value), w["o"])
        gate, up = jnp.einsum("td,dcf->ctf", x, w["gate_up"]) if "gate_up" in w else (x @ w["gate"], x @ w["up"])
        return x + (jnp.tanh(gate) * jax.nn.sigmoid(up)) @ w["down"] + w.get("bias", 0)

    def _torch_block(self, sizes):
        _, d, k, g, h, f = sizes
        heads = {"q": k * g, "k": k, "v": k}
        turns = k if self.torch_qkv == "by head" else 1

        def forward(m, x):
            y = m.norm(x)
            if self.torch_qkv == "apart":
                parts = m.q(y), m.k(y), m.v(y)
            else:
                parts = m.qkv(y).unflatten(-1, (turns, -1)).split([n * h // turns for n in heads.values()], -1)
            q, key, value = (part.reshape(TOKENS, -1, h) for part in parts)
            q, key = (rotate(z, slice(0, h), torch, pairs_neighbours=False) for z in (q, key))
            y = tn.functional.scaled_dot_product_attention(
                *(z.transpose(0, 1) for z in (q, key, value)), enable_gqa=True
            )
            x = x + m.o(y.transpose(0, 1).flatten(1))
            gate, up = m.gate_up(x).chunk(2, -1) if self.torch_fuses_mlp else (m.gate(x), m.up(x))
            return x + m.down(gate.tanh() * up.sigmoid())

        outputs = {name: n * h for name, n in heads.items()} if self.torch_qkv == "apart" else {"qkv": (g + 2) * k * h}
        outputs |= {"gate_up": 2 * f} if self.torch_fuses_mlp else {"gate": f, "up": f}
        layers = {name: tn.Linear(d, count, False) for name, count in outputs.items()}
        ends = {"o": tn.Linear(k * g * h, d, False), "down": tn.Linear(f, d, bool(self.has_bias))}
        return Net(forward, norm=tn.RMSNorm(d, 1e-6), **layers, **ends)


def _leaf(shape):
    return jax.ShapeDtypeStruct(tuple(map(int, shape)), np.float32)
