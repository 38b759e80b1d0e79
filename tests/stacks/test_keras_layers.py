"""Each of Keras's stock layers computes what PyTorch's does, with weights whose shapes would hide a wrong layout."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import fluximport as fx
from tests.stacks.keras_ports import assert_close, functional, keras, output_of, randomized

layers = keras.layers


def plain(module, x):
    return module(x)


def channels_first(module, x):
    return module(x.movedim(-1, 1)).movedim(1, -1)


def sequence(module, x):
    return module(x.transpose(0, 1))[0].transpose(0, 1)


class Case(NamedTuple):
    theirs: Callable
    ours: Callable
    shape: tuple
    rule: Callable | None
    run: Callable = plain


def convolution(theirs, ours, shape=(5, 5, 3), rule=fx.conv):
    return Case(theirs, ours, shape, rule, channels_first)


def recurrent(theirs, ours, rule, **options):
    return Case(lambda: theirs(4, 4, **options), ours, (4, 4), rule, sequence)


def separable():
    module = nn.Sequential()
    module.depthwise, module.pointwise = nn.Conv2d(3, 3, 3, groups=3, bias=False), nn.Conv2d(3, 3, 1)
    return module


def rnn(cls, **options):
    return cls(4, return_sequences=True, **options)


CASES = {
    "dense": Case(lambda: nn.Linear(4, 4), lambda: layers.Dense(4), (4,), fx.linear),
    "time distributed": Case(
        lambda: nn.Linear(4, 4), lambda: layers.TimeDistributed(layers.Dense(4)), (4, 4), fx.linear
    ),
    "einsum": Case(lambda: nn.Linear(4, 4), lambda: layers.EinsumDense("ab,bc->ac", 4, bias_axes="c"), (4,), fx.linear),
    "einsum, outputs first": Case(
        lambda: nn.Linear(4, 4), lambda: layers.EinsumDense("ab,cb->ac", 4, bias_axes="c"), (4,), fx.linear
    ),
    "conv 1d": convolution(lambda: nn.Conv1d(3, 3, 3), lambda: layers.Conv1D(3, 3), (5, 3)),
    "conv 2d": convolution(lambda: nn.Conv2d(3, 3, 3), lambda: layers.Conv2D(3, 3)),
    "conv 3d": convolution(lambda: nn.Conv3d(2, 2, 2), lambda: layers.Conv3D(2, 2), (3, 3, 3, 2)),
    "conv, grouped": convolution(
        lambda: nn.Conv2d(4, 4, 2, groups=2), lambda: layers.Conv2D(4, 2, groups=2), (4, 4, 4)
    ),
    "conv, channels first": Case(
        lambda: nn.Conv2d(3, 3, 3), lambda: layers.Conv2D(3, 3, data_format="channels_first"), (3, 5, 5), fx.conv
    ),
    "depthwise": convolution(lambda: nn.Conv2d(3, 3, 3, groups=3), lambda: layers.DepthwiseConv2D(3)),
    "depthwise, multiplied": convolution(
        lambda: nn.Conv1d(3, 9, 3, groups=3), lambda: layers.DepthwiseConv1D(3, depth_multiplier=3), (5, 3)
    ),
    "separable": convolution(separable, lambda: layers.SeparableConv2D(3, 3), rule=lambda name: fx.conv(f"{name}.*")),
    "transposed 1d": convolution(
        lambda: nn.ConvTranspose1d(3, 3, 3), lambda: layers.Conv1DTranspose(3, 3), (5, 3), fx.conv_transpose
    ),
    "transposed 2d": convolution(
        lambda: nn.ConvTranspose2d(3, 3, 3, 2), lambda: layers.Conv2DTranspose(3, 3, 2), rule=fx.conv_transpose
    ),
    "transposed 3d": convolution(
        lambda: nn.ConvTranspose3d(2, 2, 2, 2), lambda: layers.Conv3DTranspose(2, 2, 2), (2, 2, 2, 2), fx.conv_transpose
    ),
    "layer norm": Case(lambda: nn.LayerNorm(4), lambda: layers.LayerNormalization(epsilon=1e-5), (4,), fx.norm),
    "rms norm": Case(lambda: nn.RMSNorm(4, 1e-6), lambda: layers.RMSNormalization(epsilon=1e-6), (4,), fx.norm),
    "group norm": convolution(
        lambda: nn.GroupNorm(2, 4), lambda: layers.GroupNormalization(2, epsilon=1e-5), (4, 4, 4), fx.norm
    ),
    "batch norm": convolution(
        lambda: nn.BatchNorm2d(3), lambda: layers.BatchNormalization(epsilon=1e-5), rule=fx.batch_norm
    ),
    "prelu": convolution(lambda: nn.PReLU(3), lambda: layers.PReLU(shared_axes=[1, 2]), (3, 3, 3), None),
    "lstm": recurrent(nn.LSTM, lambda: rnn(layers.LSTM), fx.lstm),
    "lstm, no bias": recurrent(nn.LSTM, lambda: rnn(layers.LSTM, use_bias=False), fx.lstm, bias=False),
    "lstm, both ways": recurrent(nn.LSTM, lambda: layers.Bidirectional(rnn(layers.LSTM)), fx.lstm, bidirectional=True),
    "lstm, two layers": recurrent(
        nn.LSTM, lambda: layers.RNN([layers.LSTMCell(4), layers.LSTMCell(4)], True), fx.lstm, num_layers=2
    ),
    "gru": recurrent(nn.GRU, lambda: rnn(layers.GRU), fx.gru),
    "gru, bias in keras only": recurrent(nn.GRU, lambda: rnn(layers.GRU, bias_initializer="ones"), fx.gru, bias=False),
    "gru, both ways": recurrent(nn.GRU, lambda: layers.Bidirectional(rnn(layers.GRU)), fx.gru, bidirectional=True),
    "rnn": recurrent(nn.RNN, lambda: rnn(layers.SimpleRNN), None),
}


def state_of(module):
    return {f"part.{name}": tensor for name, tensor in module.state_dict().items()}


def holding(layer, shape, **options):
    layer.name = "part"
    return functional(shape, layer, **options)


@pytest.mark.parametrize("name", CASES)
def test_a_layer_is_inferred_takes_its_rule_and_is_exported(name):
    case = CASES[name]
    theirs, x = randomized(case.theirs()), torch.randn(2, *case.shape)
    expected = case.run(theirs, x)
    for rules in [[], [case.rule("part")]] if case.rule else [[]]:
        model = fx.import_torch_ckpt(state_of(theirs), rules, like=holding(case.ours(), case.shape))
        assert_close(output_of(model, x), expected)

    other = randomized(case.theirs())
    exported = fx.export_state_dict(model, [], template=state_of(other))
    other.load_state_dict({key.removeprefix("part."): torch.tensor(np.array(value)) for key, value in exported.items()})
    assert_close(case.run(other, x).detach(), expected)


@pytest.mark.parametrize("rules", [[], [fx.embedding("part")], [fx.param("part.weight", to="part.embeddings")]])
def test_an_embedding(rules):
    theirs, ids = nn.Embedding(4, 4), torch.tensor([[0, 3, 1]])
    model = fx.import_torch_ckpt(state_of(theirs), rules, like=holding(layers.Embedding(4, 4), (3,), dtype="int32"))
    assert_close(output_of(model, ids), theirs(ids))


def attending(layer):
    inputs = keras.Input((4, 4))
    return keras.Model(inputs, layer(inputs, inputs))


@pytest.mark.parametrize("rules", [[], [fx.attention("part")]])
def test_attention(rules):
    theirs, x = randomized(nn.MultiheadAttention(4, 2, batch_first=True)), torch.randn(2, 4, 4)
    model = fx.import_torch_ckpt(state_of(theirs), rules, like=attending(layers.MultiHeadAttention(2, 2, name="part")))
    assert_close(output_of(model, x), theirs(x, x, x)[0])


def test_attention_with_grouped_queries():
    widths = {"q_proj": (4, 8), "k_proj": (4, 4), "v_proj": (4, 4), "o_proj": (8, 4)}
    theirs, x = nn.ModuleDict({name: nn.Linear(*sizes) for name, sizes in widths.items()}), torch.randn(2, 4, 4)
    heads = [theirs[name](x).unflatten(-1, (-1, 2)).transpose(1, 2) for name in ("q_proj", "k_proj", "v_proj")]
    mixed = nn.functional.scaled_dot_product_attention(*heads, enable_gqa=True)
    model = fx.import_torch_ckpt(state_of(theirs), like=attending(layers.GroupQueryAttention(2, 4, 2, name="part")))
    assert_close(output_of(model, x), theirs["o_proj"](mixed.transpose(1, 2).flatten(2)))


REFUSED = {
    "reset_after=True": (lambda: nn.GRU(4, 4, bias=False), lambda: layers.GRU(4, reset_after=False, use_bias=False)),
    "use_bias=True": (lambda: nn.LSTM(4, 4), lambda: layers.LSTM(4, use_bias=False)),
    "it is a GRU, and the model's layer is an LSTM": (lambda: nn.GRU(4, 4), lambda: layers.LSTM(3)),
    "shared_axes=": (lambda: nn.PReLU(4), lambda: layers.PReLU()),
    "groups=4": (lambda: nn.Conv1d(4, 4, 3), lambda: layers.DepthwiseConv1D(3)),
}


@pytest.mark.parametrize("advice", REFUSED)
def test_a_layer_that_cannot_compute_the_same_is_refused(advice):
    theirs, ours = REFUSED[advice]
    with pytest.raises(fx.RuleError, match=advice):
        fx.import_torch_ckpt(state_of(theirs()), like=holding(ours(), (4, 4)))
