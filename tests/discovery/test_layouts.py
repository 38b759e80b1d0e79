"""Right ports in unusual forms. Each is found, gives PyTorch's output on another input, and exports again."""

import dataclasses
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from torch import nn as tn

import fluximport as fx
from tests.discovery.other_models import Net
from tests.discovery.pair import Pair, shapes_of
from tests.discovery.small_models import attention, mlp
from tests.support import normal


def port(module, forward, x=None, **leaves):
    return Pair(module, (normal(12, 6) if x is None else x,), shapes_of(**leaves), call=forward)


def vector(*shape):
    return tn.Parameter(torch.ones(shape))


def padded_experts():
    def theirs(m, x):
        chosen = m.router(x).argmax(-1)
        return torch.stack([m.experts[expert](token) for token, expert in zip(x, chosen, strict=True)])

    def ours(w, x):
        chosen = (x @ w["r"]).argmax(-1)
        return jnp.einsum("tf,tfo->to", jnp.tanh(jnp.einsum("td,tdf->tf", x, w["a"][chosen])), w["b"][chosen])

    module = Net(theirs, router=tn.Linear(6, 2, False), experts=tn.ModuleList([mlp(), mlp()]))
    return port(module, ours, r=(6, 2), a=(2, 6, 16), b=(2, 16, 3))


def shuffled_inputs():
    order = np.array([3, 0, 5, 1, 4, 2])
    return port(mlp(), lambda w, x: jnp.tanh(x[:, order] @ w["a"]) @ w["b"], a=(6, 10), b=(10, 3))


def late_positions():
    module = Net(
        lambda m, x: m.fc(x + m.table(torch.arange(5, 17))), table=tn.Embedding(17, 6), fc=tn.Linear(6, 3, False)
    )
    return port(module, lambda w, x: (x + w["p"][jnp.arange(12)]) @ w["a"], p=(12, 6), a=(6, 3))


def padded_width():
    module = tn.Sequential(tn.Linear(6, 10), tn.Sigmoid(), tn.Linear(10, 3, False))
    return port(module, lambda w, x: jax.nn.sigmoid(x @ w["a"] + w["c"]) @ w["b"], a=(6, 16), c=(16,), b=(16, 3))


def stored_function():
    module = Net(lambda m, x: m.fc(x) * -m.log_rate.float().exp(), fc=tn.Linear(6, 4, False), log_rate=vector(4))
    return port(module, lambda w, x: x @ w["a"] * w["r"], a=(6, 4), r=(4,))


def pairs_by_rolling():
    """PyTorch rotates the halves of each head, and JAX its neighbours, with no slice that shows them."""
    angles = np.float32(np.arange(12)[:, None] / (1 + np.arange(4)))

    def theirs(m, x):
        cos, sin = (torch.tensor(np.tile(function(angles), 2)) for function in (np.cos, np.sin))
        q, k = (y * cos + torch.cat([-y[:, 4:], y[:, :4]], 1) * sin for y in (m.q(x), m.k(x)))
        return (q @ k.T).softmax(1) @ x

    def ours(w, x):
        cos, sin = (np.repeat(function(angles), 2, 1) for function in (np.cos, np.sin))

        def rotate(y):
            return y * cos + jnp.where(np.arange(8) % 2, jnp.roll(y, 1, 1), -jnp.roll(y, -1, 1)) * sin

        return jax.nn.softmax(rotate(x @ w["a"]) @ rotate(x @ w["b"]).T) @ x

    return port(Net(theirs, q=tn.Linear(6, 8, False), k=tn.Linear(6, 8, False)), ours, a=(6, 8), b=(6, 8))


def weight_norm_in_parts():
    module = tn.Sequential(tn.utils.parametrizations.weight_norm(tn.Linear(6, 4, False)))
    return port(module, lambda w, x: x @ (w["v"] * w["g"] / jnp.linalg.norm(w["v"], axis=0)), v=(6, 4), g=(4,))


def scale_before_a_norm():
    module = Net(lambda m, x: m.norm(m.fc(x) * m.s), fc=tn.Linear(6, 4, False), s=vector(1), norm=tn.RMSNorm(4, 0.0))

    def forward(w, x):
        y = x @ w["a"] * w["s"]
        return y * jax.lax.rsqrt((y * y).mean(-1, keepdims=True)) * w["g"]

    pair = port(module, forward, a=(6, 4), s=(1,), g=(4,))
    module.s.data.fill_(3)
    return pair


def on_a_mesh(a, b, body, x=P()):  # noqa: B008
    mesh = Mesh(np.array(jax.devices()[:2]), ("d",))
    mapped = jax.shard_map(body, mesh=mesh, in_specs=(a, b, x), out_specs=x, check_vma=False)
    return port(mlp(), lambda w, x: mapped(w["a"], w["b"], x), a=(6, 10), b=(10, 3))


def tensor_parallel():
    return on_a_mesh(P(None, "d"), P("d"), lambda a, b, x: jax.lax.psum(jnp.tanh(x @ a) @ b, "d"))


