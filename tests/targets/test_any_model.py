"""Every form of model is a target for import, export and saving, and can be run from its leaves."""

import dataclasses
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import fluximport as fx
from fluximport.targets import target_of
from fluximport.targets.trees import as_tree
from tests.support import normal, randomized

X = normal(2, 4)
TORCH = randomized(torch.nn.ModuleDict({"fc": torch.nn.Linear(4, 4)}))
EXPECTED = torch.tanh(TORCH.fc(torch.tensor(X))).detach().numpy()
KEY = jax.random.key(0)


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x, call=jnp.sin):
        return call(linen.Dense(4, name="fc")(x))


class Nnx(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.fc, self.drop = nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.drop(jnp.tanh(self.fc(x)))


class NnxWithBoundMethod(Nnx):
    def __init__(self):
        super().__init__()
        self.run = self.fc.__call__

    def __call__(self, x):
        return jnp.tanh(self.run(x))


class Equinox(eqx.Module):
    fc: eqx.nn.Linear
    drop: eqx.nn.Dropout
    act: Callable
    label: str

    def __init__(self):
        self.fc, self.drop, self.act, self.label = eqx.nn.Linear(4, 4, key=KEY), eqx.nn.Dropout(0.1), jnp.tanh, "net"

    def __call__(self, x):
        return self.drop(self.act(jax.vmap(self.fc)(x)))


class Affine(NamedTuple):
    weight: Any
    bias: Any


@dataclasses.dataclass(frozen=True)
class Unregistered:
    fc: Affine
    act: Callable = jnp.tanh
    width: int = 4

    def __call__(self, x):
        return self.act(x.reshape(-1, self.width) @ self.fc.weight.T + self.fc.bias)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Registered(Unregistered):
    pass


def affine():
    return Affine(jnp.zeros((4, 4)), jnp.zeros(4))


def forward(params, x):
    return params["act"](x @ params["fc"].weight.T + params["fc"].bias)


MODELS = {
    "nnx": Nnx,
    "nnx factory": lambda: Nnx,
    "nnx partial": lambda: jax.tree_util.Partial(Nnx),
    "nnx with a bound method": lambda: NnxWithBoundMethod,
    "equinox": Equinox,
    "equinox factory": lambda: Equinox,
    "abstract equinox": lambda: eqx.filter_eval_shape(Equinox),
    "dataclass": lambda: Unregistered(affine()),
    "dataclass factory": lambda: lambda: Unregistered(affine()),
    "registered dataclass": lambda: Registered(affine()),
}
BLUEPRINTS = {name: lambda make=make: fx.blueprint(make(), X) for name, make in MODELS.items()} | {
    "linen": lambda: fx.blueprint(Linen(), X, call=jnp.tanh),
    "pytree": lambda: fx.blueprint({"fc": affine(), "act": jnp.tanh}, X, call=forward),
}


def run(model):
    if isinstance(model, nnx.Module):
        model.eval()
    return (eqx.nn.inference_mode(model) if isinstance(model, eqx.Module) else model)(X)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_imported_exported_and_saved(name, tmp_path):
    # Without an example, nothing shows which way round a dataclass uses its square weight.
    rules = [fx.edit("fc", {"weight": []})] if "dataclass" in name else []
    model = fx.import_torch_ckpt(TORCH.state_dict(), rules, like=MODELS[name]())
    fx.export_torch_ckpt(model, tmp_path / "m.pt", rules, template=TORCH.state_dict())
    torch.testing.assert_close(torch.load(tmp_path / "m.pt"), TORCH.state_dict(), rtol=0, atol=0)
    fx.save_params(model, tmp_path / "m.safetensors")
    loaded = fx.load_params(tmp_path / "m.safetensors", like=MODELS[name]())
    assert type(loaded) is type(model)
    for each in (model, loaded):
        np.testing.assert_allclose(run(each), EXPECTED, atol=1e-6)


@pytest.mark.parametrize("name", BLUEPRINTS)
def test_a_blueprint_runs_from_its_leaves_in_inference_mode(name):
    like = BLUEPRINTS[name]()
    target = target_of(like)
    given = target.slots_of(as_tree(fx.import_torch_ckpt(TORCH.state_dict(), like=like)))
    leaves = {slot: entry.leaf for slot, entry in given.items()}
    np.testing.assert_allclose(target.forward(leaves), EXPECTED, atol=1e-6)
    program, shape = target.trace([X[:1]])
    (output,) = jax.core.eval_jaxpr(program.jaxpr, program.consts, *(leaves[slot] for slot in target.entries))
    assert shape.shape == (1, 4)
    np.testing.assert_allclose(output, EXPECTED[:1], atol=1e-6)


def test_tracing_leaves_a_module_as_it_was():
    model = nnx.Sequential(nnx.BatchNorm(4, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    target = target_of(fx.blueprint(model, X))
    target.trace()
    np.testing.assert_allclose(target.forward({}), X, rtol=1e-4)
    assert not model.layers[0].use_running_average
    assert not model.layers[0].mean[...].any()
    assert model.layers[1].rngs.count[...] == 0


@pytest.mark.parametrize("name", ["m.safetensors", "m.orbax"])
def test_settings_stay_python_values(name, tmp_path):
    fx.save_params(fx.import_torch_ckpt(TORCH.state_dict(), like=Equinox), tmp_path / name)
    model = fx.load_params(tmp_path / name, like=Equinox, dtype="bfloat16")
    assert model.fc.weight.dtype == jnp.bfloat16
    assert (repr(model.drop.p), repr(model.drop.inference), model.act, model.label) == ("0.1", "False", jnp.tanh, "net")


def test_a_plain_tree_carries_what_is_not_an_array():
    like = {"fc": affine(), "act": jnp.tanh, "name": "net", "heads": 2, "dtype": np.float32}
    result = fx.import_torch_ckpt(TORCH.state_dict(), [fx.param("fc.*")], like=like)
    np.testing.assert_allclose(forward(result, X), EXPECTED, atol=1e-6)
    assert all(result[name] is like[name] for name in ("act", "name", "heads", "dtype"))


def test_a_fresh_equinox_layer_gets_its_initial_values():
    def build():
        return {"body": Equinox(), "head": eqx.nn.Linear(4, 2, key=KEY)}

    rules = [fx.rename("fc", "body.fc"), fx.fresh("head")]
    model = fx.import_torch_ckpt(TORCH.state_dict(), rules, like=build)
    np.testing.assert_allclose(model["head"].weight, build()["head"].weight, rtol=1e-6)
    with pytest.raises(fx.RuleError, match="left abstract"):
        fx.plan_import(TORCH.state_dict(), rules, like=eqx.filter_eval_shape(build))


def test_a_closure_over_the_old_weights_is_refused():
    fc = affine()
    with pytest.raises(fx.RuleError, match="closure"):
        fx.plan_import(TORCH.state_dict(), like=Unregistered(fc, lambda x: x @ fc.weight))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "model.py", "str that holds no array"),
        (lambda: Linen, "linen"),
        (lambda: forward, "call=forward"),
        (lambda: lambda: fx.blueprint(Linen(), X), "the blueprint itself"),
        (lambda: fx.blueprint({"fc": affine()}, X), "call=forward"),
        (lambda: fx.blueprint(Linen, X), "instance"),
    ],
)
def test_what_is_no_model_is_refused(make, message):
    with pytest.raises(fx.RuleError, match=message):
        fx.plan_import(TORCH.state_dict(), like=make())


