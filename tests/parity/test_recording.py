"""The recorders see every call, and leave the model as it was."""

import copy
import subprocess
import sys
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from torch import nn

import fluximport as fx
from tests.formats.builders import quietly
from tests.parity import twins
from tests.parity.twins import IMAGES, SEQUENCES, dense, linen_module, nnx_module, torch_module
from tests.support import assert_same_trees, randomized

X = torch.tensor(SEQUENCES)


def test_an_in_place_activation_does_not_reach_back():
    model = randomized(nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True)))
    trace = fx.record_torch(model, X)
    np.testing.assert_array_equal(trace["0"], model[0](X).detach())
    assert trace["0"].min() < 0 == trace["1"].min()


def test_tuples_dicts_and_repeated_calls_get_names():
    @dataclass
    class Output:
        logits: object
        loss: object = None

    def forward(m, x, scale):
        return {"pair": (m.fc(x), None, [m.fc(x * scale)]), "out": Output(x)}

    names = ["fc", "fc#2", "<model>:pair.0", "<model>:pair.2.0", "<model>:out.logits"]
    assert list(fx.record_torch(torch_module(forward, fc=nn.Linear(8, 8)).eval(), X, scale=2)) == names
    assert list(fx.record_flax(nnx_module(forward, fc=dense()), SEQUENCES, scale=2)) == names


def test_a_torch_model_in_training_mode_warns_and_is_unchanged():
    model = randomized(twins.TorchNet()).train()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with pytest.warns(UserWarning, match="training mode") as caught:
        fx.record_torch(model, twins.channels_first(IMAGES))
    assert caught[0].filename == __file__
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_failed_call_leaves_no_hooks():
    model = nn.Sequential(nn.Linear(3, 3)).eval()
    with pytest.raises(RuntimeError, match="shapes"):
        fx.record_torch(model, X)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_compiled_model_is_recorded_as_it_was_written():
    model = randomized(nn.Sequential(nn.Linear(8, 8)))
    trace = fx.record_torch(torch.compile(model, backend="eager").eval(), X)
    np.testing.assert_array_equal(trace["_orig_mod.0"], model(X).detach())


def test_the_fused_transformer_path_hides_no_layer():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    trace = fx.record_torch(model, X, src_key_padding_mask=torch.arange(5) >= torch.tensor([[5], [3]]))
    assert trace["layers.0.linear1"].shape == (2, 5, 8)
    assert trace.unreached == []


def test_an_nnx_model_in_training_mode_warns_and_is_unchanged():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    structure, before = nnx.graphdef(model), nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngKey)))
    methods = nnx.BatchNorm.__call__, nnx.Sequential.__call__
    with pytest.warns(UserWarning, match=r"training mode \(layers.0, layers.1\)"):
        fx.record_flax(model, SEQUENCES)
    assert_same_trees(nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngKey))), before)
    assert (nnx.graphdef(model), nnx.BatchNorm.__call__, nnx.Sequential.__call__) == (structure, *methods)
    model.eval()
    assert len(fx.record_flax(model, SEQUENCES)) == 3


@pytest.mark.parametrize("mutable", [False, ["batch_stats"]])
def test_a_linen_model_in_training_mode_warns_and_is_unchanged(mutable):
    module = linen_module(lambda m, x, train: linen.Dropout(0.5)(linen.BatchNorm()(x, not train), not train))
    variables = module.init(jax.random.key(0), SEQUENCES, False)
    before = jax.tree.map(np.array, variables)
    bound = module.bind(variables, rngs={"dropout": jax.random.key(1)}, mutable=mutable)
    with pytest.warns(UserWarning, match=r"training mode \(BatchNorm_0, Dropout_0\)"):
        fx.record_flax(bound, SEQUENCES, train=True)
    assert_same_trees(bound.variables, before)
    np.testing.assert_array_equal(fx.record_flax(bound, SEQUENCES, train=False)["<model>"], bound(SEQUENCES, False))


