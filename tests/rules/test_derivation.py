"""Leaves that hold a function of several tensors, against PyTorch's own arithmetic."""

import numpy as np
import pytest
import torch

import fluximport as fx
from tests.support import normal, randomized

# The second rule reads the tensor that the first one's inverse changes.
AFFINE = [
    fx.derive(["weight", "running_var"], "scale", lambda g, v: g / np.sqrt(v), inverse=lambda y, g, v: y * np.sqrt(v)),
    fx.derive(
        ["bias", "running_mean", "weight", "running_var"],
        "offset",
        lambda b, m, g, v: b - m * g / np.sqrt(v),
        inverse=lambda y, b, m, g, v: y + m * g / np.sqrt(v),
    ),
    fx.skip("num_batches_tracked"),
]


def exported(params, rules, template, tmp_path):
    fx.export_torch_ckpt(params, tmp_path / "back.pt", rules, template=template)
    return torch.load(tmp_path / "back.pt")


@pytest.mark.parametrize("leaves", ["ab", "ba"])
def test_leaves_that_share_tensors_import_and_export_in_either_order(leaves, tmp_path):
    norm, x = randomized(torch.nn.BatchNorm1d(4, eps=1e-12)), normal(5, 4)
    scale, offset = leaves
    rules = [*AFFINE, fx.param("scale", to=scale), fx.param("offset", to=offset)]
    params = fx.import_torch_ckpt(norm.state_dict(), rules, like=dict.fromkeys("ab", normal(4)))
    np.testing.assert_allclose(x * params[scale] + params[offset], norm(torch.tensor(x)).detach(), atol=1e-6)
    for name, tensor in exported(params, rules, norm.state_dict(), tmp_path).items():
        assert torch.equal(tensor, norm.state_dict()[name]), name

    trained = {"a": normal(4, seed=1), "b": normal(4, seed=2)}
    norm.load_state_dict(exported(trained, rules, norm.state_dict(), tmp_path))
    np.testing.assert_allclose(x * trained[scale] + trained[offset], norm(torch.tensor(x)).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("inverse", "leaf", "message"),
    [
        (None, -2, "has no inverse"),
        (lambda y, w: np.log(-y), 2, "does not give back"),
        (lambda y, w: -y, -2, "does not give back"),
    ],
)
def test_an_export_that_would_change_the_leaf_is_refused(inverse, leaf, message, tmp_path):
    rules = [fx.derive(["w"], "rate", lambda w: -np.exp(w), inverse=inverse), fx.param("rate")]
    with pytest.raises(fx.RuleError, match=message):
        exported({"params": {"rate": np.full(3, leaf, np.float32)}}, rules, {"w": normal(3)}, tmp_path)
    assert not list(tmp_path.iterdir())


def test_two_leaves_that_need_different_values_of_one_tensor_are_not_exported(tmp_path):
    rules = [
        fx.derive(["w"], "a", np.exp, inverse=lambda y, w: np.log(y)),
        fx.derive(["w"], "b", np.negative, inverse=lambda y, w: -y),
        fx.param("*"),
    ]
    with pytest.raises(fx.RuleError, match="differs from another leaf"):
        exported({"params": dict.fromkeys("ab", np.full(3, 2, np.float32))}, rules, {"w": normal(3)}, tmp_path)


def test_the_function_gets_16_bit_tensors_in_float32():
    w = torch.tensor(normal(8)).bfloat16()
    params = fx.import_torch_ckpt({"w": w}, [fx.derive(["w"], "a", np.exp), fx.param("a")], dtype=np.float32)
    np.testing.assert_allclose(params["params"]["a"], w.float().exp(), rtol=1e-6)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (fx.derive(["w", "gone"], "a", np.add), "gone is absent"),
        (fx.derive(["w", "v"], "a", np.add), "its function raised"),
        (fx.derive(["w"], "a", np.exp, shape=[8]), "written for another"),
    ],
)
def test_unsuitable_tensors_are_refused(rule, message):
    with pytest.raises(fx.RuleError, match=message):
        fx.import_torch_ckpt({"w": normal(3), "v": normal(2)}, [rule, fx.param("*")])


def test_any_number_of_tensors_are_added(tmp_path):
    state = {name: normal(3, seed=seed) for seed, name in enumerate("abc")}
    rules = [fx.add(["a", "b", "c"], "total"), fx.param("total")]
    params = fx.import_torch_ckpt(state, rules)
    np.testing.assert_allclose(params["params"]["total"], sum(state.values()), rtol=1e-6)
    np.testing.assert_array_equal(sum(exported(params, rules, state, tmp_path).values()), params["params"]["total"])
