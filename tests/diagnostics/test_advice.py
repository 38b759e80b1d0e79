"""Problems as data, and advice that would give a wrong model."""

import pickle
import re

import numpy as np
import pytest
from flax import nnx

import fluximport as fx
from tests.diagnostics.test_errors import advised_rule, blocks, linear, message, weights
from tests.support import normal, shapes


def test_an_error_holds_its_problems_as_data():
    source = {"fc.weight": normal(5, 2), "extra": normal(4)}
    with pytest.raises(fx.RuleError) as caught:
        fx.plan_import(source, [fx.norm("ln")], like=nnx.Dict(fc=linear(2, 3), head=linear(3, 3)))
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert [(p.kind, p.source, p.target, p.facts) for p in error.problems] == [
            ("shape", "fc.weight", "fc/kernel", {"stored": (5, 2), "shape": (2, 5), "wanted": (2, 3)}),
            ("unused", "extra", None, {"shape": (4,)}),
            ("missing", None, "head/kernel", {"shape": (3, 3)}),
            ("unmatched_rule", None, None, {"rule": "norm('ln')"}),
        ]


def test_a_plan_holds_the_problems_that_it_tolerates():
    plan = fx.plan_import(weights() | {"extra": normal(4)}, like=blocks, unused="ignore")
    assert [(problem.kind, problem.source) for problem in plan.problems] == [("unused", "extra")]


def test_a_message_stays_short_and_the_error_holds_the_rest():
    names = ["".join(chr(97 + int(digit)) for digit in str(number)) for number in range(2000)]
    with pytest.raises(fx.RuleError) as caught:
        fx.plan_import(dict.fromkeys(names, normal(1)), [fx.norm(f"no{name}") for name in names], like=blocks)
    assert len(str(caught.value).splitlines()) < 50
    assert [problem.source for problem in caught.value.problems if problem.kind == "unused"] == names


@pytest.mark.parametrize("leaves", [("wq", "wk", "wv", "wo"), ("query", "key", "value", "out")])
def test_attention_is_not_advised_for_a_layer_of_the_users_own(leaves):
    source = {f"blocks.{i}.attn.{name}_proj.weight": normal(4, 4) for i in range(2) for name in "qkvo"}
    like = nnx.Dict(
        blocks=nnx.List([nnx.Dict(attn=nnx.Dict({name: linear(4, 4) for name in leaves})) for _ in range(2)])
    )
    assert "fx.attention" not in message(source, like=like)


def test_select_is_not_advised_where_it_drops_what_the_model_needs():
    source = weights("model.layers") | {"model.embed.weight": normal(7, 2), "lm_head.weight": normal(7, 3)}
    layers = {f"layers_{i}": block for i, block in enumerate(blocks().blocks)}
    like = nnx.Dict(**layers, table=nnx.Embed(7, 2, rngs=nnx.Rngs(0)), head=linear(3, 7))
    assert "select=" not in message(source, like=like)


@pytest.mark.parametrize("prefix", ["mlp", "feed_forward"])
def test_a_layer_is_not_offered_its_neighbours_leaf(prefix):
    source = {f"{prefix}.{name}.weight": normal(4, 4) for name in ("up_proj", "down_proj")}
    text = message(source, like=shapes(mlp__up_proj__kernel=(4, 4), mlp__down_proj__kernel=(4, 4)))
    (line,) = (line for line in text.splitlines() if "down_proj.weight" in line)
    assert "up_proj" not in line


@pytest.mark.parametrize(
    ("source", "like"),
    [
        ({"pos": normal(1, 197, 2)}, nnx.Dict(pos=nnx.Param(normal(1, 577, 2)))),
        ({"pos": normal(1, 577, 2)}, nnx.Dict(pos=nnx.Param(normal(1, 197, 2)))),
        ({"pos.weight": normal(50, 2)}, nnx.Dict(pos=nnx.Embed(257, 2, rngs=nnx.Rngs(0)))),
    ],
)
def test_a_position_table_is_not_advised_to_be_cut_or_padded(source, like):
    text = message(source, like=like)
    assert "interpolate" in text
    assert not {"fx.take", "fx.pad"} & set(text.replace("(", " ").replace("[", " ").split())


@pytest.mark.parametrize("names", [["wq"], ["wq", "wo", "table"]])
def test_a_tensor_parallel_part_is_not_advised_to_be_padded(names):
    stored = {"wq": (4, 8), "wo": (8, 4), "table": (10, 4)}
    layers = {"wq": linear(8, 8), "wo": linear(8, 8), "table": nnx.Embed(10, 8, rngs=nnx.Rngs(0))}
    text = message(
        {f"{name}.weight": normal(*stored[name]) for name in names}, like=nnx.Dict({n: layers[n] for n in names})
    )
    assert "tensor-parallel part" in text
    assert "fx.pad" not in text


def test_a_model_of_another_width_is_not_advised_to_be_cut():
    source = {"a.weight": normal(5, 2), "b.weight": normal(2, 5)}
    assert "fx.take" not in message(source, like=nnx.Dict(a=linear(2, 3), b=linear(3, 2)))


