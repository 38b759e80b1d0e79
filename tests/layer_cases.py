"""Each common layer in PyTorch, linen and NNX, with the rules that map it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn

import fluximport as fx
from tests.support import normal, randomized


def plain(module, x):
    return module(x)


def channels_first(module, x):
    return module(x.movedim(-1, 1)).movedim(1, -1)


def first_output(module, x):
    return module(x)[0]


@dataclass
class Case:
    """`linen` builds a layer named `layer`, and `nnx` one from an `Rngs`. Inputs have channels last."""

    torch: Callable
    linen: Callable | None
    nnx: Callable | None
    rules: list
    shape: tuple
    run_torch: Callable = plain
    run_flax: Callable = plain
    always: list = field(default_factory=list)
    """Rules that inference cannot stand in for."""
    integer_input: bool = False

    def input(self):
        return np.arange(6).reshape(self.shape) % 5 if self.integer_input else normal(*self.shape)

    def torch_model(self, seed=0):
        return randomized(nn.ModuleDict({"layer": self.torch()}), seed)

    def expected(self, model):
        with torch.no_grad():
            return self.run_torch(model["layer"], torch.from_numpy(self.input())).numpy()

    def flax_model(self, api):
        """The `like` argument, and a function from the import's result to the layer's output."""
        case, x = self, jnp.asarray(self.input())

        class Linen(linen.Module):
            def setup(self):
                self.layer = case.linen()

            def __call__(self, x):
                return case.run_flax(self.layer, x)

        class Nnx(nnx.Module):
            def __init__(self):
                self.layer = case.nnx(nnx.Rngs(0))

        if api == "linen":
            return fx.blueprint(Linen(), x), lambda variables: jax.jit(Linen().apply)(variables, x)
        return Nnx, nnx.jit(lambda model: case.run_flax(model.layer, x))


class Conv1D(nn.Module):
    """GPT-2's linear layer."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(6, 6)), nn.Parameter(torch.zeros(6))

    def forward(self, x):
        return x @ self.weight + self.bias


def conv(rank, groups=1, wrap=lambda layer: layer, edit=()):
    window, options = (3, 2, 3)[:rank], {"padding": "VALID", "feature_group_count": groups}
    return Case(
        lambda: wrap(getattr(nn, f"Conv{rank}d")(4, 4, window, groups=groups)),
        lambda: linen.Conv(4, window, **options),
        lambda rngs: nnx.Conv(4, 4, window, **options, rngs=rngs),
        [*edit, fx.conv("layer")],
        (2, *(5,) * rank, 4),
        channels_first,
    )


def conv_transpose(rank, transpose_kernel):
    window = (3,) * rank
    options = {"strides": (2,) * rank, "padding": "VALID", "transpose_kernel": transpose_kernel}
    return Case(
        lambda: getattr(nn, f"ConvTranspose{rank}d")(3, 3, 3, stride=2),
        lambda: linen.ConvTranspose(3, window, **options),
        lambda rngs: nnx.ConvTranspose(3, 3, window, **options, rngs=rngs),
        [fx.conv_transpose("layer")],
        (2, *(4,) * rank, 3),
        channels_first,
    )


def norm(torch_layer, name, run_torch=channels_first, rule=fx.norm, **options):
    return Case(
        torch_layer,
        lambda: getattr(linen, name)(epsilon=1e-5, **options),
        lambda rngs: getattr(nnx, name)(4, epsilon=1e-5, **options, rngs=rngs),
        [rule("layer")],
        (2, 4, 4, 4),
        run_torch,
    )


class GroupedAttention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        if fused:
            self.qkv = nn.Linear(8, 16)
        else:
            self.q_proj, self.k_proj, self.v_proj = nn.Linear(8, 8), nn.Linear(8, 4), nn.Linear(8, 4)
        self.o_proj = nn.Linear(8, 8)

    def forward(self, x):
        parts = (
            self.qkv(x).split([8, 4, 4], -1)
            if hasattr(self, "qkv")
            else (self.q_proj(x), self.k_proj(x), self.v_proj(x))
        )
        q, k, v = (part.unflatten(-1, (-1, 2)).transpose(1, 2) for part in parts)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


def without_key_and_output_biases():
    attention = GroupedAttention(False)
    attention.k_proj.bias = attention.o_proj.bias = None
    return attention


class LinenGroupedAttention(linen.Module):
    @linen.compact
    def __call__(self, x):
        q, k, v = (linen.DenseGeneral((n, 2), name=name)(x) for name, n in (("query", 4), ("key", 2), ("value", 2)))
        return linen.DenseGeneral(8, axis=(-2, -1), name="out")(jax.nn.dot_product_attention(q, k, v))


