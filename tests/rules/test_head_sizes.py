"""Rules whose numbers follow from the size of an attention head."""

import jax
import numpy as np
import pytest
from flax import linen as nn

import fluximport as fx

X = np.ones((2, 5, 24), np.float32)
STATE = {"qkv.weight": np.random.default_rng(0).normal(size=(72, 24)).astype(np.float32)}


class Attention(nn.Module):
    head: int

    @nn.compact
    def __call__(self, x):
        fused = nn.Dense(72, use_bias=False, name="qkv")(x).reshape(2, 5, -1, 3, self.head)
        return jax.nn.dot_product_attention(*(fused[..., part, :] for part in range(3)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("model", [Attention, nn.remat(Attention)], ids=["plain", "remat"])
def test_the_expected_head_size_imports_and_exports_and_another_is_refused(model, tmp_path):
    rules, like = [fx.expect_head_size(8)], fx.blueprint(model(8), X)
    variables = fx.import_torch_ckpt(STATE, rules, like=like)
    np.testing.assert_array_equal(variables["params"]["qkv"]["kernel"], STATE["qkv.weight"].T)
    fx.export_torch_ckpt(variables, tmp_path / "back.safetensors", [*rules, fx.linear("qkv")], template=STATE)
    np.testing.assert_array_equal(fx.read_state_dict(tmp_path / "back.safetensors")["qkv.weight"], STATE["qkv.weight"])

    with pytest.raises(fx.RuleError, match="heads of size 8, and the model's have 4"):
        fx.import_torch_ckpt(STATE, rules, like=fx.blueprint(model(4), X))


def test_a_head_size_that_cannot_be_checked_is_refused():
    with pytest.raises(fx.RuleError, match="heads of size 8, which cannot be checked"):
        fx.import_torch_ckpt(STATE, [fx.expect_head_size(8), fx.linear("qkv")])


@pytest.mark.parametrize("groups", [1, 2, 5])
def test_concat_takes_as_many_groups_of_the_sizes_as_fit(groups):
    q, k = np.arange(4.0 * groups, dtype=np.float32), -np.arange(2.0 * groups, dtype=np.float32)
    fused = fx.import_torch_ckpt(
        {"q": q, "k": k}, [fx.concat(["q", "k"], "qk", sizes=[4, 2], groups=None), fx.param("qk")]
    )
    np.testing.assert_array_equal(fused["params"]["qk"], np.hstack([q.reshape(-1, 4), k.reshape(-1, 2)]).ravel())


def test_concat_refuses_parts_in_another_ratio_than_the_sizes():
    state = {"q": np.zeros(16, np.float32), "k": np.zeros(4, np.float32)}
    with pytest.raises(fx.RuleError, match="do not add up"):
        fx.import_torch_ckpt(state, [fx.concat(["q", "k"], "qk", sizes=[4, 2], groups=None), fx.param("qk")])


@pytest.mark.parametrize(
    "rule", [lambda **o: fx.split("a", ["b", "c"], **o), lambda **o: fx.concat(["b", "c"], "a", **o)]
)
def test_as_many_groups_as_fit_need_their_sizes(rule):
    with pytest.raises(fx.RuleError, match="needs their sizes="):
        rule(groups=None)