def fully_sharded():
    def body(*shards):
        a, b = (jax.lax.all_gather(shard, "d", tiled=True) for shard in shards[:2])
        return jnp.tanh(shards[2] @ a) @ b

    return on_a_mesh(P("d"), P("d"), body, P("d"))


def own_key_type():
    @dataclasses.dataclass(frozen=True)
    class Field:
        label: str

    @dataclasses.dataclass
    class Weights:
        up: object
        down: object

    jax.tree_util.register_pytree_with_keys(
        Weights, lambda w: ([(Field("up"), w.up), (Field("down"), w.down)], None), lambda _, leaves: Weights(*leaves)
    )
    model = Weights(**shapes_of(up=(6, 10), down=(10, 3)))
    return Pair(mlp(), (normal(12, 6),), model, call=lambda w, x: jnp.tanh(x @ w.up) @ w.down)


PORTS = {
    make.__name__: make
    for make in (
        *(padded_experts, shuffled_inputs, late_positions, padded_width),
        *(stored_function, weight_norm_in_parts, scale_before_a_norm, tensor_parallel, fully_sharded, own_key_type),
    )
} | {
    "pairs at the start of a head": lambda: attention(rotary=slice(0, 6)),
    "pairs at the end of a head": lambda: attention(rotary=slice(6, 10), is_flat=True),
    "pairs by rolling": pairs_by_rolling,
    "repeated key heads": lambda: attention(key_heads=2),
    "pairs in repeated key heads": lambda: attention(rotary=slice(2, 8), key_heads=1),
    "padding in repeated key heads": lambda: attention(key_heads=2, padding=6),
    "padded heads": lambda: attention(padding=2),
}


@pytest.mark.parametrize("name", PORTS)
def test_a_right_port_is_found_and_exports_again(name, tmp_path):
    assert_found_and_exported(PORTS[name](), tmp_path)


def assert_found_and_exported(pair, tmp_path):
    found = pair.discover()
    assert found.ok, str(found)
    found.save(tmp_path / "rules.py")
    rules = runpy.run_path(tmp_path / "rules.py")["RULES"]
    pair.arguments = (normal(*pair.inputs[0].shape, seed=5),)
    pair.inputs = (torch.as_tensor(pair.arguments[0]),)
    params = pair.check(rules)

    template = {name: torch.ones_like(tensor) for name, tensor in pair.module.state_dict().items()}
    fx.export_torch_ckpt(params, tmp_path / "back.pt", rules, template=template, like=pair.like)
    pair.module.load_state_dict(torch.load(tmp_path / "back.pt"))
    pair.check(rules)
    np.testing.assert_allclose(pair.call(params, *pair.arguments), pair.module(*pair.inputs).detach(), atol=1e-4)


def test_a_mesh_with_explicit_axes():
    mesh = Mesh(np.array(jax.devices()[:2]), ("d",), axis_types=(AxisType.Explicit,))

    def leaf(shape, *spec):
        return jax.ShapeDtypeStruct(shape, np.float32, sharding=NamedSharding(mesh, P(*spec)))

    def forward(w, x):
        return jnp.dot(jnp.pad(jnp.tanh(x @ w["a"]), 0), w["b"], out_sharding=P())

    with jax.set_mesh(mesh):
        found = port(mlp(), forward, a=leaf((6, 10), None, "d"), b=leaf((10, 3), "d", None)).discover()
    assert found.ok, str(found)


def test_the_scale_of_attention_goes_into_the_queries_where_key_heads_are_shared():
    def theirs(m, x):
        q, k = m.q(x).unflatten(1, (2, 4)).transpose(0, 1), m.k(x)
        return (q @ k.T / 2).softmax(-1) @ x

    def ours(w, x):
        return jax.nn.softmax(jnp.einsum("tnh,sh->nts", (x @ w["a"]).reshape(-1, 2, 4), x @ w["b"])) @ x

    pair = port(Net(theirs, q=tn.Linear(6, 8, False), k=tn.Linear(6, 4, False)), ours, a=(6, 8), b=(6, 4))
    params = pair.check(pair.discover().rules)
    np.testing.assert_array_equal(params["b"], pair.module.k.weight.detach().T)


def test_rules_carry_over_where_the_model_repeats_its_keys_before_attention():
    def pair(heads, key_heads):
        def theirs(m, x):
            q, k, v = (layer(x).unflatten(1, (-1, 6)).transpose(0, 1) for layer in (m.q, m.k, m.v))
            return tn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(0, 1)

        def ours(w, x):
            q, k, v = (jnp.tensordot(x[None], w[name], 1) for name in "abc")
            return jax.nn.dot_product_attention(q, *(jnp.repeat(y, heads // key_heads, 2) for y in (k, v)))[0]

        keys = {name: tn.Linear(6, 6 * key_heads, False) for name in "kv"}
        module = Net(theirs, q=tn.Linear(6, 6 * heads, False), **keys)
        return port(module, ours, a=(6, heads, 6), b=(6, key_heads, 6), c=(6, key_heads, 6))

    pair(9, 3).check(pair(4, 2).discover().rules)