def grouped_attention(fused, linen_layer, rule, always=()):
    return Case(
        lambda: GroupedAttention(fused),
        linen_layer,
        lambda rngs: nnx.MultiHeadAttention(4, 8, num_kv_heads=2, decode=False, rngs=rngs),
        [rule],
        (2, 3, 8),
        always=list(always),
    )


class LinenStack(linen.Module):
    cell: type

    def setup(self):
        self.layers = [linen.Bidirectional(linen.RNN(self.cell(4)), linen.RNN(self.cell(4))) for _ in range(2)]

    def __call__(self, x):
        return self.layers[1](self.layers[0](x))


def nnx_rnn(cell, inputs, rngs):
    return nnx.RNN(cell(inputs, 4, rngs=rngs), rngs=rngs)


def deep_recurrent(torch_layer, linen_cell, nnx_cell, rule):
    def nnx_stack(rngs):
        pairs = ([nnx_rnn(nnx_cell, inputs, rngs) for _ in range(2)] for inputs in (4, 8))
        return nnx.Sequential(*(nnx.Bidirectional(*pair, rngs=rngs) for pair in pairs))

    return Case(
        lambda: torch_layer(4, 4, 2, batch_first=True, bidirectional=True, bias=nnx_cell is not nnx.GRUCell),
        lambda: LinenStack(linen_cell),
        nnx_cell and nnx_stack,
        [rule("layer", to="layer.{layer}.{direction}_rnn.cell")],
        (2, 3, 4),
        first_output,
    )


def legacy_weight_norm(layer):
    with pytest.warns(FutureWarning):
        return nn.utils.weight_norm(layer)


