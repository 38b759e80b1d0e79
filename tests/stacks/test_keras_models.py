"""A Keras model as `like`: its paths, and importing into it, verifying, discovering and exporting."""

from collections import OrderedDict

import jax
import numpy as np
import pytest
import torch
from torch import nn

import fluximport as fx
from tests.stacks.keras_ports import assert_close, assert_unchanged, functional, keras, output_of, randomized, values_of
from tests.targets.pasting import refusal

layers = keras.layers


def torch_mlp(first="0", second="2"):
    return randomized(nn.Sequential(OrderedDict({first: nn.Linear(4, 4), "1": nn.Tanh(), second: nn.Linear(4, 4)})))


def mlp_layers(first=None, second=None):
    return [layers.Dense(4, name=first), layers.Activation("tanh"), layers.Dropout(0.5), layers.Dense(4, name=second)]


def sequential_mlp(*names):
    first, activation, _, second = mlp_layers(*names)
    return keras.Sequential([keras.Input((4,)), first, activation, second])


def functional_mlp(*names):
    return functional((4,), *mlp_layers(*names))


class Subclassed(keras.Model):
    def __init__(self, *names):
        super().__init__()
        self.params, self.activation, self.dropout, last = mlp_layers(*names)
        self.heads = [last]

    def call(self, x):
        return self.heads[0](self.dropout(self.activation(self.params(x))))


def subclassed_mlp(*names):
    model = Subclassed(*names)
    model(np.zeros((1, 4)))
    return model


@pytest.fixture
def x():
    return torch.randn(6, 4)


@pytest.mark.parametrize(
    ("build", "names", "paths"),
    [
        (sequential_mlp, (), ("0", "2")),
        (sequential_mlp, (), ("dense", "dense_1")),
        (sequential_mlp, ("a", "b"), ("a", "b")),
        (sequential_mlp, ("a", "b"), ("0", "2")),
        (sequential_mlp, ("2", "0"), ("2", "0")),
        (functional_mlp, (), ("dense", "dense_1")),
        (functional_mlp, ("dense_1", "dense"), ("dense_1", "dense")),
        (functional_mlp, ("body.0.fc", "body.1.fc"), ("body.0.fc", "body.1.fc")),
        (subclassed_mlp, (), ("params", "heads.0")),
        (subclassed_mlp, ("a", "heads_0"), ("a", "heads.0")),
        (subclassed_mlp, ("heads", "params"), ("params", "heads.0")),
    ],
)
def test_paths_are_the_same_however_many_layers_came_before(build, names, paths, x):
    theirs = torch_mlp("first", "second")
    rules = [fx.rename("first", paths[0]), fx.rename("second", paths[1])]
    for model in (build(*names), build(*names)):
        assert fx.import_torch_ckpt(theirs.state_dict(), rules, like=model) is model
        assert_close(output_of(model, x), theirs(x))


def test_automatic_names_keep_their_order_past_ten(x):
    theirs = randomized(nn.Sequential(*[nn.Linear(4, 4) for _ in range(12)]))
    rules = [fx.linear("0", to="dense"), fx.linear("{i}", to="dense_{i}")]
    model = fx.import_torch_ckpt(theirs.state_dict(), rules, like=functional((4,), *[layers.Dense(4) for _ in theirs]))
    assert_close(output_of(model, x), theirs(x))


def test_given_names_that_look_automatic_are_never_crossed(x):
    theirs, model = torch_mlp("dense_1", "dense_2"), functional_mlp("dense_1", "dense_2")
    with pytest.raises(fx.RuleError, match="dense_1 is dense, dense_2 is dense_1"):
        fx.import_torch_ckpt(theirs.state_dict(), [fx.rename("dense_2", "dense")], like=model)
    rules = [fx.linear("dense_1", to="dense"), fx.linear("dense_2", to="dense_1")]
    assert_close(output_of(fx.import_torch_ckpt(theirs.state_dict(), rules, like=model), x), theirs(x))
    # These are the names of a second model's layers, where PyTorch's have those of the first.
    theirs = torch_mlp("dense", "dense_1")
    assert_close(output_of(fx.import_torch_ckpt(theirs.state_dict(), like=model), x), theirs(x))


def test_a_function_may_build_the_model(x):
    theirs = torch_mlp()
    assert_close(fx.import_torch_ckpt(theirs.state_dict(), like=sequential_mlp)(x.numpy()), theirs(x))


def test_a_frozen_layer_and_one_named_params_leave_no_weight_optional():
    model = subclassed_mlp()
    model.heads[0].trainable = False
    with pytest.raises(fx.RuleError, match="heads/0/kernel"):
        fx.import_torch_ckpt(torch_mlp("params")[:1].state_dict(), like=model)