@pytest.mark.parametrize("is_current", [False, True])
def test_a_partitioned_dense_general_is_sharded(is_current):
    class Heads(linen.Module):
        @linen.compact
        def __call__(self, x):
            init = linen.with_partitioning(linen.initializers.normal(), (None, "x", None))
            return [linen.DenseGeneral((2, 2), kernel_init=init, name=name)(x) for name in ("fc", "new")]

    mesh = Mesh(np.array(jax.devices()[:2]), ("x",))
    with jax.set_mesh(mesh if is_current else None):
        like = fx.blueprint(Heads(), X)
        variables = fx.import_torch_ckpt(TORCH.state_dict(), [fx.fresh("new")], like=like, sharding=mesh)
    assert all(layer["kernel"].value.sharding.spec == P(None, "x", None) for layer in variables["params"].values())
    np.testing.assert_allclose(np.tanh(Heads().apply(variables, X)[0]).reshape(2, 4), EXPECTED, atol=1e-6)


def test_equinox_is_not_imported():
    code = """
import sys, numpy as np, fluximport as fx
fx.import_torch_ckpt({"w": np.ones(2)}, like=fx.blueprint({"w": np.zeros(2)}, 1.0, call=lambda p, x: p["w"] * x))
assert "equinox" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_weights_that_no_tree_reaches_are_not_passed_over(tmp_path):
    model = {"w": jnp.ones(2), "layer": torch.nn.Linear(2, 2)}
    with pytest.raises(fx.RuleError, match="layer is a Linear that holds arrays"):
        fx.save_params(model, tmp_path / "m.safetensors")
    with pytest.raises(fx.RuleError, match="layer is a Linear that holds arrays"):
        fx.plan_import({"w": np.ones(2)}, [fx.param("w")], like=model)


def test_a_plan_is_saved_and_exported_without_a_model_in_memory(tmp_path):
    fx.plan_import(TORCH.state_dict(), like=Equinox).save(saved := tmp_path / "m.safetensors")
    fx.export_torch_ckpt(saved, tmp_path / "m.pt", template=TORCH.state_dict(), like=Equinox)
    torch.testing.assert_close(torch.load(tmp_path / "m.pt"), TORCH.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("uses_closure", [False, True])
def test_the_checker_builds_a_model_for_real_only_if_its_forward_pass_reads_a_closure(uses_closure):
    was_traced = []

    class Model(nnx.Module):
        def __init__(self):
            one = jnp.exp(0.0)
            self.fc = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
            self.scaled = lambda y: y * one
            was_traced.append(isinstance(one, jax.core.Tracer))

        def __call__(self, x):
            return self.scaled(self.fc(x)) if uses_closure else self.fc(x)

    weights, like, rules = TORCH.fc.state_dict(), fx.blueprint(Model, X), [fx.linear("", to="fc")]
    assert fx.verify_rules(weights, rules, fx.record_torch(TORCH.fc.eval(), torch.tensor(X)), like=like).ok
    assert all(was_traced) != uses_closure
    np.testing.assert_array_equal(fx.import_torch_ckpt(weights, rules, like=like).scaled(X), X)