CASES = {
    "linear": Case(
        lambda: nn.Linear(6, 6),
        lambda: linen.Dense(6),
        lambda r: nnx.Linear(6, 6, rngs=r),
        [fx.linear("layer")],
        (2, 6),
    ),
    "linear without bias": Case(
        lambda: nn.Linear(6, 6, bias=False),
        lambda: linen.Dense(6, use_bias=False),
        lambda r: nnx.Linear(6, 6, use_bias=False, rngs=r),
        [fx.linear("layer")],
        (2, 6),
    ),
    "general linear": Case(
        lambda: nn.Linear(4, 4),
        lambda: linen.DenseGeneral((2, 2), axis=(-2, -1)),
        lambda r: nnx.LinearGeneral((2, 2), (2, 2), axis=(-2, -1), rngs=r),
        [fx.linear("layer", layout="(n h) (a b) -> a b n h", n=2, a=2)],
        (3, 2, 2),
        lambda module, x: module(x.flatten(1)).unflatten(1, (2, 2)),
    ),
    "einsum": Case(
        lambda: nn.Linear(3, 9),
        lambda: linen.Einsum((3, 3, 3), "bd,ndh->bnh"),
        lambda r: nnx.Einsum("bd,ndh->bnh", (3, 3, 3), (3, 3), rngs=r),
        [fx.linear("layer", layout="(n h) d -> n d h", h=3)],
        (2, 3),
        lambda module, x: module(x).unflatten(1, (3, 3)),
    ),
    "stored as in, out": Case(
        Conv1D,
        lambda: linen.Dense(6),
        lambda r: nnx.Linear(6, 6, rngs=r),
        [],
        (2, 6),
        always=[fx.linear("layer", stored="in_out")],
    ),
    "after a flatten": Case(
        lambda: nn.Linear(12, 12),
        lambda: linen.Dense(12),
        lambda r: nnx.Linear(12, 12, rngs=r),
        [],
        (2, 2, 3, 2),
        lambda module, x: module(x.movedim(-1, 1).flatten(1)),
        lambda module, x: module(x.reshape(2, -1)),
        [fx.linear("layer", layout="o (c h w) -> (h w c) o", c=2, h=2)],
    ),
    **{
        f"conv{rank}d in {groups} groups": conv(rank, groups)
        for rank, groups in [(1, 1), (2, 1), (3, 1), (2, 2), (2, 4)]
    },
    **{f"transposed conv{rank}d, {flag}": conv_transpose(rank, flag) for rank in (1, 2) for flag in (False, True)},
    "weight norm": conv(1, wrap=nn.utils.parametrizations.weight_norm, edit=[fx.weight_norm("layer")]),
    "weight norm by position": conv(
        1, wrap=lambda layer: nn.utils.parametrizations.weight_norm(layer, dim=2), edit=[fx.weight_norm("layer")]
    ),
    "legacy weight norm": conv(2, wrap=legacy_weight_norm, edit=[fx.weight_norm("layer")]),
    "layer norm": norm(lambda: nn.LayerNorm(4), "LayerNorm", plain),
    "rms norm": norm(lambda: nn.RMSNorm(4, eps=1e-5), "RMSNorm", plain),
    "group norm": norm(lambda: nn.GroupNorm(2, 4), "GroupNorm", num_groups=2),
    "instance norm": norm(lambda: nn.InstanceNorm2d(4, affine=True), "InstanceNorm"),
    "batch norm": norm(lambda: nn.BatchNorm2d(4), "BatchNorm", rule=fx.batch_norm, use_running_average=True),
    "embedding": Case(
        lambda: nn.Embedding(5, 5),
        lambda: linen.Embed(5, 5),
        lambda r: nnx.Embed(5, 5, rngs=r),
        [fx.embedding("layer")],
        (2, 3),
        integer_input=True,
    ),
    "prelu": Case(
        nn.PReLU,
        linen.PReLU,
        lambda r: nnx.PReLU(),
        [fx.layer("layer", {"weight": ("negative_slope", [fx.reshape()])})],
        (2, 6),
    ),
    "packed attention": Case(
        lambda: nn.MultiheadAttention(8, 2, batch_first=True),
        lambda: linen.MultiHeadDotProductAttention(2),
        lambda r: nnx.MultiHeadAttention(2, 8, decode=False, rngs=r),
        [fx.attention("layer", heads=2)],
        (2, 3, 8),
        lambda module, x: module(x, x, x)[0],
    ),
    "attention with narrower keys": Case(
        lambda: nn.MultiheadAttention(8, 2, kdim=4, vdim=4, batch_first=True),
        lambda: linen.MultiHeadDotProductAttention(2),
        lambda r: nnx.MultiHeadAttention(2, 8, in_kv_features=4, decode=False, rngs=r),
        [fx.attention("layer")],
        (2, 3, 8),
        lambda module, x: module(x, x[..., :4], x[..., 4:])[0],
        lambda module, x: module(x, x[..., :4], x[..., 4:]),
    ),
    "grouped queries": grouped_attention(
        False, None, fx.attention("layer", qkv=("q_proj", "k_proj", "v_proj"), out="o_proj", heads=4, kv_heads=2)
    ),
    "attention with some biases": replace(
        grouped_attention(False, None, fx.attention("layer", qkv=("q_proj", "k_proj", "v_proj"), out="o_proj")),
        torch=without_key_and_output_biases,
    ),
    "fused grouped queries": grouped_attention(
        True,
        LinenGroupedAttention,
        fx.attention("layer", qkv=("query", "key", "value"), out="o_proj"),
        [
            fx.split("layer.qkv", ["layer.query", "layer.key", "layer.value"], sizes=[8, 4, 4]),
            fx.rename("layer.o_proj", "layer.out"),
        ],
    ),
    "deep lstm": deep_recurrent(nn.LSTM, linen.LSTMCell, nnx.LSTMCell, fx.lstm),
    "deep optimized lstm": deep_recurrent(nn.LSTM, linen.OptimizedLSTMCell, nnx.OptimizedLSTMCell, fx.lstm),
    "deep gru": deep_recurrent(nn.GRU, linen.GRUCell, None, fx.gru),
    "deep gru without biases": deep_recurrent(nn.GRU, linen.GRUCell, nnx.GRUCell, fx.gru),
    "deep rnn": replace(deep_recurrent(nn.RNN, linen.SimpleCell, nnx.SimpleCell, fx.gru), rules=[]),
    "rnn cell": Case(
        lambda: nn.RNNCell(4, 4),
        lambda: linen.SimpleCell(4),
        lambda r: nnx.SimpleCell(4, 4, rngs=r),
        [],
        (2, 4),
        lambda module, x: module(x, -x),
        lambda module, x: module(-x, x)[1],
    ),
    "lstm without biases": Case(
        lambda: nn.LSTM(4, 4, batch_first=True, bias=False),
        lambda: linen.RNN(linen.LSTMCell(4, parent=None)),
        lambda r: nnx_rnn(nnx.LSTMCell, 4, r),
        [fx.lstm("layer")],
        (2, 3, 4),
        first_output,
    ),
    "lstm cell": Case(
        lambda: nn.LSTMCell(4, 4),
        lambda: linen.OptimizedLSTMCell(4),
        lambda r: nnx.OptimizedLSTMCell(4, 4, rngs=r),
        [fx.lstm("layer")],
        (2, 4),
        lambda module, x: module(x, (2 * x, -x))[0],
        lambda module, x: module((-x, 2 * x), x)[1],
    ),
}
PAIRS = [(name, api) for name, case in CASES.items() for api in ("linen", "nnx") if getattr(case, api)]