def test_the_filter_keeps_subtrees():
    a = fx.record_torch(twins.TorchNet().eval(), twins.channels_first(IMAGES), record_only=["stem", "blocks.*.fc1"])
    b = fx.record_flax(twins.Net(nnx.Rngs(0)), IMAGES, record_only=["stem", "blocks.*.fc1"])
    assert list(a) == list(b) == ["stem", "blocks.0.fc1", "blocks.1.fc1"]
    with pytest.raises(fx.FluxImportError, match=r"matches no module.*stem"):
        fx.record_flax(twins.Net(nnx.Rngs(0)), IMAGES, record_only="stme")


def test_a_layer_that_is_never_called_is_reported():
    a = fx.record_torch(torch_module(lambda m, x: m.fc.forward(x), fc=nn.Linear(8, 8)).eval(), X)
    with pytest.warns(UserWarning, match="dense could not be recorded"):
        b = fx.record_flax(nnx_module(lambda m, x: x @ m.dense.kernel[...], dense=dense()), SEQUENCES)
    assert (a.unreached, b.unreached) == (["fc"], ["dense"])
    assert fx.compare_traces(a, b).unmatched == ["fc", "dense"]


def test_a_cached_jit_hides_nothing_and_keeps_nothing():
    jitted = nnx.jit(lambda layer, x: layer(x))
    model = nnx_module(lambda m, x: jitted(m.fc, x), fc=dense())
    expected = model(SEQUENCES)
    traces = [fx.record_flax(model, SEQUENCES) for _ in range(2)]
    assert "callback" not in str(jax.make_jaxpr(lambda x: nnx.clone(model)(x))(SEQUENCES))
    for trace in traces:
        assert list(trace) == ["fc", "<model>"]
        np.testing.assert_allclose(trace["fc"], expected, atol=1e-6)


