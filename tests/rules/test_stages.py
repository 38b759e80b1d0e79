"""Patterns, edits, moves and steps, against NumPy."""

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
from flax import linen, nnx
from torch import nn

import fluximport as fx
from tests.support import by_path, normal, randomized, shapes


def imported(weights, *rules, **options):
    return by_path(fx.import_torch_ckpt(weights, rules, **options)["params"])


@pytest.mark.parametrize(
    ("pattern", "matched"),
    [
        ("a.*", ["a.b", "a.bc"]),
        ("a.b*", ["a.b", "a.bc"]),
        ("**.b", ["b", "a.b", "a.x.b", "aXb.b"]),
        ("a.**.b", ["a.b", "a.x.b"]),
        ("{p**}.x.{q}", ["a.x.b"]),
        ("a.b", ["a.b"]),
        ("{same}.{same}", ["c.c"]),
    ],
)
def test_patterns_match_whole_segments(pattern, matched):
    weights = {name: np.ones(1) for name in ["b", "a.b", "a.bc", "a.x.b", "aXb.b", "c.c"]}
    plan = fx.plan_import(weights, [fx.param(pattern)], unused="ignore")
    assert [row.sources[0] for row in plan.rows] == matched


@pytest.mark.parametrize(
    "make",
    [
        lambda: fx.linear("a**"),
        lambda: fx.linear("a..b"),
        lambda: fx.linear("a.{i"),
        lambda: fx.linear("a.*", to="b.*"),
        lambda: fx.linear("a.{i}", to="b.{j}"),
        lambda: fx.linear("a", stored="io"),
        lambda: fx.linear("a", sorted="in_out"),
        lambda: fx.stack("a.*", "a"),
        lambda: fx.split("a", "b"),
        lambda: fx.split("a", {"b", "c"}),
        lambda: fx.concat({"b", "c"}, "a"),
        lambda: fx.attention("a", qkv={"q", "k", "v"}),
        lambda: fx.param("a", steps=[np.transpose]),
        lambda: fx.lstm("a", cell="keras"),
        lambda: fx.take(3),
        lambda: fx.plan_import({"a": np.ones(1)}, ["a"]),
        lambda: fx.plan_import({"a": np.ones(1)}, [fx.param("a")], unused="skip"),
    ],
)
def test_a_malformed_rule_is_refused_at_once(make):
    with pytest.raises(fx.RuleError):
        make()


def test_the_first_claim_wins_and_skip_comes_before_every_claim():
    weights = {"a.weight": normal(2, 2), "a.bias": normal(2), "b.weight": normal(2, 2), "c.x.weight": normal(1)}
    result = imported(weights, fx.embedding("a"), fx.linear("**"), fx.skip("c"))
    assert sorted(result) == ["a/bias", "a/embedding", "b/kernel"]


def test_an_index_joins_its_parent_as_in_linen():
    weights = {name: np.ones(1) for name in ["0.a", "blocks.1.2.b", "list.3"]}
    assert sorted(imported(weights, fx.param("**"))) == ["blocks_1_2/b", "layers_0/a", "list_3"]


@pytest.mark.parametrize(
    "like", [{"x_0": 0}, {"x": [0]}, {"x": {"layers_0": 0}}, {"x": {"layers": {0: 0}}}, {"x.0": 0}]
)
def test_an_index_finds_each_spelling(like):
    like = jax.tree.map(lambda _: shapes(w=(2,)), like)
    result = fx.import_torch_ckpt({"x.0.w": normal(2)}, [fx.param("**")], like=like)
    assert jax.tree.structure(result) == jax.tree.structure(like)
    np.testing.assert_array_equal(jax.tree.leaves(result)[0], normal(2))


@pytest.mark.parametrize(("name", "rule"), [("w", fx.param("w", to="mlp/~/fc.w")), ("mlp/~/fc.w", fx.param("**"))])
def test_a_key_with_slashes_can_be_named(name, rule):
    result = fx.import_torch_ckpt({name: normal(2)}, [rule], like={"mlp/~/fc": shapes(w=(2,))})
    np.testing.assert_array_equal(result["mlp/~/fc"]["w"], normal(2))


def test_two_spellings_at_once_are_not_guessed_between():
    with pytest.raises(fx.RuleError, match="could be any of"):
        fx.plan_import({"x.0.w": normal(2)}, [fx.param("**")], like=shapes(x_0__w=(2,), x__layers_0__w=(2,)))


