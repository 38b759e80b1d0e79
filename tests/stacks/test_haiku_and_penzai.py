"""Models of libraries that fluximport knows only as pytrees. Every weight is square, so no shape shows a layout."""

import jax
import numpy as np
import pytest
import torch
from torch import nn

import fluximport as fx


def discovered_and_exported(theirs, x, like):
    """The imported model, after a check that its rules are proven, and give PyTorch's tensors back."""
    state = theirs.state_dict()
    found = fx.discover_rules(state, fx.record_torch(theirs, x), like=like)
    assert found.ok, found
    imported = fx.import_torch_ckpt(state, found.rules, like=like)
    exported = fx.export_state_dict(imported, found.rules, template=state, like=like)
    np.testing.assert_equal(jax.device_get(exported), {name: tensor.numpy() for name, tensor in state.items()})
    return imported


@pytest.fixture
def theirs():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    return model.eval().requires_grad_(False)


def test_haiku(theirs):
    hk = pytest.importorskip("haiku")
    model, x = (
        hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([4, 4], activation=jax.nn.tanh)(x))),
        torch.randn(6, 4),
    )
    like = fx.blueprint(jax.eval_shape(model.init, jax.random.key(0), x.numpy()), x.numpy(), call=model.apply)
    params = discovered_and_exported(theirs, x, like)
    np.testing.assert_allclose(model.apply(params, x.numpy()), theirs(x), atol=1e-6)

    untransposed = [fx.layer(name, {"weight": "w", "bias": "b"}, to=f"mlp.~.linear_{i}") for i, name in enumerate("02")]
    with pytest.raises(fx.RuleError, match="transpose"):
        fx.import_torch_ckpt(theirs.state_dict(), untransposed, like=like)


def test_penzai(theirs):
    pz = pytest.importorskip("penzai.pz")
    first, second = (pz.nn.Affine.from_config(name, jax.random.key(0), {"f": 4}, {"f": 4}) for name in "ab")
    model, x = pz.nn.Sequential([first, pz.nn.Elementwise(jax.nn.tanh), second]), torch.randn(6, 4)

    def run(model, x):
        return model(pz.nx.wrap(x, "batch", "f")).unwrap("batch", "f")

    with pytest.raises(fx.RuleError, match=r"pz\.freeze_variables\(model\)"):
        fx.import_torch_ckpt(theirs.state_dict(), like=fx.blueprint(model, x.numpy(), call=run))
    imported = discovered_and_exported(theirs, x, fx.blueprint(pz.freeze_variables(model), x.numpy(), call=run))
    np.testing.assert_allclose(run(imported, x.numpy()), theirs(x), atol=1e-6)
