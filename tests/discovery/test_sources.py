"""Ports that cut, join, add or fold PyTorch's tensors, under names that say nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen
from torch import nn as tn

import fluximport as fx
from tests.discovery.other_models import Net
from tests.discovery.pair import Pair, channels_last, compact
from tests.discovery.test_layouts import assert_found_and_exported, port, vector
from tests.discovery.toys import gru_with_other_gate_order
from tests.support import normal


def mix(parts, library):
    """A function in which each part has a role of its own."""
    return sum(library.tanh(part * (n + 1)).sum(-1)[:, None] * parts[0] for n, part in enumerate(parts))


def parts_in_another_order(sizes, seed):
    """PyTorch stores the parts in one order and uses them in another, and JAX multiplies them in a third."""
    used, listed = (np.random.default_rng([seed, n]).permutation(len(sizes)) for n in range(2))

    def theirs(m, x):
        parts = m.a(x).split(sizes, -1)
        return mix([parts[n] for n in used], torch)

    def ours(w, x):
        parts = {n: x @ w[f"k{n}"] + w[f"c{n}"] for n in listed}
        return mix([parts[n] for n in used], jnp)

    leaves = {f"k{n}": (6, size) for n, size in enumerate(sizes)} | {f"c{n}": (size,) for n, size in enumerate(sizes)}
    return port(Net(theirs, a=tn.Linear(6, sum(sizes))), ours, **leaves)


def layers_in_another_order(sizes, seed):
    """JAX joins the layers in an order that PyTorch neither defines nor calls them in."""
    joined = np.random.default_rng(seed).permutation(len(sizes)).tolist()
    layers = {f"{'zyxwvutsrqponm'[n]}{n % 3}": tn.Linear(6, size) for n, size in enumerate(sizes)}

    def ours(w, x):
        parts = jnp.split(x @ w["k"] + w["c"], np.cumsum([sizes[n] for n in joined])[:-1], -1)
        return mix([parts[joined.index(n)] for n in range(len(sizes))], jnp)

    module = Net(lambda m, x: mix([getattr(m, name)(x) for name in layers], torch), **layers)
    return port(module, ours, k=(6, sum(sizes)), c=(sum(sizes),))


def joined_in_an_order_that_no_use_shows():
    layers = {name: tn.Linear(6, 4, False) for name in "abcde"}
    module = Net(lambda m, x: sum(getattr(m, name)(x).tanh() * (n + 1) for n, name in enumerate(layers)), **layers)
    return port(module, lambda w, x: jnp.array([3.0, 1, 5, 2, 4]) @ jnp.tanh(x @ w["k"]).reshape(-1, 5, 4), k=(6, 20))


def biases_of_several_modules():
    def theirs(m, x):
        return (m.first(x) + m.shift + m.second(x.tanh()) + m.more).tanh()

    module = Net(theirs, first=tn.Linear(6, 4), second=tn.Linear(6, 4), shift=vector(4), more=vector(4))
    return port(module, lambda w, x: jnp.tanh(x @ w["p"] + jnp.tanh(x) @ w["q"] + w["r"]), p=(6, 4), q=(6, 4), r=(4,))


def vectors_in_one_leaf(shape):
    def ours(w, x):
        a, b, c = jnp.split(w["all"], 3)
        return jnp.tanh(x @ w["k"] * c + a) * b

    module = Net(
        lambda m, x: (m.fc(x) * m.u + m.v).tanh() * m.w, fc=tn.Linear(6, 4, False), **{n: vector(4) for n in "wuv"}
    )
    return port(module, ours, k=(6, 4), all=shape)


def function_of_vectors(function):
    module = Net(lambda m, x: m.fc(x).tanh() * function(m.a, m.b), fc=tn.Linear(6, 4, False), a=vector(4), b=vector(4))
    return port(module, lambda w, x: jnp.tanh(x @ w["k"]) * w["r"], k=(6, 4), r=(4,))


def function_of_matrices(function):
    members = {"w": vector(4, 6), "up": vector(4, 2), "down": vector(2, 6), "gain": vector(4)}
    module = Net(lambda m, x: tn.functional.linear(x, function(m)).tanh(), **members)
    return port(module, lambda w, x: jnp.tanh(x @ w["k"]), k=(6, 4))


def folded_convolutions():
    def block(inputs, bias):
        return tn.Sequential(tn.Conv1d(inputs, 5, 3, padding=1, bias=bias), tn.BatchNorm1d(5, eps=1e-3))

    def theirs(m, x):
        x = m.stem(x.T[None]).relu()
        return (m.main(x.tanh()) + m.short(x)).relu()[0].T

    def ours(w, x):
        def conv(name, x):
            return (
                jax.lax.conv_general_dilated(x, w[name], (1,), "SAME", None, None, ("NWC", "WIO", "NWC")) + w[name * 2]
            )

        x = jax.nn.relu(conv("p", x[None]))
        return jax.nn.relu(conv("q", jnp.tanh(x)) + conv("r", x))[0]

    module = Net(theirs, stem=block(6, True), main=block(5, False), short=block(5, False))
    return port(module, ours, p=(3, 6, 5), q=(3, 5, 5), r=(3, 5, 5), pp=(5,), qq=(5,), rr=(5,))


def folded_layer_scale():
    module = Net(lambda m, x: x + m.gamma * m.fc(x), fc=tn.Linear(6, 6), gamma=vector(6))
    return port(module, lambda w, x: x + (x @ w["k"] + w["c"]), k=(6, 6), c=(6,))


def batch_norm_as_scale_and_shift():
    module = tn.Sequential(tn.Linear(6, 4, False), tn.BatchNorm1d(4), tn.Tanh())
    return port(module, lambda w, x: jnp.tanh(x @ w["k"] * w["p"] + w["q"]), k=(6, 4), p=(4,), q=(4,))


def lstm_with_one_matrix():
    """The input and the state are joined, and the gates are in the order i, g, f, o, as in Haiku."""

    def ours(w, x):
        def turn(state, x):
            i, g, f, o = jnp.split(jnp.concatenate([x, state[0]]) @ w["k"] + w["c"], 4)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        return jax.lax.scan(turn, (jnp.zeros(4),) * 2, x)[1]

    return port(Net(lambda m, x: m.rnn(x)[0], rnn=tn.LSTM(6, 4)), ours, normal(5, 6), k=(10, 16), c=(16,))


PORTS = {
    "twelve unequal parts": lambda: parts_in_another_order([7, 5, 5, 3, 2, 9, 4, 8, 3, 3, 10, 11], seed=0),
    "ten equal parts": lambda: parts_in_another_order([3] * 10, seed=1),
    "ten equal layers": lambda: layers_in_another_order([3] * 10, seed=2),
    "eight unequal layers": lambda: layers_in_another_order([7, 5, 5, 3, 2, 9, 4, 3], seed=3),
    "vectors end to end": lambda: vectors_in_one_leaf((12,)),
    "vectors as rows": lambda: vectors_in_one_leaf((3, 4)),
    "a product of vectors": lambda: function_of_vectors(lambda a, b: tn.functional.softplus(a) * b),
    "a function with numbers": lambda: function_of_vectors(lambda a, b: 0.5 - 3 * a / (1 + b.sigmoid() ** 2)),
    "a low-rank update": lambda: function_of_matrices(lambda m: (m.w + m.up @ m.down) * m.gain[:, None]),
} | {
    make.__name__: make
    for make in (
        *(joined_in_an_order_that_no_use_shows, biases_of_several_modules, folded_convolutions, folded_layer_scale),
        *(batch_norm_as_scale_and_shift, gru_with_other_gate_order, lstm_with_one_matrix),
    )
}


@pytest.mark.parametrize("name", PORTS)
def test_a_right_port_is_found_and_exports_again(name, tmp_path):
    assert_found_and_exported(PORTS[name](), tmp_path)


def folded_residual_blocks(depth, width):
    def block():
        layers = {"conv": tn.Conv2d(width, width, 3, padding=1, bias=False), "norm": tn.BatchNorm2d(width)}
        return Net(lambda m, x: x + m.norm(m.conv(x)).tanh(), **layers)

    def ours(_, x):
        for _ in range(depth):
            x = x + jnp.tanh(linen.Conv(width, (3, 3))(x))
        return x

    x = normal(2, width, 5, 5)
    module = Net(lambda m, x: m.blocks(x), blocks=tn.Sequential(*(block() for _ in range(depth))))
    return Pair(module, (x,), compact(ours), (channels_last(x),), as_jax=channels_last)


def test_rules_for_folded_batch_norms_serve_a_larger_model():
    found = folded_residual_blocks(2, 3).discover()
    assert (found.ok, len(found.rules)) == (True, 4), str(found)
    folded_residual_blocks(3, 4).check(found.rules)


def test_a_number_that_may_follow_from_the_width_refuses_another_width():
    def pair(width):
        module = Net(lambda m, x: x @ (m.w * width**-0.5), w=vector(6, width))
        return port(module, lambda w, x: x @ w["k"], k=(6, width))

    found = pair(5).discover()
    assert found.ok, str(found)
    with pytest.raises(fx.RuleError, match="numbers in its function"):
        pair(7).check(found.rules)


def test_a_port_that_lacks_one_term_of_a_sum_is_refused():
    module = Net(lambda m, x: (m.fc(x) + m.shift).tanh() + m.late, fc=tn.Linear(6, 4), shift=vector(4), late=vector(4))
    found = port(module, lambda w, x: jnp.tanh(x @ w["k"] + w["c"]), k=(6, 4), c=(4,)).discover()
    assert not found.ok
    assert "late" in str(found)