def test_renames_chain_and_lift():
    weights = {"model.blocks.0.fc.weight": normal(2, 3), "model.blocks_extra.weight": normal(2, 3)}
    result = imported(weights, fx.rename("model", ""), fx.rename("blocks.{i}", "enc.layers.{i}"), fx.linear("**"))
    assert sorted(result) == ["blocks_extra/kernel", "enc/layers_0/fc/kernel"]


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (fx.transpose(), np.transpose),
        (fx.transpose((1, -1, 0)), lambda x: x.transpose(1, 2, 0)),
        (fx.reshape(3, -1), lambda x: x.reshape(3, -1)),
        (fx.flip(0, -1), lambda x: x[::-1, :, ::-1]),
        (fx.take(slice(1, None, 2), axis=-1), lambda x: x[..., 1::2]),
        (fx.take([2, 0, 1, 1], axis=1), lambda x: x[:, [2, 0, 1, 1]]),
        (fx.pad(5, axis=1, value=7), lambda x: np.pad(x, ((0, 0), (0, 2), (0, 0)), constant_values=7)),
        (
            fx.rearrange("a b (c d) -> (d a) c b", c=2),
            lambda x: x.reshape(3, 3, 2, 2).transpose(3, 0, 2, 1).reshape(6, 2, 3),
        ),
        (fx.apply(lambda x: np.linalg.inv(x[..., :3])), lambda x: np.linalg.inv(x[..., :3])),
    ],
)
def test_steps(step, expected):
    x = normal(3, 3, 4)
    np.testing.assert_array_equal(imported({"x": x}, fx.param("x", steps=[step]))["x"], expected(x), strict=True)


@pytest.mark.parametrize(
    "step",
    [
        fx.transpose(0, 0),
        fx.reshape(5, -1),
        fx.flip(2),
        fx.take(slice(0, 9)),
        fx.take([3]),
        fx.pad(1),
        fx.rearrange("a -> a"),
    ],
    ids=repr,
)
def test_a_step_that_does_not_fit_names_the_tensor(step):
    with pytest.raises(fx.RuleError, match=r"x: .*does not fit the shape \[2, 3\]"):
        fx.plan_import({"x": normal(2, 3)}, [fx.param("x", steps=[step])])


@pytest.mark.parametrize("stored", ["out_in", "in_out"])
@pytest.mark.parametrize("sizes", [[8, 4], [4, 2]])
def test_split_and_concat_by_groups(stored, sizes):
    q, k, bias = normal(8, 8), normal(4, 8), normal(12)
    fused = np.concatenate([q[:4], k[:2], q[4:], k[2:]])
    weights = {"b.0.qk.weight": fused if stored == "out_in" else fused.T, "b.0.qk.bias": bias}
    split = fx.split("b.{i}.qk", ["b.{i}.q", "b.{i}.k"], sizes=sizes, groups=2, stored=stored)
    result = imported(weights, split, fx.linear("**"))
    np.testing.assert_array_equal(result["b_0/q/kernel"], q.T)
    np.testing.assert_array_equal(result["b_0/k/kernel"], k.T)
    np.testing.assert_array_equal(result["b_0/k/bias"], bias[[4, 5, 10, 11]])
    again = imported(weights, split, fx.concat(["b.{i}.q", "b.{i}.k"], "b.{i}.f", groups=2), fx.linear("**"))
    np.testing.assert_array_equal(again["b_0/f/kernel"], fused.T)
    np.testing.assert_array_equal(again["b_0/f/bias"], bias)


def test_concat_refuses_parts_with_and_without_a_bias():
    weights = {"q.weight": normal(2, 2), "q.bias": normal(2), "k.weight": normal(2, 2)}
    with pytest.raises(fx.RuleError, match=r"k\.bias is absent"):
        fx.plan_import(weights, [fx.concat(["q", "k"], "qk"), fx.linear("qk")])


def test_stacks_go_in_numeric_order_and_nest():
    weights = {f"l.{i}.e.{j}.weight": normal(2, 3, seed=2 * i + j) for i in sorted(range(11), key=str) for j in (1, 0)}
    result = imported(weights, fx.linear("**"), fx.stack("l.{i}.e.{j}", "l.{i}.e", axis=-1), fx.stack("l.{i}", "l"))
    expected = [np.stack([weights[f"l.{i}.e.{j}.weight"].T for j in (0, 1)], -1) for i in range(11)]
    np.testing.assert_array_equal(result["l/e/kernel"], expected)


@pytest.mark.parametrize("names", [["l.0.a", "l.2.a"], ["l.0.a", "l.1.a", "l.1.b"], ["l.0.a", "l.1.a", "l.0.b"]])
def test_a_stack_with_a_gap_is_refused(names):
    with pytest.raises(fx.RuleError, match="gap"):
        fx.plan_import({name: normal(2) for name in names}, [fx.param("**"), fx.stack("l.{i}", "l")])