def test_a_subclass_that_calls_super_is_one_call():
    class Doubled(nnx.Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    class LinenDoubled(linen.Dense):
        def __call__(self, x):
            return 2 * super().__call__(x)

    module = linen.Sequential([LinenDoubled(8)])
    for model in (
        nnx.Sequential(dense(), Doubled(8, 8, rngs=nnx.Rngs(0))),
        module.bind(module.init(jax.random.key(0), SEQUENCES)),
    ):
        trace = fx.record_flax(model, SEQUENCES)
        assert not any("#" in name for name in trace)
        np.testing.assert_array_equal(*list(trace.values())[-2:])


def test_a_sharded_scan_under_remat_is_recorded_in_order():
    run = nnx.scan(nnx.remat(lambda x, layer: layer(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    layers = nnx.vmap(lambda rngs: nnx.Linear(8, 8, rngs=rngs))(nnx.Rngs(0).split(3))
    kernels = np.asarray(layers.kernel[...])
    layers.kernel.set_value(jax.device_put(kernels, NamedSharding(Mesh(jax.devices(), "x"), PartitionSpec(None, "x"))))
    trace = fx.record_flax(nnx_module(lambda m, x: run(x, m.layers), layers=layers), SEQUENCES)
    np.testing.assert_allclose(trace["layers#2"], SEQUENCES @ kernels[0] @ kernels[1], atol=1e-5)


class Branches(linen.Module):
    @linen.compact
    def __call__(self, x, _=None):
        slow, quick = linen.Dense(8, name="slow")(jnp.tanh(x) + 1), linen.Dense(8, name="quick")(x)
        linen.Dense(3, name="dropped")(x)
        return slow * quick, None


def scanned(block):
    return linen.scan(block, variable_broadcast="params", split_rngs={"params": False}, length=2)


def differentiated(m, x):
    y, pull_back = linen.vjp(lambda block, x: block(x)[0], Branches(name="block"), x)
    return y + 0 * pull_back(y)[1]


@pytest.mark.parametrize(
    ("forward", "turns"),
    [
        pytest.param(lambda m, x: linen.remat(Branches)(name="block")(x)[0], 1, id="remat"),
        pytest.param(lambda m, x: scanned(Branches)(name="block")(x, None)[0], 2, id="scan"),
        pytest.param(lambda m, x: scanned(linen.remat(Branches))(name="block")(x, None)[0], 2, id="scan of remat"),
        pytest.param(lambda m, x: linen.remat(scanned(Branches))(name="block")(x, None)[0], 2, id="remat of scan"),
        pytest.param(differentiated, 1, id="vjp"),
    ],
)
def test_a_linen_transform_changes_nothing_that_is_recorded(forward, turns):
    def plain(m, x):
        block = Branches(name="block")
        for _ in range(turns):
            x = block(x)[0]
        return x

    variables = linen_module(plain).init(jax.random.key(0), SEQUENCES)
    expected, found = (fx.record_flax(linen_module(f).bind(variables), SEQUENCES) for f in (plain, forward))
    assert list(found) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, atol=1e-5)


def test_a_sharded_linen_rnn_is_recorded_step_by_step():
    module = linen.RNN(linen.GRUCell(8))
    variables = module.init(jax.random.key(0), SEQUENCES)
    spread = jax.device_put(variables, NamedSharding(Mesh(jax.devices(), "x"), PartitionSpec("x")))
    trace = fx.record_flax(module.bind(spread), SEQUENCES)
    steps = [array for name, array in trace.items() if name.startswith("cell") and name.endswith(":1")]
    np.testing.assert_allclose(np.stack(steps, 1), module.apply(variables, SEQUENCES), atol=1e-6)


def test_products_run_at_the_highest_precision():
    seen = []
    fx.record_flax(nnx_module(lambda m: seen.append(jax.config.jax_default_matmul_precision)))
    assert (seen, jax.config.jax_default_matmul_precision) == (["highest"], None)


@pytest.mark.parametrize(
    ("record", "model", "message"),
    [
        (fx.record_flax, linen.Dense(2), r"module.bind\(variables\)"),
        (fx.record_flax, nn.Identity(), "not a Identity"),
        (fx.record_torch, linen.Dense(2), "takes a torch.nn.Module"),
    ],
)
def test_the_wrong_kind_of_model_is_refused(record, model, message):
    with pytest.raises(fx.FluxImportError, match=message):
        record(model, SEQUENCES)


def test_torch_is_recorded_where_jax_cannot_be_imported(tmp_path):
    script = """
import sys
sys.modules.update(jax=None, jaxlib=None, flax=None)
import fluximport as fx
fx.Trace, fx.record_torch
assert "torch" not in sys.modules
import torch
model = torch.nn.Sequential(torch.nn.Linear(2, 2)).bfloat16().eval()
fx.record_torch(model, torch.ones(1, 2).bfloat16()).save("trace.safetensors")
assert list(fx.Trace.load("trace.safetensors")) == ["0", "<model>"]
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert fx.Trace.load(tmp_path / "trace.safetensors")["0"].dtype == np.float32


def test_torchscript_is_refused():
    with quietly():
        scripted = torch.jit.script(nn.Sequential(nn.Linear(8, 8)).eval())
    with pytest.raises(fx.FluxImportError, match="TorchScript"):
        fx.record_torch(scripted, X)


def test_an_embedding_that_serves_as_the_head_is_recorded_under_attend():
    model = nnx_module(lambda m, x: m.embed.attend(m.embed(x)), embed=nnx.Embed(5, 8, rngs=nnx.Rngs(0)))
    trace, table = fx.record_flax(model, np.arange(5)), np.asarray(model.embed.embedding[...])
    assert list(trace) == ["embed", "embed.attend", "<model>"]
    np.testing.assert_allclose(trace["embed.attend"], table @ table.T, atol=1e-6)