def test_a_fresh_layer_keeps_its_values():
    theirs, model = torch_mlp(), sequential_mlp()
    head = model.layers[2].get_weights()
    fx.import_torch_ckpt(theirs.state_dict(), [fx.fresh("2")], like=model)
    assert_close(model.layers[0].kernel, theirs[0].weight.T)
    np.testing.assert_equal(model.layers[2].get_weights(), head)


class Projection(layers.Layer):
    def build(self, shape):
        self.weight = self.add_weight(shape=(4, 4))

    def call(self, x):
        return x @ self.weight


def test_a_square_weight_of_a_custom_layer_is_not_taken_on_trust(x):
    theirs, model = nn.Sequential(nn.Linear(4, 4, bias=False)), keras.Sequential([keras.Input((4,)), Projection()])
    with pytest.raises(fx.RuleError, match="leaf='weight'"):
        fx.import_torch_ckpt(theirs.state_dict(), like=model)
    fx.import_torch_ckpt(theirs.state_dict(), [fx.linear("0", leaf="weight")], like=model)
    assert_close(output_of(model, x), theirs(x))


def torch_cnn():
    return randomized(nn.Sequential(nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(27, 5)))


def cnn_layers():
    norm = layers.BatchNormalization(epsilon=1e-5)
    return [layers.Conv2D(3, 3), norm, layers.ReLU(), layers.Flatten(), layers.Dense(5)]


def test_a_flatten_needs_its_rule():
    theirs, images = torch_cnn(), torch.randn(2, 3, 5, 5)
    model = keras.Sequential([keras.Input((5, 5, 3)), *cnn_layers()])
    with pytest.raises(fx.RuleError, match=r"\(c h w\)"):
        fx.import_torch_ckpt(theirs.state_dict(), like=model)
    fx.import_torch_ckpt(theirs.state_dict(), [fx.linear("4", layout="o (c s) -> (s c) o", c=3)], like=model)
    assert_close(output_of(model, images.movedim(1, -1)), theirs(images))


@pytest.mark.parametrize(
    ("ours", "theirs", "width"),
    [
        (layers.MaxPooling1D, nn.MaxPool1d(2), 8),
        (lambda: layers.BatchNormalization(epsilon=1e-5), nn.BatchNorm1d(4), 16),
        (lambda: layers.GroupNormalization(2, epsilon=1e-5), nn.GroupNorm(2, 4), 16),
    ],
    ids=["pooling", "batch norm", "group norm"],
)
def test_a_flatten_with_no_convolution_needs_its_rule(ours, theirs, width):
    theirs, x = randomized(nn.Sequential(theirs, nn.Flatten(), nn.Linear(width, 5))), torch.randn(2, 4, 4)
    model = keras.Sequential([keras.Input((4, 4)), ours(), layers.Flatten(), layers.Dense(5)])
    fx.import_torch_ckpt(theirs.state_dict(), refusal(theirs.state_dict(), like=model), like=model)
    assert_close(output_of(model, x.mT), theirs(x))


@pytest.mark.parametrize("is_norm", [False, True], ids=["pooling", "batch norm"])
def test_a_flatten_that_moves_the_channels_last_needs_its_rule(is_norm):
    first = {"data_format": "channels_first"}
    ours = layers.BatchNormalization(axis=1, epsilon=1e-5) if is_norm else layers.MaxPooling2D(**first)
    theirs = [nn.BatchNorm2d(3), nn.Linear(48, 5)] if is_norm else [nn.MaxPool2d(2), nn.Linear(12, 5)]
    theirs, x = randomized(nn.Sequential(theirs[0], nn.Flatten(), theirs[1])), torch.randn(2, 3, 4, 4)
    model = keras.Sequential([keras.Input((3, 4, 4)), ours, layers.Flatten(**first), layers.Dense(5)])
    fx.import_torch_ckpt(theirs.state_dict(), refusal(theirs.state_dict(), like=model), like=model)
    assert_close(output_of(model, x), theirs(x))


class DepthwiseNet(keras.Model):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = layers.DepthwiseConv2D(3), layers.Dense(5)

    def call(self, x):
        return self.fc(self.conv(x).reshape(len(x), -1))


def test_a_flatten_is_suspected_with_no_example():
    theirs = nn.ModuleDict({"conv": nn.Conv2d(3, 3, 3, groups=3), "fc": nn.Linear(27, 5)})
    model = DepthwiseNet()
    model(np.zeros((1, 5, 5, 3)))
    with pytest.raises(fx.RuleError, match="blueprint"):
        fx.import_torch_ckpt(theirs.state_dict(), like=model)