def test_scanned_layers_are_inferred_in_linen_and_nnx():
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            return linen.LayerNorm(1e-5, name="norm")(linen.Dense(3, name="fc")(x)), None

    class Linen(linen.Module):
        @linen.compact
        def __call__(self, x):
            scanned = linen.scan(linen.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
            return scanned(name="blocks")(x, None)[0]

    class Nnx(nnx.Module):
        def __init__(self):
            make = nnx.vmap(
                lambda r: nnx.Dict(fc=nnx.Linear(3, 3, rngs=r), norm=nnx.LayerNorm(3, epsilon=1e-5, rngs=r))
            )
            self.blocks = make(nnx.Rngs(jax.random.split(jax.random.key(0), 3)))

        def __call__(self, x):
            return nnx.scan(lambda x, block: block.norm(block.fc(x)), out_axes=nnx.Carry)(x, self.blocks)

    blocks = [nn.ModuleDict({"fc": nn.Linear(3, 3), "norm": nn.LayerNorm(3)}) for _ in range(3)]
    weights, x = randomized(nn.ModuleDict({"blocks": nn.ModuleList(blocks)})).state_dict(), normal(2, 3)
    expected = nn.Sequential(*(layer for block in blocks for layer in block.values()))(torch.from_numpy(x)).detach()
    rules = [fx.stack("blocks.{i}", "blocks")]
    variables = fx.import_torch_ckpt(weights, rules, like=fx.blueprint(Linen(), x))
    np.testing.assert_allclose(Linen().apply(variables, x), expected, atol=1e-5)
    np.testing.assert_allclose(fx.import_torch_ckpt(weights, rules, like=Nnx)(x), expected, atol=1e-5)


@pytest.mark.parametrize("kept", [["wte"], ["head"], ["wte", "head"]])
@pytest.mark.parametrize("tie", [fx.tie("wte.weight", "head.weight"), fx.tie("head", "wte")], ids=repr)
def test_a_tie_serves_whichever_name_the_file_kept(kept, tie):
    weights = {f"{name}.weight": normal(3, 3) for name in kept}
    np.testing.assert_array_equal(imported(weights, tie, fx.embedding("wte"))["wte/embedding"], normal(3, 3))
    np.testing.assert_array_equal(
        imported(weights, tie, fx.embedding("wte"), fx.linear("head"))["head/kernel"], normal(3, 3).T
    )


def test_a_tie_never_hides_a_tensor_that_differs():
    weights = {"wte.weight": normal(3, 3), "head.weight": normal(3, 3, seed=1)}
    with pytest.raises(fx.RuleError, match="values differ"):
        imported(weights, fx.tie("head", "wte"), fx.embedding("wte"))


def test_a_tie_that_safetensors_recorded_needs_no_rule(tmp_path):
    model = randomized(nn.ModuleDict({"wte": nn.Embedding(3, 3), "head": nn.Linear(3, 3, bias=False)}))
    model.head.weight = model.wte.weight
    safetensors.torch.save_model(model, tmp_path / "tied.safetensors")
    result = fx.import_torch_ckpt(
        tmp_path / "tied.safetensors", like=lambda: nnx.Dict(wte=nnx.Embed(3, 3, rngs=nnx.Rngs(0)))
    )
    np.testing.assert_array_equal(result.wte.embedding[...], model.wte.weight.detach())


class Shared(nnx.Module):
    def __init__(self):
        self.a, self.b = (nnx.Linear(3, 3, use_bias=False, rngs=nnx.Rngs(0)) for _ in range(2))
        self.b.kernel = self.a.kernel


@pytest.mark.parametrize("like", [Shared, Shared()], ids=["factory", "module"])
def test_a_shared_nnx_parameter_is_found_by_any_path_and_stays_shared(like):
    for kept in ("a", "b", "ab"):
        model = fx.import_torch_ckpt({f"{name}.weight": normal(3, 3) for name in kept}, like=like)
        assert model.a.kernel is model.b.kernel
        np.testing.assert_array_equal(model.a.kernel[...], normal(3, 3).T)
    with pytest.raises(fx.RuleError, match=r"a\.weight and b\.weight .* differ"):
        fx.import_torch_ckpt({"a.weight": normal(3, 3), "b.weight": normal(3, 3, seed=1)}, like=like)


def test_an_empty_pattern_moves_everything_and_a_target_may_subtract():
    weights = {"h.1.w": normal(2), "h.2.w": normal(2, seed=1)}
    result = imported(weights, fx.param("h.{i}.w", to="b.{i-1}.w"), fx.rename("", "net"))
    assert sorted(result) == ["net/b_0/w", "net/b_1/w"]
    np.testing.assert_array_equal(result["net/b_1/w"], weights["h.2.w"])


def test_each_edit_sees_the_result_of_the_one_before_and_takes_no_size_from_the_model():
    edits = [fx.edit("fc", {"weight": [step]}) for step in (fx.offset(1), fx.scale(2))]
    result = imported({"fc.weight": normal(2, 3)}, *edits, fx.linear("fc"))
    np.testing.assert_array_equal(result["fc/kernel"], 2 * (normal(2, 3).T + 1))
    rules = [fx.edit("fc", {"weight": [fx.pad(None)]}), fx.linear("fc")]
    with pytest.raises(fx.RuleError, match=r"fc\.weight"):
        fx.plan_import({"fc.weight": normal(2, 3)}, rules, like=shapes(fc__kernel=(3, 4)))
