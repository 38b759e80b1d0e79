"""Rules whose numbers come from the checkpoint or the model, and rules that refuse another."""

import jax
import numpy as np
import pytest
from flax import linen as nn

import fluximport as fx
from tests.support import by_path, normal


def numbered(*numbers):
    return {f"h.{number}.w": np.full(2, number, np.float32) for number in numbers}


def attention_like(*heads):
    def attend(params, x):
        features = x @ params["kernel"]
        return [jax.nn.dot_product_attention(*[features.reshape(5, -1, head)] * 3) for head in heads]

    return fx.blueprint({"kernel": np.zeros((3, 12), np.float32)}, normal(5, 3), call=attend)


def test_a_pattern_counts_from_the_end_of_the_files_list():
    rules = [fx.param("h.{-1}.w", to="last"), fx.skip("h.{-2}"), fx.param("h.{i}.w", to="w_{i}")]
    params = fx.import_torch_ckpt(numbered(0, 2, 10), rules)["params"]
    assert {name: leaf[0] for name, leaf in params.items()} == {"w_0": 0, "last": 10}


@pytest.mark.parametrize("rule", [fx.skip("*.{-1}"), fx.rename("h.{-1}", "last")], ids=repr)
def test_counting_from_the_end_is_refused_where_it_has_no_one_meaning(rule):
    with pytest.raises(fx.RuleError, match=r"no wildcard|only a pattern for the checkpoint"):
        fx.import_torch_ckpt(numbered(0, 1), [fx.param("**"), rule])


def test_rename_deals_blocks_out_to_as_many_places_as_the_model_has():
    rules = [fx.param("**"), fx.rename("h.{i}", ["a.{n}.l_{k}", "b.{n}"]), fx.stack("a.{n}", "a", axis=1)]
    like = {"a": {f"l_{k}": {"w": np.zeros((2, 3))} for k in range(2)}, "b": [{"w": np.zeros(2)}]}
    params = by_path(fx.import_torch_ckpt(numbered(*range(7)), rules, like=like))
    assert {path: leaf[0].tolist() for path, leaf in params.items()} == {
        "a/l_0/w": [0, 2, 4],
        "a/l_1/w": [1, 3, 5],
        "b/0/w": 6,
    }
    with pytest.raises(fx.RuleError, match=r"h\.7\.w"):
        fx.import_torch_ckpt(numbered(*range(8)), rules, like=like)
    with pytest.raises(fx.RuleError, match="pass it as like="):
        fx.import_torch_ckpt(numbered(*range(7)), rules)


@pytest.mark.parametrize(
    ("size", "like", "outcome"),
    [
        (fx.size("head"), attention_like(4), 4),
        (fx.size("head", default=2) ** -0.5 * 3, attention_like(4), 1.5),
        (fx.size("head", default=6, shapes={"q.weight": (12, 3)}) / 2, None, 3),
        (fx.size("head", default=6, shapes={"q.weight": (24, 3)}), None, r"in which q\.weight is \[24, 3\]"),
        (fx.size("head"), None, "has no default"),
        (fx.size("head"), attention_like(4, 6), "has 4.*6 for the size"),
        (fx.size("head") / 2, attention_like(3), "no whole number"),
    ],
)
def test_a_size_comes_from_the_data_flow_or_from_a_default_that_fits(size, like, outcome):
    weights = {"q.weight": np.ones((12, 3), np.float32)}
    rules = [fx.param("q.weight", [fx.transpose(), fx.scale(size)], to="kernel")]
    if isinstance(outcome, str):
        with pytest.raises(fx.RuleError, match=outcome):
            fx.import_torch_ckpt(weights, rules, like=like)
    else:
        np.testing.assert_allclose(jax.tree.leaves(fx.import_torch_ckpt(weights, rules, like=like))[0], outcome)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (fx.expect("h.*.w", shape=(3,)), r"it is \[2\]"),
        (fx.expect("h.*.w", shape=(2, None)), r"it is \[2\]"),
        (fx.expect("h.*.x", shape=(2,)), "no such tensor"),
        (fx.expect("h.{i}.w", as_large_as="h.{i+1}.w"), r"has no h\.2\.w"),
        (fx.expect("h.0.w", as_large_as="h.1.w", times=3), r"and h\.1\.w is \["),
        (fx.expect("h.*", count=3), "has 2 of these"),
    ],
    ids=repr,
)
def test_an_expectation_that_fails_or_cannot_be_checked_is_an_error(rule, message):
    with pytest.raises(fx.RuleError, match=message):
        fx.import_torch_ckpt(numbered(0, 1), [fx.param("**"), rule], unused="ignore")


def test_inference_can_be_forbidden_for_part_of_a_file():
    weights = {"0.weight": normal(4, 3), "1.weight": normal(2, 4)}
    like = fx.blueprint(nn.Sequential([nn.Dense(4, use_bias=False), nn.Dense(2, use_bias=False)]), normal(1, 3))
    params = fx.import_torch_ckpt(weights, [fx.linear("0"), fx.expect("0", inferred=False)], like=like)["params"]
    np.testing.assert_array_equal(params["layers_1"]["kernel"], weights["1.weight"].T)
    with pytest.raises(fx.RuleError, match=r"no rule claims 1\.weight"):
        fx.import_torch_ckpt(weights, [fx.linear("0"), fx.expect("*", inferred=False)], like=like)


def test_a_leaf_that_the_model_uses_is_not_kept_as_unused():
    leaves = {"h": [{"w": np.zeros(2, np.float32)} for _ in range(3)]}
    like = fx.blueprint(leaves, normal(2), call=lambda p, x: x * p["h"][0]["w"] + p["h"][1]["w"])
    rules = [fx.param("**"), fx.fresh("h.*.w", if_unused=True)]
    assert [block["w"][0] for block in fx.import_torch_ckpt(numbered(0, 1), rules, like=like)["h"]] == [0, 1, 0]
    with pytest.raises(fx.RuleError, match="h/1/w"):
        fx.import_torch_ckpt(numbered(0), rules, like=like)
    with pytest.raises(fx.RuleError, match=r"fx\.blueprint"):
        fx.import_torch_ckpt(numbered(0, 1), rules, like=leaves)
