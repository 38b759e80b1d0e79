"""Each of Equinox's layers computes what PyTorch's does after an import, and the other way round after an export."""

import copy
from functools import partial

import equinox as eqx
import jax
import numpy as np
import pytest
import torch
from torch import nn

import fluximport as fx
from tests.support import normal, randomized

KEY = jax.random.key(0)
enn = eqx.nn


def call(model, x):
    return model(x)


def batched(model, x):
    return model(x[None])[0]


def attention(**widths):
    biases = {f"use_{name}_bias": True for name in ("query", "key", "value", "output")}
    size = widths.get("kdim", 4)
    return (
        lambda: nn.MultiheadAttention(4, 2, **widths),
        lambda: enn.MultiheadAttention(2, 4, size, size, key=KEY, **biases),
        (3, 4),
        lambda model, x: model(x, x[:2, :size], -x[1:, :size])[0],
        lambda model, x: model(x, x[:2, :size], -x[1:, :size]),
    )


def convolution(name, rank, groups, outputs=4):
    return (
        lambda: getattr(nn, f"{name}{rank}d")(4, outputs, 2, 2, groups=groups),
        lambda: getattr(enn, f"{name}{rank}d")(4, outputs, 2, 2, groups=groups, key=KEY),
        (4, *[4] * rank),
    )


def batch_norm(mode, with_state=True):
    def run(model, x):
        return (model[0](x, model[1]) if with_state else model(x, enn.State(model)))[0]

    make = enn.make_with_state(enn.BatchNorm) if with_state else enn.BatchNorm
    return lambda: nn.BatchNorm1d(4), lambda: make(4, "batch", mode=mode, inference=True), (4, 3), batched, run


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))


def lstm_step(model, x):
    return model(x[0], (x[1], x[2]))[0]


def gru_step(model, x):
    return model(x[0], x[1])


CASES = {
    "linear": (lambda: nn.Linear(4, 4), lambda: enn.Linear(4, 4, key=KEY), (4,)),
    **{f"{name}{rank}d": convolution(name, rank, 1) for name in ("Conv", "ConvTranspose") for rank in (1, 2, 3)},
    **{f"{name} in {n} groups": convolution(name, 2, n) for name in ("Conv", "ConvTranspose") for n in (2, 4)},
    "widening transpose": convolution("ConvTranspose", 2, 2, 6),
    "embedding": (
        lambda: nn.Embedding(4, 4),
        lambda: enn.Embedding(4, 4, key=KEY),
        (),
        lambda model, _: model(torch.tensor(1)),
        lambda model, _: model(1),
    ),
    "layer norm": (lambda: nn.LayerNorm([4, 4]), lambda: enn.LayerNorm((4, 4)), (4, 4)),
    "rms norm": (lambda: nn.RMSNorm(4, 1e-5), lambda: enn.RMSNorm(4, use_bias=False), (4,)),
    "group norm": (lambda: nn.GroupNorm(2, 4), lambda: enn.GroupNorm(2, 4), (4, 3), batched, call),
    "batch norm, ema": batch_norm("ema"),
    "batch norm, batch": batch_norm("batch"),
    "batch norm before make_with_state": batch_norm("batch", with_state=False),
    "prelu": (nn.PReLU, enn.PReLU, (8,)),
    "attention": attention(),
    "cross attention": attention(kdim=3, vdim=3),
    "lstm cell": (lambda: nn.LSTMCell(4, 4), lambda: enn.LSTMCell(4, 4, key=KEY), (3, 4), lstm_step, lstm_step),
    "gru cell": (lambda: nn.GRUCell(4, 4), lambda: enn.GRUCell(4, 4, key=KEY), (2, 4), gru_step, gru_step),
    "gru": (
        lambda: nn.GRU(4, 4),
        lambda: enn.GRUCell(4, 4, key=KEY),
        (2, 4),
        lambda model, x: model(x[:1], x[1:])[0][0],
        gru_step,
    ),
    "mlp": (mlp, lambda: enn.MLP(4, 4, 4, 2, key=KEY), (4,)),
    "sequential": (
        lambda: mlp()[:3],
        lambda: enn.Sequential([enn.Linear(4, 4, key=KEY), enn.Lambda(jax.nn.relu), enn.Linear(4, 4, key=KEY)]),
        (4,),
    ),
}
RULES = {
    "linear": fx.linear,
    "Conv in 2 groups": fx.conv,
    "widening transpose": fx.conv_transpose,
    "embedding": fx.embedding,
    "layer norm": fx.norm,
    "batch norm, ema": fx.batch_norm,
}


def trained(model):
    return jax.tree.map(lambda x: np.asarray(x) + abs(normal(*x.shape)) / 4 if eqx.is_inexact_array(x) else x, model)


