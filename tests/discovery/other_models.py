"""Models of images, sound and sequences, mostly from torch.nn's own layers, each with a JAX twin."""

import equinox as eqx
import jax
import jax.numpy as jnp
import torch
import transformers as hf
from flax import linen as nn
from flax import nnx
from torch import nn as tn

from tests.discovery.language_models import attend, exact_gelu
from tests.discovery.pair import Pair, channels_last, compact, shapes_of, tokens
from tests.support import normal


class Net(tn.Module):
    """A PyTorch model from its forward function and its members."""

    def __init__(self, forward, **members):
        super().__init__()
        self.run = forward
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def image_pair(module, model, shape, **options):
    x = normal(*shape)
    return Pair(module, (x,), model, (channels_last(x),), **options)


def vit(s):
    """A class token, a position table, layer scale, and a dense layer on patches for PyTorch's convolution."""

    def block(self, x):
        h = nn.DenseGeneral((3, s.heads, s.head))(nn.LayerNorm()(x))
        h = nn.Dense(s.width)(attend(h[:, :, 0], h[:, :, 1], h[:, :, 2], causal=False).reshape(x.shape))
        x += self.param("a", nn.initializers.ones, (s.width,)) * h
        h = nn.Dense(s.width)(exact_gelu(nn.Dense(4 * s.width)(nn.LayerNorm()(x))))
        return x + h * self.param("b", nn.initializers.ones, (s.width,))

    def model(self, x):
        x = nn.Dense(s.width)(x.reshape(-1, 3, 4, 3, 4, 3).swapaxes(2, 3).reshape(-1, 9, 48))
        start = jnp.tile(self.param("start", nn.initializers.zeros, (s.width,)), (len(x), 1, 1))
        x = jnp.concatenate([start, x], 1) + self.param("where", nn.initializers.zeros, (10, s.width))
        for _ in range(s.layers):
            x = compact(block)(x)
        return nn.LayerNorm()(x)

    config = hf.Dinov2Config(
        hidden_size=s.width, num_hidden_layers=s.layers, num_attention_heads=s.heads, image_size=12, patch_size=4
    )
    return image_pair(hf.Dinov2Model(config), compact(model), (2, 3, 12, 12))


def whisper(s):
    """Convolutions over time, and keys without a bias for Flax's attention, which has one."""

    def model(self, x):
        x = exact_gelu(nn.Conv(s.width, (3,), padding=1)(x))
        x = exact_gelu(nn.Conv(s.width, (3,), 2, padding=1)(x)) + self.param(
            "where", nn.initializers.zeros, (6, s.width)
        )
        for _ in range(s.layers):
            x += nn.MultiHeadDotProductAttention(s.heads)(nn.LayerNorm(1e-5)(x))
            h = exact_gelu(nn.Dense(s.hidden)(nn.LayerNorm(1e-5)(x)))
            x += nn.Dense(s.width)(h)
        return nn.LayerNorm(1e-5)(x)

    config = hf.WhisperConfig(
        d_model=s.width,
        encoder_layers=s.layers,
        encoder_attention_heads=s.heads,
        encoder_ffn_dim=s.hidden,
        num_mel_bins=5,
        max_source_positions=6,
    )
    return image_pair(hf.models.whisper.modeling_whisper.WhisperEncoder(config), compact(model), (2, 5, 12))


def strided(padding=1):
    module = tn.Sequential(tn.Conv2d(3, 4, 3, 2, 1))
    return image_pair(module, nn.Conv(4, (3, 3), 2, padding), (2, 3, 8, 6), as_jax=channels_last)


def resnet(s):
    """Batch statistics, a shortcut that runs first in JAX, a depthwise convolution and a flatten."""
    c = s.width // 4

    def torch_block(inputs, stride):
        main = [tn.Conv2d(inputs, c, 3, stride, 1, bias=False), tn.BatchNorm2d(c), tn.ReLU(True)]
        main += [tn.Conv2d(c, c, 3, 1, 1, groups=c), tn.BatchNorm2d(c)]
        short = tn.Sequential(*([tn.Conv2d(inputs, c, 1, stride), tn.BatchNorm2d(c)] if stride > 1 else []))
        return Net(lambda m, x: (m.main(x) + m.short(x)).relu(), main=tn.Sequential(*main), short=short)

    def block(stride):
        def run(self, x):
            short = nn.BatchNorm(True)(nn.Conv(c, (1, 1), stride)(x)) if stride > 1 else x
            x = nn.relu(nn.BatchNorm(True)(nn.Conv(c, (3, 3), stride, 1, use_bias=False)(x)))
            return nn.relu(short + nn.BatchNorm(True)(nn.Conv(c, (3, 3), feature_group_count=c)(x)))

        return compact(run)

    def model(self, x):
        for stride in strides:
            x = block(stride)(x)
        return nn.Dense(5)(nn.LayerNorm(1e-5)(x.reshape(len(x), -1)))

    strides = [2] + [1] * s.layers
    blocks = tn.Sequential(*(torch_block(3 if stride > 1 else c, stride) for stride in strides))
    module = tn.Sequential(blocks, tn.Flatten(), tn.LayerNorm(12 * c), tn.Linear(12 * c, 5))
    return image_pair(module, compact(model), (2, 3, 8, 6))


