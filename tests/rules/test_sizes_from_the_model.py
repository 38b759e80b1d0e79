"""Rules that hold no sizes, so that one list serves every size of a model."""

import numpy as np
import pytest

import fluximport as fx
from tests.support import by_path, normal, shapes


def imported(weights, *rules, like):
    return by_path(fx.import_torch_ckpt(weights, rules, like=like))


@pytest.mark.parametrize(("heads", "size"), [(2, 4), (4, 2), (1, 8)])
def test_a_layout_is_solved_and_the_bias_follows(heads, size):
    weights = {"q.weight": normal(8, 8), "q.bias": normal(8)}
    rule = fx.linear("q", layout="(n h) d -> n d h", leaf=("w", "b"))
    result = imported(weights, rule, like=shapes(q__w=(heads, 8, size), q__b=(heads, size)))
    np.testing.assert_array_equal(result["q/w"], normal(8, 8).reshape(heads, size, 8).transpose(0, 2, 1))
    np.testing.assert_array_equal(result["q/b"], normal(8).reshape(heads, size))


def test_sizes_are_solved_through_later_steps_and_a_stack():
    weights = {f"h.{i}.w": normal(12, 3, seed=i) for i in range(2)}
    steps = [fx.rearrange("(n two h) ... -> n (h two) ...", two=2), fx.scale(2), fx.transpose(2, 0, 1), fx.pad(None, 0)]
    result = imported(weights, fx.param("**", steps), fx.stack("h.{i}", "h", axis=1), like=shapes(h__w=(4, 2, 2, 6)))
    expected = [2 * w.reshape(2, 2, 3, 3).transpose(3, 0, 2, 1).reshape(3, 2, 6) for w in weights.values()]
    np.testing.assert_array_equal(result["h/w"], np.pad(np.stack(expected, 1), [(0, 1), (0, 0), (0, 0), (0, 0)]))


@pytest.mark.parametrize(
    "rule",
    [fx.linear("q", layout="(n h) d -> d (h n)"), fx.layer("q", {"weight": ("kernel", [fx.pad(None)])})],
    ids=repr,
)
def test_a_size_that_nothing_gives_is_an_error(rule):
    with pytest.raises(fx.RuleError, match="does not fit the shape"):
        fx.plan_import({"q.weight": normal(8, 8)}, [rule])


def test_a_layout_is_not_guessed_where_the_leaf_leaves_it_open():
    with pytest.raises(fx.RuleError, match="does not fit the shape"):
        imported({"q.weight": normal(8, 8)}, fx.linear("q", layout="(n h) d -> d (h n)"), like=shapes(q__kernel=(8, 8)))


def test_an_axis_may_still_be_called_leaf():
    plan = fx.plan_import({"q.weight": normal(8, 8)}, [fx.linear("q", layout="(leaf h) d -> d leaf h", leaf=2)])
    assert plan.rows[0].shape == (8, 2, 4)


def test_take_keeps_what_the_leaf_has_room_for():
    result = imported({"t": normal(5, 3)}, fx.param("t", [fx.take(None)]), like=shapes(t=(4, 3)))
    np.testing.assert_array_equal(result["t"], normal(5, 3)[:4])


@pytest.mark.parametrize(("groups", "sizes"), [("g", None), (None, [4, 2, 2]), (2, None)])
def test_a_split_takes_its_sizes_and_groups_from_the_model(groups, sizes):
    fused, bias = normal(16, 8), normal(16)
    rules = [
        fx.split("qkv", ["q", "k", "v"], groups=groups, sizes=sizes),
        fx.linear("q", layout="(n h) d -> d n h"),
        fx.linear("*", layout="(g h) d -> d g h"),
    ]
    heads = {"q": 4, "k": 2, "v": 2}
    like = {name: shapes(kernel=(8, n, 2), bias=(n, 2)) for name, n in heads.items()}
    result = imported({"qkv.weight": fused, "qkv.bias": bias}, *rules, like=like)
    np.testing.assert_array_equal(result["q/kernel"].reshape(8, 8), fused[np.r_[0:4, 8:12]].T)
    np.testing.assert_array_equal(result["v/bias"].ravel(), bias[[6, 7, 14, 15]])


def test_concat_takes_its_groups_from_the_model():
    weights = {f"{name}.weight": normal(4, 4, seed=i) for i, name in enumerate("qk")}
    rules = [fx.concat(["q", "k"], "qk", groups="n"), fx.linear("qk", layout="(n two h) d -> d n two h", two=2)]
    kernel = imported(weights, *rules, like=shapes(qk__kernel=(4, 2, 2, 2)))["qk/kernel"]
    np.testing.assert_array_equal(kernel[:, :, 1].reshape(4, 4), weights["k.weight"].T)


@pytest.mark.parametrize("depth", [1, 6])
def test_targets_may_count_across_blocks_and_from_the_end(depth):
    names = [*(f"h.{i}.{part}" for i in range(depth) for part in "ab"), "head"]
    weights = {f"{name}.weight": normal(2, 2, seed=i) for i, name in enumerate(names)}
    rules = [
        fx.linear("h.{i}.a", to="Dense_{2*i}"),
        fx.linear("h.{i}.b", to="Dense_{2*i+1}"),
        fx.linear("head", to="Dense_{-1}"),
    ]
    result = imported(weights, *rules, like={f"Dense_{i}": shapes(kernel=(2, 2)) for i in range(len(names))})
    for i, weight in enumerate(weights.values()):
        np.testing.assert_array_equal(result[f"Dense_{i}/kernel"], weight.T)
    with pytest.raises(fx.RuleError, match="counts from the end"):
        fx.plan_import(weights, rules)


def test_a_norm_can_name_its_leaf():
    result = imported({"ln.weight": normal(3)}, fx.norm("ln", leaf="w"), like=shapes(ln__w=(3,)))
    np.testing.assert_array_equal(result["ln/w"], normal(3))
