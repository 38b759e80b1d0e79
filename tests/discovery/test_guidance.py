"""`rules=` and `outputs=`, going on behind unmatched weights, and the leaves that the run does not reach."""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen as nn
from torch import nn as tn

import fluximport as fx
from tests.discovery.other_models import Net
from tests.discovery.pair import Pair, compact, shapes_of, tokens
from tests.discovery.small_models import mlp, residual_blocks
from tests.support import normal

X = normal(12, 6)


def discover(pair, **options):
    return fx.discover_rules(pair.module.state_dict(), pair.trace(), like=pair.like, **options)


def plain(w, x):
    return jnp.tanh(x @ w["a"]) @ w["b"]


def blocks_with_a_folded_factor():
    """No search tries a matrix that is stored at a quarter of its size."""

    def block(x, w):
        return x + jnp.tanh(x @ w["a"] * 4) @ w["b"], None

    leaves = {"blocks": shapes_of(a=(3, 6, 10), b=(3, 10, 6))}
    return Pair(residual_blocks(3), (X,), leaves, call=lambda w, x: jax.lax.scan(block, x, w["blocks"])[0])


def test_the_search_goes_on_behind_a_layer_with_no_layout_and_one_rule_finishes_it(tmp_path):
    pair = blocks_with_a_folded_factor()
    found = discover(pair)
    assert not found.ok
    assert "Found no layout for blocks/a" in str(found)
    assert "does not show that the models differ" in str(found)
    assert "linear('{i}.mlp.2'" in repr(found.rules)
    assert "mlp.0" not in repr(found.rules)

    scaled = fx.param("{i}.mlp.0.weight", [fx.scale(0.25), fx.transpose()], to="blocks.{i}.a")
    mine = [scaled, fx.stack("blocks.{i}", "blocks")]
    found = discover(pair, rules=mine)
    assert found.ok, str(found)
    assert found.rules[:2] == mine
    found.save(tmp_path / "rules.py")
    pair.check(runpy.run_path(tmp_path / "rules.py")["RULES"])


def test_the_search_goes_on_behind_an_embedding_that_differs_although_the_head_shares_its_table():
    module = Net(
        lambda m, ids: m.blocks(m.table(ids)) @ m.table.weight.T, table=tn.Embedding(50, 6), blocks=residual_blocks(1)
    )

    def forward(w, ids):
        x = w["table"][ids + 1]
        return (x + plain(w, x)) @ w["table"].T

    found = discover(Pair(module, (tokens() - 1,), shapes_of(table=(50, 6), a=(6, 10), b=(10, 6)), call=forward))
    assert not found.ok
    assert "Found no layout for table." in str(found)
    assert "2 of the model's 3 weights have a rule" in str(found)


def test_a_wrong_rule_of_the_users_is_kept_and_refused():
    pair = Pair(mlp(), (X,), shapes_of(a=(6, 10), b=(10, 3)), call=plain)
    wrong = fx.param("2.weight", [fx.transpose(), fx.flip(1)], to="b")
    found = discover(pair, rules=[wrong])
    assert (found.ok, found.rules[0]) == (False, wrong)
    with pytest.raises(fx.RuleError, match="given rules do not fit"):
        discover(pair, rules=[fx.param("2.weight", to="b")])


def test_the_rest_of_a_split_is_found_and_a_function_is_not_left_out_of_the_file(tmp_path):
    module = Net(lambda m, x: m.fc(x)[:, :3].tanh() * m.fc(x)[:, 3:], fc=tn.Linear(6, 6, False))
    pair = Pair(module, (X,), shapes_of(a=(6, 3), b=(6, 3)), call=lambda w, x: jnp.tanh(x @ w["a"]) * (x @ w["b"]))
    found = discover(
        pair, rules=[fx.split("fc", ["up", "gate"]), fx.param("up.weight", [fx.apply(np.transpose)], to="a")]
    )
    assert found.ok, str(found)
    found.save(tmp_path / "rules.py")
    with pytest.raises(NameError, match="YOUR_RULE"):
        runpy.run_path(tmp_path / "rules.py")


def test_only_the_user_may_skip_a_tensor_that_pytorch_read():
    module = tn.Sequential(tn.Linear(6, 10), tn.Tanh(), tn.Linear(10, 3, False))
    pair = Pair(module, (X,), shapes_of(a=(6, 10), b=(10, 3)), call=plain)
    module[0].bias.data *= 1e-7
    found = discover(pair)
    assert not found.ok
    assert "PyTorch read 0.bias" in str(found)
    assert "skip" not in repr(found.rules)
    assert discover(pair, rules=[fx.skip("0.bias")]).ok