def unet(s):
    """NNX, with group norms, square transposed convolutions of both kinds, and a skip connection."""
    c = s.width // 4

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.a, self.b = nnx.Conv(2, c, (3, 3), rngs=rngs), nnx.Conv(c, c, (4, 4), 4, rngs=rngs)
            self.c = nnx.GroupNorm(c, 2, epsilon=1e-5, rngs=rngs)
            self.d = nnx.ConvTranspose(c, c, (2, 2), (2, 2), padding="VALID", rngs=rngs)
            self.e = nnx.ConvTranspose(c, c, (4, 4), (2, 2), padding=2, transpose_kernel=True, rngs=rngs)
            self.f = nnx.Conv(2 * c, c, (3, 3), padding=2, input_dilation=2, rngs=rngs)
            self.g = nnx.Linear(c, 3, rngs=rngs)

        def __call__(self, x):
            skip = jax.nn.silu(self.a(x))
            x = self.e(jax.nn.silu(self.d(self.c(self.b(skip)))))
            return self.g(jax.nn.silu(self.f(jnp.concatenate([x, skip], -1))))

    def forward(m, x):
        skip = m.stem(x)
        return m.out(torch.cat([m.middle(skip), skip], 1))

    middle = [
        tn.Conv2d(c, c, 4, 4),
        tn.GroupNorm(2, c),
        tn.ConvTranspose2d(c, c, 2, 2),
        tn.SiLU(),
        tn.ConvTranspose2d(c, c, 4, 2, 1),
    ]
    out = tn.Sequential(tn.ConvTranspose2d(2 * c, c, 3, 2), tn.SiLU(), tn.Conv2d(c, 3, 1))
    module = Net(
        forward, stem=tn.Sequential(tn.Conv2d(2, c, 3, padding=1), tn.SiLU()), middle=tn.Sequential(*middle), out=out
    )
    return image_pair(module, lambda: Model(nnx.Rngs(0)), (2, 2, 8, 8), as_jax=channels_last)


def vae_decoder(s):
    """A dense layer into a channels-last map, a norm over a whole cube, and weight norm."""

    def model(self, z):
        x = nn.relu(nn.Dense(64)(z)).reshape(-1, 4, 4, 4)
        x = nn.LayerNorm(1e-5, reduction_axes=(1, 2, 3), feature_axes=(1, 2, 3))(nn.Conv(4, (3, 3))(x))
        return nn.Conv(s.heads, (3, 3))(x)

    layers = [
        tn.Linear(6, 64),
        tn.ReLU(),
        tn.Unflatten(1, (4, 4, 4)),
        tn.Conv2d(4, 4, 3, padding=1),
        tn.LayerNorm([4, 4, 4]),
    ]
    last = tn.utils.parametrizations.weight_norm(tn.Conv2d(4, s.heads, 3, padding=1))
    return Pair(tn.Sequential(*layers, last), (normal(3, 6),), compact(model), as_jax=channels_last)


def flattening(side, channels, is_decoder):
    """A dense layer before or after a map of this size."""
    size = side * side * channels

    def encoder(self, x):
        return nn.Dense(5)(nn.relu(nn.Conv(channels, (3, 3))(x.transpose(0, 2, 3, 1))).reshape(-1, size))

    def decoder(self, z):
        return nn.Conv(3, (3, 3))(nn.relu(nn.Dense(size)(z)).reshape(-1, side, side, channels))

    if is_decoder:
        layers = [tn.Linear(5, size), tn.ReLU(), tn.Unflatten(1, (channels, side, side))]
        module = tn.Sequential(*layers, tn.Conv2d(channels, 3, 3, padding=1))
        return Pair(module, (normal(3, 5),), compact(decoder), as_jax=channels_last)
    module = tn.Sequential(tn.Conv2d(3, channels, 3, padding=1), tn.ReLU(), tn.Flatten(), tn.Linear(size, 5))
    return Pair(module, (normal(3, 3, side, side),), compact(encoder))


