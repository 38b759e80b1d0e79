"""The library's main jobs, end to end and small. The check runs these on the oldest dependencies too."""

import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from flax import nnx

import fluximport as fx

WIDTH, DEPTH = 8, 3
X = np.random.default_rng(0).standard_normal((5, WIDTH), np.float32)


class Original(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))

    def forward(self, x):
        for layer in self.layers:
            x = torch.tanh(layer(x))
        return x


class Port(nnx.Module):
    def __init__(self):
        self.layers = nnx.List([nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0)) for _ in range(DEPTH)])

    def __call__(self, x):
        for layer in self.layers:
            x = jax.numpy.tanh(layer(x))
        return x


def scanned(params, x):
    return jax.lax.scan(lambda x, layer: (jax.numpy.tanh(x @ layer["w"] + layer["b"]), None), x, params["stack"])[0]


SHAPES = {"stack": {"w": np.zeros((DEPTH, WIDTH, WIDTH), np.float32), "b": np.zeros((DEPTH, WIDTH), np.float32)}}


@pytest.fixture
def original():
    return Original().eval().requires_grad_(False)


@pytest.fixture
def path(original, tmp_path):
    torch.save(original.state_dict(), tmp_path / "model.pt")
    return tmp_path / "model.pt"


def test_the_demo_finds_pytorchs_outputs(capsys):
    assert runpy.run_path(Path(__file__).parents[1] / "scripts/examples/demo.py")["main"]() == 0
    assert "patch_embed" in capsys.readouterr().out


def test_an_nnx_model_imports_with_no_rules(original, path):
    model = fx.import_torch_ckpt(path, like=Port)
    np.testing.assert_allclose(model(X), original(torch.from_numpy(X)), atol=1e-6)


def test_discovery_ports_a_scanned_model(original, path):
    like = fx.blueprint(SHAPES, X, call=scanned)
    found = fx.discover_rules(path, fx.record_torch(original, torch.from_numpy(X)), like=like)
    assert found.ok
    params = fx.import_torch_ckpt(path, found.rules, like=like)
    np.testing.assert_allclose(scanned(params, X), original(torch.from_numpy(X)), atol=1e-6)


def test_a_stack_that_is_not_transposed_is_refused(path):
    like = fx.blueprint(SHAPES, X, call=scanned)
    rules = [fx.rename("layers.{i}.weight", "layers.{i}.w"), fx.rename("layers.{i}.bias", "layers.{i}.b")]
    rules.append(fx.stack("layers.{i}", "stack"))
    with pytest.raises(fx.RuleError, match="stack/w") as refusal:
        fx.import_torch_ckpt(path, rules, like=like)
    assert {problem.kind for problem in refusal.value.problems} == {"layout"}