def test_outputs_picks_the_head_that_a_port_with_a_cache_stands_for():
    module = Net(
        lambda m, x: {"aux": m.aux(x), "main": m.main(x)}, aux=tn.Linear(6, 3, False), main=tn.Linear(6, 3, False)
    )

    def forward(w, x, cache):
        cache = jax.lax.dynamic_update_slice(cache, x @ w["a"], (0, 0))
        return {"scores": cache[:12], "cache": cache}

    pair = Pair(module, (X,), shapes_of(a=(6, 3)), (X, np.zeros((20, 3), np.float32)), call=forward)
    assert "outputs=" in str(discover(pair))
    for head, other in (("main", "aux"), ("aux", "main")):
        found = discover(pair, outputs=lambda ours, theirs, head=head: (ours["scores"], theirs[head]))
        assert found.ok, str(found)
        assert repr(found.rules) == f"[skip('{other}'), linear('{head}', to='', leaf='a')]"


def test_a_head_that_outputs_leaves_out_is_placed_as_unconfirmed():
    module = Net(lambda m, x: (m.main(x), m.aux(x)), main=tn.Linear(6, 3, False), aux=tn.Linear(6, 2, False))
    pair = Pair(module, (X,), shapes_of(a=(6, 3), b=(6, 2)), call=lambda w, x: (x @ w["a"], jnp.exp(x @ w["b"])))
    assert not discover(pair).ok
    found = discover(pair, outputs=lambda ours, theirs: (ours[0], theirs[0]))
    assert found.ok, str(found)
    assert "do not change the output: b" in str(found)


def test_two_layers_that_could_trade_places_up_to_a_transpose_get_their_own_weights():
    def scores(_, x):
        keys, queries = nn.Dense(4)(x), nn.Dense(4)(x)
        return queries @ keys.T

    pair = Pair(Net(lambda m, x: m.q(x) @ m.k(x).T, q=tn.Linear(6, 4), k=tn.Linear(6, 4)), (X,), compact(scores))
    found = discover(pair)
    assert found.ok, str(found)
    pair.check(found.rules)


def weighted_sum(factors):
    """Seven layers on one input, whose results are added up with the factors 1 to 7. JAX has them in one matrix."""
    layers = {f"part_{letter}": tn.Linear(6, 3, False) for letter in "abcdefg"}
    module = Net(lambda m, x: sum(n * getattr(m, name)(x).tanh() for n, name in enumerate(layers, 1)), **layers)

    def forward(w, x):
        return sum(n * jnp.tanh(part) for n, part in zip(factors, jnp.split(x @ w["all"], 7, -1), strict=True))

    return Pair(module, (X,), shapes_of(all=(6, 21)), call=forward)


@pytest.mark.slow
def test_seven_parts_are_put_in_an_order_that_only_the_output_shows():
    pair = weighted_sum([2, 3, 4, 5, 6, 7, 1])
    found = discover(pair)
    assert found.ok, str(found)
    pair.check(found.rules)


@pytest.mark.slow
def test_one_part_that_matches_is_no_evidence_that_the_rest_of_the_model_differs():
    found = discover(weighted_sum([1, 2, 3, 4, 5, 6, 20]))
    assert not found.ok
    assert "Found no layout for all." in str(found)


def with_spare_leaves(**shapes):
    module = mlp()
    module.mask_token, module.box_token = (tn.Parameter(torch.ones(1, 6)) for _ in range(2))
    module.table = tn.Parameter(torch.ones(7, 2))
    return Pair(module, (X,), shapes_of(a=(6, 10), b=(10, 3), **shapes), call=plain)


def test_a_leaf_that_never_runs_is_placed_by_its_name_or_its_shape_and_reported():
    pair = with_spare_leaves(mask_token=(6,), other=(2, 7))
    found = discover(pair)
    assert found.ok, str(found)
    assert "Unconfirmed, since they do not change the output: mask_token, other" in str(found)
    params = pair.check(found.rules)
    np.testing.assert_array_equal(params["mask_token"], pair.module.mask_token.detach()[0])
    np.testing.assert_array_equal(params["other"], pair.module.table.detach().T)


def test_a_leaf_that_never_runs_and_that_two_tensors_fit_is_left_open():
    found = discover(with_spare_leaves(z=(1, 6)))
    assert not found.ok
    assert "nothing shows whether or how mask_token, box_token fills it" in str(found)


def test_a_square_matrix_that_never_runs_takes_the_layout_of_confirmed_ones_that_are_divided_into_heads():
    def forward(w, x):
        return jnp.tanh(x @ w["up"]["kernel"]).reshape(12, 2, 5).cumsum(1).reshape(12, 10) @ w["down"]["kernel"]

    module = Net(
        lambda m, x: m.down(m.up(x).tanh().reshape(12, 2, 5).cumsum(1).reshape(12, 10)),
        up=tn.Linear(6, 10, False),
        down=tn.Linear(10, 3, False),
        pooler=tn.Linear(4, 4, False),
    )
    leaves = {"up": shapes_of(kernel=(6, 10)), "down": shapes_of(kernel=(10, 3)), "spare": shapes_of(kernel=(4, 4))}
    pair = Pair(module, (X,), leaves, call=forward)
    found = discover(pair)
    assert found.ok, str(found)
    np.testing.assert_array_equal(pair.check(found.rules)["spare"]["kernel"], module.pooler.weight.detach().T)