@pytest.mark.parametrize("rows", [5, 9])
def test_an_export_is_not_advised_to_cut_or_pad(rows, tmp_path):
    with pytest.raises(fx.RuleError, match="resize=True") as caught:
        fx.export_torch_ckpt(nnx.Embed(rows, 2, rngs=nnx.Rngs(0)), tmp_path / "m.pt", template={"weight": normal(7, 2)})
    assert not any(word in str(caught.value) for word in ("fx.take", "fx.pad", "fx.fresh"))


def test_an_advised_rule_keeps_the_target_of_the_rule_that_it_replaces():
    source, rules, like = {"cls.weight": normal(5, 2)}, [fx.linear("cls", to="head")], shapes(head__kernel=(2, 3))
    rule = advised_rule(message(source, rules, like=like), "layer")
    np.testing.assert_array_equal(
        fx.import_torch_ckpt(source, [rule, *rules], like=like)["head"]["kernel"], normal(5, 2)[:3].T
    )


def test_many_rules_match_as_few_do():
    source = {f"l.{i}.{name}": normal(2, 2, seed=i) for i in range(30) for name in ("in_proj_weight", "fc.weight", "x")}
    few = [
        fx.skip("l.{i}.x"),
        fx.split("l.{i}.in_proj", ["l.{i}.a", "l.{i}.b"]),
        fx.linear("**"),
        fx.rename("l.{i}", "m.{i}"),
    ]
    many = [
        *(fx.skip(f"*.{i}.x") for i in range(30)),
        *(fx.split(f"l.{i}.in_proj", [f"l.{i}.a", f"l.{i}.b"]) for i in range(30)),
        *(fx.linear(f"l.{i}.*") for i in range(30)),
        *(fx.rename(f"m.{i}", "never") for i in range(30)),
        *(fx.rename(f"l.{i}", f"k.{i}") for i in range(30)),
        fx.rename("k", "m"),
    ]
    rows = [
        sorted((row.sources, row.target, row.steps) for row in fx.plan_import(source, rules).rows)
        for rules in (few, many)
    ]
    assert rows[0] == rows[1]
    assert len(rows[0]) == 90


def test_a_head_that_the_file_leaves_out_is_advised_to_be_tied():
    source = {"table.weight": normal(5, 3)}
    like = nnx.Dict(table=nnx.Embed(5, 3, rngs=nnx.Rngs(0)), head=linear(3, 5))
    model = fx.import_torch_ckpt(source, [advised_rule(message(source, like=like).splitlines()[-1], "tie")], like=like)
    np.testing.assert_array_equal(model.head.kernel[...], normal(5, 3).T)
    with pytest.raises(fx.RuleError, match="If it is tied to the embedding"):
        fx.plan_import(source, like=like, missing="keep")
    assert len(fx.plan_import(source, [fx.fresh("head")], like=like).rows) == 1


def test_one_head_is_not_advised_into_the_place_of_another():
    like = nnx.Dict(blocks=blocks().blocks, pooler=nnx.Dict(dense=linear(3, 3)))
    assert "rename" not in message(weights() | {"cls.transform.dense.weight": normal(3, 3)}, like=like)


def test_a_mistyped_edit_is_refused():
    with pytest.raises(fx.RuleError, match="matched no tensor"):
        fx.plan_import(weights(), [fx.edit("**.fc", {"wieght": [fx.offset(1)]})], like=blocks)


ONE = {"w": normal(2)}
SQUARE = {"fc.weight": normal(2, 2)}


@pytest.mark.parametrize(
    ("kind", "facts", "source", "rules", "like"),
    [
        ("dtype", {"stored", "wanted"}, ONE, [fx.param("w")], {"w": np.zeros(2, np.int32)}),
        ("dtype", {"stored", "wanted"}, {"w": np.complex64([1j, 2])}, [fx.param("w")], shapes(w=(2,))),
        ("unsuited_rule", {"rule", "reason"}, SQUARE, [fx.conv("fc")], None),
        ("unturned_weight", set(), SQUARE, [fx.rename("fc.weight", "fc.kernel")], nnx.Dict(fc=linear(2, 2))),
        ("collision", {"sources"}, ONE | {"v": normal(2)}, [fx.param("*", to="u")], None),
        ("ambiguous_target", {"choices"}, {"x.0": normal(2)}, [fx.param("**")], shapes(x_0=(2,), x__layers_0=(2,))),
        ("empty_target", set(), ONE, [fx.param("w"), fx.rename("w", "")], None),
        ("leaf_and_subtree", set(), ONE | {"w.v": normal(2)}, [fx.param("**")], None),
        (
            "stack_gap",
            {"rule", "index"},
            {"0.w": normal(2), "2.w": normal(2)},
            [fx.param("**"), fx.stack("{i}", "l")],
            None,
        ),
        ("lost_scale", {"codes", "dtype"}, {"a.weight": np.int8([[1]]), "a.SCB": normal(1)}, [fx.linear("a")], None),
        ("fresh_without_model", {"rule"}, ONE | SQUARE, [fx.param("w"), fx.fresh("fc")], None),
        ("abstract_leaf", set(), ONE, [fx.param("w"), fx.fresh("v")], shapes(w=(2,), v=(2,))),
    ],
)
def test_each_kind_of_problem_has_the_facts_that_the_manual_lists(kind, facts, source, rules, like):
    with pytest.raises(fx.RuleError) as caught:
        fx.plan_import(source, rules, like=like)
    assert [set(problem.facts) for problem in caught.value.problems if problem.kind == kind][:1] == [facts]