def equinox_encoder(s):
    """torch.nn's transformer, whose attention applies its weights without calling a layer, in Equinox's layers."""

    class Block(eqx.Module):
        attention: eqx.nn.MultiheadAttention
        mlp: eqx.nn.MLP
        norms: list

        def __init__(self, key):
            biases = {f"use_{name}_bias": True for name in ("query", "key", "value", "output")}
            self.attention = eqx.nn.MultiheadAttention(s.heads, s.width, **biases, key=key)
            self.mlp = eqx.nn.MLP(s.width, s.width, s.hidden, 1, key=key)
            self.norms = [eqx.nn.LayerNorm(s.width) for _ in range(2)]

        def __call__(self, x):
            x = jax.vmap(self.norms[0])(x + self.attention(x, x, x))
            return jax.vmap(self.norms[1])(x + jax.vmap(self.mlp)(x))

    def forward(model, ids):
        x = jax.vmap(model[0])(ids)
        for block in model[1]:
            x = block(x)
        return model[2](x.mean(0))

    def build():
        key = jax.random.key(0)
        return (
            eqx.nn.Embedding(s.vocab, s.width, key=key),
            [Block(key) for _ in range(s.layers)],
            eqx.nn.Linear(s.width, s.width, key=key),
        )

    layer = tn.TransformerEncoderLayer(s.width, s.heads, s.hidden, batch_first=True)
    members = {
        "embed": tn.Embedding(s.vocab, s.width),
        "encoder": tn.TransformerEncoder(layer, s.layers),
        "head": tn.Linear(s.width, s.width),
    }
    module = Net(lambda m, ids: m.head(m.encoder(m.embed(ids)).mean(1)), **members)
    return Pair(module, (tokens(),), build, call=lambda model, ids: jax.vmap(lambda row: forward(model, row))(ids))


def _recurrent(s, kind, cell):
    def model(self, ids):
        x = nn.Embed(s.vocab, s.head)(ids)
        for _ in range(2):
            x = nn.RNN(cell(s.head))(x)
        return nn.Dense(3)(x)

    members = {
        "embed": tn.Embedding(s.vocab, s.head),
        "rnn": kind(s.head, s.head, 2, batch_first=True),
        "out": tn.Linear(s.head, 3),
    }
    return Pair(Net(lambda m, ids: m.out(m.rnn(m.embed(ids))[0]), **members), (tokens(2, 5),), compact(model))


def lstm(s):
    return _recurrent(s, tn.LSTM, nn.OptimizedLSTMCell)


def gru(s):
    return _recurrent(s, tn.GRU, nn.GRUCell)


def two_way_lstm(s):
    """Cells written by hand, with one bias and their gates in one matrix."""

    def run(p, x, reverse):
        def step(state, x):
            i, f, g, o = jnp.split(x @ p["x"] + state[0] @ p["h"] + p["b"], 4, -1)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            return (h := jax.nn.sigmoid(o) * jnp.tanh(c), c), h

        return jax.lax.scan(step, (jnp.zeros((x.shape[1], s.head)),) * 2, x, reverse=reverse)[1]

    def forward(p, x):
        back = run(p["left"], x, True)
        return jnp.concatenate([run(p["right"], x, False), back], -1)

    cell = shapes_of(x=(5, 4 * s.head), h=(s.head, 4 * s.head), b=(4 * s.head,))
    return Pair(tn.LSTM(5, s.head, bidirectional=True), (normal(6, 2, 5),), {"left": cell, "right": cell}, call=forward)


def experts(s):
    """A module for each expert in PyTorch, and square stacked weights with biases in JAX."""
    d, e = s.head, s.experts

    def route(m, x):
        scores, chosen = m.router(x).softmax(-1).topk(2)
        y = torch.zeros_like(x)
        for number, expert in enumerate(m.experts):
            rows, rank = torch.where(chosen == number)
            if len(rows):
                y[rows] += scores[rows, rank, None] * expert(x[rows])
        return x + y

    def block(x, p):
        scores, chosen = jax.lax.top_k(jax.nn.softmax(x @ p["r"] + p["rb"]), 2)
        h = jnp.tanh(jnp.einsum("td,def->tef", x, p["a"]) + p["ab"])
        y = jnp.einsum("tef,efd->ted", h, p["b"]) + p["bb"]
        return x + jnp.einsum("tk,tke,ted->td", scores, jax.nn.one_hot(chosen, e), y), None

    def torch_block():
        members = tn.ModuleList(tn.Sequential(tn.Linear(d, d), tn.Tanh(), tn.Linear(d, d)) for _ in range(e))
        return Net(route, router=tn.Linear(d, e), experts=members)

    n = s.layers
    params = shapes_of(r=(n, d, e), rb=(n, e), a=(n, d, e, d), ab=(n, e, d), b=(n, e, d, d), bb=(n, e, d))
    module = tn.Sequential(*(torch_block() for _ in range(n)))
    return Pair(module, (normal(40, d),), params, call=lambda p, x: jax.lax.scan(block, x, p)[0])


