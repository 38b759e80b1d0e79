"""Fused and numbered experts, and the edits that they need."""

import numpy as np
import pytest

import fluximport as fx
from tests.support import by_path, normal, shapes


def imported(weights, *rules, **options):
    return by_path(fx.import_torch_ckpt(weights, rules, **options)["params"])


@pytest.mark.parametrize("axis", [1, -1])
def test_fused_experts_are_cut_and_joined_along_an_axis_with_their_biases(axis, tmp_path):
    weights = {"moe.fused.weight": normal(4, 4, 4), "moe.fused.bias": normal(4, 4)}
    rules = [fx.split("moe.fused", ["moe.gate", "moe.up"], axis=axis), fx.param("**")]
    result = imported(weights, *rules)
    np.testing.assert_array_equal(result["moe/up/weight"], np.split(normal(4, 4, 4), 2, axis)[1])
    np.testing.assert_array_equal(result["moe/up/bias"], normal(4, 4)[:, 2:])
    again = imported(weights, *rules, fx.concat(["moe.gate", "moe.up"], "moe.both", axis=axis))
    np.testing.assert_array_equal(again["moe/both/weight"], normal(4, 4, 4))
    np.testing.assert_array_equal(again["moe/both/bias"], normal(4, 4))
    fx.export_torch_ckpt(fx.import_torch_ckpt(weights, rules), tmp_path / "m.pt", rules, template=weights)
    np.testing.assert_array_equal(fx.read_state_dict(tmp_path / "m.pt")["moe.fused.weight"], normal(4, 4, 4))


def test_a_bias_is_never_cut_along_the_inputs():
    with pytest.raises(fx.RuleError, match="does not run along axis 1"):
        imported({"fc.weight": normal(4, 4), "fc.bias": normal(4)}, fx.split("fc", ["a", "b"], axis=1), fx.param("**"))


@pytest.mark.parametrize("name", ["fused", "fused.weight"])
def test_cutting_a_stack_with_no_axis_is_refused(name):
    with pytest.raises(fx.RuleError, match="counts experts"):
        imported({name: normal(4, 4, 4)}, fx.split("fused", ["gate", "up"]), fx.param("**"))
    parts = imported({name: normal(4, 4, 4)}, fx.split("fused", ["gate", "up"], axis=0), fx.param("**"))
    assert [part.shape for part in parts.values()] == [(2, 4, 4)] * 2


def test_a_convolution_with_a_bias_is_cut_along_its_outputs():
    parts = imported({"c.weight": normal(4, 4, 3), "c.bias": normal(4)}, fx.split("c", ["a", "b"]), fx.conv("*"))
    assert parts["b/kernel"].shape == (3, 4, 2)


STACK = [fx.param("**"), fx.stack("l.{i}.experts.{e}", "l.{i}.experts")]


@pytest.mark.parametrize("experts", [{1: [1, 2, 3]}, {0: [0, 1, 2], 1: [1, 2]}, {0: [0, 1, 2, 3], 2: [2, 3]}])
def test_a_missing_expert_zero_is_an_error(experts):
    weights = {f"l.{i}.experts.{e}.w": normal(2) for i, numbers in experts.items() for e in numbers}
    with pytest.raises(fx.RuleError, match="index 0 is missing"):
        fx.plan_import(weights, STACK)


def test_a_stack_may_start_later_where_that_is_plainly_meant():
    weights = {f"l.{i}.w": normal(2, seed=i) for i in range(3)}
    rules = [fx.param("**"), fx.stack("l.{i}", "l")]
    assert imported(weights, fx.rename("l.0", "first"), *rules)["l/w"].shape == (2, 2)
    assert imported({"stage1.w": normal(2), "stage2.w": normal(2)}, fx.param("**"), fx.stack("stage{i}", "l"))[
        "l/w"
    ].shape == (2, 2)
    del weights["l.0.w"]
    assert fx.import_torch_ckpt(weights, rules, like=shapes(l__w=(2, 2)))["l"]["w"].shape == (2, 2)
    with pytest.raises(fx.RuleError, match="index 0 is missing"):
        imported({"l.16.w": normal(2), "l.17.w": normal(2)}, *rules)


@pytest.mark.parametrize("kept", "vw")
@pytest.mark.parametrize("tie", [fx.tie("{m**}.v", "{m}.w"), fx.tie("{m}.v", "{m**}.w")], ids=repr)
def test_a_tie_captures_as_other_rules_do(tie, kept):
    result = imported({f"a.b.{kept}": normal(2)}, tie, fx.param("**"))
    assert sorted(result) == ["a/b/v", "a/b/w"]


def test_add_sums_two_tensors_and_an_export_keeps_the_sum(tmp_path):
    weights, rules = (
        {"c.a": normal(3), "c.b": normal(3, seed=1)},
        [fx.add(["{m}.a", "{m}.b"], "{m}.bias"), fx.param("**")],
    )
    params = fx.import_torch_ckpt(weights, rules)
    np.testing.assert_array_equal(params["params"]["c"]["bias"], weights["c.a"] + weights["c.b"])
    fx.export_torch_ckpt(params, tmp_path / "m.pt", rules, template=weights)
    np.testing.assert_array_equal(sum(fx.read_state_dict(tmp_path / "m.pt").values()), weights["c.a"] + weights["c.b"])
    with pytest.raises(fx.RuleError, match=r"c\.b is absent"):
        fx.plan_import({"c.a": normal(3)}, rules)