@pytest.mark.parametrize(("name", "by_rule"), [*((name, False) for name in CASES), *((name, True) for name in RULES)])
def test_a_layer_goes_both_ways(name, by_rule, tmp_path):
    in_torch, in_equinox, shape, run_torch, run_equinox = (*CASES[name], call, call)[:5]
    original, x, rules = randomized(in_torch()), np.asarray(normal(*shape)), [RULES[name]("")] if by_rule else []
    model = fx.import_torch_ckpt(original.state_dict(), rules, like=in_equinox)
    run = eqx.filter_jit(run_equinox)
    np.testing.assert_allclose(run(model, x), run_torch(original, torch.tensor(x)).detach(), atol=1e-5)
    fx.export_torch_ckpt(model := trained(model), tmp_path / "m.pt", rules, template=original.state_dict())
    original.load_state_dict(torch.load(tmp_path / "m.pt"))
    np.testing.assert_allclose(run(model, x), run_torch(original, torch.tensor(x)).detach(), atol=1e-5)


def train_step(model, state, x):
    return jax.vmap(partial(model, inference=False), (0, None), (0, None), axis_name="batch")(x, state)[1]


@pytest.mark.parametrize("mode", ["ema", "batch"])
def test_imported_statistics_survive_a_training_step_and_a_save(mode, tmp_path):
    original, like = randomized(nn.BatchNorm1d(4)), batch_norm(mode)[1]
    fx.save_params(fx.import_torch_ckpt(original.state_dict(), like=like), tmp_path / "m.safetensors")
    model, state = fx.load_params(tmp_path / "m.safetensors", like=like)
    x = normal(4, 3)
    found, _ = model(x, train_step(model, state, normal(2, 4, 3)))
    np.testing.assert_allclose(found, batched(original, torch.tensor(x)).detach(), atol=0.02)


def test_young_statistics_are_exported_as_equinox_corrects_them(tmp_path):
    original, (model, state), x = nn.BatchNorm1d(4).eval(), batch_norm("batch")[1](), normal(4, 3)
    state = train_step(model, state, normal(2, 4, 3))
    fx.export_torch_ckpt((model, state), tmp_path / "m.pt", template=original.state_dict())
    original.load_state_dict(torch.load(tmp_path / "m.pt"))
    np.testing.assert_allclose(model(x, state)[0], batched(original, torch.tensor(x)).detach(), atol=1e-4)


def test_statistics_without_a_state_are_refused():
    with pytest.raises(fx.RuleError, match=r"like=\(model, state\)"):
        fx.plan_import(nn.BatchNorm1d(4).state_dict(), like=batch_norm("ema")[1]()[0], unused="ignore")


def test_the_bias_that_pytorchs_rms_norm_lacks_is_zero_and_must_stay_so(tmp_path):
    original, x = randomized(nn.RMSNorm(4, 1e-5)), normal(4)
    model = fx.import_torch_ckpt(original.state_dict(), like=eqx.filter_eval_shape(enn.RMSNorm, 4))
    np.testing.assert_allclose(model(x), original(torch.tensor(x)).detach(), atol=1e-5)
    with pytest.raises(fx.RuleError, match="no longer zero"):
        fx.export_torch_ckpt(trained(model), tmp_path / "m.pt", template=original.state_dict())


def test_rules_for_other_layouts_fill_a_linear_layer():
    like, weight = enn.Linear(4, 4, use_bias=False, key=KEY), normal(4, 4)
    model = fx.import_torch_ckpt({"weight": weight}, [fx.linear("", stored="in_out")], like=like)
    np.testing.assert_array_equal(model.weight, weight.T)
    model = fx.import_torch_ckpt({"weight": weight.reshape(4, 1, 2, 2)}, [fx.patch_embed("")], like=like)
    np.testing.assert_array_equal(model.weight, weight)


def test_a_channels_first_network_needs_no_rule():
    original = randomized(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 16)))

    def network():
        layers = [enn.Conv2d(3, 4, 3, key=KEY), enn.BatchNorm(4, "batch", mode="ema"), enn.Lambda(jax.numpy.ravel)]
        return enn.Sequential([*layers, enn.Linear(16, 16, key=KEY)])

    def forward(pair, x):
        return jax.vmap(eqx.nn.inference_mode(pair[0]), (0, None), (0, None))(x, copy.copy(pair[1]))[0]

    x = normal(2, 3, 4, 4)
    pair = fx.import_torch_ckpt(original.state_dict(), like=fx.blueprint(enn.make_with_state(network), x, call=forward))
    np.testing.assert_allclose(forward(pair, x), original(torch.tensor(x)).detach(), atol=1e-5)


def test_the_layers_of_a_deep_lstm_are_renamed_into_cells():
    original, x = randomized(nn.LSTM(4, 4, 2)), normal(1, 4)
    rules = [fx.rename(f"rnn.{a}_{b}_l{{n}}", f"cells.{{n}}.{a}_{b}") for a in ("weight", "bias") for b in ("ih", "hh")]
    like = {"cells": [enn.LSTMCell(4, 4, key=KEY) for _ in range(2)]}
    hidden = x[0]
    for cell in fx.import_torch_ckpt(original.state_dict(prefix="rnn."), rules, like=like)["cells"]:
        hidden, _ = cell(hidden, (np.zeros(4), np.zeros(4)))
    np.testing.assert_allclose(hidden, original(torch.tensor(x))[0][0].detach(), atol=1e-5)