def test_verification_says_yes_and_no_and_leaves_the_model_alone(x):
    theirs, model = torch_mlp(), functional_mlp("a", "b")
    before, trace, like = values_of(model), fx.record_torch(theirs, x), fx.blueprint(model, x.numpy())
    assert fx.verify_rules(theirs.state_dict(), [fx.rename("0", "a"), fx.rename("2", "b")], trace, like=like).ok
    assert not fx.verify_rules(theirs.state_dict(), [fx.rename("0", "b"), fx.rename("2", "a")], trace, like=like).ok
    assert_unchanged(model, before)


def test_a_model_that_is_already_filled_does_not_vouch_for_wrong_rules(x):
    theirs = torch_mlp()
    like = fx.blueprint(fx.import_torch_ckpt(theirs.state_dict(), like=sequential_mlp()), x.numpy())
    assert not fx.verify_rules(theirs.state_dict(), [fx.fresh("2")], fx.record_torch(theirs, x), like=like).ok


def test_discovered_rules_serve_another_instance():
    theirs, images = torch_cnn(), torch.randn(4, 3, 5, 5)
    model, channels_last = functional((5, 5, 3), *cnn_layers()), images.movedim(1, -1).numpy()
    before = values_of(model)
    found = fx.discover_rules(
        theirs.state_dict(), fx.record_torch(theirs, images), like=fx.blueprint(model, channels_last)
    )
    assert found.ok, found
    assert_unchanged(model, before)
    other = fx.import_torch_ckpt(theirs.state_dict(), found.rules, like=functional((5, 5, 3), *cnn_layers()))
    assert_close(output_of(other, channels_last), theirs(images))


def test_discovery_keeps_the_rule_for_a_gru():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.fc = nn.GRU(4, 4, batch_first=True), nn.Linear(4, 4)

        def forward(self, x):
            return self.fc(self.rnn(x)[0])

    theirs, x = randomized(Tagger()), torch.randn(4, 3, 4)
    like = fx.blueprint(functional((3, 4), layers.GRU(4, return_sequences=True), layers.Dense(4)), x.numpy())
    found = fx.discover_rules(
        theirs.state_dict(), fx.record_torch(theirs, x), like=like, rules=[fx.gru("rnn", to="gru")]
    )
    assert found.ok, found


def test_a_model_is_exported_saved_and_loaded(tmp_path, x):
    model, theirs = sequential_mlp(), torch_mlp()
    before = values_of(model)
    fx.export_torch_ckpt(model, tmp_path / "model.pt", [], template=theirs.state_dict())
    theirs.load_state_dict(torch.load(tmp_path / "model.pt"))
    assert_close(output_of(model, x), theirs(x))
    assert_unchanged(model, before)
    fx.save_params(model, tmp_path / "params.safetensors")
    assert_close(fx.load_params(tmp_path / "params.safetensors", like=sequential_mlp())(x.numpy()), theirs(x))


def test_only_a_load_that_succeeds_changes_the_model(tmp_path, monkeypatch):
    state, model = torch_mlp().state_dict(), sequential_mlp()
    before = values_of(model)
    plan = fx.plan_import(state, like=model)
    assert plan.abstract["2"]["kernel"].shape == (4, 4)
    plan.save(tmp_path / "params.safetensors")
    with pytest.raises(fx.RuleError, match="2/bias"):
        fx.import_torch_ckpt(state | {"2.bias": torch.zeros(5)}, like=model)
    with pytest.raises(fx.RuleError, match="Drop dtype="):
        fx.import_torch_ckpt(state, like=model, dtype=lambda path: "bfloat16" if path == "2/bias" else None)
    with pytest.raises(fx.RuleError, match="Import outside"):
        jax.jit(lambda arrays: fx.import_torch_ckpt(arrays, like=model))({k: v.numpy() for k, v in state.items()})
    assert_unchanged(model, before)

    def interrupt(_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(model.layers[2].bias, "assign", interrupt)
    with pytest.raises(KeyboardInterrupt):
        plan.load()
    assert_unchanged(model, before)


def test_an_unbuilt_model_is_refused(x):
    state, model = torch_mlp().state_dict(), Subclassed()
    for like in (model, fx.blueprint(model, x.numpy())):
        with pytest.raises(fx.RuleError, match=r"not built.*model\(x\)"):
            fx.import_torch_ckpt(state, like=like)
    with pytest.warns(UserWarning, match="build"):
        model.build((None, 4))
    with pytest.raises(fx.RuleError, match="the layer params of the Keras model is not built"):
        fx.import_torch_ckpt(state, like=model)


def test_another_backend_is_refused(monkeypatch):
    model = sequential_mlp()
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    with pytest.raises(fx.RuleError, match="KERAS_BACKEND=jax"):
        fx.import_torch_ckpt(torch_mlp().state_dict(), like=model)
