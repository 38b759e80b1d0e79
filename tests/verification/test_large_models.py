"""A model in bfloat16 is verified on its shards, through loops and maps, with little of it in float32 at once."""

import gc
import inspect

import jax
import jax.numpy as jnp
import pytest
import torch
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from torch import nn

import fluximport as fx
from fluximport.dataflow import evaluation
from tests.parity.twins import torch_module
from tests.support import randomized

LAYERS, WIDTH, HIDDEN, DEVICES = 6, 32, 512, 4
SPECS = {"up": PartitionSpec(None, None, "model"), "down": PartitionSpec(None, "model", None)}
SHAPES = {
    "up": jax.ShapeDtypeStruct((LAYERS, WIDTH, HIDDEN), jnp.bfloat16),
    "down": jax.ShapeDtypeStruct((LAYERS, HIDDEN, WIDTH), jnp.bfloat16),
}
RULES = [
    *(fx.param(f"blocks.{{i}}.{name}.weight", [fx.transpose()], to=f"blocks.{{i}}.{name}") for name in SHAPES),
    fx.stack("blocks.{i}", "blocks"),
]
X = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.fixture(autouse=True)
def no_toy(monkeypatch):
    monkeypatch.setattr(evaluation, "_TOY_BYTES", 0)


@pytest.fixture(scope="module")
def original():
    def block():
        layers = {"up": nn.Linear(WIDTH, HIDDEN, bias=False), "down": nn.Linear(HIDDEN, WIDTH, bias=False)}
        return torch_module(lambda m, x: x + m.down(m.up(x).relu()), **layers)

    model = torch_module(lambda m, x: m.blocks(x), blocks=nn.Sequential(*(block() for _ in range(LAYERS))))
    model = randomized(model).bfloat16()
    return model.state_dict(), fx.record_torch(model, X)


def mesh_of(axis_type=AxisType.Auto):
    return jax.make_mesh((DEVICES,), ("model",), (axis_type,), devices=jax.devices()[:DEVICES])


def layer(w, x, activation, total=lambda part: part):
    hidden = activation(x @ w["up"])
    return x + total(hidden @ w["down"])


def scanned(w, x, activation, **options):
    return jax.lax.scan(jax.checkpoint(lambda x, w: (layer(w, x, activation, **options), None)), x, w)[0]


def indexed(w, x, activation):
    w = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), w)
    for index in range(LAYERS):
        x = layer(jax.tree.map(lambda leaf, index=index: leaf[index], w), x, activation)
    return x


def looped(w, x, activation):
    return jax.lax.fori_loop(0, LAYERS, lambda i, x: layer(jax.tree.map(lambda leaf: leaf[i], w), x, activation), x)


def summed(part):
    return jax.lax.psum(part, "model")


def mapped_whole(w, x, activation):
    def body(w, x):
        return scanned(w, x, activation, total=summed)

    return jax.shard_map(body, mesh=mesh_of(), in_specs=(SPECS, PartitionSpec()), out_specs=PartitionSpec())(w, x)


def mapped_layers(w, x, activation):
    specs = {name: PartitionSpec(*spec[1:]) for name, spec in SPECS.items()}, PartitionSpec()
    one = jax.shard_map(
        lambda w, x: layer(w, x, activation, summed), mesh=mesh_of(), in_specs=specs, out_specs=PartitionSpec()
    )
    return jax.lax.scan(lambda x, w: (one(w, x), None), x, w)[0]


def explicit(w, x, activation):
    def step(x, w):
        hidden = activation(x @ w["up"])
        return x + jnp.dot(hidden, w["down"], out_sharding=PartitionSpec()), None

    return jax.lax.scan(step, x, w)[0]


def verify(original, forward, activation=jax.nn.relu):
    mesh = mesh_of(AxisType.Explicit if forward is explicit else AxisType.Auto)
    sharding = {"blocks": {name: NamedSharding(mesh, spec) for name, spec in SPECS.items()}}
    x = X.float().numpy().astype(jnp.bfloat16)
    like = fx.blueprint({"blocks": SHAPES}, x, call=lambda w, x: forward(w["blocks"], x, activation))
    weights, trace = original
    return fx.verify_rules(weights, RULES, trace, like=like, sharding=sharding)


FORWARDS = [scanned, indexed, looped, mapped_whole, mapped_layers, explicit]


@pytest.mark.parametrize("forward", FORWARDS)
def test_a_right_port_is_verified_within_its_shards_and_one_layer(original, forward, monkeypatch):
    def held():
        shards = [shard for array in jax.live_arrays() for shard in array.addressable_shards]
        buffers = {shard.data.unsafe_buffer_pointer(): shard for shard in shards if shard.device == jax.devices()[0]}
        return sum(shard.data.nbytes for shard in buffers.values())

    def measuring(*args):
        peaks.append(held())
        return add(*args)

    gc.collect()
    peaks, before, add = [], held(), evaluation.Evaluation._add
    monkeypatch.setattr(evaluation.Evaluation, "_add", measuring)
    verdict = verify(original, forward)
    assert verdict and verdict.error < 1e-5, str(verdict)
    elements_of_a_layer = 2 * WIDTH * HIDDEN // DEVICES
    activations = 8 * X.shape[0] * HIDDEN * 4 // DEVICES
    assert max(peaks) - before <= elements_of_a_layer * (2 * LAYERS + 4) + activations


@pytest.mark.parametrize("forward", FORWARDS)
def test_a_wrong_port_is_traced_to_its_line(original, forward):
    def wrong(x):
        return jax.nn.silu(x)

    verdict = verify(original, forward, wrong)
    assert not verdict
    assert (verdict.difference.layer, verdict.difference.last_agreed) == ("blocks.0.down", "blocks.0.up")
    assert verdict.difference.lines[0] == (__file__, inspect.getsourcelines(wrong)[1] + 1)