def test_one_mistyped_tensor_in_an_edit_is_refused_and_an_absent_bias_is_not():
    source = {"fc.weight": normal(3, 3), "fc.bias": normal(3)}
    with pytest.raises(fx.RuleError, match="no tensor called 'bais'"):
        fx.plan_import(source, [fx.edit("fc", {"weight": [fx.flip(0)], "bais": [fx.flip()]}), fx.linear("fc")])
    rules = [fx.edit("fc", {"weight": [fx.flip(0)], "bias": [fx.flip()]}), fx.edit("other", {"weight": []})]
    assert len(fx.plan_import({"fc.weight": normal(3, 3)}, [*rules, fx.linear("fc")]).rows) == 1


def test_an_encoders_tensor_is_offered_the_encoders_leaves_and_not_the_decoders():
    sides = ("encoder", "decoder")
    source = {f"{side}.attn.to_{part}.weight": normal(3, 3) for side in sides for part in "qk"}
    like = nnx.Dict({side: nnx.Dict(attn=nnx.Dict(query=linear(3, 3), key=linear(3, 3))) for side in sides})
    (line,) = [line for line in message(source, like=like).splitlines() if "encoder.attn.to_q" in line]
    assert "decoder" not in line
    assert "encoder/attn/key/kernel, encoder/attn/query/kernel" in line
    assert "discover_rules" in line


def test_a_longer_table_is_offered_both_of_its_ends():
    source, like = {"positions.weight": normal(14, 3)}, nnx.Dict(positions=nnx.Embed(12, 3, rngs=nnx.Rngs(0)))
    text = message(source, like=like)
    rules = [eval(rule, {"fx": fx}) for rule in re.findall(r"add (fx\.layer\(.*?\}\))", text)]
    first, last = (fx.import_torch_ckpt(source, [rule], like=like).positions.embedding[...] for rule in rules)
    np.testing.assert_array_equal(first, normal(14, 3)[:12])
    np.testing.assert_array_equal(last, normal(14, 3)[2:])
    assert "discover_rules" in text


def test_a_head_that_the_model_ties_is_advised_to_be_compared_and_not_dropped():
    like = nnx.Dict(table=nnx.Embed(5, 3, rngs=nnx.Rngs(0)), fc=linear(3, 3))
    source = {"model.table.weight": normal(5, 3), "model.fc.weight": normal(3, 3), "head.weight": normal(5, 3, seed=1)}
    assert "select=" not in message(source, like=like)
    rules = [fx.rename("model", "")]
    rules.append(advised_rule(message(source, rules, like=like), "tie"))
    with pytest.raises(fx.RuleError, match="their values differ"):
        fx.import_torch_ckpt(source, rules, like=like)
    model = fx.import_torch_ckpt(source | {"head.weight": normal(5, 3)}, rules, like=like)
    np.testing.assert_array_equal(model.table.embedding[...], normal(5, 3))


def test_a_layer_is_not_offered_the_leaf_that_differs_only_in_its_number():
    source = {f"fc{number}.weight": normal(3, 3) for number in (1, 2)}
    assert "Did you mean" not in message(source, like=nnx.Dict(fc0=linear(3, 3), fc1=linear(3, 3)))
    source = {f"stage{number}.fc.weight": normal(3, 3) for number in (1, 2)}
    like = nnx.Dict({f"stage{number}": nnx.Dict(fc=linear(3, 3)) for number in (0, 1)})
    assert "fx.rename" not in message(source, like=like)


def test_a_head_with_a_spare_class_is_offered_both_ends():
    source, like = {"head.weight": normal(11, 3)}, nnx.Dict(head=linear(3, 10))
    text = message(source, like=like)
    assert "slice(0, 10)" in text
    assert "slice(1, None)" in text


def test_a_head_is_offered_each_embedding_that_fits():
    like = nnx.Dict({name: nnx.Embed(5, 3, rngs=nnx.Rngs(0)) for name in ("source", "target")}, head=linear(3, 5))
    text = message({"target.weight": normal(5, 3), "source.weight": normal(5, 3, seed=1)}, like=like)
    assert all(f"fx.tie('head.weight', '{name}.weight')" in text for name in ("source", "target"))


def test_a_file_with_a_model_twice_is_offered_both_copies():
    assert "'teacher' would fit just as well" in message(
        weights("student.blocks") | weights("teacher.blocks"), like=blocks
    )