def towers(s):
    """Twin branches that JAX runs in the other order, a layer that runs twice, two biases in one sum, two heads."""
    d = s.head

    def tower():
        return tn.Sequential(tn.Linear(d, d), tn.Tanh(), tn.Linear(d, d), tn.Tanh(), tn.Linear(d, d))

    def forward(m, x):
        x = m.shared(m.shared((x - m.centre) * m.spread).tanh()) + m.p + m.q
        x = m.left(x) * m.right(x).sigmoid()
        return {"a": m.a(x), "b": m.b(x)}

    def model(self, x):
        centre, spread, p, q = (self.param(name, nn.initializers.zeros, (d,)) for name in "wxyz")
        shared = nn.Dense(d)
        x = shared(jnp.tanh(shared(spread * (x - centre)))) + p + q
        gate, value = (nn.Sequential([nn.Dense(d), jnp.tanh, nn.Dense(d), jnp.tanh, nn.Dense(d)])(x) for _ in range(2))
        x = value * nn.sigmoid(gate)
        b = nn.Dense(3)(x)
        return nn.Dense(3)(x), b

    vectors = {name: tn.Parameter(torch.zeros(d)) for name in "pq"} | {
        name: tn.Buffer(torch.zeros(d)) for name in ("centre", "spread")
    }
    heads = {name: tn.Linear(d, 3) for name in ("a", "b", "unused")}
    return Pair(
        Net(forward, shared=tn.Linear(d, d), left=tower(), right=tower(), **heads, **vectors),
        (normal(6, d),),
        compact(model),
    )


def equinox_cnn(s):
    """Equinox's convolutions, batch statistics in a separate state, and recurrent cells."""
    c = s.head

    class Model(eqx.Module):
        layers: list

        def __init__(self):
            k = jax.random.key(0)
            self.layers = [
                eqx.nn.Conv2d(3, c, 3, key=k),
                eqx.nn.BatchNorm(c, "batch", mode="ema"),
                eqx.nn.PReLU(),
                eqx.nn.ConvTranspose2d(c, c, 3, 2, key=k),
                eqx.nn.GroupNorm(2, c),
                eqx.nn.Linear(c * 81, c, key=k),
                eqx.nn.RMSNorm(c),
                eqx.nn.LSTMCell(c, c, key=k),
                eqx.nn.GRUCell(c, c, key=k),
            ]

        def __call__(self, x, state):
            conv, norm, prelu, up, groups, dense, rms, lstm, gru = self.layers
            x, _ = norm(conv(x), state)
            x = rms(dense(groups(up(prelu(x))).reshape(-1)))
            st = (jnp.zeros(c),) * 2
            g = jnp.zeros(c)
            for _ in range(3):
                st = lstm(x, st)
                g = gru(st[0], g)
            return g

    def forward(m, x):
        x = m.body(x)
        st = g = None
        for _ in range(3):
            st = m.lstm(x, st)
            g = m.gru(st[0], g)
        return g

    body = tn.Sequential(
        tn.Conv2d(3, c, 3),
        tn.BatchNorm2d(c),
        tn.PReLU(),
        tn.ConvTranspose2d(c, c, 3, 2),
        tn.GroupNorm(2, c),
        tn.Flatten(),
        tn.Linear(81 * c, c),
        tn.RMSNorm(c, 1e-5),
    )
    return Pair(
        Net(forward, body=body, lstm=tn.LSTMCell(c, c), gru=tn.GRUCell(c, c)),
        (normal(2, 3, 6, 6),),
        lambda: eqx.nn.make_with_state(Model)(),
        call=lambda m, x: jax.vmap(lambda x: eqx.nn.inference_mode(m[0])(x, m[1]), axis_name="batch")(x),
    )


def joined_inputs(s):
    """A skip connection that JAX joins in the other order, and a flattened map beside other features."""

    def model(self, x, extra):
        x = jnp.concatenate([x, nn.relu(nn.Conv(4, (3, 3))(x))], -1)
        x = nn.max_pool(nn.Conv(5, (3, 3))(x), (2, 2), (2, 2))
        return nn.Dense(s.heads)(jnp.concatenate([x.reshape(len(x), -1), extra], -1))

    def forward(m, x, extra):
        x = tn.functional.max_pool2d(m.b(torch.cat([m.a(x).relu(), x], 1)), 2)
        return m.c(torch.cat([x.flatten(1), extra], 1))

    x, extra = normal(3, 2, 6, 4), normal(3, 4)
    module = Net(forward, a=tn.Conv2d(2, 4, 3, padding=1), b=tn.Conv2d(6, 5, 3, padding=1), c=tn.Linear(34, s.heads))
    return Pair(module, (x, extra), compact(model), (channels_last(x), extra))
