"""Layers whose weight is stored in parts on one side or the other, against PyTorch, there and back."""

import jax
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn
from torch.nn.utils import parametrizations, prune

import fluximport as fx
from tests.layer_cases import channels_first
from tests.support import normal, randomized

X = normal(2, 5, 4)


def pruned(layer):
    for name in ("weight", "bias"):
        prune.l1_unstructured(layer, name, 0.5)
    return layer


LAYERS = {
    "linear": (lambda: nn.Linear(4, 4), linen.Dense(4), fx.linear),
    "conv": (lambda: nn.Conv1d(4, 4, 3), linen.Conv(4, 3, padding="VALID"), fx.conv),
    "transposed": (
        lambda: nn.ConvTranspose1d(4, 4, 3),
        linen.ConvTranspose(4, (3,), padding="VALID"),
        fx.conv_transpose,
    ),
}


def run(layer):
    with torch.no_grad():
        x = torch.from_numpy(X)
        return (layer(x) if isinstance(layer, nn.Linear) else channels_first(layer, x)).numpy()


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, parametrizations.spectral_norm, pruned])
@pytest.mark.parametrize("name", LAYERS)
def test_spectral_norm_and_pruning_need_no_rule(name, wrap, tmp_path):
    build, model, rule = LAYERS[name]
    layer = wrap(randomized(build())).train()
    run(layer)
    like = fx.blueprint(model, X)
    for rules in ([], [rule("")]):
        params = fx.import_torch_ckpt(layer.eval().state_dict(), rules, like=like)
        np.testing.assert_allclose(model.apply(params, X), run(layer), atol=1e-5)
    trained = jax.tree.map(lambda leaf: leaf + 0.1 * normal(*leaf.shape), params)
    fx.export_torch_ckpt(trained, tmp_path / "m.pt", template=layer.state_dict(), like=like)
    state = layer.state_dict()
    state.update(torch.load(tmp_path / "m.pt"))
    layer.load_state_dict(state)
    np.testing.assert_allclose(run(layer), model.apply(trained, X), atol=1e-5)


def test_parts_that_a_rule_names_stay_apart():
    weights = pruned(nn.Linear(4, 4)).state_dict()
    assert fx.import_torch_ckpt(weights, [fx.linear("**"), fx.param("**")])["params"].keys() == weights.keys()


def test_gamma_and_beta_are_a_norms_weight_and_bias():
    layer = randomized(nn.LayerNorm(4))
    weights = {"ln.gamma": layer.weight.detach(), "ln.beta": layer.bias.detach(), "ls.gamma": normal(4)}
    like = nnx.Dict(ln=nnx.LayerNorm(4, epsilon=1e-5, rngs=nnx.Rngs(0)), ls=nnx.Dict(gamma=nnx.Param(np.ones(4, "f4"))))
    for rules in ([], [fx.norm("*")]):
        model = fx.import_torch_ckpt(weights, rules, like=like)
        np.testing.assert_allclose(model.ln(X), layer(torch.from_numpy(X)).detach(), atol=1e-5)
        np.testing.assert_array_equal(model.ls.gamma[...], normal(4))


class InSetup(linen.Module):
    options: dict

    def setup(self):
        self.fc = linen.WeightNorm(linen.Dense(4), **self.options)

    def __call__(self, x):
        return self.fc(x)


class Inline(linen.Module):
    options: dict

    @linen.compact
    def __call__(self, x):
        return linen.WeightNorm(linen.Dense(4, name="fc"), **self.options)(x)


def wrapped(style, **options):
    """`like`, and a function from the result of an import to its output."""
    if style is nnx:
        like = nnx.Dict(fc=nnx.WeightNorm(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), **options, rngs=nnx.Rngs(0)))
        return like, lambda model: nnx.clone(model).fc(X)
    return fx.blueprint(style(options), X), lambda params: style(options).apply(params, X)


@pytest.mark.parametrize("feature_axes", [-1, 0, None])
@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, lambda layer: layer])
@pytest.mark.parametrize("style", [InSetup, Inline, nnx])
def test_flaxs_weight_norm_computes_what_pytorch_does(style, wrap, feature_axes, tmp_path):
    model = randomized(nn.ModuleDict({"fc": wrap(nn.Linear(4, 4))}))
    like, apply = wrapped(style, feature_axes=feature_axes)
    params = fx.import_torch_ckpt(model.state_dict(), like=like)
    np.testing.assert_allclose(apply(params), run(model.fc), atol=1e-5)
    trained = jax.tree.map(lambda leaf: leaf + 0.3 * normal(*leaf.shape), params)
    fx.export_torch_ckpt(trained, tmp_path / "m.pt", template=model.state_dict(), like=like)
    model.load_state_dict(torch.load(tmp_path / "m.pt"))
    np.testing.assert_allclose(run(model.fc), apply(trained), atol=1e-5)


@pytest.mark.parametrize("style", [InSetup, Inline, nnx])
def test_weight_norm_with_no_scale_takes_only_unit_lengths(style):
    model = randomized(nn.ModuleDict({"fc": parametrizations.weight_norm(nn.Linear(4, 4))}))
    like, apply = wrapped(style, use_scale=False)
    with pytest.raises(fx.RuleError, match="use_scale=False"):
        fx.plan_import(model.state_dict(), like=like)
    model.fc.parametrizations.weight.original0.data.fill_(1)
    np.testing.assert_allclose(apply(fx.import_torch_ckpt(model.state_dict(), like=like)), run(model.fc), atol=1e-5)


def test_a_weight_norm_that_is_merged_first_can_be_split():
    layer = randomized(parametrizations.weight_norm(nn.Linear(4, 4)))
    rules = [fx.weight_norm("fc"), fx.split("fc", ["a", "b"]), fx.linear("*")]
    params = fx.import_torch_ckpt(layer.state_dict(prefix="fc."), rules)["params"]
    np.testing.assert_allclose(params["b"]["kernel"], layer.weight.detach()[2:].T, atol=1e-6)
